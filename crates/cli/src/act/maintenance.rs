//! `cordon`, `uncordon`, `drain` and `fence`.

use std::process::ExitCode;

use anyhow::{Result, bail};
use banlieue_api::provider::{Maintenance, MaintenanceMode, Provider};
use banlieue_scheduler::Place;
use kube::ResourceExt;
use serde_json::json;

use super::{Common, Progress, edit, print_line};
use crate::Backends;
use crate::cluster::Cluster;
use crate::names::suggestion;
use crate::output::counted;

#[derive(clap::Args)]
pub struct Arguments {
    /// A failure domain, or a Provider to select all of its failure domains
    #[arg(value_name = "DOMAIN")]
    name: String,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
pub struct FenceArguments {
    #[command(flatten)]
    domain: Arguments,
    /// Fence it even though it answers, as a vSphere cluster with one dead host does
    #[arg(long)]
    force: bool,
}

impl FenceArguments {
    pub async fn run(self, backends: &Backends) -> Result<ExitCode> {
        let cluster = self.domain.common.cluster.connect().await?;
        let (provider, domains) =
            find_domains(&cluster, &cluster.namespace, &self.domain.name).await?;
        let mut named = provider.failure_domains().iter().filter(|it| domains.contains(&it.name));
        let answering = named.find(|it| provider.reaches(it));
        if let Some(domain) = answering.filter(|_| !self.force) {
            bail!(
                "{} still answers. Power it off, and wait until its Provider says so; or pass --force",
                domain.name
            );
        }
        self.domain.set(Some(MaintenanceMode::OutOfService), backends).await
    }
}

/// The failure domains that `name` stands for, with their Provider.
pub async fn find_domains(
    cluster: &Cluster,
    namespace: &str,
    name: &str,
) -> Result<(Provider, Vec<String>)> {
    let providers: Vec<Provider> = cluster.list_in(&[Some(namespace.into())]).await?;
    let names = |provider: &Provider| {
        Vec::from_iter(provider.failure_domains().iter().map(|domain| domain.name.clone()))
    };
    // A failure domain that the backend no longer has can still be uncordoned.
    let has_it = |provider: &&Provider| {
        names(provider)
            .iter()
            .chain(provider.spec.maintenance.iter().map(|entry| &entry.failure_domain))
            .any(|own| own == name)
    };
    if let Some(provider) = providers.iter().find(has_it) {
        return Ok((provider.clone(), vec![name.into()]));
    }
    if let Some(provider) =
        providers.iter().find(|provider| provider.name_any() == name && !names(provider).is_empty())
    {
        return Ok((provider.clone(), names(provider)));
    }
    let known: Vec<_> = providers.iter().flat_map(names).collect();
    let by_host = known
        .iter()
        .find(|own| own.ends_with(&format!("-{name}")))
        .map(|own| format!("; did you mean {own}?"));
    let hint = by_host
        .or(Some(suggestion(name, known.iter().map(String::as_str)))
            .filter(|hint| !hint.is_empty()));
    bail!(
        "namespace {namespace} has no failure domain {name}{}",
        hint.unwrap_or("; banlieue capacity lists them".into())
    )
}

impl Arguments {
    pub async fn set(self, mode: Option<MaintenanceMode>, backends: &Backends) -> Result<ExitCode> {
        let cluster = self.common.cluster.connect().await?;
        // The list is written as a whole, so the write fails if someone else has changed it.
        let (provider, domains) = loop {
            let (provider, domains) =
                find_domains(&cluster, &cluster.namespace, &self.name).await?;
            let mut entries = provider.spec.maintenance.clone();
            entries.retain(|entry| !domains.contains(&entry.failure_domain));
            entries.extend(domains.iter().filter_map(|name| {
                Some(Maintenance { failure_domain: name.clone(), mode: mode? })
            }));
            match edit(
                &cluster,
                &provider,
                json!({"spec": {"maintenance": (!entries.is_empty()).then_some(entries)}}),
                true,
            )
            .await
            {
                Err(kube::Error::Api(status)) if status.code == 409 => {}
                edited => break (edited?, domains),
            }
        };
        let state = match mode {
            Some(MaintenanceMode::Cordon) => "cordoned",
            Some(MaintenanceMode::Drain) => "draining",
            Some(MaintenanceMode::OutOfService) => "fenced",
            None if domains.iter().any(|name| provider.has_fenced(name)) => {
                "fenced until the host answers, since its BMC has powered it off:"
            }
            None if domains.iter().any(|name| provider.cordons(name)) => {
                "still cordoned by the label banlieue.io/unschedulable:"
            }
            None => "uncordoned",
        };
        print_line(&provider, &format!("{state} {}", domains.join(", ")));
        if mode == Some(MaintenanceMode::Drain) && self.common.wait {
            self.common
                .wait_for(&cluster, &provider, |provider| drain_progress(provider, &domains))
                .await?;
            check_no_machine_remains(&cluster, backends, &provider, &domains).await?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// A drain does not count a machine whose VirtualMachine has gone, and a host with one is not safe to reboot.
async fn check_no_machine_remains(
    cluster: &Cluster,
    backends: &Backends,
    provider: &Provider,
    domains: &[String],
) -> Result<()> {
    let scope = [Some(cluster.namespace.clone())];
    let sight = cluster.read(&scope).await?;
    anyhow::ensure!(
        !sight.lacks_tenants(),
        "the VirtualMachines have left, but you may not read all namespaces, so a tenant's machine may remain"
    );
    let preview = cluster.preview(backends, &sight).await?;
    let there = domains
        .iter()
        .flat_map(|domain| preview.placed_on_host(&Place::new(provider.key(), domain)));
    let staying =
        Vec::from_iter(there.map(|it| provider.vm_name(&it.vm_info.namespace, &it.vm_info.name)));
    anyhow::ensure!(
        staying.is_empty(),
        "these machines remain, because their VirtualMachines have gone: {}",
        staying.join(", ")
    );
    Ok(())
}

fn other_guests(provider: &Provider, domains: &[String]) -> usize {
    let drained = provider.failure_domains().iter().filter(|domain| domains.contains(&domain.name));
    let counts = drained.filter_map(|domain| domain.attributes.capacity.as_ref()?.other_vms);
    counts.map(|count| count as usize).sum()
}

fn drain_progress(provider: &Provider, domains: &[String]) -> Progress {
    let all = provider.status.iter().flat_map(|status| &status.drains);
    let drains: Vec<_> = all.filter(|drain| domains.contains(&drain.failure_domain)).collect();
    let (remaining, moving) = drains.iter().fold((0, 0), |(left, moving), drain| {
        (left + drain.remaining as usize, moving + drain.moving)
    });
    let stuck: Vec<_> = drains
        .iter()
        .flat_map(|drain| &drain.stuck)
        .map(|vm| format!(". {} cannot migrate: {}", vm.name, vm.message))
        .collect();
    match () {
        () if domains.iter().any(|name| provider.draining().all(|own| own != name)) => {
            Progress::Failed("the drain was cancelled".into())
        }
        () if drains.len() < domains.len() => {
            Progress::Waiting("waiting for the controller".into())
        }
        () if remaining == 0 => Progress::Done(match other_guests(provider, domains) {
            0 => "drained".into(),
            count => format!(
                "drained, but still has {} that no drain migrates",
                counted(count, "other guest")
            ),
        }),
        () => Progress::Waiting(format!(
            "{} left, {moving} migrating{}",
            counted(remaining, "VM"),
            stuck.concat()
        )),
    }
}

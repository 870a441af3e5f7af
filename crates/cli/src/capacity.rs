//! `banlieue capacity`: what the scheduler has allocated, and what is left.

use std::collections::BTreeSet;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use banlieue_api::condition::ConditionType::ProviderReachable;
use banlieue_api::condition::Status;
use banlieue_scheduler::{Candidate, Room, Usage};
use kube::ResourceExt;
use serde::Serialize;

use crate::Backends;
use crate::cluster::Flags;
use crate::output::{Output, Page, Tone, counted};

const BAR_WIDTH: usize = 30;

#[derive(clap::Args)]
pub struct Arguments {
    /// Show the Providers of every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    cluster: Flags,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Domain {
    namespace: String,
    provider: String,
    name: String,
    /// Why it takes no new VMs.
    #[serde(skip_serializing_if = "Option::is_none")]
    state: Option<String>,
    guests: usize,
    resources: Vec<Allocation>,
}

#[derive(Serialize)]
struct Allocation {
    name: String,
    unit: &'static str,
    used: i64,
    allocatable: i64,
}

impl Arguments {
    pub async fn run(self, backends: &Backends) -> Result<ExitCode> {
        let cluster = self.cluster.connect().await?;
        let scope = [Some(cluster.namespace.clone()).filter(|_| !self.all_namespaces)];
        let objects = cluster.objects(&scope).await?;
        let namespaces: BTreeSet<_> =
            objects.providers.iter().filter_map(ResourceExt::namespace).collect();
        let preview = cluster.preview(backends, &scope, objects).await?;
        let domains = namespaces.iter().flat_map(|name| {
            preview.look_at(name, |cluster_state| {
                Vec::from_iter(cluster_state.candidates().map(describe))
            })
        });
        let domains: Vec<_> = domains.collect();
        let place =
            scope[0].as_ref().map_or("any namespace".into(), |name| format!("namespace {name}"));
        ensure!(
            !domains.is_empty(),
            "no Provider in {place} reports a failure domain; see kubectl get providers -A"
        );
        self.output.print(&domains, |page| {
            domains.iter().for_each(|domain| show(page, domain, self.all_namespaces))
        })?;
        Ok(ExitCode::SUCCESS)
    }
}

fn describe(place: Candidate<'_>) -> Domain {
    let provider = &place.provider_info().provider;
    let domain = place.domain();
    let usage = Usage::of(place);
    let allocation = |name: &str, unit, room: Room| Allocation {
        name: name.into(),
        unit,
        used: room.whole - room.left,
        allocatable: room.whole,
    };
    let compute = [
        usage.cpus.map(|room| allocation("cpus", "vCPUs", room)),
        usage.memory_mib.map(|room| allocation("memory", "MiB", room)),
    ];
    let storage = usage.storage_gib.iter().map(|(class, room)| allocation(class, "GiB", *room));
    let is_reachable = |answer| {
        provider
            .status
            .as_ref()
            .is_some_and(|status| status.conditions.is(ProviderReachable, answer))
    };
    let states = [
        (is_reachable(Status::Unknown), "ProviderNotAlive"),
        (is_reachable(Status::False), "Unreachable"),
        (provider.is_paused(), "Paused"),
        (provider.draining().any(|name| name == domain.name), "Draining"),
        (provider.cordons(&domain.name), "Cordoned"),
    ];
    let state = states.into_iter().find(|(holds, _)| *holds).map(|(_, name)| name.into());
    Domain {
        namespace: provider.namespace().unwrap_or_default(),
        provider: provider.name_any(),
        name: domain.name.clone(),
        state: domain.unavailable.map(|why| format!("{why:?}")).or(state),
        guests: usage.guests.try_into().unwrap_or(0),
        resources: compute.into_iter().flatten().chain(storage).collect(),
    }
}

fn show(page: &mut Page, domain: &Domain, shows_namespace: bool) {
    let namespace = if shows_namespace { format!("{}/", domain.namespace) } else { String::new() };
    let state = domain.state.as_ref().map(|state| format!(", {state}")).unwrap_or_default();
    page.gap();
    let about =
        format!("(Provider {}, {}{state})", domain.provider, counted(domain.guests, "guest"));
    page.line(
        "",
        if state.is_empty() { Tone::Plain } else { Tone::Notable },
        &format!("{namespace}{}", domain.name),
        &about,
    );
    for Allocation { name, unit, used, allocatable } in &domain.resources {
        let part = *used as f64 / (*allocatable).max(1) as f64;
        let filled = ((part * BAR_WIDTH as f64).ceil() as usize).min(BAR_WIDTH);
        let tone = match part {
            ..0.75 => Tone::Good,
            ..0.95 => Tone::Notable,
            _ => Tone::Bad,
        };
        let bar = "█".repeat(filled) + &"░".repeat(BAR_WIDTH - filled);
        let figures = format!("{:3.0}%  {used} of {allocatable} {unit}", part * 100.0);
        page.hanging([&format!("  {name:12} "), "    "], tone, &bar, &figures);
    }
}

//! `migrate`.

mod cold;

use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use banlieue_api::backends::BackendKinds;
use banlieue_api::binding::Binding;
use banlieue_api::condition::ConditionType::{Migrating, Ready};
use banlieue_api::condition::{Reason, Status};
use banlieue_api::infrastructure::machine::MachineStatus;
use banlieue_api::migration::{Loss, MigrationDecision, VirtualMachineMigration};
use banlieue_api::moving::MovePhase;
use banlieue_api::names::{annotation, label};
use banlieue_api::provider_class::ProviderClass;
use banlieue_api::vm::{MigrationPolicy, VirtualMachine};
use futures::future::join_all;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::maintenance::find_domains;
use super::{Common, Progress, current, edit, print_line};
use crate::cluster::{Cluster, describe, is_forbidden};
use crate::output::{Page, Tone, counted};
use crate::selection::Selection;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    vms: Selection,
    /// The failure domain to migrate to. If it is on another backend or vCenter, the guest is stopped and its disks are copied
    #[arg(long, value_name = "DOMAIN")]
    to: Option<String>,
    /// Also write the target into the VM's failureDomainSelector, which keeps the VM there even in a drain
    #[arg(long, requires = "to")]
    pin: bool,
    /// Stop the guest and copy its disks. Only those who may not read the Providers need to say so
    #[arg(long, requires = "to", conflicts_with = "pin")]
    cold: bool,
    /// What such a copy may leave behind: TPM, Snapshots or HostDevices
    #[arg(long, requires = "to", value_name = "WHAT", value_delimiter = ',', value_parser = cold::parse_loss)]
    accept_loss: Vec<Loss>,
    /// Destroy the source that such a copy has left
    #[arg(long, conflicts_with_all = ["to", "rollback"])]
    confirm: bool,
    /// Go back to that source, and discard what was written since
    #[arg(long, conflicts_with = "to")]
    rollback: bool,
    #[command(flatten)]
    common: Common,
}

fn domain_of(vm: &VirtualMachine) -> Option<&String> {
    Some(&vm.status.as_ref()?.scheduled.as_ref()?.failure_domain)
}

fn pin_of(vm: &VirtualMachine) -> Option<&String> {
    vm.spec.placement.failure_domain_selector.match_labels.get(label::NAME)
}

/// A merge patch for the spec.
fn pinned_to(domain: Option<&String>) -> Value {
    json!({"placement": {"failureDomainSelector": {"matchLabels": {label::NAME: domain}}}})
}

impl Arguments {
    /// A VM that cannot migrate holds up no other.
    pub async fn run(self) -> Result<ExitCode> {
        let cluster = self.common.cluster.connect().await?;
        let vms = self.vms.read(&cluster).await?;
        let count = vms.len();
        let cold_from = self.providers_to_copy_from(&cluster, &vms).await?;
        let begin = async |vm: VirtualMachine| {
            let name = vm.name_any();
            let outcome =
                self.begin(&cluster, vm, &cold_from).await.map_err(|error| describe(&error));
            outcome
                .inspect_err(|error| Page::remark(Tone::Bad, "error:", error))
                .map_err(|error| (name, error))
        };
        let (mut copies, mut failed) = (Vec::new(), Vec::new());
        for outcome in join_all(vms.into_iter().map(begin)).await {
            outcome.map_or_else(|failure| failed.push(failure), |copy| copies.extend(copy));
        }
        if self.common.wait && !copies.is_empty() {
            failed.extend(cold::await_all(&cluster, &self.common, &copies).await?);
            Page::remark(
                Tone::Plain,
                "done:",
                &format!("{} of {}", count - failed.len(), counted(count, "VM")),
            );
            failed
                .iter()
                .for_each(|(name, cause)| Page::remark(Tone::Bad, &format!("{name}:"), cause));
        }
        Ok(ExitCode::from(u8::from(!failed.is_empty())))
    }

    /// Those of the VMs' Providers from which the target can be reached only by a copy.
    async fn providers_to_copy_from(
        &self,
        cluster: &Cluster,
        vms: &[VirtualMachine],
    ) -> Result<Vec<String>> {
        let placements = Vec::from_iter(vms.iter().filter_map(Binding::of).map(|it| it.placement));
        let Some((to, first)) = self.to.as_ref().zip(placements.first()) else {
            return Ok(Vec::new());
        };
        // The migration itself reports a target that cannot be found.
        let Ok((target, _)) = find_domains(cluster, &first.provider_namespace, to).await else {
            return Ok(Vec::new());
        };
        let class = cluster
            .manager
            .cluster_api::<ProviderClass>()
            .get_opt(&target.spec.provider_class_ref.name)
            .await;
        let Some(backend) = target.backend(class.ok().flatten().as_ref()).map(String::from) else {
            return Ok(Vec::new());
        };
        let stays_running = BackendKinds::named(&backend).is_some_and(|it| it.changes_provider);
        let others = placements.into_iter().filter(|it| it.provider != target.name_any());
        Ok(others
            .filter(|it| it.backend != backend || !stays_running)
            .map(|it| it.provider)
            .collect())
    }

    /// Gives the VirtualMachineMigration, if there is one to wait for.
    async fn begin(
        &self,
        cluster: &Cluster,
        vm: VirtualMachine,
        cold_from: &[String],
    ) -> Result<Option<VirtualMachineMigration>> {
        let is_cold = Binding::of(&vm).is_some_and(|it| {
            it.cold_migration.is_some() || cold_from.contains(&it.placement.provider)
        });
        match &self.to {
            _ if self.confirm => {
                cold::decide(cluster, &vm, MigrationDecision::Confirm).await.map(Some)
            }
            _ if self.rollback => {
                cold::decide(cluster, &vm, MigrationDecision::Rollback).await.map(Some)
            }
            Some(to) if self.cold || is_cold => {
                ensure!(!self.pin, "{to} is on another backend, so leave out --pin");
                cold::request(cluster, &vm, to, &self.accept_loss).await.map(Some)
            }
            _ => self.migrate(cluster, vm).await.map(|()| None),
        }
    }

    async fn migrate(&self, cluster: &Cluster, vm: VirtualMachine) -> Result<()> {
        let name = vm.name_any();
        let from = domain_of(&vm)
            .with_context(|| format!("{name} is not scheduled yet; see banlieue explain {name}"))?;
        ensure!(
            vm.spec.migration_policy != MigrationPolicy::Never,
            "{name} has migrationPolicy never; set it to manual first"
        );
        let mut patch = json!({"metadata": {"annotations": {annotation::MIGRATE: "true"}}});
        // An approval that no migration consumes would approve a later one.
        let migrating = vm.status.as_ref().and_then(|status| status.conditions.get(Migrating));
        if let Some(to) = &self.to {
            let home = Binding::of(&vm)
                .map_or(cluster.namespace.clone(), |it| it.placement.provider_namespace);
            match find_domains(cluster, &home, to).await {
                Ok((_, found)) => ensure!(
                    found == [to.clone()],
                    "{to} is a Provider; name one of {}",
                    found.join(", ")
                ),
                Err(error) if is_forbidden(&error) => {}
                Err(error) => return Err(error),
            }
            ensure!(to != from, "{name} is in {to} already");
            if self.pin {
                patch["spec"] = pinned_to(Some(to));
                patch["metadata"]["annotations"][annotation::MIGRATE_TO] = Value::Null;
            } else {
                if let Some(pinned) = pin_of(&vm).filter(|pinned| *pinned != to) {
                    bail!(
                        "{name} is pinned to {pinned} by its failureDomainSelector; remove that, or add --pin"
                    );
                }
                patch["metadata"]["annotations"][annotation::MIGRATE_TO] = json!(to);
            }
        } else {
            ensure!(
                migrating.is_some(),
                "{name} has no pending migration; add --to DOMAIN, or use banlieue drain {from}"
            );
        }
        let is_migrating = vm.annotations().contains_key(annotation::MOVE);
        ensure!(
            !is_migrating || self.to.is_none(),
            "{name} is already migrating; wait with banlieue migrate {name} --wait"
        );
        // Naming a target only narrows the choice, unless it replaces an earlier one.
        let requested = vm.annotations().get(annotation::MIGRATE_TO);
        let has_new_choice = self.pin
            || (requested.is_some() && self.to.as_ref().is_some_and(|to| Some(to) != requested));
        if let Some(refusal) =
            migrating.filter(|it| !has_new_choice && it.reason == Reason::MoveImpossible.as_str())
        {
            bail!("{name}: {}", refusal.message);
        }
        let edited =
            if is_migrating { vm.clone() } else { edit(cluster, &vm, patch, false).await? };
        print_line(
            &vm,
            &match &self.to {
                Some(to) if self.pin => {
                    format!("migration to {to} requested, and the VM is pinned there")
                }
                Some(to) => format!("migration to {to} requested"),
                None => format!("migration away from {from} approved"),
            },
        );
        let (mut is_impossible, mut has_failed) = (false, false);
        let progress_of = |vm: &VirtualMachine| {
            let status = vm.status.clone().unwrap_or_default();
            let is_consumed = !vm.annotations().contains_key(annotation::MIGRATE);
            let is_ready = current(&status.conditions, Ready, &edited)
                .is_some_and(|ready| ready.status == Status::True);
            // The failure before this approval stays in the status for a moment.
            let is_new = status.conditions.get(Migrating) != migrating;
            let is_cancelled = self.to.is_some()
                && !self.pin
                && !vm.annotations().contains_key(annotation::MIGRATE_TO);
            match (current(&status.conditions, Migrating, &edited), domain_of(vm)) {
                (None, Some(now)) if now != from && is_ready => {
                    Progress::Done(format!("is in {now}"))
                }
                (None, Some(now)) if now == from && is_consumed && is_cancelled => {
                    has_failed = true;
                    Progress::Failed(format!(
                        "it is still in {from}; see kubectl describe vm {name}"
                    ))
                }
                (Some(it), _)
                    if is_new
                        && (it.reason == Reason::MoveImpossible.as_str()
                            || (is_consumed && it.reason == Reason::MoveFailed.as_str())) =>
                {
                    is_impossible = !is_consumed;
                    Progress::Failed(it.message.clone())
                }
                (Some(it), _) if it.reason == Reason::MoveNeedsRestart.as_str() => {
                    Progress::Waiting(format!("{}; run banlieue restart {name}", it.message))
                }
                (Some(it), _) if is_consumed => Progress::Waiting(it.message.clone()),
                _ => Progress::Waiting("waiting for the controller".into()),
            }
        };
        let outcome = self.common.wait_for(cluster, &edited, progress_of).await;
        if has_failed && let Some(cause) = last_failure(cluster, &vm).await {
            bail!("{name}: it is still in {from}: {cause}");
        }
        if is_impossible {
            let annotations = json!({annotation::MIGRATE: null, annotation::MIGRATE_TO: null});
            let mut undo = json!({"metadata": {"annotations": annotations}});
            if self.pin {
                undo["spec"] = pinned_to(pin_of(&vm));
            }
            edit(cluster, &vm, undo, false).await?;
            print_line(&vm, "the migration request was withdrawn");
        }
        outcome
    }
}

/// Once a request for one migration has been spent, only the machine still says why that failed.
async fn last_failure(cluster: &Cluster, vm: &VirtualMachine) -> Option<String> {
    let machine = vm.status.as_ref()?.infrastructure_ref.as_ref()?;
    let kind = GroupVersionKind::gvk(&machine.api_group, "v1alpha1", &machine.kind);
    let api = Api::<DynamicObject>::namespaced_with(
        cluster.manager.client.clone(),
        &cluster.namespace,
        &ApiResource::from_gvk(&kind),
    );
    let status = api.get(&machine.name).await.ok()?.data["status"].take();
    let report = serde_json::from_value::<MachineStatus>(status).ok()?.last_move?;
    (report.phase == MovePhase::Failed).then_some(report.message)
}

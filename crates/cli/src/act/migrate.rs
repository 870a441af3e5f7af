//! `migrate`.

use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use banlieue_api::condition::ConditionType::{Migrating, Ready};
use banlieue_api::condition::{Reason, Status};
use banlieue_api::names::{annotation, label};
use banlieue_api::vm::{MigrationPolicy, VirtualMachine};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::maintenance::find_domains;
use super::{Common, Progress, current, edit, say};
use crate::cluster::is_forbidden;

#[derive(clap::Args)]
pub struct Arguments {
    /// The VirtualMachine
    vm: String,
    /// The failure domain to migrate to
    #[arg(long, value_name = "DOMAIN")]
    to: Option<String>,
    /// Also write the target into the VM's failureDomainSelector, which keeps the VM there even in a drain
    #[arg(long, requires = "to")]
    pin: bool,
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
    pub async fn run(self) -> Result<ExitCode> {
        let cluster = self.common.cluster.connect().await?;
        let vm: VirtualMachine = cluster.get(&self.vm).await?;
        let name = vm.name_any();
        let from = domain_of(&vm)
            .with_context(|| format!("{name} has no place yet; see banlieue explain {name}"))?;
        ensure!(
            vm.spec.migration_policy != MigrationPolicy::Never,
            "{name} has migrationPolicy never; make that manual first"
        );
        let mut patch = json!({"metadata": {"annotations": {annotation::MIGRATE: "true"}}});
        // An approval that no move spends would approve a later one.
        let migrating = vm.status.as_ref().and_then(|status| status.conditions.get(Migrating));
        if let Some(to) = &self.to {
            match find_domains(&cluster, to).await {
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
                "{name} fits where it is; add --to DOMAIN, or use banlieue drain {from}"
            );
        }
        let is_under_way = vm.annotations().contains_key(annotation::MOVE);
        ensure!(
            !is_under_way || self.to.is_none(),
            "{name} is moving; wait for that with banlieue migrate {name} --wait"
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
            if is_under_way { vm.clone() } else { edit(&cluster, &vm, patch, false).await? };
        say(
            &vm,
            &match &self.to {
                Some(to) if self.pin => format!("is to migrate to {to}, and is pinned there"),
                Some(to) => format!("is to migrate to {to}"),
                None => format!("may leave {from}"),
            },
        );
        let mut is_impossible = false;
        let judge = |vm: &VirtualMachine| {
            let (status, is_spent) = (
                vm.status.clone().unwrap_or_default(),
                !vm.annotations().contains_key(annotation::MIGRATE),
            );
            let is_ready = current(&status.conditions, Ready, &edited)
                .is_some_and(|ready| ready.status == Status::True);
            // The failure before this approval stays in the status for a moment.
            let is_news = status.conditions.get(Migrating) != migrating;
            let is_called_off = self.to.is_some()
                && !self.pin
                && !vm.annotations().contains_key(annotation::MIGRATE_TO);
            match (current(&status.conditions, Migrating, &edited), domain_of(vm)) {
                (None, Some(now)) if now != from && is_ready => {
                    Progress::Done(format!("is in {now}"))
                }
                (None, Some(now)) if now == from && is_spent && is_called_off => Progress::Failed(
                    format!("it is still in {from}; see kubectl describe vm {name}"),
                ),
                (Some(it), _)
                    if is_news
                        && (it.reason == Reason::MoveImpossible.as_str()
                            || (is_spent && it.reason == Reason::MoveFailed.as_str())) =>
                {
                    is_impossible = !is_spent;
                    Progress::Failed(it.message.clone())
                }
                (Some(it), _) if it.reason == Reason::MoveNeedsRestart.as_str() => {
                    Progress::UnderWay(format!("{}; run banlieue restart {name}", it.message))
                }
                (Some(it), _) if is_spent => Progress::UnderWay(it.message.clone()),
                _ => Progress::UnderWay("waiting for the controller".into()),
            }
        };
        let outcome = self.common.follow(&cluster, &edited, judge).await;
        if is_impossible {
            let annotations = json!({annotation::MIGRATE: null, annotation::MIGRATE_TO: null});
            let mut undo = json!({"metadata": {"annotations": annotations}});
            if self.pin {
                undo["spec"] = pinned_to(pin_of(&vm));
            }
            edit(&cluster, &vm, undo, false).await?;
            say(&vm, "stays, and the edit is undone");
        }
        outcome.map(|()| ExitCode::SUCCESS)
    }
}

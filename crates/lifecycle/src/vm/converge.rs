//! Brings the record, the addresses and the machine in line with a binding, and handles the phases in
//! which something stands in the way of that.

use banlieue_api::availability::Failover;
use banlieue_api::binding::{Binding, CreationRecord};
use banlieue_api::common::PowerState;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::Identity;
use banlieue_api::infrastructure::machine::MachineState;
use banlieue_api::moving::MovePhase;
use banlieue_api::names::annotation;
use banlieue_api::stored;
use banlieue_scheduler::View;
use kube::ResourceExt;

use super::authorize::Authorization;
use super::build;
use super::decision::{Action, Decision, MigrationBlocked, Outcome};
use super::machine_view::{MachineView, PAUSED_BY_VM};
use super::observation::Observation;
use super::record::Record;
use super::request::Demand;

/// Adds the actions that make `binding` real. The record comes first, so that after a crash nothing
/// exists that the VirtualMachine does not know of.
pub fn apply(
    seen: &Observation<'_>,
    view: &View,
    binding: Binding,
    creation: CreationRecord,
    mut decision: Decision,
) -> Decision {
    let old = &seen.record;
    let begins_migration = binding.moving.is_some() && !old.is_migrating();
    let blocked = decision.findings.migration_blocked.as_ref();
    let migration_target = old
        .migration_target
        .clone()
        .filter(|target| !is_target_spent(seen, &binding, target, blocked));
    let is_spent = old.migration_target.is_some() && migration_target.is_none();
    let warning = migration_failure(seen).filter(|_| is_spent).map(Action::Warn);
    let failover = failover(seen, view, &binding, migration_target.is_some());
    let addresses = match creation.provider_id {
        Some(_) => Some(Action::CheckAddresses),
        None => names_a_pool(&binding).then(|| {
            Action::ClaimAddresses(Box::new(build::blueprint(
                &seen.vm.spec,
                &binding,
                &creation,
                String::new(),
            )))
        }),
    };
    let record = Record {
        identity: Some(binding.identity.clone()),
        binding: Some(binding),
        has_first_format_user_data: creation.provider_id.is_some()
            && has_first_format_user_data(seen),
        creation,
        refusals: old.refusals.clone(),
        deletion_passed_to: None,
        migration_approval: old.migration_approval.clone().filter(|_| !begins_migration),
        force_stop: old.force_stop.clone().filter(|request| is_outstanding(seen, request)),
        migration_target,
    };
    decision.actions.push(Action::WriteRecord(Box::new(record)));
    decision.actions.extend(warning);
    decision.actions.extend(addresses);
    decision.actions.push(Action::ApplyMachine(failover));
    decision
}

/// Whether the stop or the restart that a force names is asked for, and has yet to be seen done.
fn is_outstanding(seen: &Observation<'_>, request: &String) -> bool {
    let Some(machine) = &seen.machine else { return false };
    let off = PowerState::PoweredOff;
    if seen.vm.spec.desired_power_state == off {
        let is_told = machine.blueprint.settings.desired_power_state == off && machine.is_current();
        return request == "true" && !(is_told && machine.is(MachineState::Ready));
    }
    let restart = seen.vm.annotations().get(annotation::RESTART);
    restart == Some(request) && restart != machine.annotation(annotation::RESTARTED)
}

/// Whether the request to migrate to `target` has had its effect. A request that cannot be met
/// gives way to a drain, which it would otherwise block.
fn is_target_spent(
    seen: &Observation<'_>,
    binding: &Binding,
    target: &str,
    blocked: Option<&MigrationBlocked>,
) -> bool {
    let blocks_drain = matches!(blocked, Some(MigrationBlocked::Impossible(_)))
        && seen.is_draining(&binding.placement);
    binding.moving.is_none()
        && (target == binding.placement.failure_domain
            || seen.record.is_migrating()
            || blocks_drain)
}

/// Why the migration that the record names has failed, if it has.
fn migration_failure(seen: &Observation<'_>) -> Option<Problem> {
    let migration = seen.record.binding.as_ref()?.moving.as_ref()?;
    let report = seen.machine.as_ref()?.status.move_of(&migration.id)?;
    let message = format!("the migration to {} failed: {}", report.failure_domain, report.message);
    (report.phase == MovePhase::Failed).then(|| Problem::new(Reason::MoveFailed, message))
}

/// What the hypervisor must know to restart a highly available VM.
fn failover(
    seen: &Observation<'_>,
    view: &View,
    binding: &Binding,
    has_target: bool,
) -> Option<Failover> {
    if !binding.class.spec.high_availability.enabled {
        return None;
    }
    let mut demand = Demand::held(seen, &binding.class);
    if !has_target {
        // A request to migrate narrows the rules, and this decision may be the one that removes it.
        std::sync::Arc::make_mut(&mut demand.vm_info).rules = seen.vm.spec.placement.clone();
    }
    let pinned = seen.vm.spec.migration_policy != banlieue_api::vm::MigrationPolicy::Automatic;
    let request = demand.at(seen, &binding.placement);
    Some(Failover { pinned, ..banlieue_scheduler::failover(&request, binding, view) })
}

fn has_first_format_user_data(seen: &Observation<'_>) -> bool {
    let of_machine = seen.machine.as_ref().and_then(|machine| machine.meta.annotations.as_ref());
    seen.vm.spec.user_data.is_some()
        && (seen.record.has_first_format_user_data
            || of_machine.is_some_and(stored::has_first_format_user_data))
}

fn names_a_pool(binding: &Binding) -> bool {
    binding.class.spec.network.interfaces.iter().any(|interface| interface.ipam.pool.is_some())
}

pub fn release_addresses(record: &Record, lives_on: bool) -> Action {
    let is_expected = record
        .binding
        .as_ref()
        .is_some_and(|binding| names_a_pool(binding) || !binding.addresses.is_empty());
    Action::ReleaseAddresses { lives_on, is_expected }
}

/// Passes the pause on to the machine, or the provider would go on enforcing the power state.
pub fn pause(seen: &Observation<'_>) -> Decision {
    let key = annotation::CLUSTER_API_PAUSED;
    let running =
        seen.machine.as_ref().filter(|it| it.made_by_controller && it.annotation(key).is_none());
    let action = running.map(|_| Action::AnnotateMachine(key, Some(PAUSED_BY_VM.into())));
    Decision::new(Vec::from_iter(action), Outcome::Paused)
}

pub fn name_conflict() -> Decision {
    let message =
        "a machine of this name exists that no VirtualMachine made; rename one of the two";
    Decision::blocked(Problem::new(Reason::VMNameConflict, message)).with_foreign_machine()
}

/// The VM keeps its earlier id, because its files are named after that.
pub fn take_earlier_id(seen: &Observation<'_>, identity: Identity) -> Decision {
    let binding = seen
        .record
        .binding
        .clone()
        .map(|binding| Binding { identity: identity.clone(), ..binding });
    let record = Record { identity: Some(identity), binding, ..seen.record.clone() };
    Decision::new(vec![Action::WriteRecord(Box::new(record))], Outcome::Outdated)
}

pub fn replace_machine(
    machine: &MachineView,
    binding: &Binding,
    authorization: Authorization,
) -> Decision {
    // A machine that has created nothing needs no authorization to go.
    let authorize = (!machine.creation.is_empty())
        .then(|| Action::AuthorizeDeletion(authorization, binding.identity.id.clone()));
    let actions = authorize.into_iter().chain([Action::DeleteMachine]).collect();
    let problem =
        Problem::new(Reason::Pending, "waiting for an earlier machine of this name to go");
    Decision::new(actions, Outcome::Blocked(problem)).with_foreign_machine()
}

//! Chooses another host for a highly available VM whose own is fenced. The provider carries that out as
//! a migration, and [`super::Record::merge`] takes note of how it ended.

use std::sync::Arc;
use std::time::Duration;

use banlieue_api::binding::{Binding, Move};
use banlieue_api::common::PowerState;
use banlieue_api::condition::ConditionType::Migrating;
use banlieue_api::infrastructure::machine::MachineState;
use banlieue_api::moving::MovePhase;
use banlieue_scheduler::{Candidate, Origin, PlacedVm, VmInfo};

use super::decision::{Decision, MigrationBlocked};
use super::observation::Observation;
use super::phase::is_paused;
use super::request::{Demand, best_place};
use super::targets;

/// After every host that could take the VM has failed to.
const RETRY: Duration = Duration::from_secs(15);
/// A VM of a higher priority that makes no progress holds up the others for no longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
const QUEUE_RECHECK: Duration = Duration::from_millis(200);

/// Only hosts with a Provider each report shared storage. Other hypervisors restart VMs by themselves.
pub fn is_due(seen: &Observation<'_>, binding: &Binding, here: Candidate<'_>) -> bool {
    let provider = &here.provider_info().provider;
    let is_seen_running = provider.reaches(here.domain())
        && seen.machine.as_ref().is_some_and(|machine| {
            machine.is(MachineState::Ready)
                && machine.status.observed_power_state != Some(PowerState::PoweredOff)
        });
    binding.class.spec.high_availability.enabled
        && provider.has_fenced(&here.domain().name)
        && provider.shared_storage().next().is_some()
        && !is_seen_running
        && !seen.is_deleting()
}

pub fn begin(
    seen: &Observation<'_>,
    binding: &Binding,
    here: Candidate<'_>,
    decision: &mut Decision,
) -> Result<Move, MigrationBlocked> {
    let machine = seen.machine.as_ref().filter(|it| it.blueprint.settings.move_to.is_none());
    let machine = machine.ok_or(MigrationBlocked::Waiting("waiting for the provider"))?;
    let mut demand = Demand::held(seen, &binding.class);
    Arc::make_mut(&mut demand.vm_info).add_claimed(&demand.class, &binding.addresses);
    if must_queue(seen, &demand.vm_info, here) {
        decision.requeue = Some(QUEUE_RECHECK);
        return Err(MigrationBlocked::Waiting("waiting for VMs of a higher restartPriority"));
    }

    let last = machine.status.last_move.as_ref().filter(|last| last.phase == MovePhase::Failed);
    let refusals = last.map_or(&[][..], |last| &last.refused_by);
    let placement = &binding.placement;
    let request =
        demand.request(Origin::Placed { placement, changes_provider: true, fails_over: true });
    let refused_by = here.view().places_named(refusals);
    let target = best_place(request, &refused_by, here.view()).map_err(|unschedulable| {
        decision.waits.push(unschedulable.wait);
        MigrationBlocked::Impossible(format!("it cannot fail over: {}", unschedulable.problem))
    })?;
    if let Some(last) = last.filter(|_| refusals.contains(&target.domain().name))
        && let Some(rest) = RETRY.checked_sub(seen.now.duration_since(last.since.0).unsigned_abs())
    {
        decision.requeue = Some(rest);
        let message = format!("it cannot fail over to {}: {}", last.failure_domain, last.message);
        return Err(MigrationBlocked::Failed(message));
    }
    let to = targets::resolve(&demand.class, placement.image.clone(), target, seen.now);
    Ok(Move { fails_over: true, ..Move::new(seen.fresh.migration.clone(), to) })
}

/// Whether a VM that matters more has yet to leave. It gets the room first, and is started first.
fn must_queue(seen: &Observation<'_>, own: &VmInfo, here: Candidate<'_>) -> bool {
    let noticed = seen.vm.status.as_ref().and_then(|status| status.conditions.get(Migrating));
    let waited =
        noticed.map(|it| seen.now.duration_since(it.last_transition_time.0).unsigned_abs());
    let goes_first = |PlacedVm { vm_info: other, .. }: &PlacedVm| {
        other.is_highly_available
            && other.restart_priority > own.restart_priority
            && seen.catalog.vm(&other.namespace, &other.name).is_some_and(|vm| {
                !is_paused(&vm) && vm.status.as_ref().is_none_or(|status| !status.migration_stuck)
            })
    };
    waited < Some(LONGEST_WAIT) && here.view().placed_vms_at(here.place()).any(goes_first)
}

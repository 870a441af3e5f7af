//! Migrates a VM that may as well stay, where its Provider asks for even loads.

use std::sync::Arc;
use std::time::Duration;

use banlieue_api::binding::{Binding, Move};
use banlieue_api::common::PowerState;
use banlieue_api::infrastructure::machine::MachineState;
use banlieue_api::moving::MovePhase;
use banlieue_scheduler::{Candidate, Request, rebalance};

use super::decision::Decision;
use super::observation::Observation;
use super::request::Demand;
use super::{migrate, targets};

/// Nothing announces that another failure domain has become emptier.
const INTERVAL: Duration = Duration::from_secs(120);
const REST_AFTER_ARRIVAL: Duration = Duration::from_secs(30 * 60);
const REST_AFTER_FAILURE: Duration = Duration::from_secs(24 * 3600);

pub fn is_wanted(seen: &Observation<'_>, here: Candidate<'_>) -> bool {
    rebalance::settings(here).is_some() && !migrate::needs_approval(&seen.vm.spec, false)
}

pub fn begin(
    seen: &Observation<'_>,
    binding: &Binding,
    here: Candidate<'_>,
    decision: &mut Decision,
) -> Option<Move> {
    if !is_wanted(seen, here) {
        return None;
    }
    decision.requeue.get_or_insert(INTERVAL);
    let machine =
        seen.machine.as_ref().filter(|it| it.is_at_rest() && it.is(MachineState::Ready))?;
    let is_resting = machine.status.last_move.as_ref().is_some_and(|last| {
        let rest =
            if last.phase == MovePhase::Failed { REST_AFTER_FAILURE } else { REST_AFTER_ARRIVAL };
        seen.now.duration_since(last.since.0).unsigned_abs() < rest
    });
    // A VM that is leaving still counts here, so a second one could leave in vain and have to return.
    let is_another_leaving = migrate::count_running(seen, here) > 0;
    if is_resting
        || is_another_leaving
        || machine.status.observed_power_state != Some(PowerState::PoweredOn)
    {
        return None;
    }
    let mut demand = Demand::held(seen, &binding.class);
    Arc::make_mut(&mut demand.vm_info).add_claimed(&demand.class, &binding.addresses);
    let refusals = machine.status.last_move.as_ref().map_or(&[][..], |last| &last.refused_by);
    let refused_by = here.view().places_named(refusals);
    let request = Request { refused_by: &refused_by, ..demand.at(seen, &binding.placement) };
    let target = rebalance::better_place(&request, here)?;
    let kept = (target.provider_key() == here.provider_key()).then_some(&demand.class);
    banlieue_scheduler::may_use_classes(&request, kept, target).ok()?;
    let to = targets::resolve(&demand.class, binding.placement.image.clone(), target, seen.now);
    Some(Move { rebalances: true, ..Move::new(seen.fresh.migration.clone(), to) })
}

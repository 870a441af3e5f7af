//! Starts a new VM. If its host has no room for it, the controller may place it elsewhere.
//!
//! The provider offers that by recording `never_ran`, and removes the offer before it tries again.
//! The controller authorizes the deletion only of a version of the machine that has the offer. So a
//! VM is never both started and destroyed.

use std::ops::ControlFlow::Continue;

use banlieue_api::condition::ConditionType::Ready;
use banlieue_api::condition::Reason;
use banlieue_api::infrastructure::machine::MachineState;
use k8s_openapi::jiff::SignedDuration;

use super::State;
use super::decision::{DONE, Flow, Outcome, Step, poll, stop};
use super::power::{self, Power};
use crate::{Edit, ErrorKind};

/// How long the controller has to answer the offer.
const TIME_TO_ANSWER: SignedDuration = SignedDuration::from_secs(20);
/// How long after the offer the VM may still be destroyed. After that it is retained.
const TIME_TO_DESTROY: SignedDuration = SignedDuration::from_secs(300);

pub(super) fn start(state: &mut State) -> Flow {
    let edits = &state.findings.accepted_edits;
    let has_edits = !edits.is_empty();
    // What a start depends on must be seen to be there first.
    let must_be_seen = |edit: &Edit| edit.guards_start() || *edit == Edit::HighAvailability;
    if !state.snapshots.is_empty() || edits.iter().any(must_be_seen) {
        return state.observe_again(Vec::new());
    }
    match power::step(state)? {
        Power::Refused(error)
            if error.kind == ErrorKind::OutOfCapacity && state.spec.is_made_by_controller =>
        {
            let offer = state.record_with(|record| record.never_ran = Some(state.clock.now));
            stop(vec![offer], Step::Finish(Outcome::Failed(error.into())))
        }
        // The status must show the VM as it is after the edits.
        Power::Reached | Power::Waiting(_) if has_edits => state.observe_again(Vec::new()),
        power => power.conclude(state),
    }
}

/// Leaves the VM off while the offer stands, and then withdraws the offer.
pub(super) fn await_controller(state: &mut State) -> Flow {
    let Some(age) = age_of_offer(state) else { return DONE };
    if age >= TIME_TO_ANSWER || !state.is_off() {
        return Continue(vec![state.record_with(|record| record.never_ran = None)]);
    }
    // The status keeps the backend's own words for the refusal.
    let is_shown = state.status.state == Some(MachineState::OutOfCapacity);
    let shown = state.status.conditions.get(Ready).filter(|_| is_shown);
    let message = shown.map_or("the host has no room to start the VM", |ready| &ready.message);
    poll(Reason::OutOfCapacity, message, (TIME_TO_ANSWER - age).unsigned_abs())
}

/// Whether a VM that was offered as never having run may have been started by hand since.
pub(super) fn is_offer_outdated(state: &State) -> bool {
    let is_on = state.vm().is_some() && !state.is_off();
    age_of_offer(state).is_some_and(|age| age > TIME_TO_DESTROY || is_on)
}

fn age_of_offer(state: &State) -> Option<SignedDuration> {
    Some(state.clock.now.duration_since(state.record.never_ran?).abs())
}

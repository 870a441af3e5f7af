//! Keeps a VM ready to fail over, and hands it to another host once its own is fenced.
//!
//! The fenced host's own provider does that. It is the only one that could start the VM there, and it
//! reconciles each machine in turn, so it never does both.

use std::ops::ControlFlow::Continue;
use std::time::Duration;

use banlieue_api::common::PowerState;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::moving::MovePhase;

use super::decision::{
    Action, DONE, Flow, Outcome, Read, Step, Write, finish, need, or_fail, stop, unless_outage,
    wait,
};
use super::lookup::Lookup;
use super::state::State;
use super::{delete, migrate};
use crate::{FailoverOrder, MigrationProgress, RunState};

const RETRY: Duration = Duration::from_secs(1);
const TARGET_TIMEOUT: Duration = Duration::from_secs(30);
const SAVE_RETRY: Duration = Duration::from_secs(10);

/// Ends the reconcile if the machine names a failover, or a migration that its dead host cannot finish.
pub(super) fn run(state: &mut State) -> Flow {
    let settings = &state.spec.blueprint.settings;
    let target = settings.move_to.clone().filter(|_| state.wants_migration());
    let Some(target) = target.filter(|_| state.environment.can_fail_over) else { return DONE };
    let is_fenced = delete::fenced_domain(state).is_some();
    // Any other VM loses nothing by waiting, and its migration goes on when the host returns.
    let must_leave = state.spec.is_deleting || settings.high_availability.is_some();
    if !(target.failover || is_fenced && must_leave) {
        return DONE;
    }
    if state.migration_phase() == Some(MovePhase::Arrived) {
        return finish(Outcome::Silent);
    }
    let is_silent = match need(state.facts.observation.as_ref(), Read::Vm)? {
        Err(error) if error.is_outage() => true,
        observation => or_fail(observation).map_continue(|()| false)?,
    };
    let order = match state.run_state().filter(|_| !is_silent) {
        _ if !target.failover && is_silent => FailoverOrder::EndMigration,
        _ if !target.failover => return DONE,
        Some(run_state) if *run_state != RunState::Off => FailoverOrder::Undo,
        // A host whose pool is not mounted yet cannot see that the VM has left, so only the target can tell.
        _ if target.cancelled => FailoverOrder::Cancel,
        _ if is_fenced => FailoverOrder::Restart,
        // Either this provider has yet to hear of the fence, or the controller of its end.
        _ => return wait(Reason::OutOfService, "waiting until the fence is confirmed"),
    };

    let result = state.attempt(Vec::new(), Action::FailOver(target.clone(), order))?;
    state.lookup = Lookup::Unknown;
    if let (Err(error), false) = (&result, order == FailoverOrder::EndMigration) {
        // The target starts nothing before it is told to, so one that stays out of reach can be given up.
        let waited =
            state.migration().map(|it| state.clock.now.duration_since(it.since.0).unsigned_abs());
        let is_given_up = error.is_definite()
            || waited > Some(TARGET_TIMEOUT) && (error.is_outage() || order == FailoverOrder::Undo);
        state.facts.migration =
            is_given_up.then(|| MigrationProgress::Unsuitable(error.message.clone()));
    }
    let events = migrate::note_progress(state, &target, result);
    if let Some(report) = &mut state.findings.last_migration
        && (order, report.phase) == (FailoverOrder::EndMigration, MovePhase::Failed)
    {
        report.given_up = Some(target.id.clone());
    }
    let message = state.migration().map(|report| report.message.clone()).unwrap_or_default();
    stop(events, Step::Finish(Outcome::Polling(Problem::new(Reason::OutOfService, message), RETRY)))
}

/// Autostart would have brought the VM back with its host, whatever `onGuestShutdown` says.
pub(super) fn forget_run(state: &mut State) -> Flow {
    let went_with_host = state.vm().is_some_and(|vm| vm.hardware.can_fail_over && vm.may_have_left)
        && state.status.observed_power_state == Some(PowerState::PoweredOn);
    let is_due = went_with_host && state.record.has_run && !state.spec.is_deleting;
    Continue(Vec::from_iter(is_due.then(|| state.record_with(|record| record.has_run = false))))
}

/// While the fence stands, silence is taken for proof that the VM is off. So it must stay off.
pub(super) fn hold(state: &mut State) -> Flow {
    let is_held = state.vm().is_some_and(|vm| vm.hardware.can_fail_over) && state.is_off();
    match delete::fenced_domain(state).filter(|_| is_held && !state.spec.is_deleting) {
        Some(domain) => wait(
            Reason::OutOfService,
            format!(
                "{domain} answers again; to start the VM there, run banlieue uncordon {domain}"
            ),
        ),
        None => DONE,
    }
}

pub(super) fn save_definition(state: &mut State) -> Flow {
    if !state.vm().is_some_and(|vm| vm.hardware.needs_saving) {
        return DONE;
    }
    let result = state.attempt(Vec::new(), Action::SaveDefinition)?;
    unless_outage(result.clone())?;
    let Lookup::Found(vm) = &mut state.lookup else { return DONE };
    vm.hardware.needs_saving = result.is_err();
    let Err(error) = result else { return DONE };
    state.recheck_within(SAVE_RETRY);
    Continue(vec![Write::Warning(error.during("save the definition for a failover").into())])
}

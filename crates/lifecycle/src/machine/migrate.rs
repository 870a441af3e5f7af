//! Migrates a VM to the target that its machine names, one step in each reconcile.

use std::time::Duration;

use banlieue_api::condition::{MESSAGE_LIMIT, Problem, Reason, clip};
use banlieue_api::moving::{MovePhase, MoveReport, MoveTarget, REFUSAL_LIMIT};

use super::decision::{Action, DONE, Flow, Outcome, Step, Write, finish, stop};
use super::lookup::Lookup;
use super::{State, snapshot};
use crate::{MigrationProgress, RunState};

const POLL: Duration = Duration::from_secs(1);
/// After an error, which leaves it open where the VM is.
const RETRY: Duration = Duration::from_secs(5);

impl State {
    /// The report on the migration that the spec names.
    pub fn migration(&self) -> Option<&MoveReport> {
        let target = self.spec.blueprint.settings.move_to.as_ref()?;
        self.findings.last_migration.as_ref().filter(|report| report.id == target.id)
    }

    pub fn migration_phase(&self) -> Option<MovePhase> {
        self.migration().map(|report| report.phase)
    }

    /// Whether the spec names a migration that has not failed.
    pub fn wants_migration(&self) -> bool {
        self.spec.blueprint.settings.move_to.is_some()
            && self.migration_phase() != Some(MovePhase::Failed)
    }

    /// Whether that migration has begun, and is not just asked for or waiting for a restart.
    pub(super) fn is_migrating(&self) -> bool {
        matches!(self.migration_phase(), Some(MovePhase::Moving | MovePhase::Arrived))
    }
}

/// Ends the reconcile, unless there is no migration or it waits for a restart.
pub(super) fn run(state: &mut State) -> Flow {
    let target = state.spec.blueprint.settings.move_to.clone();
    let Some(target) = target.filter(|_| state.wants_migration()) else { return DONE };
    if state.migration_phase() == Some(MovePhase::Arrived) {
        // The controller now points the machine at the target.
        return finish(Outcome::Silent);
    }
    if let Some(message) = why_it_waits(state, &target) {
        match target.live_only {
            true => note_failure(state, &target, "the VM cannot migrate while it runs", 0),
            false => _ = note(state, &target, MovePhase::AwaitingRestart, &message),
        }
        return DONE;
    }

    let result = state.attempt(Vec::new(), Action::Migrate(target.clone()))?;
    // The VM may be anywhere by now, so the status keeps what it last said about it.
    state.lookup = Lookup::Unknown;
    state.findings.recheck = Some(if result.is_ok() { POLL } else { RETRY });
    let events = note_progress(state, &target, result);
    stop(events, Step::Finish(Outcome::Ready))
}

/// Puts what the backend has said into the report, and returns the Events for it.
pub(super) fn note_progress(
    state: &mut State,
    target: &MoveTarget,
    result: super::decision::Answer,
) -> Vec<Write> {
    let intent = state.facts.intent_on_target.take();
    let mut events = Vec::new();
    match state.facts.migration.take() {
        None => {
            let cause = result.err().map(|error| error.message).unwrap_or_default();
            note(state, target, MovePhase::Moving, &cause);
        }
        Some(MigrationProgress::Running { message, task }) => {
            note(state, target, MovePhase::Moving, &message).task = task;
        }
        Some(MigrationProgress::Arrived) => {
            note(state, target, MovePhase::Arrived, "it has arrived").intent = intent;
        }
        Some(MigrationProgress::ArrivedWithProblems(cause)) => {
            let place = &target.failure_domain;
            let message =
                format!("the VM is in {place}, but its migration failed at the end: {cause}");
            note(state, target, MovePhase::Arrived, &message).intent = intent;
            events.push(Write::Warning(Problem::new(Reason::MoveFailed, message)));
        }
        Some(MigrationProgress::Failed(cause)) => note_failure(state, target, &cause, 1),
        Some(MigrationProgress::Unsuitable(cause)) => note_failure(state, target, &cause, 0),
    }
    events
}

/// A migration that was cancelled says nothing about its target, and does not delay the next.
fn note_failure(state: &mut State, target: &MoveTarget, cause: &str, failures: u32) {
    let cause = snapshot::with_object_names(state, cause);
    let report = note(state, target, MovePhase::Failed, &cause);
    if target.cancelled {
        report.failures = 0;
        return report.refused_by.clear();
    }
    report.failures = report.failures.saturating_add(failures);
    report.refused_by.retain(|domain| *domain != target.failure_domain);
    report.refused_by.drain(..report.refused_by.len().saturating_sub(REFUSAL_LIMIT - 1));
    report.refused_by.push(target.failure_domain.clone());
}

fn why_it_waits(state: &State, target: &MoveTarget) -> Option<String> {
    if state.rescue_holds_migration() && !target.cancelled && !state.is_migrating() {
        return Some("the VM migrates once rescue is removed".into());
    }
    let cause = why_not_live(state, target)?;
    Some(format!("the VM migrates at its next restart, because of {cause}"))
}

/// What ties a running VM to its host, if its migration has yet to begin.
fn why_not_live(state: &State, target: &MoveTarget) -> Option<String> {
    let vm = state.vm().filter(|_| !target.cancelled && !state.is_migrating())?;
    let must_go_live = vm.state != RunState::Off && vm.failure_domain != target.failure_domain;
    vm.hardware.bound_to_host.clone().filter(|_| must_go_live)
}

/// Replaces the report that goes into the status.
fn note<'a>(
    state: &'a mut State,
    target: &MoveTarget,
    phase: MovePhase,
    message: &str,
) -> &'a mut MoveReport {
    let same_phase = state.migration().filter(|report| report.phase == phase);
    let last = state.findings.last_migration.as_ref().filter(|_| phase != MovePhase::Arrived);
    let report = MoveReport {
        id: target.id.clone(),
        failure_domain: target.failure_domain.clone(),
        phase,
        message: clip(message, MESSAGE_LIMIT).into(),
        task: state.migration().and_then(|report| report.task.clone()),
        intent: None,
        failures: last.map_or(0, |last| last.failures),
        refused_by: last.map(|last| last.refused_by.clone()).unwrap_or_default(),
        given_up: last.and_then(|last| last.given_up.clone()),
        since: same_phase.map_or_else(|| state.time(), |report| report.since.clone()),
    };
    state.findings.last_migration.insert(report)
}

//! Takes one step towards the power state that is due.

use std::time::Duration;

use banlieue_api::common::PowerState;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::names::annotation;
use banlieue_runtime::{Error, Next};
use tokio::time::Instant;

use super::power::PowerStep;
use super::slots::Urgency;
use super::{Outcome, Pass, Reach, Step};
use crate::{Backend, ErrorKind, PowerAction, RunState};

const START_RECHECK: Duration = Duration::from_secs(10);

impl<B: Backend> Pass<'_, B> {
    /// A guest must not run without its firewall, nor take a missing volume for an empty one.
    pub(super) fn start_obstacle(&self) -> Option<Problem> {
        self.volumes.obstacles.first().cloned().or_else(|| self.failed_start_guard())
    }

    pub(super) async fn step_power(&self, reach: &Reach<B>) -> Result<Step, Error> {
        let Some(vm) = self.vm() else { return Ok(Step::Idle) };
        let (subject, desired) = (self.subject(reach), self.next_power_state());
        if vm.state == RunState::Off && desired != PowerState::PoweredOff && self.stays_off() {
            let (reason, cause) = match vm.was_shut_down_by_guest {
                true => (Reason::GuestShutDown, "the guest has shut down"),
                false => (Reason::Stopped, "the VM has stopped"),
            };
            let message = format!(
                "{cause}, and onGuestShutdown is Stay; to start it, give the annotation {} a new value",
                annotation::RESTART
            );
            return Ok(Step::End(Outcome::Waiting(Problem::new(reason, message), Next::OnChange)));
        }
        if let Some(obstacle) = self
            .start_obstacle()
            .filter(|_| vm.state == RunState::Off && desired != PowerState::PoweredOff)
        {
            let problem =
                Problem::new(obstacle.reason, format!("the VM is not started: {obstacle}"));
            return Ok(Step::End(Outcome::Waiting(problem, Next::After(START_RECHECK))));
        }
        let step = {
            let (mut all, now) = (self.context.power_attempts.lock(), Instant::now());
            let mut attempts = all.get(&self.identity.id).copied().unwrap_or_default();
            let step = attempts.next(desired, &vm.state, subject.shutdown_timeout(), now);
            // A step that is not taken must not count towards the guest's time.
            if matches!(step, PowerStep::Act(_))
                && let Some(waiting) = self.await_slot(reach, Urgency::First)
            {
                return Ok(Step::End(waiting));
            }
            if attempts.is_idle(now) {
                all.remove(&self.identity.id);
            } else {
                all.insert(self.identity.id.clone(), attempts);
            }
            step
        };
        let action = match step {
            PowerStep::Reached => return Ok(Step::End(Outcome::Settled)),
            PowerStep::Wait(delay) => {
                return Ok(Step::End(Outcome::Waiting(waiting_in(&vm.state), Next::After(delay))));
            }
            PowerStep::Act(action) => action,
        };
        let (call, reason, note) = match action {
            PowerAction::Run => ("run", "Started", "the VM was started or resumed"),
            PowerAction::Suspend => ("suspend", "Suspended", "the VM was suspended"),
            PowerAction::Shutdown | PowerAction::RepeatShutdown => {
                ("shutdown", "ShuttingDown", "the guest was asked to shut down")
            }
            PowerAction::ForceOff => (
                "force_off",
                "ForcedOff",
                "the guest had crashed or did not shut down in time, so its power was cut",
            ),
        };
        match self
            .context
            .change(call, &self.identity, reach.backend.power(&subject, vm, action))
            .await
        {
            Ok(()) => self.context.role.events.normal(&self.machine, reason, note).await,
            // The state changed under the action, or the guest refused: the next look tells which.
            Err(error)
                if matches!(error.kind, ErrorKind::Gone | ErrorKind::Busy)
                    && call == "shutdown" => {}
            Err(error) => return Err(error.into()),
        }
        Ok(Step::Acted)
    }
}

fn waiting_in(state: &RunState) -> Problem {
    match state {
        RunState::Busy(what) => Problem::new(Reason::BackendBusy, format!("waiting for {what}")),
        RunState::Stalled(cause) => Problem::new(Reason::OutOfCapacity, cause),
        _ => Problem::new(Reason::PowerChanging, "waiting for the guest to shut down"),
    }
}

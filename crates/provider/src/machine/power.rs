//! The next step towards a power state. Pure.

use std::time::Duration;

use banlieue_api::common::PowerState;
use tokio::time::Instant;

use crate::{PowerAction, RunState};

/// A guest that is still booting misses a shutdown request, so it is repeated.
const REPEAT: Duration = Duration::from_secs(10);

/// When an action that takes its time was first and last asked for. A restart of the provider
/// forgets this, which only gives the guest longer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attempts {
    shutdown: Option<(Instant, Instant)>,
    resumed_stall: Option<Instant>,
}

#[derive(Debug, PartialEq)]
pub enum PowerStep {
    Reached,
    Act(PowerAction),
    Wait(Duration),
}

impl Attempts {
    /// Takes note of the step that it returns.
    pub fn next(
        &mut self,
        desired: PowerState,
        state: &RunState,
        timeout: Duration,
        now: Instant,
    ) -> PowerStep {
        if desired != PowerState::PoweredOff || *state == RunState::Off {
            self.shutdown = None;
        }
        match (desired, state) {
            (PowerState::PoweredOn, RunState::Running)
            | (PowerState::PoweredOff, RunState::Off)
            | (PowerState::Suspended, RunState::Suspended) => PowerStep::Reached,
            (_, RunState::Busy(_)) => PowerStep::Wait(REPEAT),
            (_, RunState::Crashed) => PowerStep::Act(PowerAction::ForceOff),
            (PowerState::PoweredOff, RunState::Running | RunState::Stalled(_)) => {
                self.shut_down(timeout, now)
            }
            (_, RunState::Stalled(_)) => match self.resumed_stall.filter(|at| now < *at + REPEAT) {
                Some(at) => PowerStep::Wait(at + REPEAT - now),
                None => {
                    self.resumed_stall = Some(now);
                    PowerStep::Act(PowerAction::Run)
                }
            },
            (PowerState::Suspended, RunState::Running) => PowerStep::Act(PowerAction::Suspend),
            // Only a running guest can be suspended, or can shut down cleanly.
            (_, RunState::Off | RunState::Suspended) => PowerStep::Act(PowerAction::Run),
        }
    }

    pub fn is_idle(&self, now: Instant) -> bool {
        self.shutdown.is_none() && self.resumed_stall.is_none_or(|at| at + REPEAT <= now)
    }

    fn shut_down(&mut self, timeout: Duration, now: Instant) -> PowerStep {
        let Some((first, last)) = &mut self.shutdown else {
            self.shutdown = Some((now, now));
            return PowerStep::Act(PowerAction::Shutdown);
        };
        let (deadline, repeat) = (*first + timeout, *last + REPEAT);
        if now >= deadline {
            PowerStep::Act(PowerAction::ForceOff)
        } else if now >= repeat {
            *last = now;
            PowerStep::Act(PowerAction::RepeatShutdown)
        } else {
            PowerStep::Wait(deadline.min(repeat) - now)
        }
    }
}

#[cfg(test)]
mod tests {
    use PowerAction::*;
    use PowerState::*;
    use PowerStep::*;

    use super::*;

    /// The steps taken when each state is seen at its second.
    fn steps(sightings: &[(u64, PowerState, RunState)]) -> Vec<PowerStep> {
        let (start, mut attempts) = (Instant::now(), Attempts::default());
        let at = |second| start + Duration::from_secs(second);
        sightings
            .iter()
            .map(|(second, desired, state)| attempts.next(*desired, state, REPEAT * 2, at(*second)))
            .collect()
    }

    #[test]
    fn a_guest_is_asked_and_asked_again_before_its_power_is_cut() {
        assert_eq!(
            steps(&[0, 4, 10, 20].map(|second| (second, PoweredOff, RunState::Running))),
            [Act(Shutdown), Wait(Duration::from_secs(6)), Act(RepeatShutdown), Act(ForceOff)]
        );
    }

    #[test]
    fn a_cancelled_shutdown_does_not_shorten_the_next() {
        let sightings = [(0, PoweredOff), (1, PoweredOn), (60, PoweredOff)]
            .map(|(at, desired)| (at, desired, RunState::Running));
        assert_eq!(steps(&sightings), [Act(Shutdown), Reached, Act(Shutdown)]);
    }

    #[test]
    fn a_suspended_guest_is_woken_to_shut_down() {
        let sightings = [(0, PoweredOff, RunState::Suspended), (0, PoweredOff, RunState::Running)];
        assert_eq!(steps(&sightings), [Act(Run), Act(Shutdown)]);
    }

    #[test]
    fn a_stall_is_retried_slowly_and_a_backup_is_not_disturbed() {
        let stalled = |second| (second, PoweredOn, RunState::Stalled("full".into()));
        let busy = (11, PoweredOn, RunState::Busy("a snapshot".into()));
        assert_eq!(
            steps(&[stalled(0), stalled(0), stalled(10), busy]),
            [Act(Run), Wait(REPEAT), Act(Run), Wait(REPEAT)]
        );
    }
}

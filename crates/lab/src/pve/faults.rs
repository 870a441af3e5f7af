//! Faults that a test injects. Several of one kind queue up, for one task or request each.

use anyhow::{Result, ensure};

use super::Simulator;
use super::call::Call;
use super::failure::Failure;
use crate::wait_timeout;

/// All but `gates` and `refusals` are by type of task.
#[derive(Default)]
pub struct Faults {
    failures: Vec<(String, String)>,
    warnings: Vec<(String, ())>,
    starts: Vec<(String, usize)>,
    midways: Vec<(String, usize)>,
    pub gates: Vec<Gate>,
    /// By method and end of path.
    refusals: Vec<(String, String, Failure)>,
}

#[derive(Default)]
pub struct Gate {
    pub reached: bool,
    pub open: bool,
    pub task_ended: bool,
}

/// What is in store for one task.
#[derive(Clone, Default)]
pub struct Plan {
    pub failure: Option<String>,
    pub warns: bool,
    pub start: Option<usize>,
    pub midway: Option<usize>,
}

impl Faults {
    pub fn take(&mut self, kind: &str) -> Plan {
        fn next<T>(queue: &mut Vec<(String, T)>, kind: &str) -> Option<T> {
            Some(queue.remove(queue.iter().position(|(it, _)| it == kind)?).1)
        }
        Plan {
            failure: next(&mut self.failures, kind),
            warns: next(&mut self.warnings, kind).is_some(),
            start: next(&mut self.starts, kind),
            midway: next(&mut self.midways, kind),
        }
    }

    pub fn take_refusal(&mut self, method: &str, path: &str) -> Option<Failure> {
        let index = self.refusals.iter().position(|it| it.0 == method && path.ends_with(&it.1))?;
        Some(self.refusals.remove(index).2)
    }
}

/// Keeps a task paused until it is dropped.
#[must_use = "dropping it lets the task go on"]
pub struct Hold {
    simulator: Simulator,
    gate: usize,
}

impl Hold {
    pub fn reached(&self) -> Result<()> {
        let mut call = Call::by_root(&self.simulator.cluster);
        call.wait(wait_timeout(), |state| {
            let gate = &state.faults.gates[self.gate];
            gate.reached || gate.task_ended
        });
        ensure!(call.state.faults.gates[self.gate].reached, "no task got as far as the hold");
        Ok(())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.simulator.change(|state| {
            state.faults.gates[self.gate].open = true;
            state.faults.starts.retain(|(_, gate)| *gate != self.gate);
            state.faults.midways.retain(|(_, gate)| *gate != self.gate);
        });
    }
}

impl Simulator {
    /// The task fails just before its effect, and cleans up as the real one does.
    pub fn fail_next_task(&self, kind: &str, message: &str) {
        self.change(|state| state.faults.failures.push((kind.into(), message.into())));
    }

    /// The VM reaches its target, and the task then ends in `migration problems`.
    pub fn fail_next_migration_at_its_end(&self, cause: &str) {
        self.fail_next_task("migration-cleanup", cause);
    }

    /// The snapshot is taken all the same, and only its task's log has the cause.
    pub fn fail_next_freeze(&self, cause: &str) {
        self.fail_next_task("freeze", cause);
    }

    /// The task does its work, and ends with `WARNINGS: 1`.
    pub fn warn_next_task(&self, kind: &str) {
        self.change(|state| state.faults.warnings.push((kind.into(), ())));
    }

    /// Pauses the task before it has taken any lock, or claimed a clone's VMID.
    pub fn hold_next_task(&self, kind: &str) -> Hold {
        self.hold(|faults, gate| faults.starts.push((kind.into(), gate)))
    }

    /// Pauses a clone as a locked stub, and any other task just before its effect.
    pub fn hold_next_task_midway(&self, kind: &str) -> Hold {
        self.hold(|faults, gate| faults.midways.push((kind.into(), gate)))
    }

    /// Answers one request with an error and no effect.
    pub fn refuse_next(&self, method: &str, path_suffix: &str, status: u16, message: &str) {
        let refusal = (method.into(), path_suffix.into(), Failure::new(status, message));
        self.change(|state| state.faults.refusals.push(refusal));
    }

    fn hold(&self, queue: impl FnOnce(&mut Faults, usize)) -> Hold {
        let faults = &mut self.cluster.state.lock().faults;
        let gate = faults.gates.len();
        faults.gates.push(Gate::default());
        queue(faults, gate);
        Hold { simulator: self.clone(), gate }
    }
}

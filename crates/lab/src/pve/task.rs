//! Workers: what runs after a request has been answered with a UPID.

use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::TaskRecord;
use super::call::Call;
use super::failure::{Outcome, error, refuse_if};
use super::faults::{Gate, Plan};
use super::state::{State, epoch};
use crate::wait_timeout;

/// A task's process ID is this plus its index.
const FIRST_PID: usize = 0x1000;

pub struct Task {
    pub record: TaskRecord,
    pub upid: String,
    pub user: String,
    pub over_http: bool,
    pub start_time: u64,
    pub end_time: Option<u64>,
    pub log: Vec<String>,
    pub interrupted: bool,
    warnings: usize,
    plan: Plan,
}

pub fn succeeded(exit: &str) -> bool {
    exit == "OK" || exit.starts_with("WARNINGS: ")
}

impl State {
    pub fn task(&self, upid: &str) -> Option<&Task> {
        let pid = usize::from_str_radix(upid.split(':').nth(2)?, 16).ok()?;
        self.tasks.get(pid.checked_sub(FIRST_PID)?).filter(|task| task.upid == upid)
    }

    fn is_interrupted(&self, task: Option<usize>) -> bool {
        task.is_some_and(|index| self.tasks[index].interrupted)
    }
}

impl Call<'_> {
    /// Starts a task with this call's user, node and parameters, and returns its UPID.
    pub fn fork(
        &mut self,
        kind: &str,
        id: impl ToString,
        work: impl FnOnce(&mut Call) -> Outcome + Send + 'static,
    ) -> Outcome<Value> {
        let index = self.state.tasks.len();
        let id = id.to_string();
        let start_time = epoch();
        let node = self.node.clone();
        let user = self.user.clone();
        let pid = FIRST_PID + index;
        let upid = format!("UPID:{node}:{pid:08X}:{pid:08X}:{start_time:08X}:{kind}:{id}:{user}:");
        let cluster = self.cluster.clone();
        let params = self.params.clone();
        let over_http = self.over_http;
        let worker = move || {
            let root = Call::by_root(&cluster);
            Call { user, over_http, node, params, task: Some(index), ..root }.run(index, work);
        };
        thread::Builder::new()
            .spawn(worker)
            .map_err(|_| error!("got no worker upid - start worker failed"))?;
        let plan = if over_http { self.state.faults.take(kind) } else { Plan::default() };
        let kind = kind.into();
        let node = self.node.clone();
        let started = Instant::now();
        self.state.tasks.push(Task {
            record: TaskRecord { kind, node, id, started, ended: None, exit: None },
            upid: upid.clone(),
            user: self.user.clone(),
            over_http,
            start_time,
            end_time: None,
            log: Vec::new(),
            interrupted: false,
            warnings: 0,
            plan,
        });
        Ok(upid.into())
    }

    fn run(mut self, index: usize, work: impl FnOnce(&mut Call) -> Outcome) {
        let plan = self.state.tasks[index].plan.clone();
        let outcome = self.pass(plan.start).and_then(|()| work(&mut self));
        if plan.warns {
            self.warn("something minor went wrong");
        }
        if let Some(gate) = plan.midway {
            self.state.faults.gates[gate].task_ended = true;
        }
        let task = &mut self.state.tasks[index];
        let exit = match outcome {
            Ok(()) if task.warnings == 0 => "OK".into(),
            Ok(()) => format!("WARNINGS: {}", task.warnings),
            Err(failure) => failure.to_string(),
        };
        task.log.push(format!("TASK {}{exit}", if succeeded(&exit) { "" } else { "ERROR: " }));
        task.end_time = Some(epoch());
        (task.record.ended, task.record.exit) = (Some(Instant::now()), Some(exit));
        self.step();
    }

    fn pass(&mut self, gate: Option<usize>) -> Outcome {
        let Some(gate) = gate else { return self.wait_for_signal(Duration::ZERO) };
        self.state.faults.gates[gate].reached = true;
        let task = self.task;
        let is_open = |gates: &[Gate]| gates[gate].open;
        self.wait(wait_timeout(), |state| {
            is_open(&state.faults.gates) || state.is_interrupted(task)
        });
        self.wait_for_signal(Duration::ZERO)
    }

    /// Fails if another task aborts this one within the time.
    pub fn wait_for_signal(&mut self, most: Duration) -> Outcome {
        let task = self.task;
        let interrupted = match most {
            Duration::ZERO => self.state.is_interrupted(task),
            _ => self.wait(most, |state| state.is_interrupted(task)),
        };
        refuse_if!(interrupted, "received interrupt");
        Ok(())
    }

    /// Takes a task's time, up to the point where a test may hold it or make it fail. Outside a
    /// task it does nothing.
    pub fn take_time(&mut self, paces: u32) -> Outcome {
        let Some(index) = self.task else { return Ok(()) };
        self.pause(paces);
        let Plan { midway, failure, .. } = self.state.tasks[index].plan.clone();
        self.pass(midway)?;
        failure.map_or(Ok(()), |message| Err(error!("{message}")))
    }

    pub fn log(&mut self, line: impl Into<String>) {
        if let Some(index) = self.task {
            self.state.tasks[index].log.push(line.into());
        }
    }

    pub fn warn(&mut self, line: &str) {
        self.log(format!("WARN: {line}"));
        if let Some(index) = self.task {
            self.state.tasks[index].warnings += 1;
        }
    }

    pub fn await_exit(&mut self, upid: &str, most: Duration) -> Option<String> {
        let exit = |state: &State| state.task(upid)?.record.exit.clone();
        self.wait(most, |state| exit(state).is_some());
        exit(&self.state)
    }

    /// Answers null instead of the UPID if the task ends within the seconds of this parameter.
    pub fn linger(&mut self, upid: Value, parameter: &str, prefix: &str) -> Outcome<Value> {
        let Some(seconds) = self.optional(parameter) else { return Ok(upid) };
        match self.await_exit(upid.as_str().unwrap_or_default(), self.seconds(seconds)) {
            None => Ok(upid),
            Some(exit) if succeeded(&exit) => Ok(Value::Null),
            Some(exit) => Err(error!("{prefix}{exit}")),
        }
    }
}

//! A role that is started again whenever it ends, as a kubelet would.

use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use crate::process::Daemon;
use crate::roles::Launch;

/// It ends for good when it is dropped.
pub struct Replica(Arc<Mutex<State>>);

struct State {
    /// `None` once it has been dropped.
    process: Option<Arc<Daemon>>,
    panics: Vec<String>,
}

impl Replica {
    pub fn start(launch: Launch) -> Result<Self> {
        let mut process = Arc::new(launch.start()?);
        let state =
            Arc::new(Mutex::new(State { process: Some(process.clone()), panics: Vec::new() }));
        let shared = state.clone();
        thread::spawn(move || {
            loop {
                process.await_end();
                let mut state = shared.lock();
                state.panics.extend(panics(&process));
                let Some(Ok(next)) = state.process.as_ref().map(|_| launch.start()) else { return };
                process = state.process.insert(Arc::new(next)).clone();
            }
        });
        Ok(Self(state))
    }

    pub fn process(&self) -> Result<Arc<Daemon>> {
        self.0.lock().process.clone().context("the replica has been dropped")
    }

    /// Returns what kills the process of the moment, and returns once that is dead.
    pub fn killer(&self) -> Arc<dyn Fn() + Send + Sync> {
        let state = self.0.clone();
        Arc::new(move || {
            let process = state.lock().process.clone();
            process.inspect(|process| kill(process));
        })
    }

    pub fn panics(&self) -> Vec<String> {
        let state = self.0.lock();
        state
            .process
            .iter()
            .flat_map(|process| panics(process))
            .chain(state.panics.clone())
            .collect()
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        let process = self.0.lock().process.take();
        process.inspect(|process| kill(process));
    }
}

fn kill(process: &Daemon) {
    // It may have ended by itself.
    let _ = process.signal("KILL");
    process.await_end();
}

fn panics(process: &Daemon) -> impl Iterator<Item = String> + use<> {
    process.lines().into_iter().filter(|line| line.contains("panicked at"))
}

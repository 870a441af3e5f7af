//! A stateful simulator of the REST API of a Proxmox VE cluster. It shares no code with the client
//! that it tests, so that it cannot share the client's mistakes.
//!
//! One mutex guards the whole cluster. Each request and each task runs on a thread of its own, and
//! lets go of the mutex only where the real server would take time.

mod access;
mod api;
mod call;
mod config;
mod controls;
mod failure;
mod faults;
mod manual;
mod multipart;
mod property;
mod routes;
mod schema;
mod seed;
mod server;
mod state;
mod storage;
mod task;
#[cfg(test)]
mod tests;
mod volid;
mod wire;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parking_lot::{Condvar, Mutex};
use serde_json::Value;

use self::call::{Call, Cluster};
pub use self::faults::Hold;
pub use self::manual::least_privileges;
pub use self::schema::checks_schemas;
use self::state::State;
use crate::wait_timeout;

/// Of `root@pam`.
pub const ROOT_PASSWORD: &str = "root-of-the-lab";
pub const USER: &str = "banlieue@pve";
pub const PASSWORD: &str = "p@ss w=rd;&+";
pub const TOKEN_ID: &str = "banlieue@pve!provider";
pub const TOKEN_SECRET: &str = "5f0c1b52-7a3e-4d19-9c64-2e8b7d1a6f03";

/// 8.4 or 9.2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V8,
    V9,
}

#[derive(Clone, Debug)]
pub struct Options {
    pub version: Version,
    /// From 1 to 9, named `pve1` and up.
    pub nodes: usize,
    /// Adds the storages `ceph`, `nfs` and `thick`, and puts the template on `ceph`.
    pub shared_storage: bool,
    /// Errors are only in the reason phrase, as before pve-http-server 5.2.0.
    pub bare_errors: bool,
    /// Each type of task takes a fixed multiple of this.
    pub pace: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            version: Version::V9,
            nodes: 3,
            shared_storage: false,
            bare_errors: false,
            pace: Duration::from_millis(20),
        }
    }
}

/// How the system inside a VM behaves.
#[derive(Clone, Copy, Debug)]
pub struct Guest {
    pub agent: bool,
    pub heeds_shutdown: bool,
    /// The path and the content of its one file.
    pub file: Option<(&'static str, &'static str)>,
    /// RHEL's agent does not, as it comes.
    pub reads_files: bool,
}

impl Default for Guest {
    fn default() -> Self {
        Self { agent: true, heeds_shutdown: true, file: None, reads_files: true }
    }
}

#[derive(Clone, Debug)]
pub struct Logged {
    pub at: Instant,
    /// The one that was asked.
    pub node: String,
    pub method: String,
    /// Decoded, and without `/api2/json`.
    pub path: String,
    pub params: BTreeMap<String, String>,
    pub status: u16,
}

#[derive(Clone, Debug)]
pub struct TaskRecord {
    pub kind: String,
    pub node: String,
    pub id: String,
    pub started: Instant,
    pub ended: Option<Instant>,
    pub exit: Option<String>,
}

#[derive(Clone)]
pub struct Simulator {
    cluster: Arc<Cluster>,
    port: u16,
}

impl Simulator {
    /// Serves until the process ends.
    pub fn start(options: Options) -> Result<Self> {
        ensure!((1..=9).contains(&options.nodes), "the certificate covers 1 to 9 nodes");
        schema::load()?;
        let (port, listeners) = (0..20)
            .find_map(|_| listen(options.nodes))
            .context("no port is free on every node's address")?;
        let state = Mutex::new(State::new(options));
        let cluster = Arc::new(Cluster { state, stepped: Condvar::new() });
        seed::populate(&mut Call::by_root(&cluster))?;
        for (number, listener) in (1..).zip(listeners) {
            let node = server::Node { cluster: cluster.clone(), name: format!("pve{number}") };
            crate::http::serve(listener, node)?;
        }
        Ok(Self { cluster, port })
    }

    pub fn address(&self, node: &str) -> SocketAddr {
        (node_address(node), self.port).into()
    }

    /// Lets a node also answer on this listener.
    pub fn also_serve(&self, node: &str, listener: TcpListener) -> Result<()> {
        crate::http::serve(
            listener,
            server::Node { cluster: self.cluster.clone(), name: node.into() },
        )
    }

    /// Like `pvesh`: waits for the task, if there is one. It is not logged, meets no injected
    /// fault, and reaches nodes that are offline.
    pub fn as_root(&self, method: &str, path: &str, params: &[(&str, &str)]) -> Result<Value> {
        let params = params.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        let mut call = Call::by_root(&self.cluster);
        call.params = params;
        let verdict = schema::judge(call.state.options.version, method, path, &call.params);
        let answer = routes::dispatch(&mut call, method, path, verdict.err());
        if method != "GET" {
            call.step();
        }
        let answer = answer.with_context(|| format!("{method} {path}"))?;
        if let Some(upid) = answer.as_str().filter(|text| text.starts_with("UPID:")) {
            let exit = call.await_exit(upid, wait_timeout()).context("the task did not end")?;
            ensure!(task::succeeded(&exit), "{method} {path}: {exit}");
        }
        Ok(answer)
    }

    /// Asks again after every request and every step of a task.
    pub fn await_that(&self, holds: impl Fn(&Simulator) -> bool) -> Result<()> {
        let deadline = Instant::now() + wait_timeout();
        loop {
            let seen = self.cluster.state.lock().steps;
            let asked = Instant::now();
            if holds(self) {
                return Ok(());
            }
            ensure!(Instant::now() < deadline, "the simulator never reached the awaited state");
            let mut state = self.cluster.state.lock();
            // Statistics show late, with no step to announce them.
            let until = if asked < state.statistics_due { state.statistics_due } else { deadline };
            self.cluster.stepped.wait_while_until(&mut state, |state| state.steps == seen, until);
        }
    }

    /// In the order that they were answered.
    pub fn requests(&self) -> Vec<Logged> {
        self.cluster.state.lock().requests.clone()
    }

    /// Those started over HTTP.
    pub fn tasks(&self) -> Vec<TaskRecord> {
        let state = self.cluster.state.lock();
        state.tasks.iter().filter(|task| task.over_http).map(|task| task.record.clone()).collect()
    }

    /// Requests that 8.4 or 9.2 would refuse for their form, or that are not simulated.
    pub fn violations(&self) -> Vec<String> {
        self.cluster.state.lock().violations.clone()
    }

    /// The bytes of an uploaded file.
    pub fn file(&self, node: &str, volid: &str) -> Option<Vec<u8>> {
        self.cluster.state.lock().storages.find(node, volid).ok()?.bytes.clone()
    }
}

fn node_address(node: &str) -> Ipv4Addr {
    let number = node.trim_start_matches("pve").parse().unwrap_or(0);
    Ipv4Addr::new(127, 0, 0, 10u8.saturating_add(number))
}

fn listen(nodes: usize) -> Option<(u16, Vec<TcpListener>)> {
    let mut port = 0;
    let mut listeners = Vec::new();
    for number in 1..=nodes {
        let listener = TcpListener::bind((node_address(&format!("pve{number}")), port)).ok()?;
        port = listener.local_addr().ok()?.port();
        listeners.push(listener);
    }
    Some((port, listeners))
}

//! One request or task at work, holding the cluster's mutex.

use std::str::FromStr;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Version;
use super::access::ROOT;
use super::config::{Config, Values};
use super::failure::{Failure, Outcome, error, refuse_if};
use super::state::{State, Vm};
use crate::wait_timeout;

pub struct Cluster {
    pub state: Mutex<State>,
    pub stepped: Condvar,
}

pub struct Call<'a> {
    pub cluster: &'a Arc<Cluster>,
    pub state: MutexGuard<'a, State>,
    /// A user or a token.
    pub user: String,
    pub over_http: bool,
    /// Where the handler runs.
    pub node: String,
    /// Those of the path too.
    pub params: Values,
    pub upload: Vec<u8>,
    pub task: Option<usize>,
}

impl<'a> Call<'a> {
    pub fn by_root(cluster: &'a Arc<Cluster>) -> Self {
        Self {
            cluster,
            state: cluster.state.lock(),
            user: ROOT.into(),
            over_http: false,
            node: "pve1".into(),
            params: Values::new(),
            upload: Vec::new(),
            task: None,
        }
    }

    pub fn param(&self, name: &str) -> Option<&str> {
        self.params.get(name).map(String::as_str)
    }

    pub fn optional<T: FromStr>(&self, name: &str) -> Option<T> {
        self.param(name)?.parse().ok()
    }

    pub fn required<T: FromStr>(&self, name: &str) -> Outcome<T> {
        let missing = || Failure::parameter(name, "property is missing and it is not optional");
        self.optional(name).ok_or_else(missing)
    }

    pub fn flag(&self, name: &str) -> bool {
        self.param(name) == Some("1")
    }

    pub fn is_v9(&self) -> bool {
        self.state.options.version == Version::V9
    }

    /// Wakes whoever waits for a change.
    pub fn step(&mut self) {
        self.state.steps += 1;
        self.cluster.stepped.notify_all();
    }

    pub fn pause(&mut self, paces: u32) {
        self.step();
        let time = self.state.options.pace * paces;
        MutexGuard::unlocked(&mut self.state, || thread::sleep(time));
    }

    /// False if the time ran out.
    pub fn wait(&mut self, most: Duration, done: impl Fn(&State) -> bool) -> bool {
        if !done(&self.state) {
            self.step();
            let deadline = Instant::now() + most;
            self.cluster.stepped.wait_while_until(&mut self.state, |state| !done(state), deadline);
        }
        done(&self.state)
    }

    pub fn seconds(&self, count: u32) -> Duration {
        self.state.second.saturating_mul(count).min(wait_timeout())
    }

    /// A node sees only its own VMs.
    pub fn vm(&self, vmid: u32) -> Outcome<&Vm> {
        let node = &self.node;
        self.state.vms.get(&vmid).filter(|vm| vm.node == *node && !vm.container).ok_or_else(|| {
            error!("Configuration file 'nodes/{node}/qemu-server/{vmid}.conf' does not exist")
        })
    }

    pub fn qmp_status(&self, vmid: u32) -> Option<&str> {
        Some(&self.vm(vmid).ok()?.process.as_ref()?.qmp_status)
    }

    pub fn is_running(&self, vmid: u32) -> bool {
        self.qmp_status(vmid).is_some()
    }

    pub fn load(&self, vmid: u32) -> Outcome<Config> {
        Ok(self.vm(vmid)?.config.clone())
    }

    /// Honours `skiplock`.
    pub fn load_unlocked(&self, vmid: u32) -> Outcome<Config> {
        let config = self.load(vmid)?;
        if !self.flag("skiplock") {
            config.check_unlocked()?;
        }
        Ok(config)
    }

    pub fn config_path(&self, vmid: u32) -> String {
        format!("/etc/pve/nodes/{}/qemu-server/{vmid}.conf", self.node)
    }

    /// Creates the VM if there is none. The cluster's file system keeps VMIDs unique, and is
    /// read-only without a quorum.
    pub fn save(&mut self, vmid: u32, config: &Config) -> Outcome {
        let path = self.config_path(vmid);
        refuse_if!(!self.state.quorate, "unable to open file '{path}.tmp.1' - Permission denied");
        let taken = self.state.vms.contains_key(&vmid) && self.vm(vmid).is_err();
        refuse_if!(taken, "close (rename) atomic file '{path}' failed: File exists");
        let vm = self.state.vms.entry(vmid).or_default();
        vm.node.clone_from(&self.node);
        vm.config.clone_from(config);
        vm.config.round_trip();
        self.state.collect(vmid);
        Ok(())
    }

    pub fn remove_config(&mut self, vmid: u32) {
        if self.state.quorate && self.vm(vmid).is_ok() {
            self.state.vms.remove(&vmid);
            self.state.collect(vmid);
        }
    }

    /// Holds the VM's file lock, with the usual timeout.
    pub fn locking<T>(
        &mut self,
        vmid: u32,
        work: impl FnOnce(&mut Self) -> Outcome<T>,
    ) -> Outcome<T> {
        self.locking_as(vmid, Lock::Exclusive, 10, work)
    }

    pub fn locking_as<T>(
        &mut self,
        vmid: u32,
        lock: Lock,
        seconds: u32,
        work: impl FnOnce(&mut Self) -> Outcome<T>,
    ) -> Outcome<T> {
        let key = (self.node.clone(), vmid);
        let free = self.wait(self.seconds(seconds), |state| {
            let holders = state.file_locks.get(&key).copied().unwrap_or(0);
            holders == 0 || holders > 0 && lock == Lock::Shared
        });
        refuse_if!(!free, "can't lock file '/var/lock/qemu-server/lock-{vmid}.conf' - got timeout");
        let share = if lock == Lock::Shared { 1 } else { -1 };
        *self.state.file_locks.entry(key.clone()).or_default() += share;
        let outcome = work(self);
        *self.state.file_locks.entry(key).or_default() -= share;
        outcome
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Lock {
    Shared,
    Exclusive,
}

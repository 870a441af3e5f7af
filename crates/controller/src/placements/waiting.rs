//! The VMs of one namespace that do not fit.

use std::collections::HashMap;

use banlieue_scheduler::Wait;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

/// By name, with the time that each was created.
#[derive(Default)]
pub struct Waiting(HashMap<String, (Option<Timestamp>, Vec<Wait>)>);

impl Waiting {
    pub fn add(&mut self, vm: &impl ResourceExt, wait: Wait) {
        let created = vm.creation_timestamp().map(|time| time.0);
        self.0.entry(vm.name_any()).or_insert((created, Vec::new())).1.push(wait);
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The oldest first.
    pub fn woken(&self, may_end: impl Fn(&Wait) -> bool) -> Vec<&str> {
        let affected = self.0.iter().filter(|(_, (_, waits))| waits.iter().any(&may_end));
        let mut woken: Vec<_> =
            affected.map(|(name, (created, _))| (created, name.as_str())).collect();
        woken.sort_unstable();
        woken.into_iter().map(|(_, name)| name).collect()
    }
}

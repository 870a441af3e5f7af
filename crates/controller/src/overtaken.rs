//! Notices a VirtualMachine whose deletion overtook our finalizer.
//!
//! The API server decides whether to wait for finalizers when it first reads the object. One that is
//! added after that goes with the object (kubernetes/kubernetes#77988), while its machine is being made.

use std::collections::HashMap;
use std::sync::Arc;

use banlieue_api::names::finalizer;
use banlieue_api::vm::VirtualMachine;
use banlieue_runtime::Change;
use banlieue_runtime::objects::{has_finalizer, is_deleting};
use kube::{Resource, ResourceExt};
use parking_lot::Mutex;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    /// The watch has yet to show how it ends.
    Open,
    Overtaken {
        retains: bool,
    },
}

/// By uid, the VirtualMachines that were never provisioned. Any other that vanishes keeps its VM.
#[derive(Clone, Default)]
pub struct Newborns(Arc<Mutex<HashMap<String, Fate>>>);

impl Newborns {
    pub fn listener(&self) -> impl Fn(&Change<'_, VirtualMachine>) + Send + Sync + use<> {
        let fates = self.0.clone();
        move |change| {
            let mut fates = fates.lock();
            change.old.and_then(ResourceExt::uid).and_then(|uid| fates.remove(&uid));
            fates.extend(change.object.uid().zip(fate(change)));
        }
    }

    pub fn fate_of_owner(&self, machine: &impl Resource) -> Option<Fate> {
        let fates = self.0.lock();
        machine.owner_references().iter().find_map(|owner| fates.get(&owner.uid).copied())
    }
}

fn fate(change: &Change<'_, VirtualMachine>) -> Option<Fate> {
    let vm = change.object;
    let provisioned = vm.status.as_ref().and_then(|it| it.initialization.as_ref()?.provisioned);
    if provisioned == Some(true) || is_deleting(vm) {
        return None;
    }
    if change.new.is_some() {
        return Some(Fate::Open);
    }
    (!change.is_from_list && has_finalizer(vm, finalizer::VIRTUAL_MACHINE))
        .then(|| Fate::Overtaken { retains: vm.spec.adopt.is_some() || crate::vm::retains(vm) })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn fate_after(metadata: Value, spec: Value, status: Value, is_from_list: bool) -> Option<Fate> {
        let mut vm = json!({"metadata": metadata, "spec": spec, "status": status});
        vm["spec"]["classRef"] = json!({"name": "small"});
        let vm = &serde_json::from_value(vm).unwrap();
        fate(&Change { object: vm, old: Some(vm), new: None, is_from_list })
    }

    #[test]
    fn only_a_new_vm_that_was_seen_to_vanish_with_the_finalizer_counts() {
        let held = || json!({"finalizers": [finalizer::VIRTUAL_MACHINE]});
        let of_spec = |spec| fate_after(held(), spec, json!({}), false);
        assert_eq!(of_spec(json!({})), Some(Fate::Overtaken { retains: false }));
        for kept in [
            json!({"deletionPolicy": "Retain"}),
            json!({"deletionProtection": true}),
            json!({"deletionPolicy": "Delete", "adopt": {"providerName": "a", "id": "1"}}),
        ] {
            assert_eq!(of_spec(kept), Some(Fate::Overtaken { retains: true }));
        }

        let mut given_up = held();
        given_up["deletionTimestamp"] = json!("2026-01-01T00:00:00Z");
        let provisioned = json!({"initialization": {"provisioned": true}});
        assert_eq!(fate_after(given_up, json!({}), json!({}), false), None);
        assert_eq!(fate_after(json!({}), json!({}), json!({}), false), None);
        assert_eq!(fate_after(held(), json!({}), provisioned, false), None);
        assert_eq!(fate_after(held(), json!({}), json!({}), true), None);
    }
}

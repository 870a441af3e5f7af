//! Notices a VirtualMachine whose deletion overtook our finalizer.
//!
//! The API server decides whether to wait for finalizers when it first reads the object. One that is
//! added after that goes with the object, while its machine is being made.

use std::collections::HashMap;
use std::sync::Arc;

use banlieue_api::identity::Identity;
use banlieue_api::names::finalizer;
use banlieue_api::pin::Traces;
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

/// By uid, the VirtualMachines that were seen to get a new id and have yet to be provisioned. Any other
/// may stand for disks with data, and keeps its VM if it vanishes.
#[derive(Clone, Default)]
pub struct Newborns(Arc<Mutex<HashMap<String, Fate>>>);

impl Newborns {
    pub fn listener(&self) -> impl Fn(&Change<'_, VirtualMachine>) + Send + Sync + use<> {
        let fates = self.0.clone();
        move |change| {
            let Some(old) = change.old else { return };
            let mut fates = fates.lock();
            let was_newborn = old.uid().and_then(|uid| fates.remove(&uid)).is_some();
            if !change.is_from_list && stays_newborn(old, change.object, was_newborn) {
                fates.extend(change.object.uid().map(|uid| (uid, fate(change))));
            }
        }
    }

    pub fn fate_of_owner(&self, machine: &impl Resource) -> Option<Fate> {
        let fates = self.0.lock();
        machine.owner_references().iter().find_map(|owner| fates.get(&owner.uid).copied())
    }
}

fn stays_newborn(old: &VirtualMachine, vm: &VirtualMachine, was_newborn: bool) -> bool {
    let is_held = |vm| has_finalizer(vm, finalizer::VIRTUAL_MACHINE);
    let is_new = match Identity::of(old) {
        None => !is_held(old) && Traces::of_vm(vm).is_empty(),
        known => was_newborn && known == Identity::of(vm),
    };
    let provisioned = vm.status.as_ref().and_then(|it| it.initialization.as_ref()?.provisioned);
    is_new && is_held(vm) && !is_deleting(vm) && provisioned != Some(true)
}

fn fate(change: &Change<'_, VirtualMachine>) -> Fate {
    let vm = change.object;
    match change.new {
        Some(_) => Fate::Open,
        None => Fate::Overtaken { retains: vm.spec.adopt.is_some() || crate::vm::retains(vm) },
    }
}

#[cfg(test)]
mod tests {
    use banlieue_api::names::annotation;
    use serde_json::{Value, json};

    use super::*;

    /// The fate of a VM that went through `versions` and then vanished.
    fn fate_after(versions: &[&Value], is_from_list: bool) -> Option<Fate> {
        let vms = versions.iter().map(|vm| serde_json::from_value((*vm).clone()).unwrap());
        let (vms, newborns) = (vms.collect::<Vec<VirtualMachine>>(), Newborns::default());
        let (hear, mut old) = (newborns.listener(), None);
        for vm in &vms {
            hear(&Change { object: vm, old, new: Some(vm), is_from_list: false });
            old = Some(vm);
        }
        hear(&Change { object: old.unwrap(), old, new: None, is_from_list });
        newborns.0.lock().get("uid").copied()
    }

    fn applied_and_placed() -> (Value, Value) {
        let metadata = json!({"namespace": "team", "name": "db", "uid": "uid"});
        let applied = json!({"metadata": metadata, "spec": {"classRef": {"name": "small"}}});
        let mut placed = applied.clone();
        let id = Identity::issue("team", "db").id;
        placed["metadata"]["annotations"] = json!({annotation::MACHINE_ID: id});
        placed["metadata"]["finalizers"] = json!([finalizer::VIRTUAL_MACHINE]);
        (applied, placed)
    }

    fn with(vm: &Value, path: &[&str], value: Value) -> Value {
        let mut vm = vm.clone();
        *path.iter().fold(&mut vm, |parent, key| &mut parent[*key]) = value;
        vm
    }

    #[test]
    fn a_new_vm_that_vanishes_with_the_finalizer_follows_its_policy() {
        let (applied, placed) = applied_and_placed();
        let ends_as = |last| fate_after(&[&applied, &placed, &last], false);
        assert_eq!(ends_as(placed.clone()), Some(Fate::Overtaken { retains: false }));
        for (field, value) in [
            ("deletionPolicy", json!("Retain")),
            ("deletionProtection", json!(true)),
            ("adopt", json!({"providerName": "a", "id": "1"})),
        ] {
            let kept = with(&placed, &["spec", field], value);
            assert_eq!(ends_as(kept), Some(Fate::Overtaken { retains: true }));
        }
    }

    #[test]
    fn any_other_that_vanishes_keeps_its_vm() {
        let (applied, placed) = applied_and_placed();
        let provisioned = with(&placed, &["status", "initialization", "provisioned"], json!(true));
        let deleted =
            with(&placed, &["metadata", "deletionTimestamp"], json!("2026-01-01T00:00:00Z"));
        let unheld = with(&placed, &["metadata", "finalizers"], json!([]));
        let heir = with(&placed, &["metadata", "annotations", annotation::PROVIDER_ID], json!("1"));
        for versions in [
            &[&applied, &placed, &provisioned, &placed][..],
            &[&applied, &placed, &deleted],
            &[&applied, &placed, &unheld],
            &[&applied, &placed, &applied_and_placed().1],
            &[&applied, &heir],
            &[&unheld, &placed],
            &[&placed],
        ] {
            assert_eq!(fate_after(versions, false), None, "{versions:?}");
        }
        assert_eq!(fate_after(&[&applied, &placed], true), None);
    }
}

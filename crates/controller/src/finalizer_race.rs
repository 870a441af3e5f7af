//! Follows the watch of VirtualMachines for [`FinalizerRace`].

use std::collections::HashMap;
use std::sync::Arc;

use banlieue_api::vm::VirtualMachine;
use banlieue_lifecycle::vm::finalizer_race::FinalizerRace;
use banlieue_runtime::Change;
use kube::{Resource, ResourceExt};
use parking_lot::Mutex;

/// By the VirtualMachine's UID.
#[derive(Clone, Default)]
pub struct FinalizerRaces(Arc<Mutex<HashMap<String, FinalizerRace>>>);

impl FinalizerRaces {
    pub fn listener(&self) -> impl Fn(&Change<'_, VirtualMachine>) + Send + Sync + use<> {
        let races = self.0.clone();
        move |change| {
            let Some(old) = change.old else { return };
            let mut races = races.lock();
            let previous = old.uid().and_then(|uid| races.remove(&uid));
            // After a gap in the watch, anything may have happened to the VM.
            if !change.is_from_list {
                let race = FinalizerRace::after(previous, old, change.object, change.new.is_none());
                races.extend(change.object.uid().zip(race));
            }
        }
    }

    pub fn of_owner(&self, machine: &impl Resource) -> Option<FinalizerRace> {
        let races = self.0.lock();
        machine.owner_references().iter().find_map(|owner| races.get(&owner.uid).copied())
    }
}

#[cfg(test)]
mod tests {
    use banlieue_api::identity::Identity;
    use banlieue_api::names::{annotation, finalizer};
    use serde_json::{Value, json};

    use super::*;

    /// For a VM that went through `versions` and then vanished: whether its authorization retains, if it gets one.
    fn retains_after(versions: &[&Value], is_from_list: bool) -> Option<bool> {
        let vms = versions.iter().map(|vm| serde_json::from_value((*vm).clone()).unwrap());
        let vms = vms.collect::<Vec<VirtualMachine>>();
        let races = FinalizerRaces::default();
        let listener = races.listener();
        let mut old = None;
        for vm in &vms {
            listener(&Change { object: vm, old, new: Some(vm), is_from_list: false });
            old = Some(vm);
        }
        listener(&Change { object: old.unwrap(), old, new: None, is_from_list });
        let race = races.0.lock().get("uid").copied();
        race.map(|race| match race {
            FinalizerRace::Lost(authorization) => authorization.retains(),
            FinalizerRace::Open => panic!("the VM has vanished"),
        })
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
        let ends_as = |last| retains_after(&[&applied, &placed, &last], false);
        assert_eq!(ends_as(placed.clone()), Some(false));
        for (field, value) in [
            ("deletionPolicy", json!("Retain")),
            ("deletionProtection", json!(true)),
            ("adopt", json!({"providerName": "a", "id": "1"})),
        ] {
            let kept = with(&placed, &["spec", field], value);
            assert_eq!(ends_as(kept), Some(true));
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
            assert_eq!(retains_after(versions, false), None, "{versions:?}");
        }
        assert_eq!(retains_after(&[&applied, &placed], true), None);
    }
}

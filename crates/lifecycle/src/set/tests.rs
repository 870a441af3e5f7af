use serde_json::from_value;

use super::*;

struct World {
    set: Value,
    vms: Vec<VirtualMachine>,
    interfaces: Vec<String>,
}

impl World {
    /// Five available VMs of the image `old`.
    fn new(strategy: Value) -> Self {
        let template = json!({"spec": {"classRef": {"name": "c"}, "imageRef": {"name": "old"}}});
        let spec = json!({"replicas": 5, "template": template, "updateStrategy": strategy});
        let set =
            json!({"metadata": {"name": "db", "namespace": "team", "uid": "1"}, "spec": spec});
        let mut world = Self { set, vms: Vec::new(), interfaces: vec!["lan".into()] };
        world.create_missing("True");
        world
    }

    fn rolling(limit: u32) -> Self {
        let mut world = Self::new(json!({"type": "RollingUpdate", "maxUnavailable": limit}));
        world.template()["imageRef"]["name"] = json!("new");
        world
    }

    fn template(&mut self) -> &mut Value {
        &mut self.set["spec"]["template"]["spec"]
    }

    fn decide(&self) -> Decision {
        let objects = Objects {
            vms: &Vec::from_iter(self.vms.iter().cloned().map(Arc::new)),
            volumes: &[],
            interfaces: Ok(self.interfaces.clone()),
            addresses: Ok(Vec::new()),
            image_problem: None,
        };
        decide(&from_value(self.set.clone()).unwrap(), &objects, Timestamp::UNIX_EPOCH)
    }

    fn vm(&mut self, name: &str) -> &mut VirtualMachine {
        self.vms.iter_mut().find(|vm| vm.name_any() == name).unwrap()
    }

    fn report(&mut self, name: &str, status: &str) {
        let condition = |kind| json!({"type": kind, "status": status, "reason": "R", "message": "", "lastTransitionTime": "1970-01-01T00:00:00Z"});
        let conditions = ["Ready", "GuestReady"].map(condition);
        self.vm(name).status = Some(from_value(json!({"conditions": conditions})).unwrap());
    }

    fn create_missing(&mut self, status: &str) {
        for action in self.decide().actions {
            let Action::Create(vm) = action else { panic!("{action:?}") };
            self.vms.push((*vm).clone());
            self.report(&vm.name_any(), status);
        }
    }

    /// Carries out the deletions, and gives their names.
    fn delete(&mut self) -> String {
        let deleted =
            |action| if let Action::Delete(vm) = action { Some(vm.name_any()) } else { None };
        let names = Vec::from_iter(self.decide().actions.into_iter().filter_map(deleted));
        self.vms.retain(|vm| !names.contains(&vm.name_any()));
        names.join(" ")
    }
}

#[test]
fn a_batch_begins_only_once_the_one_before_is_available() {
    let mut world = World::rolling(2);
    assert_eq!(world.delete(), "db-4 db-3");
    assert_eq!(world.delete(), "");
    world.create_missing("False");
    world.report("db-4", "True");
    assert_eq!(world.delete(), "");
    world.report("db-3", "True");
    assert_eq!(world.delete(), "db-2 db-1");
}

#[test]
fn a_vm_that_has_failed_goes_first_and_one_that_is_protected_or_out_of_reach_stays() {
    let mut world = World::rolling(2);
    world.report("db-0", "False");
    world.vm("db-4").spec.deletion_protection = true;
    assert_eq!(world.delete(), "db-0 db-3");

    let mut world = World::rolling(1);
    world.report("db-1", "Unknown");
    assert_eq!(world.delete(), "");

    // One that has been created may only be pending for a moment.
    world.report("db-1", "False");
    world.vm("db-1").annotations_mut().insert(annotation::PROVIDER_ID.into(), "id".into());
    assert_eq!(world.delete(), "");

    world.report("db-1", "True");
    world.vm("db-4").annotations_mut().insert(annotation::CLUSTER_API_PAUSED.into(), "".into());
    world.vm("db-3").spec.deletion_policy = Some(DeletionPolicy::Retain);
    assert_eq!(world.delete(), "db-2");
}

#[test]
fn by_default_nothing_is_replaced_and_a_strangers_vm_is_never_deleted() {
    let mut world = World::new(json!({}));
    world.template()["userData"] = json!({"secretRef": {"name": "boot"}});
    let Decision { actions, status, .. } = world.decide();
    assert!(actions.is_empty() && status.conditions.is(Ready, Status::True));
    assert_eq!((status.updated_replicas, status.conditions.is(Synced, Status::False)), (0, true));

    world.vm("db-3").annotations_mut().remove(annotation::SET);
    world.set["spec"]["replicas"] = json!(2);
    assert_eq!(world.delete(), "db-4 db-2");
}

#[test]
fn an_edit_patches_only_what_the_template_has_changed_and_a_restore_changes_nothing() {
    let mut world = World::rolling(1);
    world.set["spec"]["updateStrategy"] = json!({});
    world.set["metadata"]["uid"] = json!("2");
    world.interfaces = vec!["another".into()];
    world.vm("db-0").spec.desired_power_state = PowerState::PoweredOff;
    assert!(world.decide().actions.is_empty());

    world.template()["hardwareOverride"] = json!({"cpus": 4});
    let Action::Patch(_, patch) = &world.decide().actions[0] else { panic!() };
    assert_eq!(patch["spec"], json!({"hardwareOverride": {"cpus": 4}}));
}

#[test]
fn only_other_user_data_outdates_a_vm_and_it_then_gets_no_edit() {
    let mut world = World::new(json!({}));
    world.template()["userData"] = json!({"secretRef": {"name": "boot"}});
    world.vms.clear();
    world.create_missing("True");
    world.template()["userData"] =
        json!({"secretRef": {"name": "boot", "key": "user-data"}, "substitute": true});
    assert_eq!(world.decide().status.updated_replicas, 5);

    world.template()["userData"] = Value::Null;
    world.template()["sshKeys"] = json!([{"secretRef": {"name": "mine"}}]);
    let Decision { actions, status, .. } = world.decide();
    assert_eq!((actions.len(), status.updated_replicas), (0, 0));
}

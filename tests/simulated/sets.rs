//! VirtualMachineSet: scaling, rollouts and deletion.

use std::time::Duration;

use anyhow::{Result, ensure};
use banlieue_lab::kubectl::{has_condition, text};
use serde_json::{Value, json};

use super::Simulated;
use crate::conformance::Hypervisor;
use crate::environment::TestCluster;
use crate::facts::assert_mentions;
use crate::rig::{Rig, as_restored, merged};

const SET: &str = "vmset/db";

impl Rig<Simulated> {
    fn edit_set(&self, spec: Value) -> Result<()> {
        self.kubectl.patch(SET, &json!({"spec": spec}))
    }

    fn await_set(&self, status_or_reason: &str) -> Result<String> {
        self.kubectl.await_condition(SET, "Ready", status_or_reason)
    }

    fn of_each_vm(&self, pointer: &str) -> Result<Vec<String>> {
        let value = |vm: &Value| vm.pointer(pointer).map(text).unwrap_or_default();
        Ok(self.kubectl.list("vm")?.iter().map(value).collect())
    }

    fn pass(&self, seconds: u64) {
        self.hypervisor.world.simulation().advance(Duration::from_secs(seconds));
    }
}

#[test]
fn a_rollout_through_crashes_keeps_volumes_and_addresses_and_takes_one_vm_at_a_time() -> Result<()>
{
    let rig = Rig::<Simulated>::new("set-rollout")?;
    let addressing = json!({"interface": "lan", "prefix": 24, "pool": ["10.0.0.10-10.0.0.12"]});
    rig.kubectl.apply(&rig.set(json!({"addressing": addressing})))?;
    rig.await_set("True")?;
    let network = |field| rig.of_each_vm(&format!("/spec/networkOverrides/0/{field}"));
    let kept = || {
        anyhow::Ok((rig.hypervisor.volumes()?, network("macAddress")?, network("static/address")?))
    };
    let before = kept()?;
    assert_eq!((before.0.len(), before.2.join(" ")), (3, "10.0.0.10 10.0.0.11 10.0.0.12".into()));

    let simulation = rig.hypervisor.world.simulation();
    let mut random = fastrand::Rng::with_seed(3);
    for round in 0..4 {
        let (image, earlier) = (rig.add_image(&round.to_string())?, rig.hypervisor.vms()?);
        rig.edit_set(json!({"updateStrategy": {"type": "RollingUpdate"}, "template": {"spec": {"imageRef": {"name": image}}}}))?;
        simulation.inject_faults(5);
        let is_done = simulation.run_until(Duration::from_secs(7200), || {
            if random.u8(..) == 0 {
                rig.installation.cluster.start_controller();
            }
            let vms = rig.hypervisor.vms().unwrap();
            assert!(vms.iter().filter(|vm| vm.power == "PoweredOn").count() >= 2, "{vms:?}");
            vms.len() == 3 && vms.iter().all(|vm| earlier.iter().all(|old| old.id != vm.id))
        });
        simulation.inject_faults(0);
        ensure!(is_done, "{}", rig.kubectl.get(SET)?["status"]);
        rig.await_set("True")?;
        assert_eq!(
            (kept()?, rig.of_each_vm("/spec/imageRef/name")?),
            (before.clone(), vec![image; 3])
        );
    }
    rig.edit_set(json!({"replicas": 4}))?;
    assert_mentions(rig.await_set("AddressRangeExhausted")?, &["db-3"]);
    Ok(())
}

#[test]
fn nothing_is_replaced_by_default_and_a_failure_stops_a_rollout_until_it_is_corrected() -> Result<()>
{
    let rig = Rig::<Simulated>::new("set-failure")?;
    rig.kubectl.apply(&rig.set(json!({"progressDeadlineSeconds": 300})))?;
    rig.await_set("True")?;
    let (first, uids) = (rig.of_each_vm("/metadata/uid")?, || rig.of_each_vm("/metadata/uid"));
    rig.edit_set(json!({"template": {"spec": {"imageRef": {"name": "typo"}}}}))?;
    rig.kubectl.await_condition(SET, "Synced", "ChangesPending")?;
    rig.await_set("True")?;
    rig.edit_set(json!({"updateStrategy": {"type": "RollingUpdate", "maxUnavailable": 1}}))?;
    assert_mentions(rig.await_set("ImageNotFound")?, &["typo"]);
    rig.pass(600);
    assert_eq!(uids()?, first);

    let spec =
        json!({"imageRef": {"name": rig.name}, "userData": {"secretRef": {"name": "absent"}}});
    rig.edit_set(json!({"template": {"spec": spec}}))?;
    rig.pass(3600);
    assert_mentions(rig.await_set("MembersFailing")?, &["db-2", "absent"]);
    rig.edit_set(json!({"template": {"spec": {"userData": null}}}))?;
    rig.await_set("True")?;
    let now = uids()?;
    assert!(now[..2] == first[..2] && now[2] != first[2]);

    let requests = rig.installation.role_requests()?.len();
    rig.pass(60);
    let later = rig.installation.role_requests()?.split_off(requests);
    assert!(later.iter().all(|it| !it.contains("virtualmachinesets")), "{later:?}");
    Ok(())
}

#[test]
fn edits_reach_the_vms_and_volumes_outlive_scaling_and_deletion() -> Result<()> {
    let rig = Rig::<Simulated>::new("set-life")?;
    rig.create(&rig.stopped_vm("db-3"))?;
    rig.kubectl.apply(&rig.set(json!({"readiness": "InfrastructureReady"})))?;
    rig.await_set("True")?;
    let volumes = rig.hypervisor.volumes()?;
    rig.set_power("db-1", "PoweredOff")?;
    let larger = json!([{"name": "data", "sizeGiB": 2, "storageClass": "standard"}]);
    rig.edit_set(json!({"volumeTemplates": larger, "template": {"labels": {"tier": "data"}}}))?;
    rig.kubectl.await_that("vmvolume/db-1-data", |it| it["status"]["sizeGiB"] == 2)?;
    rig.await_set("True")?;
    assert_eq!(rig.of_each_vm("/metadata/labels/tier")?, ["data", "data", "data", ""]);
    assert_eq!(rig.seen("db-1")?.power, "PoweredOff");

    rig.edit_set(json!({"replicas": 4}))?;
    assert_mentions(rig.await_set("VMNameConflict")?, &["db-3"]);
    rig.edit_set(json!({"replicas": 1}))?;
    rig.await_set("True")?;
    assert_eq!(rig.of_each_vm("/metadata/name")?, ["db-0", "db-3"]);
    rig.edit_set(json!({"replicas": 3}))?;
    rig.await_set("True")?;

    // Neither an orphaning deletion, nor one that may have been that, takes a VM.
    let (saved, uids) = (as_restored(rig.kubectl.get(SET)?), rig.of_each_vm("/metadata/uid")?);
    rig.kubectl.run("delete vmset/db --cascade=orphan")?;
    rig.kubectl.apply(&saved)?;
    rig.await_set("True")?;
    rig.installation.cluster.stop_controller();
    rig.kubectl.run("delete vmset/db --wait=false")?;
    rig.installation.cluster.start_controller();
    rig.kubectl.await_gone(SET)?;
    assert_mentions(rig.await_event("LeftBehind")?, &["banlieue.io/set=db"]);
    rig.kubectl
        .apply(&merged(saved, json!({"spec": {"updateStrategy": {"type": "RollingUpdate"}}})))?;
    rig.kubectl.await_that(SET, |it| {
        has_condition(it, "Ready", "True") && has_condition(it, "Synced", "True")
    })?;
    assert_eq!(rig.of_each_vm("/metadata/uid")?, uids);

    rig.kubectl.patch("vm/db-0", &json!({"spec": {"deletionProtection": true}}))?;
    rig.kubectl.delete(SET)?;
    assert_eq!(rig.of_each_vm("/metadata/name")?, ["db-0", "db-3"]);
    assert_eq!((rig.hypervisor.vms()?.len(), rig.hypervisor.volumes()?), (2, volumes));
    Ok(())
}

//! What stands in the way of deleting, and what must outlive it.

use anyhow::Result;
use banlieue_lab::kubectl::text;
use serde_json::json;

use super::{LocalStorage, Proxmox, Setting, SharedStorage};
use crate::conformance::Hypervisor;
use crate::conformance::volumes::volume;
use crate::facts::reports;
use crate::rig::Rig;

fn await_held<S: Setting>(rig: &Rig<Proxmox<S>>, facts: &[&str]) -> Result<()> {
    let is_held = |vm: &serde_json::Value| {
        vm["metadata"]["deletionTimestamp"].is_string() && reports(vm, facts)
    };
    rig.kubectl.await_that("vm/db", is_held).map(drop)
}

#[test]
fn a_clone_that_was_created_by_hand_survives_and_still_starts() -> Result<()> {
    let rig = Rig::<Proxmox<LocalStorage>>::new("hand-clone")?;
    let vm = rig.create(&rig.stopped_vm("db"))?;
    rig.hypervisor.call("POST", &vm, "/clone", &[("newid", "8000"), ("name", &vm.name)])?;
    rig.kubectl.delete("vm/db")?;
    let left = rig.hypervisor.vms()?;
    assert_eq!(left.iter().map(|vm| vm.id.as_str()).collect::<Vec<_>>(), ["8000"]);
    rig.hypervisor.call("POST", &left[0], "/status/start", &[]).map(drop)
}

#[test]
fn deletion_waits_for_a_backup_for_protection_and_for_other_peoples_disks() -> Result<()> {
    let rig = Rig::<Proxmox<SharedStorage>>::new("held")?;
    let vm = rig.create(&rig.vm("db", json!({})))?;
    let simulator = rig.simulator()?;
    let path = format!("{}/config", rig.guest("db")?.path());
    let set = |changes: &[(&str, &str)]| simulator.as_root("PUT", &path, changes);
    let borrower = rig.hypervisor.scope.make("borrower", &[])?;
    let our_disk = text(&rig.guest("db")?.config["scsi0"]);
    rig.hypervisor.call(
        "PUT",
        &borrower,
        "/config",
        &[("scsi0", our_disk.split(',').next().unwrap())],
    )?;
    // As a CSI driver keeps its volumes: under a VMID that no VM has.
    let claim = [("vmid", "8999"), ("filename", "vm-8999-pvc"), ("size", "1G")];
    simulator.as_root("POST", "/nodes/pve1/storage/ceph/content", &claim)?;
    set(&[("scsi4", "ceph:vm-8999-pvc"), ("scsi5", "ceph:1"), ("protection", "1")])?;
    set(&[("lock", "backup")])?;
    let before = (vec![vm], rig.hypervisor.files()?);

    rig.kubectl.run("delete vm/db --wait=false")?;
    type Settings<'a> = &'a [(&'a str, &'a str)];
    let remedies: [(&[&str], Settings<'_>); 3] = [
        (&["backup", "qm unlock"], &[("delete", "lock"), ("skiplock", "1")]),
        (&["--protection 0"], &[("protection", "0")]),
        (&["scsi5", "ceph:vm-"], &[("delete", "scsi5"), ("force", "1")]),
    ];
    for (facts, remedy) in remedies {
        await_held(&rig, facts)?;
        assert_eq!((rig.hypervisor.vms()?, rig.hypervisor.files()?), before);
        set(remedy)?;
    }
    await_held(&rig, &[&borrower.id, "pve1"])?;
    rig.hypervisor.call("PUT", &borrower, "/config", &[("delete", "scsi0")])?;
    rig.kubectl.await_gone("vm/db")?;
    let left = rig.hypervisor.files()?;
    assert!(left.len() == 1 && left[0].contains("vm-8999-pvc"), "{left:?}");
    Ok(())
}

#[test]
fn a_volume_that_got_the_name_of_a_removed_disk_outlives_the_vm() -> Result<()> {
    let rig = Rig::<Proxmox<LocalStorage>>::new("name-reused")?;
    let disks =
        ["os", "logs"].map(|name| json!({"name": name, "sizeGiB": 1, "storageClass": "standard"}));
    rig.kubectl.apply(&rig.class(json!({"hardware": {"disks": disks}})))?;
    rig.create(&rig.stopped_vm("db"))?;
    let guest = rig.guest("db")?;
    let removal = [("delete", "scsi1"), ("force", "1")];
    rig.simulator()?.as_root("PUT", &format!("{}/config", guest.path()), &removal)?;

    rig.kubectl.apply(&volume("data", 2))?;
    rig.set_volumes("db", &["data"])?;
    let name = text(&rig.await_holder(Some("db"))?["backendRef"]);
    assert_eq!(text(&guest.config["scsi1"]).split(',').next(), Some(&*name));
    let disk = rig.hypervisor.volumes()?;
    rig.kubectl.delete("vm/db")?;
    rig.await_holder(None)?;
    assert_eq!((disk.len(), rig.hypervisor.volumes()?), (1, disk));
    Ok(())
}

#[test]
fn a_destroy_that_fails_in_its_task_is_tried_again() -> Result<()> {
    let rig = Rig::<Proxmox<LocalStorage>>::new("destroy-fails")?;
    let vm = rig.create(&rig.stopped_vm("db"))?;
    let simulator = rig.simulator()?;
    simulator.fail_next_task("qmdestroy", "the replication state cannot be read");
    let first = simulator.hold_next_task("qmdestroy");
    let second = simulator.hold_next_task("qmdestroy");
    rig.kubectl.run("delete vm/db --wait=false")?;
    first.reached()?;
    drop(first);
    second.reached()?;
    await_held(&rig, &["replication state"])?;
    assert_eq!(rig.hypervisor.vms()?, [vm]);
    drop(second);
    rig.kubectl.await_gone("vm/db")?;
    rig.assert_nothing_left()
}

#[test]
fn a_vm_that_ha_or_a_person_migrates_is_followed_switched_and_deleted() -> Result<()> {
    let rig = Rig::<Proxmox<SharedStorage>>::new("ha-deletion")?;
    let vm = rig.create(&rig.vm("db", json!({})))?;
    let simulator = rig.simulator()?;
    let files = rig.hypervisor.files()?;
    let await_node = |node: &str| {
        rig.kubectl.await_that("vm/db", |vm| {
            vm["status"]["scheduled"]["failureDomain"] == format!("host-{node}")
        })?;
        rig.await_ready("db", "True")
    };
    rig.hypervisor.call("POST", &vm, "/migrate", &[("target", "pve2"), ("online", "1")])?;
    await_node("pve2")?;

    simulator.as_root("POST", "/cluster/ha/resources", &[("sid", &format!("vm:{}", vm.id))])?;
    simulator.set_node_online("pve2", false);
    rig.await_ready("db", "Unknown")?;
    simulator.fail_over(vm.id.parse()?, "pve3");
    await_node("pve3")?;
    for state in ["PoweredOff", "PoweredOn"] {
        rig.set_power("db", state)?;
        assert_eq!(rig.seen("db")?.power, state);
    }
    assert_eq!((rig.hypervisor.files()?, rig.count_tasks("qmclone")?), (files, 1));
    rig.delete_last("db")?;
    assert_eq!(simulator.as_root("GET", "/cluster/ha/resources", &[])?, json!([]));
    Ok(())
}

#[test]
fn a_node_that_is_offline_holds_up_its_own_deletions_and_nothing_else() -> Result<()> {
    let mut rig = Rig::<Proxmox<LocalStorage>>::new("offline")?;
    rig.create(&rig.vm_on("db", "pve2"))?;
    let simulator = rig.simulator()?.clone();
    simulator.set_node_online("pve2", false);
    simulator.set_maintenance("pve3", true);
    rig.start_provider()?;
    rig.kubectl.run("delete vm/db --wait=false")?;
    await_held(&rig, &["pve2", "offline"])?;

    for (node, reason) in [("pve2", "offline"), ("pve3", "maintenance")] {
        rig.kubectl.apply(&rig.vm_on(node, node))?;
        rig.kubectl.await_that(&format!("vm/{node}"), |vm| reports(vm, &[reason]))?;
        rig.kubectl.delete(&format!("vm/{node}"))?;
    }
    for name in ["one", "two"] {
        rig.create(&rig.vm(name, json!({})))?;
        assert_eq!(rig.guest(name)?.node, "pve1");
    }
    rig.kubectl.delete("vm/one vm/two")?;
    assert!(rig.kubectl.exists("vm/db")?);
    simulator.set_node_online("pve2", true);
    rig.kubectl.await_gone("vm/db")?;
    rig.assert_nothing_left()
}

#[test]
fn protection_that_comes_while_the_vm_is_stopping_still_holds() -> Result<()> {
    let rig = Rig::<Proxmox<LocalStorage>>::new("late")?;
    let vm = rig.create(&rig.vm("db", json!({})))?;
    let files = rig.hypervisor.files()?;
    let stop = rig.simulator()?.hold_next_task("qmstop");
    rig.kubectl.run("delete vm/db --wait=false")?;
    stop.reached()?;
    rig.hypervisor.call("PUT", &vm, "/config", &[("protection", "1")])?;
    drop(stop);
    await_held(&rig, &["--protection 0"])?;
    assert_eq!(rig.hypervisor.files()?, files);
    Ok(())
}

//! Storage that limits snapshots and volumes.

use anyhow::Result;
use serde_json::json;

use super::{LocalStorage, Proxmox, SharedStorage};
use crate::conformance::Hypervisor;
use crate::conformance::snapshots::{restore, snapshot};
use crate::conformance::volumes::{volume, with_data};
use crate::facts::{assert_contains, assert_mentions, reports};
use crate::rig::Rig;

#[test]
fn storage_that_cannot_take_or_restore_a_snapshot_says_so_first() -> Result<()> {
    let rig = Rig::<Proxmox<SharedStorage>>::bare("no-snapshot")?;
    rig.simulator()?.add_storage("tank", "zfspool", false, "images", 1 << 40);
    let rig = rig.with_provider()?;
    let on = |storage| {
        rig.kubectl.apply(&rig.provider(json!({"capabilities": {"storageClasses": [{"name": "standard", "target": {"storage": storage}}]}})))?;
        rig.kubectl.await_condition("provider/host", "Ready", "True")?;
        rig.create(&rig.vm_on("db", "pve1"))
    };
    on("thick")?;
    rig.kubectl.apply(&snapshot("raw"))?;
    assert_mentions(
        rig.kubectl.await_condition("vmsnapshot/raw", "Ready", "SnapshotUnsupported")?,
        &["LVM"],
    );
    assert_eq!(rig.count_tasks("qmsnapshot")?, 0);
    rig.kubectl.delete("vmsnapshot/raw vm/db")?;

    on("tank")?;
    rig.take_snapshot("older")?;
    rig.take_snapshot("newer")?;
    let stops = rig.count_tasks("qmstop")?;
    rig.kubectl.apply(&restore("undo", "older"))?;
    assert_mentions(
        rig.kubectl.await_condition("vmrestore/undo", "Ready", "RestoreFailed")?,
        &["older", "newer"],
    );
    assert_eq!((rig.count_tasks("qmstop")?, rig.count_tasks("qmrollback")?), (stops, 0));

    rig.simulator()?.fail_next_task("qmsnapshot", "zfs error: out of space");
    rig.kubectl.apply(&snapshot("failed"))?;
    assert_contains(
        rig.kubectl.await_condition("vmsnapshot/failed", "Ready", "SnapshotFailed")?,
        "out of space",
    );
    rig.await_ready("db", "True")?;
    rig.delete_last("db")
}

#[test]
fn a_failed_restore_keeps_the_vm_off_and_a_held_deletion_keeps_its_snapshots() -> Result<()> {
    let rig = Rig::<Proxmox<SharedStorage>>::new("half-way")?;
    let simulator = rig.simulator()?;
    rig.kubectl.apply(&volume("data", 2))?;
    rig.create(&rig.vm("db", json!({})))?;
    // Protection that was there before the volume is a person's, and holds against banlieue too.
    rig.set_by_hand(&rig.guest("db")?, &[("protection", "1")])?;
    rig.set_volumes("db", &["data"])?;
    rig.await_holder(Some("db"))?;
    rig.take_snapshot("one")?;
    simulator.fail_next_task("qmrollback", "rbd: snapshot rollback failed");
    let [first, retry] = [(); 2].map(|()| simulator.hold_next_task("qmrollback"));
    rig.kubectl.apply(&restore("undo", "one"))?;
    first.reached()?;
    drop(first);
    retry.reached()?;
    assert_contains(
        rig.kubectl.await_condition("vmrestore/undo", "Ready", "Restoring")?,
        "rollback failed",
    );
    assert_eq!((rig.seen("db")?.power, rig.count_tasks("qmstart")?), ("PoweredOff", 1));
    drop(retry);
    rig.restore("undo", "one")?;
    rig.await_ready("db", "True")?;

    rig.kubectl.run("delete vm/db --wait=false")?;
    rig.kubectl.await_that("proxmoxmachine/db", |machine| reports(machine, &["--protection 0"]))?;
    let vm = rig.seen("db")?;
    assert_eq!((vm.power, rig.hypervisor.snapshots(&vm)?.len()), ("PoweredOn", 1));
    rig.set_by_hand(&rig.guest("db")?, &[("protection", "0")])?;
    rig.kubectl.await_gone("vm/db")?;
    assert_eq!(rig.hypervisor.volumes()?.len(), 1);
    Ok(())
}

#[test]
fn the_ceiling_holds_for_placement_growth_and_new_volumes() -> Result<()> {
    let rig = Rig::<Proxmox<SharedStorage>>::bare("ceiling")?;
    rig.simulator()?.set_capacity("ceph", 100 << 30);
    let rig = rig.with_provider()?;
    let reserve = |percent: u32| {
        rig.kubectl.patch(
            "provider/host",
            &json!({"spec": {"scheduling": {"storageReservePercent": percent}}}),
        )
    };
    reserve(20)?;
    rig.kubectl.apply(&json!([
        volume("data", 80),
        volume("logs", 30),
        rig.vm("db", with_data())
    ]))?;
    rig.await_ready("db", "InsufficientCapacity")?;
    reserve(10)?;
    rig.await_holder(Some("db"))?;
    let refusal = || rig.kubectl.await_condition("vm/db", "Synced", "InsufficientCapacity");
    rig.set_volumes("db", &["data", "logs"])?;
    assert_mentions(refusal()?, &["storage class", "standard"]);
    rig.set_volumes("db", &["data"])?;
    rig.await_pending(&[])?;
    rig.kubectl.apply(&volume("data", 95))?;
    refusal()?;
    assert_mentions(
        rig.kubectl.await_condition("vmvolume/data", "Synced", "False")?,
        &["80", "95"],
    );
    assert_eq!(rig.disks_of("db")?, [1, 80]);
    reserve(0)?;
    rig.await_holder(Some("db"))?;

    // What a volume has already is not asked for a second time.
    rig.kubectl.delete("vm/db")?;
    rig.kubectl.await_that("provider/host", |provider| {
        let storage =
            &provider["status"]["failureDomains"][0]["attributes"]["capacity"]["storage"][0];
        storage["freeGiB"].as_u64() < Some(10)
    })?;
    rig.create(&rig.vm("db", with_data()))?;
    assert_eq!(rig.disks_of("db")?, [1, 95]);
    rig.kubectl.delete("vm/db vmvolume/data")?;
    rig.assert_nothing_left()
}

#[test]
fn a_volume_that_is_detached_by_hand_comes_back_and_a_lost_one_is_not_recreated() -> Result<()> {
    let mut rig = Rig::<Proxmox<LocalStorage>>::new("volume-by-hand")?;
    rig.kubectl.apply(&volume("data", 2))?;
    let vm = rig.create(&rig.vm("db", with_data()))?;
    let disk = rig.hypervisor.volumes()?;
    rig.provider_process = None;
    rig.hypervisor.call("PUT", &vm, "/config", &[("protection", "0")])?;
    rig.hypervisor.call("PUT", &vm, "/config", &[("delete", "scsi1")])?;
    rig.start_provider()?;
    let path = format!("{}/config", rig.guest("db")?.path());
    rig.simulator()?.await_that(|simulator| {
        simulator.as_root("GET", &path, &[]).is_ok_and(|config| config["scsi1"].is_string())
    })?;
    assert_eq!(rig.hypervisor.volumes()?, disk);

    rig.set_power("db", "PoweredOff")?;
    rig.provider_process = None;
    rig.hypervisor.call("PUT", &vm, "/config", &[("protection", "0")])?;
    rig.hypervisor.call("PUT", &vm, "/config", &[("delete", "scsi1"), ("force", "1")])?;
    rig.start_provider()?;
    rig.edit(json!({"desiredPowerState": "PoweredOn"}))?;
    assert_mentions(rig.await_ready("db", "BackendRefMissing")?, &["data"]);
    rig.kubectl.await_condition("vmvolume/data", "Ready", "BackendRefMissing")?;
    assert_eq!((rig.seen("db")?.power, rig.disks_of("db")?), ("PoweredOff", vec![1]));
    rig.set_volumes("db", &[])?;
    rig.await_ready("db", "True")?;
    rig.kubectl.delete("vmvolume/data")?;
    rig.delete_last("db")
}

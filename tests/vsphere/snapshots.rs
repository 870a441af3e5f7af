//! Restores that vCenter refuses or that are cut short, and a datastore at its reserve.

use anyhow::Result;
use banlieue_lab::http::{FileServer, Page};
use serde_json::json;

use super::VSphere;
use crate::conformance::Hypervisor;
use crate::conformance::images::Importer;
use crate::conformance::snapshots::{restore, snapshot};
use crate::facts::assert_contains;
use crate::rig::Rig;

#[test]
fn a_restore_that_cannot_work_leaves_the_vm_running() -> Result<()> {
    let rig = Rig::<VSphere>::new("refused-revert")?;
    let vsphere = &rig.hypervisor;
    let vm = rig.create(&rig.vm("db", json!({})))?;
    rig.take_snapshot("before")?;
    (0..100).for_each(|_| {
        vsphere.front.fail_task("<RevertToSnapshot_Task", "FileNotFound", "no delta")
    });
    rig.kubectl.apply(&restore("broken", "before"))?;
    rig.kubectl
        .await_that("vmrestore/broken", |it| it["status"].to_string().contains("no delta"))?;
    assert_eq!(rig.seen("db")?.power, "PoweredOn");
    rig.kubectl.delete("vmrestore/broken")?;

    let tries = vsphere.front.count("RevertToSnapshot_Task");
    vsphere.govc("datastore.mkdir theirs")?;
    vsphere.govc("datastore.disk.create -size 1M theirs/late.vmdk")?;
    vsphere.govc_on(
        &vm,
        "vm.disk.attach -vm @ -link=false -mode independent_persistent -disk theirs/late.vmdk",
    )?;
    rig.kubectl.apply(&restore("late", "before"))?;
    assert_contains(
        rig.kubectl.await_condition("vmrestore/late", "Ready", "RestoreFailed")?,
        "scsi0:1",
    );
    let stops = vsphere.front.count("PowerOffVM_Task");
    assert_eq!((vsphere.front.count("RevertToSnapshot_Task"), stops), (tries, 0));
    assert_eq!(vsphere.snapshots(&vm)?.len(), 1);
    Ok(())
}

#[test]
fn a_vm_remembers_its_restores_though_a_revert_brings_back_its_old_mark() -> Result<()> {
    let rig = Rig::<VSphere>::new("reverted-mark")?;
    let vsphere = &rig.hypervisor;
    let vm = rig.create(&rig.vm("db", json!({})))?;
    rig.take_snapshot("before")?;
    rig.restore("first", "before")?;
    rig.kubectl.delete("vmrestore/first")?;

    // The write that follows the revert never happens, as if the provider had died.
    vsphere.front.fail_task("<ReconfigVM_Task", "SystemError", "lost");
    rig.restore("second", "before")?;
    let reverts = vsphere.front.count("RevertToSnapshot_Task");
    rig.kubectl.apply(&restore("first", "before"))?;
    rig.kubectl.await_condition("vmrestore/first", "Ready", "RestoreFailed")?;
    assert_eq!(
        (vsphere.front.count("RevertToSnapshot_Task"), vsphere.snapshots(&vm)?.len()),
        (reverts, 1)
    );
    Ok(())
}

#[test]
fn snapshots_and_imports_wait_at_the_reserve() -> Result<()> {
    let rig = Rig::<VSphere>::new("reserve")?;
    let server = FileServer::start()?;
    let vsphere = &rig.hypervisor;
    let vm = rig.create(&rig.vm("db", json!({})))?;
    let url = server.put("/tiny.ova", Page::File(vsphere.image_file(&rig.scratch()?)?));
    // Of the datastore's 100 TiB, a tenth is kept.
    let filler = vsphere.scope.make("filler", "-disk 95T")?;
    rig.kubectl.apply(&snapshot("late"))?;
    rig.kubectl.await_condition("vmsnapshot/late", "Ready", "InsufficientCapacity")?;
    rig.import(&url, json!({}), json!({}))?;
    rig.await_row("storageReservePercent")?;
    assert_eq!((vsphere.snapshots(&vm)?.len(), vsphere.imported()?.len()), (0, 0));

    vsphere.govc_on(&filler, "vm.destroy @")?;
    rig.kubectl.await_condition("vmsnapshot/late", "Ready", "True")?;
    rig.await_image("True")?;
    assert_eq!((vsphere.snapshots(&vm)?.len(), vsphere.imported()?.len()), (1, 1));
    Ok(())
}

//! What stands in the way of deleting, and what must outlive it.

use std::process::Command;

use anyhow::{Context, Result};
use banlieue_api::names::annotation::{INTENT, NEVER_RAN, RECORD};
use banlieue_lab::kubectl::text;
use banlieue_lab::process::{run, shell};
use serde_json::{Value, json};

use super::VSphere;
use crate::conformance::Hypervisor;
use crate::conformance::volumes::{volume, with_data};
use crate::facts::{assert_contains, assert_mentions};
use crate::rig::{Rig, merged};

/// Runs the command of each file that the Provider lists as left over.
pub fn remove_leftovers(rig: &Rig<VSphere>) -> Result<()> {
    for leftover in
        rig.kubectl.get("provider/host")?["status"]["leftovers"].as_array().context("none")?
    {
        let environment = rig.hypervisor.scope.govc.environment.clone();
        run(Command::new("sh").args(["-c", &text(&leftover["command"])]).envs(environment))?;
    }
    Ok(())
}

#[test]
fn disks_that_outlived_the_destroying_stay_whatever_their_name() -> Result<()> {
    let rig = Rig::<VSphere>::new("outlived")?;
    let vsphere = &rig.hypervisor;
    let vm = rig.create(&rig.stopped_vm("db"))?;
    let own = vsphere.files()?.remove(0);
    let directory = own.split_once('/').context("no directory")?.0;
    vsphere.govc_on(&vm, "vm.destroy @")?;
    rig.await_ready("db", "BackendMissing")?;
    vsphere.govc(&format!("datastore.mkdir -p {directory}"))?;
    vsphere.govc(&format!("datastore.disk.create -size 1M {directory}/{directory}_1.vmdk"))?;
    let before = vsphere.files()?;
    rig.kubectl.delete("vm/db")?;
    assert_eq!((before.len(), vsphere.files()?), (1, before));
    Ok(())
}

#[test]
fn the_files_of_a_vm_that_never_ran_go_once_they_are_unused_and_other_peoples_stay() -> Result<()> {
    let rig = Rig::<VSphere>::new("rescued")?;
    let vsphere = &rig.hypervisor;
    rig.create_stopped_machine()?;
    let own = vsphere.files()?.remove(0);
    let directory = own.split_once('/').context("no directory")?.0;
    vsphere.unregister(&rig.seen("db")?)?;
    rig.kubectl.await_condition("vsm/db", "Ready", "BackendMissing")?;
    vsphere.govc(&format!("datastore.disk.create -size 1M {directory}/theirs.vmdk"))?;
    let rescuer = vsphere.scope.make("rescuer", "")?;
    let disk = own.split(' ').next().context("no path")?;
    vsphere.govc_on(&rescuer, &format!("vm.disk.attach -vm @ -link=false -disk {disk}"))?;

    rig.kubectl.run(&format!("annotate vsm/db {NEVER_RAN}={}", shell("date -u +%FT%TZ")?))?;
    rig.kubectl.run("delete vsm/db --wait=false")?;
    let message = rig.kubectl.await_condition("vsm/db", "Ready", "BackendBusy")?;
    assert_mentions(message, &["rescuer", directory]);
    assert!(vsphere.files()?.contains(&own));

    vsphere.govc_on(&rescuer, "vm.unregister @")?;
    rig.kubectl.await_gone("vsm/db")?;
    let left = vsphere.files()?;
    assert!(left.len() == 1 && left[0].contains("/theirs.vmdk"), "{left:?}");
    Ok(())
}

#[test]
fn a_disk_that_another_vm_has_too_holds_the_deletion() -> Result<()> {
    let rig = Rig::<VSphere>::new("borrowed")?;
    rig.create(&rig.vm("db", json!({})))?;
    let vsphere = &rig.hypervisor;
    let own = rig.hypervisor.files()?.remove(0);
    let borrower = vsphere.scope.make("borrower", "")?;
    let disk = own.split(' ').next().context("no path")?;
    // The provider's watch has yet to show the borrowed disk when the deletion begins.
    vsphere.front.between_updates(|| {
        vsphere.govc_on(&borrower, &format!("vm.disk.attach -vm @ -link=false -disk {disk}"))?;
        rig.kubectl.run("delete vm/db --wait=false")?;
        vsphere.front.await_next(&["CancelWaitForUpdates", "Destroy_Task"])
    })?;
    assert!(vsphere.files()?.contains(&own));
    let message = rig.kubectl.await_condition(&rig.machine("db"), "Ready", "BackendBusy")?;
    assert_mentions(message, &["borrower", disk]);
    assert_eq!((rig.seen("db")?.power, vsphere.files()?.contains(&own)), ("PoweredOn", true));

    vsphere.govc_on(&borrower, "vm.unregister @")?;
    rig.kubectl.await_gone("vm/db")?;
    rig.assert_nothing_left()
}

#[test]
fn the_files_of_a_vm_that_has_left_vcenter_are_kept_and_named() -> Result<()> {
    let mut rig = Rig::<VSphere>::new("left-vcenter")?;
    let vm = rig.create(&rig.vm("db", json!({})))?;
    rig.set_power("db", "PoweredOff")?;
    let original = rig.hypervisor.files()?;
    rig.hypervisor.unregister(&vm)?;
    rig.await_ready("db", "BackendMissing")?;
    rig.kubectl.delete("vm/db")?;
    assert_eq!((original.len(), rig.hypervisor.files()?), (1, original));
    remove_leftovers(&rig)?;
    rig.assert_nothing_left()?;

    // After a Storage vMotion, nothing in the disk's path says whose it is.
    let vm = rig.create(&rig.stopped_vm("db"))?;
    rig.provider_process = None;
    rig.hypervisor.rename_disk(&vm, 0, "it's/db.vmdk")?;
    rig.hypervisor.govc("datastore.disk.create -size 1M it's/db-theirs.vmdk")?;
    rig.start_provider()?;
    rig.kubectl.await_that(&rig.machine("db"), |machine| {
        text(&machine["metadata"]["annotations"][INTENT]).contains("/db.vmdk")
    })?;
    rig.hypervisor.unregister(&vm)?;
    rig.await_ready("db", "BackendMissing")?;
    rig.await_listed("leftovers", 0)?;
    rig.kubectl.delete("vm/db")?;
    assert_eq!(rig.hypervisor.files()?.len(), 2);
    remove_leftovers(&rig)?;
    let left = rig.hypervisor.files()?;
    assert!(left.len() == 1 && left[0].contains("db-theirs.vmdk"), "{left:?}");
    Ok(())
}

#[test]
fn a_disk_on_a_shared_bus_outlives_both_of_its_vms() -> Result<()> {
    let mut rig = Rig::<VSphere>::new("shared-bus")?;
    let vsphere = rig.hypervisor.clone();
    vsphere.govc("datastore.mkdir quorum")?;
    vsphere.govc("datastore.disk.create -size 1M quorum/quorum.vmdk")?;
    for name in ["left", "right"] {
        let vm = vsphere.scope.make(name, "-disk 1G")?;
        let bus = vsphere.govc_on(&vm, "device.scsi.add -vm @ -sharing physicalSharing")?;
        let attach = "vm.disk.attach -vm @ -link=false -disk quorum/quorum.vmdk -controller";
        vsphere.govc_on(&vm, &format!("{attach} {bus}"))?;
        rig.adopt_to_delete(name, &vm, json!({}))?;
    }
    // vcsim does not announce changes to a mark.
    rig.start_provider()?;
    let has_quorum = || anyhow::Ok(vsphere.files()?.iter().any(|file| file.starts_with("quorum/")));
    rig.kubectl.delete("vm/left")?;
    assert_eq!((has_quorum()?, vsphere.files()?.len()), (true, 2));
    rig.await_listed("leftovers", 0)?;

    rig.kubectl.delete("vm/right")?;
    assert_eq!((has_quorum()?, vsphere.files()?.len()), (true, 1));
    assert_eq!(rig.await_listed("leftovers", 1)?[0]["path"], "[LocalDS_0] quorum/quorum.vmdk");
    Ok(())
}

#[test]
fn deletion_waits_for_a_machine_that_has_the_disk_and_for_the_datastore() -> Result<()> {
    let mut rig = Rig::<VSphere>::new("lent")?;
    let vsphere = rig.hypervisor.clone();
    let helper = rig.create(&rig.stopped_vm("helper"))?;
    let vm = rig.create(&rig.stopped_vm("db"))?;
    let path = text(&vsphere.devices(&vm, "CapacityInKB")?[0]["Backing"]["FileName"]);
    let disk = path.trim_start_matches("[LocalDS_0] ");
    vsphere.govc_on(&helper, &format!("vm.disk.attach -vm @ -link=false -disk {disk}"))?;
    // vcsim does not announce changes to a mark.
    rig.start_provider()?;
    rig.kubectl.run("delete vm/db --wait=false")?;
    let message = rig.kubectl.await_condition(&rig.machine("db"), "Ready", "BackendBusy")?;
    assert_contains(message, &helper.name);

    rig.provider_process = None;
    vsphere.unregister(&helper)?;
    vsphere.front.set_datastores_down(true);
    rig.start_provider()?;
    let message = rig.kubectl.await_condition(&rig.machine("db"), "Ready", "ConnectFailed")?;
    assert_contains(message, "LocalDS_0");
    assert_eq!(vsphere.front.count("Destroy_Task"), 0);

    vsphere.front.set_datastores_down(false);
    rig.start_provider()?;
    rig.kubectl.await_gone("vm/db")
}

/// Deletes the volume `data` after its record has come to name someone else's disk, as it could once a
/// relocation has renamed the file. vcsim's rename none. Returns that disk's UUID, from the refusal.
pub fn delete_displaced_volume(rig: &Rig<VSphere>) -> Result<String> {
    rig.hypervisor.govc("datastore.mkdir -p moved")?;
    rig.hypervisor.govc("datastore.disk.create -size 1M moved/db_1.vmdk")?;
    amend_record(rig, json!({"backendRef": "[LocalDS_0] moved/db_1.vmdk"}))?;
    rig.kubectl.run("delete vmvolume/data --wait=false")?;
    let uuid_in = |volume: &Value| {
        let message = volume["status"]["conditions"].to_string();
        let (_, rest) = message.split_once("moved/db_1.vmdk")?;
        let mut words = rest.split(|it: char| !it.is_ascii_hexdigit() && it != '-');
        words.find(|word| word.len() >= 32).map(String::from)
    };
    uuid_in(&rig.kubectl.await_that("vmvolume/data", |volume| uuid_in(volume).is_some())?)
        .context("no UUID")
}

pub fn amend_record(rig: &Rig<VSphere>, patch: Value) -> Result<()> {
    let annotations = rig.kubectl.get("vmvolume/data")?["metadata"]["annotations"].take();
    let new = merged(serde_json::from_str(&text(&annotations[RECORD]))?, patch).to_string();
    rig.kubectl.patch("vmvolume/data", &json!({"metadata": {"annotations": {RECORD: new}}}))
}

#[test]
fn a_volume_whose_file_was_renamed_is_known_by_its_uuid() -> Result<()> {
    let rig = Rig::<VSphere>::new("renamed-volume")?;
    rig.kubectl.apply(&volume("data", 2))?;
    rig.create(&rig.light_vm(with_data()))?;
    rig.kubectl.delete("vm/db")?;
    rig.await_holder(None)?;
    let is_there = || anyhow::Ok(rig.hypervisor.govc("datastore.ls moved")?.contains("db_1.vmdk"));

    let uuid = delete_displaced_volume(&rig)?;
    assert!(is_there()?);

    amend_record(&rig, json!({"serial": uuid}))?;
    rig.kubectl.await_gone("vmvolume/data")?;
    assert!(!is_there()?);
    Ok(())
}

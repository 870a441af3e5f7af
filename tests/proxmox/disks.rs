//! Disks that people move, share or replace, and storages that go away.

use anyhow::Result;
use banlieue_lab::kubectl::{condition, text};
use serde_json::json;

use super::{LocalStorage, Proxmox, SharedStorage};
use crate::conformance::Hypervisor;
use crate::conformance::volumes::{volume, with_data};
use crate::facts::{assert_contains, reports};
use crate::rig::{Rig, merged};

#[test]
fn a_vm_cannot_be_destroyed_by_hand_while_it_has_a_volume() -> Result<()> {
    let rig = Rig::<Proxmox<SharedStorage>>::new("protected")?;
    rig.kubectl.apply(&json!([volume("data", 2), volume("logs", 1)]))?;
    let vm = rig.create(&rig.stopped_vm("db"))?;
    for names in [&["data", "logs"][..], &["data"]] {
        rig.set_volumes("db", names)?;
        let logs = if names.len() == 2 { "True" } else { "Detached" };
        rig.kubectl.await_condition("vmvolume/logs", "Attached", logs)?;
        rig.await_holder(Some("db"))?;
        let refusal = rig.hypervisor.call("DELETE", &vm, "", &[]);
        assert_contains(format!("{refusal:?}"), "protection mode enabled");
        assert_eq!(rig.hypervisor.volumes()?.len(), 2);
    }
    rig.set_volumes("db", &[])?;
    rig.await_holder(None)?;
    assert_eq!(rig.guest("db")?.config["protection"], 0);
    rig.kubectl.delete("vmvolume --all")?;
    rig.delete_last("db")
}

#[test]
fn a_volume_that_is_moved_by_hand_is_followed_and_its_old_copy_is_never_attached() -> Result<()> {
    let mut rig = Rig::<Proxmox<SharedStorage>>::new("volume-moved")?;
    rig.kubectl.apply(&volume("data", 2))?;
    let vm = rig.create(&rig.vm("db", with_data()))?;
    let serial = text(&rig.await_holder(Some("db"))?["serial"]);
    rig.provider_process = None;
    rig.hypervisor.call("POST", &vm, "/move_disk", &[("disk", "scsi1"), ("storage", "nfs")])?;
    let guest = rig.guest("db")?;
    let moved = guest.volume("scsi1");
    rig.set_by_hand(&guest, &[("protection", "0")])?;
    rig.set_by_hand(&guest, &[("delete", "scsi1")])?;
    rig.start_provider()?;
    rig.await_status("vmvolume/data", &moved)?;
    assert!(rig.guest("db")?.config["scsi1"].is_null());

    rig.set_by_hand(&guest, &[("scsi1", &format!("{moved},serial={serial}"))])?;
    rig.start_provider()?;
    assert_eq!(rig.await_holder(Some("db"))?["backendRef"], moved);
    assert_eq!(rig.disks_of("db")?, [1, 2]);
    Ok(())
}

#[test]
fn a_disk_that_another_of_our_vms_uses_or_may_use_is_not_deleted() -> Result<()> {
    let mut rig = Rig::<Proxmox<SharedStorage>>::new("borrowed")?;
    rig.create(&rig.vm_on("db", "pve1"))?;
    rig.create(&rig.vm_on("borrower", "pve2"))?;
    rig.kubectl.await_condition("vm/borrower", "GuestReady", "True")?;
    let disk = rig.guest("db")?.volume("scsi0");
    let borrower = rig.guest("borrower")?;
    let files = rig.hypervisor.files()?;
    rig.set_by_hand(&borrower, &[("scsi7", &disk)])?;
    rig.kubectl.run("delete vm/db --wait=false")?;
    let in_use = rig.await_report("vm/db", &[&disk, &borrower.vmid.to_string()])?;

    rig.provider_process = None;
    rig.simulator()?.set_node_online("pve2", false);
    rig.start_provider()?;
    // The first message named the same disk and VM, so this one must differ from it.
    rig.kubectl.await_that("vm/db", |vm| {
        reports(vm, &[&disk, &borrower.vmid.to_string()])
            && condition(vm, "Ready")["message"] != condition(&in_use, "Ready")["message"]
    })?;
    rig.simulator()?.set_node_online("pve2", true);
    assert_eq!(rig.hypervisor.files()?, files);
    rig.set_by_hand(&borrower, &[("delete", "scsi7")])?;
    rig.kubectl.await_gone("vm/db")?;
    rig.delete_last("borrower")
}

#[test]
fn a_local_disk_that_another_vm_uses_does_not_migrate() -> Result<()> {
    let rig = Rig::<Proxmox<LocalStorage>>::new("borrowed-local")?;
    rig.create(&rig.vm_on("db", "pve1"))?;
    let disk = rig.guest("db")?.volume("scsi0");
    let borrower = rig.hypervisor.scope.make("borrower", &[("scsi0", &disk)])?;
    rig.kubectl.apply(&rig.vm_on("db", "pve2"))?;
    rig.await_report("vm/db", &[&disk, &borrower.id])?;
    assert_eq!((rig.count_tasks("qmigrate")?, &*rig.guest("db")?.node), (0, "pve1"));
    Ok(())
}

#[test]
fn a_disk_that_is_put_in_an_adopted_disks_slot_is_not_deleted() -> Result<()> {
    let rig = Rig::<Proxmox<LocalStorage>>::new("slot")?;
    let settings = [("scsi0", "local-lvm:1"), ("memory", "256"), ("net0", "virtio,bridge=vmbr0")];
    let vm = rig.hypervisor.scope.make(&format!("old.{}", rig.name), &settings)?;
    let spec = json!({"spec": {"deletionPolicy": "Delete", "desiredPowerState": "PoweredOff"}});
    rig.create(&merged(rig.adopting("db", &vm.id), spec))?;
    let guest = rig.guest("db")?;
    rig.set_by_hand(&guest, &[("scsi0", "local-lvm:5")])?;
    let files = rig.hypervisor.files()?;
    let theirs = rig.guest("db")?.volume("scsi0");
    rig.kubectl.run("delete vm/db --wait=false")?;
    rig.await_status("vm/db", &theirs)?;
    assert_eq!(rig.hypervisor.files()?, files);
    rig.set_by_hand(&guest, &[("delete", "scsi0"), ("force", "1")])?;
    rig.kubectl.await_gone("vm/db")?;
    rig.assert_nothing_left()
}

#[test]
fn deletion_waits_for_a_storage_that_is_offline_or_not_mounted() -> Result<()> {
    let rig = Rig::<Proxmox<LocalStorage>>::bare("unmounted")?;
    let simulator = rig.simulator()?.clone();
    simulator.add_storage("files", "dir", false, "images", 1 << 40);
    let rig = rig.with_provider()?;
    let classes = json!([{"name": "standard", "target": {"storage": "files"}}]);
    rig.kubectl.apply(&rig.provider(json!({"capabilities": {"storageClasses": classes}})))?;
    rig.kubectl.await_condition("provider/host", "Ready", "True")?;
    rig.kubectl.apply(&volume("data", 2))?;
    rig.create(&merged(rig.vm_on("db", "pve1"), json!({"spec": with_data()})))?;
    rig.set_volumes("db", &[])?;
    rig.await_holder(None)?;
    // Proxmox destroys a VM with snapshots even if it cannot free the disks.
    rig.take_snapshot("one")?;

    simulator.toggle_mount("files");
    rig.kubectl.run("delete vm/db vmvolume/data --wait=false")?;
    for what in ["vm/db", "vmvolume/data"] {
        rig.await_report(what, &["storage files", "mount"])?;
    }
    simulator.set_storage_online("files", false);
    simulator.toggle_mount("files");
    rig.await_status("vm/db", "is not online")?;
    assert_eq!(rig.seen("db")?.power, "PoweredOn");
    simulator.set_storage_online("files", true);
    rig.kubectl.await_gone("vm/db")?;
    rig.kubectl.await_gone("vmvolume/data")?;
    rig.assert_nothing_left()
}

#[test]
fn the_disks_of_a_vm_whose_config_has_gone_are_kept_and_named() -> Result<()> {
    let rig = Rig::<Proxmox<SharedStorage>>::new("config-gone")?;
    let vm = rig.create(&rig.stopped_vm("db"))?;
    let guest = rig.guest("db")?;
    let files = rig.hypervisor.files()?;
    rig.simulator()?.remove_config(vm.id.parse()?);
    rig.kubectl.delete("vm/db")?;
    assert_eq!(rig.hypervisor.files()?, files);

    let has_two = |it: &serde_json::Value| it["status"]["leftovers"][1].is_object();
    let provider = rig.kubectl.await_that("provider/host", has_two)?;
    let named = provider["status"]["leftovers"].as_array().into_iter().flatten();
    let mut paths: Vec<_> = named.clone().map(|file| text(&file["path"])).collect();
    paths.sort();
    assert_eq!(paths, ["scsi0", "scsi30"].map(|slot| guest.volume(slot)));
    for command in named.map(|file| text(&file["command"])) {
        let route = command.trim_start_matches("pvesh delete ").trim_matches('\'');
        rig.simulator()?.as_root("DELETE", route, &[])?;
    }
    rig.assert_nothing_left()?;
    rig.kubectl.await_that("provider/host", |it| it["status"]["leftovers"][0].is_null()).map(drop)
}

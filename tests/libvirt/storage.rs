//! Pools and volumes that are missing, full or someone else's.

use std::fs;
use std::sync::Arc;

use anyhow::{Context, Result};
use banlieue_lab::checkout;
use banlieue_lab::kubectl::{has_condition, text};
use banlieue_lab::process::{run, shell};
use serde_json::{Value, json};

use super::Libvirt;
use crate::conformance::Hypervisor;
use crate::environment::new_installation;
use crate::facts::{assert_contains, assert_mentions, reports};
use crate::rig::{PROVIDER, Rig, merged, object};

/// A machine written by hand, which no scheduler shields from a bad reference.
fn machine(rig: &Rig<Libvirt>, name: &str, patch: Value) -> Value {
    let spec = json!({
        "providerRef": {"name": PROVIDER}, "domainName": format!("{}_{name}", rig.name), "vcpus": 1, "memoryMiB": 128,
        "firmware": "bios", "desiredPowerState": "PoweredOff", "pool": rig.name, "network": [],
        "bootSource": {"kind": "backingVolume", "volume": "tiny.qcow2"}, "disks": [{"name": "os", "sizeGiB": 1}],
    });
    object("LibvirtMachine", name, merged(spec, patch))
}

#[test]
fn a_missing_pool_or_image_is_named_and_heals() -> Result<()> {
    let rig = Rig::<Libvirt>::new("missing")?;
    let libvirt = &rig.hypervisor;
    let late = format!("{}-late", rig.name);
    let classes = json!([{"name": "standard", "target": {"pool": late}}, {"name": "images", "target": {"pool": rig.name}}]);
    rig.kubectl.apply(&json!([
        rig.provider(json!({"capabilities": {"storageClasses": classes}})),
        rig.image_of("later.img", json!({}))
    ]))?;
    rig.kubectl.await_condition(
        &format!("provider/{PROVIDER}"),
        "Ready",
        "CapabilitiesIncomplete",
    )?;
    rig.kubectl.apply(&json!([rig.stopped_vm("db"), rig.stopped_vm("dropped")]))?;
    let await_cause = |facts: &[&str]| {
        rig.kubectl
            .await_that("vm/db", |vm| has_condition(vm, "Ready", "False") && reports(vm, facts))
    };

    await_cause(&["pool", &late])?;
    rig.kubectl.delete("vm/dropped")?;
    libvirt.add_pool(&late, "1t")?;
    await_cause(&["later.img"])?;
    rig.kubectl.await_condition(&format!("vmi/{}", rig.name), "Ready", "VolumeNotFound")?;
    rig.assert_nothing_left()?;

    let folder = libvirt.folder(&rig.name)?;
    fs::hard_link(folder.join("tiny.qcow2"), folder.join("later.img"))?;
    rig.await_ready("db", "True")?;
    let overlay =
        libvirt.files()?.into_iter().find(|file| file.contains("disk-os")).context("no disk")?;
    assert_contains(
        shell(&format!("qemu-img info {}", overlay.split(' ').next().unwrap()))?,
        "backing file format: qcow2",
    );

    // Its volumes cannot be seen while the pool is down, and that is not the same as gone.
    libvirt.virsh(&format!("pool-destroy {late}"))?;
    rig.kubectl.run("delete vm/db --wait=false")?;
    await_cause(&["virsh pool-start"])?;
    libvirt.virsh(&format!("pool-start {late}"))?;
    rig.kubectl.await_gone("vm/db")?;
    fs::remove_file(folder.join("later.img"))?;
    rig.assert_nothing_left()
}

#[test]
fn a_machine_with_a_bad_reference_leaves_nothing_and_can_be_deleted() -> Result<()> {
    let rig = Rig::<Libvirt>::new("references")?;
    let nic = |kind, model| json!({"network": [{"name": "lan", "source": {"kind": kind, "name": "default"}, "ipam": {}, "model": model}]});
    let cases = [
        (json!({"pool": "nowhere"}), "BackendRefMissing", "nowhere"),
        (json!({"bootSource": {"volume": "nothing.qcow2"}}), "BackendRefMissing", "nothing.qcow2"),
        (nic("bridge", "virtio"), "BackendRefMissing", "bridge default"),
        (nic("network", "'/><x"), "ProvisionFailed", "model"),
    ];
    for (patch, reason, cause) in cases {
        rig.kubectl.apply(&machine(&rig, "db", patch))?;
        assert_mentions(rig.kubectl.await_condition("lvm/db", "Ready", reason)?, &[cause]);
        rig.assert_nothing_left()?;
        rig.kubectl.delete("lvm/db")?;
    }
    Ok(())
}

#[test]
fn a_full_pool_is_named_leaves_nothing_and_heals() -> Result<()> {
    let mut rig = Rig::<Libvirt>::new("full")?;
    let folder = rig.hypervisor.folder(&rig.name)?;
    let resize = |options: &str| shell(&format!("mount -o remount,{options} {}", folder.display()));
    // The pool fills after the VMs have been placed.
    rig.kubectl.await_condition(&format!("vmi/{}", rig.name), "Ready", "True")?;
    rig.kubectl.await_condition(&format!("provider/{PROVIDER}"), "Ready", "True")?;
    rig.provider_process = None;
    rig.kubectl.apply(&json!([rig.stopped_vm("db"), rig.stopped_vm("dropped")]))?;
    rig.kubectl.run("wait vm --all --for=condition=Scheduled --timeout=600s")?;
    resize("size=30m")?;
    rig.start_provider()?;
    for name in ["db", "dropped"] {
        assert_mentions(rig.await_ready(name, "OutOfCapacity")?, &["pool", &rig.name, "MiB"]);
    }
    rig.kubectl.delete("vm/dropped")?;
    rig.assert_nothing_left()?;

    // Room for the disk but not for the seed, which no check beforehand can see.
    resize("size=1g,nr_inodes=3")?;
    rig.kubectl.await_that("vm/db", |vm| {
        has_condition(vm, "Ready", "OutOfCapacity") && vm["status"].to_string().contains("seed.iso")
    })?;
    rig.kubectl.apply(&rig.provider(json!({"paused": true})))?;
    rig.await_ready("db", "Paused")?;
    rig.assert_nothing_left()?;

    resize("nr_inodes=100")?;
    rig.kubectl.apply(&rig.provider(json!({})))?;
    rig.await_ready("db", "True")?;
    rig.delete_last("db")
}

#[test]
fn a_foreign_volume_with_our_name_survives() -> Result<()> {
    let rig = Rig::<Libvirt>::new("volume")?;
    // The name follows from the id, so a first life of the same id tells what it will be.
    rig.create(&rig.stopped_vm("db"))?;
    let id = text(&rig.kubectl.get("vm/db")?["metadata"]["annotations"]["banlieue.io/machine-id"]);
    let listed = rig
        .hypervisor
        .files()?
        .into_iter()
        .find(|file| file.contains("disk-os"))
        .context("no disk")?;
    let path = listed.split(' ').next().unwrap();
    rig.delete_last("db")?;

    fs::write(path, "precious")?;
    rig.kubectl.apply(&merged(
        rig.stopped_vm("db"),
        json!({"metadata": {"annotations": {"banlieue.io/machine-id": id}}}),
    ))?;
    assert_contains(rig.await_ready("db", "VMNameConflict")?, path);
    rig.kubectl.delete("vm/db")?;
    assert_eq!((fs::read_to_string(path)?, rig.hypervisor.vms()?), ("precious".into(), vec![]));
    Ok(())
}

#[test]
fn a_disk_that_another_domain_uses_holds_deletion_and_a_foreign_disk_survives_it() -> Result<()> {
    let rig = Rig::<Libvirt>::new("shared")?;
    let libvirt = &rig.hypervisor;
    let vm = rig.create(&rig.stopped_vm("db"))?;
    let ours =
        libvirt.files()?.into_iter().find(|file| file.contains("disk-os")).context("no disk")?;
    let foreign = libvirt.folder(&rig.name)?.join("foreign.raw");
    fs::write(&foreign, [7; 512])?;
    libvirt.virsh(&format!("attach-disk {} {} vdz --config", vm.id, foreign.display()))?;
    let borrower = libvirt.define_bare(&format!("{}_borrower", rig.name), "")?;
    libvirt.virsh(&format!(
        "attach-disk {} {} vda --config",
        borrower.id,
        ours.split(' ').next().unwrap()
    ))?;

    let files = libvirt.files()?;
    rig.kubectl.run("delete vm/db --wait=false")?;
    rig.kubectl.await_that("vm/db", |vm| reports(vm, &["borrower", "disk-os"]))?;
    assert_eq!(libvirt.files()?, files);
    let overlay = foreign.with_extension("qcow2");
    shell(&format!(
        "qemu-img create -f qcow2 -F qcow2 -b {} {}",
        ours.split(' ').next().unwrap(),
        overlay.display()
    ))?;
    libvirt.unregister(&borrower)?;
    rig.kubectl.await_that("vm/db", |vm| reports(vm, &["foreign.qcow2", "disk-os"]))?;
    fs::remove_file(overlay)?;
    rig.kubectl.await_gone("vm/db")?;
    fs::remove_file(foreign)?;
    rig.assert_nothing_left()
}

#[test]
fn a_pool_that_fills_under_a_guest_pauses_it_and_loses_no_write() -> Result<()> {
    let rig = Rig::<Libvirt>::new("filling")?;
    let resize = |size: &str| {
        shell(&format!(
            "mount -o remount,size={size} {}",
            rig.hypervisor.folder(&rig.name)?.display()
        ))
    };
    rig.create(&rig.vm("db", json!({})))?;
    let guest = rig.guest("db")?;
    resize("30m")?;
    guest.run("(sleep 2; yes | dd of=/dev/vda bs=1M seek=100 count=20 iflag=fullblock conv=fsync; echo $? >/tmp/status) >/dev/null 2>&1 &")?;
    assert_mentions(rig.await_ready("db", "OutOfCapacity")?, &["paused", "pool"]);

    resize("1g")?;
    rig.await_ready("db", "True")?;
    let read_back = "until [ -s /tmp/status ]; do sleep 1; done; cat /tmp/status; dd if=/dev/vda bs=1M skip=100 count=20 iflag=direct 2>/dev/null | tr -dc y | wc -c";
    assert_eq!(guest.run(read_back)?, format!("0\n{}", 10 << 20));
    rig.delete_last("db")
}

#[test]
fn uninstalling_keeps_every_vm_and_removes_the_workloads() -> Result<()> {
    let name = "libvirt-uninstall";
    let rig =
        Rig::on(Arc::new(new_installation()?), Libvirt::prepare(name)?, name)?.with_provider()?;
    rig.create(&rig.stopped_vm("db"))?;
    rig.kubectl.apply(&machine(&rig, "by-hand", json!({})))?;
    rig.kubectl.await_condition("lvm/by-hand", "Ready", "True")?;
    let before = (rig.hypervisor.vms()?, rig.hypervisor.files()?);
    assert_eq!(before.0.len(), 2);

    run(rig.kubectl.command("delete --timeout=600s -f").arg(checkout("crds")))?;
    assert_eq!((rig.hypervisor.vms()?, rig.hypervisor.files()?), before);
    let made = "deployments,roles --all-namespaces --selector=app.kubernetes.io/managed-by=banlieue-operator";
    assert_eq!(rig.kubectl.list(made)?.len(), 0);
    Ok(())
}

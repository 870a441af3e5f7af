use anyhow::Result;
use banlieue_lab::kubectl::{has_condition, text};
use serde_json::{Value, json};

use super::Hypervisor;
use crate::facts::{assert_contains, assert_mentions};
use crate::rig::{Rig, as_restored, merged, object};

pub fn volume(name: &str, gib: u32) -> Value {
    object("VMVolume", name, json!({"sizeGiB": gib, "storageClass": "standard"}))
}

pub fn with_data() -> Value {
    json!({"volumes": [{"name": "data"}]})
}

impl<H: Hypervisor> Rig<H> {
    pub fn set_volumes(&self, vm: &str, names: &[&str]) -> Result<()> {
        let volumes: Value = names.iter().map(|name| json!({"name": name})).collect();
        self.kubectl.patch(&format!("vm/{vm}"), &json!({"spec": {"volumes": volumes}}))
    }

    /// Waits until the volume `data` is attached to this VM at its full size, or is free. Returns its status.
    pub fn await_holder(&self, vm: Option<&str>) -> Result<Value> {
        let attached = if vm.is_some() { "True" } else { "Detached" };
        let mut volume = self.kubectl.await_that("vmvolume/data", |volume| {
            volume["status"]["holder"]["name"].as_str() == vm
                && has_condition(volume, "Attached", attached)
                && (vm.is_none() || has_condition(volume, "Synced", "True"))
        })?;
        Ok(volume["status"].take())
    }

    pub fn disks_of(&self, vm: &str) -> Result<Vec<u64>> {
        Ok(self.hypervisor.hardware(&self.seen(vm)?)?.disks_gib)
    }
}

pub fn a_volume_outlives_its_vm_and_belongs_to_one_at_a_time<H: Hypervisor>() -> Result<()> {
    let rig = Rig::<H>::new("volume-life")?;
    let named = |name: &str| merged(rig.light_vm(with_data()), json!({"metadata": {"name": name}}));
    rig.kubectl.apply(&json!([named("left"), named("right")]))?;
    rig.await_ready("left", "WaitingForVolume")?;
    rig.await_ready("right", "WaitingForVolume")?;
    rig.kubectl.apply(&volume("data", 2))?;
    let held = rig
        .kubectl
        .await_that("vmvolume/data", |volume| has_condition(volume, "Attached", "True"))?;
    let first = text(&held["status"]["holder"]["name"]);
    let second = if first == "left" { "right" } else { "left" };
    assert_mentions(rig.await_ready(second, "VolumeInUse")?, &["data", &first]);
    rig.await_ready(&first, "True")?;
    let disk = rig.hypervisor.volumes()?;
    assert_eq!(
        (rig.disks_of(&first)?, rig.hypervisor.vms()?.len(), disk.len()),
        (vec![1, 2], 1, 1)
    );

    rig.kubectl.delete(&format!("vm/{first}"))?;
    assert_eq!(rig.await_holder(Some(second))?["serial"], held["status"]["serial"]);
    assert_eq!((rig.disks_of(second)?, rig.hypervisor.volumes()?), (vec![1, 2], disk));
    rig.kubectl.apply(&volume("data", 5))?;
    assert_eq!(
        (&rig.await_holder(Some(second))?["sizeGiB"], rig.disks_of(second)?),
        (&json!(5), vec![1, 5])
    );
    let shrunk = rig.kubectl.apply(&volume("data", 4));
    assert_mentions(format!("{shrunk:?}"), &["status.sizeGiB"]);

    // A VM that exists goes on without a volume that it cannot have.
    rig.create(&rig.light_vm(json!({})))?;
    rig.set_volumes("db", &["data"])?;
    rig.kubectl.await_condition("vm/db", "Synced", "VolumeInUse")?;
    rig.await_ready("db", "True")?;
    rig.kubectl.run("delete vmvolume/data --wait=false")?;
    assert_contains(rig.kubectl.await_condition("vmvolume/data", "Ready", "Deleting")?, second);
    assert_eq!((rig.disks_of("db")?, rig.disks_of(second)?), (vec![1], vec![1, 5]));
    rig.set_volumes(second, &[])?;
    rig.kubectl.await_gone("vmvolume/data")?;
    assert_eq!(
        (rig.disks_of("db")?, rig.disks_of(second)?, rig.hypervisor.volumes()?),
        (vec![1], vec![1], vec![])
    );
    rig.kubectl.delete("vm --all")?;
    rig.assert_nothing_left()
}

pub fn a_retained_volume_or_vm_keeps_the_disk<H: Hypervisor>() -> Result<()> {
    let rig = Rig::<H>::new("volume-kept")?;
    rig.kubectl.apply(&merged(volume("data", 2), json!({"spec": {"deletionPolicy": "Retain"}})))?;
    rig.kubectl.await_condition("vmvolume/data", "Ready", "WaitingForVirtualMachine")?;
    rig.kubectl.await_condition("vmvolume/data", "Ready", "True")?;
    let vm = rig.create(&rig.light_vm(merged(with_data(), json!({"deletionPolicy": "Retain"}))))?;
    let disk = rig.hypervisor.volumes()?;
    rig.kubectl.delete("vm/db")?;
    rig.kubectl.await_condition("vmvolume/data", "Attached", "VolumeInUse")?;

    // The VM is adopted, and the volume is not taken for a disk of its own.
    let adopting =
        json!({"adopt": {"providerName": "host", "id": vm.id}, "deletionPolicy": "Delete"});
    rig.create(&rig.light_vm(merged(with_data(), adopting)))?;
    rig.await_holder(Some("db"))?;
    rig.kubectl.delete("vm/db")?;
    rig.await_holder(None)?;
    let saved = as_restored(rig.kubectl.get("vmvolume/data")?);
    rig.kubectl.delete("vmvolume/data")?;
    assert_eq!((rig.hypervisor.volumes()?, disk.len()), (disk.clone(), 1));

    rig.kubectl.apply(&volume("data", 2))?;
    rig.kubectl.await_condition("vmvolume/data", "Ready", "IdentityConflict")?;
    rig.kubectl.delete("vmvolume/data")?;

    // Its record leads back to the disk, but not under another name.
    let saved = merged(saved, json!({"spec": {"deletionPolicy": "Delete"}}));
    rig.kubectl.send(
        "create",
        &json!([saved, merged(saved.clone(), json!({"metadata": {"name": "copy"}}))]),
    )?;
    rig.kubectl.delete("vmvolume/copy")?;
    rig.create(&rig.light_vm(with_data()))?;
    assert_eq!((rig.disks_of("db")?, rig.hypervisor.volumes()?), (vec![1, 2], disk));

    // Whatever goes first, the Provider stays until the disk is gone.
    rig.kubectl.delete(&format!("namespace/{}", rig.name))?;
    assert_eq!(rig.hypervisor.volumes()?, [""; 0]);
    rig.assert_nothing_left()
}

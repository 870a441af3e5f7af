use super::volumes::{volume, with_data};
use crate::facts::reports;
use crate::rig::merged;
use anyhow::Result;
use banlieue_lab::kubectl::text;
use serde_json::json;

use super::Hypervisor;
use crate::rig::{PROVIDER, Rig};

pub fn deleting_the_namespace_destroys_its_vms<H: Hypervisor>() -> Result<()> {
    let rig = Rig::<H>::new("namespace")?;
    for name in ["one", "two", "three"] {
        rig.create(&rig.stopped_vm(name))?;
    }
    rig.kubectl.delete(&format!("namespace/{}", rig.name))?;
    rig.assert_nothing_left()
}

pub fn deleting_everything_at_once_destroys_the_vm<H: Hypervisor>() -> Result<()> {
    let rig = Rig::<H>::new("at-once")?;
    rig.create(&rig.stopped_vm("db"))?;
    let held = [
        format!("provider/{PROVIDER}"),
        format!("vmclass/{}", rig.name),
        format!("vmimage/{}", rig.name),
    ];
    for object in &held {
        rig.kubectl.await_that(object, |object| {
            object["metadata"]["finalizers"].to_string().contains("banlieue.io/in-use")
        })?;
    }
    rig.kubectl.delete(&format!("{} providerclass/{} vm/db", held.join(" "), rig.name))?;
    rig.assert_nothing_left()
}

pub fn an_orphaned_vm_is_kept_and_can_be_taken_back<H: Hypervisor>() -> Result<()> {
    let rig = Rig::<H>::new("orphan")?;
    let vm = rig.create(&rig.stopped_vm("db"))?;
    rig.kubectl.delete("vm/db --cascade=orphan")?;
    assert!(rig.kubectl.get(&rig.machine("db"))?["metadata"]["deletionTimestamp"].is_null());
    assert_eq!(rig.create(&rig.stopped_vm("db"))?, vm);
    assert_eq!(rig.hypervisor.vms()?, [vm]);
    rig.delete_last("db")
}

pub fn deleting_the_namespace_spares_a_protected_vms_data<H: Hypervisor>() -> Result<()> {
    let rig = Rig::<H>::new("protected-data")?;
    rig.kubectl.apply(&volume("data", 2))?;
    let vm = rig.create(&rig.light_vm(merged(with_data(), json!({"deletionProtection": true}))))?;
    rig.take_snapshot("unwanted")?;
    let kept = [text(&rig.take_snapshot("nightly")?["backendName"])];
    rig.kubectl.delete("vmsnapshot/unwanted")?;
    assert_eq!(rig.hypervisor.snapshots(&vm)?, kept);

    let namespace = format!("namespace/{}", rig.name);
    rig.kubectl.run(&format!("delete {namespace} --wait=false"))?;
    // The namespace's controller says this once it has tried to delete every kind.
    rig.kubectl.await_that(&namespace, |namespace| reports(namespace, &["deletionProtection"]))?;
    for what in ["vmsnapshot/nightly", "vmvolume/data"] {
        assert_eq!(rig.kubectl.get(what)?["metadata"]["deletionTimestamp"], json!(null), "{what}");
    }
    assert_eq!(
        (rig.hypervisor.snapshots(&vm)?, rig.hypervisor.volumes()?.len()),
        (kept.to_vec(), 1)
    );

    rig.edit(json!({"deletionProtection": false}))?;
    rig.kubectl.await_gone(&namespace)?;
    rig.assert_nothing_left()
}

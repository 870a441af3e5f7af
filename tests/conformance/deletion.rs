use anyhow::Result;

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

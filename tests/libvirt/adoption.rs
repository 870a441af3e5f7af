//! A domain that was made by hand.

use anyhow::Result;
use serde_json::json;

use super::Libvirt;
use crate::conformance::Hypervisor;
use crate::rig::{Rig, merged};

#[test]
fn a_running_domain_is_adopted_untouched_and_its_disk_is_never_moved() -> Result<()> {
    let rig = Rig::<Libvirt>::new("foreign")?;
    let libvirt = &rig.hypervisor;
    let pool = format!("{}-old", rig.name);
    libvirt.add_pool(&pool, "8g")?;
    libvirt.virsh(&format!("vol-create-as {pool} legacy.img 2G --allocation 0"))?;
    let path = libvirt.folder(&pool)?.join("legacy.img");
    let devices = format!(
        "<devices><disk type='file'><source file='{}'/><target dev='vda'/></disk>\
         <interface type='network'><source network='default'/><model type='e1000'/></interface></devices>",
        path.display()
    );
    let vm = libvirt.define_bare(&format!("{}_legacy", rig.name), &devices)?;
    libvirt.virsh(&format!("start {}", vm.id))?;
    let look = || {
        anyhow::Ok((
            libvirt.virsh(&format!("domid {}", vm.id))?,
            libvirt.hardware(&vm)?,
            libvirt.files()?,
        ))
    };
    let before = look()?;

    let differences =
        ["memoryMiB Restart", "disks[os].storage Manual", "interfaces[lan].model Restart"];
    rig.kubectl.apply(&rig.adopting("db", &vm.name))?;
    rig.await_pending(&differences)?;
    rig.edit(json!({"updatePolicy": {"restart": "Automatic"}, "tags": ["ours"]}))?;
    rig.await_pending(&differences)?;
    rig.edit(json!({"tags": null, "deletionPolicy": "Delete"}))?;
    rig.await_pending(&differences)?;
    assert_eq!(look()?, before);
    rig.delete_last("db")
}

#[test]
fn an_adopted_domain_takes_its_old_seed_along_and_leaves_an_imported_iso() -> Result<()> {
    let rig = Rig::<Libvirt>::new("adopted-cds")?;
    let libvirt = &rig.hypervisor;
    let mut drives = String::new();
    for (file, device) in [("banlieue-0a1b-seed.iso", "hda"), ("banlieue-2c3d.iso", "hdb")] {
        libvirt.virsh(&format!("vol-create-as {} {file} 1M", rig.name))?;
        let path = libvirt.folder(&rig.name)?.join(file);
        drives += &format!(
            "<disk type='file' device='cdrom'><source file='{}'/><target dev='{device}'/></disk>",
            path.display()
        );
    }
    let devices = format!("<devices>{drives}</devices>");
    let vm = libvirt.define_bare(&format!("{}_installed", rig.name), &devices)?;
    let wishes = json!({"spec": {"deletionPolicy": "Delete", "desiredPowerState": "PoweredOff"}});
    rig.kubectl.apply(&merged(rig.adopting("db", &vm.name), wishes))?;
    rig.await_ready("db", "True")?;
    rig.kubectl.delete("vm/db")?;
    let left = libvirt.files()?;
    assert!(left.len() == 1 && left[0].contains("banlieue-2c3d.iso"), "{left:?}");
    Ok(())
}

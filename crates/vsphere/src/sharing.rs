//! Finds other VMs that use a file. A VM that is off holds no lock, so vCenter would let it be deleted.

use banlieue_provider::unless_gone;

use crate::Result;
use crate::devices::{DEVICES, Devices, Disk, datastore_in, relative};
use crate::inventory::Inventory;
use crate::mark::{EXTRA_CONFIG, MachineMark};
use crate::soap::{Object, Ref, Xml};
use crate::watch::VCenter;

/// The name of the first VM in which `find` finds a file, and that file.
///
/// The watch has every VM's disks, so only a VM that seems to have the file is read. That read keeps
/// a disk that has just been detached from counting.
pub async fn search(
    vcenter: &VCenter,
    find: impl Fn(&Inventory, &Object) -> Option<String>,
) -> Result<Option<(String, String)>> {
    vcenter.catch_up().await?;
    let suspects: Vec<_> = {
        let inventory = vcenter.inventory();
        let all = inventory.vms.iter();
        all.filter_map(|(this, vm)| Some((this.clone(), find(&inventory, &vm.object)?))).collect()
    };
    for (this, file) in suspects {
        let paths = ["name", "config.instanceUuid", DEVICES, EXTRA_CONFIG];
        let Some(vm) = unless_gone(vcenter.soap.read(&this, &paths).await)? else { continue };
        if vm.get(DEVICES).is_none() || find(&vcenter.inventory(), &vm).is_some() {
            return Ok(Some((vm.name(), file)));
        }
    }
    Ok(None)
}

/// A file on the datastore that one of the VM's disks builds on, and whose relative path `is_meant`.
pub fn file_in(
    inventory: &Inventory,
    vm: &Object,
    datastore: &Ref,
    is_meant: impl Fn(&str) -> bool,
) -> Option<String> {
    let disks = Devices::of(vm).disks();
    // A disk that we created for a VM is never another VM's own.
    let is_made_for_it = |disk: &Disk<'_>| {
        MachineMark::on(vm).is_some_and(|mark| !mark.is_adopted() && mark.owns(disk))
    };
    disks.iter().find_map(|disk| {
        let backing = disk.backings().find(|backing| {
            is_meant(relative(backing.text_at("fileName"))) && is_on(inventory, backing, datastore)
        })?;
        (!is_made_for_it(disk)).then(|| backing.text_at("fileName").into())
    })
}

/// Two datacenters may have different datastores of one name, or one datastore under two names.
fn is_on(inventory: &Inventory, backing: &Xml, datastore: &Ref) -> bool {
    let url = |this: &Ref| Some(&inventory.get(this)?.get("summary")?.at("url")?.text);
    match backing.at("datastore").map(Xml::reference) {
        Some(own) => own == *datastore || url(&own).is_some_and(|own| url(datastore) == Some(own)),
        None => inventory
            .get(datastore)
            .is_some_and(|it| it.text("name") == datastore_in(backing.text_at("fileName"))),
    }
}

/// Another VM than `own` that has one of the disks or is a linked clone of it, and the file that it uses.
pub async fn other_user(
    vcenter: &VCenter,
    own: &Ref,
    disks: &[&Disk<'_>],
) -> Result<Option<(String, String)>> {
    let used_by = |inventory: &Inventory, vm: &Object, disk: &Disk<'_>| {
        let datastore = disk.device.at("backing.datastore").map(Xml::reference).unwrap_or_default();
        file_in(inventory, vm, &datastore, |file| disk.own_files().any(|it| relative(it) == file))
    };
    search(vcenter, |inventory, vm| {
        disks.iter().find_map(|disk| used_by(inventory, vm, disk)).filter(|_| vm.this != *own)
    })
    .await
}

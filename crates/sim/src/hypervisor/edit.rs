//! Changes to a VM's hardware.

use banlieue_api::blueprint::Nic;
use banlieue_api::change::{Headroom, HotPlug};
use banlieue_api::common::PowerState;
use banlieue_api::names::location;
use banlieue_provider::Hardware;
use banlieue_provider::{Edit, ErrorKind, MachineScope, ObservedNic};

use super::Domain;
use super::state::{Result, fail};
use super::{Drive, Sim, SiteState};

pub(super) fn apply(
    site: &mut SiteState,
    uuid: &str,
    scope: &MachineScope<'_, Sim>,
    edit: &Edit,
) -> Result<()> {
    let wanted = scope.blueprint;
    let vm = site.idle_vm(uuid)?;
    let hardware = &mut vm.hardware;
    match edit {
        Edit::Processor => hardware.cpus = wanted.cpus,
        Edit::Memory => hardware.memory_mib = wanted.settings.memory_mib.into(),
        Edit::Tags => hardware.tags = wanted.tags.iter().map(|tag| tag.to_lowercase()).collect(),
        Edit::AddNic(name) => hardware.nics.push(interface(scope.nic(name)?.1)),
        Edit::RemoveNic { mac } => hardware.nics.retain(|nic| nic.mac_address != *mac),
        Edit::SetNic { name, mac } => {
            for nic in hardware.nics.iter_mut().filter(|nic| nic.mac_address == *mac) {
                *nic = interface(scope.nic(name)?.1);
            }
        }
        Edit::DetachVolume(tag) => vm.drives.retain(|drive| drive.name != *tag),
        Edit::AddDisk(name) => return add_disk(site, uuid, scope, name),
        Edit::GrowDisk(name) => return grow(site, uuid, name, scope.disk(name)?.1.size_gib),
        Edit::GrowVolume(tag) => return grow(site, uuid, tag, scope.volume(tag)?.size_gib),
        Edit::AttachVolume(tag) => {
            let volume = scope.volume(tag)?;
            if volume.has_existed && !site.disks.contains_key(&volume.backend_ref) {
                return Err(volume.lost());
            }
            let has_it = |vm: &Domain| vm.drives.iter().any(|it| it.file == volume.backend_ref);
            if let Some((_, vm)) = site.vms.iter().find(|(other, vm)| *other != uuid && has_it(vm))
            {
                return fail(ErrorKind::Busy, format!("the VM {} has the disk", vm.name));
            }
            let drive =
                Drive { name: tag.clone(), is_volume: true, file: volume.backend_ref.clone() };
            return attach(site, uuid, drive, volume.size_gib);
        }
        other => return fail(ErrorKind::Invalid, format!("this backend has no {other:?}")),
    }
    Ok(())
}

pub(super) fn add_disk(
    site: &mut SiteState,
    uuid: &str,
    scope: &MachineScope<'_, Sim>,
    name: &str,
) -> Result<()> {
    let file = format!("{}disk-{name}", scope.identity.file_prefix());
    attach(
        site,
        uuid,
        Drive { name: name.into(), is_volume: false, file },
        scope.disk(name)?.1.size_gib,
    )
}

/// Nothing here keeps two VMs from sharing a disk, so that the reconciler has to.
fn attach(site: &mut SiteState, uuid: &str, drive: Drive, gib: u32) -> Result<()> {
    let drives = &mut site.idle_vm(uuid)?.drives;
    if !drives.contains(&drive) {
        drives.push(drive.clone());
    }
    site.make_disk(&drive.file, gib);
    Ok(())
}

fn grow(site: &mut SiteState, uuid: &str, name: &str, gib: u32) -> Result<()> {
    let drive = site.idle_vm(uuid)?.drives.iter().find(|drive| drive.name == name).cloned();
    match drive.and_then(|drive| site.disks.get_mut(&drive.file)) {
        Some(disk) => disk.gib = disk.gib.max(gib),
        None => return fail(ErrorKind::Gone, format!("the VM has no disk {name}")),
    }
    Ok(())
}

pub(super) fn interface(nic: &Nic) -> ObservedNic {
    let mac_address = nic.mac_address.clone().unwrap_or_default();
    ObservedNic { mac_address, network: nic.network.clone(), ..ObservedNic::default() }
}

pub(super) fn new_domain(scope: &MachineScope<'_, Sim>) -> Domain {
    let wanted = scope.blueprint;
    let hot_plug = HotPlug {
        cpus: wanted.processor.max_cpus.map(Headroom::up_to),
        memory_mib: wanted.max_memory_mib.map(Headroom::up_to),
        interfaces: true,
        disks: true,
        volumes: true,
    };
    let hardware = Hardware {
        cpus: wanted.cpus,
        memory_mib: wanted.settings.memory_mib.into(),
        firmware: wanted.settings.firmware,
        tpm: wanted.settings.tpm_enabled,
        tags: wanted.tags.clone(),
        nics: wanted.nics.iter().map(interface).collect::<Vec<ObservedNic>>(),
        hot_plug,
        ..Hardware::default()
    };
    Domain {
        name: wanted.backend_name.clone(),
        node: wanted.location.get(location::NODE).cloned().unwrap_or_default(),
        mark: Some(scope.mark(false)),
        power: PowerState::PoweredOff,
        hardware,
        ..Domain::default()
    }
}

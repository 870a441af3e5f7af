//! Changes a domain that exists.

use banlieue_api::common::Provisioning;
use banlieue_provider::{Edit, failure, unless_gone};

use crate::create::check_room;
use crate::domain::{self, Drive, amend, disk_file, mark};
use crate::host::check_network;
use crate::network::check_port_group;
use crate::own_vm::OwnVm;
use crate::storage::{Content, FilePool, NewVolume, VolumeInfo};
use crate::xml::element;
use crate::{Result, volume};

pub async fn apply(own: &OwnVm<'_>, edit: &Edit) -> Result<()> {
    let OwnVm { session, scope, domain, stored_xml: xml, .. } = own;
    let rpc = &session.rpc;
    let spec = &scope.machine.spec;
    let redefine = async |xml: Result<String>| rpc.define(&xml?).await.map(drop);
    let result = match edit {
        Edit::Processor if domain.is_active() => rpc.set_vcpus(domain, spec.vcpus).await,
        Edit::Processor => redefine(amend::processor(xml, spec)).await,
        Edit::Memory if domain.is_active() => {
            match u64::from(spec.settings.memory_mib).saturating_sub(own.present.memory_mib) {
                0 => Ok(()),
                more => rpc.attach(domain, &domain::memory_module(more).to_string()).await,
            }
        }
        Edit::Memory => redefine(amend::memory(xml, spec)).await,
        Edit::GrowDisk(name) => {
            let is_it = |drive: &Drive| drive.disk.as_ref() == Some(name);
            grow_disk(own, is_it, scope.disk(name)?.1.size_gib).await
        }
        Edit::GrowVolume(tag) => {
            let is_it = |drive: &Drive| drive.volume_tag() == Some(tag);
            grow_disk(own, is_it, scope.volume(tag)?.size_gib).await
        }
        Edit::AttachVolume(tag) => volume::attach(own, scope.volume(tag)?).await,
        Edit::DetachVolume(tag) => volume::detach(own, tag).await,
        Edit::HighAvailability => {
            rpc.set_autostart(domain, crate::hardware::should_autostart(scope)).await
        }
        Edit::AddDisk(name) => add_disk(own, scope.disk(name)?.0).await,
        Edit::TuneDisk(_) | Edit::Firewall => Ok(()),
        Edit::RemoveNic { mac } => redefine(amend::without_interface(xml, mac)).await,
        Edit::SetNic { name, mac } => {
            let (index, resolved) = scope.nic(name)?;
            let nic = &spec.network[index];
            check_network(rpc, &nic.source).await?;
            if let Some(group) = amend::carried_port_group(xml, mac, &nic.source)? {
                check_port_group(rpc, &nic.source, &group).await?;
            }
            redefine(amend::interface(xml, mac, nic, resolved)).await
        }
        Edit::AddNic(name) => {
            let (index, resolved) = scope.nic(name)?;
            check_network(rpc, &spec.network[index].source).await?;
            let mac = resolved.mac_address.as_ref();
            let is_stored = own.stored.nics.iter().any(|nic| Some(&nic.mac_address) == mac);
            let device = domain::interface(&spec.network[index], resolved).to_string();
            rpc.attach_where_missing(domain, &device, is_stored).await
        }
        Edit::EjectInstaller => {
            let Some(drive) = crate::hardware::installer(scope, &own.present) else {
                return Ok(());
            };
            change_medium(own, drive, None).await
        }
        Edit::Tags => {
            let tags = (!spec.tags.is_empty())
                .then(|| element("tags").text(spec.tags.join(" ")).to_string());
            rpc.set_metadata(domain, mark::TAGS_PREFIX, mark::TAGS_NAMESPACE, tags.as_deref()).await
        }
    };
    session.inventory.invalidate(domain.uuid);
    result
}

/// Puts the file `medium`, or nothing, in place of the CD that `drive` has.
async fn change_medium(own: &OwnVm<'_>, drive: &Drive, medium: Option<&str>) -> Result<()> {
    let rpc = &own.session.rpc;
    // The running domain comes last, since that is where a retry looks for the old CD.
    let is_same = |other: &Drive| other.device == drive.device && other.path == drive.path;
    if own.stored.drives.iter().any(is_same)
        && let Some(changed) = amend::with_medium(&own.stored_xml, &drive.device, medium)?
    {
        rpc.change_medium(&own.domain, &changed, false).await?;
    }
    if own.domain.is_active()
        && own.present.drives.iter().any(is_same)
        && let Some(changed) =
            amend::with_medium(&rpc.live_domain_xml(&own.domain).await?, &drive.device, medium)?
    {
        rpc.change_medium(&own.domain, &changed, true).await?;
    }
    Ok(())
}

async fn grow_disk(own: &OwnVm<'_>, is_it: impl Fn(&Drive) -> bool, gib: u32) -> Result<()> {
    let rpc = &own.session.rpc;
    let Some(drive) = own.present.drives.iter().find(|drive| is_it(drive)) else { return Ok(()) };
    let bytes = u64::from(gib) << 30;
    // QEMU would shrink a disk as readily as grow it.
    if rpc.disk_capacity(&own.domain, &drive.device).await? >= bytes {
        return Ok(());
    }
    if own.domain.is_active() {
        return rpc.resize_disk(&own.domain, &drive.device, bytes).await;
    }
    let unpooled =
        || failure!(MissingReference, "no storage pool holds {}; define one", drive.path);
    rpc.resize_volume(&VolumeInfo::at(rpc, &drive.path).await?.ok_or_else(unpooled)?.volume, bytes)
        .await
}

/// A volume that an interrupted try has left is used.
async fn add_disk(own: &OwnVm<'_>, index: usize) -> Result<()> {
    let rpc = &own.session.rpc;
    let spec = &own.scope.machine.spec;
    let disk = &spec.disks[index];
    let is_it = |drive: &&Drive| drive.disk.as_ref() == Some(&disk.name);
    if own.present.drives.iter().any(|drive| is_it(&drive)) {
        return Ok(());
    }
    if let Some(stored) = own.stored.drives.iter().find(is_it) {
        // Only the running domain lacks it, and it gets the disk as that is defined.
        let Some(device) = amend::drive(&own.stored_xml, &stored.device)? else { return Ok(()) };
        return rpc.attach_where_missing(&own.domain, device, true).await;
    }
    let pool = FilePool::refreshed(rpc, spec.pool_for(disk)).await?;
    let content =
        if disk.provisioning == Provisioning::Thin { Content::Thin } else { Content::Thick };
    let volume = NewVolume {
        pool: &pool,
        name: disk_file(own.scope.identity, &disk.name),
        capacity: u64::from(disk.size_gib) << 30,
        content,
    };
    if unless_gone(rpc.volume_named(&pool.pool, &volume.name).await)?.is_none() {
        check_room(&pool, std::slice::from_ref(&volume))?;
        volume.create(rpc).await?;
    }
    let taken: Vec<_> = own.drives().map(|drive| drive.device.as_str()).collect();
    let device = domain::added_disk(&disk.name, disk.bus, &volume.path(), &taken);
    rpc.attach(&own.domain, &device.to_string()).await
}

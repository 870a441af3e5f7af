//! Adds, grows and tunes the disks of a domain that exists.

use banlieue_api::blueprint::Disk;
use banlieue_api::common::Provisioning;
use banlieue_provider::{bail, failure};

use crate::backend::Libvirt;
use crate::domain::{self, Drive, amend, disk_file, serial_of, tuning};
use crate::own_vm::OwnVm;
use crate::pool::{PoolKind, StoragePool};
use crate::rpc::{Connection, Domain, NUMBER, lacks_direct_io};
use crate::storage::{Content, NewVolume, VolumeInfo};
use crate::{MachineScope, Result};

/// The size that the guest sees, or will see at its next start.
pub async fn capacity(rpc: &Connection, domain: &Domain, drive: &Drive) -> Result<u64> {
    // libvirt does not open a stopped domain's network disks.
    if drive.is_outside_files() && !domain.is_active() {
        return Ok(volume_of(rpc, drive).await?.capacity);
    }
    rpc.disk_capacity(domain, &drive.device).await
}

async fn volume_of(rpc: &Connection, drive: &Drive) -> Result<VolumeInfo> {
    let unpooled =
        || failure!(MissingReference, "no storage pool holds {}; define one", drive.path);
    VolumeInfo::at(rpc, &drive.path).await?.ok_or_else(unpooled)
}

pub async fn grow(own: &OwnVm<'_>, is_it: impl Fn(&Drive) -> bool, gib: u32) -> Result<()> {
    let rpc = &own.session.rpc;
    let Some(drive) = own.present.drives.iter().find(|drive| is_it(drive)) else { return Ok(()) };
    let mut bytes = u64::from(gib) << 30;
    if drive.is_outside_files()
        && let Some(pool) = StoragePool::holding(rpc, &drive.path).await?
        && !matches!(pool.kind, PoolKind::Ceph(_))
    {
        pool.refresh(rpc).await?;
        let actual = volume_of(rpc, drive).await?.capacity;
        if actual < bytes {
            let command = match drive.path.strip_prefix("/dev/zvol/") {
                Some(name) => format!("zfs set volsize={gib}G {name}"),
                None => format!("lvextend --size {gib}g {}", drive.path),
            };
            bail!(
                MissingReference,
                "libvirt cannot grow the volumes of the pool {}; run {command} on the host, and the VM follows",
                pool.pool.name
            );
        }
        bytes = actual;
    }
    // QEMU would shrink a disk as readily as grow it.
    if capacity(rpc, &own.domain, drive).await? >= bytes {
        return Ok(());
    }
    if own.domain.is_active() {
        return rpc.resize_disk(&own.domain, &drive.device, bytes).await;
    }
    rpc.resize_volume(&volume_of(rpc, drive).await?.volume, bytes).await
}

/// A volume that an interrupted try has left is used.
pub async fn add(backend: &Libvirt, own: &OwnVm<'_>, index: usize) -> Result<()> {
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
        return attach(own, device, true).await;
    }
    let pool = StoragePool::refreshed(rpc, spec.pool_for(disk)).await?;
    let volume = NewVolume {
        pool: &pool,
        name: disk_file(own.scope.identity, &disk.name, pool.disk_format()),
        capacity: u64::from(disk.size_gib) << 30,
        content: if disk.provisioning == Provisioning::Thin {
            Content::Thin
        } else {
            Content::Thick
        },
    };
    backend.provide_disk(own.scope.provider, &volume).await?;
    let taken: Vec<_> = own.drives().map(|drive| drive.device.as_str()).collect();
    let device =
        domain::added_disk(&disk.name, disk.bus, &volume.medium(), &taken, &disk.performance)?;
    attach(own, &device, false).await
}

/// `is_stored` is for a disk that only the running domain lacks.
pub async fn attach(own: &OwnVm<'_>, device: &str, is_stored: bool) -> Result<()> {
    let rpc = &own.session.rpc;
    match rpc.attach_where_missing(&own.domain, device, is_stored).await {
        Err(error) if lacks_direct_io(&error) => {
            rpc.attach_where_missing(&own.domain, &with_host_cache(own.scope, device)?, is_stored)
                .await
        }
        attached => attached,
    }
}

/// For a file system that cannot bypass the host's cache. A disk whose spec asks for that keeps it.
pub fn with_host_cache(scope: &MachineScope<'_>, xml: &str) -> Result<String> {
    let is_asked =
        |disk: &&Disk| disk.performance.cache.is_some() || disk.performance.aio.is_some();
    let asked =
        Vec::from_iter(scope.blueprint.disks.iter().filter(is_asked).map(|it| serial_of(&it.name)));
    tuning::with_host_cache(xml, |serial| asked.iter().any(|it| it == serial))
}

/// Whether a disk's limit is the spec's to set or lift. Any other is an administrator's.
pub fn manages_limit(scope: &MachineScope<'_>, disk: &Disk, key: &str) -> bool {
    banlieue_provider::disk_options(&disk.performance).any(|(asked, _)| asked == key)
        || scope.has_had(&format!("disks[{}].{key}", disk.name))
}

/// A running domain takes only the limits.
pub async fn tune(own: &OwnVm<'_>, disk: &Disk) -> Result<()> {
    let rpc = &own.session.rpc;
    let is_it = |drive: &&Drive| drive.disk.as_ref() == Some(&disk.name);
    let Some(Drive { device, .. }) = own.present.drives.iter().find(is_it) else { return Ok(()) };
    if !own.domain.is_active() {
        rpc.define(&tuning::tuned_domain(&own.stored_xml, device, &disk.performance)?).await?;
    }
    let all = tuning::LIMITS.iter().zip(tuning::limits(&disk.performance));
    let managed = all.clone().any(|((key, ..), _)| manages_limit(own.scope, disk, key));
    // libvirt sets the limits of one unit together, so each is given.
    let limits = Vec::from_iter(all.map(|((key, name, unit), value)| {
        let present = own
            .present
            .drives
            .iter()
            .find(is_it)
            .and_then(|it| it.options.get(*key)?.parse::<u64>().ok());
        let kept = present
            .filter(|_| !manages_limit(own.scope, disk, key))
            .map(|it| it.saturating_mul(*unit));
        (*name, NUMBER, kept.unwrap_or(value))
    }));
    if managed { rpc.set_disk_limits(&own.domain, device, &limits).await } else { Ok(()) }
}

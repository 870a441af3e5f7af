//! Attaches and detaches VMVolumes. A volume starts as a disk with its tag in its name, and
//! has that tag as its serial number. No machine's deletion removes it.

mod marks;
mod store;

use banlieue_api::device::Bus;
use banlieue_api::identity::volume_tag_in;
use banlieue_provider::{ObservedVolume, Volume, bail, best_effort, failure};

use self::marks::{DiskFile, Marks};
pub use self::marks::{copy_marks, marks_without_file};
use crate::backend::Libvirt;
use crate::dependants::{domain_using, overlay_on};
use crate::domain::{Definition, Drive, Medium, added_disk, file_name};
use crate::follow::backing_files;
use crate::listing::Listing;
use crate::own_vm::OwnVm;
use crate::pool::StoragePool;
use crate::rpc::{Connection, Domain};
use crate::storage::{Content, NewVolume, delete_files};
use crate::xml::element;
use crate::{Result, disk_edit};

/// How the name of the copy begins that one migration makes. It is a stored format.
pub fn migration_prefix(tag: &str, migration_id: &str) -> String {
    format!("banlieue-{tag}-{migration_id}")
}

fn drive<'a>(definition: &'a Definition, tag: &str) -> Option<&'a Drive> {
    definition.drives.iter().find(|drive| drive.volume_tag() == Some(tag))
}

/// SCSI needs no free port, and no help from the guest. One that boots from SATA may lack its driver.
pub fn bus(definition: &Definition) -> Bus {
    match definition.drives.iter().find(|drive| !drive.is_cd).map(|drive| &*drive.bus) {
        Some("sata") => Bus::Sata,
        _ if definition.has_virtio_scsi => Bus::Scsi,
        _ => Bus::Virtio,
    }
}

pub async fn observe(
    rpc: &Connection,
    domain: &Domain,
    [stored, present]: [&Definition; 2],
) -> Result<Vec<ObservedVolume>> {
    let mut volumes = Vec::<ObservedVolume>::new();
    for found in present.drives.iter().chain(&stored.drives) {
        let Some(tag) =
            found.volume_tag().filter(|tag| volumes.iter().all(|known| known.tag != *tag))
        else {
            continue;
        };
        volumes.push(ObservedVolume {
            tag: tag.into(),
            is_attached: drive(stored, tag).is_some() && drive(present, tag).is_some(),
            bytes: best_effort(disk_edit::capacity(rpc, domain, found).await)?,
            backend_ref: Some(found.path.clone()).filter(|path| !path.is_empty()),
            serial: Some(tag.into()),
        });
    }
    Ok(volumes)
}

/// The file that is the disk of a detached volume. A record alone is not believed, since it may
/// come from an old backup, or name a file that is not the volume's.
async fn locate(
    rpc: &Connection,
    listing: &Listing,
    tag: &str,
    recorded: &str,
) -> Result<DiskFile> {
    let pointed: Vec<_> = Marks::checked(listing, tag)?.pointed_at().collect();
    if let Some(file) = pointed.iter().find(|file| file.path == recorded) {
        return Ok(file.clone());
    }
    if let Some(made) = DiskFile::made_for(tag, recorded) {
        // A snapshot that was taken since the pointer was written has put this file on top of that one.
        let below = backing_files(rpc, recorded).await?;
        let is_current =
            |it: &DiskFile| listing.file(&it.path).is_some() && !below.contains(&it.path);
        return Ok(pointed.into_iter().find(is_current).unwrap_or(made));
    }
    // The domain went without a detach, after an external snapshot. Only qcow2 has backing files.
    let overlay = DiskFile { path: recorded.into(), format: "qcow2".into() };
    let is_own = |file: &String| {
        volume_tag_in(file) == Some(tag) || pointed.iter().any(|known| known.path == *file)
    };
    if volume_tag_in(recorded) == Some(tag)
        || backing_files(rpc, recorded).await?.iter().any(is_own)
    {
        return Ok(overlay);
    }
    bail!(
        Invalid,
        "the record names {recorded}, which is not this volume's file as far as its pool shows; if it is, create the empty file {} beside it (with raw in place of qcow2 for a raw disk)",
        overlay.pointer_name(tag)
    )
}

/// Finds the disk of a volume that the domain lacks, or creates it if it has never existed.
async fn provide(backend: &Libvirt, own: &OwnVm<'_>, volume: &Volume) -> Result<DiskFile> {
    let rpc = &own.session.rpc;
    let tag = &*volume.tag;
    let recorded = &volume.backend_ref;
    let listing = Listing::read(rpc, |pool| pool.holds(recorded)).await?;
    let disk = locate(rpc, &listing, tag, recorded).await?;
    let pool = listing.pool_holding(&disk.path)?;
    let path = &*disk.path;
    let is_there = listing.file(path).is_some();
    if volume.has_existed && !is_there {
        return Err(volume.lost());
    }
    if !volume.has_existed {
        let new = NewVolume {
            pool: &StoragePool::named(rpc, &pool.pool.name).await?,
            name: file_name(path).into(),
            capacity: u64::from(volume.size_gib) << 30,
            content: Content::Thin,
        };
        backend.provide_disk(own.scope.provider, &new).await?;
    }
    if !is_there {
        return Ok(disk);
    }

    if let Some((other, file)) = domain_using(rpc, &[path], Some(tag), Some(&own.domain)).await? {
        bail!(Busy, "the domain {other} also uses {file}; detach it there");
    }
    let elsewhere = own
        .session
        .user_elsewhere(own.scope.provider, &listing, &[path], Some(&own.domain))
        .await?;
    if let Some(cause) = elsewhere {
        bail!(Busy, "{cause}; detach it there");
    }
    // Without a pointer, nothing says that an overlay on the disk holds no newer data.
    let is_sure = Marks::of(&listing, tag).pointed_at().any(|file| file == disk);
    let same_name = listing.volumes().filter(|it| !is_sure && volume_tag_in(&it.key) == Some(tag));
    let same_name = same_name.cloned().collect();
    match overlay_on(rpc, &[path], same_name).await? {
        Some(cause) => Err(failure!(Busy, "{cause}; merge it with qemu-img commit, and delete it")),
        None => Ok(disk),
    }
}

/// Fails if a domain has the volume, whose record may be from before that.
pub async fn check_unused(rpc: &Connection, volume: &Volume) -> Result<()> {
    match domain_using(rpc, &[&volume.backend_ref], Some(&volume.tag), None).await? {
        Some((other, file)) => bail!(Busy, "the domain {other} uses {file}; detach it there"),
        None => Ok(()),
    }
}

pub async fn attach(backend: &Libvirt, own: &OwnVm<'_>, volume: &Volume) -> Result<()> {
    let rpc = &own.session.rpc;
    let tag = &*volume.tag;
    let stored = drive(&own.stored, tag);
    let present = drive(&own.present, tag);
    let disk = match (stored, present) {
        (Some(_), Some(_)) => return Ok(()),
        (Some(half), None) | (None, Some(half)) => {
            DiskFile { path: half.path.clone(), format: half.format.clone() }
        }
        (None, None) => provide(backend, own, volume).await?,
    };
    let others = own.drives().filter(|drive| drive.volume_tag() != Some(tag));
    let taken: Vec<_> = others.map(|drive| drive.device.as_str()).collect();
    let medium = match StoragePool::holding(rpc, &disk.path).await? {
        Some(pool) => pool.medium(&disk.path, &disk.format),
        None => Medium::file(&disk.path, &disk.format),
    };
    let device = added_disk(tag, bus(&own.present), &medium, &taken, &Default::default())?;
    match present {
        Some(_) => rpc.attach_for_next_start(&own.domain, &device).await,
        None => disk_edit::attach(own, &device, stored.is_some()).await,
    }
}

/// Writes down which file the disk is, while the domain still says so.
async fn point_at(rpc: &Connection, tag: &str, drive: &Drive) -> Result<()> {
    let disk = DiskFile { path: drive.path.clone(), format: drive.format.clone() };
    if disk.path.is_empty() {
        bail!(
            Invalid,
            "the volume's disk is now {}, which could not be attached again; copy it back into a pool of files",
            drive.describe()
        );
    }
    let listing = Listing::read(rpc, |pool| pool.holds(&disk.path)).await?;
    let pointers = Marks::checked(&listing, tag)?.pointers;
    let is_alone =
        |it: &crate::rpc::Volume| it.key == disk.path || volume_tag_in(&it.key) != Some(tag);
    let has_own_name = DiskFile::made_for(tag, &disk.path).as_ref() == Some(&disk);
    match (listing.file(&disk.path), has_own_name) {
        (None, true) => Ok(()),
        (Some(_), true) if listing.volumes().all(is_alone) => delete_files(rpc, &pointers).await,
        (Some(_), _) => {
            let pool = listing.pool_holding(&disk.path)?;
            pool.replace_mark(rpc, &disk.pointer_name(tag), &pointers).await
        }
        (None, false) => Err(failure!(
            MissingReference,
            "no active storage pool shows {}, so the volume could not be found again; define, start or mount its pool",
            disk.path
        )),
    }
}

pub async fn detach(own: &OwnVm<'_>, tag: &str) -> Result<()> {
    let rpc = &own.session.rpc;
    let mut drives = own.present.drives.iter().filter(|drive| drive.volume_tag() == Some(tag));
    if let (Some(first), Some(second)) = (drives.next(), drives.next()) {
        bail!(
            Invalid,
            "{} and {} are both this volume; detach the stale one with virsh detach-disk",
            first.describe(),
            second.describe()
        );
    }
    let stored = drive(&own.stored, tag);
    let present = drive(&own.present, tag);
    if let Some(latest) = present.or(stored) {
        point_at(rpc, tag, latest).await?;
    }
    let device = |drive: &Drive| {
        // libvirt goes by the target alone.
        let target = element("target").with("dev", &drive.device).with("bus", &drive.bus);
        element("disk")
            .with("type", "file")
            .with("device", "disk")
            .child(element("source").with("file", &drive.path))
            .child(target)
            .to_string()
    };
    if let Some(live) = present.filter(|_| own.domain.is_active()) {
        rpc.detach(&own.domain, &device(live), true).await?;
        if drive(&Definition::parse(&rpc.live_domain_xml(&own.domain).await?)?, tag).is_some() {
            bail!(Busy, "the guest has not released the disk");
        }
    }
    match stored {
        Some(stored) => rpc.detach(&own.domain, &device(stored), false).await,
        None => Ok(()),
    }
}

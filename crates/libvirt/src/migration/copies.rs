//! The files that a migration creates on the target host.
//!
//! Their names have the migration's id in them, so that none is one of the source's even where the
//! two hosts share a file system.

use std::collections::{BTreeMap, BTreeSet};

use banlieue_api::common::Provisioning;
use banlieue_api::infrastructure::libvirt::pool_of;
use banlieue_provider::{bail, failure};

use super::snapshots::{Copies, copy_name};
use super::{Target, Transfer, sharing};
use crate::domain::amend::{DiskCopy, Relocation};
use crate::domain::{DomainMark, Drive, migration_prefix};
use crate::new_disk::check_room_for;
use crate::pool::{Pools, StoragePool, pools_in};
use crate::storage::{Content, NewVolume, VolumeInfo};
use crate::xml::{self, Query};
use crate::{Result, volume};

/// What the copy of a disk has in common with the original.
#[derive(Debug, PartialEq)]
pub(super) struct Shape<'a> {
    format: &'static str,
    /// The disk's `encryption` element, which names the secret.
    encryption: Option<&'a str>,
}

impl<'a> Shape<'a> {
    /// Refuses a disk that cannot be copied as it is.
    pub(super) fn of(domain_xml: &'a str, drive: &Drive) -> Result<Self> {
        let device = &drive.device;
        let format = match &*drive.format {
            "raw" => "raw",
            "qcow2" => "qcow2",
            other => {
                bail!(
                    Invalid,
                    "the disk {device} has the format {other}, which its copy cannot have; convert it to qcow2 or raw"
                );
            }
        };
        let document = xml::parse(domain_xml)?;
        let mut disks = document.root_element().all("devices/disk");
        disks.retain(|disk| disk.get("target@dev") == Some(device));
        let encryption = disks
            .iter()
            .flat_map(|disk| [disk.all("source/encryption"), disk.all("encryption")].concat())
            .find(|it| it.get("@format") == Some("luks") && it.all("secret").len() == 1);
        if drive.is_encrypted && encryption.is_none() {
            bail!(
                Invalid,
                "the disk {device} is encrypted in a way that its copy cannot be; convert it to one file \
                 with LUKS and one secret"
            );
        }
        Ok(Self { format, encryption: encryption.map(|element| &domain_xml[element.range()]) })
    }
}

pub(super) async fn pools<'a>(target: &Target<'a>) -> Result<Pools<'a>> {
    let mut names = pools_in(&target.scope.machine.spec);
    for volume in target.scope.volumes {
        names.push(pool_of(&volume.storage)?);
    }
    StoragePool::all_refreshed(&target.session.rpc, names).await
}

/// Creates an empty file for each disk, and copies the seed. The domain must be active, since only
/// QEMU knows the exact size of an encrypted disk.
pub(super) async fn create(
    this: &Transfer<'_>,
    target: &Target<'_>,
) -> Result<(Relocation, Copies)> {
    let own = &this.own;
    let here = &this.source.rpc;
    let there = &target.session.rpc;
    let spec = &target.scope.machine.spec;
    let id = &this.migration.target.id;
    let pools = pools(target).await?;
    let prefix = migration_prefix(this.scope.identity, id);
    let files = pools[&*spec.pool].for_files(there, target.scope.provider).await?;
    let shared = sharing::find(this, target, &pools, true).await?;
    let (mut read_only_files, seeds) =
        find_read_only_files(this, target, &pools, &files, &shared).await?;

    let mut volumes = Vec::new();
    let mut disks = BTreeMap::new();
    let mut tags = Vec::new();
    for (path, bytes) in &seeds {
        let seed = NewVolume {
            pool: &files,
            name: format!("{prefix}{}", path.rsplit('-').next().unwrap_or_default()),
            capacity: bytes.len() as u64,
            content: Content::Bytes(bytes),
        };
        read_only_files.insert(path.clone(), seed.path());
        volumes.push(seed);
    }
    let mut drives = Vec::new();
    for drive in own.present.drives.iter().filter(|drive| !shared.contains(&drive.path)) {
        let Some(name) = drive.own_name() else { continue };
        let pool = sharing::pool_for(target, drive)?;
        let (stem, is_thick) = match drive.volume_tag() {
            Some(tag) => {
                tags.push((tag, &pools[pool]));
                (volume::migration_prefix(tag, id), false)
            }
            None => {
                let disk = spec.disks.iter().find(|disk| disk.name == name);
                let is_thick = disk.is_some_and(|disk| disk.provisioning != Provisioning::Thin);
                (format!("{prefix}disk-{name}"), is_thick)
            }
        };
        drives.push((drive, name, pool, stem, is_thick));
    }
    let pools_by_disk = drives.iter().map(|(_, name, pool, ..)| (*name, &pools[pool])).collect();
    let mut frozen = match drives.is_empty() {
        true => Copies::of_shared(own.stored.layers.clone()?),
        false => Copies::create(this, target, &pools_by_disk).await?,
    };
    let bases = std::mem::take(&mut frozen.bases);
    for (drive, name, pool, stem, is_thick) in drives {
        let Shape { format, encryption } = Shape::of(&own.stored_xml, drive)?;
        let format = if pools[pool].holds_files() { format } else { "raw" };
        if encryption.is_some() && !pools[pool].holds_files() {
            bail!(
                Invalid,
                "the disk {} is encrypted, and its copy in the pool {pool} cannot be; use a pool of files",
                drive.device
            );
        }
        let mut volume = NewVolume {
            pool: &pools[pool],
            name: format!("{stem}.{format}"),
            capacity: here.disk_capacity(&own.domain, &drive.device).await?,
            content: Content::Copy { is_raw: format == "raw", is_thick, encryption },
        };
        if let Some(base) = bases.get(&drive.device) {
            if encryption.is_some() {
                bail!(
                    Invalid,
                    "the disk {} is encrypted, and its snapshots' copies cannot be; delete them",
                    drive.device
                );
            }
            (volume.name, volume.content) =
                (copy_name(this, name, &drive.path), Content::Overlay(base));
            frozen.add_layer(name, &volume.path(), Some(base.path.clone()), true);
        }
        let copy = DiskCopy { pool: pool.into(), medium: volume.medium(), is_thin: !is_thick };
        disks.insert(drive.device.clone(), copy);
        volumes.push(volume);
    }

    pools.values().try_for_each(|pool| check_room_for(pool, &volumes))?;
    for volume in &volumes {
        volume.create(there).await.map_err(|mut error| {
            if matches!(volume.content, Content::Copy { encryption: Some(_), .. }) {
                error.message += "; an encrypted disk needs its secret on the target host too";
            }
            error
        })?;
    }
    for (tag, pool) in tags {
        volume::copy_marks(here, there, tag, pool).await?;
    }
    let mut mark = DomainMark::new(own.mark.common.clone());
    let stays = |path: &String| {
        let is_under =
            |drive: &Drive| shared.contains(&drive.path) && drive.files().any(|it| it == path);
        shared.contains(path) || own.drives().any(is_under)
    };
    mark.adopted = own.mark.adopted.iter().filter(|file| stays(&file.path)).cloned().collect();
    let nvram =
        own.stored.nvram.as_ref().filter(|path| own.mark.has_made(path) && !shared.contains(*path));
    let nvram = nvram.map(|_| files.path_of(&format!("{prefix}{}", super::nvram::FILE)));
    let layers =
        (!frozen.layers.is_empty()).then(|| frozen.layers.qualified(own.domain.uuid).to_string());
    Ok((Relocation { mark, layers, disks, read_only_files, nvram }, frozen))
}

/// Returns the target's path for each file that both hosts have, such as an installer's CD, and the
/// content of each that is the VM's own.
async fn find_read_only_files(
    this: &Transfer<'_>,
    target: &Target<'_>,
    pools: &Pools<'_>,
    files: &StoragePool,
    shared: &BTreeSet<String>,
) -> Result<(BTreeMap<String, String>, Vec<(String, Vec<u8>)>)> {
    let own = &this.own;
    let here = &this.source.rpc;
    let there = &target.session.rpc;
    let mut paths = BTreeMap::new();
    let mut seeds = Vec::new();
    let pools = Vec::from_iter(pools.values().chain([files]).filter(|pool| pool.holds_files()));
    let mut files: Vec<_> =
        own.present.read_only_files().chain(own.stored.read_only_files()).collect();
    files.sort_unstable();
    files.dedup();
    files.retain(|path| !shared.contains(*path));
    for path in files {
        let lacking =
            || failure!(MissingReference, "no pool of both hosts has {path}; copy it, or eject it");
        let original = VolumeInfo::at(here, path).await?;
        if own.mark.owns(path) {
            let original = original.ok_or_else(lacking)?;
            seeds.push((path.into(), here.download(&original.volume, original.capacity).await?));
            continue;
        }
        let found = VolumeInfo::find(there, path, &pools).await?.ok_or_else(lacking)?;
        if original.is_some_and(|original| original.capacity != found.capacity) {
            bail!(
                Invalid,
                "the target host's {} is not the same size as {path}; replace it, or eject it",
                found.path
            );
        }
        paths.insert(path.into(), found.path);
    }
    Ok((paths, seeds))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::Definition;

    #[test]
    fn a_disk_keeps_its_format_and_encryption_or_is_refused() {
        let shape = |format: &str, inside: &str| {
            let xml = format!(
                "<domain><devices><disk type='file'><driver type='{format}'/>{inside}<target dev='vdb'/></disk></devices></domain>"
            );
            let shape = Shape::of(&xml, &Definition::parse(&xml).unwrap().drives[0]);
            shape.map(|shape| (shape.format, shape.encryption.map(String::from)))
        };
        let luks = "<encryption format='luks'><secret uuid='1'/></encryption>";
        let plain = "<source file='/a'/>";
        let locked = format!("<source file='/a'>{luks}</source>");
        assert_eq!(shape("raw", plain), Ok(("raw", None)));
        assert_eq!(shape("qcow2", &locked), Ok(("qcow2", Some(luks.into()))));
        assert_eq!(shape("raw", &format!("{plain}{luks}")), Ok(("raw", Some(luks.into()))));

        let locked_base = format!("{plain}<backingStore type='file'>{locked}</backingStore>");
        let refusals = [
            shape("vmdk", plain),
            shape("qcow2", &locked.replace("luks", "qcow")),
            shape("qcow2", &locked_base),
        ];
        for refusal in refusals {
            assert!(refusal.unwrap_err().message.contains("vdb"));
        }
    }
}

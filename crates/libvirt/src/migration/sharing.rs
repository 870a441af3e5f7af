//! Which of a migrating domain's files the target can use where they are.

use std::collections::BTreeSet;

use banlieue_api::infrastructure::libvirt::pool_of;
use banlieue_provider::Result;

use super::{Target, Transfer};
use crate::domain::{Definition, Drive, migration_prefix};
use crate::pool::Pools;
use crate::shared::Proof;

impl Transfer<'_> {
    /// It begins as the migration's copies do, so one that a crash leaves goes with those.
    pub(super) fn probe_name(&self) -> String {
        format!("{}probe", migration_prefix(self.scope.identity, &self.migration.target.id))
    }
}

/// The pool that the target's storage classes name for a disk or a volume.
pub(super) fn pool_for<'a>(target: &Target<'a>, drive: &Drive) -> Result<&'a str> {
    let spec = &target.scope.machine.spec;
    Ok(match drive.volume_tag() {
        Some(tag) => pool_of(&target.scope.volume(tag)?.storage)?,
        None => {
            let disk = spec.disks.iter().find(|disk| Some(&disk.name) == drive.disk.as_ref());
            disk.map_or(&*spec.pool, |disk| spec.pool_for(disk))
        }
    })
}

/// The top file of each such disk, the seed and the nvram. Unless it `proves`, nothing is written, and
/// the answer may be too long.
pub(super) async fn find(
    this: &Transfer<'_>,
    target: &Target<'_>,
    pools: &Pools<'_>,
    proves: bool,
) -> Result<BTreeSet<String>> {
    let (own, here) = (&this.own, &this.source.rpc);
    let mut proof = Proof::new(here, &target.session.rpc, proves.then(|| this.probe_name()));
    let (mut shared, mut copies_a_disk) = (BTreeSet::new(), false);
    for drive in own.present.drives.iter().filter(|drive| drive.own_name().is_some()) {
        let mut drive = drive.clone();
        let mut stays = pools[pool_for(target, &drive)?].holds(&drive.path);
        if stays {
            drive.read_chain(here).await?;
        }
        for layer in std::iter::once(&drive.source).chain(&drive.backing) {
            stays = stays && proof.shares(layer.file().unwrap_or_default()).await?;
        }
        copies_a_disk |= !stays;
        shared.extend(stays.then_some(drive.path));
    }
    // A snapshot spans all the disks, and its record is rewritten as a whole.
    if copies_a_disk && !own.stored.layers.clone()?.is_empty() {
        shared.clear();
    }
    let others = own.present.read_only_files().chain(own.stored.read_only_files());
    let others = BTreeSet::from_iter(others.chain(own.stored.nvram.as_deref()));
    for path in others.into_iter().filter(|path| own.mark.owns(path)) {
        if proof.shares(path).await? {
            shared.insert(path.into());
        }
    }
    Ok(shared)
}

/// The same for a domain that has arrived. Every copy has a new name, so a file of ours that has
/// kept its path was not copied.
pub(super) fn of_arrived(this: &Transfer<'_>, arrived: &Definition) -> BTreeSet<String> {
    let own_nvram = arrived.nvram.as_deref().filter(|path| this.own.mark.has_made(path));
    let disks = arrived.drives.iter().map(|drive| drive.path.as_str());
    disks.chain(arrived.read_only_files()).chain(own_nvram).map(String::from).collect()
}

//! Finds other guests that use a VM's disks. Proxmox frees, renames and migrates a disk without asking.

use std::time::Duration;

use banlieue_provider::bail;

use crate::Result;
use crate::api::Place;
use crate::cluster::Cluster;
use crate::config::Drive;
use crate::inventory::Guest;
use crate::storage::Storages;

/// How old a config may be when a migration or a detachment looks at it. Those of a drain thus share
/// one read of the guests.
pub const RECENT: Duration = Duration::from_secs(30);

/// Whether `other`, as some config has it, names this volume. A linked clone can be named without
/// its base, and root can name any volume by its path.
pub fn is_same_volume(volume: &str, other: &str) -> bool {
    let [name, other_name] = [volume, other].map(|it| it.rsplit(['/', ':']).next());
    name == other_name
        && (other.starts_with('/') || volume.split(':').next() == other.split(':').next())
}

/// Fails if another guest has one of the VM's drives, or may have and cannot be read. The caller
/// decides how fresh the inventory is.
pub async fn check_unshared(cluster: &Cluster, place: &Place, drives: &[Drive]) -> Result<()> {
    let storages = Storages::on(cluster, &place.node);
    let reaches = |guest: &Guest, drive: &Drive| {
        let is_shared = storages.shares(drive);
        guest.place().vmid != place.vmid
            && !guest.is_container()
            && (is_shared || guest.row.node == place.node)
    };
    let used_by = |guest: &Guest| {
        let is_used = |drive: &&Drive| {
            reaches(guest, drive)
                && guest.summary.volumes.iter().any(|other| is_same_volume(drive.volume(), other))
        };
        drives.iter().find(is_used).map(|drive| drive.volume().to_owned())
    };
    cluster.read_guests(|guest| used_by(guest).is_some()).await?;
    let inventory = cluster.inventory.lock();
    for guest in inventory.guests.values() {
        let other = guest.place();
        if let Some(volume) = used_by(guest) {
            bail!(Busy, "{other} also uses {volume}; detach it there");
        }
        if cluster.is_hidden(&inventory, guest)
            && let Some(drive) = drives.iter().find(|drive| reaches(guest, drive))
        {
            bail!(
                Busy,
                "{other} cannot be read, and may also use {}; bring its node back, or move its config to another",
                drive.volume()
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volume_is_known_without_its_base_and_by_its_path() {
        let ours = "ceph:base-9000-disk-0/vm-7-disk-0";
        assert!(is_same_volume(ours, "ceph:vm-7-disk-0"));
        assert!(is_same_volume(ours, "/dev/rbd/pool/vm-7-disk-0"));
        assert!(!is_same_volume(ours, "other:vm-7-disk-0"));
        assert!(!is_same_volume(ours, "ceph:base-9000-disk-0/vm-8-disk-0"));
    }
}

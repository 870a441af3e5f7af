//! A disk's slot and options, in Proxmox's terms. Pure.

use std::collections::BTreeSet;

use banlieue_api::blueprint::Disk;
use banlieue_api::infrastructure::proxmox::StorageChoice;
use banlieue_provider::{disk_options, failure};

use crate::Result;
use crate::config::{Config, Drive, Properties};
use crate::mark::serial;
use crate::storage::{Content, Storages};

/// By default, a new disk goes on the boot disk's bus.
fn bus_for(config: &Config, disk: &Disk) -> String {
    disk.bus.map_or_else(|| usual_bus(config), |bus| bus.to_string())
}

pub fn usual_bus(config: &Config) -> String {
    config.boot_disk().map_or("scsi".into(), |boot| boot.bus().replace("ide", "sata"))
}

/// The drive whose writing allocates the disk.
pub fn new_disk(
    config: &Config,
    storages: &Storages,
    slots: &mut Slots,
    disk: &Disk,
    has_virtio_scsi: bool,
) -> Result<Drive> {
    let storage =
        storages.choose(&StorageChoice::from_target(&disk.storage)?, Content::Disks, None)?;
    let properties = Properties::parse(&format!(
        "{}:{}{}",
        storage.facts.name,
        disk.size_gib,
        storage.format_option()
    ));
    let mut drive = Drive { slot: slots.take(&bus_for(config, disk), false)?, properties };
    tune(&mut drive, disk, storages, has_virtio_scsi);
    Ok(drive)
}

/// The drive whose writing puts an unused disk back to use.
pub fn used_disk(
    config: &Config,
    storages: &Storages,
    slots: &mut Slots,
    disk: &Disk,
    unused: Drive,
    has_virtio_scsi: bool,
) -> Result<Drive> {
    let mut drive = Drive { slot: slots.take(&bus_for(config, disk), false)?, ..unused };
    tune(&mut drive, disk, storages, has_virtio_scsi);
    Ok(drive)
}

/// The options that the drive's bus cannot have.
pub fn unsupported_options(has_virtio_scsi: bool, drive: &Drive) -> Vec<&'static str> {
    match drive.bus() {
        "virtio" => vec!["ssd"],
        "scsi" if has_virtio_scsi => Vec::new(),
        _ => vec!["iothread"],
    }
}

/// Sets the spec's options on top of `defaults`, in which an empty value removes an option.
pub fn set_options(
    drive: &mut Drive,
    defaults: &[(&'static str, &str)],
    disk: &Disk,
    has_virtio_scsi: bool,
) {
    let unsupported = unsupported_options(has_virtio_scsi, drive);
    let defaults = defaults.iter().map(|(key, value)| (*key, (*value).into()));
    // What the bus cannot do is left out, and then reported as a difference.
    for (key, value) in defaults.chain(disk_options(&disk.performance)) {
        if !unsupported.contains(&key) {
            drive.properties.set(key, Some(value).filter(|value| !value.is_empty()));
        }
    }
}

/// Gives a disk its options and its serial number.
pub fn tune(drive: &mut Drive, disk: &Disk, storages: &Storages, has_virtio_scsi: bool) {
    let storage = drive.storage().and_then(|name| storages.named(name));
    let defaults: &[_] = match storage.is_some_and(|storage| storage.is_thin()) {
        true => &[("discard", "on"), ("ssd", "1"), ("iothread", "1")],
        false => &[("iothread", "1")],
    };
    set_options(drive, defaults, disk, has_virtio_scsi);
    drive.properties.set("serial", Some(serial(&disk.name)));
}

/// The drive slots that are in use.
pub struct Slots(pub BTreeSet<String>);

impl Slots {
    /// A CD takes the last, which leaves disks their usual numbers.
    pub fn take(&mut self, bus: &str, is_cd: bool) -> Result<String> {
        let mut numbers: Vec<u32> = match bus {
            "scsi" => (0..31).collect(),
            "virtio" => (0..16).collect(),
            "sata" => (0..6).collect(),
            _ => vec![1, 3, 0, 2],
        };
        if is_cd {
            numbers.reverse();
        }
        let free = numbers
            .iter()
            .map(|number| format!("{bus}{number}"))
            .find(|slot| self.0.insert(slot.clone()));
        free.ok_or_else(|| {
            failure!(
                Invalid,
                "Proxmox takes only {} drives on the bus {bus}; put some on another",
                numbers.len()
            )
        })
    }
}

//! A disk's slot and options, in Proxmox's terms. Pure.

use std::collections::BTreeSet;

use banlieue_api::blueprint::Disk;
use banlieue_api::device::DiskPerformance;
use banlieue_api::infrastructure::proxmox::StorageChoice;
use banlieue_provider::failure;

use crate::Result;
use crate::config::{Config, Drive, Properties};
use crate::mark::serial;
use crate::storage::{Content, Storages};

/// The options that a running VM takes.
pub const LIMITS: [&str; 4] = ["iops_rd", "iops_wr", "mbps_rd", "mbps_wr"];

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
    tune(&mut drive, disk, storage.is_thin(), has_virtio_scsi);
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
    let is_thin = unused
        .storage()
        .and_then(|name| storages.named(name))
        .is_some_and(|storage| storage.is_thin());
    let mut drive = Drive { slot: slots.take(&bus_for(config, disk), false)?, ..unused };
    tune(&mut drive, disk, is_thin, has_virtio_scsi);
    Ok(drive)
}

pub fn takes_option(has_virtio_scsi: bool, drive: &Drive, key: &str) -> bool {
    match key {
        "ssd" => drive.bus() != "virtio",
        "iothread" => drive.bus() == "virtio" || (drive.bus() == "scsi" && has_virtio_scsi),
        _ => true,
    }
}

pub fn tune(drive: &mut Drive, disk: &Disk, is_thin: bool, has_virtio_scsi: bool) {
    let defaults = [
        ("discard", is_thin.then_some("on")),
        ("ssd", is_thin.then_some("1")),
        ("iothread", Some("1")),
    ];
    let defaults = defaults.into_iter().filter_map(|(key, value)| Some((key, value?.to_owned())));
    for (key, value) in defaults.chain(explicit_options(&disk.performance)) {
        // What the bus cannot do is left out, and then reported as a difference.
        if takes_option(has_virtio_scsi, drive, key) {
            drive.properties.set(key, Some(value).filter(|value| !value.is_empty()));
        }
    }
    drive.properties.set("serial", Some(serial(&disk.name)));
}

/// In Proxmox's terms. An empty value is an option that must be absent.
pub fn explicit_options(
    wanted: &DiskPerformance,
) -> impl Iterator<Item = (&'static str, String)> + use<> {
    let switch = |wanted: Option<bool>, on: &str| {
        wanted.map(|is_on| if is_on { on.into() } else { String::new() })
    };
    let limit = |wanted: Option<u32>| wanted.map(|limit| limit.to_string());
    let options = [
        ("cache", wanted.cache.map(|cache| cache.to_string())),
        ("aio", wanted.aio.map(|aio| aio.to_string())),
        ("discard", switch(wanted.discard, "on")),
        ("ssd", switch(wanted.ssd, "1")),
        ("iothread", switch(wanted.iothread, "1")),
        ("iops_rd", limit(wanted.read_iops)),
        ("iops_wr", limit(wanted.write_iops)),
        ("mbps_rd", limit(wanted.read_mibps)),
        ("mbps_wr", limit(wanted.write_mibps)),
    ];
    options.into_iter().filter_map(|(key, value)| Some((key, value?)))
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

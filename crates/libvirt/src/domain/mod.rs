//! Domain XML, written and read.

pub mod mark;
mod read;
mod write;

use banlieue_api::device::Bus;
use banlieue_api::identity::Identity;

pub use self::read::Definition;
pub use self::write::{Layout, domain_xml};

const AGENT_CHANNEL: &str = "org.qemu.guest_agent.0";
pub const DEFAULT_NIC_MODEL: &str = "virtio";

pub fn bus_name(bus: Bus) -> &'static str {
    match bus {
        Bus::Virtio => "virtio",
        Bus::Scsi => "scsi",
        Bus::Sata => "sata",
    }
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The name of a disk's volume. It is a stored format.
pub fn disk_file(identity: &Identity, disk: &str) -> String {
    format!("{}disk-{disk}.qcow2", identity.file_prefix())
}

/// The disk that a path is the volume of, if it is one of this machine's.
pub fn disk_of<'a>(identity: &Identity, path: &'a str) -> Option<&'a str> {
    file_name(path)
        .strip_prefix(&identity.file_prefix())?
        .strip_prefix("disk-")?
        .strip_suffix(".qcow2")
}

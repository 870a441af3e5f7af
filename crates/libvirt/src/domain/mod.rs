//! Domain XML, written and read.

pub mod amend;
pub mod cpu;
mod disk;
pub mod interface;
pub mod layers;
pub mod mark;
mod medium;
mod read;
pub mod rescue;
pub mod tuning;
mod windows;
mod write;

use banlieue_api::device::Bus;
use banlieue_api::identity::Identity;

pub use self::disk::{Drive, Source};
pub use self::mark::{AdoptedFile, DomainMark, FailoverRecord, MigrationRecord, Outcome};
pub use self::medium::{Medium, MediumKind};
pub use self::read::Definition;
pub use self::write::{
    HELPER_DEVICE, Layout, added_disk, domain_xml, helper_xml, memory_module, serial_of,
};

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

pub fn directory(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(directory, _)| directory)
}

/// Files in two directories may share a name, so whole paths are compared. Only the names that we
/// give are unique, and those also reveal a file that is reached through a link or a second mount.
pub fn is_same_file(one: &str, other: &str) -> bool {
    fn parts(path: &str) -> Vec<&str> {
        path.split('/').fold(Vec::new(), |mut parts, part| {
            match part {
                "" | "." => {}
                ".." => parts.truncate(parts.len().saturating_sub(1)),
                _ => parts.push(part),
            }
            parts
        })
    }
    file_name(one) == file_name(other) && (has_our_name(one) || parts(one) == parts(other))
}

pub fn has_our_name(path: &str) -> bool {
    file_name(path).starts_with("banlieue-")
}

/// Whether the name begins with some machine's [`Identity::file_prefix`].
pub fn is_machine_file(path: &str) -> bool {
    let hash = file_name(path).strip_prefix("banlieue-").and_then(|rest| rest.split_once('-'));
    hash.is_some_and(|(hash, _)| hash.len() == 20 && hash.bytes().all(|it| it.is_ascii_hexdigit()))
}

/// The name of a disk's volume. It is a stored format.
pub fn disk_file(identity: &Identity, disk: &str, format: &str) -> String {
    format!("{}disk-{disk}.{format}", identity.file_prefix())
}

/// How the names of the files begin that one migration makes. It is a stored format.
pub fn migration_prefix(identity: &Identity, migration_id: &str) -> String {
    format!("{}{migration_id}-", identity.file_prefix())
}

/// The disk's name, in the name of a volume that we created for any machine.
pub fn disk_named_in(file: &str) -> Option<&str> {
    let (_, rest) = file.strip_prefix("banlieue-")?.split_once("-disk-")?;
    rest.strip_suffix(".qcow2").or(rest.strip_suffix(".raw"))
}

fn disk_of<'a>(identity: &Identity, path: &'a str) -> Option<&'a str> {
    disk_named_in(Some(file_name(path)).filter(|file| file.starts_with(&identity.file_prefix()))?)
}

#[cfg(test)]
mod tests {
    use super::is_same_file;

    #[test]
    fn a_shared_name_makes_the_same_file_only_if_we_gave_it() {
        assert!(is_same_file("/a/disk.img", "/b/.././a//disk.img"));
        assert!(!is_same_file("/a/disk.img", "/b/disk.img"));
        assert!(is_same_file("/a/banlieue-1-seed.iso", "/link/banlieue-1-seed.iso"));
    }
}

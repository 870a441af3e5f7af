//! A VM's hardware, in terms that are the same for every backend. A field that is `None` is not
//! compared with the spec.

use banlieue_api::change::HotPlug;
use banlieue_api::common::{Firmware, Labels, Target};
use banlieue_api::condition::Problem;
use banlieue_api::device::DiskPerformance;
use banlieue_api::ssh_keys::KeyDigests;

use crate::{ObservedVolume, Setting};

/// The [options](disk_options) that a running VM takes.
pub const DISK_LIMITS: [&str; 4] = ["iops_rd", "iops_wr", "mbps_rd", "mbps_wr"];

/// What a running VM has now, and what a stopped one will have when it starts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hardware {
    pub cpus: u32,
    pub sockets: Option<u32>,
    pub max_cpus: Option<u32>,
    pub cpu_model: Option<String>,
    pub memory_mib: u64,
    pub max_memory_mib: Option<u64>,
    /// The features that are to be switched as the spec says, and whether each is on.
    pub switches: Vec<(&'static str, bool)>,
    pub firmware: Firmware,
    pub tpm: bool,
    pub tags: Vec<String>,
    /// The groups that filter its traffic, in order and joined by commas.
    pub security_groups: Option<String>,
    /// Only the disks that we created or adopted.
    pub disks: Vec<ObservedDisk>,
    pub volumes: Vec<ObservedVolume>,
    pub nics: Vec<ObservedNic>,
    /// Whether the guest is installed and still has the CD, which ties it to the image and its host.
    pub has_spent_installer: bool,
    /// The image of the rescue CD that the VM has, spelt as the machine does.
    pub rescue: Option<String>,
    pub ssh_keys: GuestKeys,
    /// Backends leave this out, since it comes from the mark.
    pub first_ssh_keys: KeyDigests,
    /// This comes from the mark too.
    pub migrated_nic_models: std::collections::BTreeMap<String, banlieue_api::device::NicModel>,
    /// The fields that only this backend has, which it compares itself, whether or not they differ.
    pub settings: Vec<Setting>,
    pub hot_plug: HotPlug,
    /// What keeps the VM from migrating while it runs, such as a device of the host.
    pub bound_to_host: Option<String>,
    pub host_devices: Vec<String>,
    /// The guest's, such as `6.1.0-18-cloud-amd64`, on a backend whose disks have no [`ObservedDisk::bus`].
    pub kernel: Option<String>,
    /// If it is not the [`crate::ObservedVm::hardware_uuid`].
    pub smbios_uuid: Option<String>,
    /// Whether it starts with its host. It need be read only for a machine that has a `migration`.
    pub autostarts: bool,
    /// Whether another host may start it from its definition on shared storage.
    pub can_fail_over: bool,
    /// Whether that copy of the definition has to be written or deleted, or the mark still names a migration that was given up.
    pub needs_saving: bool,
    pub high_availability: SafeguardCheck,
    pub firewall: SafeguardCheck,
}

/// What is known of the SSH keys that we have put in a guest.
#[derive(Clone, Debug, PartialEq)]
pub enum GuestKeys {
    /// With their digest, as the guest's agent lists them.
    Seen(String),
    /// The agent could change them, and does not answer now.
    Unseen,
    /// They cannot be changed from outside. With advice.
    Fixed(&'static str),
}

impl Default for GuestKeys {
    fn default() -> Self {
        Self::Fixed(
            "this backend gives a guest its keys only at the first boot; change them in the guest",
        )
    }
}

/// Whether a safeguard will work once the VM matches its spec, with a remark. `None` if the spec
/// does not ask for it.
pub type SafeguardCheck = Option<Result<String, Problem>>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ObservedDisk {
    pub name: String,
    pub bytes: Option<u64>,
    pub storage: Option<Target>,
    /// As a VMClass spells it.
    pub bus: Option<String>,
    /// Spelt as [`disk_options`] does. Other keys are ignored.
    pub options: Option<Labels>,
    /// The options that its bus cannot have.
    pub unsupported_options: Vec<&'static str>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ObservedNic {
    /// In lower case.
    pub mac_address: String,
    pub network: Target,
    pub mtu: Option<u32>,
    /// As a VMClass spells it.
    pub model: Option<String>,
    /// Spelt as [`trunk_list`] does.
    pub trunks: Option<String>,
}

/// The options that the spec sets, under the names that `status.pendingChanges` uses. An empty value
/// is an option that must be off.
pub fn disk_options(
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

pub fn trunk_list(trunks: &[u32]) -> String {
    trunks.iter().map(u32::to_string).collect::<Vec<_>>().join(";")
}

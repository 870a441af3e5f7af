//! What a backend sees, in terms that are the same for all.

use std::net::IpAddr;

use banlieue_api::blueprint::Machine;
use banlieue_api::common::{Firmware, Target};
use banlieue_api::identity::Identity;

use crate::Backend;

/// What we write on a VM to say whose it is.
#[derive(Clone, Debug, PartialEq)]
pub struct Mark {
    pub identity: Identity,
    /// The VM that the mark was written on. A clone has the mark but another UUID.
    pub hardware_uuid: String,
    /// False while creation is under way. Such a VM has never run, and may be made anew.
    pub finished: bool,
    /// A fingerprint of what only a first boot takes in.
    pub origin: String,
}

impl Mark {
    pub fn is_on(&self, hardware_uuid: &str) -> bool {
        self.hardware_uuid.eq_ignore_ascii_case(hardware_uuid)
    }
}

pub struct Observation<B: Backend> {
    pub vms: Vec<Vm<B>>,
    /// A task or a locked stub that may yet become, or remove, the subject's VM.
    pub in_flight: Option<String>,
}

pub struct Vm<B: Backend> {
    pub handle: B::Handle,
    /// What the backend calls the VM now.
    pub name: String,
    pub hardware_uuid: String,
    pub provider_id: String,
    pub failure_domain: String,
    pub mark: Mark,
    pub state: RunState,
    pub hardware: Hardware,
    pub guest: Guest,
    pub details: <B::Machine as Machine>::Details,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RunState {
    Running,
    Off,
    Suspended,
    /// Stopped by the hypervisor for this cause, and can go on once that is mended.
    Stalled(String),
    /// Only cutting the power helps.
    Crashed,
    /// In the middle of someone else's operation, which must not be disturbed.
    Busy(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hardware {
    pub cpus: u32,
    pub memory_mib: u64,
    pub firmware: Firmware,
    pub tpm: bool,
    /// Only the disks that we made.
    pub disks: Vec<ObservedDisk>,
    pub nics: Vec<ObservedNic>,
    /// Differences from the spec in fields that only this backend has, one phrase each.
    pub other_differences: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ObservedDisk {
    pub name: String,
    pub bytes: Option<u64>,
    pub storage: Option<Target>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ObservedNic {
    /// In lower case.
    pub mac_address: String,
    pub network: Target,
    pub mtu: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Guest {
    pub agent_answers: bool,
    /// Each with its interface's MAC address in lower case. Unfiltered and in any order.
    pub addresses: Vec<(String, IpAddr)>,
}

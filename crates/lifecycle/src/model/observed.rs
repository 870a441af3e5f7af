//! What a backend sees, in terms that are the same for all.

use serde::{Deserialize, Serialize};
use std::net::IpAddr;

use banlieue_api::blueprint::Nic;
use banlieue_api::common::Labels;
use banlieue_api::identity::Identity;
use banlieue_api::snapshot::Consistency;

use crate::{BackendError, Hardware, failure};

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
    /// The addresses that an adopted VM came with, by interface.
    pub mac_addresses: Labels,
    pub state: MarkState,
}

/// The part of a mark that changes during a VM's life. It is a stored format. Going back to a
/// snapshot, and migrating, must leave it as it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MarkState {
    /// The cluster that holds the VM. A mark of format 1 names none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub installation: Option<String>,
    /// A hash of the name of each restore that has run, the oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub restores: Vec<String>,
    /// Unset if the VM was given no Secret, or was made before such data was removed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user_data: Option<UserDataState>,
}

/// Whether user data from a Secret is still on the backend.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum UserDataState {
    Present,
    Removed,
}

impl Mark {
    pub fn is_on(&self, hardware_uuid: &str) -> bool {
        self.hardware_uuid.eq_ignore_ascii_case(hardware_uuid)
    }

    /// The MAC address that `nic` should have on this VM.
    pub fn mac_of(&self, nic: &Nic) -> String {
        let wanted = nic.mac_address.clone().unwrap_or_default();
        let adopted = self
            .mac_addresses
            .get(&nic.name)
            .filter(|_| wanted == self.identity.mac_address(&nic.name));
        adopted.cloned().unwrap_or(wanted)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ObservedVm {
    /// What the backend calls the VM now.
    pub name: String,
    pub hardware_uuid: String,
    pub provider_id: String,
    pub failure_domain: String,
    pub mark: Mark,
    pub state: RunState,
    /// Whether the VM is off because its guest shut down. False after a crash, a power cut, or
    /// whenever the backend does not know.
    pub was_shut_down_by_guest: bool,
    /// Whether the VM is off for a cause that the backend has forgotten. Someone may have migrated it
    /// to another Provider, and left this definition behind.
    pub may_have_left: bool,
    pub hardware: Hardware,
    pub guest: Guest,
    /// The backend's watch has yet to show the VM, and so would not tell of its end.
    pub is_unannounced: bool,
}

impl ObservedVm {
    /// The best that a snapshot taken now can be.
    pub fn consistency(&self) -> Consistency {
        match self.state {
            RunState::Off => Consistency::Stopped,
            RunState::Running if self.guest.agent_answers => Consistency::Frozen,
            _ => Consistency::Crash,
        }
    }

    /// For just before a snapshot, with the power state read again: one that is called `Stopped`
    /// must be so.
    pub fn confirm_consistency(&self, is_off_now: bool) -> Result<Consistency, BackendError> {
        match self.consistency() {
            Consistency::Stopped if !is_off_now => {
                Err(failure!(Busy, "the VM has just been started"))
            }
            consistency => Ok(consistency),
        }
    }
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
pub struct Guest {
    pub agent_answers: bool,
    /// Looked for only while the subject awaits it.
    pub has_marker: bool,
    /// Looked for only while the subject names a proof.
    pub has_read_user_data: bool,
    /// Each with its interface's MAC address in lower case. Unfiltered and in any order.
    pub addresses: Vec<(String, IpAddr)>,
}

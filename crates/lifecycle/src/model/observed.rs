//! What a backend sees, in terms that are the same for all.

use std::net::IpAddr;

use banlieue_api::snapshot::Consistency;

use crate::{BackendError, Hardware, Mark, failure};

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
    /// Stopped by the hypervisor for this cause, and can go on once that is fixed.
    Stalled(String),
    /// Only cutting the power helps.
    Crashed,
    /// In the middle of someone else's operation, which must not be disturbed.
    Busy(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Guest {
    pub agent_answers: bool,
    /// Looked for only while the machine awaits it.
    pub has_marker: bool,
    /// Looked for only while the machine names a proof.
    pub has_read_user_data: bool,
    /// Each with its interface's MAC address in lower case. Unfiltered and in any order.
    pub addresses: Vec<(String, IpAddr)>,
}

//! A volume as a machine wants it, and as a backend sees it.

use banlieue_api::common::Target;

use crate::{BackendError, failure};

/// A volume that a machine holds and wants.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Volume {
    pub name: String,
    /// Its mark on the backend.
    pub tag: String,
    pub size_gib: u32,
    pub storage: Target,
    pub backend_ref: String,
    pub serial: Option<String>,
    /// If so, it may hold data, and is never made again.
    pub has_existed: bool,
}

impl Volume {
    /// For a volume that has existed and is not found.
    pub fn lost(&self) -> BackendError {
        failure!(
            MissingReference,
            "the disk of volume {} ({}) is no longer on its backend, and is not created again empty; restore it there, or delete the VMVolume and apply it again",
            self.name,
            self.backend_ref
        )
    }
}

/// A volume that a VM has in any part.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ObservedVolume {
    pub tag: String,
    /// False halfway through attaching or detaching.
    pub is_attached: bool,
    pub bytes: Option<u64>,
    pub backend_ref: Option<String>,
    pub serial: Option<String>,
}

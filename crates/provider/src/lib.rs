//! The `provider` role. Identity, finalizers, retries, conditions and power exist once, here; a
//! [`Backend`] supplies only what differs between hypervisors.

mod access;
mod backend;
mod backup;
pub mod console;
mod context;
mod copies;
mod fencing;
mod findings;
mod guest;
mod image;
mod installation;
mod leftovers;
mod machine;
mod meter;
mod migration;
mod pace;
mod peers;
mod provider;
mod scope;
mod settings;
mod storage_selector;
mod sweep;
pub mod tls;
mod trust;
mod usage;
mod vm;
mod volume;
mod wiring;
pub mod xml;

pub use crate::migration::source::SourceBackend;
pub use access::Access;
pub use backend::*;
pub use banlieue_lifecycle::custody::Custody;
pub use banlieue_lifecycle::model::*;
pub use banlieue_lifecycle::plan::{
    ApplyMode, Edit, HIGH_AVAILABILITY, SECURITY_GROUPS, Setting, target_text,
};
pub use banlieue_lifecycle::{bail, failure};
pub use findings::{Findings, target_of};
pub use guest::{EMPTY_IGNITION, GuestData, IGNITION_FILE, SEED_FILE, ignition_cd, is_guest_data};
pub use image::{
    Format, ImageFile, ImageRevision, ImageStore, ImportRequest, SnapshotOf, attach_stream,
    import_built,
};
pub use meter::{Usage, rates};
pub use pace::{RetryPause, TASK_PATIENCE, task_poll};
pub use scope::{MachineScope, quoted};
pub use storage_selector::{StorageFacts, StorageSelector};
pub use usage::Resident;
pub use vm::{Observation, Vm};
pub use wiring::{run, serve};

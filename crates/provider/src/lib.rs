//! The `provider` role. Identity, finalizers, retries, conditions and power exist once, here; a
//! [`Backend`] supplies only what differs between hypervisors.

mod access;
mod backend;
mod context;
mod error;
mod findings;
mod guest;
mod image;
mod installation;
mod leftovers;
mod machine;
mod observed;
mod pace;
mod plan;
mod provider;
mod settings;
mod snapshots;
mod storage_selector;
mod subject;
mod survey;
mod sweep;
pub mod tls;
mod usage;
mod volume;
mod wiring;
pub mod xml;

pub use access::Access;
pub use backend::{
    Backend, Destination, Discovery, Holder, Journey, News, Notify, PowerAction, Progress,
};
pub use error::{BackendError, ErrorKind, best_effort, check_reserve, check_room, unless_gone};
pub use findings::{Findings, target_of};
pub use guest::{GuestData, IGNITION_FILE, SEED_FILE, ignition_cd, is_guest_data};
pub use image::{Edition, Format, ImageFile, ImageStore, Order, import_built};
pub use observed::{
    Guest, Hardware, Mark, MarkState, Observation, ObservedDisk, ObservedNic, RunState,
    UserDataState, Verdict, Vm,
};
pub use pace::task_poll;
pub use plan::{Edit, HIGH_AVAILABILITY, Remedy, SECURITY_GROUPS, Setting, foresee, target_text};
pub use snapshots::{ObservedSnapshot, SnapshotObstacle, Snapshots, refuse_with_snapshots};
pub use storage_selector::{StorageFacts, StorageSelector};
pub use subject::Subject;
pub use survey::{FoundDisk, FoundNic, FoundVm, Offer, Survey, Template};
pub use usage::Resident;
pub use volume::mark::{MarkedVolume, VolumeMark};
pub use volume::{ObservedVolume, Volume, VolumeStore};
pub use wiring::serve;

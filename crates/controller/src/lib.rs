//! The `controller` role: places VirtualMachines, keeps their machines and mirrors their status.
//! It never talks to a backend and never reads credentials.

mod claims;
mod cluster_api;
mod concerns;
mod context;
mod drain;
mod image;
mod in_use;
mod liveness;
mod machines;
mod metrics;
mod overtaken;
mod placements;
mod pools;
mod preview;
mod release;
mod sources;
mod targets;
mod unattended;
mod vm;
mod wiring;

pub use machines::MachineView;
pub use preview::{Objects, Preview, Previewer};
pub use vm::foresee::Foresight;
pub use vm::resolve::{check_image, check_overrides};
pub use wiring::Controller;

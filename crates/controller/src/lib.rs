//! The `controller` role: places VirtualMachines, keeps their machines and mirrors their status.
//! It never talks to a backend and never reads credentials.

mod abandoned;
mod affected_by;
mod backups;
mod cache_check;
mod cascade;
mod claimant;
mod claims;
mod cluster_api;
mod context;
mod controller;
mod drain;
mod finalizer_race;
mod image;
mod in_use;
mod liveness;
mod machines;
mod metrics;
mod migrations;
mod placements;
mod pools;
mod preview;
mod quotas;
mod release;
mod schedules;
mod services;
mod sets;
mod sources;
mod tenant_secrets;
mod tenants;
mod unattended;
mod vm;
mod volume_sources;
mod wiring;

pub use banlieue_lifecycle::schedule::Timetable;
pub use banlieue_lifecycle::vm::resolve::{check_image, check_overrides, check_rescue_image};
pub use banlieue_lifecycle::vm::{DryRun, Foresight, MachineView};
pub use controller::Controller;
pub use preview::{Objects, Preview, Previewer};

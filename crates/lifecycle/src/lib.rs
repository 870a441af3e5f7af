//! Decides what to do next for a VirtualMachine or a machine. Nothing here does I/O or reads a
//! clock: each decision is a function of a spec, a record, an observation and the time.

pub mod backup;
pub mod custody;
pub mod fencing;
#[cfg(test)]
mod fixtures;
pub mod machine;
pub mod model;
pub mod plan;
pub mod schedule;
pub mod set;
pub mod vm;
pub mod volume;

pub use model::*;
pub use plan::{ApplyMode, Edit, HIGH_AVAILABILITY, SECURITY_GROUPS, Setting};

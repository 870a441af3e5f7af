//! Runs the real controller and provider in one thread, on a simulated clock, against an in-memory
//! API server and a hypervisor whose disks have content. A seed replays exactly.
//!
//! [`Simulation`] is for tests that script their own steps. [`scenario`] makes random histories, and
//! checks the promises in them.

mod cluster;
mod faults;
pub mod hypervisor;
pub mod kubernetes;
mod process;
pub mod scenario;
mod watchdog;
mod world;

pub use cluster::{Cluster, Watch};
pub use faults::Loss;
pub use hypervisor::Site;
pub use process::Process;
pub use world::Simulation;

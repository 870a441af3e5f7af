//! The `operator` role: runs each Provider's pods, with rights to that Provider alone.

mod class;
mod context;
mod holds;
mod managed;
mod manifests;
mod provider;
mod wiring;

pub use context::Settings;
pub use wiring::run;

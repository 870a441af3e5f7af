//! The `operator` role: runs each Provider's pods, with access to that Provider alone.

mod class;
mod context;
mod credentials;
mod managed;
mod manifests;
mod provider;
mod wiring;

pub use context::Settings;
pub use wiring::run;

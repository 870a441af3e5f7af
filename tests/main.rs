//! The end-to-end tests: the real binary, a real API server and real hypervisors. `make e2e` runs
//! them inside the lab. What a backend did is judged with its own tools, never from our status.

mod admission;
#[macro_use]
mod conformance;
mod controller;
mod helm;
mod libvirt;
mod operator;
mod policies;
mod rig;
mod roles;

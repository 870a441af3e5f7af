//! The libvirt backend: a client of libvirt's RPC protocol, and the [`Libvirt`] backend on it.

mod backend;
mod create;
mod destroy;
mod discover;
mod domain;
mod host;
mod inventory;
mod observe;
mod rpc;
mod session;
mod storage;
mod transport;
mod xml;

pub use backend::Libvirt;

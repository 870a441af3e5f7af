//! The libvirt backend: a client of libvirt's RPC protocol, and the [`Libvirt`] backend on it.

mod adopt;
mod backend;
mod base_image;
mod clone;
mod console;
mod create;
mod dependants;
mod destroy;
mod discover;
mod disk_edit;
mod disk_stream;
mod disks;
mod domain;
mod edit;
mod failover;
mod folder;
mod follow;
mod group;
mod hardware;
mod host;
mod host_disks;
mod image;
mod inventory;
mod leftovers;
mod listing;
mod migration;
mod network;
mod new_disk;
mod observe;
mod own_vm;
mod pool;
mod reserve;
mod rpc;
mod serial_log;
mod session;
mod shared;
mod snapshot;
mod snapshot_files;
mod splice;
mod ssh_keys;
mod storage;
mod survey;
mod transport;
mod usage;
mod user_data;
mod volume;
mod xml;

pub use backend::Libvirt;

use banlieue_provider::Result;

type MachineScope<'a> = banlieue_provider::MachineScope<'a, Libvirt>;

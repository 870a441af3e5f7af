//! The resource types, and every name that roles agree on. Nothing here does I/O.

#![allow(
    clippy::duplicated_attributes,
    reason = "it takes two printer columns of one type for a repeat"
)]

pub mod availability;
pub mod backends;
pub mod backup;
pub mod backup_location;
pub mod binding;
pub mod blueprint;
pub mod change;
pub mod class;
pub mod cluster_api;
pub mod cold_migration;
pub mod common;
pub mod condition;
pub mod crd;
pub mod device;
pub mod env;
pub mod hooks;
pub mod identity;
pub mod image;
pub mod infrastructure;
pub mod migration;
pub mod moving;
pub mod names;
pub mod objects;
pub mod ownership;
pub mod placeholders;
pub mod pool;
pub mod provider;
pub mod provider_class;
pub mod quota;
pub mod record;
pub mod reference;
pub mod restore_point;
pub mod schedule;
mod schema;
pub mod selector;
pub mod session;
pub mod set;
pub mod sizing;
pub mod snapshot;
pub mod source;
pub mod ssh_keys;
pub mod stored;
pub mod user_data;
pub mod vm;
pub mod vm_claim;
pub mod volume;

//! `make bench`.

mod audit;
mod backups;
mod bare_client;
mod claims;
mod console;
mod controller;
mod copies;
mod failover;
mod fleet;
mod import;
mod libvirt;
mod migration;
mod proxmox;
mod scheduler;
mod tenants;
mod vsphere;

use std::path::Path;

use anyhow::{Result, ensure};

/// Runs the benchmarks whose names have `word` in them.
pub fn run(binary: &Path, word: &str) -> Result<()> {
    let all = [
        ("scheduler", scheduler::run as fn(_) -> _),
        ("controller", controller::run),
        ("tenants", tenants::run),
        ("claims", claims::run),
        ("import", import::run),
        ("libvirt", libvirt::run),
        ("console", console::run),
        ("copies", |binary| copies::run(binary, false)),
        ("backups", |binary| copies::run(binary, true)),
        ("migration", migration::run),
        ("failover", failover::run),
        ("proxmox", proxmox::run),
        ("vsphere", vsphere::run),
    ];
    let picked: Vec<_> = all.into_iter().filter(|(name, _)| name.contains(word)).collect();
    ensure!(!picked.is_empty(), "there is no benchmark {word}");
    picked.into_iter().try_for_each(|(name, run)| {
        println!("== {name}");
        run(binary.into())
    })
}

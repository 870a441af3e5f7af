//! The kinds of `infrastructure.banlieue.io`, shaped to the Cluster API v1beta2 contract.

pub mod libvirt;
pub mod machine;
pub mod proxmox;
pub mod vsphere;
pub mod vsphere_cluster;

use crate::common::Target;
use crate::condition::{Problem, Reason};

fn only_entry(target: &Target) -> Option<(&str, &str)> {
    let (key, value) = target.first_key_value().filter(|_| target.len() == 1)?;
    Some((key, value))
}

fn bad_target(target: &Target, expected: &str) -> Problem {
    Problem::new(
        Reason::CapabilitiesIncomplete,
        format!("the target {target:?} should be {expected}"),
    )
}

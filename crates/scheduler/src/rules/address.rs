//! No two VMs have one address on one network class.

use banlieue_api::condition::{Problem, Reason};

use crate::{ClusterState, Request, Unschedulable, Wait};

pub fn check(request: &Request<'_>, cluster_state: &ClusterState) -> Result<(), Unschedulable> {
    for held in &request.vm_info.addresses {
        if let Some(holder) = cluster_state.ledger.holder_of(held) {
            let (class, address) = held;
            let message = format!(
                "VM {holder} has the address {address} on network class {class}; choose another in networkOverrides"
            );
            let problem = Problem::new(Reason::DuplicateAddress, message);
            return Err(Unschedulable { problem, wait: Wait::new(request.vm_info) });
        }
    }
    Ok(())
}

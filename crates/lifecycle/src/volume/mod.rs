//! A volume's conditions, and what is done for one that no machine holds.

pub mod detached;

use banlieue_api::condition::ConditionType::{Attached, Ready, Synced};
use banlieue_api::condition::{Conditions, Problem, Reason};
use banlieue_api::objects::is_deleting;
use banlieue_api::record::Recorded;
use banlieue_api::volume::{VMVolume, await_first_vm};

/// `obstacle` is what stands in the way of creating, attaching, growing, detaching or deleting it.
pub fn conditions(volume: &VMVolume, is_attached: bool, obstacle: Option<Problem>) -> Conditions {
    let mut conditions = volume.report().map(|it| it.conditions.clone()).unwrap_or_default();
    let record = volume.record().unwrap_or_default();
    let obstacle_or =
        |reason, message: &str| obstacle.clone().unwrap_or_else(|| Problem::new(reason, message));
    let unready = match (&record.holder, record.size_gib) {
        (Some(holder), _) if is_deleting(volume) => {
            let message = format!(
                "waiting until it is detached from the VM {}; take it out of that VM's volumes",
                holder.name
            );
            Some(obstacle_or(Reason::Deleting, &message))
        }
        _ if is_deleting(volume) => {
            Some(obstacle_or(Reason::Deleting, "the disk is being removed"))
        }
        (Some(_), None) => Some(obstacle_or(Reason::Provisioning, "the disk is being created")),
        (None, None) => obstacle.clone(),
        // A disk that exists is ready, unless it is lost or is not ours to use.
        (_, Some(_)) => obstacle.clone().filter(|obstacle| {
            matches!(obstacle.reason, Reason::BackendRefMissing | Reason::HeldByAnotherCluster)
        }),
    };
    match (&unready, record.size_gib) {
        (None, None) => await_first_vm(&mut conditions),
        _ => conditions.set_from(Ready, unready.as_ref()),
    }

    match record.holder.map(|holder| holder.name) {
        Some(vm) if is_attached => {
            conditions.set_true(Attached, Reason::Reconciled, &format!("to the VM {vm}"));
        }
        Some(vm) => {
            let message = format!("waiting for the VM {vm}");
            conditions.set_false(Attached, &obstacle_or(Reason::Pending, &message));
        }
        None => conditions.set_false(Attached, &obstacle_or(Reason::Detached, "")),
    }

    let wanted = volume.spec.size_gib;
    let too_small = record.size_gib.filter(|size| *size < wanted).map(|size| {
        let message = format!(
            "it has {size} of {wanted} GiB, and grows while it is attached and its storage has room"
        );
        obstacle_or(Reason::ChangesPending, &message)
    });
    conditions.set_from(Synced, too_small.or(obstacle).as_ref());
    conditions
}

//! A volume's conditions. Pure.

use banlieue_api::condition::ConditionType::{Attached, Ready, Synced};
use banlieue_api::condition::{Conditions, Problem, Reason};
use banlieue_api::record::Recorded;
use banlieue_api::volume::{VMVolume, await_first_vm};
use banlieue_runtime::objects::is_deleting;

/// `trouble` is what stands in the way of making, attaching, growing, detaching or removing it.
pub fn judge(
    volume: &VMVolume,
    is_attached: bool,
    trouble: Option<Problem>,
) -> impl FnOnce(&mut Conditions) + use<> {
    let (record, wanted, is_deleting) =
        (volume.record().unwrap_or_default(), volume.spec.size_gib, is_deleting(volume));
    move |conditions| {
        let or_trouble = |reason, message: String| {
            trouble.clone().unwrap_or_else(|| Problem::new(reason, message))
        };
        let unready = match (&record.holder, record.size_gib) {
            (Some(holder), _) if is_deleting => {
                let message = format!(
                    "waiting until it is detached from the VM {}; take it out of that VM's volumes",
                    holder.name
                );
                Some(or_trouble(Reason::Deleting, message))
            }
            _ if is_deleting => {
                Some(or_trouble(Reason::Deleting, "the disk is being removed".into()))
            }
            (Some(_), None) => {
                Some(or_trouble(Reason::Provisioning, "the disk is being made".into()))
            }
            (None, None) => trouble.clone(),
            (_, Some(_)) => trouble.clone().filter(|trouble| {
                matches!(trouble.reason, Reason::BackendRefMissing | Reason::HeldByAnotherCluster)
            }),
        };
        match (&unready, record.size_gib) {
            (None, None) => await_first_vm(conditions),
            _ => conditions.judge(Ready, unready.as_ref()),
        }

        match &record.holder {
            Some(holder) if is_attached => conditions.affirm(
                Attached,
                Reason::Reconciled,
                &format!("to the VM {}", holder.name),
            ),
            Some(holder) => conditions.deny(
                Attached,
                &or_trouble(Reason::Pending, format!("waiting for the VM {}", holder.name)),
            ),
            None => conditions.deny(Attached, &or_trouble(Reason::Detached, String::new())),
        }

        let outgrown = record.size_gib.filter(|size| *size < wanted).map(|size| {
            let message = format!("it has {size} of {wanted} GiB, and grows while it is attached and its storage has room");
            or_trouble(Reason::ChangesPending, message)
        });
        conditions.judge(Synced, outgrown.or(trouble).as_ref());
    }
}

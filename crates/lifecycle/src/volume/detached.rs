//! Decides for a volume that no machine holds: frees one whose holder has gone, and removes the disk
//! of one that is deleted.

use banlieue_api::change::DeletionPolicy;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::objects::is_deleting;
use banlieue_api::volume::{VMVolume, VolumeRecord};

use crate::custody::Custody;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// It has no holder, and is not being deleted.
    Free,
    /// The machine that its record names no longer exists.
    HolderGone,
    Deleting,
    /// It is being deleted, and its disk is to stay.
    Retaining,
}

/// They are taken in order, and the first that fails ends the reconcile.
#[derive(Debug, PartialEq)]
pub enum Step {
    /// Writes the record and the finalizer, if something differs.
    Update(VolumeRecord),
    /// The same, even if nothing differs, which proves that no machine has taken the volume meanwhile.
    Record(VolumeRecord),
    WriteMark,
    RemoveStaging,
    RemoveDisk,
    RemoveMark,
}

impl Phase {
    pub fn of(volume: &VMVolume, record: &VolumeRecord) -> Self {
        let is_retained = volume.spec.deletion_policy == Some(DeletionPolicy::Retain);
        match record.holder {
            _ if is_deleting(volume) && is_retained => Self::Retaining,
            _ if is_deleting(volume) => Self::Deleting,
            Some(_) => Self::HolderGone,
            None => Self::Free,
        }
    }
}

/// `user` is a VM of anyone's that has the disk. An error says what the volume waits for.
pub fn decide(
    phase: Phase,
    record: &VolumeRecord,
    custody: Custody,
    user: Option<String>,
) -> Result<Vec<Step>, Problem> {
    let freed = VolumeRecord { holder: None, ..record.clone() };
    let mark = (custody == Custody::ToTake && record.size_gib.is_some()).then_some(Step::WriteMark);
    match (phase, custody, user) {
        (Phase::Retaining, Custody::Ours | Custody::ToTake, None) if record.size_gib.is_none() => {
            Ok(vec![Step::RemoveStaging])
        }
        // These two remove only the object.
        (Phase::Retaining, ..) | (Phase::Deleting, Custody::Foreign(_), _) => Ok(Vec::new()),
        (_, Custody::Foreign(problem), _) => Err(problem),
        (Phase::Free, ..) => Ok([Step::Update(freed)].into_iter().chain(mark).collect()),
        (.., Some(user)) => {
            let message = format!(
                "the VM {user} has the disk, and no machine of ours; adopt that VM, or detach the disk on its backend"
            );
            Err(Problem::new(Reason::VolumeInUse, message))
        }
        (Phase::HolderGone, ..) => Ok([Step::Record(freed)].into_iter().chain(mark).collect()),
        // On some backends the mark proves that we removed the disk, so it stays until the record says so.
        (Phase::Deleting, ..) => Ok(vec![
            Step::Record(freed.clone()),
            Step::RemoveDisk,
            Step::Record(VolumeRecord { size_gib: None, ..freed }),
            Step::RemoveMark,
        ]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_is_removed_only_by_a_deletion_in_its_own_cluster_while_no_vm_has_it() {
        let foreign = || Custody::Foreign(Problem::new(Reason::HeldByAnotherCluster, ""));
        let removes = |phase, custody, user: Option<&str>| {
            decide(phase, &VolumeRecord::default(), custody, user.map(Into::into))
                .is_ok_and(|steps| steps.contains(&Step::RemoveDisk))
        };
        assert!(removes(Phase::Deleting, Custody::Ours, None));
        assert!(!removes(Phase::Deleting, Custody::Ours, Some("other")));
        assert!(!removes(Phase::Deleting, foreign(), None));
        for phase in [Phase::Free, Phase::HolderGone, Phase::Retaining] {
            assert!(!removes(phase, Custody::Ours, None), "{phase:?}");
        }
    }
}

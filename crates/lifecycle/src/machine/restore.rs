//! Puts a VM back to a snapshot, once.
//!
//! From when a restore's record is written until it is completed, the VM is not started. So going
//! back a second time, after a crash in between, loses nothing.

use std::ops::ControlFlow::Continue;

use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::tag;
use banlieue_api::infrastructure::machine::MachineState;
use banlieue_api::objects::is_deleting;
use banlieue_api::record::Recorded;
use banlieue_api::snapshot::{RestoreRecord, Task, VirtualMachineRestore};
use kube::ResourceExt;

use super::decision::{
    Action, DONE, Flow, ObjectWrite, Outcome, Step, Write, or_fail, stop, unless_outage,
};
use super::snapshot::{self, RETRY, VM_IS_BUSY, permanent_failure};
use super::{State, edit};
use crate::{MarkState, SnapshotObstacle};

/// How many restores a VM's mark remembers. Proxmox keeps the mark in a description of at most 8 KiB.
const REMEMBERED: usize = 200;

/// Whether a restore that has no record may begin.
enum Preflight {
    /// With the backend's name for the snapshot.
    Passed(String),
    Waiting(Problem),
    /// With the cause. It is never tried again.
    Refused(String),
}

pub(super) fn is_restoring_to(state: &State, backend_name: &str) -> bool {
    let mut records = state.restores.iter().filter_map(Recorded::record);
    records.any(|record| !record.is_over() && record.task.backend_name == backend_name)
}

/// Continues only if no restore is under way.
pub(super) fn run(state: &mut State) -> Flow {
    state.for_each(|state| &state.restores, run_one)?;
    state.restores.retain(|restore| !is_deleting(restore));
    DONE
}

fn run_one(state: &mut State, restore: &VirtualMachineRestore) -> Flow {
    let write = |write| Write::Restore(restore.name_any(), write);
    let mut record = match restore.record() {
        Some(record) => record,
        None if is_deleting(restore) => return DONE,
        None => {
            let id = state.new_identity(restore).id;
            let mut task =
                Task { id, machine_id: state.spec.identity.id.clone(), ..Task::default() };
            match preflight(state, restore)? {
                Preflight::Passed(backend_name) => task.backend_name = backend_name,
                Preflight::Refused(cause) => task.failure = Some(cause),
                Preflight::Waiting(problem) => {
                    return Continue(vec![write(ObjectWrite::Ready(Some(problem)))]);
                }
            }
            RestoreRecord { task, restored_at: None }
        }
    };
    if !record.is_over() && state.vm().is_none() {
        record.task.failure = Some("the VM is no longer on its backend".into());
    }
    let ends_now = !record.is_over();
    let mut events = Vec::new();
    if ends_now && has_run(state, restore) {
        // The record is from a backup that was taken while the restore ran, or its last write was lost.
        record.restored_at = Some(state.time());
    } else if ends_now {
        events = revert(state, restore, &mut record)?;
    }
    if record.restored_at.is_some() && (ends_now || can_remember_late(state, restore)) {
        // Git applies a deleted object again, and a rebuilt cluster has no record at all. So the VM
        // itself remembers the name, before it is started again.
        let name = tag(&restore.name_any());
        or_fail(state.write_mark(events, |MarkState { restores, .. }| {
            restores.retain(|other| *other != name);
            restores.push(name);
            restores.drain(..restores.len().saturating_sub(REMEMBERED));
        })?)?;
    }
    let failure = record.task.failure.as_ref().map(|failure| {
        Problem::new(Reason::RestoreFailed, format!("{failure}; it is not tried again"))
    });
    let writes = vec![write(ObjectWrite::Complete(record)), write(ObjectWrite::Ready(failure))];
    if ends_now { state.observe_again(writes) } else { Continue(writes) }
}

fn has_run(state: &State, restore: &VirtualMachineRestore) -> bool {
    state.vm().is_some_and(|vm| vm.mark.state.restores.contains(&tag(&restore.name_any())))
}

/// For a restore that ran before marks remembered restores. It must not push a later one out.
fn can_remember_late(state: &State, restore: &VirtualMachineRestore) -> bool {
    let has_room = state.vm().is_some_and(|vm| vm.mark.state.restores.len() < REMEMBERED);
    has_room && !has_run(state, restore) && !state.is_busy()
}

fn preflight(state: &mut State, restore: &VirtualMachineRestore) -> Flow<Preflight> {
    let name = &restore.spec.snapshot_ref.name;
    let waiting = |why: &str| {
        let message = format!("VirtualMachineSnapshot {name} {why}");
        Continue(Preflight::Waiting(Problem::new(Reason::WaitingForSnapshot, message)))
    };
    let refused = |why: &str| {
        let cause = format!("VirtualMachineSnapshot {name} {why}, so nothing was done");
        Continue(Preflight::Refused(cause))
    };
    if has_run(state, restore) {
        let cause = "a restore of this name has already run on this VM, so nothing was done; another restore needs another name";
        return Continue(Preflight::Refused(cause.into()));
    }
    let Some(own) = state.snapshots.iter().find(|it| it.name_any() == *name) else {
        return match state.environment.snapshots.iter().find(|it| it.name_any() == *name) {
            Some(other) if !snapshot::is_own_task(&state.spec, &**other) => {
                refused("is not of this VM")
            }
            _ => waiting("does not exist"),
        };
    };
    let backend_name = match own.record() {
        _ if is_deleting(own) => return refused("is being deleted"),
        Some(record) if record.task.failure.is_some() => return refused("has failed"),
        Some(record) if record.taken_at.is_some() => record.task.backend_name,
        _ => return waiting("has yet to be taken"),
    };
    let listed = unless_outage(snapshot::list(state)?)?;
    let Some(listed) = listed.filter(|_| !state.wants_migration() && !state.is_busy()) else {
        state.recheck_within(RETRY);
        return Continue(Preflight::Waiting(Problem::new(Reason::BackendBusy, VM_IS_BUSY)));
    };
    // A disk that someone has added since would be dropped, or go back too.
    if snapshot::is_steady(state)
        && let Some(SnapshotObstacle::Lasting(cause)) = or_fail(snapshot::obstacle(state)?)?
    {
        return Continue(Preflight::Refused(format!("{cause}; nothing was done")));
    }
    let Some(found) = listed.iter().find(|it| it.name == backend_name && it.is_whole) else {
        return refused("is no longer on the backend");
    };
    match &found.obstacle {
        Some(obstacle) => refused(&snapshot::with_object_names(state, obstacle)),
        None => Continue(Preflight::Passed(backend_name)),
    }
}

/// Continues, with its Events, only once `record` is over.
fn revert(state: &mut State, restore: &VirtualMachineRestore, record: &mut RestoreRecord) -> Flow {
    let write = |write| Write::Restore(restore.name_any(), write);
    let name = &restore.spec.snapshot_ref.name;
    let under_way =
        Problem::new(Reason::Restoring, format!("the VM is being put back to snapshot {name}"));
    // It is written every time: that also proves that the restore has not ended since it was read.
    let mut writes = vec![write(ObjectWrite::Record(record.clone()))];
    // The cause of an earlier failure stays in the status, or each retry would wake the next.
    if state.status.state != Some(MachineState::Restoring) {
        writes.push(write(ObjectWrite::Ready(Some(under_way.clone()))));
        writes.push(Write::Status(under_way.clone()));
    }
    // The restore stops the VM, which must not be taken for the guest's own shutdown.
    if state.record.has_run {
        writes.push(state.record_with(|record| record.has_run = false));
    }
    let snapshot = record.task.backend_name.clone();
    let Err(error) = state.attempt(writes, Action::Revert { snapshot })? else {
        record.restored_at = Some(state.time());
        // Some backends put the hardware back too, which is no drift.
        edit::reset_baseline(state)?;
        let note = format!("the disks were put back to snapshot {name}");
        return Continue(vec![Write::Event("Restored", note)]);
    };
    // Some disks may have gone back and others not, so only a person can let the VM start.
    let (remedy, delay) = match permanent_failure(&error) {
        Some(failure) if is_deleting(restore) => {
            record.task.failure = Some(failure);
            return DONE;
        }
        Some(_) => ("; delete the restore to go on with the disks as they are", 6 * RETRY),
        None => ("", RETRY),
    };
    let problem = Problem::new(Reason::Restoring, format!("{under_way}: {error}{remedy}"));
    let writes = vec![write(ObjectWrite::Ready(Some(problem.clone())))];
    stop(writes, Step::Finish(Outcome::Polling(problem, delay)))
}

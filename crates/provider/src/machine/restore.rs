//! Puts a VM back to a snapshot, once.
//!
//! From when a restore's record is written until it is completed, the VM is not started. So going
//! back a second time, after a crash in between, loses nothing.

use banlieue_api::blueprint::Machine;
use banlieue_api::condition::ConditionType::Ready;
use banlieue_api::condition::{Problem, Reason, now};
use banlieue_api::identity::tag;
use banlieue_api::names::annotation;
use banlieue_api::record::Recorded;
use banlieue_api::snapshot::{RestoreRecord, Task, VirtualMachineRestore};
use banlieue_runtime::objects::is_deleting;
use banlieue_runtime::{Error, Next, key};
use kube::ResourceExt;
use serde_json::json;

use super::snapshots::{RETRY, lasting};
use super::{Outcome, Pass, Reach, Step};
use crate::{Backend, MarkState, RunState};

/// How many restores a VM's mark remembers. Proxmox keeps the mark in a description of at most 8 KiB.
const REMEMBERED: usize = 200;

impl<B: Backend> Pass<'_, B> {
    pub(super) fn is_restoring_to(&self, backend_name: &str) -> bool {
        let mut records = self.restores.iter().filter_map(Recorded::record);
        records.any(|record| !record.is_over() && record.task.backend_name == backend_name)
    }

    pub(super) async fn step_restores(&mut self, reach: &Reach<B>) -> Result<Step, Error> {
        // One that has begun comes before any that has not.
        self.restores.sort_by_key(|restore| restore.record().is_none());
        for index in 0..self.restores.len() {
            let mut restore = self.restores[index].clone();
            let step = self.step_restore(reach, &mut restore).await?;
            self.restores[index] = restore;
            if !matches!(step, Step::Idle) {
                return Ok(step);
            }
        }
        self.restores.retain(|restore| !is_deleting(restore));
        Ok(Step::Idle)
    }

    async fn step_restore(
        &mut self,
        reach: &Reach<B>,
        restore: &mut VirtualMachineRestore,
    ) -> Result<Step, Error> {
        let role = &self.context.role;
        let mut record = match restore.record() {
            Some(record) => record,
            None if is_deleting(restore) => return Ok(Step::Idle),
            None => match self.admit(reach, restore).await? {
                Ok(task) => RestoreRecord { task, restored_at: None },
                Err(waiting) => {
                    role.report_on(restore, |conditions| conditions.deny(Ready, &waiting)).await?;
                    return Ok(Step::Idle);
                }
            },
        };
        let step = if record.is_over() {
            Step::Idle
        } else if self.has_run(restore) {
            // The record is from a backup that was taken while the restore ran, or its last write was lost.
            record.restored_at = Some(now());
            Step::Acted
        } else {
            self.revert(reach, restore, &mut record).await?
        };
        if record.restored_at.is_some() {
            self.remember_restore(reach, restore, matches!(step, Step::Acted)).await?;
        }
        if record.is_over() {
            role.keep_record(restore, &record, false).await?;
            let failure = record.task.failure.map(|failure| {
                Problem::new(Reason::RestoreFailed, format!("{failure}; it is not tried again"))
            });
            role.report_on(restore, |conditions| conditions.judge(Ready, failure.as_ref())).await?;
        }
        Ok(step)
    }

    fn has_run(&self, restore: &VirtualMachineRestore) -> bool {
        self.vm().is_some_and(|vm| vm.mark.state.restores.contains(&tag(&restore.name_any())))
    }

    /// Git applies a deleted object again, and a rebuilt cluster has no record at all. So the VM
    /// itself remembers the name, before it is started again.
    async fn remember_restore(
        &mut self,
        reach: &Reach<B>,
        restore: &VirtualMachineRestore,
        has_just_run: bool,
    ) -> Result<(), Error> {
        // One that ran long ago must not push a later one out.
        let has_room = self.vm().is_some_and(|vm| vm.mark.state.restores.len() < REMEMBERED);
        let is_idle = !self.is_in_transit()
            && self.vm().is_some_and(|vm| !matches!(vm.state, RunState::Busy(_)));
        if !has_just_run && (self.has_run(restore) || !has_room || !is_idle) {
            return Ok(());
        }
        let name = tag(&restore.name_any());
        self.write_mark_state(reach, |MarkState { restores, .. }| {
            restores.retain(|other| *other != name);
            restores.push(name);
            restores.drain(..restores.len().saturating_sub(REMEMBERED));
        })
        .await
    }

    /// The restore's task, which may have failed already, or what it waits for.
    async fn admit(
        &mut self,
        reach: &Reach<B>,
        restore: &VirtualMachineRestore,
    ) -> Result<Result<Task, Problem>, Error> {
        let name = &restore.spec.snapshot_ref.name;
        let waiting = |why: &str| {
            Ok(Err(Problem::new(
                Reason::WaitingForSnapshot,
                format!("VirtualMachineSnapshot {name} {why}"),
            )))
        };
        let task = Task {
            id: restore.new_identity().id,
            machine_id: self.identity.id.clone(),
            ..Task::default()
        };
        let refused = |why: &str| {
            Ok(Ok(Task {
                failure: Some(format!("VirtualMachineSnapshot {name} {why}, so nothing was done")),
                ..task.clone()
            }))
        };
        if self.has_run(restore) {
            let failure = "a restore of this name has already run on this VM, so nothing was done; another restore needs another name";
            return Ok(Ok(Task { failure: Some(failure.into()), ..task.clone() }));
        }
        let Some(snapshot) = self.snapshots.iter().find(|snapshot| snapshot.name_any() == *name)
        else {
            return match self.context.snapshots.get(&key(&self.identity.namespace, name)) {
                Some(other) if !self.is_own_task(&*other) => refused("is not of this VM"),
                _ => waiting("does not exist"),
            };
        };
        let taken = match snapshot.record() {
            _ if is_deleting(snapshot) => return refused("is being deleted"),
            Some(record) if record.task.failure.is_some() => return refused("has failed"),
            Some(record) if record.taken_at.is_some() => record.task.backend_name,
            _ => return waiting("has yet to be taken"),
        };
        let is_busy =
            self.is_moving() || self.vm().is_some_and(|vm| matches!(vm.state, RunState::Busy(_)));
        let listed = match self.list_snapshots(reach).await {
            Err(error) if error.is_outage() => return Err(error.into()),
            Ok(listed) if !is_busy => listed,
            _ => {
                self.recheck_within(RETRY);
                return Ok(Err(Problem::new(
                    Reason::BackendBusy,
                    "waiting for the VM, which is moving or held up",
                )));
            }
        };
        // A disk that someone has added since would be dropped, or go back too.
        let obstacle = self.snapshot_obstacle(reach, &listed).await?;
        if obstacle.reason == Reason::SnapshotUnsupported {
            return Ok(Ok(Task { failure: Some(obstacle.message), ..task.clone() }));
        }
        match listed
            .iter()
            .find(|found| found.name == taken && found.is_whole)
            .map(|found| &found.obstacle)
        {
            None => refused("is no longer on the backend"),
            Some(Some(obstacle)) => refused(&self.in_users_terms(obstacle)),
            Some(None) => Ok(Ok(Task { backend_name: taken, ..task.clone() })),
        }
    }

    async fn revert(
        &mut self,
        reach: &Reach<B>,
        restore: &mut VirtualMachineRestore,
        record: &mut RestoreRecord,
    ) -> Result<Step, Error> {
        let (role, name) = (&self.context.role, restore.spec.snapshot_ref.name.clone());
        // Written every time: it also proves that the restore has not ended since it was read.
        role.write_record(restore, record, true).await?;
        let under_way =
            Problem::new(Reason::Restoring, format!("the VM is being put back to snapshot {name}"));
        // A cause that an earlier try has reported stays, or each try would wake the next.
        let is_retry = self
            .machine
            .report()
            .0
            .conditions
            .get(Ready)
            .is_some_and(|ready| ready.reason == Reason::Restoring.as_str());
        if !is_retry {
            role.report_on(restore, |conditions| conditions.deny(Ready, &under_way)).await?;
            self.report(Some(&under_way)).await?;
        }
        if self.stays_off() {
            self.patch(json!({"metadata": {"annotations": {annotation::HAS_RUN: null}}})).await?;
        }
        let Some(vm) = self.vm() else {
            record.task.failure = Some("the VM is no longer on its backend".into());
            return Ok(Step::Idle);
        };
        match self
            .context
            .change(
                "revert",
                &self.identity,
                reach.backend.snapshots()?.revert(
                    &self.subject(reach),
                    vm,
                    &record.task.backend_name,
                ),
            )
            .await
        {
            Ok(()) => {
                record.restored_at = Some(now());
                role.events
                    .normal(
                        &self.machine,
                        "Restored",
                        &format!("the disks were put back to snapshot {name}"),
                    )
                    .await;
                // Some backends put the hardware back too, which is no drift.
                self.begin_baseline();
            }
            Err(error) if is_deleting(restore) && lasting(&error).is_some() => {
                record.task.failure = lasting(&error)
            }
            // Some disks may have gone back and others not, so only a person can let the VM start.
            Err(error) => {
                let (remedy, delay) = match lasting(&error) {
                    Some(_) => {
                        ("; delete the restore to go on with the disks as they are", 6 * RETRY)
                    }
                    None => ("", RETRY),
                };
                let waiting =
                    Problem::new(Reason::Restoring, format!("{under_way}: {error}{remedy}"));
                role.report_on(restore, |conditions| conditions.deny(Ready, &waiting)).await?;
                return Ok(Step::End(Outcome::Waiting(waiting, Next::After(delay))));
            }
        }
        Ok(Step::Acted)
    }
}

//! Takes and removes a VM's snapshots.
//!
//! A snapshot's record is written before the guest is frozen, and completed after it is thawed. So a
//! record that is not complete means: thaw the guest, and look whether the snapshot is there.

use banlieue_api::identity::is_snapshot_name;
use k8s_openapi::api::core::v1::Namespace;
use std::collections::HashSet;
use std::time::Duration;

use banlieue_api::condition::ConditionType::Ready;
use banlieue_api::condition::{Problem, Reason, clip, now};
use banlieue_api::names::annotation;
use banlieue_api::ownership::is_made_by_controller;
use banlieue_api::record::Recorded;
use banlieue_api::snapshot::{SnapshotRecord, Task, VirtualMachineSnapshot, VmTask};
use banlieue_runtime::objects::{has_finalizer, is_deleting};
use banlieue_runtime::{Cache, Error};
use kube::ResourceExt;

use super::slots::Urgency;
use super::{Pass, Reach, Step};
use crate::{Backend, BackendError, ErrorKind, ObservedSnapshot, RunState, SnapshotObstacle};

pub(super) const RETRY: Duration = Duration::from_secs(5);
const FAILURE_LIMIT: usize = 1024;
/// The most that a list in a status holds.
const UNCLAIMED_LIMIT: usize = 256;

/// The text to keep of an error that trying again would not mend.
pub(super) fn lasting(error: &BackendError) -> Option<String> {
    let passes = matches!(
        error.kind,
        ErrorKind::Gone
            | ErrorKind::Busy
            | ErrorKind::Unreachable
            | ErrorKind::OutcomeUnknown
            | ErrorKind::NameTaken
    );
    (!passes).then(|| clip(&error.message, FAILURE_LIMIT).into())
}

fn is_open(record: &SnapshotRecord) -> bool {
    record.taken_at.is_none() && record.task.failure.is_none()
}

impl<B: Backend> Pass<'_, B> {
    /// Those of an earlier VM of its name are the controller's to speak for.
    pub(super) fn is_own_task<K: VmTask>(&self, task: &K) -> bool {
        task.vm_name() == self.identity.name
            && is_made_by_controller(&self.machine)
            && task.record().is_none_or(|record| K::task(&record).machine_id == self.identity.id)
    }

    /// This VM's, the oldest first.
    pub(super) fn tasks_among<K: VmTask>(&self, cache: &Cache<K>) -> Vec<K> {
        let is_own = |task: &K| {
            self.is_own_task(task)
                && task.invalid_record().is_none()
                && !task.annotations().contains_key(annotation::DELETE_FOR_MOVE)
                && (!is_deleting(task) || has_finalizer(task, K::FINALIZER))
        };
        let mut tasks: Vec<_> =
            cache.state().iter().filter(|task| is_own(task)).map(|task| (**task).clone()).collect();
        tasks.sort_by_key(|task| (task.creation_timestamp(), task.name_any()));
        tasks
    }

    pub(super) async fn list_snapshots(
        &self,
        reach: &Reach<B>,
    ) -> Result<Vec<ObservedSnapshot>, BackendError> {
        match self.vm().zip(reach.backend.snapshots().ok()) {
            Some((vm, snapshots)) => {
                self.context.read("snapshots", snapshots.list_snapshots(vm)).await
            }
            None => Ok(Vec::new()),
        }
    }

    /// Finds the snapshots of ours whose objects were lost, as when a cluster is rebuilt.
    pub(super) async fn list_unclaimed_snapshots(&mut self, reach: &Reach<B>) -> Result<(), Error> {
        if !self.lists_snapshots {
            return Ok(());
        }
        let listed = match self.list_snapshots(reach).await {
            Err(error) if !error.is_outage() => return Ok(()),
            listed => listed?,
        };
        let recorded: HashSet<_> = self
            .snapshots
            .iter()
            .filter_map(|snapshot| Some(snapshot.record()?.task.backend_name))
            .collect();
        let names = listed.into_iter().map(|found| found.name);
        let unclaimed = names.filter(|name| is_snapshot_name(name) && !recorded.contains(name));
        self.unclaimed_snapshots = unclaimed.take(UNCLAIMED_LIMIT).collect();
        self.unclaimed_snapshots.sort();
        self.lists_snapshots = false;
        Ok(())
    }

    /// Puts the names of VirtualMachineSnapshots in place of the backend's.
    pub(super) fn in_users_terms(&self, text: &str) -> String {
        let known = self.snapshots.iter().filter_map(|snapshot| {
            Some((snapshot.record()?.task.backend_name, snapshot.name_any()))
        });
        known.fold(text.into(), |text, (backend_name, name)| text.replace(&backend_name, &name))
    }

    pub(super) fn recheck_within(&mut self, delay: Duration) {
        self.recheck = self.recheck.into_iter().chain([delay]).min();
    }

    /// Thaws, completes records, removes what is deleted, and notes whether a snapshot needs the VM off.
    pub(super) async fn tend_snapshots(&mut self, reach: &Reach<B>) -> Result<(), Error> {
        (self.snapshot_awaits_stop, self.snapshot_due) = (None, None);
        if self.snapshots.is_empty() {
            return Ok(());
        }
        let listed = match self.list_snapshots(reach).await {
            Err(error) if !error.is_outage() => {
                self.recheck_within(RETRY);
                return Ok(());
            }
            listed => listed?,
        };
        let mut kept = Vec::new();
        for mut snapshot in self.snapshots.clone() {
            let problem = match self.tend_snapshot(reach, &mut snapshot, &listed).await {
                Ok(problem) if is_deleting(&snapshot) && problem.is_none() => continue,
                Ok(problem) => problem,
                Err(Error::Problem(problem)) => {
                    self.recheck_within(RETRY);
                    Some(problem)
                }
                Err(error) => return Err(error),
            };
            if problem.as_ref().is_none_or(|problem| problem.reason != Reason::Pending) {
                self.context
                    .role
                    .report_on(&mut snapshot, |conditions| {
                        conditions.judge(Ready, problem.as_ref())
                    })
                    .await?;
            }
            match problem.map(|problem| problem.reason) {
                Some(Reason::SnapshotNeedsRestart) => {
                    self.snapshot_awaits_stop = Some(snapshot.name_any())
                }
                // Nothing announces that a storage has room again.
                Some(Reason::InsufficientCapacity) => self.recheck_within(RETRY),
                Some(Reason::Pending) => {
                    self.snapshot_due = self.snapshot_due.take().or(Some(snapshot.name_any()))
                }
                _ => {}
            }
            kept.push(snapshot);
        }
        self.snapshots = kept;
        Ok(())
    }

    /// Gives why the snapshot is not ready, or has not gone. `Pending` is for one that can be taken now.
    async fn tend_snapshot(
        &self,
        reach: &Reach<B>,
        snapshot: &mut VirtualMachineSnapshot,
        listed: &[ObservedSnapshot],
    ) -> Result<Option<Problem>, Error> {
        let (role, record) = (&self.context.role, snapshot.record());
        let found = record
            .as_ref()
            .and_then(|record| listed.iter().find(|found| found.name == record.task.backend_name));
        if let (Some(vm), Some(_)) = (self.vm(), record.as_ref().filter(|record| is_open(record))) {
            self.context.read("thaw", reach.backend.snapshots()?.thaw(vm)).await?;
        }
        let is_in_use =
            record.as_ref().is_some_and(|record| self.is_restoring_to(&record.task.backend_name));
        if is_deleting(snapshot) {
            if is_in_use {
                return Ok(Some(Problem::new(Reason::Deleting, "waiting for a restore to end")));
            }
            if let Some(found) = found
                && !role.is_only_leaving(snapshot).await?
            {
                // Nobody chose to delete this one, and its VM may be protected or retained.
                let namespaces = role.cluster_api::<Namespace>();
                if is_deleting(&namespaces.get_metadata(&self.identity.namespace).await?) {
                    let message =
                        "its namespace is being deleted, so it is removed only with its VM";
                    return Ok(Some(Problem::new(Reason::Deleting, message)));
                }
                self.remove_snapshot(reach, &found.name).await?;
            }
            return Ok(role.let_go(snapshot).await.map(|()| None)?);
        }
        let Some(mut record) = record else {
            return self.snapshot_obstacle(reach, listed).await.map(Some);
        };
        let is_whole = found.is_some_and(|found| found.is_whole) || is_in_use;
        if is_open(&record) && is_whole {
            record.taken_at = Some(now());
        }
        role.keep_record(snapshot, &record, true).await?;
        Ok(match &record.task.failure {
            Some(failure) => Some(Problem::new(
                Reason::SnapshotFailed,
                format!("{failure}; delete this, and make another"),
            )),
            None if is_whole => None,
            None if record.taken_at.is_some() => Some(Problem::new(
                Reason::SnapshotMissing,
                "it is no longer on the backend, and is not taken again; delete this",
            )),
            None => {
                if let Some(remains) = found {
                    self.remove_snapshot(reach, &remains.name).await?;
                }
                Some(self.snapshot_obstacle(reach, listed).await?)
            }
        })
    }

    pub(super) async fn remove_snapshot(&self, reach: &Reach<B>, name: &str) -> Result<(), Error> {
        let Some(vm) = self.vm() else { return Ok(()) };
        self.context
            .change(
                "remove_snapshot",
                &self.identity,
                reach.backend.snapshots()?.remove_snapshot(&self.subject(reach), vm, name),
            )
            .await?;
        // An edit that waited for it may be free now.
        self.forget_waits();
        Ok(())
    }

    pub(super) async fn snapshot_obstacle(
        &self,
        reach: &Reach<B>,
        listed: &[ObservedSnapshot],
    ) -> Result<Problem, Error> {
        let Some(vm) = self.vm() else {
            return Ok(Problem::new(Reason::BackendMissing, "the VM is not on its backend"));
        };
        if self.is_moving()
            || !matches!(vm.state, RunState::Running | RunState::Off | RunState::Suspended)
        {
            return Ok(Problem::new(
                Reason::BackendBusy,
                "waiting for the VM, which is moving or held up",
            ));
        }
        Ok(
            match self
                .context
                .read(
                    "snapshot_obstacle",
                    reach.backend.snapshots()?.snapshot_obstacle(&self.subject(reach), vm),
                )
                .await?
            {
                Some(SnapshotObstacle::Lasting(cause)) => {
                    Problem::new(Reason::SnapshotUnsupported, format!("{cause}; nothing was done"))
                }
                Some(SnapshotObstacle::NoRoom(cause)) => {
                    Problem::new(Reason::InsufficientCapacity, cause)
                }
                Some(SnapshotObstacle::UntilOff(cause)) if vm.state != RunState::Off => {
                    let message = format!(
                        "{cause}, so it is taken when the VM is next off; give the VM's annotation {} a new value",
                        annotation::RESTART
                    );
                    Problem::new(Reason::SnapshotNeedsRestart, message)
                }
                // The first snapshot would hold the volume up, and the guest would boot without it.
                _ if listed.is_empty() && self.awaits_volume(vm) => Problem::new(
                    Reason::WaitingForVolume,
                    "waiting until the VM's volumes are attached",
                ),
                _ => Problem::new(Reason::Pending, ""),
            },
        )
    }

    /// Takes one snapshot that is due.
    pub(super) async fn step_snapshot(&mut self, reach: &Reach<B>) -> Result<Step, Error> {
        let due = self.snapshot_due.take().and_then(|name| {
            self.snapshots.iter().position(|snapshot| snapshot.name_any() == name)
        });
        let (Some(index), Some(vm)) = (due, self.vm()) else { return Ok(Step::Idle) };
        if let Some(waiting) = self.await_slot(reach, Urgency::First) {
            return Ok(if vm.state == RunState::Off { Step::End(waiting) } else { Step::Idle });
        }
        let (role, mut snapshot) = (&self.context.role, self.snapshots[index].clone());
        let mut record = snapshot.record().unwrap_or_else(|| {
            let identity = snapshot.new_identity();
            let task = Task {
                backend_name: identity.snapshot_name(),
                id: identity.id,
                machine_id: self.identity.id.clone(),
                failure: None,
            };
            SnapshotRecord { task, ..SnapshotRecord::default() }
        });
        role.write_record(&mut snapshot, &record, true).await?;
        let (subject, description) = (
            self.subject(reach),
            format!("Managed by banlieue as {}/{}.", self.identity.namespace, snapshot.name_any()),
        );
        let taking = reach.backend.snapshots()?.take_snapshot(
            &subject,
            vm,
            &record.task.backend_name,
            &description,
        );
        match self.context.change("take_snapshot", &self.identity, taking).await {
            Ok(consistency) => {
                (record.taken_at, record.consistency) = (Some(now()), Some(consistency))
            }
            Err(error) => record.task.failure = Some(lasting(&error).ok_or(error)?),
        }
        if vm.guest.agent_answers {
            self.context.read("thaw", reach.backend.snapshots()?.thaw(vm)).await?;
        }
        role.write_record(&mut snapshot, &record, true).await?;
        self.snapshots[index] = snapshot;
        Ok(Step::Acted)
    }
}

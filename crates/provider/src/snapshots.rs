//! What a backend must supply for snapshots. A snapshot holds every disk and volume of one VM.

use async_trait::async_trait;
use banlieue_api::snapshot::Consistency;

use crate::{Backend, BackendError, ErrorKind, Subject, Vm};

/// As with [`Backend`], any call may be cut short or repeated.
#[async_trait]
pub trait Snapshots<B: Backend> {
    /// Everyone's. Fails with `Busy` while one is being taken, restored or removed.
    async fn snapshots(&self, vm: &Vm<B>) -> Result<Vec<ObservedSnapshot>, BackendError>;

    /// Changes nothing.
    async fn snapshot_obstacle(
        &self,
        _: &Subject<'_, B>,
        _: &Vm<B>,
    ) -> Result<Option<SnapshotObstacle>, BackendError> {
        Ok(None)
    }

    /// Freezes the guest's file systems meanwhile, if its agent answers.
    async fn take_snapshot(
        &self,
        subject: &Subject<'_, B>,
        vm: &Vm<B>,
        name: &str,
        description: &str,
    ) -> Result<Consistency, BackendError>;

    /// For a backend that leaves it to us, after a snapshot that may have been cut short.
    async fn thaw(&self, _: &Vm<B>) -> Result<(), BackendError> {
        Ok(())
    }

    /// Cuts the power, and puts the disks back. The VM stays off.
    async fn revert(
        &self,
        subject: &Subject<'_, B>,
        vm: &Vm<B>,
        name: &str,
    ) -> Result<(), BackendError>;

    async fn remove_snapshot(
        &self,
        subject: &Subject<'_, B>,
        vm: &Vm<B>,
        name: &str,
    ) -> Result<(), BackendError>;
}

pub struct ObservedSnapshot {
    pub name: String,
    /// False for what is left of one that was not finished, or not wholly removed.
    pub is_whole: bool,
    /// Why the VM cannot go back to it just now.
    pub obstacle: Option<String>,
}

impl ObservedSnapshot {
    pub fn whole(name: String) -> Self {
        Self { name, is_whole: true, obstacle: None }
    }
}

/// Each with its cause.
pub enum SnapshotObstacle {
    UntilOff(String),
    Lasting(String),
    /// It would take a storage below its [reserve](crate::check_reserve), so it waits.
    NoRoom(String),
}

/// For a change to the disks that would leave a snapshot unable to be restored.
pub fn refuse_with_snapshots(snapshots: &[ObservedSnapshot]) -> Result<(), BackendError> {
    let mut names: Vec<_> = snapshots.iter().map(|snapshot| &*snapshot.name).collect();
    names.sort_unstable();
    match names[..] {
        [] => Ok(()),
        _ => Err(BackendError::new(
            ErrorKind::Busy,
            format!("waiting until these snapshots are deleted: {}", names.join(", ")),
        )),
    }
}

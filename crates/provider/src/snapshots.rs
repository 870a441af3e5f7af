//! What a backend must supply for snapshots. A snapshot holds every disk and volume of one VM.

use async_trait::async_trait;
use banlieue_api::snapshot::Consistency;

use crate::{Backend, BackendError, ObservedSnapshot, SnapshotObstacle, Subject, Vm};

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

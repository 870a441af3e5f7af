//! The capability to keep VMVolumes: disks that outlive the VMs that they are attached to.

use async_trait::async_trait;
use banlieue_api::provider::Provider;
use banlieue_api::volume::VolumeRecord;

use crate::{Backend, MachineScope, MarkedVolume, Result, Vm, Volume, VolumeMark};

/// A VMVolume as its record has it, whether or not a VM has its disk.
#[derive(Clone, Copy)]
pub struct RecordedVolume<'a> {
    pub provider: &'a Provider,
    /// What the disk's name or serial number says, wherever the disk is.
    pub tag: &'a str,
    pub record: &'a VolumeRecord,
}

/// A backend with this capability also handles the edits that attach, grow and detach a volume.
#[async_trait]
pub trait Volumes<B: Backend>: Sync {
    /// Where a new volume will be, if that must be known to find it again. It is recorded first.
    async fn choose_volume(
        &self,
        scope: &MachineScope<'_, B>,
        vm: &Vm<B>,
        volume: &Volume,
    ) -> Result<String>;

    /// Fails if the VM could not be destroyed even without its volumes. Changes nothing.
    async fn check_destroy(&self, scope: &MachineScope<'_, B>, vm: &Vm<B>) -> Result<()>;

    /// Every volume whose disk exists and has a mark, attached or not, of any namespace. It is
    /// called at each discovery, so its calls must not grow with the number of VMs or volumes.
    async fn marked_volumes(&self, provider: &Provider) -> Result<Vec<MarkedVolume>>;

    /// Writes or replaces the mark of the volume's disk, attached or not. The mark stays
    /// with the disk when it is attached, detached or migrated, and goes when the disk is removed.
    async fn mark_volume(&self, volume: RecordedVolume<'_>, mark: &VolumeMark) -> Result<()>;

    /// A VM of anyone's that has the volume. `None` must prove that there is none.
    async fn volume_user(&self, volume: RecordedVolume<'_>) -> Result<Option<String>>;

    /// For a backend on which a mark that outlives its disk is the proof that we removed that disk.
    /// It is called once the record no longer needs the proof.
    async fn unmark_volume(&self, _: &Provider, _tag: &str) -> Result<()> {
        Ok(())
    }

    /// Removes what an interrupted copy into the volume has left, but never the volume's own disk.
    async fn remove_staging(&self, _: RecordedVolume<'_>) -> Result<()> {
        Ok(())
    }

    /// Returns only once the disk is proven gone.
    async fn remove_volume(&self, volume: RecordedVolume<'_>) -> Result<()>;
}

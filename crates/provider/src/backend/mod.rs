//! What a hypervisor must supply ([`Backend`]), and the capabilities that it may add.

mod adoption;
mod archives;
mod consoles;
mod disks;
mod failover;
mod migration;
mod snapshots;
mod survey;
mod volumes;

use std::sync::Arc;

use async_trait::async_trait;
use banlieue_api::backup_location::S3Location;
use banlieue_api::blueprint::Machine;
use banlieue_api::condition::Problem;
use banlieue_api::identity::Identity;
use banlieue_api::image::ImageSource;
use banlieue_api::provider::{FailureDomain, Leftover, Provider};
use banlieue_backup::{Credentials, Keys, Store};

pub use self::adoption::Adoption;
pub use self::archives::{
    Archive, ArchiveSource, ArchivedDisk, Archives, VolumeOrigin, WrittenArchive,
};
pub use self::consoles::{Consoles, LOG_LIMIT, LogChunk, LogPosition, Stream};
pub use self::disks::{Contents, Disks, EFI_VARIABLES, Export, stream_error};
pub use self::failover::{Failovers, Peer, Peers};
pub use self::migration::{Destination, Migration, Migrations};
pub use self::snapshots::Snapshots;
pub use self::survey::{FoundDisk, FoundNic, FoundVm, NameFilter, Offer, Survey, Template};
pub use self::volumes::{RecordedVolume, Volumes};
use crate::{
    Access, BackendError, Edit, ErrorKind, GuestData, ImageStore, MachineScope, MarkState,
    Observation, PowerAction, Resident, Vm,
};

/// What a call to a backend returns.
pub type Result<T, E = BackendError> = std::result::Result<T, E>;

/// One hypervisor, cluster or vCenter.
///
/// Any call may be interrupted, lose its reply or be repeated, in this process or the next. So an
/// action that returns `Ok` has only been accepted. The reconciler believes nothing but
/// [`Backend::observe`], which it calls before every action and after it. The same holds for the
/// capabilities.
///
/// A backend offers a capability by implementing its trait and returning itself from the method of
/// the same name. Otherwise that method fails with `Unsupported`, which users see in a condition.
#[async_trait]
pub trait Backend: Sized + Send + Sync + 'static {
    type Machine: Machine;
    /// How the backend addresses a VM that it has observed.
    type Handle: Send + Sync;
    /// How it addresses an image that it has imported. Use `()` without [`Backend::images`].
    type ImageHandle: Send + Sync;

    /// The default of a Provider's `maxInFlight`.
    const IN_FLIGHT: u32;
    /// How many machines are reconciled at once, over all failure domains.
    const WORKERS: u16;
    /// Whether to look for files when an unfinished VM is gone. Someone who deletes such a VM by
    /// hand may have left them.
    const SWEEPS_UNFINISHED: bool = false;
    /// Whether every change to a VM comes as [`BackendEvent`], so that VMs need not be polled.
    const ANNOUNCES_EVERYTHING: bool = false;
    /// Whether a migration, or high availability, may have to create the guest's CD again on another
    /// host. Those calls then have [`MachineScope::guest_data`].
    const COPIES_GUEST_DATA: bool = false;

    /// Whether each failure domain is one host, which a BMC can power off.
    const DOMAINS_ARE_HOSTS: bool = true;

    /// Whether this endpoint cannot be used without the credentials Secret.
    fn needs_credentials(_endpoint: &str) -> bool {
        true
    }

    /// Checks `access`, and waits for no I/O. The backend connects by itself, and reconnects
    /// whenever it has to.
    fn open(access: &Access, notify: Notify) -> Result<Self, Problem>;

    /// Ends any login that the backend would otherwise keep open. No call is made after this.
    async fn close(&self) {}

    async fn discover(&self, provider: &Provider) -> Result<Discovery>;

    /// Checks afresh, just before a failure domain's host is powered off, that it gives no sign of life.
    async fn is_silent(&self, provider: &Provider, domain: &str) -> bool {
        let found = self.discover(provider).await.unwrap_or_default().failure_domains;
        let offline = Some(banlieue_api::provider::Unavailable::Offline);
        found.iter().any(|it| it.name == domain && it.unavailable == offline)
    }

    /// Looks for an image that an administrator has put on the backend.
    async fn find_image(&self, provider: &Provider, source: &ImageSource) -> Result<ImageLookup>;

    /// Reads every VM whose mark has the machine's namespace and name, bypassing any cache. An empty
    /// answer must prove that there is none, so a listing that may be incomplete is an error.
    async fn observe(&self, scope: &MachineScope<'_, Self>) -> Result<Observation<Self>>;

    /// Picks what creation will claim, such as a VMID and a node. This intent is recorded on the
    /// machine before [`Backend::create`] is called, and kept until that fails with `IntentLost`.
    async fn choose_intent(&self, scope: &MachineScope<'_, Self>) -> Result<String>;

    /// What the intent should be now, for a VM that is here. `None` leaves it as it is.
    async fn current_intent(&self, _: &Vm<Self>) -> Result<Option<String>> {
        Ok(None)
    }

    /// The `providerID` that a VM created under the machine's intent will have.
    fn future_provider_id(scope: &MachineScope<'_, Self>) -> Option<String>;

    /// Creates the VM, powered off, or continues with an `unfinished` one, which is off too. The mark
    /// says `finished` only once every part exists. A [definite](BackendError::is_definite) failure
    /// must leave nothing behind.
    async fn create(
        &self,
        scope: &MachineScope<'_, Self>,
        unfinished: Option<&Vm<Self>>,
        guest: &GuestData,
    ) -> Result<()>;

    async fn power(
        &self,
        scope: &MachineScope<'_, Self>,
        vm: &Vm<Self>,
        action: PowerAction,
    ) -> Result<()>;

    /// Sets what `edit` covers to the machine's spec, both now and for the next start.
    async fn edit(&self, scope: &MachineScope<'_, Self>, vm: &Vm<Self>, edit: &Edit) -> Result<()>;

    /// Replaces this part of the mark, and changes nothing else. The VM may be running. Fails if
    /// the VM no longer has the machine's mark.
    async fn write_mark_state(
        &self,
        scope: &MachineScope<'_, Self>,
        vm: &Vm<Self>,
        state: &MarkState,
    ) -> Result<()>;

    /// Removes the mark, and changes nothing else.
    async fn remove_mark(&self, scope: &MachineScope<'_, Self>, vm: &Vm<Self>) -> Result<()>;

    /// Replaces what the guest was given at its first boot with `rest`, which has no user data,
    /// so that no copy of that stays on the backend. The VM may be running, and must still boot.
    async fn remove_user_data(
        &self,
        scope: &MachineScope<'_, Self>,
        vm: &Vm<Self>,
        rest: &GuestData,
    ) -> Result<()>;

    /// The files that deleting the machine leaves. With a `vm`, those are the ones that
    /// [`Backend::destroy`] will not remove though they may hold its data. With none, they are all
    /// of the machine's files, since the VM may still run where we cannot see it. Changes nothing.
    async fn leftovers(
        &self,
        scope: &MachineScope<'_, Self>,
        vm: Option<&Vm<Self>>,
    ) -> Result<Vec<Leftover>>;

    /// Returns `false` only if the file is proven to be gone.
    async fn leftover_exists(&self, provider: &Provider, leftover: &Leftover) -> Result<bool>;

    /// Deletes the machine's files and then `vm`, so that the mark is the last thing to go. It is
    /// called with no `vm` only for a machine that never ran, whose VM someone else has deleted.
    async fn destroy(&self, scope: &MachineScope<'_, Self>, vm: Option<&Vm<Self>>) -> Result<()>;

    /// What each running VM with a mark uses. It takes the same few calls for any number of VMs.
    async fn usage(&self) -> Result<Vec<(Identity, crate::Usage)>> {
        Err(unsupported::<Self>("figures of use"))
    }

    fn consoles(&self) -> Result<&dyn Consoles<Self>> {
        Err(unsupported::<Self>("consoles"))
    }

    fn migrations(&self) -> Result<&dyn Migrations<Self>> {
        Err(unsupported::<Self>("migration"))
    }

    fn failovers(&self) -> Result<&dyn Failovers<Self>> {
        Err(unsupported::<Self>("failover between Providers"))
    }

    fn snapshots(&self) -> Result<&dyn Snapshots<Self>> {
        Err(unsupported::<Self>("snapshots"))
    }

    /// If it can read disks, set [`Machine::STREAMS_DISKS`] too.
    fn disks(&self) -> Result<&dyn Disks<Self>> {
        Err(unsupported::<Self>("reading and writing disks"))
    }

    /// For a backend that cannot read disks.
    fn archives(&self) -> Result<&dyn Archives<Self>> {
        Err(unsupported::<Self>("backups to a storage of its own"))
    }

    /// The store that this backend's disks are backed up to. It waits for no I/O.
    fn open_store(location: &S3Location, login: Credentials, keys: Keys) -> Result<Store, Problem> {
        crate::backup::open_s3(location, login, keys)
    }

    fn volumes(&self) -> Result<&dyn Volumes<Self>> {
        Err(unsupported::<Self>("volumes"))
    }

    fn adoption(&self) -> Result<&dyn Adoption<Self>> {
        Err(unsupported::<Self>("adoption"))
    }

    fn images(&self) -> Result<&dyn ImageStore<Self>> {
        Err(unsupported::<Self>("image import"))
    }

    fn survey(&self) -> Result<&dyn Survey> {
        Err(unsupported::<Self>("the commands discover and import"))
    }
}

fn unsupported<B: Backend>(capability: &str) -> BackendError {
    let message = format!("the {} backend does not support {capability}", B::Machine::BACKEND);
    BackendError::new(ErrorKind::Unsupported, message)
}

pub enum ImageLookup {
    /// With the backend's own reference to the image.
    Found(String),
    /// It is on the backend, in a form that VMs cannot be cloned from. See [`ImageStore::copy`].
    ToCopy(Original),
    /// With the cause and the remedy.
    Missing(String),
    /// The source names something that cannot be an image here. With the cause and the remedy.
    Unsupported(String),
}

#[derive(Clone)]
pub struct Original {
    pub id: String,
    /// It changes with the content.
    pub version: String,
}

#[derive(Default)]
pub struct Discovery {
    /// Their capacities have only the totals and the storage. What guests use is computed from `residents`.
    pub failure_domains: Vec<FailureDomain>,
    /// What the Provider declares and the backend lacks, one sentence each.
    pub shortfalls: Vec<String>,
    /// Settings that have no effect here, one sentence each.
    pub warnings: Vec<String>,
    pub residents: Vec<Resident>,
}

/// What a backend tells the reconcilers without being asked.
pub enum BackendEvent<'a> {
    /// Something happened to a VM with this mark.
    Vm(&'a Identity),
    /// Storage or networks have changed, or the connection was lost.
    Infrastructure,
    /// There is a new connection, so other events may have been missed.
    Connected,
}

pub type Notify = Arc<dyn Fn(BackendEvent<'_>) + Send + Sync>;

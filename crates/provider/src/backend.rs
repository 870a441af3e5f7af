//! What a hypervisor must supply.

use std::sync::Arc;

use async_trait::async_trait;
use banlieue_api::blueprint::Machine;
use banlieue_api::condition::Problem;
use banlieue_api::identity::Identity;
use banlieue_api::image::ImageSource;
use banlieue_api::moving::MoveTarget;
use banlieue_api::provider::{FailureDomain, Leftover, Provider};

use crate::{
    Access, BackendError, Edit, GuestData, Holder, ImageStore, MarkState, Observation, PowerAction,
    Progress, Resident, Snapshots, Subject, Survey, Vm, VolumeStore,
};

/// One hypervisor, cluster or vCenter.
///
/// Any call may be cut short, lose its reply or be repeated, in this process or the next. So an
/// action returning `Ok` means only that it was accepted: the reconciler believes nothing but
/// [`Backend::observe`], which it calls before every action and after it.
#[async_trait]
pub trait Backend:
    ImageStore + Snapshots<Self> + Survey + VolumeStore<Self> + Sized + Send + Sync + 'static
{
    type Machine: Machine;
    /// How the backend addresses a VM that it has observed.
    type Handle: Send + Sync;

    /// The default of a Provider's `maxInFlight`.
    const IN_FLIGHT: u32;
    /// How many machines are reconciled at once, over all failure domains.
    const WORKERS: u16;
    /// Whether files are looked for when a VM that was never finished is gone. Someone who removes
    /// such a VM by hand may have left them.
    const SWEEPS_UNFINISHED: bool = false;
    /// Whether every change to a VM comes as [`News`], so that none need be read in turn.
    const ANNOUNCES_EVERYTHING: bool = false;

    /// Whether a move may have to make the guest's CD again.
    const REMAKES_GUEST_DATA: bool = false;

    /// Whether this endpoint cannot be used without the credentials Secret.
    fn needs_credentials(endpoint: &str) -> bool;

    /// Checks `access`, and waits for no I/O. The backend connects by itself, and again whenever it
    /// has to.
    fn open(access: &Access, notify: Notify) -> Result<Self, Problem>;

    /// Ends any login that the backend would otherwise keep open. No call is made after this.
    async fn close(&self) {}

    async fn discover(&self, provider: &Provider) -> Result<Discovery, BackendError>;

    /// The backend's own reference to an image, or why it cannot be used.
    async fn find_image(
        &self,
        provider: &Provider,
        source: &ImageSource,
    ) -> Result<Result<String, Problem>, BackendError>;

    /// Reads, afresh, every VM whose mark has the subject's namespace and name. An empty answer
    /// must prove absence: a listing that may be filtered or cut short is an error.
    async fn observe(&self, subject: &Subject<'_, Self>)
    -> Result<Observation<Self>, BackendError>;

    /// Picks what creation will claim, such as a VMID and a node. It is recorded on the machine
    /// before [`Backend::create`] is called, and kept until that fails with `IntentLost`.
    async fn choose(&self, subject: &Subject<'_, Self>) -> Result<String, BackendError>;

    /// What the intent should be now, for a VM that is here. `None` leaves it as it is.
    async fn current_intent(&self, _: &Vm<Self>) -> Result<Option<String>, BackendError> {
        Ok(None)
    }

    /// The `providerID` that a VM made under the subject's intent will have.
    fn future_provider_id(subject: &Subject<'_, Self>) -> Option<String>;

    /// Makes the VM, powered off, or takes an `unfinished` one further, which is off too. The mark says
    /// `finished` only once every part exists. After a [definite](BackendError::is_definite) failure
    /// nothing may be left.
    async fn create(
        &self,
        subject: &Subject<'_, Self>,
        unfinished: Option<&Vm<Self>>,
        guest: &GuestData,
    ) -> Result<(), BackendError>;

    async fn power(
        &self,
        subject: &Subject<'_, Self>,
        vm: &Vm<Self>,
        action: PowerAction,
    ) -> Result<(), BackendError>;

    /// Sets what `edit` covers to the subject's spec, both now and for the next start.
    async fn edit(
        &self,
        subject: &Subject<'_, Self>,
        vm: &Vm<Self>,
        edit: &Edit,
    ) -> Result<(), BackendError>;

    /// Takes a move one step further, from whatever state it is found in, and does not wait long.
    /// `vm` is what this backend holds. An error leaves it open where the VM is, and is tried again.
    async fn advance(
        &self,
        subject: &Subject<'_, Self>,
        vm: Option<&Vm<Self>>,
        journey: &Journey<'_, Self>,
    ) -> Result<Progress, BackendError>;

    /// Whose the VM is that a user calls `id`.
    async fn holder_of(&self, id: &str) -> Result<Holder, BackendError>;

    /// Marks that VM as the subject's, if it still has no other mark, and changes nothing else.
    async fn adopt(&self, subject: &Subject<'_, Self>, id: &str) -> Result<(), BackendError>;

    /// Takes the mark off, and changes nothing else.
    async fn release(&self, subject: &Subject<'_, Self>, vm: &Vm<Self>)
    -> Result<(), BackendError>;

    /// Replaces this part of the mark, and changes nothing else. The VM may be running. Fails if
    /// the VM no longer has the subject's mark.
    async fn write_mark_state(
        &self,
        subject: &Subject<'_, Self>,
        vm: &Vm<Self>,
        state: &MarkState,
    ) -> Result<(), BackendError>;

    /// Replaces what the guest was given at its first boot with `rest`, which has no user data,
    /// so that no copy of that stays on the backend. The VM may be running, and must still boot.
    async fn remove_user_data(
        &self,
        subject: &Subject<'_, Self>,
        vm: &Vm<Self>,
        rest: &GuestData,
    ) -> Result<(), BackendError>;

    /// The files that deleting the machine leaves. With a `vm`, those are the ones that
    /// [`Backend::destroy`] will not remove though they may hold its data. With none, they are all
    /// of the machine's files, since the VM may live on where we cannot see it. Changes nothing.
    async fn leftovers(
        &self,
        subject: &Subject<'_, Self>,
        vm: Option<&Vm<Self>>,
    ) -> Result<Vec<Leftover>, BackendError>;

    /// `false` must prove that the file is gone.
    async fn is_still_there(
        &self,
        provider: &Provider,
        leftover: &Leftover,
    ) -> Result<bool, BackendError>;

    /// Removes the subject's files and then `vm`, so that the mark is the last thing to go. It is
    /// called with no `vm` only for a machine that never ran, whose VM someone else has removed.
    async fn destroy(
        &self,
        subject: &Subject<'_, Self>,
        vm: Option<&Vm<Self>>,
    ) -> Result<(), BackendError>;
}

/// One move.
pub struct Journey<'a, B: Backend> {
    pub target: &'a MoveTarget,
    /// `Gone` if it never will be reached.
    pub destination: Result<Destination<'a, B>, BackendError>,
    /// What the last step gave, unless that was lost.
    pub task: Option<&'a str>,
    /// Only for a backend that [`Backend::REMAKES_GUEST_DATA`].
    pub guest: Result<GuestData, Problem>,
}

pub struct Destination<'a, B: Backend> {
    pub backend: &'a B,
    /// The machine as it will be there.
    pub subject: Subject<'a, B>,
}

#[derive(Default)]
pub struct Discovery {
    /// Their capacities have only the totals and the storage. What guests take is worked out from `residents`.
    pub failure_domains: Vec<FailureDomain>,
    /// What the Provider declares and the backend lacks, one sentence each.
    pub shortfalls: Vec<String>,
    /// Settings that have no effect here, one sentence each.
    pub warnings: Vec<String>,
    pub residents: Vec<Resident>,
}

/// What a backend tells the reconcilers without being asked.
pub enum News<'a> {
    /// Something happened to a VM with this mark.
    Vm(&'a Identity),
    /// Storage or networks have changed, or the connection was lost.
    Estate,
    /// There is a new connection, so any other news may have been missed.
    Connected,
}

pub type Notify = Arc<dyn Fn(News<'_>) + Send + Sync>;

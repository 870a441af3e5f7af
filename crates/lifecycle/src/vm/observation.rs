//! Everything that a decision about one VirtualMachine may look at.

use std::sync::Arc;

use banlieue_api::backup::VirtualMachineBackup;
use banlieue_api::binding::{Binding, Placement};
use banlieue_api::class::VMClass;
use banlieue_api::condition::Problem;
use banlieue_api::identity::Identity;
use banlieue_api::image::VMImage;
use banlieue_api::migration::VirtualMachineMigration;
use banlieue_api::provider::{Provider, ProviderKey};
use banlieue_api::provider_class::ProviderClass;
use banlieue_api::snapshot::VirtualMachineSnapshot;
use banlieue_api::ssh_keys::AuthorizedKeys;
use banlieue_api::vm::VirtualMachine;
use banlieue_api::volume::VMVolume;
use banlieue_scheduler::{Unschedulable, View};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use super::decision::Decision;
use super::machine_view::{MachineKind, MachineView};
use super::record::Record;

/// A read-only view of the controller's caches. Any of them may be behind the API server.
pub trait Catalog: Sync {
    fn class(&self, name: &str) -> Option<Arc<VMClass>>;
    fn image(&self, name: &str) -> Option<Arc<VMImage>>;
    fn provider_class(&self, name: &str) -> Option<Arc<ProviderClass>>;
    fn provider(&self, key: ProviderKey<'_>) -> Option<Arc<Provider>>;
    /// Those that may take the namespace's new VMs.
    fn providers(&self, namespace: &str) -> Vec<Arc<Provider>>;
    fn volume(&self, namespace: &str, name: &str) -> Option<Arc<VMVolume>>;
    fn vm(&self, namespace: &str, name: &str) -> Option<Arc<VirtualMachine>>;
    fn snapshot(&self, namespace: &str, name: &str) -> Option<Arc<VirtualMachineSnapshot>>;
    fn backup(&self, namespace: &str, name: &str) -> Option<Arc<VirtualMachineBackup>>;
    /// These three give all that name the VirtualMachine `vm`.
    fn snapshots(&self, namespace: &str, vm: &str) -> Vec<Arc<VirtualMachineSnapshot>>;
    fn backups(&self, namespace: &str, vm: &str) -> Vec<Arc<VirtualMachineBackup>>;
    fn migrations(&self, namespace: &str, vm: &str) -> Vec<Arc<VirtualMachineMigration>>;
    fn job(&self, namespace: &str, name: &str) -> Option<Arc<Job>>;
    fn machine(&self, namespace: &str, name: &str) -> Option<MachineView>;
    fn kind(&self, backend: &str) -> Result<MachineKind, Problem>;
    /// Whether the watch showed the VM's deletion begin, and without `--cascade=orphan`.
    fn saw_deletion_cascade(&self, vm: &VirtualMachine) -> bool;
    /// Since when this process has watched the cluster.
    fn started_at(&self) -> Timestamp;
}

/// Gives a decision sole use of the scheduler's state.
pub trait Scheduler {
    /// Runs `decide`, and counts the placement that it chooses before any other VM is decided on.
    fn reserve(
        &self,
        seen: &Observation<'_>,
        decide: impl FnOnce(&SchedulerState<'_>) -> Decision,
    ) -> Decision;
}

pub struct SchedulerState<'a> {
    /// The Providers and VMs, without the VM that is being decided on.
    pub view: &'a View<'a>,
    /// A binding that was already sent for this version of the VM. That write may still succeed, so
    /// the decision must repeat it, or the room that is counted could differ from the room that is used.
    pub reserved: Option<&'a Binding>,
    /// Why some Providers of the namespace are not in `view`.
    pub unusable_providers: &'a [String],
}

impl SchedulerState<'_> {
    /// Adds the Providers that were not even considered to the reasons why nothing fits.
    pub fn explain(&self, mut unschedulable: Unschedulable) -> Unschedulable {
        unschedulable
            .problem
            .message
            .extend(self.unusable_providers.iter().map(|why| format!(". {why}")));
        unschedulable
    }
}

/// Something that must be read from the API server before a decision can be made.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Query {
    /// Fills [`Observation::is_uninstalling`].
    Uninstalling,
    /// Replaces [`Observation::machine`], and sets [`Observation::is_machine_live`].
    Machine,
    /// Fills [`Observation::user_data`].
    UserData,
    /// Fills [`Observation::ssh_keys`].
    SshKeys,
}

pub enum SshKeys {
    NotRead,
    Read(AuthorizedKeys),
    /// The user has to fix this. A VM that exists keeps the keys that it has.
    Unusable(Problem),
    AssumedUnchanged,
}

#[derive(Clone, Debug)]
pub enum UserData {
    /// The VM names none.
    None,
    NotRead,
    /// Decoded, with its placeholders still in it.
    Text {
        text: String,
        is_secret: bool,
    },
    /// The user has to fix this. It does not stop a VM that already exists.
    Unusable(Problem),
    /// A dry run reads no Secrets, so it assumes that the data is as it was.
    AssumedUnchanged,
}

/// Random ids that a decision may use.
pub struct FreshIds {
    pub identity: Identity,
    pub migration: String,
}

pub struct Observation<'a> {
    pub catalog: &'a dyn Catalog,
    pub namespace: String,
    pub name: String,
    pub vm: Arc<VirtualMachine>,
    pub record: Record,
    /// Why the record cannot be read. `record` then holds only enough to report the placement.
    pub invalid_record: Option<Problem>,
    /// The machine that has the VM's name. It need not belong to the VM.
    pub machine: Option<MachineView>,
    /// Whether `machine` came from the API server. No cache is trusted to say that it is gone.
    pub is_machine_live: bool,
    /// Whether the CRD of VirtualMachines is being deleted, if that has been read.
    pub is_uninstalling: Option<bool>,
    /// Whether the API server has refused to create the machine or a Job because the namespace is going.
    pub is_namespace_terminating: bool,
    /// Why the API server has refused a hook's Job in this reconcile.
    pub job_refusal: Option<String>,
    /// Whether nothing will be done, so that a clone need not wait for its snapshot.
    pub is_dry_run: bool,
    pub user_data: UserData,
    pub ssh_keys: SshKeys,
    pub now: Timestamp,
    pub fresh: FreshIds,
}

impl<'a> Observation<'a> {
    /// What the caches alone can tell.
    pub fn new(
        catalog: &'a dyn Catalog,
        vm: Arc<VirtualMachine>,
        now: Timestamp,
        fresh: FreshIds,
    ) -> Self {
        let namespace = vm.namespace().unwrap_or_default();
        let name = vm.name_any();
        let (record, invalid_record) = match Record::read(&vm) {
            Ok(record) => (record, None),
            Err(problem) => {
                (Record { binding: Binding::of(&*vm), ..Record::default() }, Some(problem))
            }
        };
        Self {
            machine: catalog.machine(&namespace, &name),
            user_data: if vm.spec.user_data.is_some() { UserData::NotRead } else { UserData::None },
            ssh_keys: match vm.spec.ssh_keys.is_empty() {
                true => SshKeys::Read(AuthorizedKeys::default()),
                false => SshKeys::NotRead,
            },
            is_machine_live: false,
            is_uninstalling: None,
            is_namespace_terminating: false,
            job_refusal: None,
            is_dry_run: false,
            catalog,
            namespace,
            name,
            vm,
            record,
            invalid_record,
            now,
            fresh,
        }
    }

    pub(super) fn live_machine(&self) -> Result<Option<&MachineView>, Query> {
        self.is_machine_live.then_some(self.machine.as_ref()).ok_or(Query::Machine)
    }

    pub(super) fn require_guest_data(&self) -> Result<(), Query> {
        match (&self.user_data, &self.ssh_keys) {
            (UserData::NotRead, _) => Err(Query::UserData),
            (_, SshKeys::NotRead) => Err(Query::SshKeys),
            _ => Ok(()),
        }
    }

    pub(super) fn is_deleting(&self) -> bool {
        self.vm.metadata.deletion_timestamp.is_some()
    }

    /// Whether the Provider there is another namespace's.
    pub(super) fn is_shared(&self, placement: &Placement) -> bool {
        placement.provider_namespace != self.namespace
    }

    pub(super) fn is_draining(&self, placement: &Placement) -> bool {
        self.catalog.provider(placement.provider_key()).is_some_and(|provider| {
            provider.draining().any(|name| name == placement.failure_domain)
        })
    }

    /// Whether nothing in the cluster says that the VM exists. After a restore from an old backup
    /// it may exist all the same, and then only its Provider's report shows that.
    pub(super) fn looks_uncreated(&self) -> bool {
        let is_restored = |machine: &MachineView| {
            machine.creation.is_empty() && machine.meta.owner_references.is_none()
        };
        self.machine.as_ref().is_none_or(is_restored)
            && self.vm.spec.adopt.is_none()
            && self.record.creation.provider_id.is_none()
    }
}

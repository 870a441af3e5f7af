//! What the reconcilers share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use banlieue_api::backup::VirtualMachineBackup;
use banlieue_api::backup_location::VMBackupLocation;
use banlieue_api::blueprint::Machine;
use banlieue_api::condition::Problem;
use banlieue_api::identity::Identity;
use banlieue_api::image::VMImage;
use banlieue_api::migration::VirtualMachineMigration;
use banlieue_api::provider::Provider;
use banlieue_api::provider_class::ProviderClass;
use banlieue_api::snapshot::{VirtualMachineRestore, VirtualMachineSnapshot};
use banlieue_api::volume::VMVolume;
use banlieue_backup::Manifest;
use banlieue_lifecycle::machine::Memory;
use banlieue_runtime::logging::AUDIT;
use banlieue_runtime::{Cache, Manager, Store, Waker, key};
use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use tokio::time::Instant;
use tracing::Instrument;

use crate::access::{Access, AccessWatches};
use crate::backup::Listers;
use crate::copies::Copies;
use crate::image::Imports;
use crate::machine::slots::Slots;
use crate::meter::Meter;
use crate::migration::source::Sources;
use crate::sweep::Sweep;
use crate::volume::marks::KnownMarks;
use crate::{Backend, BackendError, BackendEvent};

pub struct Context<B: Backend> {
    pub manager: Manager,
    /// The id of this cluster.
    pub installation: String,
    pub providers: Cache<Provider>,
    pub provider_classes: Cache<ProviderClass>,
    pub machines: Cache<B::Machine>,
    pub images: Cache<VMImage>,
    pub snapshots: Cache<VirtualMachineSnapshot>,
    pub restores: Cache<VirtualMachineRestore>,
    pub volumes: Cache<VMVolume>,
    pub backups: Cache<VirtualMachineBackup>,
    pub migrations: Cache<VirtualMachineMigration>,
    pub sources: Sources,
    /// The machines that are being reconciled.
    pub reconciling: Mutex<BTreeSet<MachineKey>>,
    pub locations: Cache<VMBackupLocation>,
    pub wakers: Arc<Wakers<B::Machine>>,
    pub access: tokio::sync::Mutex<AccessWatches>,
    /// `None` until the Provider has been reconciled once.
    pub link: SharedLink<B>,
    pub imports: Arc<Imports>,
    /// Each gives its backup's manifest, and the [version](crate::Export::version) that it has read.
    pub uploads: Arc<Copies<(Manifest, String)>>,
    /// Of VMs and of volumes. Each gives what it has read.
    pub fills: Arc<Copies<String>>,
    pub listers: Listers,
    pub sweep: Sweep,
    pub slots: Slots,
    pub started: Instant,
    /// By machine id.
    pub memories: Mutex<BTreeMap<String, Memory>>,
    /// By machine id: the other Provider's backend, while the machine migrates there.
    pub peers: Mutex<BTreeMap<String, (Access, Arc<B>)>>,
    pub volume_marks: KnownMarks,
    /// With the Provider's generation when that was read.
    pub has_peers: Mutex<Option<(Option<i64>, bool)>>,
    pub outage: tokio::sync::watch::Sender<crate::fencing::Outage>,
    pub fencing: Mutex<crate::fencing::Memory>,
    /// Where in the Provider's list of leftovers the next check begins.
    pub next_leftover: AtomicUsize,
    /// Held while a list in the Provider's status is changed, since many machines may be deleted at once.
    pub status_lists: tokio::sync::Mutex<()>,
    pub calls: CallMetrics,
    pub meter: Meter,
    /// Whether the caches hold the objects of all namespaces.
    pub is_shared: bool,
}

/// A machine's namespace and name.
pub type MachineKey = (String, String);

pub fn machine_key(machine: &impl ResourceExt) -> MachineKey {
    (machine.namespace().unwrap_or_default(), machine.name_any())
}

pub type SharedLink<B> = Arc<Mutex<Option<Result<Link<B>, Problem>>>>;

pub struct Link<B: Backend> {
    pub access: Access,
    pub backend: Arc<B>,
}

/// Closes a backend that has been replaced, once the reconciles that use it have ended.
impl<B: Backend> Drop for Link<B> {
    fn drop(&mut self) {
        let backend = self.backend.clone();
        tokio::spawn(async move {
            while Arc::strong_count(&backend) > 1 {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            backend.close().await;
        });
    }
}

impl<B: Backend> Context<B> {
    pub fn provider(&self) -> Option<Arc<Provider>> {
        self.providers.get(&key(&self.wakers.namespace, &self.wakers.provider_name))
    }

    pub fn backend(&self) -> Option<Result<Arc<B>, Problem>> {
        let link = self.link.lock();
        Some(link.as_ref()?.as_ref().map(|link| link.backend.clone()).map_err(Clone::clone))
    }

    /// `None` if it is on another Provider, or is a later machine of that name.
    pub fn machine_with(&self, namespace: &str, name: &str, id: &str) -> Option<Arc<B::Machine>> {
        let machine = self.machines.get(&key(namespace, name))?;
        (Identity::of(&*machine)?.id == id).then_some(machine)
    }

    /// Whether this is the Provider that lists the location's store, and deletes from it.
    pub fn manages(&self, location: &VMBackupLocation) -> bool {
        location.provider_name() == Some(&self.wakers.provider_name)
    }

    pub fn is_reconciling(&self, machine: &Identity) -> bool {
        self.reconciling.lock().contains(&(machine.namespace.clone(), machine.name.clone()))
    }

    pub fn release_slot(&self, machine: &MachineKey) {
        let exists =
            |(namespace, name): &MachineKey| self.machines.get(&key(namespace, name)).is_some();
        for (namespace, name) in self.slots.release(machine, exists) {
            self.wakers.machines.0.wake(key(&namespace, &name));
        }
    }

    /// Makes a call that only reads, and measures it.
    pub async fn read<T>(
        &self,
        call: &'static str,
        work: impl Future<Output = Result<T, BackendError>>,
    ) -> Result<T, BackendError> {
        let started = Instant::now();
        let result = work.instrument(tracing::debug_span!("backend", call)).await;
        let outcome =
            result.as_ref().map_or_else(|error| format!("{:?}", error.kind), |_| "Done".into());
        self.calls.count.get_or_create(&[("call", call.into()), ("result", outcome)]).inc();
        self.calls
            .seconds
            .get_or_create(&[("call", call)])
            .observe(started.elapsed().as_secs_f64());
        result
    }

    /// Makes a call that changes the backend, and writes its audit line.
    pub async fn change<T>(
        &self,
        call: &'static str,
        identity: &Identity,
        work: impl Future<Output = Result<T, BackendError>>,
    ) -> Result<T, BackendError> {
        let result = self.read(call, work).await;
        let outcome = result.as_ref().map_or_else(|error| &*error.message, |_| "accepted");
        self.audit(call, identity, outcome);
        result
    }

    pub fn audit(&self, call: &'static str, identity: &Identity, outcome: &str) {
        let Identity { namespace, name, id } = identity;
        let provider = &self.wakers.provider_name;
        tracing::info!(target: AUDIT, action = call, provider, namespace, machine = name, id, outcome, "backend change");
    }
}

/// Wakes the reconcilers that a change concerns.
pub struct Wakers<M: Machine> {
    /// The Provider's.
    pub namespace: String,
    pub provider_name: String,
    pub provider: Waker<Provider>,
    pub machines: (Waker<M>, Store<M>),
    pub images: (Waker<VMImage>, Store<VMImage>),
    pub backups: (Waker<VirtualMachineBackup>, Store<VirtualMachineBackup>),
    pub locations: Waker<VMBackupLocation>,
}

impl<M: Machine> Wakers<M> {
    pub fn provider_key(&self) -> ObjectRef<Provider> {
        key(&self.namespace, &self.provider_name)
    }

    pub fn wake_machines_and_images(&self) {
        self.machines.0.wake_where(&self.machines.1, |_| true);
        self.images.0.wake_where(&self.images.1, |_| true);
    }

    pub fn handle(&self, event: BackendEvent<'_>) {
        match event {
            BackendEvent::Vm(owner) => self.machines.0.enqueue(key(&owner.namespace, &owner.name)),
            BackendEvent::Infrastructure => self.provider.enqueue(self.provider_key()),
            // A backend that accepts connections and drops them must not defeat the back-off. What
            // is backing off is woken when the Provider's status changes.
            BackendEvent::Connected => {
                self.provider.enqueue(self.provider_key());
                for machine in self.machines.1.state() {
                    self.machines.0.enqueue(ObjectRef::from_obj(&machine));
                }
            }
        }
    }
}

#[derive(Clone)]
pub struct CallMetrics {
    count: Family<[(&'static str, String); 2], Counter>,
    seconds: Family<[(&'static str, &'static str); 1], Histogram>,
}

impl CallMetrics {
    pub fn register(manager: &Manager) -> Self {
        let histogram: fn() -> Histogram = || Histogram::new(exponential_buckets(0.005, 4.0, 9));
        Self {
            count: manager.metric(
                "backend_calls",
                "Calls to the backend, by result",
                Family::default(),
            ),
            seconds: manager.metric(
                "backend_call_seconds",
                "How long they take",
                Family::new_with_constructor(histogram),
            ),
        }
    }
}

//! The parts from which the controller's watches are connected to its reconcilers.

use std::sync::Arc;

use banlieue_api::backup::VirtualMachineBackup;
use banlieue_api::backup_location::VMBackupLocation;
use banlieue_api::class::VMClass;
use banlieue_api::cluster_api::{Cluster, CoreMachine, IPAddressClaim};
use banlieue_api::image::VMImage;
use banlieue_api::migration::VirtualMachineMigration;
use banlieue_api::names::label;
use banlieue_api::provider::Provider;
use banlieue_api::provider_class::ProviderClass;
use banlieue_api::quota::VMQuota;
use banlieue_api::snapshot::VirtualMachineSnapshot;
use banlieue_api::vm::VirtualMachine;
use banlieue_api::volume::VMVolume;
use banlieue_runtime::objects::Object;
use banlieue_runtime::{Change, Error, Manager, Next, Queue, Store, Waker, Watch, key};
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Namespace;
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher;
use kube::{Resource, ResourceExt};

use crate::claims::Claims;
use crate::context::Context;

pub const DEFAULT_CONCURRENCY: u16 = 4;

/// The watches that several reconcilers listen to, before they have started.
pub struct Watches {
    pub vms: Watch<VirtualMachine>,
    pub classes: Watch<VMClass>,
    pub images: Watch<VMImage>,
    pub providers: Watch<Provider>,
    pub provider_classes: Watch<ProviderClass>,
    pub volumes: Watch<VMVolume>,
    pub snapshots: Watch<VirtualMachineSnapshot>,
    pub backups: Watch<VirtualMachineBackup>,
    pub migrations: Watch<VirtualMachineMigration>,
    pub locations: Watch<VMBackupLocation>,
    pub quotas: Watch<VMQuota>,
    pub namespaces: Watch<Namespace>,
    pub jobs: Watch<Job>,
    pub clusters: Watch<Cluster>,
    pub core_machines: Watch<CoreMachine>,
    pub claims: Watch<IPAddressClaim>,
}

impl Watches {
    pub fn new(manager: &Manager) -> Self {
        Self {
            vms: Watch::new(manager.served()),
            classes: Watch::new(manager.cluster_api()),
            images: Watch::new(manager.cluster_api()),
            providers: Watch::new(manager.served()),
            provider_classes: Watch::new(manager.cluster_api()),
            volumes: Watch::new(manager.served()),
            snapshots: Watch::new(manager.served()),
            backups: Watch::new(manager.served()),
            migrations: Watch::new(manager.served()),
            locations: Watch::new(manager.served()),
            quotas: Watch::new(manager.served()),
            namespaces: Watch::new(manager.cluster_api()),
            jobs: Watch::filtered(manager.served(), watcher::Config::default().labels(label::HOOK)),
            clusters: Watch::new(manager.served()).optional(),
            core_machines: Watch::new(manager.served()).optional(),
            claims: Claims::watch(manager).optional(),
        }
    }
}

type Loop = Box<dyn FnOnce(Arc<Context>) -> BoxFuture<'static, ()> + Send>;

/// The reconcile loops, which start once the shared caches are full.
pub struct Loops {
    pub manager: Manager,
    loops: Vec<Loop>,
}

impl Loops {
    pub fn new(manager: Manager) -> Self {
        Self { manager, loops: Vec::new() }
    }

    pub fn push<F>(&mut self, run: impl FnOnce(Arc<Context>) -> F + Send + 'static)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.loops.push(Box::new(|context| run(context).boxed()));
    }

    /// Adds a reconciler that runs after each change to one of `watch`'s objects.
    pub fn add<K: Object, F: Future<Output = Result<Next, Error>> + Send + 'static>(
        &mut self,
        name: &'static str,
        watch: &mut Watch<K>,
        reconcile: fn(Arc<K>, Arc<Context>) -> F,
    ) -> Trigger<K> {
        let (queue, trigger) = self.queue(name, DEFAULT_CONCURRENCY, watch);
        let store = watch.store();
        self.push(move |context| async move { queue.run(&store, context, reconcile).await });
        trigger
    }

    /// A queue that each change to one of `watch`'s objects feeds. The caller has to run it.
    pub fn queue<K: Object>(
        &self,
        name: &'static str,
        concurrency: u16,
        watch: &mut Watch<K>,
    ) -> (Queue<K>, Trigger<K>) {
        let queue = Queue::new(&self.manager, name, concurrency);
        watch.on_change(queue.waker().listener());
        let trigger = Trigger { waker: queue.waker(), store: watch.store() };
        (queue, trigger)
    }

    pub async fn run(self, context: Arc<Context>) {
        join_all(self.loops.into_iter().map(|run| run(context.clone()))).await;
    }
}

/// Wakes one reconciler for the objects that a change elsewhere affects.
#[derive(Clone)]
pub struct Trigger<K: Object> {
    pub waker: Waker<K>,
    pub store: Store<K>,
}

impl<K: Object> Trigger<K> {
    pub fn on<S: Object>(
        &self,
        source: &mut Watch<S>,
        handle: impl Fn(&Self, &Change<'_, S>) + Send + Sync + 'static,
    ) {
        let trigger = self.clone();
        source.on_change(move |change| handle(&trigger, change));
    }

    /// Wakes the object called `name` in the namespace of `other`.
    pub fn wake(&self, other: &impl Resource, name: &str) {
        self.waker.wake(key(&other.namespace().unwrap_or_default(), name));
    }

    /// Wakes the affected objects in the namespace of `other`.
    pub fn wake_beside(&self, other: &impl kube::Resource, is_affected: impl Fn(&K) -> bool) {
        self.waker.wake_beside(&self.store, other, is_affected);
    }

    /// Wakes the objects in each namespace that a Provider may serve, before or after a change.
    pub fn wake_served(&self, change: &Change<'_, Provider>) {
        match versions(change).any(Provider::is_shared) {
            true => self.wake_where(|_| true),
            false => self.wake_beside(change.object, |_| true),
        }
    }

    /// Wakes the objects in a namespace whose labels have changed, since other Providers may serve it now.
    pub fn wake_relabelled(&self, change: &Change<'_, Namespace>) {
        if differs(change, |namespace| &namespace.metadata.labels) {
            let objects =
                self.store.in_namespace(change.object.metadata.name.as_deref().unwrap_or_default());
            objects.iter().for_each(|object| self.waker.wake(ObjectRef::from_obj(object)));
        }
    }

    /// Wakes the affected objects in all namespaces.
    pub fn wake_where(&self, is_affected: impl Fn(&K) -> bool) {
        self.waker.wake_where(&self.store, is_affected);
    }
}

/// Whether `part` of the object has changed, or the object has come or gone.
pub fn differs<'a, K, T: PartialEq>(change: &Change<'a, K>, part: impl Fn(&'a K) -> T) -> bool {
    change.old.map(&part) != change.new.map(&part)
}

/// The object before and after the change, as far as it existed.
pub fn versions<'a, K>(change: &Change<'a, K>) -> impl Iterator<Item = &'a K> + use<'a, K> {
    change.new.into_iter().chain(change.old)
}

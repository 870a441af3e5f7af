//! Which change wakes which reconciler.

use std::sync::Arc;

use banlieue_api::blueprint::Machine;
use banlieue_api::class::VMClass;
use banlieue_api::cluster_api::{Cluster, CoreMachine, IPAddressClaim};
use banlieue_api::image::VMImage;
use banlieue_api::names::annotation;
use banlieue_api::pin::Pin;
use banlieue_api::provider::Provider;
use banlieue_api::provider_class::ProviderClass;
use banlieue_api::vm::VirtualMachine;
use banlieue_runtime::objects::{Object, is_deleting};
use banlieue_runtime::{Change, Queue, Role, Waker, Watch, key};
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;

use crate::claims::{Claims, claimant_of};
use crate::cluster_api::{self, Core};
use crate::concerns::{self, Concerned};
use crate::context::Context;
use crate::liveness;
use crate::machines::{Kind, Machines};
use crate::overtaken::Newborns;
use crate::placements::Placements;
use crate::sources::Sources;
use crate::{drain, image, in_use, metrics, pools, release, unattended, vm};

const VM_CONCURRENCY: u16 = 16;
pub const OTHER_CONCURRENCY: u16 = 4;

pub type Loop = Box<dyn FnOnce(Arc<Context>) -> BoxFuture<'static, ()> + Send>;

/// The controller before it runs. Each machine kind is added with [`Controller::with`].
pub struct Controller {
    role: Role,
    vms: Watch<VirtualMachine>,
    providers: Watch<Provider>,
    provider_classes: Watch<ProviderClass>,
    images: Watch<VMImage>,
    clusters: Watch<Cluster>,
    core_machines: Watch<CoreMachine>,
    claims: Watch<IPAddressClaim>,
    watch_filter: Option<String>,
    placements: Arc<Placements>,
    vm_queue: Queue<VirtualMachine>,
    provider_holds: Queue<Provider>,
    newborns: Newborns,
    machines: Machines,
    loops: Vec<Loop>,
}

impl Controller {
    /// With a `watch_filter`, only VMs and Cluster API's objects that are labelled with it are reconciled.
    pub fn new(mut role: Role, watch_filter: Option<String>) -> Self {
        role.events = role.events.deferred();
        let (mut vms, providers) = (Watch::new(role.served()), Watch::new(role.served()));
        // It listens first, since the release of a machine asks it.
        let newborns = Newborns::default();
        vms.on_change(newborns.listener());
        let provider_classes = Watch::new(role.cluster_api());
        let vm_queue = Queue::new(&role, "virtualmachine", VM_CONCURRENCY);
        let placements = Placements::new(
            vms.store(),
            providers.store(),
            provider_classes.store(),
            vm_queue.waker(),
        );
        Self {
            vms,
            providers,
            provider_classes,
            vm_queue,
            images: Watch::new(role.cluster_api()),
            clusters: Watch::new(role.served()).optional(),
            core_machines: Watch::new(role.served()).optional(),
            claims: Claims::watch(&role).optional(),
            watch_filter,
            placements: Arc::new(placements),
            provider_holds: Queue::new(&role, "provider-in-use", OTHER_CONCURRENCY),
            newborns,
            machines: Machines::default(),
            loops: Vec::new(),
            role,
        }
    }

    /// Lets the controller place VMs on the backend of the machine kind `M`.
    pub fn with<M: Machine>(mut self) -> Self {
        let mut machines = Watch::<M>::new(self.role.served());
        machines.on_change(tell(&self.placements, Placements::machine_changed));
        let shared = cluster_api::Wiring {
            clusters: &mut self.clusters,
            core_machines: &mut self.core_machines,
            claims: &mut self.claims,
            providers: &mut self.providers,
            provider_classes: &mut self.provider_classes,
            images: &mut self.images,
        };
        let (run, waker) = cluster_api::wire(&self.role, &mut machines, shared);
        self.loops.push(run);
        self.placements.add_kind(machines.store(), waker);
        let releases = Queue::<M>::new(&self.role, "machine-release", OTHER_CONCURRENCY);
        let (vms, holds, release) =
            (self.vm_queue.waker(), self.provider_holds.waker(), releases.waker());
        let store = machines.store();
        self.vms.on_change({
            let (store, release) = (store.clone(), release.clone());
            move |change| {
                if store.get(&namesake(change.object)).is_some_and(|machine| is_deleting(&*machine))
                {
                    release.wake(namesake(change.object));
                }
            }
        });
        let kind = Kind::watch(&self.role, machines, move |change: &Change<'_, M>| {
            vms.wake(namesake(change.object));
            if is_deleting(change.object) {
                release.wake(namesake(change.object));
            }
            let [old, new] = [change.old, change.new]
                .map(|machine| Some(&machine?.settings().provider_ref.name));
            if old != new {
                let namespace = change.object.namespace().unwrap_or_default();
                old.into_iter()
                    .chain(new)
                    .for_each(|provider| holds.wake(key(&namespace, provider)));
            }
        });
        self.machines.add(kind);
        self.loops.push(Box::new(|context| {
            async move { releases.run(&store, context, release::reconcile).await }.boxed()
        }));
        self
    }

    pub async fn run(self) {
        let Self {
            role,
            mut vms,
            mut providers,
            mut provider_classes,
            mut images,
            clusters,
            core_machines,
            mut claims,
            watch_filter,
            placements,
            vm_queue,
            provider_holds,
            newborns,
            machines,
            mut loops,
        } = self;
        loops.push(pools::wire(&role, &mut vms, &mut images));
        loops.push(liveness::wire(&role, &mut providers));
        let mut volumes = Watch::new(role.served());
        loops.extend(unattended::wire(
            &role,
            &mut vms,
            &mut volumes,
            &mut providers,
            (vm_queue.waker(), provider_holds.waker()),
        ));
        let mut classes = Watch::<VMClass>::new(role.cluster_api());
        let image_queue = Queue::new(&role, "vmimage", OTHER_CONCURRENCY);
        let drains = Queue::new(&role, "provider-drain", OTHER_CONCURRENCY);
        let class_holds = Queue::new(&role, "vmclass-in-use", OTHER_CONCURRENCY);
        let image_holds = Queue::new(&role, "vmimage-in-use", OTHER_CONCURRENCY);

        vms.on_change(tell(&placements, Placements::vm_changed));
        vms.on_change(vm_queue.waker().listener());
        vms.on_change(metrics::listener(&role));
        vms.on_change(wake_drains(&providers, drains.waker()));
        providers.on_change(drains.waker().listener());
        vms.on_change(wake_holds(class_holds.waker(), image_holds.waker(), provider_holds.waker()));

        classes.on_change(class_holds.waker().listener());
        classes.on_change(wake_vms(&vms, &vm_queue, concerns::class));
        images.on_change(image_holds.waker().listener());
        images.on_change(image_queue.waker().listener());
        images.on_change(wake_vms(&vms, &vm_queue, concerns::image));
        providers.on_change(provider_holds.waker().listener());
        providers.on_change(wake_vms(&vms, &vm_queue, concerns::login));
        providers.on_change(tell(&placements, Placements::provider_changed));
        providers.on_change({
            let (waker, images) = (image_queue.waker(), images.store());
            move |change| {
                waker.wake_where(&images, |_| change.old.is_none() || change.new.is_none())
            }
        });
        provider_classes.on_change(tell(&placements, Placements::provider_class_changed));

        let (waker, store) = (vm_queue.waker(), vms.store());
        claims.on_install(move || {
            waker.wake_where(&store, |vm| !vm.annotations().contains_key(annotation::PROVIDER_ID))
        });
        let waker = vm_queue.waker();
        claims.on_change(move |change| {
            claimant_of::<VirtualMachine>(change).inspect(|name| {
                waker.wake(key(&change.object.namespace().unwrap_or_default(), name))
            });
        });

        let sources = Sources::start(&role, vm_queue.waker());
        vms.on_change(sources.listener());
        let context = Arc::new(Context {
            newborns,
            provider_classes: provider_classes.start(&role),
            claims: Claims::new(&role, claims.start(&role)),
            core: Core { clusters: clusters.start(&role), machines: core_machines.start(&role) },
            watch_filter,
            vms: vms.start(&role),
            classes: classes.start(&role),
            images: images.start(&role),
            providers: providers.start(&role),
            volumes: volumes.start(&role),
            vm_waker: vm_queue.waker(),
            machines,
            placements,
            sources,
            role,
        });
        // Nothing is placed until the ledger holds every earlier placement.
        tokio::join!(
            context.vms.synced(),
            context.classes.synced(),
            context.images.synced(),
            context.providers.synced(),
            context.provider_classes.synced(),
            context.volumes.synced(),
            context.machines.synced(),
        );
        tracing::info!("watching");
        tokio::join!(
            vm_queue.run(&context.vms, context.clone(), vm::reconcile),
            image_queue.run(&context.images, context.clone(), image::reconcile),
            drains.run(&context.providers, context.clone(), drain::reconcile),
            class_holds.run(&context.classes, context.clone(), in_use::class),
            image_holds.run(&context.images, context.clone(), in_use::image),
            provider_holds.run(&context.providers, context.clone(), in_use::provider),
            join_all(loops.into_iter().map(|run| run(context.clone()))),
        );
    }
}

/// A machine has the namespace and name of its VirtualMachine.
fn namesake<K: Object>(object: &impl ResourceExt) -> ObjectRef<K> {
    key(&object.namespace().unwrap_or_default(), &object.name_any())
}

fn wake_vms<K: Object>(
    vms: &Watch<VirtualMachine>,
    queue: &Queue<VirtualMachine>,
    concerns: for<'a> fn(&Change<'a, K>) -> Concerned<'a>,
) -> impl Fn(&Change<'_, K>) + use<K> {
    let (store, waker) = (vms.store(), queue.waker());
    move |change| {
        concerns(change).into_iter().for_each(|concerned| waker.wake_where(&store, concerned))
    }
}

pub fn tell<K: Object>(
    placements: &Arc<Placements>,
    hear: fn(&Placements, &Change<'_, K>),
) -> impl Fn(&Change<'_, K>) + use<K> {
    let placements = placements.clone();
    move |change| hear(&placements, change)
}

fn wake_drains(
    providers: &Watch<Provider>,
    waker: Waker<Provider>,
) -> impl Fn(&Change<'_, VirtualMachine>) + use<> {
    let providers = providers.store();
    move |change| {
        let namespace = change.object.namespace().unwrap_or_default();
        for scheduled in change
            .old
            .into_iter()
            .chain(change.new)
            .filter_map(|vm| vm.status.as_ref()?.scheduled.as_ref())
        {
            let provider = key(&namespace, &scheduled.provider_name);
            if providers.get(&provider).is_some_and(|provider| provider.draining().next().is_some())
            {
                waker.wake(provider);
            }
        }
    }
}

fn wake_holds(
    classes: Waker<VMClass>,
    images: Waker<VMImage>,
    providers: Waker<Provider>,
) -> impl Fn(&Change<'_, VirtualMachine>) {
    move |change| {
        let uses = |vm: &VirtualMachine| {
            let placement = [annotation::PLACEMENT, annotation::MOVE]
                .map(|key| vm.annotations().get(key).cloned());
            (vm.uid(), vm.spec.class_ref.clone(), vm.metadata.finalizers.clone(), placement)
        };
        if change.old.map(uses) == change.new.map(uses) {
            return;
        }
        for vm in change.old.into_iter().chain(change.new) {
            let Some(pin) = Pin::of(vm) else { continue };
            classes.wake(ObjectRef::new(&vm.spec.class_ref.name));
            vm.spec.image_name().inspect(|name| images.wake(ObjectRef::new(name)));
            pin.placements().for_each(|placement| {
                providers.wake(key(&pin.identity.namespace, &placement.provider))
            });
        }
    }
}

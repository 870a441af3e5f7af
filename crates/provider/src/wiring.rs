//! Which change wakes which reconciler.

use std::sync::Arc;
use std::time::Duration;

use banlieue_api::blueprint::Machine;
use banlieue_api::image::VMImage;
use banlieue_api::names::annotation;
use banlieue_api::provider::Provider;
use banlieue_api::provider_class::ProviderClass;
use banlieue_api::snapshot::VmTask;
use banlieue_api::volume::VMVolume;
use banlieue_runtime::objects::Object;
use banlieue_runtime::{Cache, Change, Manager, Queue, RoleOptions, Scope, StartError, Watch, key};
use futures::StreamExt;
use futures::future::OptionFuture;
use k8s_openapi::NamespaceResourceScope;
use kube::runtime::watcher;
use kube::{Api, ResourceExt};
use parking_lot::Mutex;

use crate::console::{self, Listener};
use crate::context::{CallMetrics, Context, SharedLink, Wakers};
use crate::copies::Copies;
use crate::meter::{self, UsageGauges};
use crate::migration::removal;
use crate::migration::source::{SourceBackend, Sources};
use crate::{Backend, HIGH_AVAILABILITY, backup, image, machine, provider, sweep, volume};

const IMAGE_CONCURRENCY: u16 = 2;
const VOLUME_CONCURRENCY: u16 = 4;
const FILLS_AT_ONCE: usize = 2;
/// Long enough for a creation. Each backend call has a shorter deadline of its own.
const DEADLINE: Duration = Duration::from_secs(600);
const CLOSING: Duration = Duration::from_secs(5);

/// Serves one Provider until the process is told to stop. Without a `console_port` it takes no sessions.
pub async fn serve<B: Backend>(
    provider_name: &str,
    console_port: Option<u16>,
    sources: &[SourceBackend],
    options: &RoleOptions,
) -> Result<(), StartError> {
    let name = format!("provider-{}", B::Machine::BACKEND);
    let link = SharedLink::<B>::default();
    let mut failure = Ok(());
    let work = async |manager| {
        // A standby does not listen, so the API server's proxy finds only the replica that works.
        match OptionFuture::from(console_port.map(Listener::bind)).await.transpose() {
            Ok(listener) => run_with(manager, provider_name, link.clone(), sources, listener).await,
            Err(error) => failure = Err(error),
        }
    };
    let result =
        Manager::run(&name, Scope::Provider(provider_name), options, work).await.and(failure);
    let last = link.lock().take();
    if let Some(Ok(link)) = last {
        let _ = tokio::time::timeout(CLOSING, link.backend.close()).await;
    }
    result
}

/// Runs the reconcilers for ever. `link` is where they keep the open backend.
pub async fn run<B: Backend>(manager: Manager, provider_name: &str, link: SharedLink<B>) {
    run_with(manager, provider_name, link, &[SourceBackend::of::<B>()], None).await;
}

/// Only a shared Provider has the right to watch other namespaces, so the reconcilers start over
/// whenever it becomes or stops being one.
async fn run_with<B: Backend>(
    manager: Manager,
    provider_name: &str,
    link: SharedLink<B>,
    sources: &[SourceBackend],
    listener: Option<Listener>,
) {
    let (sender, mut is_shared) = tokio::sync::watch::channel(false);
    let mut provider = Watch::<Provider>::named(manager.served(), provider_name);
    provider.on_change(move |change| {
        sender.send_replace(change.object.is_shared());
    });
    let provider = provider.start(&manager);
    provider.synced().await;
    let lasting = Lasting {
        calls: CallMetrics::register(&manager),
        gauges: UsageGauges::register(&manager),
        sources: sources.into(),
        listener,
    };
    loop {
        let was_shared = *is_shared.borrow();
        let reach = Reach { manager: manager.clone(), is_shared: was_shared };
        tokio::select! {
            biased;
            _ = is_shared.wait_for(|now| *now != was_shared) => *link.lock() = None,
            () = reconcile_all(reach, provider_name, link.clone(), &lasting) => return,
        }
    }
}

/// What stays when the reconcilers start over.
struct Lasting {
    calls: CallMetrics,
    gauges: UsageGauges,
    sources: Vec<SourceBackend>,
    listener: Option<Listener>,
}

/// The namespaces whose objects a provider watches.
struct Reach {
    manager: Manager,
    is_shared: bool,
}

impl Reach {
    fn api<K: Object<Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        if self.is_shared { self.manager.cluster_api() } else { self.manager.served() }
    }
}

async fn reconcile_all<B: Backend>(
    reach: Reach,
    provider_name: &str,
    link: SharedLink<B>,
    Lasting { calls, gauges, sources, listener }: &Lasting,
) {
    let manager = reach.manager.clone();
    let namespace = manager.namespace.clone().unwrap_or_default();
    let named =
        watcher::Config::default().fields(&format!("spec.providerRef.name={provider_name}"));
    // Providers in other namespaces may have the same name.
    let home = namespace.clone();
    let mut machines = Watch::<B::Machine>::filtered(reach.api(), named)
        .only(move |machine| machine.provider_key().0 == home);
    let mut providers = Watch::<Provider>::named(manager.served(), provider_name);
    let mut provider_classes = Watch::<ProviderClass>::new(manager.cluster_api());
    let mut images = Watch::<VMImage>::new(manager.cluster_api());
    let machine_queue = Queue::new(&manager, "machine", B::WORKERS).with_deadline(DEADLINE);
    let provider_queue = Queue::new(&manager, "provider", 1).with_deadline(DEADLINE);
    let image_queue = Queue::new(&manager, "vmimage", IMAGE_CONCURRENCY).with_deadline(DEADLINE);
    let mut backups = Watch::new(reach.api());
    let mut locations = Watch::new(manager.served());
    let backup_queue = Queue::new(&manager, "backup", VOLUME_CONCURRENCY).with_deadline(DEADLINE);
    let location_queue =
        Queue::new(&manager, "location", IMAGE_CONCURRENCY).with_deadline(DEADLINE);
    let wakers = Arc::new(Wakers {
        namespace,
        provider_name: provider_name.into(),
        provider: provider_queue.waker(),
        machines: (machine_queue.waker(), machines.store()),
        images: (image_queue.waker(), images.store()),
        backups: (backup_queue.waker(), backups.store()),
        locations: location_queue.waker(),
    });
    let uploads = backup::wire(&mut backups, &mut locations, &mut machines, &wakers);
    let mut migrations = Watch::new(reach.api());
    let migration_queue =
        Queue::new(&manager, "migration", VOLUME_CONCURRENCY).with_deadline(DEADLINE);
    migrations.on_change(migration_queue.waker().listener());
    let fills = Arc::new(Copies::new(FILLS_AT_ONCE));
    machines.on_change({
        let fills = fills.clone();
        move |change| {
            if change.new.is_none() {
                fills.stop_for(change.object);
            }
        }
    });

    let mut volumes = Watch::<VMVolume>::new(reach.api());
    let volume_queue = Queue::new(&manager, "vmvolume", VOLUME_CONCURRENCY).with_deadline(DEADLINE);
    volume::wiring::wire(
        &mut volumes,
        &mut machines,
        providers.store(),
        volume_queue.waker(),
        &wakers,
    );
    machines.on_change(wake_neighbours(wakers.clone()));

    // `clusterctl move` strips a machine's annotations before it deletes it, so the version before that is kept.
    let (moved_out, moved) = futures::channel::mpsc::unbounded();
    machines.on_change(move |change| {
        let is_leaving =
            |it: &B::Machine| it.annotations().contains_key(annotation::DELETE_FOR_MOVE);
        if let Some(old) = change.old.filter(|old| !is_leaving(old) && is_leaving(change.object)) {
            let _ = moved_out.unbounded_send(old.clone());
        }
    });
    let imports = Arc::new(image::Imports::default());
    images.on_change(image_queue.waker().listener());
    images.on_change({
        let imports = imports.clone();
        move |change| {
            if change.new.is_none() {
                imports.stop(change.object);
            }
        }
    });
    machines.on_change(machine_queue.waker().listener());
    machines.on_change({
        let wakers = wakers.clone();
        let providers = providers.store();
        let imports = imports.clone();
        move |change| {
            let provider = providers.get(&wakers.provider_key());
            let is_listed = provider.is_some_and(|it| {
                it.has_unclaimed_vm(
                    &change.object.namespace().unwrap_or_default(),
                    &change.object.name_any(),
                )
            });
            if is_listed || change.new.is_none() {
                wakers.provider.enqueue(wakers.provider_key());
            }
            let booted_from = |machine: &B::Machine| machine.blueprint().images();
            if change.new.is_none()
                || change.old.is_some_and(|old| {
                    !change.is_status_only() && booted_from(old) != booted_from(change.object)
                })
            {
                wakers.images.0.wake_where(&wakers.images.1, |image| imports.has_leftovers(image));
            }
        }
    });
    providers.on_change(provider_queue.waker().listener());
    let fencing_queue = Queue::new(&manager, "fencing", 1).with_deadline(DEADLINE);
    let outage = crate::fencing::wire(&mut providers, fencing_queue.waker());
    let abandoned_queue = Queue::new(&manager, "abandoned", 1).with_deadline(DEADLINE);
    providers.on_change({
        let waker = abandoned_queue.waker();
        move |change| {
            if !change.object.abandoned_vms().is_empty() {
                waker.wake(kube::runtime::reflector::ObjectRef::from_obj(change.object));
            }
        }
    });
    providers.on_change({
        let wakers = wakers.clone();
        let volume_waker = volume_queue.waker();
        let volumes = volumes.store();
        move |change| {
            // Capacities change often, and no machine, image or volume depends on them.
            let relevant = |provider: &Provider| {
                let mut status = provider.status.clone().unwrap_or_default();
                status
                    .failure_domains
                    .iter_mut()
                    .for_each(|domain| domain.attributes.capacity = None);
                let requests = (
                    provider.is_paused(),
                    Vec::from_iter(provider.fenced().map(String::from)),
                    provider.annotations().get(annotation::TAKE_OVER).cloned(),
                );
                (provider.uid(), requests, status.conditions, status.failure_domains)
            };
            if change.old.map(relevant) != change.new.map(relevant) {
                wakers.wake_machines_and_images();
                volume_waker.wake_where(&volumes, |_| true);
            } else if change
                .old
                .is_some_and(|old| old.abandoned_vms().len() > change.object.abandoned_vms().len())
            {
                volume_waker.wake_where(&volumes, |_| true);
            }
        }
    });
    provider_classes.on_change({
        let wakers = wakers.clone();
        move |change| {
            if !change.is_status_only() {
                wakers.provider.wake(wakers.provider_key());
            }
        }
    });

    let context = Arc::new(Context::<B> {
        installation: crate::installation::read(&manager).await,
        providers: providers.start(&manager),
        provider_classes: provider_classes.start(&manager),
        machines: machines.start(&manager),
        images: images.start(&manager),
        snapshots: watch_tasks(&reach, &wakers),
        restores: watch_tasks(&reach, &wakers),
        volumes: volumes.start(&manager),
        backups: backups.start(&manager),
        migrations: migrations.start(&manager),
        sources: Sources::new(sources),
        reconciling: Mutex::default(),
        locations: locations.start(&manager),
        uploads,
        fills,
        listers: Default::default(),
        access: Default::default(),
        link,
        imports,
        sweep: Default::default(),
        slots: Default::default(),
        started: tokio::time::Instant::now(),
        memories: Mutex::default(),
        peers: Mutex::default(),
        volume_marks: Mutex::default(),
        has_peers: Mutex::default(),
        outage,
        fencing: Mutex::default(),
        next_leftover: Default::default(),
        status_lists: Default::default(),
        calls: calls.clone(),
        meter: Default::default(),
        is_shared: reach.is_shared,
        wakers,
        manager,
    });
    tokio::join!(
        context.providers.synced(),
        context.provider_classes.synced(),
        context.machines.synced(),
        context.images.synced(),
        context.snapshots.synced(),
        context.restores.synced(),
        context.volumes.synced(),
        context.backups.synced(),
        context.migrations.synced(),
        context.locations.synced(),
    );
    tracing::info!(provider = provider_name, namespace = context.wakers.namespace, "watching");
    if context.provider().is_none() {
        tracing::warn!("there is no such Provider yet; check --provider-name and --namespace");
    }
    tokio::join!(
        provider_queue.run(&context.providers, context.clone(), provider::reconcile),
        abandoned_queue.run(&context.providers, context.clone(), machine::abandoned::reconcile),
        fencing_queue.run(&context.providers, context.clone(), crate::fencing::reconcile),
        machine_queue.run(&context.machines, context.clone(), machine::reconcile),
        image_queue.run(&context.images, context.clone(), image::reconcile),
        volume_queue.run(&context.volumes, context.clone(), volume::detached::reconcile),
        backup_queue.run(&context.backups, context.clone(), backup::reconcile),
        location_queue.run(&context.locations, context.clone(), backup::reconcile_location),
        migration_queue.run(&context.migrations, context.clone(), removal::reconcile),
        moved.for_each_concurrent(usize::from(B::WORKERS), |it| machine::hand_over(&context, it)),
        sweep::run(&context),
        meter::run(&context, gauges),
        OptionFuture::from(listener.as_ref().map(|it| console::run(
            context.clone(),
            reach.api(),
            it
        ))),
    );
}

fn watch_tasks<K: VmTask, M: Machine>(reach: &Reach, wakers: &Arc<Wakers<M>>) -> Cache<K> {
    let mut tasks = Watch::<K>::new(reach.api());
    let wakers = wakers.clone();
    tasks.on_change(move |change| {
        let is_admitted = |task: &K| task.report().is_some_and(|status| status.admitted);
        if !change.is_status_only() || change.old.map(is_admitted) != change.new.map(is_admitted) {
            let namespace = change.object.namespace().unwrap_or_default();
            wakers.machines.0.wake(key(&namespace, change.object.vm_name()));
        }
    });
    tasks.start(&reach.manager)
}

/// A rule that keeps two VMs apart can be made only once both are highly available.
fn wake_neighbours<M: Machine>(wakers: Arc<Wakers<M>>) -> impl Fn(&Change<'_, M>) {
    move |change| {
        let availability = |machine: &M| {
            machine.settings().high_availability.as_ref()?;
            let status = machine.report().0;
            Some((status.baseline.get(HIGH_AVAILABILITY).cloned(), status.failure_domain))
        };
        if change.old.and_then(availability) != change.new.and_then(availability) {
            let name = change.object.name_any();
            wakers.machines.0.wake_beside(&wakers.machines.1, change.object, |other| {
                let mut named = other
                    .settings()
                    .high_availability
                    .iter()
                    .flat_map(|failover| &failover.apart_from);
                named.any(|neighbour| neighbour.name == name)
            });
        }
    }
}

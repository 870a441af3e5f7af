//! Puts the controller together, and says which change wakes the VirtualMachine reconciler.

use std::sync::Arc;

use banlieue_api::blueprint::Machine;
use banlieue_api::image::VMImage;
use banlieue_api::names::annotation;
use banlieue_api::provider::Provider;
use banlieue_api::vm::VirtualMachine;
use banlieue_runtime::objects::is_deleting;
use banlieue_runtime::{Change, Manager, Queue, Waker, Watch};
use kube::ResourceExt;

use crate::cache_check::CacheCheck;
use crate::cascade::CascadingDeletions;
use crate::claimant::claimant_of;
use crate::claims::Claims;
use crate::cluster_api::{self, Core};
use crate::context::Context;
use crate::finalizer_race::FinalizerRaces;
use crate::machines::{Client, Machines};
use crate::placements::Placements;
use crate::sources::Sources;
use crate::tenant_secrets::{self, SecretMeta};
use crate::tenants::Tenants;
use crate::wiring::{DEFAULT_CONCURRENCY, Loops, Trigger, Watches, differs, versions};
use crate::{
    affected_by, backups, drain, image, in_use, liveness, metrics, migrations, pools, quotas,
    release, schedules, services, unattended, vm, volume_sources,
};

const VM_CONCURRENCY: u16 = 16;

/// The controller before it runs. Each machine kind is added with [`Controller::with`].
pub struct Controller {
    loops: Loops,
    watches: Watches,
    watch_filter: Option<String>,
    placements: Arc<Placements>,
    finalizer_races: FinalizerRaces,
    cascading_deletions: CascadingDeletions,
    cache_check: CacheCheck,
    machines: Machines,
    vms: Trigger<VirtualMachine>,
    providers_in_use: Trigger<Provider>,
    drains: Trigger<Provider>,
    tasks: unattended::Tasks,
    tenant_secrets: (Watch<SecretMeta>, Waker<SecretMeta>),
}

impl Controller {
    /// With a `watch_filter`, only VMs and Cluster API's objects that are labelled with it are reconciled.
    pub fn new(mut manager: Manager, watch_filter: Option<String>) -> Self {
        manager.events = manager.events.deferred();
        let mut watches = Watches::new(&manager);
        let queue = Queue::new(&manager, "virtualmachine", VM_CONCURRENCY);
        let vms = Trigger { waker: queue.waker(), store: watches.vms.store() };

        // These listen first, because the reconcilers that later listeners wake read them.
        let finalizer_races = FinalizerRaces::default();
        watches.vms.on_change(finalizer_races.listener());
        let cascading_deletions = CascadingDeletions::default();
        watches.vms.on_change(cascading_deletions.listener());
        let cache_check = CacheCheck::default();
        watches.vms.on_change(cache_check.arrivals.listener());
        let mut loops = Loops::new(manager);
        let quotas = quotas::wire(&mut loops, &mut watches);
        let placements = Placements::new(&mut watches, queue.waker(), Some(quotas));
        watches.vms.on_change(queue.waker().listener());

        loops.push(|context| async move {
            queue.run(&context.vms, context.clone(), vm::reconcile).await
        });
        let providers_in_use = in_use::wire(&mut loops, &mut watches);
        let drains = drain::wire(&mut loops, &mut watches);
        let tasks = unattended::wire(&mut loops, &mut watches);
        let mut secrets = tenant_secrets::watch(&loops.manager);
        let secret_waker =
            loops.add("tenant-secret", &mut secrets, tenant_secrets::reconcile).waker;
        let machines = Machines::default();
        Self {
            loops,
            watches,
            watch_filter,
            placements,
            finalizer_races,
            cascading_deletions,
            cache_check,
            machines,
            vms,
            providers_in_use,
            drains,
            tasks,
            tenant_secrets: (secrets, secret_waker),
        }
    }

    /// Lets the controller place VMs on the backend of the machine kind `M`.
    pub fn with<M: Machine>(mut self) -> Self {
        let manager = self.loops.manager.clone();
        let mut machines = Watch::<M>::new(manager.served());
        let standalone = Queue::new(&manager, "machine", DEFAULT_CONCURRENCY);
        self.placements.add_kind(&mut machines, standalone.waker());
        cluster_api::wire(&mut self.loops, &mut self.watches, &mut machines, standalone);

        let queue = Queue::new(&manager, "machine-release", DEFAULT_CONCURRENCY);
        let releases = Trigger { waker: queue.waker(), store: machines.store() };
        // A machine has the namespace and name of its VirtualMachine.
        releases.on(&mut self.watches.vms, |releases, Change { object: vm, new, .. }| {
            let machine =
                banlieue_runtime::key(&vm.namespace().unwrap_or_default(), &vm.name_any());
            if releases
                .store
                .get(&machine)
                .is_some_and(|machine| is_deleting(&*machine) || new.is_none())
            {
                releases.waker.wake(machine);
            }
        });
        let races = self.finalizer_races.clone();
        releases.on(&mut machines, move |releases, change| {
            if release::is_due(change.object, &races) {
                releases.wake(change.object, &change.object.name_any());
            }
        });
        self.providers_in_use.on(&mut machines, |providers, change| {
            if differs(change, |machine| &machine.settings().provider_ref) {
                versions(change).map(M::provider_key).for_each(|(home, name)| {
                    providers.waker.wake(banlieue_runtime::key(home, name))
                });
            }
        });
        self.tasks.follow(&mut machines);
        drain::follow(&self.drains, &mut machines);
        machines.on_change(tenant_secrets::listener(self.tenant_secrets.1.clone()));
        self.machines.add(Client::watch(&manager, machines, self.vms.clone()));
        self.loops.push(|context| async move {
            queue.run(&releases.store, context, release::reconcile).await
        });
        self
    }

    pub async fn run(mut self) {
        let manager = self.loops.manager.clone();
        self.wire_vms();
        let Self { loops, watches, vms, placements, cache_check, .. } = &mut self;
        let source_changed = pools::wire(loops, watches);
        liveness::wire(loops, watches);
        crate::abandoned::wire(loops, watches);
        backups::wire(loops, watches);
        migrations::wire(loops, watches, vms);
        schedules::wire(loops, watches);
        crate::sets::wire(loops, watches);
        vms.on(&mut watches.jobs, |vms, Change { object: job, .. }| {
            banlieue_lifecycle::vm::vm_of_job(job).inspect(|name| vms.wake(*job, name));
        });
        volume_sources::wire(loops, watches);
        services::wire(loops, watches, placements);
        let images: Trigger<VMImage> = loops.add("vmimage", &mut watches.images, image::reconcile);
        images.on(&mut watches.providers, |images, change| {
            images.wake_where(|_| change.old.is_none() || change.new.is_none());
        });
        watches.vms.on_change(metrics::listener(&manager));
        let arrivals = cache_check.arrivals.clone();
        let sources = Sources::start(&manager, arrivals, vms.waker.clone(), source_changed);
        watches.vms.on_change(sources.listener());

        let watches = self.watches;
        let context = Arc::new(Context {
            tenants: Tenants::new(&watches),
            vms: watches.vms.start(&manager),
            classes: watches.classes.start(&manager),
            images: watches.images.start(&manager),
            providers: watches.providers.start(&manager),
            provider_classes: watches.provider_classes.start(&manager),
            volumes: watches.volumes.start(&manager),
            snapshots: watches.snapshots.start(&manager),
            backups: watches.backups.start(&manager),
            migrations: watches.migrations.start(&manager),
            locations: watches.locations.start(&manager),
            quotas: watches.quotas.start(&manager),
            namespaces: watches.namespaces.start(&manager),
            tenant_secrets: self.tenant_secrets.0.start(&manager),
            jobs: watches.jobs.start(&manager),
            admitted: Default::default(),
            claims: Claims::new(&manager, watches.claims.start(&manager)),
            core: Core {
                clusters: watches.clusters.start(&manager),
                machines: watches.core_machines.start(&manager),
            },
            finalizer_races: self.finalizer_races,
            cascading_deletions: self.cascading_deletions,
            cache_check: self.cache_check,
            watch_filter: self.watch_filter,
            started_at: banlieue_api::env::now(),
            unclaimed_lists: Default::default(),
            vm_waker: self.vms.waker,
            machines: self.machines,
            placements: self.placements,
            sources,
            manager,
        });
        // Nothing is placed until the ledger holds every earlier placement.
        tokio::join!(
            context.vms.synced(),
            context.classes.synced(),
            context.images.synced(),
            context.providers.synced(),
            context.provider_classes.synced(),
            context.volumes.synced(),
            context.snapshots.synced(),
            context.backups.synced(),
            context.migrations.synced(),
            context.locations.synced(),
            context.quotas.synced(),
            context.namespaces.synced(),
            context.tenant_secrets.synced(),
            context.jobs.synced(),
            context.machines.synced(),
        );
        tracing::info!("watching");
        self.loops.run(context).await;
    }

    fn wire_vms(&mut self) {
        let Self { vms, watches, .. } = self;
        vms.on(&mut watches.classes, affected_by::class);
        let providers = watches.providers.store();
        vms.on(&mut watches.images, move |vms, change| affected_by::image(vms, &providers, change));
        vms.on(&mut watches.namespaces, Trigger::wake_relabelled);
        vms.on(&mut watches.providers, affected_by::login);
        vms.on(&mut watches.volumes, |vms, change| {
            let name = change.object.name_any();
            vms.wake_beside(change.object, |vm| vm.spec.volumes.iter().any(|it| it.name == name));
        });
        vms.on(&mut watches.snapshots, affected_by::snapshot);
        vms.on(&mut watches.backups, affected_by::backup);
        vms.on(&mut watches.vms, affected_by::original);
        vms.on(&mut watches.claims, |vms, change| {
            claimant_of::<VirtualMachine>(change).inspect(|name| vms.wake(change.object, name));
        });
        let vms = vms.clone();
        watches.claims.on_install(move || {
            vms.wake_where(|vm| !vm.annotations().contains_key(annotation::PROVIDER_ID));
        });
    }
}

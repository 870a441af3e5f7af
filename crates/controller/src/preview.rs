//! A controller over a fixed set of objects. It decides as the real one does, and writes nothing.

use banlieue_api::backup::VirtualMachineBackup;
use banlieue_api::quota::VMQuota;
use banlieue_api::snapshot::VirtualMachineSnapshot;
use banlieue_lifecycle::vm::cold_migration::forecast::{MigrationForecast, forecast};
use banlieue_lifecycle::vm::{
    DryRun, Foresight, MachineView, dry_run, dry_run_without_providers, rejections,
};
use k8s_openapi::api::core::v1::Namespace;
use std::sync::Arc;

use banlieue_api::blueprint::Machine;
use banlieue_api::class::VMClass;
use banlieue_api::condition::Problem;
use banlieue_api::image::VMImage;
use banlieue_api::migration::VirtualMachineMigration;
use banlieue_api::provider::Provider;
use banlieue_api::provider_class::ProviderClass;
use banlieue_api::vm::VirtualMachine;
use banlieue_api::volume::VMVolume;
use banlieue_runtime::{Manager, Queue, Watch};
use banlieue_scheduler::{Place, PlacedVm, View, VmInfo};

use crate::claims::Claims;
use crate::cluster_api::Core;
use crate::context::Context;
use crate::machines::{Client, Machines};
use crate::placements::Placements;
use crate::sources::Sources;
use crate::tenant_secrets;
use crate::tenants::Tenants;
use crate::vm::observe;
use crate::wiring::Watches;

#[derive(Clone, Default)]
pub struct Objects {
    pub vms: Vec<VirtualMachine>,
    pub classes: Vec<VMClass>,
    pub images: Vec<VMImage>,
    pub providers: Vec<Provider>,
    pub provider_classes: Vec<ProviderClass>,
    pub volumes: Vec<VMVolume>,
    pub snapshots: Vec<VirtualMachineSnapshot>,
    pub backups: Vec<VirtualMachineBackup>,

    pub quotas: Vec<VMQuota>,
    pub namespaces: Vec<Namespace>,
}

/// A [`Preview`] that has yet to be given the machines of each kind.
pub struct Previewer(Context);

pub struct Preview(Context);

impl Previewer {
    pub fn new(manager: &Manager, objects: Objects) -> Self {
        let vm_waker = Queue::new(manager, "virtualmachine", 1).waker();
        let mut watches = Watches::new(manager);
        let placements = Placements::new(&mut watches, vm_waker.clone(), None);
        Self(Context {
            manager: manager.clone(),
            tenants: Tenants::new(&watches),
            namespaces: watches.namespaces.frozen(objects.namespaces),
            quotas: watches.quotas.frozen(objects.quotas),
            snapshots: watches.snapshots.frozen(objects.snapshots),
            backups: watches.backups.frozen(objects.backups),
            migrations: watches.migrations.frozen(Vec::new()),
            locations: watches.locations.frozen(Vec::new()),
            tenant_secrets: tenant_secrets::watch(manager).frozen(Vec::new()),
            jobs: watches.jobs.frozen(Vec::new()),
            admitted: Default::default(),
            providers: watches.providers.frozen(objects.providers),
            provider_classes: watches.provider_classes.frozen(objects.provider_classes),
            vms: watches.vms.frozen(objects.vms),
            classes: watches.classes.frozen(objects.classes),
            images: watches.images.frozen(objects.images),
            volumes: watches.volumes.frozen(objects.volumes),
            claims: Claims::new(manager, watches.claims.frozen(Vec::new())),
            core: Core {
                clusters: watches.clusters.frozen(Vec::new()),
                machines: watches.core_machines.frozen(Vec::new()),
            },
            sources: Sources::unwatched(manager),
            cache_check: Default::default(),
            machines: Machines::default(),
            finalizer_races: Default::default(),
            cascading_deletions: Default::default(),
            watch_filter: None,
            started_at: banlieue_api::env::now(),
            unclaimed_lists: Default::default(),
            placements,
            vm_waker,
        })
    }

    pub fn add<M: Machine>(&mut self, machines: Vec<M>) {
        let Context { manager, placements, .. } = &self.0;
        let mut watch = Watch::<M>::new(manager.served());
        placements.add_kind(&mut watch, Queue::new(manager, "machine", 1).waker());
        self.0.machines.add(Client::frozen(manager, watch.frozen(machines)));
    }

    pub fn finish(self) -> Preview {
        Preview(self.0)
    }
}

impl Preview {
    /// `vm` must be among the objects. The decision counts for the VMs that are asked about later.
    pub fn decide(&self, vm: &VirtualMachine) -> Result<DryRun, Problem> {
        dry_run(observe(&self.0, Arc::new(vm.clone())), &*self.0.placements)
    }

    /// As [`Preview::decide`], if the Providers could not be read.
    pub fn foresee(&self, vm: &VirtualMachine) -> Result<Foresight, Problem> {
        let seen = observe(&self.0, Arc::new(vm.clone()));
        let (namespace, name) = (seen.namespace.clone(), seen.name.clone());
        let placements = &self.0.placements;
        let foresight = placements
            .look_without(&namespace, &name, |view| dry_run_without_providers(seen, view))?;
        placements.assume(match &foresight {
            Foresight::New(vm_info) => (**vm_info).clone(),
            Foresight::Placed(run) => VmInfo::of(vm, &run.binding.class.effective()),
        });
        Ok(foresight)
    }

    /// Those that may take the namespace's new VMs.
    pub fn providers(&self, namespace: &str) -> Vec<Arc<Provider>> {
        self.0.tenants.providers(namespace)
    }

    /// The VMs and machines on a failure domain's host, of all namespaces and Providers.
    pub fn placed_on_host(&self, place: &Place) -> Vec<PlacedVm> {
        self.0.placements.placed_on_host(place)
    }

    /// Why each failure domain would reject the VM, if it would.
    pub fn rejections(&self, vm: &VirtualMachine) -> Result<Vec<(Place, Option<String>)>, Problem> {
        let seen = observe(&self.0, Arc::new(vm.clone()));
        let (namespace, name) = (seen.namespace.clone(), seen.name.clone());
        self.0.placements.look_without(&namespace, &name, |view| rejections(seen, view))
    }

    pub fn migration(
        &self,
        vm: &VirtualMachine,
        request: &VirtualMachineMigration,
    ) -> Result<MigrationForecast, String> {
        let seen = observe(&self.0, Arc::new(vm.clone()));
        let (namespace, name) = (seen.namespace.clone(), seen.name.clone());
        self.0.placements.look_without(&namespace, &name, |view| forecast(&seen, request, view))
    }

    pub fn machine(&self, namespace: &str, name: &str) -> Option<MachineView> {
        self.0.machines.cached(namespace, name)
    }

    pub fn look_at<T>(&self, namespace: &str, look: impl FnOnce(&View) -> T) -> T {
        self.0.placements.look_at(namespace, look)
    }
}

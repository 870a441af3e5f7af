//! A controller over objects that stand still. It decides as the real one does, and writes nothing.

use std::sync::Arc;

use banlieue_api::blueprint::Machine;
use banlieue_api::class::VMClass;
use banlieue_api::condition::Problem;
use banlieue_api::image::VMImage;
use banlieue_api::provider::Provider;
use banlieue_api::provider_class::ProviderClass;
use banlieue_api::vm::VirtualMachine;
use banlieue_api::volume::VMVolume;
use banlieue_runtime::{Queue, Role, Watch};
use banlieue_scheduler::{Estate, Place};

use crate::claims::Claims;
use crate::cluster_api::Core;
use crate::context::Context;
use crate::machines::{Kind, MachineView, Machines};
use crate::placements::Placements;
use crate::sources::Sources;
use crate::vm::foresee::{self, Foresight};
use crate::wiring::tell;

#[derive(Clone, Default)]
pub struct Objects {
    pub vms: Vec<VirtualMachine>,
    pub classes: Vec<VMClass>,
    pub images: Vec<VMImage>,
    pub providers: Vec<Provider>,
    pub provider_classes: Vec<ProviderClass>,
    pub volumes: Vec<VMVolume>,
}

/// A [`Preview`] that has yet to be given the machines of each kind.
pub struct Previewer(Context);

pub struct Preview(Context);

impl Previewer {
    pub fn new(role: &Role, objects: Objects) -> Self {
        let vm_waker = Queue::new(role, "virtualmachine", 1).waker();
        let providers = Watch::new(role.served()).frozen(objects.providers);
        let provider_classes = Watch::new(role.cluster_api()).frozen(objects.provider_classes);
        let mut vms = Watch::new(role.served());
        let placements = Arc::new(Placements::new(
            vms.store(),
            (*providers).clone(),
            (*provider_classes).clone(),
            vm_waker.clone(),
        ));
        vms.on_change(tell(&placements, Placements::vm_changed));
        Self(Context {
            role: role.clone(),
            vms: vms.frozen(objects.vms),
            classes: Watch::new(role.cluster_api()).frozen(objects.classes),
            images: Watch::new(role.cluster_api()).frozen(objects.images),
            volumes: Watch::new(role.served()).frozen(objects.volumes),
            claims: Claims::new(role, Claims::watch(role).frozen(Vec::new())),
            core: Core {
                clusters: Watch::new(role.served()).frozen(Vec::new()),
                machines: Watch::new(role.served()).frozen(Vec::new()),
            },
            sources: Sources::unwatched(role),
            machines: Machines::default(),
            newborns: Default::default(),
            watch_filter: None,
            providers,
            provider_classes,
            placements,
            vm_waker,
        })
    }

    pub fn add<M: Machine>(&mut self, machines: Vec<M>) {
        let Context { role, placements, .. } = &self.0;
        let mut watch = Watch::<M>::new(role.served());
        placements.add_kind(watch.store(), Queue::new(role, "machine", 1).waker());
        watch.on_change(tell(placements, Placements::machine_changed));
        self.0.machines.add(Kind::frozen(role, watch.frozen(machines)));
    }

    pub fn finish(self) -> Preview {
        Preview(self.0)
    }
}

impl Preview {
    /// `vm` must be among the objects.
    pub fn decide(&self, vm: &VirtualMachine) -> Result<Foresight, Problem> {
        foresee::decide(&self.0, vm)
    }

    pub fn verdicts(&self, vm: &VirtualMachine) -> Result<Vec<(Place, Option<String>)>, Problem> {
        foresee::verdicts(&self.0, vm)
    }

    pub fn machine(&self, namespace: &str, name: &str) -> Option<MachineView> {
        self.0.machines.cached(namespace, name)
    }

    pub fn look_at<T>(&self, namespace: &str, look: impl FnOnce(&Estate) -> T) -> T {
        self.0.placements.look_at(namespace, look)
    }
}

//! The scheduler's state for each namespace. It is fed by the watches, and by decisions that the
//! watches have yet to show.
//!
//! One lock covers deciding, counting the result and recording who waits. So no two VMs take the
//! same room, and no change can slip in between a rejection and the wait for that change.

mod placed_vms;
mod provider_change;
mod waiting;

use banlieue_lifecycle::vm::{Decision, Observation, Outcome, Scheduler, SchedulerState};
use std::collections::HashMap;
use std::sync::Arc;

use banlieue_api::binding::Binding;
use banlieue_api::blueprint::Machine;
use banlieue_api::condition::Problem;
use banlieue_api::provider::Provider;
use banlieue_api::provider_class::ProviderClass;
use banlieue_api::vm::VirtualMachine;
use banlieue_runtime::objects::Object;
use banlieue_runtime::{Change, Store, Waker, Watch, key};
use banlieue_scheduler::{ClusterState, PlacementChange, ProviderInfo, Unschedulable, VmInfo};
use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;
use parking_lot::Mutex;

use self::placed_vms::MachineStores;
use self::provider_change::ProviderChange;
use self::waiting::Waiting;
use crate::wiring::{Watches, differs};

pub struct Placements {
    vms: Store<VirtualMachine>,
    providers: Store<Provider>,
    provider_classes: Store<ProviderClass>,
    waker: Waker<VirtualMachine>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    namespaces: HashMap<String, Namespace>,
    machines: MachineStores,
}

#[derive(Default)]
struct Namespace {
    cluster_state: ClusterState,
    /// Why some Providers cannot be used, or `None` if the Providers must be read again.
    unusable_providers: Option<Vec<String>>,
    /// The machine ids that are counted, by VM name.
    ids: HashMap<String, Vec<String>>,
    reservations: HashMap<String, Reservation>,
    waiting: Waiting,
}

/// A binding that is being written over one version of a VM. The write is version-checked, so the
/// next version that the watch shows settles it, whether or not its reply arrived.
struct Reservation {
    base_version: Option<String>,
    binding: Binding,
    /// Set if it is written on a machine that has no VM.
    machine: Option<VmInfo>,
}

impl Placements {
    pub fn new(watches: &mut Watches, waker: Waker<VirtualMachine>) -> Arc<Self> {
        let placements = Arc::new(Self {
            vms: watches.vms.store(),
            providers: watches.providers.store(),
            provider_classes: watches.provider_classes.store(),
            waker,
            state: Mutex::default(),
        });
        placements.follow(&mut watches.vms, Self::vm_changed);
        placements.follow(&mut watches.providers, Self::provider_changed);
        placements.follow(&mut watches.provider_classes, Self::provider_class_changed);
        placements
    }

    /// Lets VMs be placed on the backend of `M`, and counts the machines that outlive their VM's binding.
    pub fn add_kind<M: Machine>(self: &Arc<Self>, machines: &mut Watch<M>, waker: Waker<M>) {
        self.state.lock().machines.add(machines.store(), waker);
        self.follow(machines, Self::machine_changed);
    }

    fn follow<K: Object>(
        self: &Arc<Self>,
        watch: &mut Watch<K>,
        handle: fn(&Self, &Change<'_, K>),
    ) {
        let placements = self.clone();
        watch.on_change(move |change| handle(&placements, change));
    }

    /// As [`Scheduler::reserve`], for a machine that has no VM. Returns `None` if it is out of date.
    pub fn reserve_machine<M: Machine>(
        &self,
        machine: &M,
        decide: impl FnOnce(&ClusterState) -> Result<Binding, Unschedulable>,
    ) -> Result<Option<Binding>, Problem> {
        let namespace = machine.namespace().unwrap_or_default();
        let name = machine.name_any();
        let mut state = self.state.lock();
        let base_version = state.machines.version(Some(M::BACKEND), &namespace, &name);
        if base_version != machine.resource_version() {
            return Ok(None);
        }
        let here = self.with_provider_infos(&mut state, &namespace);
        let decided = here.decide(&name, &base_version, |state| match state.reserved {
            Some(binding) => Ok(binding.clone()),
            None => {
                decide(state.cluster_state).map_err(|unschedulable| state.explain(unschedulable))
            }
        });
        match decided {
            None => Ok(None),
            Some(Err(Unschedulable { problem, wait })) => {
                here.waiting.add(machine, wait);
                Err(problem)
            }
            Some(Ok(binding)) => {
                let machine = Some(VmInfo::of_machine(machine, &binding.class.spec));
                here.reservations.insert(
                    name.clone(),
                    Reservation { base_version, binding: binding.clone(), machine },
                );
                self.recount_in(&mut state, &namespace, &name);
                Ok(Some(binding))
            }
        }
    }

    pub fn vms_in(
        &self,
        namespace: &str,
        provider: &str,
        domain: &str,
    ) -> Vec<Arc<VirtualMachine>> {
        let state = self.state.lock();
        let placed_vms = state
            .namespaces
            .get(namespace)
            .into_iter()
            .flat_map(|here| here.cluster_state.placed_vms());
        let there = placed_vms.filter(|placed_vm| {
            placed_vm.place.provider == provider && placed_vm.place.domain == domain
        });
        there
            .filter_map(|placed_vm| self.vms.get(&key(namespace, &placed_vm.vm_info.name)))
            .collect()
    }

    /// As [`Placements::look_at`], without the VM called `name`.
    pub fn look_without<T>(
        &self,
        namespace: &str,
        name: &str,
        look: impl FnOnce(&ClusterState) -> T,
    ) -> T {
        let mut state = self.state.lock();
        let here = self.with_provider_infos(&mut state, namespace);
        here.cluster_state.without(here.ids.get(name).map_or(&[], Vec::as_slice), look)
    }

    pub fn look_at<T>(&self, namespace: &str, look: impl FnOnce(&ClusterState) -> T) -> T {
        look(&self.with_provider_infos(&mut self.state.lock(), namespace).cluster_state)
    }

    /// Each reconcile begins with this, and then records again whatever it still waits for.
    pub fn stop_waiting(&self, namespace: &str, name: &str) {
        if let Some(here) = self.state.lock().namespaces.get_mut(namespace) {
            here.waiting.remove(name);
        }
    }

    fn vm_changed(&self, change: &Change<'_, VirtualMachine>) {
        let has_new_usage = !change.is_status_only() || differs(change, placed_vms::reported);
        self.recount(change.object, has_new_usage);
    }

    fn machine_changed<M: Machine>(&self, change: &Change<'_, M>) {
        self.recount(change.object, !change.is_status_only());
    }

    /// Any new version settles a reservation, even if nothing else about it matters.
    fn recount(&self, object: &impl ResourceExt, has_new_usage: bool) {
        let (namespace, name) = (object.namespace().unwrap_or_default(), object.name_any());
        let mut state = self.state.lock();
        let here = state.namespaces.get(&namespace);
        if has_new_usage || here.is_some_and(|here| here.reservations.contains_key(&name)) {
            self.recount_in(&mut state, &namespace, &name);
        }
    }

    fn provider_changed(&self, change: &Change<'_, Provider>) {
        let namespace = change.object.namespace().unwrap_or_default();
        let State { namespaces, machines } = &mut *self.state.lock();
        if let Some(here) = namespaces.get_mut(&namespace) {
            here.unusable_providers = None;
            let change = ProviderChange::new(change);
            self.wake(
                machines,
                &namespace,
                here.waiting.woken(|wait| change.may_end(wait, &here.cluster_state)),
            );
            self.wake(machines, &namespace, change.affected_placed_vms(&here.cluster_state));
        }
    }

    fn provider_class_changed(&self, change: &Change<'_, ProviderClass>) {
        if !differs(change, |class| &class.spec.backend) {
            return;
        }
        let name = change.object.name_any();
        for provider in self.providers.state() {
            let State { namespaces, machines } = &mut *self.state.lock();
            let namespace = provider.namespace().unwrap_or_default();
            if provider.spec.provider_class_ref.name == name
                && let Some(here) = namespaces.get_mut(&namespace)
            {
                here.unusable_providers = None;
                self.wake(machines, &namespace, here.waiting.woken(|_| true));
                let placed = here
                    .cluster_state
                    .placed_vms()
                    .filter(|placed_vm| placed_vm.place.provider == provider.name_any());
                self.wake(
                    machines,
                    &namespace,
                    placed.map(|placed_vm| &*placed_vm.vm_info.name).collect(),
                );
            }
        }
    }

    /// Brings the count of one name in line with the caches, and wakes the VMs that this affects.
    fn recount_in(&self, state: &mut State, namespace: &str, name: &str) {
        let here = state.namespaces.entry(namespace.into()).or_default();
        let vm = self.vms.get(&key(namespace, name));
        let machines = &state.machines;
        let is_settled = |Reservation { base_version, binding, machine }: &Reservation| {
            *base_version
                != match machine {
                    Some(_) => machines.version(Some(&binding.placement.backend), namespace, name),
                    None => vm.as_ref().and_then(|vm| vm.resource_version()),
                }
        };
        if here.reservations.get(name).is_some_and(is_settled) {
            here.reservations.remove(name);
        }
        if vm.is_none() && machines.version(None, namespace, name).is_none() {
            here.waiting.remove(name);
        }
        let now = machines.placed_vms(namespace, name, vm.as_deref(), here.reservations.get(name));

        let ids: Vec<_> = now.iter().map(|(id, _)| id.clone()).collect();
        let gone = here.ids.remove(name).into_iter().flatten().filter(|id| !ids.contains(id));
        let mut changes: Vec<_> = gone
            .map(|id| PlacementChange { before: here.cluster_state.remove(&id), after: None })
            .collect();
        for (id, placed_vm) in now {
            if here.cluster_state.get(&id) != Some(&placed_vm) {
                changes.push(PlacementChange {
                    before: here.cluster_state.remove(&id),
                    after: Some(placed_vm.clone()),
                });
                here.cluster_state.insert(&id, placed_vm);
            }
        }
        here.ids.extend((!ids.is_empty()).then(|| (name.into(), ids)));
        for change in &changes {
            self.wake(
                machines,
                namespace,
                here.waiting.woken(|wait| wait.may_end_with(change, &here.cluster_state)),
            );
            self.wake(machines, namespace, change.conflicting_vms(&here.cluster_state));
            self.wake(machines, namespace, change.failover_neighbours(&here.cluster_state));
        }
        if here.ids.is_empty() && here.waiting.is_empty() {
            state.namespaces.remove(namespace);
        }
    }

    fn with_provider_infos<'a>(&self, state: &'a mut State, namespace: &str) -> &'a mut Namespace {
        let here = state.namespaces.entry(namespace.into()).or_default();
        if here.unusable_providers.is_some() {
            return here;
        }
        let mut provider_infos = Vec::new();
        let mut unusable_providers = Vec::new();
        for provider in self.providers.in_namespace(namespace) {
            let name = provider.name_any();
            let class_name = &provider.spec.provider_class_ref.name;
            let class = self.provider_classes.get(&ObjectRef::new(class_name));
            match provider.backend(class.as_deref()).map(String::from) {
                Some(backend) if state.machines.knows(&backend) => {
                    provider_infos.push(ProviderInfo { provider, backend })
                }
                Some(backend) => unusable_providers
                    .push(format!("Provider {name}: this release has no backend {backend}")),
                None => unusable_providers
                    .push(format!("Provider {name} waits for ProviderClass {class_name}")),
            }
        }
        here.cluster_state.set_provider_infos(provider_infos);
        here.unusable_providers = Some(unusable_providers);
        here
    }

    fn wake(&self, machines: &MachineStores, namespace: &str, names: Vec<&str>) {
        for name in names {
            self.waker.wake(key(namespace, name));
            machines.wake(namespace, name);
        }
    }
}

impl Scheduler for Placements {
    fn reserve(
        &self,
        seen: &Observation<'_>,
        decide: impl FnOnce(&SchedulerState<'_>) -> Decision,
    ) -> Decision {
        let Observation { namespace, name, vm, .. } = seen;
        let outdated = || Decision::new(Vec::new(), Outcome::Outdated);
        let mut state = self.state.lock();
        let base_version = vm.resource_version();
        if self
            .vms
            .get(&key(namespace, name))
            .is_none_or(|cached| cached.resource_version() != base_version)
        {
            return outdated();
        }
        let here = self.with_provider_infos(&mut state, namespace);
        let mut decision = here.decide(name, &base_version, decide).unwrap_or_else(outdated);
        decision.waits.drain(..).for_each(|wait| here.waiting.add(&**vm, wait));
        if let Some(binding) =
            decision.binding().filter(|binding| Some(*binding) != seen.record.binding.as_ref())
        {
            here.reservations.insert(
                name.clone(),
                Reservation { base_version, binding: binding.clone(), machine: None },
            );
            self.recount_in(&mut state, namespace, name);
        }
        decision
    }
}

impl Namespace {
    /// Returns `None` while a binding that was written over another version is still to be settled.
    fn decide<T>(
        &mut self,
        name: &str,
        version: &Option<String>,
        decide: impl FnOnce(&SchedulerState<'_>) -> T,
    ) -> Option<T> {
        let reserved = match self.reservations.get(name) {
            Some(earlier) if earlier.base_version != *version => return None,
            earlier => earlier.map(|earlier| &earlier.binding),
        };
        let unusable_providers = self.unusable_providers.as_deref().unwrap_or_default();
        let own = self.ids.get(name).map_or(&[][..], Vec::as_slice);
        Some(self.cluster_state.without(own, |cluster_state| {
            decide(&SchedulerState { cluster_state, reserved, unusable_providers })
        }))
    }
}

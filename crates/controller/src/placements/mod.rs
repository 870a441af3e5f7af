//! The scheduler's state for each namespace. It is fed by the watches, and by decisions that the
//! watches have yet to show.
//!
//! One lock covers deciding, counting the result and recording who waits. So no two VMs take the
//! same room, and no change can slip in between a rejection and the wait for that change.

mod occupants;
mod provider_change;
mod waiting;

use banlieue_lifecycle::vm::{Decision, Observation, Outcome, Scheduler, SchedulerState};
use std::collections::HashMap;
use std::sync::Arc;

use banlieue_api::blueprint::Machine;
use banlieue_api::condition::Problem;
use banlieue_api::pin::Pin;
use banlieue_api::provider::Provider;
use banlieue_api::provider_class::ProviderClass;
use banlieue_api::vm::VirtualMachine;
use banlieue_runtime::objects::Object;
use banlieue_runtime::{Change, Store, Waker, Watch, key};
use banlieue_scheduler::{Estate, PlacementChange, Site, Tenant, Unschedulable};
use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;
use parking_lot::Mutex;

use self::occupants::MachineStores;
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
    estate: Estate,
    /// Why some Providers cannot be used, or `None` if the Providers must be read again.
    unusable_providers: Option<Vec<String>>,
    /// The machine ids that are counted, by VM name.
    ids: HashMap<String, Vec<String>>,
    reservations: HashMap<String, Reservation>,
    waiting: Waiting,
}

/// A pin that is being written over one version of a VM. The write is version-checked, so the
/// next version that the watch shows settles it, whether or not its reply arrived.
struct Reservation {
    base_version: Option<String>,
    pin: Pin,
    /// Set if it is written on a machine that has no VM.
    machine: Option<Tenant>,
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

    /// Lets VMs be placed on the backend of `M`, and counts the machines that outlive their VM's pin.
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
        decide: impl FnOnce(&Estate) -> Result<Pin, Unschedulable>,
    ) -> Result<Option<Pin>, Problem> {
        let namespace = machine.namespace().unwrap_or_default();
        let name = machine.name_any();
        let mut state = self.state.lock();
        let base_version = state.machines.version(Some(M::BACKEND), &namespace, &name);
        if base_version != machine.resource_version() {
            return Ok(None);
        }
        let here = self.with_sites(&mut state, &namespace);
        let decided = here.decide(&name, &base_version, |state| match state.reserved {
            Some(pin) => Ok(pin.clone()),
            None => decide(state.estate).map_err(|unschedulable| state.explain(unschedulable)),
        });
        match decided {
            None => Ok(None),
            Some(Err(Unschedulable { problem, wait })) => {
                here.waiting.add(machine, wait);
                Err(problem)
            }
            Some(Ok(pin)) => {
                let machine = Some(Tenant::of_machine(machine, &pin.class.spec));
                here.reservations
                    .insert(name.clone(), Reservation { base_version, pin: pin.clone(), machine });
                self.recount_in(&mut state, &namespace, &name);
                Ok(Some(pin))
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
        let occupants =
            state.namespaces.get(namespace).into_iter().flat_map(|here| here.estate.occupants());
        let there = occupants.filter(|occupant| {
            occupant.place.provider == provider && occupant.place.domain == domain
        });
        there.filter_map(|occupant| self.vms.get(&key(namespace, &occupant.tenant.name))).collect()
    }

    /// As [`Placements::look_at`], without the VM called `name`.
    pub fn look_without<T>(
        &self,
        namespace: &str,
        name: &str,
        look: impl FnOnce(&Estate) -> T,
    ) -> T {
        let mut state = self.state.lock();
        let here = self.with_sites(&mut state, namespace);
        here.estate.without(here.ids.get(name).map_or(&[], Vec::as_slice), look)
    }

    pub fn look_at<T>(&self, namespace: &str, look: impl FnOnce(&Estate) -> T) -> T {
        look(&self.with_sites(&mut self.state.lock(), namespace).estate)
    }

    /// Each reconcile begins with this, and then records again whatever it still waits for.
    pub fn stop_waiting(&self, namespace: &str, name: &str) {
        if let Some(here) = self.state.lock().namespaces.get_mut(namespace) {
            here.waiting.remove(name);
        }
    }

    fn vm_changed(&self, change: &Change<'_, VirtualMachine>) {
        let has_new_usage = !change.is_status_only() || differs(change, occupants::reported);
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
                here.waiting.woken(|wait| change.may_end(wait, &here.estate)),
            );
            self.wake(machines, &namespace, change.affected_occupants(&here.estate));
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
                    .estate
                    .occupants()
                    .filter(|occupant| occupant.place.provider == provider.name_any());
                self.wake(
                    machines,
                    &namespace,
                    placed.map(|occupant| &*occupant.tenant.name).collect(),
                );
            }
        }
    }

    /// Brings the count of one name in line with the caches, and wakes the VMs that this affects.
    fn recount_in(&self, state: &mut State, namespace: &str, name: &str) {
        let here = state.namespaces.entry(namespace.into()).or_default();
        let vm = self.vms.get(&key(namespace, name));
        let machines = &state.machines;
        let is_settled = |Reservation { base_version, pin, machine }: &Reservation| {
            *base_version
                != match machine {
                    Some(_) => machines.version(Some(&pin.placement.backend), namespace, name),
                    None => vm.as_ref().and_then(|vm| vm.resource_version()),
                }
        };
        if here.reservations.get(name).is_some_and(is_settled) {
            here.reservations.remove(name);
        }
        if vm.is_none() && machines.version(None, namespace, name).is_none() {
            here.waiting.remove(name);
        }
        let now = machines.occupants(namespace, name, vm.as_deref(), here.reservations.get(name));

        let ids: Vec<_> = now.iter().map(|(id, _)| id.clone()).collect();
        let gone = here.ids.remove(name).into_iter().flatten().filter(|id| !ids.contains(id));
        let mut changes: Vec<_> = gone
            .map(|id| PlacementChange { before: here.estate.remove(&id), after: None })
            .collect();
        for (id, occupant) in now {
            if here.estate.get(&id) != Some(&occupant) {
                changes.push(PlacementChange {
                    before: here.estate.remove(&id),
                    after: Some(occupant.clone()),
                });
                here.estate.insert(&id, occupant);
            }
        }
        here.ids.extend((!ids.is_empty()).then(|| (name.into(), ids)));
        for change in &changes {
            self.wake(
                machines,
                namespace,
                here.waiting.woken(|wait| wait.may_end_with(change, &here.estate)),
            );
            self.wake(machines, namespace, change.conflicting_vms(&here.estate));
            self.wake(machines, namespace, change.failover_neighbours(&here.estate));
        }
        if here.ids.is_empty() && here.waiting.is_empty() {
            state.namespaces.remove(namespace);
        }
    }

    fn with_sites<'a>(&self, state: &'a mut State, namespace: &str) -> &'a mut Namespace {
        let here = state.namespaces.entry(namespace.into()).or_default();
        if here.unusable_providers.is_some() {
            return here;
        }
        let mut sites = Vec::new();
        let mut unusable_providers = Vec::new();
        for provider in self.providers.in_namespace(namespace) {
            let name = provider.name_any();
            let class_name = &provider.spec.provider_class_ref.name;
            let class = self.provider_classes.get(&ObjectRef::new(class_name));
            match provider.backend(class.as_deref()).map(String::from) {
                Some(backend) if state.machines.knows(&backend) => {
                    sites.push(Site { provider, backend })
                }
                Some(backend) => unusable_providers
                    .push(format!("Provider {name}: this release has no backend {backend}")),
                None => unusable_providers
                    .push(format!("Provider {name} waits for ProviderClass {class_name}")),
            }
        }
        here.estate.set_sites(sites);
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
        let here = self.with_sites(&mut state, namespace);
        let mut decision = here.decide(name, &base_version, decide).unwrap_or_else(outdated);
        decision.waits.drain(..).for_each(|wait| here.waiting.add(&**vm, wait));
        if let Some(pin) = decision.pin().filter(|pin| Some(*pin) != seen.record.pin.as_ref()) {
            here.reservations.insert(
                name.clone(),
                Reservation { base_version, pin: pin.clone(), machine: None },
            );
            self.recount_in(&mut state, namespace, name);
        }
        decision
    }
}

impl Namespace {
    /// Returns `None` while a pin that was written over another version is still to be settled.
    fn decide<T>(
        &mut self,
        name: &str,
        version: &Option<String>,
        decide: impl FnOnce(&SchedulerState<'_>) -> T,
    ) -> Option<T> {
        let reserved = match self.reservations.get(name) {
            Some(earlier) if earlier.base_version != *version => return None,
            earlier => earlier.map(|earlier| &earlier.pin),
        };
        let unusable_providers = self.unusable_providers.as_deref().unwrap_or_default();
        let own = self.ids.get(name).map_or(&[][..], Vec::as_slice);
        Some(self.estate.without(own, |estate| {
            decide(&SchedulerState { estate, reserved, unusable_providers })
        }))
    }
}

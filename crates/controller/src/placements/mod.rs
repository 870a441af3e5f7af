//! Each namespace's estate, fed by the watches and by decisions that they have yet to show.
//!
//! One lock covers deciding, counting and noting who waits, so no two VMs take the same room and
//! no change slips in between a refusal and the wait for it.

mod occupants;
mod provider_change;
mod waiting;

use std::collections::HashMap;
use std::sync::Arc;

use banlieue_api::blueprint::Machine;
use banlieue_api::condition::Problem;
use banlieue_api::pin::Pin;
use banlieue_api::provider::Provider;
use banlieue_api::provider_class::ProviderClass;
use banlieue_api::vm::VirtualMachine;
use banlieue_runtime::Store;
use banlieue_runtime::{Change, Waker, key};
use banlieue_scheduler::{Estate, Shift, Site, Tenant, Unfit, Wait};
use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;
use parking_lot::Mutex;

use self::occupants::Witnesses;
use self::provider_change::ProviderChange;
use self::waiting::Waiting;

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
    witnesses: Witnesses,
}

#[derive(Default)]
struct Namespace {
    estate: Estate,
    /// Why some Providers cannot be used, or `None` if the Providers must be read again.
    left_out: Option<Vec<String>>,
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
    pub fn new(
        vms: Store<VirtualMachine>,
        providers: Store<Provider>,
        provider_classes: Store<ProviderClass>,
        waker: Waker<VirtualMachine>,
    ) -> Self {
        Self { vms, providers, provider_classes, waker, state: Mutex::default() }
    }

    /// Lets VMs be placed on the backend of `M`, and counts the machines that outlive their VM's pin.
    pub fn add_kind<M: Machine>(&self, machines: Store<M>, waker: Waker<M>) {
        self.state.lock().witnesses.add(machines, waker);
    }

    /// Runs `decide` and counts its result in one step. Gives `None` if `vm` is out of date.
    pub fn reserve(
        &self,
        vm: &VirtualMachine,
        decide: impl FnOnce(&Estate) -> Result<Pin, Unfit>,
    ) -> Result<Option<Pin>, Problem> {
        let mut state = self.state.lock();
        let cached =
            self.vms.get(&ObjectRef::from_obj(vm)).and_then(|cached| cached.resource_version());
        self.reserve_in(&mut state, vm, cached, decide, |_| None)
    }

    /// As [`Placements::reserve`], for a machine that has no VM.
    pub fn reserve_machine<M: Machine>(
        &self,
        machine: &M,
        decide: impl FnOnce(&Estate) -> Result<Pin, Unfit>,
    ) -> Result<Option<Pin>, Problem> {
        let mut state = self.state.lock();
        let cached = state.witnesses.version(
            Some(M::BACKEND),
            &machine.namespace().unwrap_or_default(),
            &machine.name_any(),
        );
        self.reserve_in(&mut state, machine, cached, decide, |pin| {
            Some(Tenant::of_machine(machine, &pin.class.spec))
        })
    }

    fn reserve_in(
        &self,
        state: &mut State,
        vm: &impl ResourceExt,
        base_version: Option<String>,
        decide: impl FnOnce(&Estate) -> Result<Pin, Unfit>,
        machine: impl FnOnce(&Pin) -> Option<Tenant>,
    ) -> Result<Option<Pin>, Problem> {
        let (namespace, name) = (vm.namespace().unwrap_or_default(), vm.name_any());
        if base_version != vm.resource_version() {
            return Ok(None);
        }
        let here = self.with_sites(state, &namespace);
        if let Some(earlier) = here.reservations.get(&name) {
            return Ok((earlier.base_version == base_version).then(|| earlier.pin.clone()));
        }
        let pin = here.judge(vm, decide).map_err(|mut problem| {
            problem.message.extend(here.left_out.iter().flatten().map(|why| format!(". {why}")));
            problem
        })?;
        here.reservations.insert(
            name.clone(),
            Reservation { base_version, pin: pin.clone(), machine: machine(&pin) },
        );
        self.recount_in(state, &namespace, &name);
        Ok(Some(pin))
    }

    /// As [`Placements::reserve`], for a VM that has a place. `revise` lists what it waits for.
    pub fn amend(
        &self,
        vm: &VirtualMachine,
        revise: impl FnOnce(&Estate, &mut Vec<Wait>) -> Pin,
    ) -> Option<Pin> {
        let (namespace, name, base_version) =
            (vm.namespace().unwrap_or_default(), vm.name_any(), vm.resource_version());
        let mut state = self.state.lock();
        self.vms
            .get(&key(&namespace, &name))
            .filter(|cached| cached.resource_version() == base_version)?;
        let (here, mut waits) = (self.with_sites(&mut state, &namespace), Vec::new());
        let pin = here.judge(vm, |estate| Ok(revise(estate, &mut waits))).ok()?;
        waits.into_iter().for_each(|wait| here.waiting.add(vm, wait));
        if let Some(earlier) = here.reservations.get(&name) {
            return (earlier.base_version == base_version).then(|| earlier.pin.clone());
        }
        if Pin::of(vm).as_ref() != Some(&pin) {
            here.reservations.insert(
                name.clone(),
                Reservation { base_version, pin: pin.clone(), machine: None },
            );
            self.recount_in(&mut state, &namespace, &name);
        }
        Some(pin)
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

    /// Asks about the estate as it is without `vm`. After a refusal, `vm` is woken by what could help.
    pub fn consider<T>(
        &self,
        vm: &VirtualMachine,
        ask: impl FnOnce(&Estate) -> Result<T, Unfit>,
    ) -> Result<T, Problem> {
        let mut state = self.state.lock();
        let answer =
            self.with_sites(&mut state, &vm.namespace().unwrap_or_default()).judge(vm, ask);
        if self.vms.get(&ObjectRef::from_obj(vm)).is_none() {
            self.recount_in(&mut state, &vm.namespace().unwrap_or_default(), &vm.name_any());
        }
        answer
    }

    pub fn look_at<T>(&self, namespace: &str, look: impl FnOnce(&Estate) -> T) -> T {
        look(&self.with_sites(&mut self.state.lock(), namespace).estate)
    }

    /// For the start of a pass, which asks again about whatever still matters.
    pub fn stop_waiting(&self, namespace: &str, name: &str) {
        if let Some(here) = self.state.lock().namespaces.get_mut(namespace) {
            here.waiting.remove(name);
        }
    }

    pub fn vm_changed(&self, change: &Change<'_, VirtualMachine>) {
        let (namespace, name) =
            (change.object.namespace().unwrap_or_default(), change.object.name_any());
        let mut state = self.state.lock();
        let here = state.namespaces.get(&namespace);
        let is_reserved = here.is_some_and(|here| here.reservations.contains_key(&name));
        let reported = occupants::reported;
        if is_reserved
            || !change.is_status_only()
            || change.old.map(reported) != change.new.map(reported)
        {
            self.recount_in(&mut state, &namespace, &name);
        }
    }

    pub fn machine_changed<M: Machine>(&self, change: &Change<'_, M>) {
        let (namespace, name) =
            (change.object.namespace().unwrap_or_default(), change.object.name_any());
        let mut state = self.state.lock();
        let is_reserved = state
            .namespaces
            .get(&namespace)
            .is_some_and(|here| here.reservations.contains_key(&name));
        if is_reserved || !change.is_status_only() {
            self.recount_in(&mut state, &namespace, &name);
        }
    }

    pub fn provider_changed(&self, change: &Change<'_, Provider>) {
        let namespace = change.object.namespace().unwrap_or_default();
        let State { namespaces, witnesses } = &mut *self.state.lock();
        if let Some(here) = namespaces.get_mut(&namespace) {
            here.left_out = None;
            let change = ProviderChange::new(change);
            self.wake(
                witnesses,
                &namespace,
                here.waiting.woken(|wait| change.may_end(wait, &here.estate)),
            );
            self.wake(witnesses, &namespace, change.concerned_occupants(&here.estate));
        }
    }

    pub fn provider_class_changed(&self, change: &Change<'_, ProviderClass>) {
        let [old, new] =
            [change.old, change.new].map(|class| class.map(|class| &class.spec.backend));
        if old == new {
            return;
        }
        let name = change.object.name_any();
        for provider in self.providers.state() {
            let State { namespaces, witnesses } = &mut *self.state.lock();
            let namespace = provider.namespace().unwrap_or_default();
            if provider.spec.provider_class_ref.name == name
                && let Some(here) = namespaces.get_mut(&namespace)
            {
                here.left_out = None;
                self.wake(witnesses, &namespace, here.waiting.woken(|_| true));
                let placed = here
                    .estate
                    .occupants()
                    .filter(|occupant| occupant.place.provider == provider.name_any());
                self.wake(
                    witnesses,
                    &namespace,
                    placed.map(|occupant| &*occupant.tenant.name).collect(),
                );
            }
        }
    }

    /// Brings the count of one name in line with the caches, and wakes those whom that concerns.
    fn recount_in(&self, state: &mut State, namespace: &str, name: &str) {
        let here = state.namespaces.entry(namespace.into()).or_default();
        let vm = self.vms.get(&key(namespace, name));
        let witnesses = &state.witnesses;
        let is_settled = |Reservation { base_version, pin, machine }: &Reservation| {
            *base_version
                != match machine {
                    Some(_) => witnesses.version(Some(&pin.placement.backend), namespace, name),
                    None => vm.as_ref().and_then(|vm| vm.resource_version()),
                }
        };
        if here.reservations.get(name).is_some_and(is_settled) {
            here.reservations.remove(name);
        }
        if vm.is_none() && witnesses.version(None, namespace, name).is_none() {
            here.waiting.remove(name);
        }
        let now = witnesses.occupants(namespace, name, vm.as_deref(), here.reservations.get(name));

        let ids: Vec<_> = now.iter().map(|(id, _)| id.clone()).collect();
        let gone = here.ids.remove(name).into_iter().flatten().filter(|id| !ids.contains(id));
        let mut shifts: Vec<_> =
            gone.map(|id| Shift { before: here.estate.remove(&id), after: None }).collect();
        for (id, occupant) in now {
            if here.estate.get(&id) != Some(&occupant) {
                shifts
                    .push(Shift { before: here.estate.remove(&id), after: Some(occupant.clone()) });
                here.estate.insert(&id, occupant);
            }
        }
        here.ids.extend((!ids.is_empty()).then(|| (name.into(), ids)));
        for shift in &shifts {
            self.wake(
                witnesses,
                namespace,
                here.waiting.woken(|wait| wait.may_end_with(shift, &here.estate)),
            );
            self.wake(witnesses, namespace, shift.upsets(&here.estate));
            self.wake(witnesses, namespace, shift.separates(&here.estate));
        }
        if here.ids.is_empty() && here.waiting.is_empty() {
            state.namespaces.remove(namespace);
        }
    }

    fn with_sites<'a>(&self, state: &'a mut State, namespace: &str) -> &'a mut Namespace {
        let here = state.namespaces.entry(namespace.into()).or_default();
        if here.left_out.is_some() {
            return here;
        }
        let (mut sites, mut left_out) = (Vec::new(), Vec::new());
        let is_here =
            |provider: &Arc<Provider>| provider.metadata.namespace.as_deref() == Some(namespace);
        for provider in self.providers.state().into_iter().filter(is_here) {
            let (name, class_name) = (provider.name_any(), &provider.spec.provider_class_ref.name);
            let class = self.provider_classes.get(&ObjectRef::new(class_name));
            match provider.backend(class.as_deref()).map(String::from) {
                Some(backend) if state.witnesses.knows(&backend) => {
                    sites.push(Site { provider, backend })
                }
                Some(backend) => {
                    left_out.push(format!("Provider {name}: this release has no backend {backend}"))
                }
                None => {
                    left_out.push(format!("Provider {name} waits for ProviderClass {class_name}"))
                }
            }
        }
        left_out.sort();
        here.estate.set_sites(sites);
        here.left_out = Some(left_out);
        here
    }

    fn wake(&self, witnesses: &Witnesses, namespace: &str, names: Vec<&str>) {
        for name in names {
            self.waker.wake(key(namespace, name));
            witnesses.wake(namespace, name);
        }
    }
}

impl Namespace {
    fn judge<T>(
        &mut self,
        vm: &impl ResourceExt,
        ask: impl FnOnce(&Estate) -> Result<T, Unfit>,
    ) -> Result<T, Problem> {
        let own = self.ids.get(&vm.name_any()).map_or(&[][..], Vec::as_slice);
        self.estate.without(own, ask).map_err(|Unfit { problem, wait }| {
            self.waiting.add(vm, wait);
            problem
        })
    }
}

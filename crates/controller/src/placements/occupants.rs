//! What a VirtualMachine and its machine take up. The two count as one, by their id.

use std::net::IpAddr;
use std::sync::Arc;

use banlieue_api::blueprint::Machine;
use banlieue_api::change::Sizes;
use banlieue_api::common::Address;
use banlieue_api::names::annotation;
use banlieue_api::ownership::is_made_by_controller;
use banlieue_api::pin::Pin;
use banlieue_api::vm::VirtualMachine;
use banlieue_runtime::Store;
use banlieue_runtime::{Waker, key};
use banlieue_scheduler::{Occupant, Place, Tenant};
use kube::ResourceExt;

use super::Reservation;

trait MachineStore: Send + Sync {
    fn backend(&self) -> &'static str;
    fn version(&self, namespace: &str, name: &str) -> Option<String>;
    /// Wakes the machine of this name, if it has no VirtualMachine.
    fn wake(&self, namespace: &str, name: &str);
    /// The machine of this name, unless its id is `known`.
    fn machine(&self, namespace: &str, name: &str, known: Option<&String>)
    -> Option<(Pin, Tenant)>;
}

impl<M: Machine> MachineStore for (Store<M>, Waker<M>) {
    fn backend(&self) -> &'static str {
        M::BACKEND
    }

    fn version(&self, namespace: &str, name: &str) -> Option<String> {
        self.0.get(&key(namespace, name))?.resource_version()
    }

    fn wake(&self, namespace: &str, name: &str) {
        if self
            .0
            .get(&key(namespace, name))
            .is_some_and(|machine| !is_made_by_controller(&*machine))
        {
            self.1.wake(key(namespace, name));
        }
    }

    fn machine(
        &self,
        namespace: &str,
        name: &str,
        known: Option<&String>,
    ) -> Option<(Pin, Tenant)> {
        let machine = self.0.get(&key(namespace, name))?;
        machine.annotations().get(annotation::MACHINE_ID).filter(|id| Some(*id) != known)?;
        let pin = Pin::of(&*machine)?;
        let tenant = Tenant::of_machine(&*machine, &pin.class.effective());
        Some((pin, tenant))
    }
}

/// The caches of the machine kinds.
#[derive(Default)]
pub struct MachineStores(Vec<Box<dyn MachineStore>>);

impl MachineStores {
    pub fn add<M: Machine>(&mut self, machines: Store<M>, waker: Waker<M>) {
        self.0.push(Box::new((machines, waker)));
    }

    /// The cached version of the machine of this name, of any kind if no `backend` is given.
    pub fn version(&self, backend: Option<&str>, namespace: &str, name: &str) -> Option<String> {
        let mut kinds =
            self.0.iter().filter(|store| backend.is_none_or(|backend| store.backend() == backend));
        kinds.find_map(|store| store.version(namespace, name))
    }

    pub fn wake(&self, namespace: &str, name: &str) {
        self.0.iter().for_each(|store| store.wake(namespace, name));
    }

    pub fn knows(&self, backend: &str) -> bool {
        self.0.iter().any(|store| store.backend() == backend)
    }

    /// By machine id. A machine is counted by its own pin if it has no VirtualMachine, or if that
    /// has lost its pin.
    pub fn occupants(
        &self,
        namespace: &str,
        name: &str,
        vm: Option<&VirtualMachine>,
        reserved: Option<&Reservation>,
    ) -> Vec<(String, Occupant)> {
        let for_machine =
            reserved.and_then(|reserved| Some((reserved.pin.clone(), reserved.machine.clone()?)));
        let own = vm.and_then(|vm| {
            let for_vm = reserved.filter(|reserved| reserved.machine.is_none());
            let pin = for_vm.map(|reserved| reserved.pin.clone()).or_else(|| Pin::of(vm))?;
            let tenant = placed_tenant(vm, &pin);
            Some((pin, tenant))
        });
        let known = own.as_ref().map(|(pin, _)| pin.identity.id.clone());
        let machines =
            self.0.iter().filter_map(|store| store.machine(namespace, name, known.as_ref()));
        let machines = machines.map(|(pin, tenant)| {
            let rules = vm.map(|vm| vm.spec.placement.clone()).unwrap_or_default();
            (pin, Tenant { rules, ..tenant })
        });
        let both_ends = |(pin, tenant): (Pin, Tenant)| {
            let id = &pin.identity.id;
            let tenant = Arc::new(tenant);
            let at = |placement, is_leaving| Occupant {
                place: Place::of(placement),
                tenant: tenant.clone(),
                is_leaving,
            };
            let target =
                pin.moving.as_ref().map(|moving| (format!("{id}/target"), at(&moving.to, false)));
            [Some((id.clone(), at(&pin.placement, target.is_some()))), target]
        };
        own.into_iter().chain(for_machine).chain(machines).flat_map(both_ends).flatten().collect()
    }
}

/// What the hypervisor says that a VM holds.
pub fn reported(vm: &VirtualMachine) -> (&[Address], Option<&Sizes>) {
    let Some(status) = &vm.status else { return (&[], None) };
    (&status.addresses, status.hardware.as_ref().map(|hardware| &hardware.sizes))
}

/// A VM counts with the larger of the size that it should have and the size that it has.
fn placed_tenant(vm: &VirtualMachine, pin: &Pin) -> Tenant {
    let (mut class, (addresses, sizes)) = (pin.class.effective(), reported(vm));
    if let Some(sizes) = sizes {
        let hardware = &mut class.hardware;
        (hardware.cpus, hardware.memory_mib) =
            (hardware.cpus.max(sizes.cpus), hardware.memory_mib.max(sizes.memory_mib));
        for disk in &mut hardware.disks {
            let seen = sizes.disks.iter().find(|seen| seen.name == disk.name);
            disk.size_gib = disk.size_gib.max(seen.map_or(0, |seen| seen.size_gib));
        }
    }
    let mut tenant = Tenant::of(vm, &class);
    // The status does not say on which interface an address is, so each counts on all networks.
    for address in addresses.iter().filter_map(|seen| seen.address.parse::<IpAddr>().ok()) {
        if !tenant.addresses.iter().any(|(_, fixed)| *fixed == address) {
            tenant
                .addresses
                .extend(pin.placement.networks.keys().map(|class| (class.clone(), address)));
        }
    }
    tenant
}

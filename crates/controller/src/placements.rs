//! The scheduler's ledgers, fed by the watch and by decisions that the watch has yet to show.

use std::collections::HashMap;

use banlieue_api::condition::Problem;
use banlieue_api::pin::Pin;
use banlieue_api::vm::VirtualMachine;
use banlieue_runtime::Change;
use banlieue_scheduler::{Ledger, Occupant};
use kube::ResourceExt;
use kube::runtime::reflector::{ObjectRef, Store};
use parking_lot::Mutex;

#[derive(Default)]
pub struct Placements(Mutex<HashMap<String, Namespace>>);

#[derive(Default)]
struct Namespace {
    ledger: Ledger,
    /// By VM name.
    reservations: HashMap<String, Reservation>,
}

/// A pin that is being written over one version of a VM. The write is version-checked, so the
/// next version that the watch shows settles it, whether or not its reply arrived.
struct Reservation {
    base_version: Option<String>,
    pin: Pin,
}

/// How a change to one VM bears on its neighbours.
#[derive(Debug, PartialEq)]
pub enum Shift {
    None,
    Left,
    Altered,
}

impl Placements {
    pub fn observe(&self, change: &Change<'_, VirtualMachine>) -> Shift {
        let (namespace, name) =
            (change.object.namespace().unwrap_or_default(), change.object.name_any());
        let mut namespaces = self.0.lock();
        let Namespace { ledger, reservations } = namespaces.entry(namespace.clone()).or_default();

        let version = change.new.and_then(ResourceExt::resource_version);
        let settled =
            reservations.get(&name).is_some_and(|reservation| reservation.base_version != version);
        let reserved = settled
            .then(|| reservations.remove(&name))
            .flatten()
            .map(|reservation| reservation.pin);
        let before: Vec<_> = reserved
            .into_iter()
            .chain(change.old.and_then(Pin::of))
            .filter_map(|pin| ledger.remove(&pin.identity.id))
            .collect();
        let after = change.new.and_then(|vm| {
            let pin = Pin::of(vm)?;
            let occupant = occupant(vm, &pin);
            ledger.insert(&pin.identity.id, occupant.clone());
            Some(occupant)
        });
        if ledger.is_empty() {
            namespaces.remove(&namespace);
        }
        match after {
            None if !before.is_empty() => Shift::Left,
            Some(after) if before.iter().any(|before| *before != after) => Shift::Altered,
            _ => Shift::None,
        }
    }

    /// Runs `decide` and counts its result in one step, so that no two VMs take the same room.
    /// Gives `None` if `vm` is out of date.
    pub fn reserve(
        &self,
        vms: &Store<VirtualMachine>,
        vm: &VirtualMachine,
        decide: impl FnOnce(&Ledger) -> Result<Pin, Problem>,
    ) -> Result<Option<Pin>, Problem> {
        let mut namespaces = self.0.lock();
        let base_version = vm.resource_version();
        if vms
            .get(&ObjectRef::from_obj(vm))
            .is_none_or(|cached| cached.resource_version() != base_version)
        {
            return Ok(None);
        }
        let Namespace { ledger, reservations } =
            namespaces.entry(vm.namespace().unwrap_or_default()).or_default();
        if let Some(earlier) = reservations.get(&vm.name_any()) {
            return Ok((earlier.base_version == base_version).then(|| earlier.pin.clone()));
        }
        let pin = decide(ledger)?;
        ledger.insert(&pin.identity.id, occupant(vm, &pin));
        reservations.insert(vm.name_any(), Reservation { base_version, pin: pin.clone() });
        Ok(Some(pin))
    }

    pub fn read<T>(&self, namespace: &str, look: impl FnOnce(&Ledger) -> T) -> T {
        match self.0.lock().get(namespace) {
            Some(namespace) => look(&namespace.ledger),
            None => look(&Ledger::default()),
        }
    }
}

fn occupant(vm: &VirtualMachine, pin: &Pin) -> Occupant {
    Occupant {
        name: vm.name_any(),
        provider: pin.placement.provider.clone(),
        domain: pin.placement.failure_domain.clone(),
        labels: vm.labels().clone(),
        anti_affinity: vm.spec.placement.anti_affinity.clone(),
    }
}

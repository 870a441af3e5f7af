//! Which VM is where, and what that adds up to.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use crate::groups::{Counts, Groups, count_down, count_up};
use crate::{Place, PlacedVm, Size};

/// Identifies one place for as long as the ledger lives, even if its Provider stops reporting it.
pub type PlaceId = usize;

/// What the placed VMs take in one place.
#[derive(Default)]
pub struct Load {
    pub vms: i64,
    pub cpus: i64,
    pub memory_mib: i64,
    /// By storage class.
    pub disks_gib: HashMap<String, i64>,
}

/// Keyed by machine id, so a VM that is both reserved and seen in a cache counts once.
#[derive(Default)]
pub struct Ledger {
    pub placed_vms: BTreeMap<String, PlacedVm>,
    pub place_ids: HashMap<Place, PlaceId>,
    /// By [`PlaceId`].
    pub loads: Vec<Load>,
    pub groups: Groups,
    addresses: Counts<(String, IpAddr)>,
}

impl Ledger {
    pub fn id_of(&mut self, place: &Place) -> PlaceId {
        self.place_ids.get(place).copied().unwrap_or_else(|| {
            self.place_ids.insert(place.clone(), self.loads.len());
            self.loads.push(Load::default());
            self.loads.len() - 1
        })
    }

    /// `id` must not be in the ledger.
    pub fn insert(&mut self, id: &str, placed_vm: PlacedVm) {
        let place = self.id_of(&placed_vm.place);
        let vm_info = &placed_vm.vm_info;
        self.loads[place].add(&vm_info.size, 1);
        self.groups.insert(id, place, vm_info);
        vm_info.addresses.iter().for_each(|address| count_up(&mut self.addresses, address.clone()));
        self.placed_vms.insert(id.into(), placed_vm);
    }

    pub fn remove(&mut self, id: &str) -> Option<PlacedVm> {
        let placed_vm = self.placed_vms.remove(id)?;
        let place = self.id_of(&placed_vm.place);
        let vm_info = &placed_vm.vm_info;
        self.loads[place].add(&vm_info.size, -1);
        self.groups.remove(id);
        vm_info.addresses.iter().for_each(|address| count_down(&mut self.addresses, address));
        Some(placed_vm)
    }

    /// The name of a VM that has this address on this network class.
    pub fn holder_of(&self, address: &(String, IpAddr)) -> Option<&str> {
        self.addresses.get(address)?;
        let vm_infos = self.placed_vms.values().map(|placed_vm| &placed_vm.vm_info);
        vm_infos
            .filter(|vm_info| vm_info.addresses.contains(address))
            .map(|vm_info| &*vm_info.name)
            .min()
    }
}

impl Load {
    fn add(&mut self, size: &Size, times: i64) {
        self.vms += times;
        self.cpus += times * i64::from(size.cpus);
        self.memory_mib += times * i64::from(size.memory_mib);
        for (class, gib) in &size.disks {
            *self.disks_gib.entry(class.clone()).or_default() += times * i64::from(*gib);
        }
    }
}

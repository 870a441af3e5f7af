//! Everything that one namespace's placements depend on.

use banlieue_api::provider::FailureDomain;

use crate::ledger::{Ledger, Load};
use crate::map::{Domain, Map};
use crate::rules::capacity::Space;
use crate::{Place, PlacedVm, ProviderInfo};

#[derive(Default)]
pub struct ClusterState {
    pub(crate) map: Map,
    pub(crate) ledger: Ledger,
}

/// One failure domain of a cluster state.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub(crate) cluster_state: &'a ClusterState,
    pub(crate) layout: &'a Domain,
}

impl ClusterState {
    /// Replaces the Providers. The VMs stay where they are.
    pub fn set_provider_infos(&mut self, provider_infos: Vec<ProviderInfo>) {
        self.map = Map::new(provider_infos, &mut self.ledger);
    }

    pub fn provider_infos(&self) -> &[ProviderInfo] {
        &self.map.provider_infos
    }

    /// Counts a VM, in place of whatever had this machine id.
    pub fn insert(&mut self, id: &str, placed_vm: PlacedVm) {
        self.remove(id);
        self.each_space(&placed_vm, |space, gib| space.placed_gib += gib);
        self.ledger.insert(id, placed_vm);
    }

    pub fn remove(&mut self, id: &str) -> Option<PlacedVm> {
        let placed_vm = self.ledger.remove(id)?;
        self.each_space(&placed_vm, |space, gib| space.placed_gib -= gib);
        Some(placed_vm)
    }

    pub fn get(&self, id: &str) -> Option<&PlacedVm> {
        self.ledger.placed_vms.get(id)
    }

    pub fn placed_vms(&self) -> impl Iterator<Item = &PlacedVm> {
        self.ledger.placed_vms.values()
    }

    /// Runs `look` without some VMs, so that a VM that is being checked does not count against
    /// itself.
    pub fn without<T>(&mut self, ids: &[String], look: impl FnOnce(&Self) -> T) -> T {
        let taken: Vec<_> = ids.iter().filter_map(|id| Some((id, self.remove(id)?))).collect();
        taken.iter().for_each(|(_, placed_vm)| {
            self.each_space(placed_vm, |space, gib| space.excluded_gib += gib)
        });
        let seen = look(self);
        taken.iter().for_each(|(_, placed_vm)| {
            self.each_space(placed_vm, |space, _| space.excluded_gib = 0)
        });
        taken.into_iter().for_each(|(id, placed_vm)| self.insert(id, placed_vm));
        seen
    }

    pub fn candidates(&self) -> impl Iterator<Item = Candidate<'_>> {
        self.map.domains.iter().map(|layout| Candidate { cluster_state: self, layout })
    }

    /// `None` if no Provider reports the place.
    pub fn candidate(&self, place: &Place) -> Option<Candidate<'_>> {
        self.candidate_at(self.index_of(place)?)
    }

    pub(crate) fn candidate_at(&self, index: usize) -> Option<Candidate<'_>> {
        self.map.domains.get(index).map(|layout| Candidate { cluster_state: self, layout })
    }

    fn index_of(&self, place: &Place) -> Option<usize> {
        self.map.index_of(*self.ledger.place_ids.get(place)?)
    }

    fn each_space(&mut self, placed_vm: &PlacedVm, count: impl Fn(&mut Space, i64)) {
        let Some(index) = self.index_of(&placed_vm.place) else { return };
        for (class, gib) in &placed_vm.vm_info.size.disks {
            if let Some(space) = self.map.domains[index].space(class) {
                count(&mut self.map.spaces[space], i64::from(*gib));
            }
        }
    }
}

impl<'a> Candidate<'a> {
    pub fn cluster_state(self) -> &'a ClusterState {
        self.cluster_state
    }

    pub fn provider_info(self) -> &'a ProviderInfo {
        &self.cluster_state.map.provider_infos[self.layout.origin.0]
    }

    pub fn domain(self) -> &'a FailureDomain {
        &self.provider_info().provider.failure_domains()[self.layout.origin.1]
    }

    pub fn place(self) -> Place {
        Place { provider: self.provider_info().name().into(), domain: self.domain().name.clone() }
    }

    pub(crate) fn load(self) -> &'a Load {
        &self.cluster_state.ledger.loads[self.layout.id]
    }
}

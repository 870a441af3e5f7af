//! Everything that one namespace's placements depend on.

use banlieue_api::provider::FailureDomain;

use crate::ledger::{Ledger, Load};
use crate::map::{Domain, Map};
use crate::rules::capacity::Space;
use crate::{Occupant, Place, Site};

#[derive(Default)]
pub struct Estate {
    pub(crate) map: Map,
    pub(crate) ledger: Ledger,
}

/// One failure domain of an estate.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub(crate) estate: &'a Estate,
    pub(crate) layout: &'a Domain,
}

impl Estate {
    /// Replaces the Providers. The VMs stay where they are.
    pub fn set_sites(&mut self, sites: Vec<Site>) {
        self.map = Map::new(sites, &mut self.ledger);
    }

    pub fn sites(&self) -> &[Site] {
        &self.map.sites
    }

    /// Counts a VM, in place of whatever had this machine id.
    pub fn insert(&mut self, id: &str, occupant: Occupant) {
        self.remove(id);
        self.each_space(&occupant, |space, gib| space.placed_gib += gib);
        self.ledger.insert(id, occupant);
    }

    pub fn remove(&mut self, id: &str) -> Option<Occupant> {
        let occupant = self.ledger.remove(id)?;
        self.each_space(&occupant, |space, gib| space.placed_gib -= gib);
        Some(occupant)
    }

    pub fn get(&self, id: &str) -> Option<&Occupant> {
        self.ledger.occupants.get(id)
    }

    pub fn occupants(&self) -> impl Iterator<Item = &Occupant> {
        self.ledger.occupants.values()
    }

    /// Runs `look` without some VMs, so that a VM that is being checked does not count against
    /// itself.
    pub fn without<T>(&mut self, ids: &[String], look: impl FnOnce(&Self) -> T) -> T {
        let taken: Vec<_> = ids.iter().filter_map(|id| Some((id, self.remove(id)?))).collect();
        taken.iter().for_each(|(_, occupant)| {
            self.each_space(occupant, |space, gib| space.excluded_gib += gib)
        });
        let seen = look(self);
        taken
            .iter()
            .for_each(|(_, occupant)| self.each_space(occupant, |space, _| space.excluded_gib = 0));
        taken.into_iter().for_each(|(id, occupant)| self.insert(id, occupant));
        seen
    }

    pub fn candidates(&self) -> impl Iterator<Item = Candidate<'_>> {
        self.map.domains.iter().map(|layout| Candidate { estate: self, layout })
    }

    /// `None` if no Provider reports the place.
    pub fn candidate(&self, place: &Place) -> Option<Candidate<'_>> {
        self.candidate_at(self.index_of(place)?)
    }

    pub(crate) fn candidate_at(&self, index: usize) -> Option<Candidate<'_>> {
        self.map.domains.get(index).map(|layout| Candidate { estate: self, layout })
    }

    fn index_of(&self, place: &Place) -> Option<usize> {
        self.map.index_of(*self.ledger.place_ids.get(place)?)
    }

    fn each_space(&mut self, occupant: &Occupant, count: impl Fn(&mut Space, i64)) {
        let Some(index) = self.index_of(&occupant.place) else { return };
        for (class, gib) in &occupant.tenant.size.disks {
            if let Some(space) = self.map.domains[index].space(class) {
                count(&mut self.map.spaces[space], i64::from(*gib));
            }
        }
    }
}

impl<'a> Candidate<'a> {
    pub fn estate(self) -> &'a Estate {
        self.estate
    }

    pub fn site(self) -> &'a Site {
        &self.estate.map.sites[self.layout.origin.0]
    }

    pub fn domain(self) -> &'a FailureDomain {
        &self.site().provider.failure_domains()[self.layout.origin.1]
    }

    pub fn place(self) -> Place {
        Place { provider: self.site().name().into(), domain: self.domain().name.clone() }
    }

    pub(crate) fn load(self) -> &'a Load {
        &self.estate.ledger.loads[self.layout.id]
    }
}

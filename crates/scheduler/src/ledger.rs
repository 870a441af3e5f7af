//! Which VM is where, within one namespace.

use std::collections::HashMap;

use banlieue_api::common::Labels;
use banlieue_api::vm::AntiAffinity;

#[derive(Clone, Debug, PartialEq)]
pub struct Occupant {
    pub name: String,
    pub provider: String,
    pub domain: String,
    pub labels: Labels,
    pub anti_affinity: Vec<AntiAffinity>,
}

/// Keyed by machine id, so a VM that is both reserved and seen in a cache counts once.
#[derive(Default)]
pub struct Ledger {
    occupants: HashMap<String, Occupant>,
    counts: HashMap<String, HashMap<String, usize>>,
}

impl Ledger {
    pub fn insert(&mut self, id: &str, occupant: Occupant) {
        self.remove(id);
        *self.count_mut(&occupant) += 1;
        self.occupants.insert(id.into(), occupant);
    }

    pub fn remove(&mut self, id: &str) -> Option<Occupant> {
        let occupant = self.occupants.remove(id)?;
        *self.count_mut(&occupant) -= 1;
        Some(occupant)
    }

    pub fn is_empty(&self) -> bool {
        self.occupants.is_empty()
    }

    pub(crate) fn count(&self, provider: &str, domain: &str) -> usize {
        self.counts.get(provider).and_then(|domains| domains.get(domain)).copied().unwrap_or(0)
    }

    pub(crate) fn occupants(&self) -> impl Iterator<Item = &Occupant> {
        self.occupants.values()
    }

    fn count_mut(&mut self, occupant: &Occupant) -> &mut usize {
        self.counts
            .entry(occupant.provider.clone())
            .or_default()
            .entry(occupant.domain.clone())
            .or_default()
    }
}

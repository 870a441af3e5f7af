//! The Providers' failure domains, laid out so that a thousand can be ranked without comparing text.

use std::collections::HashMap;
use std::sync::Arc;

use banlieue_api::common::Labels;
use banlieue_api::provider::{FailureDomain, Provider, Unavailable};

use crate::Place;
use crate::ledger::{Ledger, PlaceId};
use crate::rules::capacity::{Limits, Space};
use crate::score::Weighting;

/// A Provider in the VM's namespace.
#[derive(Clone)]
pub struct ProviderInfo {
    pub provider: Arc<Provider>,
    pub backend: String,
}

impl ProviderInfo {
    pub fn name(&self) -> &str {
        self.provider.metadata.name.as_deref().unwrap_or_default()
    }
}

/// Identifies a label's key.
pub type KeyId = usize;
/// Identifies a label's key and value together, such as one rack.
pub type ZoneId = usize;
pub type SpaceId = usize;

#[derive(Default)]
pub struct Map {
    /// By name.
    pub provider_infos: Vec<ProviderInfo>,
    /// By Provider, and then by name.
    pub domains: Vec<Domain>,
    pub spaces: Vec<Space>,
    /// The key of each [`ZoneId`].
    pub zone_keys: Vec<String>,
    /// Each [`PlaceId`]'s index in `domains`, if its Provider reports it.
    indices: Vec<Option<usize>>,
    keys: HashMap<String, KeyId>,
}

pub struct Domain {
    pub id: PlaceId,
    /// The Provider's index in `provider_infos`, and the domain's in that Provider's status.
    pub origin: (usize, usize),
    pub labels: Labels,
    pub zones: Vec<(KeyId, ZoneId)>,
    pub limits: Limits,
    pub weighting: Weighting,
    /// By storage class.
    spaces: Vec<(String, SpaceId)>,
}

/// What has been given an id so far.
#[derive(Default)]
struct Names {
    zones: HashMap<(KeyId, String), ZoneId>,
    spaces: HashMap<SpaceName, SpaceId>,
}

#[derive(PartialEq, Eq, Hash)]
struct SpaceName {
    provider_info: usize,
    /// `None` if the space is shared.
    place: Option<PlaceId>,
    on_backend: Option<String>,
    /// Only if the backend gives no name.
    class: Option<String>,
}

impl Map {
    pub fn new(mut provider_infos: Vec<ProviderInfo>, ledger: &mut Ledger) -> Self {
        provider_infos.sort_by(|a, b| a.name().cmp(b.name()));
        let mut map = Self::default();
        let mut names = Names::default();
        for (provider_info_index, provider_info) in provider_infos.iter().enumerate() {
            let mut reported: Vec<_> =
                provider_info.provider.failure_domains().iter().enumerate().collect();
            reported.sort_by_key(|(_, domain)| &domain.name);
            for (index, domain) in reported {
                map.add(&mut names, ledger, provider_info, domain, (provider_info_index, index));
            }
        }
        map.indices = vec![None; ledger.loads.len()];
        for (index, domain) in map.domains.iter().enumerate() {
            map.indices[domain.id] = Some(index);
        }
        Self { provider_infos, ..map }
    }

    fn add(
        &mut self,
        names: &mut Names,
        ledger: &mut Ledger,
        provider_info: &ProviderInfo,
        domain: &FailureDomain,
        origin: (usize, usize),
    ) {
        let id = ledger
            .id_of(&Place { provider: provider_info.name().into(), domain: domain.name.clone() });
        let labels = provider_info.provider.labels_of(domain);
        let zones = labels.iter().map(|(key, value)| self.zone(names, key, value)).collect();
        let settings = &provider_info.provider.spec.scheduling;
        let capacity = domain.attributes.capacity.as_ref();

        let mut spaces = Vec::new();
        for storage in capacity.iter().flat_map(|capacity| &capacity.storage) {
            let class = &storage.storage_class;
            let name = SpaceName {
                provider_info: origin.0,
                place: (!storage.shared).then_some(id),
                on_backend: storage.name.clone(),
                class: storage.name.is_none().then(|| class.clone()),
            };
            let space = *names.spaces.entry(name).or_insert_with(|| {
                self.spaces.push(Space::new(storage, settings));
                self.spaces.len() - 1
            });
            let placed = ledger.loads[id].disks_gib.get(class).copied().unwrap_or(0);
            // A node that is offline has only its last figures for a storage that it shares.
            if domain.unavailable != Some(Unavailable::Offline) {
                self.spaces[space].measure(storage, settings);
            }
            self.spaces[space].join(storage, placed);
            spaces.push((class.clone(), space));
        }
        let limits = capacity.map(|capacity| Limits::new(capacity, settings)).unwrap_or_default();
        let weighting = Weighting::new(&settings.weights);
        self.domains.push(Domain { id, origin, labels, zones, limits, weighting, spaces });
    }

    fn zone(&mut self, names: &mut Names, key: &str, value: &str) -> (KeyId, ZoneId) {
        let next = self.keys.len();
        let key_id = *self.keys.entry(key.into()).or_insert(next);
        let zone = *names.zones.entry((key_id, value.into())).or_insert_with(|| {
            self.zone_keys.push(key.into());
            self.zone_keys.len() - 1
        });
        (key_id, zone)
    }

    /// `None` if no failure domain has such a label.
    pub fn key(&self, name: &str) -> Option<KeyId> {
        self.keys.get(name).copied()
    }

    pub fn index_of(&self, place: PlaceId) -> Option<usize> {
        *self.indices.get(place)?
    }

    pub fn zone_of(&self, place: PlaceId, key: Option<KeyId>) -> Option<ZoneId> {
        self.domains[self.index_of(place)?].zone(key)
    }
}

impl Domain {
    pub fn zone(&self, key: Option<KeyId>) -> Option<ZoneId> {
        self.zones.iter().find(|(own, _)| Some(*own) == key).map(|(_, zone)| *zone)
    }

    /// `None` if the Provider gives no figures for the class.
    pub fn space(&self, class: &str) -> Option<SpaceId> {
        self.spaces.iter().find(|(own, _)| own == class).map(|(_, space)| *space)
    }

    pub fn uses_space(&self, space: SpaceId) -> bool {
        self.spaces.iter().any(|(_, own)| *own == space)
    }
}

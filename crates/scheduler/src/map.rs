//! The Providers' failure domains, laid out so that a thousand can be ranked without comparing text.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use banlieue_api::common::Labels;
use banlieue_api::provider::{FailureDomain, Provider, Unavailable};

use crate::Place;
use crate::ledger::{Ledger, PlaceId};
use crate::rules::capacity::{Limits, Space};
use crate::score::Weighting;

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
    /// By namespace, and then by name.
    pub provider_infos: Vec<ProviderInfo>,
    /// The indexes of those that select other namespaces.
    pub shared: Vec<usize>,
    /// Each Provider's part of `domains`.
    pub domains_by_provider: Vec<Range<usize>>,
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
    /// Its own index in `domains`.
    pub index: usize,
    /// The Provider's index in `provider_infos`, and the domain's in that Provider's status.
    pub origin: (usize, usize),
    pub labels: Labels,
    pub zones: Vec<(KeyId, ZoneId)>,
    pub limits: Limits,
    pub weighting: Weighting,
    /// The indexes of all Providers' failure domains that are this host, if there are several. They
    /// share the list, since each of hundreds of namespaces may have a Provider for one host.
    on_host: Option<Arc<[usize]>>,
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
        provider_infos.sort_by(|a, b| a.provider.key().cmp(&b.provider.key()));
        let mut map = Self::default();
        let mut names = Names::default();
        for (provider_info_index, provider_info) in provider_infos.iter().enumerate() {
            let mut reported: Vec<_> =
                provider_info.provider.failure_domains().iter().enumerate().collect();
            reported.sort_by_key(|(_, domain)| &domain.name);
            let first = map.domains.len();
            for (index, domain) in reported {
                map.add(&mut names, ledger, provider_info, domain, (provider_info_index, index));
            }
            map.domains_by_provider.push(first..map.domains.len());
            map.shared
                .extend(provider_info.provider.selects_namespaces().then_some(provider_info_index));
        }
        map.indices = vec![None; ledger.loads.len()];
        for (index, domain) in map.domains.iter().enumerate() {
            map.indices[domain.id] = Some(index);
        }
        map.provider_infos = provider_infos;
        map.link_twins();
        map.link_shared_storage();
        map
    }

    /// Finds the hosts that several Providers name, and the storages that they then have in common.
    fn link_twins(&mut self) {
        let mut by_host = HashMap::<&str, Vec<usize>>::new();
        let mut by_storage = HashMap::<(&str, &str), BTreeSet<SpaceId>>::new();
        for (index, layout) in self.domains.iter().enumerate() {
            let provider = &self.provider_infos[layout.origin.0].provider;
            let found = &provider.failure_domains()[layout.origin.1].attributes;
            let Some(host) = &found.host_id else { continue };
            by_host.entry(host).or_default().push(index);
            for storage in found.capacity.iter().flat_map(|capacity| &capacity.storage) {
                let Some(name) = &storage.name else { continue };
                by_storage
                    .entry((host, name))
                    .or_default()
                    .extend(layout.space(&storage.storage_class));
            }
        }
        for same in by_host.into_values().filter(|same| same.len() > 1).map(Arc::<[_]>::from) {
            same.iter().for_each(|own| self.domains[*own].on_host = Some(same.clone()));
        }
        // A storage that nodes share is named on each of their hosts.
        let groups = BTreeSet::from_iter(by_storage.into_values().filter(|same| same.len() > 1));
        for same in groups.into_iter().map(Arc::new) {
            same.iter().for_each(|own| self.spaces[*own].join_twins(&same));
        }
    }

    /// Joins the storages that the hosts of several Providers share, so that each counts once.
    fn link_shared_storage(&mut self) {
        let mut by_path = HashMap::<(&str, &str), Vec<(&Provider, &str, SpaceId)>>::new();
        for layout in &self.domains {
            let provider = &*self.provider_infos[layout.origin.0].provider;
            for shared in &provider.failure_domains()[layout.origin.1].attributes.shared_storage {
                let class = &*shared.storage_class;
                let users = by_path.entry((provider.key().0, &shared.path)).or_default();
                users.extend(layout.space(class).map(|space| (provider, class, space)));
            }
        }
        // Hosts in two racks may each have a storage of their own under one path.
        for mut users in by_path.into_values() {
            while let Some((first, class, space)) = users.pop() {
                let is_same = |(other, theirs, _): &mut (&Provider, &str, SpaceId)| {
                    other.key() == first.key()
                        || first.storage_marked_by(class, other.key()).is_some()
                            && other.storage_marked_by(theirs, first.key()).is_some()
                };
                let others = users.extract_if(.., is_same).map(|(.., space)| space);
                let same = Arc::new(BTreeSet::from_iter(others.chain([space])));
                same.iter().for_each(|own| self.spaces[*own].join_twins(&same));
            }
        }
    }

    /// The indexes of a namespace's Providers.
    pub fn providers_in(&self, namespace: &str) -> Range<usize> {
        let all = &self.provider_infos;
        let start = all.partition_point(|it| it.provider.key().0 < namespace);
        start..all.partition_point(|it| it.provider.key().0 <= namespace)
    }

    pub fn place_at(&self, index: usize) -> Place {
        let (provider, domain) = self.domains[index].origin;
        let provider = &self.provider_infos[provider].provider;
        Place::new(provider.key(), &provider.failure_domains()[domain].name)
    }

    fn add(
        &mut self,
        names: &mut Names,
        ledger: &mut Ledger,
        provider_info: &ProviderInfo,
        domain: &FailureDomain,
        origin: (usize, usize),
    ) {
        let id = ledger.id_of(&Place::new(provider_info.provider.key(), &domain.name));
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
        let index = self.domains.len();
        self.domains.push(Domain {
            id,
            index,
            origin,
            labels,
            zones,
            limits,
            weighting,
            on_host: None,
            spaces,
        });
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
    /// The indexes of the other Providers' failure domains that are the same host.
    pub fn twins(&self) -> impl Iterator<Item = usize> {
        self.on_host.iter().flat_map(|all| all.iter().copied()).filter(|it| *it != self.index)
    }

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

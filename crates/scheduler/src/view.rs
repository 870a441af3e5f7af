//! The cluster state as one namespace sees it. Room counts every namespace's VMs. Placement rules,
//! volumes and quotas count only its own.

use std::sync::Arc;

use banlieue_api::provider::{FailureDomain, ProviderKey, Tenant};
use banlieue_api::quota::VMQuota;
use banlieue_api::sizing::PinnedVolume;

use crate::cluster_state::ClusterState;
use crate::ledger::{Ledger, Load, Residents};
use crate::map::{Domain, Map, ProviderInfo};
use crate::vm_info::{Place, PlacedVm};

/// What placement has to know of a namespace, beside its VMs.
#[derive(Default)]
pub struct Namespace {
    pub tenant: Tenant,
    pub quotas: Vec<Arc<VMQuota>>,
    /// Those that have a disk, attached or not. Only quotas need them.
    pub volumes: Vec<PinnedVolume>,
}

pub struct View<'a> {
    state: &'a ClusterState,
    pub namespace: &'a Namespace,
    pub(crate) map: &'a Map,
    pub(crate) ledger: &'a Ledger,
    pub(crate) residents: &'a Residents,
    /// The indexes of the Providers that the VM may go to, in ascending order.
    providers: Vec<usize>,
}

/// One failure domain of a view.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub(crate) view: &'a View<'a>,
    pub(crate) layout: &'a Domain,
}

impl<'a> View<'a> {
    /// A VM that has a `home` can go only to Providers beside that one, since a provider has to log in
    /// at both ends. Its own stays open to it, even if that no longer selects the namespace.
    pub(crate) fn new(
        state: &'a ClusterState,
        namespace: &'a Namespace,
        home: Option<ProviderKey<'_>>,
    ) -> Self {
        let ClusterState { map, ledger, unusable } = state;
        let tenant = &namespace.tenant;
        let with_provider = |index: usize| (Some(index), &*map.provider_infos[index].provider);
        let providers = match home {
            Some(home) => {
                let beside = map.providers_in(home.0).map(with_provider);
                beside.filter(|(_, it)| it.key() == home || tenant.is_served_by(it)).collect()
            }
            None => {
                let own = map.providers_in(&tenant.namespace);
                let shared = map.shared.iter().copied().filter(|index| !own.contains(index));
                let usable = own.clone().chain(shared).map(with_provider);
                let all =
                    usable.chain(unusable.iter().map(|provider| (None, &**provider))).collect();
                tenant.offered(all, |(_, provider)| provider)
            }
        };
        let providers = providers.into_iter().filter_map(|(index, _)| index).collect();
        let residents = ledger.residents(&tenant.namespace);
        Self { state, namespace, map, ledger, residents, providers }
    }

    pub fn tenant(&self) -> &'a Tenant {
        &self.namespace.tenant
    }

    pub fn provider_infos(&self) -> impl Iterator<Item = &'a ProviderInfo> + Clone {
        self.providers.iter().map(|index| &self.map.provider_infos[*index])
    }

    /// The namespace's own.
    pub fn placed_vms(&self) -> impl Iterator<Item = &'a PlacedVm> {
        self.residents.placed_vms.values()
    }

    /// The VMs of all namespaces in one failure domain. It looks at every VM, so it is for rare events.
    pub fn placed_vms_at(&self, place: Place) -> impl Iterator<Item = &'a PlacedVm> {
        self.state.placed_vms().filter(move |it| it.place == place)
    }

    /// The VMs of all namespaces that are migrating, where they come from.
    pub fn leaving_vms(&self) -> impl Iterator<Item = &'a PlacedVm> {
        self.ledger.leaving.iter()
    }

    pub fn candidates(&self) -> impl Iterator<Item = Candidate<'_>> {
        self.providers.iter().flat_map(|index| self.domains_of(*index))
    }

    /// Those of these failure domains that the VM may go to, in the same order.
    pub fn places_named(&self, names: &[String]) -> Vec<Place> {
        let named = |name: &String| self.candidates().find(|it| it.domain().name == *name);
        names.iter().filter_map(named).map(Candidate::place).collect()
    }

    /// Any Provider's failure domain, or `None` if no Provider reports the place.
    pub fn candidate(&self, place: &Place) -> Option<Candidate<'_>> {
        self.candidate_at(self.state.index_of(place)?)
    }

    /// The failure domains of the shared Providers that name `old` as replaced, once that has gone.
    /// Nothing says any more which of them is the same host.
    pub fn heirs(&self, old: ProviderKey<'_>) -> Vec<Candidate<'_>> {
        let provider = |index: usize| &*self.map.provider_infos[index].provider;
        let unusable = self.state.unusable.iter().map(|it| &**it);
        if self.map.providers_in(old.0).map(provider).chain(unusable).any(|it| it.key() == old) {
            return Vec::new();
        }
        let shared = self.map.shared.iter();
        let heirs = shared.filter(|index| self.tenant().is_taken_over(old, provider(**index)));
        heirs.flat_map(|index| self.domains_of(*index)).collect()
    }

    /// The shared Provider's failure domain that takes over what the namespace has at `place`.
    pub fn successor(&self, place: &Place) -> Option<Candidate<'_>> {
        let old = self.candidate(place)?;
        let mut twins = old.layout.twins().filter_map(|index| self.candidate_at(index));
        twins.find(|new| {
            let providers = [old, *new].map(|it| &*it.provider_info().provider);
            self.tenant().successor(providers[0], &place.domain, providers[1]).is_some()
        })
    }

    pub(crate) fn candidate_at(&self, index: usize) -> Option<Candidate<'_>> {
        self.map.domains.get(index).map(|layout| Candidate { view: self, layout })
    }

    fn domains_of(&self, provider: usize) -> impl Iterator<Item = Candidate<'_>> {
        let domains = &self.map.domains[self.map.domains_by_provider[provider].clone()];
        domains.iter().map(|layout| Candidate { view: self, layout })
    }
}

impl<'a> Candidate<'a> {
    pub fn view(self) -> &'a View<'a> {
        self.view
    }

    pub fn provider_info(self) -> &'a ProviderInfo {
        &self.view.map.provider_infos[self.layout.origin.0]
    }

    pub fn provider_key(self) -> ProviderKey<'a> {
        self.provider_info().provider.key()
    }

    /// Whether its Provider is another namespace's.
    pub fn is_shared(self) -> bool {
        self.provider_key().0 != self.view.tenant().namespace
    }

    pub fn domain(self) -> &'a FailureDomain {
        &self.provider_info().provider.failure_domains()[self.layout.origin.1]
    }

    pub fn place(self) -> Place {
        Place::new(self.provider_key(), &self.domain().name)
    }

    /// Whether a disk of this storage class can be used in both failure domains.
    pub fn shares_storage(self, other: Candidate<'_>, class: &str) -> bool {
        let (own, theirs) = (&self.provider_info().provider, &other.provider_info().provider);
        match self.layout.origin.0 == other.layout.origin.0 {
            true => own.shares_storage(class, [&self.domain().name, &other.domain().name]),
            false => own.shares_storage_with(theirs, class),
        }
    }

    pub fn shares_disks(self, other: Candidate<'_>, size: &crate::Size) -> bool {
        size.disks.iter().all(|(class, _)| self.shares_storage(other, class))
    }

    pub(crate) fn load(self) -> &'a Load {
        &self.view.ledger.loads[self.layout.id]
    }
}

//! Which VMs a change to a Provider affects.

use crate::wiring::{differs, versions};
use std::collections::BTreeSet;
use std::collections::HashMap;

use banlieue_api::condition::ConditionType::{ProviderReachable, Ready};
use banlieue_api::provider::ProviderKey;
use banlieue_api::provider::{Attributes, FailureDomain, Provider};
use banlieue_runtime::Change;
use banlieue_scheduler::VmInfo;
use banlieue_scheduler::{ClusterState, Place, PlacedVm, Wait};
use kube::ResourceExt;

pub struct ProviderChange<'a> {
    key: ProviderKey<'a>,
    /// Before and after, as far as it existed.
    versions: Vec<&'a Provider>,
    /// Something changed that every waiting VM's message counts or names.
    summary: bool,
    /// Something changed that decides whether a placed VM still fits.
    offer: bool,
    topology: bool,
    health: bool,
    /// The failure domains whose capacity has changed.
    resized: Vec<Place>,
}

impl<'a> ProviderChange<'a> {
    pub fn new(change: &Change<'a, Provider>) -> Self {
        fn each<'a, T>(
            provider: &'a Provider,
            part: impl Fn(&'a FailureDomain) -> T,
        ) -> Vec<(&'a str, T)> {
            provider.failure_domains().iter().map(|domain| (&*domain.name, part(domain))).collect()
        }
        let key = change.object.key();
        let capacities = |provider| each(provider, |domain| &domain.attributes.capacity);
        let old: HashMap<_, _> = change.old.into_iter().flat_map(capacities).collect();
        let resized = change.new.into_iter().flat_map(capacities);
        let resized = resized.filter(|(domain, capacity)| old.get(domain) != Some(capacity));
        Self {
            versions: versions(change).collect(),
            summary: differs(change, |provider| {
                let unclaimed = provider.status.iter().flat_map(|status| &status.unclaimed_vms);
                let sharing = (&provider.spec.namespace_selector, &provider.spec.replaces);
                (
                    provider.uid(),
                    provider.failure_domains().len(),
                    unclaimed.collect::<Vec<_>>(),
                    sharing,
                )
            }),
            offer: differs(change, |provider| {
                let found = each(provider, |domain| Attributes {
                    capacity: None,
                    ..domain.attributes.clone()
                });
                let spec = &provider.spec;
                (
                    provider.labels(),
                    &spec.capabilities,
                    found,
                    provider.draining().collect::<Vec<_>>(),
                    provider.fenced().collect::<Vec<_>>(),
                    spec.scheduling
                        .rebalance
                        .as_ref()
                        .map(|settings| (settings, &spec.maintenance)),
                    spec.max_moves,
                    (&spec.namespace_selector, &spec.replaces),
                )
            }),
            topology: differs(change, |provider| {
                each(provider, |domain| provider.labels_of(domain))
            }),
            health: differs(change, |provider| {
                let conditions = [Ready, ProviderReachable]
                    .map(|kind| provider.status.as_ref()?.conditions.get(kind));
                let is_closed =
                    provider.is_paused() || provider.metadata.deletion_timestamp.is_some();
                (
                    provider.metadata.generation,
                    is_closed,
                    conditions,
                    each(provider, |domain| domain.unavailable),
                )
            }),
            resized: resized.map(|(domain, _)| Place::new(key, domain)).collect(),
            key,
        }
    }

    pub fn may_end(&self, wait: &Wait, cluster_state: &ClusterState) -> bool {
        let is_selected = || self.versions.iter().any(|provider| wait.selects(provider));
        // A VM that waits to grow or to leave depends on its own Provider, selected or not.
        let is_selected = || is_selected() || wait.is_short_on(self.key, cluster_state);
        // Other VMs are in the way by the labels of their own places, selected or not.
        self.summary
            || self.topology
            || ((self.offer || self.health) && is_selected())
            || self.resized.iter().any(|place| wait.is_short_in(place, cluster_state))
    }

    /// The placed VMs that may have stopped fitting, or begun to fit again.
    pub fn affected_placed_vms<'e>(&self, cluster_state: &'e ClusterState) -> Vec<&'e VmInfo> {
        if !(self.offer || self.topology) {
            return Vec::new();
        }
        let replaced = self.versions.iter().flat_map(|provider| &provider.spec.replaces);
        let replaced = Vec::from_iter(replaced.map(|it| (&*it.namespace, &*it.name)));
        let shared = self.versions.iter().flat_map(|provider| provider.shared_storage());
        let sharers = shared.flat_map(|storage| &storage.providers);
        let sharers = BTreeSet::from_iter(sharers.map(|name| (self.key.0, &**name)));
        let is_here = |it: &&PlacedVm| {
            let provider = it.place.provider_key();
            let may_fail_over = it.vm_info.is_highly_available && sharers.contains(&provider);
            provider == self.key || replaced.contains(&provider) || may_fail_over
        };
        let here =
            Vec::from_iter(cluster_state.placed_vms().filter(is_here).map(|it| &*it.vm_info));
        if !self.topology {
            return here;
        }
        // The VMs here are in the way of others in their namespaces by the labels of this place.
        let namespaces = BTreeSet::from_iter(here.iter().map(|it| &it.namespace));
        let all =
            namespaces.into_iter().flat_map(|namespace| cluster_state.placed_vms_in(namespace));
        all.map(|it| &*it.vm_info).collect()
    }
}

//! Which VMs a change to a Provider affects.

use crate::wiring::{differs, versions};
use std::collections::HashMap;

use banlieue_api::condition::ConditionType::{ProviderReachable, Ready};
use banlieue_api::provider::{Attributes, FailureDomain, Provider};
use banlieue_runtime::Change;
use banlieue_scheduler::{ClusterState, Place, PlacedVm, Wait};
use kube::ResourceExt;

pub struct ProviderChange<'a> {
    name: String,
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
        let name = change.object.name_any();
        let capacities = |provider| each(provider, |domain| &domain.attributes.capacity);
        let old: HashMap<_, _> = change.old.into_iter().flat_map(capacities).collect();
        let resized = change.new.into_iter().flat_map(capacities);
        let resized = resized.filter(|(domain, capacity)| old.get(domain) != Some(capacity));
        Self {
            versions: versions(change).collect(),
            summary: differs(change, |provider| {
                let unclaimed = provider.status.iter().flat_map(|status| &status.unclaimed_vms);
                (provider.uid(), provider.failure_domains().len(), unclaimed.collect::<Vec<_>>())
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
                    spec.max_moves,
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
            resized: resized
                .map(|(domain, _)| Place { provider: name.clone(), domain: domain.into() })
                .collect(),
            name,
        }
    }

    pub fn may_end(&self, wait: &Wait, cluster_state: &ClusterState) -> bool {
        let is_selected = || self.versions.iter().any(|provider| wait.selects(provider));
        // A VM that waits to grow or to leave depends on its own Provider, selected or not.
        let is_selected = || is_selected() || wait.is_short_on(&self.name, cluster_state);
        // Other VMs are in the way by the labels of their own places, selected or not.
        self.summary
            || self.topology
            || ((self.offer || self.health) && is_selected())
            || self.resized.iter().any(|place| wait.is_short_in(place, cluster_state))
    }

    /// The placed VMs that may have stopped fitting, or begun to fit again.
    pub fn affected_placed_vms<'e>(&self, cluster_state: &'e ClusterState) -> Vec<&'e str> {
        let is_here = |placed_vm: &&PlacedVm| placed_vm.place.provider == self.name;
        if !(self.offer || self.topology)
            || !cluster_state.placed_vms().any(|placed_vm| is_here(&placed_vm))
        {
            return Vec::new();
        }
        let affected =
            cluster_state.placed_vms().filter(|placed_vm| self.topology || is_here(placed_vm));
        affected.map(|placed_vm| &*placed_vm.vm_info.name).collect()
    }
}

//! Which changes could help a VM that does not fit.

use std::collections::BTreeSet;
use std::sync::Arc;

use banlieue_api::provider::Provider;
use banlieue_api::provider::ProviderKey;
use kube::ResourceExt;

use crate::ledger::PlaceId;
use crate::rejection::Rejection;
use crate::{Candidate, ClusterState, Place, PlacedVm, VmInfo};

#[derive(Debug)]
pub struct Wait {
    vm_info: Arc<VmInfo>,
    /// Where room that comes free would help. Sorted.
    short_of_room: Vec<PlaceId>,
    has_conflict: bool,
    is_skewed: bool,
    is_over_quota: bool,
}

/// One VM's entry in a cluster state, before and after a change.
#[derive(Debug)]
pub struct PlacementChange {
    pub before: Option<PlacedVm>,
    pub after: Option<PlacedVm>,
}

impl PlacementChange {
    pub fn namespace(&self) -> &str {
        self.before.as_ref().or(self.after.as_ref()).map_or("", |it| &it.vm_info.namespace)
    }

    /// The placed VMs that an edit or a migration may have brought into conflict with this one.
    pub fn conflicting_vms<'a>(&self, cluster_state: &'a ClusterState) -> Vec<&'a str> {
        let altered =
            self.after.as_ref().filter(|_| self.before.is_some() && self.affects_neighbours());
        let Some(PlacedVm { vm_info, .. }) = altered else { return Vec::new() };
        let others =
            cluster_state.placed_vms_in(self.namespace()).map(|placed_vm| &placed_vm.vm_info);
        others.filter(|other| other.conflicts_with(vm_info)).map(|other| &*other.name).collect()
    }

    /// The highly available VMs whose failover rules change because this one came, changed or went.
    pub fn failover_neighbours<'a>(&self, cluster_state: &'a ClusterState) -> Vec<&'a str> {
        let versions = [&self.before, &self.after].map(|version| {
            version.as_ref().map(|it| &it.vm_info).filter(|it| it.is_highly_available)
        });
        if versions == [None, None]
            || (versions[0].is_some() == versions[1].is_some() && !self.affects_neighbours())
        {
            return Vec::new();
        }
        let others =
            cluster_state.placed_vms_in(self.namespace()).map(|placed_vm| &placed_vm.vm_info);
        let concerned = others
            .filter(|other| versions.iter().flatten().any(|own| own.separation(other).is_some()));
        concerned.map(|other| &*other.name).collect()
    }

    /// Whether the change matters to the placement rules of other VMs.
    fn affects_neighbours(&self) -> bool {
        self.before.as_ref().zip(self.after.as_ref()).is_none_or(|(before, after)| {
            let (old, new) = (&before.vm_info, &after.vm_info);
            (&before.place, before.is_leaving, &old.labels, &old.rules.anti_affinity)
                != (&after.place, after.is_leaving, &new.labels, &new.rules.anti_affinity)
        })
    }
}

impl Wait {
    /// For a VM that only a change to a Provider, or to the holder of its address or volume, can help.
    pub fn new(vm_info: &Arc<VmInfo>) -> Self {
        Self {
            vm_info: vm_info.clone(),
            short_of_room: Vec::new(),
            has_conflict: false,
            is_skewed: false,
            is_over_quota: false,
        }
    }

    pub(crate) fn for_quota(namespace: &str) -> Self {
        let vm_info = VmInfo { namespace: namespace.into(), ..VmInfo::default() };
        Self { is_over_quota: true, ..Self::new(&Arc::new(vm_info)) }
    }

    pub fn is_over_quota(&self) -> bool {
        self.is_over_quota
    }

    /// For a VM that waits until another has left `place`.
    pub fn behind(vm_info: &Arc<VmInfo>, place: Candidate<'_>) -> Self {
        Self { short_of_room: vec![place.layout.id], has_conflict: true, ..Self::new(vm_info) }
    }

    pub(crate) fn after(
        vm_info: &Arc<VmInfo>,
        rejections: &[(Candidate<'_>, Rejection<'_>)],
    ) -> Self {
        let mut wait = Self::new(vm_info);
        let mut full = Vec::new();
        for (place, rejection) in rejections {
            match rejection {
                Rejection::AntiAffinity(_) => wait.has_conflict = true,
                Rejection::Spread(_) => wait.is_skewed = true,
                Rejection::Memory | Rejection::Cpus => wait.short_of_room.push(place.layout.id),
                Rejection::Storage(class) => full.extend(place.layout.space(class)),
                _ => {}
            }
        }
        let spaces = rejections.first().map(|(place, _)| &place.view.map.spaces);
        let twins = spaces.into_iter().flat_map(|all| full.iter().flat_map(|it| all[*it].twins()));
        full.extend(BTreeSet::from_iter(twins));
        full.sort_unstable();
        full.dedup();
        // A VM that leaves any domain frees the space that they share.
        let domains = rejections.iter().map(|(place, _)| place.layout);
        let sharing = domains.filter(|domain| full.iter().any(|space| domain.uses_space(*space)));
        wait.short_of_room.extend(sharing.map(|domain| domain.id));
        // So does a VM that leaves another Provider of the same host.
        let short = Vec::from_iter(rejections.iter().filter(|(it, _)| {
            it.layout.twins().next().is_some() && wait.short_of_room.contains(&it.layout.id)
        }));
        for (place, _) in short {
            let domains = &place.view.map.domains;
            wait.short_of_room.extend(place.layout.twins().map(|twin| domains[twin].id));
        }
        wait.short_of_room.sort_unstable();
        wait
    }

    pub fn may_end_with(&self, change: &PlacementChange, cluster_state: &ClusterState) -> bool {
        let (before, after) = (change.before.as_ref(), change.after.as_ref());
        let frees_room = before.is_some_and(|before| {
            self.is_short_in(&before.place, cluster_state)
                && after.is_none_or(|after| {
                    (&after.place, &after.vm_info.size) != (&before.place, &before.vm_info.size)
                        || (before.is_leaving && !after.is_leaving)
                })
        });
        let frees_address = self.vm_info.addresses.iter().any(|(_, address)| {
            let held = |it: &PlacedVm| {
                Vec::from_iter(
                    it.vm_info
                        .addresses
                        .iter()
                        .filter(|(_, held)| held == address)
                        .map(|(class, _)| (class.clone(), it.place.clone())),
                )
            };
            before.map(held).is_some_and(|old| !old.is_empty() && Some(old) != after.map(held))
        });
        if frees_room || frees_address || change.namespace() != self.vm_info.namespace {
            return frees_room || frees_address;
        }
        let frees_quota = self.is_over_quota
            && before
                .is_some_and(|old| after.is_none_or(|new| new.vm_info.size != old.vm_info.size));
        let frees_volume = self.vm_info.volumes.iter().any(|volume| {
            let holds = |placed_vm: &PlacedVm| placed_vm.vm_info.volumes.contains(volume);
            before.is_some_and(holds) && !after.is_some_and(holds)
        });
        let was_in_the_way = self.has_conflict
            && before.is_some_and(|before| before.vm_info.conflicts_with(&self.vm_info));
        // An arrival can help too, by filling the emptiest zone.
        let is_counted = self.is_skewed
            && before.into_iter().chain(after).any(|placed_vm| {
                let mut rules = self.vm_info.rules.topology_spread.iter();
                rules.any(|rule| rule.label_selector.matches(&placed_vm.vm_info.labels))
            });
        frees_quota
            || frees_volume
            || ((was_in_the_way || is_counted) && change.affects_neighbours())
    }

    /// Whether new figures for a place's capacity could help.
    pub fn is_short_in(&self, place: &Place, cluster_state: &ClusterState) -> bool {
        !self.short_of_room.is_empty()
            && cluster_state
                .ledger
                .place_ids
                .get(place)
                .is_some_and(|id| self.short_of_room.binary_search(id).is_ok())
    }

    pub fn is_short_on(&self, provider: ProviderKey<'_>, cluster_state: &ClusterState) -> bool {
        let map = &cluster_state.map;
        let mut domains = self.short_of_room.iter().filter_map(|id| map.index_of(*id));
        domains
            .any(|index| map.provider_infos[map.domains[index].origin.0].provider.key() == provider)
    }

    /// Whether the VM could go to this Provider at all.
    pub fn selects(&self, provider: &Provider) -> bool {
        self.vm_info.rules.provider_selector.matches(provider.labels())
    }
}

//! Which changes could help a VM that does not fit.

use std::sync::Arc;

use banlieue_api::provider::Provider;
use kube::ResourceExt;

use crate::ledger::PlaceId;
use crate::rejection::Rejection;
use crate::{Candidate, Estate, Occupant, Place, Tenant};

#[derive(Debug)]
pub struct Wait {
    tenant: Arc<Tenant>,
    /// Where room that comes free would help. Sorted.
    short_of_room: Vec<PlaceId>,
    has_conflict: bool,
    is_skewed: bool,
}

/// One VM's entry in an estate, before and after a change.
#[derive(Debug)]
pub struct PlacementChange {
    pub before: Option<Occupant>,
    pub after: Option<Occupant>,
}

impl PlacementChange {
    /// The placed VMs that an edit or a migration may have brought into conflict with this one.
    pub fn conflicting_vms<'a>(&self, estate: &'a Estate) -> Vec<&'a str> {
        let altered =
            self.after.as_ref().filter(|_| self.before.is_some() && self.affects_neighbours());
        let Some(Occupant { tenant, .. }) = altered else { return Vec::new() };
        let others = estate.occupants().map(|occupant| &occupant.tenant);
        others.filter(|other| other.conflicts_with(tenant)).map(|other| &*other.name).collect()
    }

    /// The highly available VMs whose failover rules change because this one came, changed or went.
    pub fn failover_neighbours<'a>(&self, estate: &'a Estate) -> Vec<&'a str> {
        let versions = [&self.before, &self.after].map(|version| {
            version.as_ref().map(|it| &it.tenant).filter(|it| it.is_highly_available)
        });
        if versions == [None, None]
            || (versions[0].is_some() == versions[1].is_some() && !self.affects_neighbours())
        {
            return Vec::new();
        }
        let others = estate.occupants().map(|occupant| &occupant.tenant);
        let concerned = others
            .filter(|other| versions.iter().flatten().any(|own| own.separation(other).is_some()));
        concerned.map(|other| &*other.name).collect()
    }

    /// Whether the change matters to the placement rules of other VMs.
    fn affects_neighbours(&self) -> bool {
        self.before.as_ref().zip(self.after.as_ref()).is_none_or(|(before, after)| {
            let (old, new) = (&before.tenant, &after.tenant);
            (&before.place, before.is_leaving, &old.labels, &old.rules.anti_affinity)
                != (&after.place, after.is_leaving, &new.labels, &new.rules.anti_affinity)
        })
    }
}

impl Wait {
    /// For a VM that only a change to a Provider, or to the holder of its address or volume, can help.
    pub fn new(tenant: &Arc<Tenant>) -> Self {
        Self {
            tenant: tenant.clone(),
            short_of_room: Vec::new(),
            has_conflict: false,
            is_skewed: false,
        }
    }

    /// For a VM that waits until another has left `place`.
    pub fn behind(tenant: &Arc<Tenant>, place: Candidate<'_>) -> Self {
        Self { short_of_room: vec![place.layout.id], has_conflict: true, ..Self::new(tenant) }
    }

    pub(crate) fn after(
        tenant: &Arc<Tenant>,
        rejections: &[(Candidate<'_>, Rejection<'_>)],
    ) -> Self {
        let mut wait = Self::new(tenant);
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
        full.sort_unstable();
        full.dedup();
        // A VM that leaves any domain frees the space that they share.
        let domains = rejections.iter().map(|(place, _)| place.layout);
        let sharing = domains.filter(|domain| full.iter().any(|space| domain.uses_space(*space)));
        wait.short_of_room.extend(sharing.map(|domain| domain.id));
        wait.short_of_room.sort_unstable();
        wait
    }

    pub fn may_end_with(&self, change: &PlacementChange, estate: &Estate) -> bool {
        let (before, after) = (change.before.as_ref(), change.after.as_ref());
        let frees_room = before.is_some_and(|before| {
            self.is_short_in(&before.place, estate)
                && after.is_none_or(|after| {
                    (&after.place, &after.tenant.size) != (&before.place, &before.tenant.size)
                        || (before.is_leaving && !after.is_leaving)
                })
        });
        let frees_address = self.tenant.addresses.iter().any(|address| {
            let holds = |occupant: &Occupant| occupant.tenant.addresses.contains(address);
            before.is_some_and(holds) && !after.is_some_and(holds)
        });
        let frees_volume = self.tenant.volumes.iter().any(|volume| {
            let holds = |occupant: &Occupant| occupant.tenant.volumes.contains(volume);
            before.is_some_and(holds) && !after.is_some_and(holds)
        });
        let was_in_the_way = self.has_conflict
            && before.is_some_and(|before| before.tenant.conflicts_with(&self.tenant));
        // An arrival can help too, by filling the emptiest zone.
        let is_counted = self.is_skewed
            && before.into_iter().chain(after).any(|occupant| {
                let mut rules = self.tenant.rules.topology_spread.iter();
                rules.any(|rule| rule.label_selector.matches(&occupant.tenant.labels))
            });
        frees_room
            || frees_address
            || frees_volume
            || ((was_in_the_way || is_counted) && change.affects_neighbours())
    }

    /// Whether new figures for a place's capacity could help.
    pub fn is_short_in(&self, place: &Place, estate: &Estate) -> bool {
        !self.short_of_room.is_empty()
            && estate
                .ledger
                .place_ids
                .get(place)
                .is_some_and(|id| self.short_of_room.binary_search(id).is_ok())
    }

    pub fn is_short_on(&self, provider: &str, estate: &Estate) -> bool {
        let mut places = self
            .short_of_room
            .iter()
            .filter_map(|id| estate.candidate_at(estate.map.index_of(*id)?));
        places.any(|place| place.site().name() == provider)
    }

    /// Whether the VM could go to this Provider at all.
    pub fn selects(&self, provider: &Provider) -> bool {
        self.tenant.rules.provider_selector.matches(provider.labels())
    }
}

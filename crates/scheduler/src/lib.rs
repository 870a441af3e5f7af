//! Decides where a VM runs. Pure: a request and an estate in, a place or the reasons out.

mod explain;
mod ledger;
mod rules;
#[cfg(test)]
mod tests;

use banlieue_api::class::VMClassSpec;
use banlieue_api::common::Labels;
use banlieue_api::condition::Problem;
use banlieue_api::image::VMImage;
use banlieue_api::provider::{FailureDomain, Provider};
use banlieue_api::vm::PlacementRules;

pub use crate::ledger::{Ledger, Occupant};

/// One VM to place.
pub struct Request<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    pub labels: &'a Labels,
    pub rules: &'a PlacementRules,
    pub class: &'a VMClassSpec,
    pub image: &'a VMImage,
}

/// A Provider in the VM's namespace.
pub struct Site<'a> {
    pub name: &'a str,
    pub provider: &'a Provider,
    pub backend: &'a str,
}

/// Everything that one namespace's placements depend on.
pub struct Estate<'a> {
    pub sites: Vec<Site<'a>>,
    pub ledger: &'a Ledger,
}

#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub site: &'a Site<'a>,
    pub domain: &'a FailureDomain,
}

impl Estate<'_> {
    pub fn candidates(&self) -> impl Iterator<Item = Candidate<'_>> {
        self.sites.iter().flat_map(|site| {
            site.provider.failure_domains().iter().map(move |domain| Candidate { site, domain })
        })
    }

    pub fn candidate(&self, provider: &str, domain: &str) -> Option<Candidate<'_>> {
        self.candidates()
            .find(|candidate| candidate.site.name == provider && candidate.domain.name == domain)
    }
}

/// The best failure domain for a new VM: the one that breaks the fewest preferences, then the one
/// with the fewest VMs, then the first by name.
pub fn place<'a>(request: &Request<'_>, estate: &'a Estate<'a>) -> Result<Candidate<'a>, Problem> {
    let neighbours = rules::Neighbours::of(request, estate);
    let mut rejections = Vec::new();
    let fitting = estate.candidates().filter(|candidate| {
        let verdict = rules::admit(request, estate, &neighbours, *candidate);
        verdict.map_err(|rejection| rejections.push(rejection)).is_ok()
    });
    let best = fitting.min_by_key(|Candidate { site, domain }| {
        let load = estate.ledger.count(site.name, &domain.name);
        (neighbours.broken_preferences(domain), load, site.name, &domain.name)
    });
    best.ok_or_else(|| explain::nothing_fits(request, estate, rejections))
}

/// Whether a VM's present place still suits its spec. An outage or a cordon is no reason to leave.
pub fn still_fits(
    request: &Request<'_>,
    estate: &Estate<'_>,
    place: Candidate<'_>,
) -> Result<(), Problem> {
    let neighbours = rules::Neighbours::of(request, estate);
    rules::keep(request, &neighbours, place)
        .map_err(|rejection| explain::no_longer_fits(place, &rejection))
}

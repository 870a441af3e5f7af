//! The VM's own choice of Providers and failure domains.

use kube::ResourceExt;

use super::{FilterResult, require};
use crate::rejection::Rejection;
use crate::{Candidate, Origin, Request, Site};

pub fn selects_provider(request: &Request<'_>, site: &Site) -> bool {
    request.tenant.rules.provider_selector.matches(site.provider.labels())
}

pub fn provider(request: &Request<'_>, place: Candidate<'_>) -> FilterResult<'static> {
    let site = place.site();
    if let Origin::Machine { backend, providers, .. } = request.origin {
        require(site.backend == backend, Rejection::OtherBackend)?;
        require(providers.iter().any(|name| name == site.name()), Rejection::OutsideCluster)?;
    }
    require(selects_provider(request, site), Rejection::ProviderNotSelected)
}

pub fn failure_domain(request: &Request<'_>, place: Candidate<'_>) -> FilterResult<'static> {
    let selector = &request.tenant.rules.failure_domain_selector;
    let is_machine = matches!(request.origin, Origin::Machine { .. });
    require(
        selector.matches(&place.layout.labels),
        if is_machine { Rejection::NotSelectedByMachine } else { Rejection::DomainNotSelected },
    )
}

//! The VM's own choice of Providers and failure domains.

use banlieue_api::common::Labels;
use banlieue_api::condition::Reason;

use super::{Verdict, require};
use crate::{Candidate, Request, Site};

pub fn selects_provider(request: &Request<'_>, site: &Site<'_>) -> bool {
    request
        .rules
        .provider_selector
        .matches(site.provider.metadata.labels.as_ref().unwrap_or(&Labels::new()))
}

pub fn provider(request: &Request<'_>, place: Candidate<'_>) -> Verdict {
    let selected = selects_provider(request, place.site);
    require(selected, Reason::NoProviderMatched, || "do not match providerSelector".into())
}

pub fn failure_domain(request: &Request<'_>, place: Candidate<'_>) -> Verdict {
    let selected = request.rules.failure_domain_selector.matches(&place.domain.labels);
    require(selected, Reason::NoFailureDomainMatched, || {
        "do not match failureDomainSelector".into()
    })
}

//! Puts rejections into words.

use std::collections::BTreeMap;

use banlieue_api::condition::{ConditionType, Problem, Reason, Status};

use crate::rules::Rejection;
use crate::{Candidate, Estate, Request, Site};

/// How many Providers may add their own trouble to a message.
const MOST_HINTS: usize = 3;

/// Counts the causes. The reason is that of the failure domain that came closest.
pub fn nothing_fits(
    request: &Request<'_>,
    estate: &Estate<'_>,
    rejections: Vec<Rejection>,
) -> Problem {
    if estate.sites.is_empty() {
        let message = format!("waiting for a Provider in namespace {}", request.namespace);
        return Problem::new(Reason::NoProviderMatched, message);
    }
    let total = rejections.len();
    let closest = rejections.iter().max_by_key(|rejection| rejection.step);
    let reason = closest.map_or(Reason::NoFailureDomainMatched, |rejection| rejection.reason);

    let mut counts = BTreeMap::<_, usize>::new();
    for rejection in rejections {
        *counts.entry((rejection.step, rejection.cause)).or_default() += 1;
    }
    let causes: Vec<_> =
        counts.iter().map(|((_, cause), count)| format!("{count} {cause}")).collect();
    let summary = match total {
        0 => "there is no failure domain yet".into(),
        _ => format!("0/{total} failure domains fit: {}", causes.join(", ")),
    };
    let selected = estate.sites.iter().filter(|site| crate::rules::selects_provider(request, site));
    let hints = selected.filter_map(|site| hint(request, site)).take(MOST_HINTS);
    Problem::new(reason, std::iter::once(summary).chain(hints).collect::<Vec<_>>().join(". "))
}

pub fn no_longer_fits(place: Candidate<'_>, rejection: &Rejection) -> Problem {
    let message = format!(
        "the VM stays in {}, although that is now among the failure domains that {}",
        place.domain.name, rejection.cause
    );
    Problem::new(Reason::PlacementInvalid, message)
}

/// What the Provider itself says is wrong, so that the user need not go and look.
fn hint(request: &Request<'_>, site: &Site<'_>) -> Option<String> {
    let conditions = site.provider.status.as_ref().map(|status| &status.conditions);
    let Some(ready) = conditions.and_then(|conditions| conditions.get(ConditionType::Ready)) else {
        return Some(format!(
            "Provider {} has not reported; check that its provider runs",
            site.name
        ));
    };
    let trouble = match ready.status {
        Status::True => request.image.row(request.namespace, site.name)?.message.as_ref()?,
        _ => &ready.message,
    };
    Some(format!("Provider {}: {trouble}", site.name))
}

//! Whether a failure domain takes new VMs at all.

use banlieue_api::condition::{ConditionType, Reason, Status};
use banlieue_api::names::label;
use banlieue_api::provider::Unavailable;

use super::{Verdict, require};
use crate::Candidate;

pub fn check(place: Candidate<'_>) -> Verdict {
    let provider = place.site.provider;
    let cordon =
        provider.metadata.labels.as_ref().and_then(|labels| labels.get(label::UNSCHEDULABLE));
    let closed =
        |holds: bool, cause: &str| require(!holds, Reason::ProviderUnschedulable, || cause.into());
    closed(cordon.is_some_and(|value| value == "true"), "are cordoned")?;
    closed(provider.is_paused(), "have a paused Provider")?;
    closed(
        provider.metadata.deletion_timestamp.is_some(),
        "have a Provider that is being deleted",
    )?;

    let unreachable = provider.status.as_ref().is_some_and(|status| {
        status.conditions.is(ConditionType::ProviderReachable, Status::False)
    });
    require(!unreachable, Reason::ProviderNotAlive, || "are unreachable".into())?;
    match place.domain.unavailable {
        None => Ok(()),
        Some(Unavailable::Offline) => Err((Reason::ProviderNotAlive, "are offline".into())),
        Some(Unavailable::Maintenance) => closed(true, "are in maintenance"),
        Some(Unavailable::PrivilegesMissing) => {
            closed(true, "have a Provider that lacks privileges")
        }
    }
}

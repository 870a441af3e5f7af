//! Whether a failure domain takes new VMs at all.

use banlieue_api::condition::{ConditionType, Status};
use banlieue_api::provider::Unavailable;

use super::{FilterResult, require};
use crate::Candidate;
use crate::rejection::Rejection;

pub fn check(place: Candidate<'_>) -> FilterResult<'static> {
    let provider = &place.provider_info().provider;
    let domain = place.domain();
    require(!provider.cordons(&domain.name), Rejection::Cordoned)?;
    require(!provider.is_paused(), Rejection::ProviderPaused)?;
    require(provider.metadata.deletion_timestamp.is_none(), Rejection::ProviderDeleted)?;

    let unreachable = provider.status.as_ref().is_some_and(|status| {
        // It is `Unknown` while the provider itself does not run.
        let reachable = status.conditions.get(ConditionType::ProviderReachable);
        reachable.is_some_and(|reachable| reachable.status != Status::True)
    });
    require(!unreachable, Rejection::Unreachable)?;
    match domain.unavailable {
        None => Ok(()),
        Some(Unavailable::Offline) => Err(Rejection::Offline),
        Some(Unavailable::NotReporting) => Err(Rejection::NotReporting),
        Some(Unavailable::Maintenance) => Err(Rejection::InMaintenance),
        Some(Unavailable::PrivilegesMissing) => Err(Rejection::PrivilegesMissing),
    }
}

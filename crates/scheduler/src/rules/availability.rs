//! Whether a failure domain takes new VMs at all.

use banlieue_api::condition::{ConditionType, Status};
use banlieue_api::provider::Unavailable;

use super::{Verdict, require};
use crate::Candidate;
use crate::cause::Cause;

pub fn check(place: Candidate<'_>) -> Verdict<'static> {
    let (provider, domain) = (&place.site().provider, place.domain());
    require(!provider.cordons(&domain.name), Cause::Cordoned)?;
    require(!provider.is_paused(), Cause::ProviderPaused)?;
    require(provider.metadata.deletion_timestamp.is_none(), Cause::ProviderDeleted)?;

    let unreachable = provider.status.as_ref().is_some_and(|status| {
        // It is `Unknown` while the provider itself does not run.
        let reachable = status.conditions.get(ConditionType::ProviderReachable);
        reachable.is_some_and(|reachable| reachable.status != Status::True)
    });
    require(!unreachable, Cause::Unreachable)?;
    match domain.unavailable {
        None => Ok(()),
        Some(Unavailable::Offline) => Err(Cause::Offline),
        Some(Unavailable::Maintenance) => Err(Cause::InMaintenance),
        Some(Unavailable::PrivilegesMissing) => Err(Cause::PrivilegesMissing),
    }
}

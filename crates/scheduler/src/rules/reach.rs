//! Where a VM that exists can migrate to with its disks, and where it can be cloned or restored.

use super::{FilterResult, require};
use crate::rejection::Rejection;
use crate::{Candidate, Origin, Place, Request};

pub fn check(request: &Request<'_>, place: Candidate<'_>) -> FilterResult<'static> {
    if let Origin::Clone(original) = request.origin {
        return require(place.place() == Place::of(original), Rejection::AwayFromSource);
    }
    if let Origin::Backup { provider_namespace, provider_name, backend, .. } = request.origin {
        let reaches = place.provider_key().0 == provider_namespace
            && provider_name.is_none_or(|name| place.provider_key().1 == name)
            && place.provider_info().backend == backend;
        return require(reaches, Rejection::AwayFromBackup);
    }
    if let Origin::Copied(source) = request.origin {
        return require(
            place.provider_key().0 == source.provider_namespace,
            Rejection::OtherProvider,
        );
    }
    let Origin::Placed { placement, changes_provider, fails_over } = request.origin else {
        return Ok(());
    };
    let is_same_provider = place.provider_key() == placement.provider_key();
    require(
        !is_same_provider || place.domain().name != placement.failure_domain,
        Rejection::AlreadyThere,
    )?;
    require(place.provider_info().backend == placement.backend, Rejection::OtherBackend)?;
    let has_same_owner = place.provider_key().0 == placement.provider_namespace;
    require(is_same_provider || (changes_provider && has_same_owner), Rejection::OtherProvider)?;
    let has_disks = || {
        let home = place.view().candidate(&Place::of(placement));
        home.is_some_and(|home| home.shares_disks(place, &request.vm_info.size))
    };
    require(!fails_over || has_disks(), Rejection::AwayFromDisks)
}

//! A volume belongs to one VM, which must be where the volume can be reached.

use banlieue_api::condition::Problem;
use banlieue_api::volume::in_use;

use super::{FilterResult, require};
use crate::rejection::Rejection;
use crate::{Candidate, Estate, Request, VolumeLocation};

pub fn check_free(volume: &str, estate: &Estate) -> Result<(), Problem> {
    let tenants = estate.occupants().map(|occupant| &occupant.tenant);
    let users = tenants.filter(|tenant| tenant.volumes.iter().any(|name| name == volume));
    users.map(|tenant| &tenant.name).min().map_or(Ok(()), |user| Err(in_use(volume, user)))
}

pub fn check_reach<'a>(request: &Request<'a>, place: Candidate<'_>) -> FilterResult<'a> {
    request.tenant.volume_locations.iter().try_for_each(
        |VolumeLocation { volume, storage_class, home }| {
            let site = place.site();
            let reaches = site.name() == home.provider
                && site
                    .provider
                    .shares_storage(storage_class, [&home.domain, &place.domain().name]);
            require(reaches, Rejection::VolumeOutOfReach(volume))
        },
    )
}

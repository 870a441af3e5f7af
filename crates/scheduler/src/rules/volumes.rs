//! A volume belongs to one VM, which must be where the volume can be reached.

use banlieue_api::condition::Problem;
use banlieue_api::volume::in_use;

use super::{FilterResult, require};
use crate::rejection::Rejection;
use crate::{Candidate, Request, View, VolumeLocation};

pub fn check_free(volume: &str, view: &View) -> Result<(), Problem> {
    let vm_infos = view.placed_vms().map(|placed_vm| &placed_vm.vm_info);
    let users = vm_infos.filter(|vm_info| vm_info.volumes.iter().any(|name| name == volume));
    users.map(|vm_info| &vm_info.name).min().map_or(Ok(()), |user| Err(in_use(volume, user)))
}

pub fn check_reach<'a>(request: &Request<'a>, place: Candidate<'_>) -> FilterResult<'a> {
    request.vm_info.volume_locations.iter().try_for_each(
        |VolumeLocation { volume, storage_class, home }| {
            let is_home =
                place.provider_key() == home.provider_key() && place.domain().name == home.domain;
            let reaches = is_home
                || place
                    .view()
                    .candidate(home)
                    .is_some_and(|it| it.shares_storage(place, storage_class));
            require(reaches, Rejection::VolumeOutOfReach(volume))
        },
    )
}

//! Decides where a VM runs. It does no I/O: a request and the state of a namespace go in, and a
//! failure domain or the reasons against each come out.

mod cluster_state;
mod explain;
mod failover;
mod groups;
mod ledger;
mod map;
mod rejection;
mod rules;
mod score;
#[cfg(test)]
mod tests;
mod vm_info;
mod wait;

use std::collections::BinaryHeap;
use std::sync::Arc;

use banlieue_api::binding::Placement;
use banlieue_api::class::VMClassSpec;
use banlieue_api::common::Architecture;
use banlieue_api::condition::Problem;
use banlieue_api::image::VMImage;

pub use crate::cluster_state::{Candidate, ClusterState};
pub use crate::failover::failover;
pub use crate::map::ProviderInfo;
use crate::rules::Rules;
pub use crate::rules::capacity::{Room, Usage};
pub use crate::rules::volumes::check_free as check_volume_is_free;
pub use crate::vm_info::{Place, PlacedVm, Size, VmInfo, VolumeLocation};
pub use crate::wait::{PlacementChange, Wait};

/// One VM to place. The cluster state must not hold it; see [`ClusterState::without`].
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub namespace: &'a str,
    pub vm_info: &'a Arc<VmInfo>,
    /// With the VM's overrides in it.
    pub class: &'a VMClassSpec,
    pub origin: Origin<'a>,
    /// Places whose backend has refused the VM.
    pub refused_by: &'a [Place],
}

/// Where a VM's disks come from.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    Image(&'a VMImage),
    /// A machine of one backend's kind, which may name its image in that backend's terms.
    Machine {
        backend: &'a str,
        /// The Providers that its cluster may use.
        providers: &'a [String],
        image: Option<&'a VMImage>,
        architecture: Option<Architecture>,
    },
    /// It is placed already. Only some backends can hand a VM to another Provider.
    Placed {
        placement: &'a Placement,
        changes_provider: bool,
    },
}

impl<'a> Origin<'a> {
    fn image(self) -> Option<&'a VMImage> {
        match self {
            Self::Image(image) => Some(image),
            Self::Machine { image, .. } => image,
            Self::Placed { .. } => None,
        }
    }

    fn architecture(self) -> Option<Architecture> {
        match self {
            Self::Placed { placement, .. } => Some(placement.image.architecture),
            Self::Machine { image: None, architecture, .. } => architecture,
            _ => self.image().map(|image| image.spec.architecture),
        }
    }
}

/// Why a VM does not fit, and what could change that.
#[derive(Debug)]
pub struct Unschedulable {
    pub problem: Problem,
    pub wait: Wait,
}

/// The best failure domain for a new VM.
pub fn place<'a>(
    request: &Request<'_>,
    cluster_state: &'a ClusterState,
) -> Result<Candidate<'a>, Unschedulable> {
    if !matches!(request.origin, Origin::Placed { .. }) {
        rules::address::check(request, cluster_state)?;
        for volume in &request.vm_info.volumes {
            check_volume_is_free(volume, cluster_state)
                .map_err(|problem| Unschedulable { problem, wait: Wait::new(request.vm_info) })?;
        }
    }
    let rules = Rules::new(request, cluster_state);
    // The rules that compare text cost the most, so they are checked last, from the best place
    // down.
    let with_room =
        cluster_state.candidates().enumerate().filter(|(_, place)| rules.has_room(*place).is_ok());
    let mut ranking: BinaryHeap<_> =
        with_room.map(|(index, place)| score::rank(request, &rules, place, index)).collect();
    std::iter::from_fn(|| ranking.pop())
        .filter_map(|rank| cluster_state.candidate_at(rank.index()))
        .find(|place| rules.suits(*place).is_ok())
        .ok_or_else(|| explain::nothing_fits(request, cluster_state, &rules))
}

/// Why each failure domain would reject a VM, such as "lacks storage class gold".
pub fn rejections(
    request: &Request<'_>,
    cluster_state: &ClusterState,
) -> Vec<(Place, Option<String>)> {
    let rules = Rules::new(request, cluster_state);
    let reject = |place| rules.suits(place).and_then(|()| rules.has_room(place)).err();
    cluster_state
        .candidates()
        .map(|place| (place.place(), reject(place).map(|rejection| rejection.describe(1))))
        .collect()
}

/// Whether a VM's present place still suits its spec. An outage, a cordon or a full host is no
/// reason to leave.
pub fn still_fits(request: &Request<'_>, place: Candidate<'_>) -> Result<(), Unschedulable> {
    rules::keep(request, place)
        .map_err(|rejection| explain::no_longer_fits(request, place, rejection))
}

/// Whether a VM can take on the request's class where it is. Only what exceeds `held` needs room.
pub fn can_change(
    request: &Request<'_>,
    held: &Size,
    place: Candidate<'_>,
) -> Result<(), Unschedulable> {
    rules::change(request, held, place)
        .map_err(|rejection| explain::cannot_change(request, place, rejection))
}

//! Decides where a VM runs. It does no I/O: a request and a view of the cluster go in, and a
//! failure domain or the reasons against each come out.

mod cluster_state;
mod explain;
mod failover;
mod groups;
mod ledger;
mod map;
pub mod quota;
pub mod rebalance;
mod rejection;
mod rules;
mod score;
#[cfg(test)]
mod tests;
mod view;
mod vm_info;
mod wait;

use std::collections::BinaryHeap;
use std::net::IpAddr;
use std::sync::Arc;

use banlieue_api::binding::Placement;
use banlieue_api::class::VMClassSpec;
use banlieue_api::common::Architecture;
use banlieue_api::condition::Problem;
use banlieue_api::image::VMImage;
use banlieue_api::provider::Provider;

pub use crate::cluster_state::ClusterState;
pub use crate::failover::failover;
pub use crate::map::ProviderInfo;
use crate::rules::Rules;
use crate::rules::address::Rivals;
pub use crate::rules::capacity::{Room, Usage};
pub use crate::rules::volumes::check_free as check_volume_is_free;
pub use crate::view::{Candidate, Namespace, View};
pub use crate::vm_info::{Place, PlacedVm, Size, VmInfo, VolumeLocation, addresses_of};
pub use crate::wait::{PlacementChange, Wait};

/// One VM to place. The view must not hold it; see [`ClusterState::without`].
#[derive(Clone, Copy)]
pub struct Request<'a> {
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
        providers: &'a [Arc<Provider>],
        /// A field that names something on the backend itself, which no shared Provider allows.
        backend_reference: Option<&'a str>,
        image: Option<&'a VMImage>,
        architecture: Option<Architecture>,
    },
    /// A snapshot of the VM that is there.
    Clone(&'a Placement),
    /// A backup, which the Providers of this namespace reach, or only the one that is named.
    Backup {
        provider_namespace: &'a str,
        provider_name: Option<&'a str>,
        backend: &'a str,
        architecture: Architecture,
    },
    /// A clone whose objects were lost, and which a Provider lists as unclaimed.
    Unclaimed,
    /// It is there, and is to be copied to another Provider of the same owner.
    Copied(&'a Placement),
    /// It is placed already. Only some backends can hand a VM to another Provider.
    Placed {
        placement: &'a Placement,
        changes_provider: bool,
        /// Whether its host is off, so that its disks cannot be copied.
        fails_over: bool,
    },
}

impl<'a> Origin<'a> {
    fn image(self) -> Option<&'a VMImage> {
        match self {
            Self::Image(image) => Some(image),
            Self::Machine { image, .. } => image,
            Self::Clone(_)
            | Self::Backup { .. }
            | Self::Unclaimed
            | Self::Copied(_)
            | Self::Placed { .. } => None,
        }
    }

    fn architecture(self) -> Option<Architecture> {
        match self {
            Self::Clone(placement) | Self::Copied(placement) | Self::Placed { placement, .. } => {
                Some(placement.image.architecture)
            }
            Self::Backup { architecture, .. } => Some(architecture),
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
pub fn place<'a>(request: &Request<'_>, view: &'a View) -> Result<Candidate<'a>, Unschedulable> {
    if !matches!(request.origin, Origin::Placed { .. }) {
        Rivals::of(request.vm_info, view).check_own(request.vm_info)?;
        for volume in &request.vm_info.volumes {
            check_volume_is_free(volume, view)
                .map_err(|problem| Unschedulable { problem, wait: Wait::new(request.vm_info) })?;
        }
    }
    let rules = Rules::new(request, view);
    // The rules that compare text cost the most, so they are checked last, from the best place
    // down.
    let with_room = view.candidates().filter(|place| rules.has_room(*place).is_ok());
    let mut ranking: BinaryHeap<_> =
        with_room.map(|place| score::rank(request, &rules, place)).collect();
    std::iter::from_fn(|| ranking.pop())
        .filter_map(|rank| view.candidate_at(rank.index()))
        .find(|place| rules.suits(*place).is_ok())
        .ok_or_else(|| explain::nothing_fits(request, view, &rules))
}

/// Why each failure domain would reject a VM, such as "lacks storage class gold".
pub fn rejections(request: &Request<'_>, view: &View) -> Vec<(Place, Option<String>)> {
    let rules = Rules::new(request, view);
    let reject = |place| rules.suits(place).and_then(|()| rules.has_room(place)).err();
    view.candidates()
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

/// Whether the namespace may use the storage and network classes of `wanted` at `place`. A VM keeps
/// those that it has there already, in `held`.
pub fn may_use_classes(
    request: &Request<'_>,
    held: Option<&VMClassSpec>,
    place: Candidate<'_>,
) -> Result<(), Unschedulable> {
    rules::sharing::check_classes(request, held, place)
        .map_err(|rejection| explain::cannot_change(request, place, rejection))
}

/// Whether a VM of another namespace has an address that one at `place` has on one of `classes`.
pub fn is_contested(address: IpAddr, classes: &[&str], place: &Place, view: &View) -> bool {
    let addresses = classes.iter().map(|class| ((*class).into(), address.to_string())).collect();
    let vm_info = VmInfo { addresses, ..VmInfo::default() };
    Rivals::of(&vm_info, view).has_stranger(address, view, view.candidate(place))
}

/// Whether a VM at `place` can have these addresses.
pub fn addresses_are_free(
    vm_info: &Arc<VmInfo>,
    place: Candidate<'_>,
) -> Result<(), Unschedulable> {
    let rivals = Rivals::of(vm_info, place.view);
    rivals.check_own(vm_info)?;
    rivals.check(place).map_err(|rejection| {
        let message = format!(
            "failure domain {} {}; choose another",
            place.domain().name,
            rejection.describe(1)
        );
        Unschedulable {
            problem: Problem::new(rejection.reason(), message),
            wait: Wait::new(vm_info),
        }
    })
}

//! How a VM is described to the scheduler.

use std::sync::Arc;

use banlieue_api::binding::Placement;
use banlieue_api::class::VMClassSpec;
use banlieue_api::record::Recorded;
use banlieue_api::sizing::{PinnedClass, PinnedVolume};
use banlieue_api::volume::DISK_PREFIX;
use banlieue_scheduler::{
    Candidate, Origin, Place, Request, Size, Unschedulable, View, VmInfo, VolumeLocation,
};

use super::observation::Observation;
use super::volumes::earlier_record;

/// What a VM needs of a failure domain if it has one particular class.
pub struct Demand {
    /// With the VM's overrides and volumes in it.
    pub class: VMClassSpec,
    pub vm_info: Arc<VmInfo>,
}

impl Demand {
    /// For the class that the VM has.
    pub fn held(seen: &Observation<'_>, class: &PinnedClass) -> Self {
        let class = class.effective();
        Self { vm_info: Arc::new(VmInfo::of(&seen.vm, &class)), class }
    }

    /// For a class that the VM asks for, while it has the volumes `held`. An existing volume that
    /// it takes over ties it to a place, and needs room only for what it is to grow by.
    pub fn wanted(seen: &Observation<'_>, wanted: &PinnedClass, held: &[PinnedVolume]) -> Self {
        let class = wanted.effective();
        let mut vm_info = VmInfo::of(&seen.vm, &class);
        let mut uncreated = class.clone();
        for volume in &wanted.volumes {
            let Some(found) = seen.catalog.volume(&seen.namespace, &volume.name) else { continue };
            // The disk of an earlier VMVolume of this name counts too, or a blank one could be created elsewhere.
            let Some(record) = found.record().or_else(|| earlier_record(seen.catalog, &found))
            else {
                continue;
            };
            let is_new = held.iter().all(|own| own.name != volume.name);
            let disk = format!("{DISK_PREFIX}{}", volume.name);
            for disk in uncreated.hardware.disks.iter_mut().filter(|own| is_new && own.name == disk)
            {
                disk.size_gib = disk.size_gib.saturating_sub(record.size_gib.unwrap_or(0));
            }
            if is_new || record.holder.as_ref().is_none_or(|holder| holder.name != seen.name) {
                vm_info.volume_locations.push(VolumeLocation {
                    volume: volume.name.clone(),
                    storage_class: volume.storage_class.clone(),
                    home: Place::new(record.provider_key(), &record.failure_domain),
                });
            }
        }
        uncreated.hardware.disks.retain(|disk| disk.size_gib > 0);
        vm_info.size = Size::of(&uncreated);
        Self { class, vm_info: Arc::new(vm_info) }
    }

    pub fn request<'a>(&'a self, origin: Origin<'a>) -> Request<'a> {
        Request { vm_info: &self.vm_info, class: &self.class, origin, refused_by: &[] }
    }

    /// The request for a VM that is at `placement`.
    pub fn at<'a>(&'a self, seen: &'a Observation<'_>, placement: &'a Placement) -> Request<'a> {
        let kind = seen.catalog.kind(&placement.backend);
        let changes_provider = kind.is_ok_and(|kind| kind.changes_provider);
        self.request(Origin::Placed { placement, changes_provider, fails_over: false })
    }
}

/// Prefers the places that have not refused the VM. One that has may do better by now, so they are
/// tried again in turn, the earliest first.
pub fn best_place<'a>(
    request: Request<'_>,
    refused_by: &[Place],
    view: &'a View,
) -> Result<Candidate<'a>, Unschedulable> {
    let place = |refused_by| banlieue_scheduler::place(&Request { refused_by, ..request }, view);
    let mut found = place(refused_by);
    for forgiven in 1..=refused_by.len() {
        found = found.or_else(|_| place(&refused_by[forgiven..]));
    }
    found
}

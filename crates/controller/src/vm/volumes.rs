//! Which of the volumes that a VM names it can have, and what they ask of its place.

use std::sync::Arc;

use banlieue_api::condition::{Problem, Reason};
use banlieue_api::record::Recorded;
use banlieue_api::sizing::{PinnedClass, PinnedVolume};
use banlieue_api::volume::{DISK_PREFIX, VMVolume, in_use};
use banlieue_runtime::key;
use banlieue_runtime::objects::is_deleting;
use banlieue_scheduler::{Anchor, Estate, Place, Size, Tenant, Wait, check_volume_is_free};
use kube::ResourceExt;

use super::Pass;
use super::revise::Shape;
use crate::unattended::earlier_record;

impl Pass<'_> {
    fn volume(&self, name: &str) -> Option<Arc<VMVolume>> {
        self.context.volumes.get(&key(&self.namespace, name))
    }

    /// A volume that the VM does not have yet.
    pub(super) fn new_volume(&self, name: &str) -> Result<PinnedVolume, Problem> {
        let waiting =
            |why| Problem::new(Reason::WaitingForVolume, format!("VMVolume {name} {why}"));
        let volume = self.volume(name).ok_or_else(|| waiting("does not exist"))?;
        if let Some(problem) = volume.invalid_record() {
            return Err(Problem::new(problem.reason, format!("VMVolume {name}: {problem}")));
        }
        match volume.record().and_then(|record| record.holder) {
            Some(holder) if holder.name == self.name => Ok(pinned(&volume)),
            Some(holder) => Err(in_use(name, &holder.name)),
            None if is_deleting(&*volume) => Err(waiting("is being deleted")),
            None => Ok(pinned(&volume)),
        }
    }

    /// Gives `wanted` the volumes that a placed VM has or can get, and says why not the others.
    pub(super) fn add_volumes(
        &self,
        wanted: &mut PinnedClass,
        held: &PinnedClass,
        estate: &Estate,
        waits: &mut Vec<Wait>,
    ) -> Vec<Problem> {
        let mut problems = Vec::new();
        wanted.volumes.clear();
        for name in self.vm.spec.volumes.iter().map(|volume| &volume.name) {
            let found = match held.volumes.iter().find(|volume| volume.name == *name) {
                Some(old) => Ok(self.volume(name).map_or(old.clone(), |volume| pinned(&volume))),
                None => check_volume_is_free(name, estate).and_then(|()| self.new_volume(name)),
            };
            match found {
                Ok(volume) => wanted.volumes.push(volume),
                Err(problem) => {
                    waits.push(Wait::new(&Arc::new(Tenant {
                        volumes: vec![name.clone()],
                        ..Tenant::default()
                    })));
                    problems.push(problem);
                }
            }
        }
        problems
    }

    /// The VM with a class that it asks for. A volume that it takes over ties it to a place, and
    /// needs room only for what it is to grow by.
    pub(super) fn asking_shape(&self, wanted: &PinnedClass, held: &[PinnedVolume]) -> Shape {
        let class = wanted.effective();
        let (mut tenant, mut unmade) = (Tenant::of(&self.vm, &class), class.clone());
        for volume in &wanted.volumes {
            // The disk of an earlier VMVolume of this name counts too, or a blank one could be made elsewhere.
            let record = self
                .volume(&volume.name)
                .and_then(|found| found.record().or_else(|| earlier_record(self.context, &found)));
            let Some(record) = record else {
                continue;
            };
            let is_new = held.iter().all(|own| own.name != volume.name);
            let disk = format!("{DISK_PREFIX}{}", volume.name);
            for disk in unmade.hardware.disks.iter_mut().filter(|own| is_new && own.name == disk) {
                disk.size_gib = disk.size_gib.saturating_sub(record.size_gib.unwrap_or(0));
            }
            if is_new || record.holder.is_none_or(|holder| holder.name != self.name) {
                let home = Place { provider: record.provider_name, domain: record.failure_domain };
                tenant.anchors.push(Anchor {
                    volume: volume.name.clone(),
                    storage_class: volume.storage_class.clone(),
                    home,
                });
            }
        }
        unmade.hardware.disks.retain(|disk| disk.size_gib > 0);
        tenant.size = Size::of(&unmade);
        Shape { class, tenant: Arc::new(tenant) }
    }
}

fn pinned(volume: &VMVolume) -> PinnedVolume {
    PinnedVolume {
        name: volume.name_any(),
        storage_class: volume.spec.storage_class.clone(),
        size_gib: volume.spec.size_gib,
    }
}

//! Takes and lets go of the volumes that a machine names. The planner attaches and detaches them.
//!
//! A volume's record names its holder. That is written, version-checked, before the disk is made or
//! attached, and is taken off only once the VM is seen without the disk.

use banlieue_api::condition::{Problem, Reason};
use banlieue_api::provider::figure;
use banlieue_api::record::Recorded;
use banlieue_api::volume::{MachineVolume, VMVolume, VolumeHolder, VolumeRecord, in_use};
use banlieue_runtime::Error;
use banlieue_runtime::objects::is_deleting;
use kube::ResourceExt;

use super::snapshots::RETRY;
use super::{Pass, Reach};
use crate::installation::Custody;
use crate::volume::custody::Marks;
use crate::volume::status::judge;
use crate::{Backend, Edit, MarkedVolume, ObservedVolume, RunState, Vm, Volume};

#[derive(Default)]
pub struct Volumes {
    /// Those that the machine names, holds or has, as this pass last read or wrote them.
    objects: Vec<VMVolume>,
    pub wanted: Vec<Volume>,
    /// The name and the tag of each that the VM has and must give up.
    pub unwanted: Vec<(String, String)>,
    /// Why it cannot have others that it names.
    pub obstacles: Vec<Problem>,
}

impl<B: Backend> Pass<'_, B> {
    fn as_holder(&self) -> VolumeHolder {
        VolumeHolder { name: self.identity.name.clone(), machine_id: self.identity.id.clone() }
    }

    fn named_volume(&self, object: &VMVolume) -> Option<&MachineVolume> {
        self.blueprint
            .settings
            .volumes
            .iter()
            .find(|named| Some(&named.name) == object.metadata.name.as_ref())
    }

    fn seen_volume(&self, object: &VMVolume) -> Option<&ObservedVolume> {
        let seen = Some(&self.vm()?.hardware.volumes).filter(|seen| !seen.is_empty())?;
        let tag = object.tag()?;
        seen.iter().find(|seen| seen.tag == tag)
    }

    fn holds(&self, object: &VMVolume) -> bool {
        object.record().and_then(|record| record.holder) == Some(self.as_holder())
    }

    /// Whether a volume is half attached, or is yet to be attached to a VM that is off.
    pub(super) fn awaits_volume(&self, vm: &Vm<B>) -> bool {
        let seen = &vm.hardware.volumes;
        let is_missing = |wanted: &Volume| seen.iter().all(|seen| seen.tag != wanted.tag);
        seen.iter().any(|seen| {
            !seen.is_attached && self.volumes.wanted.iter().any(|wanted| wanted.tag == seen.tag)
        }) || (vm.state == RunState::Off && self.volumes.wanted.iter().any(is_missing))
    }

    /// Works out `wanted` and `unwanted`, and writes nothing. A disk with no VMVolume is neither.
    pub(super) fn survey_volumes(&mut self) {
        let mut objects = std::mem::take(&mut self.volumes.objects);
        for object in self.context.volumes.state() {
            let is_concerned = self.named_volume(&object).is_some()
                || self.seen_volume(&object).is_some()
                || self.holds(&object);
            if is_concerned
                && objects.iter().all(|known| known.metadata.name != object.metadata.name)
            {
                objects.push((*object).clone());
            }
        }
        let held = objects.iter().filter(|object| self.holds(object));
        let wanted = held.clone().filter_map(|object| {
            Some(volume(self.named_volume(object)?, object.tag()?, &object.record()?))
        });
        let unwanted = held.filter(|object| self.named_volume(object).is_none());
        let unwanted = unwanted
            .filter_map(|object| Some((object.name_any(), self.seen_volume(object)?.tag.clone())));
        (self.volumes.wanted, self.volumes.unwanted) = (wanted.collect(), unwanted.collect());
        self.volumes.objects = objects;
    }

    /// Brings each record in line with the spec and with what the VM is seen to have.
    pub(super) async fn tend_volumes(&mut self, reach: &Reach<B>) -> Result<(), Error> {
        self.survey_volumes();
        let named = self.blueprint.settings.volumes.iter().map(|named| &named.name);
        let absent = named
            .filter(|name| self.volumes.objects.iter().all(|object| object.name_any() != **name));
        self.volumes.obstacles = absent
            .map(|name| {
                Problem::new(Reason::WaitingForVolume, format!("VMVolume {name} does not exist"))
            })
            .collect();
        for index in 0..self.volumes.objects.len() {
            let mut object = self.volumes.objects[index].clone();
            match self.next_record(reach, &object).await {
                Ok(Some(record)) => {
                    self.context.role.keep_record(&mut object, &record, true).await?
                }
                Ok(None) => {}
                Err(obstacle) => self.volumes.obstacles.push(obstacle),
            }
            self.volumes.objects[index] = object;
        }
        self.survey_volumes();
        self.mark_attached_volumes(reach).await
    }

    async fn next_record(
        &self,
        reach: &Reach<B>,
        object: &VMVolume,
    ) -> Result<Option<VolumeRecord>, Problem> {
        let Some(vm) = self.vm() else { return Ok(None) };
        if let Some(problem) = object.invalid_record() {
            return Err(Problem::new(
                problem.reason,
                format!("VMVolume {}: {problem}", object.name_any()),
            ));
        }
        let here = |record| VolumeRecord {
            provider_namespace: self.context.wakers.namespace.clone(),
            intent: self.subject(reach).intent.map(String::from),
            provider_name: self.context.wakers.provider_name.clone(),
            failure_domain: vm.failure_domain.clone(),
            holder: Some(self.as_holder()),
            ..record
        };
        let (name, old) = (object.name_any(), object.record());
        match (self.seen_volume(object), self.named_volume(object), old) {
            (_, _, Some(VolumeRecord { holder: Some(other), .. }))
                if other.name != self.identity.name && self.has_machine(&other.name) =>
            {
                self.named_volume(object).map_or(Ok(None), |_| Err(in_use(&name, &other.name)))
            }
            (Some(seen), named, Some(old)) if named.is_some() || self.holds(object) => {
                Ok(Some(here(VolumeRecord {
                    backend_ref: seen.backend_ref.clone().unwrap_or(old.backend_ref),
                    size_gib: seen.bytes.map(|bytes| figure(bytes >> 30)).or(old.size_gib),
                    serial: seen.serial.clone().or(old.serial),
                    ..old
                })))
            }
            (_, None, old) => Ok(old
                .filter(|_| self.holds(object))
                .map(|old| VolumeRecord { holder: None, ..old })),
            (_, Some(_), Some(old)) if self.holds(object) => Ok(Some(old)),
            (_, Some(_), Some(VolumeRecord { holder: Some(other), .. })) => {
                Err(in_use(&name, &other.name))
            }
            _ if is_deleting(object) => Err(Problem::new(
                Reason::WaitingForVolume,
                format!("VMVolume {name} is being deleted"),
            )),
            (_, Some(_), Some(old)) => {
                let domains = [&*old.failure_domain, &vm.failure_domain];
                if old.provider_name == self.context.wakers.provider_name
                    && reach.provider.shares_storage(&object.spec.storage_class, domains)
                {
                    self.check_custody(reach, object, &old).await?;
                    return Ok(Some(here(old)));
                }
                let message = format!(
                    "VMVolume {name} is in {}, and cannot be reached from {}",
                    old.failure_domain, vm.failure_domain
                );
                Err(Problem::new(Reason::VolumeOutOfReach, message))
            }
            (_, Some(named), None) => {
                if let Some(earlier) = self.earlier_disk(reach, vm, object).await? {
                    return Ok(Some(here(earlier)));
                }
                let identity = object.new_identity();
                let new = volume(named, identity.volume_tag(), &VolumeRecord::default());
                let chosen = self
                    .context
                    .read(
                        "choose",
                        reach.backend.volumes()?.choose_volume(&self.subject(reach), vm, &new),
                    )
                    .await;
                let backend_ref =
                    chosen.map_err(|error| error.during(format_args!("make volume {name}")))?;
                Ok(Some(here(VolumeRecord {
                    id: identity.id,
                    backend_ref,
                    ..VolumeRecord::default()
                })))
            }
        }
    }

    fn marks<'m>(&'m self, reach: &'m Reach<B>) -> Marks<'m, B> {
        Marks { context: self.context, backend: &reach.backend, provider: &reach.provider }
    }

    /// Fails if another cluster holds a volume that this VM is about to take.
    async fn check_custody(
        &self,
        reach: &Reach<B>,
        object: &VMVolume,
        record: &VolumeRecord,
    ) -> Result<(), Problem> {
        let (marks, Some(identity)) = (self.marks(reach), object.issued(record)) else {
            return Ok(());
        };
        marks.list().await?;
        match marks.custody(&identity).await? {
            Custody::Foreign(problem) => Err(problem),
            Custody::Ours | Custody::ToTake => Ok(()),
        }
    }

    /// For a VMVolume with no record: the disk that this VM already has under that name. Fails if
    /// there is or may be such a disk elsewhere, since a blank one would pass for it.
    async fn earlier_disk(
        &self,
        reach: &Reach<B>,
        vm: &Vm<B>,
        object: &VMVolume,
    ) -> Result<Option<VolumeRecord>, Problem> {
        let marked = self.marks(reach).list().await?;
        let is_attached = |found: &MarkedVolume| {
            vm.hardware.volumes.iter().any(|seen| seen.tag == found.mark.tag)
        };
        let earlier = marked.iter().filter_map(|found| {
            Some((is_attached(found), object.record_for(&reach.provider, &found.into())?))
        });
        match earlier.max_by_key(|(is_attached, _)| *is_attached) {
            Some((true, record)) => return Ok(Some(record)),
            Some((false, record)) => return Err(object.conflict_with(&record)),
            None => {}
        }
        // A disk of format 1 has no mark to say which VMVolume it was made for.
        let is_known = |seen: &&ObservedVolume| {
            marked.iter().any(|found| found.mark.tag == seen.tag)
                || self.volumes.objects.iter().any(|known| known.tag().as_ref() == Some(&seen.tag))
        };
        let Some(unknown) = vm.hardware.volumes.iter().find(|seen| !is_known(seen)) else {
            return Ok(None);
        };
        let message = format!(
            "the VM has the disk {} of a VMVolume that no longer exists, so no blank disk is made for {}; restore that VMVolume from a backup, or detach the disk on its backend",
            unknown.backend_ref.as_ref().unwrap_or(&unknown.tag),
            object.name_any()
        );
        Err(Problem::new(Reason::IdentityConflict, message))
    }

    /// A volume that is attached belongs to the cluster that holds its VM.
    async fn mark_attached_volumes(&mut self, reach: &Reach<B>) -> Result<(), Error> {
        let marks = self.marks(reach);
        let mut has_failed = false;
        for object in
            self.volumes.objects.iter().filter(|object| self.holds(object) && !self.is_in_transit())
        {
            let record = object
                .record()
                .filter(|_| self.seen_volume(object).is_some_and(|seen| seen.is_attached));
            let Some((identity, record)) =
                record.and_then(|record| Some((object.issued(&record)?, record)))
            else {
                continue;
            };
            let written = match marks.custody(&identity).await {
                Ok(Custody::Ours) => continue,
                Ok(_) => marks.write(&identity, &record).await,
                Err(error) => Err(error),
            };
            match written {
                Err(error) if error.is_outage() => return Err(error.into()),
                other => has_failed |= other.is_err(),
            }
        }
        if has_failed {
            self.recheck_within(RETRY);
        }
        Ok(())
    }

    /// Takes the volumes that the machine holds out of this pass, which then reports on none.
    pub(super) fn take_held_volumes(&mut self) -> Vec<VMVolume> {
        let objects = std::mem::take(&mut self.volumes.objects);
        objects
            .into_iter()
            .filter(|object| self.holds(object) && object.invalid_record().is_none())
            .collect()
    }

    fn has_machine(&self, name: &str) -> bool {
        self.context.machines.get(&banlieue_runtime::key(&self.identity.namespace, name)).is_some()
    }

    /// Fails unless the volume is still this machine's, whatever the cache shows.
    pub(super) async fn confirm_hold(&mut self, tag: &str) -> Result<(), Error> {
        for object in
            self.volumes.objects.iter_mut().filter(|object| object.tag().as_deref() == Some(tag))
        {
            let record = object.record().unwrap_or_default();
            self.context.role.write_record(object, &record, true).await?;
        }
        Ok(())
    }

    pub(super) async fn report_volumes(&mut self) -> Result<(), Error> {
        for mut object in self.take_held_volumes() {
            let Some(tag) = object.tag().filter(|_| self.vm().is_some()) else {
                continue;
            };
            let edits = [Edit::AttachVolume, Edit::GrowVolume, Edit::DetachVolume]
                .map(|edit| edit(tag.clone()));
            let trouble = edits.iter().find_map(|edit| self.setback_of(edit));
            let verdict = judge(
                &object,
                self.seen_volume(&object).is_some_and(|seen| seen.is_attached),
                trouble,
            );
            self.context.role.report_on(&mut object, verdict).await?;
        }
        Ok(())
    }
}

fn volume(named: &MachineVolume, tag: String, record: &VolumeRecord) -> Volume {
    Volume {
        name: named.name.clone(),
        tag,
        size_gib: named.size_gib.max(record.size_gib.unwrap_or(0)),
        storage: named.storage.clone(),
        backend_ref: record.backend_ref.clone(),
        serial: record.serial.clone(),
        has_existed: record.size_gib.is_some(),
    }
}

//! Claims and releases the volumes that a machine names. Edits attach and detach them.
//!
//! A volume's record names its holder. That is written, with a version check, before the disk is
//! created or attached, and is removed only once the VM is seen without the disk.

use std::ops::ControlFlow::Continue;

use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::Identity;
use banlieue_api::objects::is_deleting;
use banlieue_api::provider::figure;
use banlieue_api::record::Recorded;
use banlieue_api::volume::{MachineVolume, VMVolume, VolumeHolder, VolumeRecord, in_use};
use kube::ResourceExt;

use super::State;
use super::decision::{Action, Answer, DONE, Flow, ObjectWrite, Read, Write, need, unless_outage};
use super::lookup::Lookup;
use super::snapshot::RETRY;
use crate::custody::Custody;
use crate::{Edit, MarkedVolume, ObservedVm, ObservedVolume, Volume};

#[derive(Default)]
pub struct Volumes {
    /// Those that the machine names, holds or has, as they were last read or written.
    pub objects: Vec<VMVolume>,
    /// Those that it names and holds.
    pub wanted: Vec<Volume>,
    /// The name and the tag of each that the VM has and must give up.
    pub(super) unwanted: Vec<(String, String)>,
    /// Why it cannot have others that it names.
    pub(super) obstacles: Vec<Problem>,
}

/// What is to become of one volume's record.
enum Claim {
    Unchanged,
    /// This machine holds the volume, and the record is to say where its VM is.
    Hold(VolumeRecord),
    Write(VolumeRecord),
    Blocked(Problem),
}

fn holder(state: &State) -> VolumeHolder {
    let Identity { name, id, .. } = state.spec.identity.clone();
    VolumeHolder { name, machine_id: id }
}

fn holds(state: &State, object: &VMVolume) -> bool {
    object.record().and_then(|record| record.holder) == Some(holder(state))
}

fn in_spec<'a>(state: &'a State, object: &VMVolume) -> Option<&'a MachineVolume> {
    let mut named = state.spec.blueprint.settings.volumes.iter();
    named.find(|named| Some(&named.name) == object.metadata.name.as_ref())
}

fn on_vm<'a>(state: &'a State, object: &VMVolume) -> Option<&'a ObservedVolume> {
    let seen = Some(&state.vm()?.hardware.volumes).filter(|seen| !seen.is_empty())?;
    let tag = object.tag()?;
    seen.iter().find(|seen| seen.tag == tag)
}

fn is_attached(state: &State, object: &VMVolume) -> bool {
    on_vm(state, object).is_some_and(|seen| seen.is_attached)
}

/// The volumes whose status is this machine's to write.
pub(super) fn held(state: &State) -> impl Iterator<Item = &VMVolume> {
    state.volumes.objects.iter().filter(|it| holds(state, it) && it.invalid_record().is_none())
}

pub(super) fn has_held_volume(state: &State) -> bool {
    state.volumes.objects.iter().any(|it| holds(state, it) && on_vm(state, it).is_some())
}

/// Whether a volume is half attached, or is yet to be attached to a VM that is off.
pub(super) fn is_attaching(state: &State) -> bool {
    state.volumes.wanted.iter().any(|wanted| {
        let mut seen = state.vm().into_iter().flat_map(|vm| &vm.hardware.volumes);
        seen.find(|seen| seen.tag == wanted.tag).map_or(state.is_off(), |seen| !seen.is_attached)
    })
}

/// Adds the VMVolumes that concern the machine. One that is known already may be newer than the cache's.
pub(super) fn collect(state: &mut State) {
    for object in &state.environment.volumes {
        let is_concerned = in_spec(state, object).is_some()
            || on_vm(state, object).is_some()
            || holds(state, object);
        let objects = &mut state.volumes.objects;
        if is_concerned && objects.iter().all(|it| it.metadata.name != object.metadata.name) {
            objects.push((**object).clone());
        }
    }
    sort_held(state);
}

/// Works out `wanted` and `unwanted`. A disk that has no VMVolume is neither, and is left alone.
fn sort_held(state: &mut State) {
    let held = state.volumes.objects.iter().filter(|object| holds(state, object));
    let wanted =
        held.clone().filter_map(|it| Some(volume(in_spec(state, it)?, it.tag()?, &it.record()?)));
    let unwanted = held.filter(|object| in_spec(state, object).is_none());
    let unwanted = unwanted.filter_map(|it| Some((it.name_any(), on_vm(state, it)?.tag.clone())));
    let unwanted = unwanted.collect();
    state.volumes.wanted = wanted.collect();
    state.volumes.unwanted = unwanted;
}

/// A machine whose VM is to be destroyed wants none of its volumes.
pub(super) fn give_up(state: &mut State) -> Flow {
    state.spec.blueprint.settings.volumes.clear();
    sort_held(state);
    DONE
}

/// Brings each record in line with the spec, and with what the VM is seen to have.
pub(super) fn claim(state: &mut State) -> Flow {
    let objects = &state.volumes.objects;
    let named = state.spec.blueprint.settings.volumes.iter().map(|named| &named.name);
    let absent = named.filter(|name| objects.iter().all(|object| object.name_any() != **name));
    let mut obstacles = Vec::from_iter(absent.map(|name| {
        Problem::new(Reason::WaitingForVolume, format!("VMVolume {name} does not exist"))
    }));
    let mut writes = Vec::new();
    for object in objects {
        let Some(vm) = state.vm() else { break };
        let record = match claim_of(state, vm, object)? {
            Claim::Unchanged => continue,
            Claim::Blocked(obstacle) => {
                obstacles.push(obstacle);
                continue;
            }
            Claim::Write(record) => record,
            Claim::Hold(record) => VolumeRecord {
                provider_namespace: state.environment.provider_namespace.clone(),
                provider_name: state.environment.provider_name.clone(),
                intent: state.record.intent.clone(),
                failure_domain: vm.failure_domain.clone(),
                holder: Some(holder(state)),
                ..record
            },
        };
        writes.push(Write::Volume(object.name_any(), ObjectWrite::Update(record)));
    }
    state.volumes.obstacles = obstacles;
    Continue(writes)
}

fn claim_of(state: &State, vm: &ObservedVm, object: &VMVolume) -> Flow<Claim> {
    let name = object.name_any();
    let blocked = |reason, message| Continue(Claim::Blocked(Problem::new(reason, message)));
    if let Some(problem) = object.invalid_record() {
        return blocked(problem.reason, format!("VMVolume {name}: {problem}"));
    }
    let named = in_spec(state, object);
    let is_held = holds(state, object);
    let record = object.record();
    if state.spec.blueprint.settings.migration.is_some()
        && record.as_ref().is_some_and(|record| !state.environment.has_disk_of(record))
    {
        return blocked(
            Reason::WaitingForVolume,
            format!("VMVolume {name} is on another Provider"),
        );
    }
    let present_holder =
        record.as_ref().and_then(|it| it.holder.as_ref()).map(|it| it.name.clone());
    // The VM having the disk outweighs the record only if the machine that the record names is gone.
    if let Some(other) = present_holder.as_ref().filter(|other| **other != state.spec.identity.name)
        && need(state.facts.machines_exist.get(other), Read::MachineExists { name: other.clone() })?
    {
        return Continue(named.map_or(Claim::Unchanged, |_| Claim::Blocked(in_use(&name, other))));
    }
    Continue(match (on_vm(state, object), named, record, present_holder) {
        // The VM has the disk, so the record follows what is seen there.
        (Some(seen), _, Some(old), _) if named.is_some() || is_held => Claim::Hold(VolumeRecord {
            backend_ref: seen.backend_ref.clone().unwrap_or(old.backend_ref),
            size_gib: seen.bytes.map(|bytes| figure(bytes >> 30)).or(old.size_gib),
            serial: seen.serial.clone().or(old.serial),
            awaits_copy: false,
            ..old
        }),
        // The spec no longer names it, and the VM is seen without it.
        (_, None, Some(old), _) if is_held => Claim::Write(VolumeRecord { holder: None, ..old }),
        (_, None, ..) => Claim::Unchanged,
        // A migration has sent it here, and only this provider can say where its disk will be.
        (_, Some(named), Some(old), _) if is_held && old.awaits_copy && old.intent.is_none() => {
            let new = volume(named, object.tag().unwrap_or_default(), &old);
            match need(state.facts.new_volume_refs.get(&name), Read::NewVolumeRef(new))? {
                Ok(backend_ref) => Claim::Hold(VolumeRecord { backend_ref, ..old }),
                Err(error) => Claim::Blocked(error.into()),
            }
        }
        // It is ours, and an edit has yet to attach it.
        (_, Some(_), Some(old), _) if is_held => Claim::Write(old),
        (.., Some(other)) => Claim::Blocked(in_use(&name, &other)),
        _ if is_deleting(object) => {
            return blocked(Reason::WaitingForVolume, format!("VMVolume {name} is being deleted"));
        }
        (_, Some(_), Some(old), _) => claim_existing(state, vm, object, old)?,
        (_, Some(named), None, _) => claim_new(state, vm, object, named)?,
    })
}

/// For a volume that no machine holds, and whose disk may exist.
fn claim_existing(
    state: &State,
    vm: &ObservedVm,
    object: &VMVolume,
    record: VolumeRecord,
) -> Flow<Claim> {
    let domains = [&*record.failure_domain, &vm.failure_domain];
    let (provider, class) = (state.provider()?, &object.spec.storage_class);
    let is_in_reach = match state.environment.has_disk_of(&record) {
        true => provider.shares_storage(class, domains),
        false => provider.storage_marked_by(class, record.provider_key()).is_some(),
    };
    if !is_in_reach {
        let [there, here] = domains;
        let name = object.name_any();
        let message = format!("VMVolume {name} is in {there}, and cannot be reached from {here}");
        return Continue(Claim::Blocked(Problem::new(Reason::VolumeOutOfReach, message)));
    }
    let Some(identity) = object.issued(&record) else { return Continue(Claim::Hold(record)) };
    // The marks are listed afresh, since another cluster may have taken the volume just now.
    if let Err(error) = marked_volumes(state)? {
        return Continue(Claim::Blocked(error.into()));
    }
    Continue(match custody_of(state, &identity)? {
        Err(error) => Claim::Blocked(error.into()),
        Ok(Custody::Foreign(problem)) => Claim::Blocked(problem),
        Ok(Custody::Ours | Custody::ToTake) => Claim::Hold(record),
    })
}

/// For a VMVolume with no record. It gets a blank disk only if no disk is, or may be, from an
/// earlier VMVolume of its name, since the blank one would pass for that.
fn claim_new(
    state: &State,
    vm: &ObservedVm,
    object: &VMVolume,
    named: &MachineVolume,
) -> Flow<Claim> {
    let provider = state.provider()?;
    let marked = match marked_volumes(state)? {
        Ok(marked) => marked,
        Err(error) => return Continue(Claim::Blocked(error.into())),
    };
    let earlier = marked.iter().filter_map(|found| {
        let is_on_vm = vm.hardware.volumes.iter().any(|seen| seen.tag == found.mark.tag);
        Some((is_on_vm, object.record_for(&provider, &found.into())?))
    });
    match earlier.max_by_key(|(is_on_vm, _)| *is_on_vm) {
        Some((true, record)) => return Continue(Claim::Hold(record)),
        Some((false, record)) => return Continue(Claim::Blocked(object.conflict_with(&record))),
        None => {}
    }
    // A disk of format 1 has no mark to say which VMVolume it was created for.
    let is_known = |seen: &&ObservedVolume| {
        marked.iter().any(|found| found.mark.tag == seen.tag)
            || state.volumes.objects.iter().any(|known| known.tag().as_ref() == Some(&seen.tag))
    };
    if let Some(unknown) = vm.hardware.volumes.iter().find(|seen| !is_known(seen)) {
        let message = format!(
            "the VM has the disk {} of a VMVolume that no longer exists, so no blank disk is created for {}; restore that VMVolume from a backup, or detach the disk on its backend",
            unknown.backend_ref.as_ref().unwrap_or(&unknown.tag),
            named.name
        );
        return Continue(Claim::Blocked(Problem::new(Reason::IdentityConflict, message)));
    }
    let identity = state.new_identity(object);
    let new = volume(named, identity.volume_tag(), &VolumeRecord::default());
    Continue(match need(state.facts.new_volume_refs.get(&named.name), Read::NewVolumeRef(new))? {
        Ok(backend_ref) => {
            Claim::Hold(VolumeRecord { id: identity.id, backend_ref, ..VolumeRecord::default() })
        }
        Err(error) => Claim::Blocked(error.during(format!("create volume {}", named.name)).into()),
    })
}

fn marked_volumes(state: &State) -> Flow<Answer<Vec<MarkedVolume>>> {
    need(state.facts.marked_volumes.as_ref(), Read::MarkedVolumes)
}

fn custody_of(state: &State, volume: &Identity) -> Flow<Answer<Custody>> {
    need(state.facts.volume_custody.get(&volume.name), Read::VolumeCustody(volume.clone()))
}

/// A volume that is attached belongs to the cluster that holds its VM, and its mark must say so.
pub(super) fn mark(state: &mut State) -> Flow {
    sort_held(state);
    let mut has_failed = false;
    for object in state.volumes.objects.iter().filter(|it| holds(state, it)) {
        let Some(record) = object.record().filter(|_| is_attached(state, object)) else { continue };
        let Some(identity) = object.issued(&record) else { continue };
        let result = match custody_of(state, &identity)? {
            Ok(Custody::Ours) => continue,
            Ok(_) => state.attempt(Vec::new(), Action::MarkVolume(identity, record))?,
            Err(error) => Err(error),
        };
        has_failed |= unless_outage(result)?.is_none();
    }
    if has_failed {
        state.recheck_within(RETRY);
    }
    DONE
}

/// A VM may vanish between a disk's creation and its mark. Any cluster could then take the disk.
pub(super) fn mark_without_vm(state: &mut State) -> Flow {
    for object in state.volumes.objects.iter().filter(|it| holds(state, it)) {
        // A disk that is being filled from its source would pass for a whole one.
        let is_here = |it: &VolumeRecord| {
            state.environment.has_disk_of(it)
                && !it.awaits_copy
                && (object.spec.source.is_none() || it.size_gib.is_some())
        };
        let Some(record) = object.record().filter(is_here) else { continue };
        let Some(identity) = object.issued(&record) else { continue };
        if custody_of(state, &identity)? == Ok(Custody::ToTake) {
            // It fails if the disk was never created, or has gone with the VM.
            unless_outage(state.attempt(Vec::new(), Action::MarkVolume(identity, record))?)?;
        }
    }
    DONE
}

/// The write that fails unless a volume to attach is still this machine's, whatever the cache shows.
pub(super) fn confirm_holder(state: &State, edit: &Edit) -> Vec<Write> {
    let is_to_attach = |it: &&VMVolume| it.tag().map(Edit::AttachVolume).as_ref() == Some(edit);
    let objects = state.volumes.objects.iter().filter(is_to_attach);
    let write =
        |it: &VMVolume| Some(Write::Volume(it.name_any(), ObjectWrite::Record(it.record()?)));
    objects.filter_map(write).collect()
}

/// The status of each volume that the machine holds, for the end of a reconcile.
pub fn report_volumes(state: &State) -> Vec<Write> {
    let write = |object: &VMVolume| {
        // A volume that is being deleted must say what it waits for, even if the VM is missing.
        let is_known = state.vm().is_some()
            || is_deleting(object) && matches!(state.lookup, Lookup::Absent { .. });
        let tag = object.tag().filter(|_| is_known && !state.findings.is_foreign)?;
        let edits = [Edit::AttachVolume, Edit::GrowVolume, Edit::DetachVolume];
        let failure = edits.iter().find_map(|edit| state.edit_failure(&edit(tag.clone())));
        let conditions = crate::volume::conditions(object, is_attached(state, object), failure);
        Some(Write::Volume(object.name_any(), ObjectWrite::Conditions(conditions)))
    };
    held(state).filter_map(write).collect()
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

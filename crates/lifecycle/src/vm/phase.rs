//! Where a VirtualMachine is in its life. The phase is never stored: each reconcile works it out
//! from the record and the machine, so a crash between two writes cannot leave it wrong.

use banlieue_api::binding::{Binding, CreationRecord};
use banlieue_api::condition::Problem;
use banlieue_api::identity::Identity;
use banlieue_api::infrastructure::machine::MachineState;
use banlieue_api::names::{annotation, finalizer};
use banlieue_api::vm::VirtualMachine;
use kube::{Resource, ResourceExt};

use super::authorize::{Authorization, Grounds, authorize_deletion, retains};
use super::cold_migration;
use super::machine_view::MachineView;
use super::observation::{Observation, Query};

pub enum Phase<'a> {
    /// The record cannot be read, here or on the machine.
    Invalid(&'a Problem),
    Paused,
    /// A machine that the controller did not create has the VM's name.
    NameConflict,

    Unplaced,
    /// With the merged record. The VM may be uncreated, running or migrating.
    Placed(Box<Binding>, CreationRecord),
    /// It has a VirtualMachineMigration that has begun. Its deletion waits for that to end.
    ColdMigration(Box<Binding>, CreationRecord),
    /// Its failure domain has refused it, and its machine there is being deleted.
    Rescheduling(&'a MachineView, &'a Binding),
    /// That machine is gone.
    Rescheduled,
    /// The VM to adopt was created by an earlier object of this name, and has this id.
    TakingEarlierId(Identity),
    /// A machine with another id has to go before this VM can have one.
    ReplacingMachine(&'a MachineView, &'a Binding, Authorization),

    /// The VirtualMachine is being deleted, and its machine has to delete the VM.
    Deleting(&'a MachineView, &'a Binding),
    /// The same, but the machine was lost before it could.
    DeletingWithoutMachine(&'a Binding),
    /// The machine was lost, and the controller did not see the deletion begin. It may have been
    /// `--cascade=orphan`, whose only lasting sign is on the machine, so the VM stays.
    LeavingBehind,
    /// The VM is to be retained on a shared Provider. It keeps its mark and its machine, so that it
    /// still counts against the namespace's quotas, and no other tenant can adopt it.
    Retaining,
    /// The VM is gone, never existed, or can no longer be reached.
    Deleted,
    /// Only the object is to go. The machine and the VM stay.
    Orphaning,
}

impl<'a> Phase<'a> {
    pub fn of(seen: &'a Observation<'a>) -> Result<Self, Query> {
        let of_machine = seen.machine.as_ref().and_then(|machine| machine.invalid_record.as_ref());
        if let Some(problem) = seen.invalid_record.as_ref().or(of_machine) {
            return Ok(Self::Invalid(problem));
        }
        if seen.is_deleting() && is_orphaning(seen)? {
            return Ok(Self::Orphaning);
        }
        if is_paused(&seen.vm) {
            return Ok(Self::Paused);
        }
        if let Some(phase) = Self::of_migrating(seen)? {
            return Ok(phase);
        }
        if seen.is_deleting() { Self::of_deleted(seen) } else { Self::of_active(seen) }
    }

    fn of_migrating(seen: &'a Observation<'a>) -> Result<Option<Self>, Query> {
        let of_machine = seen.machine.as_ref().and_then(|machine| machine.binding.as_ref());
        if seen.record.binding.iter().chain(of_machine).all(|it| it.cold_migration.is_none()) {
            return Ok(None);
        }
        // The machine changes its kind on the way, and each kind has a cache of its own.
        let Some((binding, creation)) = cold_migration::current(seen, seen.live_machine()?) else {
            return Ok(None);
        };
        seen.require_guest_data()?;
        Ok(Some(Self::ColdMigration(binding.into(), creation)))
    }

    fn of_deleted(seen: &'a Observation<'a>) -> Result<Self, Query> {
        let record = &seen.record;
        let is_finished = record.deletion_passed_to.is_some() || record.creation.is_empty();
        let Some(machine) = seen.live_machine()? else {
            let lost =
                record.binding.as_ref().filter(|_| !is_finished && !seen.is_namespace_terminating);
            return Ok(match lost {
                None => Self::Deleted,
                Some(binding)
                    if seen.catalog.saw_deletion_cascade(&seen.vm)
                        && !stays_marked(seen, binding) =>
                {
                    Self::DeletingWithoutMachine(binding)
                }
                Some(_) => Self::LeavingBehind,
            });
        };
        let Some(binding) = record.binding_of(machine) else {
            return Ok(if is_finished { Self::Deleted } else { Self::NameConflict });
        };
        // The garbage collector orphans a machine by removing its owner reference. It may have
        // done so, and removed its own finalizer, before we saw the deletion.
        let mut owners = machine.meta.owner_references.iter().flatten();
        let is_owned = owners.any(|owner| owner.kind == VirtualMachine::kind(&()));
        if !is_owned && !machine.is_deletion_authorized {
            return Ok(Self::Orphaning);
        }
        // Half-way through a migration no provider can delete the whole VM, so it is cancelled
        // first. A migration that another cluster holds will never be seen to end here.
        if machine.is_between_places() && !machine.is(MachineState::HeldByAnotherCluster) {
            return Self::of_active(seen);
        }
        if stays_marked(seen, binding)
            && !machine.is_deletion_authorized
            && !machine.creation.is_empty()
        {
            return Ok(Self::Retaining);
        }
        Ok(Self::Deleting(machine, binding))
    }

    fn of_active(seen: &'a Observation<'a>) -> Result<Self, Query> {
        let record = &seen.record;
        if seen.machine.is_none() && record.is_refused() && seen.live_machine()?.is_none() {
            return Ok(Self::Rescheduled);
        }
        if let Some(phase) = seen.machine.as_ref().and_then(|it| Self::forced_by(seen, it)) {
            return Ok(phase);
        }
        seen.require_guest_data()?;
        Ok(match record.merge(seen.machine.as_ref()) {
            Some((binding, creation)) => Self::Placed(Box::new(binding), creation),
            None => Self::Unplaced,
        })
    }

    /// The phase, if the VM cannot simply continue with this machine.
    fn forced_by(seen: &'a Observation<'a>, machine: &'a MachineView) -> Option<Self> {
        let identity = seen.record.identity.as_ref();
        let earlier_id = machine.status.earlier_id.as_ref();
        let earlier = earlier_id.and_then(|id| Identity::if_issued_to(&*seen.vm, id));
        if let Some(earlier) = earlier.filter(|earlier| Some(earlier) != identity)
            && machine.creation.is_empty()
            && seen.vm.spec.adopt.is_some()
        {
            return Some(Self::TakingEarlierId(earlier));
        }

        let Some(binding) = seen.record.binding_of(machine) else {
            return Some(Self::NameConflict);
        };
        if identity != Some(&binding.identity) {
            let authorization = authorize_deletion(Grounds::AlreadyAuthorized(machine))
                .or_else(|| authorize_deletion(Grounds::EarlierId(seen, machine)))?;
            return Some(Self::ReplacingMachine(machine, binding, authorization));
        }

        // The controller may have crashed after it authorized the deletion, and before it recorded the refusal.
        let is_rescheduling = machine.is_deletion_authorized
            && machine.binding.is_some()
            && (seen.record.is_refused()
                || authorize_deletion(Grounds::Refused(seen, machine)).is_some());
        is_rescheduling.then_some(Self::Rescheduling(machine, binding))
    }
}

pub fn is_paused(vm: &VirtualMachine) -> bool {
    vm.spec.paused || vm.annotations().contains_key(annotation::CLUSTER_API_PAUSED)
}

/// Whether a deletion is meant only for the object: `--cascade=orphan`, `clusterctl move` or an uninstall.
fn is_orphaning(seen: &Observation<'_>) -> Result<bool, Query> {
    let has_finalizer = |name| seen.vm.finalizers().iter().any(|held| held == name);
    Ok(!has_finalizer(finalizer::VIRTUAL_MACHINE)
        || has_finalizer("orphan")
        || seen.vm.annotations().contains_key(annotation::DELETE_FOR_MOVE)
        || seen.is_uninstalling.ok_or(Query::Uninstalling)?)
}

/// Whoever was allowed to adopt a VM may also give it up.
fn stays_marked(seen: &Observation<'_>, binding: &Binding) -> bool {
    seen.is_shared(&binding.placement) && retains(&seen.vm) && seen.vm.spec.adopt.is_none()
}

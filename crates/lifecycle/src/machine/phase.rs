//! The phases of a machine's life, and the rules of each in the order that they run.

use super::decision::{Flow, Step, stop};
use super::state::{Cursor, State};
use super::{
    adopt, claim, consolidate, create, custody, delete, edit, failover, first_start, lookup,
    migrate, power, restart, restore, search, snapshot, standby, start, user_data, volumes,
};
use crate::RunState;

pub(super) type Rule = fn(&mut State) -> Flow;

/// A reconcile begins with one of these three.
pub(super) const START: &[Rule] = &[
    start::check_records,
    custody::offer_if_paused,
    start::add_finalizer,
    start::observe_unless_being_deleted,
];
pub(super) const START_DELETION: &[Rule] = &[start::check_records, delete::authorize];
pub(super) const HAND_OVER: &[Rule] = &[custody::hand_over];

pub(super) const OBSERVE: &[Rule] = &[
    failover::run,
    lookup::observe,
    custody::check,
    failover::forget_run,
    failover::hold,
    enter_phase,
];

/// It is worked out anew from each observation and never stored, so the hypervisor stays the truth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The spec names an existing VM, which does not have our mark yet.
    Adopting,
    /// There is no VM, or an unfinished one, and there has never been a finished one.
    Creating,
    /// The VM is finished, and its `providerID` is not recorded yet.
    Created,
    /// The same, for a VM that this very reconcile created, and that therefore has never run.
    FirstStart,
    Provisioned,
    /// A migration has begun. Until it ends nothing else is done, and the VM's absence means nothing.
    Migrating,
    /// The VM has existed, and its backend does not have it.
    Missing,

    /// The VM is to be stopped and put on standby, so that its copy on another Provider can run.
    Leaving,
    /// The VM is such a copy, on standby, and its volumes are being copied.
    Arriving,
    /// The VM is on standby, and its other copy now is too.
    Activating,
    /// The VM is on standby, and nothing says that its other copy is.
    OnStandby,

    /// The machine is being deleted in each of the rest. It must first be known where the VM is.
    CancellingMigration,
    /// The VM is to stay on its backend, without our mark.
    Retaining,
    /// The VM has volumes, which must outlive it.
    DetachingVolumes,
    Destroying,
    /// The backend has accepted the removal, and still shows the VM.
    AwaitingRemoval,
    /// The VM may hold data, and its backend does not have it.
    DeletingMissing,
    /// Nothing of ours is left on the backend.
    Deleted,
}

impl Phase {
    /// Only for a state whose VM was found, or was proven absent.
    pub(super) fn of(state: &State) -> Self {
        let State { spec, record, findings, .. } = state;
        let settings = &spec.blueprint.settings;
        let is_finished = state.vm().is_some_and(|vm| vm.mark.finished);
        if spec.is_deleting {
            // We create no file of an unfinished VM without its mark.
            let has_no_files = record.provider_id.is_none() && !state.environment.sweeps_unfinished;
            return match state.vm() {
                _ if state.wants_migration() => Self::CancellingMigration,
                Some(_) if findings.has_removed_vm => Self::AwaitingRemoval,
                None if findings.has_removed_vm => Self::Deleted,
                None if delete::may_hold_data(state) => Self::DeletingMissing,
                None if record.retains_vm || has_no_files => Self::Deleted,
                _ if is_finished && delete::keeps_vm(state) => Self::Retaining,
                _ if volumes::has_held_volume(state) => Self::DetachingVolumes,
                _ => Self::Destroying,
            };
        }
        match (&record.provider_id, state.run_state()) {
            (Some(_), _) if state.is_migrating() => Self::Migrating,
            (Some(_), Some(_)) => standby::phase(state).unwrap_or(Self::Provisioned),
            (Some(_), None) => Self::Missing,
            (None, Some(RunState::Off))
                if is_finished && findings.is_new && settings.kept_hardware().is_none() =>
            {
                Self::FirstStart
            }
            (None, _) if is_finished => Self::Created,
            (None, _) if settings.adopt_id.is_some() => Self::Adopting,
            (None, _) => Self::Creating,
        }
    }

    fn rules(self) -> &'static [Rule] {
        match self {
            Self::Adopting => &[adopt::adopt],
            Self::Creating => &[create::prepare, create::create],
            Self::Created => &[adopt::check_power, create::record_provider_id, lookup::again],
            Self::FirstStart => &[
                adopt::check_power,
                create::record_provider_id,
                edit::reset_baseline,
                volumes::claim,
                volumes::mark,
                edit::compare,
                edit::hold_for_snapshots,
                edit::apply,
                first_start::start,
            ],
            Self::Provisioned => &[
                standby::report_active,
                claim::record,
                restore::run,
                volumes::claim,
                volumes::mark,
                snapshot::update,
                migrate::run,
                first_start::await_controller,
                create::refresh_intent,
                snapshot::find_unclaimed,
                user_data::remove,
                restart::record,
                edit::compare,
                edit::hold_for_snapshots,
                edit::forget_first_keys,
                edit::apply_and_observe,
                failover::save_definition,
                snapshot::take,
                consolidate::run,
                power::run,
            ],
            Self::Migrating => &[search::check_target, migrate::run],
            Self::Missing => &[
                search::check_target,
                search::follow,
                restore::run,
                volumes::claim,
                volumes::mark_without_vm,
                snapshot::update,
                migrate::run,
                search::report_missing,
            ],
            Self::Leaving => &[
                restore::run,
                snapshot::update,
                create::refresh_intent,
                standby::check,
                standby::forget_run,
                standby::shut_down,
                standby::enter,
            ],
            Self::Arriving => &[
                standby::hold,
                volumes::claim,
                volumes::mark,
                create::refresh_intent,
                edit::compare,
                edit::apply_and_observe,
                standby::await_volumes,
            ],
            Self::Activating => &[standby::activate],
            Self::OnStandby => &[standby::report_stranded],
            Self::CancellingMigration => &[delete::check_custody, migrate::run],
            Self::Retaining => &[delete::confirm, create::refresh_intent, delete::retain],
            Self::DetachingVolumes => &[
                delete::confirm,
                claim::spare_if_unknown,
                create::refresh_intent,
                search::check_no_other_definition,
                volumes::give_up,
                delete::check_can_destroy,
                restore::run,
                snapshot::update,
                delete::shut_down,
                volumes::claim,
                volumes::mark,
                delete::detach_volumes,
            ],
            Self::Destroying => &[
                delete::confirm,
                claim::spare_if_unknown,
                create::refresh_intent,
                search::check_no_other_definition,
                volumes::give_up,
                delete::report_leftovers,
                delete::destroy,
            ],
            Self::AwaitingRemoval => &[delete::await_removal],
            Self::DeletingMissing => &[
                delete::check_finalizer,
                delete::search_elsewhere,
                delete::report_leftovers,
                delete::remove_finalizer,
            ],
            Self::Deleted => &[delete::remove_finalizer],
        }
    }
}

fn enter_phase(state: &mut State) -> Flow {
    let phase = Phase::of(state);
    if matches!(phase, Phase::Adopting | Phase::Creating) {
        state.findings.is_new = state.vm().is_none();
    }
    state.cursor = Cursor::at(phase.rules());
    stop(Vec::new(), Step::Decide)
}

//! What the controller writes on a VirtualMachineMigration.

use std::sync::Arc;

use banlieue_api::cold_migration::Stage;
use banlieue_api::condition::ConditionType::Ready;
use banlieue_api::condition::{MESSAGE_LIMIT, Problem, Reason, clip};
use banlieue_api::migration::{
    Ending, MigrationPhase, MigrationRecord, MigrationStatus, SpareCopy, VirtualMachineMigration,
};
use banlieue_api::names::finalizer;
use kube::ResourceExt;

use super::Course;
use crate::vm::decision::Action;

#[derive(Debug, PartialEq)]
pub struct MigrationWrite {
    /// As it was read.
    pub migration: Arc<VirtualMachineMigration>,
    pub record: MigrationRecord,
    pub status: MigrationStatus,
    /// Whether it is to have our finalizer.
    pub is_held: bool,
}

pub(super) fn ending(phase: MigrationPhase, message: impl AsRef<str>) -> Ending {
    Ending { phase, message: clip(message.as_ref(), MESSAGE_LIMIT / 2).into() }
}

/// `message` is an error while the VM is not Ready on the target.
pub fn migration_status(
    migration: &VirtualMachineMigration,
    phase: MigrationPhase,
    message: Result<String, String>,
) -> MigrationStatus {
    let mut status = migration.status.clone().unwrap_or_default();
    let reason = match phase {
        MigrationPhase::Pending => Reason::Pending,
        MigrationPhase::Failed => Reason::MigrationFailed,
        MigrationPhase::RolledBack => Reason::RolledBack,
        _ => Reason::Migrating,
    };
    match message {
        Ok(message) => status.conditions.set_true(Ready, Reason::Reconciled, &message),
        Err(message) => status.conditions.set_false(Ready, &Problem::new(reason, message)),
    }
    (status.phase, status.observed_generation) = (Some(phase), migration.metadata.generation);
    status.conditions.stamp(status.observed_generation);
    status
}

pub fn final_status(
    migration: &VirtualMachineMigration,
    Ending { phase, message }: Ending,
) -> MigrationStatus {
    let message = if phase == MigrationPhase::Completed { Ok(message) } else { Err(message) };
    migration_status(migration, phase, message)
}

pub(super) fn progress(
    migration: &Arc<VirtualMachineMigration>,
    spare: Option<SpareCopy>,
    phase: MigrationPhase,
    message: Result<String, String>,
) -> Action {
    Action::WriteMigration(Box::new(MigrationWrite {
        status: migration_status(migration, phase, message),
        migration: migration.clone(),
        record: MigrationRecord { spare, end: None },
        is_held: phase != MigrationPhase::Pending,
    }))
}

pub(super) fn end(migration: &Arc<VirtualMachineMigration>, end: Ending) -> Action {
    Action::WriteMigration(Box::new(MigrationWrite {
        status: final_status(migration, end.clone()),
        migration: migration.clone(),
        record: MigrationRecord { spare: None, end: Some(end) },
        // A record that named a migration that has gone would have it created again.
        is_held: migration.finalizers().iter().any(|it| it == finalizer::MIGRATION),
    }))
}

impl Course<'_> {
    /// What the machine is doing.
    pub(super) fn progress(&self) -> String {
        let ready = self
            .machine()
            .filter(|it| it.is_current())
            .and_then(|it| it.status.conditions.get(Ready));
        ready.map_or("waiting for the provider".into(), |ready| ready.message.clone())
    }

    pub(super) fn status(&self) -> (MigrationPhase, Result<String, String>) {
        let (name, here) = (&self.seen.name, &self.binding.placement.failure_domain);
        let removal = self.request.status.as_ref().and_then(|status| status.removal.as_ref());
        match self.migration.stage {
            Stage::Leaving => (MigrationPhase::Stopping, Err(self.progress())),
            Stage::Arrived if self.is_ready() && self.migration.source_is_lost => (
                MigrationPhase::AwaitingConfirmation,
                Ok(format!(
                    "the VM is in {here}, and cannot be rolled back, since its source has gone; run banlieue migrate {name} --confirm"
                )),
            ),
            Stage::Arrived if self.is_ready() => (
                MigrationPhase::AwaitingConfirmation,
                Ok(format!(
                    "the VM is in {here}; check it, and run banlieue migrate {name} with --confirm or --rollback"
                )),
            ),
            Stage::Arrived => (MigrationPhase::AwaitingConfirmation, Err(self.progress())),
            Stage::Copying if self.migration.stalled_at.is_some() && !self.may_time_out() => (
                MigrationPhase::Copying,
                Err(format!(
                    "{}. If the VM does not run in {here}, banlieue migrate {name} --rollback starts the source again",
                    self.progress()
                )),
            ),
            Stage::Switching | Stage::Copying => (MigrationPhase::Copying, Err(self.progress())),
            Stage::Returning | Stage::SwitchingBack => {
                (MigrationPhase::RollingBack, Err(self.progress()))
            }
            Stage::CleaningUp | Stage::Deleting => {
                let cause = removal
                    .filter(|it| !it.done)
                    .map_or(String::new(), |it| format!(": {}", it.message));
                let message =
                    format!("removing the copy in {}{cause}", self.migration.other.failure_domain);
                (
                    MigrationPhase::CleaningUp,
                    if self.migration.is_confirmed() { Ok(message) } else { Err(message) },
                )
            }
        }
    }
}

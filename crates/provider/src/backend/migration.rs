//! The capability to migrate a VM to another failure domain.

use std::ops::ControlFlow;

use async_trait::async_trait;
use banlieue_api::moving::MoveTarget;

use crate::{Backend, MachineScope, MigrationProgress, Result, Vm};

#[async_trait]
pub trait Migrations<B: Backend>: Sync {
    /// Takes a migration one step further, from whatever state it is found in, and does not wait
    /// long. `vm` is what this backend has. After an error it is unknown where the VM is, so the
    /// call is repeated.
    async fn migrate(
        &self,
        scope: &MachineScope<'_, B>,
        vm: Option<&Vm<B>>,
        migration: &Migration<'_, B>,
    ) -> Result<MigrationProgress>;
}

pub struct Migration<'a, B: Backend> {
    pub target: &'a MoveTarget,
    /// The error is `Gone` if the destination will never be reachable.
    pub destination: Result<Destination<'a, B>>,
    /// The task that the last step returned, unless that was lost.
    pub task: Option<&'a str>,
}

pub struct Destination<'a, B: Backend> {
    pub backend: &'a B,
    /// The machine as it will be there.
    pub scope: MachineScope<'a, B>,
}

impl<'a, B: Backend> Migration<'a, B> {
    /// Decides the next step for a backend that migrates a VM in one task, completely or not at all.
    /// Call it once no task is running, with the result of this migration's task if there was one.
    /// It breaks with the outcome, or continues with the destination that a task is to be started for.
    ///
    /// Read the task before the VM. A task that ends in between would otherwise seem to have left
    /// the VM where it was.
    pub fn next_step(
        &self,
        task: Option<Result<()>>,
        is_at: impl FnOnce(&MachineScope<'a, B>) -> bool,
    ) -> ControlFlow<MigrationProgress, &MachineScope<'a, B>> {
        use MigrationProgress::{Arrived, ArrivedWithProblems, Failed};
        let has_arrived = self.destination.as_ref().is_ok_and(|there| is_at(&there.scope));
        ControlFlow::Break(match (task, &self.destination) {
            (Some(Err(error)), _) if has_arrived => ArrivedWithProblems(error.message),
            _ if has_arrived => Arrived,
            (Some(Err(error)), _) => Failed(error.message),
            (Some(Ok(())), _) => Failed("the task has ended without migrating the VM; check the cluster's HA and placement rules".into()),
            (None, _) if self.target.cancelled => MigrationProgress::cancelled(),
            (None, Err(error)) => Failed(error.message.clone()),
            (None, Ok(there)) => return ControlFlow::Continue(&there.scope),
        })
    }
}

//! The calls that involve another Provider's backend: a migration, and the search for a missing VM.

use std::sync::Arc;

use banlieue_api::blueprint::Machine;
use banlieue_api::moving::{MovePhase, MoveTarget};
use banlieue_api::provider::Provider;
use banlieue_lifecycle::machine::VmAndIntent;
use banlieue_runtime::Error;

use super::{Executor, Host};
use crate::{
    Backend, BackendError, Destination, ErrorKind, MachineScope, Migration, MigrationProgress,
};

impl<B: Backend> Executor<'_, B> {
    /// Takes a migration one step further. With an arrival on another Provider comes the intent there.
    pub(super) async fn migrate(
        &self,
        host: &Host<B>,
        target: &MoveTarget,
        failover: Option<crate::FailoverOrder>,
    ) -> Result<(MigrationProgress, Option<String>), BackendError> {
        let migrations = match host.backend.migrations() {
            Ok(migrations) => migrations,
            Err(unsupported) => return Ok((MigrationProgress::Failed(unsupported.message), None)),
        };
        let scope = self.scope(host);
        let blueprint = scope.blueprint.moved(target);
        let target_name = &target.provider_ref.name;
        let is_local = *target_name == self.context.wakers.provider_name;
        let mut peer = None;
        let there = match B::Machine::from_blueprint(&blueprint) {
            Ok(machine) if is_local => Ok((machine, host)),
            Ok(machine) => self.connect(target_name).await.map(|it| (machine, &*peer.insert(it))),
            Err(problem) => Err(BackendError::new(ErrorKind::Gone, problem.message)),
        };
        let mut volumes = scope.volumes.to_vec();
        for volume in &mut volumes {
            let named = blueprint.settings.volumes.iter().find(|named| named.name == volume.name);
            named.inspect(|named| volume.storage.clone_from(&named.storage));
        }
        let destination = there.as_ref().map_err(Clone::clone).map(|(machine, host)| Destination {
            backend: &*host.backend,
            scope: MachineScope {
                machine,
                blueprint: &blueprint,
                intent: None,
                task: None,
                volumes: &volumes,
                neighbours: &[],
                ..self.scope(host)
            },
        });
        let task = self.state.migration().and_then(|report| report.task.as_deref());
        let guest_data = self.guest_data_to_copy(host).await;
        let scope = MachineScope { guest_data: guest_data.as_ref(), ..scope };
        let migration = Migration { target, destination, task };
        let step = async {
            let Some(order) = failover else {
                return migrations.migrate(&scope, self.vm.as_ref(), &migration).await;
            };
            match host.backend.failovers()?.fail_over(&scope, &migration, order).await {
                Err(error) if error.kind == ErrorKind::Gone && migration.destination.is_err() => {
                    Ok(MigrationProgress::Failed(error.message))
                }
                progress => progress,
            }
        };
        let progress = self.context.read("move", step).await;
        self.audit_migration(&progress);

        let progress = progress?;
        let intent = match (&progress, &migration.destination) {
            (MigrationProgress::Running { .. }, _) => return Ok((progress, None)),
            (MigrationProgress::Failed(_) | MigrationProgress::Unsuitable(_), _) | (_, Err(_)) => {
                None
            }
            (_, Ok(_)) if is_local => None,
            (_, Ok(there)) => Some(there.backend.choose_intent(&there.scope).await?),
        };
        self.context.peers.lock().remove(&scope.identity.id);
        Ok((progress, intent))
    }

    /// A migration has one audit line for its start, one for each error, and one for its end.
    fn audit_migration(&self, progress: &Result<MigrationProgress, BackendError>) {
        let has_begun = self.state.migration_phase() == Some(MovePhase::Moving);
        let outcome = match progress {
            Ok(MigrationProgress::Running { .. }) if has_begun => return,
            Ok(MigrationProgress::Running { .. }) => "accepted",
            Ok(MigrationProgress::Arrived) => "arrived",
            Ok(
                MigrationProgress::Failed(cause)
                | MigrationProgress::Unsuitable(cause)
                | MigrationProgress::ArrivedWithProblems(cause),
            )
            | Err(BackendError { message: cause, .. }) => cause,
        };
        self.context.audit("move", &self.state.spec.identity, outcome);
    }

    pub(super) async fn other_providers(&self) -> Result<Vec<Provider>, Error> {
        // A migration's other copy must not be taken for the VM.
        if !B::Machine::CHANGES_PROVIDER || self.machine.settings().migration.is_some() {
            return Ok(Vec::new());
        }
        self.context.other_providers().await
    }

    pub(super) async fn observe_on(
        &self,
        provider: &str,
    ) -> Result<Vec<VmAndIntent>, BackendError> {
        let peer = self.connect(provider).await?;
        if !self.state.wants_migration() {
            self.context.peers.lock().remove(&self.state.spec.identity.id);
        }
        let scope = MachineScope { intent: None, task: None, ..self.scope(&peer) };
        let observation = self.context.read("observe", peer.backend.observe(&scope)).await?;
        let mut found = Vec::new();
        for vm in observation.vms {
            let intent = peer.backend.current_intent(&vm).await?;
            found.push((vm.observed, intent));
        }
        Ok(found)
    }

    /// Opens another Provider's backend, or reuses this machine's connection to it.
    async fn connect(&self, name: &str) -> Result<Host<B>, BackendError> {
        let (provider, access) = self.context.access_with(name, B::needs_credentials).await?;
        let id = &self.state.spec.identity.id;
        let mut peers = self.context.peers.lock();
        let backend = match peers.get(id).filter(|(known, _)| *known == access) {
            Some((_, backend)) => backend.clone(),
            None => Arc::new(crate::peers::open(name, &access)?),
        };
        peers.insert(id.clone(), (access, backend.clone()));
        Ok(Host { provider: Arc::new(provider), backend })
    }
}

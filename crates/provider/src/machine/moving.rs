//! Takes a VM to the target that its machine names. Until that has ended one way or the other,
//! nothing else is done to the VM, and its absence means nothing.

use std::sync::Arc;
use std::time::Duration;

use banlieue_api::blueprint::Machine;
use banlieue_api::condition::{MESSAGE_LIMIT, Problem, Reason, clip, now};
use banlieue_api::moving::{MovePhase, MoveReport, MoveTarget};
use banlieue_api::provider::Provider;
use banlieue_runtime::Error;

use super::{Outcome, Pass, Reach};
use crate::{
    Access, Backend, BackendError, Destination, ErrorKind, Migration, MigrationProgress, RunState,
    Subject,
};

const POLL: Duration = Duration::from_secs(1);
/// After an error, which leaves it open where the VM is.
const RETRY: Duration = Duration::from_secs(5);

impl<B: Backend> Pass<'_, B> {
    /// The report on the move that the spec names.
    pub(super) fn present_move(&self) -> Option<&MoveReport> {
        let target = self.blueprint.settings.move_to.as_ref()?;
        self.last_move.as_ref().filter(|report| report.id == target.id)
    }

    /// Whether the spec names a move that has not failed.
    pub(super) fn is_moving(&self) -> bool {
        self.blueprint.settings.move_to.is_some()
            && self.present_move().is_none_or(|report| report.phase != MovePhase::Failed)
    }

    /// Whether a migration has begun, as against being asked for or waiting for a restart.
    pub(super) fn is_in_transit(&self) -> bool {
        self.present_move()
            .is_some_and(|report| matches!(report.phase, MovePhase::Moving | MovePhase::Arrived))
    }

    /// Says how the pass ends, unless the VM is not on its way.
    pub(super) async fn step_move(&mut self, reach: &Reach<B>) -> Result<Option<Outcome>, Error> {
        let Some(target) = self.blueprint.settings.move_to.clone().filter(|_| self.is_moving())
        else {
            return Ok(None);
        };
        let phase = self.present_move().map(|report| report.phase);
        let bond = self
            .vm()
            .filter(|vm| vm.state != RunState::Off && vm.failure_domain != target.failure_domain);
        match bond.and_then(|vm| vm.hardware.bound_to_host.clone()) {
            _ if phase == Some(MovePhase::Arrived) => return Ok(Some(Outcome::Silent)),
            Some(bond) if !target.cancelled && phase != Some(MovePhase::Moving) => {
                self.note_move(
                    &target,
                    MovePhase::AwaitingRestart,
                    &format!("the VM moves at its next restart, because of {bond}"),
                );
                return Ok(None);
            }
            _ => {}
        }

        let (progress, intent) = match self.advance(reach, &target).await {
            Ok(advanced) => advanced,
            Err(error) => {
                self.note_move(&target, MovePhase::Moving, &error.message);
                (self.seen, self.recheck) = (None, Some(RETRY));
                return Ok(Some(Outcome::Settled));
            }
        };
        match progress {
            MigrationProgress::Running { message, task } => {
                self.note_move(&target, MovePhase::Moving, &message).task = task
            }
            MigrationProgress::Arrived => {
                self.note_move(&target, MovePhase::Arrived, "it has arrived").intent = intent
            }
            MigrationProgress::ArrivedWithProblems(cause) => {
                let message = format!(
                    "the VM is in {}, but its migration failed at the end: {cause}",
                    target.failure_domain
                );
                self.note_move(&target, MovePhase::Arrived, &message).intent = intent;
                let problem = Problem::new(Reason::MoveFailed, message);
                self.context.role.events.warning(&self.machine, &problem).await;
            }
            MigrationProgress::Failed(cause) => {
                let cause = self.in_users_terms(&cause);
                self.note_move(&target, MovePhase::Failed, &cause).failures += 1
            }
        }
        (self.seen, self.recheck) = (None, Some(POLL));
        Ok(Some(Outcome::Settled))
    }

    /// With an arrival on another Provider comes that one's intent.
    async fn advance(
        &self,
        reach: &Reach<B>,
        target: &MoveTarget,
    ) -> Result<(MigrationProgress, Option<String>), BackendError> {
        let subject = self.subject(reach);
        let blueprint = self.blueprint.moved(target);
        let is_local = target.provider_ref.name == self.context.wakers.provider_name;
        let there = match B::Machine::from_blueprint(&blueprint) {
            Ok(machine) if is_local => Ok((
                machine,
                Reach { provider: reach.provider.clone(), backend: reach.backend.clone() },
            )),
            Ok(machine) => {
                self.reach_peer(&target.provider_ref.name).await.map(|peer| (machine, peer))
            }
            Err(problem) => Err(BackendError::new(ErrorKind::Gone, problem.message)),
        };
        let mut volumes = self.volumes.wanted.clone();
        for volume in &mut volumes {
            let named = blueprint.settings.volumes.iter().find(|named| named.name == volume.name);
            named.inspect(|named| volume.storage.clone_from(&named.storage));
        }
        let destination =
            there.as_ref().map_err(Clone::clone).map(|(machine, Reach { provider, backend })| {
                Destination {
                    backend: &**backend,
                    subject: Subject {
                        provider,
                        machine,
                        blueprint: &blueprint,
                        identity: &self.identity,
                        installation: &self.context.installation,
                        intent: None,
                        volumes: &volumes,
                        volume_files: &[],
                        neighbours: &[],
                    },
                }
            });
        let task = self.present_move().and_then(|report| report.task.as_deref());
        let guest = match reach.backend.migrations()?.needs_guest_data() {
            true => self.guest_data(reach).await.map_err(|error| error.problem()),
            false => Ok(crate::GuestData::None),
        };
        let journey = Migration { target, destination, task, guest };
        let progress = self
            .context
            .read("move", reach.backend.migrations()?.migrate(&subject, self.vm(), &journey))
            .await;
        let has_begun = self.present_move().is_some_and(|report| report.phase == MovePhase::Moving);
        let outcome = match &progress {
            Ok(MigrationProgress::Running { .. }) => Some("accepted").filter(|_| !has_begun),
            Ok(MigrationProgress::Arrived) => Some("arrived"),
            Ok(
                MigrationProgress::Failed(cause) | MigrationProgress::ArrivedWithProblems(cause),
            ) => Some(&**cause),
            Err(error) => Some(&*error.message),
        };
        outcome.inspect(|outcome| self.context.audit("move", &self.identity, outcome));
        let progress = progress?;
        let intent = match (&progress, &journey.destination) {
            (MigrationProgress::Arrived | MigrationProgress::ArrivedWithProblems(_), Ok(there))
                if !is_local =>
            {
                Some(there.backend.choose_intent(&there.subject).await?)
            }
            _ => None,
        };
        Ok((progress, intent))
    }

    /// The way to another Provider's backend, with that Provider's own credentials.
    pub(super) async fn reach_peer(&self, name: &str) -> Result<Reach<B>, BackendError> {
        let role = &self.context.role;
        let unreachable = |problem: Problem| {
            BackendError::new(ErrorKind::Unreachable, format!("Provider {name}: {problem}"))
        };
        let provider = role
            .served::<Provider>()
            .get_opt(name)
            .await
            .map_err(|error| unreachable(Error::from(error).problem()))?;
        let provider = provider.ok_or_else(|| {
            BackendError::new(ErrorKind::Gone, format!("there is no Provider {name}"))
        })?;
        if provider.is_paused() {
            return Err(BackendError::new(ErrorKind::Busy, format!("Provider {name} is paused")));
        }
        let needs_credentials = B::needs_credentials(&provider.spec.connection.endpoint);
        let access =
            Access::fetch(role, &provider, needs_credentials).await.map_err(unreachable)?;
        let mut peers = self.context.peers.lock();
        let backend = match peers.get(&self.identity.id).filter(|(known, _)| *known == access) {
            Some((_, backend)) => backend.clone(),
            None => Arc::new(B::open(&access, Arc::new(|_| ())).map_err(unreachable)?),
        };
        peers.insert(self.identity.id.clone(), (access, backend.clone()));
        Ok(Reach { provider: Arc::new(provider), backend })
    }

    fn note_move(
        &mut self,
        target: &MoveTarget,
        phase: MovePhase,
        message: &str,
    ) -> &mut MoveReport {
        if matches!(phase, MovePhase::Arrived | MovePhase::Failed) {
            self.context.peers.lock().remove(&self.identity.id);
        }
        let (present, last) = (self.present_move(), self.last_move.as_ref());
        let report = MoveReport {
            id: target.id.clone(),
            failure_domain: target.failure_domain.clone(),
            phase,
            message: clip(message, MESSAGE_LIMIT).into(),
            task: present.and_then(|report| report.task.clone()),
            intent: None,
            failures: last.filter(|_| phase != MovePhase::Arrived).map_or(0, |last| last.failures),
            since: present
                .filter(|report| report.phase == phase)
                .map_or_else(now, |report| report.since.clone()),
        };
        self.last_move.insert(report)
    }
}

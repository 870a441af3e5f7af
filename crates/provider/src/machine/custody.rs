//! Makes sure that this cluster holds a VM before anything is done to it, and offers the VM of a
//! paused Cluster API machine to the cluster that `clusterctl move` takes it to.

use crate::context::Context;
use banlieue_api::blueprint::Machine;
use banlieue_api::condition::ConditionType::Paused;
use banlieue_api::condition::ConditionType::Ready;
use banlieue_api::condition::Problem;
use banlieue_api::condition::{Status, now};
use banlieue_api::identity::Identity;
use banlieue_api::names::annotation;
use banlieue_api::ownership::is_of_cluster_api;
use banlieue_api::record::Recorded;
use banlieue_runtime::objects::is_deleting;
use banlieue_runtime::{Error, Next, Role};
use kube::ResourceExt;
use serde_json::json;
use std::time::Duration;

use super::{Outcome, Pass, Reach, Step};
use crate::installation::{Custody, custody, handover_token, released};
use crate::{Backend, MarkState, RunState, Vm};

const RELEASE_RETRY: Duration = Duration::from_secs(2);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(300);

/// Releases the VM of a machine that `clusterctl move` is deleting from this cluster. `machine` is
/// its last version with our annotations. If this never succeeds, a person has to take the VM over.
pub async fn release_moved<B: Backend>(context: &Context<B>, machine: B::Machine) {
    let Some(identity) = Identity::of(&machine) else { return };
    let mut pass = Pass::new(context, machine, identity);
    let retrying = async {
        while let Err(error) = pass.release_to_token().await {
            tracing::warn!(%error, machine = pass.identity.name, "cannot release a moved VM yet");
            tokio::time::sleep(RELEASE_RETRY).await;
        }
    };
    let _ = tokio::time::timeout(RELEASE_TIMEOUT, retrying).await;
}

impl<B: Backend> Pass<'_, B> {
    pub(super) fn custody_of(&self, reach: &Reach<B>, vm: &Vm<B>) -> Custody {
        let marked = vm.mark.state.installation.as_ref();
        let token = self.machine.annotations().get(annotation::HANDOVER);
        if token.is_some_and(|token| marked == Some(&released(token))) {
            return Custody::ToTake;
        }
        let what = format!("the VM {}", vm.name);
        custody(&reach.provider, &self.context.installation, marked.map(String::as_str), &what)
    }

    /// Gives `Idle` if the pass may go on to change the VM.
    pub(super) async fn step_custody(&mut self, reach: &Reach<B>) -> Result<Step, Error> {
        let Some(vm) = self.vm() else { return Ok(Step::Idle) };
        // A mark that names no cluster can wait for a migration to end, which may depend on us.
        let is_held_up = self.is_in_transit() || matches!(vm.state, RunState::Busy(_));
        let can_wait = !vm.mark.finished || (is_held_up && vm.mark.state.installation.is_none());
        match self.custody_of(reach, vm) {
            Custody::Foreign(problem) => {
                self.await_release().await?;
                self.only_report(problem).await.map(Step::End)
            }
            Custody::ToTake if !can_wait => {
                let installation = Some(self.context.installation.clone());
                self.write_mark_state(reach, |state| state.installation = installation).await?;
                self.lists_snapshots = true;
                Ok(Step::Acted)
            }
            Custody::Ours if self.machine.annotations().contains_key(annotation::HANDOVER) => {
                self.patch(json!({"metadata": {"annotations": {annotation::HANDOVER: null}}}))
                    .await?;
                Ok(Step::Idle)
            }
            Custody::Ours | Custody::ToTake => Ok(Step::Idle),
        }
    }

    /// The source of a move releases the VM just before the machine is resumed here, or just after.
    /// A copy that waits longer is from a backup, and gives up its token so that it cannot take the
    /// VM in a later move.
    async fn await_release(&mut self) -> Result<(), Error> {
        if !self.machine.annotations().contains_key(annotation::HANDOVER) {
            return Ok(());
        }
        let conditions = self.machine.report().0.conditions;
        let resumed = conditions.get(Paused).filter(|paused| paused.status == Status::False);
        let waited = resumed.map(|it| now().0.duration_since(it.last_transition_time.0));
        if waited.is_some_and(|waited| waited.unsigned_abs() > RELEASE_TIMEOUT) {
            return self
                .patch(json!({"metadata": {"annotations": {annotation::HANDOVER: null}}}))
                .await;
        }
        self.recheck_within(RELEASE_RETRY);
        Ok(())
    }

    async fn release_to_token(&mut self) -> Result<(), Error> {
        let token = self.machine.annotations().get(annotation::HANDOVER).cloned();
        let (Some(token), Ok(reach)) = (token, self.reach_provider()) else { return Ok(()) };
        self.look(&reach).await?;
        if self.vm().is_some_and(|vm| vm.mark.state.installation.as_ref() == Some(&token)) {
            self.write_mark_state(&reach, |state| state.installation = Some(released(&token)))
                .await?;
        }
        Ok(())
    }

    /// Ends the pass for a VM that another cluster holds. Its snapshots, restores and volumes say so too.
    pub(super) async fn only_report(&mut self, problem: Problem) -> Result<Outcome, Error> {
        let role = &self.context.role;
        for snapshot in &mut self.snapshots {
            report_or_release(role, snapshot, &problem).await?;
        }
        for restore in &mut self.restores {
            report_or_release(role, restore, &problem).await?;
        }
        for mut volume in self.take_held_volumes() {
            report_or_release(role, &mut volume, &problem).await?;
        }
        Ok(Outcome::Waiting(problem, Next::OnChange))
    }

    /// `clusterctl move` pauses a machine and then copies it, annotations and all. A token that is
    /// made at the pause is in that copy and in no earlier backup. It is of use only once [`release_moved`] has run.
    pub(super) async fn offer_if_paused(&mut self) -> Result<(), Error> {
        let is_due = self.machine.annotations().contains_key(annotation::CLUSTER_API_PAUSED)
            && self.machine.settings().provider_id.is_some()
            && is_of_cluster_api(&self.machine);
        let Some(reach) = is_due.then(|| self.reach_provider().ok()).flatten() else {
            return Ok(());
        };
        let offered = self.machine.annotations().get(annotation::HANDOVER).cloned();
        match self.look(&reach).await {
            // The offer stands through an outage.
            Err(_) if offered.is_some() => return Ok(()),
            looked => looked.map(drop)?,
        }
        let is_to_mark = self.vm().is_some_and(|vm| {
            let marked = vm.mark.state.installation.as_ref();
            !marked.zip(offered.as_ref()).is_some_and(|(marked, token)| marked.starts_with(token))
                && !matches!(self.custody_of(&reach, vm), Custody::Foreign(_))
        });
        let token = handover_token(&self.context.installation);
        if is_to_mark {
            self.write_mark_state(&reach, |state| state.installation = Some(token.clone())).await?;
        }
        if is_to_mark || offered.is_none() {
            self.patch(json!({"metadata": {"annotations": {annotation::HANDOVER: token}}})).await?;
        }
        Ok(())
    }

    /// Edits the mark on the backend, and in the last observation.
    pub(super) async fn write_mark_state(
        &mut self,
        reach: &Reach<B>,
        edit: impl FnOnce(&mut MarkState),
    ) -> Result<(), Error> {
        let Some(vm) = self.vm() else { return Ok(()) };
        let mut state = vm.mark.state.clone();
        edit(&mut state);
        let subject = self.subject(reach);
        let writing = reach.backend.write_mark_state(&subject, vm, &state);
        self.context.change("write_mark", &self.identity, writing).await?;
        if let Some(Some(vm)) = &mut self.seen {
            vm.mark.state = state;
        }
        Ok(())
    }
}

/// Deleting an object of a VM that another cluster holds removes only the object.
async fn report_or_release<K: Recorded>(
    role: &Role,
    object: &mut K,
    problem: &Problem,
) -> kube::Result<()> {
    match is_deleting(object) {
        true => role.let_go(object).await,
        false => role.report_on(object, |conditions| conditions.deny(Ready, problem)).await,
    }
}

//! Deletion, which ends only when the backend shows the VM gone.

use banlieue_api::cluster_api::belongs_to_machine;
use banlieue_api::provider::Leftover;
use std::time::Duration;

use banlieue_api::blueprint::Machine;
use banlieue_api::common::PowerState;
use banlieue_api::condition::ConditionType::Ready;
use banlieue_api::condition::{Problem, Reason, Status};
use banlieue_api::names::annotation;
use banlieue_api::ownership::{is_made_by_controller, is_of_cluster_api, retains};
use banlieue_api::pin::Traces;
use banlieue_api::record::Recorded;
use banlieue_runtime::objects::has_finalizer;
use banlieue_runtime::{Error, Next};
use kube::ResourceExt;

use super::converge::TASK_POLL;
use super::ownership::Sighting;
use super::search::Search;
use super::slots::Urgency;
use super::{Outcome, Pass, Reach, Step};
use crate::installation::Custody;
use crate::{Backend, Edit, Subject, leftovers};

impl<B: Backend> Pass<'_, B> {
    pub(super) async fn delete(&mut self) -> Result<Outcome, Error> {
        if !has_finalizer(&self.machine, B::Machine::FINALIZER) {
            return Ok(Outcome::Silent);
        }
        let traces = Traces::of_machine(&self.machine);
        let is_for_move = self.machine.annotations().contains_key(annotation::DELETE_FOR_MOVE);
        if traces.is_empty() || is_for_move {
            return self.release().await;
        }
        if self.is_moving() {
            return self.finish_move().await;
        }
        if !self.identity.is_doomed_by(&self.machine) {
            if is_made_by_controller(&self.machine) {
                // The controller either dooms it or lets it go.
                return Ok(Outcome::Silent);
            }
            if self.context.role.is_uninstalling::<B::Machine>().await? {
                return self.release().await;
            }
            if belongs_to_machine(&self.machine) {
                // The controller approves the deletion, or lets the machine go and keeps the VM.
                let message = "the VM is destroyed only once its Cluster API Machine is deleted; delete the Machine";
                return Ok(Outcome::Waiting(
                    Problem::new(Reason::Deleting, message),
                    Next::OnChange,
                ));
            }
        }
        let reach = match self.reach() {
            Ok(reach) => reach,
            Err(outcome) => return Ok(outcome),
        };

        if is_of_cluster_api(&self.machine)
            && self.machine.report().0.conditions.is(Ready, Status::True)
        {
            self.report(Some(&Problem::new(Reason::Deleting, "the VM is being destroyed"))).await?;
        }
        let mut destroyed = false;
        loop {
            match self.look(&reach).await? {
                Sighting::InFlight(task) => {
                    return Ok(Outcome::Waiting(task, Next::After(TASK_POLL)));
                }
                Sighting::Ambiguous(problem) => {
                    return Ok(Outcome::Waiting(problem, Next::OnChange));
                }
                Sighting::Absent { .. } if destroyed => return self.release().await,
                Sighting::Absent { .. } if self.may_have_run() => {
                    return self.delete_without_vm(&reach).await;
                }
                // We make no file of an unfinished VM without its mark.
                Sighting::Absent { .. }
                    if retains(&self.machine)
                        || (traces.provider_id.is_none() && !B::SWEEPS_UNFINISHED) =>
                {
                    return self.release().await;
                }
                Sighting::Ours(_) if destroyed => {
                    let problem = Problem::new(Reason::Deleting, "the VM is being destroyed");
                    return Ok(Outcome::Waiting(problem, Next::After(TASK_POLL)));
                }
                Sighting::Ours(_) | Sighting::Absent { .. } => {}
            }
            if let Some(Custody::Foreign(problem)) = self.vm().map(|vm| self.custody_of(&reach, vm))
            {
                return self.leave_to_other_cluster(problem).await;
            }
            if let Some(waiting) = self.await_slot(&reach, Urgency::InTurn) {
                return Ok(waiting);
            }
            if !self.is_still_held().await? {
                return Ok(Outcome::Silent);
            }
            self.refresh_intent(&reach).await?;
            let keeps_vm = retains(&self.machine) || self.may_have_run_after_all();
            if !keeps_vm {
                self.check_no_other_definition().await?;
                self.blueprint.settings.volumes.clear();
                self.survey_volumes();
                if !self.volumes.unwanted.is_empty() {
                    return self.shed_volumes(&reach).await;
                }
            }
            if !keeps_vm && self.vm().is_some() && self.may_have_run() {
                self.name_leftovers(&reach).await?;
            }
            let files = self.volume_files();
            let subject = Subject { volume_files: &files, ..self.subject(&reach) };
            match self.vm().filter(|vm| vm.mark.finished && keeps_vm) {
                Some(vm) => {
                    self.context
                        .change("release", &self.identity, reach.backend.remove_mark(&subject, vm))
                        .await?;
                    let note = format!("{} is left on its backend, without our mark", vm.name);
                    self.context.role.events.normal(&self.machine, "Retained", &note).await;
                }
                None => {
                    self.context
                        .change(
                            "destroy",
                            &self.identity,
                            reach.backend.destroy(&subject, self.vm()),
                        )
                        .await?
                }
            }
            destroyed = true;
        }
    }

    /// Whether the VM's disks may hold data.
    fn may_have_run(&self) -> bool {
        let never_ran = self.machine.annotations().contains_key(annotation::NEVER_RAN)
            && !self.may_have_run_after_all();
        self.machine.settings().provider_id.is_some() && !never_ran
    }

    /// The VM may live on where we cannot see it, on the same disks, so none of them is removed.
    async fn delete_without_vm(&mut self, reach: &Reach<B>) -> Result<Outcome, Error> {
        match self.search(reach).await? {
            Search::Found(problem) => Ok(Outcome::Waiting(problem, Next::After(TASK_POLL))),
            Search::Foreign(problem) => self.leave_to_other_cluster(problem).await,
            Search::Nowhere => {
                if !retains(&self.machine) {
                    self.name_leftovers(reach).await?;
                }
                self.release().await
            }
        }
    }

    async fn leave_to_other_cluster(&self, problem: Problem) -> Result<Outcome, Error> {
        self.context.role.events.warning(&self.machine, &problem).await;
        self.release().await
    }

    /// This comes before anything is removed, so that no crash can leave a file unnamed.
    async fn name_leftovers(&self, reach: &Reach<B>) -> Result<(), Error> {
        let files = self.volume_files();
        let subject = Subject { volume_files: &files, ..self.subject(reach) };
        let kept =
            self.context.read("leftovers", reach.backend.leftovers(&subject, self.vm())).await?;
        if kept.is_empty() {
            return Ok(());
        }
        leftovers::add(self.context, &kept).await?;
        for Leftover { path, command, .. } in &kept {
            let note = format!(
                "{path} is kept, since a VM elsewhere may use it. If none does, remove it with: {command}"
            );
            // A namespace that is being deleted takes no Events, and its Provider goes too.
            tracing::warn!(machine = self.identity.name, "{note}");
            self.context
                .role
                .events
                .warn_owners(&self.machine, Reason::LeftBehind.as_str(), &note)
                .await;
        }
        Ok(())
    }

    fn volume_files(&self) -> Vec<String> {
        let volumes = self.context.volumes.state();
        volumes.iter().filter_map(|volume| Some(volume.record()?.backend_ref)).collect()
    }

    /// Takes one step towards a VM that has no volume. The guest gets its time to write them out.
    async fn shed_volumes(&mut self, reach: &Reach<B>) -> Result<Outcome, Error> {
        let again = |message| {
            Ok(Outcome::Waiting(
                Problem::new(Reason::Deleting, message),
                Next::After(Duration::ZERO),
            ))
        };
        if let Some(vm) = self.vm() {
            self.context
                .read(
                    "check_destroy",
                    reach.backend.volumes()?.check_destroy(&self.subject(reach), vm),
                )
                .await?;
        }
        // A restore that was cut short could leave a volume half-way.
        self.restores.retain(|restore| restore.record().is_some());
        match self.step_restores(reach).await? {
            Step::Idle => self.tend_snapshots(reach).await?,
            Step::Acted => return again("a restore is brought to its end"),
            Step::End(waiting) => return Ok(waiting),
        }
        self.blueprint.settings.desired_power_state = PowerState::PoweredOff;
        match self.step_power(reach).await? {
            Step::End(Outcome::Settled) => {}
            Step::End(waiting) => return Ok(waiting),
            Step::Acted | Step::Idle => {
                return again("the guest is shut down, so that its volumes can be detached");
            }
        }
        self.tend_volumes(reach).await?;
        for snapshot in self.list_snapshots(reach).await? {
            self.remove_snapshot(reach, &snapshot.name).await?;
        }
        let (subject, Some(vm)) = (self.subject(reach), self.vm()) else {
            return Ok(Outcome::Silent);
        };
        for (_, tag) in &self.volumes.unwanted {
            let edit = Edit::DetachVolume(tag.clone());
            self.context
                .change("edit", &self.identity, reach.backend.edit(&subject, vm, &edit))
                .await?;
        }
        again("its volumes are detached")
    }

    /// Deletion waits until it is known where the VM is.
    async fn finish_move(&mut self) -> Result<Outcome, Error> {
        let reach = match self.reach() {
            Ok(reach) => reach,
            Err(outcome) => return Ok(outcome),
        };
        self.blueprint.settings.move_to.iter_mut().for_each(|target| target.cancelled = true);
        match self.look(&reach).await? {
            Sighting::InFlight(problem) | Sighting::Ambiguous(problem) => {
                Ok(Outcome::Waiting(problem, Next::After(TASK_POLL)))
            }
            _ => match (
                self.vm().map(|vm| self.custody_of(&reach, vm)),
                self.foreign_on_target(&reach).await,
            ) {
                (Some(Custody::Foreign(problem)), _) | (_, Some(problem)) => {
                    self.leave_to_other_cluster(problem).await
                }
                _ => Ok(self.step_move(&reach).await?.unwrap_or(Outcome::Silent)),
            },
        }
    }

    /// The cache can still show a machine that we have let go, or that a person has given up.
    async fn is_still_held(&self) -> Result<bool, Error> {
        let api = self.context.role.served::<B::Machine>();
        Ok(api.get_opt(&self.machine.name_any()).await?.is_some_and(|live| {
            live.uid() == self.machine.uid() && has_finalizer(&live, B::Machine::FINALIZER)
        }))
    }

    async fn release(&self) -> Result<Outcome, Error> {
        let role = &self.context.role;
        role.set_finalizer(
            &role.served::<B::Machine>(),
            &self.machine,
            B::Machine::FINALIZER,
            false,
        )
        .await?;
        self.context.power_attempts.lock().remove(&self.identity.id);
        self.context.setbacks.lock().remove(&self.identity.id);
        Ok(Outcome::Silent)
    }
}

//! The reconciler of machines that have no VirtualMachine. It claims their addresses. For Cluster
//! API's machines it also chooses a place, passes on the Cluster's pause, and authorizes deletion.

mod addresses;
mod deletion;
mod migration;
mod placement;

use std::sync::Arc;

use banlieue_api::binding::Binding;
use banlieue_api::blueprint::Machine;
use banlieue_api::condition::ConditionType::{AddressesHeld, BootstrapDataReady, Ready};
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::Identity;
use banlieue_api::infrastructure::machine::MachineStatus;
use banlieue_api::names::annotation;
use banlieue_api::ownership::{
    awaits_controller, is_made_by_controller, is_moving_out, is_of_cluster_api,
};
use banlieue_api::stored;
use banlieue_runtime::objects::{has_finalizer, is_deleting};
use banlieue_runtime::{Error, Next};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::deletion::SeenOwner;
use super::owners::Owners;
use super::{BackendContext, bootstrap, pause};

struct MachineReconciler<'a, M: Machine> {
    shared: &'a BackendContext<M>,
    machine: M,
    owners: Owners,
    next: Next,
}

pub(super) async fn reconcile<M: Machine>(
    machine: Arc<M>,
    shared: Arc<BackendContext<M>>,
) -> Result<Next, Error> {
    let context = &shared.context;
    if is_made_by_controller(&*machine) || !context.serves(&*machine) || is_moving_out(&*machine) {
        return Ok(Next::OnChange);
    }
    context.placements.stop_waiting(&machine.namespace().unwrap_or_default(), &machine.name_any());
    let owners = Owners::of(&*machine, &context.core);
    let mut reconciler = MachineReconciler {
        shared: &shared,
        machine: (*machine).clone(),
        owners,
        next: Next::OnChange,
    };
    match reconciler.run().await {
        Ok(()) => Ok(reconciler.next),
        Err(error) if error.is_stale() => Err(error),
        Err(error) => {
            reconciler.report(&error.problem()).await?;
            if matches!(error, Error::Problem(_)) { Ok(reconciler.next) } else { Err(error) }
        }
    }
}

impl<M: Machine> MachineReconciler<'_, M> {
    async fn run(&mut self) -> Result<(), Error> {
        stored::check(self.machine.annotations())?;
        stored::read::<SeenOwner>(self.machine.annotations(), "")?;
        self.pass_on_pause().await?;
        if is_deleting(&self.machine) {
            // Only the Provider that has the VM can delete it.
            self.follow_migration().await?;
            self.follow_backend().await?;
            self.decide_deletion().await?;
            return self.release_addresses().await;
        }
        self.record_owner().await?;
        if self.annotation(annotation::CLUSTER_API_PAUSED).is_some() {
            return Err(Problem::new(Reason::Paused, "the machine or its Cluster is paused").into());
        }
        if !awaits_controller(&self.machine) {
            self.follow_migration().await?;
            self.follow_backend().await?;
            self.copy_bootstrap_data().await?;
            self.leave_drained_host().await?;
            return self.check_addresses().await;
        }
        let is_unplaced = is_of_cluster_api(&self.machine) && Binding::of(&self.machine).is_none();
        let request = if is_unplaced { Some(self.read_request().await?) } else { None };
        self.claim_addresses().await?;
        match request {
            Some(request) => self.place(&request).await,
            None => Ok(()),
        }
    }

    async fn pass_on_pause(&mut self) -> Result<(), Error> {
        let changes = pause::changes(&self.machine, self.owners.cluster.as_deref());
        if changes.is_empty() { Ok(()) } else { self.annotate(changes.into()).await }
    }

    async fn identity(&mut self) -> Result<Identity, Error> {
        if let Some(identity) = Identity::of(&self.machine) {
            return Ok(identity);
        }
        let identity = Identity::issue(
            &self.machine.namespace().unwrap_or_default(),
            &self.machine.name_any(),
        );
        self.patch(identity.patch_for(&self.machine)).await.map(|()| identity)
    }

    async fn report(&mut self, problem: &Problem) -> Result<(), Error> {
        let is_ours_to_report = match is_deleting(&self.machine) {
            true => !has_finalizer(&self.machine, M::FINALIZER),
            false => awaits_controller(&self.machine),
        };
        if !is_ours_to_report {
            return Ok(());
        }
        let generation = self.machine.meta().generation;
        self.edit_status(|status| {
            status.observed_generation = generation;
            status.state = Some(problem.reason.into());
            let conditions = &mut status.conditions;
            conditions.set_false(Ready, problem);
            conditions
                .state_paused(Some(&*problem.message).filter(|_| problem.reason == Reason::Paused));
            match bootstrap::REASONS.contains(&problem.reason) {
                true => conditions.set_false(BootstrapDataReady, problem),
                false => conditions.remove(BootstrapDataReady),
            }
            conditions.stamp(generation);
        })
        .await
    }

    async fn edit_status(&mut self, edit: impl FnOnce(&mut MachineStatus)) -> Result<(), Error> {
        let (old, details) = self.machine.report();
        let mut status = old.clone();
        edit(&mut status);
        if status == old {
            return Ok(());
        }
        let manager = &self.shared.context.manager;
        let conditions = status.conditions.clone();
        self.machine.set_report(status, details);
        manager.replace_status(&self.api(), &self.machine).await?;
        manager
            .events
            .transitions(&self.machine, &old.conditions, &conditions, &[Ready, AddressesHeld])
            .await;
        Ok(())
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.machine.annotations().get(key).map(String::as_str)
    }

    fn api(&self) -> Api<M> {
        self.shared.context.manager.api(&self.machine.namespace().unwrap_or_default())
    }

    async fn annotate(&mut self, annotations: Value) -> Result<(), Error> {
        self.patch(json!({"metadata": {"annotations": annotations}})).await
    }

    async fn patch(&mut self, patch: Value) -> Result<(), Error> {
        let written =
            self.shared.context.manager.patch(&self.api(), self.machine.meta(), patch).await?;
        self.take_written(written);
        Ok(())
    }

    fn take_written(&mut self, written: M) {
        self.shared.machine_waker.wrote(&self.machine, &written);
        self.machine = written;
    }
}

//! The executor for machines. [`banlieue_lifecycle::machine`] makes every decision; this module
//! reads what it asks for, makes its writes, and is the only caller of a backend for a machine.

pub mod abandoned;
mod act;
mod arrival;
mod fill;
#[cfg(test)]
#[path = "../../../lifecycle/src/fixtures.rs"]
pub mod fixtures;
mod guest_data;
mod located;
mod original;
mod peers;
mod read;
pub mod slots;
mod sources;
mod write;

use std::sync::Arc;

use banlieue_api::blueprint::Machine;
use banlieue_api::env;
use banlieue_api::identity::Identity;
use banlieue_api::provider::Provider;
use banlieue_api::vm::AffinityMode;
use banlieue_lifecycle::machine::{
    Admission, Clock, Connection, Environment, HANDOVER_RETRY, HANDOVER_TIMEOUT, Memory, Outcome,
    State, Step, admit, decide, report_volumes,
};
use banlieue_runtime::objects::{finalizers, is_deleting};
use banlieue_runtime::{Error, Next, key};
use kube::{Resource, ResourceExt};
use serde_json::json;

use crate::context::{Context, MachineKey, machine_key};
use crate::{Backend, BackendError, ErrorKind, GuestData, MachineScope, Vm};

pub use self::located::Located;

/// A [`State`], and what it cannot hold because it is the backend's own or is secret.
struct Executor<'a, B: Backend> {
    context: &'a Context<B>,
    state: State,
    /// As the API server had it after the last write.
    machine: B::Machine,
    host: Option<Host<B>>,
    vm: Option<Vm<B>>,
    guest_data: GuestData,
    asks_guest: bool,
    neighbours: Vec<(Identity, AffinityMode)>,
}

/// A Provider, and the open connection to its backend.
struct Host<B> {
    provider: Arc<Provider>,
    backend: Arc<B>,
}

/// Gives up a machine's slot however its reconcile ends.
struct SlotGuard<'a, B: Backend>(&'a Context<B>, MachineKey);

impl<B: Backend> Drop for SlotGuard<'_, B> {
    fn drop(&mut self) {
        self.0.reconciling.lock().remove(&self.1);
        self.0.release_slot(&self.1);
    }
}

pub async fn reconcile<B: Backend>(
    machine: Arc<B::Machine>,
    context: Arc<Context<B>>,
) -> Result<Next, Error> {
    let slot = SlotGuard(&context, machine_key(&*machine));
    context.reconciling.lock().insert(slot.1.clone());
    let Some(identity) = identify(&context, &machine).await? else { return Ok(Next::OnChange) };
    fill::stop_unwanted(&context, &machine, &identity).await;
    let id = identity.id.clone();
    let memory = context.memories.lock().get(&id).cloned().unwrap_or_default();
    let mut executor = Executor::new(&context, (*machine).clone(), identity, memory);
    let outcome = executor.run().await;
    drop(slot);
    match &executor.state.memory {
        memory if memory.is_empty() => context.memories.lock().remove(&id),
        memory => context.memories.lock().insert(id, memory.clone()),
    };

    let recheck = executor.state.recheck().map_or(Next::OnChange, Next::After);
    let (problem, next) = match outcome {
        Ok(Outcome::Ready) => (None, Ok(recheck)),
        Ok(Outcome::Waiting(problem)) => (Some(problem), Ok(recheck)),
        Ok(Outcome::Polling(problem, delay)) => (Some(problem), Ok(Next::After(delay))),
        Ok(Outcome::Failed(problem)) => (Some(problem.clone()), Err(problem.into())),
        Ok(Outcome::Silent) => return Ok(Next::OnChange),
        Err(error) if error.is_stale() => return Err(error),
        Err(error) => (Some(error.problem()), Err(error)),
    };
    executor.write_status(problem.as_ref()).await?;
    executor.write_all(report_volumes(&executor.state)).await?;
    next
}

/// Hands over the VM of a machine that `clusterctl move` is deleting from this cluster. `machine` is
/// its last version with our annotations. If this never succeeds, a person has to take the VM over.
pub async fn hand_over<B: Backend>(context: &Context<B>, machine: B::Machine) {
    let Some(identity) = Identity::of(&machine) else { return };
    let retrying = async {
        loop {
            let mut executor =
                Executor::new(context, machine.clone(), identity.clone(), Memory::default());
            executor.state.start_handover();
            let Ok(Outcome::Failed(error)) = executor.run().await else { return };
            tracing::warn!(%error, machine = identity.name, "cannot hand the VM over yet");
            tokio::time::sleep(HANDOVER_RETRY).await;
        }
    };
    let _ = tokio::time::timeout(HANDOVER_TIMEOUT, retrying).await;
}

/// `None` if there is nothing more to do for this version of the machine.
async fn identify<B: Backend>(
    context: &Context<B>,
    machine: &B::Machine,
) -> Result<Option<Identity>, Error> {
    let manager = &context.manager;
    let namespace = machine.namespace().unwrap_or_default();
    let api = manager.api::<B::Machine>(&namespace);
    match admit(machine) {
        Admission::Reconcile(identity) => return Ok(Some(identity)),
        Admission::Ignore => {}
        Admission::RemoveFinalizer => {
            manager.set_finalizer(&api, machine, B::Machine::FINALIZER, false).await?;
        }
        Admission::IssueIdentity => {
            let identity = Identity::issue(&namespace, &machine.name_any());
            let mut patch = identity.patch_for(machine);
            patch["metadata"]["finalizers"] =
                json!(finalizers(machine, B::Machine::FINALIZER, true));
            manager.patch(&api, machine.meta(), patch).await?;
        }
    }
    Ok(None)
}

/// Those of the machines to stay apart from whose VMs exist.
fn neighbours<B: Backend>(context: &Context<B>, of: &B::Machine) -> Vec<(Identity, AffinityMode)> {
    let named = of.settings().high_availability.iter().flat_map(|failover| &failover.apart_from);
    let existing = named.filter_map(|neighbour| {
        let machine = context.machines.get(&key(&of.namespace()?, &neighbour.name))?;
        let exists = machine.settings().provider_id.is_some() && !is_deleting(&*machine);
        Some((Identity::of(&*machine).filter(|_| exists)?, neighbour.mode))
    });
    existing.collect()
}

impl<'a, B: Backend> Executor<'a, B> {
    fn new(
        context: &'a Context<B>,
        machine: B::Machine,
        identity: Identity,
        memory: Memory,
    ) -> Self {
        let provider = context.provider();
        let (connection, backend) = match context.backend() {
            Some(Ok(backend)) => (Connection::Open, Some(backend)),
            Some(Err(problem)) => (Connection::Failed(problem), None),
            None => (Connection::Opening, None),
        };
        let environment = Environment {
            installation: context.installation.clone(),
            provider_namespace: context.wakers.namespace.clone(),
            provider_name: context.wakers.provider_name.clone(),
            provider: provider.clone(),
            connection,
            default_in_flight: B::IN_FLIGHT,
            sweeps_unfinished: B::SWEEPS_UNFINISHED,
            announces_everything: B::ANNOUNCES_EVERYTHING,
            can_fail_over: backend.as_ref().is_some_and(|it| it.failovers().is_ok()),
            snapshots: context.snapshots.in_namespace(&identity.namespace),
            restores: context.restores.in_namespace(&identity.namespace),
            volumes: Vec::new(),
            random: env::random().to_string(),
        };
        Self {
            context,
            state: State::new(&machine, identity, environment, memory),
            neighbours: neighbours(context, &machine),
            machine,
            host: provider.zip(backend).map(|(provider, backend)| Host { provider, backend }),
            vm: None,
            guest_data: GuestData::None,
            asks_guest: true,
        }
    }

    /// Fails only if Kubernetes does, or the user data cannot be used. The backend's errors go into
    /// the state, for the next decision.
    async fn run(&mut self) -> Result<Outcome, Error> {
        loop {
            let clock = Clock { now: env::now(), uptime: self.context.started.elapsed() };
            let decision = decide(&mut self.state, clock);
            self.write_all(decision.writes).await?;
            match decision.step {
                Step::Decide => {}
                Step::Read(read) => self.read(read).await?,
                Step::Act(action) => {
                    let result = self.act(&action).await;
                    self.state.acted(action, result);
                }
                Step::Finish(outcome) => return Ok(outcome),
            }
        }
    }

    fn api(&self) -> kube::Api<B::Machine> {
        self.context.manager.api(&self.state.spec.identity.namespace)
    }

    /// No decision asks for the backend or the VM unless the state has them, so these two do not fail.
    fn host(&self) -> Result<&Host<B>, BackendError> {
        let closed = || BackendError::new(ErrorKind::Unreachable, "the backend is not open");
        self.host.as_ref().ok_or_else(closed)
    }

    fn vm(&self) -> Result<&Vm<B>, BackendError> {
        self.vm.as_ref().ok_or_else(|| BackendError::new(ErrorKind::Gone, "there is no VM"))
    }

    fn scope<'s>(&'s self, host: &'s Host<B>) -> MachineScope<'s, B> {
        let (spec, installation) = (&self.state.spec, &self.context.installation);
        MachineScope {
            volumes: &self.state.volumes.wanted,
            asks_guest: self.asks_guest,
            neighbours: &self.neighbours,
            intent: self.state.record.intent.as_deref(),
            task: self.state.record.task.as_deref(),
            ..MachineScope::new(
                &host.provider,
                &self.machine,
                &spec.identity,
                installation,
                &spec.blueprint,
            )
        }
    }
}

//! The one machine reconciler: observe, decide, act, and again, then report.

mod addresses;
mod adopt;
pub mod change;
mod converge;
pub mod custody;
mod delete;
mod first_start;
#[cfg(test)]
#[path = "../../../lifecycle/src/fixtures.rs"]
pub mod fixtures;
mod moving;
mod ownership;
pub mod power;
mod restart;
mod restore;
mod search;
pub mod slots;
mod snapshots;
mod status;
mod switch;
mod user_data;
mod volumes;

use banlieue_api::infrastructure::machine::FoundOn;
use banlieue_api::stored;
use std::sync::Arc;
use std::time::Duration;

use banlieue_api::blueprint::{Blueprint, Machine};
use banlieue_api::change::PendingChange;
use banlieue_api::common::Labels;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::Identity;
use banlieue_api::moving::MoveReport;
use banlieue_api::names::annotation;
use banlieue_api::ownership::{awaits_controller, is_made_by_controller, is_moving_out};
use banlieue_api::pin::claimed_by;
use banlieue_api::provider::Provider;
use banlieue_api::snapshot::{VirtualMachineRestore, VirtualMachineSnapshot};
use banlieue_api::vm::AffinityMode;
use banlieue_runtime::objects::{finalizers, has_finalizer, is_deleting};
use banlieue_runtime::{Error, Next, key};
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use self::ownership::Sighting;
use self::slots::Urgency;
use self::volumes::Volumes;
use crate::context::Context;
use crate::{Backend, Edit, Subject, Vm};

/// A slot that comes free ends the wait sooner.
const SLOT_RECHECK: Duration = Duration::from_secs(120);

/// Gives up a machine's slot however its pass ends.
struct SlotGuard<'a, B: Backend>(&'a Context<B>, String);

impl<B: Backend> Drop for SlotGuard<'_, B> {
    fn drop(&mut self) {
        self.0.release_slot(&self.1);
    }
}

/// One pass over one machine. `machine` is replaced by the result of each write.
struct Pass<'a, B: Backend> {
    context: &'a Context<B>,
    machine: B::Machine,
    identity: Identity,
    blueprint: Blueprint,
    /// The last observation: `None` if there was none, `Some(None)` if it found no VM.
    seen: Option<Option<Vm<B>>>,
    /// These go into the status.
    baseline: Option<Labels>,
    last_move: Option<MoveReport>,
    earlier_id: Option<String>,
    found_on: Option<FoundOn>,
    unclaimed_snapshots: Vec<String>,
    user_data_obstacle: Option<String>,
    /// Whether the VM may have snapshots that this cluster has no object for.
    lists_snapshots: bool,
    /// The drift that has had its Event.
    told: Vec<PendingChange>,
    /// The edits that were made since the last observation but one.
    edited: Vec<Edit>,
    /// When to look again, even if the VM is as it should be.
    recheck: Option<Duration>,
    volumes: Volumes,
    neighbours: Vec<(Identity, AffinityMode)>,
    snapshots: Vec<VirtualMachineSnapshot>,
    restores: Vec<VirtualMachineRestore>,
    /// The name of a snapshot that can be taken now, and of one that needs the VM off.
    snapshot_due: Option<String>,
    snapshot_awaits_stop: Option<String>,
}

/// How one part of a pass went.
enum Step {
    Idle,
    /// Something was done, so the VM must be looked at again.
    Acted,
    End(Outcome),
}

/// The Provider, and the open way to its backend.
struct Reach<B> {
    provider: Arc<Provider>,
    backend: Arc<B>,
}

/// How a pass ended, short of an error.
enum Outcome {
    Settled,
    Waiting(Problem, Next),
    /// There is nothing to report.
    Silent,
}

pub async fn reconcile<B: Backend>(
    machine: Arc<B::Machine>,
    context: Arc<Context<B>>,
) -> Result<Next, Error> {
    let slot = SlotGuard(&context, machine.name_any());
    let deleting = is_deleting(&*machine);
    if is_moving_out(&*machine) || (!deleting && awaits_controller(&*machine)) {
        return Ok(Next::OnChange);
    }
    let Some(identity) = Identity::of(&*machine) else {
        if deleting {
            context
                .role
                .set_finalizer(
                    &context.role.served::<B::Machine>(),
                    &*machine,
                    B::Machine::FINALIZER,
                    false,
                )
                .await?;
        } else if !is_made_by_controller(&*machine)
            && !machine.annotations().contains_key(annotation::CLUSTER_API_PAUSED)
        {
            issue_identity(&context, &machine).await?;
        }
        return Ok(Next::OnChange);
    };
    let mut pass = Pass::new(&context, (*machine).clone(), identity);
    let outcome = match stored::check(machine.annotations()) {
        Err(problem) => Ok(Outcome::Waiting(problem, Next::OnChange)),
        Ok(()) if deleting => pass.delete().await,
        Ok(()) => pass.converge().await,
    };
    let (problem, next) = match outcome {
        Ok(Outcome::Settled) => (None, Ok(pass.recheck.map_or(Next::OnChange, Next::After))),
        Ok(Outcome::Waiting(problem, Next::OnChange)) => {
            (Some(problem), Ok(pass.recheck.map_or(Next::OnChange, Next::After)))
        }
        Ok(Outcome::Waiting(problem, next)) => (Some(problem), Ok(next)),
        Ok(Outcome::Silent) => return Ok(Next::OnChange),
        Err(error) if error.is_stale() => return Err(error),
        Err(error) => (Some(error.problem()), Err(error)),
    };
    drop(slot);
    pass.report(problem.as_ref()).await?;
    pass.report_volumes().await?;
    next
}

/// Those of the machines to stay apart from whose VMs exist.
fn neighbours<B: Backend>(
    context: &Context<B>,
    blueprint: &Blueprint,
) -> Vec<(Identity, AffinityMode)> {
    let named =
        blueprint.settings.high_availability.iter().flat_map(|failover| &failover.apart_from);
    let made = named.filter_map(|neighbour| {
        let machine = context.machines.get(&key(&context.wakers.namespace, &neighbour.name))?;
        let is_there = machine.settings().provider_id.is_some() && !is_deleting(&*machine);
        Some((Identity::of(&*machine).filter(|_| is_there)?, neighbour.mode))
    });
    made.collect()
}

/// Gives a machine that was written by hand its id.
async fn issue_identity<B: Backend>(
    context: &Context<B>,
    machine: &B::Machine,
) -> Result<(), Error> {
    let mut patch =
        Identity::issue(&context.wakers.namespace, &machine.name_any()).patch_for(machine);
    patch["metadata"]["finalizers"] = json!(finalizers(machine, B::Machine::FINALIZER, true));
    context.role.patch(&context.role.served::<B::Machine>(), machine.meta(), patch).await?;
    Ok(())
}

impl<'a, B: Backend> Pass<'a, B> {
    fn new(context: &'a Context<B>, machine: B::Machine, identity: Identity) -> Self {
        let mut blueprint = machine.blueprint();
        blueprint.take_addresses(&claimed_by(&machine));
        blueprint.give_mac_addresses(&identity);
        let status = machine.report().0;
        let mut pass = Pass {
            context,
            machine,
            neighbours: neighbours(context, &blueprint),
            identity,
            blueprint,
            seen: None,
            baseline: Some(status.baseline).filter(|baseline| !baseline.is_empty()),
            last_move: status.last_move,
            earlier_id: None,
            found_on: None,
            lists_snapshots: status.initialization.is_none()
                || !status.unclaimed_snapshots.is_empty(),
            unclaimed_snapshots: status.unclaimed_snapshots,
            user_data_obstacle: None,
            told: status.pending_changes,
            edited: Vec::new(),
            recheck: None,
            volumes: Volumes::default(),
            snapshots: Vec::new(),
            restores: Vec::new(),
            snapshot_due: None,
            snapshot_awaits_stop: None,
        };
        (pass.snapshots, pass.restores) =
            (pass.tasks_among(&context.snapshots), pass.tasks_among(&context.restores));

        pass
    }

    /// The way to the backend, or how to end the pass without it.
    fn reach(&self) -> Result<Reach<B>, Outcome> {
        if self.machine.annotations().contains_key(annotation::CLUSTER_API_PAUSED) {
            let problem = Problem::new(Reason::Paused, "the machine is paused");
            return Err(Outcome::Waiting(problem, Next::OnChange));
        }
        self.reach_provider()
    }

    /// As [`Pass::reach`], also for a machine that is paused.
    fn reach_provider(&self) -> Result<Reach<B>, Outcome> {
        let waiting = |reason, message: String| {
            Err(Outcome::Waiting(Problem::new(reason, message), Next::OnChange))
        };
        let name = &self.context.wakers.provider_name;
        let Some(provider) = self.context.provider() else {
            return waiting(
                Reason::ProviderNotFound,
                format!("waiting for Provider {name}, which does not exist"),
            );
        };
        if provider.is_paused() {
            return waiting(Reason::Paused, format!("Provider {name} is paused"));
        }
        match self.context.backend() {
            Some(Ok(backend)) => Ok(Reach { provider, backend }),
            Some(Err(problem)) => waiting(problem.reason, format!("Provider {name}: {problem}")),
            None => Err(Outcome::Silent),
        }
    }

    fn subject<'s>(&'s self, reach: &'s Reach<B>) -> Subject<'s, B> {
        Subject {
            provider: &reach.provider,
            machine: &self.machine,
            identity: &self.identity,
            installation: &self.context.installation,
            blueprint: &self.blueprint,
            volumes: &self.volumes.wanted,
            volume_files: &[],
            neighbours: &self.neighbours,
            intent: self.machine.annotations().get(annotation::INTENT).map(String::as_str),
        }
    }

    async fn look(&mut self, reach: &Reach<B>) -> Result<Sighting, Error> {
        let subject = self.subject(reach);
        let mut observation = self.context.read("observe", reach.backend.observe(&subject)).await?;
        let marks = observation
            .vms
            .iter()
            .map(|vm| (&vm.mark, vm.hardware_uuid.as_str(), vm.name.as_str()));
        let sighting = ownership::judge(&self.identity, marks, observation.in_flight.take());
        self.seen = match sighting {
            Sighting::Ours(index) => Some(Some(observation.vms.swap_remove(index))),
            Sighting::Absent { .. } => Some(None),
            Sighting::InFlight(_) | Sighting::Ambiguous(_) => None,
        };
        if let Some(Some(vm)) = &self.seen {
            self.blueprint
                .nics
                .iter_mut()
                .for_each(|nic| nic.mac_address = Some(vm.mark.mac_of(nic)));
        }
        self.survey_volumes();
        Ok(sighting)
    }

    /// How to end the pass, if it may not change anything yet.
    fn await_slot(&self, reach: &Reach<B>, urgency: Urgency) -> Option<Outcome> {
        let place = self.blueprint.location.values().cloned().collect::<Vec<_>>().join("/");
        let limit = self.subject(reach).in_flight_limit();
        if self.context.slots.take(&place, &self.identity.name, limit, urgency) {
            return None;
        }
        let message = format!("waiting its turn; the Provider's maxInFlight is {limit}");
        Some(Outcome::Waiting(Problem::new(Reason::Pending, message), Next::After(SLOT_RECHECK)))
    }

    fn vm(&self) -> Option<&Vm<B>> {
        self.seen.as_ref()?.as_ref()
    }

    /// Fails if the machine has changed since it was read, even when the patch itself changes nothing.
    async fn patch(&mut self, patch: Value) -> Result<(), Error> {
        let role = &self.context.role;
        let written = role.patch(&role.served(), self.machine.meta(), patch).await?;
        self.take_written(written);
        Ok(())
    }

    fn take_written(&mut self, written: B::Machine) {
        self.context.wakers.machines.0.wrote(&self.machine, &written);
        self.machine = written;
    }

    async fn hold(&mut self) -> Result<(), Error> {
        if has_finalizer(&self.machine, B::Machine::FINALIZER) {
            return Ok(());
        }
        self.patch(json!({"metadata": {"finalizers": finalizers(&self.machine, B::Machine::FINALIZER, true)}})).await
    }
}

//! The VirtualMachine reconciler: resolve, place, build, apply, report.

mod addresses;
mod apply;
mod build;
mod delete;
mod fall_back;
#[cfg(test)]
mod fields;
pub mod foresee;
mod left_out;
mod moving;
mod place;
pub mod resolve;
mod revise;
mod status;
mod user_data;
mod volumes;

use banlieue_api::stored;
use std::sync::Arc;
use std::time::Duration;

use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::Identity;
use banlieue_api::names::annotation;
use banlieue_api::ownership::is_moving_out;
use banlieue_api::pin::{Pin, Traces};
use banlieue_api::vm::VirtualMachine;
use banlieue_runtime::objects::is_deleting;
use banlieue_runtime::{Error, Next};
use kube::ResourceExt;
use serde_json::json;

pub use self::delete::{give_leave, retains};
use self::status::Findings;
use crate::context::Context;
use crate::machines::{MachineView, PAUSED_BY_VM};
use crate::targets;

/// One pass over one VM. `vm` is replaced by the result of each write.
struct Pass<'a> {
    context: &'a Context,
    namespace: String,
    name: String,
    vm: VirtualMachine,
    findings: Findings,
}

/// Why a pass ended before its machine was as wanted.
enum Stop {
    /// Only a change to some watched object can help.
    Blocked(Problem),
    /// Time may help too.
    Delayed(Problem, Duration),
    /// A cache is behind, so there is nothing new to report.
    Outdated,
    Failed(Error),
}

impl From<Problem> for Stop {
    fn from(problem: Problem) -> Self {
        Self::Blocked(problem)
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        match error {
            Error::Problem(problem) => Self::Blocked(problem),
            other => Self::Failed(other),
        }
    }
}

impl From<kube::Error> for Stop {
    fn from(error: kube::Error) -> Self {
        Self::Failed(error.into())
    }
}

pub async fn reconcile(vm: Arc<VirtualMachine>, context: Arc<Context>) -> Result<Next, Error> {
    if !context.serves(&*vm) || is_moving_out(&*vm) {
        return Ok(Next::OnChange);
    }
    let (namespace, name) = (vm.namespace().unwrap_or_default(), vm.name_any());
    context.placements.stop_waiting(&namespace, &name);
    let machine = context.machines.cached(&namespace, &name);
    let findings = Findings { pin: Pin::of(&*vm), machine, ..Findings::default() };
    let mut pass = Pass { context: &context, namespace, name, vm: (*vm).clone(), findings };

    let of_machine =
        pass.findings.machine.as_ref().and_then(|machine| machine.meta.annotations.as_ref());
    let outcome = if let Some(problem) =
        [vm.annotations()].into_iter().chain(of_machine).find_map(|all| stored::check(all).err())
    {
        Err(problem.into())
    } else if is_deleting(&*vm) {
        match pass.delete().await {
            Ok(()) => return Ok(Next::OnChange),
            stopped => stopped,
        }
    } else if is_paused(&vm) {
        pass.pause().await
    } else {
        pass.converge().await
    };
    let (blocker, next) = match outcome {
        Ok(()) => (None, Ok(pass.findings.review.recheck.map_or(Next::OnChange, Next::After))),
        Err(Stop::Blocked(problem)) => (Some(problem), Ok(Next::OnChange)),
        Err(Stop::Delayed(problem, delay)) => (Some(problem), Ok(Next::After(delay))),
        Err(Stop::Outdated) => return Ok(Next::After(Duration::from_secs(1))),
        Err(Stop::Failed(error)) if error.is_stale() => return Err(error),
        Err(Stop::Failed(error)) => (Some(error.problem()), Err(error)),
    };
    pass.findings.blocker = blocker;
    pass.report().await?;
    next
}

fn is_paused(vm: &VirtualMachine) -> bool {
    vm.spec.paused || vm.annotations().contains_key(annotation::CLUSTER_API_PAUSED)
}

fn foreign_machine() -> Problem {
    let message =
        "a machine of this name exists that no VirtualMachine made; rename one of the two";
    Problem::new(Reason::VMNameConflict, message)
}

impl Pass<'_> {
    /// Passes the pause on, or the provider would go on enforcing the power state.
    async fn pause(&self) -> Result<(), Stop> {
        if let Some(machine) = self
            .findings
            .machine
            .as_ref()
            .filter(|machine| machine.made_by_controller && machine.pause().is_none())
        {
            let kind = self.context.machines.kind(machine.backend)?;
            kind.annotate(&machine.meta, json!({annotation::CLUSTER_API_PAUSED: PAUSED_BY_VM}))
                .await?;
        }
        Err(Problem::new(
            Reason::Paused,
            "nothing is done, deletion included, until the VirtualMachine is resumed",
        )
        .into())
    }

    /// The machine's pin or, if an edit has damaged that, the VirtualMachine's.
    fn pin_of(&self, machine: &MachineView) -> Option<Pin> {
        machine.pin.clone().or_else(|| Pin::of(&self.vm).filter(|_| machine.made_by_controller))
    }

    async fn converge(&mut self) -> Result<(), Stop> {
        self.fall_back().await?;
        self.take_back().await?;
        let machine = self.findings.machine.clone();
        let mut user_data = self.read_user_data().await?;
        let (mut pin, traces) = match self.recall(machine.as_ref()).await? {
            Some((pin, traces)) => {
                self.await_first_reports()?;
                (self.revise(pin, &traces)?, traces)
            }
            None => {
                let (class, image) = self.first_class()?;
                user_data.clone()?;
                let traces =
                    Identity::of(&self.vm).map(|_| Traces::of_vm(&self.vm)).unwrap_or_default();
                (self.place(&class, image.as_deref())?, traces)
            }
        };
        if let Ok(Some(text)) = &mut user_data {
            text.has_first_format = self.has_first_format_user_data(&traces);
        }
        let verified = self.write_pin(&pin, &traces).await?;
        self.findings.pin = Some(pin.clone());
        self.claim_addresses(&mut pin, &traces).await?;
        self.apply_machine(&pin, &traces, user_data, verified).await
    }

    /// A VM to adopt that an earlier object of this name made keeps its id, which its files are named by.
    async fn take_back(&mut self) -> Result<(), Stop> {
        let machine = self
            .findings
            .machine
            .as_ref()
            .filter(|machine| machine.traces.is_empty() && self.vm.spec.adopt.is_some());
        let earlier = machine.and_then(|machine| {
            Identity::if_issued_to(&self.vm, machine.status.earlier_id.as_ref()?)
        });
        let Some(earlier) =
            earlier.filter(|earlier| Identity::of(&self.vm).as_ref() != Some(earlier))
        else {
            return Ok(());
        };
        self.patch_vm(json!({"annotations": {annotation::MACHINE_ID: earlier.id}})).await?;
        Err(Stop::Outdated)
    }

    /// The decisions of earlier passes. The machine's copy mends a VirtualMachine that was replaced
    /// or applied again, and the VirtualMachine's copy remakes a lost machine.
    async fn recall(
        &mut self,
        machine: Option<&MachineView>,
    ) -> Result<Option<(Pin, Traces)>, Stop> {
        let (own_pin, own_traces) = (Pin::of(&self.vm), Traces::of_vm(&self.vm));
        let Some(machine) = machine else { return Ok(own_pin.map(|pin| (pin, own_traces))) };
        let Some(machine_pin) = self.pin_of(machine) else {
            self.findings.machine = None;
            return Err(foreign_machine().into());
        };
        let own_identity = Identity::of(&self.vm);
        if own_identity.as_ref() == Some(&machine_pin.identity) {
            let provider_id = machine.traces.provider_id.clone().or(own_traces.provider_id);
            let intent = machine
                .traces
                .intent
                .clone()
                .or(own_traces.intent.filter(|_| machine.pin.is_none()));
            let (mut traces, mut pin) =
                (Traces { provider_id, intent }, own_pin.unwrap_or_else(|| machine_pin.clone()));
            if traces.provider_id.is_some() {
                pin = moving::settle(pin, machine, machine_pin, &mut traces);
            }
            return Ok(Some((pin, traces)));
        }
        // The user wrote an earlier id, to take its VM back. A machine that never ran makes way.
        let makes_way = own_identity.is_some() && machine.traces.provider_id.is_none();
        if makes_way || machine.doomed {
            if machine.traces.is_empty() {
                self.context.machines.kind(machine.backend)?.delete(&machine.meta).await?;
            } else {
                let retains = machine.annotation(annotation::RETAIN).is_some();
                self.dismiss(machine, &machine_pin, retains).await?;
            }
            self.findings.machine = None;
            return Err(Problem::new(
                Reason::Pending,
                "waiting for an earlier machine of this name to go",
            )
            .into());
        }
        Ok(Some((machine_pin, machine.traces.clone())))
    }
}

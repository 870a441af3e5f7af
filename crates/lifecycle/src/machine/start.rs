//! What must hold before the backend is asked about a machine, and before it is changed.

use std::ops::ControlFlow::Continue;
use std::sync::Arc;
use std::time::Duration;

use banlieue_api::blueprint::Machine;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::Identity;
use banlieue_api::names::annotation;
use banlieue_api::objects::is_deleting;
use banlieue_api::ownership::{awaits_controller, is_made_by_controller, is_moving_out};
use banlieue_api::provider::Provider;
use kube::ResourceExt;

use super::decision::{DONE, Flow, Outcome, Read, Urgency, Write, finish, need, wait};
use super::{Connection, State};

/// A slot that comes free ends the wait sooner.
const SLOT_RECHECK: Duration = Duration::from_secs(120);

#[derive(Debug, PartialEq)]
pub enum Admission {
    Ignore,
    /// For a machine that was written by hand.
    IssueIdentity,
    /// A machine that never had an id has nothing on the backend.
    RemoveFinalizer,
    Reconcile(Identity),
}

/// Whether a machine is the provider's to reconcile yet.
pub fn admit(machine: &impl Machine) -> Admission {
    if is_moving_out(machine) || (!is_deleting(machine) && awaits_controller(machine)) {
        return Admission::Ignore;
    }
    let is_paused = machine.annotations().contains_key(annotation::CLUSTER_API_PAUSED);
    match Identity::of(machine) {
        Some(identity) => Admission::Reconcile(identity),
        None if is_deleting(machine) => Admission::RemoveFinalizer,
        None if is_made_by_controller(machine) || is_paused => Admission::Ignore,
        None => Admission::IssueIdentity,
    }
}

/// A damaged record must never be taken for a missing one.
pub(super) fn check_records(state: &mut State) -> Flow {
    state.spec.invalid_record.clone().map_or(DONE, |problem| finish(Outcome::Waiting(problem)))
}

/// A machine whose backend cannot be called needs no finalizer yet, since nothing is created for it.
pub(super) fn add_finalizer(state: &mut State) -> Flow {
    state.check_connection()?;
    if state.spec.has_finalizer { DONE } else { Continue(vec![Write::AddFinalizer]) }
}

/// The controller deletes a machine just after it has authorized that.
pub(super) fn observe_unless_being_deleted(state: &mut State) -> Flow {
    if state.record.is_deletion_authorized {
        return finish(Outcome::Silent);
    }
    state.observe_again(Vec::new())
}

impl State {
    /// Ends the reconcile unless the backend may be called for this machine.
    pub(super) fn check_connection(&self) -> Flow<()> {
        if self.spec.is_paused {
            return wait(Reason::Paused, "the machine is paused");
        }
        self.provider().map_continue(drop)
    }

    /// Ends the reconcile unless the Provider's backend may be called.
    pub(super) fn provider(&self) -> Flow<Arc<Provider>> {
        let name = &self.environment.provider_name;
        let Some(provider) = &self.environment.provider else {
            let message = format!("waiting for Provider {name}, which does not exist");
            return wait(Reason::ProviderNotFound, message);
        };
        match &self.environment.connection {
            _ if provider.is_paused() => wait(Reason::Paused, format!("Provider {name} is paused")),
            Connection::Open => Continue(provider.clone()),
            Connection::Failed(cause) => wait(cause.reason, format!("Provider {name}: {cause}")),
            Connection::Opening => finish(Outcome::Silent),
        }
    }

    /// `None` if the machine may change the backend now, and otherwise how it would wait.
    pub(super) fn slot_wait(&self, urgency: Urgency) -> Flow<Option<Outcome>> {
        let limit = self.provider()?.spec.max_in_flight;
        let limit = limit.unwrap_or(self.environment.default_in_flight) as usize;
        let has_slot = need(self.facts.has_slot.as_ref(), Read::Slot { limit, urgency })?;
        let message = format!("waiting its turn; the Provider's maxInFlight is {limit}");
        let waiting = Outcome::Polling(Problem::new(Reason::Pending, message), SLOT_RECHECK);
        Continue((!has_slot).then_some(waiting))
    }

    pub(super) fn require_slot(&self) -> Flow<()> {
        self.slot_wait(Urgency::InTurn)?.map_or(Continue(()), finish)
    }

    /// Whether there is a slot for an action that can be put off. A VM that is off waits for the
    /// slot, since it would otherwise be started first.
    pub(super) fn has_slot_before_start(&self, urgency: Urgency) -> Flow<bool> {
        match self.slot_wait(urgency)? {
            Some(waiting) if self.is_off() => finish(waiting),
            waiting => Continue(waiting.is_none()),
        }
    }
}

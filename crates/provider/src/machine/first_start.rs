//! When a new VM's first start is refused for lack of room, the controller may take it elsewhere.
//!
//! The machine then carries an annotation for a while. The provider removes that before it tries
//! again, and the controller dooms only a version that has it, so never both happen.

use banlieue_api::blueprint::Machine;
use banlieue_api::condition::ConditionType::Ready;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::names::annotation;
use banlieue_api::ownership::is_made_by_controller;
use banlieue_runtime::{Error, Next};
use k8s_openapi::jiff::SignedDuration;
use kube::ResourceExt;
use serde_json::json;

use super::{Outcome, Pass};
use crate::{Backend, RunState};

/// How long the controller has to answer.
const OFFER: SignedDuration = SignedDuration::from_secs(20);
/// How long after the offer the VM may still be destroyed. Later it is only given up.
const VOUCHED: SignedDuration = SignedDuration::from_secs(300);

impl<B: Backend> Pass<'_, B> {
    /// For a VM that was made in this pass, and has just been refused its start.
    pub(super) async fn offer_back(&mut self) -> Result<(), Error> {
        if !is_made_by_controller(&self.machine) {
            return Ok(());
        }
        self.patch(
            json!({"metadata": {"annotations": {annotation::NEVER_RAN: banlieue_api::env::now()}}}),
        )
        .await
    }

    /// How to end the pass while the offer stands. Otherwise withdraws it.
    pub(super) async fn await_answer(&mut self) -> Result<Option<Outcome>, Error> {
        let Some(age) = self.age_of_offer() else { return Ok(None) };
        if age < OFFER && self.vm().is_some_and(|vm| vm.state == RunState::Off) {
            let reason = Reason::OutOfCapacity;
            let conditions = self.machine.report().0.conditions;
            let told = conditions.get(Ready).filter(|ready| ready.reason == reason.as_str());
            let message =
                told.map_or("the host has no room to start the VM", |ready| &ready.message);
            let rest = Next::After((OFFER - age).unsigned_abs());
            return Ok(Some(Outcome::Waiting(Problem::new(reason, message), rest)));
        }
        self.patch(json!({"metadata": {"annotations": {annotation::NEVER_RAN: null}}})).await?;
        Ok(None)
    }

    /// Whether a VM that was given up as never having run may have been started by hand since.
    pub(super) fn may_have_run_after_all(&self) -> bool {
        let is_off = self.vm().is_none_or(|vm| vm.state == RunState::Off);
        self.age_of_offer().is_some_and(|age| age > VOUCHED || !is_off)
    }

    fn age_of_offer(&self) -> Option<SignedDuration> {
        let since = self.machine.annotations().get(annotation::NEVER_RAN)?;
        Some(since.parse().map_or(SignedDuration::MAX, |since| {
            banlieue_api::env::now().duration_since(since).abs()
        }))
    }
}

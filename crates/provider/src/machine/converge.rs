//! Takes a machine that is not being deleted towards its spec.

use banlieue_api::common::PowerState;
use std::time::Duration;

use banlieue_api::blueprint::Machine;
use banlieue_api::condition::ConditionType::Ready;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::names::annotation;
use banlieue_runtime::{Error, Next};
use serde_json::json;

use super::ownership::Sighting;
use super::search::Search;
use super::slots::Urgency;
use super::{Outcome, Pass, Reach, Step};
use crate::{Backend, Edit, ErrorKind, RunState};

/// Enough to take a VM over, change it, stop it, change it again and start it, and see the result.
const STEPS_PER_PASS: usize = 9;
pub(super) const TASK_POLL: Duration = Duration::from_secs(2);

impl<B: Backend> Pass<'_, B> {
    pub(super) async fn converge(&mut self) -> Result<Outcome, Error> {
        self.offer_if_paused().await?;
        let reach = match self.reach() {
            Ok(reach) => reach,
            Err(outcome) => return Ok(outcome),
        };
        self.hold().await?;
        if self.identity.is_doomed_by(&self.machine) {
            return Ok(Outcome::Silent);
        }
        let mut has_just_made = false;
        for _ in 0..STEPS_PER_PASS + self.snapshots.len() + self.restores.len() {
            let namesake = match self.look(&reach).await? {
                Sighting::InFlight(task) => {
                    return Ok(Outcome::Waiting(task, Next::After(TASK_POLL)));
                }
                Sighting::Ambiguous(problem) => {
                    return Ok(Outcome::Waiting(problem, Next::OnChange));
                }
                Sighting::Absent { namesake } => namesake,
                Sighting::Ours(_) => None,
            };
            match self.step_custody(&reach).await? {
                Step::Idle => {}
                Step::Acted => continue,
                Step::End(outcome) => return Ok(outcome),
            }
            let step = match (self.machine.settings().provider_id.clone(), self.vm()) {
                (Some(provider_id), _) => self.step_made(&reach, &provider_id, namesake).await?,
                (None, Some(vm)) if vm.mark.finished => {
                    self.step_new(&reach, has_just_made).await?
                }
                (None, unfinished) => {
                    has_just_made = unfinished.is_none();
                    self.step_unmade(&reach, namesake).await?
                }
            };
            if let Step::End(outcome) = step {
                return Ok(outcome);
            }
        }
        Err(Problem::new(
            Reason::BackendBusy,
            "the VM does not stay in the state that it is put in",
        )
        .into())
    }

    async fn step_unmade(
        &mut self,
        reach: &Reach<B>,
        namesake: Option<Problem>,
    ) -> Result<Step, Error> {
        if let Some(id) = self.blueprint.settings.adopt_id.clone() {
            return Ok(self.adopt(reach, &id).await?.map_or(Step::Acted, Step::End));
        }
        let blocked = namesake.map(|problem| Outcome::Waiting(problem, Next::OnChange));
        match blocked.or_else(|| self.await_slot(reach, Urgency::InTurn)) {
            Some(waiting) => Ok(Step::End(waiting)),
            None => self.create(reach).await.map(|()| Step::Acted),
        }
    }

    /// For a VM that is whole, and that its machine does not yet know of.
    async fn step_new(&mut self, reach: &Reach<B>, has_just_made: bool) -> Result<Step, Error> {
        if let Some(refusal) = self.adoption_would_cut_power() {
            return Ok(Step::End(Outcome::Waiting(refusal, Next::OnChange)));
        }
        self.record_provider_id().await?;
        if !has_just_made || self.vm().is_none_or(|vm| vm.state != RunState::Off) {
            return Ok(Step::Acted);
        }
        self.begin_baseline();
        self.tend_volumes(reach).await?;
        if let Step::End(outcome) = self.step_edits(reach).await? {
            return Ok(Step::End(outcome));
        }
        // What a start depends on must be seen to be there first.
        if !self.snapshots.is_empty()
            || self.edited.iter().any(|edit| edit.guards_start() || *edit == Edit::HighAvailability)
        {
            return Ok(Step::Acted);
        }
        match self.step_power(reach).await {
            Err(error) if error.problem().reason == Reason::OutOfCapacity => {
                self.offer_back().await.and(Err(error))
            }
            Ok(Step::End(_)) if !self.edited.is_empty() => Ok(Step::Acted),
            stepped => stepped,
        }
    }

    /// A manifest that was imported while the VM was off says `PoweredOff`, though nobody chose that.
    fn adoption_would_cut_power(&self) -> Option<Problem> {
        let settings = &self.blueprint.settings;
        let cuts_power = settings.adopt_id.is_some()
            && settings.desired_power_state == PowerState::PoweredOff
            && self.vm()?.state != RunState::Off;
        let message = "the VM is on, and adopting it with desiredPowerState PoweredOff would shut it down; \
                       set PoweredOn, or shut it down first";
        cuts_power.then(|| Problem::new(Reason::AdoptionRefused, message))
    }

    async fn step_made(
        &mut self,
        reach: &Reach<B>,
        provider_id: &str,
        namesake: Option<Problem>,
    ) -> Result<Step, Error> {
        if let Some(problem) = self.foreign_on_target(reach).await {
            return self.only_report(problem).await.map(Step::End);
        }
        if self.vm().is_none() && !self.is_moving() {
            match self.search_in_turn(reach).await? {
                Search::Nowhere => {}
                Search::Found(problem) => {
                    return Ok(Step::End(Outcome::Waiting(problem, Next::OnChange)));
                }
                Search::Foreign(problem) => return self.only_report(problem).await.map(Step::End),
            }
        }
        if !self.is_in_transit() {
            match self.step_restores(reach).await? {
                Step::Idle => self.tend_volumes(reach).await?,
                other => return Ok(other),
            }
            self.tend_snapshots(reach).await?;
        }
        if let Some(outcome) = self.step_move(reach).await? {
            return Ok(Step::End(outcome));
        }
        if self.vm().is_none() {
            return Ok(Step::End(Outcome::Waiting(
                namesake.unwrap_or_else(|| missing(provider_id)),
                Next::OnChange,
            )));
        }
        if let Some(waiting) = self.await_answer().await? {
            return Ok(Step::End(waiting));
        }
        self.refresh_intent(reach).await?;
        self.list_unclaimed_snapshots(reach).await?;
        self.remove_user_data(reach).await?;
        self.note_restart().await?;
        match self.step_edits(reach).await? {
            Step::Idle => match self.step_snapshot(reach).await? {
                Step::Idle => self.step_power(reach).await,
                other => Ok(other),
            },
            other => Ok(other),
        }
    }

    /// Keeps the intent in step with where the VM is, since it decides whose "no such VM" is believed.
    pub(super) async fn refresh_intent(&mut self, reach: &Reach<B>) -> Result<(), Error> {
        let Some(vm) = self.vm().filter(|vm| vm.mark.finished) else { return Ok(()) };
        match reach.backend.current_intent(vm).await? {
            Some(intent) if self.subject(reach).intent != Some(&intent) => {
                self.patch(json!({"metadata": {"annotations": {annotation::INTENT: intent}}})).await
            }
            _ => Ok(()),
        }
    }

    async fn create(&mut self, reach: &Reach<B>) -> Result<(), Error> {
        if let Some((name, _)) = self.blueprint.pools().next() {
            return Err(Problem::new(
                Reason::WaitingForAddress,
                format!("waiting for interface {name}'s address"),
            )
            .into());
        }
        if let Some(vm) = self.vm().filter(|vm| vm.state != RunState::Off) {
            let message = format!(
                "someone started the half-made VM {}; stop it, and its making goes on",
                vm.name
            );
            return Err(Problem::new(Reason::BackendBusy, message).into());
        }
        self.lists_snapshots = false;
        let mut guest = self.guest_data(reach).await?;
        let ready = self.machine.report().0.conditions.get(Ready).cloned();
        if ready.is_none_or(|ready| ready.reason == Reason::Pending.as_str()) {
            self.report(Some(&Problem::new(Reason::Provisioning, "the VM is being made"))).await?;
        }
        let subject = self.subject(reach);
        let intent = match subject.intent {
            Some(intent) => intent.into(),
            None => self.context.read("choose", reach.backend.choose_intent(&subject)).await?,
        };
        // Written every time: it also proves that no providerID and no deletion have been missed.
        self.patch(json!({"metadata": {"annotations": {annotation::INTENT: intent}}})).await?;

        let subject = self.subject(reach);
        guest.announce(B::future_provider_id(&subject).as_deref());
        match self
            .context
            .change("create", &self.identity, reach.backend.create(&subject, self.vm(), &guest))
            .await
        {
            Err(error) if error.kind == ErrorKind::IntentLost => {
                self.patch(json!({"metadata": {"annotations": {annotation::INTENT: null}}})).await
            }
            result => Ok(result?),
        }
    }

    /// From here on the VM may hold data, so it is never made again.
    async fn record_provider_id(&mut self) -> Result<(), Error> {
        let Some(vm) = self.vm() else { return Ok(()) };
        let note =
            format!("the VM is {} on Provider {}", vm.name, self.context.wakers.provider_name);
        self.patch(json!({"spec": {"providerID": vm.provider_id}})).await?;
        self.context.role.events.normal(&self.machine, "Provisioned", &note).await;
        Ok(())
    }
}

fn missing(provider_id: &str) -> Problem {
    let message = format!(
        "the VM {provider_id} is no longer on its backend, and is not made again empty; restore it there, \
         or delete this object and apply it again"
    );
    Problem::new(Reason::BackendMissing, message)
}

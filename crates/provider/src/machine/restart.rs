//! A restart is a shutdown, the changes that waited for it, and a start. It is noted on the machine
//! while the VM is off, so that it happens once whichever process dies.

use banlieue_api::change::RestartPolicy;
use banlieue_api::common::{OnGuestShutdown, PowerState};
use banlieue_api::moving::MovePhase;
use banlieue_api::names::annotation;
use banlieue_runtime::Error;
use kube::{Resource, ResourceExt};
use serde_json::{Map, json};

use super::Pass;
use crate::{Backend, RunState};
use banlieue_lifecycle::plan::Plan;

impl<B: Backend> Pass<'_, B> {
    /// The fields that wait for a restart.
    pub(super) fn awaiting_restart(&self, plan: &Plan) -> Vec<String> {
        let to_move =
            self.present_move().filter(|report| report.phase == MovePhase::AwaitingRestart);
        let fields = plan.awaiting_restart().map(|change| change.setting.field.clone());
        let snapshot = self.snapshot_awaits_stop.iter().map(|name| format!("snapshot {name}"));
        fields.chain(to_move.map(|_| "failureDomain".into())).chain(snapshot).collect()
    }

    /// The power state to make for just now.
    pub(super) fn next_power_state(&self) -> PowerState {
        let (desired, is_off) = (
            self.blueprint.settings.desired_power_state,
            self.vm().is_some_and(|vm| vm.state == RunState::Off),
        );
        let is_due = || self.restarts_unasked() && !self.awaiting_restart(&self.plan()).is_empty();
        let restarts = desired == PowerState::PoweredOn
            && !is_off
            && self.start_obstacle().is_none()
            && (self.requested_restart().is_some() || is_due());
        if restarts { PowerState::PoweredOff } else { desired }
    }

    pub(super) async fn note_restart(&mut self) -> Result<(), Error> {
        let (plan, mut notes) = (self.plan(), Map::new());
        match self.vm().map(|vm| &vm.state) {
            Some(RunState::Off) => {
                notes.extend(
                    self.requested_restart()
                        .map(|value| (annotation::RESTARTED.into(), json!(value))),
                );
                // If these changes fail, the VM must not be restarted for them again and again.
                if self.restarts_unasked() && !plan.edits().is_empty() {
                    notes.insert(annotation::RESTARTED_FOR.into(), json!(self.generation()));
                }
            }
            Some(RunState::Running)
                if plan
                    .changes
                    .iter()
                    .all(|change| change.is_held || change.setting.edit().is_none()) =>
            {
                let is_noted = self.machine.annotations().contains_key(annotation::RESTARTED_FOR);
                notes.extend(is_noted.then(|| (annotation::RESTARTED_FOR.into(), json!(null))));
            }
            _ => {}
        }
        notes.extend(self.has_run_note().map(|value| (annotation::HAS_RUN.into(), json!(value))));
        if notes.is_empty() {
            Ok(())
        } else {
            self.patch(json!({"metadata": {"annotations": notes}})).await
        }
    }

    pub(super) fn stays_off(&self) -> bool {
        self.machine.annotations().contains_key(annotation::HAS_RUN)
    }

    /// The annotation's new value, if it needs one. It goes before any stop of our own.
    fn has_run_note(&self) -> Option<Option<&'static str>> {
        let may_stay = self.blueprint.settings.on_guest_shutdown == OnGuestShutdown::Stay
            && self.next_power_state() != PowerState::PoweredOff
            && self.requested_restart().is_none();
        let runs = self.vm().is_some_and(|vm| vm.state == RunState::Running);
        let wanted = may_stay && (self.stays_off() || runs);
        (wanted != self.stays_off()).then_some(wanted.then_some("true"))
    }

    fn requested_restart(&self) -> Option<&String> {
        let annotations = self.machine.annotations();
        annotations
            .get(annotation::RESTART)
            .filter(|value| annotations.get(annotation::RESTARTED) != Some(value))
    }

    pub(super) fn has_spent_automatic_restart(&self) -> bool {
        self.blueprint.settings.update_policy.restart == RestartPolicy::Automatic
            && !self.restarts_unasked()
    }

    fn restarts_unasked(&self) -> bool {
        self.blueprint.settings.update_policy.restart == RestartPolicy::Automatic
            && self.machine.annotations().get(annotation::RESTARTED_FOR) != Some(&self.generation())
    }

    fn generation(&self) -> String {
        self.machine.meta().generation.unwrap_or_default().to_string()
    }
}

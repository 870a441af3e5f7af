//! Carries out the plan, and says what is left of it.

use std::time::Duration;

use banlieue_api::change::{PENDING_LIMIT, PendingChange};
use banlieue_api::common::{Labels, PowerState};
use banlieue_runtime::Error;
use kube::Resource;

use super::slots::Urgency;
use super::{Pass, Reach, Step};
use crate::{Backend, BackendError, Edit, ErrorKind, RunState, refuse_with_snapshots};
use banlieue_api::condition::Problem;
use banlieue_lifecycle::plan::{Change, Plan, PlanInput};
use tokio::time::Instant;

const SOON: Duration = Duration::from_secs(10);
/// After a refusal that time alone is unlikely to mend.
const LATER: Duration = Duration::from_secs(60);
/// How often an unanswered edit is tried before a stopped VM starts without it, and wastes a restart.
const TRIES_BEFORE_START: u32 = 3;

/// The edits that have failed, for one version of the spec and one power state.
#[derive(Clone, Default)]
pub struct Setbacks {
    occasion: (Option<i64>, bool),
    failed: Vec<Setback>,
}

#[derive(Clone)]
struct Setback {
    edit: Edit,
    error: BackendError,
    tries: u32,
    /// Whether it was not even tried, because the VM has snapshots.
    awaits_snapshots: bool,
    /// `None` if only a stopped VM will take it.
    retry_at: Option<Instant>,
}

impl<B: Backend> Pass<'_, B> {
    fn is_off(&self) -> bool {
        self.vm().is_some_and(|vm| vm.state == RunState::Off)
    }

    fn setbacks(&self) -> Setbacks {
        let occasion = (self.machine.meta().generation, self.is_off());
        let mut all = self.context.setbacks.lock();
        if all.get(&self.identity.id).is_some_and(|known| known.occasion != occasion) {
            all.remove(&self.identity.id);
        }
        all.get(&self.identity.id).cloned().unwrap_or(Setbacks { occasion, failed: Vec::new() })
    }

    /// Only for an edit that is still to be made.
    pub(super) fn setback_of(&self, edit: &Edit) -> Option<Problem> {
        let setback = self.setbacks().failed.into_iter().find(|setback| setback.edit == *edit)?;
        self.plan()
            .changes
            .iter()
            .any(|change| change.setting.edit() == Some(edit))
            .then(|| setback.error.into())
    }

    pub(super) fn failed_start_guard(&self) -> Option<Problem> {
        let failed =
            self.setbacks().failed.into_iter().filter(|setback| setback.retry_at.is_some());
        let mut guards =
            failed.filter(|setback| setback.edit.guards_start() && !setback.awaits_snapshots);
        guards.find_map(|setback| self.setback_of(&setback.edit))
    }

    pub(super) fn forget_waits(&self) {
        if let Some(setbacks) = self.context.setbacks.lock().get_mut(&self.identity.id) {
            setbacks.failed.retain(|setback| !setback.awaits_snapshots);
        }
    }

    /// Takes out the edits that would keep a snapshot from being restored.
    async fn hold_for_snapshots(
        &mut self,
        reach: &Reach<B>,
        due: &mut Vec<Edit>,
    ) -> Result<(), Error> {
        if !due.iter().any(Edit::changes_disks) {
            return Ok(());
        }
        let listed = self.list_snapshots(reach).await;
        let has_snapshots = listed.is_ok();
        let error = match listed.and_then(|listed| refuse_with_snapshots(&listed)) {
            Ok(()) => return Ok(()),
            Err(error) if error.is_outage() => return Err(error.into()),
            Err(error) => BackendError::new(ErrorKind::Busy, self.in_users_terms(&error.message)),
        };
        for edit in due.extract_if(.., |edit| edit.changes_disks()) {
            self.note_setback(&edit, error.clone(), has_snapshots);
        }
        self.recheck_within(SOON);
        Ok(())
    }

    async fn set_back(&self, edit: &Edit, error: BackendError) {
        self.note_setback(edit, error.clone(), false);
        // The start that follows takes the cause out of the status.
        if self.is_off() && self.blueprint.settings.desired_power_state != PowerState::PoweredOff {
            let problem = error.during("change the stopped VM").into();
            self.context.role.events.warning(&self.machine, &problem).await;
        }
    }

    fn note_setback(&self, edit: &Edit, error: BackendError, awaits_snapshots: bool) {
        let plugs = matches!(
            edit,
            Edit::Processor
                | Edit::Memory
                | Edit::AddDisk(_)
                | Edit::AttachVolume(_)
                | Edit::DetachVolume(_)
                | Edit::AddNic(_)
                | Edit::TuneDisk(_)
                | Edit::SetNic { .. }
        );
        let mut setbacks = self.setbacks();
        let earlier = setbacks.failed.extract_if(.., |setback| setback.edit == *edit).last();
        let tries = earlier.map_or(1, |earlier| earlier.tries.saturating_add(1));
        let delay = match error.kind {
            ErrorKind::Unreachable | ErrorKind::OutcomeUnknown
                if self.is_off() && tries < TRIES_BEFORE_START =>
            {
                Some(Duration::ZERO)
            }
            ErrorKind::Invalid if plugs && !self.is_off() => None,
            ErrorKind::Invalid | ErrorKind::Denied => Some(LATER),
            _ => Some(SOON),
        };
        setbacks.failed.push(Setback {
            edit: edit.clone(),
            error,
            tries,
            awaits_snapshots,
            retry_at: delay.map(|delay| Instant::now() + delay),
        });
        self.context.setbacks.lock().insert(self.identity.id.clone(), setbacks);
    }

    pub(super) fn plan(&self) -> Plan {
        let (Some(vm), settings) = (self.vm(), &self.blueprint.settings) else {
            return Plan::default();
        };
        let cold = self.setbacks().failed.into_iter().filter(|setback| setback.retry_at.is_none());
        let circumstances = PlanInput {
            baseline: self.baseline.as_ref(),
            corrects_drift: settings.update_policy.corrects_drift(settings.adopt_id.is_some()),
            is_off: self.is_off(),
            volumes: &self.volumes.wanted,
            unwanted_volumes: &self.volumes.unwanted,
            refused_live: &cold.map(|setback| setback.edit).collect::<Vec<_>>(),
        };
        Plan::new(&self.blueprint, &vm.hardware, &circumstances)
    }

    /// All that a VM lacks just after it was made is yet to be done, and none of it is drift.
    pub(super) fn begin_baseline(&mut self) {
        self.baseline = self.blueprint.settings.adopt_id.is_none().then(Labels::new);
    }

    /// Makes each edit that is due. One that fails is reported, and holds up neither the others nor
    /// the VM's power.
    pub(super) async fn step_edits(&mut self, reach: &Reach<B>) -> Result<Step, Error> {
        let plan = self.plan();
        // An adopted VM's spec has the targets of any failure domain, until the controller hears of its own.
        let settings = &self.blueprint.settings;
        let is_elsewhere = self
            .vm()
            .zip(settings.failure_domain.as_ref())
            .is_some_and(|(vm, named)| vm.failure_domain != *named);
        if self.baseline.is_some() || !is_elsewhere {
            self.baseline = Some(plan.baseline.clone());
        }
        self.announce_drift(&plan).await;
        if !self.vm().is_some_and(|vm| matches!(vm.state, RunState::Running | RunState::Off)) {
            return Ok(Step::Idle);
        }
        let (now, mut due) = (Instant::now(), plan.edits());
        for edit in due.iter().filter(|edit| self.edited.contains(edit)) {
            let cause = "the hypervisor accepted this and did not apply it";
            self.set_back(edit, BackendError::new(ErrorKind::Invalid, cause)).await;
        }
        self.edited.clear();
        for Setback { edit, retry_at, .. } in self.setbacks().failed {
            if due.contains(&edit) && retry_at.is_none_or(|at| at > now) {
                due.retain(|other| *other != edit);
                self.recheck = self.recheck.into_iter().chain(retry_at.map(|at| at - now)).min();
            }
        }
        self.hold_for_snapshots(reach, &mut due).await?;
        if due.is_empty() {
            return Ok(Step::Idle);
        }
        if let Some(waiting) = self.await_slot(reach, Urgency::InTurn) {
            return Ok(if self.is_off() { Step::End(waiting) } else { Step::Idle });
        }
        for edit in due {
            if let Edit::AttachVolume(tag) = &edit {
                self.confirm_hold(tag).await?;
            }
            let (subject, Some(vm)) = (self.subject(reach), self.vm()) else { break };
            match self
                .context
                .change("edit", &self.identity, reach.backend.edit(&subject, vm, &edit))
                .await
            {
                Ok(()) => {
                    let done =
                        plan.changes.iter().filter(|change| change.setting.edit() == Some(&edit));
                    let notes: Vec<_> = done
                        .map(|Change { setting, .. }| {
                            format!(
                                "{} from {} to {}",
                                setting.field, setting.current, setting.desired
                            )
                        })
                        .collect();
                    self.context
                        .role
                        .events
                        .normal(&self.machine, "Changed", &notes.join(", "))
                        .await;
                    self.edited.push(edit);
                }
                Err(error) => {
                    self.set_back(&edit, error.clone()).await;
                    if matches!(
                        error.kind,
                        ErrorKind::Unreachable | ErrorKind::OutcomeUnknown | ErrorKind::Gone
                    ) {
                        return Err(error.into());
                    }
                }
            }
        }
        Ok(Step::Acted)
    }

    async fn announce_drift(&mut self, plan: &Plan) {
        for change in plan.changes.iter().filter(|change| change.is_drift) {
            let pending = change.pending(None);
            if !self
                .told
                .iter()
                .any(|told| (&told.field, &told.current) == (&pending.field, &pending.current))
            {
                let PendingChange { field, current, desired, .. } = &pending;
                let note =
                    format!("{field} is {current} on the hypervisor, where it should be {desired}");
                self.context.role.events.warn_owners(&self.machine, "Drifted", &note).await;
                self.told.push(pending);
            }
        }
    }

    pub(super) fn pending_changes(&self, plan: &Plan) -> Vec<PendingChange> {
        let failed = self.setbacks().failed;
        let pending = plan.changes.iter().take(PENDING_LIMIT).map(|change| {
            let setback =
                failed.iter().find(|setback| Some(&setback.edit) == change.setting.edit());
            change.pending(setback.map(|setback| &*setback.error.message))
        });
        pending.collect()
    }
}

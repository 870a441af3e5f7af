//! Deletion, which ends only when the backend shows the VM gone.
//!
//! [`destroy`] is the only function that can have a VM destroyed. It is the last rule of the phase
//! `Destroying`, which a reconcile reaches only for a machine that is being deleted, and only after
//! [`authorize`] and [`confirm`] have let it pass.

use std::ops::ControlFlow::Continue;
use std::time::Duration;

use banlieue_api::common::PowerState;
use banlieue_api::condition::ConditionType::Ready;
use banlieue_api::condition::{Problem, Reason, Status};
use banlieue_api::record::Recorded;

use super::decision::{
    Action, DONE, Flow, Outcome, Read, Step, Write, finish, need, or_fail, poll, stop, wait,
};
use super::lookup::TASK_POLL;
use super::power::{self, Power};
use super::search::{self, Search};
use super::{Memory, State, first_start, snapshot};
use crate::Edit;
use crate::custody::Custody;

const DESTROYING: &str = "the VM is being destroyed";

/// Decides whether deleting this machine is meant for its VM too. Only then is the VM observed.
pub(super) fn authorize(state: &mut State) -> Flow {
    let State { spec, record, .. } = &*state;
    if !spec.has_finalizer {
        return finish(Outcome::Silent);
    }
    let has_created_nothing = record.intent.is_none() && record.provider_id.is_none();
    if has_created_nothing || spec.is_leaving_cluster {
        return remove_finalizer(state);
    }
    if state.wants_migration() {
        // This reconcile only cancels the migration. A later one comes back here.
        state.check_connection()?;
        state.spec.blueprint.settings.move_to.iter_mut().for_each(|it| it.cancelled = true);
        return state.observe_again(Vec::new());
    }
    if !record.is_deletion_authorized {
        // The controller either authorizes the deletion, or removes the finalizer and keeps the VM.
        if spec.is_made_by_controller {
            return finish(Outcome::Silent);
        }
        // Deleting a CRD deletes every object of its kind, and is never meant for their VMs.
        if need(state.facts.machines_uninstalling.as_ref(), Read::MachinesUninstalling)? {
            return remove_finalizer(state);
        }
        if spec.belongs_to_machine {
            let message = "the VM is destroyed only once its Cluster API Machine is deleted; delete the Machine";
            return wait(Reason::Deleting, message);
        }
    }
    if let Some(domain) = fenced_domain(state) {
        return abandon(state, &domain);
    }
    state.check_connection()?;
    let shows_ready = spec.is_of_cluster_api && state.status.conditions.is(Ready, Status::True);
    let status = shows_ready.then(|| Write::Status(Problem::new(Reason::Deleting, DESTROYING)));
    state.observe_again(Vec::from_iter(status))
}

pub(super) fn fenced_domain(state: &State) -> Option<String> {
    let State { spec, status, environment, .. } = state;
    let domain =
        status.failure_domain.as_ref().or(spec.blueprint.settings.failure_domain.as_ref())?;
    let provider = environment.provider.as_ref().filter(|it| !it.is_paused())?;
    (provider.has_fenced(domain) && !spec.is_paused && !spec.is_abandoned).then(|| domain.clone())
}

/// Lets the machine go now. Its Provider keeps a copy, whose deletion goes on by these same rules.
fn abandon(state: &mut State, domain: &str) -> Flow {
    check_finalizer(state)?;
    state.memory = Memory::default();
    let message = format!(
        "failure domain {domain} is fenced, so the VM's deletion is finished when it returns; see status.abandonedVMs of Provider {}",
        state.environment.provider_name
    );
    let warning = Write::Warning(Problem::new(Reason::OutOfService, message));
    stop(vec![Write::Abandon, warning, Write::RemoveFinalizer], Step::Finish(Outcome::Silent))
}

impl State {
    /// Makes this the reconcile that goes on deleting a VM whose machine has gone.
    pub fn resume_deletion(&mut self) {
        self.spec.is_abandoned = true;
        // These may be meant for a later VM of the same name.
        self.snapshots.clear();
        self.restores.clear();
    }
}

/// Continues only if this cluster holds the VM, and the machine still has our finalizer.
pub(super) fn confirm(state: &mut State) -> Flow {
    // Without a VM there is no mark to check, and only files that hold no data are removed.
    if state.vm().is_some() {
        check_custody(state)?;
    }
    state.require_slot()?;
    check_finalizer(state)
}

/// The cache can still show a finalizer that we have removed, or that a person has removed to keep the VM.
pub(super) fn check_finalizer(state: &mut State) -> Flow {
    if !need(state.facts.has_finalizer.as_ref(), Read::HasFinalizer)? {
        return finish(Outcome::Silent);
    }
    DONE
}

pub(super) fn destroy(state: &mut State) -> Flow {
    state.act(Vec::new(), Action::Destroy)?;
    state.findings.has_removed_vm = true;
    state.observe_again(Vec::new())
}

pub(super) fn retain(state: &mut State) -> Flow {
    let Some(vm) = state.vm() else { return DONE };
    let note = format!("{} is left on its backend, without our mark", vm.name);
    state.act(Vec::new(), Action::RemoveMark)?;
    state.findings.has_removed_vm = true;
    state.observe_again(vec![Write::Event("Retained", note)])
}

pub(super) fn keeps_vm(state: &State) -> bool {
    state.record.retains_vm || first_start::is_offer_outdated(state)
}

/// Whether the VM may ever have run.
pub(super) fn may_hold_data(state: &State) -> bool {
    let never_ran = state.record.never_ran.is_some() && !first_start::is_offer_outdated(state);
    state.record.provider_id.is_some() && !never_ran
}

pub(super) fn await_removal(_: &mut State) -> Flow {
    poll(Reason::Deleting, DESTROYING, TASK_POLL)
}

pub(super) fn remove_finalizer(state: &mut State) -> Flow {
    // The machine gets no further reconcile that could clear this.
    state.memory = Memory::default();
    stop(vec![Write::RemoveFinalizer], Step::Finish(Outcome::Silent))
}

/// Deleting the machine of a VM that another cluster holds removes only the object.
pub(super) fn check_custody(state: &mut State) -> Flow {
    if let Some(vm) = state.vm()
        && let Custody::Foreign(problem) = state.custody_of(vm)?
    {
        return leave_vm(state, problem);
    }
    search::foreign_on_target(state)?.map_or(DONE, |problem| leave_vm(state, problem))
}

/// Ends the deletion with a warning, and with nothing changed on the backend.
pub(super) fn leave_vm(state: &mut State, problem: Problem) -> Flow {
    state.memory = Memory::default();
    stop(vec![Write::Warning(problem), Write::RemoveFinalizer], Step::Finish(Outcome::Silent))
}

/// A missing VM may live on where we cannot see it, on the same disks, so none of them is removed.
pub(super) fn search_elsewhere(state: &mut State) -> Flow {
    match search::search(state)? {
        Search::Nowhere => DONE,
        Search::Found(problem) => finish(Outcome::Polling(problem, TASK_POLL)),
        Search::Foreign(problem) => leave_vm(state, problem),
    }
}

/// This comes before anything is removed, so that no crash can leave a file unreported.
pub(super) fn report_leftovers(state: &mut State) -> Flow {
    if state.record.retains_vm || !may_hold_data(state) {
        return DONE;
    }
    let leftovers = or_fail(need(state.facts.leftovers.as_ref(), Read::Leftovers)?)?;
    if leftovers.is_empty() { DONE } else { Continue(vec![Write::Leftovers(leftovers)]) }
}

/// The guest is not shut down for a deletion that would then be refused.
pub(super) fn check_can_destroy(state: &mut State) -> Flow {
    or_fail(need(state.facts.can_destroy.as_ref(), Read::CanDestroy)?)?;
    // No new restore begins. One that has begun must end, or it could leave a volume half restored.
    state.restores.retain(|restore| restore.record().is_some());
    DONE
}

/// The guest gets its time to write its volumes out.
pub(super) fn shut_down(state: &mut State) -> Flow {
    state.spec.blueprint.settings.desired_power_state = PowerState::PoweredOff;
    match power::step(state)? {
        Power::Reached => DONE,
        Power::Acted(events) => {
            let message = "the guest is shut down, so that its volumes can be detached";
            let problem = Problem::new(Reason::Deleting, message);
            stop(events, Step::Finish(Outcome::Polling(problem, Duration::ZERO)))
        }
        power => power.conclude(state),
    }
}

/// The snapshots go first, since a VM that has one cannot give up a disk.
pub(super) fn detach_volumes(state: &mut State) -> Flow {
    for found in or_fail(snapshot::list(state)?)? {
        or_fail(snapshot::remove(state, Vec::new(), &found.name)?)?;
    }
    for (_, tag) in &state.volumes.unwanted {
        state.act(Vec::new(), Action::Edit(Edit::DetachVolume(tag.clone())))?;
    }
    poll(Reason::Deleting, "its volumes are detached", Duration::ZERO)
}

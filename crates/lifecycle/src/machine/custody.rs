//! Makes sure that this cluster holds a VM before anything is done to it, and hands the VM of a
//! Cluster API machine over to the cluster that `clusterctl move` takes it to.
//!
//! `clusterctl move` pauses a machine, copies it with its annotations, and deletes the original. At
//! the pause we put a token on the machine and in the VM's mark, so the copy has the token and no
//! earlier backup does. At the deletion we mark the token as released. Only then can the copy take the VM.

use std::ops::ControlFlow::Continue;
use std::time::Duration;

use banlieue_api::condition::ConditionType::Paused;
use banlieue_api::condition::{Problem, Status};
use banlieue_api::objects::is_deleting;
use banlieue_api::record::Recorded;
use kube::ResourceExt;

use super::decision::{
    Action, Answer, DONE, Flow, ObjectWrite, Outcome, Read, Step, Write, need, or_fail, stop,
};
use super::lookup::Lookup;
use super::{State, volumes};
use crate::custody::{Custody, handover_token, released};
use crate::{MarkState, ObservedVm};

pub const HANDOVER_RETRY: Duration = Duration::from_secs(2);
pub const HANDOVER_TIMEOUT: Duration = Duration::from_secs(300);

impl State {
    pub(super) fn custody_of(&self, vm: &ObservedVm) -> Flow<Custody> {
        let marked = vm.mark.state.installation.as_deref();
        if self.record.handover.as_ref().is_some_and(|token| marked == Some(&released(token))) {
            return Continue(Custody::ToTake);
        }
        let provider = self.provider()?;
        let what = format!("the VM {}", vm.name);
        Continue(Custody::of(&provider, &self.environment.installation, marked, &what))
    }

    /// Changes the mark on the backend, and then in the last observation. It must be the rule's last `?`.
    pub(super) fn write_mark(
        &mut self,
        writes: Vec<Write>,
        change: impl FnOnce(&mut MarkState),
    ) -> Flow<Answer> {
        let mut mark = self.vm().map(|vm| vm.mark.state.clone()).unwrap_or_default();
        change(&mut mark);
        let result = self.attempt(writes, Action::WriteMark(mark.clone()))?;
        if let (Ok(()), Lookup::Found(vm)) = (&result, &mut self.lookup) {
            vm.mark.state = mark;
        }
        Continue(result)
    }

    fn write_installation(&mut self, installation: String) -> Flow<()> {
        or_fail(self.write_mark(Vec::new(), |mark| mark.installation = Some(installation))?)
    }
}

/// Continues only if the VM may be changed. Deletion makes its own check, and takes nothing over.
pub(super) fn check(state: &mut State) -> Flow {
    let Some(vm) = state.vm().filter(|_| !state.spec.is_deleting) else { return DONE };
    // A mark that names no cluster can wait for a migration to end, which may depend on us.
    let is_held_up = state.is_migrating() || state.is_busy();
    let can_wait = !vm.mark.finished || (is_held_up && vm.mark.state.installation.is_none());
    match state.custody_of(vm)? {
        Custody::Foreign(problem) => {
            let writes = await_handover(state);
            report_foreign(state, writes, problem)
        }
        Custody::ToTake if !can_wait => {
            state.write_installation(state.environment.installation.clone())?;
            state.findings.may_have_unclaimed_snapshots = true;
            state.observe_again(Vec::new())
        }
        Custody::Ours if state.record.handover.is_some() => {
            Continue(vec![state.record_with(|record| record.handover = None)])
        }
        Custody::Ours | Custody::ToTake => DONE,
    }
}

/// The source cluster releases the VM just before the machine is resumed here, or just after. A
/// copy that waits longer is from a backup, and drops its token so that it cannot take the VM in a
/// later `clusterctl move`.
fn await_handover(state: &mut State) -> Vec<Write> {
    if state.record.handover.is_none() {
        return Vec::new();
    }
    let resumed = state.status.conditions.get(Paused).filter(|it| it.status == Status::False);
    let waited = resumed.map(|it| state.clock.now.duration_since(it.last_transition_time.0));
    if waited.is_some_and(|waited| waited.unsigned_abs() > HANDOVER_TIMEOUT) {
        return vec![state.record_with(|record| record.handover = None)];
    }
    state.recheck_within(HANDOVER_RETRY);
    Vec::new()
}

/// Ends the reconcile of a VM that another cluster holds. Its snapshots, restores and volumes say
/// so too, and deleting one of them removes only the object.
pub(super) fn report_foreign(state: &mut State, mut writes: Vec<Write>, problem: Problem) -> Flow {
    fn write<K: Recorded>(object: &K, problem: &Problem) -> ObjectWrite<K::Record> {
        match is_deleting(object) {
            true => ObjectWrite::RemoveFinalizer,
            false => ObjectWrite::Ready(Some(problem.clone())),
        }
    }
    let State { snapshots, restores, .. } = &*state;
    writes.extend(snapshots.iter().map(|it| Write::Snapshot(it.name_any(), write(it, &problem))));
    writes.extend(restores.iter().map(|it| Write::Restore(it.name_any(), write(it, &problem))));
    writes.extend(volumes::held(state).map(|it| Write::Volume(it.name_any(), write(it, &problem))));
    state.findings.is_foreign = true;
    stop(writes, Step::Finish(Outcome::Waiting(problem)))
}

/// Puts a token on a paused machine, and in its VM's mark.
pub(super) fn offer_if_paused(state: &mut State) -> Flow {
    let State { spec, record, .. } = &*state;
    let is_due = spec.is_paused && spec.is_of_cluster_api && record.provider_id.is_some();
    if !is_due || state.provider().is_break() {
        return DONE;
    }
    match need(state.facts.observation.as_ref(), Read::Vm)? {
        // The offer stands through an outage.
        Err(_) if record.handover.is_some() => return DONE,
        observation => or_fail(observation)?,
    }
    let token = handover_token(&state.environment.installation, &state.environment.random);
    let needs_mark = match state.vm() {
        Some(vm) => {
            let both = vm.mark.state.installation.as_ref().zip(record.handover.as_ref());
            !both.is_some_and(|(marked, offered)| marked.starts_with(offered))
                && !matches!(state.custody_of(vm)?, Custody::Foreign(_))
        }
        None => false,
    };
    if needs_mark {
        state.write_installation(token.clone())?;
    } else if record.handover.is_some() {
        return DONE;
    }
    Continue(vec![state.record_with(|record| record.handover = Some(token))])
}

/// Marks the token as released, for a machine that `clusterctl move` is deleting from this cluster.
pub(super) fn hand_over(state: &mut State) -> Flow {
    let Some(token) = state.record.handover.clone() else { return DONE };
    state.provider()?;
    or_fail(need(state.facts.observation.as_ref(), Read::Vm)?)?;
    if state.vm().is_some_and(|vm| vm.mark.state.installation.as_ref() == Some(&token)) {
        state.write_installation(released(&token))?;
    }
    DONE
}

//! Removes user data that came from a Secret from the backend, once the guest has read it.

use std::ops::ControlFlow::Continue;
use std::time::Duration;

use banlieue_api::common::ReadySignal;
use banlieue_api::condition::ConditionType::UserDataRemoved;
use banlieue_api::condition::{Conditions, Problem, Reason};

use super::decision::{Action, Answer, DONE, Flow};
use super::{State, snapshot};
use crate::{ObservedVm, RunState, UserDataState};

const RETRY: Duration = Duration::from_secs(30);

/// Whether the backend holds user data that is to be removed.
pub(super) fn is_exposed(state: &State, vm: &ObservedVm) -> bool {
    vm.mark.state.user_data == Some(UserDataState::Present)
        && !state.spec.blueprint.settings.retain_user_data
}

/// Whether the guest has yet to give the marker that its image promises.
pub(super) fn is_installing(state: &State, vm: &ObservedVm) -> bool {
    state.spec.blueprint.settings.ready_signal == ReadySignal::Marker
        && !state.status.guest_installed
        && !vm.guest.has_marker
}

/// A failure is reported, and holds up nothing else.
pub(super) fn remove(state: &mut State) -> Flow {
    // An installer that is interrupted reads the data again.
    let is_due = state.vm().is_some_and(|vm| {
        is_exposed(state, vm)
            && vm.guest.has_read_user_data
            && matches!(vm.state, RunState::Running | RunState::Off)
            && !is_installing(state, vm)
    });
    if is_due && let Err(error) = try_to_remove(state)? {
        state.findings.user_data_obstacle = Some(error.message);
        state.recheck_within(RETRY);
    }
    DONE
}

fn try_to_remove(state: &mut State) -> Flow<Answer> {
    let listed = snapshot::list(state)?;
    if listed != Ok(Vec::new()) {
        let cause = "the VM has snapshots, and a guest that went back to one might need it again";
        state.findings.user_data_obstacle = Some(cause.into());
        return Continue(listed.map(drop));
    }
    match state.attempt(Vec::new(), Action::RemoveUserData)? {
        Ok(()) => state.write_mark(Vec::new(), |it| it.user_data = Some(UserDataState::Removed)),
        failure => Continue(failure),
    }
}

pub(super) fn describe(state: &State, vm: &ObservedVm, conditions: &mut Conditions) {
    if vm.mark.state.user_data == Some(UserDataState::Removed) {
        conditions.set_from(UserDataRemoved, None);
    } else if is_exposed(state, vm) {
        let unproven = "the guest has given no proof that it has read it";
        let cause = state.findings.user_data_obstacle.as_deref().unwrap_or(unproven);
        let message = format!("the user data is still on the backend: {cause}");
        conditions.set_false(UserDataRemoved, &Problem::new(Reason::UserDataNotRead, message));
    } else {
        conditions.remove(UserDataRemoved);
    }
}

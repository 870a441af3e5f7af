//! Remembers in a VM's mark which claim it was handed to.
//!
//! A backup from before the claim brings the VirtualMachine back as a free member of its pool, which
//! would hand it out again or delete it. Only the mark can show that it holds someone's data.

use std::time::Duration;

use banlieue_api::condition::{Problem, Reason};
use banlieue_api::names::annotation;

use super::decision::{DONE, Flow, Outcome, finish};
use super::{State, delete};

const RETRY: Duration = Duration::from_secs(5);

/// Continues only if the machine knows of the claim that the mark names.
pub(super) fn record(state: &mut State) -> Flow {
    if let Some(claim) = unknown_claim(state) {
        let name = &state.spec.identity.name;
        let message = format!(
            "the VM was claimed, and this object is older than that, so it is neither handed out nor destroyed. To use or delete the VM, run {}",
            remedy(name, claim)
        );
        return finish(Outcome::Waiting(Problem::new(Reason::AlreadyClaimed, message)));
    }
    let claim = state.spec.claim.clone();
    let is_due = state.vm().is_some_and(|vm| vm.mark.state.claim != claim);
    // A VM that a backup tool has locked is no less ready for its user.
    if is_due && (state.is_busy() || state.write_mark(Vec::new(), |it| it.claim = claim)?.is_err())
    {
        state.recheck_within(RETRY);
    }
    DONE
}

/// A pool may delete a restored member before its provider has looked at the mark.
pub(super) fn spare_if_unknown(state: &mut State) -> Flow {
    let Some(claim) = unknown_claim(state) else { return DONE };
    let name = &state.spec.identity.name;
    let message = format!(
        "the VM was claimed, and the deleted object was older than that, so the VM is left on its backend. To take it back, apply a VirtualMachine {name}, and run {}",
        remedy(name, claim)
    );
    delete::leave_vm(state, Problem::new(Reason::LeftBehind, message))
}

fn unknown_claim(state: &State) -> Option<&String> {
    state.vm()?.mark.state.claim.as_ref().filter(|claim| Some(*claim) != state.spec.claim.as_ref())
}

fn remedy(name: &str, claim: &str) -> String {
    format!("kubectl annotate vm {name} --overwrite {}={claim}", annotation::CLAIM_ID)
}

//! Takes over a VM that exists. Nothing but its mark is changed.

use banlieue_api::common::PowerState;
use banlieue_api::condition::Reason;
use banlieue_api::names::annotation;

use super::State;
use super::decision::{Action, DONE, Flow, Read, Write, fail, need, or_fail, wait};
use crate::VmOwner;

pub(super) fn adopt(state: &mut State) -> Flow {
    let Some(id) = state.spec.blueprint.settings.adopt_id.clone() else { return DONE };
    match or_fail(need(state.facts.owner.as_ref(), Read::Owner { id: id.clone() })?)? {
        VmOwner::NoSuchVm => {
            let provider = &state.environment.provider_name;
            let message = format!("Provider {provider} has no VM {id}; fix spec.adopt.id");
            return fail(Reason::AdoptionRefused, message);
        }
        VmOwner::Machine(other) if !other.has_same_name(&state.spec.identity) => {
            let message = format!(
                "the VM {id} belongs to {}/{}; delete that with deletionPolicy Retain first",
                other.namespace, other.name
            );
            return fail(Reason::AdoptionRefused, message);
        }
        VmOwner::Machine(earlier) if earlier != state.spec.identity => {
            let message = format!(
                "the VM {id} was created for an earlier object of this name, and is taken back with {}={}",
                annotation::MACHINE_ID,
                earlier.id
            );
            state.findings.earlier_id = Some(earlier.id);
            return wait(Reason::Pending, message);
        }
        VmOwner::Machine(_) | VmOwner::Nobody => {}
    }
    let intent = or_fail(need(state.facts.new_intent.as_ref(), Read::NewIntent)?)?;
    let note = format!(
        "the VM {id} was taken over as it is; no user data or static address is delivered to it"
    );
    let record = state.record_with(|record| record.intent = Some(intent));
    state.act(vec![record], Action::Adopt { id })?;
    state.observe_again(vec![Write::Event("Adopted", note)])
}

/// A manifest that was imported while the VM was off says `PoweredOff`, though nobody chose that.
pub(super) fn check_power(state: &mut State) -> Flow {
    let settings = &state.spec.blueprint.settings;
    let wants_off = settings.desired_power_state == PowerState::PoweredOff;
    if settings.adopt_id.is_none() || !wants_off || state.is_off() {
        return DONE;
    }
    let message = "the VM is on, and adopting it with desiredPowerState PoweredOff would shut it down; \
                   set PoweredOn, or shut it down first";
    wait(Reason::AdoptionRefused, message)
}

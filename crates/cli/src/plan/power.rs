//! What applying a VirtualMachine does to its power.

use banlieue_api::change::{ChangeClass, PendingChange};
use banlieue_api::common::OnGuestShutdown;
use banlieue_api::common::PowerState::{self, PoweredOff, PoweredOn, Suspended};
use banlieue_api::names::annotation;
use banlieue_api::vm::VirtualMachine;
use kube::ResourceExt;

/// What a VM's machine last said.
pub struct Present {
    pub state: PowerState,
    /// Whether the VM has run, and is left off now that it has stopped.
    pub stays_off: bool,
    /// Nobody looks at a paused VM, so `state` may be out of date.
    pub is_paused: bool,
    pub restart: Option<String>,
}

fn change(current: impl ToString, desired: PowerState, message: &str) -> PendingChange {
    PendingChange {
        field: "power".into(),
        current: current.to_string(),
        desired: desired.to_string(),
        class: ChangeClass::InPlace,
        message: message.into(),
    }
}

/// No hypervisor is asked, so each state that the VM may be in is spoken of.
pub fn on_adoption(desired: PowerState) -> PendingChange {
    let message = match desired {
        PoweredOn => "it is started if it does not run",
        PoweredOff => {
            "if it is on, it stays on and says AdoptionRefused; stop it, or ask for PoweredOn"
        }
        Suspended => "it is suspended if it runs, and started first if it is off",
    };
    change("unknown", desired, message)
}

pub fn on_edit(vm: &VirtualMachine, present: &Present) -> Option<PendingChange> {
    let desired = vm.spec.desired_power_state;
    let restart = vm.annotations().get(annotation::RESTART);
    let restarts = restart.is_some() && restart != present.restart.as_ref();
    let stays_off = present.stays_off && vm.spec.on_guest_shutdown == OnGuestShutdown::Stay;
    let message = match (present.state, desired) {
        (PoweredOn, PoweredOn) if restarts => {
            let message = "the new restart annotation restarts it";
            return Some(PendingChange {
                class: ChangeClass::Restart,
                ..change(PoweredOn, desired, message)
            });
        }
        _ if present.is_paused => {
            return Some(change(
                "unknown",
                desired,
                "the end of the pause brings it to this state",
            ));
        }
        (state, _) if state == desired => return None,
        (PoweredOff, _) if stays_off && !restarts => return None,
        (PoweredOff, Suspended) => "it is started first",
        (Suspended, PoweredOff) => "it is resumed first, so that the guest can shut down",
        _ => "",
    };
    Some(change(present.state, desired, message))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn the_vm_is_compared_with_what_was_observed() {
        let foreseen = |state, stays_off, mut spec: Value, restart: &str| {
            spec["classRef"] = json!({"name": "small"});
            let metadata = json!({"annotations": {annotation::RESTART: restart}});
            let vm = from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
            let present = Present { state, stays_off, is_paused: false, restart: Some("1".into()) };
            on_edit(&vm, &present).map(|it| format!("{} {} {:?}", it.current, it.desired, it.class))
        };
        let stay = json!({"onGuestShutdown": "Stay"});
        let off = json!({"desiredPowerState": "PoweredOff"});
        let start = Some("PoweredOff PoweredOn InPlace".to_owned());
        assert_eq!(foreseen(PoweredOff, true, stay.clone(), "1"), None);
        assert_eq!(foreseen(PoweredOff, true, off.clone(), "2"), None);
        assert_eq!(foreseen(PoweredOff, true, stay.clone(), "2"), start);
        assert_eq!(foreseen(PoweredOff, true, json!({}), "1"), start);
        assert_eq!(foreseen(PoweredOn, true, off, "1").unwrap(), "PoweredOn PoweredOff InPlace");
        assert_eq!(foreseen(PoweredOn, true, stay, "2").unwrap(), "PoweredOn PoweredOn Restart");
    }
}

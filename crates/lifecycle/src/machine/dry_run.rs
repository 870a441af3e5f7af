//! What applying a spec would do to a VM's power, for `banlieue plan`. It takes the steps that a
//! reconcile would take, on a VM that obeys each of them.

use std::time::Duration;

use banlieue_api::change::{ChangeClass, PendingChange};
use banlieue_api::common::PowerState::{self, PoweredOff, PoweredOn, Suspended};
use banlieue_api::infrastructure::machine::MachineSettings;

use super::power::{PowerAttempts, PowerStep};
use super::restart;
use crate::{PowerAction, RunState};

/// What a VM's machine last said.
pub struct PowerReport {
    pub state: PowerState,
    /// As in the machine's record.
    pub has_run: bool,
    /// Nobody looks at a paused VM, so `state` may be out of date.
    pub is_paused: bool,
    /// Whether the restart annotation is given a new value.
    pub restarts: bool,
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
pub fn power_on_adoption(desired: PowerState) -> PendingChange {
    let message = match desired {
        PoweredOn => "it is started if it does not run",
        PoweredOff => {
            "if it is on, it stays on and says AdoptionRefused; stop it, or ask for PoweredOn"
        }
        Suspended => "it is suspended if it runs, and started first if it is off",
    };
    change("unknown", desired, message)
}

pub fn power_on_edit(wanted: &MachineSettings, seen: &PowerReport) -> Option<PendingChange> {
    let desired = wanted.desired_power_state;
    let due = restart::due(desired, seen.state == PoweredOff, seen.restarts);
    if due != desired && seen.state == PoweredOn {
        let change = change(seen.state, desired, "the new restart annotation restarts it");
        return Some(PendingChange { class: ChangeClass::Restart, ..change });
    }
    if seen.is_paused {
        return Some(change("unknown", desired, "the end of the pause brings it to this state"));
    }
    if seen.state == PoweredOff && seen.has_run && restart::may_stay_off(wanted, due, seen.restarts)
    {
        return None;
    }
    let message = match (seen.state, &actions(seen.state, desired)[..]) {
        (_, []) => return None,
        (_, [_]) => "",
        (PoweredOff, _) => "it is started first",
        _ => "it is resumed first, so that the guest can shut down",
    };
    Some(change(seen.state, desired, message))
}

fn actions(from: PowerState, to: PowerState) -> Vec<PowerAction> {
    let mut state = match from {
        PoweredOn => RunState::Running,
        PoweredOff => RunState::Off,
        Suspended => RunState::Suspended,
    };
    let mut actions = Vec::new();
    while let PowerStep::Act(action) =
        PowerAttempts::default().next(to, &state, Duration::ZERO, Duration::ZERO)
    {
        state = match action {
            PowerAction::Run => RunState::Running,
            PowerAction::Suspend => RunState::Suspended,
            _ => RunState::Off,
        };
        actions.push(action);
    }
    actions
}

#[cfg(test)]
mod tests {
    use banlieue_api::common::OnGuestShutdown::{Restart, Stay};

    use super::*;

    #[test]
    fn the_vm_is_compared_with_what_was_observed() {
        let planned = |state, desired_power_state, on_guest_shutdown, restarts| {
            let wanted =
                MachineSettings { desired_power_state, on_guest_shutdown, ..Default::default() };
            let seen = PowerReport { state, has_run: true, is_paused: false, restarts };
            power_on_edit(&wanted, &seen).map(|it| (it.class, !it.message.is_empty()))
        };
        let one_step = Some((ChangeClass::InPlace, false));
        assert_eq!(planned(PoweredOff, PoweredOn, Stay, false), None);
        assert_eq!(planned(PoweredOff, PoweredOff, Restart, true), None);
        assert_eq!(planned(PoweredOff, PoweredOn, Stay, true), one_step);
        assert_eq!(planned(PoweredOff, PoweredOn, Restart, false), one_step);
        assert_eq!(planned(PoweredOn, PoweredOff, Restart, false), one_step);
        assert_eq!(planned(Suspended, PoweredOff, Stay, false), Some((ChangeClass::InPlace, true)));
        assert_eq!(planned(PoweredOn, PoweredOn, Stay, true), Some((ChangeClass::Restart, true)));
    }
}

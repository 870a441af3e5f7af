//! Turns what a pass found into the VirtualMachine's status.

use banlieue_api::change::{ChangeClass, HardwareStatus, PendingChange};
use banlieue_api::common::Target;
use banlieue_api::condition::ConditionType::UserDataRemoved;
use banlieue_api::condition::ConditionType::{
    AddressesHeld, Firewalled, GuestReady, HighlyAvailable, InfrastructureReady, Migrating,
    PlacementValid, Ready, RestartRequired, Scheduled, Synced,
};
use banlieue_api::condition::{Condition, Conditions, Problem, Reason, Status};
use banlieue_api::moving::MovePhase;
use banlieue_api::pin::{Move, Pin, Placement};
use banlieue_api::vm::{self, ResolvedClass, VirtualMachine, VirtualMachineStatus};
use banlieue_runtime::Error;
use kube::runtime::reflector::ObjectRef;

use super::Pass;
use super::revise::Review;
use crate::claims;
use crate::machines::MachineView;

#[derive(Default)]
pub struct Findings {
    pub pin: Option<Pin>,
    pub machine: Option<MachineView>,
    /// What ended the pass early.
    pub blocker: Option<Problem>,
    pub review: Review,
    /// `None` if the claims were not looked at.
    pub address_loss: Option<Option<Problem>>,
}

impl Pass<'_> {
    pub(super) async fn report(self) -> Result<(), Error> {
        let Self { context, namespace, name, mut vm, findings } = self;
        let old = vm.status.take().unwrap_or_default();
        let mut new = compose(old.clone(), &findings);
        let kind = findings
            .pin
            .as_ref()
            .and_then(|pin| context.machines.kind(&pin.placement.backend).ok());
        new.infrastructure_ref = kind.map(|kind| kind.reference(&namespace, &name));
        if let (Some(hardware), Some(Pin { class: pinned, .. })) =
            (&mut new.hardware, &findings.pin)
        {
            let class = context.classes.get(&ObjectRef::new(&pinned.name));
            hardware.class_outdated = class.is_some_and(|class| class.spec != pinned.spec);
        }
        findings
            .address_loss
            .as_ref()
            .inspect(|loss| claims::note_loss(&mut new.conditions, loss.as_ref()));
        new.observed_generation = vm.metadata.generation;
        new.conditions.stamp(vm.metadata.generation);
        if new == old {
            return Ok(());
        }
        let conditions = new.conditions.clone();
        vm.status = Some(new);
        let role = &context.role;
        let api = role.api::<VirtualMachine>(&namespace);
        let Some(written) = role.replace_status(&api, &vm).await? else { return Ok(()) };
        context.vm_waker.wrote(&vm, &written);

        let first = if findings.pin.is_some() {
            &[
                Scheduled,
                Ready,
                PlacementValid,
                Synced,
                RestartRequired,
                Migrating,
                AddressesHeld,
                HighlyAvailable,
                Firewalled,
            ][..]
        } else {
            &[Scheduled]
        };
        role.events.transitions(&vm, &old.conditions, &conditions, first).await;
        Ok(())
    }
}

fn compose(mut status: VirtualMachineStatus, findings: &Findings) -> VirtualMachineStatus {
    let conditions = &mut status.conditions;
    let blocker = findings.blocker.as_ref();
    let pause = blocker.filter(|blocker| blocker.reason == Reason::Paused);
    conditions.set_paused(pause.map(|pause| &*pause.message));
    match (&findings.pin, blocker) {
        (Some(Pin { placement, moving, .. }), _) => {
            let message = format!(
                "placed in failure domain {} of Provider {}",
                placement.failure_domain, placement.provider
            );
            conditions.affirm(Scheduled, Reason::Scheduled, &message);
            if pause.is_none() {
                judge_placement(conditions, findings, moving.as_ref());
            }
        }
        (None, Some(blocker)) => {
            conditions.deny(Scheduled, blocker);
            conditions.remove(PlacementValid);
        }
        (None, None) => {}
    }

    let machine = findings.machine.as_ref();
    let of_machine = |kind| machine.and_then(|machine| machine.status.conditions.get(kind));
    // A machine that has yet to look at its latest spec may still say Ready.
    let is_current = |ready: &&Condition| {
        ready.status != Status::True
            || ready.observed_generation == machine.and_then(|machine| machine.meta.generation)
    };
    let machine_ready = of_machine(Ready).filter(is_current);
    match machine_ready {
        Some(ready) => conditions.mirror(InfrastructureReady, Some(ready)),
        None => conditions
            .deny(InfrastructureReady, &Problem::new(Reason::Pending, "waiting for the provider")),
    }
    for kind in [GuestReady, RestartRequired, HighlyAvailable, Firewalled, UserDataRemoved] {
        conditions.mirror(kind, of_machine(kind));
    }
    if pause.is_none() {
        let is_behind = machine.is_some_and(|machine| !machine.is_current());
        judge_synced(conditions, &findings.review.not_applied, of_machine(Synced), is_behind);
    }

    let is_failing = |ready: &Condition| {
        ready.status != Status::True && ready.reason != Reason::Deleting.as_str()
    };
    let awaits_removal =
        |blocker: &Problem| matches!(blocker.reason, Reason::Deleting | Reason::Scheduling);
    match (blocker, machine_ready) {
        // The machine knows why its deletion is held up.
        (Some(blocker), Some(ready)) if awaits_removal(blocker) && is_failing(ready) => {
            conditions.deny(
                Ready,
                &Problem::new(blocker.reason, format!("{blocker}: {}", ready.message)),
            );
        }
        (Some(blocker), _) => conditions.deny(Ready, blocker),
        (None, Some(ready)) => conditions.mirror(Ready, Some(ready)),
        (None, None) => {
            conditions.deny(Ready, &Problem::new(Reason::Pending, "waiting for the provider"))
        }
    }

    status.scheduled = findings.pin.as_ref().map(|pin| scheduled(&pin.placement));
    if let Some(machine) = machine.filter(|machine| !machine.status.conditions.is_empty()) {
        status.addresses.clone_from(&machine.status.addresses);
        status.observed_power_state = machine.status.observed_power_state;
        status.restarted.clone_from(&machine.status.restarted);
        status.unclaimed_snapshots.clone_from(&machine.status.unclaimed_snapshots);
        status.initialization = machine.status.initialization.clone().or(status.initialization);
        status.pending_changes = findings
            .pin
            .iter()
            .filter_map(pending_move)
            .chain(machine.status.pending_changes.clone())
            .collect();
        let overridden =
            findings.pin.as_ref().map(|pin| pin.class.overridden()).unwrap_or_default();
        let sizes = machine.status.hardware.clone();
        status.hardware =
            sizes.map(|sizes| HardwareStatus { sizes, overridden, class_outdated: false });
    }
    status
}

fn pending_move(pin: &Pin) -> Option<PendingChange> {
    Some(PendingChange {
        field: "failureDomain".into(),
        current: pin.placement.failure_domain.clone(),
        desired: pin.moving.as_ref()?.to.failure_domain.clone(),
        class: ChangeClass::Migrate,
        message: "the condition Migrating says how far the move is".into(),
    })
}

fn judge_placement(conditions: &mut Conditions, findings: &Findings, moving: Option<&Move>) {
    let Review { misplacement, standstill, .. } = &findings.review;
    let with_standstill = |problem: &Problem| match standstill {
        Some(standstill) => Problem::new(problem.reason, format!("{problem}; {standstill}")),
        None => problem.clone(),
    };
    conditions.judge(PlacementValid, misplacement.as_ref().map(with_standstill).as_ref());

    let report = moving.and_then(|moving| findings.machine.as_ref()?.status.move_of(&moving.id));
    match (moving, report, standstill) {
        (_, Some(report), _) if report.phase == MovePhase::AwaitingRestart => {
            conditions.deny(Migrating, &Problem::new(Reason::MoveNeedsRestart, &report.message))
        }
        (Some(Move { to, .. }), report, _) => {
            let progress = report.map_or("waiting for the provider", |report| &report.message);
            conditions.affirm(
                Migrating,
                Reason::Moving,
                &format!("moving to {}: {progress}", to.failure_domain),
            )
        }
        (None, _, Some(standstill)) => conditions.deny(Migrating, standstill),
        (None, _, None) => conditions.remove(Migrating),
    }
}

fn judge_synced(
    conditions: &mut Conditions,
    own: &[Problem],
    of_machine: Option<&Condition>,
    is_behind: bool,
) {
    let Some(first) = own.first() else {
        return match of_machine {
            Some(_) if is_behind => conditions.set(
                Synced,
                Status::Unknown,
                Reason::Pending.as_str(),
                "waiting for the provider",
            ),
            _ => conditions.mirror(Synced, of_machine),
        };
    };
    let from_machine =
        of_machine.filter(|synced| synced.status == Status::False).map(|synced| &*synced.message);
    let messages: Vec<_> =
        own.iter().map(|problem| &*problem.message).chain(from_machine).collect();
    conditions.deny(Synced, &Problem::new(first.reason, messages.join(". ")));
}

fn scheduled(placement: &Placement) -> vm::Scheduled {
    let resolved = |class: &String, target: &Target| ResolvedClass {
        class_name: class.clone(),
        backend_id: target.values().cloned().collect::<Vec<_>>().join("/"),
    };
    vm::Scheduled {
        provider_name: placement.provider.clone(),
        provider_class: placement.provider_class.clone(),
        failure_domain: placement.failure_domain.clone(),
        resolved_storage: placement
            .storage
            .iter()
            .map(|(class, target)| resolved(class, target))
            .collect(),
        resolved_networks: placement
            .networks
            .iter()
            .map(|(class, network)| resolved(class, &network.target))
            .collect(),
        scheduled_at: Some(placement.scheduled_at.clone()),
    }
}

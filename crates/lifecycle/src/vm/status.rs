//! The VirtualMachine's status. A restore drops it, so no decision may depend on it for safety.

use banlieue_api::binding::{Binding, Placement};
use banlieue_api::change::{ChangeClass, HardwareStatus, PendingChange};
use banlieue_api::common::Target;
use banlieue_api::condition::ConditionType::{
    AddressesHeld, Firewalled, GuestReady, HighlyAvailable, InfrastructureReady, Migrating,
    PlacementValid, Ready, RestartRequired, Scheduled, Synced, UserDataRemoved,
};
use banlieue_api::condition::{Conditions, Problem, Reason, Status};
use banlieue_api::infrastructure::machine::MachineState;
use banlieue_api::moving::MovePhase;
use banlieue_api::vm::{self, ResolvedClass, VirtualMachineStatus};

use super::decision::{AddressCheck, Findings, MigrationBlocked, Outcome};
use super::machine_view::MachineView;
use super::observation::Observation;

const WAITING_FOR_PROVIDER: &str = "waiting for the provider";

impl Outcome {
    /// Why the VM is not Ready, whatever its machine says.
    pub(super) fn problem(&self) -> Option<Problem> {
        match self {
            Self::Blocked(problem) | Self::AwaitingProvider(problem) => Some(problem.clone()),
            Self::Paused => Some(Problem::new(
                Reason::Paused,
                "nothing is done, deletion included, until the VirtualMachine is resumed",
            )),
            Self::Converged | Self::Outdated | Self::Released => None,
        }
    }
}

/// `seen` must hold the record and the machine as the actions have left them.
pub fn status(
    seen: &Observation<'_>,
    outcome: &Outcome,
    findings: &Findings,
) -> VirtualMachineStatus {
    let mut status = seen.vm.status.clone().unwrap_or_default();
    let binding = seen.record.binding.as_ref();
    let machine = seen.machine.as_ref().filter(|_| !findings.is_machine_foreign);
    let problem = outcome.problem();
    // A paused VM has not been checked, so what was last found about it stands.
    let is_paused = *outcome == Outcome::Paused;
    status.conditions.set_paused(problem.as_ref().filter(|_| is_paused).map(|it| &*it.message));

    if let Some(binding) = binding {
        let Placement { failure_domain, provider, .. } = &binding.placement;
        let message = format!("placed in failure domain {failure_domain} of Provider {provider}");
        status.conditions.set_true(Scheduled, Reason::Scheduled, &message);
        if !is_paused {
            status.conditions.set_from(PlacementValid, findings.explained_misplacement().as_ref());
            set_migrating(&mut status, binding, machine, findings.migration_blocked.as_ref());
        }
    } else if let Some(problem) = &problem {
        status.conditions.set_false(Scheduled, problem);
        status.conditions.remove(PlacementValid);
    }
    set_ready(&mut status, machine, outcome);
    if *outcome == Outcome::Converged
        && !status.conditions.is(Ready, Status::True)
        && let Some(problem) = binding.and_then(|binding| {
            super::fence::problem(seen, binding, findings.migration_blocked.as_ref())
        })
    {
        status.conditions.set_false(Ready, &problem);
    }
    for kind in [GuestReady, RestartRequired, HighlyAvailable, Firewalled, UserDataRemoved] {
        status.conditions.mirror(kind, machine.and_then(|it| it.status.conditions.get(kind)));
    }
    if !is_paused {
        set_synced(&mut status.conditions, &findings.not_applied, machine);
    }
    match &findings.addresses {
        AddressCheck::Skipped => {}
        AddressCheck::Held => status.conditions.remove(AddressesHeld),
        AddressCheck::Lost(problem) => status.conditions.set_false(AddressesHeld, problem),
    }

    if let Some(machine) = machine.filter(|machine| !machine.status.conditions.is_empty()) {
        copy_from_machine(&mut status, machine, binding);
    }
    if let Some((hardware, binding)) = status.hardware.as_mut().zip(binding) {
        let class = seen.catalog.class(&binding.class.name);
        hardware.class_outdated = class.is_some_and(|class| class.spec != binding.class.spec);
    }
    let kind = binding.and_then(|binding| seen.catalog.kind(&binding.placement.backend).ok());
    status.infrastructure_ref = kind.map(|kind| (kind.reference)(&seen.namespace, &seen.name));
    status.scheduled = binding.map(|binding| scheduled(&binding.placement));
    status.observed_generation = seen.vm.metadata.generation;
    status.conditions.stamp(status.observed_generation);
    status
}

fn set_ready(status: &mut VirtualMachineStatus, machine: Option<&MachineView>, outcome: &Outcome) {
    // A machine that has yet to look at its latest spec may still say Ready.
    let of_machine = machine.and_then(|machine| {
        let ready = machine.status.conditions.get(Ready)?;
        let is_current = ready.observed_generation == machine.meta.generation;
        (ready.status != Status::True || is_current).then_some((ready, machine.status.state))
    });
    let conditions = &mut status.conditions;
    let waiting = Problem::new(Reason::Pending, WAITING_FOR_PROVIDER);
    match of_machine {
        Some((ready, _)) => conditions.mirror(InfrastructureReady, Some(ready)),
        None => conditions.set_false(InfrastructureReady, &waiting),
    }

    status.machine_state = None;
    match (outcome, of_machine) {
        // The machine knows why its provider is held up.
        (Outcome::AwaitingProvider(problem), Some((ready, state)))
            if ready.status != Status::True && state != Some(MachineState::Deleting) =>
        {
            let message = format!("{problem}: {}", ready.message);
            conditions.set_false(Ready, &Problem::new(problem.reason, message));
        }
        (Outcome::Converged, Some((ready, state))) => {
            conditions.mirror(Ready, Some(ready));
            status.machine_state = state;
        }
        _ => conditions.set_false(Ready, &outcome.problem().unwrap_or(waiting)),
    }
}

fn set_migrating(
    status: &mut VirtualMachineStatus,
    binding: &Binding,
    machine: Option<&MachineView>,
    blocked: Option<&MigrationBlocked>,
) {
    let conditions = &mut status.conditions;
    if let Some(migration) = &binding.cold_migration {
        status.migration_stuck = false;
        let message = format!("VirtualMachineMigration {} says how far it is", migration.name);
        return conditions.set_true(Migrating, Reason::Migrating, &message);
    }
    let Some(migration) = &binding.moving else {
        status.migration_stuck =
            blocked.is_some_and(|it| !matches!(it, MigrationBlocked::Waiting(_)));
        return match blocked {
            Some(blocked) => conditions.set_false(Migrating, &blocked.problem()),
            None => conditions.remove(Migrating),
        };
    };
    let report = machine.and_then(|machine| machine.status.move_of(&migration.id));
    let progress = report.map_or(WAITING_FOR_PROVIDER, |report| &report.message);
    status.migration_stuck =
        report.is_some_and(|report| report.phase == MovePhase::AwaitingRestart);
    if status.migration_stuck {
        conditions.set_false(Migrating, &Problem::new(Reason::MoveNeedsRestart, progress));
    } else {
        let verb = if migration.fails_over { "failing over" } else { "migrating" };
        let message = format!("{verb} to {}: {progress}", migration.to.failure_domain);
        conditions.set_true(Migrating, Reason::Moving, &message);
    }
}

fn set_synced(conditions: &mut Conditions, own: &[Problem], machine: Option<&MachineView>) {
    let of_machine = machine.and_then(|machine| machine.status.conditions.get(Synced));
    if let Some(first) = own.first() {
        let failing = of_machine.filter(|synced| synced.status == Status::False);
        let messages =
            own.iter().map(|problem| &*problem.message).chain(failing.map(|it| &*it.message));
        conditions
            .set_false(Synced, &Problem::new(first.reason, Vec::from_iter(messages).join(". ")));
    } else if of_machine.is_some() && machine.is_some_and(|machine| !machine.is_current()) {
        conditions.set(Synced, Status::Unknown, Reason::Pending.as_str(), WAITING_FOR_PROVIDER);
    } else {
        conditions.mirror(Synced, of_machine);
    }
}

fn copy_from_machine(
    status: &mut VirtualMachineStatus,
    machine: &MachineView,
    binding: Option<&Binding>,
) {
    let reported = &machine.status;
    status.addresses.clone_from(&reported.addresses);
    status.claim_id.clone_from(&reported.claim_id);
    status.observed_power_state = reported.observed_power_state;
    status.restarted.clone_from(&reported.restarted);
    status.unclaimed_snapshots.clone_from(&reported.unclaimed_snapshots);
    status.initialization = reported.initialization.clone().or(status.initialization.take());
    let migration = binding.and_then(pending_migration);
    status.pending_changes =
        migration.into_iter().chain(reported.pending_changes.clone()).collect();
    status.hardware = reported.hardware.clone().map(|sizes| HardwareStatus {
        sizes,
        overridden: binding.map(|binding| binding.class.overridden()).unwrap_or_default(),
        class_outdated: false,
    });
}

fn pending_migration(binding: &Binding) -> Option<PendingChange> {
    Some(PendingChange {
        field: "failureDomain".into(),
        current: binding.placement.failure_domain.clone(),
        desired: binding.moving.as_ref()?.to.failure_domain.clone(),
        class: ChangeClass::Migrate,
        message: "the condition Migrating says how far the migration is".into(),
    })
}

fn scheduled(placement: &Placement) -> vm::Scheduled {
    let resolved = |class: &String, target: &Target| ResolvedClass {
        class_name: class.clone(),
        backend_id: target.values().cloned().collect::<Vec<_>>().join("/"),
    };
    let storage = placement.storage.iter().map(|(class, target)| resolved(class, target));
    let networks = placement.networks.iter().map(|(class, it)| resolved(class, &it.target));
    vm::Scheduled {
        provider_name: placement.provider.clone(),
        provider_namespace: placement.provider_namespace.clone(),
        provider_class: placement.provider_class.clone(),
        failure_domain: placement.failure_domain.clone(),
        resolved_storage: storage.collect(),
        resolved_networks: networks.collect(),
        scheduled_at: Some(placement.scheduled_at.clone()),
    }
}

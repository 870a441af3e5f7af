//! Turns what a reconcile has seen into the machine's status.

use banlieue_api::change::{DiskSize, Sizes};
use banlieue_api::common::{Address, AddressKind, Initialization, PowerState};
use banlieue_api::condition::ConditionType::{
    BootstrapDataReady, Firewalled, GuestReady, HighlyAvailable, Ready, RestartRequired, Synced,
    UserDataRemoved,
};
use banlieue_api::condition::{Conditions, Problem, Reason, Status, clip};
use banlieue_api::infrastructure::machine::{MachineState, MachineStatus};
use banlieue_api::names::{annotation, marker};
use banlieue_api::provider::figure;

use super::lookup::Lookup;
use super::{State, addresses, restart, user_data};
use crate::{
    Customization, Edit, GuestKeys, ObservedVm, RunState, UserDataState, origin, undeliverable,
};

pub struct Report {
    pub status: MachineStatus,
    pub shown: Shown,
}

/// What the status now says about the VM.
pub enum Shown {
    /// `needs_polling` if a change is awaited that the backend will not announce.
    Vm {
        needs_polling: bool,
    },
    NoVm,
    /// What it said before, since nothing newer is known.
    Unchanged,
}

/// `problem` is why the machine is not ready.
pub fn report(state: &State, problem: Option<&Problem>) -> Report {
    let mut status = state.status.clone();
    let has_existed = state.record.provider_id.is_some();
    let shown = match &state.lookup {
        Lookup::Found(vm) if has_existed => describe(state, vm, &mut status),
        Lookup::Found(_) | Lookup::Absent { .. } => {
            let MachineStatus { mut conditions, initialization, .. } = status;
            let about_vm =
                [GuestReady, Synced, RestartRequired, HighlyAvailable, Firewalled, UserDataRemoved];
            about_vm.into_iter().for_each(|kind| conditions.remove(kind));
            status = MachineStatus { conditions, initialization, ..MachineStatus::default() };
            Shown::NoVm
        }
        Lookup::Unknown | Lookup::InFlight(_) | Lookup::Ambiguous(_) => Shown::Unchanged,
    };
    status.baseline = state.findings.baseline.clone().unwrap_or_default();
    status.last_move.clone_from(&state.findings.last_migration);
    status.migration.clone_from(&state.findings.copy);
    status.earlier_id.clone_from(&state.findings.earlier_id);
    status.found_on.clone_from(&state.findings.found_on);

    let summary = problem.map_or(MachineState::Ready, |problem| problem.reason.into());
    let conditions = &mut status.conditions;
    let pause = problem.filter(|_| summary == MachineState::Paused).map(|it| &*it.message);
    if state.spec.is_of_cluster_api {
        conditions.state_paused(pause);
        describe_bootstrap_data(state, conditions);
    } else {
        conditions.set_paused(pause);
    }
    // In these states nothing is known about the VM, which is not the same as its being down.
    let is_unknown = matches!(
        summary,
        MachineState::BackendUnreachable | MachineState::Paused | MachineState::Unobserved
    );
    match problem {
        Some(problem) if has_existed && is_unknown => {
            conditions.set(Ready, Status::Unknown, problem.reason.as_str(), &problem.message);
        }
        Some(problem) => conditions.set_false(Ready, problem),
        None => {
            let message = status.observed_power_state.map(|power| format!("the VM is {power}"));
            conditions.set_true(Ready, Reason::Reconciled, &message.unwrap_or_default());
        }
    }
    conditions.stamp(state.spec.generation);
    status.observed_generation = state.spec.generation;
    status.state = Some(summary);
    Report { status, shown }
}

fn describe_bootstrap_data(state: &State, conditions: &mut Conditions) {
    if !state.spec.has_bootstrap_data {
        let message = "the VM was created before a Machine owned it, and has no bootstrap data; delete this, and apply it with the label cluster.x-k8s.io/cluster-name";
        conditions.set_false(BootstrapDataReady, &Problem::new(Reason::NotApplied, message));
    } else if state.record.provider_id.is_some() {
        conditions.set_true(BootstrapDataReady, Reason::BootstrapDataDelivered, "");
    } else {
        conditions.set_true(BootstrapDataReady, Reason::Reconciled, "");
    }
}

fn describe(state: &State, vm: &ObservedVm, status: &mut MachineStatus) -> Shown {
    status.initialization = Some(Initialization { provisioned: Some(true) });
    status.failure_domain = Some(vm.failure_domain.clone());
    status.tpm_attached = state.spec.blueprint.settings.tpm_enabled.then_some(vm.hardware.tpm);
    status.hot_plug = vm.hardware.hot_plug.clone();
    status.host_devices.clone_from(&vm.hardware.host_devices);
    status.guest_installed |= vm.guest.has_marker;
    status.claim_id.clone_from(&vm.mark.state.claim);
    status.unclaimed_snapshots.clone_from(&state.findings.unclaimed_snapshots);

    let by_interface = addresses::by_interface(&state.spec.blueprint, &vm.guest);
    match vm.state {
        RunState::Running => {
            status.observed_power_state = Some(PowerState::PoweredOn);
            status.restarted = state.record.restarted.as_ref().map(|it| clip(it, 1024).into());
            status.addresses = Vec::from_iter(by_interface.iter().flatten().map(|address| {
                Address { kind: AddressKind::InternalIP, address: address.to_string() }
            }));
        }
        RunState::Off | RunState::Crashed => {
            status.observed_power_state = Some(PowerState::PoweredOff);
            status.addresses.clear();
        }
        // A guest that stands still keeps its addresses.
        RunState::Suspended | RunState::Stalled(_) => {
            status.observed_power_state = Some(PowerState::Suspended);
        }
        RunState::Busy(_) => {}
    }

    let nics = &state.spec.blueprint.nics;
    let is_running = vm.state == RunState::Running;
    let is_installing = user_data::is_installing(state, vm);
    if state.is_in_rescue() {
        let message = "the VM boots from its rescue image; remove spec.rescue to boot it as before";
        status.conditions.set_false(GuestReady, &Problem::new(Reason::InRescue, message));
    } else if is_installing {
        let message = match &vm.guest.marker_refusal {
            Some(cause) => format!(
                "{} cannot be read ({}); allow guest-file-open, guest-file-read and guest-file-close in the guest's agent, or use the readySignal Agent",
                marker::FILE,
                clip(cause, 256)
            ),
            None => format!(
                "the guest has not said that it is {}; the image's readySignal is Marker",
                marker::VALUE
            ),
        };
        status.conditions.set_false(GuestReady, &Problem::new(Reason::GuestNotAnnounced, message));
    } else if let Some(customization) = vm.guest.customization.as_ref().filter(|_| is_running) {
        let problem = match customization {
            Customization::Running => {
                Problem::new(Reason::GuestNotAnnounced, "Sysprep has yet to finish")
            }
            Customization::Failed(cause) => Problem::new(
                Reason::CustomizationFailed,
                format!(
                    "Sysprep has failed ({}); fix the answer file, and create the VM again",
                    clip(cause, 256)
                ),
            ),
        };
        status.conditions.set_false(GuestReady, &problem);
    } else if is_running
        && vm.guest.agent_answers
        && (!status.addresses.is_empty() || nics.iter().all(|nic| nic.ipam.has_no_address()))
    {
        status.conditions.set_true(GuestReady, Reason::GuestAnnounced, "");
    } else {
        let message = "the guest agent does not answer, or reports no address";
        status.conditions.set_false(GuestReady, &Problem::new(Reason::GuestNotAnnounced, message));
    }
    user_data::describe(state, vm, &mut status.conditions);
    describe_changes(state, vm, status);

    let lacks_address = nics
        .iter()
        .zip(&by_interface)
        .any(|(nic, seen)| seen.is_empty() && !nic.ipam.has_no_address());
    let awaits_guest = lacks_address
        || (is_running && !vm.guest.agent_answers && status.addresses.is_empty())
        || (user_data::is_exposed(state, vm) && !vm.guest.has_read_user_data);
    // No backend announces the marker, or the end of Sysprep.
    let awaits_unannounced = is_installing
        || vm.guest.customization == Some(Customization::Running)
        || (awaits_guest && !state.environment.announces_everything);
    // An agent that was too busy to list its keys does not say when it is free again.
    let awaits_keys = vm.guest.agent_answers
        && state.spec.blueprint.settings.ssh_keys.is_some()
        && vm.hardware.ssh_keys == GuestKeys::Unseen;
    Shown::Vm {
        needs_polling: vm.is_unannounced || (is_running && (awaits_unannounced || awaits_keys)),
    }
}

fn describe_changes(state: &State, vm: &ObservedVm, status: &mut MachineStatus) {
    let plan = state.plan();
    let hardware = &vm.hardware;
    let disks = hardware.disks.iter().filter_map(|disk| {
        Some(DiskSize { name: disk.name.clone(), size_gib: figure(disk.bytes? >> 30) })
    });
    status.hardware = Some(Sizes {
        cpus: figure(hardware.cpus.into()),
        memory_mib: figure(hardware.memory_mib),
        disks: disks.collect(),
    });
    status.pending_changes = state.pending_changes(&plan);
    let conditions = &mut status.conditions;

    let fields = restart::awaiting(state, &plan).join(", ");
    if fields.is_empty() {
        conditions.set_false(RestartRequired, &Problem::new(Reason::Reconciled, ""));
    } else {
        let remark = match restart::has_restarted_automatically(state) {
            true => ", which the automatic restart left undone (see the machine's Events)",
            false => "",
        };
        let message = match state.is_rescue_changing() {
            true => format!(
                "for {fields}; it restarts by itself, and banlieue restart --force spares the wait for the guest"
            ),
            false => format!(
                "for {fields}{remark}; give the annotation {} a new value",
                annotation::RESTART
            ),
        };
        conditions.set_true(RestartRequired, Reason::ChangesPending, &message);
    }

    let changes = plan.changes.iter().zip(&status.pending_changes).map(|(change, pending)| {
        (change.setting.edit(), format!("{}: {}", change.phrase(), pending.message))
    });
    let unsaved = "its definition is not on the shared storage yet";
    let availability =
        hardware.high_availability.clone().map(|verdict| match hardware.needs_saving {
            true => verdict.and(Err(Problem::new(Reason::ChangesPending, unsaved))),
            false => verdict,
        });
    let safeguards = [
        (HighlyAvailable, Edit::HighAvailability, &availability),
        (Firewalled, Edit::Firewall, &hardware.firewall),
    ];
    for (kind, edit, verdict) in safeguards {
        match (verdict, changes.clone().find(|(pending, _)| *pending == Some(&edit))) {
            (None, _) => conditions.remove(kind),
            (Some(_), Some((_, note))) => {
                conditions.set_false(kind, &Problem::new(Reason::ChangesPending, note));
            }
            (Some(Ok(remark)), None) => conditions.set_true(kind, Reason::Reconciled, remark),
            (Some(Err(problem)), None) => conditions.set_false(kind, problem),
        }
    }

    let obstacles = state.volumes.obstacles.iter().map(Problem::to_string);
    let notes = changes.map(|(_, note)| note).chain(obstacles).chain(without_effect(state, vm));
    let notes = Vec::from_iter(notes);
    let reason = if plan.changes.is_empty() { Reason::NotApplied } else { Reason::ChangesPending };
    let problem = (!notes.is_empty()).then(|| Problem::new(reason, notes.join(". ")));
    conditions.set_from(Synced, problem.as_ref());
}

/// What the spec asks for and no edit can bring about, one sentence each.
fn without_effect(state: &State, vm: &ObservedVm) -> Vec<String> {
    let blueprint = &state.spec.blueprint;
    let settings = &blueprint.settings;
    let mut notes = Vec::new();
    if settings.adopt_id.is_none() && vm.mark.origin != origin(&state.spec.identity, blueprint) {
        notes.push("the image, user data or static addresses are not those that the VM was created with, and a guest is given them only then".into());
    }
    notes.extend_from_slice(&state.spec.without_effect);
    let mut domains = state.environment.provider.iter().flat_map(|it| it.failure_domains());
    let domain = domains.find(|domain| domain.name == vm.failure_domain);
    if let Some((wanted, domain)) = settings.architecture.zip(domain)
        && !domain.attributes.architectures.is_empty()
        && !domain.attributes.architectures.contains(&wanted)
    {
        let place = &vm.failure_domain;
        notes.push(format!(
            "architecture {wanted} has no effect, since {place} runs no such guests"
        ));
    }
    if settings.retain_user_data && vm.mark.state.user_data == Some(UserDataState::Removed) {
        notes.push("the user data is not retained, since it had been removed already".into());
    }
    let is_seen = |wanted: &str| vm.guest.addresses.iter().any(|(_, it)| wanted.parse() == Ok(*it));
    notes.extend(undeliverable(blueprint, is_seen));
    notes
}

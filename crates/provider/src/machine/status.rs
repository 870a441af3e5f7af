//! Turns what a pass saw into the machine's status.

use std::net::IpAddr;

use banlieue_api::blueprint::Machine;
use banlieue_api::change::{DiskSize, Sizes};
use banlieue_api::common::{Address, AddressKind, Initialization, PowerState, ReadySignal};
use banlieue_api::condition::ConditionType::{
    BootstrapDataReady, Firewalled, GuestReady, HighlyAvailable, Ready, RestartRequired, Synced,
    UserDataRemoved,
};
use banlieue_api::condition::{Conditions, Problem, Reason, Status, clip};
use banlieue_api::infrastructure::machine::MachineStatus;
use banlieue_api::names::{annotation, marker};
use banlieue_api::ownership::is_of_cluster_api;
use banlieue_api::provider::figure;
use banlieue_runtime::Error;
use kube::{Resource, ResourceExt};

use super::{Pass, addresses};
use crate::{Backend, Edit, RunState, UserDataState, Vm};

/// With these, nothing is known about the VM, which is not the same as its being down.
const BLIND: [Reason; 8] = [
    Reason::RecordInvalid,
    Reason::ConnectFailed,
    Reason::Unauthorized,
    Reason::SecretMissing,
    Reason::SecretInvalid,
    Reason::ProviderNotFound,
    Reason::ProviderClassNotFound,
    Reason::Paused,
];

impl<B: Backend> Pass<'_, B> {
    pub(super) async fn report(&mut self, problem: Option<&Problem>) -> Result<(), Error> {
        let old = self.machine.report();
        let (mut status, mut details) = old.clone();
        let has_existed = self.machine.settings().provider_id.is_some();
        match &self.seen {
            Some(Some(vm)) if has_existed => {
                self.describe(vm, &mut status);
                details = vm.details.clone();
            }
            Some(_) => {
                let MachineStatus { mut conditions, initialization, .. } = status;
                for kind in [
                    GuestReady,
                    Synced,
                    RestartRequired,
                    HighlyAvailable,
                    Firewalled,
                    UserDataRemoved,
                ] {
                    conditions.remove(kind);
                }
                status = MachineStatus { conditions, initialization, ..MachineStatus::default() };
                details = Default::default();
                self.context.sweep.set_changing(&self.identity.name, false);
            }
            None => {}
        }

        status.baseline = self.baseline.clone().unwrap_or_default();
        (status.last_move, status.earlier_id) = (self.last_move.clone(), self.earlier_id.clone());

        status.found_on = self.found_on.clone();
        let conditions = &mut status.conditions;
        let pause =
            problem.filter(|problem| problem.reason == Reason::Paused).map(|pause| &*pause.message);
        if is_of_cluster_api(&self.machine) {
            conditions.state_paused(pause);
            self.judge_bootstrap(conditions);
        } else {
            conditions.set_paused(pause);
        }

        match problem {
            Some(problem) if has_existed && BLIND.contains(&problem.reason) => {
                conditions.set(Ready, Status::Unknown, problem.reason.as_str(), &problem.message);
            }
            Some(problem) => conditions.deny(Ready, problem),
            None => {
                let state = status.observed_power_state;
                let message = state.map(|state| format!("the VM is {state}")).unwrap_or_default();
                conditions.affirm(Ready, Reason::Reconciled, &message);
            }
        }
        status.state = Some(problem.map_or(Reason::Reconciled, |problem| problem.reason).into());
        status.observed_generation = self.machine.meta().generation;
        status.conditions.stamp(status.observed_generation);
        if (&status, &details) == (&old.0, &old.1) {
            return Ok(());
        }

        let (role, conditions) = (&self.context.role, status.conditions.clone());
        self.machine.set_report(status, details);
        if let Some(written) = role.replace_status(&role.served(), &self.machine).await? {
            self.take_written(written);
            role.events
                .transitions(&self.machine, &old.0.conditions, &conditions, &[Ready, Synced])
                .await;
        }
        Ok(())
    }

    fn judge_bootstrap(&self, conditions: &mut Conditions) {
        let is_placed = self.machine.annotations().contains_key(annotation::CLUSTER);
        match (is_placed, &self.machine.settings().provider_id) {
            (true, Some(_)) => {
                conditions.affirm(BootstrapDataReady, Reason::BootstrapDataDelivered, "")
            }
            (true, None) => conditions.affirm(BootstrapDataReady, Reason::Reconciled, ""),
            (false, _) => {
                let message = "the VM was made before a Machine owned it, and has no bootstrap data; delete this, and apply it with the label cluster.x-k8s.io/cluster-name";
                conditions.deny(BootstrapDataReady, &Problem::new(Reason::NotApplied, message));
            }
        }
    }

    fn describe(&self, vm: &Vm<B>, status: &mut MachineStatus) {
        status.initialization = Some(Initialization { provisioned: Some(true) });
        status.failure_domain = Some(vm.failure_domain.clone());
        status.tpm_attached = self.blueprint.settings.tpm_enabled.then_some(vm.hardware.tpm);
        status.observed_power_state = match vm.state {
            RunState::Running => Some(PowerState::PoweredOn),
            RunState::Off | RunState::Crashed => Some(PowerState::PoweredOff),
            RunState::Suspended | RunState::Stalled(_) => Some(PowerState::Suspended),
            RunState::Busy(_) => status.observed_power_state,
        };

        let is_running = vm.state == RunState::Running;
        if is_running {
            let restarted = self.machine.annotations().get(annotation::RESTARTED);
            status.restarted = restarted.map(|value| clip(value, 1024).into());
        }
        status.hot_plug = vm.hardware.hot_plug.clone();
        let by_interface = addresses::by_interface(&self.blueprint, &vm.guest);
        // No backend announces the marker.
        let awaits_address = !B::ANNOUNCES_EVERYTHING && by_interface.iter().any(Vec::is_empty);
        let awaits_proof =
            !B::ANNOUNCES_EVERYTHING && self.exposes_user_data(vm) && !vm.guest.has_read_user_data;
        self.context.sweep.set_changing(
            &self.identity.name,
            vm.is_unannounced
                || (is_running && (self.is_installing() || awaits_address || awaits_proof)),
        );
        let internal = |address: &IpAddr| Address {
            kind: AddressKind::InternalIP,
            address: address.to_string(),
        };
        match vm.state {
            RunState::Running => {
                status.addresses = by_interface.iter().flatten().map(internal).collect()
            }
            RunState::Off | RunState::Crashed => status.addresses.clear(),
            // A guest that stands still keeps its addresses.
            _ => {}
        }
        status.guest_installed |= vm.guest.has_marker;
        if self.is_installing() {
            let message = format!(
                "the guest has not said that it is {}, or we may not read that through its agent; the image's readySignal is Marker",
                marker::VALUE
            );
            status.conditions.deny(GuestReady, &Problem::new(Reason::GuestNotAnnounced, message));
        } else if is_running && vm.guest.agent_answers && !status.addresses.is_empty() {
            status.conditions.affirm(GuestReady, Reason::GuestAnnounced, "");
        } else {
            let message = "the guest agent does not answer, or reports no address";
            status.conditions.deny(GuestReady, &Problem::new(Reason::GuestNotAnnounced, message));
        }

        status.unclaimed_snapshots.clone_from(&self.unclaimed_snapshots);
        self.describe_user_data(vm, &mut status.conditions);
        self.describe_changes(vm, status);
    }

    pub(super) fn is_installing(&self) -> bool {
        self.blueprint.settings.ready_signal == ReadySignal::Marker
            && !self.machine.report().0.guest_installed
            && !self.vm().is_some_and(|vm| vm.guest.has_marker)
    }

    /// What the spec sets to no effect, one sentence each.
    fn without_effect(&self, vm: &Vm<B>) -> Vec<String> {
        let settings = &self.blueprint.settings;
        let mut notes = self.machine.without_effect();
        let provider = self.context.provider();
        let mut domains = provider.iter().flat_map(|provider| provider.failure_domains());
        let offered = domains
            .find(|domain| domain.name == vm.failure_domain)
            .map(|domain| &domain.attributes.architectures);
        if let Some((wanted, offered)) = settings.architecture.zip(offered)
            && !offered.is_empty()
            && !offered.contains(&wanted)
        {
            notes.push(format!(
                "architecture {wanted} has no effect, since {} runs no such guests",
                vm.failure_domain
            ));
        }
        if settings.retain_user_data && vm.mark.state.user_data == Some(UserDataState::Removed) {
            notes.push("the user data is not retained, since it had been removed already".into());
        }
        notes
    }

    fn describe_changes(&self, vm: &Vm<B>, status: &mut MachineStatus) {
        let (plan, hardware) = (self.plan(), &vm.hardware);
        let disks = hardware.disks.iter().filter_map(|disk| {
            Some(DiskSize { name: disk.name.clone(), size_gib: figure(disk.bytes? >> 30) })
        });
        let (cpus, memory_mib) = (figure(hardware.cpus.into()), figure(hardware.memory_mib));
        status.hardware = Some(Sizes { cpus, memory_mib, disks: disks.collect() });
        status.pending_changes = self.pending_changes(&plan);

        match &self.awaiting_restart(&plan)[..] {
            [] => status.conditions.deny(RestartRequired, &Problem::new(Reason::Reconciled, "")),
            fields => {
                let remark = match self.has_spent_automatic_restart() {
                    true => ", which the automatic restart left undone (see the machine's Events)",
                    false => "",
                };
                let message = format!(
                    "for {}{remark}; give the annotation {} a new value",
                    fields.join(", "),
                    annotation::RESTART
                );
                status.conditions.affirm(RestartRequired, Reason::ChangesPending, &message);
            }
        }

        let safeguards = [
            (HighlyAvailable, Edit::HighAvailability, &hardware.high_availability),
            (Firewalled, Edit::Firewall, &hardware.firewall),
        ];
        for (kind, edit, verdict) in safeguards {
            let mut changes = plan.changes.iter().zip(&status.pending_changes);
            match (verdict, changes.find(|(change, _)| change.setting.edit() == Some(&edit))) {
                (None, _) => status.conditions.remove(kind),
                (Some(_), Some((change, pending))) => {
                    let message = format!("{}: {}", change.phrase(), pending.message);
                    status.conditions.deny(kind, &Problem::new(Reason::ChangesPending, message));
                }
                (Some(Ok(remark)), None) => {
                    status.conditions.affirm(kind, Reason::Reconciled, remark)
                }
                (Some(Err(problem)), None) => status.conditions.deny(kind, problem),
            }
        }

        let changes = plan
            .changes
            .iter()
            .zip(&status.pending_changes)
            .map(|(change, pending)| format!("{}: {}", change.phrase(), pending.message));
        let is_adopted = self.blueprint.settings.adopt_id.is_some();
        let origin = (!is_adopted && vm.mark.origin != crate::origin(&self.identity, &self.blueprint))
            .then(|| "the image, user data or static addresses are not those that the VM was made with, and a guest is given them only then".into());
        let is_seen = |wanted: &str| {
            vm.guest.addresses.iter().any(|(_, address)| wanted.parse() == Ok(*address))
        };
        let notes: Vec<_> = changes
            .chain(self.volumes.obstacles.iter().map(Problem::to_string))
            .chain(origin)
            .chain(self.without_effect(vm))
            .chain(crate::undeliverable(&self.blueprint, is_seen))
            .collect();
        let reason =
            if plan.changes.is_empty() { Reason::NotApplied } else { Reason::ChangesPending };
        let problem = (!notes.is_empty()).then(|| Problem::new(reason, notes.join(". ")));
        status.conditions.judge(Synced, problem.as_ref());
    }
}

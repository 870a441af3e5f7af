//! Decides which of a VirtualMachineSet's VMs and volumes to create, edit and delete.

mod member;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use banlieue_api::change::DeletionPolicy;
use banlieue_api::common::PowerState;
use banlieue_api::condition::ConditionType::{GuestReady, Ready, Synced};
use banlieue_api::condition::{Condition, Problem, Reason, Status};
use banlieue_api::names::annotation;
use banlieue_api::pool::PoolReadiness;
use banlieue_api::provider::figure;
use banlieue_api::set::{UpdateStrategyType, VirtualMachineSet, VirtualMachineSetStatus};
use banlieue_api::vm::VirtualMachine;
use banlieue_api::volume::VMVolume;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde_json::{Value, json};

pub use self::member::{name_of, ordinal_of};

/// What the set's namespace has, and what its template names.
pub struct Objects<'a> {
    pub vms: &'a [Arc<VirtualMachine>],
    pub volumes: &'a [Arc<VMVolume>],
    /// The names of the class's interfaces.
    pub interfaces: Result<Vec<String>, Problem>,
    /// By ordinal.
    pub addresses: Result<Vec<Ipv4Addr>, Problem>,
    /// Why a VM could not be created from the image now.
    pub image_problem: Option<Problem>,
}

#[derive(Debug)]
pub enum Action {
    CreateVolume(Box<VMVolume>),
    PatchVolume(Arc<VMVolume>, Value),
    Create(Box<VirtualMachine>),
    Patch(Arc<VirtualMachine>, Value),
    Delete(Arc<VirtualMachine>),
}

pub struct Decision {
    pub actions: Vec<Action>,
    pub status: VirtualMachineSetStatus,
    /// When time alone could change the status.
    pub wake_at: Option<Timestamp>,
}

/// One of the VMs that the set is to have, and that exists.
struct Member<'a> {
    vm: &'a Arc<VirtualMachine>,
    is_outdated: bool,
    /// Why it is not available, and since when.
    shortfall: Option<(String, Timestamp)>,
}

/// Why the set may not delete the VM.
pub fn protection_of(vm: &VirtualMachine) -> Option<&'static str> {
    let causes = [
        (vm.spec.deletion_protection, "has deletionProtection"),
        (vm.spec.deletion_policy == Some(DeletionPolicy::Retain), "has deletionPolicy: Retain"),
        (crate::vm::is_paused(vm), "is paused"),
        (vm.spec.rescue.is_some(), "is in rescue"),
    ];
    causes.into_iter().find_map(|(holds, cause)| holds.then_some(cause))
}

fn is_deleting(vm: &VirtualMachine) -> bool {
    vm.metadata.deletion_timestamp.is_some()
}

fn ready(vm: &VirtualMachine) -> Option<&Condition> {
    vm.status.as_ref()?.conditions.get(Ready)
}

fn shortfall(set: &VirtualMachineSet, vm: &VirtualMachine) -> Option<(String, Timestamp)> {
    let needs_guest = set.spec.readiness != Some(PoolReadiness::InfrastructureReady)
        && vm.spec.desired_power_state == PowerState::PoweredOn;
    let guest = vm.status.as_ref().and_then(|status| status.conditions.get(GuestReady));
    let mut needed = [ready(vm)].into_iter().chain(needs_guest.then_some(guest));
    let unmet = needed.find(|it| it.is_none_or(|it| it.status != Status::True))?;
    let since = unmet.map(|it| it.last_transition_time.clone()).or(vm.creation_timestamp());
    let cause = unmet.map_or("it has not reported yet", |it| &it.message);
    Some((format!("{}: {cause}", vm.name_any()), since.map(|it| it.0).unwrap_or_default()))
}

struct Planner<'a> {
    set: &'a VirtualMachineSet,
    objects: &'a Objects<'a>,
    actions: Vec<Action>,
    /// By ordinal.
    members: Vec<Member<'a>>,
    /// What the set waits for, apart from its members. The first counts.
    obstacles: Vec<Problem>,
    /// What the spec asks for, and the set leaves undone.
    notes: Vec<String>,
}

pub fn decide(set: &VirtualMachineSet, objects: &Objects<'_>, now: Timestamp) -> Decision {
    let (actions, members, obstacles, notes) = Default::default();
    let mut planner = Planner { set, objects, actions, members, obstacles, notes };
    let vms = BTreeMap::from_iter(objects.vms.iter().map(|vm| (vm.name_any(), vm)));
    let volumes = BTreeMap::from_iter(objects.volumes.iter().map(|it| (it.name_any(), it)));
    for ordinal in 0..set.spec.replicas {
        let name = name_of(set, ordinal);
        match vms.get(&name).copied() {
            Some(vm) if ordinal_of(set, vm).is_none() => planner.obstacles.push(Problem::new(
                Reason::VMNameConflict,
                format!("the VirtualMachine {name} was not created by this set; delete it, or rename the set"),
            )),
            vm => {
                planner.plan_volumes(&name, &volumes);
                planner.plan_vm(ordinal, &name, vm);
            }
        }
    }
    planner.roll(now);
    planner.scale_down();
    planner.report(now)
}

impl<'a> Planner<'a> {
    fn plan_volumes(&mut self, vm: &str, existing: &BTreeMap<String, &Arc<VMVolume>>) {
        for template in &self.set.spec.volume_templates {
            let wanted = member::volume(self.set, vm, template);
            let Some(volume) = existing.get(&wanted.name_any()).copied() else {
                self.actions.push(Action::CreateVolume(Box::new(wanted)));
                continue;
            };
            if volume.spec.size_gib < template.size_gib {
                let patch = json!({"spec": {"sizeGiB": template.size_gib}});
                self.actions.push(Action::PatchVolume(volume.clone(), patch));
            }
            if volume.spec.storage_class != template.storage_class {
                let (name, class) = (volume.name_any(), &volume.spec.storage_class);
                self.notes.push(format!("the VMVolume {name} keeps its storage class {class}"));
            }
        }
    }

    fn desired(&self, ordinal: u32, name: &str) -> Result<VirtualMachine, Problem> {
        let interfaces = self.objects.interfaces.as_ref().map_err(Clone::clone)?;
        let address = self.objects.addresses.as_ref().map_err(Clone::clone)?.get(ordinal as usize);
        if address.is_none() && self.set.spec.addressing.is_some() {
            let message = format!("addressing has no address for {name}; add some at its end");
            return Err(Problem::new(Reason::AddressRangeExhausted, message));
        }
        Ok(member::desired(self.set, name, interfaces, address.copied()))
    }

    fn plan_vm(&mut self, ordinal: u32, name: &str, vm: Option<&'a Arc<VirtualMachine>>) {
        let desired = self.desired(ordinal, name).map_err(|it| self.obstacles.push(it)).ok();
        let wait = |reason, what: &str| Problem::new(reason, format!("{name} is being {what}"));
        match (vm, desired) {
            (Some(vm), _) if is_deleting(vm) => {
                self.obstacles.push(wait(Reason::Deleting, "deleted"))
            }
            (Some(vm), desired) => {
                let comparison = desired.map(|desired| member::compare(vm, desired));
                let is_outdated = comparison.as_ref().is_some_and(|it| it.is_outdated);
                if comparison.as_ref().is_some_and(|it| it.is_withheld) {
                    let note = format!(
                        "{name} has other user data than the template, so no edit reaches it"
                    );
                    self.notes.push(note);
                }
                if let Some(patch) = comparison.and_then(|it| it.patch) {
                    self.actions.push(Action::Patch(vm.clone(), patch));
                    self.obstacles.push(wait(Reason::Pending, "edited"));
                }
                self.members.push(Member { vm, is_outdated, shortfall: shortfall(self.set, vm) });
            }
            (None, Some(desired)) => {
                self.actions.push(Action::Create(Box::new(member::with_record(desired))));
                self.obstacles.push(wait(Reason::Provisioning, "created"));
            }
            (None, None) => {}
        }
    }

    fn deadline(&self, since: Timestamp) -> Timestamp {
        let limit = SignedDuration::from_secs(self.set.spec.progress_deadline_seconds.into());
        since.checked_add(limit).unwrap_or(Timestamp::MAX)
    }

    fn is_rolling(&self) -> bool {
        self.set.spec.update_strategy.kind == UpdateStrategyType::RollingUpdate
    }

    /// Replaces a batch, once all of the batch before are available. So a failure stops the rollout.
    fn roll(&mut self, now: Timestamp) {
        let outdated = || self.members.iter().rev().filter(|member| member.is_outdated);
        if !self.is_rolling() || outdated().next().is_none() {
            return;
        }
        self.obstacles.extend(self.objects.image_problem.clone());
        let is_awaited = |it: &Member<'_>| !it.is_outdated && it.shortfall.is_some();
        if !self.obstacles.is_empty() || self.members.iter().any(is_awaited) {
            return;
        }
        // The deletion of a VM whose host does not answer would only wait, and could not be taken back.
        let is_replaceable = |member: &&Member<'_>| {
            let is_in_reach = |it: &Condition| {
                it.status != Status::Unknown && it.reason != Reason::HeldByAnotherCluster.as_str()
            };
            protection_of(member.vm).is_none() && ready(member.vm).is_some_and(is_in_reach)
        };
        // A corrected template replaces a failed VM first. One that has only just become unavailable
        // may still be serving, so the rollout waits for it.
        let has_failed = |member: &&Member<'_>| {
            let was_created = member.vm.annotations().contains_key(annotation::PROVIDER_ID);
            let deadline = member.shortfall.as_ref().map(|(_, since)| self.deadline(*since));
            deadline.is_some_and(|deadline| !was_created || deadline <= now)
        };
        let down = outdated().filter(is_replaceable).filter(has_failed);
        let up = outdated().filter(is_replaceable).filter(|member| member.shortfall.is_none());
        let limit = self.set.spec.update_strategy.max_unavailable.unwrap_or(1) as usize;
        let unavailable = self.members.iter().filter(|it| it.shortfall.is_some()).count();
        let batch = down.chain(up.take(limit.saturating_sub(unavailable)));
        let batch = Vec::from_iter(batch.take(limit).map(|it| Action::Delete(it.vm.clone())));
        self.actions.extend(batch);
    }

    fn scale_down(&mut self) {
        let set = self.set;
        let is_surplus = |vm: &&Arc<VirtualMachine>| ordinal_of(set, vm) >= Some(set.spec.replicas);
        let mut surplus = Vec::from_iter(self.objects.vms.iter().filter(is_surplus));
        surplus.sort_by_key(|vm| std::cmp::Reverse(ordinal_of(set, vm)));
        for vm in surplus {
            let protection = protection_of(vm).filter(|_| !is_deleting(vm));
            if protection.is_none() && !is_deleting(vm) {
                self.actions.push(Action::Delete(vm.clone()));
            }
            let state =
                protection.map_or("is being deleted".into(), |it| format!("is to go, but {it}"));
            self.obstacles
                .push(Problem::new(Reason::Deleting, format!("{} {state}", vm.name_any())));
        }
    }

    /// Names the first outdated VM, since a message has no room for a thousand.
    fn pending_replacements(&self) -> Option<Problem> {
        let outdated = Vec::from_iter(self.members.iter().filter(|member| member.is_outdated));
        let (last, count) = (outdated.last()?.vm, outdated.len());
        let remedy = match (self.is_rolling(), protection_of(last)) {
            (true, Some(protection)) => format!("it {protection}"),
            (true, None) => "it is next to be replaced".into(),
            (false, _) => "delete a VM to replace it, which destroys its OS disk".into(),
        };
        let message = format!(
            "{count} of the VMs have an earlier image, user data or address, such as {}; {remedy}",
            last.name_any()
        );
        Some(Problem::new(Reason::ChangesPending, message))
    }

    fn report(self, now: Timestamp) -> Decision {
        let (set, members) = (self.set, &self.members);
        let count = |count: usize| figure(count as u64);
        let own = self.objects.vms.iter().filter(|vm| ordinal_of(set, vm).is_some());
        let mut status = VirtualMachineSetStatus {
            replicas: count(own.filter(|vm| !is_deleting(vm)).count()),
            available_replicas: count(members.iter().filter(|it| it.shortfall.is_none()).count()),
            updated_replicas: count(members.iter().filter(|it| !it.is_outdated).count()),
            conditions: set.status.clone().unwrap_or_default().conditions,
            observed_generation: set.metadata.generation,
        };
        let slowest = members.iter().filter_map(|it| it.shortfall.as_ref()).min_by_key(|it| it.1);
        let deadline = slowest.map(|(_, since)| self.deadline(*since));
        let is_overdue = deadline.is_some_and(|deadline| deadline <= now);
        let reason = if is_overdue { Reason::MembersFailing } else { Reason::Provisioning };
        let waiting = slowest.map(|(cause, _)| Problem::new(reason, cause));
        let pending = self.pending_replacements();
        let rollout = pending.clone().filter(|_| self.is_rolling());
        let problem = self.obstacles.first().cloned().or(waiting).or(rollout);
        status.conditions.set_from(Ready, problem.as_ref());
        let note = self.notes.first().map(|note| Problem::new(Reason::NotApplied, note));
        status.conditions.set_from(Synced, pending.or(note).as_ref());
        status.conditions.stamp(set.metadata.generation);
        Decision { actions: self.actions, status, wake_at: deadline.filter(|_| !is_overdue) }
    }
}

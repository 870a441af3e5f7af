//! What a claim says about itself and its VM.

use banlieue_api::binding::Binding;
use banlieue_api::blueprint::Machine;
use banlieue_api::common::{NameRef, OnGuestShutdown};
use banlieue_api::condition::ConditionType::{Bound, Ready, Synced};
use banlieue_api::condition::{Conditions, Problem, Reason, Status};
use banlieue_api::infrastructure::libvirt::LibvirtMachine;
use banlieue_api::infrastructure::machine::MachineState;
use banlieue_api::names::annotation;
use banlieue_api::vm::VirtualMachine;
use banlieue_api::vm_claim::{ClaimPhase, VirtualMachineClaim, VirtualMachineClaimStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use super::member::{has_stopped, pool_of, readiness};

/// The backends that can tell a guest's shutdown from a crash.
const REPORT_SHUTDOWNS: [&str; 1] = [LibvirtMachine::BACKEND];

pub fn bound_at(claim: &VirtualMachineClaim, vm: &VirtualMachine) -> Option<Timestamp> {
    let noted = vm.annotations().get(annotation::BOUND_AT).and_then(|time| time.parse().ok());
    noted.or_else(|| Some(claim.status.as_ref()?.bound_at.as_ref()?.0))
}

pub fn expires_at(claim: &VirtualMachineClaim, vm: &VirtualMachine) -> Option<Timestamp> {
    bound_at(claim, vm)?.checked_add(SignedDuration::from_secs(claim.spec.ttl_seconds?.into())).ok()
}

/// `problem` is why the claim is not bound.
pub fn compose(
    claim: &VirtualMachineClaim,
    phase: ClaimPhase,
    vm: Option<&VirtualMachine>,
    problem: Option<&Problem>,
) -> VirtualMachineClaimStatus {
    let mut status = VirtualMachineClaimStatus {
        phase,
        // A claim that is being deleted reports only what its release waits for.
        ended_automatically: phase == ClaimPhase::Releasing
            && claim.metadata.deletion_timestamp.is_none(),
        addresses: Vec::new(),
        observed_generation: claim.metadata.generation,
        ..claim.status.clone().unwrap_or_default()
    };
    if let Some(vm) = vm {
        status.bound_at = bound_at(claim, vm).map(Time);
        status.expires_at = expires_at(claim, vm).map(Time);
        status.virtual_machine_ref = Some(NameRef { name: vm.name_any() });
        status.pool_ref = pool_of(vm).map(|name| NameRef { name: name.into() }).or(status.pool_ref);
        // After a restore of etcd, a claim can be bound before its VM turns out to be another's.
        let own =
            vm.status.as_ref().filter(|it| it.machine_state != Some(MachineState::AlreadyClaimed));
        status.addresses = own.map(|status| status.addresses.clone()).unwrap_or_default();
    }
    let conditions = &mut status.conditions;
    if let Some(problem) = problem {
        conditions.set_false(Bound, problem);
        conditions.set_false(Ready, problem);
    } else if let Some(vm) = vm {
        conditions.set_true(Bound, Reason::Bound, "");
        set_ready(conditions, vm);
        if claim.spec.release_on_shutdown {
            conditions.set_from(Synced, obstacle_to_release(vm).as_ref());
        }
    }
    conditions.stamp(claim.metadata.generation);
    status
}

fn set_ready(conditions: &mut Conditions, vm: &VirtualMachine) {
    let name = vm.name_any();
    match readiness(vm) {
        Some(ready) if has_stopped(vm) => {
            let message = format!(
                "VM {name} is off, and keeps its disks until the claim ends; to start it, run banlieue start {name}"
            );
            conditions.set(Ready, Status::False, &ready.reason, &message);
        }
        Some(ready) => conditions.mirror(Ready, Some(ready)),
        None => conditions
            .set_false(Ready, &Problem::new(Reason::Pending, format!("waiting for VM {name}"))),
    }
}

/// Why `releaseOnShutdown` cannot take effect on this VM.
fn obstacle_to_release(vm: &VirtualMachine) -> Option<Problem> {
    let remedy = "so releaseOnShutdown has no effect; delete the claim when the work is done";
    if vm.spec.on_guest_shutdown != OnGuestShutdown::Stay {
        let message = format!("the VM's onGuestShutdown is not Stay, {remedy}");
        return Some(Problem::new(Reason::NotApplied, message));
    }
    let backend = Binding::of(vm)?.placement.backend;
    let message = format!("{backend} cannot tell a guest's shutdown from a crash, {remedy}");
    (!REPORT_SHUTDOWNS.contains(&backend.as_str()))
        .then(|| Problem::new(Reason::Unsupported, message))
}

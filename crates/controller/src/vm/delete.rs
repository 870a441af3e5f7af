//! Deletion, which ends only when the machine has destroyed its VM and gone.

use banlieue_api::change::DeletionPolicy;
use banlieue_api::condition::{ConditionType, Problem, Reason};
use banlieue_api::names::{annotation, finalizer};
use banlieue_api::pin::{Pin, Traces};
use banlieue_api::vm::VirtualMachine;
use banlieue_runtime::Error;
use banlieue_runtime::objects::has_finalizer;
use kube::{Resource, ResourceExt};
use serde_json::json;

use super::{Pass, Stop, build, foreign_machine, is_paused};
use crate::machines::{MachineKind, MachineView};

impl Pass<'_> {
    /// Returns `Ok` once the VirtualMachine is no longer held.
    pub(super) async fn delete(&mut self) -> Result<(), Stop> {
        if !has_finalizer(&self.vm, finalizer::VIRTUAL_MACHINE) {
            return Ok(());
        }
        let role = &self.context.role;
        let keeps_vm = has_finalizer(&self.vm, "orphan")
            || self.vm.annotations().contains_key(annotation::DELETE_FOR_MOVE)
            || role.is_uninstalling::<VirtualMachine>().await?;
        if !keeps_vm {
            if is_paused(&self.vm) {
                return self.pause().await;
            }
            self.await_destruction().await?;
            // An orphaned machine may be taken back, addresses and all.
            if self.findings.machine.is_none() {
                self.release_addresses(retains(&self.vm) && !Traces::of_vm(&self.vm).is_empty())
                    .await?;
            }
        }
        let api = role.api::<VirtualMachine>(&self.namespace);
        Ok(role.set_finalizer(&api, &self.vm, finalizer::VIRTUAL_MACHINE, false).await?)
    }

    async fn await_destruction(&mut self) -> Result<(), Stop> {
        let handed_over = self.vm.annotations().contains_key(annotation::DESTROY);
        let (own_pin, traces) = (Pin::of(&self.vm), Traces::of_vm(&self.vm));
        let is_finished = handed_over || traces.is_empty();

        self.findings.machine = self.context.machines.fetch(&self.namespace, &self.name).await?;
        let machine = match (self.findings.machine.clone(), own_pin) {
            (Some(machine), _) => machine,
            (None, Some(pin)) if !is_finished => match self.remake_machine(&pin, &traces).await {
                Err(error) if is_namespace_terminating(&error) => {
                    tracing::warn!(
                        provider_id = traces.provider_id,
                        "the machine is gone and cannot be made again, so its VM is left on the backend"
                    );
                    return Ok(());
                }
                made => made?,
            },
            (None, _) => return Ok(()),
        };
        let Some(pin) = self.pin_of(&machine) else {
            self.findings.machine = None;
            return if is_finished { Ok(()) } else { Err(foreign_machine().into()) };
        };
        // Orphaning removes the owner reference, and may be over before it is seen here.
        let mut owners = machine.meta.owner_references.iter().flatten();
        if !machine.doomed && !owners.any(|owner| owner.kind == VirtualMachine::kind(&())) {
            return Ok(());
        }

        // A migration that another cluster holds will never be seen to end here.
        let ready = machine.status.conditions.get(ConditionType::Ready);
        let is_foreign =
            ready.is_some_and(|ready| ready.reason == Reason::HeldByAnotherCluster.as_str());
        if machine.is_between_places() && !is_foreign {
            self.converge().await?;
            return Err(Problem::new(Reason::Deleting, "waiting for the VM's move to end").into());
        }

        let retains = retains(&self.vm);
        if machine.annotation(annotation::NEVER_RAN).is_some() {
            let kind = self.context.machines.kind(machine.backend)?;
            kind.annotate(&machine.meta, json!({annotation::NEVER_RAN: null})).await?;
            return Err(Stop::Outdated);
        }
        self.dismiss(&machine, &pin, retains).await?;
        if !handed_over {
            self.patch_vm(json!({"annotations": {annotation::DESTROY: pin.identity.id}})).await?;
        }
        let act = if retains { "take its mark off" } else { "destroy" };
        let message = format!("waiting for Provider {} to {act} the VM", pin.placement.provider);
        Err(Problem::new(Reason::Deleting, message).into())
    }

    /// Deletes a machine, with leave to destroy its VM or to give it up.
    pub(super) async fn dismiss(
        &self,
        machine: &MachineView,
        pin: &Pin,
        retains: bool,
    ) -> Result<(), Error> {
        let kind = self.context.machines.kind(machine.backend)?;
        give_leave(kind, machine, &pin.identity.id, retains).await?;
        if !machine.deleting {
            kind.delete(&machine.meta).await?;
        }
        Ok(())
    }

    /// Only a machine can destroy a VM, so one that was lost is made again for that.
    async fn remake_machine(&self, pin: &Pin, traces: &Traces) -> Result<MachineView, Error> {
        let kind = self.context.machines.kind(&pin.placement.backend)?;
        let blueprint = build::blueprint(
            &self.vm.spec,
            pin,
            traces,
            kind.backend_name(&self.namespace, &self.name),
        );
        let mut meta = build::metadata(&self.vm, pin, traces, kind.finalizer(), None);
        meta.annotations
            .get_or_insert_default()
            .insert(leaves(retains(&self.vm))[0].into(), pin.identity.id.clone());
        kind.write(meta, &blueprint).await
    }
}

pub fn retains(VirtualMachine { spec, .. }: &VirtualMachine) -> bool {
    spec.deletion_protection || DeletionPolicy::retains(spec.deletion_policy, spec.adopt.is_some())
}

/// Lets a machine destroy its VM or give it up, and lifts a pause that would keep it from that.
pub async fn give_leave(
    kind: &dyn MachineKind,
    machine: &MachineView,
    id: &str,
    retains: bool,
) -> Result<(), Error> {
    let [leave, other] = leaves(retains);
    let mut annotations = json!({annotation::MACHINE_ID: id, leave: id, other: null});
    if machine.is_paused_by_vm() {
        annotations[annotation::CLUSTER_API_PAUSED] = json!(null);
    } else if machine.annotation(leave).is_some_and(|given| given == id) {
        return Ok(());
    }
    kind.annotate(&machine.meta, annotations).await
}

/// The annotation that gives a machine its leave, and the one that must not be beside it.
fn leaves(retains: bool) -> [&'static str; 2] {
    if retains {
        [annotation::RETAIN, annotation::DESTROY]
    } else {
        [annotation::DESTROY, annotation::RETAIN]
    }
}

fn is_namespace_terminating(error: &Error) -> bool {
    let Error::Kubernetes(kube::Error::Api(status)) = error else { return false };
    status
        .details
        .iter()
        .flat_map(|details| &details.causes)
        .any(|cause| cause.reason == "NamespaceTerminating")
}

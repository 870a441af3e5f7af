//! Lets go of a VirtualMachine's machine that was deleted without leave to destroy its VM.
//!
//! The provider cannot decide this. When a namespace is deleted, a machine may be deleted a moment
//! before its VirtualMachine, and letting it go then would strand the VM.

use banlieue_api::condition::Reason;
use std::sync::Arc;
use std::time::Duration;

use banlieue_api::blueprint::Machine;
use banlieue_api::identity::Identity;
use banlieue_api::names::{annotation, finalizer};
use banlieue_api::ownership::is_made_by_controller;
use banlieue_api::pin::Traces;
use banlieue_api::vm::VirtualMachine;
use banlieue_runtime::objects::{has_finalizer, if_found, is_deleting};
use banlieue_runtime::{Error, Next, Role, key};
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;

use crate::context::Context;
use crate::machines::MachineView;
use crate::overtaken::Fate;
use crate::vm::give_leave;

/// A change to the VirtualMachine ends the wait sooner.
const RECHECK: Duration = Duration::from_secs(30);

pub async fn reconcile<M: Machine>(machine: Arc<M>, context: Arc<Context>) -> Result<Next, Error> {
    let (machine, role) = (&*machine, &context.role);
    let Some(identity) = Identity::of(machine) else { return Ok(Next::OnChange) };
    if !is_deleting(machine) || !has_finalizer(machine, M::FINALIZER) {
        return Ok(Next::OnChange);
    }
    let traces = Traces::of_machine(machine);
    if !traces.is_empty() && !machine.annotations().contains_key(annotation::DELETE_FOR_MOVE) {
        if identity.is_doomed_by(machine) || !is_made_by_controller(machine) {
            // It is the provider's to finish, unless an uninstall has taken that away.
            let has_provider = context
                .providers
                .get(&key(&identity.namespace, &machine.settings().provider_ref.name))
                .is_some();
            if has_provider || !role.is_uninstalling::<M>().await? {
                return Ok(Next::After(RECHECK));
            }
        } else if !role.is_uninstalling::<M>().await? {
            let vms = role.api::<VirtualMachine>(&identity.namespace);
            let is_held = match if_found(vms.get(&identity.name).await)? {
                Some(vm) => is_still_needed(role, &vm, &identity, &traces).await?,
                None => settle_for_owner(&context, machine, &identity).await?,
            };
            if is_held {
                return Ok(Next::After(RECHECK));
            }
        }
    }
    role.set_finalizer(&role.api::<M>(&identity.namespace), machine, M::FINALIZER, false).await?;
    Ok(Next::OnChange)
}

/// Gives the leave that an overtaken VirtualMachine had no time to. Says whether the machine must stay.
async fn settle_for_owner<M: Machine>(
    context: &Context,
    machine: &M,
    identity: &Identity,
) -> Result<bool, Error> {
    if context.role.is_uninstalling::<VirtualMachine>().await? {
        return Ok(false);
    }
    let Some(fate) = context.newborns.fate_of_owner(machine) else {
        // `kubectl replace` drops our finalizer, so a deletion just after it looks like a lost object.
        let settings = machine.settings();
        let note = format!(
            "the VirtualMachine went without a deletion that banlieue saw, so the VM {} is left on Provider {}; apply the VirtualMachine again to take it back",
            machine.blueprint().backend_name,
            settings.provider_ref.name
        );
        tracing::warn!(namespace = identity.namespace, name = identity.name, "{note}");
        context.role.events.warn_owners(machine, Reason::LeftBehind.as_str(), &note).await;
        return Ok(false);
    };
    if let Fate::Overtaken { retains } = fate {
        let kind = context.machines.kind(M::BACKEND)?;
        give_leave(kind, &MachineView::of(machine), &identity.id, retains).await?;
    }
    Ok(true)
}

async fn is_still_needed(
    role: &Role,
    vm: &VirtualMachine,
    identity: &Identity,
    traces: &Traces,
) -> Result<bool, Error> {
    if is_deleting(vm) {
        return Ok(has_finalizer(vm, finalizer::VIRTUAL_MACHINE));
    }
    // The machine's successor is made from what the VirtualMachine remembers.
    let remembered = Traces::of_vm(vm);
    let forgets_id = traces.provider_id.is_some() && remembered.provider_id != traces.provider_id;
    if Identity::of(vm).as_ref() != Some(identity)
        || remembered.intent != traces.intent
        || forgets_id
    {
        return Ok(true);
    }
    Ok(is_deleting(&role.cluster_api::<Namespace>().get_metadata(&identity.namespace).await?))
}

//! The executor for VirtualMachineSets. [`banlieue_lifecycle::set`] decides.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use banlieue_api::condition::ConditionType::{Ready, Synced};
use banlieue_api::condition::{Problem, Reason, Status};
use banlieue_api::names::{finalizer, label};
use banlieue_api::set::VirtualMachineSet;
use banlieue_api::vm::VirtualMachine;
use banlieue_api::volume::VMVolume;
use banlieue_lifecycle::set::{Action, Objects, decide, ordinal_of, protection_of};
use banlieue_runtime::objects::{has_finalizer, if_found, is_deleting};
use banlieue_runtime::{Error, Manager, Next, Watch};
use kube::ResourceExt;
use kube::api::ListParams;
use kube::runtime::reflector::ObjectRef;

use crate::cascade::CascadingDeletions;
use crate::context::Context;
use crate::pools::addresses;
use crate::wiring::{DEFAULT_CONCURRENCY, Loops, Watches, differs};

/// A large set takes several reconciles, so that each ends within its deadline.
const ACTIONS_AT_ONCE: usize = 100;
const PAUSE: Duration = Duration::from_millis(250);

struct Sets {
    context: Arc<Context>,
    cascading: CascadingDeletions,
}

pub fn wire(loops: &mut Loops, watches: &mut Watches) {
    let mut watch = Watch::<VirtualMachineSet>::new(loops.manager.served());
    let cascading = CascadingDeletions::default();
    watch.on_change(cascading.listener());
    let (queue, sets) = loops.queue("virtualmachineset", DEFAULT_CONCURRENCY, &mut watch);
    // It goes by the name, since a VM that is no member can be in a set's way.
    sets.on(&mut watches.vms, |sets, change| {
        sets.wake_beside(change.object, |set| is_named_after(change.object, set));
    });
    sets.on(&mut watches.volumes, |sets, change| {
        if !change.is_status_only() {
            sets.wake_beside(change.object, |set| is_named_after(change.object, set));
        }
    });
    sets.on(&mut watches.classes, |sets, change| {
        if !change.is_status_only() {
            sets.wake_where(|set| {
                set.spec.template.spec.class_ref.name == change.object.name_any()
            });
        }
    });
    sets.on(&mut watches.images, |sets, change| {
        let name = change.object.metadata.name.as_deref();
        if differs(change, |image| image.status.as_ref().map(|it| it.conditions.get(Ready))) {
            sets.wake_where(|set| set.spec.template.spec.image_name() == name);
        }
    });
    let cache = watch.start(&loops.manager);
    loops.push(move |context| async move {
        queue.run(&cache, Arc::new(Sets { context, cascading }), reconcile).await;
    });
}

fn is_named_after(object: &impl ResourceExt, set: &VirtualMachineSet) -> bool {
    let names = object.meta().name.as_ref().zip(set.metadata.name.as_ref());
    names.is_some_and(|(name, set)| name.strip_prefix(set).is_some_and(|it| it.starts_with('-')))
}

async fn reconcile(set: Arc<VirtualMachineSet>, sets: Arc<Sets>) -> Result<Next, Error> {
    let (context, manager) = (&*sets.context, &sets.context.manager);
    let namespace = set.namespace().unwrap_or_default();
    let api = manager.api::<VirtualMachineSet>(&namespace);
    if !context.serves(&*set) {
        return Ok(Next::OnChange);
    } else if is_deleting(&*set) {
        return finalize(&set, &sets).await;
    } else if !has_finalizer(&*set, finalizer::SET) {
        manager.set_finalizer(&api, &*set, finalizer::SET, true).await?;
        return Ok(Next::OnChange);
    }

    let (vms, volumes) =
        (context.vms.in_namespace(&namespace), context.volumes.in_namespace(&namespace));
    let addresses =
        set.spec.addressing.as_ref().map(|addressing| {
            addresses::free(addressing, HashSet::new(), set.spec.replicas as usize)
        });
    let objects = Objects {
        vms: &vms,
        volumes: &volumes,
        interfaces: interfaces(&set, context),
        addresses: addresses.unwrap_or(Ok(Vec::new())),
        image_problem: image_problem(&set, context),
    };
    let now = banlieue_api::env::now();
    let decision = decide(&set, &objects, now);
    // The cache may lack an edit that stops a rollout, or that scales the set up again.
    if !decision.actions.is_empty() {
        let live = api.get_metadata_opt(&set.name_any()).await?;
        if live.is_none_or(|live| live.resource_version() != set.resource_version()) {
            return Ok(Next::OnChange);
        }
    }
    let mut outcome = Ok(());
    for action in decision.actions.iter().take(ACTIONS_AT_ONCE) {
        outcome = outcome.and(carry_out(manager, &set, action).await);
    }
    let mut status = decision.status;
    if let Some(error) = outcome.as_ref().err().filter(|error| !error.is_stale()) {
        status.conditions = set.status.clone().unwrap_or_default().conditions;
        status.conditions.set_false(Ready, &error.problem());
        status.conditions.stamp(set.metadata.generation);
    }
    if set.status.as_ref() != Some(&status) {
        let old = set.status.clone().unwrap_or_default().conditions;
        let new = status.conditions.clone();
        let reported = VirtualMachineSet { status: Some(status), ..(*set).clone() };
        if manager.replace_status(&api, &reported).await?.is_some() {
            manager.events.transitions(&reported, &old, &new, &[Ready, Synced]).await;
        }
    }
    outcome?;
    let deadline = decision.wake_at.map(|at| now.duration_until(at).unsigned_abs());
    let rest = (decision.actions.len() > ACTIONS_AT_ONCE).then_some(PAUSE);
    Ok(rest.or(deadline).map_or(Next::OnChange, Next::After))
}

fn interfaces(set: &VirtualMachineSet, context: &Context) -> Result<Vec<String>, Problem> {
    let name = &set.spec.template.spec.class_ref.name;
    let class = context.classes.get(&ObjectRef::new(name)).ok_or_else(|| {
        Problem::new(Reason::ClassNotFound, format!("there is no VMClass {name}; create it"))
    })?;
    Ok(class.spec.network.interfaces.iter().map(|it| it.name.clone()).collect())
}

fn image_problem(set: &VirtualMachineSet, context: &Context) -> Option<Problem> {
    let name = set.spec.template.spec.image_name().unwrap_or_default();
    let (reason, state) = match context.images.get(&ObjectRef::new(name)) {
        None => (Reason::ImageNotFound, "exists"),
        Some(image)
            if image.status.as_ref().is_some_and(|it| it.conditions.is(Ready, Status::True)) =>
        {
            return None;
        }
        Some(_) => (Reason::ImageNotReady, "is Ready"),
    };
    Some(Problem::new(reason, format!("no VM is replaced until the VMImage {name} {state}")))
}

async fn carry_out(
    manager: &Manager,
    set: &VirtualMachineSet,
    action: &Action,
) -> Result<(), Error> {
    let namespace = set.namespace().unwrap_or_default();
    let (vms, volumes) =
        (manager.api::<VirtualMachine>(&namespace), manager.api::<VMVolume>(&namespace));
    let done = match action {
        Action::CreateVolume(it) => volumes.create(&manager.post_params(), it).await.map(drop),
        Action::Create(vm) => vms.create(&manager.post_params(), vm).await.map(drop),
        Action::PatchVolume(volume, patch) => {
            manager.patch(&volumes, &volume.metadata, patch.clone()).await.map(drop)
        }
        Action::Patch(vm, patch) => {
            manager.patch(&vms, &vm.metadata, patch.clone()).await.map(drop)
        }
        Action::Delete(vm) => {
            manager.delete_unchanged(&vms, &vm.metadata).await?;
            manager.events.normal(set, "Deleted", &format!("deleted {}", vm.name_any())).await;
            Ok(())
        }
    };
    match done {
        // The cache is behind, and the change that it lacks wakes the set.
        Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
        done => Ok(done?),
    }
}

/// Deletes the set's VMs, if that is known to be what was meant, and names those that stay.
async fn finalize(set: &VirtualMachineSet, sets: &Sets) -> Result<Next, Error> {
    if !has_finalizer(set, finalizer::SET) {
        return Ok(Next::OnChange);
    }
    let (manager, namespace) = (&sets.context.manager, set.namespace().unwrap_or_default());
    let api = manager.api::<VirtualMachine>(&namespace);
    let own_api = manager.api::<VirtualMachineSet>(&namespace);
    let release = async || manager.set_finalizer(&own_api, set, finalizer::SET, false).await;
    if manager.is_uninstalling::<VirtualMachineSet>().await? {
        return Ok(release().await.map(|()| Next::OnChange)?);
    }
    let is_meant = sets.cascading.contains(set);
    // The cache may lack a VM that has just been created.
    let selector = format!("{}={}", label::SET, set.name_any());
    let mut vms = if_found(api.list(&ListParams::default().labels(&selector)).await)?
        .map(|it| it.items)
        .unwrap_or_default();
    vms.retain(|vm| ordinal_of(set, vm).is_some());
    let (going, staying): (Vec<_>, Vec<_>) =
        vms.iter().partition(|vm| is_meant && (is_deleting(*vm) || protection_of(vm).is_none()));
    let due = going.iter().filter(|vm| !is_deleting(**vm));
    for vm in due.clone().take(ACTIONS_AT_ONCE) {
        manager.delete_unchanged(&api, &vm.metadata).await?;
    }
    if !going.is_empty() {
        return Ok(if due.count() > ACTIONS_AT_ONCE { Next::After(PAUSE) } else { Next::OnChange });
    }
    if let Some(first) = staying.iter().find(|vm| !is_deleting(**vm)) {
        let cause = match protection_of(first).filter(|_| is_meant) {
            Some(protection) => format!("{} {protection}", first.name_any()),
            None => "the deletion may have been with --cascade=orphan".into(),
        };
        let note =
            format!("VMs of the set are kept, since {cause}; see kubectl get vm -l {selector}");
        tracing::warn!("{note}");
        manager.events.warning(set, &Problem::new(Reason::LeftBehind, note)).await;
    }
    release().await?;
    Ok(Next::OnChange)
}

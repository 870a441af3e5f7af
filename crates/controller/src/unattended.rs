//! Speaks for the snapshots, restores and volumes that no provider looks after: those whose VM
//! has not come, or has gone.

use std::sync::Arc;

use banlieue_api::condition::ConditionType::Ready;
use banlieue_api::condition::{Conditions, Problem, Reason};
use banlieue_api::identity::Identity;
use banlieue_api::names::annotation;
use banlieue_api::provider::Provider;
use banlieue_api::record::Recorded;
use banlieue_api::snapshot::{VirtualMachineRestore, VirtualMachineSnapshot, VmTask};
use banlieue_api::vm::VirtualMachine;
use banlieue_api::volume::{VMVolume, VolumeRecord, await_first_vm};
use banlieue_runtime::objects::is_deleting;
use banlieue_runtime::{Error, Next, Queue, Role, Waker, Watch, key};
use futures::FutureExt;
use kube::ResourceExt;
use serde_json::json;

use crate::context::Context;
use crate::wiring::{Loop, OTHER_CONCURRENCY};

pub fn wire(
    role: &Role,
    vms: &mut Watch<VirtualMachine>,
    volumes: &mut Watch<VMVolume>,
    providers: &mut Watch<Provider>,
    (vm_waker, provider_holds): (Waker<VirtualMachine>, Waker<Provider>),
) -> [Loop; 3] {
    let (queue, store) = (Queue::new(role, "vmvolume", OTHER_CONCURRENCY), vms.store());
    volumes.on_change(queue.waker().listener());
    let (waker, volume_store) = (queue.waker(), volumes.store());
    vms.on_change(move |change| {
        let is_protected =
            |vm: Option<&VirtualMachine>| vm.is_some_and(|vm| vm.spec.deletion_protection);
        if is_protected(change.old) != is_protected(change.new) {
            waker.wake_where(&volume_store, |volume| {
                volume.metadata.namespace == change.object.metadata.namespace
            });
        }
    });
    let (waker, volume_store) = (queue.waker(), volumes.store());
    providers.on_change(move |change| {
        if change.old.map_or(&[][..], Provider::unclaimed_volumes)
            != change.new.map_or(&[][..], Provider::unclaimed_volumes)
        {
            waker.wake_where(&volume_store, |volume| {
                volume.metadata.namespace == change.object.metadata.namespace
            });
        }
    });
    volumes.on_change(move |change| {
        let (namespace, name) = (change.object.namespace(), change.object.name_any());
        vm_waker.wake_where(&store, |vm| {
            vm.metadata.namespace == namespace
                && vm.spec.volumes.iter().any(|volume| volume.name == name)
        });
        for record in change.old.into_iter().chain(change.new).filter_map(Recorded::record) {
            provider_holds
                .wake(key(namespace.as_deref().unwrap_or_default(), &record.provider_name));
        }
    });
    [
        wire_tasks(role, "virtualmachinesnapshot", vms, snapshot),
        wire_tasks(role, "virtualmachinerestore", vms, restore),
        Box::new(|context| {
            async move { queue.run(&context.volumes, context.clone(), volume).await }.boxed()
        }),
    ]
}

fn wire_tasks<K: VmTask, Work>(
    role: &Role,
    name: &'static str,
    vms: &mut Watch<VirtualMachine>,
    reconcile: fn(Arc<K>, Arc<Context>) -> Work,
) -> Loop
where
    Work: Future<Output = Result<Next, Error>> + Send + 'static,
{
    let (mut tasks, queue) =
        (Watch::<K>::new(role.served()), Queue::new(role, name, OTHER_CONCURRENCY));
    tasks.on_change(queue.waker().listener());
    let (waker, store) = (queue.waker(), tasks.store());
    vms.on_change(move |change| {
        let vm = &change.object.metadata;
        if !change.is_status_only() {
            waker.wake_where(&store, |task| {
                task.meta().namespace == vm.namespace && Some(task.vm_name()) == vm.name.as_deref()
            });
        }
    });
    let tasks = tasks.start(role);
    Box::new(move |context| async move { queue.run(&tasks, context, reconcile).await }.boxed())
}

async fn snapshot(
    snapshot: Arc<VirtualMachineSnapshot>,
    context: Arc<Context>,
) -> Result<Next, Error> {
    let snapshot = note_protection(&context, &*snapshot, Some(snapshot.vm_name())).await?;
    let message = "the VM that it was taken of has gone, and the snapshot with it; delete this";
    task(&snapshot, &context, Some(Problem::new(Reason::SnapshotMissing, message))).await
}

async fn restore(
    restore: Arc<VirtualMachineRestore>,
    context: Arc<Context>,
) -> Result<Next, Error> {
    let is_open = restore.record().is_none_or(|record| !record.is_over());
    let problem = Problem::new(Reason::RestoreFailed, "the VM went while it was being restored");
    task(&*restore, &context, is_open.then_some(problem)).await
}

/// `without_vm` is what to say once the task's VM has gone.
async fn task<K: VmTask>(
    task: &K,
    context: &Context,
    without_vm: Option<Problem>,
) -> Result<Next, Error> {
    let (role, mut task) = (&context.role, task.clone());
    if let Some(problem) = task.invalid_record() {
        role.report_on(&mut task, |conditions| conditions.deny(Ready, &problem)).await?;
        return Ok(Next::OnChange);
    }
    let (namespace, name) = (task.namespace().unwrap_or_default(), task.vm_name().to_owned());
    let vm = context.vms.get(&key(&namespace, &name));
    if is_deleting(&task) && role.is_only_leaving(&task).await? {
        return Ok(role.let_go(&task).await.map(|()| Next::OnChange)?);
    }
    let Some(record) = task.record() else {
        let waiting = match vm {
            Some(_) => Problem::new(Reason::Pending, "waiting for the VM and its provider"),
            None => Problem::new(
                Reason::VirtualMachineNotFound,
                format!("waiting for VirtualMachine {name}, which does not exist"),
            ),
        };
        match is_deleting(&task) {
            true => role.let_go(&task).await?,
            false => role.report_on(&mut task, |conditions| wait(conditions, &waiting)).await?,
        }
        return Ok(Next::OnChange);
    };
    // One that has lost its id gets it back from its machine.
    let is_the_vm = |vm: &VirtualMachine| {
        Identity::of(vm).is_none_or(|own| own.id == K::task(&record).machine_id)
    };
    if vm.is_some_and(|vm| is_the_vm(&vm)) {
        return Ok(Next::OnChange);
    }
    if !is_deleting(&task) {
        if let Some(problem) = without_vm {
            role.report_on(&mut task, |conditions| conditions.deny(Ready, &problem)).await?;
        }
    } else if !role
        .api::<VirtualMachine>(&namespace)
        .get_opt(&name)
        .await?
        .is_some_and(|live| is_the_vm(&live))
    {
        role.let_go(&task).await?;
    }
    Ok(Next::OnChange)
}

/// Never talks over the provider.
fn wait(conditions: &mut Conditions, waiting: &Problem) {
    let is_own = conditions
        .get(Ready)
        .is_none_or(|ready| ready.reason == Reason::VirtualMachineNotFound.as_str());
    if is_own || waiting.reason == Reason::VirtualMachineNotFound {
        conditions.deny(Ready, waiting);
    }
}

/// Notes on a snapshot or a volume that its VM is protected, since admission sees one object at a
/// time. Gives the object as it is then.
async fn note_protection<K: Recorded>(
    context: &Context,
    object: &K,
    vm: Option<&str>,
) -> Result<K, Error> {
    let (role, namespace) = (&context.role, object.namespace().unwrap_or_default());
    let is_protected = |name: &&str| {
        context.vms.get(&key(&namespace, name)).is_some_and(|vm| vm.spec.deletion_protection)
    };
    let protector = vm.filter(is_protected);
    if object.annotations().get(annotation::PROTECTED_BY).map(String::as_str) == protector {
        return Ok(object.clone());
    }
    let patch = json!({"metadata": {"annotations": {annotation::PROTECTED_BY: protector}}});
    Ok(role.patch(&role.api(&namespace), object.meta(), patch).await?)
}

/// The record of a disk that a Provider has found, and that was made for an earlier VMVolume of this name.
pub fn earlier_record(context: &Context, volume: &VMVolume) -> Option<VolumeRecord> {
    let providers = context.providers.state();
    let mut near = providers
        .iter()
        .filter(|provider| provider.metadata.namespace == volume.metadata.namespace);
    near.find_map(|provider| {
        provider.unclaimed_volumes().iter().find_map(|found| volume.record_for(provider, found))
    })
}

async fn volume(volume: Arc<VMVolume>, context: Arc<Context>) -> Result<Next, Error> {
    let (role, record) = (&context.role, volume.record());
    let holder = record.as_ref().and_then(|record| Some(&*record.holder.as_ref()?.name));
    let mut volume = note_protection(&context, &*volume, holder).await?;
    if let Some(problem) = volume.invalid_record() {
        role.report_on(&mut volume, |conditions| conditions.deny(Ready, &problem)).await?;
    } else if is_deleting(&volume) {
        if record.is_none() || role.is_only_leaving(&volume).await? {
            role.let_go(&volume).await?;
        }
    } else if record.is_none() {
        let conflict =
            earlier_record(&context, &volume).map(|earlier| volume.conflict_with(&earlier));
        let judge = |conditions: &mut Conditions| match &conflict {
            Some(conflict) => conditions.deny(Ready, conflict),
            None => await_first_vm(conditions),
        };
        role.report_on(&mut volume, judge).await?;
    }
    Ok(Next::OnChange)
}

//! Reports on the snapshots, restores and volumes that no provider reconciles, because their VM
//! does not exist yet or any more.

use banlieue_api::restore_point::RestorePoint;
use banlieue_api::volume::VolumeRecord;
use banlieue_lifecycle::vm::earlier_record;
use banlieue_scheduler::{Candidate, Place};
use std::sync::Arc;

use banlieue_api::condition::ConditionType::Ready;
use banlieue_api::condition::{Conditions, Problem, Reason, Status};
use banlieue_api::identity::Identity;
use banlieue_api::names::annotation;
use banlieue_api::provider::Provider;
use banlieue_api::record::{RecordStatus, Recorded};
use banlieue_api::snapshot::{VirtualMachineRestore, VirtualMachineSnapshot, VmTask};
use banlieue_api::vm::VirtualMachine;
use banlieue_api::volume::{VMVolume, await_first_vm};
use banlieue_runtime::objects::{Object, is_deleting};
use banlieue_runtime::{Change, Error, Next, Watch, key};
use kube::ResourceExt;
use serde_json::json;

use crate::context::Context;
use crate::quotas;
use crate::wiring::{DEFAULT_CONCURRENCY, Loops, Trigger, Watches};
use crate::wiring::{differs, versions};

/// Wakes the snapshots and restores of a VM.
pub struct Tasks(Trigger<VirtualMachineSnapshot>, Trigger<VirtualMachineRestore>);

impl Tasks {
    /// `watch` is of VirtualMachines, or of a kind of machines, which have the same names.
    pub fn follow<S: Object>(&self, watch: &mut Watch<S>) {
        fn wake<K: VmTask, S: Object>(tasks: &Trigger<K>, change: &Change<'_, S>) {
            let name = change.object.meta().name.as_deref();
            if !change.is_status_only() {
                tasks.wake_beside(change.object, |task| Some(task.vm_name()) == name);
            }
        }
        self.0.on(watch, wake);
        self.1.on(watch, wake);
    }
}

pub fn wire(loops: &mut Loops, watches: &mut Watches) -> Tasks {
    let volumes = loops.add("vmvolume", &mut watches.volumes, volume);
    volumes.on(&mut watches.vms, |volumes, change| {
        let [old, new] =
            [change.old, change.new].map(|vm| vm.is_some_and(|vm| vm.spec.deletion_protection));
        if old != new {
            volumes.wake_beside(change.object, |_| true);
        }
    });
    volumes.on(&mut watches.providers, |volumes, change| {
        let [old, new] =
            [change.old, change.new].map(|it| it.map_or(&[][..], Provider::unclaimed_volumes));
        let may_take_over = versions(change).any(|it| !it.spec.replaces.is_empty());
        let shares_storage = change.object.shared_storage().next().is_some();
        if old != new
            || (shares_storage && differs(change, Provider::is_wholly_fenced))
            || (may_take_over
                && differs(change, |it| (it.metadata.generation, it.failure_domains().len())))
        {
            volumes.wake_served(change);
        }
    });
    volumes.on(&mut watches.namespaces, Trigger::wake_relabelled);

    let snapshots = loops.add("virtualmachinesnapshot", &mut watches.snapshots, snapshot);
    quotas::wake_unadmitted(&snapshots, &mut watches.snapshots, &mut watches.quotas);
    let mut restores = Watch::new(loops.manager.served());
    let (queue, restore_trigger) =
        loops.queue("virtualmachinerestore", DEFAULT_CONCURRENCY, &mut restores);
    let restores = restores.start(&loops.manager);
    loops.push(move |context| async move { queue.run(&restores, context, restore).await });
    let tasks = Tasks(snapshots, restore_trigger);
    tasks.follow(&mut watches.vms);
    tasks
}

async fn snapshot(
    snapshot: Arc<VirtualMachineSnapshot>,
    context: Arc<Context>,
) -> Result<Next, Error> {
    let mut snapshot = record_protection(&context, &*snapshot, Some(snapshot.vm_name())).await?;
    let is_new =
        !snapshot.is_admitted() && !is_deleting(&snapshot) && snapshot.invalid_record().is_none();
    if is_new
        && let Err(problem) =
            quotas::admit(&context, &context.snapshots, &snapshot, |it| &mut it.snapshots)
    {
        context
            .manager
            .report_on(&mut snapshot, |conditions| conditions.set_false(Ready, &problem))
            .await?;
        return Ok(Next::OnChange);
    }
    let message = "the VM that it was taken of has gone, and the snapshot with it; delete this";
    task(&snapshot, &context, is_new, Some(Problem::new(Reason::SnapshotMissing, message))).await
}

async fn restore(
    restore: Arc<VirtualMachineRestore>,
    context: Arc<Context>,
) -> Result<Next, Error> {
    let is_open = restore.record().is_none_or(|record| !record.is_over());
    let problem = Problem::new(Reason::RestoreFailed, "the VM went while it was being restored");
    task(&*restore, &context, false, is_open.then_some(problem)).await
}

/// If it `admits`, the status is to say that quotas have room. `without_vm` is what to report once the task's VM has gone.
async fn task<K: VmTask>(
    task: &K,
    context: &Context,
    admits: bool,
    without_vm: Option<Problem>,
) -> Result<Next, Error> {
    let manager = &context.manager;
    let mut task = task.clone();
    if let Some(problem) = task.invalid_record() {
        manager.report_on(&mut task, |conditions| conditions.set_false(Ready, &problem)).await?;
        return Ok(Next::OnChange);
    }
    let (namespace, name) = (task.namespace().unwrap_or_default(), task.vm_name().to_owned());
    let vm = context.vms.get(&key(&namespace, &name));
    // An orphaned machine has no VirtualMachine, and its provider still serves the tasks.
    let machine = context.machines.cached(&namespace, &name).filter(|it| it.made_by_controller);
    let is_missing = vm.is_none() && machine.is_none();
    if is_deleting(&task) && manager.is_only_leaving(&task).await? {
        return Ok(manager.remove_finalizer(&task).await.map(|()| Next::OnChange)?);
    }
    let Some(record) = task.record() else {
        let waiting = match is_missing {
            false => Problem::new(Reason::Pending, "waiting for the VM and its provider"),
            true => Problem::new(
                Reason::VirtualMachineNotFound,
                format!("waiting for VirtualMachine {name}, which does not exist"),
            ),
        };
        // Once the VM exists, its provider reports on the task, and only our own earlier report is replaced.
        let is_ours_to_report =
            task.report().is_none_or(|it| it.awaits_vm || it.conditions.get(Ready).is_none());
        if is_deleting(&task) {
            manager.remove_finalizer(&task).await?;
        } else if is_missing || is_ours_to_report || admits {
            let report = |status: &mut RecordStatus<_>| {
                status.awaits_vm = is_missing;
                status.admitted |= admits;
                status.conditions.set_false(Ready, &waiting);
            };
            manager.edit_report(&mut task, report).await?;
        }
        return Ok(Next::OnChange);
    };
    // A VirtualMachine that has lost its id gets it back from its machine.
    let is_the_vm = |vm: &VirtualMachine| {
        Identity::of(vm).is_none_or(|own| own.id == K::task(&record).machine_id)
    };
    let machine_id = machine.and_then(|machine| machine.identity).map(|identity| identity.id);
    if vm.is_some_and(|vm| is_the_vm(&vm))
        || machine_id.as_ref() == Some(&K::task(&record).machine_id)
    {
        return Ok(Next::OnChange);
    }
    if !is_deleting(&task) {
        if let Some(problem) = without_vm {
            manager
                .report_on(&mut task, |conditions| conditions.set_false(Ready, &problem))
                .await?;
        }
    } else if !manager
        .api::<VirtualMachine>(&namespace)
        .get_opt(&name)
        .await?
        .is_some_and(|live| is_the_vm(&live))
    {
        manager.remove_finalizer(&task).await?;
    }
    Ok(Next::OnChange)
}

/// Records on a snapshot or a volume that its VM is protected, since admission sees one object at a
/// time. Returns the object as it is then.
async fn record_protection<K: Recorded>(
    context: &Context,
    object: &K,
    vm: Option<&str>,
) -> Result<K, Error> {
    let manager = &context.manager;
    let namespace = object.namespace().unwrap_or_default();
    let is_protected = |name: &&str| {
        context.vms.get(&key(&namespace, name)).is_some_and(|vm| vm.spec.deletion_protection)
    };
    let protector = vm.filter(is_protected);
    if object.annotations().get(annotation::PROTECTED_BY).map(String::as_str) == protector {
        return Ok(object.clone());
    }
    let patch = json!({"metadata": {"annotations": {annotation::PROTECTED_BY: protector}}});
    Ok(manager.patch(&manager.api(&namespace), object.meta(), patch).await?)
}

async fn volume(volume: Arc<VMVolume>, context: Arc<Context>) -> Result<Next, Error> {
    let manager = &context.manager;
    let record = volume.record();
    let holder = record.as_ref().and_then(|record| Some(&*record.holder.as_ref()?.name));
    let mut volume = record_protection(&context, &*volume, holder).await?;
    if let Some(problem) = volume.invalid_record() {
        manager.report_on(&mut volume, |conditions| conditions.set_false(Ready, &problem)).await?;
    } else if let Some(record) = record.as_ref().and_then(|it| {
        handed_over(&context, &volume, it).or_else(|| failed_over(&context, &volume, it))
    }) {
        manager.write_record(&mut volume, &record, true).await?;
    } else if is_deleting(&volume) {
        if record.is_none() || manager.is_only_leaving(&volume).await? {
            manager.remove_finalizer(&volume).await?;
        } else if volume.report().is_none_or(|it| !it.conditions.is(Ready, Status::False)) {
            // Its provider says nothing while it is down, or while the VM is paused.
            let new = banlieue_lifecycle::volume::conditions(&volume, false, None);
            manager.report_on(&mut volume, |old| old.mirror(Ready, new.get(Ready))).await?;
        }
    } else if record.is_none() {
        let conflict =
            earlier_record(&*context, &volume).map(|earlier| volume.conflict_with(&earlier));
        let report = |conditions: &mut Conditions| match &conflict {
            Some(conflict) => conditions.set_false(Ready, conflict),
            None => await_first_vm(conditions),
        };
        manager.report_on(&mut volume, report).await?;
    }
    Ok(Next::OnChange)
}

/// The record of a detached volume on the shared Provider that replaces its own. An attached one goes with its VM.
fn handed_over(
    context: &Context,
    volume: &VMVolume,
    record: &VolumeRecord,
) -> Option<VolumeRecord> {
    let namespace = volume
        .namespace()
        .filter(|own| *own == record.provider_namespace && record.holder.is_none())?;
    let old = Place::new(record.provider_key(), &record.failure_domain);
    let new = context.placements.look_at(&namespace, |view| {
        // A backup may name a Provider that has since been replaced and deleted.
        let lists_it = |heir: &Candidate<'_>| {
            let mut listed = heir.provider_info().provider.unclaimed_volumes().iter();
            listed.any(|it| it.id == record.id && it.failure_domain == heir.domain().name)
        };
        let heir = || view.heirs(record.provider_key()).into_iter().find(lists_it);
        let place = view.successor(&old).or_else(heir)?;
        let provider = &place.provider_info().provider;
        let class = provider.spec.capabilities.storage_class(&volume.spec.storage_class)?;
        view.tenant().may_use(provider, class).then(|| place.place())
    })?;
    Some(VolumeRecord {
        provider_namespace: new.provider_namespace,
        provider_name: new.provider,
        failure_domain: new.domain,
        ..record.clone()
    })
}

/// The record of a detached volume on another host that has its storage, once its own is fenced.
fn failed_over(
    context: &Context,
    volume: &VMVolume,
    record: &VolumeRecord,
) -> Option<VolumeRecord> {
    let home = context.providers.get(&key(&record.provider_namespace, &record.provider_name))?;
    if record.holder.is_some() || record.awaits_copy || !home.has_fenced(&record.failure_domain) {
        return None;
    }
    let mut others = context.providers.in_namespace(&record.provider_namespace);
    others.retain(|it| {
        it.shares_storage_with(&home, &volume.spec.storage_class) && !it.is_wholly_fenced()
    });
    let heir = others.iter().min_by_key(|it| {
        (!it.failure_domains().iter().all(|domain| it.reaches(domain)), it.name_any())
    })?;
    Some(VolumeRecord {
        provider_name: heir.name_any(),
        failure_domain: heir.failure_domains().first()?.name.clone(),
        ..record.clone()
    })
}

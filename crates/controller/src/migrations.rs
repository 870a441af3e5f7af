//! Writes VirtualMachineMigrations. The VirtualMachine's reconciler decides what they say, and this
//! one sees only to those that it never looks at.

use std::sync::Arc;
use std::time::Duration;

use banlieue_api::binding::Binding;
use banlieue_api::condition::ConditionType::Ready;
use banlieue_api::migration::{MigrationPhase, MigrationStatus, VirtualMachineMigration};
use banlieue_api::names::{annotation, finalizer};
use banlieue_api::stored;
use banlieue_api::vm::VirtualMachine;
use banlieue_lifecycle::vm::cold_migration::report::{
    MigrationWrite, final_status, migration_status,
};
use banlieue_runtime::objects::{finalizers, has_finalizer, is_deleting};
use banlieue_runtime::{Error, Manager, Next, key};
use kube::ResourceExt;
use serde_json::json;

use crate::context::Context;
use crate::wiring::{Loops, Trigger, Watches};

const RECHECK: Duration = Duration::from_secs(30);
/// Until the machine has been told that the migration is over.
const MACHINE_RECHECK: Duration = Duration::from_millis(100);

pub fn wire(loops: &mut Loops, watches: &mut Watches, vms: &Trigger<VirtualMachine>) {
    let migrations = loops.add("vmmigration", &mut watches.migrations, reconcile);
    migrations.on(&mut watches.vms, |migrations, change| {
        let is_migrating =
            |vm: &VirtualMachine| vm.annotations().contains_key(annotation::MIGRATION);
        if change.new.is_none() || change.old.is_some_and(is_migrating) {
            migrations.wake_beside(change.object, |it| it.vm_name() == change.object.name_any());
        }
    });
    vms.on(&mut watches.migrations, |vms, change| vms.wake(change.object, change.object.vm_name()));
}

async fn reconcile(
    migration: Arc<VirtualMachineMigration>,
    context: Arc<Context>,
) -> Result<Next, Error> {
    let (manager, namespace, name) =
        (&context.manager, migration.namespace().unwrap_or_default(), migration.vm_name());
    let is_begun = has_finalizer(&*migration, finalizer::MIGRATION);
    let vm = context.vms.get(&key(&namespace, name));
    let api = manager.api::<VirtualMachineMigration>(&namespace);
    let release = || manager.set_finalizer(&api, &*migration, finalizer::MIGRATION, false);
    let names_it = |binding: Option<Binding>| {
        binding.and_then(|it| it.cold_migration).is_some_and(|it| it.name == migration.name_any())
    };
    let is_named = vm.as_ref().is_some_and(|vm| names_it(Binding::of(&**vm)));
    if is_begun && migration.is_over() && !is_named {
        let machine = vm.and(context.machines.cached(&namespace, name));
        if machine.is_some_and(|it| !it.is_deleting && names_it(it.binding)) {
            return Ok(Next::After(MACHINE_RECHECK));
        }
        return Ok(release().await.map(|_| Next::OnChange)?);
    }
    if is_deleting(&*migration) {
        // A VirtualMachine that was orphaned has left both copies, which their Providers list as unclaimed.
        let is_orphaned = vm.is_none()
            && manager.api::<VirtualMachine>(&namespace).get_opt(name).await?.is_none();
        if is_begun && (is_orphaned || manager.is_uninstalling::<VirtualMachineMigration>().await?)
        {
            release().await?;
        }
        return Ok(Next::OnChange);
    }
    let waiting = |message| migration_status(&migration, MigrationPhase::Pending, Err(message));
    let binding = vm.as_ref().and_then(|vm| Binding::of(&**vm));
    let ahead = binding
        .as_ref()
        .and_then(|it| it.cold_migration.as_ref())
        .filter(|it| it.name != migration.name_any());
    let status = match (migration.record().map(|record| record.end), ahead) {
        (Err(problem), _) => {
            migration_status(&migration, MigrationPhase::Failed, Err(problem.message))
        }
        (Ok(Some(end)), _) => final_status(&migration, end),
        (_, Some(ahead)) => {
            waiting(format!("waiting for VirtualMachineMigration {} to end", ahead.name))
        }
        _ if binding.is_none() && !is_begun => {
            waiting(format!("waiting for VirtualMachine {name} to exist and be placed"))
        }
        _ => return Ok(Next::OnChange),
    };
    write_status(manager, &migration, status).await?;
    Ok(if migration.is_over() { Next::OnChange } else { Next::After(RECHECK) })
}

pub async fn write(manager: &Manager, write: MigrationWrite) -> Result<(), Error> {
    let MigrationWrite { mut migration, record, status, is_held } = write;
    let is_held_now = has_finalizer(&*migration, finalizer::MIGRATION);
    let is_held = is_held && (is_held_now || !is_deleting(&*migration));
    if is_held != is_held_now || migration.record().as_ref() != Ok(&record) {
        let metadata = json!({
            "annotations": {annotation::RECORD: stored::write(&record)},
            "finalizers": finalizers(&*migration, finalizer::MIGRATION, is_held),
        });
        let api =
            manager.api::<VirtualMachineMigration>(&migration.namespace().unwrap_or_default());
        migration =
            manager.patch(&api, &migration.metadata, json!({"metadata": metadata})).await?.into();
    }
    if is_deleting(&*migration) && !is_held {
        return Ok(());
    }
    write_status(manager, &migration, status).await
}

async fn write_status(
    manager: &Manager,
    migration: &VirtualMachineMigration,
    status: MigrationStatus,
) -> Result<(), Error> {
    let old = migration.status.clone().unwrap_or_default();
    if old == status {
        return Ok(());
    }
    let new = VirtualMachineMigration { status: Some(status.clone()), ..migration.clone() };
    let api = manager.api(&migration.namespace().unwrap_or_default());
    if manager.replace_status(&api, &new).await?.is_some() {
        manager.events.transitions(&new, &old.conditions, &status.conditions, &[Ready]).await;
    }
    Ok(())
}

//! Wakes the VMs that a change to a class, an image, a clone's source or a Provider's credentials affects.

use std::collections::HashSet;

use banlieue_api::backup::VirtualMachineBackup;
use banlieue_api::class::VMClass;
use banlieue_api::identity::Identity;
use banlieue_api::image::VMImage;
use banlieue_api::names::annotation;
use banlieue_api::provider::Provider;
use banlieue_api::snapshot::VirtualMachineSnapshot;
use banlieue_api::vm::VirtualMachine;
use banlieue_lifecycle::vm::source::{backup_name, snapshot_name};
use banlieue_runtime::objects::{Object, is_deleting};
use banlieue_runtime::{Change, Store, key};
use kube::ResourceExt;

use crate::cache_check::is_unplaced;
use crate::wiring::{Trigger, differs, versions};

/// Even a VM that has pinned its class reports when that class has been edited.
pub fn class(vms: &Trigger<VirtualMachine>, change: &Change<'_, VMClass>) {
    let name = change.object.name_any();
    if has_new_spec(change) {
        vms.wake_where(|vm| vm.spec.class_ref.name == name);
    }
}

/// A row of the status concerns the namespaces that its Provider serves, and matters only until a VM has been created.
pub fn image(
    vms: &Trigger<VirtualMachine>,
    providers: &Store<Provider>,
    change: &Change<'_, VMImage>,
) {
    let [old, new] = [change.old, change.new].map(|image| image.map_or(&[][..], VMImage::rows));
    let changed = old.iter().chain(new).filter(|row| !old.contains(row) || !new.contains(row));
    let is_shared = changed.clone().any(|row| {
        providers
            .get(&key(&row.provider_namespace, &row.provider_name))
            .is_some_and(|it| it.is_shared())
    });
    let namespaces: HashSet<_> = changed.map(|row| row.provider_namespace.as_str()).collect();
    let has_new_spec = has_new_spec(change);
    if namespaces.is_empty() && !has_new_spec {
        return;
    }
    vms.wake_where(|vm| {
        let is_uncreated = || {
            !vm.annotations().contains_key(annotation::PROVIDER_ID) || Identity::of(vm).is_none()
        };
        let has_new_row =
            is_shared || vm.metadata.namespace.as_deref().is_some_and(|it| namespaces.contains(it));
        let name = change.object.metadata.name.as_deref();
        (vm.spec.image_name() == name && (has_new_spec || (has_new_row && is_uncreated())))
            || (vm.spec.rescue_image_name() == name && (has_new_spec || has_new_row))
    });
}

/// A Secret that a Provider logs in with is refused as user data and as SSH keys.
pub fn login(vms: &Trigger<VirtualMachine>, change: &Change<'_, Provider>) {
    if differs(change, |provider| Vec::from_iter(provider.logins())) {
        vms.wake_beside(change.object, |vm| {
            let secret = vm.spec.user_data.as_ref().and_then(|source| source.secret_ref.as_ref());
            let mut secrets =
                vm.spec.ssh_keys.iter().map(|source| &source.secret_ref).chain(secret);
            secrets.any(|secret| versions(change).any(|it| it.logs_in_with(&secret.name)))
        });
    }
}

/// Whether the object was created, deleted, marked for deletion or given a new spec.
fn has_new_spec<K: Object>(change: &Change<'_, K>) -> bool {
    differs(change, |object| (object.uid(), object.meta().generation, is_deleting(object)))
}

pub fn snapshot(vms: &Trigger<VirtualMachine>, change: &Change<'_, VirtualMachineSnapshot>) {
    vms.wake_beside(change.object, |vm| snapshot_name(vm) == change.object.metadata.name);
}

pub fn backup(vms: &Trigger<VirtualMachine>, change: &Change<'_, VirtualMachineBackup>) {
    vms.wake_beside(change.object, |vm| backup_name(vm) == change.object.metadata.name.as_deref());
}

/// A clone waits while its original migrates.
pub fn original(vms: &Trigger<VirtualMachine>, change: &Change<'_, VirtualMachine>) {
    let is_migrating = |vm: &VirtualMachine| vm.annotations().contains_key(annotation::MOVE);
    let was_migrating = change.old.is_some_and(is_migrating);
    if was_migrating && !change.new.is_some_and(is_migrating) {
        vms.wake_beside(change.object, |vm| vm.spec.source.is_some() && is_unplaced(vm));
    }
}

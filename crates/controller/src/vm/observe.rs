//! Gathers what the decisions about a VirtualMachine look at.

use std::sync::Arc;

use banlieue_api::backup::VirtualMachineBackup;
use banlieue_api::class::VMClass;
use banlieue_api::common::KeyRef;
use banlieue_api::condition::Problem;
use banlieue_api::identity::{Identity, random_tag};
use banlieue_api::image::VMImage;
use banlieue_api::migration::VirtualMachineMigration;
use banlieue_api::provider::{Provider, ProviderKey};
use banlieue_api::provider_class::ProviderClass;
use banlieue_api::snapshot::VirtualMachineSnapshot;
use banlieue_api::ssh_keys::{self, AuthorizedKeys};
use banlieue_api::user_data;
use banlieue_api::vm::VirtualMachine;
use banlieue_api::volume::VMVolume;
use banlieue_lifecycle::vm::{
    Catalog, FreshIds, MachineKind, MachineView, Observation, Query, SshKeys, UserData,
};
use banlieue_runtime::{Error, key};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;

use crate::context::Context;
use crate::sources::{SourceKey, SourceKind};

/// This makes no request. [`answer`] adds whatever a decision asks for beyond the caches.
pub fn observe(context: &Context, vm: Arc<VirtualMachine>) -> Observation<'_> {
    let identity = Identity::issue(&vm.namespace().unwrap_or_default(), &vm.name_any());
    let fresh = FreshIds { identity, migration: random_tag() };
    Observation::new(context, vm, banlieue_api::env::now(), fresh)
}

pub async fn answer(
    context: &Context,
    seen: &mut Observation<'_>,
    query: Query,
) -> Result<(), Error> {
    match query {
        Query::Uninstalling => {
            seen.is_uninstalling = Some(context.manager.is_uninstalling::<VirtualMachine>().await?);
        }
        Query::Machine => {
            seen.machine = context.machines.fetch(&seen.namespace, &seen.name).await?;
            seen.is_machine_live = true;
        }
        Query::SshKeys => seen.ssh_keys = read_ssh_keys(context, seen).await?,
        Query::UserData => seen.user_data = read_user_data(context, seen).await?,
    }
    Ok(())
}

async fn read_user_data(context: &Context, seen: &Observation<'_>) -> Result<UserData, Error> {
    let Some((kind, KeyRef { name, key })) = SourceKind::named_by(&seen.vm.spec) else {
        return Ok(UserData::None);
    };
    let is_secret = kind == SourceKind::Secret;
    if is_secret && context.is_provider_login(&seen.namespace, name) {
        return Ok(UserData::Unusable(user_data::credentials_refused(name)));
    }
    let content = context.sources.read(&seen.vm, SourceKey::new(kind, &*seen.vm, name)).await?;
    let data = content.as_ref().map(|content| &content.data);
    let text = user_data::from_object(&format!("{kind:?} {name}"), data, key.as_deref());
    Ok(text.map_or_else(UserData::Unusable, |text| UserData::Text { text, is_secret }))
}

async fn read_ssh_keys(context: &Context, seen: &Observation<'_>) -> Result<SshKeys, Error> {
    let mut keys = AuthorizedKeys::default();
    for source in &seen.vm.spec.ssh_keys {
        let name = &source.secret_ref.name;
        if context.is_provider_login(&seen.namespace, name) {
            let message =
                format!("a Provider logs in with Secret {name}; put the public keys in another");
            return Ok(SshKeys::Unusable(ssh_keys::invalid(message)));
        }
        let secret = SourceKey::new(SourceKind::Secret, &*seen.vm, name);
        let content = context.sources.read(&seen.vm, secret).await?;
        if let Err(problem) = keys.add(source, content.as_ref().map(|content| &content.data)) {
            return Ok(SshKeys::Unusable(problem));
        }
    }
    Ok(SshKeys::Read(keys))
}

impl Catalog for Context {
    fn class(&self, name: &str) -> Option<Arc<VMClass>> {
        self.classes.get(&ObjectRef::new(name))
    }

    fn image(&self, name: &str) -> Option<Arc<VMImage>> {
        self.images.get(&ObjectRef::new(name))
    }

    fn provider_class(&self, name: &str) -> Option<Arc<ProviderClass>> {
        self.provider_classes.get(&ObjectRef::new(name))
    }

    fn provider(&self, (namespace, name): ProviderKey<'_>) -> Option<Arc<Provider>> {
        self.providers.get(&key(namespace, name))
    }

    fn providers(&self, namespace: &str) -> Vec<Arc<Provider>> {
        self.tenants.providers(namespace)
    }

    fn volume(&self, namespace: &str, name: &str) -> Option<Arc<VMVolume>> {
        self.volumes.get(&key(namespace, name))
    }

    fn vm(&self, namespace: &str, name: &str) -> Option<Arc<VirtualMachine>> {
        self.vms.get(&key(namespace, name))
    }

    fn backup(&self, namespace: &str, name: &str) -> Option<Arc<VirtualMachineBackup>> {
        self.backups.get(&key(namespace, name))
    }

    fn snapshot(&self, namespace: &str, name: &str) -> Option<Arc<VirtualMachineSnapshot>> {
        self.snapshots.get(&key(namespace, name))
    }

    fn snapshots(&self, namespace: &str, vm: &str) -> Vec<Arc<VirtualMachineSnapshot>> {
        let all = self.snapshots.in_namespace(namespace).into_iter();
        all.filter(|snapshot| snapshot.spec.virtual_machine_ref.name == vm).collect()
    }

    fn backups(&self, namespace: &str, vm: &str) -> Vec<Arc<VirtualMachineBackup>> {
        let all = self.backups.in_namespace(namespace).into_iter();
        all.filter(|backup| backup.spec.virtual_machine_ref.name == vm).collect()
    }

    fn migrations(&self, namespace: &str, vm: &str) -> Vec<Arc<VirtualMachineMigration>> {
        self.migrations
            .in_namespace(namespace)
            .into_iter()
            .filter(|it| it.vm_name() == vm)
            .collect()
    }

    fn job(&self, namespace: &str, name: &str) -> Option<Arc<Job>> {
        self.jobs.get(&key(namespace, name))
    }

    fn machine(&self, namespace: &str, name: &str) -> Option<MachineView> {
        self.machines.cached(namespace, name)
    }

    fn saw_deletion_cascade(&self, vm: &VirtualMachine) -> bool {
        self.cascading_deletions.contains(vm)
    }

    fn started_at(&self) -> Timestamp {
        self.started_at
    }

    fn kind(&self, backend: &str) -> Result<MachineKind, Problem> {
        Ok(self.machines.client(backend)?.kind())
    }
}

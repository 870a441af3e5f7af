//! Keeps the Secrets and ConfigMaps that a Provider logs in with for as long as it has VMs.
//! Only their metadata is ever read.

use banlieue_api::identity::tag;
use banlieue_api::names::{finalizer, label};
use banlieue_api::provider::Provider;
use banlieue_runtime::Store;
use banlieue_runtime::objects::{Object, finalizers, has_finalizer, if_found, is_deleting};
use banlieue_runtime::{Cache, Error, Manager, Waker, Watch, key};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::ResourceExt;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher;
use serde_json::json;

use crate::manifests::owner;

pub struct CredentialFinalizers {
    secrets: Finalizers<Secret>,
    config_maps: Finalizers<ConfigMap>,
}

/// Each Provider has its own, since several may share a Secret.
pub fn finalizer_of(provider: &Provider) -> String {
    format!("{}{}", finalizer::CREDENTIALS_PREFIX, tag(&owner(provider)))
}

impl CredentialFinalizers {
    pub fn start(manager: &Manager, waker: Waker<Provider>, providers: Store<Provider>) -> Self {
        Self {
            secrets: Finalizers::start(manager, waker.clone(), providers.clone()),
            config_maps: Finalizers::start(manager, waker, providers),
        }
    }

    pub async fn synced(&self) {
        tokio::join!(self.secrets.cache.synced(), self.config_maps.cache.synced());
    }

    /// Puts the Provider's finalizer on what it names now if it is `in_use`, and on nothing else.
    pub async fn update(&self, provider: &Provider, in_use: bool) -> Result<(), Error> {
        let (secrets, config_maps) =
            if in_use { provider.access_objects() } else { Default::default() };
        self.secrets.update(provider, &secrets).await?;
        self.config_maps.update(provider, &config_maps).await
    }

    /// Removes each of our finalizers that `is_stale` accepts.
    pub async fn release(&self, is_stale: impl Fn(&str) -> bool + Sync) -> Result<(), Error> {
        self.secrets.release(|finalizer, _| is_stale(finalizer)).await?;
        self.config_maps.release(|finalizer, _| is_stale(finalizer)).await
    }
}

struct Finalizers<K: Object<Scope = NamespaceResourceScope>> {
    manager: Manager,
    cache: Cache<PartialObjectMeta<K>>,
}

impl<K: Object<Scope = NamespaceResourceScope>> Finalizers<K> {
    fn start(manager: &Manager, waker: Waker<Provider>, providers: Store<Provider>) -> Self {
        let mut watch = Watch::<PartialObjectMeta<K>>::filtered(
            manager.served(),
            watcher::Config::default().labels(label::HELD),
        );
        watch.on_change(move |change| {
            waker.wake_where(&providers, |provider| {
                provider.metadata.namespace == change.object.metadata.namespace
            });
        });
        Self { manager: manager.clone(), cache: watch.start(manager) }
    }

    async fn update(&self, provider: &Provider, names: &[String]) -> Result<(), Error> {
        let namespace = provider.namespace().unwrap_or_default();
        let ours = finalizer_of(provider);
        for name in names {
            if self
                .cache
                .get(&key(&namespace, name))
                .is_some_and(|held| has_finalizer(&*held, &ours))
            {
                continue;
            }
            let object = self.manager.api::<K>(&namespace).get_metadata_opt(name).await?;
            if let Some(object) = object.filter(|object| !is_deleting(object)) {
                self.write(&object, finalizers(&object, &ours, true)).await?;
            }
        }
        self.release(|finalizer, name| finalizer == ours && !names.iter().any(|kept| kept == name))
            .await
    }

    async fn release(&self, is_stale: impl Fn(&str, &str) -> bool + Sync) -> Result<(), Error> {
        for object in self.cache.state() {
            let mut kept = object.finalizers().to_vec();
            kept.retain(|held| {
                !held.starts_with(finalizer::CREDENTIALS_PREFIX)
                    || !is_stale(held, &object.name_any())
            });
            if kept != object.finalizers() {
                self.write(&object, kept).await?;
            }
        }
        Ok(())
    }

    async fn write(
        &self,
        object: &PartialObjectMeta<K>,
        finalizers: Vec<String>,
    ) -> Result<(), Error> {
        let is_held = finalizers.iter().any(|held| held.starts_with(finalizer::CREDENTIALS_PREFIX));
        let patch = json!({"metadata": {"finalizers": finalizers, "labels": {label::HELD: is_held.then_some("true")}}});
        let api = self.manager.api::<PartialObjectMeta<K>>(&object.namespace().unwrap_or_default());
        if_found(self.manager.patch(&api, &object.metadata, patch).await)?;
        Ok(())
    }
}

//! Gathers what is needed to log in, from watches on single named objects.

use std::collections::BTreeMap;
use std::time::Duration;

use banlieue_api::common::KeyRef;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::names::key::CA_BUNDLE;
use banlieue_api::provider::{Connection, Provider};
use banlieue_runtime::objects::{Object, data_of_config_map, data_of_secret};
use banlieue_runtime::{Cache, Error, Manager, Waker, Watch, key};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;

const FIRST_LIST: Duration = Duration::from_secs(5);

type Data = BTreeMap<String, Vec<u8>>;

/// A change to any of this gives a new [`crate::Backend`]. It has no `Debug`, so that it cannot be logged.
#[derive(Clone, PartialEq)]
pub struct Access {
    pub connection: Connection,
    pub fallback_endpoints: Vec<String>,
    pub ca_bundle: Option<Vec<u8>>,
    credentials: Data,
}

impl Access {
    pub fn new(connection: Connection, credentials: Data) -> Self {
        let ca_bundle = connection
            .ca_bundle
            .as_ref()
            .and_then(|bundle| bundle.inline.clone())
            .map(String::into_bytes);
        Self { connection, fallback_endpoints: Vec::new(), ca_bundle, credentials }
    }

    /// Reads once what `AccessWatches` would follow.
    pub async fn fetch(
        manager: &Manager,
        provider: &Provider,
        needs_credentials: bool,
    ) -> Result<Self, Problem> {
        AccessWatches::default()
            .gather(&Follower { manager, waker: None, provider }, needs_credentials)
            .await
    }

    /// One key of the credentials Secret.
    pub fn credential(&self, key: &str) -> Result<&[u8], Problem> {
        self.optional_credential(key).ok_or_else(|| self.invalid(key, "is missing; add it"))
    }

    /// One line of text, without the line end or the byte-order mark that a file brings along.
    pub fn text_credential(&self, key: &str) -> Result<String, Problem> {
        let text = str::from_utf8(self.credential(key)?).unwrap_or_default();
        let line = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
        if line.is_empty() || line.contains(char::is_control) {
            return Err(self.invalid(key, "must be one line of UTF-8 text"));
        }
        Ok(line.into())
    }

    pub fn optional_credential(&self, key: &str) -> Option<&[u8]> {
        self.credentials.get(key).map(Vec::as_slice)
    }

    /// Blames one key of the credentials Secret.
    pub fn invalid(&self, key: &str, fault: &str) -> Problem {
        let secret = self.connection.credentials_ref.as_ref().map_or("", |secret| &secret.name);
        Problem::new(Reason::SecretInvalid, format!("key {key} of Secret {secret} {fault}"))
    }
}

#[derive(Default)]
pub struct AccessWatches {
    credentials: NamedWatch<Secret>,
    ca_secret: NamedWatch<Secret>,
    ca_config_map: NamedWatch<ConfigMap>,
}

impl AccessWatches {
    /// From now on, `waker` wakes the Provider when one of the objects that were read changes.
    pub async fn read(
        &mut self,
        manager: &Manager,
        waker: &Waker<Provider>,
        provider: &Provider,
        needs_credentials: bool,
    ) -> Result<Access, Problem> {
        self.gather(&Follower { manager, waker: Some(waker), provider }, needs_credentials).await
    }

    async fn gather(
        &mut self,
        follower: &Follower<'_>,
        needs_credentials: bool,
    ) -> Result<Access, Problem> {
        let provider = follower.provider;
        let connection = provider.spec.connection.clone();
        let credentials = match (&connection.credentials_ref, needs_credentials) {
            (_, false) => Data::new(),
            (Some(secret), true) => {
                self.credentials.read(follower, &secret.name, data_of_secret).await?
            }
            (None, true) => {
                let message = "this endpoint needs credentials; name their Secret in spec.connection.credentialsRef";
                return Err(Problem::new(Reason::SecretMissing, message));
            }
        };
        let bundle = connection.ca_bundle.clone().unwrap_or_default();
        let ca_bundle = match (bundle.secret_ref, bundle.config_map_ref) {
            (Some(source), _) => {
                Some(self.ca_secret.read_key(follower, &source, data_of_secret).await?)
            }
            (_, Some(source)) => {
                Some(self.ca_config_map.read_key(follower, &source, data_of_config_map).await?)
            }
            (None, None) => bundle.inline.map(String::into_bytes),
        };
        let fallback_endpoints = provider.spec.proxmox.fallback_endpoints.clone();
        Ok(Access { connection, fallback_endpoints, ca_bundle, credentials })
    }
}

struct Follower<'a> {
    manager: &'a Manager,
    /// Without one, nothing is watched.
    waker: Option<&'a Waker<Provider>>,
    provider: &'a Provider,
}

#[derive(Default)]
struct NamedWatch<K: Object>(Option<(String, Cache<K>)>);

impl<K: Object<Scope = NamespaceResourceScope>> NamedWatch<K> {
    async fn read(
        &mut self,
        follower: &Follower<'_>,
        name: &str,
        data: fn(&K) -> Data,
    ) -> Result<Data, Problem> {
        let namespace = follower.provider.namespace().unwrap_or_default();
        let missing = |cause: String| {
            Problem::new(
                Reason::SecretMissing,
                format!("waiting for {} {name}: {cause}", K::kind(&())),
            )
        };
        let Some(waker) = follower.waker else {
            let object = follower.manager.api::<K>(&namespace).get(name).await;
            return object
                .map(|object| data(&object))
                .map_err(|error| missing(Error::from(error).to_string()));
        };
        self.0.take_if(|(watched, _)| watched != name);
        let (_, cache) = self.0.get_or_insert_with(|| {
            let mut watch = Watch::named(follower.manager.api(&namespace), name);
            let waker = waker.clone();
            let provider = ObjectRef::from_obj(follower.provider);
            watch.on_change(move |_| waker.wake(provider.clone()));
            (name.into(), watch.start(follower.manager))
        });
        let _ = tokio::time::timeout(FIRST_LIST, cache.synced()).await;
        let object = cache
            .get(&key(&namespace, name))
            .ok_or_else(|| missing(cache.fault().unwrap_or_else(|| "it does not exist".into())))?;
        Ok(data(&object))
    }

    async fn read_key(
        &mut self,
        follower: &Follower<'_>,
        source: &KeyRef,
        data: fn(&K) -> Data,
    ) -> Result<Vec<u8>, Problem> {
        let key = source.key.as_deref().unwrap_or(CA_BUNDLE);
        self.read(follower, &source.name, data).await?.remove(key).ok_or_else(|| {
            let message = format!(
                "{} {} has no key {key}; put the CA bundle there",
                K::kind(&()),
                source.name
            );
            Problem::new(Reason::SecretInvalid, message)
        })
    }
}

//! Logs in to the other Providers of this one's namespace.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use banlieue_api::blueprint::Machine;
use banlieue_api::condition::Problem;
use banlieue_api::provider::Provider;
use banlieue_runtime::{Error, Manager};
use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;
use parking_lot::Mutex;

use crate::context::Context;
use crate::{Access, Backend, BackendError, Peer, Peers, Result, bail, failure};

fn unreachable(provider: &str, problem: &Problem) -> BackendError {
    failure!(Unreachable, "Provider {provider}: {problem}")
}

pub fn open<B: Backend>(provider: &str, access: &Access) -> Result<B> {
    B::open(access, Arc::new(|_| ())).map_err(|problem| unreachable(provider, &problem))
}

async fn fetch(manager: &Manager, name: &str) -> Result<Option<Provider>> {
    let provider = manager.served::<Provider>().get_opt(name).await;
    provider.map_err(|error| unreachable(name, &Error::from(error).problem()))
}

async fn access_of(
    manager: &Manager,
    provider: &Provider,
    needs_credentials: fn(&str) -> bool,
) -> Result<Access> {
    let name = provider.name_any();
    if provider.is_paused() {
        bail!(Busy, "Provider {name} is paused");
    }
    let needs_credentials = needs_credentials(&provider.spec.connection.endpoint);
    let access = Access::fetch(manager, provider, needs_credentials).await;
    access.map_err(|problem| unreachable(&name, &problem))
}

impl<B: Backend> Context<B> {
    /// Another Provider of this namespace, with that Provider's own credentials.
    pub async fn access_with(
        &self,
        name: &str,
        needs_credentials: fn(&str) -> bool,
    ) -> Result<(Provider, Access)> {
        let Some(provider) = fetch(&self.manager, name).await? else {
            bail!(Gone, "there is no Provider {name}");
        };
        let access = access_of(&self.manager, &provider, needs_credentials).await?;
        Ok((provider, access))
    }

    pub async fn open_peer(&self, name: &str) -> Result<B> {
        open(name, &self.access_with(name, B::needs_credentials).await?.1)
    }

    /// Those that are, or may be, of this backend.
    pub async fn other_providers(&self) -> Result<Vec<Provider>, Error> {
        let is_peer = |provider: &Provider| {
            let class = ObjectRef::new(&provider.spec.provider_class_ref.name);
            let class = self.provider_classes.get(&class);
            provider.name_any() != self.wakers.provider_name
                && provider.backend(class.as_deref()).is_none_or(|it| it == B::Machine::BACKEND)
        };
        let all = self.manager.served::<Provider>().list(&Default::default()).await?;
        Ok(all.into_iter().filter(is_peer).collect())
    }

    /// It asks once for each version of the spec. A Provider that comes later sees this one.
    pub async fn has_peers(&self, provider: &Provider) -> Result<bool, Error> {
        let generation = provider.metadata.generation;
        if let Some((_, known)) =
            self.has_peers.lock().filter(|(read_at, _)| *read_at == generation)
        {
            return Ok(known);
        }
        let has_peers = !self.other_providers().await?.is_empty();
        *self.has_peers.lock() = Some((generation, has_peers));
        Ok(has_peers)
    }
}

/// Keeps each connection open once it has been needed.
pub struct OpenPeers<B> {
    manager: Manager,
    open: Mutex<BTreeMap<String, (Access, Arc<B>)>>,
}

impl<B> OpenPeers<B> {
    pub fn new(manager: &Manager) -> Self {
        Self { manager: manager.clone(), open: Mutex::default() }
    }
}

#[async_trait]
impl<B: Backend> Peers<B> for OpenPeers<B> {
    async fn open(&self, name: &str) -> Result<Peer<B>> {
        let provider = match fetch(&self.manager, name).await? {
            Some(provider) if !provider.is_wholly_fenced() => provider,
            other => {
                self.open.lock().remove(name);
                return Ok(other.map_or(Peer::Gone, |_| Peer::Fenced));
            }
        };
        let access = access_of(&self.manager, &provider, B::needs_credentials).await?;
        let mut all = self.open.lock();
        let backend = match all.get(name).filter(|(known, _)| *known == access) {
            Some((_, backend)) => backend.clone(),
            None => Arc::new(open(name, &access)?),
        };
        all.insert(name.into(), (access, backend.clone()));
        Ok(Peer::Open(backend))
    }
}

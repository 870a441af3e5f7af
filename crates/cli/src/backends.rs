//! The backends behind one interface, so that the commands know none.

use std::marker::PhantomData;
use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use banlieue_api::blueprint::Machine;
use banlieue_api::provider::Provider;
use banlieue_controller::Previewer;
use banlieue_provider::{Access, Backend, BackendError, Discovery, Survey};

use crate::cluster::Cluster;

#[derive(Default)]
pub struct Backends(pub(crate) Vec<Box<dyn Driver>>);

impl Backends {
    pub fn with<B: Backend>(mut self) -> Self {
        self.0.push(Box::new(PhantomData::<B>));
        self
    }

    pub(crate) fn named(&self, name: &str) -> Result<&dyn Driver> {
        let found = self.0.iter().find(|driver| driver.name() == name);
        found.map(Box::as_ref).with_context(|| format!("this release has no backend {name}"))
    }
}

#[async_trait(?Send)]
pub(crate) trait Driver {
    fn name(&self) -> &'static str;
    fn needs_credentials(&self, endpoint: &str) -> bool;
    fn open(&self, access: &Access) -> Result<Box<dyn Session>>;
    /// Gives `previewer` the machines of this backend's kind.
    async fn add_machines(
        &self,
        cluster: &Cluster,
        namespaces: &[Option<String>],
        previewer: &mut Previewer,
    ) -> Result<()>;
}

#[async_trait(?Send)]
pub(crate) trait Session {
    fn survey(&self) -> Result<&dyn Survey, BackendError>;
    async fn look(&self, provider: &Provider) -> Result<Discovery, BackendError>;
    async fn log_out(&self);
}

#[async_trait(?Send)]
impl<B: Backend> Driver for PhantomData<B> {
    fn name(&self) -> &'static str {
        B::Machine::BACKEND
    }

    fn needs_credentials(&self, endpoint: &str) -> bool {
        B::needs_credentials(endpoint)
    }

    fn open(&self, access: &Access) -> Result<Box<dyn Session>> {
        Ok(Box::new(B::open(access, Arc::new(|_| ()))?))
    }

    async fn add_machines(
        &self,
        cluster: &Cluster,
        namespaces: &[Option<String>],
        previewer: &mut Previewer,
    ) -> Result<()> {
        previewer.add(cluster.list_in::<B::Machine>(namespaces).await?);
        Ok(())
    }
}

#[async_trait(?Send)]
impl<B: Backend> Session for B {
    fn survey(&self) -> Result<&dyn Survey, BackendError> {
        Backend::survey(self)
    }

    async fn look(&self, provider: &Provider) -> Result<Discovery, BackendError> {
        self.discover(provider).await
    }

    async fn log_out(&self) {
        self.close().await;
    }
}

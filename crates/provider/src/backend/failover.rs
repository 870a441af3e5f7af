//! The capability of hosts with a Provider each to share storage, and to restart each other's VMs.

use std::sync::Arc;

use async_trait::async_trait;
use banlieue_api::provider::Provider;

use crate::{Backend, FailoverOrder, MachineScope, Migration, MigrationProgress, Result, Vm};

#[async_trait]
pub trait Failovers<B: Backend>: Sync {
    /// It is called once, before any other call, on a Provider's own backend.
    fn set_peers(&self, peers: Arc<dyn Peers<B>>);

    /// Called after each discovery. Marks the host's storage if the namespace `has_peers` or another
    /// host has marked it, and removes the definitions of VMs that have failed over. Returns whether
    /// that has changed anything.
    async fn tend_shared_storage(&self, provider: &Provider, has_peers: bool) -> Result<bool>;

    /// Writes or deletes the copy of the VM's definition. See [`crate::Hardware::needs_saving`].
    async fn save_definition(&self, scope: &MachineScope<'_, B>, vm: &Vm<B>) -> Result<()>;

    /// Takes the step that [`FailoverOrder::next_step`] names. It makes no call to this host.
    async fn fail_over(
        &self,
        scope: &MachineScope<'_, B>,
        migration: &Migration<'_, B>,
        order: FailoverOrder,
    ) -> Result<MigrationProgress>;
}

/// The other Providers of the namespace.
#[async_trait]
pub trait Peers<B>: Send + Sync {
    /// It asks the API server each time.
    async fn open(&self, provider: &str) -> Result<Peer<B>>;
}

pub enum Peer<B> {
    Open(Arc<B>),
    Fenced,
    /// There is no such Provider.
    Gone,
}

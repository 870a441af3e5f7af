//! Restarts the VMs of a fenced host on another that shares their pool.
//! [`FailoverOrder`] describes the steps.

mod readiness;
mod saved;
mod stale;
mod takeover;

use std::sync::Arc;

use async_trait::async_trait;
use banlieue_api::provider::Provider;
use banlieue_provider::{
    FailoverOrder, Failovers, Migration, MigrationProgress, Peers, Result, Vm,
};

pub use self::readiness::{apply, observe};
pub use self::stale::{has_left, was_given_up};
use crate::listing::Listing;
use crate::migration::Target;
use crate::{Libvirt, MachineScope};

#[async_trait]
impl Failovers<Self> for Libvirt {
    fn set_peers(&self, peers: Arc<dyn Peers<Self>>) {
        self.sessions.peers.get_or_init(|| peers);
    }

    async fn tend_shared_storage(&self, provider: &Provider, has_peers: bool) -> Result<bool> {
        let session = self.session().await?;
        let listing = Listing::read(&session.rpc, |_| false).await?;
        let has_removed = stale::remove_all(&session, provider, &listing).await?;
        Ok(session.mark_pools(provider, &listing, has_peers).await? || has_removed)
    }

    async fn save_definition(&self, scope: &MachineScope<'_>, vm: &Vm<Self>) -> Result<()> {
        let _storage = self.storage.lock().await;
        readiness::save(&self.own(scope, vm).await?).await
    }

    async fn fail_over(
        &self,
        scope: &MachineScope<'_>,
        migration: &Migration<'_, Self>,
        order: FailoverOrder,
    ) -> Result<MigrationProgress> {
        let target = Target::reach(migration).await?;
        let _turn = self.failovers.lock().await;
        takeover::step(self, scope, &target, &migration.target.id, order).await
    }
}

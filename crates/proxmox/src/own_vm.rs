//! A machine's own VM. Every change to it starts from a fresh read that checks the mark, and is
//! guarded by the digest of that read.

use banlieue_provider::{BackendError, Vm};

use crate::api::{Params, Place, VmStatus};
use crate::cluster::Cluster;
use crate::config::Config;
use crate::mark::MachineMark;
use crate::{MachineScope, Proxmox, Result, notes};

#[derive(Clone, Copy)]
pub struct OwnVm<'a> {
    pub cluster: &'a Cluster,
    pub scope: &'a MachineScope<'a>,
    pub place: &'a Place,
}

impl Proxmox {
    pub(crate) fn own<'a>(&'a self, scope: &'a MachineScope<'a>, vm: &'a Vm<Self>) -> OwnVm<'a> {
        OwnVm { cluster: &self.cluster, scope, place: &vm.handle.place }
    }
}

impl OwnVm<'_> {
    /// Reads the config, with its pending changes. Fails unless the VM still has the machine's mark.
    pub async fn read(self) -> Result<(Config, MachineMark)> {
        let config = self.cluster.config(self.place).await?;
        notes::check_undamaged(self.place, &config)?;
        match MachineMark::on(self.place.vmid, &config) {
            Some(mark) if mark.common.identity() == *self.scope.identity => {
                Ok((config, mark.seen_from(&self.place.node)))
            }
            _ => Err(BackendError::mark_lost(self.place)),
        }
    }

    /// [`OwnVm::read`], for a caller that does not need the mark.
    pub async fn config(self) -> Result<Config> {
        Ok(self.read().await?.0)
    }

    /// The config without its pending changes. This does not check the mark.
    pub async fn live_config(self) -> Result<Config> {
        self.cluster.api.live_config(self.place).await
    }

    pub async fn status(self) -> Result<VmStatus> {
        self.cluster.api.status(self.place).await
    }

    pub async fn configure(self, seen: &Config, changes: Params) -> Result<()> {
        self.cluster.api.configure(self.place, seen, changes).await
    }

    pub async fn annotate(self, seen: &Config, changes: Params) -> Result<()> {
        self.cluster.api.annotate(self.place, seen, changes).await
    }

    pub async fn write_mark(self, seen: &Config, mark: &MachineMark) -> Result<()> {
        self.annotate(seen, mark.written_into(seen)).await
    }

    pub async fn resize(self, seen: &Config, slot: &str, gib: u32) -> Result<()> {
        self.cluster.api.resize(self.place, seen, slot, gib).await
    }
}

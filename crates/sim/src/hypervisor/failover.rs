//! Sites that share their disks, and restart each other's VMs. Nothing here keeps two from writing to one
//! disk, so that the reconcilers have to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use banlieue_api::common::PowerState;
use banlieue_api::provider::Provider;
use banlieue_provider::{
    ErrorKind, FailoverOrder, FailoverStep, Failovers, MachineScope, Migration, MigrationProgress,
    Peer, Peers, Vm,
};

use super::backend::Sim;
use super::state::{Domain, Result, SiteState, Sites, fail};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SharedPool {
    pub name: String,
    /// The Provider of each site that has left its mark.
    pub providers: BTreeMap<String, String>,
    /// These two are by UUID and site.
    pub definitions: BTreeMap<(String, String), Domain>,
    pub stale: BTreeSet<(String, String)>,
}

/// Gives every site of a pool what one of them has just written to it.
pub(super) fn mirror(before: &Sites, sites: &mut Sites) {
    for (name, old) in before.iter().filter(|(_, site)| site.pool.is_some()) {
        let new = sites[name].clone();
        if (&old.disks, &old.pool) != (&new.disks, &new.pool) {
            for other in sites.values_mut().filter(|other| other.shares_pool_with(&new)) {
                (other.disks, other.pool) = (new.disks.clone(), new.pool.clone());
            }
            return;
        }
    }
}

fn definition_of(vm: &Domain) -> Domain {
    Domain {
        power: PowerState::PoweredOff,
        was_shut_down_by_guest: false,
        migration: None,
        ..vm.clone()
    }
}

impl SiteState {
    pub(super) fn shares_pool_with(&self, other: &Self) -> bool {
        self.pool
            .as_ref()
            .zip(other.pool.as_ref())
            .is_some_and(|(own, theirs)| own.name == theirs.name)
    }

    /// What the pool should have of a VM on this site, and whether it has that.
    pub(super) fn saving(
        &self,
        site: &str,
        uuid: &str,
        is_highly_available: bool,
    ) -> (Option<Domain>, bool) {
        let Some(pool) = &self.pool else { return (None, true) };
        let wanted = self.vms.get(uuid).filter(|_| is_highly_available).map(definition_of);
        let is_saved = pool.definitions.get(&(uuid.into(), site.into())) == wanted.as_ref();
        (wanted, is_saved)
    }

    pub(super) fn has_left(&self, site: &str, uuid: &str) -> bool {
        self.pool.as_ref().is_some_and(|pool| pool.stale.contains(&(uuid.into(), site.into())))
            && self.vms.get(uuid).is_some_and(|vm| vm.power == PowerState::PoweredOff)
    }

    /// Deletes every copy of the definition. The sites other than `keeper` that had one drop the VM.
    pub(super) fn withdraw(&mut self, uuid: &str, keeper: &str) {
        let Some(pool) = &mut self.pool else { return };
        let copies = pool.definitions.extract_if(.., |key, _| key.0 == uuid).map(|(key, _)| key);
        pool.stale.extend(copies.filter(|key| key.1 != keeper));
    }

    fn remove_stale(&mut self, site: &str) -> bool {
        let stale =
            Vec::from_iter(self.vms.keys().filter(|uuid| self.has_left(site, uuid)).cloned());
        self.vms.retain(|uuid, _| !stale.contains(uuid));
        self.pool.iter_mut().for_each(|pool| pool.stale.retain(|key| key.1 != site));
        !stale.is_empty()
    }
}

#[async_trait]
impl Failovers<Self> for Sim {
    fn set_peers(&self, peers: Arc<dyn Peers<Self>>) {
        self.1.get_or_init(|| peers);
    }

    async fn tend_shared_storage(&self, provider: &Provider, _: bool) -> Result<bool> {
        let site = &self.0.site;
        let is_due = |pool: &SharedPool| {
            !pool.providers.contains_key(site) || pool.stale.iter().any(|it| it.1 == *site)
        };
        if !self.0.world.lock().sites.get(site).and_then(|it| it.pool.as_ref()).is_some_and(is_due)
        {
            return Ok(false);
        }
        let tend = |state: &mut SiteState| {
            state.remove_stale(site);
            state
                .pool
                .as_mut()
                .map(|pool| pool.providers.insert(site.clone(), provider.key().1.into()));
            Ok(true)
        };
        self.0.change("tend", tend).await
    }

    async fn save_definition(&self, scope: &MachineScope<'_, Self>, vm: &Vm<Self>) -> Result<()> {
        let (site, uuid) = (&self.0.site, &vm.hardware_uuid);
        self.withdraw(uuid).await?;
        let save = |state: &mut SiteState| {
            let (wanted, _) = state.saving(site, uuid, scope.failover().is_some());
            let entry = wanted.map(|vm| ((uuid.clone(), site.clone()), vm));
            state.pool.iter_mut().for_each(|pool| pool.definitions.extend(entry.clone()));
            Ok(())
        };
        self.0.change("save definition", save).await
    }

    async fn fail_over(
        &self,
        scope: &MachineScope<'_, Self>,
        migration: &Migration<'_, Self>,
        order: FailoverOrder,
    ) -> Result<MigrationProgress> {
        let there = &migration.destination.as_ref().map_err(Clone::clone)?.backend.0;
        let (uuid, ends) = (&scope.smbios_uuid().to_string(), [&*self.0.site, &*there.site]);
        let state = there
            .change("remove stale", |state| Ok((state.remove_stale(ends[1]), state.clone()).1))
            .await?;
        let pool = state.pool.unwrap_or_default();
        let holders =
            Vec::from_iter(pool.definitions.keys().filter(|key| key.0 == *uuid).map(|key| &*key.1));
        let runs = state.vms.get(uuid).map(|vm| vm.power != PowerState::PoweredOff);
        let own = (uuid.clone(), there.site.clone());
        match order.next_step(runs, &holders, ends) {
            FailoverStep::Refuse(cause) => return Ok(MigrationProgress::Unsuitable(cause)),
            FailoverStep::Discard => {
                let discard = |state: &mut SiteState| {
                    state.pool.as_mut().map(|pool| pool.definitions.remove(&own));
                    Ok(state.vms.remove(uuid))
                };
                return there
                    .change("discard", discard)
                    .await
                    .map(|_| MigrationProgress::cancelled());
            }
            FailoverStep::Define { holder } => {
                if let Some(peers) = self.1.get().filter(|_| !ends.contains(&holder))
                    && !matches!(peers.open(&pool.providers[holder]).await?, Peer::Fenced)
                {
                    return fail(ErrorKind::Invalid, format!("{holder} is not fenced"));
                }
                let vm = &pool.definitions[&(uuid.clone(), holder.into())];
                let save = |state: &mut SiteState| {
                    Ok(state.pool.as_mut().map(|it| it.definitions.insert(own, vm.clone())))
                };
                there.change("save definition", save).await?;
                there
                    .change("define", |state| Ok(state.vms.insert(uuid.clone(), vm.clone())))
                    .await?;
            }
            FailoverStep::Commit => {}
        }
        let commit = |state: &mut SiteState| {
            let Some(pool) = &mut state.pool else { return Ok(()) };
            let others =
                pool.definitions.extract_if(.., |key, _| key.0 == *uuid && key.1 != there.site);
            pool.stale.extend(others.map(|(key, _)| key));
            Ok(())
        };
        there.change("commit", commit).await.map(|()| MigrationProgress::Arrived)
    }
}

impl Sim {
    pub(super) async fn withdraw(&self, uuid: &str) -> Result<()> {
        if self.0.world.lock().sites.get(&self.0.site).is_none_or(|site| site.pool.is_none()) {
            return Ok(());
        }
        let withdraw = |state: &mut SiteState| {
            state.withdraw(uuid, &self.0.site);
            Ok(())
        };
        self.0.change("withdraw definition", withdraw).await
    }
}

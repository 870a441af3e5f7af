//! The way from a provider to a site, on which faults happen.

use std::sync::{Arc, Weak};

use banlieue_provider::{BackendEvent, ErrorKind, Notify};
use tokio::time::sleep;

use super::state::{Result, fail};
use super::{SiteState, Sites};
use crate::faults::{Fault, Loss, latency};
use crate::world::{self, Shared, World};

type Listener = Weak<dyn Fn(BackendEvent<'_>) + Send + Sync>;

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub changes: usize,
    /// The calls that only read.
    pub looks: usize,
}

#[derive(Default)]
pub struct Link {
    pub is_cut: bool,
    /// Lets so many changes through, loses the next, and cuts the link.
    pub trap: Option<(usize, Loss)>,
    pub counts: Counts,
    listeners: Vec<Listener>,
}

impl Link {
    pub fn tell<'a>(&self, event: impl Fn() -> BackendEvent<'a>) {
        let listeners = self.listeners.iter().filter_map(Weak::upgrade);
        listeners.filter(|_| !self.is_cut).for_each(|listener| listener(event()));
    }

    fn spring_trap(&mut self) -> Option<Fault> {
        let (spared, loss) = self.trap.take()?;
        self.trap = spared.checked_sub(1).map(|spared| (spared, loss));
        self.is_cut = spared == 0;
        self.is_cut.then_some(Fault { loss, is_crash: false })
    }
}

#[derive(Clone)]
pub(super) struct Connection {
    pub world: Shared,
    pub site: String,
    pub has_only_core: bool,
    /// The cluster and the process that the endpoint names, if it does.
    caller: Option<(usize, String)>,
    _notify: Notify,
}

impl Connection {
    /// `endpoint` is `https://SITE`, or `https://SITE/CLUSTER/PROCESS` so that changes can be traced.
    pub fn open(endpoint: &str, notify: Notify) -> Self {
        let mut parts = endpoint.trim_start_matches("https://").splitn(3, '/');
        let site = parts.next().unwrap_or_default().to_owned();
        let caller =
            parts.next().and_then(|it| it.parse().ok()).zip(parts.next().map(String::from));
        let world = world::current();
        if let Some(link) = world.lock().links.get_mut(&site) {
            link.listeners.retain(|listener| listener.strong_count() > 0);
            link.listeners.push(Arc::downgrade(&notify));
        }
        let has_only_core = world.lock().sites.get(&site).is_some_and(|it| it.has_only_core);
        Self { world, site, has_only_core, caller, _notify: notify }
    }

    pub async fn read<T>(&self, work: impl FnOnce(&SiteState) -> Result<T>) -> Result<T> {
        self.call(false, |world| world.sites.get(&self.site).map_or_else(unreachable, work)).await
    }

    pub async fn change<T>(
        &self,
        what: &str,
        work: impl FnOnce(&mut SiteState) -> Result<T>,
    ) -> Result<T> {
        let cluster = self.caller.as_ref().map(|(cluster, _)| *cluster);
        let work = |sites: &mut Sites| sites.get_mut(&self.site).map_or_else(unreachable, work);
        self.call(true, |world| world.change(cluster, what, work)).await
    }

    async fn call<T>(
        &self,
        is_change: bool,
        work: impl FnOnce(&mut World) -> Result<T>,
    ) -> Result<T> {
        sleep(latency()).await;
        let outcome = self.deliver(is_change, work);
        sleep(latency()).await;
        outcome
    }

    fn deliver<T>(&self, is_change: bool, work: impl FnOnce(&mut World) -> Result<T>) -> Result<T> {
        let world = &mut *self.world.lock();
        let Some(link) = world.links.get_mut(&self.site).filter(|link| !link.is_cut) else {
            return unreachable();
        };
        link.counts.changes += usize::from(is_change);
        link.counts.looks += usize::from(!is_change);
        let trapped = if is_change { link.spring_trap() } else { None };
        let Some(fault) = trapped.or_else(|| world.faults.draw(is_change)) else {
            return work(world);
        };
        if fault.loss == Loss::Reply {
            drop(work(world));
        }
        world.log(format_args!("{:?} at {}: {fault:?}", self.caller, self.site));
        if let Some(life) =
            self.caller.as_ref().and_then(|it| world.lives.get(it)).filter(|_| fault.is_crash)
        {
            life.crash();
        }
        fail(ErrorKind::OutcomeUnknown, "the connection was lost")
    }
}

fn unreachable<T>() -> Result<T> {
    fail(ErrorKind::Unreachable, "the site does not answer")
}

impl World {
    /// Changes the sites, and tells the providers. A change by a `cluster` is held against the promises.
    pub(crate) fn change<T>(
        &mut self,
        cluster: Option<usize>,
        what: &str,
        work: impl FnOnce(&mut Sites) -> T,
    ) -> T {
        let before = self.sites.clone();
        let outcome = work(&mut self.sites);
        super::failover::mirror(&before, &mut self.sites);
        let mut changed = Vec::new();
        for ((name, old), new) in before.iter().zip(self.sites.values()) {
            let differing = |one: &'_ SiteState, other: &SiteState| {
                let vms = one.vms.iter().filter(|(uuid, vm)| other.vms.get(*uuid) != Some(vm));
                Vec::from_iter(vms.map(|(_, vm)| (vm.name.clone(), vm.mark.clone())))
            };
            for (vm, mark) in [differing(old, new), differing(new, old)].concat() {
                mark.zip(self.links.get(name))
                    .inspect(|(mark, link)| link.tell(|| BackendEvent::Vm(&mark.identity)));
                changed.push(format!("{name}/{vm}"));
            }
        }
        changed.dedup();
        self.log(format_args!("{cluster:?} HYPERVISOR {what} {}", changed.join(" ")));
        if let (Some(auditor), Some(cluster)) = (&mut self.auditor, cluster)
            && let Err(violation) =
                auditor.check_change(cluster, &self.clusters[cluster], &before, &self.sites)
        {
            self.fail(violation);
        }
        // A guest that has only just started has data too.
        if !changed.is_empty() {
            self.let_guests_write();
        }
        outcome
    }
}

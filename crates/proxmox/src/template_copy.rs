//! Proxmox clones from one node to another only on shared storage, so any other node gets a copy of
//! the template, once.

use std::collections::HashMap;
use std::sync::Arc;

use banlieue_api::identity::tag;
use banlieue_provider::{During, ErrorKind, bail, failure};
use parking_lot::Mutex;

use crate::api::{Place, params};
use crate::cluster::Cluster;
use crate::config::{Config, Drive};
use crate::mark::CopyMark;
use crate::storage::{Storage, Storages};
use crate::template::Template;
use crate::{MachineScope, Result};

/// What can change in a template without changing its clones.
const INCIDENTAL: [&str; 7] =
    ["description", "digest", "lock", "name", "onboot", "protection", "tags"];
/// Clone, strip, migrate, convert, mark, and a few lost races.
const COPY_STEPS: usize = 10;

pub fn copies(cluster: &Cluster, is_wanted: impl Fn(&CopyMark) -> bool) -> Vec<(Place, CopyMark)> {
    let inventory = cluster.inventory.lock();
    let marked = inventory
        .guests
        .values()
        .filter_map(|guest| Some((guest.place(), guest.summary.copy.clone()?)));
    // A finished copy that someone has moved is of no use to its node.
    let mut found: Vec<_> = marked
        .filter(|(place, mark)| is_wanted(mark) && (!mark.finished || place.node == mark.node))
        .collect();
    found.sort_by_key(|(_, mark)| !mark.finished);
    found
}

/// Keeps machines from creating the same copy side by side.
#[derive(Default)]
pub struct Copying(Mutex<HashMap<(u32, String), Gate>>);

type Gate = Arc<tokio::sync::Mutex<()>>;

impl Template {
    fn fingerprint(&self) -> String {
        tag(&format!(
            "{:?}",
            self.config.entries().filter(|(key, _)| !INCIDENTAL.contains(key)).collect::<Vec<_>>()
        ))
    }

    /// Itself, or its copy for the machine's node.
    pub async fn within_reach(
        self,
        cluster: &Cluster,
        copying: &Copying,
        scope: &MachineScope<'_>,
        storage: &Storage,
    ) -> Result<Self> {
        let node = &scope.machine.spec.node;
        let there = Storages::on(cluster, node);
        let is_shared = self.volumes().all(|drive| there.shares(&drive));
        if self.place.node == *node || (is_shared && storage.facts.shared) {
            return Ok(self);
        }
        let copy =
            Copy { cluster, scope, source: &self, there, storage, fingerprint: self.fingerprint() };
        let gate = copying.0.lock().entry((self.place.vmid, node.clone())).or_default().clone();
        let is_finished = || copy.known().is_some_and(|(_, mark)| mark.finished);
        let _alone = if is_finished() { None } else { Some(gate.lock().await) };
        // One turn serves all the steps, since a whole node is waiting for them.
        let _slot = if is_finished() {
            None
        } else {
            cluster.acquire_slot(&self.place.node, scope.in_flight_limit()).await
        };
        for _ in 0..COPY_STEPS {
            let step = copy.advance().await;
            match step.during(format!("copy template {} to node {node}", self.place.vmid)) {
                Ok(Some(template)) => return Ok(template),
                Err(error) if !matches!(error.kind, ErrorKind::Gone | ErrorKind::NameTaken) => {
                    return Err(error);
                }
                _ => cluster.list().await?,
            }
        }
        Err(failure!(Busy, "the copy of template {} keeps changing", self.place.vmid))
    }
}

struct Copy<'a> {
    cluster: &'a Cluster,
    scope: &'a MachineScope<'a>,
    source: &'a Template,
    fingerprint: String,
    there: Storages,
    /// For disks whose own storage the node lacks.
    storage: &'a Storage,
}

impl Copy<'_> {
    fn node(&self) -> &str {
        &self.scope.machine.spec.node
    }

    fn known(&self) -> Option<(Place, CopyMark)> {
        let is_wanted = |mark: &CopyMark| {
            (mark.source, &mark.fingerprint, &*mark.node)
                == (self.source.place.vmid, &self.fingerprint, self.node())
        };
        copies(self.cluster, is_wanted).into_iter().next()
    }

    fn local_isos(&self) -> impl Iterator<Item = Drive> {
        self.source.volumes().filter(|drive| drive.is_iso() && !self.there.shares(drive))
    }

    /// Takes the next step, which follows from what the copy is now. Returns it once it is finished.
    async fn advance(&self) -> Result<Option<Template>> {
        let Some((place, _)) = self.known() else { return self.begin().await.map(|()| None) };
        let api = &self.cluster.api;
        let config = self.cluster.config(&place).await?;
        let Some(mark) = CopyMark::on(place.vmid, &config) else { return Ok(None) };
        if mark.finished && config.is_on("template") {
            return Ok(Some(Template { place, config }));
        }
        self.check_idle(&place, config.get("lock")).await?;
        if config.is_on("protection") || config.is_on("onboot") {
            api.annotate(&place, &config, params([("protection", 0), ("onboot", 0)])).await?;
        } else if place.node != self.node() {
            self.send(&place, &config).await?;
        } else if !config.is_on("template") {
            let missing = self.local_isos().filter(|drive| config.get(&drive.slot).is_none());
            let isos: Vec<_> =
                missing.map(|drive| (drive.slot, drive.properties.to_string())).collect();
            if !isos.is_empty() {
                api.configure(&place, &config, isos).await?;
            }
            api.act(&place, "template", Vec::new()).await?;
        } else {
            let description = CopyMark { finished: true, ..mark }.description();
            api.annotate(&place, &config, params([("description", description)])).await?;
        }
        self.cluster.config(&place).await.map(|_| None)
    }

    async fn check_idle(&self, place: &Place, lock: Option<&str>) -> Result<()> {
        let untracked_tasks = self.cluster.api.untracked_tasks(&place.node).await?;
        let task = untracked_tasks.iter().find(|task| task.upid.scope == place.vmid.to_string());
        match task.map(|task| task.upid.kind.as_str()).or(lock) {
            Some(work) => Err(failure!(Busy, "{place} is busy with {work}")),
            None => Ok(()),
        }
    }

    async fn begin(&self) -> Result<()> {
        let cluster = self.cluster;
        let source = &self.source.place;
        for iso in self.local_isos() {
            let storage = iso.storage().unwrap_or_default();
            let volume = iso.volume();
            if !cluster
                .api
                .iso_images(self.node(), storage)
                .await?
                .iter()
                .any(|found| found == volume)
            {
                bail!(
                    MissingReference,
                    "the node lacks its CD {volume}; put that there or on shared storage, or eject it"
                );
            }
        }
        let here = Storages::on(cluster, &source.node);
        let is_zfs = |storage: &Storage| storage.facts.kind == "zfspool";
        let homes = self
            .source
            .volumes()
            .filter(Drive::is_disk)
            .filter_map(|drive| here.named(drive.storage()?));
        if let Some(home) = homes
            .filter(|home| self.there.named(&home.facts.name).is_none())
            .find(|home| is_zfs(home) != is_zfs(self.storage))
        {
            bail!(
                Invalid,
                "Proxmox cannot send a disk from {} to {}, since only one is ZFS; put the template on shared storage",
                home.facts.name,
                self.storage.facts.name
            );
        }
        // An earlier clone shows its mark only when it has copied a disk.
        self.check_idle(source, None).await?;
        cluster.list().await?;
        if self.known().is_some() {
            return Ok(());
        }
        let vmid = cluster.pick_vmid(self.scope.provider.spec.proxmox.vmids()).await?;
        let mark = CopyMark {
            source: source.vmid,
            fingerprint: self.fingerprint.clone(),
            node: self.node().into(),
            vmid,
            finished: false,
        };
        let name = format!("banlieue-copy-of-{}", source.vmid);
        let mut request = params([
            ("newid", vmid.to_string()),
            ("full", "1".into()),
            ("name", name),
            ("description", mark.description()),
        ]);
        request.extend(crate::create::pool(self.scope));
        tracing::info!(target: banlieue_runtime::logging::AUDIT, template = source.vmid, vmid, node = self.node(), "copying a template");
        let cloned = cluster.api.act(source, "clone", request).await;
        cluster.unreserve(vmid);
        cloned
    }

    async fn send(&self, place: &Place, config: &Config) -> Result<()> {
        let isos: Vec<_> = self.local_isos().map(|drive| drive.slot).collect();
        let drives = config.drives();
        let in_the_way =
            drives.iter().filter(|drive| drive.is_cloud_init() || isos.contains(&drive.slot));
        let in_the_way: Vec<_> = in_the_way.map(|drive| drive.slot.as_str()).collect();
        if !in_the_way.is_empty() {
            self.cluster
                .api
                .configure(place, config, params([("delete", in_the_way.join(","))]))
                .await?;
        }
        let mut request = params([("target", self.node())]);
        let mut owned =
            drives.iter().filter(|drive| drive.owner().is_some() && !drive.is_cloud_init());
        if owned.any(|drive| drive.storage().and_then(|name| self.there.named(name)).is_none()) {
            request.extend(params([("targetstorage", &self.storage.facts.name)]));
        }
        self.cluster.api.act(place, "migrate", request).await
    }
}

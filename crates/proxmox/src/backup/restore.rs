//! Restores an archive as a new VM.
//!
//! Proxmox gives that VM our mark only when the last byte is written. Until then, and after a failure,
//! its config is a stub, and only the task shows whose it is.

use std::collections::BTreeSet;

use banlieue_api::backup::is_class_disk;
use banlieue_provider::{
    ArchiveSource, BackendError, During, ErrorKind, TASK_PATIENCE, bail, check_reserve, failure,
    unless_gone,
};

use crate::api::{Params, Place, Upid, params};
use crate::backend::Proxmox;
use crate::cluster::Cluster;
use crate::create::pool;
use crate::mark::{MachineMark, MarkedDisk};
use crate::privileges::{Privileges, missing_privileges};
use crate::storage::{Content, Storage, Storages};
use crate::{MachineScope, Result};

pub const TASK: &str = "qmrestore";
const STUB_KEYS: [&str; 3] = ["memory", "digest", "lock"];

/// `naming` has the VM's name and description. It gets a UUID and MAC addresses of its own, and does
/// not start with its node.
pub async fn begin(
    cluster: &Cluster,
    scope: &MachineScope<'_>,
    (archive, storage): (&ArchiveSource, &Storage),
    place: &Place,
    naming: Params,
) -> Result<Upid> {
    let lacking = Privileges(cluster.api.permissions().await?).lacking_to_restore();
    if !lacking.is_empty() {
        return Err(BackendError::new(ErrorKind::Denied, missing_privileges(&lacking)));
    }
    // A restore ends by giving the VM every disk that has its VMID, whoever left that there.
    for storage in Storages::on(cluster, &place.node).taking(Content::Disks) {
        let volumes = cluster.api.volumes_of(place, &storage.facts.name).await?;
        if let Some(disk) = volumes.iter().find(|it| !it.contains(":backup/")) {
            bail!(IntentLost, "VMID {} is not free, since {disk} exists", place.vmid);
        }
    }
    let settings = params([
        ("archive", &*archive.id),
        ("storage", &storage.facts.name),
        ("unique", "1"),
        ("onboot", "0"),
        ("protection", "0"),
    ]);
    cluster.api.begin_restore(place, [settings, naming, pool(scope)].concat()).await
}

/// In place of the clone that a new VM is made of.
pub async fn machine(
    backend: &Proxmox,
    scope: &MachineScope<'_>,
    storages: &Storages,
    mark: &MachineMark,
    place: &Place,
) -> Result<()> {
    let cluster = &*backend.cluster;
    let unread = || failure!(Busy, "the backup has not been read");
    let archive = scope.archive.ok_or_else(unread)?.as_ref().map_err(Clone::clone)?;
    let storage = storages.choose(&scope.machine.spec.storage, Content::Disks, None)?;
    // The volumes are restored too, and deleted afterwards. The scheduler has counted only the other disks.
    let bytes = if storage.is_thin() { archive.volume_bytes } else { archive.bytes };
    let (name, node) = (&storage.facts.name, &place.node);
    check_reserve(
        scope.provider,
        format!("storage {name}"),
        cluster.api.space(node, name).await?,
        bytes,
    )?;
    // An adopted disk has no serial number to be known by.
    let disks = archive.slots.iter().filter(|(name, _)| is_class_disk(name)).map(|(name, slot)| {
        MarkedDisk {
            name: Some(name.clone()),
            slot: slot.clone(),
            volume: String::new(),
            by_slot: true,
        }
    });
    let description = MachineMark { disks: disks.collect(), ..mark.clone() }.description();
    let naming = params([("name", &scope.blueprint.backend_name), ("description", &description)]);
    let slot = cluster.acquire_slot(node, scope.in_flight_limit()).await;
    let task = begin(cluster, scope, (archive, storage), place, naming).await?;
    if let Ok(outcome) = tokio::time::timeout(TASK_PATIENCE, cluster.api.follow(&task)).await {
        if outcome.is_err() {
            remove_stubs(cluster, node).await?;
        }
        return outcome.during("restore the backup");
    }
    let (still_running, cluster) =
        (BackendError::still_running(task.to_string()), backend.cluster.clone());
    // The task keeps its slot until it ends. Its machine reads the outcome.
    tokio::spawn(async move { drop((cluster.api.follow(&task).await, slot)) });
    Err(still_running)
}

/// Destroys each VM whose last restore was ours and has failed, if it is still that restore's stub,
/// which has no name and no disk. Returns one that only root can unlock.
pub async fn remove_stubs(cluster: &Cluster, node: &str) -> Result<Option<Place>> {
    let (mut seen, mut locked) = (BTreeSet::new(), None);
    for (task, status) in cluster.api.latest_tasks(node, TASK).await? {
        let Some(vmid) = task.scope.parse().ok().filter(|vmid| seen.insert(*vmid)) else {
            continue;
        };
        let has_failed = !["", "OK"].contains(&&*status) && !status.starts_with("WARNINGS");
        let place = Place { node: node.into(), vmid };
        if !has_failed || !cluster.api.has_started(&task) {
            continue;
        }
        let Some(config) = unless_gone(cluster.api.config(&place).await)? else { continue };
        if !config.entries().all(|(key, _)| STUB_KEYS.contains(&key)) {
            continue;
        }
        if config.get("lock").is_some() {
            locked = Some(place);
        } else {
            cluster
                .api
                .destroy_stub(&place)
                .await
                .during("remove what a failed restore has left")?;
            cluster.list().await?;
        }
    }
    Ok(locked)
}

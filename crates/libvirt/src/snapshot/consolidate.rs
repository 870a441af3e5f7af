//! Merges the layers of deleted snapshots, and gives a clone its own copy of its disks.
//!
//! QEMU does both in the background. Either can be cut short at any moment and begun again, since no
//! file that is read changes what it shows. So all other work on a VM goes first.

use std::sync::Arc;
use std::time::Duration;

use banlieue_disk::Source;
use banlieue_disk::qcow2::Backing;
use banlieue_provider::{During, Vm, bail, best_effort, check_room, task_poll};
use tokio::time::{Instant, sleep};

use super::merge_helpers::Helper;
use super::{Tree, external};
use crate::backend::Libvirt;
use crate::disk_stream::FrozenChain;
use crate::domain::layers::{Chain, Job};
use crate::domain::{Definition, HELPER_DEVICE, Medium};
use crate::own_vm::OwnVm;
use crate::pool::StoragePool;
use crate::rpc::{Connection, Domain};
use crate::xml::{self, Query};
use crate::{MachineScope, Result};

/// Most jobs end within this time, and so need no second reconcile.
const PATIENCE: Duration = Duration::from_secs(1);

/// Whether [`step`] has anything to do. It makes a call only if the record says so.
pub async fn is_due(
    rpc: &Connection,
    domain: &Domain,
    [stored, present]: [&Definition; 2],
) -> Result<bool> {
    let Ok(recorded) = &stored.layers else { return Ok(false) };
    let (mut layers, chains) = (recorded.clone(), Chain::all(&present.drives));
    layers.settle(&chains);
    let both = Chain::all(present.drives.iter().chain(&stored.drives));
    let has_work = layers.job(&chains).is_some() || !layers.garbage(&both).is_empty();
    Ok(layers != *recorded || has_work && !is_held(rpc, domain).await?)
}

/// A snapshot that libvirt knows of may be inside a layer, or name it. And a saved guest comes back to
/// the files that it had.
async fn is_held(rpc: &Connection, domain: &Domain) -> Result<bool> {
    Ok(!rpc.snapshot_names(domain).await?.is_empty()
        || !domain.is_active() && rpc.has_managed_save(domain).await?)
}

/// The domain that does a job: the VM's, or a helper.
struct Worker<'a> {
    rpc: &'a Connection,
    domain: &'a Domain,
    device: &'a str,
}

impl Worker<'_> {
    async fn begin(&self, job: &Job) -> Result<()> {
        let Self { rpc, domain, device } = *self;
        match job {
            Job::Merge { top, layer, parent } if layer == top => {
                rpc.commit_top(domain, device, parent).await
            }
            Job::Merge { layer, parent, .. } => {
                rpc.commit_layer(domain, device, parent, layer).await
            }
            Job::Unlink { .. } => rpc.pull(domain, device).await,
        }
    }

    /// Waits a moment for the job to end, and gives the drive's files if it has.
    async fn finish(&self, job: &Job, own: &OwnVm<'_>) -> Result<Option<(Medium, Vec<String>)>> {
        let Self { rpc, domain, device } = *self;
        let started = Instant::now();
        loop {
            let is_running = rpc.has_block_job(domain, device).await?;
            let text = rpc.live_domain_xml(domain).await?;
            if !is_running {
                let drive =
                    Definition::parse(&text)?.drives.into_iter().find(|it| it.device == device);
                let Some(drive) = drive else { bail!(Gone, "the drive {device} has gone") };
                let files = drive.files().map(Into::into).collect();
                return Ok(Some((Medium::file(&drive.path, &drive.format), files)));
            }
            if is_ready(&text, device, job)? {
                own.withdraw_definition().await?;
                rpc.finish_copy(domain, device).await?;
            } else if started.elapsed() < PATIENCE {
                sleep(task_poll(started.elapsed())).await;
            } else {
                return Ok(None);
            }
        }
    }
}

/// Whether the drive's parent has caught up with its top file. Someone else's copy never counts.
fn is_ready(domain_xml: &str, device: &str, job: &Job) -> Result<bool> {
    let Job::Merge { parent, .. } = job else { return Ok(false) };
    Ok(xml::parse(domain_xml)?.root_element().all("devices/disk").into_iter().any(|drive| {
        let facts = ["target@dev", "mirror@job", "mirror@ready", "mirror/source@file"];
        facts.map(|path| drive.get(path)) == [device, "active-commit", "yes", parent].map(Some)
    }))
}

fn is_done(job: &Job, files: &[String]) -> bool {
    match job {
        Job::Merge { layer, .. } => !files.contains(layer),
        Job::Unlink { .. } => files.len() == 1,
    }
}

/// Does what can be done at once.
pub async fn step(backend: &Libvirt, own: OwnVm<'_>) -> Result<()> {
    let (rpc, uuid) = (&own.session.rpc, own.domain.uuid);
    let mut layers = own.stored.layers.clone()?;
    let chains = Chain::all(&own.present.drives);
    layers.settle(&chains);
    let mut helper = backend.merge_helpers.of(uuid);
    let device_of = |job: &Job| {
        let drive = own.present.drives.iter().find(|drive| drive.path == job.top());
        drive.map_or("", |drive| &drive.device)
    };
    let job = match layers.job(&chains) {
        Some(job) if helper.as_ref().is_some_and(|it| it.device == device_of(&job)) => job,
        Some(job)
            if own.domain.is_active()
                && rpc.has_block_job(&own.domain, device_of(&job)).await? =>
        {
            job
        }
        _ => {
            backend.merge_helpers.stop(uuid).await?;
            // A clone is created under this lock, so none appears between the check and the record.
            let _storage = backend.storage.lock().await;
            let mut tree = Tree::read(&own).await?;
            tree.save().await?;
            if is_held(rpc, &own.domain).await? {
                return Ok(());
            }
            tree.collect_garbage().await?;
            let Some(job) = tree.layers.job(&Chain::all(&tree.drives)) else { return Ok(()) };
            if !record(backend, &own, &mut tree, &job).await? {
                return Ok(());
            }
            helper = begin(backend, &own, device_of(&job), &job).await?;
            job
        }
    };

    let device = device_of(&job);
    let worker = match &helper {
        Some(helper) => Worker { rpc: &helper.rpc, domain: &helper.domain, device: HELPER_DEVICE },
        None => Worker { rpc, domain: &own.domain, device },
    };
    let ended = async {
        let Some((top, files)) = worker.finish(&job, &own).await? else { return Ok(false) };
        if !is_done(&job, &files) {
            bail!(Invalid, "QEMU gave up merging the files of {}; check its pool", job.top());
        }
        // The helper's lock keeps the VM from starting on the old files until this is done.
        if helper.is_some() {
            external::redefine(&own, &[(device, top)]).await?;
        }
        Ok(true)
    };
    let ended = ended.await;
    if ended != Ok(false) {
        own.session.inventory.invalidate(uuid);
        backend.merge_helpers.stop(uuid).await?;
    }
    // The next step settles the record, and deletes the layer.
    ended.map(drop)
}

/// Checks that the job can be done now, and records it.
async fn record(
    backend: &Libvirt,
    own: &OwnVm<'_>,
    tree: &mut Tree<'_>,
    job: &Job,
) -> Result<bool> {
    let rpc = &own.session.rpc;
    let (source, written, since) = match job {
        Job::Merge { layer, parent, .. } => (layer, parent, Some(1)),
        Job::Unlink { top } => (top, top, None),
    };
    if let Job::Merge { layer, .. } = job {
        if backend.readers.read(own.domain.uuid) {
            return Ok(false);
        }
        let disk = &tree.layers.files[layer].disk;
        let of_disk = tree.layers.files.iter().filter(|(_, other)| other.disk == *disk);
        if tree.outside_reader(&Vec::from_iter(of_disk.map(|it| it.0.as_str()))).await?.is_some() {
            return Ok(false);
        }
        tree.layers.files.entry(layer.clone()).and_modify(|layer| layer.is_merging = true);
    }
    // A pool that fills up pauses every guest on it.
    let pool = StoragePool::refreshed(rpc, &tree.listing.pool_holding(written)?.pool.name).await?;
    let top = Backing { path: source.clone(), format: "qcow2".into() };
    let measured = async {
        let spare = Arc::new(backend.sessions.spare().await?);
        Ok(FrozenChain::open(&spare, top).await?.chain.since(since).measure().await?)
    };
    // The file may be in use, so this is an estimate, and it can fail.
    let bytes = best_effort(measured.await)?.unwrap_or(0);
    check_room(format_args!("storage pool {}", pool.pool.name), pool.available, bytes)?;
    tree.save().await.map(|()| true)
}

async fn begin(
    backend: &Libvirt,
    own: &OwnVm<'_>,
    device: &str,
    job: &Job,
) -> Result<Option<Arc<Helper>>> {
    let step = format!("merge the files of {}", job.top());
    let stopped =
        own.present.drives.iter().find(|it| it.device == device && !own.domain.is_active());
    let Some(drive) = stopped else {
        let worker = Worker { rpc: &own.session.rpc, domain: &own.domain, device };
        return worker.begin(job).await.during(step).map(|()| None);
    };
    // The definition may spell out the chain, which the helper changes.
    external::redefine(own, &[(device, Medium::file(&drive.path, &drive.format))]).await?;
    let helper = backend.merge_helpers.start(backend, own, drive).await?;
    let begun =
        Worker { rpc: &helper.rpc, domain: &helper.domain, device: HELPER_DEVICE }.begin(job).await;
    if begun.is_err() {
        backend.merge_helpers.stop(own.domain.uuid).await?;
    }
    begun.during(step).map(|()| Some(helper))
}

impl Libvirt {
    /// As [`Libvirt::own`], once no job of ours works on the VM's files.
    pub(crate) async fn own_at_rest<'a>(
        &self,
        scope: &'a MachineScope<'a>,
        vm: &Vm<Self>,
    ) -> Result<OwnVm<'a>> {
        self.merge_helpers.stop(vm.handle.domain.uuid).await?;
        let own = self.own(scope, vm).await?;
        let (rpc, Ok(layers)) = (&own.session.rpc, &own.stored.layers) else { return Ok(own) };
        let is_worked_on =
            |path| layers.files.get(path).is_some_and(|it| it.is_merging || it.is_linked);
        let mut has_cancelled = false;
        for drive in own.present.drives.iter().filter(|drive| drive.files().any(is_worked_on)) {
            if own.domain.is_active() && rpc.has_block_job(&own.domain, &drive.device).await? {
                // It may just have ended.
                best_effort(rpc.cancel_block_job(&own.domain, &drive.device).await)?;
                has_cancelled = true;
            }
        }
        if has_cancelled { self.own(scope, vm).await } else { Ok(own) }
    }
}

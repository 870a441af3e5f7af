//! Imported images. libvirt can neither rename nor mark a volume, so a second, empty volume says
//! that the first is whole, and the name of a third says which cluster holds it.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use banlieue_api::image::VMImage;
use banlieue_api::infrastructure::libvirt::pool_of;
use banlieue_api::provider::FailureDomain;
use banlieue_disk::Source;
use banlieue_disk::qcow2::Backing;
use banlieue_provider::{Disks, SnapshotOf};
use banlieue_provider::{
    During, ErrorKind, Format, ImageFile, ImageRevision, ImageStore, ImportRequest, bail, failure,
    task_poll,
};

use crate::Result;
use crate::backend::Libvirt;
use crate::dependants::dependant;
use crate::disk_stream::{self, FrozenChain};
use crate::listing::{Listing, unless_stopped};
use crate::pool::{StoragePool, pools_of};
use crate::rpc::{Connection, Volume};
use crate::storage::{Content, NewVolume, VolumeInfo, delete_files};

const DONE: &str = ".done";
const HELD_BY: &str = ".held-by-";
const PROBE_TIMEOUT: Duration = Duration::from_secs(180);

#[derive(Default)]
pub struct Stored {
    pool: String,
    /// How the names of its files begin.
    name: String,
    done: Option<Volume>,
    image: Option<Volume>,
    marks: Vec<Volume>,
}

impl Stored {
    /// An interrupted handover leaves two marks. Reporting the other cluster's completes it.
    fn installation(&self, own: &str) -> Option<String> {
        let marked = self.marks.iter().filter_map(|mark| mark.name.rsplit_once(HELD_BY));
        marked.map(|(_, id)| id).max_by_key(|id| *id != own).map(String::from)
    }
}

#[async_trait]
impl ImageStore<Self> for Libvirt {
    fn ignores(&self, _: &str) -> bool {
        true
    }

    fn refusal(&self, image: &VMImage, format: Format) -> Option<&'static str> {
        match format {
            Format::Ova => Some("libvirt cannot read it; give a qcow2 or a raw disk"),
            Format::Iso if !image.spec.installs() => Some(
                "libvirt has no template to install it on; set template.installMode to deferred, or give a disk",
            ),
            _ => None,
        }
    }

    async fn is_disk_image(&self, reference: &str) -> Result<bool> {
        let file = VolumeInfo::at(&self.session().await?.rpc, reference).await?;
        Ok(file.is_some_and(|file| !file.is_iso))
    }

    async fn revisions(
        &self,
        import_request: &ImportRequest,
    ) -> Result<Vec<ImageRevision<Stored>>> {
        let rpc = &self.session().await?.rpc;
        let mut found = BTreeMap::<_, Stored>::new();
        for volume in self.pool_files(rpc, import_request, false).await?.volumes().cloned() {
            let Some((id, extension)) = import_request.split(&volume.name) else { continue };
            let is_image = [Format::Qcow2, Format::Raw, Format::Iso]
                .iter()
                .any(|format| extension.strip_prefix('.') == Some(format.extension()));
            let is_done = extension == DONE;
            let is_mark = extension.starts_with(HELD_BY);
            if !(is_image || is_done || is_mark) {
                continue;
            }
            let stored = found.entry((id.to_owned(), volume.pool.clone())).or_default();
            (stored.pool, stored.name) = (volume.pool.clone(), import_request.stem() + id);
            match (is_mark, is_done) {
                (true, _) => stored.marks.push(volume),
                (_, true) => stored.done = Some(volume),
                _ => stored.image = Some(volume),
            }
        }
        let mut revisions = Vec::new();
        for ((id, _), stored) in found {
            // libvirt goes on listing a file that was removed behind its back.
            let image = match stored.image.clone() {
                Some(volume) => VolumeInfo::read(rpc, volume).await?,
                None => None,
            };
            revisions.push(ImageRevision {
                installation: stored.installation(&import_request.installation),
                finished: image.is_some() && stored.done.is_some(),
                reference: image.map_or_else(|| import_request.stem() + &id, |image| image.path),
                zones: import_request.zones_where(|_| true),
                folder: None,
                id,
                stored,
            });
        }
        Ok(revisions)
    }

    async fn store(
        &self,
        import_request: &ImportRequest,
        zone: &FailureDomain,
        file: &ImageFile,
    ) -> Result<()> {
        self.create_base(import_request, zone, Base::File(file)).await
    }

    async fn publish(
        &self,
        import_request: &ImportRequest,
        zone: &FailureDomain,
        (scope, vm, name): SnapshotOf<'_, Self>,
    ) -> Result<()> {
        let export = self.read_snapshot(scope, vm, name).await?;
        let Some((_, os_disk)) = export.contents.disks.first() else {
            bail!(Invalid, "the snapshot has no disk")
        };
        let base = Base::Disk(&**os_disk, Some(((scope, vm, name), &export.version)));
        self.create_base(import_request, zone, base).await
    }

    async fn copy_from(
        &self,
        import_request: &ImportRequest,
        zone: &FailureDomain,
        peer: &Self,
        reference: &str,
    ) -> Result<()> {
        let top = Backing { path: reference.into(), format: "qcow2".into() };
        let chain = FrozenChain::open(&Arc::new(peer.sessions.spare().await?), top).await?.chain;
        self.create_base(import_request, zone, Base::Disk(&chain, None)).await
    }

    async fn mark_revision(&self, import_request: &ImportRequest, stored: &Stored) -> Result<()> {
        let _alone = self.storage.lock().await;
        let rpc = &self.session().await?.rpc;
        let name = format!("{}{HELD_BY}{}", stored.name, import_request.installation);
        StoragePool::named(rpc, &stored.pool).await?.replace_mark(rpc, &name, &stored.marks).await
    }

    async fn discard(&self, import_request: &ImportRequest, stored: &Stored) -> Result<bool> {
        let _alone = self.storage.lock().await;
        let session = self.session().await?;
        let rpc = &session.rpc;
        let listing = self.pool_files(rpc, import_request, stored.done.is_some()).await?;
        if let Some(image) = &stored.image {
            let (paths, others) = ([&*image.key], listing.volumes().cloned().collect());
            if dependant(rpc, &paths, others, None).await?.is_some()
                || session
                    .user_elsewhere(&import_request.provider, &listing, &paths, None)
                    .await?
                    .is_some()
            {
                return Ok(false);
            }
        }
        let files = stored.done.iter().chain(&stored.image).chain(&stored.marks);
        delete_files(rpc, &Vec::from_iter(files.cloned())).await?;
        Ok(true)
    }
}

impl Libvirt {
    /// Of every pool. The Provider's own must be active. Only a refresh shows what was created behind libvirt's back.
    async fn pool_files(
        &self,
        rpc: &Connection,
        import_request: &ImportRequest,
        refresh: bool,
    ) -> Result<Listing> {
        let own = pools_of(&import_request.provider);
        if let Some(pool) = rpc.pools(false).await?.iter().find(|pool| own.contains(&&*pool.name)) {
            bail!(
                MissingReference,
                "storage pool {} is not active; run virsh pool-start",
                pool.name
            );
        }
        if refresh {
            for pool in rpc.pools(true).await? {
                unless_stopped(StoragePool::refreshed(rpc, &pool.name).await)?;
            }
        }
        Listing::read(rpc, |_| false).await
    }
}

/// What a base image is written from.
enum Base<'a> {
    File(&'a ImageFile),
    /// If it is a snapshot's, with the version that the snapshot must still have afterwards.
    Disk(&'a dyn Source, Option<(SnapshotOf<'a, Libvirt>, &'a str)>),
}

impl Libvirt {
    async fn create_base(
        &self,
        import_request: &ImportRequest,
        zone: &FailureDomain,
        base: Base<'_>,
    ) -> Result<()> {
        let rpc = self.sessions.spare().await?;
        let pool = pool_of(import_request.storage_in(zone, None)?)?;
        let (format, capacity, content, bytes) = match &base {
            Base::File(file) => (file.format, file.length, Content::Hole, file.length),
            Base::Disk(chain, _) => {
                (Format::Qcow2, chain.size(), Content::Thin, chain.measure().await?)
            }
        };
        let alone = self.storage.lock().await;
        let others =
            self.pool_files(&rpc, import_request, false).await?.volumes().cloned().collect();
        let pool = StoragePool::refreshed(&rpc, pool).await?;
        let pool = pool.for_files(&rpc, &import_request.provider).await?;
        let name = format!("{}.{}", import_request.name(), format.extension());
        let image = NewVolume { pool: &pool, name, capacity, content };
        // The holes of a sparse file take no room, but counting them means reading all of it.
        let _room = match (self.reserve.claim(&import_request.provider, &pool, bytes), &base) {
            (Err(_), Base::File(file)) => {
                self.reserve.claim(&import_request.provider, &pool, data_bytes(file).await?)?
            }
            (claim, _) => claim?,
        };
        // Other bytes under the name of a base that someone removed would corrupt its overlays.
        if let Some(cause) = dependant(&rpc, &[&image.path()], others, None).await? {
            bail!(
                NameTaken,
                "{cause}, so that is not written again; annotate the image with banlieue.io/force-reimport"
            );
        }
        pool.create_empty(
            &rpc,
            &format!("{}{HELD_BY}{}", import_request.name(), import_request.installation),
        )
        .await?;
        image.create(&rpc).await?;
        let volume = rpc.volume_named(&pool.pool, &image.name).await?;
        drop(alone);

        match base {
            Base::File(file) => rpc
                .upload_image(&volume, file)
                .await
                .during(format!("upload to {}", image.path()))?,
            Base::Disk(chain, snapshot) => {
                disk_stream::write(&rpc, &image.path(), chain.read(Default::default()), None)
                    .await?;
                if let Some(((scope, vm, name), version)) = snapshot
                    && self.read_snapshot(scope, vm, name).await?.version != version
                {
                    bail!(Busy, "the snapshot's files changed while they were read");
                }
            }
        }
        let _alone = self.storage.lock().await;
        check_content(&rpc, &pool, volume, format).await?;
        pool.create_empty(&rpc, &(import_request.name() + DONE)).await
    }
}

/// How many bytes an upload writes, since it leaves out runs of zeros.
async fn data_bytes(image: &ImageFile) -> Result<u64> {
    const STEP: u64 = 1 << 20;
    let image = image.clone();
    let count = move || {
        (0..image.length).step_by(STEP as usize).try_fold(0, |sum, offset| {
            let mut chunk = vec![0; STEP.min(image.length - offset) as usize];
            image.as_file().read_exact_at(&mut chunk, offset)?;
            std::io::Result::Ok(
                sum + if banlieue_disk::is_zero(&chunk) { 0 } else { chunk.len() as u64 },
            )
        })
    };
    let counted =
        tokio::task::spawn_blocking(count).await.unwrap_or_else(|error| Err(error.into()));
    counted.map_err(|error| failure!(Invalid, "cannot read the image: {error}"))
}

/// Overlays name the format that libvirt has probed, so that must be ours. It probes only in a refresh.
async fn check_content(
    rpc: &Connection,
    pool: &StoragePool,
    volume: Volume,
    format: Format,
) -> Result<()> {
    let started = Instant::now();
    while let Err(error) = rpc.refresh_pool(&pool.pool).await {
        if error.kind != ErrorKind::Busy || started.elapsed() > PROBE_TIMEOUT {
            return Err(error.during("refresh the storage pool"));
        }
        tokio::time::sleep(task_poll(started.elapsed())).await;
    }
    let expected = if format == Format::Qcow2 { "qcow2" } else { "raw" };
    match VolumeInfo::read(rpc, volume).await? {
        Some(found) if found.format == expected && found.backing_path.is_none() => Ok(()),
        _ => Err(failure!(
            Invalid,
            "libvirt does not see a plain {expected} in the image; convert it with qemu-img"
        )),
    }
}

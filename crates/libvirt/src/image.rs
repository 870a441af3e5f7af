//! Imported images. libvirt can neither rename nor mark a volume, so a second, empty volume says
//! that the first is whole.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use banlieue_api::image::VMImage;
use banlieue_api::infrastructure::libvirt::pool_of;
use banlieue_api::provider::FailureDomain;
use banlieue_provider::{
    BackendError, Edition, ErrorKind, Format, ImageFile, ImageStore, Order, best_effort, task_poll,
    unless_gone,
};

use crate::backend::Libvirt;
use crate::dependants::dependant;
use crate::rpc::{Connection, Volume};
use crate::storage::{Content, FilePool, NewVolume, VolumeInfo};

const DONE: &str = ".done";
const PROBE_PATIENCE: Duration = Duration::from_secs(180);

#[derive(Default)]
pub struct Stored {
    done: Option<Volume>,
    image: Option<Volume>,
}

#[async_trait]
impl ImageStore for Libvirt {
    type Stored = Stored;

    fn ignores(_: &str) -> bool {
        true
    }

    fn objection(image: &VMImage, format: Format) -> Option<&'static str> {
        match format {
            Format::Ova => Some("libvirt cannot read it; give a qcow2 or a raw disk"),
            Format::Iso if !image.spec.installs() => Some(
                "libvirt has no template to install it on; set template.installMode to deferred, or give a disk",
            ),
            _ => None,
        }
    }

    async fn editions(&self, order: &Order) -> Result<Vec<Edition<Stored>>, BackendError> {
        let rpc = &self.sessions.current().await?.rpc;
        let mut found = BTreeMap::<_, Stored>::new();
        for volume in self.volumes(rpc, order, false).await? {
            let Some((id, extension)) = order.split(&volume.name) else { continue };
            let is_image = [Format::Qcow2, Format::Raw, Format::Iso]
                .iter()
                .any(|format| extension.strip_prefix('.') == Some(format.extension()));
            if is_image || extension == DONE {
                let stored = found.entry((id.to_owned(), volume.pool.clone())).or_default();
                *if is_image { &mut stored.image } else { &mut stored.done } = Some(volume);
            }
        }
        let mut editions = Vec::new();
        for ((id, _), stored) in found {
            // libvirt goes on listing a file that was removed behind its back.
            let image = match stored.image.clone() {
                Some(volume) => VolumeInfo::read(rpc, volume).await?,
                None => None,
            };
            editions.push(Edition {
                installation: None, // INTERIM
                finished: image.is_some() && stored.done.is_some(),
                reference: image.map_or_else(|| order.stem() + &id, |image| image.path),
                zones: order.domains().iter().map(|zone| zone.name.clone()).collect(),
                folder: None,
                id,
                stored,
            });
        }
        Ok(editions)
    }

    async fn store(
        &self,
        order: &Order,
        zone: &FailureDomain,
        file: &ImageFile,
    ) -> Result<(), BackendError> {
        let (rpc, pool) = (self.sessions.spare().await?, pool_of(order.storage_in(zone, None)?)?);
        let alone = self.storage.lock().await;
        let others = self.volumes(&rpc, order, false).await?;
        let pool = FilePool::refreshed(&rpc, pool).await?;
        let named = |extension: &str, capacity| NewVolume {
            pool: &pool,
            name: order.name() + extension,
            capacity,
            content: Content::Hole,
        };
        let image = named(&format!(".{}", file.format.extension()), file.length);
        // Other bytes under the name of a base that someone removed would corrupt its overlays.
        if let Some(cause) = dependant(&rpc, &[&image.path()], others, None).await? {
            let message = format!(
                "{cause}, so that is not written again; annotate the image with banlieue.io/force-reimport"
            );
            return Err(BackendError::new(ErrorKind::NameTaken, message));
        }
        image.create(&rpc).await?;
        let volume = rpc.volume_named(&pool.pool, &image.name).await?;
        drop(alone);

        rpc.upload_image(&volume, file)
            .await
            .map_err(|error| error.during(format_args!("upload to {}", image.path())))?;
        let _alone = self.storage.lock().await;
        check_content(&rpc, &pool, volume, file.format).await?;
        named(DONE, 0).create(&rpc).await
    }

    async fn discard(&self, order: &Order, stored: &Stored) -> Result<bool, BackendError> {
        let _alone = self.storage.lock().await;
        let rpc = &self.sessions.current().await?.rpc;
        let others = self.volumes(rpc, order, stored.done.is_some()).await?;
        if let Some(image) = &stored.image
            && dependant(rpc, &[&image.key], others, None).await?.is_some()
        {
            return Ok(false);
        }
        for volume in stored.done.iter().chain(&stored.image) {
            unless_gone(rpc.delete_volume(volume).await)?;
        }
        Ok(true)
    }
}

impl Libvirt {
    /// Of every pool of files. The Provider's own must be active. Only a refresh shows what was made behind libvirt's back.
    async fn volumes(
        &self,
        rpc: &Connection,
        order: &Order,
        refresh: bool,
    ) -> Result<Vec<Volume>, BackendError> {
        let classes = order.provider.spec.capabilities.storage_classes.iter();
        let own: Vec<_> =
            classes.filter_map(|class| pool_of(class.target.as_ref()?).ok()).collect();
        if let Some(pool) = rpc.pools(false).await?.iter().find(|pool| own.contains(&&*pool.name)) {
            let message = format!("storage pool {} is not active; run virsh pool-start", pool.name);
            return Err(BackendError::new(ErrorKind::MissingReference, message));
        }
        let mut volumes = Vec::new();
        for pool in rpc.pools(true).await? {
            let is_own = own.contains(&&*pool.name);
            if best_effort(FilePool::read(rpc, pool.clone()).await)?.flatten().is_none() && !is_own
            {
                continue;
            }
            if refresh {
                best_effort(FilePool::refreshed(rpc, &pool.name).await)?;
            }
            let listed = rpc.volumes(&pool).await;
            volumes.extend(if is_own { listed? } else { best_effort(listed)?.unwrap_or_default() });
        }
        Ok(volumes)
    }
}

/// Overlays name the format that libvirt has probed, so that must be ours. It probes only in a refresh.
async fn check_content(
    rpc: &Connection,
    pool: &FilePool,
    volume: Volume,
    format: Format,
) -> Result<(), BackendError> {
    let started = Instant::now();
    while let Err(error) = rpc.refresh_pool(&pool.pool).await {
        if error.kind != ErrorKind::Busy || started.elapsed() > PROBE_PATIENCE {
            return Err(error.during("refresh the storage pool"));
        }
        tokio::time::sleep(task_poll(started.elapsed())).await;
    }
    let expected = if format == Format::Qcow2 { "qcow2" } else { "raw" };
    match VolumeInfo::read(rpc, volume).await? {
        Some(found) if found.format == expected && found.backing_path.is_none() => Ok(()),
        _ => Err(BackendError::new(
            ErrorKind::Invalid,
            format!(
                "libvirt does not see a plain {expected} in the image; convert it with qemu-img"
            ),
        )),
    }
}

//! Takes a domain's external snapshots along.
//!
//! libvirt copies only what each disk's top file holds, into an overlay. The frozen files below that
//! go through this process first. Each copy takes in the layers below it that no snapshot names, and
//! the lowest takes in the image, so the target needs none of the source's files.

use std::collections::BTreeMap;
use std::sync::Arc;

use banlieue_api::identity::{is_volume_tag, tag};
use banlieue_disk::qcow2::Backing;
use banlieue_disk::{Chain, Progress, Source};
use banlieue_provider::{bail, check_room};

use super::{Target, Transfer};
use crate::disk_stream::{self, FrozenChain};
use crate::domain::layers::{Layer, Layers, Snapshot, overlay_name};
use crate::domain::{Definition, Drive, migration_prefix};
use crate::pool::StoragePool;
use crate::rpc::{Connection, Domain};
use crate::snapshot::Tree;
use crate::storage::{Content, NewVolume};
use crate::{Result, volume};

/// The layers that are yet to be written on the target.
#[derive(Default)]
pub struct Copies {
    /// The record for the target. It is empty if no snapshot comes along.
    pub layers: Layers,
    /// The copy that each disk's top file lies on, by the drive's device.
    pub bases: BTreeMap<String, Backing>,
    /// Each with its path, and that of its backing file.
    files: Vec<(Chain, String, Option<String>)>,
    pub progress: Progress,
    /// The files of each of the source's drives when the copies were planned.
    chains: Vec<Vec<String>>,
}

/// The name of a layer's copy. `original` only makes it unique.
pub fn copy_name(this: &Transfer<'_>, disk: &str, original: &str) -> String {
    let id = &this.migration.target.id;
    let prefix = match is_volume_tag(disk) {
        true => volume::migration_prefix(disk, id),
        false => migration_prefix(this.scope.identity, id),
    };
    overlay_name(&prefix, disk, &tag(original))
}

fn chains_of(drives: &[Drive]) -> Vec<Vec<String>> {
    let disks = drives.iter().filter(|drive| drive.is_private_disk());
    disks.map(|drive| drive.files().map(Into::into).collect()).collect()
}

impl Copies {
    /// For a VM whose files all stay where they are.
    pub(super) fn of_shared(layers: Layers) -> Self {
        Self { layers, ..Self::default() }
    }

    /// Creates an empty file for each. The domain must be active. `pools` has the target's pool for
    /// each disk and volume.
    pub(super) async fn create(
        this: &Transfer<'_>,
        target: &Target<'_>,
        pools: &BTreeMap<&str, &StoragePool>,
    ) -> Result<Self> {
        let mut copies = Self::default();
        if this.own.stored.layers.clone()?.snapshots.is_empty() {
            return Ok(copies);
        }
        let layers = {
            let _storage = this.backend.storage.lock().await;
            Tree::read(&this.own).await?.layers
        };
        // Only a running domain's XML has the format of each backing file.
        let mut live =
            Definition::parse(&this.source.rpc.live_domain_xml(&this.own.domain).await?)?.drives;
        live = live
            .into_iter()
            .filter_map(|drive| {
                let disk = this
                    .own
                    .present
                    .drives
                    .iter()
                    .find(|it| it.device == drive.device)?
                    .disk
                    .clone();
                Some(Drive { disk, ..drive })
            })
            .collect();

        copies.chains = chains_of(&live);

        // By the original's path: its disk, and its format.
        let mut wanted = BTreeMap::new();
        let whole = layers.snapshots.values().filter(|snapshot| !snapshot.is_damaged);
        for (path, layer) in
            whole.flat_map(|it| &it.files).filter_map(|it| layers.files.get_key_value(it))
        {
            wanted.insert(path.as_str(), (layer.disk.as_str(), layer.format.as_str()));
        }
        for drive in &live {
            if let Some((disk, below)) = drive.own_name().zip(drive.files().nth(1)) {
                wanted.insert(below, (disk, drive.backing_format.as_deref().unwrap_or_default()));
            }
        }
        let mut places = BTreeMap::new();
        for (path, (disk, _)) in &wanted {
            let Some(pool) = pools.get(disk).filter(|pool| pool.holds_files()) else {
                bail!(
                    Invalid,
                    "the target has no pool of files for {path}, which is part of a snapshot; delete the snapshots"
                );
            };
            places.insert(*path, (*pool, copy_name(this, disk, path)));
        }
        let copy_of = |path: &str| places.get(path).map(|(pool, name)| pool.path_of(name));

        let reader = Arc::new(this.backend.sessions.spare().await?);
        let mut needed = BTreeMap::new();
        for (path, (disk, format)) in &wanted {
            let top = Backing { path: (*path).into(), format: (*format).into() };
            let FrozenChain { paths, chain, .. } = FrozenChain::open(&reader, top).await?;
            let below = (1..paths.len()).find(|index| wanted.contains_key(&*paths[*index]));
            let (chain, parent) = (chain.since(below), below.and_then(|it| copy_of(&paths[it])));
            let (pool, name) = places[path].clone();
            let (bytes, total) =
                (chain.measure().await?, needed.entry(&pool.pool.name).or_insert(0));
            *total += bytes;
            check_room(format_args!("storage pool {}", pool.pool.name), pool.available, *total)?;
            let copy = NewVolume { pool, name, capacity: chain.size(), content: Content::Thin };
            copy.create(&target.session.rpc).await?;
            copies.progress.expect(bytes);
            copies.add_layer(disk, &copy.path(), parent.clone(), false);
            copies.files.push((chain, copy.path(), parent));
        }
        for drive in &live {
            let base = drive.own_name().and(drive.files().nth(1)).and_then(copy_of);
            copies.bases.extend(
                base.map(|path| (drive.device.clone(), Backing { path, format: "qcow2".into() })),
            );
        }
        for (name, Snapshot { files, is_damaged }) in &layers.snapshots {
            let files =
                files.iter().filter(|_| !is_damaged).filter_map(|path| copy_of(path)).collect();
            copies
                .layers
                .snapshots
                .insert(name.clone(), Snapshot { files, is_damaged: *is_damaged });
        }
        Ok(copies)
    }

    pub fn add_layer(&mut self, disk: &str, path: &str, parent: Option<String>, is_top: bool) {
        let layer =
            Layer { disk: disk.into(), format: "qcow2".into(), parent, is_top, ..Layer::default() };
        self.layers.files.insert(path.into(), layer);
    }

    /// `there` is a connection of its own to the target.
    pub async fn write(
        self,
        there: &Connection,
        (here, domain): (&Connection, &Domain),
    ) -> Result<()> {
        for (chain, path, backing) in self.files {
            disk_stream::write(there, &path, chain.read(self.progress.clone()), backing).await?;
        }
        // libvirt would copy only an overlay that someone has added meanwhile, and not the file below it.
        if !self.chains.is_empty()
            && chains_of(&Definition::parse(&here.live_domain_xml(domain).await?)?.drives)
                != self.chains
        {
            bail!(Invalid, "someone has changed the files of a disk meanwhile");
        }
        Ok(())
    }
}

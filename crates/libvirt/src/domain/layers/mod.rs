//! The files that a domain's external snapshots are made of, and what is to be done with them. Pure.
//!
//! A snapshot freezes each disk's file, and puts an overlay on it. A restore puts another overlay on the
//! frozen file, so the *layers* of a disk form a tree. libvirt can neither restore nor migrate such
//! snapshots in every version, so it is told of none, and this record is kept in the domain's metadata.
//!
//! The record names each step before the step is taken. [`Layers::settle`] then learns from the
//! domain's real chains how far it came, and what others have done.

#[cfg(test)]
mod tests;
mod xml;

use std::collections::{BTreeMap, BTreeSet};

use banlieue_api::identity::{is_volume_tag, volume_tag_in};

pub use self::xml::{NAMESPACE, PREFIX, node};
use super::{Drive, file_name, has_our_name};

/// It is in the name of each overlay that a snapshot, a restore or a migration creates.
const WORD: &str = "-layer";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layers {
    /// By path. Each is, or has been, the file that a disk writes to.
    pub files: BTreeMap<String, Layer>,
    /// By name.
    pub snapshots: BTreeMap<String, Snapshot>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layer {
    /// The disk's name, or the volume's tag.
    pub disk: String,
    pub format: String,
    /// The layer that it lies on. An image is none.
    pub parent: Option<String>,
    /// Whether it may have writes that no snapshot has. It then stays, even if no drive has it.
    pub is_top: bool,
    /// Until a drive has been seen to have it: the layer whose place it takes.
    pub replaces: Option<String>,
    /// Whether its content is being written into its parent.
    pub is_merging: bool,
    /// Whether it is a clone's disk, and still lies on the snapshot that it was made from.
    pub is_linked: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    /// One layer for each disk.
    pub files: Vec<String>,
    /// Whether one of its layers may have been written to since, or was never frozen.
    pub is_damaged: bool,
}

/// The files of one drive, the top one first.
#[derive(Clone, Debug)]
pub struct Chain {
    pub files: Vec<String>,
    /// If not, the record is believed about what lies below.
    pub is_whole: bool,
}

/// Work for QEMU on the drive whose top file is `top`.
#[derive(Clone, Debug, PartialEq)]
pub enum Job {
    Merge {
        top: String,
        layer: String,
        parent: String,
    },
    /// Copies all that lies below into `top`.
    Unlink {
        top: String,
    },
}

impl Job {
    pub fn top(&self) -> &str {
        match self {
            Self::Merge { top, .. } | Self::Unlink { top } => top,
        }
    }
}

impl Chain {
    pub fn all<'a>(drives: impl IntoIterator<Item = &'a Drive>) -> Vec<Self> {
        let chain = |drive: &Drive| Self {
            files: drive.files().map(Into::into).collect(),
            is_whole: drive.has_whole_chain,
        };
        drives.into_iter().filter(|drive| drive.is_private_disk()).map(chain).collect()
    }
}

/// The name of an overlay for the disk or the volume `disk`. It is a stored format. `prefix` begins
/// the names of the machine's files, or of the volume's.
pub fn overlay_name(prefix: &str, disk: &str, tag: &str) -> String {
    let prefix = prefix.trim_end_matches('-');
    match is_volume_tag(disk) {
        true => format!("{prefix}{WORD}{tag}.qcow2"),
        false => format!("{prefix}{WORD}{tag}-disk-{disk}.qcow2"),
    }
}

fn is_our_overlay(path: &str) -> bool {
    let start = file_name(path).split("-disk-").next().unwrap_or_default();
    has_our_name(path) && start.contains(WORD)
}

impl Layers {
    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.snapshots.is_empty()
    }

    /// The layer, and those below it.
    pub fn lineage<'a>(&'a self, path: &'a str) -> impl Iterator<Item = &'a str> {
        let parent = |path: &&'a str| self.files.get(*path)?.parent.as_deref();
        // The limit ends a loop in a record that someone has edited.
        std::iter::successors(Some(path), parent).take(self.files.len() + 1)
    }

    /// The snapshot's layer of one disk or volume.
    pub fn layer_of(&self, snapshot: &str, disk: &str) -> Option<(&String, &Layer)> {
        let files = &self.snapshots.get(snapshot)?.files;
        files.iter().filter_map(|path| self.files.get_key_value(path)).find(|it| it.1.disk == disk)
    }

    fn children<'a>(&'a self, path: &'a str) -> impl Iterator<Item = &'a String> {
        self.files.iter().filter(move |it| it.1.parent.as_deref() == Some(path)).map(|it| it.0)
    }

    fn is_named(&self, path: &str) -> bool {
        self.snapshots.values().any(|snapshot| snapshot.files.iter().any(|file| file == path))
    }

    fn completed(&self, chain: &Chain) -> Vec<String> {
        let lowest = chain.files.last().filter(|_| !chain.is_whole);
        let below = lowest.into_iter().flat_map(|lowest| self.lineage(lowest).skip(1));
        chain.files.iter().cloned().chain(below.map(Into::into)).collect()
    }

    /// Notes that the drive of `disk` is about to get `overlay`, which lies on `parent`.
    pub fn add_overlay(&mut self, drive: &Drive, disk: &str, overlay: &str, parent: &str) {
        let below = drive.files().nth(1).filter(|it| self.files.contains_key(*it)).map(Into::into);
        let (disk, format) = (disk.to_owned(), drive.format.clone());
        let top = Layer { disk: disk.clone(), format, parent: below, ..Layer::default() };
        self.files.entry(drive.path.clone()).or_insert(top).is_top = true;
        let (parent, replaces) = (Some(parent.into()), Some(drive.path.clone()));
        let layer = Layer { disk, format: "qcow2".into(), parent, replaces, ..Layer::default() };
        self.files.insert(overlay.into(), layer);
    }

    /// An adoption may give the disks other names.
    pub fn rename_disks(&mut self, drives: &[Drive]) {
        let renaming = |drive: &Drive| {
            let recorded = drive.files().find_map(|path| self.files.get(path))?;
            Some((recorded.disk.clone(), drive.own_name()?.to_owned()))
        };
        let names = BTreeMap::from_iter(drives.iter().filter_map(renaming));
        for layer in self.files.values_mut() {
            names.get(&layer.disk).inspect(|name| layer.disk.clone_from(name));
        }
    }

    /// Brings the record in line with the drives that the guest has.
    pub fn settle(&mut self, chains: &[Chain]) {
        for chain in chains {
            self.take_volumes_layers(chain);
            let files = self.completed(chain);
            self.end_merges(&files);
            self.follow(&files, chain.is_whole);
        }
        let tops =
            Vec::from_iter(self.files.iter().filter(|it| it.1.is_top).map(|it| it.0.clone()));
        tops.iter().for_each(|top| self.damage(top));
        self.forget_what_needs_no_record(chains);
    }

    /// A volume may come from a VM that had not merged its layers yet.
    fn take_volumes_layers(&mut self, chain: &Chain) {
        for (above, below) in chain.files.iter().zip(chain.files.iter().skip(1)) {
            let tag = volume_tag_in(above).filter(|tag| volume_tag_in(below) == Some(tag));
            let Some(tag) = tag.filter(|_| is_our_overlay(above)) else { continue };
            for path in [above, below] {
                let format = if path.ends_with(".raw") { "raw" } else { "qcow2" };
                let layer = Layer { disk: tag.into(), format: format.into(), ..Layer::default() };
                self.files.entry(path.clone()).or_insert(layer);
            }
            if let Some(layer) = self.files.get_mut(above) {
                layer.parent.get_or_insert_with(|| below.clone());
            }
        }
    }

    /// A layer that is merging has arrived in its parent once the chain has only that.
    fn end_merges(&mut self, chain: &[String]) {
        for (path, layer) in self.files.clone() {
            let has_ended = |parent: &String| chain.contains(parent) && !chain.contains(&path);
            let Some(parent) = layer.parent.filter(|it| layer.is_merging && has_ended(it)) else {
                continue;
            };
            let named = self.snapshots.values_mut().flat_map(|snapshot| &mut snapshot.files);
            let parents = self.files.values_mut().filter_map(|layer| layer.parent.as_mut());
            named.chain(parents).filter(|it| **it == path).for_each(|it| it.clone_from(&parent));
            self.files.entry(path).and_modify(|it| (it.is_merging, it.is_top) = (false, false));
        }
    }

    fn follow(&mut self, chain: &[String], is_whole: bool) {
        for (index, path) in chain.iter().enumerate() {
            let next = chain.get(index + 1);
            let below = next.filter(|next| self.files.contains_key(*next)).cloned();
            let Some(layer) = self.files.get_mut(path) else { continue };
            layer.is_top = index == 0;
            layer.is_linked &= !is_whole || next.is_some();
            let replaced = layer.replaces.take();
            let recorded = std::mem::replace(&mut layer.parent, below.clone());
            if let Some(replaced) = replaced.and_then(|replaced| self.files.get_mut(&replaced)) {
                (replaced.is_top, replaced.is_merging) = (false, false);
            }
            // Someone else has taken a layer out of the chain, perhaps by writing it into this one.
            if let Some(below) = below.filter(|below| recorded.is_some_and(|it| it != *below)) {
                self.damage(&below);
            }
        }
    }

    fn damage(&mut self, written: &str) {
        let reads_it = |it: &String| self.lineage(it).any(|path| path == written);
        let damaged = self.snapshots.iter().filter(|it| it.1.files.iter().any(reads_it));
        for name in Vec::from_iter(damaged.map(|it| it.0.clone())) {
            self.snapshots.entry(name).and_modify(|snapshot| snapshot.is_damaged = true);
        }
    }

    /// No file is deleted for that. A volume that is detached takes its files along.
    fn forget_what_needs_no_record(&mut self, chains: &[Chain]) {
        let is_in_use = |path: &String| chains.iter().any(|chain| chain.files.contains(path));
        let kept = self.files.iter().filter(|(path, _)| is_in_use(path) || self.is_named(path));
        let kept_disks = BTreeSet::from_iter(kept.map(|(_, layer)| layer.disk.clone()));
        let is_spare = |(path, layer): &(&String, &Layer)| {
            let is_alone = layer.parent.is_none() && self.children(path).next().is_none();
            is_volume_tag(&layer.disk) && !kept_disks.contains(&layer.disk)
                || is_alone && is_in_use(path) && !layer.is_linked && !self.is_named(path)
        };
        for path in Vec::from_iter(self.files.iter().filter(is_spare).map(|it| it.0.clone())) {
            self.files.remove(&path);
        }
    }

    /// The files that nothing reads, and that no other layer lies on. `chains` has those of the
    /// running domain and of its next start. A file that someone else has named is never among them.
    pub fn garbage(&self, chains: &[Chain]) -> Vec<String> {
        let is_garbage = |(path, layer): &(&String, &Layer)| {
            !layer.is_top
                && has_our_name(path)
                && !self.is_named(path)
                && self.children(path).next().is_none()
                && chains.iter().all(|chain| !chain.files.contains(path))
        };
        self.files.iter().filter(is_garbage).map(|it| it.0.clone()).collect()
    }

    /// For a file that no drive has: whether it is known to have no writes that the guest's disk lacks.
    /// A merged layer still names its parent as its backing file until it is deleted.
    pub fn is_superseded(&self, path: &str) -> bool {
        self.files
            .get(path)
            .is_some_and(|it| it.replaces.is_none() && (it.is_merging || !it.is_top))
    }

    /// The next thing to do. One that has begun comes first.
    pub fn job(&self, chains: &[Chain]) -> Option<Job> {
        let mut jobs = Vec::new();
        for chain in chains {
            let files = self.completed(chain);
            let Some(top) = files.first() else { continue };
            // While a backup tool has an overlay on a layer, it may be copying those below.
            for (path, layer) in files.iter().map_while(|path| self.files.get_key_value(path)) {
                let parent = layer.parent.as_ref().filter(|parent| self.can_merge(path, parent));
                let job = match parent.cloned() {
                    _ if layer.is_linked && path == top => Job::Unlink { top: top.clone() },
                    Some(parent) => Job::Merge { top: top.clone(), layer: path.clone(), parent },
                    None => continue,
                };
                jobs.push((!layer.is_merging, job));
            }
        }
        jobs.into_iter().min_by_key(|(is_new, _)| *is_new).map(|(_, job)| job)
    }

    /// Nothing else may read the parent as it is. And QEMU points only the chain that it has open at
    /// the parent, so no other branch may lie on the layer.
    fn can_merge(&self, layer: &str, parent: &str) -> bool {
        is_our_overlay(layer)
            && !self.is_named(parent)
            && self.children(parent).count() == 1
            && self.children(layer).count() <= 1
    }
}

//! The content of every active pool.

use banlieue_provider::{ErrorKind, failure, unless};

use crate::Result;
use crate::domain::file_name;
use crate::pool::StoragePool;
use crate::rpc::{Connection, Volume};

/// The second part has the files that are about hosts. They say nothing of what a pool holds, or of whether it is mounted.
pub struct Listing(Vec<(StoragePool, Vec<Volume>)>, Vec<Volume>);

impl Listing {
    /// The pools that `matters` takes are refreshed first, so that what they lack is really not in
    /// their directory. The others are as libvirt last saw them.
    pub async fn read(rpc: &Connection, matters: impl Fn(&StoragePool) -> bool) -> Result<Self> {
        let (mut pools, mut notes) = (Vec::new(), Vec::new());
        for pool in rpc.pools(true).await? {
            let Some(pool) = unless_stopped(StoragePool::read(rpc, pool).await)?.flatten() else {
                continue;
            };
            let volumes = if matters(&pool) {
                pool.refresh(rpc).await?;
                Some(rpc.volumes(&pool.pool).await?)
            } else {
                unless_stopped(rpc.volumes(&pool.pool).await)?
            };
            let Some(mut volumes) = volumes else { continue };
            if !pool.holds_files() {
                volumes.iter_mut().for_each(|volume| volume.key = pool.path_of(&volume.name));
            }
            notes.extend(
                volumes.extract_if(.., |volume| volume.name.starts_with(crate::shared::NOTE)),
            );
            pools.push((pool, volumes));
        }
        Ok(Self(pools, notes))
    }

    pub fn volumes(&self) -> impl Iterator<Item = &Volume> {
        self.0.iter().flat_map(|(_, volumes)| volumes)
    }

    pub fn pools(&self) -> impl Iterator<Item = &StoragePool> {
        self.0.iter().map(|(pool, _)| pool)
    }

    pub fn notes(&self) -> &[Volume] {
        &self.1
    }

    pub fn notes_in<'a>(&'a self, directory: &'a str) -> impl Iterator<Item = &'a Volume> {
        self.1.iter().filter(move |note| crate::domain::directory(&note.key) == directory)
    }

    pub fn file(&self, path: &str) -> Option<&Volume> {
        self.volumes().find(|volume| volume.key == path)
    }

    /// Fails unless an active pool has the directory that `path` is in.
    pub fn pool_holding(&self, path: &str) -> Result<&StoragePool> {
        self.pools().find(|pool| pool.holds(path)).ok_or_else(|| {
            failure!(
                MissingReference,
                "no active storage pool holds {path}; define and start its pool"
            )
        })
    }

    /// The files in the directory that `path` is in.
    pub fn beside<'a>(&'a self, path: &'a str) -> impl Iterator<Item = &'a Volume> {
        self.0.iter().filter(move |(pool, _)| pool.holds(path)).flat_map(|(_, volumes)| volumes)
    }

    /// Whether `path` is in a pool that has all its volumes whenever it is active.
    pub fn needs_no_mount(&self, path: &str) -> bool {
        self.pool_holding(path).is_ok_and(|pool| !pool.holds_files())
    }

    /// Whether the directory of `path` has a file that we did not create, other than `removed`. The
    /// mount point of a file system that is not mounted has none, though we may have written to it.
    pub fn is_populated(&self, path: &str, removed: &[Volume]) -> bool {
        self.needs_no_mount(path)
            || self
                .beside(path)
                .filter(|volume| removed.iter().all(|file| file.key != volume.key))
                .any(|volume| !file_name(&volume.key).starts_with("banlieue-"))
    }
}

/// Turns "the pool was stopped or undefined meanwhile" into `None`.
pub fn unless_stopped<T>(result: Result<T>) -> Result<Option<T>> {
    unless(ErrorKind::MissingReference, result)
}

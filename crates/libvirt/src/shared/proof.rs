//! Proves that two hosts have one directory: a file that one creates shows on the other.

use std::collections::BTreeMap;

use banlieue_provider::{ErrorKind, Result, unless, unless_gone};

use super::TPM_DIRECTORY;
use crate::domain::directory;
use crate::folder::Folder;
use crate::pool::StoragePool;
use crate::rpc::Connection;
use crate::storage::delete_files;

pub struct Proof<'a> {
    here: &'a Connection,
    there: &'a Connection,
    /// The name of the file to try with. Without one nothing is written, and the answers are only likely.
    probe: Option<String>,
    known: BTreeMap<String, bool>,
}

impl<'a> Proof<'a> {
    pub fn new(here: &'a Connection, there: &'a Connection, probe: Option<String>) -> Self {
        Self { here, there, probe, known: BTreeMap::new() }
    }

    /// Whether `path` is the same file on both hosts.
    pub async fn shares(&mut self, path: &str) -> Result<bool> {
        if !path.starts_with('/') || unless_gone(self.there.volume_at(path).await)?.is_none() {
            return Ok(false);
        }
        let Some(probe) = &self.probe else { return Ok(true) };
        if let Some(known) = self.known.get(directory(path)) {
            return Ok(*known);
        }
        let ours = StoragePool::holding(self.here, path).await?.filter(StoragePool::holds_files);
        let is_shared = match ours.zip(StoragePool::holding(self.there, path).await?) {
            Some((ours, theirs)) => shows([self.here, self.there], [&ours, &theirs], probe).await?,
            None => false,
        };
        self.known.insert(directory(path).into(), is_shared);
        Ok(is_shared)
    }
}

async fn shows(
    [here, there]: [&Connection; 2],
    [ours, theirs]: [&StoragePool; 2],
    probe: &str,
) -> Result<bool> {
    unless(ErrorKind::NameTaken, theirs.create_empty(there, probe).await)?;
    let seen = async {
        ours.refresh(here).await?;
        unless_gone(here.volume_named(&ours.pool, probe).await)
    };
    let seen = seen.await;
    delete_files(there, &[there.volume_named(&theirs.pool, probe).await?]).await?;
    Ok(seen?.is_some())
}

/// If they do, undefining a domain on one host would delete its TPM's state under the other.
pub async fn shares_tpm_state(here: &Connection, there: &Connection, probe: &str) -> Result<bool> {
    let path = format!("{TPM_DIRECTORY}/{probe}");
    let open = async |rpc| match Folder::around(rpc, &path).await {
        // libvirt creates the directory at a TPM's first start, so one that is missing is no shared mount.
        Err(error) if error.message.contains("No such file or directory") => Ok(None),
        opened => opened.map(Some),
    };
    let Some(theirs) = open(there).await? else { return Ok(false) };
    let ours = match open(here).await {
        Ok(Some(ours)) => ours,
        other => return theirs.close().await.and(other.map(|_| false)),
    };
    let is_shared =
        async { shows([here, there], [&ours.read().await?, &theirs.read().await?], probe).await };
    let is_shared = is_shared.await;
    ours.close().await.and(theirs.close().await).and(is_shared)
}

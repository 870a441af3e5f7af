//! Pools that several hosts have in common.
//!
//! Each Provider leaves an empty file in its pools, its *host mark*, and sees those of the others there.
//! That tells the scheduler what is shared. A migration, which has both hosts at hand, makes its own [`Proof`].

mod proof;
mod users;

use std::collections::BTreeSet;

use banlieue_api::identity::tag;
use banlieue_api::provider::Provider;
use banlieue_provider::{During, Result};

pub use self::proof::{Proof, shares_tpm_state};
use crate::domain::directory;
use crate::listing::Listing;
use crate::pool::{StoragePool, pools_of};
use crate::rpc::Volume;
use crate::session::Session;

/// Begins the names of the files that are about hosts, and belong to no VM. No Kubernetes name has an underscore.
pub const NOTE: &str = "banlieue-_";
/// libvirt keeps the state of every emulated TPM below this.
pub const TPM_DIRECTORY: &str = "/var/lib/libvirt/swtpm";

/// The name of a host mark is this, a tag of the host, `_` and the Provider's name. It is a stored
/// format. A domain names its files by path, so a mark counts only under the same one.
fn mark_prefix(provider: &Provider, directory: &str) -> String {
    format!("{NOTE}host_{}_", tag(&format!("{}:{directory}", provider.key().0)))
}

/// The host's tag and the Provider's name, if `file` is a host mark of `provider`'s namespace.
pub fn read_mark<'a>(provider: &Provider, file: &'a Volume) -> Option<(&'a str, &'a str)> {
    file.name.strip_prefix(&mark_prefix(provider, directory(&file.key)))?.split_once('_')
}

impl Session {
    /// The Providers of other hosts that have left their mark among `files`.
    pub async fn sharers<'a>(
        &self,
        provider: &Provider,
        files: impl IntoIterator<Item = &'a Volume>,
    ) -> Result<BTreeSet<String>> {
        let marks = Vec::from_iter(files.into_iter().filter_map(|file| read_mark(provider, file)));
        let host = tag(self.host_identity().await?);
        let others = marks.into_iter().filter(|it| it.0 != host && it.1 != provider.key().1);
        Ok(others.map(|(_, name)| name.into()).collect())
    }

    /// `files` are those of the pool. Returns whether the mark is new.
    pub async fn leave_mark(
        &self,
        provider: &Provider,
        pool: &StoragePool,
        files: &[Volume],
    ) -> Result<bool> {
        let (own, host) = (provider.key().1, tag(self.host_identity().await?));
        let name = format!("{}{host}_{own}", mark_prefix(provider, &pool.directory));
        let is_own = |file: &&Volume| read_mark(provider, file).is_some_and(|it| it.1 == own);
        let old = Vec::from_iter(files.iter().filter(is_own).cloned());
        pool.replace_mark(&self.rpc, &name, &old).await?;
        Ok(old.iter().all(|file| file.name != name))
    }

    /// A host that is alone in its namespace leaves no mark. Returns whether any is new.
    pub async fn mark_pools(
        &self,
        provider: &Provider,
        listing: &Listing,
        has_peers: bool,
    ) -> Result<bool> {
        let (names, mut is_new) = (pools_of(provider), false);
        for pool in listing.pools().filter(|it| it.holds_files() && names.contains(&&*it.pool.name))
        {
            let notes = Vec::from_iter(listing.notes_in(&pool.directory).cloned());
            if has_peers || !self.sharers(provider, &notes).await?.is_empty() {
                let step =
                    format!("tell whether other hosts share storage pool {}", pool.pool.name);
                is_new |= self.leave_mark(provider, pool, &notes).await.during(step)?;
            }
        }
        Ok(is_new)
    }
}

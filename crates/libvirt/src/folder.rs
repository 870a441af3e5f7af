//! The files of a host's directory. libvirt shows files only as the volumes of a pool, so a
//! directory that no pool holds gets a transient one for the moment.

use banlieue_api::identity::tag;
use banlieue_provider::{ErrorKind, unless};

use crate::Result;
use crate::pool::StoragePool;
use crate::rpc::{Connection, Pool};
use crate::xml::element;

/// It must be closed, also after a failure.
pub struct Folder<'a> {
    rpc: &'a Connection,
    pub pool: Pool,
    is_transient: bool,
}

impl<'a> Folder<'a> {
    /// Opens the directory that `file` is in, or would be in.
    pub async fn around(rpc: &'a Connection, file: &str) -> Result<Self> {
        let directory = file.rsplit_once('/').map_or("", |(directory, _)| directory);
        // The name follows from the directory, so a pool that a crash has left is closed next time.
        let name = format!("banlieue-transient-{}", tag(directory));
        for pool in rpc.pools(true).await? {
            if let Some(found) = StoragePool::read(rpc, pool).await?.filter(|pool| pool.holds(file))
            {
                let pool = StoragePool::refreshed(rpc, &found.pool.name).await?.pool;
                return Ok(Self { rpc, is_transient: pool.name == name, pool });
            }
        }
        let xml = element("pool")
            .with("type", "dir")
            .child(element("name").text(name))
            .child(element("target").child(element("path").text(directory)));
        Ok(Self {
            rpc,
            pool: rpc.create_transient_pool(&xml.to_string()).await?,
            is_transient: true,
        })
    }

    pub async fn read(&self) -> Result<StoragePool> {
        StoragePool::named(self.rpc, &self.pool.name).await
    }

    pub async fn close(self) -> Result<()> {
        if !self.is_transient {
            return Ok(());
        }
        // Another migration may have used the same pool, and closed it first.
        unless(ErrorKind::MissingReference, self.rpc.stop_pool(&self.pool).await).map(drop)
    }
}

//! The copy of a domain's definition that its host keeps in the shared pool.
//!
//! A copy that named an earlier top file would boot a guest without its latest writes, and corrupt the
//! overlay that has them. So the copy is deleted before the disks change, and written again afterwards.

use banlieue_api::identity::Identity;
use banlieue_provider::{Result, bail, unless_gone};

use super::stale;
use crate::domain::{Definition, amend};
use crate::listing::Listing;
use crate::own_vm::OwnVm;
use crate::pool::StoragePool;
use crate::rpc::{Connection, Domain, Volume};
use crate::storage::{Content, NewVolume, VolumeInfo, delete_files};

/// The name of the copy that the Provider `holder` has saved. It is a stored format.
pub fn file_name(identity: &Identity, holder: &str) -> String {
    format!("{}domain-{holder}.xml", identity.file_prefix())
}

/// The Provider that has saved `file`, if that is a copy of this machine's definition.
pub fn holder_of<'a>(identity: &Identity, file: &'a Volume) -> Option<&'a str> {
    file.name.strip_prefix(&identity.file_prefix())?.strip_prefix("domain-")?.strip_suffix(".xml")
}

/// Each with its holder.
pub fn all<'a>(identity: &Identity, listing: &'a Listing) -> Vec<(&'a str, &'a Volume)> {
    listing.volumes().filter_map(|file| Some((holder_of(identity, file)?, file))).collect()
}

/// What the copy should hold. A merge changes the chains of a VM with layers, and does not ask first.
pub async fn wanted(rpc: &Connection, domain: &Domain) -> Result<String> {
    let xml = rpc.whole_domain_xml(domain).await?;
    let has_layers = !Definition::parse(&xml)?.layers.is_ok_and(|layers| layers.is_empty());
    if has_layers { amend::without_chains(&xml) } else { Ok(xml) }
}

pub async fn read(rpc: &Connection, path: &str) -> Result<Option<String>> {
    let Some(file) = VolumeInfo::at(rpc, path).await? else { return Ok(None) };
    let length = file.guest_data_length()?;
    if length == 0 {
        return Ok(Some(String::new()));
    }
    let bytes = unless_gone(rpc.download(&file.volume, length as u64).await)?;
    Ok(bytes.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
}

pub async fn write(rpc: &Connection, pool: &StoragePool, name: &str, xml: &str) -> Result<()> {
    let file = NewVolume {
        pool,
        name: name.into(),
        capacity: xml.len() as u64,
        content: Content::Bytes(xml.as_bytes()),
    };
    delete_files(rpc, &Vec::from_iter(file.find(rpc).await?)).await?;
    file.create(rpc).await
}

impl OwnVm<'_> {
    pub(super) async fn pool_at(&self, directory: &str) -> Result<StoragePool> {
        match StoragePool::holding(&self.session.rpc, &format!("{directory}/")).await? {
            Some(pool) => Ok(pool),
            None => bail!(MissingReference, "no active storage pool has {directory}; start it"),
        }
    }

    /// From now until it is saved again, the VM cannot fail over. What a failover that was given up
    /// has left goes first, or it would look committed.
    pub async fn withdraw_definition(&self) -> Result<()> {
        let Some(record) = &self.mark.failover else { return Ok(()) };
        let (rpc, provider) = (&self.session.rpc, self.scope.provider);
        let pool =
            StoragePool::refreshed(rpc, &self.pool_at(&record.directory).await?.pool.name).await?;
        let note = stale::note_name(provider, provider.key().1, self.domain.uuid, &record.id);
        let mut own = Vec::new();
        for file in rpc.volumes(&pool.pool).await? {
            match holder_of(self.scope.identity, &file) {
                Some(holder) if holder == provider.key().1 => own.push(file),
                Some(holder) => stale::revoke(rpc, &pool, provider, holder, &file).await?,
                None if file.name == note => own.insert(0, file),
                None => {}
            }
        }
        delete_files(rpc, &own).await
    }
}

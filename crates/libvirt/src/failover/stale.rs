//! The definitions that a host still has of VMs that have failed over.
//!
//! The failover leaves an empty file in the pool for each, its *note*. That does not have the machine's
//! prefix, so it outlives a VM that is deleted before the host returns.

use banlieue_api::blueprint::Machine;
use banlieue_api::identity::tag;
use banlieue_api::provider::Provider;
use banlieue_provider::{During, ErrorKind, Result, unless, unless_gone};
use uuid::Uuid;

use super::saved;
use crate::domain::{Definition, DomainMark, MigrationRecord};
use crate::listing::Listing;
use crate::pool::StoragePool;
use crate::rpc::{Connection, Domain, Keep, Volume};
use crate::session::Session;
use crate::shared::NOTE;
use crate::storage::{VolumeInfo, delete_files};
use crate::{MachineScope, serial_log};

/// `host` is a Provider in the namespace of `beside`.
fn note_prefix(beside: &Provider, host: &str) -> String {
    format!("{NOTE}left_{}_", tag(&format!("{}/{host}", beside.key().0)))
}

/// It is a stored format. `id` is that of the mark's failover record, or of the migration that it names.
pub fn note_name(beside: &Provider, host: &str, domain: Uuid, id: &str) -> String {
    format!("{}{domain}_{id}", note_prefix(beside, host))
}

/// Deletes the `copy` that the Provider `holder` has saved, and so tells that host to drop its definition.
pub async fn revoke(
    rpc: &Connection,
    pool: &StoragePool,
    beside: &Provider,
    holder: &str,
    copy: &Volume,
) -> Result<()> {
    let xml = saved::read(rpc, &copy.key).await?.unwrap_or_default();
    // A copy that is not whole was never followed by a definition.
    if let Some(mark) = Definition::parse(&xml).ok().and_then(|definition| definition.mark)
        && let (Some(record), Ok(uuid)) = (&mark.failover, mark.common.hardware_uuid.parse())
    {
        let note = note_name(beside, holder, uuid, &record.id);
        unless(ErrorKind::NameTaken, pool.create_empty(rpc, &note).await)?;
    }
    delete_files(rpc, std::slice::from_ref(copy)).await
}

/// Whether a stopped domain is only what a failover has left. Nothing may be done with its disks then.
pub async fn has_left(
    session: &Session,
    provider: &Provider,
    domain: &Domain,
    mark: &DomainMark,
) -> Result<bool> {
    let Some(record) = mark.failover.as_ref().filter(|_| !domain.is_active()) else {
        return Ok(false);
    };
    let own = provider.key().1;
    let copy = format!("{}/{}", record.directory, saved::file_name(&mark.common.identity, own));
    if VolumeInfo::at(&session.rpc, &copy).await?.is_some() {
        return Ok(false);
    }
    let note =
        format!("{}/{}", record.directory, note_name(provider, own, domain.uuid, &record.id));
    Ok(VolumeInfo::discovered_at(&session.rpc, &note).await?.is_some())
}

/// Whether the migration was ended while this host was fenced. The target did not have the VM then.
pub fn was_given_up(scope: &MachineScope<'_>, migration: &MigrationRecord) -> bool {
    let report = scope.machine.report().0.last_move;
    report.and_then(|report| report.given_up).is_some_and(|id| id == migration.id)
}

/// Undefines those domains, and deletes none of their files. Returns whether there were any.
pub async fn remove_all(session: &Session, provider: &Provider, listing: &Listing) -> Result<bool> {
    let (rpc, own) = (&session.rpc, provider.key().1);
    let (prefix, mut has_removed) = (note_prefix(provider, own), false);
    for note in listing.notes() {
        let named = note.name.strip_prefix(&prefix).and_then(|rest| rest.split_once('_'));
        let Some((Ok(uuid), id)) = named.map(|(uuid, id)| (uuid.parse(), id)) else { continue };
        if let Some(domain) = unless_gone(rpc.domain_with(uuid).await)?
            && let Some(definition) = session.definition(&domain).await?
            && let Some(mark) = definition.checked_mark()?
            && (mark.failover.as_ref().is_some_and(|it| it.id == id)
                || mark.migration.as_ref().is_some_and(|it| it.id == id))
        {
            let is_committed =
                saved::all(&mark.common.identity, listing).iter().all(|it| it.0 != own);
            if domain.is_active() || !is_committed {
                continue;
            }
            serial_log::delete(session, uuid, &definition).await?;
            let nvram = definition.nvram.as_ref().is_some_and(|path| mark.has_made(path));
            let undefined =
                rpc.undefine_keeping(&domain, Keep { nvram, tpm: definition.tpm }).await;
            undefined.during(format!("undefine {}, which has failed over", domain.name))?;
            tracing::info!(domain = domain.name, "undefined a domain that has failed over");
            has_removed = true;
        }
        delete_files(rpc, std::slice::from_ref(note)).await?;
    }
    Ok(has_removed)
}

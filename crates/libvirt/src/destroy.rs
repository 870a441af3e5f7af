//! Removes a machine's volumes, and then its domain.

use banlieue_provider::{BackendError, ErrorKind, Subject};

use crate::backend::Libvirt;
use crate::domain::Definition;
use crate::observe::state;
use crate::rpc::{Connection, Domain, Volume};
use crate::session::{Session, unless_gone};
use crate::storage::FilePool;

/// `domain` must have been seen to carry the subject's mark. Everything is checked before
/// anything is removed.
pub async fn machine(
    session: &Session,
    subject: &Subject<'_, Libvirt>,
    domain: Option<&Domain>,
) -> Result<(), BackendError> {
    let rpc = &session.rpc;
    let volumes = own_volumes(rpc, subject).await?;
    if !volumes.is_empty() {
        check_unshared(rpc, &volumes, domain).await?;
    }
    if let Some(domain) = domain
        && unless_gone(rpc.domain_state(domain).await)?
            .is_some_and(|(state, _)| state != state::SHUT_OFF)
    {
        unless_gone(rpc.force_off(domain).await)
            .map_err(|error| error.during("stop the domain"))?;
    }
    for volume in &volumes {
        unless_gone(rpc.delete_volume(volume).await)
            .map_err(|error| error.during(format_args!("delete {}", volume.key)))?;
    }
    if let Some(domain) = domain {
        unless_gone(rpc.undefine(domain).await)
            .map_err(|error| error.during("undefine the domain"))?;
    }
    Ok(())
}

/// The volumes whose names mark them as the subject's. All pools are searched, since the spec may
/// have named others when the volumes were made.
async fn own_volumes(
    rpc: &Connection,
    subject: &Subject<'_, Libvirt>,
) -> Result<Vec<Volume>, BackendError> {
    let spec = &subject.machine.spec;
    let is_named =
        |name: &str| spec.pool == name || spec.disks.iter().any(|disk| spec.pool_for(disk) == name);
    if let Some(pool) = rpc.pools(false).await?.iter().find(|pool| is_named(&pool.name)) {
        let message = format!(
            "storage pool {} is not active, so its volumes cannot be removed; run virsh pool-start",
            pool.name
        );
        return Err(BackendError::new(ErrorKind::MissingReference, message));
    }
    let prefix = subject.identity.file_prefix();
    let mut found = Vec::new();
    for pool in rpc.pools(true).await? {
        let is_named = is_named(&pool.name);
        let list = async {
            let Some(FilePool { pool, .. }) = FilePool::read(rpc, pool).await? else {
                return Ok(Vec::new());
            };
            if is_named {
                FilePool::refreshed(rpc, &pool.name).await?;
            }
            rpc.volumes(&pool).await
        };
        match list.await {
            Ok(volumes) => {
                found.extend(volumes.into_iter().filter(|volume| volume.name.starts_with(&prefix)))
            }
            Err(error) if is_named || error.is_outage() => return Err(error),
            // Trouble in a pool that the VM has nothing to do with does not hold it.
            Err(_) => {}
        }
    }
    Ok(found)
}

/// A clone, or our own domain with its mark removed, may depend on these files.
async fn check_unshared(
    rpc: &Connection,
    volumes: &[Volume],
    own: Option<&Domain>,
) -> Result<(), BackendError> {
    for other in
        rpc.domains().await?.iter().filter(|other| own.is_none_or(|own| own.uuid != other.uuid))
    {
        let mut texts = vec![unless_gone(rpc.domain_xml(other).await)?];
        if other.is_active() {
            texts.push(unless_gone(rpc.live_domain_xml(other).await)?);
        }
        for text in texts.into_iter().flatten() {
            let used = Definition::parse(&text)?.file_names;
            if let Some(volume) = volumes.iter().find(|volume| used.contains(&volume.name)) {
                let message = format!(
                    "the domain {} also uses {}, so nothing is removed; detach it there, or remove the machine's finalizer to keep everything",
                    other.name, volume.key
                );
                return Err(BackendError::new(ErrorKind::Busy, message));
            }
        }
    }
    Ok(())
}

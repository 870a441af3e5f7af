//! Removes a machine's volumes, and then its domain.

use banlieue_provider::{BackendError, ErrorKind, Subject, unless_gone};

use crate::backend::Libvirt;
use crate::domain::{Definition, file_name};
use crate::observe::state;
use crate::rpc::{Connection, Domain, Volume};
use crate::session::Session;
use crate::storage::{FilePool, VolumeInfo};

/// `domain` must have been seen to carry the subject's mark. Everything is checked before
/// anything is removed.
pub async fn machine(
    session: &Session,
    subject: &Subject<'_, Libvirt>,
    domain: Option<&Domain>,
) -> Result<(), BackendError> {
    let (rpc, prefix) = (&session.rpc, subject.identity.file_prefix());
    let (pools, volumes) = list_storage(rpc, subject).await?;
    let (own, others): (Vec<_>, Vec<_>) =
        volumes.into_iter().partition(|volume| volume.name.starts_with(&prefix));
    if !own.is_empty() {
        check_unshared(rpc, &own, others, domain).await?;
    }
    if let Some(domain) = domain {
        let disks =
            session.definition(domain).await?.into_iter().flat_map(|definition| definition.disks);
        let is_out_of_reach =
            |path: &String| !pools.iter().any(|pool| pool.path_of(file_name(path)) == *path);
        if let Some(path) = disks
            .map(|(path, _)| path)
            .filter(|path| file_name(path).starts_with(&prefix))
            .find(is_out_of_reach)
        {
            let message = format!(
                "no active storage pool holds {path}, so it cannot be removed; define and start its pool"
            );
            return Err(BackendError::new(ErrorKind::MissingReference, message));
        }
        stop(rpc, domain).await?;
    }
    for volume in &own {
        unless_gone(rpc.delete_volume(volume).await)
            .map_err(|error| error.during(format_args!("delete {}", volume.key)))?;
    }
    if let Some(domain) = domain {
        unless_gone(rpc.undefine(domain).await)
            .map_err(|error| error.during("undefine the domain"))?;
    }
    Ok(())
}

async fn stop(rpc: &Connection, domain: &Domain) -> Result<(), BackendError> {
    match unless_gone(rpc.domain_state(domain).await)? {
        Some((state::SHUT_OFF, state::MIGRATED)) => {
            Err(in_use("the domain was migrated, and another host may use its disks"))
        }
        None | Some((state::SHUT_OFF, _)) => Ok(()),
        Some(_) => unless_gone(rpc.force_off(domain).await)
            .map(drop)
            .map_err(|error| error.during("stop the domain")),
    }
}

/// Every pool of files is listed, since the spec may have named others when the volumes were made.
async fn list_storage(
    rpc: &Connection,
    subject: &Subject<'_, Libvirt>,
) -> Result<(Vec<FilePool>, Vec<Volume>), BackendError> {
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
    let (mut pools, mut volumes) = (Vec::new(), Vec::new());
    for pool in rpc.pools(true).await? {
        let is_named = is_named(&pool.name);
        let list = async {
            let Some(pool) = FilePool::read(rpc, pool).await? else { return Ok(()) };
            if is_named {
                FilePool::refreshed(rpc, &pool.pool.name).await?;
            }
            volumes.extend(rpc.volumes(&pool.pool).await?);
            pools.push(pool);
            Ok::<_, BackendError>(())
        };
        // Trouble in a pool that the VM has nothing to do with does not hold it.
        if let Some(error) = list.await.err().filter(|error| is_named || error.is_outage()) {
            return Err(error);
        }
    }
    Ok((pools, volumes))
}

/// A clone, an overlay, or our own domain with its mark removed may depend on these files.
async fn check_unshared(
    rpc: &Connection,
    own: &[Volume],
    others: Vec<Volume>,
    domain: Option<&Domain>,
) -> Result<(), BackendError> {
    let check = |user: String, file: &str| match own.iter().find(|volume| volume.name == file) {
        Some(volume) => Err(in_use(&format!("{user} also uses {}", volume.key))),
        None => Ok(()),
    };
    for other in
        rpc.domains().await?.iter().filter(|other| domain.is_none_or(|own| own.uuid != other.uuid))
    {
        let mut texts = vec![unless_gone(rpc.domain_xml(other).await)?];
        if other.is_active() {
            texts.push(unless_gone(rpc.live_domain_xml(other).await)?);
        }
        for text in texts.into_iter().flatten() {
            Definition::parse(&text)?
                .file_names
                .iter()
                .try_for_each(|file| check(format!("the domain {}", other.name), file))?;
        }
    }
    for volume in others {
        match VolumeInfo::read(rpc, volume).await {
            Ok(Some(VolumeInfo { path, backing_path: Some(base), .. })) => {
                check(format!("the overlay {path}"), file_name(&base))?
            }
            Err(error) if error.is_outage() => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

fn in_use(cause: &str) -> BackendError {
    let message = format!(
        "{cause}, so nothing is removed; end that, or remove the machine's finalizer to keep everything"
    );
    BackendError::new(ErrorKind::Busy, message)
}

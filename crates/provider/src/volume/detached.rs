//! The reconciler of volumes that no machine holds: it frees one whose holder has gone, and removes
//! one that is deleted.

use banlieue_api::stored;
use std::sync::Arc;
use std::time::Duration;

use banlieue_api::change::DeletionPolicy;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::Identity;
use banlieue_api::names::annotation;
use banlieue_api::record::Recorded;
use banlieue_api::volume::{VMVolume, VolumeHolder, VolumeRecord};
use banlieue_runtime::objects::{has_finalizer, is_deleting};
use banlieue_runtime::{Error, Next, key};

use super::custody::Marks;
use super::status::judge;
use crate::context::Context;
use crate::installation::Custody;
use crate::{Backend, BackendError, ErrorKind};

/// Nothing announces that a VM which is not ours has let go of the disk.
const RECHECK: Duration = Duration::from_secs(60);
/// Until the backend has been opened.
const STARTING: Duration = Duration::from_secs(1);

pub async fn reconcile<B: Backend>(
    volume: Arc<VMVolume>,
    context: Arc<Context<B>>,
) -> Result<Next, Error> {
    let (role, mut volume) = (&context.role, (*volume).clone());
    let Some(record) =
        volume.record().filter(|record| record.provider_name == context.wakers.provider_name)
    else {
        return Ok(Next::OnChange);
    };
    if is_deleting(&volume)
        && (!has_finalizer(&volume, VMVolume::FINALIZER) || role.is_only_leaving(&volume).await?)
    {
        return Ok(Next::OnChange);
    }
    if volume.invalid_record().is_some() {
        return Ok(Next::OnChange);
    }
    if let Some(holder) = &record.holder
        && exists(&context, holder).await?
    {
        return Ok(Next::OnChange);
    }
    if context.backend().is_none() {
        return Ok(Next::After(STARTING));
    }
    let (trouble, next) = match settle(&context, &mut volume, record).await {
        Ok(()) if is_deleting(&volume) => {
            return Ok(role.let_go(&volume).await.map(|()| Next::OnChange)?);
        }
        Ok(()) => (None, Ok(Next::OnChange)),
        Err(Error::Problem(problem))
            if matches!(problem.reason, Reason::VolumeInUse | Reason::HeldByAnotherCluster) =>
        {
            (Some(problem), Ok(Next::After(RECHECK)))
        }
        Err(error) if error.is_stale() => return Err(error),
        Err(error) => (Some(error.problem()), Err(error)),
    };
    let verdict = judge(&volume, false, trouble);
    role.report_on(&mut volume, verdict).await?;
    next
}

/// The machine may be on its way to another Provider, and so out of the cache.
async fn exists<B: Backend>(context: &Context<B>, holder: &VolumeHolder) -> Result<bool, Error> {
    let is_it =
        |machine: &B::Machine| Identity::of(machine).is_some_and(|own| own.id == holder.machine_id);
    if context
        .machines
        .get(&key(&context.wakers.namespace, &holder.name))
        .is_some_and(|machine| is_it(&machine))
    {
        return Ok(true);
    }
    Ok(context
        .role
        .served::<B::Machine>()
        .get_opt(&holder.name)
        .await?
        .is_some_and(|machine| is_it(&machine)))
}

async fn settle<B: Backend>(
    context: &Context<B>,
    volume: &mut VMVolume,
    record: VolumeRecord,
) -> Result<(), Error> {
    let role = &context.role;
    let Some(identity) = volume.issued(&record) else { return Ok(()) };
    if is_deleting(volume) && volume.spec.deletion_policy == Some(DeletionPolicy::Retain) {
        let note = format!(
            "the disk is left on its backend. To take it back, apply this again with {}={}",
            annotation::RECORD,
            stored::write(&record)
        );
        role.events.normal(volume, "Retained", &note).await;
        return Ok(());
    }
    let is_at_rest = record.holder.is_none() && !is_deleting(volume);
    let provider = context.provider().filter(|provider| !provider.is_paused());
    let (provider, backend) = match (provider, context.backend()) {
        (Some(provider), Some(Ok(backend))) => (provider, backend),
        _ if is_at_rest => return Ok(role.keep_record(volume, &record, true).await?),
        (Some(_), Some(Err(problem))) => return Err(problem.into()),
        _ => {
            return Err(Problem::new(
                Reason::Pending,
                "waiting for the Provider, which may be paused",
            )
            .into());
        }
    };
    let tag = identity.volume_tag();
    let user = match is_at_rest {
        true => None,
        false => {
            context
                .read("volume_user", backend.volumes()?.volume_user(&provider, &tag, &record))
                .await?
        }
    };
    let marks = Marks { context, backend: &*backend, provider: &provider };
    if is_deleting(volume) {
        marks.list().await?;
    }
    let custody = marks.custody(&identity).await?;
    if let Custody::Foreign(problem) = custody {
        // Deleting it here removes only the object.
        return if is_deleting(volume) { Ok(()) } else { Err(problem.into()) };
    }
    if is_at_rest {
        role.keep_record(volume, &record, true).await?;
    } else {
        if let Some(user) = user {
            let message = format!(
                "the VM {user} has the disk, and no machine of ours; adopt that VM, or detach the disk on its backend"
            );
            return Err(Problem::new(Reason::VolumeInUse, message).into());
        }
        // This also proves that no machine has taken it since it was read.
        role.write_record(volume, &VolumeRecord { holder: None, ..record.clone() }, true).await?;
    }
    if is_deleting(volume) {
        let removal = backend.volumes()?.remove_volume(&provider, &tag, &record);
        context.change("remove_volume", &identity, removal).await?;
        role.write_record(volume, &VolumeRecord { holder: None, size_gib: None, ..record }, true)
            .await?;
        context.read("unmark_volume", backend.volumes()?.unmark_volume(&provider, &tag)).await?;
    } else if custody == Custody::ToTake && record.size_gib.is_some() {
        marks.write(&identity, &record).await.map_err(|error| match error.kind {
            ErrorKind::Gone => BackendError::new(ErrorKind::MissingReference, error.message),
            _ => error,
        })?;
    }
    Ok(())
}

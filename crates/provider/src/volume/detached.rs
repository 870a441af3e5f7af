//! The executor for volumes that no machine holds.

use std::sync::Arc;
use std::time::Duration;

use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::Identity;
use banlieue_api::names::annotation;
use banlieue_api::record::Recorded;
use banlieue_api::stored;
use banlieue_api::volume::{VMVolume, VolumeHolder, VolumeRecord};
use banlieue_lifecycle::volume::conditions;
use banlieue_lifecycle::volume::detached::{Phase, Step, decide};
use banlieue_runtime::objects::{has_finalizer, is_deleting};
use banlieue_runtime::{Error, Next, key};
use kube::ResourceExt;

use super::marks::Marks;
use crate::context::Context;
use crate::machine::abandoned;
use crate::{Backend, ErrorKind, RecordedVolume};

/// Nothing announces that someone else's VM, or another cluster, has given the disk up.
const RECHECK: Duration = Duration::from_secs(60);
/// Until the backend has been opened.
const STARTING: Duration = Duration::from_secs(1);

pub async fn reconcile<B: Backend>(
    volume: Arc<VMVolume>,
    context: Arc<Context<B>>,
) -> Result<Next, Error> {
    let manager = &context.manager;
    let mut volume = (*volume).clone();
    let wakers = &context.wakers;
    let is_here =
        |record: &VolumeRecord| record.provider_key() == (&wakers.namespace, &wakers.provider_name);
    let Some(record) = volume.record().filter(is_here) else { return Ok(Next::OnChange) };
    // A volume that awaits its copy is its migration's, which will give it a disk or its old record.
    let is_not_ours = volume.invalid_record().is_some()
        || record.awaits_copy
        || (is_deleting(&volume)
            && (!has_finalizer(&volume, VMVolume::FINALIZER)
                || manager.is_only_leaving(&volume).await?));
    if is_not_ours {
        return Ok(Next::OnChange);
    }
    if let Some(next) =
        await_holder(&context, &volume.namespace().unwrap_or_default(), record.holder.as_ref())
            .await?
    {
        return Ok(next);
    }
    if context.backend().is_none() {
        return Ok(Next::After(STARTING));
    }
    let (obstacle, next) = match execute(&context, &mut volume, &record).await {
        Ok(None) if is_deleting(&volume) => {
            if Phase::of(&volume, &record) == Phase::Retaining {
                let note = format!(
                    "the disk is left on its backend. To take it back, apply this again with {}={}",
                    annotation::RECORD,
                    stored::write(&record)
                );
                manager.events.normal(&volume, "Retained", &note).await;
            }
            manager.remove_finalizer(&volume).await?;
            return Ok(Next::OnChange);
        }
        Ok(None) => (None, Ok(Next::OnChange)),
        Ok(waiting) => (waiting, Ok(Next::After(RECHECK))),
        Err(error) if error.is_stale() => return Err(error),
        Err(error) => (Some(error.problem()), Err(error)),
    };
    let new = conditions(&volume, false, obstacle);
    manager.report_on(&mut volume, |conditions| *conditions = new).await?;
    next
}

/// When to look again, if the machine that holds the volume exists.
async fn await_holder<B: Backend>(
    context: &Context<B>,
    namespace: &str,
    holder: Option<&VolumeHolder>,
) -> Result<Option<Next>, Error> {
    let Some(VolumeHolder { name, machine_id }) = holder else { return Ok(None) };
    let is_it = |machine: &B::Machine| Identity::of(machine).is_some_and(|it| it.id == *machine_id);
    if context.machines.get(&key(namespace, name)).as_deref().is_some_and(is_it) {
        return Ok(Some(Next::OnChange));
    }
    // A machine on another Provider is not in our cache, so nothing would announce its deletion.
    let live = context.manager.api(namespace).get_opt(name).await?;
    // An abandoned VM gives its volumes up once its host is back.
    let is_held =
        live.is_some_and(|it| is_it(&it)) || abandoned::is_listed(context, machine_id).await?;
    Ok(is_held.then_some(Next::After(RECHECK)))
}

/// Observes, decides and acts. Gives what the volume waits for, if anything.
async fn execute<B: Backend>(
    context: &Context<B>,
    volume: &mut VMVolume,
    record: &VolumeRecord,
) -> Result<Option<Problem>, Error> {
    let manager = &context.manager;
    let Some(identity) = volume.issued(record) else { return Ok(None) };
    let phase = Phase::of(volume, record);
    // A copy that was cut short may have left more on the backend than the disk.
    let was_being_filled = record.size_gib.is_none() && volume.spec.source.is_some();
    if phase == Phase::Retaining && !was_being_filled {
        return Ok(None);
    }
    let provider = context.provider().filter(|provider| !provider.is_paused());
    let (provider, backend) = match (provider, context.backend()) {
        (Some(provider), Some(Ok(backend))) => (provider, backend),
        _ if phase == Phase::Free => {
            manager.keep_record(volume, record, true).await?;
            return Ok(None);
        }
        (Some(_), Some(Err(problem))) => return Err(problem.into()),
        _ => {
            let message = "waiting for the Provider, which may be paused";
            return Err(Problem::new(Reason::Pending, message).into());
        }
    };

    let volumes = backend.volumes()?;
    let tag = identity.volume_tag();
    let recorded = RecordedVolume { provider: &provider, tag: &tag, record };
    let user = match phase {
        Phase::Free => None,
        _ => context.read("volume_user", volumes.volume_user(recorded)).await?,
    };
    let marks = Marks { context, backend: &*backend, provider: &provider };
    if phase == Phase::Deleting {
        marks.list().await?;
    }
    let steps = match decide(phase, record, marks.custody(&identity).await?, user) {
        Ok(steps) => steps,
        Err(waiting) => return Ok(Some(waiting)),
    };
    for step in steps {
        match step {
            Step::Update(record) => manager.keep_record(volume, &record, true).await?,
            Step::Record(record) => manager.write_record(volume, &record, true).await?,
            Step::WriteMark => {
                let written = marks.write(&identity, record).await;
                written
                    .map_err(|it| it.reclassified(ErrorKind::Gone, ErrorKind::MissingReference))?;
            }
            Step::RemoveStaging => {
                context
                    .change("remove_staging", &identity, volumes.remove_staging(recorded))
                    .await?
            }
            Step::RemoveDisk => {
                let removal = volumes.remove_volume(recorded);
                context.change("remove_volume", &identity, removal).await?;
            }
            Step::RemoveMark => {
                context.read("unmark_volume", volumes.unmark_volume(&provider, &tag)).await?;
                marks.forget(&tag);
            }
        }
    }
    Ok(None)
}

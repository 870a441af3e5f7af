//! Migrates a domain to another host, peer to peer, with a copy of each disk that the two do not share.
//!
//! The source's mark names the migration before anything is created on the target, and the target's domain
//! becomes persistent only once the copy is whole. So the two hosts alone tell how far a migration is.

mod arrival;
mod attempts;
mod copies;
mod fitness;
pub mod nvram;
mod preflight;
mod sharing;
mod snapshots;
pub mod tls;

use std::sync::Arc;

use async_trait::async_trait;
use banlieue_api::common::PowerState;
use banlieue_provider::{
    Destination, ErrorKind, Mark, Migration, MigrationProgress, Migrations, Vm, bail, failure,
};
use futures::future::abortable;
use uuid::Uuid;

use self::attempts::Attempt;
pub use self::attempts::Attempts;
pub use self::fitness::lacks_named_cpu;
pub use self::preflight::{request_to, rewirings, with_remedy};
use crate::backend::Libvirt;
use crate::domain::layers::Layers;
use crate::domain::{DomainMark, Drive, MigrationRecord, Outcome, migration_prefix};
use crate::observe::state;
use crate::own_vm::OwnVm;
use crate::rpc::{Domain, Job};
use crate::session::Session;
use crate::{MachineScope, Result, destroy, serial_log, volume};

#[async_trait]
impl Migrations<Self> for Libvirt {
    async fn migrate(
        &self,
        scope: &MachineScope<'_>,
        vm: Option<&Vm<Self>>,
        migration: &Migration<'_, Self>,
    ) -> Result<MigrationProgress> {
        let Some(vm) = vm else {
            let target = match Target::reach(migration).await {
                Err(error) if error.kind == ErrorKind::Gone => {
                    return Ok(MigrationProgress::Failed(error.message));
                }
                target => target?,
            };
            return Ok(match target.domain(None).await? {
                Some(_) => MigrationProgress::Arrived,
                None => MigrationProgress::Failed("the VM is on neither host".into()),
            });
        };
        let mut own = self.own(scope, vm).await?;
        if own.mark.migration.is_none() && !own.stored.layers.as_ref().is_ok_and(Layers::is_empty) {
            own = self.own_at_rest(scope, vm).await?;
        }
        let source = own.session.clone();
        let mut transfer = Transfer { migration, scope, backend: self, source, own };
        let progress = match transfer.own.mark.migration.clone() {
            Some(record) if record.id == migration.target.id => transfer.resume(&record).await?,
            Some(other) => {
                MigrationProgress::Failed(format!("the domain is still in migration {}", other.id))
            }
            None if migration.target.cancelled => MigrationProgress::cancelled(),
            None => transfer.begin().await?,
        };
        if !matches!(progress, MigrationProgress::Running { .. }) {
            self.attempts.forget(&migration.target.id);
        }
        Ok(progress)
    }
}

pub struct Target<'a> {
    backend: &'a Libvirt,
    pub session: Arc<Session>,
    pub scope: &'a MachineScope<'a>,
}

struct Transfer<'a> {
    migration: &'a Migration<'a, Libvirt>,
    scope: &'a MachineScope<'a>,
    backend: &'a Libvirt,
    source: Arc<Session>,
    own: OwnVm<'a>,
}

impl<'a> Target<'a> {
    pub async fn reach(migration: &'a Migration<'a, Libvirt>) -> Result<Self> {
        let Destination { backend, scope } =
            migration.destination.as_ref().map_err(Clone::clone)?;
        let session = backend.session().await.map_err(|mut error| {
            // Deleting its Provider is how a person says that the host will not be back.
            if scope.provider.metadata.deletion_timestamp.is_some() {
                error.kind = ErrorKind::Gone;
            }
            error.during("reach the target host")
        })?;
        Ok(Self { backend, session, scope })
    }

    /// The VM on this host. Its UUID is not known once the source has no domain.
    pub async fn domain(&self, uuid: Option<Uuid>) -> Result<Option<Domain>> {
        let is_ours = |mark: &Mark| mark.identity == *self.scope.identity;
        for domain in self.session.rpc.domains().await? {
            let may_be_it = match uuid {
                Some(uuid) => domain.uuid == uuid,
                None => self.session.inventory.last_mark(domain.uuid).is_none_or(|it| is_ours(&it)),
            };
            if !may_be_it {
                continue;
            }
            let Some(definition) = self.session.definition(&domain).await? else { continue };
            // If its mark cannot be read, taking it for absent would delete its disks.
            let is_expected = uuid.is_some() || domain.uuid == self.scope.smbios_uuid();
            let mark =
                if is_expected { definition.checked_mark()? } else { definition.mark.as_ref() };
            if mark
                .is_some_and(|it| is_ours(&it.common) && it.common.is_on(&domain.uuid.to_string()))
            {
                return Ok(Some(domain));
            }
        }
        Ok(None)
    }
}

impl Transfer<'_> {
    async fn begin(&mut self) -> Result<MigrationProgress> {
        let is_off = self.is_off().await?;
        let checked = async {
            let target = Target::reach(self.migration).await?;
            preflight::check(self, &target, is_off).await?;
            fitness::objection(self, &target, is_off).await
        };
        let checked = checked.await;
        if let Ok(Some(cause)) = checked {
            return Ok(MigrationProgress::Unsuitable(cause));
        }
        if let Err(error) = checked {
            let attempts = &self.backend.attempts;
            let id = &self.migration.target.id;
            attempts.end(id, error);
            return Ok(match attempts.of(id) {
                Attempt::Failed(cause) => MigrationProgress::Failed(cause),
                attempt => MigrationProgress::running(describe(&attempt, None)),
            });
        }
        let record = MigrationRecord {
            id: self.migration.target.id.clone(),
            was_off: is_off,
            autostarts: self.source.rpc.autostart(&self.own.domain).await?,
            outcome: None,
        };
        self.write_record(Some(record.clone())).await?;
        self.resume(&record).await
    }

    async fn resume(&mut self, record: &MigrationRecord) -> Result<MigrationProgress> {
        let source = self.source.clone();
        let is_cancelled = self.migration.target.cancelled;
        let attempt = self.backend.attempts.of(&record.id);
        let job = self.job().await?;
        if job.is_some() || attempt == Attempt::Running {
            if is_cancelled {
                self.backend.attempts.cancel(&record.id);
                // It may just have ended.
                let _ = source.rpc.abort_job(&self.own.domain).await;
            }
            let job = job.or(self.backend.attempts.copying(&record.id));
            return Ok(MigrationProgress::running(describe(&attempt, job)));
        }

        // With no job left, the source stays as it is now, and so does the outcome.
        self.own = OwnVm::read(self.source.clone(), self.scope, &self.own.domain).await?;
        let at_source = source.rpc.domain_state(&self.own.domain).await?;
        let has_left = at_source == (state::SHUT_OFF, state::MIGRATED)
            || record.outcome == Some(Outcome::Arrived);
        let target = match Target::reach(self.migration).await {
            Err(error) if error.kind == ErrorKind::Gone && !has_left => {
                self.roll_back(record, at_source.0).await?;
                return Ok(MigrationProgress::Failed(format!(
                    "{error}, so part of a copy may be left on its host"
                )));
            }
            target => target?,
        };
        if let Some(copy) = target.domain(Some(self.own.domain.uuid)).await? {
            return self.finish(record, at_source, &target, &copy).await;
        }
        if has_left {
            bail!(
                Busy,
                "the domain was migrated, and the target host does not have it; define it there again"
            );
        }

        let tags = self.own.present.drives.iter().filter_map(Drive::volume_tag);
        let copies: Vec<_> = tags.map(|tag| volume::migration_prefix(tag, &record.id)).collect();
        for prefix in copies.iter().chain([&migration_prefix(self.scope.identity, &record.id)]) {
            destroy::volumes_named(&target.session, target.scope, prefix).await?;
        }
        let cause = match attempt {
            _ if is_cancelled => "it was cancelled".into(),
            Attempt::Failed(cause) => cause,
            _ => {
                // The guest may have stopped, or been started, since the last attempt. One that has
                // stopped is about to be started paused, and must not pass for one to resume.
                let was_off =
                    self.is_off().await? || (record.was_off && at_source.0 == state::PAUSED);
                let current = MigrationRecord { was_off, ..record.clone() };
                if was_off != record.was_off {
                    self.write_record(Some(current.clone())).await?;
                }
                return Ok(self.launch(&target, &current).await);
            }
        };
        serial_log::delete(&target.session, self.own.domain.uuid, &self.own.stored).await?;
        self.roll_back(record, at_source.0).await?;
        Ok(MigrationProgress::Failed(cause))
    }

    async fn is_off(&self) -> Result<bool> {
        let domain = &self.own.domain;
        Ok(!domain.is_active() && !self.source.rpc.has_managed_save(domain).await?)
    }

    async fn job(&self) -> Result<Option<Job>> {
        let rpc = &self.source.rpc;
        let domain = &self.own.domain;
        if !domain.is_active() {
            return Ok(None);
        }
        match rpc.job(domain).await {
            // The migration may end while the question waits its turn.
            Err(_) if rpc.domain_state(domain).await?.0 == state::SHUT_OFF => Ok(None),
            job => job,
        }
    }

    /// Leaves the domain as it was before the migration.
    async fn roll_back(&mut self, record: &MigrationRecord, at_source: i32) -> Result<()> {
        let rpc = &self.source.rpc;
        let domain = &self.own.domain;
        match at_source {
            state::PAUSED if record.was_off => rpc.force_off(domain).await?,
            state::PAUSED if !self.is_to_be_suspended() => rpc.resume(domain).await?,
            _ => {}
        }
        if record.autostarts {
            rpc.set_autostart(domain, true).await?;
        }
        self.write_record(None).await
    }

    fn is_to_be_suspended(&self) -> bool {
        self.scope.blueprint.settings.desired_power_state == PowerState::Suspended
    }

    /// The call outlives the reconcile, and libvirt's job outlives the call.
    async fn launch(&self, target: &Target<'_>, record: &MigrationRecord) -> MigrationProgress {
        let attempts = self.backend.attempts.clone();
        let id = record.id.clone();
        let prepared = async {
            self.source.rpc.set_autostart(&self.own.domain, false).await?;
            Result::<_>::Ok((
                preflight::prepare(self, target, record.was_off).await?,
                self.backend.sessions.spare().await?,
                target.backend.sessions.spare().await?,
            ))
        };
        match prepared.await {
            Ok((None, ..)) => {}
            Ok((Some((request, frozen)), rpc, there)) => {
                let progress = frozen.progress.clone();
                let (source, domain) = (self.source.clone(), self.own.domain.clone());
                let (copying, handle) =
                    abortable(async move { frozen.write(&there, (&source.rpc, &domain)).await });
                attempts.start(&id, progress, handle);
                let domain = self.own.domain.clone();
                tokio::spawn(async move {
                    if let Err(error) =
                        copying.await.unwrap_or_else(|_| Err(failure!(Invalid, "it was cancelled")))
                    {
                        return attempts.end(&id, error.during("copy the snapshots"));
                    }
                    // An arrival shows on the target, so this is read only if there was none.
                    let absent = failure!(Invalid, "the domain did not arrive");
                    let error = rpc.migrate(&domain, &request).await.err().unwrap_or(absent);
                    attempts.end(&id, with_remedy(&request, error));
                });
            }
            Err(error) => attempts.end(&id, error),
        }
        MigrationProgress::running(describe(&self.backend.attempts.of(&record.id), None))
    }

    async fn write_record(&mut self, record: Option<MigrationRecord>) -> Result<()> {
        self.own.mark = DomainMark { migration: record, ..self.own.mark.clone() };
        let domain = self.source.rpc.domain_with(self.own.domain.uuid).await?;
        self.source.write_mark(&domain, Some(&self.own.mark)).await
    }
}

/// In steps of a tenth, since each new text is a write.
fn describe(attempt: &Attempt, job: Option<Job>) -> String {
    let tenths = job.and_then(|job| job.done_bytes.saturating_mul(10).checked_div(job.total_bytes));
    match (tenths, attempt) {
        (Some(tenths), _) => format!("{}% is copied", tenths.min(9) * 10),
        (None, Attempt::Lost(cause)) => format!("the copy will begin again: {cause}"),
        (None, _) => "the copy is beginning".into(),
    }
}

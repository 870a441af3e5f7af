//! libvirt as a [`Backend`].

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use banlieue_api::condition::Problem;
use banlieue_api::identity::Identity;
use banlieue_api::image::ImageSource;
use banlieue_api::infrastructure::libvirt::LibvirtMachine;
use banlieue_api::provider::{Leftover, Provider};
use banlieue_provider::Disks;
use banlieue_provider::{
    Access, Adoption, Backend, BackendError, Consoles, Discovery, During, Edit, GuestData,
    ImageLookup, ImageStore, MarkState, Migrations, Notify, Observation, PowerAction, Snapshots,
    Survey, Usage, Vm, Volumes,
};
use tokio::sync::Mutex;

use crate::disks::Readers;
use crate::domain::amend;
use crate::migration::Attempts;
use crate::observe::state;
use crate::own_vm::OwnVm;
use crate::reserve::Reserve;
use crate::rpc::{Domain, lacks_direct_io};
use crate::session::{Session, Sessions};
use crate::snapshot::MergeHelpers;
use crate::transport::Transport;
use crate::usage::Readings;
use crate::{
    MachineScope, Result, base_image, create, destroy, discover, disk_edit, edit, leftovers,
    observe, serial_log, user_data,
};

const LOG_CLOSING: Duration = Duration::from_secs(2);
/// Why a host may never be able to write a serial log.
const LASTING: [&str; 4] = ["No such file", "Permission denied", "directory", "Read-only"];

/// One libvirt host.
pub struct Libvirt {
    pub(crate) sessions: Sessions,
    pub(crate) attempts: Attempts,
    /// libvirt cannot refresh a pool while a volume is being created in it, and free space is checked
    /// before it is taken. So storage work goes one at a time.
    pub(crate) storage: Mutex<()>,
    /// The same for failovers, which must not wait for storage work that is stuck on the dead host.
    pub(crate) failovers: Mutex<()>,
    pub(crate) reserve: Reserve,
    pub(crate) merge_helpers: MergeHelpers,
    pub(crate) readers: Readers,
    readings: Readings,
}

pub struct Handle {
    pub(crate) domain: Domain,
    pub(crate) state: i32,
    /// The identity of the host that showed the domain.
    pub(crate) host: String,
}

impl Libvirt {
    pub(crate) async fn session(&self) -> Result<Arc<Session>> {
        self.sessions.current().await
    }

    /// A user's own libvirt keeps its logs elsewhere.
    pub(crate) fn keeps_logs(&self) -> bool {
        self.sessions.transport.driver_uri.ends_with("/system")
    }

    /// libvirt does not say whether a file system can bypass the host's cache, or whether it can write
    /// the serial log, so a start finds out.
    async fn start(&self, scope: &MachineScope<'_>, vm: &Vm<Self>) -> Result<()> {
        let rpc = &self.session().await?.rpc;
        self.merge_helpers.stop(vm.handle.domain.uuid).await?;
        let log = serial_log::path(vm.handle.domain.uuid);
        let lacks_log =
            |started: &Result<()>| started.as_ref().is_err_and(|it| it.message.contains(&log));
        let mut started = rpc.start_domain(&vm.handle.domain).await;
        if lacks_log(&started) {
            // virtlogd may have yet to close the file after the last run.
            tokio::time::sleep(LOG_CLOSING).await;
            started = rpc.start_domain(&vm.handle.domain).await;
        }
        let is_lasting = |error: &BackendError| LASTING.iter().any(|it| error.message.contains(it));
        if lacks_log(&started) && started.as_ref().is_err_and(is_lasting) {
            tracing::warn!(log, "the host cannot write the serial log, so the domain goes without");
            rpc.define(&amend::without_log(&self.own(scope, vm).await?.stored_xml, &log)?).await?;
            started = rpc.start_domain(&vm.handle.domain).await;
        }
        match started {
            Err(error)
                if lacks_direct_io(&error) && scope.blueprint.settings.adopt_id.is_none() =>
            {
                let own = self.own(scope, vm).await?;
                rpc.define(&disk_edit::with_host_cache(scope, &own.stored_xml)?).await?;
                rpc.start_domain(&own.domain).await
            }
            started => started,
        }
    }
}

#[async_trait]
impl Backend for Libvirt {
    type Machine = LibvirtMachine;
    type Handle = Handle;
    type ImageHandle = crate::image::Stored;

    const IN_FLIGHT: u32 = 8;
    const WORKERS: u16 = 8;

    fn needs_credentials(endpoint: &str) -> bool {
        Transport::needs_credentials(endpoint)
    }

    fn open(access: &Access, notify: Notify) -> Result<Self, Problem> {
        Ok(Self {
            sessions: Sessions::new(Transport::new(access)?, notify),
            attempts: Attempts::default(),
            storage: Mutex::default(),
            failovers: Mutex::default(),
            reserve: Reserve::default(),
            merge_helpers: MergeHelpers::default(),
            readers: Readers::default(),
            readings: Readings::default(),
        })
    }

    async fn discover(&self, provider: &Provider) -> Result<Discovery> {
        let session = self.session().await?;
        serial_log::sweep_readers(&session).await?;
        discover::host(&session, provider, self.sessions.transport.uses_tls()).await
    }

    async fn is_silent(&self, _: &Provider, _: &str) -> bool {
        self.sessions.transport.is_silent().await
    }

    async fn find_image(&self, provider: &Provider, source: &ImageSource) -> Result<ImageLookup> {
        let _storage = self.storage.lock().await;
        base_image::find(&*self.session().await?, provider, source).await
    }

    async fn observe(&self, scope: &MachineScope<'_>) -> Result<Observation<Self>> {
        observe::machine(&*self.session().await?, scope).await
    }

    /// The UUID follows from the id, so there is nothing to race for. Only the host is recorded.
    async fn choose_intent(&self, _: &MachineScope<'_>) -> Result<String> {
        Ok(self.session().await?.host_identity().await?.into())
    }

    async fn current_intent(&self, vm: &Vm<Self>) -> Result<Option<String>> {
        Ok(Some(vm.handle.host.clone()))
    }

    fn future_provider_id(scope: &MachineScope<'_>) -> Option<String> {
        Some(scope.provider_id(scope.smbios_uuid()))
    }

    async fn create(
        &self,
        scope: &MachineScope<'_>,
        unfinished: Option<&Vm<Self>>,
        guest: &GuestData,
    ) -> Result<()> {
        let _storage = self.storage.lock().await;
        let session = self.session().await?;
        if let Some(vm) = unfinished {
            destroy::machine(&session, scope, Some(&vm.handle.domain)).await?;
        }
        create::machine(self, scope, guest).await
    }

    async fn power(
        &self,
        scope: &MachineScope<'_>,
        vm: &Vm<Self>,
        action: PowerAction,
    ) -> Result<()> {
        let session = self.session().await?;
        let domain = &vm.handle.domain;
        let rpc = &session.rpc;
        let (step, result) = match (action, vm.handle.state) {
            (PowerAction::Run, state::PAUSED) => ("resume", rpc.resume(domain).await),
            (PowerAction::Run, state::ASLEEP) => ("wake", rpc.wake(domain).await),
            (PowerAction::Run, _) => ("start", self.start(scope, vm).await),
            (PowerAction::Suspend, _) => ("suspend", rpc.suspend(domain).await),
            (PowerAction::Shutdown, _) => ("shut down", rpc.press_power_button(domain).await),
            (PowerAction::RepeatShutdown, _) => ("shut down", rpc.shut_down(domain).await),
            (PowerAction::ForceOff, _) => ("stop", rpc.force_off(domain).await),
        };
        result.during(format!("{step} the domain"))
    }

    async fn edit(&self, scope: &MachineScope<'_>, vm: &Vm<Self>, edit: &Edit) -> Result<()> {
        let own = match edit.changes_disks() {
            true => self.own_at_rest(scope, vm).await?,
            false => self.own(scope, vm).await?,
        };
        let _storage = self.storage.lock().await;
        if matches!(edit, Edit::AddDisk(_) | Edit::AttachVolume(_) | Edit::DetachVolume(_)) {
            own.withdraw_definition().await?;
        }
        edit::apply(self, &own, edit).await
    }

    async fn remove_mark(&self, scope: &MachineScope<'_>, vm: &Vm<Self>) -> Result<()> {
        let own = self.own_at_rest(scope, vm).await?;
        own.withdraw_definition().await?;
        own.session.write_mark(&own.domain, None).await
    }

    async fn write_mark_state(
        &self,
        scope: &MachineScope<'_>,
        vm: &Vm<Self>,
        state: &MarkState,
    ) -> Result<()> {
        let OwnVm { session, domain, mut mark, .. } = self.own(scope, vm).await?;
        mark.common.state = state.clone();
        session.write_mark(&domain, Some(&mark)).await
    }

    async fn remove_user_data(
        &self,
        scope: &MachineScope<'_>,
        vm: &Vm<Self>,
        rest: &GuestData,
    ) -> Result<()> {
        let _storage = self.storage.lock().await;
        user_data::remove(&self.own(scope, vm).await?, rest).await
    }

    async fn leftovers(
        &self,
        scope: &MachineScope<'_>,
        vm: Option<&Vm<Self>>,
    ) -> Result<Vec<Leftover>> {
        let _storage = self.storage.lock().await;
        match vm {
            Some(vm) => leftovers::of_domain(&self.own(scope, vm).await?).await,
            None => leftovers::without_domain(self, scope).await,
        }
    }

    async fn leftover_exists(&self, provider: &Provider, file: &Leftover) -> Result<bool> {
        let _storage = self.storage.lock().await;
        leftovers::is_still_there(&*self.session().await?, provider, file).await
    }

    async fn destroy(&self, scope: &MachineScope<'_>, vm: Option<&Vm<Self>>) -> Result<()> {
        if let Some(vm) = vm {
            self.merge_helpers.stop(vm.handle.domain.uuid).await?;
        }
        let _storage = self.storage.lock().await;
        destroy::machine(&self.session().await?, scope, vm.map(|vm| &vm.handle.domain)).await
    }

    async fn usage(&self) -> Result<Vec<(Identity, Usage)>> {
        self.readings.usage(&*self.session().await?).await
    }

    fn consoles(&self) -> Result<&dyn Consoles<Self>> {
        Ok(self)
    }

    fn migrations(&self) -> Result<&dyn Migrations<Self>> {
        Ok(self)
    }

    fn failovers(&self) -> Result<&dyn banlieue_provider::Failovers<Self>> {
        Ok(self)
    }

    fn snapshots(&self) -> Result<&dyn Snapshots<Self>> {
        Ok(self)
    }

    fn disks(&self) -> Result<&dyn Disks<Self>> {
        Ok(self)
    }

    fn volumes(&self) -> Result<&dyn Volumes<Self>> {
        Ok(self)
    }

    fn adoption(&self) -> Result<&dyn Adoption<Self>> {
        Ok(self)
    }

    fn images(&self) -> Result<&dyn ImageStore<Self>> {
        Ok(self)
    }

    fn survey(&self) -> Result<&dyn Survey> {
        Ok(self)
    }
}

//! vSphere as a [`Backend`].

use std::sync::Arc;

use async_trait::async_trait;
use banlieue_api::condition::Problem;
use banlieue_api::identity::Identity;
use banlieue_api::image::{ImageSource, SourceKind};
use banlieue_api::infrastructure::vsphere::VSphereMachine;
use banlieue_api::provider::{Leftover, Provider};
use banlieue_provider::{
    Access, Adoption, Backend, Consoles, Discovery, Disks, During, Edit, GuestData, ImageLookup,
    ImageStore, MarkState, Migrations, Notify, Observation, PowerAction, RunState, Snapshots,
    Survey, Usage, Vm, Volumes,
};
use banlieue_runtime::Task;

use crate::image::library_item;
use crate::mark::{Intent, MachineMark};
use crate::soap::{Client, Ref};
use crate::usage::{self, CounterIds};
use crate::watch::VCenter;
use crate::{
    MachineScope, Result, adopt, create, destroy, discover, edit, leftovers, mark_state, observe,
    template, user_data,
};

/// One vCenter.
pub struct VSphere {
    pub(crate) vcenter: Arc<VCenter>,
    counter_ids: CounterIds,
    _watch: Task,
}

#[async_trait]
impl Backend for VSphere {
    type Machine = VSphereMachine;
    type Handle = Ref;
    type ImageHandle = crate::image::Stored;

    const DOMAINS_ARE_HOSTS: bool = false;
    const IN_FLIGHT: u32 = 8;
    const WORKERS: u16 = 64;
    const ANNOUNCES_EVERYTHING: bool = true;

    fn open(access: &Access, notify: Notify) -> Result<Self, Problem> {
        let vcenter = Arc::new(VCenter::new(Client::new(access)?, notify));
        Ok(Self {
            _watch: Task::spawn(vcenter.clone().watch()),
            vcenter,
            counter_ids: CounterIds::default(),
        })
    }

    async fn close(&self) {
        self.vcenter.log_out().await;
    }

    async fn discover(&self, provider: &Provider) -> Result<Discovery> {
        discover::vcenter(&self.vcenter, provider).await
    }

    async fn find_image(&self, _: &Provider, source: &ImageSource) -> Result<ImageLookup> {
        self.vcenter.synced().await?;
        match source.kind {
            SourceKind::Template => {
                Ok(template::look_up(&self.vcenter.inventory(), &source.reference))
            }
            SourceKind::LibraryItem => {
                library_item::look_up(&self.vcenter, &source.reference).await
            }
            SourceKind::BackingFile | SourceKind::Url | SourceKind::Snapshot => {
                Ok(ImageLookup::Unsupported(
                    "vSphere clones templates; use a source of kind Template or LibraryItem".into(),
                ))
            }
        }
    }

    async fn observe(&self, scope: &MachineScope<'_>) -> Result<Observation<Self>> {
        observe::machine(&self.vcenter, scope).await
    }

    async fn choose_intent(&self, scope: &MachineScope<'_>) -> Result<String> {
        let vcenter = self.vcenter.uuid().await?;
        let template = match &scope.blueprint.settings.adopt_id {
            Some(id) => adopt::find(&self.vcenter, id).await?.map(|vm| vm.this).unwrap_or_default(),
            None => create::find_original(&self.vcenter.inventory(), scope)?,
        };
        Ok(Intent { vcenter, template, files: Vec::new() }.text())
    }

    async fn current_intent(&self, vm: &Vm<Self>) -> Result<Option<String>> {
        let vcenter = self.vcenter.uuid().await?;
        let files_if_finished = |object: &crate::soap::Object| {
            let mark = MachineMark::on(object).filter(|mark| mark.neutral().finished)?;
            Some(leftovers::files_of(object, &mark))
        };
        let shown = self
            .vcenter
            .inventory()
            .vms
            .get(&vm.handle)
            .and_then(|it| files_if_finished(&it.object));
        // The watch may not show yet that the VM is finished.
        let files = match shown {
            None => files_if_finished(&observe::read(&self.vcenter, &vm.handle).await?),
            shown => shown,
        };
        Ok(files.map(|files| Intent { vcenter, template: vm.handle.clone(), files }.text()))
    }

    fn future_provider_id(scope: &MachineScope<'_>) -> Option<String> {
        Some(observe::provider_id(&scope.identity.uuid().to_string()))
    }

    async fn create(
        &self,
        scope: &MachineScope<'_>,
        unfinished: Option<&Vm<Self>>,
        guest: &GuestData,
    ) -> Result<()> {
        create::machine(&self.vcenter, scope, unfinished, guest).await
    }

    async fn power(
        &self,
        scope: &MachineScope<'_>,
        vm: &Vm<Self>,
        action: PowerAction,
    ) -> Result<()> {
        let soap = &self.vcenter.soap;
        let this = &vm.handle;
        if action == PowerAction::Run && vm.state == RunState::Off {
            user_data::prepare_start(self.own(scope, vm), &vm.mark).await?;
        }
        let (step, result) = match action {
            PowerAction::Run => ("start", soap.power_on(this).await),
            PowerAction::Suspend => ("suspend", soap.suspend(this).await),
            PowerAction::Shutdown | PowerAction::RepeatShutdown => {
                ("shut down", soap.shut_down_guest(this).await)
            }
            PowerAction::ForceOff => ("stop", soap.power_off(this).await),
        };
        result.during(format!("{step} the VM"))
    }

    async fn edit(&self, scope: &MachineScope<'_>, vm: &Vm<Self>, edit: &Edit) -> Result<()> {
        edit::apply(self.own(scope, vm), edit).await
    }

    async fn remove_mark(&self, scope: &MachineScope<'_>, vm: &Vm<Self>) -> Result<()> {
        adopt::release(self.own(scope, vm)).await
    }

    async fn write_mark_state(
        &self,
        scope: &MachineScope<'_>,
        vm: &Vm<Self>,
        state: &MarkState,
    ) -> Result<()> {
        mark_state::write(self.own(scope, vm), state).await
    }

    async fn remove_user_data(
        &self,
        scope: &MachineScope<'_>,
        vm: &Vm<Self>,
        _: &GuestData,
    ) -> Result<()> {
        user_data::remove(self.own(scope, vm)).await
    }

    async fn leftovers(
        &self,
        scope: &MachineScope<'_>,
        vm: Option<&Vm<Self>>,
    ) -> Result<Vec<Leftover>> {
        leftovers::list(&self.vcenter, scope, vm.map(|vm| &vm.handle)).await
    }

    async fn leftover_exists(&self, provider: &Provider, leftover: &Leftover) -> Result<bool> {
        leftovers::is_still_there(&self.vcenter, provider, leftover).await
    }

    async fn destroy(&self, scope: &MachineScope<'_>, vm: Option<&Vm<Self>>) -> Result<()> {
        match vm {
            Some(vm) => destroy::machine(self.own(scope, vm)).await,
            None => leftovers::remove(&self.vcenter, scope).await,
        }
    }

    async fn usage(&self) -> Result<Vec<(Identity, Usage)>> {
        usage::read(&self.vcenter, &self.counter_ids).await
    }

    fn consoles(&self) -> Result<&dyn Consoles<Self>> {
        Ok(self)
    }

    fn migrations(&self) -> Result<&dyn Migrations<Self>> {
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

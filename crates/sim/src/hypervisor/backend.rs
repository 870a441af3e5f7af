//! The core of the backend: discovery, and a VM's life.

use std::sync::{Arc, OnceLock};

use std::time::Duration;

use async_trait::async_trait;
use banlieue_api::backup_location::S3Location;
use banlieue_api::common::PowerState;
use banlieue_api::condition::Problem;
use banlieue_api::image::ImageSource;
use banlieue_api::provider::{Leftover, Provider};
use banlieue_backup::{Credentials, Keys, Store};
use banlieue_provider::Disks;
use banlieue_provider::{
    Access, Adoption, Backend, BackendError, Discovery, Edit, ErrorKind, GuestData, ImageLookup,
    MachineScope, MarkState, Migrations, Notify, Observation, PowerAction, Resident, Snapshots, Vm,
    VmOwner, Volumes,
};
use banlieue_provider::{Failovers, Peers};
use kube::ResourceExt;

use super::describe::{describe_node, describe_vm};
use super::link::Connection;
use super::state::{Result, fail};
use super::store::RemoteStore;
use super::{SimMachine, SiteState, edit};

/// The one image that every site has.
const IMAGE: &str = "tiny";

pub struct Sim(pub(super) Connection, pub(super) OnceLock<Arc<dyn Peers<Sim>>>);

pub(super) fn failure_domain(provider: &Provider, node: &str) -> String {
    format!("{}-{node}", provider.name_any())
}

impl Sim {
    pub(super) async fn finish(&self, scope: &MachineScope<'_, Self>) -> Result<()> {
        let uuid = scope.smbios_uuid().to_string();
        self.0
            .change("finish", |site| site.idle_vm(&uuid).map(|vm| vm.mark = Some(scope.mark(true))))
            .await
    }
}

#[async_trait]
impl Backend for Sim {
    type Machine = SimMachine;
    type Handle = ();
    type ImageHandle = ();
    const IN_FLIGHT: u32 = 2;
    const WORKERS: u16 = 4;
    const SWEEPS_UNFINISHED: bool = true;

    fn needs_credentials(_: &str) -> bool {
        false
    }

    fn open(access: &Access, notify: Notify) -> Result<Self, Problem> {
        Ok(Self(Connection::open(&access.connection.endpoint, notify), OnceLock::new()))
    }

    async fn discover(&self, provider: &Provider) -> Result<Discovery> {
        let site = self.0.read(|site| Ok(site.clone())).await?;
        let residents = site.vms.iter().map(|(uuid, vm)| Resident {
            failure_domain: failure_domain(provider, &vm.node),
            owner: vm.owner(uuid).cloned(),
            cpus: vm.hardware.cpus.into(),
            memory_mib: vm.hardware.memory_mib,
        });
        Ok(Discovery {
            failure_domains: site
                .nodes
                .iter()
                .map(|node| describe_node(provider, &self.0.site, &site, node))
                .collect(),
            residents: residents.collect(),
            ..Discovery::default()
        })
    }

    async fn find_image(&self, _: &Provider, source: &ImageSource) -> Result<ImageLookup> {
        let lookup = match source.reference.as_str() {
            IMAGE => ImageLookup::Found(IMAGE.into()),
            _ => ImageLookup::Missing(format!("the only image is {IMAGE}")),
        };
        self.0.read(|_| Ok(lookup)).await
    }

    async fn observe(&self, scope: &MachineScope<'_, Self>) -> Result<Observation<Self>> {
        let vms: Vec<_> = self
            .0
            .read(|site| {
                Ok(site
                    .vms
                    .iter()
                    .filter_map(|(uuid, vm)| describe_vm(scope, (&self.0.site, site), uuid, vm))
                    .collect())
            })
            .await?;
        match scope.intent {
            Some(home) if vms.is_empty() && home != self.0.site => {
                Err(BackendError::wrong_endpoint(home, &self.0.site))
            }
            _ => Ok(Observation { vms, in_flight: None }),
        }
    }

    async fn choose_intent(&self, _: &MachineScope<'_, Self>) -> Result<String> {
        Ok(self.0.site.clone())
    }

    async fn current_intent(&self, _: &Vm<Self>) -> Result<Option<String>> {
        Ok(Some(self.0.site.clone()))
    }

    fn future_provider_id(scope: &MachineScope<'_, Self>) -> Option<String> {
        Some(scope.provider_id(scope.smbios_uuid()))
    }

    async fn create(
        &self,
        scope: &MachineScope<'_, Self>,
        unfinished: Option<&Vm<Self>>,
        _: &GuestData,
    ) -> Result<()> {
        let uuid = scope.smbios_uuid().to_string();
        let source = if scope.is_filled() { None } else { scope.source()? };
        let source = source.map(|(vm, snapshot)| (&vm.hardware_uuid, snapshot));
        if unfinished.is_none() {
            let define = |site: &mut SiteState| {
                let vm = edit::new_domain(scope);
                if site.vms.contains_key(&uuid)
                    || site.vms.values().any(|other| other.name == vm.name)
                {
                    return Err(BackendError::name_taken(&vm.name));
                }
                site.vms.insert(uuid.clone(), vm);
                Ok(())
            };
            self.0.change("define", define).await?;
        }
        for disk in &scope.blueprint.disks {
            self.0
                .change("make disk", |site| edit::add_disk(site, &uuid, scope, &disk.name))
                .await?;
        }
        if let Some(source) = source {
            self.0.change("clone", |site| site.copy_disks(source, &uuid)).await?;
        }
        if scope.is_filled() { Ok(()) } else { self.finish(scope).await }
    }

    async fn power(
        &self,
        _: &MachineScope<'_, Self>,
        vm: &Vm<Self>,
        action: PowerAction,
    ) -> Result<()> {
        let switch = |site: &mut SiteState| {
            let is_full = site.is_full;
            site.starts += usize::from(matches!(action, PowerAction::Run));
            let domain = site.idle_vm(&vm.hardware_uuid)?;
            match action {
                PowerAction::Run if is_full && domain.power == PowerState::PoweredOff => {
                    return fail(ErrorKind::OutOfCapacity, "the node is out of memory");
                }
                PowerAction::Run => domain.power = PowerState::PoweredOn,
                PowerAction::Suspend if domain.power == PowerState::PoweredOff => {
                    return fail(ErrorKind::Gone, "the VM is off");
                }
                PowerAction::Suspend => domain.power = PowerState::Suspended,
                PowerAction::ForceOff => domain.stop(false),
                PowerAction::Shutdown | PowerAction::RepeatShutdown => {
                    self.shut_down_soon(&vm.hardware_uuid)
                }
            }
            Ok(())
        };
        self.0.change(&format!("{action:?}"), switch).await
    }

    async fn edit(&self, scope: &MachineScope<'_, Self>, vm: &Vm<Self>, edit: &Edit) -> Result<()> {
        if edit.changes_disks() {
            self.withdraw(&vm.hardware_uuid).await?;
        }
        self.0
            .change(&format!("{edit:?}"), |site| edit::apply(site, &vm.hardware_uuid, scope, edit))
            .await
    }

    async fn remove_mark(&self, _: &MachineScope<'_, Self>, vm: &Vm<Self>) -> Result<()> {
        self.0
            .change("release", |site| site.idle_vm(&vm.hardware_uuid).map(|vm| vm.mark = None))
            .await
    }

    async fn write_mark_state(
        &self,
        scope: &MachineScope<'_, Self>,
        vm: &Vm<Self>,
        state: &MarkState,
    ) -> Result<()> {
        let write = |site: &mut SiteState| {
            let mark = site.idle_vm(&vm.hardware_uuid)?.mark.as_mut();
            let mark = mark.filter(|mark| mark.identity == *scope.identity);
            mark.map(|mark| mark.state = state.clone())
                .ok_or_else(|| BackendError::mark_lost(&vm.name))
        };
        self.0.change("write mark", write).await
    }

    /// The guest is given its data in memory, so the site has no copy.
    async fn remove_user_data(
        &self,
        _: &MachineScope<'_, Self>,
        _: &Vm<Self>,
        _: &GuestData,
    ) -> Result<()> {
        Ok(())
    }

    async fn leftovers(
        &self,
        scope: &MachineScope<'_, Self>,
        vm: Option<&Vm<Self>>,
    ) -> Result<Vec<Leftover>> {
        let leftover = |path: String| Leftover {
            machine: scope.identity.name.clone(),
            failure_domain: scope.blueprint.settings.failure_domain.clone().unwrap_or_default(),
            command: format!("rm {path}"),
            path,
        };
        match vm {
            Some(_) => Ok(Vec::new()),
            None => {
                self.0
                    .read(|site| Ok(files_of(site, scope).into_iter().map(leftover).collect()))
                    .await
            }
        }
    }

    async fn leftover_exists(&self, _: &Provider, leftover: &Leftover) -> Result<bool> {
        self.0.read(|site| Ok(site.disks.contains_key(&leftover.path))).await
    }

    async fn destroy(&self, scope: &MachineScope<'_, Self>, vm: Option<&Vm<Self>>) -> Result<()> {
        let files = match vm {
            None => self.0.read(|site| unused_files_of(site, scope)).await?,
            Some(vm) => {
                self.withdraw(&vm.hardware_uuid).await?;
                let stop = |site: &mut SiteState| {
                    let domain = site.idle_vm(&vm.hardware_uuid)?;
                    domain.stop(false);
                    Ok(domain
                        .drives
                        .iter()
                        .filter(|it| !it.is_volume)
                        .map(|it| it.file.clone())
                        .collect())
                };
                self.0.change("stop", stop).await?
            }
        };
        for file in files {
            self.0.change("remove disk", |site| Ok(site.disks.remove(&file))).await?;
        }
        let Some(vm) = vm else { return Ok(()) };
        let undefine = |site: &mut SiteState| {
            site.idle_vm(&vm.hardware_uuid)?;
            Ok(site.vms.remove(&vm.hardware_uuid))
        };
        self.0.change("undefine", undefine).await.map(drop)
    }

    fn migrations(&self) -> Result<&dyn Migrations<Self>> {
        Ok(self.with_capabilities()?)
    }

    fn failovers(&self) -> Result<&dyn Failovers<Self>> {
        Ok(self.with_capabilities()?)
    }

    fn snapshots(&self) -> Result<&dyn Snapshots<Self>> {
        Ok(self.with_capabilities()?)
    }

    fn disks(&self) -> Result<&dyn Disks<Self>> {
        Ok(self.with_capabilities()?)
    }

    fn open_store(location: &S3Location, _: Credentials, keys: Keys) -> Result<Store, Problem> {
        Ok(Store::new(Arc::new(RemoteStore::open(&location.endpoint)), &location.prefix, keys))
    }

    fn volumes(&self) -> Result<&dyn Volumes<Self>> {
        Ok(self.with_capabilities()?)
    }

    fn adoption(&self) -> Result<&dyn Adoption<Self>> {
        Ok(self.with_capabilities()?)
    }
}

#[async_trait]
impl Adoption<Self> for Sim {
    async fn owner_of(&self, id: &str) -> Result<VmOwner> {
        self.0
            .read(|site| {
                Ok(site
                    .vms
                    .get(id)
                    .map_or(VmOwner::NoSuchVm, |vm| VmOwner::of(vm.owner(id).cloned())))
            })
            .await
    }

    async fn adopt(&self, scope: &MachineScope<'_, Self>, id: &str) -> Result<()> {
        let adopt = |site: &mut SiteState| {
            let vm = site.idle_vm(id)?;
            if vm.owner(id).is_some() {
                return fail(ErrorKind::Busy, "the VM has a mark by now");
            }
            let macs = vm.hardware.nics.iter().map(|nic| nic.mac_address.clone());
            vm.mark = Some(scope.adoption_mark(id, macs.collect()));
            Ok(())
        };
        self.0.change("adopt", adopt).await
    }
}

impl Sim {
    fn with_capabilities(&self) -> Result<&Self> {
        match self.0.has_only_core {
            true => fail(ErrorKind::Unsupported, "the site has only the core of a backend"),
            false => Ok(self),
        }
    }

    fn shut_down_soon(&self, uuid: &str) {
        let Connection { world, site, .. } = self.0.clone();
        let uuid = uuid.to_owned();
        tokio::spawn(async move {
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..3000))).await;
            world.lock().change(None, "guest shut down", |sites| {
                sites.get_mut(&site)?.vms.get_mut(&uuid).map(|vm| vm.stop(true))
            });
        });
    }
}

fn files_of(site: &SiteState, scope: &MachineScope<'_, Sim>) -> Vec<String> {
    let prefix = scope.identity.file_prefix();
    site.disks.keys().filter(|file| file.starts_with(&prefix)).cloned().collect()
}

/// As on the real backends, no file is removed that a VM without the machine's mark has.
fn unused_files_of(site: &SiteState, scope: &MachineScope<'_, Sim>) -> Result<Vec<String>> {
    let files = files_of(site, scope);
    match site.vms.values().find(|vm| vm.drives.iter().any(|drive| files.contains(&drive.file))) {
        Some(vm) => Err(BackendError::deletion_blocked(
            format_args!("the VM {} uses its files", vm.name),
            "detach them",
        )),
        None => Ok(files),
    }
}

//! Snapshots and volumes.

use async_trait::async_trait;
use banlieue_api::provider::Provider;
use banlieue_api::snapshot::Consistency;
use banlieue_provider::{
    ErrorKind, MachineScope, MarkedVolume, ObservedSnapshot, RecordedVolume, Snapshots, Vm, Volume,
    VolumeMark, Volumes,
};

use super::backend::failure_domain;
use super::state::{Result, fail};
use super::{Domain, Sim, SiteState};

pub(super) fn snapshots_of(vm: &Domain) -> Vec<ObservedSnapshot> {
    vm.snapshots.keys().cloned().map(ObservedSnapshot::whole).collect()
}

#[async_trait]
impl Snapshots<Self> for Sim {
    async fn list_snapshots(&self, vm: &Vm<Self>) -> Result<Vec<ObservedSnapshot>> {
        let list = |site: &SiteState| match site.vms.get(&vm.hardware_uuid) {
            Some(domain) => Ok(snapshots_of(domain)),
            None => fail(ErrorKind::Gone, "the VM has gone"),
        };
        self.0.read(list).await
    }

    async fn take_snapshot(
        &self,
        _: &MachineScope<'_, Self>,
        vm: &Vm<Self>,
        name: &str,
        _: &str,
    ) -> Result<Consistency> {
        self.0.change("snapshot", |site| site.take_snapshot(&vm.hardware_uuid, name)).await?;
        Ok(vm.consistency())
    }

    async fn revert(&self, _: &MachineScope<'_, Self>, vm: &Vm<Self>, name: &str) -> Result<()> {
        let revert = |site: &mut SiteState| {
            let domain = site.idle_vm(&vm.hardware_uuid)?;
            let Some(snapshot) = domain.snapshots.get(name).cloned() else {
                return fail(ErrorKind::Invalid, format!("there is no snapshot {name}"));
            };
            domain.stop(false);
            domain.current_snapshot = Some(name.into());
            for (file, data) in snapshot {
                site.disks.entry(file).and_modify(|disk| disk.data = data);
            }
            Ok(())
        };
        self.0.change("revert", revert).await
    }

    async fn remove_snapshot(
        &self,
        _: &MachineScope<'_, Self>,
        vm: &Vm<Self>,
        name: &str,
    ) -> Result<()> {
        let remove =
            |site: &mut SiteState| Ok(site.idle_vm(&vm.hardware_uuid)?.snapshots.remove(name));
        self.0.change("remove snapshot", remove).await.map(drop)
    }
}

#[async_trait]
impl Volumes<Self> for Sim {
    async fn choose_volume(
        &self,
        _: &MachineScope<'_, Self>,
        _: &Vm<Self>,
        volume: &Volume,
    ) -> Result<String> {
        Ok(format!("banlieue-{}", volume.tag))
    }

    async fn check_destroy(&self, _: &MachineScope<'_, Self>, _: &Vm<Self>) -> Result<()> {
        Ok(())
    }

    async fn marked_volumes(&self, provider: &Provider) -> Result<Vec<MarkedVolume>> {
        let list = |site: &SiteState| {
            let marked = site.disks.iter().filter_map(|(file, disk)| {
                let failure_domain = failure_domain(provider, site.nodes.first()?);
                Some(MarkedVolume {
                    mark: disk.mark.clone()?,
                    failure_domain,
                    backend_ref: file.clone(),
                })
            });
            Ok(marked.collect())
        };
        self.0.read(list).await
    }

    async fn mark_volume(&self, volume: RecordedVolume<'_>, mark: &VolumeMark) -> Result<()> {
        let write = |site: &mut SiteState| match site.disks.get_mut(&volume.record.backend_ref) {
            Some(disk) => Ok(disk.mark.replace(mark.clone())),
            None => {
                fail(ErrorKind::Gone, format!("there is no disk {}", volume.record.backend_ref))
            }
        };
        self.0.change("mark volume", write).await.map(drop)
    }

    async fn volume_user(&self, volume: RecordedVolume<'_>) -> Result<Option<String>> {
        self.0
            .read(|site| Ok(site.user_of(&volume.record.backend_ref).map(|vm| vm.name.clone())))
            .await
    }

    async fn remove_volume(&self, volume: RecordedVolume<'_>) -> Result<()> {
        self.0
            .change("remove volume", |site| Ok(site.disks.remove(&volume.record.backend_ref)))
            .await
            .map(drop)
    }
}

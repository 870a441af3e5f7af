//! A volume is a disk in a directory that is no VM's. Its tag is in its file's name, and in the mark
//! of the VM that has it, since a Storage vMotion renames the file.

use async_trait::async_trait;
use banlieue_api::identity::volume_tag_in;
use banlieue_api::infrastructure::vsphere::DatastoreChoice;
use banlieue_api::provider::Provider;
use banlieue_provider::{
    MarkedVolume, ObservedVolume, RecordedVolume, Vm, Volume, VolumeMark, Volumes, bail,
};

use crate::backend::VSphere;
use crate::configure::guarded;
use crate::device_changes::{DeviceChanges, removal};
use crate::devices::{Devices, Disk, split_path};
use crate::location::{Location, domain_of};
use crate::mark::{MachineMark, MarkedDisk, entry_among};
use crate::memberships::Memberships;
use crate::observe::check_idle;
use crate::own_vm::OwnVm;
use crate::site::HostCluster;
use crate::soap::Object;
use crate::volume_disk::{self, VolumeDisk};
use crate::{MachineScope, Result, plan, storage_policy, volume_marks};

pub fn tag_of<'a>(mark: &'a MachineMark, disk: &'a Disk<'_>) -> Option<&'a str> {
    tag_among(&mark.volumes, disk)
}

pub fn tag_among<'a>(listed: &'a [MarkedDisk], disk: &'a Disk<'_>) -> Option<&'a str> {
    volume_tag_in(disk.base_file()).or_else(|| entry_among(listed, disk)?.name.as_deref())
}

pub fn observe(vm: &Object, mark: &MachineMark) -> Vec<ObservedVolume> {
    let disks = Devices::of(vm).disks();
    let describe = |disk: &Disk<'_>| {
        let tag = tag_of(mark, disk)?;
        Some(ObservedVolume {
            tag: tag.into(),
            is_attached: mark.volumes.contains(&entry(tag, disk)),
            bytes: Some(disk.bytes()),
            backend_ref: Some(disk.base_file().into()),
            serial: Some(serial_from(disk.uuid())).filter(|serial| !serial.is_empty()),
        })
    };
    disks.iter().filter_map(describe).collect()
}

pub fn serial_from(uuid: &str) -> String {
    uuid.replace(['-', ' '], "").to_lowercase()
}

fn entry(tag: &str, disk: &Disk<'_>) -> MarkedDisk {
    MarkedDisk { name: Some(tag.into()), slot: disk.slot.clone(), uuid: disk.uuid().into() }
}

pub async fn attach(own: OwnVm<'_>, volume: &Volume) -> Result<()> {
    let OwnVm { vcenter, scope, .. } = own;
    let tag = &*volume.tag;
    let (mut vm, mut mark) = own.read().await?;
    check_idle(vcenter, &vm).await?;
    if observe(&vm, &mark).iter().all(|seen| seen.tag != tag) {
        let disk =
            VolumeDisk::find(vcenter, scope.provider, &domain_of(scope), &volume.backend_ref, tag)
                .await?;
        if let Some(user) = disk.user(vcenter, tag).await? {
            bail!(Busy, "the VM {user} has {}; detach it there", disk.path);
        } else if !disk.exists && volume.has_existed {
            return Err(volume.lost());
        }
        disk.check_serial(vcenter, volume.serial.as_deref()).await?;
        // A disk that exists keeps the policy that it has.
        let mut policy = None;
        if !disk.exists {
            let choice = DatastoreChoice::from_target(&volume.storage)?;
            policy =
                Memberships::read(vcenter, std::slice::from_ref(&choice)).await?.policy(&choice)?;
            vcenter
                .soap
                .make_directory(&disk.location.datacenter, split_path(&disk.path).0)
                .await?;
        }
        let mut changes = DeviceChanges::on(&vm);
        let profile = policy.map(|policy| storage_policy::profile(&policy.id));
        let slot = changes.add_volume(&disk.path, volume.size_gib, disk.exists, profile)?;
        mark.volumes.retain(|entry| entry.name.as_deref() != Some(tag));
        mark.volumes.push(MarkedDisk { name: Some(tag.into()), slot, uuid: String::new() });
        own.reconfigure(changes.with_mark(&mark)).await?;
        disk.protect(vcenter).await?;
        (vm, mark) = own.read().await?;
    }
    let disks = Devices::of(&vm).disks();
    let found =
        disks.iter().find(|disk| tag_of(&mark, disk) == Some(tag)).map(|disk| entry(tag, disk));
    let Some(found) = found.filter(|found| !mark.volumes.contains(found)) else { return Ok(()) };
    mark.volumes.retain(|entry| entry.name != found.name);
    mark.volumes.push(found);
    own.write_mark(&vm, &mark).await
}

/// The file stays.
pub async fn detach(own: OwnVm<'_>, vm: &Object, mark: &MachineMark, tag: &str) -> Result<()> {
    let OwnVm { vcenter, scope, .. } = own;
    let disks = Devices::of(vm).disks();
    let mut left = mark.clone();
    left.volumes.retain(|entry| entry.name.as_deref() != Some(tag));
    let attached: Vec<_> = disks.iter().filter(|disk| tag_of(mark, disk) == Some(tag)).collect();
    // A snapshot can go and leave its delta, whose writes the volume's own file lacks.
    if attached.iter().any(|disk| disk.device.at("backing.parent").is_some()) {
        bail!(
            Busy,
            "the volume's latest writes are still in a snapshot's file; consolidate the VM's disks in vCenter"
        );
    }
    if let Some(path) = attached.first().map(|disk| disk.base_file()) {
        let home = Location::of(&vcenter.inventory(), scope.provider, &domain_of(scope), path)?;
        if let Some(home) = home {
            volume_marks::follow(vcenter, &home, path, tag).await?;
        }
    }
    let request = guarded(vm).and(attached.iter().map(|disk| removal(disk.device)));
    own.reconfigure(request.child(left.option())).await
}

#[async_trait]
impl Volumes<Self> for VSphere {
    async fn choose_volume(
        &self,
        scope: &MachineScope<'_>,
        vm: &Vm<Self>,
        volume: &Volume,
    ) -> Result<String> {
        volume_marks::check_none_skipped(&self.vcenter)?;
        let spec = &scope.machine.spec;
        let choice = DatastoreChoice::from_target(&volume.storage)?;
        let memberships =
            plan::memberships_with(&self.vcenter, scope, std::slice::from_ref(&choice)).await?;
        let inventory = self.vcenter.inventory();
        let mut site = HostCluster::named(&inventory, &spec.datacenter, &spec.cluster)?;
        let host = inventory.vms.get(&vm.handle).and_then(|vm| vm.object.reference("runtime.host"));
        site.hosts.retain(|other| host.as_ref().is_none_or(|host| *host == other.this));
        let datastore = site.datastore(&choice, &memberships)?.path_name;
        Ok(format!("[{datastore}] {}", volume_marks::usual_path(&volume.tag)))
    }

    async fn check_destroy(&self, scope: &MachineScope<'_>, vm: &Vm<Self>) -> Result<()> {
        let (vm, mark) = self.own(scope, vm).read().await?;
        crate::destroy::check(&self.vcenter, &vm, &mark).await
    }

    async fn marked_volumes(&self, provider: &Provider) -> Result<Vec<MarkedVolume>> {
        volume_marks::list(&self.vcenter, provider).await
    }

    async fn mark_volume(&self, volume: RecordedVolume<'_>, mark: &VolumeMark) -> Result<()> {
        volume_disk::mark(&self.vcenter, volume, mark).await
    }

    async fn unmark_volume(&self, _: &Provider, tag: &str) -> Result<()> {
        volume_marks::remove(&self.vcenter, tag).await
    }

    async fn volume_user(&self, volume: RecordedVolume<'_>) -> Result<Option<String>> {
        VolumeDisk::of(&self.vcenter, volume).await?.user(&self.vcenter, volume.tag).await
    }

    async fn remove_staging(&self, volume: RecordedVolume<'_>) -> Result<()> {
        volume_disk::without_staging(&self.vcenter, volume).await.map(drop)
    }

    async fn remove_volume(&self, volume: RecordedVolume<'_>) -> Result<()> {
        volume_disk::remove(&self.vcenter, volume).await
    }
}

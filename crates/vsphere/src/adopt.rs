//! Puts our mark on a VM that exists, and takes it off again.

use async_trait::async_trait;
use banlieue_api::identity::volume_tag_in;
use banlieue_provider::{Adoption, VmOwner, unless_gone};
use serde_json::json;

use crate::configure::guarded;
use crate::devices::{Devices, Disk};
use crate::mark::{KEY, MachineMark, MarkedDisk, Released, Stage, listed_volumes, option};
use crate::observe::read;
use crate::own_vm::OwnVm;
use crate::soap::{Object, Ref};
use crate::watch::VCenter;
use crate::{MachineScope, Result, VSphere};

#[async_trait]
impl Adoption<Self> for VSphere {
    async fn owner_of(&self, id: &str) -> Result<VmOwner> {
        let vcenter = &*self.vcenter;
        let Some(vm) = find(vcenter, id).await? else { return Ok(VmOwner::NoSuchVm) };
        Ok(VmOwner::of(MachineMark::read(&vm)?.map(|mark| mark.common.identity())))
    }

    async fn adopt(&self, scope: &MachineScope<'_>, id: &str) -> Result<()> {
        let vcenter = &*self.vcenter;
        let Some(vm) = find(vcenter, id).await? else { return Ok(()) };
        if MachineMark::read(&vm)?.is_some() {
            return Ok(());
        }
        let devices = Devices::of(&vm);
        let volumes = listed_volumes(&vm);
        let disks = own_disks(&vm);
        let names = scope.adopted_disk_names(&vec![None; disks.len()]);
        let listed = disks.iter().zip(names).map(|(disk, name)| MarkedDisk {
            name: Some(name),
            slot: disk.slot.clone(),
            uuid: disk.uuid().into(),
        });
        let macs = devices.nics().map(|nic| nic.text_at("macAddress").to_lowercase()).collect();
        let common = scope.adoption_mark(vm.text("config.instanceUuid"), macs);
        let mark = MachineMark {
            stage: Stage::Finished,
            disks: listed.collect(),
            volumes,
            common: common.into(),
        };
        vcenter.soap.reconfigure(&vm.this, guarded(&vm).child(mark.option())).await
    }
}

/// `id` is an instance UUID, or a reference such as `vm-42`.
pub async fn find(vcenter: &VCenter, id: &str) -> Result<Option<Object>> {
    let this = match id.starts_with("vm-") {
        true => Some(Ref::new("VirtualMachine", id)),
        false => vcenter.soap.find_vm(id).await?,
    };
    let Some(this) = this else { return Ok(None) };
    Ok(unless_gone(read(vcenter, &this).await)?.filter(|vm| !vm.is("config.template")))
}

pub fn own_disks(vm: &Object) -> Vec<Disk<'_>> {
    disks_without_volumes(vm).into_iter().filter(Disk::is_adoptable).collect()
}

pub fn disks_without_volumes(vm: &Object) -> Vec<Disk<'_>> {
    let volumes = listed_volumes(vm);
    let mut disks = Devices::of(vm).disks();
    disks.retain(|disk| {
        volume_tag_in(disk.base_file()).is_none()
            && volumes.iter().all(|volume| volume.slot != disk.slot)
    });
    disks
}

pub async fn release(own: OwnVm<'_>) -> Result<()> {
    let (vm, mark) = own.read().await?;
    let volumes = json!(Released { volumes: mark.volumes.clone() }).to_string();
    own.reconfigure(
        guarded(&vm).child(option(KEY, if mark.volumes.is_empty() { "" } else { &volumes })),
    )
    .await
}

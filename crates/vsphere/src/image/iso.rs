//! A template from an ISO, which lies in the template's own directory.

use std::time::{Duration, Instant};

use banlieue_api::common::Provisioning;
use banlieue_provider::{During, ImageFile, ImportRequest, bail, failure, task_poll};

use super::place::Place;
use super::{hardware, read};
use crate::Result;
use crate::configure::guarded;
use crate::device_changes::{change, connectable, removal};
use crate::devices::{DEVICES, Devices, HOME, INSTALLER};
use crate::soap::{Object, Ref, el};
use crate::watch::VCenter;

/// Every VM has this IDE controller.
const FIRST_IDE_KEY: u32 = 200;

fn path_for(vm: &Object) -> Option<String> {
    Some(format!("{}{INSTALLER}", vm.text(HOME).rsplit_once('/')?.0))
}

pub async fn make(
    vcenter: &VCenter,
    import_request: &ImportRequest,
    place: &Place,
    file: &ImageFile,
) -> Result<Ref> {
    let soap = &vcenter.soap;
    let disk = import_request.template().disk.unwrap_or_default();
    // A thin disk stays empty unless the installer runs here.
    let is_written =
        disk.provisioning != Provisioning::Thin || !import_request.image.spec.installs();
    let bytes =
        if is_written { u64::from(disk.size.unwrap_or(hardware::BLANK_GIB)) << 30 } else { 0 };
    place.check_room(vcenter, import_request, file.length.saturating_add(bytes)).await?;
    let created = soap
        .create_vm(&place.folder, hardware::blank(import_request, place), &place.pool, &place.host)
        .await;
    let this = created.during("create the template")?;
    let Some(path) = path_for(&read(vcenter, &this).await?) else {
        bail!(Invalid, "vCenter has given the template no directory");
    };
    soap.upload(&place.datacenter_path, &path, file).await?;
    let drive = el("device")
        .typed("VirtualCdrom")
        .with("key", -1)
        .child(el("backing").typed("VirtualCdromIsoBackingInfo").with("fileName", path))
        .child(connectable(true, false))
        .with("controllerKey", FIRST_IDE_KEY)
        .with("unitNumber", 0);
    soap.reconfigure(&this, guarded(&read(vcenter, &this).await?).child(change("add", drive)))
        .await?;
    if !import_request.image.spec.installs() {
        file.announce("installing the template");
        install(vcenter, &this, import_request.template().install_timeout_seconds.unwrap_or(1800))
            .await?;
    }
    Ok(this)
}

async fn install(vcenter: &VCenter, this: &Ref, seconds: u32) -> Result<()> {
    let soap = &vcenter.soap;
    let started = Instant::now();
    soap.power_on(this).await.during("start the installer")?;
    loop {
        match soap.read(this, &["runtime.powerState"]).await {
            Ok(vm) if vm.text("runtime.powerState") == "poweredOff" => break,
            Err(error) if !error.is_outage() => return Err(error),
            _ if started.elapsed() > Duration::from_secs(seconds.into()) => {
                bail!(
                    Invalid,
                    "the installer has not powered off within {seconds} s; make it do so, raise installTimeoutSeconds, or set installMode to deferred"
                );
            }
            _ => tokio::time::sleep(task_poll(started.elapsed())).await,
        }
    }
    let vm = read(vcenter, this).await?;
    let drives = Devices::of(&vm).0.iter().filter(|device| device.kind == "VirtualCdrom");
    soap.reconfigure(this, guarded(&vm).and(drives.map(removal))).await?;
    delete(vcenter, this).await
}

/// Whether another VM has the template's ISO in its drive.
pub async fn is_in_use(vcenter: &VCenter, template: &Object) -> Result<bool> {
    let path_in = |vm: &Object| {
        Devices::of(vm).installer().map(|drive| drive.text_at("backing.fileName").to_owned())
    };
    let Some(path) = path_in(template) else { return Ok(false) };
    vcenter.catch_up().await?;
    let others: Vec<_> =
        vcenter.inventory().vms.keys().filter(|this| **this != template.this).cloned().collect();
    for batch in others.chunks(100) {
        if vcenter
            .soap
            .read_all(batch, &[DEVICES])
            .await?
            .iter()
            .any(|vm| path_in(vm).as_ref() == Some(&path))
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Destroying a VM leaves its ISO.
pub async fn delete(vcenter: &VCenter, this: &Ref) -> Result<()> {
    let vm = vcenter.soap.read(this, &[HOME, "runtime.host"]).await?;
    let datacenter = {
        let inventory = vcenter.inventory();
        vm.reference("runtime.host")
            .and_then(|host| Some(inventory.datacenter_of(inventory.get(&host)?)?.this.clone()))
    };
    match datacenter.zip(path_for(&vm)) {
        Some((datacenter, path)) => vcenter.soap.delete_path(&datacenter, &path).await,
        None => Err(failure!(Unreachable, "the template's files cannot be reached")),
    }
}

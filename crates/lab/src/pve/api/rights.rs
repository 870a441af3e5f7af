//! The privileges that depend on what a configuration says.

use crate::pve::call::Call;
use crate::pve::config::Values;
use crate::pve::failure::{Outcome, refuse_if};
use crate::pve::property::{Properties, among, family, is_drive, list};
use crate::pve::state::BRIDGES;
use crate::pve::volid::{content_of, owner_of};

/// By family of keys. Whatever is not here is for root alone.
const BY_KEY: &[(&str, &str)] = &[
    ("cores cpu cpulimit cpuunits numa smp sockets vcpus", "VM.Config.CPU"),
    ("allow-ksm balloon memory shares", "VM.Config.Memory"),
    ("acpi audio hotplug kvm machine rng scsihw smbios tablet vga watchdog", "VM.Config.HWType"),
    (
        "agent autostart bios description keyboard localtime migrate_downtime migrate_speed name \
         onboot ostype protection reboot startdate startup tdf template",
        "VM.Config.Options",
    ),
    ("freeze", "VM.PowerMgmt"),
    ("boot bootdisk vmstatestorage", "VM.Config.Disk"),
    ("net", "VM.Config.Network"),
    (CLOUD_INIT_KEYS, "VM.Config.Cloudinit|VM.Config.Network"),
];

pub const CLOUD_INIT_KEYS: &str =
    "cicustom cipassword citype ciupgrade ciuser ipconfig nameserver searchdomain sshkeys";

const CHECKED_BY_VALUE: &str = "hostpci serial tags unused usb virtiofs";
const ROOT_ONLY: &str = "affinity amd-sev arch args hookscript hugepages intel-tdx ivshmem \
    keephugepages lock meta parallel spice_enhancements vmgenid vmstate";

pub fn is_option(key: &str) -> bool {
    let mut groups = BY_KEY.iter().map(|(keys, _)| *keys).chain([CHECKED_BY_VALUE, ROOT_ONLY]);
    is_drive(key) || groups.any(|keys| among(keys, family(key)))
}

/// Checked before anything is written.
pub fn check_key(call: &Call, vmid: u32, key: &str) -> Outcome {
    let family = family(key);
    if is_drive(key) || among(CHECKED_BY_VALUE, family) {
        return Ok(());
    }
    match BY_KEY.iter().find(|(keys, _)| among(keys, family)) {
        Some((_, privileges)) => call.demand_on_vm(vmid, privileges)?,
        None => refuse_if!(!call.is_root(), "only root can set '{key}' config"),
    }
    if key == "startup" { call.demand("/", "Sys.Modify") } else { Ok(()) }
}

/// Checked only when an update gets to the key, for the old value as for the new.
pub fn check_value(call: &Call, vmid: u32, key: &str, value: &str) -> Outcome {
    let drive = Properties::drive(value);
    match family(key) {
        "tags" => call.demand(&format!("/vms/{vmid}"), "VM.Config.Options"),
        "net" => check_bridge(call, &Properties::nic(value)),
        "unused" => call.demand_on_vm(vmid, "VM.Config.Disk"),
        _ if !is_drive(key) => check_device(call, vmid, key, value),
        _ if drive.is_cloud_init() => {
            call.demand_on_vm(vmid, "VM.Config.Cloudinit")?;
            call.demand_on_vm(vmid, "VM.Config.CDROM")
        }
        _ if drive.is_cd() => call.demand_on_vm(vmid, "VM.Config.CDROM"),
        _ => call.demand_on_vm(vmid, "VM.Config.Disk"),
    }
}

pub fn check_device(call: &Call, vmid: u32, key: &str, value: &str) -> Outcome {
    let (kind, devices) = match family(key) {
        "serial" | "usb" => ("usb", "real"),
        "hostpci" => ("pci", "non-mapped"),
        "virtiofs" => {
            let directory = Properties::parse(value, "dirid").head;
            call.demand_on_vm(vmid, "VM.Config.Disk")?;
            return call.demand(&format!("/mapping/dir/{directory}"), "Mapping.Use");
        }
        _ => return Ok(()),
    };
    let device = Properties::parse(value, "host");
    let of_host = !matches!(&*device.head, "" | "socket" | "spice");
    refuse_if!(
        of_host && !call.is_root(),
        "only root can set '{key}' config for {devices} devices"
    );
    if let Some(mapping) = device.get("mapping") {
        call.demand(&format!("/mapping/{kind}/{mapping}"), "Mapping.Use")?;
    }
    call.demand_on_vm(vmid, "VM.Config.HWType")
}

pub fn check_bridge(call: &Call, nic: &Properties) -> Outcome {
    let Some(bridge) = nic.get("bridge") else { return Ok(()) };
    let zone = BRIDGES.iter().find(|it| it.0 == bridge).map_or("localnetwork", |it| it.1);
    let path = format!("/sdn/zones/{zone}/{bridge}");
    let vlans: Vec<_> =
        ["tag", "trunks"].iter().filter_map(|it| nic.get(it)).flat_map(list).collect();
    if vlans.is_empty() {
        return call.demand(&path, "SDN.Use");
    }
    vlans.iter().try_for_each(|vlan| call.demand(&format!("{path}/{vlan}"), "SDN.Use"))
}

/// Whether the caller may see a volume, or use it for this VM.
pub fn check_volume(call: &Call, vmid: Option<u32>, volid: &str) -> Outcome {
    let Some((storage, _)) = volid.split_once(':').filter(|_| !volid.starts_with('/')) else {
        refuse_if!(!call.is_root(), "Only root can pass arbitrary filesystem paths.");
        return Ok(());
    };
    call.state.storages.get(storage)?;
    let path = format!("/storage/{storage}");
    match owner_of(volid) {
        _ if call.may(&path, "Datastore.Allocate") => Ok(()),
        _ if among("iso vztmpl import", content_of(volid)) => {
            call.demand(&path, "Datastore.AllocateSpace|Datastore.Audit")
        }
        Some(owner) if Some(owner) == vmid => Ok(()),
        Some(owner) => {
            call.demand(&path, "Datastore.Audit")?;
            call.demand(&format!("/vms/{owner}"), "VM.Config.Disk")
        }
        None => call.demand(&path, "Datastore.Allocate"),
    }
}

/// What a create or an update checks before it replies.
pub fn check_settings(call: &Call, vmid: u32, settings: &Values) -> Outcome {
    settings.keys().try_for_each(|key| check_key(call, vmid, key))?;
    for (key, value) in settings {
        if family(key) == "net" {
            check_bridge(call, &Properties::nic(value))?;
        } else if is_drive(key) || family(key) == "unused" {
            check_drive(call, vmid, key, &Properties::drive(value))?;
        }
    }
    Ok(())
}

fn check_drive(call: &Call, vmid: u32, key: &str, drive: &Properties) -> Outcome {
    let volid = &drive.head;
    if volid == "cdrom" {
        call.demand("/", "Sys.Console")?;
    } else if let Some((storage, _)) = super::drives::new_disk(drive) {
        call.demand_space(storage)?;
        call.state.storages.for_images(storage)?;
    } else if volid != "none" && !volid.ends_with(":cloudinit") {
        check_volume(call, Some(vmid), volid)?;
        let usable = among("images iso", content_of(volid));
        refuse_if!(!usable, key => "content type needs to be 'images' or 'iso'");
    }
    let Some(source) = drive.get("import-from") else { return Ok(()) };
    let content = content_of(source);
    refuse_if!(
        !among("images import", content),
        key => "{source} has wrong type '{content}' - needs to be 'images' or 'import'"
    );
    match owner_of(source) {
        Some(owner) => call.demand(&format!("/vms/{owner}"), "VM.Clone"),
        None => check_volume(call, Some(vmid), source),
    }
}

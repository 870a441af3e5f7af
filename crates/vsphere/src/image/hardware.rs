//! A template's hardware, from the image's `template`. Pure.

use banlieue_api::common::{Firmware, OsFamily};
use banlieue_api::image::{DiskController, ImageTemplate, NicAdapter, VMImageSpec};
use banlieue_provider::ImportRequest;

use super::place::Place;
use crate::configure::guarded;
use crate::device_changes::{DeviceChanges, change, connectable, disk_backing, removal};
use crate::devices::{Devices, is_scsi};
use crate::soap::{Object, Xml, el};

const FIRST_SLOT: u32 = 192;
const CONTROLLER_KEY: i32 = -1;

/// The size of the disk that an ISO is installed on, unless the image gives one.
pub const BLANK_GIB: u32 = 100;

fn controller(wanted: DiskController, bus: u32) -> Xml {
    let kind = match wanted {
        DiskController::Pvscsi => "ParaVirtualSCSIController",
        DiskController::LsiLogic => "VirtualLsiLogicController",
        DiskController::LsiLogicSas => "VirtualLsiLogicSASController",
        DiskController::BusLogic => "VirtualBusLogicController",
    };
    el("device")
        .typed(kind)
        .with("key", CONTROLLER_KEY)
        .with("busNumber", bus)
        .with("sharedBus", "noSharing")
}

/// For an ISO to be installed on.
pub fn blank(import_request: &ImportRequest, place: &Place) -> Xml {
    let template = import_request.template();
    let disk = template.disk.clone().unwrap_or_default();
    let controller = controller(disk.controller, 0);
    let disk = el("device")
        .typed("VirtualDisk")
        .with("key", -2)
        .child(disk_backing("backing", "", disk.provisioning))
        .with("controllerKey", CONTROLLER_KEY)
        .with("unitNumber", 0)
        .with("capacityInKB", u64::from(disk.size.unwrap_or(BLANK_GIB)) << 20);
    let devices = vec![
        change("add", controller),
        el("deviceChange").with("operation", "add").with("fileOperation", "create").child(disk),
    ];
    let start = el("config")
        .with("name", &place.name)
        .with(
            "guestId",
            template.guest_id.as_deref().unwrap_or(guest_id(&import_request.image.spec)),
        )
        .with("annotation", &place.note)
        .child(el("files").with("vmPathName", format!("[{}]", place.datastore.path_name)));
    let cpus = template.cpus.or(Some(2));
    let memory_mib = template.memory_mib.or(Some(4096));
    let firmware = template.firmware.or(Some(Firmware::Efi));
    with_hardware(start, &ImageTemplate { cpus, memory_mib, firmware, ..template }, devices, place)
}

/// An OVA keeps whatever `template` does not give, but for its interfaces.
pub fn ova_changes(import_request: &ImportRequest, place: &Place, vm: &Object) -> Xml {
    let template = import_request.template();
    let devices = Devices::of(vm);
    let mut changes = DeviceChanges::on(vm);
    changes.all.extend(devices.nics().map(removal));
    if let Some((disk, size)) =
        devices.disks().first().zip(template.disk.as_ref().and_then(|disk| disk.size))
    {
        changes.grow(disk, size);
    }
    with_hardware(
        guarded(vm).with_each("guestId", &template.guest_id),
        &template,
        changes.all,
        place,
    )
}

/// Puts an OVA's first disk on the controller that the image asks for. The default cannot be told
/// from no choice, and leaves the controller that the OVA's guest is known to have a driver for.
pub fn changing_controller(import_request: &ImportRequest, vm: &Object) -> Option<Xml> {
    let wanted =
        Some(import_request.template().disk?.controller).filter(|it| *it != Default::default())?;
    let devices = Devices::of(vm);
    let first = devices.disks().first()?.device;
    let own = devices.controller_of(first)?;
    let old = Some(own).filter(|own| is_scsi(own));
    let is_taken =
        |bus: &u32| devices.0.iter().any(|it| is_scsi(it) && it.parsed("busNumber") == Some(*bus));
    let bus =
        old.map_or_else(|| (0..).find(|bus| !is_taken(bus)), |old| old.parsed("busNumber"))?;
    let new = controller(wanted, bus);
    if new.kind == own.kind {
        return None;
    }
    // A SCSI controller is replaced with all that is on it. From another bus only the disk comes over.
    let is_carried = |device: &&Xml| match old {
        Some(old) => device.text_at("controllerKey") == old.text_at("key"),
        None => *device == first,
    };
    let carried = devices.0.iter().filter(is_carried).cloned().map(|mut device| {
        device.set("controllerKey", CONTROLLER_KEY);
        if old.is_none() {
            device.set("unitNumber", 0);
        }
        change("edit", device)
    });
    Some(guarded(vm).and(old.map(removal)).child(change("add", new)).and(carried))
}

fn with_hardware(start: Xml, template: &ImageTemplate, devices: Vec<Xml>, place: &Place) -> Xml {
    let interfaces = (0..).zip(&place.interfaces).map(|(index, interface)| {
        let kind = match interface.wanted.adapter {
            NicAdapter::Vmxnet3 => "VirtualVmxnet3",
            NicAdapter::Vmxnet2 => "VirtualVmxnet2",
            NicAdapter::E1000 => "VirtualE1000",
            NicAdapter::E1000e => "VirtualE1000e",
        };
        let slot = interface.wanted.pci_slot.unwrap_or(FIRST_SLOT + index);
        let device = el("device")
            .typed(kind)
            .with("key", -10 - i64::from(index))
            .child(interface.backing.clone())
            .child(connectable(true, false))
            .child(el("slotInfo").typed("VirtualDevicePciBusSlotInfo").with("pciSlotNumber", slot));
        change("add", device.with("addressType", "generated"))
    });
    let firmware = template.firmware;
    start
        .with_each("numCPUs", template.cpus)
        .with_each("numCoresPerSocket", template.cpus.map(|_| 1))
        .with_each("memoryMB", template.memory_mib)
        .and(devices)
        .and(interfaces)
        .and(firmware.map(|firmware| {
            el("bootOptions").with("efiSecureBootEnabled", firmware == Firmware::EfiSecure)
        }))
        .with_each(
            "firmware",
            firmware.map(|firmware| if firmware == Firmware::Bios { "bios" } else { "efi" }),
        )
}

/// Only ids that vSphere 7.0 knows.
fn guest_id(image: &VMImageSpec) -> &'static str {
    let distribution = image.os_distribution.to_lowercase();
    let is = |names: &[&str]| names.iter().any(|name| distribution.contains(name));
    match image.os_family {
        OsFamily::Windows if is(&["server"]) => "windows2019srv_64Guest",
        OsFamily::Windows => "windows9_64Guest",
        OsFamily::Bsd => "freebsd12_64Guest",
        OsFamily::Linux if is(&["ubuntu"]) => "ubuntu64Guest",
        OsFamily::Linux if is(&["debian"]) => "debian10_64Guest",
        OsFamily::Linux
            if is(&["rhel", "rocky", "alma", "centos"]) && image.os_version.starts_with('7') =>
        {
            "rhel7_64Guest"
        }
        OsFamily::Linux if is(&["rhel", "rocky", "alma", "centos"]) => "rhel8_64Guest",
        OsFamily::Linux if is(&["sles", "suse"]) => "sles15_64Guest",
        OsFamily::Linux => "other4xLinux64Guest",
        _ => "otherGuest64",
    }
}

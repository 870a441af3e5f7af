//! Changes to a VM's devices, as a reconfiguration lists them. Pure.

use std::collections::BTreeSet;

use banlieue_api::common::Provisioning;
use banlieue_api::infrastructure::vsphere::VSphereDisk;
use banlieue_provider::bail;

use crate::configure::guarded;
use crate::devices::{Devices, Disk, adapter_kind, is_scsi, is_shared};
use crate::mark::{MachineMark, MarkedDisk};
use crate::plan::Placement;
use crate::site::Datastore;
use crate::soap::{Object, Xml, el};
use crate::{MachineScope, Result, boot_order};

const SCSI_BUSES: u32 = 4;
const SCSI_UNITS: u32 = 16;
/// The controller's own.
const RESERVED_UNIT: u32 = 7;

pub fn change(operation: &str, device: Xml) -> Xml {
    el("deviceChange").with("operation", operation).child(device.named("device"))
}

/// A disk's file stays.
pub fn removal(device: &Xml) -> Xml {
    change("remove", device.clone())
}

pub fn disk_backing(name: &str, file: &str, provisioning: Provisioning) -> Xml {
    let backing = el(name)
        .typed("VirtualDiskFlatVer2BackingInfo")
        .with("fileName", file)
        .with("diskMode", "persistent");
    backing
        .with("thinProvisioned", provisioning == Provisioning::Thin)
        .with("eagerlyScrub", provisioning == Provisioning::EagerZeroed)
}

pub struct DeviceChanges<'a> {
    pub all: Vec<Xml>,
    vm: &'a Object,
    devices: Devices<'a>,
    /// The SCSI bus and unit of the first disk that was added.
    first_added: Option<(u32, u32)>,
    is_running: bool,
    /// A new device has a negative key until it is created.
    last_key: i32,
    taken: BTreeSet<String>,
    /// Each SCSI controller's bus number and key.
    controllers: Vec<(Option<u32>, String)>,
}

impl<'a> DeviceChanges<'a> {
    pub fn on(vm: &'a Object) -> Self {
        let devices = Devices::of(vm);
        let controllers = devices.0.iter().filter(|device| is_scsi(device));
        Self {
            all: Vec::new(),
            taken: devices.0.iter().map(|device| devices.slot_of(device)).collect(),
            controllers: controllers
                .map(|it| (it.parsed("busNumber"), it.text_at("key").into()))
                .collect(),
            vm,
            devices,
            first_added: None,
            is_running: vm.text("runtime.powerState") == "poweredOn",
            last_key: -100,
        }
    }

    /// The boot options that keep a BIOS from booting a disk that was added, if it would.
    pub fn bios_boot_options(&self) -> Option<Xml> {
        boot_order::with_present_disks(self.vm, self.first_added?)
    }

    /// The request that adds disks together with the `mark` that lists them, so that none is ever
    /// added twice. The VM keeps its firmware.
    pub fn with_mark(self, mark: &MachineMark) -> Xml {
        let boot_options =
            self.bios_boot_options().filter(|_| self.vm.text("config.firmware") != "efi");
        guarded(self.vm).and(self.all).child(mark.option()).and(boot_options)
    }

    fn new_device(&mut self, kind: &str) -> Xml {
        self.last_key -= 1;
        el("device").typed(kind).with("key", self.last_key)
    }

    /// `index` is the interface's place in the spec.
    pub fn add_interface(&mut self, scope: &MachineScope<'_>, plan: &Placement, index: usize) {
        let connection = connectable(true, self.is_running);
        let kind = adapter_kind(scope.machine.spec.network[index].model);
        // The slot decides what the guest calls the interface.
        let replaced = self
            .devices
            .nics()
            .nth(index)
            .filter(|nic| nic.kind == kind && self.all.contains(&removal(nic)));
        let slot = replaced.and_then(|nic| nic.at("slotInfo")).cloned();
        let device =
            self.new_device(kind).child(plan.backings[index].clone()).child(connection).and(slot);
        let mac = &scope.blueprint.nics[index].mac_address;
        self.all
            .push(change("add", device.with("addressType", "manual").with_each("macAddress", mac)));
    }

    /// Gives an interface another model or MAC address, which takes a new device. That inherits what
    /// the spec has no say in.
    pub fn replace_interface(&mut self, old: &Xml, kind: &str, mac: Option<&String>, backing: Xml) {
        let inherited = |names: &'static [&str]| {
            old.children.iter().filter(move |field| names.contains(&field.name())).cloned()
        };
        let is_same_model = old.kind == kind;
        let device = self
            .new_device(kind)
            .child(backing)
            .and(inherited(&["connectable"]))
            .and(inherited(&["slotInfo"]).filter(|_| is_same_model))
            .with("addressType", "manual")
            .with_each("macAddress", mac)
            .and(inherited(&["wakeOnLanEnabled", "resourceAllocation", "externalId"]))
            .and(inherited(&["uptCompatibilityEnabled"]).filter(|_| is_same_model));
        self.all.extend([removal(old), change("add", device)]);
    }

    /// The changes that grow the disks that match.
    pub fn growing(mut self, gib: u32, matches: impl Fn(&Disk<'_>) -> bool) -> Vec<Xml> {
        self.devices.disks().iter().filter(|it| matches(it)).for_each(|it| self.grow(it, gib));
        self.all
    }

    /// Never shrinks.
    pub fn grow(&mut self, disk: &Disk<'_>, gib: u32) {
        let bytes = u64::from(gib) << 30;
        if disk.bytes() < bytes {
            let mut device = disk.device.clone();
            device.set("capacityInKB", bytes >> 10);
            device.set("capacityInBytes", bytes);
            self.all.push(change("edit", device));
        }
    }

    /// `home` is the path of the VM's definition. Returns the new disks' entries for the mark.
    pub fn add_disks<'w>(
        &mut self,
        wanted: impl Iterator<Item = (&'w VSphereDisk, &'w Datastore)>,
        home: &str,
    ) -> Result<Vec<MarkedDisk>> {
        let add = |(disk, datastore): (&VSphereDisk, &Datastore)| {
            // vCenter names the file, in a directory that is called after the VM.
            let file = Some(format!("[{}]", datastore.path_name))
                .filter(|file| !home.starts_with(file))
                .unwrap_or_default();
            let slot = self.add_disk(
                disk_backing("backing", &file, disk.provisioning),
                disk.size_gib,
                true,
                datastore.profile.clone(),
            )?;
            Ok(MarkedDisk { name: Some(disk.name.clone()), slot, uuid: String::new() })
        };
        wanted.map(add).collect()
    }

    /// Returns its slot.
    pub fn add_volume(
        &mut self,
        path: &str,
        gib: u32,
        exists: bool,
        profile: Option<Xml>,
    ) -> Result<String> {
        self.add_disk(disk_backing("backing", path, Provisioning::Thin), gib, !exists, profile)
    }

    fn add_disk(
        &mut self,
        backing: Xml,
        gib: u32,
        is_new: bool,
        profile: Option<Xml>,
    ) -> Result<String> {
        let slot = |(bus, unit): (u32, u32)| format!("scsi{bus}:{unit}");
        // A disk on a shared bus would be open to the other VMs on it.
        let shared = self.devices.0.iter().filter(|device| is_scsi(device) && is_shared(device));
        let shared: Vec<u32> = shared.filter_map(|it| it.parsed("busNumber")).collect();
        let mut slots = (0..SCSI_BUSES).filter(|bus| !shared.contains(bus)).flat_map(|bus| {
            (0..SCSI_UNITS).filter(|unit| *unit != RESERVED_UNIT).map(move |unit| (bus, unit))
        });
        let Some((bus, unit)) = slots.find(|free| self.taken.insert(slot(*free))) else {
            bail!(Invalid, "the VM has no room for more disks");
        };
        self.first_added.get_or_insert((bus, unit));
        if self.controllers.iter().all(|(number, _)| *number != Some(bus)) {
            let controller = self
                .new_device("ParaVirtualSCSIController")
                .with("busNumber", bus)
                .with("sharedBus", "noSharing");
            self.controllers.push((Some(bus), self.last_key.to_string()));
            self.all.push(change("add", controller));
        }
        let device = self.new_device("VirtualDisk").child(backing);
        let controller =
            self.controllers.iter().filter(|(number, _)| *number == Some(bus)).map(|(_, key)| key);
        let device = device
            .with_each("controllerKey", controller)
            .with("unitNumber", unit)
            .with("capacityInKB", u64::from(gib) << 20);
        self.all.push(
            el("deviceChange")
                .with("operation", "add")
                .with_each("fileOperation", is_new.then_some("create"))
                .child(device)
                .and(profile),
        );
        Ok(slot((bus, unit)))
    }
}

/// Whether a device is connected when the VM starts, and now.
pub fn connectable(at_start: bool, now: bool) -> Xml {
    let field = el("connectable").with("startConnected", at_start);
    field.with("allowGuestControl", true).with("connected", now)
}

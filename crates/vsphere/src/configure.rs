//! What turns a fresh clone into the machine. Pure.

use std::collections::BTreeSet;

use banlieue_api::common::{Firmware, Provisioning};
use banlieue_provider::ErrorKind;

use crate::create::Plan;
use crate::devices::{Devices, HOME, TPM, adapter_kind, is_scsi};
use crate::mark::{MachineMark, MarkedDisk, Stage};
use crate::soap::{Object, Xml, el};
use crate::{Result, Subject, fail};

const SCSI_BUSES: u32 = 4;
const SCSI_UNITS: u32 = 16;
/// The controller's own.
const RESERVED_UNIT: u32 = 7;

/// A change that fails if the VM has changed since it was read.
pub fn guarded(vm: &Object) -> Xml {
    el("spec")
        .with_each("changeVersion", vm.get("config.changeVersion").map(|version| &version.text))
}

fn change(operation: &str, device: Xml) -> Xml {
    el("deviceChange").with("operation", operation).child(device.named("device"))
}

/// A disk's file stays.
pub fn removal(device: &Xml) -> Xml {
    change("remove", device.clone())
}

pub fn adding_tpm(vm: &Object) -> Xml {
    guarded(vm).child(change("add", el("device").typed(TPM).with("key", -1)))
}

fn disk_backing(name: &str, file: &str, provisioning: Provisioning) -> Xml {
    let backing = el(name)
        .typed("VirtualDiskFlatVer2BackingInfo")
        .with("fileName", file)
        .with("diskMode", "persistent");
    backing
        .with("thinProvisioned", provisioning == Provisioning::Thin)
        .with("eagerlyScrub", provisioning == Provisioning::EagerZeroed)
}

/// A full clone, since a disk with a parent cannot grow.
pub fn cloning(subject: &Subject<'_>, plan: &Plan, template: &Object) -> Result<Xml> {
    let devices = Devices::of(template);
    if devices.has(TPM) {
        return fail(
            ErrorKind::Invalid,
            "the template has a TPM, whose secrets every clone would share; remove it",
        );
    }
    let (Some(disk), Some(wanted)) =
        (devices.disks().into_iter().next(), subject.machine.spec.disks.first())
    else {
        return fail(ErrorKind::Invalid, "the template has no disk");
    };
    let home = &plan.home.this;
    let os_disk = el("disk").with("diskId", disk.device.text_at("key")).to("datastore", home);
    let location = el("location")
        .to("datastore", home)
        .with("diskMoveType", "moveAllDiskBackingsAndDisallowSharing")
        .to("pool", &plan.pool)
        .to("host", &plan.host)
        .child(os_disk.child(disk_backing("diskBackingInfo", "", wanted.provisioning)));
    let mark = MachineMark::new(subject);
    // With vApp settings, cloud-init would read those and not ours.
    let config = el("config")
        .with("instanceUuid", &mark.uuid)
        .child(mark.option())
        .with("vAppConfigRemoved", true);
    Ok(el("spec").child(location).with("template", false).child(config).with("powerOn", false))
}

pub fn building(
    subject: &Subject<'_>,
    plan: &Plan,
    vm: &Object,
    mark: &MachineMark,
    guestinfo: Vec<Xml>,
) -> Result<Xml> {
    let (spec, mut changes) = (
        &subject.machine.spec,
        DeviceChanges { devices: Devices::of(vm), changes: Vec::new(), last_key: -100 },
    );
    changes.replace_interfaces(subject, plan);
    let mark = MachineMark {
        stage: Stage::Configured,
        disks: changes.size_disks(subject, plan, vm.text(HOME))?,
        ..mark.clone()
    };
    // CPUs are added a socket at a time.
    let sockets = spec.sockets.unwrap_or(if spec.cpu_hot_add { spec.num_cpus } else { 1 });
    let firmware = spec.settings.firmware;
    Ok(guarded(vm)
        // A Kubernetes Node knows only the BIOS UUID, and finds its disks by theirs.
        .with("uuid", &mark.uuid)
        .child(el("flags").with("diskUuidEnabled", true))
        .with("numCPUs", spec.num_cpus)
        .with("numCoresPerSocket", spec.num_cpus / sockets.max(1))
        .with("memoryMB", spec.settings.memory_mib)
        .with("memoryHotAddEnabled", spec.memory_hot_add)
        .with("cpuHotAddEnabled", spec.cpu_hot_add)
        .and(changes.changes)
        .and(guestinfo)
        .child(mark.option())
        .child(el("bootOptions").with("efiSecureBootEnabled", firmware == Firmware::EfiSecure))
        .with("firmware", if firmware == Firmware::Bios { "bios" } else { "efi" })
        .with_each("nestedHVEnabled", spec.nested_virtualization.then_some(true)))
}

struct DeviceChanges<'a> {
    devices: Devices<'a>,
    changes: Vec<Xml>,
    /// A new device has a negative key until it is made.
    last_key: i32,
}

impl DeviceChanges<'_> {
    fn new_device(&mut self, kind: &str) -> Xml {
        self.last_key -= 1;
        el("device").typed(kind).with("key", self.last_key)
    }

    fn replace_interfaces(&mut self, subject: &Subject<'_>, plan: &Plan) {
        self.changes.extend(self.devices.nics().map(removal));
        for ((nic, resolved), backing) in
            subject.machine.spec.network.iter().zip(&subject.blueprint.nics).zip(&plan.backings)
        {
            let connectable = el("connectable")
                .with("startConnected", true)
                .with("allowGuestControl", true)
                .with("connected", false);
            let device =
                self.new_device(adapter_kind(nic.model)).child(backing.clone()).child(connectable);
            self.changes.push(change(
                "add",
                device.with("addressType", "manual").with_each("macAddress", &resolved.mac_address),
            ));
        }
    }

    /// Grows the OS disk and adds the others. Gives all that the VM will then have.
    fn size_disks(
        &mut self,
        subject: &Subject<'_>,
        plan: &Plan,
        home: &str,
    ) -> Result<Vec<MarkedDisk>> {
        let (wanted, inherited) = (&subject.machine.spec.disks, self.devices.disks());
        let entry = |name: Option<&String>, slot: &str| MarkedDisk {
            name: name.cloned(),
            slot: slot.into(),
            uuid: String::new(),
        };
        let names =
            wanted.first().map(|disk| Some(&disk.name)).into_iter().chain(std::iter::repeat(None));
        let mut listed: Vec<_> =
            inherited.iter().zip(names).map(|(disk, name)| entry(name, &disk.slot)).collect();
        if let Some((disk, wanted)) = inherited.first().zip(wanted.first()) {
            let bytes = u64::from(wanted.size_gib) << 30;
            if disk.bytes() < bytes {
                let mut device = disk.device.clone();
                device.set("capacityInKB", bytes >> 10);
                device.set("capacityInBytes", bytes);
                self.changes.push(change("edit", device));
            }
        }

        let taken: BTreeSet<_> =
            self.devices.0.iter().map(|device| self.devices.slot_of(device)).collect();
        let slots = (0..SCSI_BUSES).flat_map(|bus| {
            (0..SCSI_UNITS).filter(|unit| *unit != RESERVED_UNIT).map(move |unit| (bus, unit))
        });
        let mut free = slots.filter(|(bus, unit)| !taken.contains(&format!("scsi{bus}:{unit}")));
        let controllers = self.devices.0.iter().filter(|device| is_scsi(device));
        let mut controllers: Vec<_> = controllers
            .map(|it| (it.parsed::<u32>("busNumber"), it.text_at("key").to_owned()))
            .collect();
        for (disk, datastore) in wanted.iter().zip(&plan.datastores).skip(1) {
            let Some((bus, unit)) = free.next() else {
                return fail(ErrorKind::Invalid, "the VM has no room for more disks");
            };
            if controllers.iter().all(|(number, _)| *number != Some(bus)) {
                let controller = self
                    .new_device("ParaVirtualSCSIController")
                    .with("busNumber", bus)
                    .with("sharedBus", "noSharing");
                controllers.push((Some(bus), self.last_key.to_string()));
                self.changes.push(change("add", controller));
            }
            let controller =
                controllers.iter().filter(|(number, _)| *number == Some(bus)).map(|(_, key)| key);
            // vCenter names the file, in a directory that is called after the VM.
            let file = Some(format!("[{}]", datastore.path_name))
                .filter(|file| !home.starts_with(file))
                .unwrap_or_default();
            let device = self.new_device("VirtualDisk").child(disk_backing(
                "backing",
                &file,
                disk.provisioning,
            ));
            let device = device
                .with_each("controllerKey", controller)
                .with("unitNumber", unit)
                .with("capacityInKB", u64::from(disk.size_gib) << 20);
            self.changes.push(
                el("deviceChange")
                    .with("operation", "add")
                    .with("fileOperation", "create")
                    .child(device),
            );
            listed.push(entry(Some(&disk.name), &format!("scsi{bus}:{unit}")));
        }
        Ok(listed)
    }
}

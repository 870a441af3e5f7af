//! The XML of a new domain. Pure.

use banlieue_api::blueprint::{Blueprint, Nic};
use banlieue_api::common::{Architecture, Firmware, OsFamily};
use banlieue_api::device::Bus;
use banlieue_api::identity::shorten;
use banlieue_api::infrastructure::libvirt::{LibvirtMachineSpec, LibvirtNic};

use super::{AGENT_CHANNEL, DEFAULT_NIC_MODEL, DomainMark, bus_name, mark};
use crate::host::Platform;
use crate::xml::{Element, element};

/// The longest serial number that a virtio disk shows.
const SERIAL_LIMIT: usize = 20;
const MEMORY_SLOTS: u32 = 16;
/// For the SCSI controller, the agent's channel and the random numbers.
const STANDARD_PORTS: usize = 3;
/// How many disks and interfaces can be added between two starts.
const SPARE_PORTS: usize = 4;
/// Where Fedora CoreOS and Flatcar look for their configuration.
const IGNITION_KEYS: [&str; 2] = ["opt/com.coreos/config", "opt/org.flatcar-linux/config"];

/// The paths of the domain's files. Disks are given as files, not as volumes, because AppArmor
/// profiles are made only for those.
#[derive(Default)]
pub struct Layout {
    /// In the spec's order.
    pub disks: Vec<String>,
    pub installer: Option<String>,
    pub seed: Option<String>,
    pub ignition: Option<String>,
}

pub fn domain_xml(
    spec: &LibvirtMachineSpec,
    blueprint: &Blueprint,
    platform: &Platform,
    layout: &Layout,
    mark: &DomainMark,
) -> String {
    let is_windows = spec.settings.os_family == OsFamily::Windows;
    let cpu_mode = match (platform.accelerated, platform.architecture) {
        (true, Architecture::Amd64) => "host-model",
        (true, Architecture::Arm64) => "host-passthrough",
        (false, _) => "maximum",
    };
    // Desktop Windows uses two sockets at most.
    let topology = topology(spec.most_vcpus(), spec.sockets.unwrap_or(1));
    let tags = element("tags").with("xmlns", mark::TAGS_NAMESPACE).text(spec.tags.join(" "));
    let ignition = layout.ignition.as_ref().map(|path| {
        let entries =
            IGNITION_KEYS.map(|key| element("entry").with("name", key).with("file", path));
        element("sysinfo").with("type", "fwcfg").children(entries)
    });
    element("domain")
        .with("type", platform.domain_type())
        .child(element("name").text(&blueprint.backend_name))
        .child(element("uuid").text(&mark.common.hardware_uuid))
        .child(
            element("metadata")
                .child(mark.qualified())
                .children((!spec.tags.is_empty()).then_some(tags)),
        )
        .children(max_memory(spec))
        .child(element("memory").with("unit", "MiB").text(spec.settings.memory_mib))
        .child(element("vcpu").with("current", spec.vcpus).text(spec.most_vcpus()))
        .child(
            element("cpu")
                .with("mode", cpu_mode)
                .child(topology)
                .children(numa(spec, spec.most_vcpus())),
        )
        .children(ignition)
        .child(os(spec, platform))
        .child(features(spec, platform))
        .child(element("clock").with("offset", if is_windows { "localtime" } else { "utc" }))
        .child(
            element("devices")
                .children(drives(spec, layout))
                .children(
                    spec.network
                        .iter()
                        .zip(&blueprint.nics)
                        .map(|(nic, resolved)| interface(nic, resolved)),
                )
                .children(ports(spec))
                .children(standard_devices(spec, platform)),
        )
        .to_string()
}

fn os(spec: &LibvirtMachineSpec, platform: &Platform) -> Element {
    let machine = spec.machine_type.as_deref().unwrap_or(platform.machine());
    let kind = element("type")
        .with("arch", platform.architecture_name())
        .with("machine", machine)
        .text("hvm");
    let features: &[_] = match spec.settings.firmware {
        Firmware::Bios => return element("os").child(kind),
        Firmware::EfiSecure => &[("enrolled-keys", "yes"), ("secure-boot", "yes")],
        Firmware::Efi if platform.has_plain_efi => {
            &[("enrolled-keys", "no"), ("secure-boot", "no")]
        }
        // With no keys, a Secure Boot build boots anything.
        Firmware::Efi => &[("enrolled-keys", "no")],
    };
    let features = features
        .iter()
        .map(|(name, enabled)| element("feature").with("enabled", enabled).with("name", name));
    element("os").with("firmware", "efi").child(kind).child(element("firmware").children(features))
}

fn features(spec: &LibvirtMachineSpec, platform: &Platform) -> Element {
    let on = |name| element(name).with("state", "on");
    let is_x86 = platform.architecture == Architecture::Amd64;
    let enlightened =
        is_x86 && platform.accelerated && spec.settings.os_family == OsFamily::Windows;
    element("features")
        .child(element("acpi"))
        .children(is_x86.then(|| element("apic")))
        .children((is_x86 && spec.settings.firmware == Firmware::EfiSecure).then(|| on("smm")))
        .children(enlightened.then(|| element("hyperv").child(on("relaxed")).child(on("vapic"))))
}

/// The drive with this number on its kind of bus.
fn drive(device: &str, path: &str, bus: Bus, index: u8) -> Element {
    // Left to itself, libvirt adds a controller of another model for every seven drives.
    let address = (bus == Bus::Scsi).then(|| {
        element("address").with("type", "drive").with("controller", 0).with("unit", index)
    });
    element("disk")
        .with("type", "file")
        .with("device", device)
        .child(element("source").with("file", path))
        .child(element("target").with("dev", device_name(bus, index)).with("bus", bus_name(bus)))
        .children(address)
}

fn device_name(bus: Bus, index: u8) -> String {
    format!("{}{}", if bus == Bus::Virtio { "vd" } else { "sd" }, letters(index))
}

fn driver(format: &str) -> Element {
    element("driver").with("name", "qemu").with("type", format)
}

/// The serial number of the disk with this name.
pub fn serial_of(name: &str) -> String {
    shorten(name, SERIAL_LIMIT)
}

fn disk(format: &str, name: &str, bus: Bus, path: &str, index: u8) -> Element {
    drive("disk", path, bus, index)
        // A full pool then pauses the guest, in place of failing its writes.
        .child(driver(format).with("discard", "unmap").with("error_policy", "enospace"))
        .child(element("serial").text(serial_of(name)))
}

/// For a domain whose drives have the device names `taken`.
pub fn added_disk(name: &str, bus: Bus, path: &str, taken: &[&str]) -> Element {
    added_disk_as("qcow2", name, bus, path, taken)
}

pub fn added_disk_as(format: &str, name: &str, bus: Bus, path: &str, taken: &[&str]) -> Element {
    let free = (0..u8::MAX).find(|index| !taken.contains(&&*device_name(bus, *index)));
    disk(format, name, bus, path, free.unwrap_or(u8::MAX))
}

fn drives(spec: &LibvirtMachineSpec, layout: &Layout) -> Vec<Element> {
    let mut virtio_count = 0;
    let mut other_count = 0;
    let mut next = |bus| {
        let count = if bus == Bus::Virtio { &mut virtio_count } else { &mut other_count };
        std::mem::replace(count, *count + 1)
    };
    let boot = |order| element("boot").with("order", order);
    let mut drives = Vec::new();
    for (index, (wanted, path)) in spec.disks.iter().zip(&layout.disks).enumerate() {
        drives.push(
            disk("qcow2", &wanted.name, wanted.bus, path, next(wanted.bus))
                .children((index == 0).then(|| boot(1))),
        );
    }
    // Cloud kernels have no SATA driver, and Windows has no virtio one.
    let cd_bus = if spec.settings.os_family == OsFamily::Windows { Bus::Sata } else { Bus::Scsi };
    let mut cd = |path| {
        drive("cdrom", path, cd_bus, next(cd_bus)).child(driver("raw")).child(element("readonly"))
    };
    // The installer boots only while the disk does not.
    drives.extend(layout.installer.as_deref().map(|path| cd(path).child(boot(2))));
    drives.extend(layout.seed.as_deref().map(cd));
    drives
}

/// a to z, then aa and on.
fn letters(index: u8) -> String {
    let last = char::from(b'a' + index % 26);
    if index < 26 { last.into() } else { format!("{}{last}", letters(index / 26 - 1)) }
}

pub fn interface(nic: &LibvirtNic, resolved: &Nic) -> Element {
    let kind = nic.source.kind.as_str();
    element("interface")
        .with("type", kind)
        .child(element("source").with(kind, &nic.source.name))
        .children(resolved.mac_address.as_ref().map(|mac| element("mac").with("address", mac)))
        .child(element("model").with("type", nic.model.as_deref().unwrap_or(DEFAULT_NIC_MODEL)))
        .children(nic.mtu.map(|mtu| element("mtu").with("size", mtu)))
        .child(element("rom").with("enabled", "no"))
}

pub(super) fn topology(cpus: u32, sockets: u32) -> Element {
    element("topology")
        .with("sockets", sockets)
        .with("cores", cpus / sockets.max(1))
        .with("threads", 1)
}

pub(super) fn max_memory(spec: &LibvirtMachineSpec) -> Option<Element> {
    Some(
        element("maxMemory")
            .with("slots", MEMORY_SLOTS)
            .with("unit", "MiB")
            .text(spec.memory_ceiling()?),
    )
}

/// Memory can be plugged only into a NUMA cell.
pub(super) fn numa(spec: &LibvirtMachineSpec, cpus: u32) -> Option<Element> {
    let cell = element("cell").with("id", 0).with("cpus", format!("0-{}", cpus.saturating_sub(1)));
    spec.memory_ceiling().map(|_| {
        element("numa").child(cell.with("memory", spec.settings.memory_mib).with("unit", "MiB"))
    })
}

pub fn memory_module(mib: u64) -> Element {
    let target = element("target")
        .child(element("size").with("unit", "MiB").text(mib))
        .child(element("node").text(0));
    element("memory").with("model", "dimm").child(target)
}

/// A PCIe device can be plugged only into a port that was there at the start.
fn ports(spec: &LibvirtMachineSpec) -> impl Iterator<Item = Element> {
    let has_pcie =
        spec.machine_type.as_ref().is_none_or(|name| name.contains("q35") || name.contains("virt"));
    let used = spec.disks.iter().filter(|disk| disk.bus == Bus::Virtio).count()
        + spec.network.len()
        + STANDARD_PORTS;
    let models = std::iter::once("pcie-root")
        .chain(std::iter::repeat_n("pcie-root-port", used + SPARE_PORTS));
    models
        .filter(move |_| has_pcie)
        .map(|model| element("controller").with("type", "pci").with("model", model))
}

fn standard_devices(spec: &LibvirtMachineSpec, platform: &Platform) -> Vec<Element> {
    let is_windows = spec.settings.os_family == OsFamily::Windows;
    let is_x86 = platform.architecture == Architecture::Amd64;
    let controller = |kind, model| element("controller").with("type", kind).with("model", model);
    let mut devices = vec![
        controller("scsi", "virtio-scsi"),
        controller("usb", if is_windows { "qemu-xhci" } else { "none" }),
        element("serial").with("type", "pty"),
        element("channel")
            .with("type", "unix")
            .child(element("target").with("type", "virtio").with("name", AGENT_CHANNEL)),
        element("rng")
            .with("model", "virtio")
            .child(element("backend").with("model", "random").text("/dev/urandom")),
        element("memballoon").with("model", "none"),
    ];
    if is_x86 {
        // Some boot loaders need a screen. It is reached only through libvirt, never over a port.
        devices.push(element("video").child(element("model").with("type", "vga")));
        devices.extend(platform.has_vnc.then(|| {
            element("graphics").with("type", "vnc").child(element("listen").with("type", "socket"))
        }));
    }
    devices.extend(is_windows.then(|| element("input").with("type", "tablet").with("bus", "usb")));
    devices.extend(spec.settings.tpm_enabled.then(|| {
        let backend = element("backend").with("type", "emulator").with("version", "2.0");
        element("tpm").with("model", if is_x86 { "tpm-crb" } else { "tpm-tis" }).child(backend)
    }));
    devices
}

#[cfg(test)]
mod tests {
    #[test]
    fn drive_letters_go_on_past_z() {
        assert_eq!([0, 25, 26, 33].map(super::letters), ["a", "z", "aa", "ah"]);
    }
}

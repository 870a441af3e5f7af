//! A VM's hardware, as vCenter has it. Pure.

use banlieue_api::common::{Firmware, Target};
use banlieue_provider::{Hardware, ObservedDisk, ObservedNic};

use crate::Subject;
use crate::devices::{Devices, TPM, adapter_kind};
use crate::inventory::Inventory;
use crate::mark::MachineMark;
use crate::site::{is_port_group, network_of};
use crate::soap::Object;

pub fn firmware(vm: &Object) -> Firmware {
    let is_secure = vm
        .get("config.bootOptions")
        .is_some_and(|options| options.text_at("efiSecureBootEnabled") == "true");
    match vm.text("config.firmware") {
        "efi" if is_secure => Firmware::EfiSecure,
        "efi" => Firmware::Efi,
        _ => Firmware::Bios,
    }
}

pub fn read(
    inventory: &Inventory,
    subject: &Subject<'_>,
    vm: &Object,
    mark: &MachineMark,
) -> Hardware {
    let (spec, devices) = (&subject.machine.spec, Devices::of(vm));
    let cpus: u32 = vm.number("config.hardware.numCPU");
    let mut other_differences = Vec::new();
    let switches = [
        ("cpuHotAdd", "config.cpuHotAddEnabled", spec.cpu_hot_add),
        ("memoryHotAdd", "config.memoryHotAddEnabled", spec.memory_hot_add),
        ("nestedVirtualization", "config.nestedHVEnabled", spec.nested_virtualization),
    ];
    let off = switches.into_iter().filter(|(_, path, wanted)| *wanted && !vm.is(path));
    other_differences.extend(off.map(|(field, ..)| format!("{field} is off")));
    let sockets = cpus / vm.number::<u32>("config.hardware.numCoresPerSocket").max(1);
    other_differences.extend(
        spec.sockets
            .filter(|wanted| *wanted != sockets)
            .map(|wanted| format!("sockets is {sockets}, not {wanted}")),
    );

    // Storage DRS and administrators move disks, so where one is now is no difference.
    let all = devices.disks();
    let disks = all.iter().filter_map(|disk| {
        Some(ObservedDisk {
            name: mark.entry_for(disk, &all)?.name.clone()?,
            bytes: Some(disk.bytes()),
            storage: None,
        })
    });
    let mut nics = Vec::new();
    for device in devices.nics() {
        let (mac_address, actual) =
            (device.text_at("macAddress").to_lowercase(), network_of(inventory, device));
        let mut wanted = spec.network.iter().zip(&subject.blueprint.nics);
        let wanted = wanted
            .find(|(_, resolved)| resolved.mac_address.as_ref() == Some(&mac_address))
            .map(|(nic, _)| nic);
        let network = match (wanted, actual) {
            (Some(nic), Some(actual)) if is_port_group(inventory, actual, &nic.network) => {
                nic.network.target()
            }
            _ => Target::from([("portGroup".into(), actual.map(Object::name).unwrap_or_default())]),
        };
        let other_model = wanted.filter(|nic| adapter_kind(nic.model) != device.kind);
        other_differences.extend(other_model.map(|nic| {
            format!("model of interface {} is {}, not {}", nic.name, device.kind, nic.model.model())
        }));
        // The MTU is the guest's own setting.
        nics.push(ObservedNic { mac_address, network, mtu: wanted.and_then(|nic| nic.mtu) });
    }
    Hardware {
        cpus,
        memory_mib: vm.number("config.hardware.memoryMB"),
        firmware: firmware(vm),
        tpm: devices.has(TPM),
        disks: disks.collect(),
        nics,
        other_differences,
    }
}

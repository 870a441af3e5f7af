//! A VM's hardware, as its config has it. Pure.

use banlieue_api::common::Firmware;
use banlieue_api::infrastructure::proxmox::{Attachment, StorageChoice};
use banlieue_provider::{Hardware, ObservedDisk, ObservedNic};

use crate::Subject;
use crate::config::{Config, Properties};
use crate::configure::{explicit_options, tag_list, trunk_list};
use crate::mark::MachineMark;

pub fn firmware(config: &Config) -> Firmware {
    match (config.text("bios"), config.properties("efidisk0").get("pre-enrolled-keys")) {
        ("ovmf", Some("1")) => Firmware::EfiSecure,
        ("ovmf", _) => Firmware::Efi,
        _ => Firmware::Bios,
    }
}

pub fn read(subject: &Subject<'_>, config: &Config, mark: &MachineMark) -> Hardware {
    let (spec, blueprint) = (&subject.machine.spec, subject.blueprint);
    let mut other_differences = Vec::new();
    let mut compare = |field: String, actual: &str, wanted: &str| {
        if actual != wanted {
            let [actual, wanted] =
                [actual, wanted].map(|value| if value.is_empty() { "unset" } else { value });
            other_differences.push(format!("{field} is {actual}, not {wanted}"));
        }
    };
    let count = |key| config.text(key).parse::<u32>().ok();
    let (sockets, cores) = (count("sockets").unwrap_or(1), count("cores").unwrap_or(1));
    compare("sockets".into(), &sockets.to_string(), &spec.sockets.to_string());
    if spec.vcpus.is_some() {
        compare(
            "maxCPUs".into(),
            &sockets.saturating_mul(cores).to_string(),
            &(spec.sockets * spec.cores).to_string(),
        );
    }
    if let Some(model) = &spec.cpu_type {
        compare("cpuModel".into(), config.properties("cpu").main("cputype"), model);
    }
    let is_hot = |part| config.text("hotplug").split(',').any(|name| name == part);
    compare(
        "memory hot-plug".into(),
        &is_hot("memory").to_string(),
        &spec.memory_hot_plug.to_string(),
    );
    compare(
        "the list of tags".into(),
        &tag_list(config.text("tags").split([';', ',', ' '])),
        &tag_list(spec.tags.iter().map(String::as_str)),
    );

    let mut disks = Vec::new();
    for drive in config.drives().iter().filter(|drive| drive.is_disk()) {
        let Some(name) = mark.entry_for(drive).and_then(|entry| entry.name.clone()) else {
            continue;
        };
        let wanted = blueprint.disks.iter().find(|disk| disk.name == name);
        // What a selector would pick now is no reason to move.
        let is_by_name = wanted.is_some_and(|disk| disk.storage.contains_key("storage"));
        let storage = drive
            .storage()
            .filter(|_| is_by_name)
            .map(|storage| StorageChoice::named(storage).target());
        if let Some(bus) = wanted.and_then(|disk| disk.bus) {
            compare(format!("bus of disk {name}"), drive.bus(), &bus.to_string());
        }
        for (key, value) in wanted.iter().flat_map(|disk| explicit_options(&disk.performance)) {
            compare(
                format!("{key} of disk {name}"),
                drive.properties.get(key).unwrap_or_default(),
                &value,
            );
        }
        disks.push(ObservedDisk { name, bytes: drive.bytes(), storage });
    }

    let mut nics = Vec::new();
    for (_, properties) in config.numbered("net") {
        let (model, nic) = interface(&properties);
        let mut wanted = spec.nics.iter().zip(&blueprint.nics);
        if let Some((wanted, _)) =
            wanted.find(|(_, resolved)| resolved.mac_address.as_ref() == Some(&nic.mac_address))
        {
            let name = &wanted.name;
            compare(format!("model of interface {name}"), model, &wanted.model.to_string());
            compare(
                format!("trunks of interface {name}"),
                properties.get("trunks").unwrap_or_default(),
                &trunk_list(&wanted.trunks),
            );
        }
        nics.push(nic);
    }
    Hardware {
        cpus: count("vcpus")
            .filter(|plugged| *plugged > 0)
            .unwrap_or(sockets.saturating_mul(cores)),
        memory_mib: config.properties("memory").main("current").parse().unwrap_or(512),
        firmware: firmware(config),
        tpm: config.get("tpmstate0").is_some(),
        disks,
        nics,
        other_differences,
    }
}

/// The model is the key of the MAC address.
fn interface(properties: &Properties) -> (&str, ObservedNic) {
    let (key, mac) =
        properties.pairs().find(|(_, value)| value.matches(':').count() == 5).unwrap_or_default();
    let attachment = Attachment {
        bridge: properties.get("bridge").unwrap_or_default().into(),
        vlan: properties.get("tag").and_then(|tag| tag.parse().ok()),
        firewall: properties.get("firewall") == Some("1"),
    };
    let mtu = properties.get("mtu").and_then(|mtu| mtu.parse().ok());
    let model = if key == "macaddr" { properties.main("model") } else { key };
    (model, ObservedNic { mac_address: mac.to_lowercase(), network: attachment.target(), mtu })
}

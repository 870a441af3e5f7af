//! Lays a spec and a VM side by side, field by field.

use std::collections::BTreeSet;

use banlieue_api::blueprint::{Blueprint, Disk, Nic};
use banlieue_api::common::{Labels, Target};
use banlieue_api::device::Bus;

use super::{ABSENT, Circumstances, Edit, Remedy, Setting};
use crate::{Hardware, ObservedDisk, ObservedNic, Volume};

const PRESENT: &str = "present";
const ATTACHED: &str = "attached";

pub fn all(
    wanted: &Blueprint,
    actual: &Hardware,
    circumstances: &Circumstances<'_>,
) -> Vec<Setting> {
    [settings(wanted, actual, circumstances.baseline), volumes(actual, circumstances)].concat()
}

fn settings(wanted: &Blueprint, actual: &Hardware, baseline: Option<&Labels>) -> Vec<Setting> {
    let (settings, hot) = (&wanted.settings, &actual.hot_plug);
    let has_cpu_room = hot.cpus.is_some_and(|room| room.reaches(actual.cpus.into(), wanted.cpus));
    let has_memory_room =
        hot.memory_mib.is_some_and(|room| room.reaches(actual.memory_mib, settings.memory_mib));
    let mut all = vec![
        Setting::new(
            "cpus",
            actual.cpus,
            wanted.cpus,
            Remedy::live_if(has_cpu_room, Edit::Processor),
        ),
        Setting::new(
            "memoryMiB",
            actual.memory_mib,
            settings.memory_mib,
            Remedy::live_if(has_memory_room, Edit::Memory),
        ),
        Setting::new("firmware", actual.firmware, settings.firmware, Remedy::Recreate),
        Setting::new("tpmEnabled", actual.tpm, settings.tpm_enabled, Remedy::Recreate),
        Setting::new("tags", tags(&actual.tags), tags(&wanted.tags), Remedy::Live(Edit::Tags)),
    ];
    all.push(Setting::first_only("name", Some(&wanted.backend_name), baseline));
    all.push(Setting::first_only("folder", wanted.folder.as_deref(), baseline));
    let empty = Labels::new();
    let baseline = baseline.unwrap_or(&empty);
    for disk in &wanted.disks {
        let seen = actual.disks.iter().find(|seen| seen.name == disk.name);
        let plugs = disk.bus.map_or(hot.volumes, |bus| hot.disks && bus != Bus::Sata);
        let add = Remedy::live_if(plugs, Edit::AddDisk(disk.name.clone()));
        all.push(Setting::new(
            format!("disks[{}]", disk.name),
            seen.map_or(ABSENT, |_| PRESENT),
            PRESENT,
            add,
        ));
        all.extend(seen.into_iter().flat_map(|seen| of_disk(disk, seen, baseline)));
    }
    for dropped in
        actual.disks.iter().filter(|seen| wanted.disks.iter().all(|disk| disk.name != seen.name))
    {
        let keep = Remedy::Manual(
            "a disk is never destroyed by an edit; remove it on the hypervisor, or put it back in the class",
        );
        all.push(Setting::new(format!("disks[{}]", dropped.name), PRESENT, ABSENT, keep));
    }
    all.extend(interfaces(&wanted.nics, actual, baseline));
    all.extend(actual.settings.iter().cloned());
    all
}

fn volumes(actual: &Hardware, circumstances: &Circumstances<'_>) -> Vec<Setting> {
    let seen = |tag: &str| actual.volumes.iter().find(|seen| seen.tag == tag);
    let state = |tag| {
        seen(tag).map_or(ABSENT, |seen| if seen.is_attached { ATTACHED } else { "partly attached" })
    };
    let plugging = |edit| Remedy::live_if(actual.hot_plug.volumes, edit);
    let mut all = Vec::new();
    for Volume { name, tag, size_gib, .. } in circumstances.volumes {
        all.push(Setting::new(
            format!("volumes[{name}]"),
            state(tag),
            ATTACHED,
            plugging(Edit::AttachVolume(tag.clone())),
        ));
        let (wanted, grow) = (u64::from(*size_gib), Remedy::Live(Edit::GrowVolume(tag.clone())));
        let bytes = seen(tag).filter(|seen| seen.is_attached).and_then(|seen| seen.bytes);
        all.extend(bytes.map(|bytes| {
            Setting::new(
                format!("volumes[{name}].sizeGiB"),
                (bytes >> 30).min(wanted),
                wanted,
                grow,
            )
        }));
    }
    for (name, tag) in circumstances.unwanted_volumes {
        all.push(Setting::new(
            format!("volumes[{name}]"),
            state(tag),
            ABSENT,
            plugging(Edit::DetachVolume(tag.clone())),
        ));
    }
    all
}

fn tags(tags: &[String]) -> String {
    Vec::from_iter(tags.iter().map(|tag| tag.to_lowercase()).collect::<BTreeSet<_>>()).join(",")
}

pub fn target_text(target: &Target) -> String {
    target.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

fn of_disk(disk: &Disk, seen: &ObservedDisk, baseline: &Labels) -> impl Iterator<Item = Setting> {
    let (name, wanted) = (&disk.name, u64::from(disk.size_gib));
    let size = seen.bytes.map(|bytes| {
        let (field, gib) = (format!("disks[{name}].sizeGiB"), bytes >> 30);
        let was_lowered =
            baseline.get(&field).and_then(|agreed| agreed.parse::<u64>().ok()) > Some(wanted);
        match gib > wanted && was_lowered {
            true => Setting::new(
                field,
                gib,
                wanted,
                Remedy::Manual("a disk is never shrunk; ask for its old size again"),
            ),
            // One that has grown outside is accepted as it is.
            false => Setting::new(
                field,
                gib.min(wanted),
                wanted,
                Remedy::Live(Edit::GrowDisk(name.clone())),
            ),
        }
    });
    let storage = seen.storage.as_ref().map(|storage| {
        let remedy = Remedy::Manual("move the disk with the hypervisor's own tools");
        Setting::new(
            format!("disks[{name}].storage"),
            target_text(storage),
            target_text(&disk.storage),
            remedy,
        )
    });
    size.into_iter().chain(storage)
}

/// An interface is known by its MAC address or, while that is being changed, by the one before.
fn interfaces(wanted: &[Nic], actual: &Hardware, baseline: &Labels) -> Vec<Setting> {
    let mut unclaimed: Vec<_> = actual.nics.iter().collect();
    let mut claim = |mac: Option<&String>| {
        unclaimed
            .iter()
            .position(|seen| Some(&seen.mac_address) == mac)
            .map(|index| unclaimed.remove(index))
    };
    let field = |nic: &Nic| format!("interfaces[{}]", nic.name);
    let exact: Vec<_> = wanted.iter().map(|nic| claim(nic.mac_address.as_ref())).collect();
    let mut all = Vec::new();
    for (nic, exact) in wanted.iter().zip(exact) {
        let mac = nic.mac_address.as_deref().unwrap_or_default();
        match exact.or_else(|| claim(baseline.get(&field(nic)))) {
            Some(seen) => all.extend(of_interface(&field(nic), nic, seen)),
            None => {
                let add =
                    Remedy::live_if(actual.hot_plug.interfaces, Edit::AddNic(nic.name.clone()));
                all.push(Setting::new(field(nic), ABSENT, mac, add));
            }
        }
    }
    for ObservedNic { mac_address: mac, .. } in unclaimed {
        let is_dropped = |known: &String| {
            known.starts_with("interfaces[") && wanted.iter().all(|nic| field(nic) != *known)
        };
        let known = baseline.iter().find(|(known, agreed)| *agreed == mac && is_dropped(known));
        let field = known.map_or_else(|| format!("interfaces[{mac}]"), |(field, _)| field.clone());
        all.push(Setting::new(
            field,
            mac,
            ABSENT,
            Remedy::Stopped(Edit::RemoveNic { mac: mac.clone() }),
        ));
    }
    all
}

/// A guest that is put on another network keeps the old one's address until it restarts.
fn of_interface(field: &str, nic: &Nic, seen: &ObservedNic) -> [Setting; 3] {
    let remedy =
        || Remedy::Stopped(Edit::SetNic { name: nic.name.clone(), mac: seen.mac_address.clone() });
    let [mtu, wanted_mtu] =
        [seen.mtu, nic.mtu].map(|mtu| mtu.map(|mtu| mtu.to_string()).unwrap_or_default());
    [
        Setting::new(
            field,
            &seen.mac_address,
            nic.mac_address.as_deref().unwrap_or_default(),
            remedy(),
        ),
        Setting::new(
            format!("{field}.network"),
            target_text(&seen.network),
            target_text(&nic.network),
            remedy(),
        ),
        Setting::new(format!("{field}.mtu"), mtu, wanted_mtu, remedy()),
    ]
}

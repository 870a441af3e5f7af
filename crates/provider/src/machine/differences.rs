//! Where a VM differs from its spec. Pure.

use banlieue_api::blueprint::Blueprint;

use crate::Hardware;

/// One phrase for each difference. A disk that is larger than asked for is none.
pub fn between(wanted: &Blueprint, actual: &Hardware) -> Vec<String> {
    let mut found = Vec::new();
    let mut compare = |field: &str, actual: String, wanted: String| {
        if actual != wanted {
            found.push(format!("{field} is {actual}, not {wanted}"));
        }
    };
    let settings = &wanted.settings;
    compare("cpus", actual.cpus.to_string(), wanted.cpus.to_string());
    compare("memoryMiB", actual.memory_mib.to_string(), settings.memory_mib.to_string());
    compare("firmware", actual.firmware.to_string(), settings.firmware.to_string());
    compare("tpmEnabled", actual.tpm.to_string(), settings.tpm_enabled.to_string());

    let disk_names = |mut names: Vec<&str>| {
        names.sort_unstable();
        format!("[{}]", names.join(", "))
    };
    compare(
        "the set of disks",
        disk_names(actual.disks.iter().map(|disk| &*disk.name).collect()),
        disk_names(wanted.disks.iter().map(|disk| &*disk.name).collect()),
    );
    for disk in &wanted.disks {
        let Some(seen) = actual.disks.iter().find(|seen| seen.name == disk.name) else { continue };
        if let Some(gib) =
            seen.bytes.map(|bytes| bytes >> 30).filter(|gib| *gib < disk.size_gib.into())
        {
            compare(
                &format!("sizeGiB of disk {}", disk.name),
                gib.to_string(),
                disk.size_gib.to_string(),
            );
        }
        if let Some(storage) = &seen.storage {
            compare(
                &format!("the storage of disk {}", disk.name),
                format!("{storage:?}"),
                format!("{:?}", disk.storage),
            );
        }
    }

    compare(
        "the number of interfaces",
        actual.nics.len().to_string(),
        wanted.nics.len().to_string(),
    );
    let mtu = |mtu: Option<u32>| mtu.map_or("unset".into(), |mtu| mtu.to_string());
    for nic in &wanted.nics {
        let name = &nic.name;
        let Some(seen) =
            actual.nics.iter().find(|seen| Some(&seen.mac_address) == nic.mac_address.as_ref())
        else {
            compare(&format!("interface {name}"), "absent".into(), "present".into());
            continue;
        };
        compare(
            &format!("the network of interface {name}"),
            format!("{:?}", seen.network),
            format!("{:?}", nic.network),
        );
        compare(&format!("mtu of interface {name}"), mtu(seen.mtu), mtu(nic.mtu));
    }
    found.extend(actual.other_differences.iter().cloned());
    found
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::fixtures::blueprint;
    use crate::{ObservedDisk, ObservedNic};

    #[test]
    fn a_larger_disk_is_accepted_and_anything_else_is_named() {
        let mut wanted = blueprint();
        let nic = |mac: &str| ObservedNic {
            mac_address: mac.into(),
            network: wanted.nics[0].network.clone(),
            mtu: None,
        };
        let actual = Hardware {
            cpus: 1,
            memory_mib: 128,
            disks: vec![ObservedDisk { name: "os".into(), bytes: Some(3 << 30), storage: None }],
            nics: vec![nic("back"), nic("front")],
            ..Hardware::default()
        };
        assert_eq!(between(&wanted, &actual), [""; 0]);

        (wanted.cpus, wanted.disks[0].size_gib, wanted.nics[1].mtu) = (2, 4, Some(1400));
        let expected = [
            "cpus is 1, not 2",
            "sizeGiB of disk os is 3, not 4",
            "mtu of interface back is unset, not 1400",
        ];
        assert_eq!(between(&wanted, &actual), expected);
    }
}

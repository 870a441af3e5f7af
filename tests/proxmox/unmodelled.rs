//! Whatever banlieue does not model survives its edits and migrations.

use std::collections::BTreeSet;

use anyhow::Result;
use banlieue_lab::kubectl::text;
use serde_json::{Value, json};

use super::{LocalStorage, Proxmox};
use crate::conformance::volumes::volume;
use crate::rig::{Rig, merged};

/// Each option of each setting, as `KEY OPTION`. The notes have the mark, which does change.
fn options(config: &Value) -> BTreeSet<String> {
    let settings = config.as_object().into_iter().flatten();
    let compared = settings.filter(|(key, _)| !["description", "digest"].contains(&key.as_str()));
    let parts = compared.flat_map(|(key, value)| {
        let value = value.as_str().map_or_else(|| value.to_string(), String::from);
        Vec::from_iter(value.split(',').map(|part| format!("{key} {part}")))
    });
    parts.collect()
}

/// Makes a change, and checks that each difference in the config begins as one of `expected` does.
fn assert_changes_only(
    rig: &Rig<Proxmox<LocalStorage>>,
    expected: &[&str],
    change: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let before = options(&rig.guest("db")?.config);
    change()?;
    let config = rig.guest("db")?.config;
    let after = options(&config);
    let differences: Vec<_> = before.symmetric_difference(&after).collect();
    let is_expected = |line: &&String| expected.iter().any(|start| line.starts_with(start));
    assert!(!differences.is_empty() && differences.iter().all(is_expected), "{differences:?}");
    assert!(text(&config["description"]).starts_with("Ask the DBA first."), "{config}");
    Ok(())
}

#[test]
fn each_edit_changes_only_what_was_asked_for_and_the_boot_disk_stays() -> Result<()> {
    let rig = Rig::<Proxmox<LocalStorage>>::new("unmodelled")?;
    let settings = [
        ("description", "Ask the DBA first."),
        ("virtio0", "local-lvm:1,backup=0,replicate=0,detect_zeroes=0,werror=stop,mbps_max=50"),
        ("net0", "virtio=BC:24:11:00:00:07,bridge=vmbr0,queues=2,rate=12,link_down=1"),
        ("memory", "256"),
        ("sockets", "1"),
        ("cores", "1"),
        ("cpu", "kvm64,flags=+aes,hidden=1"),
        ("cpulimit", "1"),
        ("hotplug", "disk,network,cpu"),
        ("scsihw", "virtio-scsi-pci"),
        ("machine", "q35"),
        ("vga", "serial0"),
        ("serial0", "socket"),
        ("watchdog", "model=i6300esb,action=reset"),
        ("startup", "order=3"),
        ("args", "-no-hpet"),
    ];
    let vm = rig.hypervisor.scope.make(&format!("old.{}", rig.name), &settings)?;
    let guest = rig.hypervisor.scope.guest(&vm)?;
    rig.set_by_hand(&guest, &[("delete", "boot")])?;
    rig.create(&merged(
        rig.adopting("db", &vm.id),
        json!({"spec": {"desiredPowerState": "PoweredOff", "updatePolicy": {"class": "Follow"}}}),
    ))?;
    let edit = |spec: Value| rig.edit(spec).and_then(|()| rig.await_pending(&[]).map(drop));
    let await_setting = |key: &str, part: &str| {
        let path = format!("{}/config", guest.path());
        rig.simulator()?.await_that(|simulator| {
            simulator.as_root("GET", &path, &[]).is_ok_and(|it| it[key].to_string().contains(part))
        })
    };

    assert_changes_only(&rig, &["cores", "memory"], || {
        edit(json!({"hardwareOverride": {"cpus": 2, "memoryMiB": 512}}))
    })?;
    assert_changes_only(&rig, &["virtio0 size=", "tags"], || {
        let disks = json!([{"name": "os", "sizeGiB": 3}]);
        edit(json!({"hardwareOverride": {"diskOverrides": disks}, "tags": ["db"]}))
    })?;
    // A SCSI disk comes before a VirtIO disk in the order that the firmware tries.
    let class = rig.class(json!({
        "hardware": {"disks": [
            {"name": "os", "sizeGiB": 1, "storageClass": "standard", "performance": {"readIOPS": 100}},
            {"name": "logs", "sizeGiB": 1, "storageClass": "standard", "bus": "scsi"},
        ]},
        "network": {"interfaces": [{"name": "lan", "networkClass": "lan", "ipam": {}, "mtu": 1400}]},
    }));
    assert_changes_only(&rig, &["virtio0 iops_rd=", "net0 mtu=", "scsi0 ", "bootdisk"], || {
        rig.kubectl.apply(&class)?;
        [("scsi0", "logs"), ("net0", "mtu"), ("virtio0", "iops_rd")]
            .iter()
            .try_for_each(|(key, part)| await_setting(key, part))
    })?;
    assert_eq!(rig.guest("db")?.config["bootdisk"], "virtio0");
    assert_changes_only(&rig, &["virtio1 ", "protection"], || {
        rig.kubectl.apply(&volume("data", 2))?;
        rig.set_volumes("db", &["data"])?;
        rig.await_holder(Some("db")).map(drop)
    })
}

#[test]
fn a_migration_keeps_the_boot_order_and_the_options_of_the_cd_drive() -> Result<()> {
    let rig = Rig::<Proxmox<LocalStorage>>::new("unmodelled-cd")?;
    let stopped = json!({"spec": {"desiredPowerState": "PoweredOff"}});
    rig.create(&merged(rig.vm_on("db", "pve1"), stopped.clone()))?;
    let guest = rig.guest("db")?;
    let cd = format!("{},backup=0", text(&guest.config["scsi30"]));
    rig.set_by_hand(&guest, &[("scsi30", &cd), ("args", "-no-hpet")])?;
    rig.set_by_hand(&guest, &[("boot", "order=scsi0;net0")])?;
    let before = options(&rig.guest("db")?.config);
    rig.kubectl.apply(&merged(rig.vm_on("db", "pve2"), stopped))?;
    rig.kubectl
        .await_that("vm/db", |vm| vm["status"]["scheduled"]["failureDomain"] == "host-pve2")?;
    let after = rig.guest("db")?;
    assert_eq!((&*after.node, options(&after.config)), ("pve2", before));
    rig.delete_last("db")
}

//! What a VM is created with, read back from its config and its CD.

use std::fs;

use anyhow::{Context, Result};
use banlieue_lab::kubectl::text;
use banlieue_lab::process::shell;
use banlieue_lab::pve::Guest as Behaviour;
use banlieue_lab::state;
use serde_json::{Value, json};

use super::{LocalStorage, Proxmox, Setting, SharedStorage, number};
use crate::conformance::Hypervisor;
use crate::facts::{assert_contains, assert_mentions, mentions};
use crate::rig::{Rig, config_map, merged, object};

#[track_caller]
fn assert_settings(config: &Value, expected: &[(&str, &str)]) {
    for (key, parts) in expected {
        let value = config[key].as_str().map_or_else(|| config[key].to_string(), String::from);
        for part in parts.split(' ') {
            let is_wanted = !part.starts_with('!');
            let part = part.trim_start_matches('!');
            assert_eq!(value.contains(part), is_wanted, "{part} in {key}: {value}");
        }
    }
}

/// The label of the CD in `slot`, and then one of its files.
fn read_cd<S: Setting>(rig: &Rig<Proxmox<S>>, vm: &str, slot: &str, file: &str) -> Result<String> {
    let guest = rig.guest(vm)?;
    let path = state(format!("{}-{vm}.iso", rig.name))?;
    let volume: String = text(&guest.config[slot]).split(',').take(1).collect();
    fs::write(&path, rig.simulator()?.file(&guest.node, &volume).context("no such CD")?)?;
    let path = path.display();
    shell(&format!(
        "blkid -p -o value -s LABEL {path}; rm -rf {path}.d
         xorriso -osirrox on -read_fs norock -indev {path} -extract / {path}.d 2>/dev/null; cat {path}.d/{file}"
    ))
}

#[test]
fn everything_in_the_class_and_the_provider_reaches_the_vm() -> Result<()> {
    let rig = Rig::<Proxmox<SharedStorage>>::new("hardware")?;
    let class = |name, target| json!({"name": name, "target": target});
    let features = ["efiSecureBoot", "vtpm", "hotAddCPU", "hotAddMemory", "nestedVirtualization"];
    let capabilities = json!({
        "features": features,
        "storageClasses": [class("standard", json!({"selector": "shared"})), class("thick", json!({"selector": "type == 'lvm'"}))],
        "networkClasses": [class("lan", json!({"bridge": "vmbr1", "vlan": "7", "firewall": "true"})), class("sdn", json!({"bridge": "vnet1"}))],
    });
    let limits =
        json!({"cache": "none", "aio": "native", "ssd": false, "readIOPS": 500, "writeMiBps": 20});
    let hardware = json!({"cpus": 3, "sockets": 2, "maxCPUs": 8, "memoryMiB": 2048, "disks": [
        {"name": "os", "sizeGiB": 10, "storageClass": "standard"},
        {"name": "data", "sizeGiB": 5, "storageClass": "standard", "performance": limits},
        {"name": "log", "sizeGiB": 2, "storageClass": "thick", "bus": "virtio"},
    ]});
    let interfaces = json!([
        {"name": "front", "networkClass": "lan", "ipam": {}, "mtu": 9000, "trunks": [10, 20]},
        {"name": "back", "networkClass": "sdn", "ipam": {}, "model": "e1000"},
    ]);
    rig.kubectl.apply(&json!([
        rig.provider(json!({"capabilities": capabilities, "proxmox": {"pool": "apps", "startOnBoot": true}})),
        rig.class(json!({"firmware": "efi-secure", "tpmEnabled": true, "features": features, "hardware": hardware, "network": {"interfaces": interfaces}})),
        rig.image(json!({"template": {"installMode": "deferred"}, "readySignal": "Agent"})),
        config_map("boot", json!({"user-data": "#cloud-config\nnote: é;a=b&${IP}"})),
    ]))?;
    let mut vm = rig.vm_on("db", "pve2");
    vm["spec"]["tags"] = json!(["Web", "db"]);
    vm["spec"]["userData"] = json!({"configMapRef": {"name": "boot"}});
    vm["spec"]["networkOverrides"] =
        json!([{"name": "back", "static": {"address": "192.0.2.9", "prefix": 24}}]);
    rig.create(&vm)?;

    let guest = rig.guest("db")?;
    assert_settings(
        &guest.config,
        &[
            ("sockets", "2"),
            ("cores", "4"),
            ("vcpus", "3"),
            ("cpu", "host"),
            ("numa", "1"),
            ("memory", "2048"),
            ("balloon", "0"),
            ("hotplug", "cpu memory"),
            ("bios", "ovmf"),
            ("onboot", "1"),
            ("protection", "0"),
            ("tags", "db;web !template"),
            ("scsi0", "ceph:base-9000 size=10G discard=on ssd=1 iothread=1 serial=os"),
            ("scsi1", "size=5G cache=none aio=native !ssd iops_rd=500 mbps_wr=20 serial=data"),
            ("virtio0", "thick: size=2G !discard !ssd"),
            ("efidisk0", "efitype=4m pre-enrolled-keys=1"),
            ("tpmstate0", "version=v2.0"),
            ("net0", "virtio=52: bridge=vmbr1 tag=7 firewall=1 mtu=9000 trunks=10;20"),
            ("net1", "e1000=52: bridge=vnet1"),
            ("scsi30", "nfs:iso/banlieue-"),
            ("ide2", "null"),
            ("unused0", "null"),
            ("boot", "order=scsi0 !;"),
        ],
    );
    let rows = rig.hypervisor.scope.api.list("/cluster/resources?type=vm")?;
    let row = rows.iter().find(|row| number(&row["vmid"]) == guest.vmid).context("not listed")?;
    assert_eq!((&row["node"], &row["pool"]), (&json!("pve2"), &json!("apps")));
    assert_eq!(
        read_cd(&rig, "db", "scsi30", "user-data")?,
        "CIDATA\n#cloud-config\nnote: é;a=b&192.0.2.9"
    );
    let mac = text(&guest.config["net1"]).to_lowercase()["e1000=".len()..][..17].to_owned();
    assert_contains(read_cd(&rig, "db", "scsi30", "network-config")?, &mac);

    rig.kubectl.await_condition("vm/db", "GuestReady", "True")?;
    let addresses = rig.kubectl.run("get vm/db -o jsonpath={.status.addresses[*].address}")?;
    assert_eq!(
        addresses,
        [0, 1]
            .map(|nic| format!("10.{nic}.{}.{}", guest.vmid / 250, guest.vmid % 250 + 1))
            .join(" ")
    );
    rig.kubectl.await_condition("vm/db", "Synced", "True")?;
    rig.hypervisor.call("PUT", &rig.seen("db")?, "/config", &[("tags", "other")])?;
    rig.kubectl.await_that("events", |event| {
        event["reason"] == "Changed"
            && mentions(text(&event["message"]), &["tags", "other", "db,web"])
    })?;
    assert_eq!(rig.guest("db")?.config["tags"], "db;web");
    rig.delete_last("db")
}

#[test]
fn answer_files_and_ignition_go_on_a_cd_too() -> Result<()> {
    let rig = Rig::<Proxmox<LocalStorage>>::new("agents")?;
    let cases = [
        ("windows", "sysprep", "<unattend/>", "ide0", "Autounattend.xml", "SYSPREP"),
        ("linux", "ignition", r#"{"ignition":{}}"#, "scsi30", "user-data", "cidata"),
    ];
    for (family, agent, data, slot, file, label) in cases {
        rig.kubectl.apply(&json!([
            rig.image(json!({"osFamily": family, "guestAgent": agent})),
            config_map("boot", json!({"user-data": data}))
        ]))?;
        let spec = json!({"spec": {"userData": {"configMapRef": {"name": "boot"}}}});
        rig.create(&merged(rig.vm_on(agent, "pve1"), spec))?;
        assert_eq!(read_cd(&rig, agent, slot, file)?, format!("{label}\n{data}"));
        if agent == "ignition" {
            let id = format!("proxmox://host/{}", rig.guest(agent)?.vmid);
            assert!(read_cd(&rig, agent, slot, "meta-data")?.contains(&id));
        }
        assert_settings(
            &rig.guest(agent)?.config,
            &[(slot, "local:iso/"), ("cpu", "x86-64-v2-AES")],
        );
        rig.delete_last(agent)?;
    }
    Ok(())
}

#[test]
fn a_machine_written_by_hand_is_linked_or_copied_as_its_storage_allows() -> Result<()> {
    let rig = Rig::<Proxmox<SharedStorage>>::new("modes")?;
    let machine = |name, storage| {
        let nic = json!({"name": "lan", "bridge": "vmbr0", "ipam": {}});
        let spec = json!({
            "providerRef": {"name": "host"}, "node": "pve3", "templateVmid": 9000, "storage": storage,
            "cores": 1, "memoryMiB": 64, "osDiskSizeGiB": 2, "nics": [nic],
        });
        object("ProxmoxMachine", name, spec)
    };
    let set_mode = |mode| -> Result<()> {
        rig.kubectl.apply(
            &rig.provider(json!({"proxmox": {"cloneMode": mode, "balloonFloorPercent": 50}})),
        )?;
        rig.kubectl.await_condition("provider/host", "Ready", "True").map(drop)
    };
    set_mode("linked")?;
    rig.kubectl.apply(&machine("other", "nfs"))?;
    assert_mentions(
        rig.kubectl.await_condition("pvem/other", "Ready", "ProvisionFailed")?,
        &["cloneMode", "auto"],
    );
    let cases = [
        ("auto", "other", "nfs", "!base-"),
        ("auto", "same", "ceph", "base-"),
        ("auto", "local", "thick", "!base-"),
        ("full", "full", "ceph", "!base-"),
    ];
    for (mode, name, storage, link) in cases {
        set_mode(mode)?;
        rig.kubectl.apply(&machine(name, storage))?;
        rig.kubectl.await_condition(&format!("pvem/{name}"), "Ready", "True")?;
        let guest = rig.guest(name)?;
        assert_eq!(guest.node, "pve3");
        assert_settings(
            &guest.config,
            &[
                ("scsi0", &format!("{storage}: {link} size=2G")),
                ("balloon", "32"),
                ("efidisk0", "keys=0"),
            ],
        );
    }
    rig.kubectl.delete("pvem --all")?;
    rig.assert_nothing_left()
}

#[test]
fn what_only_a_machine_can_say_reaches_the_vm() -> Result<()> {
    let rig = Rig::<Proxmox<SharedStorage>>::new("machine")?;
    let disk = json!({
        "name": "data", "sizeGiB": 1, "storageSelector": "type == 'nfs'",
        "discard": false, "iothread": false, "readMiBps": 30, "writeIOPS": 400,
    });
    let spec = json!({
        "providerRef": {"name": "host"}, "node": "pve1", "templateVmid": 9000, "storage": "ceph", "isoStorage": "local",
        "cores": 1, "cpuType": "EPYC", "memoryMiB": 2048, "memoryHotPlug": true, "osDiskSizeGiB": 2, "dataDisks": [disk],
        "osDisk": {"name": "root", "cache": "writeback"},
        "nics": [{"name": "lan", "bridge": "vmbr0", "ipam": {}}],
    });
    rig.kubectl.apply(&object("ProxmoxMachine", "db", spec))?;
    rig.kubectl.await_condition("pvem/db", "Ready", "True")?;
    assert_settings(
        &rig.guest("db")?.config,
        &[
            ("cpu", "EPYC"),
            ("hotplug", "memory"),
            ("scsi0", "serial=root cache=writeback"),
            ("scsi1", "nfs: .qcow2 !discard=on !iothread=1 mbps_rd=30 iops_wr=400"),
            ("scsi30", "local:iso/"),
        ],
    );
    rig.kubectl.delete("pvem/db")?;

    rig.kubectl.apply(&rig.class(json!({"hardware": {"cpuModel": "Skylake-Server"}})))?;
    rig.create(&rig.stopped_vm("classed"))?;
    assert_settings(&rig.guest("classed")?.config, &[("cpu", "Skylake-Server")]);
    rig.delete_last("classed")
}

#[test]
fn an_address_that_another_guest_has_is_refused_until_it_is_free() -> Result<()> {
    let rig = Rig::<Proxmox<LocalStorage>>::new("addresses")?;
    let vm = |name, address| {
        rig.vm(name, json!({"networkOverrides": [{"name": "lan", "static": {"address": address, "prefix": 24}}]}))
    };
    let foreign_vm = rig.hypervisor.scope.make("stranger", &[("ipconfig0", "ip=192.0.2.1/24")])?;
    rig.simulator()?.add_container(
        200,
        "pve2",
        &[("net0", "name=eth0,bridge=vmbr0,ip=192.0.2.2/24")],
    );
    rig.create(&vm("first", "192.0.2.3"))?;
    rig.kubectl.apply(&vm("c", "192.0.2.3"))?;
    assert_mentions(rig.await_ready("c", "DuplicateAddress")?, &["first", "192.0.2.3"]);
    for (name, address, holder) in [("a", "192.0.2.1", &*foreign_vm.id), ("b", "192.0.2.2", "200")]
    {
        rig.kubectl.apply(&vm(name, address))?;
        assert_mentions(rig.await_ready(name, "DuplicateAddress")?, &[address, holder]);
    }
    assert_eq!(rig.hypervisor.vms()?.len(), 1);
    rig.hypervisor.call("PUT", &foreign_vm, "/config", &[("ipconfig0", "ip=dhcp")])?;
    rig.await_ready("a", "True")?;
    rig.kubectl.delete("vm --all")?;
    rig.assert_nothing_left()
}

#[test]
fn a_deaf_guest_loses_its_power_and_a_stalled_one_is_resumed() -> Result<()> {
    let rig = Rig::<Proxmox<SharedStorage>>::new("deaf")?;
    rig.kubectl.apply(&rig.provider(json!({"shutdownTimeoutSeconds": 1})))?;
    let simulator = rig.simulator()?;
    let vm = rig.create(&rig.vm("db", json!({})))?;
    simulator.set_guest(
        vm.id.parse()?,
        Behaviour { agent: false, heeds_shutdown: false, ..Behaviour::default() },
    );
    simulator.set_qmp_status(vm.id.parse()?, "io-error");
    simulator.await_that(|simulator| {
        simulator.tasks().iter().any(|task| task.kind == "qmresume" && task.ended.is_some())
    })?;
    assert_eq!(rig.seen("db")?.power, "PoweredOn");

    // The shutdown task then still holds the VM's lock when the time is up.
    simulator.set_second(std::time::Duration::from_secs(10));
    rig.set_power("db", "PoweredOff")?;
    assert_eq!(
        (rig.seen("db")?.power, rig.count_tasks("qmshutdown")?, rig.count_tasks("qmstop")?),
        ("PoweredOff", 1, 1)
    );
    rig.delete_last("db")
}

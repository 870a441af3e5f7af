//! The CPU model and the disks' options, as QEMU has them.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use banlieue_lab::process::shell;
use serde_json::{Value, json};

use super::Libvirt;
use crate::conformance::{Hypervisor, SeenVm};
use crate::facts::assert_contains;
use crate::rig::{PROVIDER, Rig};

impl Rig<Libvirt> {
    fn qemu_arguments(&self, vm: &SeenVm) -> Result<String> {
        shell(&format!("pgrep -af 'name guest=[{}]{},'", &vm.name[..1], &vm.name[1..]))
    }

    fn use_class(&self, name: &str, cpu_model: &str, performance: [Value; 2]) -> Result<()> {
        let [os, data] = performance;
        let disks = json!([
            {"name": "os", "sizeGiB": 1, "storageClass": "standard", "performance": os},
            {"name": "data", "sizeGiB": 1, "storageClass": "standard", "bus": "scsi", "performance": data},
        ]);
        let mut class = self.class(json!({"hardware": {"cpuModel": cpu_model, "disks": disks}}));
        class["metadata"]["name"] = json!(format!("{}{name}", self.name));
        self.kubectl.apply(&class)
    }
}

#[test]
fn the_cpu_model_and_each_disk_option_take_effect_and_can_be_changed() -> Result<()> {
    let rig = Rig::<Libvirt>::without_boots("tuned")?;
    rig.kubectl.apply(&rig.provider(json!({"shutdownTimeoutSeconds": 0})))?;
    let os = json!({"iothread": true, "aio": "native", "readIOPS": 500, "writeMiBps": 20});
    let data = json!({"ssd": true, "cache": "writeback", "discard": false});
    rig.use_class("", "x86-64-v2", [os, data])?;
    let vm = rig.create(&rig.vm("db", json!({})))?;
    rig.kubectl.await_condition("vm/db", "Synced", "True")?;
    let arguments = rig.qemu_arguments(&vm)?;
    for expected in [
        "-cpu qemu64,",
        "sse4.2=on",
        r#""iothread":"iothread1""#,
        r#""aio":"native""#,
        r#""direct":true"#,
        r#""direct":false"#,
        r#""rotation_rate":1"#,
        r#""discard":"ignore""#,
        "virtio-balloon",
    ] {
        assert_contains(&arguments, expected);
    }
    let limits = || {
        let all = rig.hypervisor.virsh(&format!("blkdeviotune {} vda", vm.id))?.replace(' ', "");
        let limit = |name| {
            all.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default().to_owned()
        };
        anyhow::Ok(["read_iops_sec:", "write_iops_sec:", "write_bytes_sec:"].map(limit))
    };
    assert_eq!(limits()?, ["500", "0", "20971520"]);

    // A limit that the class never had is the administrator's.
    rig.hypervisor.virsh(&format!(
        "blkdeviotune {} vda --read-iops-sec 500 --write-iops-sec 77 --live --config",
        vm.id
    ))?;
    let os = json!({"iothread": true, "aio": "native", "readIOPS": 900});
    rig.use_class("-2", "Nehalem", [os, json!({"ssd": false, "cache": "directsync"})])?;
    rig.edit(json!({"classRef": {"name": format!("{}-2", rig.name)}}))?;
    rig.kubectl.await_that("vm/db", |vm| {
        let pending = vm["status"]["pendingChanges"].to_string();
        pending.contains("cpuModel") && !pending.contains("iops") && !pending.contains("mbps")
    })?;
    assert_eq!(limits()?, ["900", "77", "0"]);
    let os = json!({"iothread": false, "readIOPS": 900});
    rig.use_class("-3", "Nehalem", [os, json!({"ssd": false, "cache": "directsync"})])?;
    rig.edit(json!({"classRef": {"name": format!("{}-3", rig.name)}}))?;
    rig.kubectl.await_that("vm/db", |vm| {
        vm["status"]["pendingChanges"].to_string().contains("iothread")
    })?;
    rig.kubectl.run("annotate vm/db banlieue.io/restart=1")?;
    rig.kubectl.await_that("vm/db", |vm| vm["status"]["restarted"] == "1")?;
    rig.kubectl.await_condition("vm/db", "Synced", "True")?;
    let arguments = rig.qemu_arguments(&vm)?;
    assert_contains(&arguments, "-cpu Nehalem");
    let gone = [r#""iothread":"iothread1""#, r#""direct":false"#, "rotation_rate"];
    assert_eq!(gone.iter().find(|old| arguments.contains(**old)), None);
    assert_eq!(limits()?, ["900", "77", "0"]);
    rig.delete_last("db")
}

#[test]
fn a_providers_machine_type_and_cpu_are_the_defaults_for_its_vms() -> Result<()> {
    let rig = Rig::<Libvirt>::without_boots("baseline")?;
    let provider = format!("provider/{PROVIDER}");
    rig.kubectl.apply(&rig.provider(json!({"libvirt": {"machineType": "pc-q35-99.0"}})))?;
    assert_contains(
        rig.kubectl.await_condition(&provider, "Ready", "CapabilitiesIncomplete")?,
        "pc-q35-99.0",
    );
    let settings = json!({"machineType": "pc-q35-6.2", "cpuModel": "Nehalem", "cpuFeatures": ["+aes", "-popcnt"]});
    rig.kubectl.apply(&rig.provider(json!({"libvirt": settings})))?;
    rig.kubectl.await_condition(&provider, "Ready", "True")?;
    let arguments = rig.qemu_arguments(&rig.create(&rig.vm("db", json!({})))?)?;
    for expected in
        ["-machine pc-q35-6.2,", "-cpu Nehalem,", "aes=on", "popcnt=off", r#""direct":true"#]
    {
        assert_contains(&arguments, expected);
    }
    rig.delete_last("db")
}

#[test]
fn disks_take_their_pools_owner_and_use_the_hosts_cache_where_they_must() -> Result<()> {
    let rig = Rig::<Libvirt>::without_boots("pool-owner")?;
    let libvirt = &rig.hypervisor;
    let folder = libvirt.folder(&rig.name)?.display().to_string();
    // Files in a ramfs cannot be opened with O_DIRECT.
    let cached = banlieue_lab::state("no-direct-io")?.display().to_string();
    shell(&format!(
        "chown 64055:64056 {folder}; mkdir {cached}; mount -t ramfs -o mode=755 images {cached}; cp {folder}/tiny.qcow2 {cached}/base.qcow2"
    ))?;
    libvirt.virsh(&format!("pool-create-as no-direct-io dir --target {cached}"))?;
    rig.kubectl.apply(&rig.image_of(&format!("{cached}/base.qcow2"), json!({})))?;
    rig.kubectl.await_that(&format!("vmi/{}", rig.name), |image| {
        image["status"].to_string().contains("base.qcow2")
    })?;
    let vm = rig.create(&rig.stopped_vm("db"))?;
    for file in libvirt.files()? {
        let found = fs::metadata(file.split(' ').next().context("no path")?)?;
        assert_eq!(
            (found.uid(), found.gid(), found.mode() & 0o777),
            (64055, 64056, 0o600),
            "{file}"
        );
    }
    assert_contains(libvirt.xml(&vm)?, "cache='none'");
    rig.set_power("db", "PoweredOn")?;
    libvirt.await_running(&vm)?;
    assert!(!libvirt.xml(&vm)?.contains("cache="));
    rig.delete_last("db")
}

//! Backups of vSphere's VMs to a real S3 server. qemu-img writes what is exported, and checks what is imported.

use anyhow::{Context, Result, ensure};
use banlieue_lab::kubectl::text;
use banlieue_lab::process::{poll, shell};
use banlieue_lab::s3::S3;
use banlieue_lab::state;
use serde_json::json;

use super::VSphere;
use crate::cli::guest::User;
use crate::conformance::volumes::{volume, with_data};
use crate::conformance::{Hypervisor, SeenVm};
use crate::rig::{Rig, merged};

/// Of the template's disk.
const CONTROLLER: &str = "VirtualLsiLogicController";

impl<const LIVE: bool> VSphere<LIVE> {
    pub fn scratch(&self) -> Result<String> {
        let folder = state(format!("exports/{}", self.scope.namespace))?.display().to_string();
        shell(&format!("mkdir -p {folder}")).map(|_| folder)
    }

    /// Gives the files that the VM's disks are from now on. They differ in one block for each `version`.
    pub fn offer_disks(&self, vm: &SeenVm, version: u8) -> Result<Vec<String>> {
        let folder = self.scratch()?;
        let offer = |(unit, gib): (usize, u64)| {
            let file = format!("{folder}/{unit}-{version}.qcow2");
            shell(&format!(
                "cd {folder}; [ -e noise ] || head -c 3M /dev/urandom >noise; qemu-img create -q -f qcow2 {file} {gib}G
                 qemu-io -c 'write -s noise 33M 3M' -c 'write -P {version}{unit} 700M 512' -c 'write -P 7 {end} 4k' {file}",
                end = (gib << 30) - 4096
            ))?;
            self.offer_file(unit, &file).map(|()| file)
        };
        self.hardware(vm)?.disks_gib.into_iter().enumerate().map(offer).collect()
    }

    pub fn offer_file(&self, unit: usize, file: &str) -> Result<()> {
        let path = format!("{}/stream.vmdk", self.scratch()?);
        shell(&format!("qemu-img convert -O vmdk -o subformat=streamOptimized {file} {path}"))?;
        // qemu-img writes no end marker.
        let mut stream = std::fs::read(path)?;
        stream.resize(stream.len().next_multiple_of(512) + 512, 0);
        self.offer_stream(unit, stream);
        Ok(())
    }

    pub fn offer_stream(&self, unit: usize, stream: Vec<u8>) {
        self.front.offer_for_export(&format!("{CONTROLLER}0:{unit}"), stream);
    }

    /// Has the disk that was imported last exported under this key.
    pub fn offer_last_import(&self, key: &str) -> Result<()> {
        let last =
            self.front.uploads().into_iter().rfind(|(target, _)| target.starts_with("/nfc/"));
        self.front.offer_for_export(key, last.context("nothing was imported")?.1);
        Ok(())
    }

    /// The BIOS UUID as a guest reads it on such hardware, with the first three fields reversed.
    pub fn guest_uuid(&self, vm: &SeenVm) -> Result<String> {
        ensure!(&*text(&self.property(vm, "config.version")?) >= "vmx-13");
        let uuid = text(&self.property(vm, "config.uuid")?);
        let reversed = |field: &str| {
            String::from_iter((0..field.len()).step_by(2).rev().map(|at| &field[at..at + 2]))
        };
        let fields = Vec::from_iter(uuid[..18].split('-').map(reversed));
        Ok(fields.join("-") + &uuid[18..])
    }

    pub fn calls_of(&self, method: &str) -> usize {
        self.front.count(method)
    }

    /// The last disks that were imported must be these.
    pub fn assert_imported(&self, files: &[String]) -> Result<()> {
        let mut uploads = self.front.uploads();
        uploads.retain(|(target, _)| target.starts_with("/nfc/"));
        ensure!(uploads.len() >= files.len());
        for ((_, stream), file) in uploads.iter().rev().zip(files.iter().rev()) {
            let path = format!("{}/imported.vmdk", self.scratch()?);
            std::fs::write(&path, stream)?;
            shell(&format!("qemu-img compare -F vmdk {file} {path}"))?;
        }
        Ok(())
    }
}

fn with_store(rig: &Rig<VSphere>) -> Result<S3> {
    let s3 = S3::start(state(format!("s3/{}", rig.name))?)?;
    rig.kubectl.apply(&s3.manifests()?)?;
    Ok(s3)
}

#[test]
fn a_backup_is_restored_and_exported_byte_for_byte() -> Result<()> {
    let rig = Rig::<VSphere>::new("backup")?;
    let (s3, vsphere) = (with_store(&rig)?, &rig.hypervisor);
    rig.kubectl.apply(&json!([volume("data", 2), rig.class(json!({"firmware": "efi"}))]))?;
    let original = rig.create(&rig.vm("db", with_data()))?;
    rig.kubectl.await_condition("vmvolume/data", "Attached", "True")?;
    vsphere.front.offer_for_export("nvram", b"boot entries".into());
    let early = vsphere.offer_disks(&original, 1)?;
    rig.banlieue("backup db --name first --wait", 0)?;
    let late = vsphere.offer_disks(&original, 2)?;
    rig.banlieue("backup db --name second --wait", 0)?;
    let second = rig.kubectl.get("vmbackup/second")?["status"].take();
    assert!(
        second["incremental"] == true && second["storedBytes"].as_u64() < Some(1 << 20),
        "{second}"
    );

    rig.expose_provider()?;
    let folder = vsphere.scratch()?;
    User(rig.editor()?).run(&format!("export db --to {folder}/out"), 0)?;
    shell(&format!("qemu-img compare {} {folder}/out/volume.data.qcow2", late[1]))?;
    rig.kubectl.delete("vm/db vmvolume/data")?;

    for (backup, files) in [("first", early), ("second", late)] {
        rig.banlieue(&format!("restore {backup} --to db --wait"), 0)?;
        rig.kubectl.await_condition("vm/db", "Synced", "True")?;
        vsphere.assert_imported(&files)?;
        let restored = rig.seen("db")?;
        assert_eq!(vsphere.vms()?, std::slice::from_ref(&restored));
        assert_eq!(vsphere.hardware(&restored)?.disks_gib[1], 2);
        let controllers = vsphere.govc_on(&restored, "device.ls -vm @")?;
        assert!(
            controllers.contains(CONTROLLER) && !controllers.contains("ParaVirtual"),
            "{controllers}"
        );
        let nvram = vsphere
            .front
            .uploads()
            .into_iter()
            .rfind(|it| it.0.contains(".nvram"))
            .context("no nvram")?;
        assert!(
            nvram.1 == b"boot entries"
                && nvram.0.contains(&vsphere.extra_config(&restored, "nvram")?)
        );
        rig.kubectl.delete("vm/db vmvolume/data")?;
    }
    rig.kubectl.delete("vmbackup/first vmbackup/second")?;
    assert_eq!((s3.objects()?.len(), vsphere.front.open_leases()), (0, 0));
    rig.assert_nothing_left()
}

#[test]
fn a_stream_that_is_cut_short_makes_no_backup_and_a_damaged_backup_no_vm() -> Result<()> {
    let rig = Rig::<VSphere>::new("backup-faults")?;
    let (s3, vsphere) = (with_store(&rig)?, &rig.hypervisor);
    let original = rig.create(&rig.stopped_vm("db"))?;
    vsphere.offer_disks(&original, 1)?;
    let stream = std::fs::read(format!("{}/stream.vmdk", vsphere.scratch()?))?;
    vsphere.front.offer_for_export(&format!("{CONTROLLER}0:0"), stream[..2 << 20].into());
    rig.banlieue("backup db --name nightly", 0)?;
    rig.await_report("vmbackup/nightly", &["ends before the disk does"])?;
    vsphere.offer_disks(&original, 1)?;
    let id = rig.kubectl.await_that("vmbackup/nightly", |it| it["status"]["completedAt"].is_string())?["status"]["backendName"].take();
    let id = id.as_str().context("no id")?;
    assert!(s3.objects()?.iter().all(|object| object.contains(id)));

    // The step after the import fails once, and the disks are not copied again for that.
    vsphere.front.fail_task("<numCoresPerSocket", "SystemError", "not now");
    let imports = vsphere.front.count("ImportVApp");
    rig.create(&rig.clone_of("copy", "backupRef", "nightly"))?;
    assert_eq!(vsphere.front.count("ImportVApp"), imports + 1);
    rig.kubectl.delete("vm/copy")?;

    let object =
        format!("store:backups/paris/{}/data/db/{id}/disk.os.qcow2.00000001.age", rig.name);
    s3.run(&format!("echo rot | rclone rcat {object}"))?;
    rig.kubectl.apply(&rig.clone_of("copy", "backupRef", "nightly"))?;
    rig.await_report("vm/copy", &["damaged"])?;
    rig.kubectl.delete("vm/copy")?;

    let provider = rig.provider(json!({"capabilities": {"features": ["vtpm"]}}));
    rig.kubectl.delete("vm/db")?;
    rig.kubectl
        .apply(&json!([rig.class(json!({"firmware": "efi", "tpmEnabled": true})), provider]))?;
    rig.create(&rig.stopped_vm("db"))?;
    rig.banlieue("backup db --name sealed", 0)?;
    rig.await_report("vmbackup/sealed", &["BackupFailed", "TPM"])?;
    poll(|| {
        ensure!(vsphere.front.open_leases() == 0);
        Ok(())
    })?;
    rig.delete_last("db")
}

#[test]
fn a_slow_export_renews_its_lease_and_an_unfilled_volume_leaves_no_staging_vm() -> Result<()> {
    let mut rig = Rig::<VSphere>::new("backup-slow")?;
    let (_s3, front) = (with_store(&rig)?, rig.hypervisor.front.clone());
    let original = rig.create(&rig.vm("db", json!({})))?;
    rig.hypervisor.offer_disks(&original, 1)?;
    front.hold_export_until_renewed();
    rig.banlieue("backup db --name nightly --wait", 0)?;
    assert!(front.count("HttpNfcLeaseProgress") > 0);

    let hold = front.hold_task("MoveVirtualDisk_Task");
    let spec = json!({"source": {"backupRef": {"name": "nightly"}, "disk": "os"}, "deletionPolicy": "Retain"});
    rig.kubectl.apply(&merged(volume("data", 20), json!({"spec": spec})))?;
    rig.edit(with_data())?;
    hold.reached()?;
    rig.provider_process = None;
    hold.fail("SystemError", "the host has rebooted");
    rig.kubectl.run("delete vm/db vmvolume/data --wait=false")?;
    rig.kubectl
        .await_that(&rig.machine("db"), |it| it["metadata"]["deletionTimestamp"].is_string())?;
    rig.start_provider()?;
    rig.kubectl.await_gone("vmvolume/data")?;
    rig.kubectl.delete("vmbackup/nightly")?;
    assert_eq!(front.violations(), [""; 0]);
    rig.assert_nothing_left()
}

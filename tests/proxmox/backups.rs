//! Backups through `vzdump`.

use anyhow::{Context, Result, ensure};
use banlieue_lab::kubectl::text;
use banlieue_lab::process::poll;
use serde_json::{Value, json};

use super::{Proxmox, SharedStorage};
use crate::conformance::volumes::{volume, with_data};
use crate::conformance::{Hypervisor, SeenVm};
use crate::facts::assert_contains;
use crate::rig::{Rig, merged, object};

type Shared = Rig<Proxmox<SharedStorage>>;

fn location(storage: &str) -> Value {
    let spec = json!({"proxmox": {"providerRef": {"name": "host"}, "storage": storage}});
    object("VMBackupLocation", "default", spec)
}

impl Shared {
    fn with_vault(name: &str) -> Result<Self> {
        let rig = Self::new(name)?;
        rig.simulator()?.add_storage("vault", "nfs", true, "backup", 1 << 40);
        rig.kubectl.apply(&location("vault"))?;
        rig.kubectl.await_condition("vmlocation/default", "Ready", "True").map(|_| rig)
    }

    fn archives(&self) -> Result<Vec<Value>> {
        self.hypervisor.scope.api.list("/nodes/pve1/storage/vault/content")
    }

    /// The OS disk's volume, and that of the VMVolume.
    fn volids_of(&self, vm: &str) -> Result<[String; 2]> {
        let config = self.hypervisor.call("GET", &self.seen(vm)?, "/config", &[])?;
        let with = |serial| {
            let drive = config
                .as_object()
                .into_iter()
                .flatten()
                .map(|it| text(it.1))
                .find(|it| it.contains(serial));
            drive.and_then(|it| it.split(',').next().map(String::from)).context("no such disk")
        };
        Ok([with("serial=os")?, with("size=2G")?])
    }

    fn read_disks(&self, vm: &str) -> Result<[String; 2]> {
        let simulator = self.simulator()?;
        Ok(self.volids_of(vm)?.map(|it| {
            String::from_utf8_lossy(&simulator.file("pve1", &it).unwrap_or_default()).into()
        }))
    }

    fn write_disks(&self, words: [&str; 2]) -> Result<()> {
        let simulator = self.simulator()?;
        self.volids_of("db")?
            .iter()
            .zip(words)
            .try_for_each(|(disk, word)| simulator.write_disk(disk, word))
    }
}

#[test]
fn backups_outlive_their_objects_and_each_is_restored_with_its_volume_and_its_tpm() -> Result<()> {
    let rig = Shared::with_vault("vzdump")?;
    let provider = rig.provider(json!({"capabilities": {"features": ["vtpm"]}}));
    rig.kubectl.apply(&json!([
        volume("data", 2),
        provider,
        rig.class(json!({"firmware": "efi", "tpmEnabled": true}))
    ]))?;
    let original = rig.create(&rig.vm("db", with_data()))?;
    rig.kubectl.await_condition("vmvolume/data", "Attached", "True")?;
    let (simulator, vmid) = (rig.simulator()?, rig.intent("db")?);
    let tpm_of = |vm| {
        let config = rig.hypervisor.call("GET", &rig.seen(vm)?, "/config", &[])?;
        anyhow::Ok(String::from_iter(text(&config["tpmstate0"]).split(',').take(1)))
    };
    simulator.write_disk(&tpm_of("db")?, "seal")?;
    let theirs = [("vmid", &*vmid), ("storage", "vault")];
    simulator.as_root("POST", &format!("/nodes/{}/vzdump", rig.guest("db")?.node), &theirs)?;
    rig.write_disks(["early", "rows"])?;
    rig.banlieue("backup db --name first --wait", 0)?;
    rig.write_disks(["late", "more"])?;
    simulator.fail_next_freeze("failed to freeze /data");
    rig.banlieue("backup db --name second --wait", 0)?;
    let status = |name| anyhow::Ok(rig.kubectl.get(&format!("vmbackup/{name}"))?["status"].take());
    let (first, second) = (status("first")?, status("second")?);
    assert_eq!([&first["consistency"], &second["consistency"]], ["Frozen", "Crash"]);
    assert_eq!(
        first["disks"][1],
        json!({"name": "volume/data", "sizeGiB": 2, "storageClass": "standard"})
    );
    assert_eq!(
        Vec::from_iter(rig.archives()?.iter().map(|it| it["protected"] == 1))
            .iter()
            .filter(|it| **it)
            .count(),
        2
    );
    assert_eq!((rig.archives()?.len(), rig.count_tasks("qmsnapshot")?), (3, 0));

    // A volume from a snapshot has the data of that moment.
    rig.take_snapshot("now")?;
    let source =
        json!({"spec": {"source": {"snapshotRef": {"name": "now"}, "disk": "volume/data"}}});
    rig.kubectl.apply(&merged(volume("twin", 2), source))?;
    rig.create(&rig.vm("reader", json!({"volumes": [{"name": "twin"}]})))?;
    rig.kubectl.await_condition("vmvolume/twin", "Attached", "True")?;
    assert_eq!(rig.read_disks("reader")?, ["", "more"]);
    rig.kubectl.delete("vm/reader vmvolume/twin")?;

    // Without their location, the objects go and the backups stay. The storage then tells what it has.
    rig.kubectl.delete("vmlocation/default")?;
    rig.kubectl.delete("vmbackup/first vmbackup/second")?;
    rig.kubectl.apply(&location("vault"))?;
    rig.kubectl.await_condition("vmbackup/first", "Ready", "True")?;
    rig.kubectl.await_condition("vmbackup/second", "Ready", "True")?;
    assert_eq!(status("first")?["takenAt"], first["takenAt"]);
    rig.banlieue("restore first --to old --wait", 0)?;
    let [before, after] = [&original, &rig.seen("old")?].map(|vm| rig.hypervisor.hardware(vm));
    assert_ne!(before?.nics[0].0, after?.nics[0].0);
    rig.kubectl.await_condition("vm/db", "Synced", "True")?;
    rig.kubectl.delete("vm/db vmvolume/data")?;
    rig.banlieue("restore second --to db --wait", 0)?;
    for (vm, words) in [("old", ["early", "rows"]), ("db", ["late", "more"])] {
        rig.kubectl.await_condition(&format!("vm/{vm}"), "Synced", "True")?;
        assert_eq!(rig.read_disks(vm)?, words);
        assert_eq!(simulator.file("pve1", &tpm_of(vm)?), Some(b"seal".into()));
        assert_eq!(rig.hypervisor.hardware(&rig.seen(vm)?)?.disks_gib.len(), 2);
    }
    rig.kubectl
        .delete("vm/old vm/db vmvolume/data vmvolume/old-data vmbackup/first vmbackup/second")?;
    assert_eq!(rig.archives()?.len(), 1);
    simulator.as_root(
        "DELETE",
        &format!("/nodes/pve1/storage/vault/content/{}", text(&rig.archives()?[0]["volid"])),
        &[],
    )?;
    rig.assert_nothing_left()
}

#[test]
fn a_backup_or_a_restore_that_is_interrupted_or_fails_happens_once_or_leaves_nothing() -> Result<()>
{
    let mut rig = Shared::with_vault("vzdump-faults")?;
    rig.kubectl.apply(&volume("data", 2))?;
    rig.create(&rig.vm("db", with_data()))?;
    rig.kubectl.await_condition("vmvolume/data", "Attached", "True")?;
    rig.write_disks(["system", "rows"])?;
    let restart = |rig: &mut Shared| {
        rig.provider_process = None;
        rig.start_provider()
    };

    let lock_stub = |rig: &Shared| {
        let task = rig.simulator()?.tasks().into_iter().rfind(|task| task.kind == "qmrestore");
        let vmid: u32 = task.context("no task")?.id.parse()?;
        rig.simulator()?.set_lock(vmid, Some("create"));
        anyhow::Ok(vmid)
    };

    let hold = rig.simulator()?.hold_next_task_midway("vzdump");
    rig.banlieue("backup db --name nightly", 0)?;
    rig.await_status("vmbackup/nightly", "256 of 1024 MiB")?;
    restart(&mut rig)?;
    drop(hold);
    rig.kubectl.await_condition("vmbackup/nightly", "Ready", "True")?;
    assert_eq!((rig.count_tasks("vzdump")?, rig.archives()?.len()), (1, 1));

    let hold = rig.simulator()?.hold_next_task_midway("vzdump");
    rig.banlieue("backup db --name unwanted", 0)?;
    rig.await_status("vmbackup/unwanted", "256 of")?;
    rig.kubectl.delete("vmbackup/unwanted")?;
    rig.simulator()?.await_that(|it| {
        it.tasks().iter().any(|task| task.exit.as_deref() == Some("interrupted by signal"))
    })?;
    drop(hold);
    rig.simulator()?.fail_next_task("vzdump", "No space left on device");
    assert_contains(rig.banlieue("backup db --name full --wait", 1)?.stderr, "No space left");
    assert_eq!(rig.archives()?.len(), 1);

    // A failed restore leaves a VM with no mark.
    let guests = |rig: &Shared| {
        anyhow::Ok(rig.hypervisor.scope.api.list("/cluster/resources?type=vm")?.len())
    };
    let before = guests(&rig)?;
    rig.simulator()?.fail_next_task("qmrestore", "wrong vma extent header checksum");
    let hold = rig.simulator()?.hold_next_task_midway("qmrestore");
    rig.kubectl.apply(&rig.clone_of("copy", "backupRef", "nightly"))?;
    rig.await_status("vm/copy", "256 of 1024 MiB")?;
    rig.kubectl.run("delete vm/copy --wait=false")?;
    let stub = lock_stub(&rig)?;
    restart(&mut rig)?;
    drop(hold);
    rig.await_status("vm/copy", &format!("qm unlock {stub}"))?;
    rig.simulator()?.set_lock(stub, None);
    rig.kubectl.await_gone("vm/copy")?;
    assert_eq!(guests(&rig)?, before);

    // The provider dies while a volume is filled.
    let hold = rig.simulator()?.hold_next_task_midway("qmrestore");
    let source =
        json!({"spec": {"source": {"backupRef": {"name": "nightly"}, "disk": "volume/data"}}});
    let twin = json!([
        merged(volume("twin", 2), source),
        rig.vm("reader", json!({"volumes": [{"name": "twin"}]}))
    ]);
    rig.kubectl.apply(&twin)?;
    hold.reached()?;
    restart(&mut rig)?;
    drop(hold);
    rig.kubectl.await_condition("vmvolume/twin", "Attached", "True")?;
    assert_eq!(rig.read_disks("reader")?[1], "rows");
    poll(|| {
        ensure!(guests(&rig)? == before + 1);
        Ok(())
    })?;
    rig.kubectl.delete("vm/reader vmvolume/twin")?;

    // The node dies while a volume is filled, and the volume is deleted.
    rig.simulator()?.fail_next_task("qmrestore", "unexpected status");
    let hold = rig.simulator()?.hold_next_task_midway("qmrestore");
    rig.kubectl.apply(&twin)?;
    hold.reached()?;
    rig.provider_process = None;
    let stub = lock_stub(&rig)?;
    drop(hold);
    rig.kubectl.run("delete vm/reader vmvolume/twin --wait=false")?;
    rig.kubectl
        .await_that(&rig.machine("reader"), |it| it["metadata"]["deletionTimestamp"].is_string())?;
    rig.start_provider()?;
    rig.await_status("vmvolume/twin", &format!("qm unlock {stub}"))?;
    rig.simulator()?.set_lock(stub, None);
    rig.kubectl.await_gone("vmvolume/twin")?;
    rig.kubectl.delete("vm/db vmvolume/data vmbackup/nightly")?;
    rig.assert_nothing_left()
}

#[test]
fn a_location_or_a_disk_that_does_not_suit_says_why() -> Result<()> {
    let rig = Shared::with_vault("vzdump-refusals")?;
    rig.create(&rig.stopped_vm("db"))?;
    let guest = rig.guest("db")?;
    rig.set_by_hand(&guest, &[("scsi5", "ceph:1")])?;
    assert_contains(rig.banlieue("backup db --name foreign --wait", 1)?.stderr, "backup=0");
    rig.set_by_hand(&guest, &[("delete", "scsi5"), ("force", "1")])?;
    rig.banlieue("backup db --name cold --wait", 0)?;
    assert_eq!(rig.kubectl.get("vmbackup/cold")?["status"]["consistency"], "Stopped");

    let key = json!({"spec": {"encryptionKeyRef": {"name": "key"}}});
    assert_contains(
        format!("{:?}", rig.kubectl.apply(&merged(location("vault"), key))),
        "its own key",
    );
    for (storage, fault) in [("local", "lost with its node"), ("ceph", "takes backups")] {
        rig.kubectl.apply(&location(storage))?;
        rig.await_report("vmlocation/default", &[fault])?;
    }
    // Rows that the login may not see are not gone.
    rig.simulator()?.grant("/storage/vault", &["Datastore.Audit", "Datastore.AllocateSpace"])?;
    rig.kubectl.apply(&location("vault"))?;
    rig.await_report("vmlocation/default", &["Datastore.Allocate on /storage/vault"])?;
    rig.kubectl.await_condition("vmbackup/cold", "Ready", "True")?;

    let s3 = json!({"endpoint": "https://127.0.0.1:1", "bucket": "backups", "credentialsRef": {"name": "s3"}});
    rig.kubectl.apply(&object("VMBackupLocation", "bucket", json!({"s3": s3})))?;
    assert_contains(
        rig.banlieue("backup db --name far --location bucket --wait", 1)?.stderr,
        "spec.proxmox",
    );
    rig.kubectl.delete("vm/db")
}

#[test]
fn a_restore_takes_no_vmid_that_still_has_someones_disk() -> Result<()> {
    let rig = Shared::with_vault("vzdump-strays")?;
    rig.create(&rig.stopped_vm("db"))?;
    rig.banlieue("backup db --name cold --wait", 0)?;
    let simulator = rig.simulator()?;
    simulator.as_root("POST", "/nodes/pve1/qemu", &[("vmid", "9700"), ("scsi0", "ceph:1")])?;
    simulator.remove_config(9700);
    simulator.write_disk("ceph:vm-9700-disk-0", "theirs")?;
    let with_range =
        |end| rig.provider(json!({"proxmox": {"vmidRange": {"start": 9700, "end": end}}}));
    rig.kubectl.apply(&with_range(9700))?;
    rig.kubectl.await_that("provider/host", |it| it["status"]["observedGeneration"] == 2)?;

    let source = json!({"spec": {"source": {"backupRef": {"name": "cold"}, "disk": "os"}}});
    let mut vm = rig.stopped_vm("db");
    vm["spec"]["volumes"] = json!([{"name": "twin"}]);
    rig.kubectl.apply(&json!([merged(volume("twin", 2), source), vm]))?;
    rig.await_report("vmvolume/twin", &["vm-9700-disk-0 exists"])?;
    rig.kubectl.apply(&with_range(9999))?;
    rig.kubectl.await_condition("vmvolume/twin", "Attached", "True")?;
    rig.kubectl.delete("vm/db vmvolume/twin")?;
    assert_eq!(simulator.file("pve1", "ceph:vm-9700-disk-0"), Some(b"theirs".into()));
    Ok(())
}

impl Proxmox<SharedStorage> {
    pub fn config_of(&self, vm: &SeenVm) -> Result<Value> {
        self.call("GET", vm, "/config", &[])
    }

    /// The file that the disk was imported from.
    pub fn disk_in(&self, vm: &SeenVm, slot: &str) -> Result<Vec<u8>> {
        let drive = text(&self.config_of(vm)?[slot]);
        let simulator = self.server.simulator.as_ref().context("this needs the simulator")?;
        simulator.file("pve1", drive.split(',').next().unwrap_or_default()).context("no such disk")
    }
}

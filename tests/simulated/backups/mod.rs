//! Backups and clones, with a fault at each step.

mod schedules;

use std::time::Duration;

use anyhow::{Context, Result};
use banlieue_lab::kubectl::{has_condition, text};
use banlieue_lab::proxy::Loss;
use banlieue_sim::Simulation;
use banlieue_sim::hypervisor::SiteState;
use serde_json::{Value, json};

use super::Simulated;
use crate::conformance::Hypervisor;
use crate::conformance::volumes::{volume, with_data};
use crate::environment::Link;
use crate::facts::assert_mentions;
use crate::rig::{Rig, merged, object, secret};
use crate::sharing::quota;

fn backup(name: &str) -> Value {
    object("VirtualMachineBackup", name, json!({"virtualMachineRef": {"name": "db"}}))
}

impl Rig<Simulated> {
    fn simulation(&self) -> &Simulation {
        self.hypervisor.world.simulation()
    }

    pub fn add_location(&self) -> Result<()> {
        let endpoint = &self.hypervisor.provider_spec()["connection"]["endpoint"];
        let s3 = json!({"endpoint": endpoint, "bucket": "b", "credentialsRef": {"name": "s3"}});
        self.kubectl.apply(&json!([
            secret("s3", json!({"accessKeyID": "a", "secretAccessKey": "b"})),
            object("VMBackupLocation", "default", json!({"s3": s3})),
        ]))?;
        self.kubectl.await_condition("vmlocation/default", "Ready", "True").map(drop)
    }

    fn create_db(&self) -> Result<()> {
        self.kubectl.apply(&volume("data", 1))?;
        self.create(&self.vm("db", with_data()))?;
        self.await_holder(Some("db")).map(drop)
    }

    /// What each of the VM's disks holds.
    fn data_of(&self, vm: &str) -> Result<Vec<Vec<u64>>> {
        let disks = self.hypervisor.site.state().disks;
        let drives = self.hypervisor.domain(&self.seen(vm)?)?.drives;
        Ok(drives.iter().map(|drive| disks[&drive.file].data.clone()).collect())
    }

    /// Writes another value to each disk of `db`, and gives what they hold then.
    fn write(&self, value: u64) -> Result<Vec<Vec<u64>>> {
        for (index, drive) in (0..).zip(self.hypervisor.domain(&self.seen("db")?)?.drives) {
            let write = |site: &mut SiteState| {
                site.disks.get_mut(&drive.file).map(|disk| disk.data.push(value * 10 + index))
            };
            self.hypervisor.site.administer("write", write).context("no disk")?;
        }
        self.data_of("db")
    }

    fn await_backup(&self, name: &str, status_or_reason: &str) -> Result<String> {
        self.kubectl.await_condition(&format!("vmbackup/{name}"), "Ready", status_or_reason)
    }

    pub fn back_up(&self, name: &str) -> Result<()> {
        self.kubectl.apply(&backup(name))?;
        self.await_backup(name, "True").map(drop)
    }

    /// The VM `copy` and its volume.
    fn restored_from(&self, backup: &str) -> Value {
        let source = json!({"backupRef": {"name": backup}});
        let of_volume = merged(source.clone(), json!({"disk": "volume/data"}));
        json!([
            merged(volume("copy", 1), json!({"spec": {"source": of_volume}})),
            self.vm(
                "copy",
                json!({"imageRef": null, "source": source, "volumes": [{"name": "copy"}]})
            ),
        ])
    }

    fn take_restored(&self) -> Result<Vec<Vec<u64>>> {
        self.await_ready("copy", "True")?;
        let data = self.data_of("copy")?;
        self.kubectl.delete("vm/copy vmvolume/copy")?;
        Ok(data)
    }

    fn restored_data(&self, backup: &str) -> Result<Vec<Vec<u64>>> {
        self.kubectl.apply(&self.restored_from(backup))?;
        self.take_restored()
    }

    /// Loses the change that follows `spared` others, and then the provider. False if there was none.
    fn crash_during(
        &mut self,
        spared: usize,
        loss: Loss,
        work: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<bool> {
        self.hypervisor.cut_after(spared, loss);
        work(self)?;
        let site = self.hypervisor.site.clone();
        let has_failed = self.simulation().run_until(Duration::from_secs(60), || site.is_cut());
        self.provider_process = None;
        site.mend();
        self.hypervisor.cut_after(usize::MAX, loss);
        self.start_provider().map(|()| has_failed)
    }

    fn assert_only_backups_are_left(&self, count: usize) -> Result<()> {
        self.simulation().advance(Duration::from_secs(60));
        let objects = self.simulation().stored_objects();
        assert_eq!(objects.iter().filter(|it| it.ends_with(".json")).count(), count);
        // Each of two disks has two parts, an index, and a list of checksums for both.
        assert_eq!(objects.len(), count * 11, "{objects:#?}");
        assert_eq!(self.kubectl.list("vmsnapshot")?, [Value::Null; 0]);
        assert_eq!(
            (self.hypervisor.snapshots(&self.seen("db")?)?.len(), self.hypervisor.files()?.len()),
            (0, 2)
        );
        Ok(())
    }
}

#[test]
fn a_crash_at_any_step_of_a_backup_a_restore_or_a_deletion_leaves_no_half_and_no_stray_object()
-> Result<()> {
    let mut rig = Rig::<Simulated>::new("backup-crash")?;
    rig.add_location()?;
    rig.create_db()?;
    let mut steps = 0;
    for loss in [Loss::Request, Loss::Reply] {
        for spared in 0.. {
            let data = rig.write(spared as u64 + 1)?;
            let mut has_failed =
                rig.crash_during(spared, loss, |rig| rig.kubectl.apply(&backup("b")).map(drop))?;
            rig.await_backup("b", "True")?;
            rig.assert_only_backups_are_left(1)?;
            has_failed |= rig.crash_during(spared, loss, |rig| {
                rig.kubectl.apply(&rig.restored_from("b")).map(drop)
            })?;
            assert_eq!(rig.take_restored()?, data, "{loss:?} after {spared}");
            has_failed |= rig.crash_during(spared, loss, |rig| {
                rig.kubectl.run("delete vmbackup/b --wait=false").map(drop)
            })?;
            rig.kubectl.await_gone("vmbackup/b")?;
            rig.assert_only_backups_are_left(0)?;
            if !has_failed {
                break;
            }
            steps += 1;
        }
    }
    assert!(steps >= 24, "{steps}");
    Ok(())
}

#[test]
fn a_deletion_at_any_step_of_a_backup_or_a_restore_leaves_nothing() -> Result<()> {
    let rig = Rig::<Simulated>::new("backup-cancel")?;
    rig.add_location()?;
    rig.create_db()?;
    rig.write(1)?;
    rig.back_up("kept")?;
    for step in 0..14 {
        for (manifest, what) in
            [(backup("b"), "vmbackup/b"), (rig.restored_from("kept"), "vm/copy vmvolume/copy")]
        {
            let (site, before) = (&rig.hypervisor.site, rig.hypervisor.site.counts().changes);
            rig.kubectl.apply(&manifest)?;
            rig.simulation()
                .run_until(Duration::from_secs(20), || site.counts().changes >= before + step);
            rig.kubectl.delete(what)?;
            rig.assert_only_backups_are_left(1)?;
        }
    }
    Ok(())
}

#[test]
fn backups_and_restores_are_right_while_both_roles_lose_calls_and_crash() -> Result<()> {
    let rig = Rig::<Simulated>::new("backup-storm")?;
    rig.add_location()?;
    rig.create_db()?;
    for round in 1..8 {
        let data = rig.write(round)?;
        for manifest in [backup(&format!("b{round}")), rig.restored_from(&format!("b{round}"))] {
            rig.simulation().inject_faults(8);
            rig.kubectl.apply(&manifest)?;
            rig.simulation().advance(Duration::from_secs(120));
            rig.simulation().inject_faults(0);
        }
        assert_eq!(rig.take_restored()?, data);
    }
    rig.kubectl.delete("vmbackup --all")?;
    rig.assert_only_backups_are_left(0)
}

#[test]
fn a_backup_outlives_its_namespace_and_no_other_tenant_sees_it() -> Result<()> {
    let owner = Rig::<Simulated>::shared("backup-tenants")?;
    owner.add_location()?;
    let (team, other) = (owner.tenant("team")?, owner.tenant("other")?);
    team.create_db()?;
    let data = team.write(1)?;
    team.kubectl.apply(&quota(json!({"backups": 1})))?;
    team.back_up("nightly")?;
    team.kubectl.apply(&backup("more"))?;
    assert_mentions(team.await_backup("more", "QuotaExceeded")?, &["backups"]);

    let namespace = team.kubectl.get(&format!("namespace/{}", team.name))?;
    let objects = owner.simulation().stored_objects();
    owner.kubectl.delete(&format!("namespace/{}", team.name))?;
    owner.kubectl.await_that("vmlocation/default", |it| {
        it["status"]["absentNamespaces"] == json!([team.name])
    })?;
    assert_eq!((owner.simulation().stored_objects(), owner.hypervisor.vms()?), (objects, vec![]));
    other.kubectl.apply(&other.restored_from("nightly"))?;
    other.await_ready("copy", "WaitingForBackup")?;

    let metadata = json!({"name": team.name, "labels": namespace["metadata"]["labels"]});
    owner.kubectl.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}))?;
    assert_eq!(team.restored_data("nightly")?, data);
    assert_eq!(other.kubectl.list("vmbackup")?, [Value::Null; 0]);
    team.kubectl.delete("vmbackup/nightly")?;
    assert_eq!(owner.simulation().stored_objects(), [""; 0]);
    Ok(())
}

#[test]
fn an_outage_of_the_store_is_no_loss_and_a_loss_is_reported() -> Result<()> {
    let mut rig = Rig::<Simulated>::new("backup-loss")?;
    rig.add_location()?;
    rig.create_db()?;
    rig.write(1)?;
    rig.back_up("nightly")?;
    rig.hypervisor.cut();
    rig.kubectl.await_condition("vmlocation/default", "Ready", "StoreUnavailable")?;
    assert!(has_condition(&rig.kubectl.get("vmbackup/nightly")?, "Ready", "True"));
    rig.hypervisor.reconnect();
    rig.kubectl.await_condition("vmlocation/default", "Ready", "True")?;

    // A VM whose volume cannot be read must not start without it.
    let objects = rig.simulation().stored_objects();
    let named = |end| objects.iter().find(|it| it.ends_with(end)).context("no such object");
    rig.simulation().delete_object(named("volume.data.qcow2.00000001")?);
    let starts = Simulated::starts(&rig);
    rig.kubectl.apply(&rig.restored_from("nightly"))?;
    rig.await_report("vm/copy", &["damaged", "volume.data.qcow2.00000001"])?;
    rig.simulation().advance(Duration::from_secs(900));
    assert_eq!(Simulated::starts(&rig), starts);
    rig.kubectl.delete("vm/copy")?;

    // Nor is a VM that runs stopped for it.
    let volumes = json!([{"name": "data"}, {"name": "copy"}]);
    rig.kubectl.patch(
        "vm/db",
        &json!({"spec": {"volumes": volumes, "updatePolicy": {"restart": "Automatic"}}}),
    )?;
    rig.await_report("vm/db", &["damaged"])?;
    rig.simulation().advance(Duration::from_secs(900));
    assert_eq!(rig.seen("db")?.power, "PoweredOn");
    rig.kubectl.patch("vm/db", &json!({"spec": with_data()}))?;
    rig.kubectl.delete("vmvolume/copy")?;

    rig.start_provider()?;
    rig.await_backup("nightly", "BackupMissing")?;
    rig.kubectl.delete("vmbackup/nightly")?;
    rig.assert_only_backups_are_left(0)
}

#[test]
fn a_volume_whose_record_is_from_before_its_fill_ended_is_not_filled_again() -> Result<()> {
    let rig = Rig::<Simulated>::new("backup-refill")?;
    rig.add_location()?;
    rig.create_db()?;
    rig.write(1)?;
    rig.back_up("nightly")?;
    let history = rig.kubectl.watch("vmvolume/copy")?;
    rig.kubectl.apply(&rig.restored_from("nightly")[0])?;
    let both = json!({"spec": {"volumes": [{"name": "data"}, {"name": "copy"}]}});
    rig.kubectl.patch("vm/db", &both)?;
    let early =
        history.until(|it| it["metadata"]["annotations"]["banlieue.io/record"].is_string())?;
    rig.kubectl.await_condition("vmvolume/copy", "Attached", "True")?;
    let data = rig.write(2)?;
    rig.kubectl.patch("vm/db", &json!({"spec": with_data()}))?;
    rig.kubectl.await_that("vmvolume/copy", |it| it["status"]["holder"].is_null())?;

    rig.kubectl.patch(
        "vmvolume/copy",
        &json!({"metadata": {"annotations": early["metadata"]["annotations"]}}),
    )?;
    rig.kubectl.patch("vm/db", &both)?;
    rig.kubectl.await_condition("vmvolume/copy", "Attached", "True")?;
    assert_eq!(rig.data_of("db")?, data);
    Ok(())
}

#[test]
fn a_crash_at_any_step_of_a_clone_leaves_one_copy_and_no_snapshot() -> Result<()> {
    let mut rig = Rig::<Simulated>::new("clone-crash")?;
    rig.create_db()?;
    let source = json!({"virtualMachineRef": {"name": "db"}});
    let of_volume = merged(source.clone(), json!({"disk": "volume/data"}));
    let copies = json!([
        merged(volume("copy", 1), json!({"spec": {"source": of_volume}})),
        rig.vm("copy", json!({"imageRef": null, "source": source, "volumes": [{"name": "copy"}]})),
    ]);
    let mut steps = 0;
    for loss in [Loss::Request, Loss::Reply] {
        for spared in 0.. {
            let data = rig.write(spared as u64 + 1)?;
            let has_failed =
                rig.crash_during(spared, loss, |rig| rig.kubectl.apply(&copies).map(drop))?;
            assert_eq!(rig.take_restored()?, data, "{loss:?} after {spared}");
            rig.assert_only_backups_are_left(0)?;
            assert_eq!((rig.hypervisor.vms()?.len(), rig.data_of("db")?), (1, data));
            if !has_failed {
                break;
            }
            steps += 1;
        }
    }
    assert!(steps >= 16, "{steps}");
    Ok(())
}

#[test]
fn a_restore_that_was_placed_for_an_earlier_vm_goes_on_once_that_has_gone() -> Result<()> {
    let rig = Rig::<Simulated>::new("backup-earlier")?;
    rig.add_location()?;
    rig.create_db()?;
    let data = rig.write(1)?;
    rig.back_up("nightly")?;
    let earlier = rig.create(&rig.stopped_vm("copy"))?;
    rig.kubectl.run("delete vm/copy --cascade=orphan")?;
    rig.kubectl.delete("simmachines/copy")?;
    rig.kubectl
        .await_that("provider/host", |it| it["status"]["unclaimedVMs"] == json!(["copy"]))?;
    rig.kubectl.apply(&rig.restored_from("nightly"))?;
    rig.await_ready("copy", "IdentityConflict")?;
    rig.hypervisor.unregister(&earlier)?;
    assert_eq!(rig.take_restored()?, data);
    Ok(())
}

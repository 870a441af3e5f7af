//! Backups that a schedule takes and prunes.

use super::*;

#[test]
fn a_schedule_prunes_without_breaking_a_chain_and_keeps_an_earlier_vms_backups() -> Result<()> {
    let rig = Rig::<Simulated>::new("backup-schedule")?;
    rig.create_db()?;
    let spec = json!({"virtualMachineRef": {"name": "db"}, "schedule": "@hourly", "retention": {"count": 2}, "backup": {"locationRef": {"name": "default"}}});
    rig.kubectl.apply(&object("VMSnapshotSchedule", "hourly", spec))?;
    rig.simulation().advance(Duration::from_secs(4500));
    assert_mentions(
        rig.kubectl.await_condition("vmschedule/hourly", "Ready", "RunMissed")?,
        &["backup", "VMBackupLocation default"],
    );
    rig.add_location()?;
    rig.kubectl.await_condition("vmschedule/hourly", "Ready", "True")?;

    let mut written = Vec::new();
    for value in 1..=7 {
        if value == 5 {
            rig.kubectl.delete("vm/db")?;
            rig.create_db()?;
        }
        written.push(rig.write(value)?);
        rig.simulation().advance(Duration::from_secs(3600));
    }
    let kept = rig.kubectl.list("vmbackup")?;
    assert!(kept.iter().all(|it| it["status"]["incremental"] == true));
    let restored = kept.iter().map(|it| rig.restored_data(&text(&it["metadata"]["name"])));
    assert_eq!(
        restored.collect::<Result<Vec<_>>>()?,
        [2, 3, 5, 6].map(|index| written[index].clone())
    );

    // Listing the store asks nothing of Kubernetes.
    rig.kubectl.delete("vmschedule/hourly")?;
    rig.simulation().advance(Duration::from_secs(600));
    let requests = rig.installation.cluster.requests().len();
    rig.simulation().advance(Duration::from_secs(3600));
    assert_eq!(rig.installation.cluster.requests()[requests..], [""; 0]);
    Ok(())
}

#[test]
fn a_crash_at_any_step_of_a_scheduled_run_leaves_its_backup_whole() -> Result<()> {
    let mut rig = Rig::<Simulated>::new("schedule-crash")?;
    rig.add_location()?;
    rig.create_db()?;
    let spec = json!({"virtualMachineRef": {"name": "db"}, "schedule": "*/10 * * * *", "retention": {"count": 1}, "backup": {}});
    rig.kubectl.apply(&object("VMSnapshotSchedule", "often", spec))?;
    let names = |rig: &Rig<Simulated>| {
        anyhow::Ok(Vec::from_iter(
            rig.kubectl.list("vmbackup")?.iter().map(|it| text(&it["metadata"]["name"])),
        ))
    };
    for spared in 0.. {
        let (data, earlier) = (rig.write(spared as u64 + 1)?, names(&rig)?);
        let has_failed = rig.crash_during(spared, Loss::Reply, |rig| {
            while names(rig)? == earlier {
                rig.simulation().advance(Duration::from_secs(20));
            }
            Ok(())
        })?;
        rig.simulation().advance(Duration::from_secs(120));
        let [newest] = &names(&rig)?[..] else {
            anyhow::bail!("{:?} after {spared}", names(&rig)?)
        };
        assert_eq!(rig.restored_data(newest)?, data, "after {spared}");
        assert_eq!(rig.hypervisor.snapshots(&rig.seen("db")?)?, [""; 0]);
        if !has_failed {
            assert!(spared >= 6, "{spared}");
            break;
        }
    }
    Ok(())
}

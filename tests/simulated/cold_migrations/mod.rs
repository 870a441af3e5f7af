//! VirtualMachineMigrations, with a fault, a deletion or a restore of the cluster at each step.

mod sites;

use std::time::Duration;

use anyhow::Result;
use banlieue_api::common::PowerState;
use banlieue_lab::proxy::Loss;
use serde_json::{Value, json};

use self::sites::{PATIENCE, SOURCE, Sites, TARGET};
use crate::conformance::Hypervisor;
use crate::environment::Link;
use crate::facts::assert_mentions;
use crate::rig::{as_restored, merged};

#[test]
fn a_lost_call_and_a_crash_at_any_step_leave_one_whole_vm() -> Result<()> {
    let mut sites = Sites::new("cold-crash")?;
    let mut faults = 0;
    for (side, loss, decision) in [
        (SOURCE, Loss::Request, "Confirm"),
        (SOURCE, Loss::Reply, "Confirm"),
        (TARGET, Loss::Request, "Rollback"),
        (TARGET, Loss::Reply, "Rollback"),
        (SOURCE, Loss::Reply, "Rollback"),
    ] {
        for spared in 0.. {
            let site = sites.side(side).site.clone();
            sites.side(side).cut_after(spared, loss);
            sites.rig.kubectl.apply(&sites.migration(json!({})))?;
            let mut has_failed = false;
            for phase in [
                "AwaitingConfirmation",
                if decision == "Confirm" { "Completed" } else { "RolledBack" },
            ] {
                sites.run_until(PATIENCE, || {
                    site.is_cut()
                        || sites.status()["phase"] == phase && sites.running() != [false; 2]
                });
                if site.is_cut() {
                    has_failed = true;
                    site.mend();
                    sites.restart_providers()?;
                }
                sites.await_phase(&[phase])?;
                if phase == "AwaitingConfirmation" {
                    assert_eq!(
                        (sites.running(), sites.data(SOURCE)),
                        ([false, true], sites.data(TARGET))
                    );
                    sites.write(TARGET, 2);
                    sites.decide(decision)?;
                }
            }
            site.mend();
            sites.side(side).cut_after(usize::MAX, loss);
            if decision == "Confirm" {
                sites.assert_on(TARGET, &[1, 2])?
            } else {
                sites.assert_on(SOURCE, &[1])?
            }
            sites.start_over()?;
            if !has_failed {
                break;
            }
            faults += 1;
        }
    }
    assert!(faults >= 35, "{faults}");
    Ok(())
}

#[test]
fn migrations_end_right_while_every_role_loses_calls_and_crashes() -> Result<()> {
    let sites = Sites::new("cold-storm")?;
    let simulation = sites.rig.hypervisor.world.simulation();
    for round in 0..16 {
        simulation.inject_faults(10);
        sites.rig.kubectl.apply(&sites.migration(json!({})))?;
        sites.await_phase(&["AwaitingConfirmation"])?;
        sites.write(TARGET, 2);
        sites.decide(["Confirm", "Rollback"][round % 2])?;
        sites.await_phase(&["Completed", "RolledBack"])?;
        simulation.inject_faults(0);
        if round % 2 == 0 {
            sites.assert_on(TARGET, &[1, 2])?
        } else {
            sites.assert_on(SOURCE, &[1])?
        }
        sites.start_over()?;
    }
    Ok(())
}

#[test]
fn a_rollback_or_a_deletion_at_any_step_keeps_the_data_and_leaves_nothing_else() -> Result<()> {
    let sites = Sites::new("cold-cancel")?;
    let kubectl = &sites.rig.kubectl;
    for steps in 0.. {
        let has_more = sites.run_steps(json!({}), steps)?;
        sites.decide("Rollback")?;
        sites.await_phase(&["RolledBack", "Failed"])?;
        sites.assert_on(SOURCE, &[1])?;
        kubectl.delete("vmmigration/db")?;

        // The volume outlives its VM, on one side or the other.
        sites.run_steps(json!({}), steps)?;
        kubectl.delete("vm/db")?;
        assert_eq!([sites.data(SOURCE), sites.data(TARGET)].concat(), [[11]], "after {steps}");
        kubectl.delete("vmmigration/db vmvolume/data")?;
        sites.assert_empty()?;

        sites.create_db()?;
        sites.run_steps(json!({}), steps)?;
        kubectl.run("delete vmmigration/db vmvolume/data simmachines/db vm/db --wait=false --ignore-not-found")?;
        ["vm/db", "vmvolume/data", "vmmigration/db"]
            .into_iter()
            .try_for_each(|it| kubectl.await_gone(it).map(drop))?;
        sites.assert_empty()?;
        sites.create_db()?;
        if !has_more {
            assert!(steps >= 10, "{steps}");
            break;
        }
    }
    Ok(())
}

#[test]
fn a_cluster_that_is_restored_from_before_or_during_a_migration_never_starts_the_stale_copy()
-> Result<()> {
    let mut sites = Sites::new("cold-restore")?;
    for is_confirmed in [false, true] {
        // A simulated provider would follow a VM that it misses to its peer, as libvirt's does. So a
        // restore from before a confirmed migration is tested between two vCenters.
        let before = if is_confirmed { Vec::new() } else { vec![None, Some(0)] };
        for steps in before.into_iter().chain((1..12).map(Some)) {
            if let Some(steps) = steps {
                sites.run_steps(json!({}), steps)?;
            }
            let kinds = ["vmvolume", "vm", "simmachines", "vmmigration"];
            let backup: Vec<_> =
                kinds.iter().map(|kind| sites.rig.kubectl.list(kind)).collect::<Result<_>>()?;
            sites.rig.kubectl.apply(&sites.migration(json!({})))?;
            sites.await_phase(&["AwaitingConfirmation"])?;
            sites.write(TARGET, 2);
            if is_confirmed {
                sites.decide("Confirm")?;
                sites.await_phase(&["Completed"])?;
            }

            sites.restore(&kinds, backup.concat())?;
            sites.run_until(Duration::from_secs(120), || false);
            assert_eq!(sites.running(), [false, true], "after {steps:?}");
            if steps.is_none() {
                assert_mentions(
                    sites.rig.await_ready("db", "OnStandby")?,
                    &["banlieue migrate db --to target-a"],
                );
            }
            sites.rig.kubectl.apply(&sites.migration(json!({"decision": "Confirm"})))?;
            sites.await_phase(&["Completed"])?;
            sites.assert_on(TARGET, &[1, 2])?;
            sites.start_over()?;
        }
    }
    Ok(())
}

#[test]
fn a_target_that_stays_away_gives_the_source_back_and_a_source_that_was_started_is_not_destroyed()
-> Result<()> {
    let sites = Sites::new("cold-away")?;
    let (source, target) = (sites.side(SOURCE), sites.side(TARGET));
    let vm = sites.rig.seen("db")?;
    source.edit(&vm, |vm| vm.hardware.autostarts = true)?;
    let autostarts = || anyhow::Ok(source.domain(&vm)?.hardware.autostarts);
    target.cut_after(2, Loss::Reply);
    sites.rig.kubectl.apply(&sites.migration(json!({})))?;
    assert!(sites.run_until(PATIENCE, || target.site.is_cut()) && !autostarts()?);
    assert!(
        sites.run_until(PATIENCE, || sites.running()[SOURCE]) && autostarts()?,
        "{}",
        sites.status()
    );
    target.reconnect();
    sites.await_phase(&["Failed"])?;
    sites.assert_on(SOURCE, &[1])?;

    // A migration that has failed does not begin again once a restore has dropped its status.
    let failed = as_restored(sites.rig.kubectl.get("vmmigration/db")?);
    sites.rig.kubectl.delete("vmmigration/db")?;
    sites.rig.kubectl.apply(&failed)?;
    assert!(!sites.run_until(Duration::from_secs(60), || !sites.running()[SOURCE]));
    assert_eq!(sites.status()["phase"], "Failed");
    sites.rig.kubectl.delete("vmmigration/db")?;

    sites.rig.kubectl.apply(&sites.migration(json!({})))?;
    sites.await_phase(&["AwaitingConfirmation"])?;
    source.edit(&vm, |vm| vm.power = PowerState::PoweredOn)?;
    sites.decide("Confirm")?;
    sites.rig.await_report("vmmigration/db", &["someone has started"])?;
    assert_eq!(sites.data(SOURCE).len(), 2);
    source.cut_power(&vm)?;
    sites.await_phase(&["Completed"])?;
    sites.assert_on(TARGET, &[1])
}

#[test]
fn a_controller_that_has_not_watched_the_whole_copy_starts_the_source_only_when_asked() -> Result<()>
{
    let sites = Sites::new("cold-unwatched")?;
    let (target, cluster) = (sites.side(TARGET), &sites.rig.installation.cluster);
    target.cut_after(2, Loss::Reply);
    sites.rig.kubectl.apply(&sites.migration(json!({})))?;
    assert!(sites.run_until(PATIENCE, || target.site.is_cut()));
    // To the next controller, this looks the same as a restored etcd snapshot.
    cluster.stop_controller();
    sites.run_until(Duration::from_secs(30), || false);
    cluster.start_controller();
    assert!(!sites.run_until(PATIENCE, || sites.running()[SOURCE]));
    assert_mentions(sites.status().to_string(), &["migrate db --rollback"]);
    sites.decide("Rollback")?;
    assert!(sites.run_until(PATIENCE, || sites.running()[SOURCE]));
    target.reconnect();
    sites.await_phase(&["RolledBack"])?;
    sites.assert_on(SOURCE, &[1])
}

#[test]
fn a_source_that_is_written_to_at_any_step_never_gives_disks_from_two_moments() -> Result<()> {
    let sites = Sites::new("cold-written")?;
    let mut failures = 0;
    for steps in 0.. {
        if !sites.run_steps(json!({}), steps)? {
            break;
        }
        sites.write(SOURCE, 2);
        sites.await_phase(&["AwaitingConfirmation", "Failed"])?;
        if sites.status()["phase"] == "Failed" {
            assert_mentions(sites.status().to_string(), &["have changed"]);
            sites.assert_on(SOURCE, &[1, 2])?;
            failures += 1;
        } else {
            let copies = sites.data(TARGET);
            assert_eq!(copies[0].len(), copies[1].len(), "after {steps}: {copies:?}");
        }
        sites.start_over()?;
    }
    assert!(failures >= 3, "{failures}");
    Ok(())
}

#[test]
fn a_vm_that_is_deleted_while_its_migration_is_resumed_leaves_its_newer_volume() -> Result<()> {
    for phase in ["Stopping", "Copying", "AwaitingConfirmation"] {
        let mut sites = Sites::new(&format!("cold-resumed-{}", phase.to_lowercase()))?;
        let kinds = ["vmvolume", "vm", "simmachines", "vmmigration"];
        let backup: Vec<_> =
            kinds.iter().map(|kind| sites.rig.kubectl.list(kind)).collect::<Result<_>>()?;
        sites.rig.kubectl.apply(&sites.migration(json!({})))?;
        sites.await_phase(&["AwaitingConfirmation"])?;
        sites.write(TARGET, 2);
        sites.restore(&kinds, backup.concat())?;
        sites.rig.await_ready("db", "OnStandby")?;

        let kubectl = &sites.rig.kubectl;
        kubectl.apply(&sites.migration(json!({})))?;
        sites.await_phase(&[phase])?;
        kubectl.delete("vm/db")?;
        assert!(sites.data(TARGET).contains(&vec![11, 21]), "while {phase}");
        assert_eq!(sites.side(SOURCE).vms()?.len(), 0);
        // A target that no machine had taken back yet is kept, and named.
        let kept = sites.side(TARGET).vms()?.len();
        assert!(kept == 0 || phase != "AwaitingConfirmation");
        let is_named = |it: &Value| it["status"]["unclaimedVMs"][0].is_string() == (kept > 0);
        kubectl.await_that("provider/target", is_named)?;
    }
    Ok(())
}

#[test]
fn a_rollback_keeps_the_target_if_the_source_has_gone() -> Result<()> {
    let sites = Sites::new("cold-lost")?;
    sites.rig.kubectl.apply(&sites.migration(json!({})))?;
    sites.await_phase(&["AwaitingConfirmation"])?;
    sites.write(TARGET, 2);
    sites.side(SOURCE).site.administer("delete", |site| (site.vms.clear(), site.disks.clear()));
    sites.decide("Rollback")?;
    sites.rig.await_report("vmmigration/db", &["its source has gone"])?;
    sites.assert_on(TARGET, &[1, 2])?;
    sites.decide("Confirm")?;
    sites.await_phase(&["Completed"])?;
    sites.assert_on(TARGET, &[1, 2])
}

#[test]
fn what_cannot_go_is_refused_before_the_guest_stops() -> Result<()> {
    let sites = Sites::new("cold-refusals")?;
    let (rig, vm) = (&sites.rig, sites.rig.seen("db")?);
    let refused = |spec, fact: &str| {
        // The controller's caches lag behind the API server.
        sites.run_until(Duration::from_secs(10), || false);
        rig.kubectl.apply(&sites.migration(spec))?;
        assert!(sites.run_until(PATIENCE, || sites.status()["phase"] == "Failed"
            || !sites.running()[SOURCE]));
        assert_mentions(sites.status().to_string(), &["Failed", fact]);
        rig.kubectl.delete("vmmigration/db")?;
        rig.await_ready("db", "True").map(drop)
    };
    refused(json!({"target": {"failureDomain": "nowhere"}}), "no Provider")?;
    let scheduling = |reserve: u32| json!({"spec": {"scheduling": {"memoryReserveMiB": reserve}}});
    rig.kubectl.patch("provider/target", &scheduling(4_000_000))?;
    refused(json!({}), "memory")?;
    rig.kubectl.patch("provider/target", &scheduling(0))?;
    rig.hypervisor.edit(&vm, |vm| vm.hardware.host_devices = vec!["a GPU".into()])?;
    rig.kubectl.await_that(&rig.machine("db"), |it| it["status"]["hostDevices"].is_array())?;
    refused(json!({}), "a GPU")?;
    // Only the provider can see a snapshot that someone else has taken.
    rig.hypervisor
        .edit(&vm, |vm| drop(vm.snapshots.insert("theirs".into(), Default::default())))?;
    refused(json!({"acceptLoss": ["HostDevices"]}), "its snapshots")?;

    rig.kubectl
        .apply(&sites.migration(
            json!({"acceptLoss": ["HostDevices", "Snapshots"], "decision": "Confirm"}),
        ))?;
    sites.await_phase(&["Completed"])?;
    sites.assert_on(TARGET, &[1])
}

#[test]
fn only_a_few_guests_are_stopped_at_a_time() -> Result<()> {
    let sites = Sites::new("cold-wave")?;
    let names = ["a", "b", "c", "d", "e", "f"];
    for name in names {
        sites.rig.create(&sites.rig.vm(name, json!({})))?;
    }
    let migration = |name| {
        merged(
            sites.migration(json!({"virtualMachineRef": {"name": name}})),
            json!({"metadata": {"name": name}}),
        )
    };
    sites.rig.kubectl.apply(&Value::from_iter(names.map(migration)))?;
    let running = |side| {
        sites
            .side(side)
            .site
            .state()
            .vms
            .values()
            .filter(|vm| vm.power == PowerState::PoweredOn)
            .count()
    };
    let has_arrived = sites.rig.hypervisor.world.simulation().run_until(PATIENCE, || {
        // Two are copied, and two more may be about to start.
        assert!(running(SOURCE) + running(TARGET) >= 3);
        running(TARGET) == names.len()
    });
    assert!(has_arrived);
    Ok(())
}

#[test]
fn a_migration_that_is_deleted_the_moment_it_ends_stays_deleted() -> Result<()> {
    let sites = Sites::new("cold-deleted")?;
    let (kubectl, simulation) = (&sites.rig.kubectl, sites.rig.hypervisor.world.simulation());
    kubectl.apply(&sites.migration(json!({"decision": "Confirm"})))?;
    sites.await_phase(&["CleaningUp", "AwaitingConfirmation"])?;
    // Each edit of the VirtualMachine makes a write of its record fail.
    let has_ended = (0..100_000).any(|step| {
        let record = &kubectl.get("vmmigration/db").unwrap()["metadata"]["annotations"];
        record.to_string().contains("Completed")
            && kubectl.run(&format!("annotate vm/db edited={step}")).is_ok()
    });
    assert!(has_ended);
    kubectl.run("delete vmmigration/db --wait=false")?;
    simulation.advance(PATIENCE);
    assert!(!kubectl.exists("vmmigration/db")?, "{}", sites.status());
    sites.assert_on(TARGET, &[1])
}

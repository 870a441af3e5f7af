//! Hosts that share their disks, with deaths, partitions, lost calls and restored clusters.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use banlieue_api::common::PowerState;
use banlieue_lab::kubectl::has_condition;
use banlieue_lab::proxy::Loss;
use banlieue_sim::Process;
use serde_json::{Value, json};

use super::Simulated;
use crate::conformance::Hypervisor;
use crate::conformance::volumes::{volume, with_data};
use crate::environment::{Link, TestCluster};
use crate::facts::assert_mentions;
use crate::rig::{Rig, as_restored, merged};

const NAMES: [&str; 3] = ["host", "second", "third"];
/// Long enough for any back-off to end.
const PATIENCE: Duration = Duration::from_secs(1500);

struct Group {
    rig: Rig<Simulated>,
    hosts: Vec<Simulated>,
    processes: [Option<Process>; 3],
}

impl Group {
    fn new(name: &str) -> Result<Self> {
        let rig = Rig::<Simulated>::bare(name)?;
        let hosts =
            vec![rig.hypervisor.clone(), Simulated::prepare(name)?, Simulated::prepare(name)?];
        let class = rig.class(json!({"highAvailability": {"enabled": true}}));
        rig.kubectl.apply(&json!([class, rig.image(json!({}))]))?;
        let mut group = Self { rig, hosts, processes: Default::default() };
        for (index, provider) in NAMES.iter().enumerate() {
            group.hosts[index].site.join_pool(name);
            let object = group.rig.provider(group.hosts[index].provider_spec());
            group.rig.kubectl.apply(&merged(object, json!({"metadata": {"name": provider}})))?;
            group.restart(index)?;
        }
        group.run(Duration::from_secs(40));
        Ok(group)
    }

    fn restart(&mut self, index: usize) -> Result<()> {
        self.processes[index] = None;
        self.processes[index] =
            Some(self.rig.installation.start_provider(&self.rig.name, NAMES[index])?);
        Ok(())
    }

    fn set_mode(&self, index: usize, mode: Option<&str>) -> Result<()> {
        let entries = mode
            .map(|mode| json!([{"failureDomain": format!("{}-a", NAMES[index]), "mode": mode}]));
        self.rig.kubectl.patch(
            &format!("provider/{}", NAMES[index]),
            &json!({"spec": {"maintenance": entries}}),
        )
    }

    fn kill(&self, index: usize) -> Result<()> {
        self.hosts[index].site.power_off();
        self.set_mode(index, Some("OutOfService"))
    }

    fn revive(&self, index: usize) -> Result<()> {
        self.hosts[index].cut_after(usize::MAX, Loss::Request);
        self.hosts[index].site.mend();
        self.set_mode(index, None)
    }

    fn create_on_first(&self, vms: &[Value]) -> Result<()> {
        [1, 2].into_iter().try_for_each(|index| self.set_mode(index, Some("Cordon")))?;
        self.run(Duration::from_secs(1));
        vms.iter().try_for_each(|vm| self.rig.create(vm).map(drop))?;
        [1, 2].into_iter().try_for_each(|index| self.set_mode(index, None))?;
        self.run(Duration::from_secs(5));
        Ok(())
    }

    /// The host of each running VM, by its name. It fails if a disk has two writers.
    fn running(&self) -> BTreeMap<String, usize> {
        let (mut hosts, mut writers) = (BTreeMap::new(), BTreeMap::new());
        for (index, host) in self.hosts.iter().enumerate() {
            for vm in
                host.site.state().vms.into_values().filter(|vm| vm.power != PowerState::PoweredOff)
            {
                for drive in vm.drives {
                    assert_eq!(
                        writers.insert(drive.file, index),
                        None,
                        "{} runs on {index} too",
                        vm.name
                    );
                }
                hosts.insert(vm.name.rsplit('_').next().unwrap_or_default().to_owned(), index);
            }
        }
        hosts
    }

    fn run_until(
        &self,
        timeout: Duration,
        mut holds: impl FnMut(&BTreeMap<String, usize>) -> bool,
    ) -> bool {
        self.rig.hypervisor.world.simulation().run_until(timeout, || holds(&self.running()))
    }

    fn run(&self, time: Duration) {
        self.run_until(time, |_| false);
    }

    /// Each VM is Ready and has one definition, on the host that runs it.
    fn await_clean(&self, count: usize) -> Result<()> {
        let definitions = || self.hosts.iter().map(|it| it.site.state().vms.len()).sum::<usize>();
        let is_ready = |name: &String| {
            self.rig
                .kubectl
                .get(&format!("vm/{name}"))
                .is_ok_and(|vm| has_condition(&vm, "Ready", "True"))
        };
        let is_clean = self.run_until(PATIENCE, |running| {
            (running.len(), definitions()) == (count, count) && running.keys().all(is_ready)
        });
        ensure!(
            is_clean,
            "{:?} of {} definitions: {}",
            self.running(),
            definitions(),
            self.rig.kubectl.get("vm")?["items"]
                .as_array()
                .into_iter()
                .flatten()
                .map(|it| it["status"]["conditions"].to_string())
                .collect::<String>()
        );
        Ok(())
    }
}

#[test]
fn no_disk_has_two_writers_through_deaths_partitions_and_faults() -> Result<()> {
    let mut group = Group::new("failover-storm")?;
    let rig = &group.rig;
    rig.kubectl.apply(&volume("data", 1))?;
    group.create_on_first(&[
        rig.vm("db", with_data()),
        rig.vm("web", json!({})),
        rig.vm("mail", json!({})),
    ])?;
    let (disks, simulation) = (rig.hypervisor.files()?, rig.hypervisor.world.simulation().clone());
    let (mut random, mut failovers) = (fastrand::Rng::with_seed(7), 0);
    for _ in 0..12 {
        simulation.inject_faults(4);
        // A host is fenced only while it is off, and may come back at any moment after that.
        let mut is_fenced = [false; 3];
        for _ in 0..12 {
            let (index, before) = (random.usize(..3), group.running());
            match random.u8(..8) {
                0 | 1 => (group.kill(index)?, is_fenced[index] = true).1,
                2 => group.hosts[index].site.cut(),
                3 => group.hosts[index].site.mend(),
                4 => (group.revive(index)?, is_fenced[index] = false).1,
                5 if !is_fenced[index] => group.set_mode(index, Some("Drain"))?,
                6 => group.restart(index)?,
                _ => group.rig.installation.cluster.start_controller(),
            }
            let longest = [200, 3_000, 60_000][random.usize(..3)];
            group.run(Duration::from_millis(random.u64(..longest)));
            let has_left = |(name, host): &(&String, &usize)| {
                is_fenced[**host] && group.running().contains_key(*name)
            };
            failovers += before.iter().filter(has_left).count();
        }
        simulation.inject_faults(0);
        (0..3).try_for_each(|index| group.revive(index))?;
        group.await_clean(3)?;
        assert_eq!(group.rig.hypervisor.files()?, disks);
    }
    assert!(failovers >= 5, "{failovers}");
    Ok(())
}

#[test]
fn a_lost_call_at_any_step_and_then_the_hosts_return_leave_one_vm() -> Result<()> {
    let mut group = Group::new("failover-steps")?;
    group.create_on_first(&[group.rig.vm("db", json!({}))])?;
    group.set_mode(2, Some("Cordon"))?;
    let mut faults = 0;
    for (loss, returns) in [(Loss::Request, false), (Loss::Reply, false), (Loss::Reply, true)] {
        for spared in 0.. {
            let from = group.running()["db"];
            let target = &group.hosts[1 - from].clone();
            target.cut_after(spared, loss);
            group.kill(from)?;
            group.run(Duration::from_secs(10));
            let has_failed = target.site.is_cut();
            group.restart(from)?;
            if returns {
                group.revive(from)?;
            }
            group.revive(1 - from)?;
            ensure!(group.run_until(PATIENCE, |running| running.len() == 1), "{loss:?} {spared}");
            group.revive(from)?;
            group.await_clean(1)?;
            group.run(Duration::from_secs(30));
            if !has_failed {
                break;
            }
            faults += 1;
        }
    }
    assert!(faults >= 12, "{faults}");
    Ok(())
}

#[test]
fn vms_fail_over_by_priority_and_under_their_rules() -> Result<()> {
    let group = Group::new("failover-order")?;
    let rig = &group.rig;
    let mut vms = Vec::new();
    // Each host has room for one of them, once it may not overcommit.
    group.rig.kubectl.patch(
        "provider/host",
        &json!({"spec": {"scheduling": {"memoryOvercommitPercent": 400}}}),
    )?;
    for (name, priority) in [("a", "Lowest"), ("b", "Low"), ("c", "Highest")] {
        let class = format!("{}-{name}", rig.name);
        let spec = json!({"highAvailability": {"enabled": true, "restartPriority": priority}, "hardware": {"memoryMiB": 40_000}});
        rig.kubectl.apply(&merged(rig.class(spec), json!({"metadata": {"name": class}})))?;
        vms.push(rig.vm(name, json!({"classRef": {"name": class}})));
    }
    let rule = json!({"key": "name", "operator": "NotIn", "values": ["second-a"]});
    vms[2]["spec"]["placement"] = json!({"failureDomainSelector": {"matchExpressions": [rule]}});
    group.create_on_first(&vms)?;
    group.kill(0)?;
    assert!(group.run_until(PATIENCE, |running| !running.is_empty()));
    assert!(group.running().contains_key("c"));
    group.run(Duration::from_secs(60));
    assert_eq!(group.running(), BTreeMap::from([("b".into(), 1), ("c".into(), 2)]));
    assert_mentions(
        rig.await_ready("a", "OutOfService")?,
        &["cannot fail over", "too little memory"],
    );

    // The host is taken to be off for as long as the fence stands.
    group.hosts[0].site.mend();
    group.run(Duration::from_secs(60));
    assert!(!group.running().contains_key("a"));
    group.revive(0)?;
    group.await_clean(3)
}

#[test]
fn a_cluster_that_is_restored_from_before_a_failover_finds_the_vm_and_starts_no_other() -> Result<()>
{
    for is_back in [false, true] {
        let mut group = Group::new(&format!("failover-restore-{is_back}"))?;
        let kubectl = group.rig.kubectl.clone();
        group.create_on_first(&[group.rig.vm("db", json!({}))])?;
        let objects = ["vm/db".to_owned(), group.rig.machine("db")];
        let backup =
            objects.iter().map(|it| kubectl.get(it).map(as_restored)).collect::<Result<Value>>()?;
        group.set_mode(1, Some("Cordon"))?;
        group.kill(0)?;
        assert!(group.run_until(PATIENCE, |running| running.get("db") == Some(&2)));

        group.processes = Default::default();
        kubectl.run("delete vm/db --cascade=orphan")?;
        kubectl.patch(&objects[1], &json!({"metadata": {"finalizers": null}}))?;
        kubectl.delete(&objects[1])?;
        kubectl.apply(&backup)?;
        group.set_mode(1, None)?;
        if is_back {
            group.revive(0)?;
        }
        (0..3).try_for_each(|index| group.restart(index))?;
        group.rig.await_ready("db", "True")?;
        group.revive(0)?;
        group.await_clean(1)?;
        assert_eq!(group.running()["db"], 2);
    }
    Ok(())
}

#[test]
fn a_vm_whose_host_dies_in_a_migration_fails_over_or_is_deleted() -> Result<()> {
    for is_deleted in [false, true] {
        let group = Group::new(&format!("failover-migration-{is_deleted}"))?;
        group.create_on_first(&[group.rig.vm("db", json!({}))])?;
        group.set_mode(0, Some("Drain"))?;
        let is_migrating =
            || group.hosts[0].site.state().vms.values().any(|vm| vm.migration.is_some());
        assert!(group.run_until(PATIENCE, |_| is_migrating()));
        group.hosts[0].site.power_off();
        if is_deleted {
            group.rig.kubectl.run("delete vm/db --wait=false")?;
        }
        group.kill(0)?;
        match is_deleted {
            true => group.rig.kubectl.await_gone("vm/db")?,
            false => assert!(group.run_until(PATIENCE, |running| running.len() == 1)),
        }
        group.revive(0)?;
        group.await_clean(usize::from(!is_deleted))?;
    }
    Ok(())
}

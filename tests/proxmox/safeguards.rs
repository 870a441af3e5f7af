//! High availability and the firewall.

use anyhow::{Result, ensure};
use banlieue_lab::kubectl::{condition, text};
use banlieue_lab::process::poll;
use banlieue_lab::pve::{Options, Simulator, Version, least_privileges};
use serde_json::{Value, json};

use super::{LocalStorage, Proxmox, Server, Setting, SharedStorage, simulated};
use crate::conformance::Hypervisor;
use crate::facts::{assert_contains, assert_mentions, reports};
use crate::rig::{Rig, merged};

#[derive(Clone)]
struct SharedOnEight;

impl Setting for SharedOnEight {
    const NAME: &str = "pve-eight";

    fn start() -> Result<Server> {
        simulated(
            Options { version: Version::V8, shared_storage: true, ..Options::default() },
            Simulator::token(),
            "ceph",
        )
    }
}

impl<S: Setting> Rig<Proxmox<S>> {
    pub(super) fn allow_ha(&self, version: Version) -> Result<()> {
        let privileges = least_privileges(version)?;
        self.simulator()?.grant(
            "/",
            &Vec::from_iter(privileges.iter().map(String::as_str).chain(["Sys.Console"])),
        )
    }

    pub(super) fn set_ha(&self, enabled: bool) -> Result<()> {
        self.kubectl.apply(&self.class(json!({"highAvailability": {"enabled": enabled}})))
    }

    pub(super) fn use_ha_with(&self, disks: &str, cds: &str) -> Result<()> {
        self.allow_ha(Version::V9)?;
        self.set_ha(true)?;
        let classes = [("standard", disks), ("seed-iso", cds)]
            .map(|(name, storage)| json!({"name": name, "target": {"storage": storage}}));
        self.kubectl.apply(&self.provider(json!({"capabilities": {"storageClasses": classes}})))?;
        self.kubectl.await_condition("provider/host", "Ready", "True").map(drop)
    }

    fn twin(&self, name: &str) -> Value {
        let rule = json!({"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": "host"});
        let spec =
            json!({"placement": {"antiAffinity": [rule]}, "updatePolicy": {"class": "Follow"}});
        merged(self.vm(name, spec), json!({"metadata": {"labels": {"app": "db"}}}))
    }

    /// Waits until one field of a list has these values, in any order. Absent ones are left out.
    pub(super) fn await_column(&self, path: &str, key: &str, expected: &[&str]) -> Result<()> {
        self.simulator()?.await_that(|simulator| {
            let rows = simulator.as_root("GET", path, &[]).unwrap_or_default();
            let mut found: Vec<_> =
                rows.as_array().into_iter().flatten().filter_map(|row| row[key].as_str()).collect();
            found.sort_unstable();
            found == expected
        })
    }
}

pub(super) const RULES: &str = "/cluster/ha/rules";
const RESOURCES: &str = "/cluster/ha/resources";
pub(super) const ALL: &str = "pve1,pve2,pve3";

#[test]
fn ha_rules_follow_placement_and_a_failover_stands() -> Result<()> {
    let rig = Rig::<Proxmox<SharedStorage>>::new("ha")?;
    let simulator = rig.simulator()?;
    rig.set_ha(true)?;
    rig.create(&rig.twin("db"))?;
    assert_contains(
        rig.kubectl.await_condition("vm/db", "HighlyAvailable", "ChangesPending")?,
        "Sys.Console",
    );
    rig.delete_last("db")?;

    rig.allow_ha(Version::V9)?;
    rig.kubectl.apply(&json!([rig.twin("a"), rig.twin("b"), rig.twin("db")]))?;
    rig.await_column(RULES, "affinity", &["negative"; 3])?;
    rig.await_column(RULES, "nodes", &[ALL; 3])?;
    rig.await_column(RESOURCES, "state", &["started"; 3])?;
    let spare = rig.guest("b")?.node;
    rig.kubectl.delete("vm/b")?;
    rig.await_column(RULES, "affinity", &["negative"])?;
    rig.kubectl.await_condition("vm/db", "HighlyAvailable", "True")?;

    let guest = rig.guest("db")?;
    let files = rig.hypervisor.files()?;
    simulator.set_node_online(&guest.node, false);
    simulator.fail_over(guest.vmid as u32, &spare);
    let await_on = |node: &str| {
        rig.kubectl.await_that("vm/db", |vm| {
            vm["status"]["scheduled"]["failureDomain"] == format!("host-{node}")
        })?;
        rig.await_pending(&[])
    };
    await_on(&spare)?;
    simulator.set_node_online(&guest.node, true);
    rig.hypervisor.proxy().await_polls(2)?;
    rig.await_column(RESOURCES, "failback", &["0"; 2])?;
    assert_eq!(
        (rig.guest("db")?.node, rig.count_tasks("hamigrate")?, rig.hypervisor.files()?),
        (spare.clone(), 0, files)
    );

    // Proxmox's own balancer may migrate only a VM that may migrate unasked.
    for (policy, switch) in [("manual", "0"), ("automatic", "1")] {
        rig.edit(json!({"migrationPolicy": policy}))?;
        poll(|| {
            let resources = rig.hypervisor.scope.api.list(RESOURCES)?;
            ensure!(
                resources.iter().any(|it| it["auto-rebalance"].to_string().contains(switch)),
                "{resources:?}"
            );
            Ok(())
        })?;
    }

    // A strict rule must not stand in the way of our own migration, nor HA in that of a restore.
    for node in [&spare, &guest.node] {
        rig.edit(json!({"placement": {"failureDomainSelector": {"matchLabels": {"host": node}}}}))?;
        await_on(node)?;
        let mut expected = [ALL, node];
        expected.sort_unstable();
        rig.await_column(RULES, "nodes", &expected)?;
    }
    rig.take_snapshot("one")?;
    rig.restore("undo", "one")?;
    rig.set_ha(false)?;
    rig.await_column(RESOURCES, "sid", &[])?;
    rig.await_column(RULES, "rule", &[])?;
    assert!(rig.hypervisor.vms()?.iter().all(|vm| vm.power == "PoweredOn"));
    rig.kubectl.delete("vm --all")?;
    rig.assert_nothing_left()
}

#[test]
fn version_8_gets_groups_and_says_what_they_cannot_do() -> Result<()> {
    let rig = Rig::<Proxmox<SharedOnEight>>::new("ha")?;
    rig.allow_ha(Version::V8)?;
    rig.set_ha(true)?;
    rig.create(&merged(rig.twin("a"), json!({"spec": {"desiredPowerState": "PoweredOff"}})))?;
    rig.create(&rig.twin("db"))?;
    assert_mentions(
        rig.kubectl.await_condition("vm/db", "HighlyAvailable", "AntiAffinityNotEnforced")?,
        &["a,"],
    );
    rig.await_column(RESOURCES, "state", &["started", "stopped"])?;
    rig.kubectl.patch(
        "provider/host",
        &json!({"spec": {"maintenance": [{"failureDomain": "host-pve3", "mode": "Drain"}]}}),
    )?;
    rig.await_column("/cluster/ha/groups", "nodes", &["pve1,pve2"; 2])?;
    let resources = rig.hypervisor.scope.api.list(RESOURCES)?;
    assert!(resources.iter().all(|resource| text(&resource["group"]).starts_with("banlieue-")));
    rig.kubectl.delete("vm --all")?;
    assert_eq!(
        [
            rig.hypervisor.scope.api.list(RESOURCES)?,
            rig.hypervisor.scope.api.list("/cluster/ha/groups")?
        ],
        [Vec::<Value>::new(), Vec::new()]
    );
    rig.assert_nothing_left()
}

#[test]
fn ha_is_refused_for_a_local_disk() -> Result<()> {
    let rig = Rig::<Proxmox<SharedStorage>>::new("ha-local")?;
    rig.use_ha_with("local-lvm", "nfs")?;
    rig.create(&rig.vm_on("db", "pve1"))?;
    let message = rig.kubectl.await_condition("vm/db", "HighlyAvailable", "LocalStorage")?;
    assert_contains(message, "scsi0 (local-lvm:");
    assert_eq!(rig.hypervisor.scope.api.list(RESOURCES)?, [Value::Null; 0]);
    rig.delete_last("db")
}

#[test]
fn security_groups_are_in_place_before_the_start_and_follow_the_spec() -> Result<()> {
    let rig = Rig::<Proxmox<LocalStorage>>::bare("firewall")?;
    for group in ["base", "web", "ssh"] {
        rig.simulator()?.as_root("POST", "/cluster/firewall/groups", &[("group", group)])?;
    }
    let mut rig = rig.with_provider()?;
    rig.kubectl.apply(&rig.class(json!({"securityGroups": ["base"]})))?;
    rig.kubectl.apply(
        &rig.vm("db", json!({"securityGroups": ["wbe"], "updatePolicy": {"class": "Follow"}})),
    )?;
    // The reason is the same before the Provider has reported its nodes.
    let refusal =
        rig.kubectl.await_that("vm/db", |vm| reports(vm, &["0/3", "security group", "wbe"]))?;
    assert_eq!(condition(&refusal, "Ready")["reason"], "NoFailureDomainMatched");
    rig.edit(json!({"securityGroups": ["web", "base"]}))?;
    rig.await_ready("db", "True")?;
    let vm = rig.seen("db")?;
    let requests = rig.simulator()?.requests();
    let last_write = |part: &str| {
        requests.iter().rposition(|request| request.method != "GET" && request.path.contains(part))
    };
    assert!(
        last_write("/firewall/").is_some()
            && last_write("/firewall/") < last_write("/status/start")
    );
    assert_mentions(
        rig.kubectl.await_condition("vm/db", "Firewalled", "FirewallOff")?,
        &["Datacenter", "Firewall"],
    );
    rig.kubectl.await_that("events", |event| {
        event["type"] == "Warning" && event["reason"] == "FirewallOff"
    })?;

    // The rules that are on, then the VM's switch and the interface's.
    let in_force = |rig: &Rig<Proxmox<LocalStorage>>| -> Result<(String, bool, bool)> {
        rig.await_pending(&[])?;
        let rules = rig.hypervisor.call("GET", &vm, "/firewall/rules", &[])?;
        let rules = rules.as_array().into_iter().flatten().filter(|rule| rule["enable"] == "1");
        let is_on = rig.hypervisor.call("GET", &vm, "/firewall/options", &[])?["enable"] == "1";
        Ok((
            Vec::from_iter(rules.map(|rule| text(&rule["action"]))).join(" "),
            is_on,
            text(&rig.guest("db")?.config["net0"]).contains("firewall=1"),
        ))
    };
    assert_eq!(in_force(&rig)?, ("base web".into(), true, true));
    rig.simulator()?.as_root("PUT", "/cluster/firewall/options", &[("enable", "1")])?;
    rig.hypervisor.call(
        "POST",
        &vm,
        "/firewall/rules",
        &[("type", "in"), ("action", "ACCEPT"), ("enable", "1")],
    )?;
    rig.hypervisor.call("PUT", &vm, "/firewall/options", &[("enable", "0")])?;
    rig.start_provider()?;
    rig.edit(json!({"securityGroups": ["ssh", "web"]}))?;
    assert_eq!(in_force(&rig)?, ("base ssh web ACCEPT".into(), true, true));
    rig.kubectl.await_condition("vm/db", "Firewalled", "True")?;

    rig.hypervisor.call("DELETE", &vm, "/firewall/rules/3", &[])?;
    let open =
        merged(rig.class(json!({})), json!({"metadata": {"name": format!("{}-open", rig.name)}}));
    rig.kubectl.apply(&open)?;
    let clone = rig.clone_of("copy", "virtualMachineRef", "db");
    let copy = rig.create(&merged(
        clone,
        json!({"spec": {"classRef": {"name": open["metadata"]["name"]}}}),
    ))?;
    assert_eq!(rig.hypervisor.call("GET", &copy, "/firewall/rules", &[])?, json!([]));
    rig.kubectl.delete("vm/copy")?;

    rig.kubectl.apply(&rig.class(json!({})))?;
    rig.edit(json!({"securityGroups": null}))?;
    rig.kubectl.await_that("vm/db", |vm| !vm["status"].to_string().contains("Firewalled"))?;
    assert_eq!((in_force(&rig)?, rig.count_tasks("qmstart")?), ((String::new(), false, false), 1));
    rig.delete_last("db")
}

#[test]
fn ha_says_that_a_guest_cannot_stay_off() -> Result<()> {
    let rig = Rig::<Proxmox<SharedStorage>>::new("ha-stay")?;
    rig.allow_ha(Version::V9)?;
    rig.set_ha(true)?;
    rig.create(&rig.vm("db", json!({"onGuestShutdown": "Stay"})))?;
    let remark = rig.kubectl.await_condition("vm/db", "HighlyAvailable", "True")?;
    assert_contains(remark, "onGuestShutdown");
    rig.delete_last("db")
}

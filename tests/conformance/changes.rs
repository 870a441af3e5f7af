//! Each class of change, and drift.

use anyhow::{Context, Result};
use banlieue_lab::kubectl::{has_condition, text};
use serde_json::{Value, json};

use super::{Hypervisor, LabHypervisor};
use crate::facts::{assert_mentions, mentions, numbers, reports};
use crate::rig::{Rig, merged};

fn disk(name: &str, gib: u32) -> Value {
    json!({"name": name, "sizeGiB": gib, "storageClass": "standard"})
}

fn interfaces(all: &[(&str, &str)]) -> Value {
    let interface =
        |(name, class): &(&str, &str)| json!({"name": name, "networkClass": class, "ipam": {}});
    json!({"interfaces": all.iter().map(interface).collect::<Value>()})
}

impl<H: Hypervisor> Rig<H> {
    fn with_two_networks(name: &str) -> Result<Self> {
        let rig = Self::new(name)?;
        let mut provider = rig.provider(json!({}));
        let second = json!({"name": "dmz", "target": rig.hypervisor.second_network()?});
        let classes = provider["spec"]["capabilities"]["networkClasses"].as_array_mut();
        classes.context("the Provider has no network classes")?.push(second);
        rig.kubectl.apply(&provider)?;
        Ok(rig)
    }

    pub fn edit(&self, spec: Value) -> Result<()> {
        self.kubectl.patch("vm/db", &json!({"spec": spec}))
    }

    /// Waits until these changes, as `FIELD CLASS`, are all that is pending.
    pub fn await_pending(&self, expected: &[&str]) -> Result<Value> {
        self.kubectl.await_that("vm/db", |vm| {
            let changes = vm["status"]["pendingChanges"].as_array().into_iter().flatten();
            let pending: Vec<_> = changes
                .map(|change| format!("{} {}", text(&change["field"]), text(&change["class"])))
                .collect();
            has_condition(vm, "Ready", "True")
                && !has_condition(vm, "Synced", "Pending")
                && pending == expected
        })
    }

    /// Returns whether it has made every change.
    pub fn await_automatic_restart(&self) -> Result<bool> {
        let is_done = |vm: &Value| vm["status"]["pendingChanges"][0].is_null();
        let vm = self.kubectl.await_that("vm/db", |vm| {
            has_condition(vm, "Ready", "True")
                && !has_condition(vm, "Synced", "Pending")
                && (is_done(vm) || reports(vm, &["Events"]))
        })?;
        Ok(is_done(&vm))
    }
}

impl<H: LabHypervisor> Rig<H> {
    /// By the provider's audit log.
    pub fn logged_starts(&self) -> usize {
        let lines = self.provider_process.iter().flat_map(|process| process.lines());
        lines.filter(|line| line.contains("action=\"run\"")).count()
    }
}

pub fn a_running_vm_grows_in_place<H: Hypervisor>() -> Result<()> {
    let rig = Rig::<H>::with_two_networks("grow")?;
    let hardware = json!({"memoryMiB": 1024, "maxCPUs": 2, "maxMemoryMiB": 2048});
    rig.kubectl.apply(&rig.class(json!({"hardware": hardware})))?;
    let vm =
        rig.create(&rig.vm("db", json!({"tags": ["old"], "updatePolicy": {"class": "Follow"}})))?;
    rig.hypervisor.await_guest(&rig, "db")?;
    let before = rig.hypervisor.hardware(&vm)?;
    assert_eq!(before.tags, ["old"]);

    let disks = json!({"disks": [disk("os", 1), disk("data", 3)]});
    let network = interfaces(&[("lan", "lan"), ("dmz", "dmz")]);
    rig.kubectl
        .apply(&rig.class(json!({"hardware": merged(hardware, disks), "network": network})))?;
    rig.kubectl.await_that("vm/db", |vm| vm["status"]["hardware"]["disks"][1].is_object())?;
    let overrides =
        json!({"cpus": 2, "memoryMiB": 1536, "diskOverrides": [{"name": "os", "sizeGiB": 30}]});
    rig.edit(json!({"hardwareOverride": overrides, "tags": ["Web", "db"]}))?;
    let status = rig.await_pending(&[])?["status"].take();

    let after = rig.hypervisor.hardware(&vm)?;
    assert_eq!(
        (after.cpus, after.memory_mib, after.disks_gib, after.tags),
        (2, 1536, vec![30, 3], vec!["db".into(), "web".into()])
    );
    assert!(after.nics.len() == 2 && after.nics.contains(&before.nics[0]), "{:?}", after.nics);
    assert_eq!(
        (&status["hardware"]["memoryMiB"], &status["hardware"]["overridden"]),
        (&json!(1536), &json!(["cpus", "memoryMiB", "disks[os].sizeGiB"]))
    );
    assert_eq!(H::starts(&rig), 1);
    rig.delete_last("db")
}

pub fn changes_wait_for_one_restart<H: Hypervisor>() -> Result<()> {
    let rig = Rig::<H>::with_two_networks("pending")?;
    rig.kubectl
        .apply(&rig.class(json!({"network": interfaces(&[("lan", "lan"), ("spare", "lan")])})))?;
    let vm = rig.create(&rig.vm("db", json!({})))?;
    rig.hypervisor.await_guest(&rig, "db")?;
    let before = rig.hypervisor.hardware(&vm)?;

    rig.kubectl.apply(&rig.class(json!({})))?;
    rig.kubectl.await_that("vm/db", |vm| vm["status"]["hardware"]["classOutdated"] == true)?;
    let rewired = json!([{"name": "lan", "networkClass": "dmz"}]);
    rig.edit(json!({"hardwareOverride": {"cpus": 2, "memoryMiB": 384}, "networkOverrides": rewired, "updatePolicy": {"class": "Follow"}}))?;
    let waiting = rig.await_pending(&[
        "cpus Restart",
        "memoryMiB Restart",
        "interfaces[lan].network Restart",
        "interfaces[spare] Restart",
    ])?;
    assert!(has_condition(&waiting, "RestartRequired", "True"));
    assert_eq!((rig.hypervisor.hardware(&vm)?, H::starts(&rig)), (before.clone(), 1));

    rig.kubectl.run("annotate vm/db banlieue.io/restart=1")?;
    assert!(has_condition(&rig.await_pending(&[])?, "RestartRequired", "False"));
    let after = rig.hypervisor.hardware(&vm)?;
    assert_eq!((after.cpus, after.memory_mib, after.nics.len(), H::starts(&rig)), (2, 384, 1, 2));
    let (mac, network) = &after.nics[0];
    assert!(
        before.nics.iter().any(|old| old.0 == *mac && old.1 != *network),
        "{before:?} {after:?}"
    );

    rig.hypervisor.await_guest(&rig, "db")?;
    rig.edit(json!({"hardwareOverride": {"cpus": 1}, "updatePolicy": {"restart": "Automatic"}}))?;
    rig.await_pending(&[])?;
    assert_eq!(
        (rig.hypervisor.hardware(&vm)?.cpus, rig.seen("db")?.power, H::starts(&rig)),
        (1, "PoweredOn", 3)
    );
    rig.delete_last("db")
}

pub fn what_could_lose_data_is_only_reported<H: Hypervisor>() -> Result<()> {
    let rig = Rig::<H>::new("only-reported")?;
    rig.kubectl
        .apply(&rig.class(json!({"hardware": {"disks": [disk("os", 31), disk("data", 1)]}})))?;
    let vm = rig.create(&rig.vm("db", json!({"desiredPowerState": "PoweredOff", "updatePolicy": {"class": "Follow", "restart": "Automatic"}})))?;
    let before = (rig.hypervisor.hardware(&vm)?, rig.hypervisor.files()?);

    rig.kubectl
        .apply(&rig.class(json!({"firmware": "efi", "hardware": {"disks": [disk("os", 30)]}})))?;
    rig.await_pending(&["firmware Recreate", "disks[os].sizeGiB Manual", "disks[data] Manual"])?;
    rig.edit(json!({"hardwareOverride": {"diskOverrides": [{"name": "data", "sizeGiB": 2}]}}))?;
    assert_mentions(
        rig.kubectl.await_condition("vm/db", "Synced", "InvalidOverride")?,
        &["diskOverrides", "data", "os"],
    );
    rig.edit(json!({"hardwareOverride": {"memoryMiB": 4_194_304, "diskOverrides": null}}))?;
    assert_mentions(
        rig.kubectl.await_condition("vm/db", "Synced", "InsufficientCapacity")?,
        &["memory"],
    );
    assert_eq!((rig.hypervisor.hardware(&vm)?, rig.hypervisor.files()?), before);
    rig.delete_last("db")
}

pub fn drift_is_reported_or_corrected<H: Hypervisor>() -> Result<()> {
    let mut rig = Rig::<H>::new("drift")?;
    let vm = rig.create(&rig.vm(
        "db",
        json!({"desiredPowerState": "PoweredOff", "updatePolicy": {"drift": "Report"}}),
    ))?;
    rig.hypervisor.set_memory(&vm, 512)?;
    rig.start_provider()?;
    rig.await_pending(&["memoryMiB InPlace"])?;
    rig.kubectl.await_that("events", |event| {
        event["involvedObject"]["kind"] == "VirtualMachine"
            && mentions(text(&event["message"]), &["memoryMiB"])
            && numbers(text(&event["message"])) == [512, 256]
    })?;

    rig.edit(
        json!({"hardwareOverride": {"cpus": 2, "diskOverrides": [{"name": "os", "sizeGiB": 30}]}}),
    )?;
    rig.await_pending(&["memoryMiB InPlace"])?;
    let seen = rig.hypervisor.hardware(&vm)?;
    assert_eq!((seen.cpus, seen.memory_mib, seen.disks_gib), (2, 512, vec![30]));
    rig.edit(json!({"updatePolicy": {"drift": "Correct"}}))?;
    rig.await_pending(&[])?;
    assert_eq!(rig.hypervisor.hardware(&vm)?.memory_mib, 256);
    rig.delete_last("db")
}

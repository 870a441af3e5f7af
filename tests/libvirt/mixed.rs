//! Hosts with libvirt 9 and QEMU 7.2 beside hosts with libvirt 11 and QEMU 10.

use std::sync::Arc;

use anyhow::Result;
use banlieue_lab::host::Host;
use banlieue_lab::kubectl::has_condition;
use serde_json::json;

use super::Libvirt;
use super::hosts::Hosts;
use crate::conformance::migrations::TwoDomains;
use crate::environment::shared_installation;
use crate::facts::assert_contains;

fn new_and_old(name: &str) -> Result<Hosts> {
    Hosts::of(shared_installation()?, name, [Host::start_as("debian13")?, Host::start_as("own")?])
}

#[test]
#[ignore = "make libvirt-check runs this"]
fn a_drain_passes_over_the_old_hosts_and_ends_on_the_one_that_fits() -> Result<()> {
    let hosts = new_and_old("mixed-drain")?;
    let rig = &hosts.rig;
    hosts.boot(json!({}))?;
    hosts.set_maintenance(0, Some("Drain"))?;
    assert_contains(
        rig.kubectl.await_condition("vm/db", "Migrating", "MoveFailed")?,
        "machine type",
    );

    let mut more = Vec::new();
    for (name, system) in [("also-old", "own"), ("up-to-date", "debian13")] {
        let libvirt =
            Libvirt::on(Arc::new(Host::start_as(system)?), &format!("{}-{name}", rig.name))?;
        hosts.join(name, &libvirt)?;
        more.push((libvirt, rig.installation.provider(&rig.name, name, "--no-leader-elect")?));
        rig.kubectl.await_that(&rig.machine("db"), |machine| {
            machine["status"]["move"]["failureDomain"] == name
        })?;
    }
    rig.kubectl.await_that("vm/db", |vm| {
        vm["status"]["scheduled"]["failureDomain"] == "up-to-date"
            && has_condition(vm, "Ready", "True")
    })?;
    assert_eq!((hosts.vms_by_domain()?, hosts.files()?), ([vec![], vec![]], 0));
    Ok(())
}

#[test]
#[ignore = "make libvirt-check runs this"]
fn with_what_discover_proposes_a_running_vm_migrates_to_an_old_host_and_back() -> Result<()> {
    let hosts = new_and_old("mixed-baseline")?;
    let [new, old] =
        [0, 1].map(|index| format!("qemu+tcp://{}/system", hosts.host(index).host.address()));
    let found = hosts.rig.banlieue(&format!("discover {new} --peer {old} -o json"), 0)?.json()?;
    let settings = &found["items"][0]["spec"]["libvirt"];
    assert_eq!(
        (&settings["machineType"], settings["cpuModel"].is_string()),
        (&json!("pc-q35-7.2"), true)
    );
    hosts.configure(0, json!({"libvirt": settings}))?;
    let boot_id = hosts.boot(json!({}))?;
    for index in [1, 0] {
        hosts.migrate(index)?;
        hosts.assert_runs_only_on(index, &boot_id)?;
    }
    Ok(())
}

#[test]
#[ignore = "make libvirt-check runs this"]
fn a_cpu_that_the_target_lacks_holds_only_a_running_vm() -> Result<()> {
    let hosts = new_and_old("mixed-cpu")?;
    hosts.configure(0, json!({"libvirt": {"machineType": "pc-q35-7.2"}}))?;
    hosts.boot(json!({}))?;
    assert_contains(hosts.refusal(1)?, "CPU");
    hosts.rig.set_power("db", "PoweredOff")?;
    hosts.migrate(1)?;
    hosts.rig.set_power("db", "PoweredOn")?;
    assert_eq!(hosts.vms_by_domain()?, [vec![], vec!["PoweredOn"]]);
    Ok(())
}

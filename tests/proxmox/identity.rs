//! Only the right cluster, and only a mark that can be read, can say that something is gone.

use std::net::TcpListener;

use anyhow::Result;
use banlieue_lab::kubectl::{condition, has_condition, text};
use banlieue_lab::pve::{Options, Simulator, Version};
use serde_json::json;

use super::{LocalStorage, Proxmox};
use crate::conformance::Hypervisor;
use crate::conformance::volumes::{volume, with_data};
use crate::facts::{assert_mentions, mentions};
use crate::rig::Rig;

/// A cluster with the same name, node names and login as a rig's.
fn lookalike() -> Result<Simulator> {
    Simulator::with_least_role(Options { version: Version::V8, ..Options::default() })
}

#[test]
fn another_cluster_at_a_nodes_address_is_not_believed() -> Result<()> {
    let rig = Rig::<Proxmox<LocalStorage>>::new("lookalike")?;
    let other = lookalike()?;
    rig.create(&rig.stopped_vm("db"))?;
    // The provider tries each node's own address, at the endpoint's port.
    let mut address = rig.simulator()?.address("pve1");
    address.set_port(rig.hypervisor.address.port());
    // If the address is taken, another test's cluster has it, and that serves as well.
    if let Ok(listener) = TcpListener::bind(address) {
        other.also_serve("pve1", listener)?;
    }
    rig.hypervisor.proxy().cut();
    let vm = rig.kubectl.await_that("vm/db", |vm| !has_condition(vm, "Ready", "True"))?;
    assert_eq!(condition(&vm, "Ready")["status"], "Unknown", "{}", vm["status"]);
    if let Some(process) = &rig.provider_process {
        process.await_line(0, |line| mentions(line, &["WARN", &address.ip().to_string()]))?;
    }
    let is_harmless = |path: &str| path == "/access/ticket" || path.contains("/certificates/");
    assert!(other.requests().iter().all(|request| is_harmless(&request.path)));

    rig.hypervisor.proxy().reconnect();
    rig.await_ready("db", "True")?;
    rig.delete_last("db")
}

#[test]
fn nothing_is_given_up_while_the_endpoint_leads_to_another_cluster() -> Result<()> {
    let rig = Rig::<Proxmox<LocalStorage>>::new("repointed")?;
    let other = lookalike()?;
    rig.kubectl.apply(&volume("data", 2))?;
    rig.create(&rig.vm("db", with_data()))?;
    rig.await_holder(Some("db"))?;
    rig.set_volumes("db", &[])?;
    rig.await_holder(None)?;

    rig.kubectl.apply(&rig.provider(json!({"connection": other.connection()?})))?;
    let vm = rig.kubectl.await_that("vm/db", |vm| !has_condition(vm, "Ready", "True"))?;
    assert_mentions(text(&condition(&vm, "Ready")["message"]), &["endpoint", "cluster"]);
    rig.kubectl.run("delete vmvolume/data vm/db --wait=false")?;
    rig.await_report("vmvolume/data", &["endpoint", "cluster"])?;
    assert_eq!((rig.hypervisor.vms()?.len(), rig.hypervisor.volumes()?.len()), (1, 1));

    rig.kubectl.apply(&rig.provider(json!({})))?;
    rig.kubectl.await_gone("vmvolume/data")?;
    rig.kubectl.await_gone("vm/db")?;
    assert_eq!(rig.hypervisor.volumes()?, [""; 0]);
    rig.assert_nothing_left()
}

#[test]
fn a_mark_or_a_list_that_cannot_be_read_is_not_taken_for_none() -> Result<()> {
    let mut rig = Rig::<Proxmox<LocalStorage>>::bare("unreadable")?;
    let simulator = rig.simulator()?.clone();
    simulator.as_root("POST", "/cluster/firewall/groups", &[("group", "web")])?;
    rig = rig.with_provider()?;
    let vm = rig.create(&rig.stopped_vm("db"))?;
    let guest = rig.guest("db")?;
    let notes = text(&guest.config["description"]);
    rig.provider_process = None;
    rig.set_by_hand(&guest, &[("description", notes.trim_end_matches('}'))])?;
    simulator.refuse_next("GET", "/cluster/firewall/groups", 500, "the file cannot be parsed");
    let provider = rig.kubectl.watch("provider/host")?;
    rig.start_provider()?;

    let seen = rig.kubectl.await_that("vm/db", |vm| !has_condition(vm, "Ready", "True"))?;
    assert_mentions(text(&condition(&seen, "Ready")["message"]), &["notes", &vm.id]);
    let reported = provider.until(|it| it["status"].to_string().contains("cannot be parsed"))?;
    let attributes = &reported["status"]["failureDomains"][0]["attributes"];
    assert_eq!(attributes["securityGroups"], json!(["web"]));
    rig.kubectl.apply(&rig.adopting("thief", &vm.id))?;
    rig.await_report("vm/thief", &["notes", &vm.id])?;
    rig.kubectl.delete("vm/thief")?;

    rig.set_by_hand(&guest, &[("description", &notes)])?;
    rig.delete_last("db")
}

#[test]
fn a_new_provider_creates_nothing_while_an_offline_node_hides_its_vms() -> Result<()> {
    let rig = Rig::<Proxmox<LocalStorage>>::bare("hidden")?;
    let simulator = rig.simulator()?.clone();
    simulator.as_root("POST", "/nodes/pve2/qemu", &[("vmid", "1234"), ("name", "unknown")])?;
    simulator.set_node_online("pve2", false);
    let rig = rig.with_provider()?;
    rig.kubectl.apply(&rig.stopped_vm("db"))?;
    rig.await_report("vm/db", &["1234", "pve2"])?;
    assert_eq!(rig.count_tasks("qmclone")?, 0);
    simulator.set_node_online("pve2", true);
    rig.await_ready("db", "True").map(drop)
}

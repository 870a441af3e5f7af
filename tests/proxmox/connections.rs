//! Logins, certificates, quorum and other nodes' addresses.

use anyhow::Result;
use banlieue_lab::kubectl::condition;
use banlieue_lab::pve::{PASSWORD, TOKEN_ID, USER};
use serde_json::{Value, json};

use super::{LocalStorage, Proxmox, SharedStorage};
use crate::conformance::Hypervisor;
use crate::facts::{assert_contains, assert_mentions, mentions, reports};
use crate::rig::{Rig, secret};

const PROVIDER: &str = "provider/host";

#[test]
fn bad_credentials_and_certificates_are_named_and_heal() -> Result<()> {
    let rig = Rig::<Proxmox<LocalStorage>>::new("logins")?;
    let simulator = rig.simulator()?;
    let cases = [
        (json!({"username": "banlieue", "password": "x"}), "USER@REALM"),
        (json!({"username": TOKEN_ID, "password": "x"}), "tokenValue"),
        (json!({"username": USER, "password": "wrong-marker"}), "Unauthorized"),
    ];
    let mut previous = Value::Null;
    for (login, fact) in cases {
        rig.kubectl.apply(&secret("login", login))?;
        // The first message has the words of the second too, so each must be a new one.
        let is_new = |provider: &Value| condition(provider, "Ready")["message"] != previous;
        let provider = rig.kubectl.await_that(PROVIDER, |it| reports(it, &[fact]) && is_new(it))?;
        previous = condition(&provider, "Ready")["message"].clone();
    }
    rig.kubectl.apply(&rig.vm("db", json!({})))?;
    rig.await_ready("db", "False")?;
    assert_eq!(simulator.requests().iter().filter(|request| request.status == 401).count(), 1);

    // As a Secret that was made from files has them.
    rig.kubectl.apply(&secret(
        "login",
        json!({"username": format!("\u{feff}{USER}\r\n"), "password": format!("{PASSWORD}\n")}),
    ))?;
    rig.await_ready("db", "True")?;
    let log = rig.provider_process.iter().flat_map(|process| process.lines()).collect::<String>();
    assert!(!log.contains("wrong-marker") && !log.contains(PASSWORD));

    let other_ca = std::fs::read_to_string(rig.installation.cluster.folder.join("ca.crt"))?;
    rig.kubectl.apply(&rig.provider(json!({"connection": {"caBundle": {"inline": other_ca}}})))?;
    assert_mentions(
        rig.kubectl.await_condition(PROVIDER, "Ready", "Unauthorized")?,
        &["spec.connection.caBundle"],
    );
    rig.kubectl.apply(
        &rig.provider(json!({"connection": {"caBundle": null, "insecureSkipTLSVerify": true}})),
    )?;
    assert_mentions(
        rig.kubectl.await_condition(PROVIDER, "Ready", "True")?,
        &["insecureSkipTLSVerify"],
    );
    rig.delete_last("db")
}

#[test]
fn an_expired_ticket_is_renewed_without_a_failure() -> Result<()> {
    let rig = Rig::<Proxmox<LocalStorage>>::new("tickets")?;
    rig.create(&rig.stopped_vm("db"))?;
    rig.simulator()?.expire_tickets();
    rig.set_power("db", "PoweredOn")?;
    let logins = rig
        .simulator()?
        .requests()
        .into_iter()
        .filter(|request| request.params.get("username").is_some_and(|user| user == USER));
    assert_eq!(logins.count(), 2);
    assert!(
        !rig.provider_process
            .iter()
            .flat_map(|process| process.lines())
            .any(|line| mentions(&line, &["credentials"]))
    );
    Ok(())
}

#[test]
fn without_quorum_nothing_counts_as_gone_and_all_goes_on_afterwards() -> Result<()> {
    let rig = Rig::<Proxmox<SharedStorage>>::new("quorum")?;
    let old = rig.create(&rig.vm("old", json!({})))?;
    let simulator = rig.simulator()?;
    let upload = simulator.hold_next_task("imgcopy");
    rig.kubectl.apply(&rig.vm("new", json!({})))?;
    upload.reached()?;
    simulator.set_quorum(false);
    drop(upload);
    rig.kubectl.run("delete vm/old --wait=false")?;
    assert_contains(rig.await_ready("new", "ConnectFailed")?, "quorum");
    assert_mentions(
        rig.kubectl.await_condition(PROVIDER, "ProviderReachable", "False")?,
        &["quorum"],
    );
    rig.kubectl.await_that("vm/old", |vm| vm["status"].to_string().contains("quorum"))?;
    assert!(rig.hypervisor.vms()?.iter().any(|vm| vm.id == old.id));

    simulator.set_quorum(true);
    rig.kubectl.await_gone("vm/old")?;
    rig.await_ready("new", "True")?;
    assert_eq!((rig.hypervisor.vms()?.len(), rig.count_tasks("qmclone")?), (1, 2));
    rig.delete_last("new")
}

#[test]
fn other_nodes_are_asked_when_the_endpoint_fails() -> Result<()> {
    let mut rig = Rig::<Proxmox<LocalStorage>>::new("fallback")?;
    let simulator = rig.simulator()?.clone();
    rig.kubectl.apply(&rig.provider(json!({"connection": simulator.connection()?})))?;
    rig.kubectl.await_condition(PROVIDER, "Ready", "True")?;
    rig.create(&rig.vm_on("db", "pve2"))?;

    // The endpoint's node also has the template, so the next VM comes from its copy.
    simulator.set_node_online("pve1", false);
    rig.kubectl.apply(&rig.vm_on("learned", "pve2"))?;
    rig.await_ready("learned", "True")?;

    rig.provider_process = None;
    let fallback = format!("https://{}/", simulator.address("pve3"));
    rig.kubectl.apply(&rig.provider(json!({"connection": simulator.connection()?, "proxmox": {"fallbackEndpoints": [fallback]}})))?;
    rig.start_provider()?;
    rig.kubectl.delete("vm --all")?;
    simulator.set_node_online("pve1", true);
    rig.kubectl
        .await_that(PROVIDER, |provider| !provider["status"].to_string().contains("Offline"))?;
    rig.assert_nothing_left()
}

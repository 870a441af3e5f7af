//! The copies of a local guest data CD that high availability needs.

use anyhow::{Result, ensure};
use banlieue_lab::kubectl::text;
use banlieue_lab::process::poll;
use serde_json::json;

use super::safeguards::{ALL, RULES};
use super::user_data::finish_boot;
use super::{Proxmox, SharedStorage};
use crate::rig::{Rig, merged, secret};

const TOKEN: &str = "join-token-4711";

type Cluster = Rig<Proxmox<SharedStorage>>;

/// The VM `db` runs on pve3, since the provider talks to pve1, and may not yet run elsewhere.
fn prepare(name: &str) -> Result<Cluster> {
    let rig = Cluster::new(name)?;
    rig.use_ha_with("ceph", "local")?;
    rig.kubectl
        .apply(&secret("boot", json!({"user-data": format!("#cloud-config\ntoken: {TOKEN}")})))?;
    let spec =
        json!({"userData": {"secretRef": {"name": "boot"}}, "updatePolicy": {"class": "Follow"}});
    rig.create(&merged(rig.vm_on("db", "pve3"), json!({"spec": spec})))?;
    Ok(rig)
}

#[test]
fn a_local_cd_is_on_every_node_that_ha_may_use() -> Result<()> {
    let rig = prepare("ha-cd")?;
    let simulator = rig.simulator()?;
    rig.edit(json!({"placement": null}))?;
    // Each node that has a CD has just the one that is in the drive.
    let await_cds = |nodes: &str, has_token: bool| {
        poll(|| {
            let volume = rig.guest("db")?.volume("scsi30");
            for node in ALL.split(',') {
                let files = simulator.as_root(
                    "GET",
                    &format!("/nodes/{node}/storage/local/content"),
                    &[("content", "iso")],
                )?;
                let files = Vec::from_iter(
                    files.as_array().into_iter().flatten().map(|it| text(&it["volid"])),
                );
                ensure!(
                    files == Vec::from_iter(nodes.contains(node).then(|| volume.clone())),
                    "{node} has {files:?}"
                );
                let content = simulator.file(node, &volume);
                ensure!(
                    content
                        .is_none_or(|it| String::from_utf8_lossy(&it).contains(TOKEN) == has_token)
                );
            }
            Ok(())
        })
    };
    let await_on =
        |node: &str| rig.await_status("vm/db", &format!(r#""failureDomain":"host-{node}""#));
    rig.kubectl.await_condition("vm/db", "HighlyAvailable", "True")?;
    rig.await_column(RULES, "nodes", &[ALL])?;
    await_cds(ALL, true)?;
    finish_boot(&rig, "db")?;
    rig.kubectl.await_condition("vm/db", "UserDataRemoved", "True")?;
    await_cds(ALL, false)?;

    let first = rig.guest("db")?;
    let others = Vec::from_iter(ALL.split(',').filter(|node| *node != first.node));
    simulator.set_node_online(&first.node, false);
    simulator.fail_over(first.vmid as u32, others[0]);
    await_on(others[0])?;
    simulator.set_node_online(&first.node, true);
    rig.edit(
        json!({"placement": {"failureDomainSelector": {"matchLabels": {"host": others[1]}}}}),
    )?;
    await_on(others[1])?;
    await_cds(others[1], false)?;
    rig.edit(json!({"placement": null}))?;
    await_cds(ALL, false)?;
    rig.set_ha(false)?;
    await_cds(others[1], false)?;
    rig.set_ha(true)?;
    await_cds(ALL, false)?;
    rig.delete_last("db")
}

#[test]
fn a_node_that_takes_no_copy_is_left_out_and_holds_up_nothing() -> Result<()> {
    let rig = prepare("ha-cd-full")?;
    for _ in 0..100 {
        rig.simulator()?.refuse_next("POST", "/pve2/storage/local/upload", 400, "no space left");
    }
    rig.edit(json!({"placement": null}))?;
    rig.await_column(RULES, "nodes", &["pve1,pve3"])?;
    rig.await_report("vm/db", &["pve2", "no space left"])?;
    finish_boot(&rig, "db")?;
    rig.kubectl.await_condition("vm/db", "UserDataRemoved", "True")?;
    rig.delete_last("db")
}

#[test]
fn every_copy_is_listed_once_the_vm_has_vanished() -> Result<()> {
    let rig = prepare("ha-cd-vanished")?;
    rig.edit(json!({"placement": null}))?;
    rig.await_column(RULES, "nodes", &[ALL])?;
    rig.simulator()?.remove_config(rig.guest("db")?.vmid as u32);
    rig.await_ready("db", "BackendMissing")?;
    rig.kubectl.delete("vm/db")?;
    rig.kubectl.await_that("provider/host", |it| {
        let listed = it["status"]["leftovers"].as_array().into_iter().flatten();
        listed.filter(|file| text(&file["path"]).ends_with("seed.iso")).count() == 3
    })?;
    Ok(())
}

//! User data from a Secret leaves the ISO storage once the guest has read it.

use anyhow::{Context, Result};
use banlieue_lab::kubectl::text;
use banlieue_lab::pve::Guest as Behaviour;
use serde_json::{Value, json};

use super::{LocalStorage, Proxmox, Setting};
use crate::rig::{Rig, merged, secret};

type Local = Rig<Proxmox<LocalStorage>>;

const TOKEN: &str = "join-token-4711";

fn with_secret(rig: &Local, name: &str, node: &str, retain: bool) -> Value {
    let user_data = json!({"secretRef": {"name": "boot"}, "retain": retain});
    merged(rig.vm_on(name, node), json!({"spec": {"userData": user_data}}))
}

fn prepare(name: &str) -> Result<Local> {
    let rig = Local::new(name)?;
    rig.kubectl
        .apply(&secret("boot", json!({"user-data": format!("#cloud-config\ntoken: {TOKEN}")})))?;
    Ok(rig)
}

/// Lets cloud-init end its first boot.
pub(super) fn finish_boot<S: Setting>(rig: &Rig<Proxmox<S>>, vm: &str) -> Result<()> {
    let guest = rig.guest(vm)?;
    let uuid = text(&guest.config["smbios1"]).replace("uuid=", "");
    let path = format!("/var/lib/cloud/instances/{uuid}/boot-finished").leak();
    let behaviour = Behaviour { file: Some((path, "")), ..Behaviour::default() };
    rig.simulator()?.set_guest(guest.vmid.try_into()?, behaviour);
    Ok(())
}

fn content(rig: &Local, node: &str, volume: &str) -> Result<String> {
    let bytes = rig.simulator()?.file(node, volume).context("no such CD")?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// Every CD on every node that has the token.
fn cds_with_token(rig: &Local) -> Result<Vec<String>> {
    let mut found = Vec::new();
    for node in ["pve1", "pve2", "pve3"] {
        for file in
            rig.hypervisor.scope.api.list(&format!("/nodes/{node}/storage/local/content"))?
        {
            let volume = text(&file["volid"]);
            found.extend(content(rig, node, &volume)?.contains(TOKEN).then_some(volume));
        }
    }
    Ok(found)
}

#[test]
fn user_data_goes_after_proof_and_no_migration_brings_it_back() -> Result<()> {
    let rig = prepare("user-data")?;
    let vm = rig.create(&with_secret(&rig, "db", "pve1", false))?;
    rig.create(&with_secret(&rig, "kept", "pve1", true))?;
    finish_boot(&rig, "kept")?;
    let first = rig.guest("db")?;
    let kept = rig.guest("kept")?.volume("scsi30");
    rig.kubectl.await_condition("vm/db", "GuestReady", "True")?;
    rig.kubectl.await_condition("vm/db", "UserDataRemoved", "False")?;
    assert_eq!(cds_with_token(&rig)?.len(), 2);

    // A clone that is made by hand has the same CD in its drive.
    rig.hypervisor.call("POST", &vm, "/clone", &[("newid", "500"), ("name", "by-hand")])?;
    finish_boot(&rig, "db")?;
    rig.kubectl.await_condition("vm/db", "UserDataRemoved", "True")?;
    let assert_only_meta_data = |node: &str| {
        let guest = rig.guest("db")?;
        let uuid = text(&guest.config["smbios1"]).replace("uuid=", "");
        assert!(content(&rig, node, &guest.volume("scsi30"))?.contains(&uuid));
        assert_eq!(
            (cds_with_token(&rig)?, &guest.config["boot"]),
            (vec![kept.clone()], &first.config["boot"])
        );
        anyhow::Ok(())
    };
    assert_only_meta_data("pve1")?;
    let simulator = rig.simulator()?;
    for action in ["start", "stop"] {
        simulator.as_root("POST", &format!("/nodes/pve1/qemu/500/status/{action}"), &[])?;
    }
    simulator.as_root("DELETE", "/nodes/pve1/qemu/500", &[])?;

    rig.kubectl.apply(&with_secret(&rig, "db", "pve2", false))?;
    rig.kubectl
        .await_that("vm/db", |vm| vm["status"]["scheduled"]["failureDomain"] == "host-pve2")?;
    assert_only_meta_data("pve2")?;
    rig.set_power("db", "PoweredOff")?;
    rig.set_power("db", "PoweredOn")?;
    rig.kubectl.await_condition("vm/db", "UserDataRemoved", "True")?;
    rig.kubectl.delete("vm --all")?;
    rig.assert_nothing_left()
}

#[test]
fn a_vm_is_no_image_and_a_template_that_was_created_from_one_passes_on_no_user_data() -> Result<()>
{
    let rig = prepare("golden")?;
    let vm = rig.create(&with_secret(&rig, "db", "pve1", true))?;
    let use_image = |vmid: &str| {
        let source = json!({"kind": "Template", "ref": vmid, "providerClass": rig.name});
        rig.kubectl.apply(&rig.image(json!({"sources": [source]})))
    };
    use_image(&vm.id)?;
    rig.await_report(&rig.image_name(), &["qm template", &vm.id])?;

    rig.hypervisor.call("POST", &vm, "/clone", &[("newid", "500"), ("name", "golden")])?;
    rig.simulator()?.as_root("POST", "/nodes/pve1/qemu/500/template", &[])?;
    use_image("500")?;
    rig.await_image("True")?;
    rig.create(&rig.vm_on("other", "pve1"))?;
    let theirs = rig.guest("db")?.volume("scsi30");
    let config = rig.guest("other")?.config;
    assert!(!config.to_string().contains(&theirs), "{config}");
    Ok(())
}

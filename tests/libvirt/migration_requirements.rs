//! What a migration needs from the two hosts: certificates, a network that spans them, and a domain
//! with nothing that would be dropped.

use anyhow::{Context, Result, ensure};
use banlieue_lab::kubectl::{condition, has_condition, text};
use banlieue_lab::process::{poll, shell};
use serde_json::{Value, json};

use super::hosts::Hosts;
use crate::conformance::Hypervisor;
use crate::conformance::migrations::TwoDomains;
use crate::conformance::volumes::{volume, with_data};
use crate::facts::{assert_contains, assert_mentions};
use crate::rig::{merged, secret};

impl Hosts {
    fn discovery_warnings(&self, index: usize) -> Result<String> {
        let host = self.host(index);
        let pools = host.virsh("pool-list --all --name")?;
        let outcome = self.rig.banlieue(&format!("discover {}", host.host.virsh.uri()), 0)?;
        assert_eq!(host.virsh("pool-list --all --name")?, pools);
        Ok(Vec::from_iter(outcome.stderr.split_whitespace()).join(" "))
    }
}

#[test]
fn a_host_without_certificates_takes_a_vm_only_if_both_allow_plain() -> Result<()> {
    let hosts = Hosts::prepare("plain")?;
    let spec = json!({"migrationPolicy": "manual", "desiredPowerState": "PoweredOff"});
    hosts.rig.create(&hosts.rig.vm("db", merged(hosts.only_in(0), spec)))?;
    hosts.host(1).host.remove_qemu_certificates()?;

    for index in [0, 1] {
        assert_contains(hosts.refusal(1)?, "migrationTransport");
        assert_eq!(
            (hosts.vms_by_domain()?, hosts.host(1).files()?),
            ([vec!["PoweredOff"], vec![]], vec![])
        );
        hosts.configure(index, json!({"libvirt": {"migrationTransport": "Plain"}}))?;
    }
    hosts.migrate(1)?;
    assert_eq!(hosts.vms_by_domain()?, [vec![], vec!["PoweredOff"]]);

    let [equipped, bare] = [hosts.discovery_warnings(0)?, hosts.discovery_warnings(1)?];
    assert!(!equipped.contains("/etc/pki"), "{equipped}");
    assert_contains(&bare, "/etc/pki/qemu");
    assert_contains(&bare, "server-key.pem");
    hosts.rig.kubectl.delete("vm/db")
}

#[test]
fn a_guest_on_a_host_only_network_migrates_at_a_restart_and_gets_a_new_address() -> Result<()> {
    let hosts = Hosts::prepare("host-only")?;
    for index in [0, 1] {
        hosts.set_network(index, json!({"network": "default"}))?;
    }
    let kubectl = &hosts.rig.kubectl;
    let boot_id = hosts.boot(json!({}))?;
    let await_address_on = |index: usize| {
        let subnet = format!("10.214.{}.", hosts.host(index).host.number);
        let address = |vm: &Value| text(&vm["status"]["addresses"][0]["address"]);
        let vm = kubectl.await_that("vm/db", |vm| address(vm).starts_with(&subnet))?;
        let inside = hosts.guest(index).run("ip address show eth0")?;
        assert_contains(inside, &format!("inet {}/", address(&vm)));
        anyhow::Ok(())
    };
    await_address_on(0)?;

    hosts.set_maintenance(0, Some("Drain"))?;
    let vm = kubectl.await_that("vm/db", |vm| {
        has_condition(vm, "Migrating", "MoveNeedsRestart") || hosts.is_placed_on(vm, 1)
    })?;
    assert_eq!(hosts.vms_by_domain()?, [vec!["PoweredOn"], vec![]]);
    assert_mentions(text(&condition(&vm, "Migrating")["message"]), &["network", "default"]);
    hosts.assert_runs_only_on(0, &boot_id)?;

    hosts.rig.edit(json!({"updatePolicy": {"restart": "Automatic"}}))?;
    hosts.await_arrival("db", 1)?;
    await_address_on(1)?;
    let new_boot_id = hosts.guest(1).boot_id()?;
    assert_ne!(new_boot_id, boot_id);
    hosts.assert_runs_only_on(1, &new_boot_id)?;
    assert_mentions(hosts.discovery_warnings(0)?, &["network", "default"]);
    kubectl.delete("vm/db")
}

#[test]
fn a_running_vm_stays_rather_than_lose_its_checkpoints_or_its_network() -> Result<()> {
    let hosts = Hosts::prepare("checkpoints")?;
    hosts.host(0).skip_boots()?;
    let spec = merged(hosts.only_in(0), json!({"migrationPolicy": "manual"}));
    let id = hosts.rig.create(&hosts.rig.vm("db", spec))?.id;
    let source = hosts.host(0);
    source.virsh(&format!("checkpoint-create-as {id} monday"))?;
    assert_contains(hosts.refusal(1)?, "monday");
    assert_eq!(source.virsh(&format!("checkpoint-list {id} --name"))?, "monday");
    source.virsh(&format!("checkpoint-delete {id} monday"))?;

    // The bridge is that of the target's own network.
    hosts.set_network(1, json!({"bridge": "virbr0"}))?;
    assert_contains(hosts.refusal(1)?, "virbr0");
    assert_eq!(
        (hosts.vms_by_domain()?, hosts.host(1).files()?),
        ([vec!["PoweredOn"], vec![]], vec![])
    );
    hosts.rig.kubectl.delete("vm/db")
}

#[test]
fn marks_follow_a_migration_and_removed_user_data_stays_removed() -> Result<()> {
    let hosts = Hosts::prepare("marks")?;
    let rig = &hosts.rig;
    let domain = hosts.guest(0).domain;
    let user_data = secret("boot", json!({"user-data": "#cloud-config\npassword: marzipan\n"}));
    rig.kubectl.apply(&json!([user_data, volume("data", 1)]))?;
    let spec = json!({"migrationPolicy": "manual", "userData": {"secretRef": {"name": "boot"}}});
    hosts.boot(merged(with_data(), spec))?;
    // The state in the VM's mark, the volumes' marks, and the files that have the password.
    let look = |index| {
        let host = hosts.host(index);
        let mark = host.virsh(&format!("metadata {domain} https://banlieue.io/xmlns/machine/1"))?;
        let state = mark.split("state=\"").nth(1).and_then(|rest| rest.split('"').next());
        let folder = host.folder(&host.namespace)?.display().to_string();
        let find = |script| shell(&format!("cd {folder}; {script} || [ $? = 1 ]"));
        anyhow::Ok([
            state.context("the mark has no state")?.to_owned(),
            find("ls | grep ^banlieue-mark-")?,
            find("grep -l marzipan *seed.iso")?,
        ])
    };
    assert_ne!(look(0)?[2], "");

    // The tiny guest has no cloud-init, so the test leaves the file that cloud-init would.
    let instance = format!("/var/lib/cloud/instances/{}", rig.seen("db")?.id);
    hosts.guest(0).run(&format!("mkdir -p {instance}; touch {instance}/boot-finished"))?;
    let before = poll(|| {
        let seen = look(0)?;
        ensure!(seen[0].contains("removed") && !seen[1].is_empty(), "{seen:?}");
        Ok(seen)
    })?;
    assert_eq!(before[2], "");

    hosts.migrate(1)?;
    assert_eq!((look(1)?, hosts.host(0).files()?), (before, vec![]));
    rig.kubectl.delete("vm/db vmvolume/data")?;
    assert_eq!(hosts.files()?, 0);
    Ok(())
}

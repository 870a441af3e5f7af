//! Migrations between nodes.

use std::sync::Arc;

use anyhow::Result;
use banlieue_lab::kubectl::text;
use banlieue_lab::roles::Installation;
use serde_json::json;

use super::{LocalStorage, Proxmox, Setting, SharedStorage};
use crate::conformance::Hypervisor;
use crate::conformance::migrations::TwoDomains;
use crate::facts::assert_contains;
use crate::rig::{PROVIDER, Rig, merged};

pub struct Nodes<S: Setting>(pub Rig<Proxmox<S>>);

mod shared_storage {
    migration_suite!(super::Nodes<super::SharedStorage>);
}

mod local_storage {
    migration_suite!(super::Nodes<super::LocalStorage>);
}

impl<S: Setting> TwoDomains for Nodes<S> {
    type Hypervisor = Proxmox<S>;
    const SHARES_STORAGE: bool = S::IS_SHARED;

    fn prepare_in(installation: Arc<Installation>, name: &str) -> Result<Self> {
        let name = format!("{}-{name}", S::NAME);
        let rig = Rig::on(installation, Proxmox::<S>::prepare(&name)?, &name)?;
        rig.simulator()?.set_maintenance("pve3", true);
        Ok(Self(rig.with_provider()?))
    }

    fn rig(&self) -> &Rig<Proxmox<S>> {
        &self.0
    }

    fn domains(&self) -> [(&str, &str); 2] {
        [(PROVIDER, "host-pve1"), (PROVIDER, "host-pve2")]
    }

    fn vms_by_domain(&self) -> Result<[Vec<&'static str>; 2]> {
        let mut vms_by_domain = [Vec::new(), Vec::new()];
        for vm in self.0.hypervisor.vms()? {
            vms_by_domain[usize::from(self.0.hypervisor.scope.guest(&vm)?.node == "pve2")]
                .push(vm.power);
        }
        Ok(vms_by_domain)
    }

    fn files(&self) -> Result<usize> {
        Ok(self.0.hypervisor.files()?.len())
    }
}

#[test]
fn the_guests_cd_is_back_in_its_drive_however_a_migration_ends() -> Result<()> {
    let mut nodes = Nodes::<LocalStorage>::prepare("move-faults")?;
    nodes.0.create(
        &nodes.0.vm("db", merged(nodes.only_in(0), json!({"migrationPolicy": "manual"}))),
    )?;
    let cd = text(&nodes.0.guest("db")?.config["scsi30"]);
    let files = nodes.0.hypervisor.files()?;
    let cd = cd.split(',').next().unwrap();
    let approve = |nodes: &Nodes<_>| nodes.0.kubectl.run("annotate vm/db banlieue.io/migrate=true");
    nodes.0.edit(nodes.only_in(1))?;

    nodes.0.simulator()?.fail_next_task("qmigrate", "the link went down");
    approve(&nodes)?;
    nodes.0.kubectl.await_condition("vm/db", "Migrating", "MoveFailed")?;
    assert_eq!(
        (nodes.vms_by_domain()?, nodes.0.hypervisor.files()?),
        ([vec!["PoweredOn"], vec![]], files)
    );
    assert_contains(text(&nodes.0.guest("db")?.config["scsi30"]), cd);

    let hold = nodes.0.simulator()?.hold_next_task_midway("qmigrate");
    approve(&nodes)?;
    hold.reached()?;
    nodes.0.start_provider()?;
    drop(hold);
    nodes.await_arrival("db", 1)?;
    assert!(nodes.0.hypervisor.files()?.iter().all(|file| file.starts_with("pve2 ")));
    assert_contains(text(&nodes.0.guest("db")?.config["scsi30"]), cd);
    assert_eq!((nodes.0.count_tasks("qmigrate")?, nodes.0.count_tasks("qmstart")?), (2, 1));
    nodes.0.delete_last("db")
}

#[test]
fn a_vm_with_a_hosts_device_migrates_at_its_restart_and_a_migration_by_hand_stands() -> Result<()> {
    let nodes = Nodes::<SharedStorage>::prepare("move-restart")?;
    let rig = &nodes.0;
    let vm = rig.create(
        &rig.vm("db", merged(nodes.only_in(0), json!({"desiredPowerState": "PoweredOff"}))),
    )?;
    rig.hypervisor.call("PUT", &vm, "/config", &[("usb0", "mapping=dongle")])?;
    rig.set_power("db", "PoweredOn")?;
    rig.edit(nodes.only_in(1))?;
    assert_contains(rig.kubectl.await_condition("vm/db", "Migrating", "MoveNeedsRestart")?, "usb0");
    assert_contains(
        rig.kubectl.await_condition("vm/db", "RestartRequired", "True")?,
        "failureDomain",
    );
    assert_eq!(rig.count_tasks("qmigrate")?, 0);
    rig.edit(json!({"updatePolicy": {"restart": "Automatic"}}))?;
    nodes.await_arrival("db", 1)?;
    assert_eq!(
        (nodes.vms_by_domain()?, rig.count_tasks("qmstart")?),
        ([vec![], vec!["PoweredOn"]], 2)
    );

    rig.edit(json!({"placement": null}))?;
    rig.hypervisor.call("PUT", &vm, "/config", &[("delete", "scsi30")])?;
    rig.hypervisor.call("POST", &vm, "/migrate", &[("target", "pve1"), ("online", "1")])?;
    nodes.await_arrival("db", 0)?;
    assert_eq!(rig.count_tasks("qmigrate")?, 2);
    rig.delete_last("db")
}

#[test]
fn a_shared_cd_stays_when_its_storage_has_no_status() -> Result<()> {
    let nodes = Nodes::<SharedStorage>::prepare("no-status")?;
    let rig = &nodes.0;
    let simulator = nodes.0.simulator()?;
    rig.create(&rig.vm("db", json!({"migrationPolicy": "automatic"})))?;
    let guest = rig.guest("db")?;
    let files = rig.hypervisor.files()?;
    let source = usize::from(guest.node == "pve2");
    simulator.set_storage_statistics(&guest.node, false);
    rig.hypervisor.proxy().await_polls(2)?;
    nodes.set_maintenance(source, Some("Drain"))?;
    nodes.await_arrival("db", 1 - source)?;
    assert_eq!(rig.hypervisor.files()?, files);
    rig.set_power("db", "PoweredOff")?;
    rig.set_power("db", "PoweredOn")?;
    rig.delete_last("db")
}

#[test]
fn a_migration_that_fails_at_its_end_is_reported() -> Result<()> {
    let nodes = Nodes::<SharedStorage>::prepare("move-problems")?;
    let rig = &nodes.0;
    rig.create(&rig.vm("db", nodes.only_in(0)))?;
    rig.simulator()?.fail_next_migration_at_its_end("stopping vm failed - got timeout");
    rig.edit(nodes.only_in(1))?;
    nodes.await_arrival("db", 1)?;
    rig.kubectl.await_that("events", |event| {
        event["reason"] == "MoveFailed" && text(&event["message"]).contains("stopping vm failed")
    })?;
    rig.delete_last("db")
}

#[test]
fn a_migration_is_followed_though_its_machine_is_edited_as_it_begins() -> Result<()> {
    let nodes = Nodes::<LocalStorage>::prepare("move-edited")?;
    let rig = &nodes.0;
    let simulator = nodes.0.simulator()?;
    rig.create(&rig.vm("db", merged(nodes.only_in(0), json!({"migrationPolicy": "manual"}))))?;
    rig.edit(nodes.only_in(1))?;
    // The CD is uploaded in the pass that starts the task, so that pass cannot write its status.
    let upload = simulator.hold_next_task("imgcopy");
    simulator.fail_next_task("qmigrate", "the link went down");
    rig.kubectl.run("annotate vm/db banlieue.io/migrate=true")?;
    upload.reached()?;
    rig.kubectl.run(&format!("annotate {} example.com/edited=yes", rig.machine("db")))?;
    drop(upload);
    assert_contains(
        rig.kubectl.await_condition("vm/db", "Migrating", "MoveFailed")?,
        "the link went down",
    );
    assert_eq!((rig.count_tasks("qmigrate")?, &*rig.guest("db")?.node), (1, "pve1"));
    rig.delete_last("db")
}

#[test]
fn a_spare_cd_on_a_node_that_went_offline_is_named_when_the_vm_is_deleted() -> Result<()> {
    let nodes = Nodes::<LocalStorage>::prepare("move-spare")?;
    let rig = &nodes.0;
    let simulator = nodes.0.simulator()?;
    rig.create(&rig.vm("db", nodes.only_in(0)))?;
    let cd = rig.guest("db")?.volume("scsi30");
    let hold = simulator.hold_next_task_midway("qmigrate");
    rig.edit(nodes.only_in(1))?;
    hold.reached()?;
    simulator.set_node_online("pve2", false);
    drop(hold);
    rig.await_status(&rig.machine("db"), "connect to destination")?;
    rig.kubectl.delete("vm/db")?;
    let provider = rig.await_status("provider/host", &cd)?;
    assert_eq!(provider["status"]["leftovers"][0]["failureDomain"], "host-pve2");
    assert!(simulator.file("pve2", &cd).is_some() && simulator.file("pve1", &cd).is_none());
    Ok(())
}

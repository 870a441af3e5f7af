use anyhow::{Context, Result};
use banlieue_lab::kubectl::{has_condition, text};
use serde_json::{Value, json};

use super::Hypervisor;
use crate::environment::TestCluster;
use crate::facts::assert_contains;
use crate::rig::{PROVIDER, Rig, as_restored, merged};

const ID: &str = "banlieue.io/machine-id";

pub fn foreign_vms_and_clones_are_left_alone<H: Hypervisor>() -> Result<()> {
    let rig = Rig::<H>::without_boots("strangers")?;
    let foreign_vm = rig.hypervisor.create_foreign_vm("taken")?;
    let foreign_files = rig.hypervisor.files()?;
    rig.kubectl.apply(&rig.vm("taken", json!({})))?;
    assert_contains(rig.await_ready("taken", "VMNameConflict")?, &foreign_vm.name);
    rig.kubectl.delete("vm/taken")?;

    let vm = rig.create(&rig.stopped_vm("db"))?;
    let clone = rig.hypervisor.clone_vm(&vm)?;
    rig.hypervisor.rename(&vm)?;
    rig.set_power("db", "PoweredOn")?;
    assert_eq!(rig.seen("db")?.id, vm.id);
    rig.kubectl.delete("vm/db")?;
    assert_eq!(
        (rig.hypervisor.vms()?, rig.hypervisor.files()?),
        (vec![clone, foreign_vm], foreign_files)
    );
    Ok(())
}

pub fn awkward_names_work_and_do_not_collide<H: Hypervisor>() -> Result<()> {
    let one = Rig::<H>::without_boots("a-b")?;
    let two = Rig::<H>::new("a")?;
    let long = |last| format!("{}.{}{last}", "l".repeat(100), "o".repeat(151));
    let names = ["c".into(), "db.example.test".into(), long('1'), long('2')];
    assert_eq!(names[2].len(), 253);
    for name in &names {
        one.create(&one.stopped_vm(name))?;
    }
    one.set_power(&names[2], "PoweredOn")?;
    let neighbour = two.create(&two.stopped_vm("b-c"))?;
    assert_eq!(one.hypervisor.vms()?.len(), names.len());

    one.kubectl.delete("vm --all")?;
    one.assert_nothing_left()?;
    assert_eq!(two.hypervisor.vms()?, [neighbour]);
    two.delete_last("b-c")
}

pub fn a_deleted_or_replaced_object_finds_its_vm_again<H: Hypervisor>() -> Result<()> {
    let rig = Rig::<H>::new("objects")?;
    let vm = rig.create(&rig.stopped_vm("db"))?;
    let before = (vec![vm.clone()], rig.hypervisor.files()?);
    let original = rig.kubectl.get("vm/db")?;

    let old_uid = rig.kubectl.get(&rig.machine("db"))?["metadata"]["uid"].take();
    rig.kubectl.run(&format!("delete {} --wait=false", rig.machine("db")))?;
    rig.kubectl.await_that(&rig.machine("db"), |new| {
        new["metadata"]["uid"] != old_uid && has_condition(new, "Ready", "True")
    })?;
    assert_eq!((rig.hypervisor.vms()?, rig.hypervisor.files()?), before);

    rig.kubectl.run(&format!("annotate {} {ID}- banlieue.io/placement-", rig.machine("db")))?;
    rig.kubectl.await_that(&rig.machine("db"), |machine| {
        machine["metadata"]["annotations"][ID] == original["metadata"]["annotations"][ID]
    })?;

    // `kubectl replace` drops the annotations and the finalizer.
    rig.kubectl.send("replace", &rig.stopped_vm("db"))?;
    let repaired = rig.kubectl.await_that("vm/db", |vm| vm["metadata"]["finalizers"].is_array())?;
    assert_eq!(repaired["metadata"]["annotations"], original["metadata"]["annotations"]);
    assert_eq!((rig.hypervisor.vms()?, rig.hypervisor.files()?), before);

    let copy = rig.create(&merged(as_restored(original), json!({"metadata": {"name": "copy"}})))?;
    assert_ne!(copy.id, vm.id);
    rig.kubectl.delete("vm/copy")?;
    assert_eq!((rig.hypervisor.vms()?, rig.hypervisor.files()?), before);
    rig.kubectl.delete("vm/db --cascade=foreground")?;
    rig.assert_nothing_left()
}

pub fn a_vanished_vm_is_reported_and_not_rebuilt<H: Hypervisor>() -> Result<()> {
    let rig = Rig::<H>::new("vanished")?;
    let vm = rig.create(&rig.stopped_vm("db"))?;
    rig.hypervisor.unregister(&vm)?;
    let files = rig.hypervisor.files()?;
    assert!(!files.is_empty());
    rig.await_ready("db", "BackendMissing")?;

    // A new machine knows nothing but what the VirtualMachine remembers.
    let old_uid = rig.kubectl.get(&rig.machine("db"))?["metadata"]["uid"].take();
    rig.kubectl.run(&format!("delete {} --wait=false", rig.machine("db")))?;
    rig.kubectl.await_that(&rig.machine("db"), |new| {
        new["metadata"]["uid"] != old_uid && has_condition(new, "Ready", "BackendMissing")
    })?;
    assert_eq!((rig.hypervisor.vms()?, rig.hypervisor.files()?), (vec![], files.clone()));

    // The VM may run elsewhere on these files, so they are kept and named.
    rig.kubectl.delete("vm/db")?;
    assert_eq!(rig.hypervisor.files()?, files);
    let leftovers = rig.kubectl.get(&format!("provider/{PROVIDER}"))?["status"]["leftovers"].take();
    let first = &leftovers[0];
    assert!(first["machine"] == "db" && !text(&first["command"]).is_empty(), "{leftovers}");
    assert_contains(rig.await_event("LeftBehind")?, &text(&first["command"]));
    Ok(())
}

pub fn deleted_crds_a_restore_and_a_rebuild_keep_the_one_vm<H: Hypervisor>() -> Result<()> {
    let name = format!("{}-restore", H::SETTING);
    let rig = Rig::on(H::Cluster::private()?, H::prepare(&name)?, &name)?.with_provider()?;
    let vm = rig.create(&rig.stopped_vm("db"))?;
    rig.kubectl.await_that("vm/db", |vm| {
        vm["metadata"]["annotations"]["banlieue.io/provider-id"].is_string()
    })?;
    let before = (vec![vm], rig.hypervisor.files()?);
    let backup = as_restored(rig.kubectl.get("vm/db")?);
    let lose_the_cluster = |rig: Rig<H>, crds: &str| -> Result<Rig<H>> {
        rig.installation.prepare_to_delete_crds()?;
        rig.kubectl.delete(crds)?;
        rig.kubectl.delete("crd --all")?;
        assert_eq!((rig.hypervisor.vms()?, rig.hypervisor.files()?), before);
        let Rig { installation, hypervisor, .. } = rig;
        installation.reinstall_crds()?;
        Rig::on(installation, hypervisor, &name)?.with_provider()
    };

    let rig = lose_the_cluster(rig, &format!("crd/{}.infrastructure.banlieue.io", H::MACHINE))?;
    rig.create(&backup)?;
    assert_eq!((rig.hypervisor.vms()?, rig.hypervisor.files()?), before);

    // From Git this time, so with no id.
    let rig = lose_the_cluster(rig, "crd/virtualmachines.banlieue.io")?;
    let provider = rig.kubectl.await_that(&format!("provider/{PROVIDER}"), |provider| {
        has_condition(provider, "Ready", "True")
    })?;
    assert_eq!(provider["status"]["unclaimedVMs"], json!(["db"]));
    rig.kubectl.apply(&rig.stopped_vm("db"))?;
    let message = rig.await_ready("db", "IdentityConflict")?;
    assert_eq!((rig.hypervisor.vms()?, rig.hypervisor.files()?), before);

    let remedy = message.split(' ').find(|word| word.starts_with(ID)).context("no remedy")?;
    assert_eq!(remedy, format!("{ID}={}", text(&backup["metadata"]["annotations"][ID])));
    rig.kubectl.delete("vm/db")?;
    let adopt = json!({"adopt": {"providerName": PROVIDER, "id": before.0[0].id}, "deletionPolicy": "Delete"});
    rig.create(&merged(rig.stopped_vm("db"), json!({"spec": adopt})))?;
    assert_eq!(
        rig.kubectl.get("vm/db")?["metadata"]["annotations"][ID],
        backup["metadata"]["annotations"][ID]
    );
    assert_eq!((rig.hypervisor.vms()?, rig.hypervisor.files()?), before);
    rig.kubectl.await_that(&format!("provider/{PROVIDER}"), |provider: &Value| {
        provider["status"]["unclaimedVMs"] == json!([])
    })?;
    rig.delete_last("db")
}

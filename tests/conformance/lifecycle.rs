use anyhow::Result;
use banlieue_lab::kubectl::has_condition;
use serde_json::json;

use super::Hypervisor;
use crate::environment::{Link, TestCluster};
use crate::facts::{assert_contains, reports};
use crate::rig::{PROVIDER, Rig, config_map, secret};

pub fn power_follows_the_spec_and_deletion_leaves_nothing<H: Hypervisor>() -> Result<()> {
    let rig = Rig::<H>::new("power")?;
    let vm = rig.create(&rig.vm("db", json!({})))?;
    assert_eq!(vm.power, "PoweredOn");
    let files = rig.hypervisor.files()?;

    rig.hypervisor.cut_power(&vm)?;
    rig.hypervisor.await_running(&vm)?;
    for state in ["Suspended", "PoweredOn", "Suspended", "PoweredOff", "Suspended"] {
        rig.set_power("db", state)?;
        assert_eq!(rig.seen("db")?.power, state);
        assert_eq!(rig.kubectl.get("vm/db")?["status"]["observedPowerState"], state);
    }
    assert_eq!(rig.hypervisor.files()?, files);
    rig.delete_last("db")
}

pub fn resources_apply_in_any_order<H: Hypervisor>() -> Result<()> {
    let mut rig = Rig::<H>::bare("order")?;
    let spec =
        json!({"desiredPowerState": "PoweredOff", "userData": {"secretRef": {"name": "boot"}}});
    rig.kubectl.apply(&rig.vm("db", spec))?;
    let steps = [
        ("ClassNotFound", format!("VMClass {}", rig.name), rig.class(json!({}))),
        ("ImageNotFound", format!("VMImage {}", rig.name), rig.image(json!({}))),
        ("UserDataNotFound", "Secret boot".into(), secret("boot", json!({"other": ""}))),
        (
            "UserDataNotFound",
            "user-data".into(),
            secret("boot", json!({"user-data": "#cloud-config"})),
        ),
        ("NoProviderMatched", rig.name.clone(), rig.provider(json!({}))),
    ];
    let watch = rig.kubectl.watch("vm/db")?;
    for (reason, awaited, object) in steps {
        watch.until(|vm| has_condition(vm, "Ready", reason) && reports(vm, &[reason, &awaited]))?;
        rig.kubectl.apply(&object)?;
    }
    rig.kubectl.await_condition(&format!("vmi/{}", rig.name), "Ready", "NoProviders")?;
    rig.start_provider()?;
    rig.await_ready("db", "True")?;
    rig.kubectl.await_condition(&format!("vmi/{}", rig.name), "Ready", "True")?;
    assert_eq!(rig.hypervisor.vms()?.len(), 1);
    for reason in ["ClassNotFound", "Scheduled", "Provisioned", "Ready"] {
        rig.kubectl.await_that("events", |event| {
            event["reason"] == reason && event["involvedObject"]["name"] == "db"
        })?;
    }

    rig.kubectl.delete("vm/db")?;
    rig.kubectl.await_gone("secret --selector=banlieue.io/owned-by=db")?;
    rig.kubectl.delete(&format!("provider/{PROVIDER}"))?;
    rig.kubectl.await_that(&format!("vmi/{}", rig.name), |image| {
        image["status"]["perProvider"].is_null()
    })?;
    Ok(())
}

pub fn an_edit_that_is_not_applied_is_reported<H: Hypervisor>() -> Result<()> {
    let rig = Rig::<H>::new("edits")?;
    rig.kubectl.apply(&config_map("boot", json!({"user-data": "#cloud-config"})))?;
    let spec =
        json!({"desiredPowerState": "PoweredOff", "userData": {"configMapRef": {"name": "boot"}}});
    rig.create(&rig.vm("db", spec))?;
    let files = rig.hypervisor.files()?;
    let await_note = |facts: &[&str]| {
        rig.kubectl
            .await_that("vm/db", |vm| has_condition(vm, "Synced", "False") && reports(vm, facts))
    };

    // The class is pinned, so only the override reaches the VM.
    rig.kubectl.apply(&rig.class(json!({"hardware": {"memoryMiB": 512}})))?;
    rig.edit(json!({"hardwareOverride": {"cpus": 2}}))?;
    rig.kubectl.await_condition("vm/db", "Synced", "True")?;
    let hardware = rig.hypervisor.hardware(&rig.seen("db")?)?;
    assert_eq!((hardware.cpus, hardware.memory_mib), (2, 256));

    rig.kubectl.apply(&config_map("boot", json!({"user-data": "#cloud-config\nchanged: true"})))?;
    await_note(&["NotApplied", "user data"])?;
    rig.kubectl.delete("configmap/boot")?;
    await_note(&["ConfigMap", "boot"])?;
    rig.kubectl.patch(
        "vm/db",
        &json!({"spec": {"placement": {"providerSelector": {"matchLabels": {"a": "b"}}}}}),
    )?;
    assert_contains(
        rig.kubectl.await_condition("vm/db", "PlacementValid", "False")?,
        "providerSelector",
    );

    rig.set_power("db", "PoweredOn")?;
    assert_eq!((rig.seen("db")?.power, rig.hypervisor.files()?), ("PoweredOn", files));
    rig.delete_last("db")
}

pub fn a_pause_holds_everything<H: Hypervisor>() -> Result<()> {
    let rig = Rig::<H>::new("pause")?;
    let vm = rig.create(&rig.stopped_vm("db"))?;
    let pause_provider = |paused| {
        rig.kubectl.patch(&format!("provider/{PROVIDER}"), &json!({"spec": {"paused": paused}}))
    };

    pause_provider(true)?;
    rig.kubectl.await_condition(&rig.machine("db"), "Paused", "True")?;
    rig.kubectl.patch("vm/db", &json!({"spec": {"desiredPowerState": "PoweredOn"}}))?;
    rig.kubectl.await_that(&rig.machine("db"), |machine| {
        machine["spec"]["desiredPowerState"] == "PoweredOn"
            && has_condition(machine, "Paused", "True")
    })?;
    assert_eq!(rig.hypervisor.vms()?, [vm]);
    pause_provider(false)?;
    rig.await_ready("db", "True")?;

    rig.kubectl.patch("vm/db", &json!({"spec": {"paused": true}}))?;
    rig.kubectl.await_condition(&rig.machine("db"), "Paused", "True")?;
    rig.kubectl.run("delete vm/db --wait=false")?;
    rig.kubectl.await_condition("vm/db", "Paused", "True")?;
    assert!(rig.kubectl.get(&rig.machine("db"))?["metadata"]["deletionTimestamp"].is_null());
    rig.kubectl.patch("vm/db", &json!({"spec": {"paused": false}}))?;
    rig.kubectl.await_gone("vm/db")?;
    rig.assert_nothing_left()
}

pub fn a_settled_vm_causes_no_requests<H: Hypervisor>() -> Result<()> {
    let name = format!("{}-quiet", H::SETTING);
    let mut rig =
        Rig::on(H::Cluster::shared()?, H::prepare_alone(&name)?, &name)?.with_provider()?;
    rig.kubectl.apply(&secret("boot", json!({"user-data": "#cloud-config"})))?;
    rig.create(&rig.vm(
        "db",
        json!({"desiredPowerState": "PoweredOff", "userData": {"secretRef": {"name": "boot"}}}),
    ))?;
    let proxy = rig.hypervisor.proxy().clone();
    let requests = |rig: &Rig<H>| -> Result<Vec<String>> {
        let mut all = rig.installation.role_requests()?;
        all.retain(|request| request.contains(&rig.name));
        Ok(all)
    };
    // A provider that starts has to fill its caches.
    let except_lists =
        |all: Vec<String>| Vec::from_iter(all.into_iter().filter(|it| !it.starts_with("list ")));

    proxy.await_polls(3)?;
    let settled = requests(&rig)?;
    let changes = proxy.counts().changes;
    assert!(!settled.is_empty(), "the roles' requests are not logged");
    // This is long enough to take in a rediscovery.
    proxy.await_polls(8)?;
    assert_eq!(requests(&rig)?, settled);

    rig.start_provider()?;
    proxy.await_polls(4)?;
    assert_eq!(except_lists(requests(&rig)?), except_lists(settled));
    assert_eq!(proxy.counts().changes, changes);
    rig.delete_last("db")
}

pub fn a_vm_that_may_stay_off_is_started_only_when_asked<H: Hypervisor>() -> Result<()> {
    let mut rig = Rig::<H>::without_boots("stay")?;
    let vm = rig.create(&rig.vm("db", json!({"onGuestShutdown": "Stay"})))?;
    rig.provider_process = None;
    rig.hypervisor.cut_power(&vm)?;
    rig.start_provider()?;
    rig.await_ready("db", "Stopped")?;
    assert_eq!(rig.seen("db")?.power, "PoweredOff");

    rig.set_power("db", "PoweredOff")?;
    rig.set_power("db", "PoweredOn")?;
    assert_eq!(rig.seen("db")?.power, "PoweredOn");
    rig.delete_last("db")
}

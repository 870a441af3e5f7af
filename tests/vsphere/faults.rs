//! Logins, running and failed tasks, and the form of every request.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result};
use banlieue_lab::checkout;
use banlieue_lab::http::{FileServer, Page};
use banlieue_lab::kubectl::{condition, has_condition, text};
use banlieue_lab::process::poll;
use banlieue_lab::vcsim::{USER, Vcsim, check_request};
use serde_json::json;

use super::VSphere;
use super::deletion::{amend_record, delete_displaced_volume, remove_leftovers};
use super::hardware::without_template_interface;
use crate::conformance::Hypervisor;
use crate::conformance::images::{Importer, make_iso};
use crate::conformance::volumes::volume;
use crate::facts::assert_contains;
use crate::rig::{Rig, config_map, secret};

#[test]
fn a_login_that_expires_in_mid_read_is_not_a_missing_vm() -> Result<()> {
    let rig = Rig::<VSphere>::new("expiry")?;
    let front = &rig.hypervisor.front;
    let vm = rig.create(&rig.stopped_vm("db"))?;
    let watch = rig.kubectl.watch(&rig.machine("db"))?;
    watch.until(|_| true)?;
    // vcsim then answers that the VM has none of the properties.
    front.expire_login_before(">config.hardware.device<");
    rig.set_power("db", "PoweredOn")?;
    watch.until(|machine| {
        assert_eq!(condition(machine, "Ready")["status"], "True", "{}", machine["status"]);
        machine["status"]["observedPowerState"] == "PoweredOn"
    })?;

    // The watch has come back in the one new session.
    rig.hypervisor.cut_power(&vm)?;
    rig.hypervisor.await_running(&vm)?;
    assert_eq!((front.count("Login"), front.count("CloneVM_Task")), (2, 1));
    rig.delete_last("db")
}

#[test]
fn a_vm_that_goes_before_the_watch_has_shown_it_is_reported_missing() -> Result<()> {
    let rig = Rig::<VSphere>::new("unseen")?;
    let vsphere = &rig.hypervisor;
    vsphere.front.between_updates(|| vsphere.unregister(&rig.create(&rig.stopped_vm("db"))?))?;
    rig.await_ready("db", "BackendMissing")?;
    assert_eq!(vsphere.front.count("CloneVM_Task"), 1);
    rig.kubectl.delete("vm/db")?;
    remove_leftovers(&rig)?;
    rig.assert_nothing_left()
}

#[test]
fn tags_that_cannot_be_read_are_not_taken_for_none() -> Result<()> {
    let rig = Rig::<VSphere>::new("tags-down")?;
    let vsphere = &rig.hypervisor;
    let vm = rig.create(&rig.vm("db", json!({"tags": ["backup"]})))?;
    rig.await_pending(&[])?;
    vsphere.front.set_tags_down(true);
    rig.edit(json!({"tags": null}))?;
    rig.kubectl.await_condition(&rig.machine("db"), "Ready", "ConnectFailed")?;

    vsphere.front.set_tags_down(false);
    rig.await_pending(&[])?;
    assert_eq!(vsphere.hardware(&vm)?.tags, [""; 0]);

    // A deletion does not need them.
    rig.edit(json!({"tags": ["backup"]}))?;
    rig.await_pending(&[])?;
    vsphere.front.set_tags_down(true);
    rig.delete_last("db")
}

#[test]
fn a_damaged_mark_is_not_taken_for_none() -> Result<()> {
    const KEY: &str = "banlieue.machine.v1";
    let rig = Rig::<VSphere>::new("damaged-mark")?;
    let vsphere = &rig.hypervisor;
    let vm = rig.create(&rig.vm("db", json!({})))?;
    let whole = vsphere.extra_config(&vm, KEY)?;
    let damaged = &whole[..whole.len() / 2];
    vsphere.set_extra_config(&vm, KEY, damaged)?;
    rig.kubectl.apply(&rig.adopting("thief", &vm.id))?;
    rig.kubectl.run("delete vm/db --wait=false")?;
    for name in ["db", "thief"] {
        let names_key = |it: &serde_json::Value| it["status"].to_string().contains(KEY);
        rig.kubectl.await_that(&format!("vm/{name}"), names_key)?;
    }
    assert_eq!(vsphere.extra_config(&vm, KEY)?, damaged);

    vsphere.set_extra_config(&vm, KEY, &whole)?;
    rig.kubectl.await_gone("vm/db")?;
    rig.assert_nothing_left()
}

#[test]
fn a_wrong_password_is_tried_once_and_logins_are_closed() -> Result<()> {
    let mut rig = Rig::<VSphere>::new("logins")?;
    let vsphere = rig.hypervisor.clone();
    rig.create(&rig.stopped_vm("db"))?;
    rig.kubectl.apply(&secret("login", json!({"username": USER, "password": "wrong-marker"})))?;
    assert_contains(
        rig.kubectl.await_condition("provider/host", "Ready", "Unauthorized")?,
        "InvalidLogin",
    );
    for state in ["PoweredOn", "PoweredOff", "Suspended"] {
        rig.kubectl.patch("vm/db", &json!({"spec": {"desiredPowerState": state}}))?;
        rig.kubectl.await_that(&rig.machine("db"), |machine| {
            machine["spec"]["desiredPowerState"] == state
                && has_condition(machine, "Ready", "Unauthorized")
        })?;
    }
    // The login of the old password ends a second or more later, by when the watch has tried again.
    vsphere.front.await_count("Logout", 1)?;
    assert_eq!(vsphere.front.count("Login"), 2);

    rig.kubectl.apply(&secret("login", Vcsim::credentials()))?;
    rig.await_ready("db", "True")?;
    let open_logins =
        || Ok::<_, anyhow::Error>(vsphere.govc("session.ls")?.matches("banlieue/").count());
    assert_eq!(open_logins()?, 1);
    let mut provider = rig.provider_process.take().unwrap();
    provider.signal("TERM")?;
    provider.wait()?;
    assert_eq!(open_logins()?, 0);
    assert!(!provider.lines().concat().contains("wrong-marker"));
    Ok(())
}

#[test]
fn a_kill_during_a_clone_leaves_one_vm_or_after_deletion_none() -> Result<()> {
    let mut rig = Rig::<VSphere>::new("killed")?;
    let front = rig.hypervisor.front.clone();
    for (round, (task, is_deleted)) in
        [("CloneVM_Task", false), ("CloneVM_Task", true), ("ReconfigVM_Task", false)]
            .into_iter()
            .enumerate()
    {
        let running = front.hold_task(&format!("<{task}"));
        rig.kubectl.apply(&rig.vm("db", json!({})))?;
        running.reached()?;
        rig.provider_process = None;
        if is_deleted {
            rig.kubectl.run("delete vm/db --wait=false")?;
            rig.kubectl.await_that(&rig.machine("db"), |machine| {
                machine["metadata"]["deletionTimestamp"].is_string()
            })?;
        }
        rig.start_provider()?;
        rig.kubectl.await_condition(&rig.machine("db"), "Ready", "BackendBusy")?;
        running.release()?;
        if !is_deleted {
            rig.await_ready("db", "True")?;
            assert_eq!(rig.hypervisor.vms()?.len(), 1);
            rig.kubectl.delete("vm/db")?;
        }
        rig.kubectl.await_gone("vm/db")?;
        assert_eq!(front.count("CloneVM_Task"), round + 1);
        rig.assert_nothing_left()?;
    }
    Ok(())
}

#[test]
fn a_failed_task_is_named_and_only_its_step_is_tried_again() -> Result<()> {
    let rig = Rig::<VSphere>::new("failures")?;
    let front = &rig.hypervisor.front;
    let cases = [
        ("<CloneVM_Task", "NoDiskSpace", "OutOfCapacity"),
        ("<numCPUs>", "InvalidDeviceSpec", "ProvisionFailed"),
        ("finished", "DuplicateName", "VMNameConflict"),
    ];
    for (marker, fault, reason) in cases {
        front.fail_task(marker, fault, "vCenter's own words");
        let retry = (fault == "NoDiskSpace").then(|| front.hold_task("<CloneVM_Task"));
        let watch = rig.kubectl.watch(&rig.machine("db"))?;
        rig.kubectl.apply(&rig.vm("db", json!({})))?;
        let failed = watch.until(|machine| has_condition(machine, "Ready", reason))?;
        assert_contains(failed["status"].to_string(), &format!("vCenter's own words ({fault})"));
        retry.map(|retry| retry.reached().and_then(|()| retry.release())).transpose()?;
        rig.await_ready("db", "True")?;
        assert_eq!((rig.hypervisor.vms()?.len(), rig.hypervisor.files()?.len()), (1, 1));
        rig.delete_last("db")?;
    }
    assert_eq!([front.count("CloneVM_Task"), front.count("Destroy_Task")], [4, 3]);
    Ok(())
}

#[test]
fn at_rest_there_is_only_the_watch() -> Result<()> {
    let rig = Rig::<VSphere>::new("rest")?;
    rig.create(&rig.vm("db", json!({})))?;
    rig.hypervisor.proxy().await_polls(3)?;
    let before = rig.hypervisor.front.calls().len();
    // This is long enough to take in a rediscovery.
    rig.hypervisor.proxy().await_polls(17)?;
    assert_eq!(
        BTreeSet::from_iter(rig.hypervisor.front.calls().split_off(before)),
        BTreeSet::from(["WaitForUpdatesEx".into()])
    );
    Ok(())
}

/// Takes a volume back from another cluster's mark, and deletes it as a disk that cannot be registered.
fn send_the_rare_calls_for_volumes(rig: &mut Rig<VSphere>) -> Result<()> {
    let vsphere = rig.hypervisor.clone();
    rig.kubectl.apply(&volume("data", 2))?;
    rig.set_volumes("db", &["data"])?;
    rig.await_holder(Some("db"))?;
    let own = text(&rig.kubectl.get("provider/host")?["status"]["installation"]);
    let await_mark = || {
        poll(|| {
            let listing = vsphere.govc("datastore.ls banlieue-volumes")?;
            listing.lines().find(|name| name.contains(&own)).map(String::from).context("no mark")
        })
    };
    let mark = format!("banlieue-volumes/{}", await_mark()?);
    rig.provider_process = None;
    vsphere.govc(&format!("datastore.mv {mark} {}", mark.replace(&own, "0123456789")))?;
    rig.start_provider()?;
    await_mark()?;
    rig.set_volumes("db", &[])?;
    rig.await_holder(None)?;
    vsphere.front.refuse_call("<RegisterDisk", "NotSupported");
    rig.kubectl.delete("vmvolume/data")
}

/// The front checks each request as it passes. This shows that none is left out.
#[test]
fn every_method_that_the_client_has_is_sent_in_a_form_that_vcenter_7_takes() -> Result<()> {
    let rig = Rig::<VSphere>::with_vcsim("methods", "-cluster 2")?;
    without_template_interface(&rig)?;
    let mut rig = rig.with_provider()?;
    let vsphere = rig.hypervisor.clone();
    rig.kubectl.apply(&json!([
        rig.image(json!({"guestAgent": "sysprep"})),
        config_map("boot", json!({"user-data": "<a/>"}))
    ]))?;
    let clone = vsphere.front.hold_task("<CloneVM_Task");
    rig.kubectl.apply(
        &rig.vm("db", json!({"folder": "new", "userData": {"configMapRef": {"name": "boot"}}})),
    )?;
    clone.reached()?;
    rig.start_provider()?;
    vsphere.front.await_count("ContinueRetrievePropertiesEx", 1)?;
    clone.release()?;
    ["Suspended", "PoweredOff", "PoweredOn"]
        .iter()
        .try_for_each(|state| rig.set_power("db", state))?;
    rig.kubectl.apply(&json!([
        volume("data", 2),
        rig.class(json!({"highAvailability": {"enabled": true}}))
    ]))?;
    rig.edit(json!({"updatePolicy": {"class": "Follow"}, "volumes": [{"name": "data"}]}))?;
    rig.await_pending(&[])?;
    rig.take_snapshot("before")?;
    rig.restore("undo", "before")?;
    rig.kubectl.delete("vmsnapshot/before")?;
    rig.set_volumes("db", &[])?;
    let own_file = rig.await_holder(None)?["backendRef"].take();
    delete_displaced_volume(&rig)?;
    amend_record(&rig, json!({"backendRef": own_file}))?;
    rig.kubectl.await_gone("vmvolume/data")?;
    vsphere.govc("datastore.rm moved")?;
    send_the_rare_calls_for_volumes(&mut rig)?;
    rig.set_power("db", "PoweredOn")?;
    rig.expose_provider()?;
    for command in ["screenshot db -f /dev/null", "top db"] {
        rig.banlieue(command, 0)?;
    }
    rig.offer_in_all_clusters(json!({}))?;
    rig.edit(json!({"placement": {"failureDomainSelector": {"matchLabels": {"cluster": "DC0_C1"}}}, "migrationPolicy": "automatic"}))?;
    vsphere.front.await_count("RelocateVM_Task", 1)?;
    vsphere.govc_on(&rig.seen("db")?, "snapshot.create -vm @ one")?;
    rig.delete_last("db")?;
    let server = FileServer::start()?;
    let folder = rig.scratch()?;
    vsphere.front.fail_upload();
    for (file, mode) in
        [(vsphere.image_file(&folder)?, "immediate"), (make_iso(&folder)?, "manual")]
    {
        rig.import(
            &server.put(&format!("/{mode}"), Page::File(file)),
            json!({}),
            json!({"template": {"installMode": mode}}),
        )?;
        rig.await_image("True")?;
    }
    rig.delete_image()?;
    vsphere.proxy.cut();
    rig.kubectl.await_condition("provider/host", "Ready", "ConnectFailed")?;
    vsphere.proxy.reconnect();
    vsphere.front.await_count("DestroyView", 1)?;
    rig.provider_process.as_ref().unwrap().signal("TERM")?;
    vsphere.front.await_count("Logout", 1)?;

    let mut methods = BTreeSet::new();
    for file in fs::read_dir(checkout("crates/vsphere/src/soap"))? {
        let source = fs::read_to_string(file?.path())?;
        // `request_to` names one of vCenter's managers, and then the method.
        let to_managers =
            source.split("request_to(\"").skip(1).filter_map(|rest| rest.split('"').nth(2));
        let named = source
            .split("request(\"")
            .skip(1)
            .chain(to_managers)
            .chain(source.match_indices("Destroy").map(|(at, _)| &source[at..]));
        methods.extend(named.filter_map(|rest| rest.split('"').next()).map(String::from));
    }
    // These need a vCenter of their own, and the tests that have one check them.
    let elsewhere = [
        "AnswerVM",
        "ConvertNamespacePathToUuidPath",
        "DeleteDirectory",
        "HttpNfcLeaseProgress",
        "MoveVirtualDisk_Task",
        "RecommendDatastores",
        "UpgradeVM_Task",
    ]
    .map(String::from);
    assert_eq!(BTreeSet::from_iter(vsphere.front.calls().into_iter().chain(elsewhere)), methods);
    assert_eq!(vsphere.front.violations(), [""; 0]);
    Ok(())
}

#[test]
fn the_check_of_requests_refuses_what_vcsim_would_take() {
    let cases = [
        ("<memoryMB>1</memoryMB><numCPUs>1</numCPUs>", "out of order"),
        ("<numCpus>1</numCpus>", "has no field"),
        ("<numCPUs>one</numCPUs>", "is not a int"),
        ("<deviceChange><operation>add</operation></deviceChange>", "lacks device"),
        ("<simultaneousThreads>2</simultaneousThreads>", "first came in"),
    ];
    for (fields, fault) in cases {
        let call = format!(
            r#"<ReconfigVM_Task xmlns="urn:vim25"><_this type="VirtualMachine">vm-1</_this><spec>{fields}</spec></ReconfigVM_Task>"#
        );
        assert_contains(
            check_request(&format!("<Envelope><Body>{call}</Body></Envelope>"))
                .unwrap_err()
                .to_string(),
            fault,
        );
    }
}

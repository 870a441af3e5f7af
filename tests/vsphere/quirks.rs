//! What a real vCenter does and vcsim does not: slow tasks, questions, old hardware and odd VMs.

use anyhow::Result;
use banlieue_lab::kubectl::{has_condition, text};
use banlieue_lab::vcsim::Front;
use serde_json::json;

use super::VSphere;
use crate::conformance::Hypervisor;
use crate::facts::{assert_contains, assert_mentions};
use crate::rig::Rig;

#[test]
fn a_long_clone_shows_its_progress_and_its_failure_after_a_restart() -> Result<()> {
    let mut rig = Rig::<VSphere>::new("long-clone")?;
    let hold = rig.hypervisor.front.hold_task("<CloneVM_Task");
    rig.kubectl.apply(&rig.stopped_vm("db"))?;
    rig.kubectl.await_that("vm/db", |vm| vm["status"].to_string().contains("37%"))?;
    rig.provider_process = None;
    hold.fail("SystemError", "the array went away");
    let watch = rig.kubectl.watch(&rig.machine("db"))?;
    rig.start_provider()?;
    let failed = watch.until(|machine| has_condition(machine, "Ready", "ProvisionFailed"))?;
    assert_contains(failed["status"].to_string(), "the array went away");
    rig.await_ready("db", "True")?;
    let annotations = rig.kubectl.get(&rig.machine("db"))?["metadata"]["annotations"].take();
    assert!(annotations["banlieue.io/task"].is_null());
    rig.delete_last("db")
}

#[test]
fn old_hardware_is_upgraded_for_the_vm_that_needs_it() -> Result<()> {
    let rig = Rig::<VSphere>::bare("old-hardware")?;
    let front = rig.hypervisor.front.clone();
    front.rewrite(">vmx-13<", ">vmx-10<");
    let rig = rig.with_provider()?;
    rig.create(&rig.stopped_vm("plain"))?;
    assert_eq!(front.count("UpgradeVM_Task"), 0);
    rig.kubectl.apply(&rig.provider(json!({"capabilities": {"features": ["efiSecureBoot"]}})))?;
    rig.kubectl.apply(&rig.class(json!({"firmware": "efi-secure"})))?;
    rig.kubectl.apply(&rig.stopped_vm("secure"))?;
    front.await_count("UpgradeVM_Task", 1)?;
    assert_contains(String::from_utf8(front.latest("UpgradeVM_Task")?.body)?, "vmx-15");
    rig.kubectl.delete("vm --all")?;
    rig.assert_nothing_left()
}

/// Has every VM ask whether to eject a CD that its guest has locked, until that is answered.
fn ask_about_the_cd(front: &Front) {
    let choice =
        |label, key| format!("<choiceInfo><label>{label}</label><key>{key}</key></choiceInfo>");
    let question = format!(
        "<name>runtime.question</name><val><id>7</id><choice>{}{}</choice>\
         <message><id>msg.cdromdisconnect.locked</id></message></val>",
        choice("button.no", 1),
        choice("button.yes", 0)
    );
    let next = "<propSet><name>config.hardware.device</name>";
    front.rewrite(next, &format!("<propSet>{question}</propSet>{next}"));
}

#[test]
fn the_question_about_a_locked_cd_is_answered_in_an_eject_and_in_a_deletion() -> Result<()> {
    let rig = Rig::<VSphere>::new("question")?;
    let (vsphere, front) = (&rig.hypervisor, &rig.hypervisor.front);
    rig.kubectl.apply(&rig.image(json!({"readySignal": "Marker"})))?;
    let with_installer = |name| {
        let vm = rig.create(&rig.vm(name, json!({})))?;
        let drive = vsphere.govc_on(&vm, "device.cdrom.add -vm @")?;
        let insert =
            format!("device.cdrom.insert -vm @ -device {} banlieue-a/installer.iso", drive.trim());
        vsphere.govc_on(&vm, &insert).map(|_| vm)
    };
    let vm = with_installer("db")?;
    let eject = front.hold_task("VirtualCdromRemoteAtapiBackingInfo");
    vsphere.set_extra_config(&vm, "guestinfo.banlieue.phase", "installed")?;
    eject.reached()?;
    ask_about_the_cd(front);
    front.await_count("AnswerVM", 1)?;
    eject.release()?;
    assert_contains(
        vsphere.latest_request("AnswerVM")?,
        "<questionId>7</questionId><answerChoice>0<",
    );
    rig.delete_last("db")?;

    with_installer("stuck")?;
    ask_about_the_cd(front);
    rig.delete_last("stuck")?;
    assert_eq!(front.count("AnswerVM"), 2);
    Ok(())
}

#[test]
fn a_strangers_odd_vm_stops_neither_the_provider_nor_an_import() -> Result<()> {
    let rig = Rig::<VSphere>::bare("odd-vms")?;
    let vsphere = &rig.hypervisor;
    let odd = vsphere.create_foreign_vm("odd")?;
    vsphere.set_extra_config(&odd, "guestinfo.note", "ESCAPE")?;
    vsphere.front.rewrite("ESCAPE", "\u{1b}&#x1;");
    let rig = rig.with_provider()?;
    rig.kubectl.await_condition("provider/host", "Ready", "True")?;

    let (vsphere, front) = (&rig.hypervisor, &rig.hypervisor.front);
    let id = text(&vsphere.scope.object(&odd)?["self"]).replace("VirtualMachine:", "");
    let start = format!(">{id}</obj>");
    let state = "<propSet><name>runtime.connectionState</name><val>orphaned</val></propSet>";
    // Every VM's own state gives way to one that comes first, where that of one VM can be told.
    front.rewrite("<propSet><name>runtime.connectionState<", "<propSet><name>ignored<");
    front.rewrite(
        "</obj><propSet>",
        &format!("</obj>{}<propSet>", state.replace("orphaned", "connected")),
    );
    front.rewrite(
        &format!("{start}{}", state.replace("orphaned", "connected")),
        &format!("{start}{state}"),
    );
    vsphere.create_foreign_vm("sound")?;
    let imported = rig.banlieue(&format!("import host --name *.{} -o json", rig.name), 1)?;
    assert_mentions(&imported.stderr, &["odd", "orphaned", "sound"]);
    Ok(())
}

#[test]
fn a_clone_loses_its_templates_guest_data() -> Result<()> {
    let rig = Rig::<VSphere>::new("inherited")?;
    let entry = |key| format!("<OptionValue><key>{key}</key><value>old</value></OptionValue>");
    let list = r#"ArrayOfOptionValue">"#;
    let inherited = ["guestinfo.network.ip", "guestinfo.vendordata"].map(entry).concat();
    let front = &rig.hypervisor.front;
    front.rewrite(list, &format!("{list}{inherited}"));
    let hold = front.hold_task("<numCPUs>");
    rig.kubectl.apply(&rig.stopped_vm("db"))?;
    hold.reached()?;
    let request = String::from_utf8(front.latest("ReconfigVM_Task")?.body)?;
    assert!(
        request.contains("guestinfo.network.ip") && !request.contains("vendordata"),
        "{request}"
    );
    hold.release()?;
    rig.await_ready("db", "True")?;
    rig.delete_last("db")
}

#[test]
fn a_vm_with_more_cpus_than_any_host_is_not_placed() -> Result<()> {
    let rig = Rig::<VSphere>::new("wide")?;
    rig.kubectl.apply(&rig.class(json!({"hardware": {"cpus": 17}})))?;
    rig.kubectl.apply(&rig.stopped_vm("db"))?;
    rig.await_report("vm/db", &["InsufficientCapacity", "17"])?;
    rig.delete_last("db")?;
    // vSphere reserves nothing for CPUs that may be added later.
    rig.kubectl.apply(&rig.provider(json!({"capabilities": {"features": ["hotAddCPU"]}})))?;
    rig.kubectl.apply(&rig.class(json!({"hardware": {"cpus": 16, "maxCPUs": 32}})))?;
    rig.create(&rig.stopped_vm("db"))?;
    rig.delete_last("db")
}

#[test]
fn a_clone_gives_up_its_templates_tpm() -> Result<()> {
    let rig = Rig::<VSphere>::new("template-tpm")?;
    let vsphere = &rig.hypervisor;
    let this =
        format!(r#"<_this type="VirtualMachine">{}</_this>"#, vsphere.id_of("/DC0/vm/tiny")?);
    vsphere.govc("vm.markasvm -host DC0_C0_H0 tiny")?;
    let tpm =
        r#"<operation>add</operation><device xsi:type="VirtualTPM"><key>11000</key></device>"#;
    vsphere.front.call(
        "ReconfigVM_Task",
        &format!("{this}<spec><deviceChange>{tpm}</deviceChange></spec>"),
    )?;
    vsphere.govc("vm.markastemplate tiny")?;
    let tpms =
        |name| vsphere.devices(&rig.create(&rig.stopped_vm(name))?, "EndorsementKeyCertificate");
    assert_eq!(tpms("plain")?.len(), 0);
    rig.kubectl.apply(&rig.provider(json!({"capabilities": {"features": ["vtpm"]}})))?;
    rig.kubectl.apply(&rig.class(json!({"firmware": "efi", "tpmEnabled": true})))?;
    let own = tpms("windows")?;
    assert!(own.len() == 1 && own[0]["Key"] != 11000, "{own:?}");
    Ok(())
}

#[test]
fn a_thick_disk_that_the_datastore_has_made_thin_is_named() -> Result<()> {
    let rig = Rig::<VSphere>::new("made-thin")?;
    rig.hypervisor.front.rewrite("<thinProvisioned>false<", "<thinProvisioned>true<");
    let disk = |name, provisioning| json!({"name": name, "sizeGiB": 1, "storageClass": "standard", "provisioning": provisioning});
    rig.kubectl.apply(
        &rig.class(json!({"hardware": {"disks": [disk("os", "thin"), disk("data", "thick")]}})),
    )?;
    rig.create(&rig.stopped_vm("db"))?;
    let message = rig.kubectl.await_condition("vm/db", "Synced", "ChangesPending")?;
    assert_contains(message, "disks[data].provisioning");
    rig.delete_last("db")
}

#[test]
fn a_clone_that_is_under_way_counts_against_its_host() -> Result<()> {
    let rig = Rig::<VSphere>::new("burst")?;
    let (vsphere, front) = (&rig.hypervisor, &rig.hypervisor.front);
    let holds = ["<CloneVM_Task"; 2].map(|marker| front.hold_task(marker));
    let mut hosts = Vec::new();
    for name in ["a", "b"] {
        rig.kubectl.apply(&rig.stopped_vm(name))?;
        front.await_count("CloneVM_Task", hosts.len() + 1)?;
        let request = vsphere.latest_request("CloneVM_Task")?;
        hosts.push(
            request
                .split("HostSystem")
                .nth(1)
                .and_then(|it| it.split('<').next())
                .map(String::from),
        );
    }
    assert_ne!(hosts[0], hosts[1]);
    holds.into_iter().try_for_each(|hold| hold.release())
}

use anyhow::Result;
use serde_json::json;

use crate::conformance::LabHypervisor;
use crate::facts::{assert_contains, assert_mentions};
use crate::rig::Rig;

pub fn imported_vms_are_adopted_as_they_are<H: LabHypervisor>() -> Result<()> {
    let rig = Rig::<H>::without_boots("cli-import")?;
    let disks = json!([{"name": "os", "sizeGiB": 30, "storageClass": "standard"}, {"name": "data", "sizeGiB": 2, "storageClass": "standard"}]);
    rig.kubectl.apply(&rig.class(json!({"hardware": {"disks": disks}})))?;
    let running =
        json!({"deletionPolicy": "Retain", "tags": ["prod"], "hardwareOverride": {"cpus": 2}});
    let stopped = json!({"deletionPolicy": "Retain", "desiredPowerState": "PoweredOff"});
    let vms = [rig.create(&rig.vm("db", running))?, rig.create(&rig.vm("old", stopped))?];
    let import = format!("import host --name *{}* -o json", rig.name);
    assert_mentions(rig.banlieue(&import, 1)?.stderr, &["Provider host", "VM"]);
    rig.kubectl.delete("vm --all")?;
    let look = || {
        let hardware = [rig.hypervisor.hardware(&vms[0])?, rig.hypervisor.hardware(&vms[1])?];
        anyhow::Ok((rig.hypervisor.vms()?, hardware, rig.hypervisor.files()?))
    };
    let before = look()?;

    let tagged = rig.banlieue(&format!("{import} --tag PROD"), 0)?.json()?["items"].take();
    assert_eq!((&tagged[1]["spec"]["adopt"]["id"], tagged.get(2)), (&json!(vms[0].id), None));
    let manifests = rig.banlieue(&import, 0)?.json()?["items"].take();
    let planned = rig.plan(&manifests, 2)?["objects"].take();
    let power = [2, 3].map(|index| &planned[index]["changes"][0]);
    assert_eq!(planned[3]["action"], "create");
    assert_eq!(power.map(|change| &change["desired"]), ["PoweredOn", "PoweredOff"]);
    assert_contains(power[1].to_string(), "AdoptionRefused");
    rig.kubectl.apply(&manifests)?;
    for vm in rig.kubectl.run("get vm -o name")?.lines() {
        let vm = vm.replace("virtualmachine.banlieue.io", "vm");
        rig.kubectl.await_condition(&vm, "Ready", "True")?;
        assert_eq!(rig.kubectl.get(&vm)?["status"]["pendingChanges"][0], json!(null));
        rig.kubectl.await_condition(&vm, "Synced", "True")?;
        rig.kubectl.patch(&vm, &json!({"spec": {"deletionPolicy": "Delete"}}))?;
    }
    assert_eq!(look()?, before);
    rig.kubectl.delete("vm --all")?;
    assert_eq!(rig.hypervisor.vms()?, []);
    Ok(())
}

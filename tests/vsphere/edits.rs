//! An edit or a migration changes only what was asked for.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use banlieue_lab::kubectl::text;
use serde_json::{Value, json};

use super::VSphere;
use super::migrations::Clusters;
use crate::conformance::SeenVm;
use crate::conformance::migrations::TwoDomains;
use crate::conformance::volumes::volume;
use crate::facts::assert_contains;
use crate::rig::{Rig, merged};

/// Every value of the VM's configuration by its path, but for our mark and what any change alters.
fn settings(vsphere: &VSphere, vm: &SeenVm) -> Result<BTreeMap<String, Value>> {
    fn flatten(path: String, value: &Value, into: &mut BTreeMap<String, Value>) {
        match value.as_object() {
            Some(fields) => {
                fields.iter().for_each(|(name, it)| flatten(format!("{path}/{name}"), it, into))
            }
            None => drop(into.insert(path, value.clone())),
        }
    }
    let mut config = vsphere.property(vm, "config")?;
    let mut all = BTreeMap::new();
    for device in config["Hardware"]["Device"].take().as_array().into_iter().flatten() {
        let is_nic = device["MacAddress"].is_string();
        let name = match &device["Backing"]["FileName"] {
            _ if is_nic => "nic".into(),
            Value::String(file) if file.contains("banlieue-vol") => "volume".into(),
            Value::String(_) => format!("disk{}", device["UnitNumber"]),
            _ => device["Key"].to_string(),
        };
        // An interface of another model is another device.
        let renewed =
            json!({"DeviceInfo": null, "Key": if is_nic { None } else { Some(&device["Key"]) }});
        flatten(name, &merged(device.clone(), renewed), &mut all);
    }
    for option in config["ExtraConfig"].take().as_array().into_iter().flatten() {
        all.insert(text(&option["Key"]), option["Value"].clone());
    }
    flatten(String::new(), &config, &mut all);
    all.retain(|path, _| {
        !["/Modified", "/ChangeVersion", "banlieue.machine.v1"].contains(&&**path)
    });
    Ok(all)
}

fn reconfigure(vsphere: &VSphere, vm: &SeenVm, spec: &str) -> Result<()> {
    let this = text(&vsphere.scope.object(vm)?["self"]).replace("VirtualMachine:", "");
    let arguments = format!(r#"<_this type="VirtualMachine">{this}</_this><spec>{spec}</spec>"#);
    vsphere.front.call("ReconfigVM_Task", &arguments)
}

/// Two sockets, an encrypted disk, and an interface with a limit that starts disconnected.
fn make_customized_vm(vsphere: &VSphere) -> Result<SeenVm> {
    let vm = vsphere.scope.make("custom", "-c 4 -annotation theirs")?;
    let nic = vsphere.devices(&vm, "MacAddress")?[0]["Key"].take();
    reconfigure(
        vsphere,
        &vm,
        &format!(
            r#"<deviceChange><operation>remove</operation><device xsi:type="VirtualE1000"><key>{nic}</key></device></deviceChange>"#
        ),
    )?;
    vsphere.govc_on(
        &vm,
        "vm.change -vm @ -m 256 -cpu.limit 900 -latency high -e sched.mem.pin=TRUE",
    )?;
    let controller = &vsphere.devices(&vm, "SharedBus")?[0]["Key"];
    let spec = format!(
        r#"<numCoresPerSocket>2</numCoresPerSocket>
        <deviceChange><operation>add</operation><fileOperation>create</fileOperation><device xsi:type="VirtualDisk"><key>-1</key>
          <backing xsi:type="VirtualDiskFlatVer2BackingInfo"><fileName/><diskMode>persistent</diskMode><writeThrough>true</writeThrough><keyId><keyId>k1</keyId></keyId></backing>
          <controllerKey>{controller}</controllerKey><unitNumber>0</unitNumber><capacityInKB>1048576</capacityInKB>
          <storageIOAllocation><limit>500</limit></storageIOAllocation><iofilter>vmwarevmcrypt</iofilter></device></deviceChange>
        <deviceChange><operation>add</operation><device xsi:type="VirtualE1000"><key>-2</key>
          <backing xsi:type="VirtualEthernetCardNetworkBackingInfo"><deviceName>VM Network</deviceName><useAutoDetect>false</useAutoDetect></backing>
          <connectable><startConnected>false</startConnected><allowGuestControl>false</allowGuestControl><connected>false</connected></connectable>
          <addressType>manual</addressType><macAddress>00:50:56:00:00:42</macAddress><wakeOnLanEnabled>false</wakeOnLanEnabled>
          <resourceAllocation><share><shares>50</shares><level>normal</level></share><limit>100</limit></resourceAllocation></device></deviceChange>
        <bootOptions><bootDelay>3000</bootDelay></bootOptions><changeTrackingEnabled>true</changeTrackingEnabled>"#
    );
    reconfigure(vsphere, &vm, &spec).map(|()| vm)
}

#[test]
fn settings_that_we_do_not_model_survive_edits_and_migration() -> Result<()> {
    let clusters = Clusters::prepare("unmodelled")?;
    let rig = &clusters.0;
    let vsphere = &clusters.0.hypervisor;
    let vm = make_customized_vm(vsphere)?;
    let mut last = settings(vsphere, &vm)?;
    assert_eq!(
        json!([last["disk0/Backing/KeyId/KeyId"], last["nic/ResourceAllocation/Limit"]]),
        json!(["k1", 100])
    );
    let mut changed = || {
        let old = std::mem::replace(&mut last, settings(vsphere, &vm)?);
        let paths = old.keys().chain(last.keys()).filter(|path| old.get(*path) != last.get(*path));
        let paths = paths.map(|path| if path.starts_with("volume/") { "volume" } else { path });
        anyhow::Ok(Vec::from_iter(BTreeSet::from_iter(paths)).join(" "))
    };
    let edit = |spec| rig.edit(spec).and_then(|()| rig.await_pending(&[]));
    rig.adopt_to_delete("db", &vm, json!({"hardwareOverride": {"cpus": 4}}))?;
    assert_eq!(changed()?, "");

    // The class has another model of interface, which no value of the configuration shows.
    edit(json!({"updatePolicy": {"drift": "Correct"}}))?;
    assert_contains(vsphere.govc_on(&vm, "device.ls -vm @ ethernet-*")?, "VirtualVmxnet3");
    assert_eq!(changed()?, "");
    edit(json!({"hardwareOverride": {"cpus": 6, "memoryMiB": 512}}))?;
    assert_eq!(changed()?, "/Hardware/MemoryMB /Hardware/NumCPU /Hardware/NumCoresPerSocket");
    assert_eq!(vsphere.property(&vm, "config.hardware.numCoresPerSocket")?, 3);
    edit(json!({"hardwareOverride": {"diskOverrides": [{"name": "os", "sizeGiB": 2}]}}))?;
    assert_eq!(changed()?, "disk0/CapacityInKB");
    rig.kubectl.apply(&volume("data", 1))?;
    edit(json!({"volumes": [{"name": "data"}]}))?;
    assert_eq!(changed()?, "volume");

    edit(merged(clusters.only_in(1), json!({"migrationPolicy": "automatic"})))?;
    clusters.await_arrival("db", 1)?;
    assert_eq!(changed()?, "");
    // vcsim ignores these parts of a relocation, and vCenter would not.
    let request = String::from_utf8(vsphere.front.latest("RelocateVM_Task")?.body)?;
    assert!(
        ["<deviceChange", "<diskBackingInfo", "<profile", "<crypto"]
            .iter()
            .all(|it| !request.contains(it)),
        "{request}"
    );
    Ok(())
}

#[test]
fn an_encrypted_disk_is_not_taken_to_another_datastore() -> Result<()> {
    let clusters = Clusters::prepare("encrypted")?;
    let rig = &clusters.0;
    let vsphere = &clusters.0.hypervisor;
    let zone =
        json!({"datacenter": "DC0", "cluster": "DC0_C1", "target": {"datastore": "LocalDS_1"}});
    let class =
        json!({"name": "standard", "target": {"datastore": "LocalDS_0"}, "perZone": [zone]});
    rig.kubectl
        .patch("provider/host", &json!({"spec": {"capabilities": {"storageClasses": [class]}}}))?;
    rig.adopt_to_delete("db", &make_customized_vm(vsphere)?, json!({"migrationPolicy": "manual"}))?;
    rig.edit(clusters.only_in(1))?;
    rig.kubectl.run("annotate vm/db banlieue.io/migrate=true")?;
    assert_contains(rig.kubectl.await_condition("vm/db", "Migrating", "MoveFailed")?, "scsi0:0");
    assert_eq!(vsphere.front.count("RelocateVM_Task"), 0);
    Ok(())
}

#[test]
fn a_bios_vm_keeps_booting_from_its_nvme_disk() -> Result<()> {
    let rig = Rig::<VSphere>::with_vcsim("boot-order", "")?;
    rig.hypervisor.scope.govc.make_template("ide", "-disk.controller ide")?;
    let rig = rig.with_provider()?;
    let vsphere = &rig.hypervisor;
    let vm = vsphere.scope.make("nvme", "-disk 1G -disk.controller nvme")?;
    reconfigure(vsphere, &vm, "<bootOptions><bootDelay>3000</bootDelay></bootOptions>")?;
    let os = vsphere.devices(&vm, "CapacityInKB")?[0]["Key"].clone();
    rig.kubectl.apply(&volume("data", 1))?;
    rig.adopt_to_delete("db", &vm, json!({"volumes": [{"name": "data"}]}))?;
    rig.await_holder(Some("db"))?;
    let options = vsphere.property(&vm, "config.bootOptions")?;
    assert_eq!(
        json!([options["BootOrder"][0]["DeviceKey"], options["BootDelay"]]),
        json!([os, 3000])
    );

    // The same goes for a new VM with a second disk.
    let disk = |name| json!({"name": name, "sizeGiB": 1, "storageClass": "standard"});
    let source = json!({"providerClass": rig.name, "kind": "Template", "ref": "ide"});
    rig.kubectl.apply(&json!([
        rig.class(json!({"hardware": {"disks": [disk("os"), disk("more")]}})),
        rig.image(json!({"sources": [source]})),
    ]))?;
    let made = rig.create(&rig.stopped_vm("made"))?;
    let first = &vsphere.property(&made, "config.bootOptions")?["BootOrder"][0]["DeviceKey"];
    assert_eq!(*first, vsphere.devices(&made, "CapacityInKB")?[0]["Key"]);
    Ok(())
}

#[test]
fn vms_as_vcenter_makes_them_are_imported_and_released_as_they_are() -> Result<()> {
    let mut rig = Rig::<VSphere>::new("wizard")?;
    let vsphere = rig.hypervisor.clone();
    let windows = "-g windows9Server64Guest -firmware efi -c 4 -m 4096 -disk 90GB -disk.controller lsilogic-sas -net.adapter e1000e";
    let linux = "-g rhel8_64Guest -c 2 -m 2048 -disk 1500MB -disk.controller pvscsi -disk-datastore LocalDS_1 -net.adapter vmxnet3 -net DC0_DVPG0";
    let vms = [
        vsphere.scope.make("SQL Server (01)", windows)?,
        vsphere.scope.make("web_01", linux)?,
        make_customized_vm(&vsphere)?,
    ];
    vsphere.govc_on(&vms[1], "device.cdrom.add -vm @")?;
    vsphere.govc_on(&vms[1], "vm.power -on @")?;
    let look = || vms.iter().map(|vm| settings(&vsphere, vm)).collect::<Result<Vec<_>>>();
    let before = look()?;

    let login = &vsphere.scope.settings["credentials"];
    let credentials = [("USERNAME", &login["username"]), ("PASSWORD", &login["password"])];
    rig.apply_discovered(
        &format!("https://{}/sdk --backend vsphere", vsphere.address),
        credentials,
    )?;
    rig.kubectl.apply(&rig.banlieue("import host -o json", 0)?.json()?["items"])?;
    let imported = rig.kubectl.list("vm")?;
    assert_eq!(imported.len(), vms.len());
    for vm in imported {
        rig.kubectl.await_condition(
            &format!("vm/{}", text(&vm["metadata"]["name"])),
            "Synced",
            "True",
        )?;
    }
    rig.kubectl.delete("vm --all")?;
    assert_eq!(look()?, before);
    Ok(())
}

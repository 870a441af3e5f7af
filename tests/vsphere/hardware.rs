//! What a VM is created with, read back with `govc`.

use std::io::Read;

use anyhow::{Context, Result};
use banlieue_lab::kubectl::text;
use banlieue_lab::process::shell;
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::read::GzDecoder;
use serde_json::{Value, json};

use super::VSphere;
use crate::conformance::{Hypervisor, SeenVm};
use crate::facts::{assert_contains, assert_mentions};
use crate::rig::{Rig, config_map, object};

pub fn guestinfo(vsphere: &VSphere, vm: &SeenVm, key: &str) -> Result<String> {
    let bytes = BASE64_STANDARD.decode(vsphere.extra_config(vm, &format!("guestinfo.{key}"))?)?;
    let mut decoded = String::new();
    match vsphere.extra_config(vm, &format!("guestinfo.{key}.encoding"))?.as_str() {
        "gzip+base64" => GzDecoder::new(&bytes[..]).read_to_string(&mut decoded)?,
        encoding => {
            (&bytes[..]).read_to_string(&mut decoded).inspect(|_| assert_eq!(encoding, "base64"))?
        }
    };
    Ok(decoded)
}

/// vcsim goes on listing a removed interface among the guest's, which a real one does not.
pub fn without_template_interface(rig: &Rig<VSphere>) -> Result<()> {
    let listing = rig.hypervisor.govc("device.ls -vm tiny ethernet-*")?;
    let remove =
        format!("device.remove -vm tiny {}", listing.split(' ').next().context("no interface")?);
    let steps = ["vm.markasvm tiny", &remove, "vm.markastemplate tiny"];
    steps.iter().try_for_each(|step| rig.hypervisor.govc(step).map(drop))
}

#[test]
fn every_field_of_a_machine_reaches_the_vm() -> Result<()> {
    let rig = Rig::<VSphere>::with_vcsim("machine", "-cluster 2")?;
    let vsphere = &rig.hypervisor.clone();
    for step in [
        "pool.create /DC0/host/DC0_C1/Resources/apps /DC0/host/DC0_C1/Resources/apps/db",
        "folder.create /DC0/vm/templates",
        "object.mv /DC0/vm/tiny /DC0/vm/templates",
        "object.mv /DC0/datastore/LocalDS_2 /DC0/datastore/DC0_POD0",
    ] {
        vsphere.govc(step)?;
    }
    let rig = rig.with_provider()?;
    let disk = |name: &str, size, provisioning| json!({"name": name, "sizeGiB": size, "provisioning": provisioning});
    let mut disks =
        vec![disk("os", 10, "thin"), disk("thick", 2, "thick"), disk("eager", 3, "eagerZeroed")];
    disks[2]["datastore"] = json!("DC0_POD0");
    disks.extend((0..14).map(|number| disk(&format!("more{number}"), 1, "thin")));
    disks[3]["datastoreSelector"] = json!("name == 'LocalDS_2'");
    let network = json!([
        {"name": "front", "portGroup": "VM Network", "ipam": {}, "macAddress": "00:50:56:00:00:0A", "model": "e1000e"},
        {"name": "back", "portGroup": "DC0_DVPG0", "mtu": 9000, "ipam": {"static": {"address": "192.0.2.9", "prefix": 24, "gateway": "192.0.2.1"}}},
    ]);
    let spec = json!({
        "providerRef": {"name": "host"}, "datacenter": "DC0", "cluster": "DC0_C1", "datastore": "LocalDS_1", "resourcePool": "apps/db",
        "folder": "apps/prod", "template": "tiny", "templateFolder": "templates", "numCpus": 6, "sockets": 2, "memoryMiB": 2048,
        "firmware": "efi-secure", "tpmEnabled": true, "cpuHotAdd": true, "memoryHotAdd": true, "nestedVirtualization": true,
        "disks": disks, "network": network, "userData": "#cloud-config\nnote: <é>&",
    });
    rig.kubectl.apply(&object("VSphereMachine", "db", spec))?;
    rig.kubectl.await_condition("vsm/db", "Ready", "True")?;
    assert_eq!(rig.kubectl.await_condition("vsm/db", "Synced", "True")?, "");

    let vm = rig.seen("db")?;
    assert_eq!(
        vsphere.govc("find /DC0/vm/apps -type m")?,
        format!("/DC0/vm/apps/prod/db.{}", rig.name)
    );
    assert_contains(
        vsphere.govc("object.collect -s /DC0/host/DC0_C1/Resources/apps/db vm")?,
        &text(&vsphere.scope.object(&vm)?["self"]),
    );
    let config = vsphere.property(&vm, "config")?;
    let paths = "Uuid Hardware/NumCPU Hardware/NumCoresPerSocket Hardware/MemoryMB Firmware BootOptions/EfiSecureBootEnabled \
                 CpuHotAddEnabled MemoryHotAddEnabled NestedHVEnabled Flags/DiskUuidEnabled";
    let values: Vec<_> =
        paths.split_whitespace().map(|path| config.pointer(&format!("/{path}"))).collect();
    assert_eq!(json!(values), json!([vm.id, 6, 3, 2048, "efi", true, true, true, true, true]));
    assert_eq!(rig.kubectl.get("vsm/db")?["spec"]["providerID"], format!("vsphere://{}", vm.id));
    assert_eq!(vsphere.devices(&vm, "EndorsementKeyCertificate")?.len(), 1);
    let calls = vsphere.front.calls();
    assert!(
        calls.iter().rposition(|call| call == "ReconfigVM_Task")
            < calls.iter().position(|call| call == "PowerOnVM_Task")
    );

    let disks = vsphere.devices(&vm, "CapacityInKB")?;
    let describe = |disk: &Value| {
        let backing = &disk["Backing"];
        json!([
            disk["CapacityInKB"].as_u64().map(|size| size >> 20),
            backing["ThinProvisioned"],
            backing["EagerlyScrub"],
            &text(&backing["FileName"])[..11]
        ])
    };
    assert_eq!(disks[0]["CapacityInKB"], 10 << 20);
    assert_eq!(
        [&disks[1], &disks[2], &disks[3], &disks[16]].map(describe),
        [
            json!([2, false, false, "[LocalDS_1]"]),
            json!([3, false, true, "[LocalDS_2]"]),
            json!([1, true, false, "[LocalDS_2]"]),
            json!([1, true, false, "[LocalDS_1]"]),
        ]
    );
    assert!(
        disks.iter().all(|disk| disk["UnitNumber"] != 7)
            && disks[16]["ControllerKey"] != disks[0]["ControllerKey"]
    );

    let nics = vsphere.devices(&vm, "MacAddress")?;
    assert_eq!(
        (nics.len(), &nics[0]["MacAddress"], &nics[0]["Backing"]["DeviceName"]),
        (2, &json!("00:50:56:00:00:0a"), &json!("VM Network"))
    );
    let metadata: Value = serde_json::from_str(&guestinfo(vsphere, &vm, "metadata")?)?;
    let back = &metadata["network"]["config"][1];
    assert_eq!(
        json!([back["mac_address"], back["mtu"], back["subnets"][0]["address"]]),
        json!([nics[1]["MacAddress"], 9000, "192.0.2.9/24"])
    );
    assert_eq!(guestinfo(vsphere, &vm, "userdata")?, "#cloud-config\nnote: <é>&");
    assert_eq!(vsphere.extra_config(&vm, "guestinfo.network.gateway")?, "192.0.2.1");

    rig.kubectl.delete("vsm/db")?;
    assert_eq!(
        [
            vsphere.scope.disks_on("LocalDS_1")?,
            vsphere.scope.disks_on("/DC0/datastore/DC0_POD0/LocalDS_2")?
        ]
        .concat(),
        [""; 0]
    );
    rig.assert_nothing_left()
}

#[test]
fn large_user_data_is_compressed_and_past_the_limit_refused() -> Result<()> {
    let rig = Rig::<VSphere>::new("large")?;
    let vm = rig.vm("db", json!({"userData": {"configMapRef": {"name": "boot"}}}));
    rig.kubectl.apply(&json!([
        config_map("boot", json!({"user-data": shell("openssl rand -base64 60000")?})),
        vm
    ]))?;
    assert_mentions(rig.await_ready("db", "UserDataInvalid")?, &["KiB", "64"]);
    rig.assert_nothing_left()?;

    let long = "# the same line again\n".repeat(10_000);
    rig.kubectl.apply(&config_map("boot", json!({"user-data": long})))?;
    rig.await_ready("db", "True")?;
    assert_eq!(guestinfo(&rig.hypervisor, &rig.seen("db")?, "userdata")?, long);
    rig.delete_last("db")
}

#[test]
fn ignition_and_sysprep_are_given_their_addresses_and_the_guests_are_reported() -> Result<()> {
    let rig = Rig::<VSphere>::with_vcsim("agents", "")?;
    without_template_interface(&rig)?;
    let rig = rig.with_provider()?;
    let vsphere = &rig.hypervisor;
    let interfaces =
        ["lan", "six", "auto"].map(|name| json!({"name": name, "networkClass": "lan", "ipam": {}}));
    rig.kubectl.apply(&rig.class(json!({"network": {"interfaces": interfaces}})))?;
    let create = |agent: &str, data: &str| {
        rig.kubectl.apply(&json!([
            rig.image(json!({"guestAgent": agent})),
            config_map("boot", json!({"user-data": data}))
        ]))?;
        let overrides = json!([
            {"name": "lan", "static": {"address": "192.0.2.9", "prefix": 24, "gateway": "192.0.2.1", "nameservers": ["192.0.2.53"], "domain": "a.test"}},
            {"name": "six", "static": {"address": "fd00::9", "prefix": 64, "gateway": "fd00::1"}},
        ]);
        rig.create(&rig.vm(
            "db",
            json!({"userData": {"configMapRef": {"name": "boot"}}, "networkOverrides": overrides}),
        ))
    };
    let vm = create("ignition", "{}")?;
    assert_eq!(guestinfo(vsphere, &vm, "ignition.config.data")?, "{}");
    let arguments = vsphere.extra_config(&vm, "guestinfo.afterburn.initrd.network-kargs")?;
    for part in [
        "ip=192.0.2.9::192.0.2.1:255.255.255.0:db:net0:none",
        "ip=[fd00::9]::[fd00::1]:64:db:net1:none",
        "ip=net2:dhcp",
    ] {
        assert_contains(&arguments, part);
    }
    // The address of a bridge in the guest is not one of an interface.
    rig.kubectl.await_condition("vm/db", "GuestReady", "False")?;
    vsphere.govc_on(&vm, "vm.change -vm @ -e SET.guest.ipAddress=192.0.2.77 -e SET.guest.toolsRunningStatus=guestToolsRunning")?;
    rig.kubectl.await_condition("vm/db", "GuestReady", "True")?;
    assert_eq!(
        rig.kubectl.run("get vm/db -o jsonpath={.status.addresses[*].address}")?,
        "192.0.2.77"
    );
    rig.delete_last("db")?;

    let vm = create("sysprep", "<unattend>\r\n&amp;</unattend>")?;
    let first = &vsphere.property(&vm, "guest.net")?["GuestNicInfo"][0];
    assert_eq!(
        json!([first["IpAddress"], first["DnsConfig"]["DomainName"]]),
        json!([["192.0.2.9"], "a.test"])
    );
    // Tools run, and the guest has its address, well before Sysprep is done.
    let report = |status, error| {
        vsphere.front.set_customization(status, error);
        vsphere.set_extra_config(&vm, "guestinfo.note", status)
    };
    report("RUNNING", "")?;
    rig.await_report("vm/db", &["GuestNotAnnounced", "Sysprep"])?;
    report("FAILED", "no such time zone")?;
    assert_contains(
        rig.kubectl.await_condition("vm/db", "GuestReady", "CustomizationFailed")?,
        "no such time zone",
    );
    report("SUCCEEDED", "")?;
    rig.kubectl.await_condition("vm/db", "GuestReady", "True")?;
    rig.delete_last("db")
}

#[test]
fn a_vm_that_drs_migrates_is_followed_and_other_peoples_disks_outlive_it() -> Result<()> {
    let rig = Rig::<VSphere>::with_vcsim("moved", "-cluster 2")?.with_provider()?;
    let vsphere = &rig.hypervisor;
    let vm = rig.create(&rig.vm("db", json!({})))?;
    vsphere.govc_on(
        &vm,
        "vm.migrate -pool /DC0/host/DC0_C1/Resources -host /DC0/host/DC0_C1/DC0_C1_H1 @",
    )?;
    rig.kubectl.await_that("vm/db", |vm| {
        vm["status"]["scheduled"]["failureDomain"] == "host-dc0-dc0-c1"
    })?;
    rig.set_power("db", "PoweredOff")?;
    rig.set_power("db", "PoweredOn")?;

    vsphere.govc("datastore.mkdir fcd")?;
    vsphere.govc("datastore.disk.create -size 1M fcd/pvc.vmdk")?;
    vsphere.govc_on(&vm, "vm.disk.attach -vm @ -link=false -disk fcd/pvc.vmdk")?;
    vsphere.govc_on(&vm, "snapshot.create -vm @ nightly")?;
    assert_eq!((vsphere.vms()?.len(), vsphere.front.count("CloneVM_Task")), (1, 1));
    rig.kubectl.delete("vm/db")?;
    let left = vsphere.files()?;
    assert!(left.len() == 1 && left[0].starts_with("fcd/pvc.vmdk"), "{left:?}");
    assert_eq!((vsphere.vms()?, vsphere.front.count("RemoveAllSnapshots_Task")), (vec![], 1));
    Ok(())
}

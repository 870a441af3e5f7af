//! Open vSwitch, VLANs and port groups, judged by the switch's own database.

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};

use super::Libvirt;
use crate::conformance::Hypervisor;
use crate::environment::shared_installation;
use crate::facts::{assert_contains, assert_mentions};
use crate::rig::{PROVIDER, Rig};

#[test]
fn open_vswitch_takes_vlans_trunks_and_port_groups() -> Result<()> {
    let libvirt = Libvirt::prepare_alone("libvirt-ovs")?;
    libvirt.skip_boots()?;
    libvirt.host.run("start_open_vswitch")?;
    let file = libvirt.host.folder.join("ovs.xml");
    fs::write(
        &file,
        "<network><name>ovs</name><forward mode='bridge'/><bridge name='ovsbr0'/><virtualport type='openvswitch'/>\
         <portgroup name='dmz'><vlan><tag id='30'/></vlan></portgroup></network>",
    )?;
    libvirt.virsh(&format!("net-create {}", file.display()))?;
    let rig = Rig::on(shared_installation()?, libvirt, "libvirt-ovs")?.with_provider()?;
    let targets = [
        ("lan", json!({"bridge": "ovsbr0"})),
        ("ten", json!({"bridge": "ovsbr0", "vlan": "10"})),
        ("dmz", json!({"network": "ovs", "portgroup": "dmz"})),
        ("nat", json!({"network": "default"})),
        ("wrong", json!({"network": "default", "vlan": "10"})),
    ];
    let classes =
        Value::from_iter(targets.map(|(name, target)| json!({"name": name, "target": target})));
    rig.kubectl.apply(&rig.provider(
        json!({"shutdownTimeoutSeconds": 0, "capabilities": {"networkClasses": classes}}),
    ))?;
    let shortfall =
        rig.kubectl.await_condition(&format!("provider/{PROVIDER}"), "Ready", "False")?;
    assert_mentions(shortfall, &["wrong", "Open vSwitch"]);

    let use_class = |nics: [(&str, &[u32]); 3]| {
        let nic = |(index, (class, trunks))| json!({"name": format!("net{index}"), "networkClass": class, "trunks": trunks, "ipam": {}});
        let interfaces = Value::from_iter(nics.into_iter().enumerate().map(nic));
        rig.kubectl.apply(&rig.class(json!({"network": {"interfaces": interfaces}})))
    };
    let ports = || {
        let list = "for port in $(ovs-vsctl list-ports ovsbr0 | sort -V); do ovs-vsctl get port $port tag trunks; done | xargs";
        rig.hypervisor.host.run(list)
    };
    use_class([("lan", &[]), ("ten", &[20, 21]), ("dmz", &[])])?;
    rig.create(&rig.vm("db", json!({"updatePolicy": {"class": "Follow"}})))?;
    rig.kubectl.await_condition("vm/db", "Synced", "True")?;
    assert_eq!(ports()?, "[] [] 10 [10, 20, 21] 30 []");

    use_class([("lan", &[5]), ("ten", &[]), ("dmz", &[])])?;
    banlieue_lab::process::poll(|| {
        let seen = ports()?;
        anyhow::ensure!(seen == "[] [0, 5] 10 [] 30 []", "{seen}");
        Ok(())
    })?;
    assert_eq!(rig.logged_starts(), 1);

    // A VLAN or a port group that came from a class goes with it.
    use_class([("nat", &[5]), ("lan", &[]), ("ten", &[])])?;
    rig.kubectl.await_condition("vm/db", "RestartRequired", "True")?;
    rig.kubectl.run("annotate vm/db banlieue.io/restart=1")?;
    rig.kubectl.await_that("vm/db", |vm| vm["status"]["restarted"] == "1")?;
    assert_eq!(ports()?, "[] [] 10 []");
    assert_contains(
        rig.await_pending(&["interfaces[net0].trunks Manual"])?.to_string(),
        "Open vSwitch",
    );
    rig.delete_last("db")
}

//! `discover` and `import` on hosts that other tools have filled.

use anyhow::Result;
use banlieue_lab::kubectl::text;
use serde_json::{Value, json};

use super::Libvirt;
use super::hosts::Hosts;
use crate::conformance::Hypervisor;
use crate::conformance::migrations::TwoDomains;
use crate::environment::shared_installation;
use crate::facts::{assert_contains, assert_mentions};
use crate::rig::{PROVIDER, Rig};

const VIRT_INSTALL: &str = "<metadata><os xmlns='http://libosinfo.org/xmlns/libvirt/domain/1.0'/></metadata><cpu mode='maximum'/>\
    <devices><disk type='file'><driver type='qcow2' discard='unmap'/><source file='POOL/NAME.qcow2'/><target dev='vda'/>\
    <iotune><read_iops_sec>400</read_iops_sec></iotune></disk><disk type='file' device='cdrom'><target dev='sda' bus='sata'/></disk>\
    <interface type='bridge'><source bridge='br0'/><model type='virtio'/></interface></devices>";
const VIRT_MANAGER: &str = "<clock offset='localtime'/><devices>\
    <disk type='file'><driver type='qcow2'/><source file='POOL/NAME.qcow2'/><target dev='sda' bus='sata'/></disk>\
    <interface type='direct'><source dev='eth0' mode='bridge'/><model type='e1000e'/></interface></devices>";
const TERRAFORM: &str = "<devices><disk type='volume'><driver type='qcow2'/><source pool='default' volume='NAME.qcow2'/>\
    <target dev='vda'/></disk><disk type='file' device='cdrom'><source file='POOL/NAME.iso'/><target dev='hdd' bus='ide'/></disk>\
    <interface type='network'><source network='default'/><model type='virtio'/></interface></devices>";
const DESKTOP: &str = "<devices><disk type='file'><source file='POOL/NAME.qcow2'/><target dev='vda'/></disk><interface type='user'/></devices>";

#[test]
fn vms_that_common_tools_create_are_adopted_and_released_as_they_are() -> Result<()> {
    let libvirt = Libvirt::prepare_alone("libvirt-tools")?;
    let tools = [
        ("install", VIRT_INSTALL),
        ("manager", VIRT_MANAGER),
        ("terraform", TERRAFORM),
        ("desktop", DESKTOP),
    ];
    for (name, rest) in tools {
        libvirt.virsh(&format!("vol-create-as default {name}.qcow2 1500M --format qcow2"))?;
        libvirt.virsh(&format!("vol-create-as default {name}.iso 1M"))?;
        let rest = rest.replace("POOL", "/var/lib/libvirt/images").replace("NAME", name);
        let start = format!(
            "<domain type='qemu'><name>{name}</name><memory unit='MiB'>256</memory><os><type>hvm</type></os>"
        );
        libvirt.host.virsh.define(&format!("{start}{rest}</domain>"))?;
    }
    let mut rig = Rig::on(shared_installation()?, libvirt, "libvirt-tools")?;
    let definitions = |rig: &Rig<Libvirt>| -> Result<Vec<_>> {
        // libvirt keeps the element that held our mark.
        let xml = |name| {
            Ok(rig.hypervisor.virsh(&format!("dumpxml {name}"))?.replace("  <metadata/>\n", ""))
        };
        tools.iter().map(|(name, _)| xml(name)).collect()
    };
    let before = definitions(&rig)?;

    let discover =
        format!("discover {} --name {PROVIDER} -o json", rig.hypervisor.host.virsh.uri());
    let mut provider = rig.banlieue(&discover, 0)?.json()?["items"][0].take();
    // With a class of its own, it leaves the other tests' images alone.
    provider["spec"]["providerClassRef"]["name"] = json!(rig.name);
    rig.kubectl.apply(&provider)?;
    rig.start_provider()?;
    let imported = rig.banlieue(&format!("import {PROVIDER} -o json"), 1)?;
    assert_mentions(&imported.stderr, &["desktop", "user"]);
    rig.kubectl.apply(&imported.json()?["items"])?;
    for (name, _) in &tools[..3] {
        rig.await_ready(name, "True")?;
        rig.kubectl.await_condition(&format!("vm/{name}"), "Synced", "True")?;
    }
    rig.kubectl.delete("vm --all")?;
    assert_eq!(definitions(&rig)?, before);
    Ok(())
}

#[test]
fn discover_tries_the_way_to_a_peer_and_a_migration_gives_the_same_remedy() -> Result<()> {
    let hosts = Hosts::prepare("peers")?;
    let [own, peer] =
        [0, 1].map(|index| format!("qemu+tcp://{}/system", hosts.host(index).host.address()));
    let found =
        hosts.rig.banlieue(&format!("discover {own} --peer {own} --peer {peer} -o json"), 0)?;
    let settings: Value = found.json()?["items"][0]["spec"]["libvirt"].take();
    assert_contains(text(&settings["machineType"]), "pc-q35-");
    assert!(settings["cpuModel"].is_null(), "equal hosts need no baseline");

    // We have a key for the hosts, and they have none for each other.
    let [first, second] = [0, 1].map(|index| &hosts.host(index).host);
    let known = format!(
        "{} {}{} {}",
        first.address(),
        first.read("host_ed25519.pub")?,
        second.address(),
        second.read("host_ed25519.pub")?
    );
    std::fs::write(first.folder.join("known"), known)?;
    let keys = format!(
        "--from-file sshPrivateKey={0}/id_rsa --from-file knownHosts={0}/known",
        first.folder.display()
    );
    let [own, peer] =
        [first, second].map(|host| format!("qemu+ssh://ops@{}/system", host.address()));
    let refused = hosts.rig.banlieue(&format!("discover {own} --peer {peer} {keys} -o json"), 1)?;
    assert_mentions(refused.stderr, &["known_hosts", "migrationURI"]);
    assert_eq!([first.virsh.domains()?, second.virsh.domains()?].concat(), [""; 0]);

    hosts.configure(1, json!({"libvirt": {"migrationURI": peer}}))?;
    hosts.rig.create(&hosts.rig.vm(
        "db",
        crate::rig::merged(hosts.only_in(0), json!({"desiredPowerState": "PoweredOff"})),
    ))?;
    assert_mentions(hosts.refusal(1)?, &["known_hosts", "migrationURI"]);
    Ok(())
}

//! What banlieue does not model survives its edits and migrations. The tests compare the whole XML
//! of a domain that is full of such things.

use std::fs;

use anyhow::{Context, Result};
use banlieue_lab::kubectl::has_condition;
use banlieue_lab::process::{feed, shell};
use serde_json::{Value, json};

use super::Libvirt;
use super::hosts::Hosts;
use crate::conformance::migrations::TwoDomains;
use crate::facts::assert_contains;
use crate::rig::{PROVIDER, Rig, merged};

const SECRET: &str = "7d3c0a52-61f4-4b0e-8c55-2f9a1be4d077";
const KEY: &str = "--object secret,id=key,data=swordfish";
const NETWORK: &str = "tagged";

impl Libvirt {
    fn send(&self, words: &str, input: &str) -> Result<()> {
        feed(&mut self.host.virsh.command(words), input.as_bytes()).map(drop)
    }

    /// It takes the place of an earlier one.
    fn add_network_with(&self, port_group: &str) -> Result<()> {
        if self.virsh("net-list --name")?.contains(NETWORK) {
            self.virsh(&format!("net-destroy {NETWORK}"))?;
        }
        let xml = format!(
            "<network><name>{NETWORK}</name><forward mode='bridge'/><bridge name='br0'/><portgroup name='{port_group}'/></network>"
        );
        self.send("net-create /dev/stdin", &xml)
    }

    fn add_secret(&self, uuid: &str) -> Result<()> {
        let xml = format!("<secret private='yes'><uuid>{uuid}</uuid></secret>");
        self.send("secret-define /dev/stdin", &xml)?;
        self.send(&format!("secret-set-value {uuid} --file /dev/stdin --plain"), "swordfish")
    }

    fn path_of(&self, file: &str) -> Result<String> {
        Ok(self.folder(&self.namespace)?.join(file).display().to_string())
    }

    /// The one file whose name ends so.
    fn file_ending(&self, end: &str) -> Result<String> {
        let files = fs::read_dir(self.folder(&self.namespace)?)?.flatten();
        let mut names = files.map(|file| file.file_name().display().to_string());
        names.find(|name| name.ends_with(end)).with_context(|| format!("no file ends in {end}"))
    }

    /// All of it but our mark.
    fn configuration(&self, domain: &str) -> Result<String> {
        let xml = self.virsh(&format!("dumpxml {domain} --inactive --security-info"))?;
        Ok(Vec::from_iter(xml.lines().filter(|line| !line.contains("banlieue:"))).join("\n"))
    }
}

fn domain_xml(name: &str, pool: &str, folder: &str) -> String {
    format!(
        "<domain type='qemu' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
  <name>{name}</name><title>Ledger</title><description>Ask &lt;accounts&gt; first</description>
  <metadata><rota:team xmlns:rota='urn:example:rota' pager='7'>accounts</rota:team></metadata>
  <memory unit='MiB' dumpCore='off'>256</memory><vcpu>2</vcpu><iothreads>1</iothreads>
  <sysinfo type='smbios'><system><entry name='serial'>LEDGER-1</entry></system></sysinfo>
  <os firmware='efi'><type arch='x86_64' machine='q35'>hvm</type><smbios mode='sysinfo'/><bootmenu enable='yes' timeout='900'/>
    <firmware><feature enabled='no' name='secure-boot'/></firmware></os>
  <features><acpi/><vmcoreinfo state='on'/></features>
  <cpu><topology sockets='1' cores='1' threads='2'/></cpu>
  <clock offset='utc'><timer name='hpet' present='no'/></clock>
  <on_crash>restart</on_crash><pm><suspend-to-mem enabled='no'/></pm>
  <devices>
    <disk type='file'>
      <driver type='qcow2' cache='writethrough' iothread='1'/>
      <source file='{folder}/ledger.qcow2'>
        <seclabel model='dac' relabel='yes'><label>+64055:+64055</label></seclabel>
        <encryption format='luks'><secret type='passphrase' uuid='{SECRET}'/></encryption>
      </source>
      <target dev='vda'/><serial>books</serial><iotune><total_iops_sec>90000</total_iops_sec></iotune><boot order='2'/>
    </disk>
    <disk type='volume'>
      <driver type='raw' error_policy='stop'/><source pool='{pool}' volume='journal.raw'/>
      <target dev='vdb'/><blockio logical_block_size='4096' physical_block_size='4096'/>
    </disk>
    <disk type='file' device='cdrom'>
      <source file='{folder}/tools.iso' startupPolicy='optional'/><target dev='sda' bus='sata'/><boot order='1'/>
    </disk>
    <interface type='network'>
      <source network='{NETWORK}' portgroup='dmz'/><model type='virtio'/><driver name='qemu' rx_queue_size='512'/>
      <link state='down'/><mtu size='1300'/><rom enabled='no'/><alias name='ua-front'/>
    </interface>
    <tpm model='tpm-crb'><backend type='emulator' version='2.0'/></tpm>
    <graphics type='vnc' passwd='letmein'><listen type='socket'/></graphics>
    <watchdog model='i6300esb' action='pause'/>
  </devices>
  <qemu:commandline><qemu:env name='LEDGER' value='1'/></qemu:commandline>
</domain>"
    )
}

fn class(rig: &Rig<Libvirt>, cpus: u32, memory_mib: u32, mtu: u32) -> Value {
    let disks =
        ["os", "data"].map(|name| json!({"name": name, "sizeGiB": 1, "storageClass": "standard"}));
    rig.class(json!({
        "firmware": "efi",
        "hardware": {"cpus": cpus, "memoryMiB": memory_mib, "disks": disks},
        "network": {"interfaces": [{"name": "lan", "networkClass": "lan", "mtu": mtu, "ipam": {}}]},
    }))
}

fn qemu_io(format: &str, path: &str, command: &str) -> Result<()> {
    let key = if format == "qcow2" { ",encrypt.key-secret=key" } else { "" };
    let options = format!("driver={format},file.filename={path}{key}");
    let sharing = if command == "read" { "-r -U" } else { "" };
    shell(&format!(
        "qemu-io {KEY} {sharing} --image-opts {options} -c '{command} -P 0xb5 500M 64k'"
    ))
    .map(drop)
}

/// Returns the pool's folder.
fn make_disks(rig: &Rig<Libvirt>) -> Result<String> {
    let libvirt = &rig.hypervisor;
    let folder = libvirt.folder(&rig.name)?.display().to_string();
    let luks = "encrypt.format=luks,encrypt.key-secret=key,encrypt.iter-time=10";
    // This fails at random on a fast processor, when qemu-img cannot time the key derivation.
    let make_disks = || {
        shell(&format!(
            "cd {folder}; qemu-img create -f qcow2 {KEY} -o {luks} ledger.qcow2 1G; truncate -s 1G journal.raw; truncate -s 1M tools.iso"
        ))
    };
    banlieue_lab::process::poll(make_disks)?;
    libvirt.virsh(&format!("pool-refresh {}", rig.name))?;
    Ok(folder)
}

/// Defines the domain on the rig's host, and gives its name.
fn define(rig: &Rig<Libvirt>) -> Result<String> {
    let libvirt = &rig.hypervisor;
    let name = format!("{}_db", rig.name);
    let folder = make_disks(rig)?;
    libvirt.add_network_with("dmz")?;
    libvirt.host.virsh.define(&domain_xml(&name, &rig.name, &folder))?;
    Ok(name)
}

fn adopt(rig: &Rig<Libvirt>, name: &str) -> Result<()> {
    let spec = json!({
        "desiredPowerState": "PoweredOff",
        "deletionPolicy": "Delete",
        "migrationPolicy": "manual",
        "updatePolicy": {"class": "Follow"},
    });
    rig.kubectl.apply(&class(rig, 2, 256, 1300))?;
    rig.kubectl.apply(&merged(rig.adopting("db", name), json!({"spec": spec})))?;
    rig.await_ready("db", "True").map(drop)
}

#[track_caller]
fn replaced(text: &str, changes: &[(&str, &str)]) -> String {
    changes.iter().fold(text.into(), |text: String, (old, new)| {
        assert_contains(&text, old);
        text.replace(old, new)
    })
}

#[test]
fn an_edit_changes_only_what_was_asked_for() -> Result<()> {
    let rig = Rig::<Libvirt>::new("unmodelled")?;
    let name = define(&rig)?;
    let use_network = |target: Value| {
        let classes = json!({"networkClasses": [{"name": "lan", "target": target}]});
        rig.kubectl.apply(&rig.provider(json!({"capabilities": classes})))?;
        rig.kubectl.await_condition(&format!("provider/{PROVIDER}"), "Ready", "True")
    };
    use_network(json!({"network": NETWORK}))?;
    let before = rig.hypervisor.configuration(&name)?;
    adopt(&rig, &name)?;

    rig.kubectl.apply(&class(&rig, 4, 320, 1400))?;
    banlieue_lab::process::poll(|| {
        anyhow::ensure!(rig.hypervisor.configuration(&name)?.contains("<mtu size='1400'/>"));
        Ok(())
    })?;
    let changes = [
        (">2</vcpu>", ">4</vcpu>"),
        ("cores='1'", "cores='2'"),
        (">262144<", ">327680<"),
        ("size='1300'", "size='1400'"),
    ];
    let expected = replaced(&before, &changes);
    assert_eq!(rig.hypervisor.configuration(&name)?, expected);

    // Three CPUs cannot have two threads each, and a bridge has no port groups.
    let classes = [("lan", json!({"network": NETWORK})), ("plain", json!({"bridge": "br0"}))];
    let classes = classes.map(|(name, target)| json!({"name": name, "target": target}));
    rig.kubectl.apply(&rig.provider(json!({"capabilities": {"networkClasses": classes}})))?;
    let mut unfit = class(&rig, 3, 320, 1400);
    unfit["spec"]["network"]["interfaces"][0]["networkClass"] = json!("plain");
    rig.kubectl.apply(&unfit)?;
    rig.kubectl.await_that("vm/db", |vm| {
        let pending = vm["status"]["pendingChanges"].to_string();
        has_condition(vm, "Synced", "False")
            && pending.contains("topology")
            && pending.contains("portgroup dmz")
    })?;
    assert_eq!(rig.hypervisor.configuration(&name)?, expected);
    rig.kubectl.delete("vm/db")
}

#[test]
fn an_encrypted_disk_arrives_encrypted() -> Result<()> {
    let hosts = Hosts::prepare("encrypted")?;
    let rig = &hosts.rig;
    let second = hosts.host(1);
    let secret = "0e5b7c1d-92aa-4f63-b1d8-6c4e3a7f9021";
    [0, 1].into_iter().try_for_each(|index| hosts.host(index).add_secret(secret))?;
    let disk = format!(
        "<disk type='file'><driver type='qcow2'/><source file='{}/ledger.qcow2'>\
         <encryption format='luks'><secret type='passphrase' uuid='{secret}'/></encryption></source><target dev='vda'/></disk>",
        make_disks(rig)?
    );
    let vm = rig.foreign_vm("ledger", &disk)?;
    let spec = json!({"desiredPowerState": "PoweredOff", "deletionPolicy": "Delete", "migrationPolicy": "manual"});
    rig.kubectl.apply(&merged(rig.adopting("db", &vm.name), json!({"spec": spec})))?;
    rig.await_ready("db", "True")?;

    hosts.migrate(1)?;
    let copy = second.path_of(&second.file_ending("os.qcow2")?)?;
    assert_contains(shell(&format!("qemu-img info {copy}"))?, "encrypted: yes");
    rig.kubectl.delete("vm/db")
}

#[test]
fn a_migration_changes_only_where_the_files_are() -> Result<()> {
    let hosts = Hosts::prepare("unmodelled-migration")?;
    let rig = &hosts.rig;
    let first = hosts.host(0);
    let second = hosts.host(1);
    let name = define(rig)?;
    second.add_network_with("dmz")?;
    shell(&format!("truncate -s 1M {}", second.path_of("tools.iso")?))?;
    for index in [0, 1] {
        hosts.host(index).add_secret(SECRET)?;
        hosts.set_network(index, json!({"network": NETWORK}))?;
    }
    qemu_io("qcow2", &first.path_of("ledger.qcow2")?, "write")?;
    qemu_io("raw", &first.path_of("journal.raw")?, "write")?;
    // The first start creates the TPM.
    first.virsh(&format!("start {name} --paused"))?;
    first.virsh(&format!("destroy {name}"))?;
    let uuid = first.named(&name)?.id;
    let tpm_on = |host: &Libvirt| {
        fs::read(host.host.folder.join(format!("lib/libvirt/swtpm/{uuid}/tpm2/tpm2-00.permall")))
    };
    let before = first.configuration(&name)?;
    let old_tpm = tpm_on(first)?;
    let assert_is_whole_on = |host: &Libvirt| {
        let os = host.path_of(&host.file_ending("os.qcow2")?)?;
        let data = host.file_ending("data.raw")?;
        let changes = [
            (&*first.path_of("ledger.qcow2")?, &*os),
            (&first.path_of("tools.iso")?, &host.path_of("tools.iso")?),
            (&format!("pool='{}'", first.namespace), &format!("pool='{}'", host.namespace)),
            ("journal.raw", &data),
        ];
        assert_eq!(host.configuration(&name)?, replaced(&before, &changes));
        qemu_io("qcow2", &os, "read")?;
        qemu_io("raw", &host.path_of(&data)?, "read")
    };
    adopt(rig, &name)?;

    hosts.migrate(1)?;
    let copy = second.path_of(&second.file_ending("os.qcow2")?)?;
    assert_contains(shell(&format!("qemu-img info {copy}"))?, "encrypted: yes");
    assert_is_whole_on(second)?;
    // A new TPM would have other seeds, which are hundreds of random bytes. A start changes only counters.
    let new_tpm = tpm_on(second)?;
    let changed = old_tpm.iter().zip(&new_tpm).filter(|(old, new)| old != new).count();
    assert!(changed + old_tpm.len().abs_diff(new_tpm.len()) < 64, "{changed} bytes differ");

    first.add_network_with("office")?;
    assert_contains(hosts.refusal(0)?, "portgroup dmz");
    first.add_network_with("dmz")?;
    first.virsh(&format!("secret-undefine {SECRET}"))?;
    assert_contains(hosts.refusal(0)?, SECRET);
    assert_eq!(hosts.vms_by_domain()?, [vec![], vec!["PoweredOff"]]);
    first.add_secret(SECRET)?;

    // A running domain is described to the target twice: as it runs, and as it will next start.
    rig.set_power("db", "PoweredOn")?;
    hosts.migrate(0)?;
    let running = first.virsh(&format!("dumpxml {name} --security-info"))?;
    for kept in ["portgroup='dmz'", SECRET, "passwd='letmein'", "<link state='down'/>", "90000"] {
        assert_contains(&running, kept);
    }
    assert_is_whole_on(first)?;
    rig.kubectl.delete("vm/db")
}

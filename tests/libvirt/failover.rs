//! Real hosts that die, are cut off, and come back.

use std::fs;

use anyhow::{Context, Result, ensure};
use banlieue_lab::bmc::{self, Bmc};
use banlieue_lab::process::{poll, shell};
use serde_json::{Value, json};

use super::group::{Group, NAMES};
use crate::conformance::Hypervisor;
use crate::conformance::volumes::{volume, with_data};
use crate::facts::{assert_contains, assert_mentions};
use crate::rig::{merged, object, secret};

/// It goes on from what the volume holds, and notes each number once both disks have it.
const COUNT: &str = "count=$(dd if=/dev/sda bs=512 count=1 iflag=direct 2>/dev/null | head -n 1 | tr -d '\\0'); \
    (while count=$((count + 1)); do \
        echo $count | dd of=/dev/vda bs=1M seek=500 conv=fsync && echo $count | dd of=/dev/sda conv=fsync \
        && echo $count >/run/next && mv /run/next /run/synced; sleep 0.2; done) >/dev/null 2>&1 &";
const SYNCED: &str = "until [ -s /run/synced ]; do sleep 0.1; done; sleep 1; cat /run/synced";
const STORED: &str =
    "dd if=/dev/vda bs=1M skip=500 count=1 2>/dev/null | head -n 1; head -n 1 /dev/sda";

fn highly_available() -> Value {
    json!({"highAvailability": {"enabled": true}})
}

impl Group {
    fn arm(&self, index: usize, bmc: &Bmc) -> Result<()> {
        let entry =
            json!({"failureDomain": NAMES[index], "redfish": bmc.connection()?, "afterSeconds": 5});
        self.configure(index, json!({"fencing": [entry]}))
    }

    fn count(&self, index: usize) -> Result<u32> {
        self.guest(index, "db").run(COUNT)?;
        Ok(self.guest(index, "db").run(SYNCED)?.parse()?)
    }

    fn assert_has_counted(&self, index: usize, synced: u32) -> Result<()> {
        let stored = self.guest(index, "db").run(STORED)?;
        let numbers = Vec::from_iter(stored.lines().flat_map(str::parse::<u32>));
        assert!(
            numbers.len() == 2 && numbers.iter().all(|it| *it >= synced),
            "{stored} < {synced}"
        );
        Ok(())
    }

    /// The other hosts are asked. The lab's own way in to this one does not go over its link.
    fn others_with_domains(&self, index: usize) -> Result<usize> {
        let others = self.hosts.iter().enumerate().filter(|(other, _)| *other != index);
        others.map(|(_, it)| Ok(it.host.virsh.domains()?.len())).sum()
    }
}

#[test]
fn a_guest_survives_its_host_with_every_synced_write_and_never_runs_twice() -> Result<()> {
    let group = Group::start("failover")?;
    let rig = &group.rig;
    let login = secret(
        "bmc",
        json!({"username": bmc::USERNAME, "password": format!("{}\r\n", bmc::PASSWORD)}),
    );
    rig.kubectl.apply(&json!([login, volume("data", 1), rig.class(highly_available())]))?;
    let first_bmc = Bmc::start(&group.hosts[0].host)?;
    group.arm(0, &first_bmc)?;
    group.await_fencing(0, "Armed", "")?;
    group.create_on(0, "db", merged(with_data(), json!({"onGuestShutdown": "Stay"})))?;
    rig.kubectl.await_condition("vm/db", "GuestReady", "True")?;
    rig.take_snapshot("one")?;
    group.await_protected("db")?;
    assert_eq!(group.hosts[0].virsh("list --all --autostart --name")?, "");
    let mac = |index| group.guest(index, "db").run("cat /sys/class/net/eth0/address");
    let (first_mac, synced) = (mac(0)?, group.count(0)?);

    // A host whose libvirtd is down still runs its guests.
    group.hosts[0].host.stop_libvirtd()?;
    group.await_fencing(0, "Silent", "alive")?;
    group.hosts[0].host.power_off()?;
    group.await_fencing(0, "Off", "")?;
    let second = group.await_on("db", |it| it != 0)?;
    group.assert_has_counted(second, synced)?;
    assert_eq!(mac(second)?, first_mac);
    let _first_bmc = first_bmc.power_on(&group.hosts[0].host)?;
    group.await_fencing(0, "Armed", "")?;
    group.await_no_domain(0)?;

    // Only the link fails, and a person wrongly says that the host is off.
    group.await_protected("db")?;
    let synced = group.count(second)?;
    group.hosts[second].host.set_link(false)?;
    rig.banlieue(&format!("fence {} --force", NAMES[second]), 0)?;
    rig.await_report("vm/db", &["still locked"])?;
    assert_eq!(group.others_with_domains(second)?, 0);
    let later: u32 = group.guest(second, "db").run(SYNCED)?.parse()?;
    assert!(later > synced);

    // Its BMC then makes sure.
    rig.banlieue(&format!("uncordon {}", NAMES[second]), 0)?;
    let second_bmc = Bmc::start(&group.hosts[second].host)?;
    group.arm(second, &second_bmc)?;
    let third = group.await_on("db", |it| it != second)?;
    group.assert_has_counted(third, later)?;
    rig.kubectl.await_condition("vmsnapshot/one", "Ready", "True")?;

    // The VM is gone by the time that its earlier host returns.
    rig.kubectl.delete("vmsnapshot/one vm/db vmvolume/data")?;
    let _second_bmc = second_bmc.power_on(&group.hosts[second].host)?;
    group.await_fencing(second, "Armed", "")?;
    group.await_no_domain(second)?;
    rig.assert_nothing_left()
}

#[test]
fn efi_variables_come_along_and_a_vm_waits_for_what_only_its_host_has() -> Result<()> {
    let group = Group::start("failover-state")?;
    let rig = &group.rig;
    rig.hypervisor.skip_boots()?;
    let tpm_state = group.hosts[0].host.folder.join("tpm-state").display().to_string();
    for (index, libvirt) in group.hosts.iter().enumerate() {
        let mount = if index == 1 {
            "true".into()
        } else {
            format!("mount --bind {tpm_state} /var/lib/libvirt/swtpm")
        };
        libvirt.host.run(&format!("mkdir -p {tpm_state} /var/lib/libvirt/swtpm; {mount}"))?;
        group.configure(index, json!({"capabilities": {"features": ["vtpm"]}}))?;
    }
    let class = |name: &str, spec| {
        merged(rig.class(spec), json!({"metadata": {"name": format!("{}-{name}", rig.name)}}))
    };
    let of_class = |name: &str| json!({"classRef": {"name": format!("{}-{name}", rig.name)}, "updatePolicy": {"class": "Follow"}});
    rig.kubectl.apply(&json!([
        class("efi", json!({"firmware": "efi"})),
        class("tpm", merged(highly_available(), json!({"tpmEnabled": true}))),
        volume("data", 1),
    ]))?;
    group.create_on(0, "efi", of_class("efi"))?;
    group.create_on(0, "tpm", of_class("tpm"))?;
    group.create_on(0, "plain", merged(with_data(), json!({"desiredPowerState": "PoweredOff"})))?;
    rig.kubectl.await_condition("vmvolume/data", "Attached", "True")?;
    rig.kubectl.patch("vm/plain", &json!({"spec": {"volumes": null}}))?;
    rig.kubectl.await_condition("vmvolume/data", "Attached", "Detached")?;

    // A VM that has run keeps its variables on its host until it is next off.
    rig.kubectl.apply(&class("efi", merged(highly_available(), json!({"firmware": "efi"}))))?;
    rig.kubectl.await_condition("vm/efi", "RestartRequired", "True")?;
    let local = group.hosts[0]
        .host
        .folder
        .join(format!("lib/libvirt/qemu/nvram/{}_VARS.fd", group.domain("efi")));
    let marker = "kept-across-hosts";
    shell(&format!(
        "printf {marker} | dd of={} bs=1 seek=$(($(stat -c %s {0}) - 64)) conv=notrunc",
        local.display()
    ))?;
    rig.banlieue("restart efi --force --wait", 0)?;
    group.await_protected("efi")?;
    group.await_protected("tpm")?;
    assert!(!fs::exists(&local)?);

    group.set_maintenance(2, Some("Cordon"))?;
    group.hosts[0].host.power_off()?;
    rig.banlieue("fence host --force", 0)?;
    group.await_on("efi", |it| it == 1)?;
    assert_mentions(
        rig.await_report("vm/tpm", &["cannot fail over"])?["status"].to_string(),
        &["TPM", "does not share"],
    );
    assert_contains(rig.await_ready("plain", "OutOfService")?, "no backup");
    rig.kubectl.delete("vmvolume/data")?;
    group.set_maintenance(2, None)?;
    group.await_on("tpm", |it| it == 2)?;

    group.hosts[0].host.power_on()?;
    rig.banlieue("uncordon host", 0)?;
    group.await_on("plain", |it| it == 0)?;
    assert_eq!(group.hosts[0].host.virsh.domains()?, [group.domain("plain")]);
    let assert_has_tpm_state = || shell(&format!("ls {tpm_state}/*/tpm2/tpm2-00.permall"));
    assert_has_tpm_state()?;

    // libvirt would delete the shared state if its own migration failed.
    let refusal = rig.banlieue("migrate tpm --to host --wait", 1)?;
    assert_has_tpm_state()?;
    assert_contains(refusal.stderr, "power it off");
    poll(|| {
        ensure!(rig.kubectl.run("describe vm/tpm")?.contains("power it off"));
        Ok(())
    })?;
    rig.banlieue("stop tpm --force --wait", 0)?;
    rig.banlieue("migrate tpm --to host --wait", 0)?;
    assert_has_tpm_state()?;
    rig.banlieue("start tpm --wait", 0)?;

    rig.banlieue("migrate efi --to host --wait", 0)?;
    let xml = group.hosts[0].virsh(&format!("dumpxml {}", group.domain("efi")))?;
    let nvram =
        xml.split("</nvram>").next().and_then(|it| it.rsplit('>').next()).context("no nvram")?;
    assert_contains(nvram, &rig.hypervisor.folder(&rig.name)?.display().to_string());
    assert_contains(String::from_utf8_lossy(&fs::read(nvram)?), marker);
    rig.kubectl.delete("vm --all")?;
    rig.assert_nothing_left()
}

#[test]
fn no_host_is_powered_off_while_most_are_silent_or_with_a_login_that_fails() -> Result<()> {
    let group = Group::start("cut-off")?;
    let rig = &group.rig;
    let login = |password| secret("bmc", json!({"username": bmc::USERNAME, "password": password}));
    let bmc = Bmc::start(&group.hosts[0].host)?;
    rig.kubectl.apply(&login("wrong"))?;
    group.arm(0, &bmc)?;
    group.await_fencing(0, "Unusable", "login")?;
    rig.await_report("provider/host", &["cannot be fenced"])?;
    rig.kubectl.apply(&login(bmc::PASSWORD))?;
    let spec = json!({"classRef": {"name": rig.name}, "imageRef": {"name": rig.name}, "userData": {"secretRef": {"name": "bmc", "key": "password"}}});
    rig.kubectl.apply(&object("VirtualMachine", "thief", spec))?;
    rig.await_report("vm/thief", &["logs in"])?;

    for libvirt in &group.hosts[..2] {
        libvirt.host.set_link(false)?;
    }
    group.await_fencing(0, "Silent", "2 of 3")?;
    assert_eq!(group.hosts[0].virsh("hostname")?, format!("host{}", group.hosts[0].host.number));
    group.hosts[1].host.set_link(true)?;
    group.await_fencing(0, "Off", "")?;
    assert!(group.hosts[0].virsh("hostname").is_err());
    Ok(())
}

#[test]
fn a_vm_that_cannot_leave_starts_again_when_a_host_that_died_in_its_migration_returns() -> Result<()>
{
    let group = Group::start("died-migrating")?;
    let rig = &group.rig;
    rig.hypervisor.skip_boots()?;
    for index in 0..NAMES.len() {
        let classes = json!([{"name": "standard", "target": {"pool": rig.name}}, {"name": "local", "target": {"pool": "default"}}]);
        let spec =
            json!({"libvirt": {"migrationMiBps": 1}, "capabilities": {"storageClasses": classes}});
        group.configure(index, spec)?;
    }
    rig.kubectl.apply(&merged(volume("data", 1), json!({"spec": {"storageClass": "local"}})))?;
    rig.kubectl.apply(&rig.class(highly_available()))?;
    group.create_on(0, "db", with_data())?;
    group.set_maintenance(0, Some("Drain"))?;
    rig.await_report("vm/db", &["% is copied"])?;
    group.hosts[0].host.power_off()?;
    group.set_maintenance(0, Some("OutOfService"))?;
    rig.kubectl.await_that("lvm/db", |it| it["spec"]["moveTo"].is_null())?;

    group.hosts[0].host.power_on()?;
    group.set_maintenance(0, None)?;
    group.await_on("db", |it| it == 0)?;
    let marked = || group.hosts[0].virsh(&format!("dumpxml --inactive {}", group.domain("db")));
    poll(|| {
        ensure!(!marked()?.contains(" move="));
        Ok(())
    })?;
    assert_eq!(group.others_with_domains(0)?, 0);
    Ok(())
}

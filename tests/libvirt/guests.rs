//! What the tiny guest finds when it boots.

use std::fs;

use anyhow::Result;
use banlieue_lab::kubectl::{has_condition, text};
use banlieue_lab::process::shell;
use serde_json::json;

use super::Libvirt;
use crate::conformance::Hypervisor;
use crate::facts::{assert_contains, assert_mentions, reports};
use crate::rig::{PROVIDER, Rig, config_map, object, secret};

fn with_user_data(rig: &Rig<Libvirt>, guest_agent: &str, user_data: &str) -> Result<()> {
    rig.kubectl.apply(&json!([
        rig.image(json!({"guestAgent": guest_agent})),
        config_map("boot", json!({"user-data": user_data}))
    ]))?;
    rig.kubectl.apply(&rig.vm("db", json!({"userData": {"configMapRef": {"name": "boot"}}})))
}

#[test]
fn the_guest_has_the_disks_and_interfaces_of_its_class() -> Result<()> {
    let rig = Rig::<Libvirt>::new("hardware")?;
    let libvirt = &rig.hypervisor;
    let bulk = format!("{}-bulk", rig.name);
    libvirt.add_pool(&bulk, "1t")?;
    libvirt.host.ip("link add br-hardware up type bridge")?;
    let capabilities = json!({
        "storageClasses": [{"name": "standard", "target": {"pool": rig.name}}, {"name": "bulk", "target": {"pool": bulk}}],
        "networkClasses": [{"name": "lan", "target": {"network": "default"}}, {"name": "back", "target": {"bridge": "br-hardware"}}],
    });
    let disks = json!([
        {"name": "os", "sizeGiB": 1, "storageClass": "standard"},
        {"name": "data", "sizeGiB": 1, "storageClass": "bulk", "provisioning": "thick"},
        {"name": "logs", "sizeGiB": 2, "storageClass": "standard"},
    ]);
    let interfaces = json!([{"name": "lan", "networkClass": "lan", "ipam": {}}, {"name": "back", "networkClass": "back", "mtu": 9000, "ipam": {}}]);
    rig.kubectl.apply(&json!([
        rig.provider(json!({"capabilities": capabilities, "libvirt": {"domainType": "qemu"}})),
        rig.class(json!({"hardware": {"disks": disks}, "network": {"interfaces": interfaces}})),
    ]))?;
    let overrides =
        json!({"cpus": 2, "memoryMiB": 320, "diskOverrides": [{"name": "logs", "sizeGiB": 5}]});
    let vm = rig.create(&rig.vm("db", json!({"hardwareOverride": overrides})))?;

    let guest = rig.guest("db")?;
    let sizes = guest
        .run("for d in /sys/block/vd*; do echo $(cat $d/serial) $(($(cat $d/size) >> 21)); done")?;
    assert_eq!(sizes, "os 1\ndata 1\nlogs 5");
    assert_eq!(
        guest.run("nproc; hostname; cat /sys/class/net/eth1/mtu /sys/class/dmi/id/product_uuid")?,
        format!("2\ndb\n9000\n{}", vm.id)
    );
    let xml = libvirt.xml(&vm)?;
    for expected in
        ["<domain type='qemu'", "<memory unit='KiB'>327680<", "<source bridge='br-hardware'/>"]
    {
        assert_contains(&xml, expected);
    }
    let in_bulk = libvirt.virsh(&format!("vol-list {bulk} --details"))?;
    assert_eq!(
        in_bulk.split_whitespace().skip(2).collect::<Vec<_>>(),
        ["file", "1.00", "GiB", "1.00", "GiB"],
        "{in_bulk}"
    );
    assert_contains(in_bulk, "disk-data.qcow2");

    let machine = rig.kubectl.get("lvm/db")?;
    assert!(has_condition(&machine, "Synced", "True"), "{machine:#}");
    assert_eq!(machine["status"]["addressSource"], "guestAgent");
    let address = text(&machine["status"]["addresses"][0]["address"]);
    assert_contains(guest.run("ip address show eth0")?, &format!("inet {address}/24"));

    // With the agent gone, the lease still tells.
    guest.run("rm /bin/qemu-ga; (sleep 1; killall qemu-ga) >/dev/null 2>&1 &")?;
    let machine = rig
        .kubectl
        .await_that("lvm/db", |machine| machine["status"]["addressSource"] == "dhcpLease")?;
    assert_eq!(machine["status"]["addresses"][0]["address"], address);
    rig.delete_last("db")
}

#[test]
fn a_guest_is_asked_to_shut_down_before_it_is_forced() -> Result<()> {
    let rig = Rig::<Libvirt>::new("shutdown")?;
    let vm = rig.create(&rig.vm("db", json!({})))?;
    let why_off = || rig.hypervisor.virsh(&format!("domstate --reason {}", vm.id));
    rig.guest("db")?.run("echo kept | dd of=/dev/vda bs=1M seek=900")?;
    let saved = rig.hypervisor.folder(&rig.name)?.join("memory");
    rig.hypervisor.virsh(&format!("save {} {}", vm.id, saved.display()))?;
    rig.kubectl.await_that("vm/db", |vm| reports(vm, &["virsh restore"]))?;
    rig.hypervisor.virsh(&format!("restore {}", saved.display()))?;
    fs::remove_file(saved)?;
    rig.set_power("db", "PoweredOff")?;
    assert_eq!(why_off()?, "shut off (shutdown)");
    assert!(rig.kubectl.get("vm/db")?["status"]["addresses"].is_null());

    rig.kubectl.apply(&rig.provider(json!({"shutdownTimeoutSeconds": 2})))?;
    rig.set_power("db", "PoweredOn")?;
    let guest = rig.guest("db")?;
    assert_eq!(guest.run("dd if=/dev/vda bs=1M skip=900 count=1 2>/dev/null | head -c 4")?, "kept");
    guest.run("rm /sbin/shutdown; killall acpid")?;
    rig.set_power("db", "PoweredOff")?;
    assert_eq!(why_off()?, "shut off (destroyed)");
    rig.delete_last("db")
}

#[test]
fn efi_secure_boot_and_a_tpm_work_and_leave_no_state() -> Result<()> {
    let rig = Rig::<Libvirt>::new("firmware")?;
    let secure_boot = "mount -t efivarfs efi /sys/firmware/efi/efivars; cat /sys/firmware/efi/efivars/SecureBoot-* | tail -c 1 | od -An -tu1";
    rig.kubectl.apply(&rig.class(json!({"firmware": "efi", "hardware": {"memoryMiB": 384}})))?;
    rig.create(&rig.vm("plain", json!({})))?;
    let state =
        rig.guest("plain")?.run(&format!("test -d /sys/firmware/efi && {{ {secure_boot}; }}"))?;
    // Firmware that is built without Secure Boot lacks the variable.
    assert!(state == "0" || state.contains("No such file"), "{state}");
    rig.kubectl.await_condition("vm/plain", "Synced", "True")?;
    rig.delete_last("plain")?;

    // A VirtualMachine with a TPM must install itself, but a machine may have any boot source.
    let spec = json!({
        "providerRef": {"name": PROVIDER}, "domainName": format!("{}_secure", rig.name), "vcpus": 1, "memoryMiB": 384,
        "maxVcpus": 2, "machineType": "pc-q35-6.2",
        "firmware": "efi-secure", "tpmEnabled": true, "pool": rig.name, "bootSource": {"kind": "backingVolume", "volume": "tiny.qcow2"},
        "disks": [{"name": "os", "sizeGiB": 1}, {"name": "data", "sizeGiB": 1, "bus": "scsi"}],
        "network": [{"name": "lan", "source": {"kind": "network", "name": "default"}, "ipam": {}, "macAddress": "52:54:00:AB:CD:EF"}],
    });
    rig.kubectl.apply(&object("LibvirtMachine", "secure", spec))?;
    let machine = rig
        .kubectl
        .await_that("lvm/secure", |machine| has_condition(machine, "GuestReady", "True"))?;
    assert!(
        has_condition(&machine, "Synced", "True") && machine["status"]["tpmAttached"] == true,
        "{machine:#}"
    );
    let vm = rig.seen("secure")?;
    let guest = banlieue_lab::guest::Guest {
        virsh: rig.hypervisor.host.virsh.clone(),
        domain: vm.id.clone(),
    };
    assert_eq!(guest.run(secure_boot)?, "1");
    assert_eq!(
        guest.run("cat /sys/class/dmi/id/product_version /sys/devices/system/cpu/possible")?,
        "pc-q35-6.2\n0-1"
    );
    assert_eq!(guest.run("ls /sys/firmware/acpi/tables/TPM2 /dev/sda >/dev/null && cat /sys/class/net/eth0/address")?, "52:54:00:ab:cd:ef");

    let state = [format!("qemu/nvram/{}_VARS.fd", vm.name), format!("swtpm/{}", vm.id)];
    let exists = || {
        state.clone().map(|path| {
            fs::exists(rig.hypervisor.host.folder.join("lib/libvirt").join(path)).unwrap()
        })
    };
    assert_eq!(exists(), [true, true]);
    rig.kubectl.delete("lvm/secure")?;
    assert_eq!(exists(), [false, false]);
    rig.assert_nothing_left()
}

#[test]
fn an_installer_boots_beside_an_empty_disk_and_its_seed() -> Result<()> {
    let rig = Rig::<Libvirt>::new("installer")?;
    rig.hypervisor.add_image("tiny.iso")?;
    rig.kubectl.apply(&json!([
        rig.provider(json!({"capabilities": {"features": ["vtpm", "efiSecureBoot"]}})),
        rig.class(json!({"tpmEnabled": true})),
        rig.image_of(
            "tiny.iso",
            json!({"template": {"installMode": "deferred"}, "readySignal": "Agent"})
        ),
    ]))?;
    let vm = rig.create(&rig.vm("db", json!({})))?;
    let guest = rig.guest("db")?;
    assert_contains(guest.run("cat /proc/cmdline")?, "booted_from=cd");
    assert_eq!(guest.run("hostname; head -c 1048576 /dev/vda | tr -d '\\0' | wc -c")?, "db\n0");
    assert_contains(rig.hypervisor.xml(&vm)?, "<tpm model='tpm-crb'>");
    rig.delete_last("db")?;
    assert!(rig.hypervisor.folder(&rig.name)?.join("tiny.iso").exists());
    Ok(())
}

#[test]
fn ignition_reaches_the_guest_once_it_is_json() -> Result<()> {
    let rig = Rig::<Libvirt>::new("ignition")?;
    with_user_data(&rig, "ignition", "variant: fcos")?;
    assert_mentions(rig.await_ready("db", "UserDataInvalid")?, &["JSON", "line 1"]);
    rig.assert_nothing_left()?;

    with_user_data(
        &rig,
        "ignition",
        "\u{feff}{\"ignition\": {\"version\": \"3.0.0\"},\r\n\"é\": \"${VM_NAME}\"}",
    )?;
    let config =
        rig.guest("db")?.run("cat /sys/firmware/qemu_fw_cfg/by_name/opt/com.coreos/config/raw")?;
    assert_eq!(config, "{\"ignition\": {\"version\": \"3.0.0\"},\n\"é\": \"db\"}");
    rig.delete_last("db")
}

#[test]
fn an_ignition_secret_leaves_the_host_and_only_a_guests_own_shutdown_counts_as_one() -> Result<()> {
    let rig = Rig::<Libvirt>::new("ignition-secret")?;
    let config = r#"{"ignition": {"version": "3.0.0"}, "token": "only-for-the-guest"}"#;
    rig.kubectl.apply(&json!([
        rig.image(json!({"guestAgent": "ignition"})),
        secret("boot", json!({"user-data": config}))
    ]))?;
    let wishes = json!({"userData": {"secretRef": {"name": "boot"}}, "onGuestShutdown": "Stay"});
    let vm = rig.create(&rig.vm("db", wishes))?;
    let guest = rig.guest("db")?;
    let folder = rig.hypervisor.folder(&rig.name)?;
    let stored = || shell(&format!("cat {}/*ignition.json", folder.display()));
    assert_eq!(stored()?, config);
    guest.run("touch /etc/.ignition-result.json")?;
    rig.kubectl.await_condition("vm/db", "UserDataRemoved", "True")?;
    assert_eq!(stored()?.parse::<serde_json::Value>()?, json!({"ignition": {"version": "3.0.0"}}));

    // QEMU ends in good order on SIGTERM, so libvirt calls that a shutdown too.
    let process = shell(&format!("pgrep -f -- '-uui[d] {}'", vm.id))?;
    shell(&format!("kill -TERM {}", process.parse::<u32>()?))?;
    rig.await_ready("db", "Stopped")?;
    assert_eq!(
        rig.hypervisor.virsh(&format!("domstate --reason {}", vm.id))?,
        "shut off (shutdown)"
    );
    rig.delete_last("db")
}

#[test]
fn an_answer_file_of_the_largest_size_reaches_the_guest_on_a_cd() -> Result<()> {
    let rig = Rig::<Libvirt>::new("sysprep")?;
    let filler = "x".repeat(512 * 1024 - "<unattend>${VM_NAME}</unattend>".len());
    with_user_data(&rig, "sysprep", &format!("<unattend>{filler}${{VM_NAME}}</unattend>"))?;
    let read = "mount -r /dev/sr0 /seed; cmp /seed/Autounattend.xml /seed/Unattend.xml; tr -d x </seed/Unattend.xml; tr -dc x </seed/Unattend.xml | wc -c";
    assert_eq!(rig.guest("db")?.run(read)?, format!("<unattend>db</unattend>{}", filler.len()));
    rig.delete_last("db")
}

#[test]
fn windows_gets_devices_that_it_has_drivers_for_and_no_agent_gets_no_seed() -> Result<()> {
    let rig = Rig::<Libvirt>::without_boots("windows")?;
    rig.hypervisor.add_image("tiny.iso")?;
    rig.kubectl.apply(&json!([
        rig.provider(json!({"libvirt": {"windowsDriversISO": "tiny.iso"}, "capabilities": {"features": ["vtpm"]}})),
        rig.class(json!({"tpmEnabled": true})),
        rig.image(json!({"osFamily": "windows", "guestAgent": "none"})),
        config_map("boot", json!({"user-data": "x"}))
    ]))?;
    let vm = rig.create(&rig.vm("db", json!({"userData": {"configMapRef": {"name": "boot"}}})))?;
    let xml = rig.hypervisor.xml(&vm)?;
    for expected in [
        "offset='localtime'",
        "bus='sata'",
        "<model type='e1000e'/>",
        "<timer name='hpet' present='no'/>",
        "<timer name='rtc' tickpolicy='catchup'/>",
        "<tpm ",
        "/tiny.iso'",
    ] {
        assert_contains(&xml, expected);
    }
    assert_eq!((xml.matches("cdrom").count(), rig.hypervisor.files()?.len()), (1, 1));
    assert_mentions(
        rig.kubectl.await_condition("vm/db", "Synced", "NotApplied")?,
        &["guestAgent", "none"],
    );
    rig.delete_last("db")
}

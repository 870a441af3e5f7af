//! What hosts that share a pool do differently.

use std::fs;

use anyhow::Result;
use banlieue_lab::process::shell;
use serde_json::json;

use super::group::{Group, NAMES};
use crate::conformance::Hypervisor;
use crate::conformance::volumes::{volume, with_data};
use crate::facts::assert_mentions;
use crate::rig::merged;

const READ: &str = "for disk in vda sda; do dd if=/dev/$disk bs=1M skip=500 count=1 iflag=direct 2>/dev/null | head -n 1; done";

impl Group {
    fn write(&self, index: usize, word: &str) -> Result<()> {
        let script = format!(
            "for disk in vda sda; do echo {word} | dd of=/dev/$disk bs=1M seek=500 conv=fsync; done"
        );
        self.guest(index, "db").run(&script).map(drop)
    }

    fn migrate(&self, to: usize) -> Result<()> {
        self.rig.banlieue(&format!("migrate db --to {} --wait", NAMES[to]), 0)?;
        self.await_on("db", |it| it == to).map(drop)
    }
}

#[test]
fn a_migration_copies_nothing_and_a_volume_attaches_on_any_host() -> Result<()> {
    let group = Group::start("shared-pool")?;
    let rig = &group.rig;
    rig.kubectl.apply(&volume("data", 1))?;
    group.create_on(0, "db", with_data())?;
    group.write(0, "early")?;
    rig.take_snapshot("one")?;
    group.write(0, "late")?;
    let (files, boot_id) = (rig.hypervisor.files()?, group.guest(0, "db").boot_id()?);

    group.migrate(1)?;
    assert_eq!((rig.hypervisor.files()?, group.guest(1, "db").boot_id()?), (files, boot_id));
    assert_eq!(group.guest(1, "db").run(READ)?, "late\nlate");
    group.await_no_domain(0)?;
    rig.restore("undo", "one")?;
    rig.set_power("db", "PoweredOff")?;
    group.migrate(2)?;
    rig.set_power("db", "PoweredOn")?;
    assert_eq!(group.guest(2, "db").run(READ)?, "early\nearly");
    rig.kubectl.delete("vmsnapshot/one vm/db")?;

    group.create_on(0, "db", with_data())?;
    assert_eq!(group.guest(0, "db").run(READ)?.trim_start_matches('\0'), "early");

    // A stopped domain holds no lock, so only its own host knows that it has the disk.
    let disk = group.hosts[0].virsh(&format!("domblklist {}", group.domain("db")))?;
    let disk = disk.split_whitespace().find(|it| it.ends_with("disk-os.qcow2")).unwrap_or_default();
    let device = format!(
        "<devices><disk type='file'><source file='{disk}'/><target dev='vda'/></disk></devices>"
    );
    let stranger = group.domain("stranger");
    group.hosts[1].define_bare(&stranger, &device)?;
    rig.kubectl.run("delete vm/db vmvolume/data --wait=false")?;
    rig.await_report("vm/db", &["stranger", NAMES[1]])?;
    group.hosts[1].host.stop_libvirtd()?;
    rig.await_report("vm/db", &["cannot be asked", NAMES[1]])?;
    assert!(fs::exists(disk)?);
    group.hosts[1].host.start_libvirtd()?;
    group.hosts[1].virsh(&format!("undefine {stranger}"))?;
    rig.kubectl.await_gone("vmvolume/data")?;
    rig.assert_nothing_left()
}

#[test]
fn only_what_is_proven_to_be_shared_counts_once_and_stays_in_a_migration() -> Result<()> {
    let group = Group::start("half-shared")?;
    let rig = &group.rig;
    rig.hypervisor.skip_boots()?;
    let folder = rig.hypervisor.folder(&rig.name)?.display().to_string();
    // Each host's own pool `default` has one name and one path on all of them.
    for (index, host) in group.hosts.iter().enumerate() {
        let classes = [("standard", &*rig.name), ("local", "default")];
        let classes = classes.map(|(name, pool)| json!({"name": name, "target": {"pool": pool}}));
        let spec =
            json!({"shutdownTimeoutSeconds": 1, "capabilities": {"storageClasses": classes}});
        group.configure(index, spec)?;
        rig.kubectl.await_condition(&format!("provider/{}", NAMES[index]), "Ready", "True")?;
        host.virsh("pool-refresh default")?;
    }
    let large = json!({"name": "os", "sizeGiB": 600, "storageClass": "standard"});
    rig.kubectl.apply(&rig.class(json!({"hardware": {"disks": [large]}})))?;
    rig.kubectl.apply(&merged(volume("data", 1), json!({"spec": {"storageClass": "local"}})))?;
    group.create_on(0, "db", with_data())?;
    rig.kubectl.await_condition("vmvolume/data", "Attached", "True")?;
    rig.kubectl.apply(&rig.vm("other", json!({})))?;
    assert_mentions(
        rig.await_ready("other", "InsufficientCapacity")?,
        &["3 have too little space"],
    );
    rig.kubectl.delete("vm/other")?;

    let local_volumes = |index: usize| {
        group.hosts[index].virsh("vol-list default").map(|it| it.matches(".qcow2").count() / 2)
    };
    let files = rig.hypervisor.files()?;
    group.migrate(1)?;
    assert_eq!((rig.hypervisor.files()?, local_volumes(0)?, local_volumes(1)?), (files, 0, 1));
    rig.kubectl.delete("vm/db vmvolume/data")?;

    // A copy of the pool, with every mark and under the same path, is not the pool.
    rig.kubectl.apply(&rig.class(json!({})))?;
    group.create_on(0, "db", json!({}))?;
    let copy = group.hosts[2].host.folder.join("copy").display().to_string();
    shell(&format!("cp -a {folder} {copy}"))?;
    group.hosts[2].host.run(&format!("mount --bind {copy} {folder}"))?;
    group.migrate(2)?;
    assert_eq!(rig.hypervisor.files()?, [""; 0]);
    rig.kubectl.delete("vm/db")
}

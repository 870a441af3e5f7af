//! A real upgrade from the released binary and chart, under a running guest.

use std::sync::Arc;

use anyhow::{Context, Result};
use banlieue_lab::guest::Guest;
use banlieue_lab::http::{FileServer, Page};
use banlieue_lab::kubectl::text;
use banlieue_lab::state;
use serde_json::json;

use super::await_marks;
use super::capture::{USER_DATA, released_rig};
use crate::conformance::Hypervisor;
use crate::conformance::volumes::{volume, with_data};
use crate::libvirt::Libvirt;
use crate::rig::{Rig, merged, secret};

/// The system's disk and the volume.
const DISKS: &str = "/dev/vda /dev/sda";

fn write(guest: &Guest, word: &str) -> Result<()> {
    let script = format!(
        "for disk in {DISKS}; do echo {word} | dd of=$disk bs=1M seek=500 conv=fsync; done"
    );
    guest.run(&script).map(drop)
}

fn read(guest: &Guest) -> Result<String> {
    guest.run(&format!(
        "for disk in {DISKS}; do dd if=$disk bs=1M skip=500 count=1 iflag=direct 2>/dev/null | head -n 1; done"
    ))
}

#[test]
#[ignore = "make upgrade-check runs this"]
fn a_guest_runs_through_an_upgrade_from_the_release() -> Result<()> {
    let mut rig: Rig<Libvirt> = released_rig(&super::namespace::<Libvirt>())?;
    rig.kubectl.apply(&json!([
        rig.class(json!({})),
        rig.provider(json!({})),
        secret("setup", json!({"user-data": USER_DATA})),
        volume("data", 1),
    ]))?;
    rig.start_provider()?;
    let url = FileServer::start()?.put("/tiny", Page::File(state("images/tiny.qcow2")?));
    rig.import(&url, json!({}), json!({}))?;
    let user_data = json!({"userData": {"secretRef": {"name": "setup"}}});
    let vm = rig.create(&rig.vm("db", merged(with_data(), user_data)))?;
    let guest = rig.guest("db")?;
    rig.await_holder(Some("db"))?;
    write(&guest, "first")?;
    let snapshot = text(&rig.take_snapshot("old")?["backendName"]);
    write(&guest, "second")?;
    let boot = guest.boot_id()?;
    let files = rig.hypervisor.files()?;

    // The old provider runs on until the new operator has replaced it.
    let installation = Arc::get_mut(&mut rig.installation).context("it is shared")?;
    installation.upgrade(env!("CARGO_BIN_EXE_banlieue").into(), "--no-leader-elect")?;
    rig.start_provider()?;
    await_marks(&rig)?;
    rig.kubectl.patch("vm/db", &json!({"spec": {"deletionPolicy": "Delete"}}))?;
    for condition in ["Ready", "Synced", "GuestReady"] {
        rig.kubectl.await_condition("vm/db", condition, "True")?;
    }
    assert_eq!((rig.hypervisor.vms()?, guest.boot_id()?), (vec![vm.clone()], boot));
    assert_eq!(read(&guest)?, "second\nsecond");
    let now = rig.hypervisor.files()?;
    assert!(files.iter().all(|file| now.contains(file)), "{files:#?} are not all in {now:#?}");

    rig.restore("undo", "old")?;
    assert_eq!(rig.hypervisor.current_snapshot(&vm)?, snapshot);
    assert_eq!(read(&rig.guest("db")?)?, "first\nfirst");
    rig.kubectl.delete("vmsnapshot/old vm/db vmvolume/data")?;
    rig.delete_image()?;
    rig.assert_nothing_left()
}

//! A change that goes wrong while its VM is off for it.

use anyhow::Result;
use banlieue_lab::kubectl::text;
use banlieue_lab::proxy::{Call, Effect, Fault, Loss};
use serde_json::json;

use super::{LocalStorage, Proxmox};
use crate::conformance::Hypervisor;
use crate::facts::mentions;
use crate::rig::Rig;

#[test]
fn an_unanswered_change_is_tried_again_and_a_refused_one_is_explained() -> Result<()> {
    let rig = Rig::<Proxmox<LocalStorage>>::new("spent-restart")?;
    let vm = rig.create(&rig.vm("db", json!({"updatePolicy": {"restart": "Automatic"}})))?;
    let proxy = rig.hypervisor.proxy();
    let resize = |mib: u32, effect| {
        // The shutdown is spared.
        proxy.arm(Fault { call: Call::Change, spared: 1, loss: Loss::Request, effect });
        rig.edit(json!({"hardwareOverride": {"memoryMiB": mib}}))?;
        let is_done = rig.await_automatic_restart()?;
        assert!(proxy.disarm());
        anyhow::Ok((is_done, rig.hypervisor.hardware(&vm)?.memory_mib, rig.seen("db")?.power))
    };
    assert_eq!(resize(384, Effect::HangUp)?, (true, 384, "PoweredOn"));
    assert_eq!(resize(512, Effect::Error)?, (false, 384, "PoweredOn"));
    rig.kubectl.await_that("events.events.k8s.io", |event| {
        event["type"] == "Warning"
            && mentions(text(&event["note"]), &["stopped", "a fault was injected"])
    })?;

    rig.kubectl.run("annotate vm/db banlieue.io/restart=1")?;
    rig.await_pending(&[])?;
    assert_eq!(rig.hypervisor.hardware(&vm)?.memory_mib, 512);
    rig.delete_last("db")
}

#[test]
fn a_change_that_is_accepted_and_not_applied_is_explained() -> Result<()> {
    let rig = Rig::<Proxmox<LocalStorage>>::new("idle-restart")?;
    let vm = rig.create(&rig.vm("db", json!({"updatePolicy": {"restart": "Automatic"}})))?;
    let before = rig.hypervisor.hardware(&vm)?;
    rig.simulator()?.refuse_next("POST", "/config", 200, "OK");
    rig.edit(json!({"hardwareOverride": {"memoryMiB": 384}}))?;
    assert!(!rig.await_automatic_restart()?);
    assert_eq!((rig.hypervisor.hardware(&vm)?, rig.seen("db")?.power), (before, "PoweredOn"));
    rig.kubectl.await_that("events.events.k8s.io", |event| {
        event["type"] == "Warning" && mentions(text(&event["note"]), &["stopped", "accepted"])
    })?;
    rig.delete_last("db")
}

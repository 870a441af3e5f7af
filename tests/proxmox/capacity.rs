//! Nodes that refuse a VM for lack of capacity.

use anyhow::Result;
use banlieue_lab::kubectl::{has_condition, text};
use serde_json::{Value, json};

use super::{Proxmox, SharedStorage};
use crate::conformance::{Hypervisor, SeenVm};
use crate::rig::{PROVIDER, Rig};

const NO_MEMORY: &str = "kvm: cannot set up guest memory 'pc.ram': Cannot allocate memory";

#[test]
fn a_refused_first_start_goes_to_each_other_node_and_then_waits() -> Result<()> {
    let rig = Rig::<Proxmox<SharedStorage>>::new("no-memory")?;
    (0..3).try_for_each(|_| {
        rig.simulator().map(|simulator| simulator.fail_next_task("qmstart", NO_MEMORY))
    })?;
    rig.create(&rig.vm("db", json!({})))?;
    let tasks = rig.simulator()?.tasks();
    let nodes = |kind| {
        tasks.iter().filter(|task| task.kind == kind).map(|task| &*task.node).collect::<Vec<_>>()
    };
    let starts = nodes("qmstart");
    assert!(starts[0] != starts[1] && !starts[..2].contains(&starts[2]), "{starts:?}");
    assert_eq!((&starts[2..], &nodes("qmdestroy")[..]), (&[starts[2]; 2][..], &starts[..2]));
    assert_eq!(rig.hypervisor.vms()?.len(), 1);
    rig.kubectl.await_that("events", |event| {
        event["reason"] == "Rescheduling" && text(&event["message"]).contains("Cannot allocate")
    })?;

    // Once it has run, no refusal takes it anywhere.
    rig.delete_last("db")?;
    let vm = rig.create(&rig.vm("db", json!({})))?;
    let files = rig.hypervisor.files()?;
    let watch = rig.kubectl.watch("vm/db")?;
    rig.set_power("db", "PoweredOff")?;
    rig.simulator()?.fail_next_task("qmstart", NO_MEMORY);
    rig.set_power("db", "PoweredOn")?;
    watch.until(|vm| has_condition(vm, "Ready", "OutOfCapacity"))?;
    assert_eq!((rig.hypervisor.vms()?, rig.hypervisor.files()?), (vec![vm], files));
    rig.delete_last("db")
}

#[test]
fn rescheduling_is_bounded_and_a_vm_started_by_hand_is_not_destroyed() -> Result<()> {
    let mut rig = Rig::<Proxmox<SharedStorage>>::new("bounded")?;
    // Ids hold only for the name that they were issued to.
    let id = rig
        .kubectl
        .apply(&rig.stopped_vm("weary"))
        .and(rig.await_ready("weary", "True"))
        .and_then(|_| rig.kubectl.get("vm/weary"))?;
    rig.delete_last("weary")?;
    let refusal = json!({"id": id["metadata"]["annotations"]["banlieue.io/machine-id"], "provider": "elsewhere", "failureDomain": "elsewhere"});
    let mut refused = rig.vm("weary", json!({}));
    refused["metadata"]["annotations"] =
        json!({"banlieue.io/refusals": json!([refusal, refusal, refusal]).to_string()});
    rig.simulator()?.fail_next_task("qmstart", NO_MEMORY);
    rig.create(&refused)?;
    assert_eq!([rig.count_tasks("qmstart")?, rig.count_tasks("qmdestroy")?], [2, 1]);
    rig.delete_last("weary")?;

    let cordon = |nodes: &[&str]| -> Value {
        json!({"spec": {"maintenance": nodes.iter().map(|node| json!({"failureDomain": format!("{PROVIDER}-{node}")})).collect::<Value>()}})
    };
    rig.kubectl.patch(&format!("provider/{PROVIDER}"), &cordon(&["pve2", "pve3"]))?;
    rig.simulator()?.fail_next_task("qmstart", NO_MEMORY);
    rig.kubectl.apply(&rig.vm("db", json!({})))?;
    rig.await_ready("db", "OutOfCapacity")?;
    rig.provider_process = None;
    let vm = rig.seen("db")?;
    rig.hypervisor.call("POST", &vm, "/status/start", &[])?;
    rig.kubectl.patch(&format!("provider/{PROVIDER}"), &cordon(&[]))?;
    rig.await_ready("db", "Scheduling")?;
    rig.start_provider()?;
    rig.await_ready("db", "VMNameConflict")?;
    rig.kubectl.delete("vm/db")?;
    assert_eq!(rig.hypervisor.vms()?, [SeenVm { power: "PoweredOn", ..vm }]);
    Ok(())
}

//! Starting and stopping. Most of what can go wrong shows only in the task.

use serde_json::Value;

use super::{ha, pending};
use crate::pve::access::ROOT;
use crate::pve::call::Call;
use crate::pve::config::Config;
use crate::pve::failure::{Outcome, error, refuse_if};
use crate::pve::property::among;
use crate::pve::state::NODE_CPUS;

fn vmid(call: &Call) -> Outcome<u32> {
    call.check_root_only(
        "force-cpu keepActive migratedfrom migration_network migration_type nocheck skiplock \
         stateuri targetstorage",
    )?;
    call.required("vmid")
}

fn fork_locking(
    call: &mut Call,
    kind: &str,
    vmid: u32,
    work: fn(&mut Call, u32) -> Outcome,
) -> Outcome<Value> {
    call.fork(kind, vmid, move |call| call.locking(vmid, |call| work(call, vmid)))
}

fn is_paused(call: &Call, vmid: u32) -> bool {
    call.qmp_status(vmid).is_some_and(|status| among("paused prelaunch suspended", status))
}

pub fn start(call: &mut Call) -> Outcome<Value> {
    let vmid = vmid(call)?;
    call.state.check_quorum()?;
    match ha::manages(call, vmid) {
        true => ha::request(call, "hastart", vmid, "started"),
        false => fork_start(call, vmid),
    }
}

pub fn fork_start(call: &mut Call, vmid: u32) -> Outcome<Value> {
    fork_locking(call, "qmstart", vmid, boot)
}

fn boot(call: &mut Call, vmid: u32) -> Outcome {
    call.take_time(4)?;
    let mut config = call.load(vmid)?;
    refuse_if!(config.is_on("template"), "you can't start a vm if it's a template");
    if config.get("lock") == Some("suspended") {
        config.values.remove("lock");
    } else {
        call.load_unlocked(vmid)?;
    }
    refuse_if!(call.is_running(vmid), "VM {vmid} already running");
    pending::apply(call, vmid, &mut config).ok();
    call.save(vmid, &config)?;
    check_hardware(call, &config)?;
    call.state.set_process(vmid, Some("running"));
    Ok(())
}

fn check_hardware(call: &mut Call, config: &Config) -> Outcome {
    refuse_if!(config.most_cpus() > NODE_CPUS, "MAX {NODE_CPUS} vcpus allowed per VM on this node");
    if config.hot_plugs("memory") {
        refuse_if!(!config.is_on("numa"), "NUMA needs to be enabled for memory hotplug");
        refuse_if!(config.memory_mib() < 1024, "minimum memory must be 1024MB");
        pending::check_dimms(config.memory_mib())?;
    }
    // A cloud-init image is recreated at each start.
    for (_, drive) in config.drives() {
        if drive.storage().is_some() && !drive.is_cloud_init() {
            call.state.storages.find(&call.node, &drive.head)?;
        }
    }
    let mut complaint = config.nics().find_map(|(_, nic)| pending::check_bridge_exists(&nic).err());
    if config.number("vcpus").is_some_and(|vcpus| vcpus > config.most_cpus()) {
        complaint = Some(error!("kvm: maxcpus must be equal to or greater than smp"));
    }
    let Some(complaint) = complaint else { return Ok(()) };
    call.log(complaint.message);
    Err(error!("start failed: QEMU exited with code 1"))
}

pub fn stop(call: &mut Call) -> Outcome<Value> {
    let vmid = vmid(call)?;
    let overrules = call.flag("overrule-shutdown");
    if ha::manages(call, vmid) {
        refuse_if!(overrules, "overrule-shutdown" => "Not applicable for HA resources.");
        return ha::request(call, "hastop", vmid, "stopped");
    }
    call.fork("qmstop", vmid, move |call| {
        if overrules {
            abort_shutdowns(call, vmid);
        }
        call.locking(vmid, |call| {
            call.take_time(1)?;
            if needs_stopping(call, vmid)? { halt(call, vmid) } else { Ok(()) }
        })
    })
}

fn abort_shutdowns(call: &mut Call, vmid: u32) {
    let id = vmid.to_string();
    let any = call.may(&format!("/nodes/{}", call.node), "Sys.Modify");
    for index in 0..call.state.tasks.len() {
        let task = &call.state.tasks[index];
        if task.record.kind == "qmshutdown" && task.record.id == id {
            call.state.tasks[index].interrupted |= any || call.owns_task_of(&task.user);
        }
    }
    call.step();
}

fn needs_stopping(call: &Call, vmid: u32) -> Outcome<bool> {
    call.vm(vmid)?;
    if call.is_running(vmid) {
        call.load_unlocked(vmid)?;
    }
    Ok(call.is_running(vmid))
}

fn halt(call: &mut Call, vmid: u32) -> Outcome {
    let mut config = call.load(vmid)?;
    call.state.set_process(vmid, None);
    if call.state.quorate {
        pending::apply(call, vmid, &mut config).ok();
        call.save(vmid, &config)?;
    }
    Ok(())
}

pub fn shutdown(call: &mut Call) -> Outcome<Value> {
    let vmid = vmid(call)?;
    refuse_if!(is_paused(call, vmid) && !call.flag("forceStop"), "VM is paused - cannot shutdown");
    match ha::manages(call, vmid) {
        true => ha::request(call, "hastop", vmid, "stopped"),
        false => fork_shutdown(call, vmid),
    }
}

pub fn fork_shutdown(call: &mut Call, vmid: u32) -> Outcome<Value> {
    fork_locking(call, "qmshutdown", vmid, power_down)
}

/// Holds the file lock for as long as it waits for the guest.
fn power_down(call: &mut Call, vmid: u32) -> Outcome {
    call.take_time(4)?;
    if !needs_stopping(call, vmid)? {
        return Ok(());
    }
    let heeds = call.state.guest(vmid).heeds_shutdown && call.qmp_status(vmid) == Some("running");
    if !heeds && !is_paused(call, vmid) {
        call.wait_for_signal(call.seconds(call.optional("timeout").unwrap_or(60)))?;
        let stuck = call.is_running(vmid) && !call.flag("forceStop");
        refuse_if!(stuck, "VM quit/powerdown failed - got timeout");
    }
    halt(call, vmid)
}

pub fn reboot(call: &mut Call) -> Outcome<Value> {
    let vmid = vmid(call)?;
    call.vm(vmid)?;
    refuse_if!(is_paused(call, vmid), "VM is paused - cannot shutdown");
    refuse_if!(!call.is_running(vmid), "VM {vmid} not running");
    // The task ends with the VM down. The node starts it again in a task of its own.
    fork_locking(call, "qmreboot", vmid, |call, vmid| {
        power_down(call, vmid)?;
        (call.user, call.over_http) = (ROOT.into(), false);
        fork_start(call, vmid).map(drop)
    })
}

pub fn suspend(call: &mut Call) -> Outcome<Value> {
    let vmid = vmid(call)?;
    call.vm(vmid)?;
    refuse_if!(!call.is_running(vmid), "VM {vmid} not running");
    if !call.flag("todisk") {
        return fork_locking(call, "qmpause", vmid, |call, vmid| {
            set_running_state(call, vmid, "paused")
        });
    }
    refuse_if!(ha::manages(call, vmid), "Cannot suspend HA managed VM to disk");
    call.demand_on_vm(vmid, "VM.Config.Disk")?;
    fork_locking(call, "qmsuspend", vmid, |call, vmid| {
        call.take_time(1)?;
        let mut config = call.load_unlocked(vmid)?;
        config.set("lock", "suspended");
        call.save(vmid, &config)?;
        call.state.set_process(vmid, None);
        Ok(())
    })
}

pub fn resume(call: &mut Call) -> Outcome<Value> {
    let vmid = vmid(call)?;
    if call.vm(vmid)?.config.get("lock") == Some("suspended") {
        return fork_locking(call, "qmresume", vmid, boot);
    }
    refuse_if!(!call.is_running(vmid), "VM {vmid} not running");
    fork_locking(call, "qmresume", vmid, |call, vmid| set_running_state(call, vmid, "running"))
}

fn set_running_state(call: &mut Call, vmid: u32, qmp_status: &str) -> Outcome {
    call.take_time(1)?;
    call.load_unlocked(vmid)?;
    refuse_if!(!call.is_running(vmid), "VM {vmid} not running");
    call.state.set_process(vmid, Some(qmp_status));
    Ok(())
}

//! High availability: requests are queued, and the managers act on them later.

use std::thread;

use serde_json::{Value, json};

use super::{merged, migrate, power};
use crate::pve::call::Call;
use crate::pve::config::Values;
use crate::pve::failure::{Outcome, error, refuse_if};
use crate::pve::state::epoch;

const MANAGER_DELAY: u32 = 10;

fn requested<'a>(call: &'a Call, vmid: u32) -> Option<&'a str> {
    call.state.ha.get(&vmid)?.get("state").map(String::as_str)
}

pub fn manages(call: &Call, vmid: u32) -> bool {
    requested(call, vmid).is_some_and(|state| state != "ignored")
}

/// Acts as root, on the node where the VM is by then.
fn later(call: &Call, vmid: u32, act: impl FnOnce(&mut Call) -> Outcome<Value> + Send + 'static) {
    let cluster = call.cluster.clone();
    thread::spawn(move || {
        let mut call = Call::by_root(&cluster);
        call.pause(MANAGER_DELAY);
        call.node = call.state.vms.get(&vmid)?.node.clone();
        let able = call.state.quorate && call.state.is_online(&call.node) && manages(&call, vmid);
        able.then(|| act(&mut call))
    });
}

pub fn enforce_later(call: &Call, vmid: u32) {
    if manages(call, vmid) {
        later(call, vmid, move |call| match (requested(call, vmid), call.is_running(vmid)) {
            (Some("started"), false) => power::fork_start(call, vmid),
            (Some("stopped" | "disabled"), true) => {
                call.params.insert("forceStop".into(), "1".into());
                power::fork_shutdown(call, vmid)
            }
            _ => Ok(Value::Null),
        });
    }
}

/// The task ends once the request is queued.
pub fn request(call: &mut Call, kind: &str, vmid: u32, state: &'static str) -> Outcome<Value> {
    call.fork(kind, vmid, move |call| {
        call.take_time(1)?;
        call.state.check_quorum()?;
        if let Some(resource) = call.state.ha.get_mut(&vmid) {
            resource.insert("state".into(), state.into());
        }
        enforce_later(call, vmid);
        Ok(())
    })
}

/// Of the request's parameters, only the target gets through.
pub fn request_migration(call: &mut Call, vmid: u32, target: String) -> Outcome<Value> {
    call.fork("hamigrate", vmid, move |call| {
        call.take_time(1)?;
        call.state.check_ha_allows(vmid, &target)?;
        later(call, vmid, move |call| {
            call.params.insert("with-local-disks".into(), "1".into());
            migrate::fork(call, vmid, target)
        });
        Ok(())
    })
}

fn sid(call: &Call, vmid: u32) -> String {
    let container = call.state.vms.get(&vmid).is_some_and(|vm| vm.container);
    format!("{}:{vmid}", if container { "ct" } else { "vm" })
}

fn named_vmid(call: &Call) -> Outcome<u32> {
    let sid: String = call.required("sid")?;
    let vmid = sid.rsplit(':').next().and_then(|vmid| vmid.parse().ok());
    vmid.ok_or_else(|| error!("unable to parse service id '{sid}'"))
}

pub fn resources(call: &mut Call) -> Outcome<Value> {
    let rows = call.state.ha.iter().map(|(&vmid, settings)| {
        let sid = sid(call, vmid);
        merged(json!(settings), json!({"sid": sid, "type": sid[..2]}))
    });
    Ok(rows.filter(|row| call.param("type").is_none_or(|kind| row["type"] == kind)).collect())
}

pub fn add(call: &mut Call) -> Outcome<Value> {
    let vmid = named_vmid(call)?;
    let sid = sid(call, vmid);
    call.state.check_quorum()?;
    refuse_if!(!call.state.vms.contains_key(&vmid), "resource '{sid}' does not exist in cluster");
    let grouped = call.is_v9() && call.param("group").is_some();
    refuse_if!(grouped, "invalid parameter 'group': ha groups have been migrated to rules");
    let known = call.state.ha.contains_key(&vmid);
    refuse_if!(known, "create resource failed: resource ID '{sid}' already defined");
    let mut settings: Values = call.params.clone();
    let state = call.param("state").filter(|&state| state != "enabled").unwrap_or("started");
    settings.insert("state".into(), state.into());
    call.state.ha.insert(vmid, settings);
    enforce_later(call, vmid);
    Ok(Value::Null)
}

pub fn set(call: &mut Call) -> Outcome<Value> {
    let vmid = named_vmid(call)?;
    let mut settings = call.params.clone();
    let group = call
        .param("group")
        .filter(|group| call.is_v9() || !call.state.ha_rules.contains_key(*group));
    refuse_if!(group.is_some(), "HA group '{}' does not exist", group.unwrap_or_default());
    let resource =
        call.state.ha.get_mut(&vmid).ok_or_else(|| error!("no such resource 'vm:{vmid}'"))?;
    settings.remove("delete").inspect(|key| drop(resource.remove(key)));
    resource.extend(settings);
    enforce_later(call, vmid);
    Ok(Value::Null)
}

pub fn remove(call: &mut Call) -> Outcome<Value> {
    let vmid = named_vmid(call)?;
    call.state.check_quorum()?;
    let managed = call.state.purge_from_ha(vmid);
    refuse_if!(!managed, "cannot delete service '{}', not HA managed!", sid(call, vmid));
    Ok(Value::Null)
}

pub fn status(call: &mut Call) -> Outcome<Value> {
    let state = &*call.state;
    let here = &call.node;
    let mut rows = vec![json!({
        "id": "quorum", "type": "quorum", "node": here, "quorate": u8::from(state.quorate),
        "status": if state.quorate { "OK".into() } else { format!("No quorum on node '{here}'!") },
    })];
    // Until HA has been used, there is no manager and so no row for any node.
    if state.ha.is_empty() && !state.nodes.values().any(|node| node.maintenance) {
        return Ok(rows.into());
    }
    let manager = |id: &str, kind, node: &str, mode| {
        let status = format!("{node} ({mode}, Thu Jan  1 12:00:00 2026)");
        json!({"id": id, "type": kind, "node": node, "status": status, "timestamp": epoch()})
    };
    let master = state.nodes.keys().find(|node| state.is_online(node)).unwrap_or(here);
    rows.push(manager("master", "master", master, "active"));
    let services = || state.ha.keys().filter_map(|vmid| Some((*vmid, state.vms.get(vmid)?)));
    for (name, node) in &state.nodes {
        let mode = match (node.maintenance, node.offline) {
            (true, _) => "maintenance mode",
            (_, true) => "old timestamp - dead?",
            _ if services().any(|(_, vm)| vm.node == *name) => "active",
            _ => "idle",
        };
        rows.push(manager(&format!("lrm:{name}"), "lrm", name, mode));
    }
    for (vmid, vm) in services() {
        let sid = sid(call, vmid);
        let node = &vm.node;
        let now = if vm.process.is_some() { "started" } else { "stopped" };
        rows.push(json!({
            "id": format!("service:{sid}"), "type": "service", "sid": sid, "node": node,
            "state": now, "crm_state": now, "request_state": requested(call, vmid),
            "status": format!("{sid} ({node}, {now})"),
        }));
    }
    Ok(rows.into())
}

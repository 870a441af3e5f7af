//! What a node says of itself.

use serde_json::{Value, json};

use super::{cluster, merged, unordered};
use crate::pve::call::Call;
use crate::pve::failure::Outcome;
use crate::pve::property::{TIB, among, list};
use crate::pve::state::{BRIDGES, NODE_CPUS};
use crate::pve::storage::Storage;

pub fn status(call: &mut Call) -> Outcome<Value> {
    let used = cluster::memory_used(call, &call.node);
    Ok(json!({
        "cpu": 0.01, "uptime": 86400, "loadavg": ["0.10", "0.10", "0.10"],
        "cpuinfo": {
            "cpus": NODE_CPUS, "cores": NODE_CPUS / 4, "sockets": 2, "hvm": "1", "mhz": "3000.000",
            "model": "Simulated x86-64 processor", "flags": "fpu sse4_2 aes avx avx2 svm",
        },
        "memory": {"total": TIB, "used": used, "free": TIB - used},
        "pveversion": format!("pve-manager/{}/0123456789abcdef", cluster::release(call).1),
    }))
}

/// Custom models are listed only for those who may audit all nodes.
pub fn cpu_models(_: &mut Call) -> Outcome<Value> {
    let names = "host max kvm64 qemu64 x86-64-v2 x86-64-v2-AES x86-64-v3 x86-64-v4 EPYC Haswell Skylake-Server";
    Ok(names
        .split(' ')
        .map(|name| json!({"name": name, "vendor": "default", "custom": 0}))
        .collect())
}

pub fn certificates(call: &mut Call) -> Outcome<Value> {
    let own = format!("{}:0{}", &call.state.fingerprint[3..], call.node.trim_start_matches("pve"));
    Ok(json!([
        {"filename": "pve-root-ca.pem", "fingerprint": call.state.fingerprint},
        {"filename": "pve-ssl.pem", "fingerprint": own},
    ]))
}

/// Vnets show only when they are asked for.
pub fn network(call: &mut Call) -> Outcome<Value> {
    let wants = |kinds| among(kinds, call.param("type").unwrap_or("all"));
    let mut rows = Vec::new();
    if wants("all include_sdn eth") {
        rows.push(json!({"iface": "eno1", "type": "eth", "active": 1, "method": "manual"}));
    }
    for (name, zone) in BRIDGES {
        let (kind, asked) = match zone {
            "localnetwork" => {
                ("bridge", wants("all include_sdn bridge any_bridge any_local_bridge"))
            }
            _ => ("vnet", wants("include_sdn any_bridge")),
        };
        let path = format!("/sdn/zones/{zone}/{name}");
        let vlans = call.state.acl.keys().filter(|it| it.starts_with(&format!("{path}/")));
        if asked && vlans.chain([&path]).any(|path| call.may(path, "SDN.Audit|SDN.Use")) {
            let active = if kind == "vnet" { json!("1") } else { json!(1) };
            rows.push(json!({"iface": name, "type": kind, "active": active}));
        }
    }
    Ok(unordered(call, rows.into_iter()))
}

fn usage(storage: &Storage, node: &str) -> Value {
    let total = storage.total;
    let used = storage.used(node);
    json!({
        "type": storage.kind, "content": storage.content, "shared": u8::from(storage.shared),
        "active": u8::from(!storage.is_offline), "enabled": 1, "total": total, "used": used,
        "avail": total.saturating_sub(used),
    })
}

pub fn storages(call: &mut Call) -> Outcome<Value> {
    let storages = call.state.storages.all.values().filter(|storage| {
        call.sees_storage(&storage.id)
            && call.param("storage").is_none_or(|id| id == storage.id)
            && call.param("content").is_none_or(|kinds| list(kinds).any(|it| storage.takes(it)))
            && call.param("target").is_none_or(|target| target == call.node || storage.shared)
    });
    let rows = storages.map(|it| merged(usage(it, &call.node), json!({"storage": it.id})));
    Ok(unordered(call, rows))
}

pub fn storage_status(call: &mut Call) -> Outcome<Value> {
    Ok(usage(call.state.storages.get(&call.required::<String>("storage")?)?, &call.node))
}

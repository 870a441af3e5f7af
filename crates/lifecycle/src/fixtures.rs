use banlieue_api::blueprint::{Blueprint, Machine};
use banlieue_api::identity::Identity;
use banlieue_api::infrastructure::libvirt::LibvirtMachine;
use serde_json::json;

pub fn identity() -> Identity {
    Identity { namespace: "team".into(), name: "db".into(), id: "id".into() }
}

/// One disk, a DHCP interface `front` and a static one `back`. Their names stand in for their MACs.
pub fn blueprint() -> Blueprint {
    let nic = |name, ipam| json!({"name": name, "macAddress": name, "source": {"kind": "network", "name": "n"}, "ipam": ipam});
    let fixed = json!({"static": {"address": "10.0.0.9", "prefix": 24, "gateway": "10.0.0.1", "domain": "lab.test"}});
    let spec = json!({
        "providerRef": {"name": "host"}, "domainName": "db", "vcpus": 1, "memoryMiB": 128, "firmware": "efi",
        "pool": "p", "bootSource": {"kind": "backingVolume", "volume": "v"},
        "disks": [{"name": "os", "sizeGiB": 2}], "network": [nic("front", json!({})), nic("back", fixed)],
    });
    LibvirtMachine::new("db", serde_json::from_value(spec).unwrap()).blueprint()
}

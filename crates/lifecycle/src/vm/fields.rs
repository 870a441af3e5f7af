//! Tries each field of VMClass and VirtualMachine, as their schemas list them, on each backend.

use banlieue_api::binding::{Binding, CreationRecord};
use banlieue_api::blueprint::Machine;
use banlieue_api::identity::Identity;
use banlieue_api::infrastructure::libvirt::LibvirtMachine;
use banlieue_api::infrastructure::proxmox::ProxmoxMachine;
use banlieue_api::infrastructure::vsphere::VSphereMachine;
use banlieue_api::sizing::PinnedClass;
use serde_json::{Value, from_value, json};

use super::{build, unsupported};

/// What the controller acts on by itself, alike for all backends, or reads from other objects.
const NOT_FOR_MACHINES: [&str; 18] = [
    "VMClass/highAvailability/restartPriority",
    // It describes the subnet, and each address has its own.
    "VMClass/network/interfaces/0/ipam/static/prefix",
    "VirtualMachine/adopt/providerName",
    "VirtualMachine/adopt/providerNamespace",
    "VirtualMachine/classRef",
    "VirtualMachine/deletionPolicy",
    "VirtualMachine/deletionProtection",
    "VirtualMachine/hooks",
    "VirtualMachine/imageRef",
    "VirtualMachine/migrationPolicy",
    "VirtualMachine/paused",
    "VirtualMachine/placement",
    "VirtualMachine/rescue",
    "VirtualMachine/source",
    "VirtualMachine/sshKeys",
    "VirtualMachine/updatePolicy/class",
    "VirtualMachine/userData",
    "VirtualMachine/volumes",
];

/// The least that the schema takes. Every name is `a`, so that overrides match the class.
fn least(schema: &Value) -> Value {
    let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    match schema["type"].as_str() {
        Some("object") => required.map(|name| (name, least(&schema["properties"][name]))).collect(),
        Some("array") => json!([least(&schema["items"])]),
        _ => choices(schema).swap_remove(0),
    }
}

fn choices(schema: &Value) -> Vec<Value> {
    match (schema["enum"].as_array(), schema["type"].as_str()) {
        (Some(all), _) => all.iter().filter(|value| !value.is_null()).cloned().collect(),
        (_, Some("boolean")) => vec![json!(false), json!(true)],
        (_, Some("integer")) => vec![json!(4), json!(2)],
        (_, Some("array")) => choices(&schema["items"]).iter().map(|item| json!([item])).collect(),
        (_, Some("object")) => vec![json!({"a": "a"}), json!({"a": "b"})],
        _ => vec![json!("a"), json!("b")],
    }
}

/// Each field's path, with documents that differ in nothing else.
fn variations(schema: &Value) -> Vec<(String, Vec<Value>)> {
    let nest = |step: &str, inner: &Value, wrap: &dyn Fn(Value) -> Value| -> Vec<_> {
        let wrapped = |(path, values): (String, Vec<Value>)| {
            (format!("/{step}{path}"), values.into_iter().map(wrap).collect())
        };
        variations(inner).into_iter().map(wrapped).collect()
    };
    match (schema["properties"].as_object(), schema["items"].get("properties")) {
        (Some(fields), _) => Vec::from_iter(fields.iter().flat_map(|(name, field)| {
            nest(name, field, &|value| {
                let mut whole = least(schema);
                whole[name] = value;
                whole
            })
        })),
        (_, Some(_)) => nest("0", &schema["items"], &|item| json!([item])),
        _ => vec![(String::new(), choices(schema))],
    }
}

fn spec_schema(kind: &str) -> Value {
    let crds = banlieue_api::crd::all();
    let crd = crds.iter().find(|crd| crd["spec"]["names"]["kind"] == kind).unwrap();
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"].clone()
}

/// The machine, or `None` if a condition names something as left out.
fn outcome<M: Machine>(targets: [&str; 2], class: &Value, vm: &Value) -> Option<Value> {
    let [storage, network] = targets;
    let placement = json!({
        "provider": "p", "providerClass": "c", "backend": M::BACKEND, "failureDomain": "d",
        "scheduledAt": "2026-01-01T00:00:00Z",
        "location": {"node": "n", "datacenter": "d", "cluster": "c"},
        "storage": {"a": {storage: "a"}, "b": {storage: "b"}},
        "networks": {"a": {"target": {network: "a"}}, "b": {"target": {network: "b"}}},
        "image": {"reference": "9000", "installs": false, "architecture": "amd64", "osFamily": "linux", "guestAgent": "cloud-init"},
    });
    let vm = from_value(vm.clone()).unwrap();
    let binding = Binding {
        identity: Identity::issue("a", "b"),
        class: PinnedClass::new("a", &from_value(class.clone()).unwrap(), &vm),
        placement: from_value(placement).unwrap(),
        moving: None,
        cold_migration: None,
        addresses: Default::default(),
    };
    let wanted = build::blueprint(&vm, &binding, &CreationRecord::default(), "a".into());
    let machine = M::from_blueprint(&wanted).unwrap();
    unsupported::fields(&wanted, &machine.blueprint(), M::BACKEND).is_none().then(|| json!(machine))
}

/// The fields of which two values give the same machine, with no word said.
fn ignored<M: Machine>(targets: [&str; 2]) -> Vec<String> {
    let schemas = ["VMClass", "VirtualMachine"].map(|kind| (kind, spec_schema(kind)));
    let mut ignored = Vec::new();
    for (index, (kind, schema)) in schemas.iter().enumerate() {
        for (path, mut documents) in variations(schema) {
            let mut pair = [least(&schemas[0].1), least(&schemas[1].1)];
            // Some fields mean something only beside another.
            match &*path {
                "/features" => {
                    let features = banlieue_api::names::feature::SWITCHED_ON;
                    documents =
                        features.map(|name| with(&pair[0], "features", json!([name]))).into();
                }
                "/hardwareOverride/diskOverrides/0/name" => {
                    pair[0]["hardware"]["disks"][0]["sizeGiB"] = json!(1)
                }
                "/networkOverrides/0/name" => documents
                    .iter_mut()
                    .for_each(|vm| vm["networkOverrides"][0]["networkClass"] = json!("b")),
                _ if path.contains("/ipam/static/") => {
                    pair[1]["networkOverrides"] =
                        json!([{"name": "a", "static": {"address": "a", "prefix": 8}}]);
                }
                _ => {}
            }
            let machines = Vec::from_iter(documents.into_iter().filter_map(|document| {
                pair[index] = document;
                outcome::<M>(targets, &pair[0], &pair[1])
            }));
            if (1..machines.len()).any(|at| machines[..at].contains(&machines[at])) {
                ignored.push(format!("{kind}{path}"));
            }
        }
    }
    let group = |path: String| {
        let known = NOT_FOR_MACHINES
            .iter()
            .find(|known| format!("{path}/").starts_with(&format!("{known}/")));
        known.map_or(path, |known| known.to_string())
    };
    let mut groups: Vec<_> = ignored.into_iter().map(group).collect();
    groups.sort();
    groups.dedup();
    groups
}

fn with(document: &Value, field: &str, value: Value) -> Value {
    let mut document = document.clone();
    document[field] = value;
    document
}

#[test]
fn each_field_reaches_each_backends_machine_or_is_named_as_left_out() {
    assert_eq!(ignored::<LibvirtMachine>(["pool", "network"]), NOT_FOR_MACHINES);
    // Where hot-plug has no ceiling, any value switches it on.
    let (cpus, memory) = ("VMClass/hardware/maxCPUs", "VMClass/hardware/maxMemoryMiB");
    assert_eq!(
        ignored::<ProxmoxMachine>(["storage", "bridge"]),
        [&[memory], &NOT_FOR_MACHINES[..]].concat()
    );
    assert_eq!(
        ignored::<VSphereMachine>(["datastore", "portGroup"]),
        [&[cpus, memory], &NOT_FOR_MACHINES[..]].concat()
    );
}

//! Saves a namespace's objects, and puts them into another cluster as if they had always been there.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use banlieue_lab::kubectl::text;
use serde_json::{Value, json};

use super::Renames;
use crate::conformance::LabHypervisor;
use crate::rig::{Rig, merged};

const FILE: &str = "objects.jsonl";

pub fn write_lines(file: &Path, values: &[Value]) -> Result<()> {
    Ok(fs::write(file, values.iter().map(|value| value.to_string() + "\n").collect::<String>())?)
}

pub fn read_lines(file: &Path) -> Result<Vec<Value>> {
    fs::read_to_string(file)?.lines().map(|line| Ok(serde_json::from_str(line)?)).collect()
}

pub fn save<H: LabHypervisor>(rig: &Rig<H>, folder: &Path) -> Result<()> {
    let kinds = format!(
        "vmclasses,vmimages,providers,vmpool,vmclaim,vm,vmvolume,vmsnapshot,clusters.cluster.x-k8s.io,\
         {0}clusters,{0}machinetemplates,machines.cluster.x-k8s.io,{0}machines,secrets,configmaps",
        H::BACKEND
    );
    let listed = rig.kubectl.run(&format!("get {kinds} -o json --show-managed-fields"))?;
    let mut objects: Vec<Value> =
        serde_json::from_value(serde_json::from_str::<Value>(&listed)?["items"].take())?;
    // Each lab has its own.
    objects.retain(|object| {
        !["login", "kube-root-ca.crt"].contains(&&*text(&object["metadata"]["name"]))
    });
    for object in &mut objects {
        // Who has applied a part of a status decides who can remove it. The other entries decide nothing.
        if let Some(entries) = object["metadata"]["managedFields"].as_array_mut() {
            entries
                .retain(|entry| entry["operation"] == "Apply" && entry["subresource"] == "status");
        }
        if object["kind"] == "Provider" {
            let own_to_lab = json!({"spec": {"connection": null}, "status": {"workload": null}});
            *object = merged(object.take(), own_to_lab);
        }
    }
    write_lines(&folder.join(FILE), &objects)
}

/// The API server gives each object a new UID, and its first generation. What refers to those follows.
pub fn load<H: LabHypervisor>(rig: &Rig<H>, folder: &Path, mut renames: Renames) -> Result<()> {
    let mut waiting = read_lines(&folder.join(FILE))?;
    // A pool replaces members that are older than their user data, so the order matters.
    waiting.sort_by_key(|object| text(&object["metadata"]["creationTimestamp"]));
    while !waiting.is_empty() {
        let has_its_owners = |object: &Value| {
            let mut owners = object["metadata"]["ownerReferences"].as_array().into_iter().flatten();
            owners.all(|owner| renames.0.contains_key(&text(&owner["uid"])))
        };
        let saved =
            waiting.remove(waiting.iter().position(has_its_owners).context("an owner is missing")?);
        let mut object: Value = serde_json::from_str(&renames.apply(&saved.to_string()))?;
        if object["kind"] == "Provider" {
            object["spec"]["connection"] = rig.hypervisor.provider_spec()["connection"].take();
        }
        renames.0.insert(text(&saved["metadata"]["uid"]), create(rig, object)?);
    }
    Ok(())
}

/// Returns its UID.
fn create<H: LabHypervisor>(rig: &Rig<H>, object: Value) -> Result<String> {
    let metadata = &object["metadata"];
    let api = text(&object["apiVersion"]);
    let group = api.split_once('/').map(|(group, _)| format!(".{group}")).unwrap_or_default();
    let what = format!("{}{group}/{}", text(&object["kind"]), text(&metadata["name"]));
    let servers = json!({"uid": null, "resourceVersion": null, "creationTimestamp": null, "generation": null, "managedFields": null});
    let bare = merged(object.clone(), json!({"metadata": servers, "status": null}));
    let made: Value = serde_json::from_str(&rig.kubectl.send("create -o json", &bare)?)?;
    if object["status"].is_object() {
        let mut status = object["status"].clone();
        renumber(&mut status, &metadata["generation"]);
        rig.kubectl.patch(&format!("{what} --subresource=status"), &json!({"status": status}))?;
    }
    if metadata["managedFields"][0].is_object() {
        rig.kubectl
            .patch(&what, &json!({"metadata": {"managedFields": metadata["managedFields"]}}))?;
    }
    Ok(text(&made["metadata"]["uid"]))
}

/// What described the object's last generation describes its first.
fn renumber(status: &mut Value, generation: &Value) {
    match status {
        Value::Array(items) => items.iter_mut().for_each(|item| renumber(item, generation)),
        Value::Object(fields) => {
            for (key, value) in fields {
                match key.as_str() {
                    "observedGeneration" => *value = json!(u8::from(value == generation)),
                    _ => renumber(value, generation),
                }
            }
        }
        _ => {}
    }
}

//! `clusterctl move`, and a restore from a backup.

use std::collections::HashMap;

use anyhow::{Context, Result};
use banlieue_lab::kubectl::{has_condition, text};
use serde_json::{Value, json};

use super::ClusterBackend;
use super::core::{Core, THE_CLUSTER, core_machine};
use super::ipam::{self, ADDRESSES, CLAIMS};
use crate::conformance::{Hypervisor, LabHypervisor};
use crate::environment::second_installation;
use crate::libvirt::Libvirt;
use crate::rig::{PROVIDER, Rig, as_restored, merged};

const MACHINES: [&str; 2] = ["a", "b"];

impl<H: LabHypervisor> Rig<H> {
    /// The documented step by which this cluster gets all that `other` holds on the backend.
    pub fn take_over_from(&self, other: &Self) -> Result<()> {
        let provider = format!("provider/{PROVIDER}");
        let id =
            |rig: &Self| rig.kubectl.get(&provider).map(|it| text(&it["status"]["installation"]));
        let handover = format!("banlieue.io/take-over={}/{}", id(other)?, id(self)?);
        self.kubectl.run(&format!("annotate {provider} {handover}")).map(drop)
    }
}

fn blocks_move(machine: &Value) -> bool {
    machine["metadata"]["annotations"]["clusterctl.cluster.x-k8s.io/block-move"].is_string()
}

/// A cluster's objects, each after its owner.
fn objects<H: ClusterBackend>(core: &Core<H>) -> Result<Vec<Value>> {
    let backend = H::BACKEND;
    let ours = format!(
        "{backend}clusters,{backend}machinetemplates,machines.cluster.x-k8s.io,{backend}machines"
    );
    let mut objects =
        core.kubectl.list(&format!("clusters.cluster.x-k8s.io,{ours},{CLAIMS},{ADDRESSES}"))?;
    objects.extend(core.kubectl.list("secrets --field-selector=type=cluster.x-k8s.io/secret")?);
    Ok(objects)
}

fn copy<H: ClusterBackend>(objects: &[Value], target: &Core<H>) -> Result<()> {
    let mut new_uids = HashMap::<String, Value>::new();
    for object in objects {
        let mut owners = object["metadata"]["ownerReferences"].clone();
        for owner in owners.as_array_mut().into_iter().flatten() {
            owner["uid"] = new_uids[&text(&owner["uid"])].clone();
        }
        let mut copy = as_restored(object.clone());
        copy["metadata"]["ownerReferences"] = owners;
        let made: Value = serde_json::from_str(&target.rig.kubectl.send("create -o json", &copy)?)?;
        new_uids.insert(text(&object["metadata"]["uid"]), made["metadata"]["uid"].clone());
    }
    Ok(())
}

/// clusterctl has both stripped the finalizers first and done so last, and ours must go by themselves.
fn delete_for_move<H: ClusterBackend>(objects: &[Value], source: &Core<H>) -> Result<()> {
    for object in objects.iter().rev() {
        let group = text(&object["apiVersion"])
            .split_once('/')
            .map(|api| format!(".{}", api.0))
            .unwrap_or_default();
        let what =
            format!("{}{group}/{}", text(&object["kind"]), text(&object["metadata"]["name"]));
        let replace_all = json!([{"op": "add", "path": "/metadata/annotations", "value": {"clusterctl.cluster.x-k8s.io/delete-for-move": ""}}]);
        source.kubectl.run(&format!("patch {what} --type=json -p {replace_all}"))?;
        if object["metadata"]["name"] != MACHINES[0] {
            source.kubectl.patch(&what, &json!({"metadata": {"finalizers": null}}))?;
        }
        source.kubectl.delete(&what)?;
    }
    Ok(())
}

pub fn a_move_and_a_restore_touch_no_vm<H: ClusterBackend>() -> Result<()> {
    let mut home = Rig::<H>::without_boots("relocate")?;
    let mut away =
        Rig::on(second_installation()?, home.hypervisor.clone(), &home.name)?.with_provider()?;
    let source = Core::new(&home)?.with_cluster()?;
    let target = Core::new(&away)?;
    let backend = home.hypervisor.clone();
    source
        .kubectl
        .apply(&home.template("worker", json!({H::NICS: [ipam::interface("lan", "four")]})))?;
    for (number, name) in MACHINES.iter().enumerate() {
        source.add_machine(name, "worker", json!({}), None)?;
        ipam::answer(&home.kubectl, name, "four", &format!("192.0.2.{}/24", 10 + number), "")?;
    }
    let ids = |core: &Core<H>| -> Result<Vec<Value>> {
        MACHINES
            .iter()
            .map(|name| Ok(core.await_machine(name)?["spec"]["providerID"].take()))
            .collect()
    };
    let state = |core: &Core<H>| -> Result<_> {
        let ids = ids(core)?;
        // Whatever a provider was going to do, it has had the time.
        backend.proxy().await_polls(2)?;
        let claims: Vec<_> = core
            .kubectl
            .list(CLAIMS)?
            .iter()
            .map(|claim| text(&claim["metadata"]["name"]))
            .collect();
        Ok((ids, claims, backend.vms()?, backend.files()?))
    };
    let before = state(&source)?;
    let changes = backend.proxy().counts().changes;

    // clusterctl waits only for the annotation, so it must stay for as long as the provider cannot act.
    let provider = home.provider_process.as_ref().context("no provider")?;
    provider.signal("STOP")?;
    source.set_paused(true)?;
    for name in MACHINES {
        let paused = source.kubectl.await_that(&home.machine(name), |machine| {
            machine["metadata"]["annotations"]["cluster.x-k8s.io/paused"].is_string()
        })?;
        assert!(blocks_move(&paused), "{paused:#}");
    }
    provider.signal("CONT")?;
    for name in MACHINES {
        let free = source.kubectl.await_that(&home.machine(name), |it| !blocks_move(it))?;
        assert!(has_condition(&free, "Paused", "True"), "{free:#}");
    }
    let moved = objects(&source)?;
    // A rehearsal restores and resumes a backup of the paused Cluster, which has the tokens too.
    copy(&moved, &target)?;
    target.set_paused(false)?;
    for name in MACHINES {
        let machine = target.kubectl.await_that(&home.machine(name), |it| {
            has_condition(it, "Ready", "HeldByAnotherCluster") || has_condition(it, "Ready", "True")
        })?;
        assert!(!has_condition(&machine, "Ready", "True"), "{machine:#}");
    }
    delete_for_move(&moved, &source)?;
    assert_eq!(objects(&source)?, [Value::Null; 0]);
    target.finish_cluster()?;
    assert_eq!(state(&target)?, before);
    // Only the marks have been written: for the pause, for the release, and by the new cluster.
    assert_eq!(backend.proxy().counts().changes - changes, 3 * MACHINES.len());

    // The second cluster is lost, and its backup goes into the first: owners last, and not paused.
    let backup: Vec<_> = objects(&target)?.into_iter().rev().map(as_restored).collect();
    away.provider_process = None;
    home.start_provider()?;
    let restored = Core::new(&home)?;
    home.kubectl.send("create", &json!(backup))?;
    restored.finish_cluster()?;
    for name in MACHINES {
        restored.take_ownership(&restored.kubectl.get(&core_machine(name))?)?;
        restored.await_reason(name, "HeldByAnotherCluster")?;
    }
    home.take_over_from(&away)?;
    assert_eq!(state(&restored)?, before);
    assert_eq!(backend.proxy().counts().changes - changes, 4 * MACHINES.len());
    for claim in &before.1 {
        home.kubectl.await_that(&format!("{CLAIMS}/{claim}"), |claim| {
            claim["metadata"]["ownerReferences"][0]["controller"] == true
        })?;
    }

    MACHINES.iter().try_for_each(|name| restored.remove_machine(name))?;
    assert_eq!(restored.kubectl.list(CLAIMS)?, [Value::Null; 0]);
    restored.kubectl.delete(THE_CLUSTER)?;
    home.assert_nothing_left()
}

#[test]
fn machines_that_are_restored_with_their_old_owner_references_keep_their_vms() -> Result<()> {
    let rig = Rig::<Libvirt>::new("old-owners")?;
    let core = Core::new(&rig)?.with_cluster()?;
    core.kubectl.apply(&rig.template("worker", json!({"desiredPowerState": "PoweredOff"})))?;
    for name in MACHINES {
        core.add_machine(name, "worker", json!({}), None)?;
        core.await_machine(name)?;
    }
    let state = || Ok::<_, anyhow::Error>((rig.hypervisor.vms()?, rig.hypervisor.files()?));
    let before = state()?;
    let backup = objects(&core)?;
    delete_for_move(&backup, &core)?;

    // One machine comes back after its Machine, and the other without it.
    for object in &backup {
        let is_core = object["kind"] == "Machine";
        if object["kind"] == "LibvirtMachine" || is_core && object["metadata"]["name"] == "a" {
            let owners = json!({"ownerReferences": object["metadata"]["ownerReferences"]});
            let restored = merged(as_restored(object.clone()), json!({"metadata": owners}));
            rig.kubectl.send("create", &restored)?;
        }
    }
    MACHINES.iter().try_for_each(|name| rig.kubectl.await_gone(&rig.machine(name)))?;
    assert_eq!(state()?, before);
    for vm in &before.0 {
        rig.kubectl.await_that("events.events.k8s.io", |event| {
            event["type"] == "Warning" && text(&event["note"]).contains(&vm.name)
        })?;
    }

    core.kubectl.delete(&core_machine("a"))?;
    copy(&backup, &core)?;
    core.finish_cluster()?;
    MACHINES.iter().try_for_each(|name| core.await_machine(name).map(drop))?;
    assert_eq!(state()?, before);
    MACHINES.iter().try_for_each(|name| core.remove_machine(name))?;
    rig.assert_nothing_left()
}

//! Nothing that a tenant can write reaches another tenant's disk, network, snapshot or Secret.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use banlieue_lab::kubectl::{Kubectl, text};
use banlieue_lab::process::poll;
use serde_json::{Value, json};

use super::quota;
use crate::conformance::Hypervisor;
use crate::conformance::snapshots::{restore, snapshot};
use crate::conformance::volumes::{volume, with_data};
use crate::facts::assert_mentions;
use crate::policies::machine_spec;
use crate::proxmox::{Proxmox, SharedStorage};
use crate::rig::{Rig, config_map, merged, object, secret};
use crate::vsphere::VSphere;

type Pve = Rig<Proxmox<SharedStorage>>;

/// The fields of the kinds that `edit` may write which name or select something. Each is aimed at
/// another tenant below. A pool's template is a VirtualMachine's spec, and becomes one in its namespace,
/// with the pool's `addressing` as its `networkOverrides`. So does a set's, whose `volumeTemplates` become VMVolumes.
const AIMED: &str = "adopt networkOverrides placement userData sshKeys volumes folder storageClass virtualMachineRef snapshotRef poolRef poolSelector source selector";
/// The others, which size or switch the tenant's own VM, or name what all of a Provider's tenants have in common.
const HARMLESS: &str = "classRef imageRef rescue updatePolicy deletionPolicy deletionProtection desiredPowerState onGuestShutdown
    hardwareOverride migrationPolicy paused tags securityGroups sizeGiB template addressing maxIdleSeconds maxReplicas maxSurge
    provisioningTimeoutSeconds readiness recycleOnImageChange releaseOnShutdown selection subject ttlSeconds warmReplicas
    purpose renewals tokenHash user schedule timeZone retention suspend backup locationRef
    hooks replicas volumeTemplates updateStrategy progressDeadlineSeconds";

#[test]
fn every_field_that_a_tenant_can_write_has_been_considered() {
    let writable = [
        "VirtualMachine",
        "VirtualMachinePool",
        "VirtualMachineSet",
        "VirtualMachineClaim",
        "VirtualMachineSnapshot",
        "VirtualMachineRestore",
        "VirtualMachineBackup",
        "VirtualMachineSession",
        "VMSnapshotSchedule",
        "VMVolume",
    ];
    let mut crds = banlieue_api::crd::all();
    crds.retain(|crd| writable.contains(&&*text(&crd["spec"]["names"]["kind"])));
    let specs = crds.iter().map(|crd| {
        &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]
    });
    let fields = BTreeSet::from_iter(
        specs.flat_map(|it| it.as_object().unwrap().keys().map(String::as_str)),
    );
    assert_eq!(fields, AIMED.split_whitespace().chain(HARMLESS.split_whitespace()).collect());
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, cause: &str) {
    assert_mentions(
        result.map_or_else(|error| format!("{error:#}"), |_| "it was accepted".into()),
        &[cause],
    );
}

#[test]
fn no_field_or_annotation_reaches_another_tenant() -> Result<()> {
    let owner = Pve::shared("apart")?;
    owner.add_limited_networks("victim")?;
    let mut offered = owner.kubectl.get("provider/host")?["spec"]["capabilities"].take();
    let vault = json!({"name": "vault", "namespaceSelector": {"matchLabels": {"team": "victim"}}});
    offered["storageClasses"] =
        json!([offered["storageClasses"][0], merged(offered["storageClasses"][0].clone(), vault)]);
    owner.configure(json!({"capabilities": offered}))?;
    let (victim, tenant) = (owner.tenant("victim")?, owner.tenant("other")?);
    let boot = json!({"user-data": "#cloud-config\npassword: hunter2"});
    victim.kubectl.apply(&json!([
        secret("boot", boot.clone()),
        config_map("boot", boot),
        volume("data", 2)
    ]))?;
    let fixed = json!([{"name": "lan", "static": {"address": "192.0.2.7", "prefix": 24}}]);
    let spec = json!({"userData": {"secretRef": {"name": "boot"}}, "networkOverrides": fixed});
    let labelled = json!({"metadata": {"labels": {"app": "db"}}});
    let vm = victim.create(&merged(victim.vm("db", merged(with_data(), spec)), labelled))?;
    victim.await_holder(Some("db"))?;
    victim.take_snapshot("nightly")?;
    victim.kubectl.apply(&victim.pool("ci", json!({"warmReplicas": 1})))?;
    victim.await_available("ci", 1)?;
    let theirs = || {
        anyhow::Ok((
            victim.seen("db")?,
            victim.hypervisor.hardware(&vm)?,
            victim.hypervisor.snapshots(&vm)?,
        ))
    };
    let before = theirs()?;
    let editor = tenant.editor()?;

    // A name means an object of the tenant's own namespace, and a class must be open to it.
    let rendered =
        text(&victim.kubectl.get(&victim.machine("db"))?["spec"]["userDataSecretRef"]["name"]);
    let login = text(&owner.hypervisor.secrets()[0]["metadata"]["name"]);
    let from = |kind: &str, name: &str| json!({"userData": {kind: {"name": name}}});
    editor.apply(&merged(volume("gold", 1), json!({"spec": {"storageClass": "vault"}})))?;
    let vms = [
        ("secret", from("secretRef", "boot"), "UserDataNotFound"),
        ("rendered", from("secretRef", &rendered), "UserDataNotFound"),
        ("login", from("secretRef", &login), "UserDataNotFound"),
        ("map", from("configMapRef", "boot"), "UserDataNotFound"),
        ("keys", json!({"sshKeys": [{"secretRef": {"name": "boot"}}]}), "SshKeysNotFound"),
        ("volume", with_data(), "WaitingForVolume"),
        (
            "clone",
            json!({"imageRef": null, "source": {"virtualMachineRef": {"name": "db"}}}),
            "WaitingForSnapshot",
        ),
        ("storage", json!({"volumes": [{"name": "gold"}]}), "NoFailureDomainMatched"),
        (
            "network",
            json!({"networkOverrides": [{"name": "lan", "networkClass": "private"}]}),
            "NoFailureDomainMatched",
        ),
        ("address", json!({"networkOverrides": fixed}), "DuplicateAddress"),
    ];
    for (name, spec, reason) in vms {
        editor.apply(&tenant.vm(name, spec))?;
        tenant.await_ready(name, reason)?;
    }
    let claim = |name, spec| object("VirtualMachineClaim", name, spec);
    let others = [
        ("vmsnapshot/theirs", snapshot("theirs"), "VirtualMachineNotFound"),
        (
            "vmbackup/theirs",
            object("VirtualMachineBackup", "theirs", json!({"virtualMachineRef": {"name": "db"}})),
            "VirtualMachineNotFound",
        ),
        (
            "vmschedule/all",
            object(
                "VMSnapshotSchedule",
                "all",
                json!({"schedule": "@daily", "selector": {"matchLabels": {"app": "db"}}}),
            ),
            "VirtualMachineNotFound",
        ),
        ("vmclaim/named", claim("named", json!({"poolRef": {"name": "ci"}})), "PoolNotFound"),
        ("vmclaim/any", claim("any", json!({"poolSelector": {}})), "NoPoolMatches"),
    ];
    for (what, manifest, reason) in others {
        editor.apply(&manifest)?;
        tenant.await_report(what, &[reason])?;
    }
    editor.delete("vmsnapshot/theirs vmbackup/theirs vm/volume vm/clone vmschedule/all")?;
    poll(|| {
        tenant
            .kubectl
            .list("vmsnapshot")?
            .is_empty()
            .then_some(())
            .context("the clone's snapshot is left")
    })?;

    // The same names, the victim's id and a rule against its labels give a VM and a disk of the tenant's own.
    let stolen = victim.kubectl.get("vm/db")?["metadata"]["annotations"].take();
    let node = json!({"matchLabels": {"name": victim.kubectl.get("vm/db")?["status"]["scheduled"]["failureDomain"]}});
    let apart = json!([{"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": "host"}]);
    let spec = merged(
        with_data(),
        json!({"placement": {"failureDomainSelector": node, "antiAffinity": apart}}),
    );
    let id = json!({"metadata": {"annotations": {"banlieue.io/machine-id": stolen["banlieue.io/machine-id"]}}});
    editor.apply(&json!([
        volume("data", 1),
        merged(tenant.vm("db", spec), id),
        restore("back", "nightly")
    ]))?;
    tenant.await_holder(Some("db"))?;
    assert_eq!(tenant.disks_of("db")?, [1, 1]);
    tenant.await_report("vmrestore/back", &["WaitingForSnapshot"])?;

    let adopt = json!({"spec": {"adopt": {"providerNamespace": owner.name}}});
    assert_refused(
        editor.apply(&merged(tenant.adopting("thief", &vm.id), adopt)),
        "adoption.banlieue.io",
    );
    let records = stolen
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(key, _)| *key != "banlieue.io/machine-id");
    for (key, value) in records {
        let copied = json!({"metadata": {"annotations": {key: value}}});
        assert_refused(
            editor.apply(&merged(tenant.stopped_vm("forged"), copied)),
            "pins.banlieue.io",
        );
    }
    for (what, own) in
        [("vmvolume/data", volume("forged", 2)), ("vmsnapshot/nightly", snapshot("forged"))]
    {
        let record = victim.kubectl.get(what)?["metadata"]["annotations"].take();
        assert_refused(
            editor.apply(&merged(own, json!({"metadata": {"annotations": record}}))),
            "records.banlieue.io",
        );
    }
    assert_refused(
        editor.patch("vmvolume/data --subresource=status", &json!({"status": {"id": "x"}})),
        "forbidden",
    );
    assert_refused(editor.apply(&quota(json!({}))), "forbidden");
    for (namespace, what) in [
        (&owner.name, "secrets"),
        (&owner.name, "providers"),
        (&victim.name, "vm"),
        (&victim.name, "proxmoxmachines"),
    ] {
        assert_refused(editor.within(namespace).list(what), "forbidden");
    }

    editor.delete("vm --all")?;
    editor.delete("vmvolume --all")?;
    assert_eq!(theirs()?, before);
    victim.kubectl.await_condition("vm/db", "PlacementValid", "True")?;
    assert_eq!(victim.await_available("ci", 1)?["status"]["claimed"].as_u64().unwrap_or(0), 0);
    Ok(())
}

#[test]
fn a_tenants_folder_is_below_one_of_its_namespaces_name() -> Result<()> {
    let owner = Rig::<VSphere>::shared("folders")?;
    let tenants = [owner.tenant("a")?, owner.tenant("b")?];
    // The first would otherwise take the second's name.
    let folders = [format!("team/db.{}", tenants[1].name), "team".into()];
    for (tenant, folder) in tenants.iter().zip(folders) {
        let vm = tenant.create(&tenant.vm("db", json!({"folder": folder})))?;
        let path = owner.hypervisor.govc(&format!("find / -type m -name {}", vm.name))?;
        assert_mentions(path, &[&format!("/{}/{folder}/{}", tenant.name, vm.name)]);
    }
    Ok(())
}

#[test]
fn a_tenant_cannot_leave_a_disk_or_a_snapshot_behind_its_quota() -> Result<()> {
    let owner = Pve::shared("unaccounted")?;
    let tenant = owner.tenant("a")?;
    let editor = tenant.editor()?;
    editor.apply(&merged(volume("data", 2), json!({"spec": {"deletionPolicy": "Retain"}})))?;
    tenant.create(&tenant.vm("db", with_data()))?;
    tenant.await_holder(Some("db"))?;
    tenant.take_snapshot("nightly")?;
    let escapes = [
        json!({"finalizers": null}),
        json!({"annotations": {"banlieue.io/record": null}}),
        json!({"annotations": {"clusterctl.cluster.x-k8s.io/delete-for-move": ""}}),
    ];
    for (what, metadata) in ["vmvolume/data", "vmsnapshot/nightly"]
        .into_iter()
        .flat_map(|what| escapes.iter().map(move |it| (what, it)))
    {
        assert_refused(
            editor.patch(what, &json!({"metadata": metadata})),
            "shared-data.banlieue.io",
        );
    }
    assert_refused(editor.delete("vmvolume/data"), "shared-data.banlieue.io");
    editor.apply(&volume("data", 2))?;
    editor.run("delete vmvolume/data --wait=false")?;
    assert_refused(
        editor.patch("vmvolume/data", &json!({"spec": {"deletionPolicy": "Retain"}})),
        "shared-data.banlieue.io",
    );
    // The annotation of a move is no way out either if it was there from the start.
    editor.apply(&merged(volume("early", 1), json!({"metadata": escapes[2]})))?;
    tenant.create(&tenant.vm("web", json!({"volumes": [{"name": "early"}]})))?;
    tenant.kubectl.await_condition("vmvolume/early", "Attached", "True")?;
    assert_refused(editor.delete("vmvolume/early"), "shared-data.banlieue.io");
    editor.run("annotate vmvolume/early clusterctl.cluster.x-k8s.io/delete-for-move-")?;
    editor.delete("vmsnapshot/nightly vm/web vmvolume/early")?;
    editor.delete("vm/db")?;
    tenant.kubectl.await_gone("vmvolume/data")?;
    owner.assert_nothing_left()
}

#[test]
fn a_tenant_cannot_end_a_migration_whose_spare_copy_is_on_a_shared_provider() -> Result<()> {
    let owner = Pve::shared("spare")?;
    let tenant = owner.tenant("a")?;
    let editor = tenant.editor()?;
    tenant.kubectl.run(
        "create role status --verb=get,update,patch --resource=virtualmachinemigrations/status",
    )?;
    let account = format!("{}:editor", tenant.name);
    tenant
        .kubectl
        .run(&format!("create rolebinding status --role=status --serviceaccount={account}"))?;
    let spare = json!({"id": "0123456789", "providerNamespace": owner.name, "providerName": "host", "backend": "proxmox", "machine": {}});
    let spec = json!({"virtualMachineRef": {"name": "db"}, "target": {"failureDomain": "there"}});
    let record = json!({"metadata": {"annotations": {"banlieue.io/record": json!({"spare": spare}).to_string()}}});
    tenant.kubectl.apply(&merged(object("VirtualMachineMigration", "db", spec), record))?;
    let what = "vmmigration/db --subresource=status";
    poll(|| editor.patch(what, &json!({"status": {"observedGeneration": 1}})))?;
    let done = json!({"status": {"removal": {"providerName": "host", "done": true}}});
    assert_refused(editor.patch(what, &done), "spare copy");
    tenant.kubectl.patch(what, &done).map(drop)
}

#[test]
fn a_tenant_cannot_have_the_machine_of_a_vm_that_stays_deleted() -> Result<()> {
    let owner = Pve::shared("counted")?;
    let tenant = owner.tenant("a")?;
    let editor = tenant.editor()?;
    let manifest = tenant.stopped_vm("db");
    let vm = tenant.create(&manifest)?;
    let machine = || tenant.kubectl.get(&tenant.machine("db")).map(|mut it| it["metadata"].take());
    let uid = machine()?["uid"].take();
    let refusals = || {
        let metrics = owner.kubectl.run("get --raw /metrics")?;
        let counts = metrics.lines().filter(|line| {
            line.starts_with("apiserver_validating_admission_policy_check_total")
                && line.contains("counted-machines")
        });
        anyhow::Ok(
            counts.filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok()).sum::<u64>(),
        )
    };
    let before = refusals()?;

    editor.patch("vm/db", &json!({"spec": {"paused": true}}))?;
    tenant.await_ready("db", "Paused")?;
    editor.patch("vm/db", &json!({"metadata": {"finalizers": null}}))?;
    editor.delete("vm/db")?;
    poll(|| {
        let has_tried = refusals()? > before || machine()?["deletionTimestamp"].is_string();
        has_tried.then_some(()).context("the garbage collector has not tried yet")
    })?;
    // A machine that had to be created again would be missing for a moment.
    assert_eq!(tenant.create(&manifest)?, vm);
    assert_eq!((&machine()?["uid"], &machine()?["deletionTimestamp"]), (&uid, &Value::Null));
    editor.run("delete vm/db --cascade=foreground")?;
    owner.assert_nothing_left()
}

#[test]
fn sharing_takes_a_right_of_its_own_and_gives_the_provider_no_secret() -> Result<()> {
    let owner = Pve::new("share-right")?;
    let tenant = owner.tenant("a")?;
    tenant.kubectl.apply(&secret("theirs", json!({"key": "value"})))?;
    let (home, account) = owner.installation.workload(&owner.name, "host")?;
    let provider =
        Kubectl::new(owner.installation.kubeconfig_of(&home, &account)?).within(&tenant.name);
    assert_refused(provider.list("proxmoxmachines"), "forbidden");

    // Not even every verb on everything in a namespace is enough.
    let all = json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]);
    let with_role = |rig: &Pve| {
        rig.kubectl.apply(&json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": {"name": "all"}, "rules": all}))?;
        rig.kubectl.run(&format!(
            "create rolebinding all --role=all --serviceaccount={}:editor",
            rig.name
        ))?;
        let user = rig.editor()?;
        poll(|| user.list("providers")).map(|_| user)
    };
    let (admin, mighty) = (with_role(&owner)?, with_role(&tenant)?);
    let mut finalizers = owner.kubectl.get("provider/host")?["metadata"]["finalizers"].take();
    finalizers.as_array_mut().into_iter().for_each(|all| all.push("banlieue.io/shared".into()));
    let attempts: [Value; 3] = [
        json!({"spec": {"namespaceSelector": owner.tenants()}}),
        json!({"spec": {"replaces": [{"namespace": tenant.name, "name": "host"}]}}),
        json!({"metadata": {"finalizers": finalizers}}),
    ];
    attempts.iter().for_each(|patch| {
        assert_refused(admin.patch("provider/host", patch), "sharing.banlieue.io")
    });
    owner.configure(attempts[0]["spec"].clone())?;
    admin.patch("provider/host", &json!({"spec": {"maxMoves": 3}}))?;

    poll(|| provider.list("proxmoxmachines"))?;
    assert_refused(provider.get("secret/theirs"), "forbidden");
    let named = json!({"providerRef": {"name": "host", "namespace": owner.name}, "userDataSecretRef": null});
    let machine = object("ProxmoxMachine", "raw", merged(machine_spec("Proxmox", ""), named));
    assert_refused(mighty.apply(&machine), "shared-machines.banlieue.io");
    let placed = json!({"metadata": {"annotations": {"banlieue.io/placement": "{}"}}});
    assert_refused(mighty.apply(&merged(tenant.stopped_vm("db"), placed)), "pins.banlieue.io");
    let unshared = merged(machine, json!({"spec": {"providerRef": {"namespace": null}}}));
    for key in ["\"providerNamespace\"", "\"provider\\u004eamespace\" "] {
        let record = format!("{{{key}:\"{}\"}}", owner.name);
        let with = |name: &str| json!({"metadata": {"annotations": {name: record}}});
        let forged = merged(unshared.clone(), with("banlieue.io/placement"));
        assert_refused(mighty.apply(&forged), "pins.banlieue.io");
        let forged = merged(volume("forged", 1), with("banlieue.io/record"));
        assert_refused(mighty.apply(&forged), "records.banlieue.io");
    }

    owner.configure(json!({"namespaceSelector": null}))?;
    owner.kubectl.await_gone(&format!("clusterrolebinding/{account}-shared"))
}

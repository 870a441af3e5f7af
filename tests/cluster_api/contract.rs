//! What the controller alone owes Cluster API. The tests write the Providers' status.

use std::sync::Arc;

use anyhow::Result;
use banlieue_lab::kubectl::{has_condition, text};
use serde_json::{Value, json};

use super::ClusterBackend;
use super::core::{CLUSTER, Core, THE_CLUSTER, core_machine, owner_reference};
use crate::conformance::Hypervisor;
use crate::environment::new_installation;
use crate::facts::assert_mentions;
use crate::libvirt::Libvirt;
use crate::rig::{PROVIDER, Rig, merged, object, secret};
use crate::scheduler::{report_racks, with_racks};

const BLOCK_MOVE: &str = "clusterctl.cluster.x-k8s.io/block-move";

fn one_rack(name: &str, attributes: Value) -> Result<Rig<Libvirt>> {
    with_racks(Rig::bare(name)?, 1, attributes)
}

fn await_place(core: &Core<Libvirt>, name: &str) -> Result<Value> {
    core.kubectl.await_that(&core.rig.machine(name), |machine| {
        machine["spec"]["providerRef"]["name"] == PROVIDER
    })
}

#[test]
fn a_cluster_offers_its_providers_domains_once_it_has_an_endpoint() -> Result<()> {
    let rig = with_racks(Rig::<Libvirt>::bare("offer")?, 2, json!({}))?;
    let core = Core::new(&rig)?;
    let infra = core.infra_cluster();
    core.begin_cluster(json!({
        "providerSelector": {"matchLabels": {"site": "paris"}}, "controlPlaneFailureDomainSelector": {"matchLabels": {"rack": "r1"}},
    }))?;
    core.kubectl.await_condition(&infra, "Ready", "NoFailureDomains")?;
    rig.kubectl.run(&format!("label provider/{PROVIDER} site=paris"))?;
    core.kubectl.await_condition(&infra, "Ready", "WaitingForEndpoint")?;
    assert!(core.kubectl.get(&infra)?["status"]["initialization"].is_null());

    let endpoint = json!({"host": "shop.test", "port": 443});
    core.kubectl.patch(THE_CLUSTER, &json!({"spec": {"controlPlaneEndpoint": endpoint}}))?;
    let status = core.finish_cluster()?;
    let offers = status["failureDomains"].as_array().into_iter().flatten();
    assert_eq!(
        offers
            .map(|offer| json!([
                offer["name"],
                offer["controlPlane"],
                offer["attributes"]["provider"]
            ]))
            .collect::<Value>(),
        json!([
            ["r1-h0", true, PROVIDER],
            ["r1-h1", true, PROVIDER],
            ["r0-h0", false, PROVIDER],
            ["r0-h1", false, PROVIDER]
        ])
    );
    assert_eq!(status["controlPlaneEndpoint"], endpoint);

    core.kubectl.patch(
        &infra,
        &json!({"spec": {"providerRefs": [{"name": PROVIDER}, {"name": "typo"}]}}),
    )?;
    assert_mentions(core.kubectl.await_condition(&infra, "Ready", "True")?, &["libvirt", "typo"]);
    Ok(())
}

#[test]
fn a_paused_or_externally_managed_cluster_is_left_alone() -> Result<()> {
    let rig = one_rack("hands-off", json!({}))?;
    let core = Core::new(&rig)?;
    let managed = json!({"metadata": {"annotations": {"cluster.x-k8s.io/managed-by": ""}}});
    let managed = core.create(&merged(object("LibvirtCluster", "managed", json!({})), managed))?;
    let core = core.with_cluster()?;
    let (infra, count) = (core.infra_cluster(), |infra: &Value| {
        infra["status"]["failureDomains"].as_array().map(Vec::len)
    });
    core.create(&object("LibvirtCluster", "witness", json!({})))?;
    let annotate = |change| {
        core.kubectl.run(&format!("annotate {infra} cluster.x-k8s.io/paused{change}")).map(drop)
    };
    let ways: [&dyn Fn(bool) -> Result<()>; 3] = [
        &|paused| core.set_paused(paused),
        &|paused| core.kubectl.patch(&infra, &json!({"spec": {"paused": paused}})),
        &|paused| annotate(if paused { "=" } else { "-" }),
    ];

    for (racks, set_paused) in (2..).zip(ways) {
        set_paused(true)?;
        core.kubectl.await_condition(&infra, "Paused", "Paused")?;
        report_racks(&rig, racks, json!({}))?;
        core.kubectl.await_that("lvc/witness", |witness| count(witness) == Some(2 * racks))?;
        assert_eq!(count(&core.kubectl.get(&infra)?), Some(2 * racks - 2));
        set_paused(false)?;
        core.kubectl.await_that(&infra, |infra| {
            count(infra) == Some(2 * racks) && has_condition(infra, "Paused", "NotPaused")
        })?;
    }
    assert_eq!(core.kubectl.get("lvc/managed")?, managed);
    Ok(())
}

#[test]
fn a_machine_waits_for_its_owner_its_cluster_and_sound_bootstrap_data() -> Result<()> {
    let rig = one_rack("waits", json!({}))?;
    let core = Core::new(&rig)?;
    let ours = rig.machine("node");
    core.begin_cluster(json!({"controlPlaneEndpoint": {"host": "shop.test", "port": 6443}}))?;
    core.kubectl.apply(&rig.template("worker", json!({})))?;
    core.stamp("node", "worker", json!({}))?;
    core.await_reason("node", "WaitingForMachine")?;
    core.own("node", Some("r0-h1"))?;
    core.await_reason("node", "WaitingForCluster")?;
    core.finish_cluster()?;
    core.await_reason("node", "WaitingForBootstrapData")?;

    let labels = json!({"cluster.x-k8s.io/cluster-name": CLUSTER});
    let owner = owner_reference(&core.kubectl.get(THE_CLUSTER)?);
    for (name, metadata) in [
        ("payroll", json!({})),
        ("shop-kubeconfig", json!({"labels": labels})),
        ("anothers", json!({"labels": labels, "ownerReferences": [owner]})),
    ] {
        rig.kubectl.apply(&merged(
            secret(name, json!({"value": "private"})),
            json!({"metadata": metadata}),
        ))?;
        core.kubectl.patch(
            &core_machine("node"),
            &json!({"spec": {"bootstrap": {"dataSecretName": name}}}),
        )?;
        core.kubectl.await_that(&ours, |machine| {
            has_condition(machine, "Ready", "BootstrapSecretForbidden")
                && machine["status"].to_string().contains(name)
        })?;
    }
    rig.kubectl
        .patch(&ours, &json!({"spec": {"adoptID": "theirs", "providerRef": {"name": PROVIDER}}}))?;
    core.await_reason("node", "AdoptionRefused")?;
    rig.kubectl.patch(&ours, &json!({"spec": {"adoptID": null, "providerRef": null}}))?;
    core.bootstrap("node", json!({"value": "", "format": "cloud-config"}))?;
    core.await_reason("node", "BootstrapSecretInvalid")?;
    core.bootstrap("node", json!({"value": "x", "format": "talos"}))?;
    core.kubectl.await_condition(&ours, "BootstrapDataReady", "UnsupportedBootstrapDataFormat")?;

    core.set_paused(true)?;
    core.kubectl.await_condition(&ours, "Paused", "True")?;
    core.bootstrap("node", json!({"value": "#cloud-config", "format": ""}))?;
    assert!(core.kubectl.get(&ours)?["spec"]["providerRef"].is_null());
    core.set_paused(false)?;
    let placed = await_place(&core, "node")?;
    assert_eq!(
        json!([
            placed["spec"]["failureDomain"],
            placed["spec"]["guestAgent"],
            placed["spec"]["userDataSecretRef"],
            placed["spec"]["userData"]
        ]),
        json!(["r0-h1", "cloud-init", {"name": "node", "key": "value"}, null])
    );
    // No provider runs, so the VM is still being created.
    assert!(placed["metadata"]["annotations"][BLOCK_MOVE].is_string());
    Ok(())
}

#[test]
fn machines_and_vms_take_room_from_each_other() -> Result<()> {
    let capacity = json!({"capacity": {"cpus": 8, "memoryMiB": 1536}});
    let rig = one_rack("machine-room", capacity)?;
    let core = Core::new(&rig)?.with_cluster()?;
    core.kubectl.apply(&rig.template("large", json!({"memoryMiB": 1024})))?;
    core.add_machine("first", "large", json!({}), None)?;
    await_place(&core, "first")?;
    let large = |name| rig.vm(name, json!({"hardwareOverride": {"memoryMiB": 1024}}));
    rig.kubectl.apply(&large("fits"))?;
    rig.kubectl.await_condition("vm/fits", "Scheduled", "True")?;

    rig.kubectl.apply(&large("waits"))?;
    rig.kubectl.await_condition("vm/waits", "Scheduled", "InsufficientCapacity")?;
    rig.kubectl.delete("vm/waits")?;
    core.add_machine("second", "large", json!({}), None)?;
    assert_mentions(core.await_reason("second", "InsufficientCapacity")?, &["0/2"]);
    core.add_machine("lost", "large", json!({}), Some("elsewhere"))?;
    core.await_reason("lost", "NoFailureDomainMatched")?;

    core.remove_machine("first")?;
    await_place(&core, "second").map(drop)
}

#[test]
fn templates_report_capacity_and_change_only_in_a_topology_dry_run() -> Result<()> {
    let rig = one_rack("templates", json!({}))?;
    let core = Core::new(&rig)?;
    let of_cluster = |paused| {
        object("ProxmoxClusterTemplate", "t", json!({"template": {"spec": {"paused": paused}}}))
    };
    core.kubectl.apply(&json!([rig.template("t", json!({"vcpus": 3})), of_cluster(false)]))?;
    assert_eq!(
        core.kubectl
            .await_that("lvmt/t", |template| template["status"]["nodeInfo"]["architecture"]
                .is_string())?["status"],
        json!({"capacity": {"cpu": "3", "memory": "256Mi"}, "nodeInfo": {"architecture": "amd64", "operatingSystem": "linux"}})
    );

    for edited in [rig.template("t", json!({"vcpus": 4})), of_cluster(true)] {
        let marked = merged(
            edited.clone(),
            json!({"metadata": {"annotations": {"topology.cluster.x-k8s.io/dry-run": ""}}}),
        );
        for (flags, template) in [("", &edited), ("", &marked), ("--dry-run=server", &edited)] {
            let refusal =
                core.kubectl.send(&format!("apply --server-side {flags}"), template).unwrap_err();
            assert_mentions(format!("{refusal:#}"), &["templates.banlieue.io"]);
        }
        core.kubectl.send("apply --server-side --dry-run=server", &marked)?;
    }
    core.kubectl
        .patch("lvmt/t", &json!({"spec": {"template": {"metadata": {"labels": {"team": "shop"}}}}}))
}

#[test]
fn a_watch_filter_leaves_other_objects_to_other_controllers() -> Result<()> {
    let mut installation = new_installation()?;
    installation.controller = None;
    installation.controller = Some(
        installation.role("controller", "--watch-filter=blue --namespace= --no-leader-elect")?,
    );
    let rig = with_racks(
        Rig::on(Arc::new(installation), Libvirt::prepare("filter")?, "filter")?,
        1,
        json!({}),
    )?;
    let core = Core::new(&rig)?;
    let blue = json!({"cluster.x-k8s.io/watch-filter": "blue"});
    core.begin_cluster(json!({"controlPlaneEndpoint": {"host": "shop.test", "port": 6443}}))?;
    rig.kubectl.apply(&json!([
        rig.template("t", json!({})),
        rig.vm("other", json!({})),
        object("LibvirtCluster", "other", json!({}))
    ]))?;
    core.add_machine("other", "t", json!({"cluster.x-k8s.io/watch-filter": "green"}), None)?;

    core.kubectl.patch(&format!("lvc/{CLUSTER}"), &json!({"metadata": {"labels": blue}}))?;
    core.finish_cluster()?;
    rig.kubectl.apply(&merged(rig.vm("db", json!({})), json!({"metadata": {"labels": blue}})))?;
    core.add_machine("node", "t", blue, None)?;
    await_place(&core, "node")?;
    rig.kubectl.await_condition("vm/db", "Scheduled", "True")?;
    for other in rig.kubectl.list("vm/other lvm/other lvc/other lvmt/t")? {
        assert!(
            other["status"]["conditions"].is_null() && other["status"]["capacity"].is_null(),
            "{} was reconciled",
            text(&other["kind"])
        );
    }
    Ok(())
}

#[test]
fn a_roll_spreads_the_new_set_and_a_shared_pool_is_named() -> Result<()> {
    let rig = one_rack("roll", json!({}))?;
    let core = Core::new(&rig)?.with_cluster()?;
    let spec = merged(Libvirt::own_names(), json!({"imageRef": null}));
    core.kubectl.apply(&rig.template("worker", spec))?;
    let add = |name, set, domain| {
        let labels = json!({"cluster.x-k8s.io/deployment-name": "workers", "cluster.x-k8s.io/set-name": set});
        core.add_machine(name, "worker", labels, domain)?;
        anyhow::Ok(await_place(&core, name)?["spec"]["failureDomain"].take())
    };
    add("old-a", "old", Some("r0-h0"))?;
    add("old-b", "old", Some("r0-h0"))?;
    assert_ne!(add("new-a", "new", None)?, add("new-b", "new", None)?);

    for (name, cluster) in [("of-node", Some(CLUSTER)), ("of-vm", None)] {
        let pool = json!({"apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": "servers"});
        let spec = merged(json!({"poolRef": pool}), json!({"clusterName": cluster}));
        let claim = json!({"apiVersion": "ipam.cluster.x-k8s.io/v1beta2", "kind": "IPAddressClaim", "metadata": {"name": name, "labels": {"banlieue.io/owned-by": name}}, "spec": spec});
        core.kubectl.apply(&claim)?;
    }
    rig.await_report(&core.infra_cluster(), &["servers", "of-vm"]).map(drop)
}

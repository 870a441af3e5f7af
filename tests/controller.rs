//! The controller alone: the tests write the Providers' status, and no provider runs.

use std::collections::BTreeSet;

use anyhow::Result;
use banlieue_lab::kubectl::{has_condition, text};
use serde_json::{Value, json};

use crate::libvirt::Libvirt;
use crate::rig::{PROVIDER, Rig, assert_contains, merged, secret};

/// A Provider with one failure domain in each of three racks.
fn three_racks(name: &str) -> Result<Rig<Libvirt>> {
    let rig = Rig::<Libvirt>::bare(name)?;
    let provider = rig.provider(json!({"connection": {"credentialsRef": {"name": "login"}}}));
    rig.kubectl.apply(&json!([rig.class(json!({})), rig.image(json!({})), provider]))?;
    let attributes = json!({"availableStorageClasses": ["standard"], "availableNetworkClasses": ["lan"], "features": ["vtpm"]});
    let domains = ["a", "b", "c"]
        .map(|rack| json!({"name": rack, "labels": {"rack": rack}, "attributes": attributes}));
    rig.kubectl.patch(
        &format!("provider/{PROVIDER} --subresource=status"),
        &json!({"status": {"failureDomains": domains}}),
    )?;
    let row = json!({"providerName": PROVIDER, "providerNamespace": rig.name, "ready": true, "resolvedRef": "tiny.qcow2"});
    rig.kubectl.patch(
        &format!("vmi/{} --subresource=status", rig.name),
        &json!({"status": {"perProvider": [row]}}),
    )?;
    Ok(rig)
}

#[test]
fn a_burst_keeps_anti_affinity_and_a_deletion_lets_the_next_one_in() -> Result<()> {
    let rig = three_racks("burst")?;
    let rule = json!({"placement": {"antiAffinity": [{"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": "rack"}]}});
    let names = ["0", "1", "2", "3"];
    // They wait for their class, so that all are placed in the same instant.
    rig.kubectl.delete(&format!("vmclass/{}", rig.name))?;
    rig.kubectl.apply(&json!(names.map(|name| merged(
        rig.vm(name, rule.clone()),
        json!({"metadata": {"labels": {"app": "db"}}})
    ))))?;
    rig.kubectl.apply(&rig.class(json!({})))?;

    let is_decided = |vm: &Value| {
        has_condition(vm, "Scheduled", "True")
            || has_condition(vm, "Scheduled", "AntiAffinityUnsatisfied")
    };
    let vms = names
        .iter()
        .map(|name| rig.kubectl.await_that(&format!("vm/{name}"), is_decided))
        .collect::<Result<Vec<_>>>()?;
    let rack = |vm: &Value| text(&vm["status"]["scheduled"]["failureDomain"]);
    assert_eq!(
        vms.iter().map(rack).collect::<BTreeSet<_>>(),
        ["", "a", "b", "c"].map(String::from).into()
    );

    let in_rack = |wanted: &str| {
        format!(
            "vm/{}",
            text(&vms.iter().find(|vm| rack(vm) == wanted).unwrap()["metadata"]["name"])
        )
    };
    rig.kubectl.delete(&in_rack("b"))?;
    rig.kubectl.await_that(&in_rack(""), |vm| rack(vm) == "b")?;
    rig.kubectl.delete("vm --all")
}

#[test]
fn user_data_from_a_secret_is_rendered_and_stays_in_a_secret() -> Result<()> {
    let rig = three_racks("rendering")?;
    let subnet = json!({"gateway": "10.0.0.1", "nameservers": ["10.0.0.2", "10.0.0.3"], "domain": "lab.test"});
    let networks = json!([{"name": "lan", "target": {"network": "default"}, "subnet": subnet}]);
    rig.kubectl.patch(
        &format!("provider/{PROVIDER}"),
        &json!({"spec": {"capabilities": {"networkClasses": networks}}}),
    )?;
    rig.kubectl.apply(&secret("boot", json!({"own": "hush ${VM_NAME} ${FQDN} ${IP}/${PREFIX} ${GATEWAY} ${DNS} ${DOMAIN} ${HOME}"})))?;
    let address = json!([{"name": "lan", "static": {"address": "10.0.0.9", "prefix": 24}}]);
    rig.kubectl.apply(&rig.vm("db", json!({"networkOverrides": address, "userData": {"secretRef": {"name": "boot", "key": "own"}}})))?;
    rig.await_ready("db", "Pending")?;

    let machine = rig.kubectl.get("lvm/db")?;
    let rendered = format!("secret/{}", text(&machine["spec"]["userDataSecretRef"]["name"]));
    assert_eq!(
        rig.kubectl.get(&rendered)?["metadata"]["ownerReferences"][0]["uid"],
        machine["metadata"]["uid"]
    );
    let content = rig.kubectl.run(&format!(
        "get {rendered} -o go-template={{{{range.data}}}}{{{{.|base64decode}}}}{{{{end}}}}"
    ))?;
    assert_eq!(
        content,
        "hush db db.lab.test 10.0.0.9/24 10.0.0.1 10.0.0.2,10.0.0.3 lab.test ${HOME}"
    );
    assert!(!rig.kubectl.run("get vm,lvm,events -o yaml")?.contains("hush"));
    rig.kubectl.delete("vm/db")
}

#[test]
fn a_vm_that_cannot_work_says_why_and_gets_no_machine() -> Result<()> {
    let rig = three_racks("refusals")?;
    let large = "#".repeat(512 * 1024 + 1);
    rig.kubectl.apply(&json!([
        secret("login", json!({"user-data": "x"})),
        secret("large", json!({"user-data": large})),
        merged(
            rig.class(json!({"tpmEnabled": true})),
            json!({"metadata": {"name": "refusals-tpm"}})
        ),
    ]))?;
    let from = |name| json!({"userData": {"secretRef": {"name": name}}});
    let cases = [
        ("login", from("login"), "UserDataInvalid", "which a Provider logs in with"),
        ("large", from("large"), "UserDataInvalid", "over the limit of 512 KiB"),
        ("tpm", json!({"classRef": {"name": "refusals-tpm"}}), "ImageClassMismatch", "installMode"),
        (
            "disk",
            json!({"hardwareOverride": {"diskOverrides": [{"name": "data", "sizeGiB": 2}]}}),
            "InvalidOverride",
            "names data",
        ),
    ];
    for (name, spec, reason, cause) in cases {
        rig.kubectl.apply(&rig.vm(name, spec))?;
        assert_contains(rig.await_ready(name, reason)?, cause);
    }
    assert_eq!(rig.kubectl.list("lvm")?.len(), 0);
    rig.kubectl.delete("vm --all")
}

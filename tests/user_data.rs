//! What a guest is given is what its author wrote, and nobody else's secret.

use anyhow::Result;
use banlieue_lab::kubectl::text;
use banlieue_lab::process::shell;
use serde_json::json;

use crate::controller::three_racks;
use crate::facts::assert_mentions;
use crate::libvirt::Libvirt;
use crate::rig::{Rig, config_map, merged, object, secret};

const SCRIPT: &str =
    "#!/bin/sh\nDOMAIN=blog.test\nrm -r /var/www/${DOMAIN}\necho ${VM_NAME} $${VM_NAME}\n";

#[test]
fn a_scripts_own_variables_reach_the_guest() -> Result<()> {
    let rig = three_racks("variables")?;
    rig.kubectl.apply(&config_map("boot", json!({"user-data": SCRIPT})))?;
    let source = json!({"userData": {"configMapRef": {"name": "boot"}}});
    let address = json!({"networkOverrides": [{"name": "lan", "static": {"address": "10.0.0.9", "prefix": 24, "domain": "lab.test"}}]});
    let given = |name: &str| {
        let machine =
            rig.kubectl.await_that(&rig.machine(name), |machine| machine["spec"].is_object())?;
        anyhow::Ok(text(&machine["spec"]["userData"]))
    };

    rig.kubectl
        .apply(&json!([rig.vm("dhcp", source.clone()), rig.vm("db", merged(source, address))]))?;
    assert_eq!(given("dhcp")?, SCRIPT.replace("${VM_NAME} $$", "dhcp $"));
    assert_mentions(rig.await_ready("db", "UserDataInvalid")?, &["DOMAIN", "line 2"]);
    assert!(!rig.kubectl.exists(&rig.machine("db"))?);
    rig.edit(json!({"userData": {"substitute": false}}))?;
    assert_eq!(given("db")?, SCRIPT);
    rig.kubectl.delete("vm --all")
}

#[test]
fn no_providers_credentials_serve_as_user_data() -> Result<()> {
    let rig = Rig::<Libvirt>::new("other-login")?;
    rig.create(&rig.stopped_vm("db"))?;
    let spec = rig.kubectl.get(&rig.machine("db"))?["spec"].take();
    rig.delete_last("db")?;
    let other = rig.provider(json!({"connection": {"credentialsRef": {"name": "login"}}}));
    let source =
        json!({"providerID": null, "userDataSecretRef": {"name": "login", "key": "sshPrivateKey"}});
    rig.kubectl.apply(&json!([
        secret("login", json!({"sshPrivateKey": "hush"})),
        merged(other, json!({"metadata": {"name": "other"}})),
        object("LibvirtMachine", "thief", merged(spec, source)),
    ]))?;
    rig.kubectl.await_condition(&rig.machine("thief"), "Ready", "UserDataInvalid")?;
    rig.assert_nothing_left()?;
    rig.kubectl.delete(&rig.machine("thief"))
}

/// Every role caches each machine whole, so what a machine holds is multiplied by their number.
#[test]
fn large_user_data_stays_out_of_the_machine() -> Result<()> {
    let rig = three_racks("large-user-data")?;
    let packed = shell("head -c 500000 /dev/zero | tr '\\0' '#' | gzip | base64 -w0")?;
    let source =
        merged(config_map("boot", json!({})), json!({"binaryData": {"user-data": packed}}));
    rig.kubectl.apply(&json!([
        source,
        rig.vm("db", json!({"userData": {"configMapRef": {"name": "boot"}}}))
    ]))?;
    rig.await_ready("db", "Pending")?;

    let machine = rig.kubectl.get(&rig.machine("db"))?;
    assert!(machine.to_string().len() < 10_000);
    let rendered = rig
        .kubectl
        .get(&format!("secret/{}", text(&machine["spec"]["userDataSecretRef"]["name"])))?;
    assert_eq!(text(&rendered["data"]["user-data"]).len(), 500_000_usize.div_ceil(3) * 4);
    // It is no secret, so it stays on the backend as smaller data from a ConfigMap does.
    assert_eq!(machine["spec"]["retainUserData"], true);
    rig.kubectl.delete("vm/db")
}

//! What members get from their pool's template, and what they do not.

use std::sync::Arc;

use anyhow::{Context, Result};
use banlieue_lab::kubectl::{condition, text};
use banlieue_lab::process::{poll, run};
use banlieue_lab::proxy::Proxy;
use serde_json::json;

use super::{Pve, claim};
use crate::conformance::Hypervisor;
use crate::environment::new_installation;
use crate::facts::assert_contains;
use crate::rig::{Rig, config_map, secret};

impl Rig<Pve> {
    /// The user data that the VM's provider was handed.
    fn user_data_of(&self, vm: &str) -> Result<String> {
        let spec = self.kubectl.get(&self.machine(vm))?["spec"].take();
        let Some(name) = spec["userDataSecretRef"]["name"].as_str() else {
            return Ok(text(&spec["userData"]));
        };
        let format = r#"-o=go-template={{index .data "user-data" | base64decode}}"#;
        run(self.kubectl.command(&format!("get secret/{name}")).arg(format))
    }
}

#[test]
fn members_with_user_data_that_has_changed_are_replaced_and_never_handed_out() -> Result<()> {
    let installation = Arc::new(new_installation()?);
    let mut rig = Rig::on(installation, Pve::prepare("rotation")?, "rotation")?.with_provider()?;
    Arc::get_mut(&mut rig.installation).unwrap().controller = None;
    let launch = rig.installation.launch_of_role("controller")?.with("--no-leader-elect");
    let proxy = Proxy::kubernetes(&launch.kubeconfig)?;
    let _controller = launch.start()?;

    for (kind, field) in [("secret", "secretRef"), ("configmap", "configMapRef")] {
        let store = |token: &str| {
            let make = if kind == "secret" { secret } else { config_map };
            rig.kubectl
                .apply(&make("boot", json!({"user-data": format!("#cloud-config\n# {token}")})))
        };
        let template = json!({"spec": {"userData": {field: {"name": "boot"}}}});
        store("first")?;
        rig.kubectl.apply(&rig.pool("ci", json!({"template": template})))?;
        rig.await_available("ci", 2)?;
        let first = rig.members()?;

        // Neither an edit of the metadata nor the lack of a hash, as after an upgrade, outdates them.
        rig.kubectl.run("annotate vm --all banlieue.io/pool-user-data-")?;
        rig.kubectl.run(&format!("label {kind}/boot team=a"))?;
        let claimed = rig.bind("before", json!({}))?;
        assert!(first.contains(&claimed));
        rig.kubectl.run("scale vmpool/ci --replicas=0")?;
        rig.await_available("ci", 0)?;
        rig.kubectl.run("scale vmpool/ci --replicas=2")?;
        rig.await_available("ci", 2)?;

        // The claim arrives before the controller has heard of the rotation.
        proxy.stall_watch_of(&format!("{kind}s"));
        store("second")?;
        rig.kubectl.apply(&claim("after", json!({})))?;
        let waiting =
            rig.kubectl.await_that("vmclaim/after", |it| it["status"]["conditions"].is_array())?;
        assert_eq!(condition(&waiting, "Bound")["reason"], "NoMemberAvailable");
        proxy.stall_watches(false);
        assert_contains(rig.user_data_of(&rig.bind("after", json!({}))?)?, "second");
        rig.kubectl.delete("vmclaim/after")?;
        rig.await_available("ci", 2)?;

        // With no claim to prompt it, the pool notices by itself.
        let mut second = rig.members()?;
        second.remove(&claimed);
        store("third")?;
        rig.await_all_gone(&second)?;
        rig.kubectl.delete(&format!("{kind}/boot"))?;
        rig.kubectl.await_condition("vmpool/ci", "Ready", "UserDataNotFound")?;
        assert_contains(rig.user_data_of(&claimed)?, "first");
        rig.kubectl.delete("vmpool/ci vmclaim/before")?;
    }
    rig.assert_nothing_left()
}

#[test]
fn a_pool_stored_under_a_laxer_schema_works_and_passes_no_record_on() -> Result<()> {
    let installation = Arc::new(new_installation()?);
    let mut rig = Rig::on(installation, Pve::prepare("stored")?, "stored")?.with_provider()?;
    Arc::get_mut(&mut rig.installation).unwrap().controller = None;
    rig.kubectl.run("delete validatingadmissionpolicybindings --all")?;
    let crd = "crd/virtualmachinepools.banlieue.io";
    let path = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties";
    let set_fields = |fields| {
        let patch = json!([{"op": "replace", "path": path, "value": fields}]);
        run(rig.kubectl.command(&format!("patch {crd} --type=json -p")).arg(patch.to_string()))
    };
    let strict = rig.kubectl.get(crd)?.pointer(path).unwrap().clone();
    let mut lax = strict.clone();
    lax["maxReplicas"]["maximum"] = json!(i32::MAX);
    for part in ["labels", "annotations"] {
        lax["template"]["properties"][part]["x-kubernetes-validations"] = json!([]);
    }
    set_fields(lax)?;

    let names = "placement pinned-class machine-id move intent provider-id addresses refusals destroy claim-id member-of";
    let mut annotations = json!({"example.com/team": "a", "cluster.x-k8s.io/paused": "forged"});
    names.split(' ').for_each(|name| annotations[format!("banlieue.io/{name}")] = json!("forged"));
    let template = json!({"annotations": annotations, "labels": {"banlieue.io/claim": "forged"}});
    let pool = |name| {
        rig.pool(name, json!({"template": template, "warmReplicas": 1, "maxReplicas": 1_000_000}))
    };
    poll(|| rig.kubectl.apply(&pool("ci")))?;
    set_fields(strict)?;
    poll(|| {
        rig.kubectl
            .send("create --dry-run=server", &pool("new"))
            .err()
            .context("the schema is still lax")
    })?;

    let members = rig.kubectl.watch("vm")?;
    let _controller = rig.installation.role("controller", "--no-leader-elect")?;
    let metadata = members.until(|_| true)?["metadata"].take();
    assert!(!metadata.to_string().contains("forged"), "{metadata:#}");
    assert_eq!(metadata["annotations"]["example.com/team"], "a");
    rig.await_available("ci", 1)?;
    assert_contains(
        rig.kubectl.await_condition("vmpool/ci", "Synced", "NotApplied")?,
        "banlieue.io/placement",
    );
    rig.kubectl.run("scale vmpool/ci --replicas=2")?;
    rig.await_available("ci", 2)?;
    rig.kubectl.delete("vmpool/ci")?;
    rig.assert_nothing_left()
}

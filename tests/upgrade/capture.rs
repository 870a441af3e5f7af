//! Has the released binary make what the fixtures hold, and saves that.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use banlieue_lab::http::{FileServer, Page};
use banlieue_lab::kubectl::has_condition;
use banlieue_lab::process::poll;
use banlieue_lab::roles::Installation;
use serde_json::{Value, json};

use super::recording::Calls;
use super::{Upgradable, fixture, namespace, objects};
use crate::cluster_api::core::Core;
use crate::conformance::LabHypervisor;
use crate::conformance::volumes::{volume, with_data};
use crate::rig::{Rig, config_map, merged, secret};

/// These VMs have no static address, so `${DOMAIN}` has no value. The release left it out.
pub const USER_DATA: &str =
    "#cloud-config\nwrite_files:\n  - path: /etc/site\n    content: ${VM_NAME} in ${DOMAIN}\n";

/// A rig that the released binary and chart serve. It has no Provider yet.
pub fn released_rig<H: LabHypervisor>(name: &str) -> Result<Rig<H>> {
    let [binary, chart] = ["BANLIEUE_BINARY", "BANLIEUE_CHART"].map(|variable| {
        let path = std::env::var_os(variable).filter(|path| !path.is_empty());
        path.map(PathBuf::from).context("use make upgrade-check or make upgrade-fixtures")
    });
    let installation = Installation::start_from(binary?, &chart?, "--no-leader-elect")?;
    Rig::on(Arc::new(installation), H::prepare(name)?, name)
}

pub fn capture<H: Upgradable>() -> Result<()> {
    let mut rig = released_rig::<H>(&namespace::<H>())?;
    let calls = Calls::default();
    let settings = merged(rig.hypervisor.record(&calls)?, json!({"shutdownTimeoutSeconds": 1}));
    let user_data = json!({"user-data": USER_DATA});
    rig.kubectl.apply(&json!([
        rig.class(json!({})),
        rig.provider(settings),
        secret("setup", user_data.clone()),
        config_map("setup", user_data),
        volume("data", 1),
    ]))?;
    rig.start_provider()?;
    let image = Page::File(rig.hypervisor.base_image(&rig.scratch()?)?);
    rig.import(&FileServer::start()?.put("/image", image), json!({}), json!({}))?;
    rig.await_image("True")?;

    let from = |source: &str| json!({"userData": {source: {"name": "setup"}}});
    // libvirt's snapshot of a running VM would put its memory, firmware and all, into the fixture.
    rig.create(&rig.light_vm(merged(from("secretRef"), with_data())))?;
    rig.await_holder(Some("db"))?;
    rig.take_snapshot("old")?;
    rig.set_power("db", "PoweredOn")?;
    rig.create(&rig.vm("web", from("configMapRef")))?;
    let template = json!({"spec": from("secretRef")});
    rig.kubectl.apply(
        &rig.pool("ci", json!({"warmReplicas": 1, "maxReplicas": 2, "template": template})),
    )?;
    rig.bind("early", json!({}))?;
    poll(|| {
        let is_settled =
            |vm: &Value| ["Ready", "Synced"].iter().all(|it| has_condition(vm, it, "True"));
        let vms = rig.kubectl.list("vm")?;
        ensure!(vms.len() == 4 && vms.iter().all(is_settled), "the pool is still filling");
        Ok(())
    })?;
    rig.await_available("ci", 1)?;
    let core = Core::new(&rig)?.with_cluster()?;
    core.kubectl.apply(&rig.template("worker", json!({})))?;
    core.add_machine("node", "worker", json!({}), None)?;
    core.await_machine("node")?;
    rig.hypervisor.proxy().await_polls(2)?;

    rig.provider_process = None;
    let folder = fixture::<H>();
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    objects::save(&rig, &folder)?;
    rig.hypervisor.save(&calls, &folder)
}

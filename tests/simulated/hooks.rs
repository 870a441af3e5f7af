//! Hooks, with the test in the part of Kubernetes' Job controller.

use std::time::Duration;

use anyhow::Result;
use banlieue_lab::kubectl::text;
use serde_json::{Value, json};

use super::Simulated;
use crate::conformance::Hypervisor;
use crate::facts::assert_mentions;
use crate::rig::{Rig, merged};

fn hooked(policy: &str) -> Value {
    let hook = json!({"image": "tool", "command": ["run"], "env": {"A": "b"}, "deadlineSeconds": 30, "failurePolicy": policy});
    json!({"hooks": {"postCreate": hook, "preDelete": merged(hook.clone(), json!({"runAsUser": 7, "serviceAccountName": "lb"}))}})
}

impl Rig<Simulated> {
    fn await_job(&self, hook: &str) -> Result<Value> {
        self.kubectl.await_that("jobs", |job| {
            job["metadata"]["labels"]["banlieue.io/hook"] == hook
                && job["status"]["conditions"].is_null()
        })
    }

    fn end_job(&self, hook: &str, how: &str) -> Result<String> {
        let name = format!("job/{}", text(&self.await_job(hook)?["metadata"]["name"]));
        let conditions = json!([{"type": how, "status": "True", "message": "too late"}]);
        self.kubectl.patch(&name, &json!({"status": {"conditions": conditions}})).map(|()| name)
    }

    fn assert_db_stays_running(&self) -> Result<()> {
        self.installation.cluster.start_controller();
        self.hypervisor.world.simulation().advance(Duration::from_secs(600));
        assert_eq!(self.seen("db")?.power, "PoweredOn");
        Ok(())
    }
}

#[test]
fn each_hook_runs_once_and_holds_its_vm_until_it_succeeds() -> Result<()> {
    for cascade in ["background", "foreground"] {
        let rig = Rig::<Simulated>::new(&format!("hooks-{cascade}"))?;
        let address = json!({"networkOverrides": [{"name": "lan", "static": {"address": "10.0.0.7", "prefix": 24}}]});
        rig.kubectl.apply(&rig.vm("db", merged(hooked("Fail"), address)))?;
        let job = rig.await_job("post-create")?;
        let pod = &job["spec"]["template"]["spec"];
        assert_mentions(pod["containers"][0]["env"].to_string(), &["db", "10.0.0.7", "A"]);
        assert_eq!(
            (&job["spec"]["activeDeadlineSeconds"], &pod["automountServiceAccountToken"]),
            (&json!(30), &json!(false))
        );
        rig.await_ready("db", "HookRunning")?;
        let failed = rig.end_job("post-create", "Failed")?;
        assert_mentions(rig.await_ready("db", "HookFailed")?, &["postCreate", &failed]);
        rig.kubectl.delete(&failed)?;
        let done = rig.end_job("post-create", "Complete")?;
        rig.await_ready("db", "True")?;
        rig.kubectl.delete(&done)?;
        rig.assert_db_stays_running()?;
        assert_eq!(rig.kubectl.list("jobs")?.len(), 0);

        rig.kubectl.run(&format!("delete vm/db --cascade={cascade} --wait=false"))?;
        rig.end_job("pre-delete", "Failed")?;
        rig.await_ready("db", "HookFailed")?;
        rig.assert_db_stays_running()?;
        rig.kubectl
            .patch("vm/db", &json!({"spec": {"hooks": {"preDelete": {"image": "fixed"}}}}))?;
        assert_mentions(
            rig.await_job("pre-delete")?["spec"].to_string(),
            &["fixed", "10.0.0.7", "lb"],
        );
        rig.end_job("pre-delete", "Complete")?;
        rig.kubectl.await_gone("vm/db")?;
        rig.assert_nothing_left()?;
    }
    Ok(())
}

#[test]
fn an_ignored_failure_is_a_warning_and_pre_delete_waits_for_post_create() -> Result<()> {
    let rig = Rig::<Simulated>::new("hooks-ignored")?;
    rig.kubectl.apply(&rig.vm("db", hooked("Ignore")))?;
    rig.await_job("post-create")?;
    rig.kubectl.run("delete vm/db --wait=false")?;
    rig.assert_db_stays_running()?;
    assert_eq!(rig.kubectl.list("jobs")?.len(), 1);
    rig.end_job("post-create", "Complete")?;
    rig.end_job("pre-delete", "Failed")?;
    rig.kubectl.await_gone("vm/db")?;
    assert_mentions(rig.await_event("HookFailed")?, &["preDelete"]);
    rig.assert_nothing_left()
}

#[test]
fn pre_delete_holds_up_neither_a_retained_vm_nor_a_namespace() -> Result<()> {
    let rig = Rig::<Simulated>::new("hooks-skipped")?;
    let spec = merged(hooked("Fail"), json!({"hooks": {"postCreate": null}}));
    rig.create(&rig.vm("kept", merged(spec.clone(), json!({"deletionPolicy": "Retain"}))))?;
    rig.create(&rig.vm("db", spec))?;
    rig.kubectl.delete("vm/kept")?;
    assert_eq!(rig.kubectl.list("jobs")?.len(), 0);
    rig.kubectl.run(&format!("delete namespace/{} --wait=false", rig.name))?;
    rig.kubectl.await_gone("vm/db")?;
    assert_eq!(rig.hypervisor.vms()?.len(), 1);
    Ok(())
}

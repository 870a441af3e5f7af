//! What a user asks for. Each returns once the status says that it is done.

use anyhow::{Result, bail};
use banlieue_lab::http::{FileServer, Page};
use banlieue_lab::kubectl::{has_condition, text};
use serde_json::{Value, json};

use super::ChaosTarget;
use crate::conformance::Hypervisor;
use crate::conformance::images::Importer;
use crate::conformance::snapshots::snapshot;
use crate::conformance::volumes::volume;
use crate::rig::{Rig, merged};

const APPROVAL: &str = "banlieue.io/migrate";

pub fn db<A: ChaosTarget>(target: &A) -> Value {
    let policies = json!({"migrationPolicy": "manual", "updatePolicy": {"restart": "Automatic"}});
    target.rig().light_vm(merged(target.only_in(0), policies))
}

/// Returns whether the system gave up, so that it had to be asked again.
pub fn perform<A: ChaosTarget>(target: &A, operation: &str) -> Result<bool> {
    let rig = target.rig();
    match operation {
        "grow" => resize(rig, 384, &["large"]),
        "shrink" => resize(rig, 256, &[]),
        "move" => migrate(target, 1),
        "move back" => migrate(target, 0),
        "snapshot" => take_snapshot(rig),
        _ => ask_once(target, operation).map(|()| false),
    }
}

fn ask_once<A: ChaosTarget>(target: &A, operation: &str) -> Result<()> {
    let rig = target.rig();
    match operation {
        "create" => rig.create(&db(target)).map(drop),
        "delete" => rig.kubectl.delete("vm/db"),
        "restore" => {
            // A VM runs a restore of one name only once, and each round takes a new snapshot.
            let round = text(&rig.kubectl.get("vmsnapshot/one")?["metadata"]["uid"]);
            rig.restore(&format!("undo-{round}"), "one")
        }
        "forget" => rig.kubectl.delete("vmsnapshot,vmrestore --all"),
        "add volume" => {
            rig.kubectl.apply(&volume("data", 2))?;
            ask_once(target, "attach")
        }
        "attach" => set_volumes(rig, &["data"], Some("db")),
        "detach" | "detach again" => set_volumes(rig, &[], None),
        "remove volume" => rig.kubectl.delete("vmvolume/data"),
        "import" => {
            let file = rig.hypervisor.image_file(&rig.scratch()?)?;
            let url = FileServer::start()?.put("/image", Page::File(file));
            let source =
                json!({"providerClass": rig.name, "kind": "Url", "ref": "", "importFrom": url});
            rig.kubectl.apply(&merged(
                rig.image(json!({"sources": [source]})),
                json!({"metadata": {"name": "imported"}}),
            ))?;
            let providers = rig.kubectl.list("provider")?.len();
            let is_everywhere = |image: &Value| {
                let rows = image["status"]["perProvider"].as_array().into_iter().flatten();
                has_condition(image, "Ready", "True")
                    && rows.filter(|row| row["ready"] == true).count() == providers
            };
            rig.kubectl.await_that("vmi/imported", is_everywhere).map(drop)
        }
        "remove image" => rig.kubectl.delete("vmi/imported"),
        other => bail!("no operation {other}"),
    }
}

/// A change that the backend has refused has spent its restart, and gets another.
fn resize<H: Hypervisor>(rig: &Rig<H>, mib: u32, tags: &[&str]) -> Result<bool> {
    rig.edit(json!({"hardwareOverride": {"memoryMiB": mib}, "tags": tags}))?;
    let has_given_up = !rig.await_automatic_restart()?;
    if has_given_up {
        let version = text(&rig.kubectl.get("vm/db")?["metadata"]["resourceVersion"]);
        rig.kubectl.run(&format!("annotate vm/db --overwrite banlieue.io/restart={version}"))?;
    }
    rig.await_pending(&[]).map(|_| has_given_up)
}

/// If the backend refuses this live, it is done during a restart, whose end must be awaited too.
fn set_volumes<H: Hypervisor>(rig: &Rig<H>, volumes: &[&str], holder: Option<&str>) -> Result<()> {
    rig.set_volumes("db", volumes)?;
    rig.await_holder(holder)?;
    rig.await_pending(&[]).map(drop)
}

/// A snapshot that the backend has refused is not taken again, so another takes its place.
fn take_snapshot<H: Hypervisor>(rig: &Rig<H>) -> Result<bool> {
    let is_taken = |snapshot: &Value| has_condition(snapshot, "Ready", "True");
    rig.kubectl.apply(&snapshot("one"))?;
    let first = rig.kubectl.await_that("vmsnapshot/one", |snapshot| {
        is_taken(snapshot) || has_condition(snapshot, "Ready", "SnapshotFailed")
    })?;
    if !is_taken(&first) {
        rig.kubectl.delete("vmsnapshot/one")?;
        rig.take_snapshot("one")?;
    }
    Ok(!is_taken(&first))
}

/// A migration that has failed has spent its approval, and gets another.
fn migrate<A: ChaosTarget>(target: &A, to: usize) -> Result<bool> {
    let kubectl = &target.rig().kubectl;
    let approved =
        json!({"metadata": {"annotations": {APPROVAL: "true"}}, "spec": target.only_in(to)});
    let is_there =
        |vm: &Value| vm["status"]["scheduled"]["failureDomain"] == target.domains()[to].1;
    let has_failed = |vm: &Value| {
        has_condition(vm, "Migrating", "MoveFailed")
            && vm["metadata"]["annotations"][APPROVAL].is_null()
    };
    let mut has_given_up = false;
    loop {
        kubectl.patch("vm/db", &approved)?;
        if is_there(&kubectl.await_that("vm/db", |vm| is_there(vm) || has_failed(vm))?) {
            return target.await_arrival("db", to).map(|_| has_given_up);
        }
        has_given_up = true;
    }
}

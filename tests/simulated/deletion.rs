//! Deletions that the controller did not watch.

use anyhow::Result;
use serde_json::json;

use super::Simulated;
use crate::conformance::Hypervisor;
use crate::rig::Rig;

#[test]
fn a_vm_that_is_orphaned_and_loses_its_machine_while_the_controller_is_down_stays() -> Result<()> {
    let rig = Rig::<Simulated>::new("unwatched")?;
    let vm = rig.create(&rig.stopped_vm("db"))?;
    rig.installation.cluster.stop_controller();
    rig.kubectl.run("delete vm/db --cascade=orphan --wait=false")?;
    rig.kubectl.await_that("vm/db", |vm| vm["metadata"]["finalizers"][1].is_null())?;
    let machine = rig.machine("db");
    rig.kubectl.run(&format!("delete {machine} --wait=false"))?;
    rig.kubectl.patch(&machine, &json!({"metadata": {"finalizers": null}}))?;

    rig.installation.cluster.start_controller();
    rig.kubectl.await_gone("vm/db")?;
    assert_eq!(rig.hypervisor.vms()?, [vm]);
    rig.await_event("LeftBehind")?;
    rig.kubectl.apply(&rig.stopped_vm("db"))?;
    rig.await_ready("db", "IdentityConflict").map(drop)
}

//! A backend with no optional capability runs VMs, and refuses the rest by name.

use anyhow::Result;
use serde_json::json;

use super::Simulated;
use crate::conformance::snapshots::snapshot;
use crate::conformance::volumes::volume;
use crate::conformance::{Hypervisor, SeenVm};
use crate::environment::TestCluster;
use crate::rig::{PROVIDER, Rig};

fn with_vm(name: &str) -> Result<(Rig<Simulated>, SeenVm)> {
    let hypervisor = Simulated::with_nodes(name, &["a", "b"])?;
    hypervisor.site.administer("strip", |site| site.has_only_core = true);
    let rig = Rig::on(TestCluster::shared()?, hypervisor, name)?.with_provider()?;
    let vm = rig.create(&rig.vm("db", json!({})))?;
    Ok((rig, vm))
}

#[test]
fn a_snapshot_and_a_volume_are_refused_and_hold_up_no_deletion() -> Result<()> {
    let (rig, _) = with_vm("core-data")?;
    rig.kubectl.apply(&json!([snapshot("nightly"), volume("data", 1)]))?;
    rig.kubectl.await_condition("vmsnapshot/nightly", "Ready", "SnapshotUnsupported")?;
    rig.set_volumes("db", &["data"])?;
    rig.await_report("vm/db", &["only the core"])?;
    assert_eq!(rig.hypervisor.files()?.len(), 1);
    rig.kubectl.delete("vmsnapshot/nightly vm/db vmvolume/data")?;
    rig.assert_nothing_left()
}

#[test]
fn a_migration_and_an_adoption_are_refused() -> Result<()> {
    let (rig, vm) = with_vm("core-moves")?;
    let node = rig.hypervisor.domain(&vm)?.node;
    let drain = json!([{"failureDomain": format!("{PROVIDER}-{node}"), "mode": "Drain"}]);
    rig.kubectl.patch(&format!("provider/{PROVIDER}"), &json!({"spec": {"maintenance": drain}}))?;
    rig.kubectl.await_condition("vm/db", "Migrating", "MoveFailed")?;
    assert_eq!(rig.hypervisor.domain(&vm)?.node, node);

    let foreign = rig.hypervisor.create_foreign_vm("old")?;
    let adopt = json!({"adopt": {"providerName": PROVIDER, "id": foreign.id}});
    rig.kubectl.apply(&rig.vm("old", adopt))?;
    rig.await_ready("old", "Unsupported")?;
    assert_eq!(rig.hypervisor.domain(&foreign)?.mark, None);
    Ok(())
}

//! What becomes of a VM that was deleted while its host was fenced.

use std::time::Duration;

use anyhow::Result;
use banlieue_api::names::annotation::MACHINE_ID;
use banlieue_lab::proxy::Loss;
use serde_json::{Value, json};

use super::Simulated;
use super::migrations::Providers;
use crate::conformance::migrations::TwoDomains;
use crate::conformance::volumes::{volume, with_data};
use crate::environment::Link;
use crate::facts::assert_mentions;
use crate::rig::{Rig, as_restored, merged};

impl Rig<Simulated> {
    /// Gives the VM's id.
    fn abandon(&self, vm: &Value) -> Result<Value> {
        self.create(vm)?;
        let id = self.kubectl.get("vm/db")?["metadata"]["annotations"][MACHINE_ID].take();
        self.hypervisor.cut();
        self.await_ready("db", "Unknown")?;
        self.fence_under("db")?;
        self.kubectl.delete("vm/db")?;
        self.await_abandoned(&["db"]).map(|()| id)
    }

    fn end_fence(&self) -> Result<()> {
        self.kubectl.patch("provider/host", &json!({"spec": {"maintenance": null}}))
    }

    fn settle(&self) {
        self.hypervisor.world.simulation().run_until(Duration::from_secs(600), || false);
    }
}

#[test]
fn a_lost_call_and_a_crash_at_any_step_leave_only_the_volume() -> Result<()> {
    let mut rig = Rig::<Simulated>::new("fence-crash")?;
    rig.kubectl.apply(&volume("data", 1))?;
    let (site, mut faults) = (rig.hypervisor.site.clone(), 0);
    for loss in [Loss::Request, Loss::Reply] {
        for spared in 0.. {
            rig.abandon(&rig.vm("db", with_data()))?;
            site.mend();
            rig.hypervisor.cut_after(spared, loss);
            rig.settle();
            let has_failed = site.is_cut();
            site.mend();
            rig.hypervisor.cut_after(usize::MAX, loss);
            rig.start_provider()?;
            rig.await_abandoned(&[])?;
            rig.await_holder(None)?;
            assert_eq!((site.state().vms.len(), site.state().disks.len()), (0, 1));
            rig.end_fence()?;
            if !has_failed {
                break;
            }
            faults += 1;
        }
    }
    assert!(faults >= 6, "{faults}");
    Ok(())
}

#[test]
fn a_vm_that_is_retained_taken_back_or_struck_off_the_list_is_kept() -> Result<()> {
    for way in ["retain", "take-back", "restore-paused", "strike"] {
        let rig = Rig::<Simulated>::new(way)?;
        let policy = if way == "retain" { "Retain" } else { "Delete" };
        let vm = rig.vm("db", json!({"deletionPolicy": policy}));
        rig.create(&vm)?;
        let backup = as_restored(rig.kubectl.get("vm/db")?);
        rig.abandon(&vm)?;
        match way {
            "take-back" => {
                rig.kubectl.apply(&backup)?;
                rig.await_ready("db", "OutOfService")?;
            }
            "restore-paused" => {
                rig.kubectl.apply(&merged(backup, json!({"spec": {"paused": true}})))?;
                rig.await_ready("db", "Paused")?;
            }
            "strike" => rig.kubectl.patch(
                "provider/host --subresource=status",
                &json!({"status": {"abandonedVMs": null}}),
            )?,
            _ => {}
        }
        rig.hypervisor.reconnect();
        rig.settle();
        rig.await_abandoned(&[])?;
        let marks =
            Vec::from_iter(rig.hypervisor.site.state().vms.values().map(|vm| vm.mark.is_some()));
        assert_eq!(marks, [way != "retain"], "{way}");
    }
    Ok(())
}

#[test]
fn a_retained_volume_and_the_provider_wait_for_the_abandoned_vm() -> Result<()> {
    let rig = Rig::<Simulated>::new("fence-holds")?;
    rig.kubectl.apply(&merged(volume("data", 1), json!({"spec": {"deletionPolicy": "Retain"}})))?;
    rig.abandon(&rig.vm("db", with_data()))?;
    rig.kubectl.run("delete vmvolume/data --wait=false")?;
    rig.settle();
    assert!(rig.kubectl.exists("vmvolume/data")?);
    rig.hypervisor.reconnect();
    rig.kubectl.await_gone("vmvolume/data")?;
    rig.await_abandoned(&[])?;
    assert_eq!(rig.hypervisor.site.state().disks.len(), 1);

    rig.end_fence()?;
    rig.abandon(&rig.vm("db", json!({})))?;
    rig.kubectl.run("delete provider/host --wait=false")?;
    rig.settle();
    rig.hypervisor.reconnect();
    rig.kubectl.await_gone("provider/host")?;
    assert_eq!(rig.hypervisor.site.state().vms.len(), 0);
    Ok(())
}

#[test]
fn a_new_vm_of_the_same_name_runs_elsewhere_and_outlives_the_old_one() -> Result<()> {
    let lab = Providers::prepare("fence-replace")?;
    let rig = lab.rig();
    let old = rig.abandon(&rig.vm("db", lab.only_in(0)))?;
    rig.kubectl.apply(&rig.vm("db", json!({})))?;
    assert_ne!(lab.await_arrival("db", 1)?["metadata"]["annotations"][MACHINE_ID], old);
    rig.hypervisor.reconnect();
    rig.await_abandoned(&[])?;
    rig.settle();
    assert_eq!(lab.vms_by_domain()?, [vec![], vec!["PoweredOn"]]);
    lab.await_arrival("db", 1).map(drop)
}

#[test]
fn a_vm_on_a_fenced_host_names_its_newest_backup() -> Result<()> {
    let rig = Rig::<Simulated>::new("fence-backup")?;
    rig.add_location()?;
    rig.create(&rig.vm("db", json!({})))?;
    for name in ["sunday", "monday"] {
        rig.back_up(name)?;
        rig.settle();
    }
    rig.hypervisor.cut();
    rig.fence_under("db")?;
    assert_mentions(rig.await_ready("db", "OutOfService")?, &["banlieue restore monday --to"]);
    rig.hypervisor.reconnect();
    rig.await_ready("db", "True").map(drop)
}

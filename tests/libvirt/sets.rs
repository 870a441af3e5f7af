//! A set's rollout, checked by what real guests read.

use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::json;

use super::Libvirt;
use crate::conformance::Hypervisor;
use crate::environment::TestCluster;
use crate::rig::Rig;

const NAMES: [&str; 3] = ["db-0", "db-1", "db-2"];
const READ: &str = "head -n 1 /dev/sda; cat /sys/class/net/eth0/address";

#[test]
fn a_set_rolls_to_a_new_image_with_its_data_while_the_controller_is_killed() -> Result<()> {
    let name = "libvirt-set";
    let mut rig =
        Rig::on(TestCluster::private()?, Libvirt::prepare(name)?, name)?.with_provider()?;
    let restart_controller = |rig: &mut Rig<Libvirt>| {
        let installation = Arc::get_mut(&mut rig.installation).context("it is shared")?;
        installation.controller = None;
        installation.controller = Some(installation.role("controller", "--no-leader-elect")?);
        anyhow::Ok(())
    };
    rig.kubectl.apply(&rig.set(json!({"replicas": 2})))?;
    rig.kubectl.run("scale vmset/db --replicas=3")?;
    rig.kubectl.await_condition("vmset/db", "Ready", "True")?;
    let mut before = Vec::new();
    for name in NAMES {
        let write = format!("echo {name} | dd of=/dev/sda conv=fsync 2>/dev/null; {READ}");
        before.push((rig.seen(name)?.id, rig.guest(name)?.run(&write)?));
    }

    let template = json!({"spec": {"imageRef": {"name": rig.add_image("next")?}}});
    let spec = json!({"template": template, "updateStrategy": {"type": "RollingUpdate"}});
    rig.kubectl.patch("vmset/db", &json!({"spec": spec}))?;
    // It dies while a VM is being deleted, and while another's replacement boots.
    rig.kubectl.await_that("vmset/db", |it| {
        it["status"]["updatedReplicas"] != 3 && it["status"]["availableReplicas"] != 3
    })?;
    restart_controller(&mut rig)?;
    rig.kubectl.await_that("vmset/db", |it| it["status"]["updatedReplicas"].as_u64() >= Some(2))?;
    restart_controller(&mut rig)?;
    rig.kubectl.await_condition("vmset/db", "Ready", "True")?;
    for (name, (id, content)) in NAMES.into_iter().zip(before) {
        assert!(content.starts_with(name) && rig.seen(name)?.id != id, "{content}");
        assert_eq!(rig.guest(name)?.run(READ)?, content);
    }

    rig.kubectl.delete("vmset/db")?;
    assert_eq!((rig.hypervisor.vms()?, rig.hypervisor.volumes()?.len()), (vec![], 3));
    rig.kubectl.delete("vmvolume --all")?;
    rig.assert_nothing_left()
}

//! Storage policies, and vSAN.

use anyhow::Result;
use banlieue_api::names::annotation::NEVER_RAN;
use banlieue_lab::process::shell;
use serde_json::json;

use super::VSphere;
use crate::conformance::Hypervisor;
use crate::facts::{assert_contains, assert_mentions};
use crate::rig::{Rig, merged};

#[test]
fn a_storage_policy_picks_the_datastore_and_is_given_to_each_disk() -> Result<()> {
    let rig = Rig::<VSphere>::with_vcsim("policies", "-cluster 2")?;
    let (vsphere, front) = (rig.hypervisor.clone(), rig.hypervisor.front.clone());
    let datastore = |number| vsphere.id_of(&format!("/DC0/datastore/LocalDS_{number}"));
    front.add_storage_policy("gold", vec![datastore(1)?]);
    front.add_storage_policy("silver", vec![datastore(0)?, datastore(2)?]);
    let rig = rig.with_provider()?;
    let far = json!({"datacenter": "DC0", "cluster": "DC0_C1", "target": {"storagePolicy": "silver", "datastore": "LocalDS_2"}});
    let classes = json!([
        {"name": "standard", "target": {"storagePolicy": "gold"}, "perZone": [far]},
        {"name": "mistyped", "target": {"storagePolicy": "glod"}},
    ]);
    let networks = json!([{"name": "lan", "target": {"portGroup": "VM Network"}}]);
    rig.kubectl.apply(&rig.provider(
        json!({"capabilities": {"storageClasses": classes, "networkClasses": networks}}),
    ))?;
    rig.await_report("provider/host", &["mistyped", "glod"])?;

    let disks =
        ["os", "data"].map(|name| json!({"name": name, "sizeGiB": 1, "storageClass": "standard"}));
    rig.kubectl.apply(&rig.class(json!({"hardware": {"disks": disks}})))?;
    let within = |cluster| json!({"placement": {"failureDomainSelector": {"matchLabels": {"cluster": cluster}}}});
    let expect = |hold: banlieue_lab::vcsim::Hold, method, policy, count| {
        hold.reached()?;
        let request = vsphere.latest_request(method)?;
        assert_eq!(
            request.matches(&format!("<profileId>id-of-{policy}<")).count(),
            count,
            "{request}"
        );
        hold.release()
    };
    let hold = front.hold_task("<numCPUs>");
    rig.kubectl.apply(&merged(rig.stopped_vm("db"), json!({"spec": within("DC0_C0")})))?;
    expect(hold, "ReconfigVM_Task", "gold", 1)?;
    // The VM's own files have the policy as well as its first disk.
    assert_eq!(
        vsphere.latest_request("CloneVM_Task")?.matches("<profileId>id-of-gold<").count(),
        2
    );
    rig.await_ready("db", "True")?;
    assert_contains(vsphere.property(&rig.seen("db")?, "config.files")?.to_string(), "[LocalDS_1]");

    let hold = front.hold_task("<fileOperation>create<");
    rig.kubectl.apply(&crate::conformance::volumes::volume("logs", 1))?;
    rig.edit(json!({"volumes": [{"name": "logs"}]}))?;
    expect(hold, "ReconfigVM_Task", "gold", 1)?;
    rig.kubectl.await_condition("vmvolume/logs", "Attached", "True")?;

    let hold = front.hold_task("<RelocateVM_Task");
    rig.edit(within("DC0_C1"))?;
    expect(hold, "RelocateVM_Task", "silver", 4)?;
    rig.kubectl.await_that("vm/db", |vm| {
        vm["status"]["scheduled"]["failureDomain"] == "host-dc0-dc0-c1"
    })?;
    assert_eq!(front.violations(), [""; 0]);
    Ok(())
}

#[test]
fn what_a_vm_that_never_ran_has_left_on_vsan_is_deleted_as_objects() -> Result<()> {
    let rig = Rig::<VSphere>::bare("vsan")?;
    rig.hypervisor.front.use_vsan();
    let rig = rig.with_provider()?;
    let vsphere = &rig.hypervisor;
    rig.create_stopped_machine()?;
    vsphere.unregister(&rig.seen("db")?)?;
    rig.kubectl.await_condition("vsm/db", "Ready", "BackendMissing")?;
    rig.kubectl.run(&format!("annotate vsm/db {NEVER_RAN}={}", shell("date -u +%FT%TZ")?))?;
    rig.kubectl.delete("vsm/db")?;
    assert_mentions(
        vsphere.latest_request("ConvertNamespacePathToUuidPath")?,
        &["LocalDS_0", "/banlieue-"],
    );
    assert_contains(
        vsphere.latest_request("DeleteDirectory")?,
        ">/vmfs/volumes/vsan:52a1/5f3c-09<",
    );
    rig.assert_nothing_left()
}

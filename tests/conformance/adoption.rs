//! Taking VMs over, and giving them up.

use crate::facts::{assert_contains, assert_mentions};
use crate::rig::merged;
use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::Hypervisor;
use crate::rig::{PROVIDER, Rig};

impl<H: Hypervisor> Rig<H> {
    pub fn adopting(&self, name: &str, id: &str) -> Value {
        self.vm(name, json!({"imageRef": null, "adopt": {"providerName": PROVIDER, "id": id}}))
    }
}

pub fn a_retained_vm_is_adopted_as_it_is<H: Hypervisor>() -> Result<()> {
    let rig = Rig::<H>::without_boots("adopt")?;
    let vm = rig.create(&rig.vm(
        "first",
        json!({"hardwareOverride": {"memoryMiB": 384}, "deletionProtection": true}),
    ))?;
    let look = || {
        anyhow::Ok((rig.hypervisor.vms()?, rig.hypervisor.hardware(&vm)?, rig.hypervisor.files()?))
    };
    let before = look()?;
    let refusal = rig.kubectl.delete("vm/first").err().context("the deletion was admitted")?;
    assert_mentions(refusal.to_string(), &["first", "deletionProtection"]);

    rig.kubectl.apply(&json!([rig.adopting("thief", &vm.id), rig.adopting("lost", "99999")]))?;
    assert_mentions(
        rig.await_ready("thief", "AdoptionRefused")?,
        &[&format!("{}/first", rig.name)],
    );
    assert_mentions(rig.await_ready("lost", "AdoptionRefused")?, &["99999", "adopt.id"]);
    rig.kubectl.delete("vm/thief vm/lost")?;

    rig.kubectl.patch(
        "vm/first",
        &json!({"spec": {"deletionProtection": false, "deletionPolicy": "Retain"}}),
    )?;
    rig.kubectl.delete("vm/first")?;
    // A manifest that was written while the VM was off does not shut it down.
    rig.kubectl.apply(&merged(
        rig.adopting("db", &vm.id),
        json!({"spec": {"desiredPowerState": "PoweredOff"}}),
    ))?;
    assert_contains(rig.await_ready("db", "AdoptionRefused")?, "desiredPowerState");
    rig.kubectl.delete("vm/db")?;

    // An adopted VM is retained unless it says otherwise, so it can be adopted twice.
    for round in 0..2 {
        rig.kubectl.apply(&rig.adopting("db", &vm.id))?;
        rig.await_pending(&["memoryMiB Restart"])?;
        assert_eq!(look()?, before);
        if round == 0 {
            rig.kubectl.delete("vm/db")?;
        }
    }
    rig.edit(json!({"hardwareOverride": {"memoryMiB": 384, "diskOverrides": [{"name": "os", "sizeGiB": 30}]}, "deletionPolicy": "Delete"}))?;
    rig.await_pending(&[])?;
    assert_eq!(rig.hypervisor.hardware(&vm)?.disks_gib, [30]);
    rig.delete_last("db")
}

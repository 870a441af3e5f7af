//! What `plan` says is what then happens.

use anyhow::Result;
use banlieue_lab::kubectl::text;
use banlieue_lab::state;
use serde_json::{Value, json};

use super::Outcome;
use crate::conformance::LabHypervisor;
use crate::conformance::migrations::TwoDomains;
use crate::facts::{assert_contains, assert_mentions};
use crate::proxmox::{Proxmox, SharedStorage};
use crate::rig::{Rig, config_map, merged};
use crate::vsphere::VSphere;

impl<H: LabHypervisor> Rig<H> {
    pub fn plan(&self, objects: &Value, code: i32) -> Result<Value> {
        Outcome::of(&mut self.command("plan -f - -o json"), objects)?.exits(code)?.json()
    }

    /// The changes that are planned for the VM `db`, as `FIELD CLASS`.
    fn planned(&self, objects: &Value) -> Result<Vec<String>> {
        let plan = self.plan(objects, 2)?;
        let entries =
            plan["objects"].as_array().into_iter().flatten().filter(|entry| entry["name"] == "db");
        let changes = entries.filter_map(|entry| entry["changes"].as_array()).flatten();
        Ok(changes
            .map(|change| format!("{} {}", text(&change["field"]), text(&change["class"])))
            .collect())
    }

    fn shown_plan(&self, objects: &Value, code: i32) -> Result<String> {
        let file = state(format!("{}.json", self.name))?;
        std::fs::write(
            &file,
            json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string(),
        )?;
        self.on_terminal(&format!("plan -f {}", file.display()), code)
    }
}

pub fn each_class_of_change_happens_as_planned<H: LabHypervisor>() -> Result<()> {
    let rig = Rig::<H>::new("cli-plan")?;
    let disk = |name, gib| json!({"name": name, "sizeGiB": gib, "storageClass": "standard"});
    let class = rig.class(json!({"hardware": {"memoryMiB": 384, "maxCPUs": 2, "disks": [disk("os", 1), disk("data", 1)]}}));
    let db = rig.vm("db", json!({"updatePolicy": {"class": "Follow"}}));
    rig.kubectl.await_condition(&format!("vmimage/{}", rig.name), "Ready", "True")?;
    let mut plan = rig.plan(&json!([class, db]), 2)?;
    assert!(!rig.kubectl.exists("vm/db")?);
    rig.kubectl.apply(&class)?;
    let vm = rig.create(&db)?;
    let placed = rig.kubectl.get("vm/db")?["status"]["scheduled"]["failureDomain"].take();
    assert_eq!(plan["objects"][1]["failureDomain"].take(), placed);
    rig.hypervisor.await_guest(&rig, "db")?;
    rig.plan(&json!([class, db]), 0)?;

    let overrides =
        json!({"cpus": 2, "memoryMiB": 256, "diskOverrides": [{"name": "os", "sizeGiB": 30}]});
    let db = merged(db, json!({"spec": {"hardwareOverride": overrides, "tags": ["web"]}}));
    assert_eq!(
        rig.planned(&db)?,
        ["cpus InPlace", "memoryMiB Restart", "tags InPlace", "disks[os].sizeGiB InPlace"]
    );
    rig.kubectl.apply(&db)?;
    rig.await_pending(&["memoryMiB Restart"])?;
    let seen = rig.hypervisor.hardware(&vm)?;
    assert_eq!(
        (seen.cpus, seen.memory_mib, &*seen.disks_gib, &*seen.tags),
        (2, 384, &[30, 1][..], &["web".to_owned()][..])
    );

    let automatic = merged(db, json!({"spec": {"updatePolicy": {"restart": "Automatic"}}}));
    assert_eq!(rig.planned(&automatic)?, ["memoryMiB Restart"]);

    let class =
        merged(class, json!({"spec": {"firmware": "efi", "hardware": {"disks": [disk("os", 1)]}}}));
    assert_eq!(rig.planned(&class)?, ["firmware Recreate", "disks[data] Manual"]);
    rig.kubectl.apply(&class)?;
    rig.await_pending(&["memoryMiB Restart", "firmware Recreate", "disks[data] Manual"])?;
    assert_eq!(rig.hypervisor.hardware(&vm)?, seen);
    rig.delete_last("db")
}

pub fn a_planned_migration_runs_on_command<T: TwoDomains<Hypervisor: LabHypervisor>>() -> Result<()>
{
    let lab = T::prepare("cli-move")?;
    let rig = lab.rig();
    let [(_, first), (_, second)] = lab.domains();
    let db = |index| rig.light_vm(merged(lab.only_in(index), json!({"migrationPolicy": "manual"})));
    let counts = || anyhow::Ok(lab.vms_by_domain()?.map(|vms| vms.len()));
    rig.create(&db(0))?;
    assert_mentions(rig.on_terminal("migrate db", 1)?, &["--to", "banlieue drain"]);
    assert_mentions(
        rig.shown_plan(&json!([db(1)]), 2)?,
        &[&format!("failureDomain: {first} → {second}"), "banlieue migrate"],
    );
    rig.kubectl.apply(&db(1))?;
    rig.kubectl.await_condition("vm/db", "Migrating", "MoveNeedsApproval")?;
    assert_mentions(rig.on_terminal("migrate db --wait", 0)?, &[second]);
    assert_eq!(counts()?, [0, 1]);

    let either = json!([{"key": "name", "operator": "In", "values": [first, second]}]);
    let selector = json!({"matchLabels": null, "matchExpressions": either});
    let to_first = format!("migrate db --to {first} --wait");
    assert_contains(rig.on_terminal(&to_first, 1)?, "--pin");
    rig.edit(
        json!({"migrationPolicy": "automatic", "placement": {"failureDomainSelector": selector}}),
    )?;
    let spec = rig.kubectl.get("vm/db")?["spec"].take();
    lab.set_maintenance(0, Some("Cordon"))?;
    assert_contains(rig.on_terminal(&to_first, 1)?, "cordoned");
    lab.set_maintenance(0, None)?;
    lab.await_arrival("db", 1)?;
    rig.on_terminal(&to_first, 0)?;
    assert_eq!((counts()?, &rig.kubectl.get("vm/db")?["spec"]), ([1, 0], &spec));
    assert_contains(rig.on_terminal(&format!("drain {first} --wait"), 0)?, "drained");
    assert_eq!(counts()?, [0, 1]);

    lab.set_maintenance(0, None)?;
    rig.on_terminal(&format!("{to_first} --pin"), 0)?;
    let selector = rig.kubectl.get("vm/db")?["spec"]["placement"]["failureDomainSelector"].take();
    assert_eq!((counts()?, &selector["matchLabels"]["name"]), ([1, 0], &json!(first)));
    rig.kubectl.delete("vm/db")
}

#[test]
fn a_plan_spreads_new_vms_and_names_what_is_refused_or_out_of_reach() -> Result<()> {
    let rig = Rig::<Proxmox<SharedStorage>>::new("cli-reach")?;
    let rule = json!({"placement": {"antiAffinity": [{"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": "host"}]}});
    let twin =
        |name| merged(rig.vm(name, rule.clone()), json!({"metadata": {"labels": {"app": "db"}}}));
    // As kubectl applies by default, so that a field which is left out is removed.
    rig.kubectl.send("apply", &merged(twin("db"), json!({"spec": {"tags": ["old"]}})))?;
    rig.await_ready("db", "True")?;
    rig.kubectl.await_condition("vm/db", "Synced", "True")?;
    assert_eq!(rig.planned(&twin("db"))?, ["tags InPlace"]);

    let others =
        json!([twin("second"), twin("third"), twin("fourth"), config_map("other", json!({}))]);
    let plan = rig.plan(&others, 2)?;
    assert_mentions(rig.shown_plan(&others, 2)?, &["3 to create", "1", "kinds"]);
    for (index, name) in ["second", "third"].into_iter().enumerate() {
        rig.create(&twin(name))?;
        assert_eq!(
            rig.kubectl.get(&format!("vm/{name}"))?["status"]["scheduled"]["failureDomain"],
            plan["objects"][index]["failureDomain"]
        );
    }
    rig.kubectl.apply(&twin("fourth"))?;
    assert_eq!(
        rig.kubectl.await_condition("vm/fourth", "Scheduled", "False")?,
        plan["objects"][2]["obstacles"][0]
    );

    rig.edit(json!({"updatePolicy": {"class": "Follow"}}))?;
    let shown = rig.shown_plan(&json!([rig.class(json!({"hardware": {"cpus": 2}}))]), 2)?;
    assert_mentions(
        &shown,
        &[&format!("{}/db", rig.name), "Pinned", &format!("{}/second", rig.name)],
    );
    assert_contains(&shown, "restart cpus: 1 → 2");
    let other_image = merged(twin("second"), json!({"spec": {"imageRef": {"name": "other"}}}));
    assert_contains(rig.shown_plan(&json!([other_image]), 1)?, "spec.imageRef");
    assert!(rig.kubectl.apply(&other_image).is_err());
    let too_large =
        merged(twin("second"), json!({"spec": {"hardwareOverride": {"memoryMiB": 4_194_304}}}));
    assert_mentions(rig.shown_plan(&json!([too_large]), 2)?, &["memory"]);
    rig.kubectl.delete("vm --all")
}

fn a_restart_for_a_dropped_feature_and_a_start_are_planned<H: LabHypervisor>() -> Result<()> {
    let rig = Rig::<H>::new("cli-hot-add")?;
    let features = json!({"features": ["hotAddMemory"]});
    rig.kubectl.apply(&json!([
        rig.provider(json!({"capabilities": features})),
        rig.class(merged(features, json!({"hardware": {"memoryMiB": 2048}})))
    ]))?;
    let policy = json!({"updatePolicy": {"class": "Follow", "restart": "Automatic"}});
    let db = rig.vm("db", merged(policy, json!({"onGuestShutdown": "Stay"})));
    let vm = rig.create(&db)?;
    rig.await_pending(&[])?;

    let plain = rig.class(json!({"features": [], "hardware": {"memoryMiB": 2048}}));
    assert_eq!(rig.planned(&plain)?, ["hotAddMemory Restart"]);
    rig.edit(json!({"updatePolicy": {"restart": "Manual"}}))?;
    rig.kubectl.apply(&plain)?;
    rig.await_pending(&["hotAddMemory Restart"])?;

    rig.hypervisor.cut_power(&vm)?;
    rig.await_ready("db", "Stopped")?;
    let restarting = merged(db, json!({"spec": {"onGuestShutdown": "Restart"}}));
    assert_eq!(rig.planned(&restarting)?, ["power InPlace"]);
    rig.kubectl.apply(&restarting)?;
    rig.hypervisor.await_running(&vm)?;
    rig.delete_last("db")
}

#[test]
fn restarts_and_starts_are_planned_on_proxmox() -> Result<()> {
    a_restart_for_a_dropped_feature_and_a_start_are_planned::<Proxmox<SharedStorage>>()
}

#[test]
fn restarts_and_starts_are_planned_on_vsphere() -> Result<()> {
    a_restart_for_a_dropped_feature_and_a_start_are_planned::<VSphere<false>>()
}

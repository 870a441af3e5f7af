//! Status tells the truth when a provider, a class or a record fails. This is the same on every backend.

use crate::conformance::migrations::TwoDomains;
use crate::environment::TestCluster;
use crate::facts::{assert_contains, assert_mentions};
use anyhow::Result;
use banlieue_lab::kubectl::{condition, has_condition};
use serde_json::{Value, json};

use crate::conformance::Hypervisor;
use crate::conformance::volumes::{volume, with_data};
use crate::libvirt::Libvirt;
use crate::proxmox::{Proxmox, SharedStorage};
use crate::rig::{PROVIDER, Rig, merged};

type Lab = Rig<Proxmox<SharedStorage>>;

pub fn a_dead_provider_takes_no_vms_and_its_own_say_unknown<H: Hypervisor>() -> Result<()> {
    let rig = Rig::<H>::new("dead")?;
    let mortal = "provider/mortal";
    let labelled = json!({"metadata": {"name": "mortal", "labels": {"mortal": "yes"}}});
    rig.kubectl.apply(&merged(rig.provider(json!({})), labelled))?;
    let process = rig.installation.start_provider_with_lease(&rig.name, "mortal")?;
    let there =
        json!({"spec": {"placement": {"providerSelector": {"matchLabels": {"mortal": "yes"}}}}});
    let old = rig.create(&merged(rig.stopped_vm("old"), there))?;
    let cordon = |value: Value| {
        let labels = json!({"metadata": {"labels": {"banlieue.io/unschedulable": value}}});
        rig.kubectl.patch(&format!("provider/{PROVIDER}"), &labels)
    };
    let place_of = |vm: &Value| vm["status"]["scheduled"]["providerName"].clone();

    // Unless the lab is very slow, this one is placed before anyone can know that the provider has died.
    cordon(json!("true"))?;
    drop(process);
    rig.kubectl.apply(&rig.stopped_vm("early"))?;
    rig.kubectl.await_that("vm/early", |vm| {
        place_of(vm) == "mortal" || has_condition(vm, "Ready", "ProviderNotAlive")
    })?;
    cordon(json!(null))?;

    rig.kubectl.await_condition(mortal, "Ready", "ProviderNotAlive")?;
    let unknown = rig.kubectl.await_that("vm/old", |vm| has_condition(vm, "Ready", "Unknown"))?;
    assert_eq!(condition(&unknown, "Ready")["reason"], "ProviderNotAlive");
    rig.create(&rig.stopped_vm("late"))?;
    for name in ["vm/early", "vm/late"] {
        let vm = rig.kubectl.await_that(name, |vm| has_condition(vm, "Ready", "True"))?;
        assert_eq!(place_of(&vm), PROVIDER);
    }

    let _process = rig.installation.start_provider(&rig.name, "mortal")?;
    rig.kubectl.await_condition(mortal, "Ready", "True")?;
    rig.await_ready("old", "True")?;
    assert_eq!((rig.seen("old")?, rig.hypervisor.vms()?.len()), (old, 3));
    rig.kubectl.delete("vm --all")?;
    rig.assert_nothing_left()
}

pub fn an_edit_waits_for_its_provider_class_and_a_size_that_does_not_fit_can_be_lowered<
    H: Hypervisor,
>() -> Result<()> {
    let rig = Rig::<H>::new("classless")?;
    let vm = rig.create(&rig.stopped_vm("db"))?;
    let class = format!("providerclass/{}", rig.name);
    let saved = crate::rig::as_restored(rig.kubectl.get(&class)?);
    let size =
        |gib: u32| json!({"hardwareOverride": {"diskOverrides": [{"name": "os", "sizeGiB": gib}]}});

    rig.kubectl.delete(&class)?;
    rig.kubectl.await_condition("vm/db", "Synced", "ProviderClassNotFound")?;
    rig.edit(size(20))?;
    rig.kubectl.await_condition("vm/db", "Synced", "ProviderClassNotFound")?;
    assert_eq!(rig.hypervisor.hardware(&vm)?.disks_gib, [1]);
    rig.kubectl.send("create", &saved)?;
    rig.kubectl.await_condition("vm/db", "Synced", "True")?;
    assert_eq!(rig.hypervisor.hardware(&vm)?.disks_gib, [20]);

    rig.edit(size(65_536))?;
    rig.kubectl.await_condition("vm/db", "Synced", "InsufficientCapacity")?;
    rig.edit(size(21))?;
    rig.kubectl.await_condition("vm/db", "Synced", "True")?;
    assert_eq!(rig.hypervisor.hardware(&vm)?.disks_gib, [21]);

    rig.kubectl.apply(&volume("data", 1))?;
    rig.set_volumes("db", &["data"])?;
    rig.await_holder(Some("db"))?;
    rig.kubectl.apply(&volume("data", 65_536))?;
    rig.kubectl.await_condition("vm/db", "Synced", "InsufficientCapacity")?;
    rig.kubectl.apply(&volume("data", 2))?;
    rig.await_holder(Some("db"))?;
    assert_eq!(rig.hypervisor.hardware(&vm)?.disks_gib, [21, 2]);
    rig.kubectl.delete("vm/db vmvolume/data")?;
    rig.assert_nothing_left()
}

pub fn a_record_that_does_not_parse_stops_its_object<H: Hypervisor>() -> Result<()> {
    let rig = Rig::<H>::new("records")?;
    rig.kubectl.apply(&volume("data", 2))?;
    rig.create(&rig.light_vm(with_data()))?;
    rig.await_holder(Some("db"))?;
    rig.take_snapshot("nightly")?;
    let files = rig.hypervisor.files()?;

    let records =
        [("vm/db", "placement"), ("vmvolume/data", "record"), ("vmsnapshot/nightly", "record")];
    for (what, key) in records.map(|(what, key)| (what, format!("banlieue.io/{key}"))) {
        let write = |value: &Value| {
            rig.kubectl.patch(what, &json!({"metadata": {"annotations": {&key: value}}}))
        };
        let sound = rig.kubectl.get(what)?["metadata"]["annotations"][&key].take();
        let record: Value = sound.as_str().unwrap_or_default().parse()?;
        assert_eq!(record["version"], 2);
        assert!(
            what.starts_with("vmsnapshot") || record["providerNamespace"] == rig.name,
            "{record}"
        );

        write(&merged(record, json!({"version": 3})).to_string().into())?;
        assert_contains(rig.kubectl.await_condition(what, "Ready", "RecordInvalid")?, &key);
        write(&sound)?;
        rig.kubectl.await_condition(what, "Ready", "True")?;
    }
    assert_eq!(rig.hypervisor.files()?, files);
    rig.kubectl.delete("vm/db vmvolume/data vmsnapshot/nightly")?;
    rig.assert_nothing_left()
}

pub fn a_vm_that_is_replaced_and_deleted_at_once_is_named<H: Hypervisor>() -> Result<()> {
    let rig = Rig::<H>::new("replaced")?;
    let vm = rig.create(&rig.stopped_vm("db"))?;
    // A pause keeps the controller from putting its finalizer back before the deletion.
    rig.kubectl
        .send("replace", &merged(rig.stopped_vm("db"), json!({"spec": {"paused": true}})))?;
    rig.kubectl.delete("vm/db")?;
    rig.kubectl.await_gone(&rig.machine("db"))?;
    assert_contains(rig.await_event("LeftBehind")?, &vm.name);
    assert_eq!(rig.hypervisor.vms()?, [vm]);
    Ok(())
}

#[test]
fn fields_that_have_no_effect_are_named() -> Result<()> {
    let rig = Rig::<Libvirt>::new("no-effect")?;
    let disks =
        json!([{"name": "os", "sizeGiB": 1, "storageClass": "standard", "provisioning": "thick"}]);
    let interfaces =
        json!([{"name": "lan", "networkClass": "lan", "ipam": {"static": {"prefix": 16}}}]);
    rig.kubectl.apply(
        &rig.class(json!({"hardware": {"disks": disks}, "network": {"interfaces": interfaces}})),
    )?;
    let address = json!([{"name": "lan", "static": {"address": "10.0.0.9", "prefix": 24}}]);
    rig.create(&merged(rig.stopped_vm("db"), json!({"spec": {"networkOverrides": address}})))?;
    let message = rig.kubectl.await_condition("vm/db", "Synced", "NotApplied")?;
    assert_mentions(message, &["provisioning", "prefix", "16"]);
    rig.delete_last("db")?;

    let rig = Lab::new("architecture")?;
    rig.create(&rig.stopped_vm("db"))?;
    let mut spec = rig.kubectl.get(&rig.machine("db"))?["spec"].take();
    rig.kubectl.delete("vm/db")?;
    spec = merged(spec, json!({"providerID": null, "architecture": "arm64"}));
    rig.kubectl.apply(&crate::rig::object("ProxmoxMachine", "arm", spec))?;
    assert_contains(
        rig.kubectl.await_condition(&rig.machine("arm"), "Synced", "NotApplied")?,
        "architecture",
    );
    rig.kubectl.delete(&rig.machine("arm"))?;
    rig.assert_nothing_left()
}

pub fn a_migration_target_that_cannot_be_met_gives_way_to_a_drain<T: TwoDomains>() -> Result<()> {
    let lab = T::prepare("unmet-target")?;
    let rig = lab.rig();
    lab.set_maintenance(1, Some("Cordon"))?;
    rig.create(&rig.stopped_vm("db"))?;
    lab.set_maintenance(1, None)?;
    rig.kubectl.run("annotate vm/db banlieue.io/migrate-to=nowhere")?;
    rig.kubectl.await_condition("vm/db", "Migrating", "MoveImpossible")?;
    lab.set_maintenance(0, Some("Drain"))?;
    lab.await_arrival("db", 1)?;
    assert_eq!(lab.vms_by_domain()?, [vec![], vec!["PoweredOff"]]);
    rig.delete_last("db")
}

#[test]
fn an_unchanged_apply_a_removed_label_and_a_broken_cloud_config_show_as_they_are() -> Result<()> {
    let rig = Lab::new("as-they-are")?;
    let file = banlieue_lab::state("unchanged-class.json")?;
    std::fs::write(&file, rig.class(json!({})).to_string())?;
    let apply = || banlieue_lab::process::run(rig.kubectl.command("apply -f").arg(&file));
    apply()?;
    assert_contains(apply()?, "unchanged");

    rig.kubectl
        .apply(&crate::rig::secret("boot", json!({"user-data": "#cloud-config\nusers:\n\t- a"})))?;
    let vm = rig.vm("db", json!({"userData": {"secretRef": {"name": "boot"}}}));
    rig.create(&merged(vm, json!({"metadata": {"labels": {"tier": "gold"}}})))?;
    assert_mentions(rig.kubectl.await_condition("vm/db", "Synced", "NotApplied")?, &["line 3"]);

    rig.kubectl.run(&format!("label {} other=kept", rig.machine("db")))?;
    rig.kubectl.run("label vm/db tier-")?;
    let machine = rig
        .kubectl
        .await_that(&rig.machine("db"), |it| it["metadata"]["labels"]["tier"].is_null())?;
    assert_eq!(machine["metadata"]["labels"]["other"], "kept");
    rig.delete_last("db")
}

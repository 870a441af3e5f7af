use super::*;

fn silence(world: &mut World, created: &str) {
    world.providers[1]["status"] = Value::Null;
    world.providers[1]["metadata"]["creationTimestamp"] = json!(created);
}

fn name_a_missing_secret(world: &mut World) {
    world.vm["spec"]["userData"] = json!({"secretRef": {"name": "s"}});
}

#[test]
fn a_new_vm_is_placed_once_all_that_it_needs_is_there() {
    check(
        &World::new(),
        &[
            ("as it is", |_| {}, "record(a) machine -> Converged"),
            ("selector", |w| w.select("b"), "record(b) machine -> Converged"),
            ("nothing selected", |w| w.select("c"), "-> NoProviderMatched"),
            ("no class", |w| w.vm["spec"]["classRef"]["name"] = json!("x"), "-> ClassNotFound"),
            ("no user data", name_a_missing_secret, "-> UserDataNotFound"),
            (
                "no volume",
                |w| w.vm["spec"]["volumes"] = json!([{"name": "v"}]),
                "-> WaitingForVolume",
            ),
            ("paused", |w| w.vm["spec"]["paused"] = json!(true), "-> Paused"),
            ("silent Provider of a rebuilt cluster", |w| silence(w, LONG_AGO), "-> Scheduling"),
            (
                "silent Provider that was just added",
                |w| silence(w, "2026-01-01T11:59:55Z"),
                "-> Scheduling",
            ),
            (
                "silent Provider that was added an hour ago",
                |w| silence(w, "2026-01-01T11:00:00Z"),
                "record(a) machine -> Converged",
            ),
        ],
    );
}

#[test]
fn a_settled_vm_needs_no_write_and_no_query() {
    let world = World::running();
    let (decision, queries) = world.decide();
    assert_eq!(decision.record().unwrap().patch(&world.observe().vm), serde_json::Map::new());
    assert_eq!(queries, []);
    assert_eq!(world.clone().applied().machine, world.machine);
}

#[test]
fn either_copy_of_the_record_restores_the_other() {
    let world = World::running();
    let mut replaced = world.clone();
    replaced.vm["metadata"]["annotations"] = json!({});
    assert_eq!(replaced.applied().observe().record, world.observe().record);

    let restored = World { machine: Value::Null, ..world.clone() }.applied();
    assert_eq!(restored.machine["metadata"], world.machine["metadata"]);
    assert_eq!(restored.machine["spec"], world.machine["spec"]);
}

#[test]
fn a_copy_of_another_vms_yaml_starts_afresh() {
    let mut world = World { machine: Value::Null, ..World::running() };
    world.vm["metadata"]["name"] = json!("copy");
    assert!(world.decision().record().unwrap().creation.is_empty());
}

#[test]
fn a_placed_vm_converges_unless_something_is_in_the_way() {
    check(
        &World::running(),
        &[
            ("deleted Secret", name_a_missing_secret, "record(a) machine -> Converged"),
            (
                "deleted Provider",
                |w| w.providers[0] = Value::Null,
                "record(a) machine -> Converged",
            ),
            ("damaged record", |w| *w.on_vm(annotation::MOVE) = json!("{"), "-> RecordInvalid"),
            (
                "damaged copy",
                |w| *w.on_machine(annotation::PLACEMENT) = json!("{}"),
                "-> RecordInvalid",
            ),
            ("paused", |w| w.vm["spec"]["paused"] = json!(true), "annotate -> Paused"),
            (
                "foreign machine",
                |w| w.machine["metadata"] = json!({"namespace": "team", "name": "db"}),
                "-> VMNameConflict",
            ),
            (
                "found on another Provider",
                |w| {
                    w.machine["status"]["foundOn"] =
                        json!({"providerName": "b", "failureDomain": "b"})
                },
                "record(b) machine -> Converged",
            ),
            (
                "restored from before it was created and migrated",
                |w| {
                    *w = World { machine: Value::Null, ..World::placed() };
                    w.providers[1]["status"]["unclaimedVMs"] = json!(["db"]);
                },
                "record(b) machine -> Converged",
            ),
        ],
    );
}

#[test]
fn a_dry_run_describes_the_decision_and_assumes_approval() {
    let mut world = World::running();
    world.select("b");
    world.vm["spec"]["migrationPolicy"] = json!("manual");
    world.vm["spec"]["hardwareOverride"] = json!({"cpus": 2});
    name_a_missing_secret(&mut world);
    let plan = dry_run(world.observe(), &world).unwrap();
    assert_eq!(plan.binding.moving.unwrap().to.failure_domain, "b");
    assert!(plan.needs_approval);
    assert_eq!(plan.blueprint.cpus, 2);
    assert_eq!(plan.not_applied, []);
}

#[test]
fn a_vm_that_is_followed_to_another_provider_loses_the_old_intent() {
    let mut world = World::running();
    world.machine["status"]["foundOn"] = json!({"providerName": "b", "failureDomain": "b"});
    let followed = world.applied();
    let seen = followed.observe();
    assert_eq!(seen.record.creation.intent, None);
    assert_eq!(seen.machine.unwrap().creation, seen.record.creation);
    assert!(seen.record.creation.provider_id.is_some());
}

use super::*;

/// On `a`, and selecting `b` since long ago.
fn misplaced() -> World {
    let mut world = World::running();
    world.select("b");
    world.vm["status"]["conditions"] = ready("False");
    world.vm["status"]["conditions"][0]["type"] = json!("Migrating");
    world
}

fn report_migration(world: &mut World, phase: &str, since: &str) {
    world.machine["status"]["move"] = json!({"id": "0123456789", "failureDomain": "b", "phase": phase, "failures": 1, "message": "", "since": since});
}

fn set_policy(world: &mut World, policy: &str) {
    world.vm["spec"]["migrationPolicy"] = json!(policy);
}

#[test]
fn a_misplaced_vm_migrates_when_it_may() {
    const BEGINS: &str = "record(a to b) machine -> Converged";
    check(
        &misplaced(),
        &[
            ("as it is", |_| {}, BEGINS),
            ("only just noticed", |w| w.vm["status"] = Value::Null, "record(a) machine -> Pending"),
            ("never", |w| set_policy(w, "never"), "record(a) machine -> Converged"),
            ("manual", |w| set_policy(w, "manual"), "record(a) machine -> MoveNeedsApproval"),
            (
                "manual and approved",
                |w| {
                    set_policy(w, "manual");
                    *w.on_vm(annotation::MIGRATE) = json!("true");
                },
                BEGINS,
            ),
            ("no target", |w| w.select("c"), "record(a) machine -> MoveImpossible"),
            ("not Ready", |w| w.report("NotReady"), "record(a) machine -> MoveImpossible"),
            (
                "provider is behind",
                |w| w.machine["metadata"]["generation"] = json!(2),
                "record(a) machine -> Pending",
            ),
            (
                "just failed",
                |w| report_migration(w, "Failed", NOW),
                "record(a) machine -> MoveFailed",
            ),
            ("failed long ago", |w| report_migration(w, "Failed", LONG_AGO), BEGINS),
        ],
    );
}

#[test]
fn the_machine_says_how_a_migration_ends() {
    const CANCELS: &str = "record(a to b, cancelled) machine -> Converged";
    check(
        &misplaced().applied(),
        &[
            (
                "under way",
                |w| report_migration(w, "Moving", NOW),
                "record(a to b) machine -> Converged",
            ),
            ("arrived", |w| report_migration(w, "Arrived", NOW), "record(b) machine -> Converged"),
            ("failed", |w| report_migration(w, "Failed", NOW), "record(a) machine -> Pending"),
            ("fits again", |w| w.select("a"), CANCELS),
            ("forbidden", |w| set_policy(w, "never"), CANCELS),
            (
                "deleted",
                |w| w.vm["metadata"]["deletionTimestamp"] = json!(NOW),
                "record(a to b, cancelled) machine -> Deleting",
            ),
            (
                "deleted while another cluster holds it",
                |w| {
                    w.vm["metadata"]["deletionTimestamp"] = json!(NOW);
                    w.report("HeldByAnotherCluster");
                },
                "DESTROY record(a to b, passed on) delete -> Deleting",
            ),
            (
                "restored from the middle of a migration that has ended",
                |w| {
                    let backup = w.vm.clone();
                    report_migration(w, "Arrived", NOW);
                    *w = World { vm: backup, ..w.clone().applied() };
                },
                "record(b) machine -> Converged",
            ),
        ],
    );
}

#[test]
fn an_approval_is_spent_when_the_migration_begins_and_a_target_when_it_ends() {
    let mut world = World::running();
    *world.on_vm(annotation::MIGRATE) = json!("true");
    *world.on_vm(annotation::MIGRATE_TO) = json!("b");
    let mut world = world.applied();
    let record = world.observe().record;
    assert!(record.is_migrating());
    assert_eq!(record.migration_approval, None);
    assert_eq!(record.migration_target.as_deref(), Some("b"));

    report_migration(&mut world, "Failed", NOW);
    assert_eq!(world.applied().observe().record.migration_target, None);
}

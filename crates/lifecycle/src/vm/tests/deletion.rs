use super::release::{Owner, Release};
use super::*;

fn deleted(mut world: World) -> World {
    world.vm["metadata"]["deletionTimestamp"] = json!(NOW);
    world
}

#[test]
fn a_deletion_destroys_only_if_it_is_meant_for_the_vm() {
    const RETAINS: &str = "RETAIN record(a, passed on) delete -> Deleting";
    const ORPHANS: &str = "unfinalize -> Released";
    check(
        &deleted(World::running()),
        &[
            ("as it is", |_| {}, "DESTROY record(a, passed on) delete -> Deleting"),
            ("Retain", |w| w.vm["spec"]["deletionPolicy"] = json!("Retain"), RETAINS),
            ("protected", |w| w.vm["spec"]["deletionProtection"] = json!(true), RETAINS),
            (
                "adopted",
                |w| w.vm["spec"]["adopt"] = json!({"providerName": "a", "id": "1"}),
                RETAINS,
            ),
            ("paused", |w| w.vm["spec"]["paused"] = json!(true), "annotate -> Paused"),
            ("uninstall", |w| w.is_uninstalling = true, ORPHANS),
            ("clusterctl move", |w| *w.on_vm(annotation::DELETE_FOR_MOVE) = json!(""), ORPHANS),
            (
                "orphaning",
                |w| w.vm["metadata"]["finalizers"] = json!([finalizer::VIRTUAL_MACHINE, "orphan"]),
                ORPHANS,
            ),
            ("orphaned", |w| w.machine["metadata"]["ownerReferences"] = json!([]), ORPHANS),
            (
                "never ran",
                |w| *w.on_machine(annotation::NEVER_RAN) = json!(NOW),
                "annotate -> Outdated",
            ),
            (
                "just claimed",
                |w| *w.on_vm(annotation::CLAIM_ID) = json!("id"),
                "annotate -> Outdated",
            ),
            (
                "damaged record",
                |w| *w.on_vm(annotation::PLACEMENT) = json!("{}"),
                "-> RecordInvalid",
            ),
            (
                "foreign machine",
                |w| w.machine["metadata"] = json!({"namespace": "team", "name": "db"}),
                "-> VMNameConflict",
            ),
        ],
    );
}

#[test]
fn a_missing_machine_ends_a_deletion_only_if_it_had_been_authorized() {
    const FINISHES: &str = "free-addresses unfinalize -> Released";
    let world = World { machine: Value::Null, ..deleted(World::running()) };
    assert_eq!(world.decide().1, [Query::Uninstalling, Query::Machine]);
    check(
        &world,
        &[
            ("lost", |_| {}, "recreate record(a, passed on) delete -> Deleting"),
            (
                "lost, and deleted unseen",
                |w| w.saw_deletion = false,
                "left-behind unfinalize -> Released",
            ),
            ("passed on", |w| *w.on_vm(annotation::DESTROY) = json!("id"), FINISHES),
            ("namespace is going", |w| w.is_namespace_terminating = true, FINISHES),
            ("never created", |w| w.vm = deleted(World::placed()).vm, FINISHES),
            (
                "retained",
                |w| {
                    *w.on_vm(annotation::DESTROY) = json!("id");
                    w.vm["spec"]["deletionPolicy"] = json!("Retain");
                },
                "keep-addresses unfinalize -> Released",
            ),
        ],
    );
}

#[test]
fn only_a_vm_without_data_is_rescheduled() {
    const LEAVES: &str = "DESTROY record(a, refused) -> Scheduling";
    const STAYS: &str = "record(a) machine -> Converged";
    fn refuse_first_start(world: &mut World, at: &str) {
        world.machine["spec"]["providerID"] = json!("1");
        *world.on_machine(annotation::NEVER_RAN) = json!(at);
    }
    let mut world = World::placed();
    world.report("OutOfCapacity");
    check(
        &world,
        &[
            ("not created", |_| {}, LEAVES),
            ("first start just refused", |w| refuse_first_start(w, NOW), LEAVES),
            ("first start refused long ago", |w| refuse_first_start(w, LONG_AGO), STAYS),
            ("created", |w| w.machine["spec"]["providerID"] = json!("1"), STAYS),
            ("created, says the record", |w| *w.on_vm(annotation::PROVIDER_ID) = json!("1"), STAYS),
            (
                "created, says the status",
                |w| w.machine["status"]["initialization"] = json!({}),
                STAYS,
            ),
            ("has a volume", |w| w.vm["spec"]["volumes"] = json!([{"name": "v"}]), STAYS),
            ("fits nowhere else", |w| w.select("a"), STAYS),
            ("another failure", |w| w.report("NotReady"), STAYS),
            ("dead provider", |w| w.report("ProviderNotAlive"), LEAVES),
            (
                "dead provider that had begun",
                |w| {
                    w.report("ProviderNotAlive");
                    *w.on_machine(annotation::INTENT) = json!("a/1");
                },
                STAYS,
            ),
            (
                "crashed after authorizing",
                |w| w.authorize(annotation::DESTROY),
                "record(a, refused) DESTROY delete -> Scheduling",
            ),
        ],
    );

    let record = world.decision().record().unwrap().patch(&world.observe().vm);
    *world.on_vm(annotation::REFUSALS) = record[annotation::REFUSALS].clone();
    world.machine = Value::Null;
    assert_eq!(world.decide().1, [Query::Machine]);
    assert_eq!(world.summary(), "free-addresses record(unplaced) -> Outdated");
    *world.on_vm(annotation::MACHINE_ID) = Value::Null;
    assert_eq!(world.summary(), "record(b) machine -> Converged");
}

#[test]
fn an_earlier_id_replaces_only_a_machine_that_never_ran() {
    let mut world = World::placed();
    *world.on_vm(annotation::MACHINE_ID) = another_id();
    check(
        &world,
        &[
            ("untouched", |_| {}, "delete -> Pending"),
            (
                "half created",
                |w| *w.on_machine(annotation::INTENT) = json!("a/1"),
                "DESTROY delete -> Pending",
            ),
            (
                "created",
                |w| w.machine["spec"]["providerID"] = json!("1"),
                "record(a) machine -> Converged",
            ),
            (
                "created, and retained by an earlier deletion",
                |w| {
                    w.machine["spec"]["providerID"] = json!("1");
                    w.authorize(annotation::RETAIN);
                },
                "RETAIN delete -> Pending",
            ),
        ],
    );
}

#[test]
fn a_deleted_machine_goes_once_its_vm_is_recorded_or_out_of_reach() {
    let world = World::running();
    let release = |owner, is_namespace_deleting| {
        release::decide(&release::Observation {
            machine: world.machine("team", "db").unwrap(),
            has_provider: true,
            race: None,
            is_uninstalling: Some(false),
            owner,
            is_namespace_deleting,
        })
    };
    let exists = |world: &World| Some(Owner::Exists(Box::new(parse(&world.vm))));
    let mut behind = world.clone();
    *behind.on_vm(annotation::PROVIDER_ID) = Value::Null;

    assert_eq!(release(None, None), Err(release::Query::Owner));
    assert_eq!(release(exists(&world), Some(false)), Ok(Release::Now));
    assert_eq!(release(exists(&world), Some(true)), Ok(Release::Wait));
    assert_eq!(release(exists(&behind), None), Ok(Release::Wait));
    assert_eq!(release(exists(&deleted(world.clone())), None), Ok(Release::Wait));
    assert_eq!(release(Some(Owner::Gone), None), Ok(Release::LeaveBehind));
    assert_eq!(release(Some(Owner::Uninstalled), None), Ok(Release::LeaveBehind));
}

#[test]
fn a_machine_on_a_shared_provider_goes_only_for_a_vm_that_will_replace_it() {
    let world = World::running();
    let release = |edit: fn(&mut Value), is_namespace_deleting| {
        let (mut machine, mut vm) = (world.machine("team", "db").unwrap(), world.vm.clone());
        machine.blueprint.settings.provider_ref.namespace = Some("hypervisors".into());
        edit(&mut vm);
        release::decide(&release::Observation {
            machine,
            has_provider: true,
            race: None,
            is_uninstalling: Some(false),
            owner: Some(Owner::Exists(Box::new(parse(&vm)))),
            is_namespace_deleting: Some(is_namespace_deleting),
        })
    };
    let leaving = |vm: &mut Value| {
        vm["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z".into();
        vm["metadata"]["finalizers"] = serde_json::json!(["example.com/hold"]);
    };

    assert_eq!(release(|_| {}, false), Ok(Release::Now));
    assert_eq!(release(|vm| vm["spec"]["paused"] = true.into(), false), Ok(Release::Wait));
    assert_eq!(release(leaving, false), Ok(Release::Wait));
    assert_eq!(release(leaving, true), Ok(Release::Now));
}

#[test]
fn a_pre_delete_hook_runs_only_for_a_vm_that_this_cluster_is_known_to_hold() {
    let mut world = World::running();
    world.vm["spec"]["hooks"] = json!({"preDelete": {"image": "tool"}});
    world.vm["metadata"]["deletionTimestamp"] = json!(NOW);
    assert_eq!(world.summary(), "hook -> HookRunning");
    let mut restored = world.clone();
    restored.machine["status"] = json!({});
    assert_eq!(restored.summary(), "-> HookRunning");
    world.report("HeldByAnotherCluster");
    assert!(world.summary().ends_with("delete -> Deleting") && !world.summary().contains("hook"));
}

#[test]
fn a_refused_job_counts_as_a_failed_one_and_a_withdrawn_retention_still_runs_the_hook() {
    let mut world = World::running();
    world.vm["metadata"]["deletionTimestamp"] = json!(NOW);
    for (policy, reason) in [("Fail", "HookFailed"), ("Ignore", "Deleting")] {
        world.vm["spec"]["hooks"] =
            json!({"preDelete": {"image": "tool", "failurePolicy": policy}});
        let mut seen = world.observe();
        (seen.is_uninstalling, seen.is_machine_live) = (Some(false), true);
        seen.job_refusal = Some("over quota".into());
        assert_eq!(
            decide(&seen, &world).unwrap().outcome.problem().unwrap().reason.as_str(),
            reason
        );
    }
    world.authorize(annotation::RETAIN);
    assert_eq!(world.summary(), "hook -> HookRunning");
}

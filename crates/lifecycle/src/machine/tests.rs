//! Each case gives a machine and a backend, and names what one reconcile does, in order.

use banlieue_api::blueprint::Machine;
use banlieue_api::common::Firmware;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::{Identity, tag};
use banlieue_api::infrastructure::libvirt::LibvirtMachine;
use banlieue_api::names::annotation::{
    DESTROY, HAS_RUN, INTENT, MACHINE_ID, NEVER_RAN, RESTART, RETAIN,
};
use banlieue_api::names::label::OWNED_BY;
use banlieue_api::provider::{Provider, ProviderStatus};
use banlieue_api::record::Recorded;
use banlieue_api::snapshot::{SnapshotRecord, Task};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, from_value, json};

use super::*;
use crate::{
    BackendError, ErrorKind, Hardware, Mark, MarkState, MigrationProgress, ObservedDisk,
    ObservedSnapshot, ObservedVm, PowerAction, RunState,
};

const NOW: &str = "2027-01-01T12:00:00Z";

fn identity() -> Identity {
    Identity::from_seed("team", "db", "seed")
}

/// A running VM that is as [`Case::new`] asks.
pub fn vm_of(identity: Identity) -> ObservedVm {
    let state = MarkState { installation: Some("here".into()), ..MarkState::default() };
    ObservedVm {
        name: "db".into(),
        hardware_uuid: "uuid".into(),
        provider_id: "libvirt://host/uuid".into(),
        failure_domain: "host".into(),
        mark: Mark {
            identity,
            hardware_uuid: "uuid".into(),
            finished: true,
            origin: String::new(),
            mac_addresses: Default::default(),
            state,
        },
        state: RunState::Running,
        was_shut_down_by_guest: false,
        may_have_left: false,
        hardware: Hardware {
            cpus: 1,
            memory_mib: 128,
            firmware: Firmware::Efi,
            disks: vec![ObservedDisk {
                name: "os".into(),
                bytes: Some(2 << 30),
                ..Default::default()
            }],
            ..Hardware::default()
        },
        guest: Default::default(),
        is_unannounced: false,
    }
}

fn merge(target: &mut Value, patch: &Value) {
    let Some(fields) = patch.as_object() else { return target.clone_from(patch) };
    for (key, value) in fields {
        match (value, target.as_object_mut()) {
            (Value::Null, Some(target)) => drop(target.remove(key)),
            _ => merge(&mut target[key], value),
        }
    }
}

struct Case {
    machine: Value,
    vm: Option<ObservedVm>,
    /// What the namespace's other Provider answers.
    peer: Result<Vec<VmAndIntent>, BackendError>,
    was_peer_reached: bool,
    environment: Environment,
    /// Actions whose name begins with this fail so.
    failure: Option<(&'static str, ErrorKind)>,
    has_live_finalizer: bool,
}

impl Case {
    /// A VirtualMachine's machine that has created nothing yet.
    fn new() -> Self {
        let machine = json!({
            "metadata": {
                "namespace": "team", "name": "db", "generation": 1, "labels": {OWNED_BY: "db"},
                "finalizers": [LibvirtMachine::FINALIZER], "annotations": {MACHINE_ID: identity().id},
            },
            "spec": {
                "providerRef": {"name": "host"}, "domainName": "db", "vcpus": 1, "memoryMiB": 128,
                "firmware": "efi", "pool": "p", "bootSource": {"kind": "backingVolume", "volume": "v"},
                "disks": [{"name": "os", "sizeGiB": 2}], "network": [],
            },
        });
        let environment = Environment {
            installation: "here".into(),
            provider_name: "host".into(),
            provider: Some(Provider::new("host", Default::default()).into()),
            connection: Connection::Open,
            ..Environment::default()
        };
        let peer = Ok(Vec::new());
        Self {
            machine,
            vm: None,
            peer,
            was_peer_reached: true,
            environment,
            failure: None,
            has_live_finalizer: true,
        }
    }

    fn running() -> Self {
        let case = Self { vm: Some(vm_of(identity())), ..Self::new() };
        case.annotate(INTENT, "intent").spec(json!({"providerID": "libvirt://host/uuid"}))
    }

    fn patch(mut self, patch: Value) -> Self {
        merge(&mut self.machine, &patch);
        self
    }

    fn spec(self, spec: Value) -> Self {
        self.patch(json!({"spec": spec}))
    }

    fn annotate(self, key: &str, value: &str) -> Self {
        self.patch(json!({"metadata": {"annotations": {key: value}}}))
    }

    fn deleted(self) -> Self {
        self.patch(json!({"metadata": {"deletionTimestamp": NOW}}))
    }

    fn authorized(self) -> Self {
        self.deleted().annotate(DESTROY, &identity().id)
    }

    fn vm(mut self, change: impl FnOnce(&mut ObservedVm)) -> Self {
        change(self.vm.as_mut().unwrap());
        self
    }

    fn off(self) -> Self {
        self.vm(|vm| vm.state = RunState::Off)
    }

    fn foreign(self) -> Self {
        self.vm(|vm| vm.mark.state.installation = Some("there".into()))
    }

    fn vanished(self) -> Self {
        Self { vm: None, ..self }
    }

    fn peer(self, peer: Result<Vec<VmAndIntent>, BackendError>) -> Self {
        Self { peer, ..self }
    }

    fn failing(self, action: &'static str, kind: ErrorKind) -> Self {
        Self { failure: Some((action, kind)), ..self }
    }

    fn migrating(self) -> Self {
        let target = json!({"id": "1", "providerRef": {"name": "host"}, "failureDomain": "other"});
        self.spec(json!({"moveTo": target}))
    }

    /// With a snapshot `s`, which is on the backend if it is taken.
    fn snapshot(mut self, is_taken: bool) -> Self {
        let task = Task {
            id: Identity::from_seed("team", "s", "seed").id,
            machine_id: identity().id,
            backend_name: "taken".into(),
            failure: None,
        };
        let taken_at = from_value(json!(NOW)).unwrap();
        let status = is_taken.then_some(SnapshotRecord { task, taken_at, consistency: None });
        let snapshot = json!({
            "metadata": {"namespace": "team", "name": "s"},
            "spec": {"virtualMachineRef": {"name": "db"}}, "status": status,
        });
        self.environment.snapshots.push(from_value(snapshot).map(std::sync::Arc::new).unwrap());
        self
    }

    fn restore(mut self) -> Self {
        let restore = json!({
            "metadata": {"namespace": "team", "name": "r"},
            "spec": {"virtualMachineRef": {"name": "db"}, "snapshotRef": {"name": "s"}},
        });
        self.environment.restores.push(from_value(restore).map(std::sync::Arc::new).unwrap());
        self.snapshot(true)
    }

    /// The records that are written, the actions, and how the reconcile ends.
    fn run(mut self) -> String {
        let machine = |json: &Value| from_value::<LibvirtMachine>(json.clone()).unwrap();
        let environment = std::mem::take(&mut self.environment);
        let mut state =
            State::new(&machine(&self.machine), identity(), environment, Memory::default());
        let clock = Clock { now: NOW.parse().unwrap(), ..Clock::default() };
        let mut trace = Vec::new();
        for _ in 0..200 {
            let Decision { writes, step } = decide(&mut state, clock);
            for write in writes {
                match write {
                    Write::Record(record) => {
                        let patch = record.patch_from(&state.record);
                        let parts = [&patch["metadata"]["annotations"], &patch["spec"]];
                        let keys = parts.into_iter().filter_map(Value::as_object).flatten();
                        let keys = keys.map(|(key, _)| key.trim_start_matches("banlieue.io/"));
                        trace.push(format!("record({})", Vec::from_iter(keys).join(",")));
                        merge(&mut self.machine, &patch);
                        state.stored(&machine(&self.machine));
                    }
                    Write::RemoveFinalizer => trace.push("remove-finalizer".into()),
                    Write::Snapshot(_, write) => {
                        trace.extend(store(&mut state.snapshots[0], write))
                    }
                    Write::Restore(_, write) => trace.extend(store(&mut state.restores[0], write)),
                    _ => {}
                }
            }
            match step {
                Step::Decide => {}
                Step::Read(read) => self.read(&mut state, read),
                Step::Act(action) => {
                    let name = format!("{action:?}");
                    let is_short = matches!(action, Action::Power(_) | Action::Edit(_));
                    let short = name.split([' ', '(']).next().unwrap();
                    trace.push(if is_short { name.clone() } else { short.into() });
                    let result = match self.failure.filter(|(it, _)| name.starts_with(it)) {
                        Some((_, kind)) => Err(BackendError::new(kind, "refused")),
                        None => Ok(()),
                    };
                    if result.is_ok() {
                        self.act(&mut state, &action);
                    }
                    state.acted(action, result);
                }
                Step::Finish(outcome) => {
                    trace.push(match outcome {
                        Outcome::Waiting(Problem { reason, .. })
                        | Outcome::Polling(Problem { reason, .. }, _)
                        | Outcome::Failed(Problem { reason, .. }) => Reason::as_str(reason).into(),
                        other => format!("{other:?}"),
                    });
                    return trace.join(" ");
                }
            }
        }
        panic!("it never ends: {trace:?}")
    }

    fn read(&self, state: &mut State, read: Read) {
        let facts = &mut state.facts;
        match read {
            Read::Vm => drop(state.observed(&Vec::from_iter(&self.vm), None)),
            Read::Slot { .. } => facts.has_slot = Some(true),
            Read::GuestData => facts.has_guest_data = Some(()),
            Read::NewIntent => facts.new_intent = Some(Ok("intent".into())),
            Read::CurrentIntent => facts.current_intent = Some(Ok(Some("intent".into()))),
            Read::OtherProviders => {
                let mut peer = Provider::new("peer", Default::default());
                let failure_domains = vec![Default::default(); usize::from(self.was_peer_reached)];
                peer.status = Some(ProviderStatus { failure_domains, ..ProviderStatus::default() });
                facts.other_providers = Some(vec![peer]);
            }
            Read::VmOn { provider } => drop(facts.vms_on.insert(provider, self.peer.clone())),
            Read::Snapshots => {
                let taken = state.snapshots.iter().filter_map(Recorded::record);
                let listed = taken.map(|it| ObservedSnapshot::whole(it.task.backend_name));
                facts.snapshots = Some(Ok(listed.collect()));
            }
            Read::SnapshotObstacle => facts.snapshot_obstacle = Some(Ok(None)),
            Read::Leftovers => facts.leftovers = Some(Ok(Vec::new())),
            Read::HasFinalizer => facts.has_finalizer = Some(self.has_live_finalizer),
            other => panic!("no case needs {other:?}"),
        }
    }

    fn act(&mut self, state: &mut State, action: &Action) {
        match (action, &mut self.vm) {
            (Action::Create, vm) => {
                *vm = Some(ObservedVm { state: RunState::Off, ..vm_of(identity()) });
            }
            (Action::Destroy | Action::RemoveMark, vm) => *vm = None,
            (Action::Power(PowerAction::Run), Some(vm)) => vm.state = RunState::Running,
            (Action::Power(_) | Action::Revert { .. }, Some(vm)) => vm.state = RunState::Off,
            (Action::Edit(crate::Edit::Processor), Some(vm)) => vm.hardware.cpus = 2,
            (Action::WriteMark(mark), Some(vm)) => vm.mark.state = mark.clone(),
            (Action::Migrate(_), _) => state.facts.migration = Some(MigrationProgress::Arrived),
            _ => {}
        }
    }
}

/// Only a write that proves the object's version shows in the trace.
fn store<K: Recorded>(object: &mut K, write: ObjectWrite<K::Record>) -> Option<String> {
    let (record, trace) = match write {
        ObjectWrite::Record(record) => (record, Some("record-task".into())),
        ObjectWrite::Update(record) | ObjectWrite::Complete(record) => (record, None),
        _ => return None,
    };
    object.set_report(banlieue_api::record::RecordStatus { record, ..Default::default() });
    trace
}

#[track_caller]
fn check<const N: usize>(cases: [(Case, &str); N]) {
    for (index, (case, expected)) in cases.into_iter().enumerate() {
        assert_eq!(case.run(), expected, "case {index}");
    }
}

fn seconds_ago(seconds: i64) -> String {
    let now: Timestamp = NOW.parse().unwrap();
    Timestamp::from_second(now.as_second() - seconds).unwrap().to_string()
}

fn found_on(intent: &str) -> Result<Vec<VmAndIntent>, BackendError> {
    Ok(vec![(vm_of(identity()), Some(intent.into()))])
}

fn outage() -> BackendError {
    BackendError::new(ErrorKind::Unreachable, "no answer")
}

#[test]
fn a_vm_is_created_once_and_each_step_is_recorded_first() {
    let created = || Case::running().off().spec(json!({"providerID": null}));
    check([
        (Case::new(), "record(intent) Create record(providerID) Power(Run) Ready"),
        (created().vanished(), "record() Create record(providerID) Power(Run) Ready"),
        (created(), "record(providerID) Power(Run) Ready"),
        (created().vm(|vm| vm.mark.identity.id = "earlier".into()), "IdentityConflict"),
        (
            created().vm(|vm| (vm.mark.finished, vm.state) = (false, RunState::Running)),
            "BackendBusy",
        ),
        (Case::running(), "Ready"),
    ]);
}

#[test]
fn a_vm_that_has_vanished_is_searched_for_and_never_created_again() {
    let vanished = || Case::running().vanished();
    check([
        (vanished(), "BackendMissing"),
        (vanished().peer(found_on("another host")), "Pending"),
        (vanished().peer(Err(outage())), "ConnectFailed"),
    ]);
}

#[test]
fn only_a_vm_that_never_ran_is_offered_for_another_place() {
    let offered = |age| Case::running().off().annotate(NEVER_RAN, &seconds_ago(age));
    check([
        (
            Case::new().failing("Power", ErrorKind::OutOfCapacity),
            "record(intent) Create record(providerID) Power(Run) record(never-ran) OutOfCapacity",
        ),
        (
            Case::running().off().failing("Power", ErrorKind::OutOfCapacity),
            "Power(Run) OutOfCapacity",
        ),
        (offered(5), "OutOfCapacity"),
        (offered(25), "record(never-ran) Power(Run) Ready"),
    ]);
}

#[test]
fn only_an_authorized_deletion_of_our_own_vm_destroys_it() {
    let authorized = || Case::running().authorized();
    let offered = |age| authorized().annotate(NEVER_RAN, &seconds_ago(age));
    let left_behind = || authorized().off().vm(|vm| vm.may_have_left = true);
    check([
        (authorized(), "Destroy remove-finalizer Silent"),
        (authorized().failing("Destroy", ErrorKind::Busy), "Destroy BackendBusy"),
        (Case::running().deleted(), "Silent"),
        (Case::running().deleted().annotate(DESTROY, "another id"), "Silent"),
        (Case::running().annotate(DESTROY, &identity().id), "Silent"),
        (Case { has_live_finalizer: false, ..authorized() }, "Silent"),
        (authorized().annotate(RETAIN, &identity().id), "RemoveMark remove-finalizer Silent"),
        (authorized().foreign(), "remove-finalizer Silent"),
        (authorized().migrating(), "Migrate Ready"),
        (authorized().vanished(), "remove-finalizer Silent"),
        (authorized().vanished().peer(Err(outage())), "ConnectFailed"),
        (left_behind(), "Destroy remove-finalizer Silent"),
        (left_behind().peer(found_on("another host")), "DuplicateMark"),
        (left_behind().peer(found_on("intent")), "Destroy remove-finalizer Silent"),
        (left_behind().peer(Err(outage())), "ConnectFailed"),
        (
            Case { was_peer_reached: false, ..left_behind().peer(Err(outage())) },
            "Destroy remove-finalizer Silent",
        ),
        (offered(5).off(), "Destroy remove-finalizer Silent"),
        (offered(5), "RemoveMark remove-finalizer Silent"),
        (offered(301).off(), "RemoveMark remove-finalizer Silent"),
        (Case::new().deleted(), "remove-finalizer Silent"),
    ]);
}

#[test]
fn nothing_is_done_to_a_vm_before_this_cluster_holds_it() {
    check([
        (Case::running().off().foreign(), "HeldByAnotherCluster"),
        (Case::running().foreign().restore(), "HeldByAnotherCluster"),
        (
            Case::running().off().vm(|vm| vm.mark.state.installation = None),
            "WriteMark Power(Run) Ready",
        ),
    ]);
}

#[test]
fn a_restart_is_recorded_while_the_vm_is_off() {
    let stays = || Case::running().spec(json!({"onGuestShutdown": "Stay"}));
    let resized = || Case::running().spec(json!({"vcpus": 2}));
    check([
        (
            Case::running().annotate(RESTART, "1"),
            "Power(Shutdown) record(restarted) Power(Run) Ready",
        ),
        (stays(), "record(has-run) Ready"),
        (stays().off().annotate(HAS_RUN, "true"), "Stopped"),
        (resized(), "Ready"),
        (
            resized().spec(json!({"updatePolicy": {"restart": "Automatic"}})),
            "Power(Shutdown) record(restarted-for) Edit(Processor) Power(Run) record(restarted-for) Ready",
        ),
    ]);
}

#[test]
fn an_edit_that_fails_does_not_keep_the_vm_off() {
    let resized = || Case::running().off().spec(json!({"vcpus": 2}));
    let grown = || Case::running().spec(json!({"disks": [{"name": "os", "sizeGiB": 3}]}));
    check([
        (resized().failing("Edit", ErrorKind::Invalid), "Edit(Processor) Power(Run) Ready"),
        (resized().failing("Edit", ErrorKind::OutcomeUnknown), "Edit(Processor) ConnectFailed"),
        // This backend accepts the edit and does not apply it, so it is tried only once.
        (grown(), r#"Edit(GrowDisk("os")) Ready"#),
        (grown().snapshot(true), "Ready"),
    ]);
}

#[test]
fn snapshots_and_restores_are_recorded_first_and_run_once() {
    let restored = "record-task Revert WriteMark Power(Run) Ready";
    check([
        (Case::running().snapshot(false), "record-task TakeSnapshot record-task Ready"),
        (Case::running().snapshot(true), "Ready"),
        (Case::running().restore(), restored),
        (Case::running().restore().vm(|vm| vm.mark.state.restores = vec![tag("r")]), "Ready"),
        (
            Case::running().off().restore().failing("Revert", ErrorKind::Invalid),
            "record-task Revert Restoring",
        ),
    ]);
}

#[test]
fn a_migration_comes_before_all_else_unless_it_needs_a_restart() {
    let bound = |vm: &mut ObservedVm| vm.hardware.bound_to_host = Some("a GPU".into());
    check([
        (Case::running().off().migrating(), "Migrate Ready"),
        (Case::running().migrating().vm(bound), "Ready"),
        (Case::running().off().migrating().vm(bound), "Migrate Ready"),
    ]);
}

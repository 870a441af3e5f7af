//! All that a decision is made from.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow::Continue;
use std::sync::Arc;
use std::time::Duration;

use banlieue_api::blueprint::Machine;
use banlieue_api::change::PendingChange;
use banlieue_api::cold_migration::MigrationReport;
use banlieue_api::common::Labels;
use banlieue_api::condition::Problem;
use banlieue_api::identity::Identity;
use banlieue_api::infrastructure::machine::{FoundOn, MachineStatus};
use banlieue_api::moving::MoveReport;
use banlieue_api::provider::{Leftover, Provider};
use banlieue_api::snapshot::{Consistency, VirtualMachineRestore, VirtualMachineSnapshot};
use banlieue_api::volume::{VMVolume, VolumeRecord};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use super::consolidate::Pace;
use super::decision::{Action, Answer, DONE, Flow, Step, Write, or_fail, stop};
use super::edit::EditBackoff;
use super::lookup::Lookup;
use super::phase::{self, Rule};
use super::power::PowerAttempts;
use super::volumes::Volumes;
use super::{Record, Spec, snapshot};
use crate::custody::Custody;
use crate::{
    Edit, MarkedVolume, MigrationProgress, ObservedSnapshot, ObservedVm, RunState,
    SnapshotObstacle, VmOwner,
};

/// One reconcile of one machine.
pub struct State {
    pub spec: Spec,
    pub record: Record,
    /// As it is stored.
    pub status: MachineStatus,
    pub environment: Environment,
    pub memory: Memory,
    pub facts: Facts,
    /// The VM's own, the oldest first, as they were last read or written.
    pub snapshots: Vec<VirtualMachineSnapshot>,
    pub restores: Vec<VirtualMachineRestore>,
    pub volumes: Volumes,
    pub(super) lookup: Lookup,
    pub(super) findings: Findings,
    pub(super) cursor: Cursor,
    pub(super) clock: Clock,
}

/// The provider's view of the cluster and of its backend, which costs no request.
#[derive(Default)]
pub struct Environment {
    /// The id of this cluster.
    pub installation: String,
    pub provider_namespace: String,
    pub provider_name: String,
    pub provider: Option<Arc<Provider>>,
    pub connection: Connection,
    /// These three are the backend's constants.
    pub default_in_flight: u32,
    pub sweeps_unfinished: bool,
    pub announces_everything: bool,
    /// Whether the backend has the capability.
    pub can_fail_over: bool,
    /// All that are in the machine's namespace.
    pub snapshots: Vec<Arc<VirtualMachineSnapshot>>,
    pub restores: Vec<Arc<VirtualMachineRestore>>,
    pub volumes: Vec<Arc<VMVolume>>,
    /// New for each reconcile. The ids that it issues are derived from this.
    pub random: String,
}

#[derive(Default)]
pub enum Connection {
    /// The Provider has not been reconciled yet.
    #[default]
    Opening,
    Open,
    Failed(Problem),
}

#[derive(Clone, Copy, Default)]
pub struct Clock {
    pub now: Timestamp,
    /// Time-outs are measured by this, so that setting the clock cannot cut one short.
    pub uptime: Duration,
}

/// What the provider remembers of a machine between reconciles. Losing it in a restart only makes
/// the provider wait longer, or try again sooner.
#[derive(Clone, Default)]
pub struct Memory {
    pub(super) power: PowerAttempts,
    pub(super) edits: EditBackoff,
    /// When the other Providers were last searched in vain for the VM.
    pub(super) searched_at: Option<Duration>,
    pub(super) consolidation: Option<Pace>,
}

/// The answers to reads. They are all forgotten when the VM is observed again.
#[derive(Default)]
pub struct Facts {
    /// Whether the VM could be observed. [`State::observed`] takes what was seen.
    pub observation: Option<Answer>,
    /// Whether the machine is among the few that may change the backend at once.
    pub has_slot: Option<bool>,
    /// The executor keeps the guest data itself, since it may be secret.
    pub has_guest_data: Option<()>,
    /// What a new VM would claim on the backend.
    pub new_intent: Option<Answer<String>>,
    /// The intent that fits where the VM is now, if the backend has one to give.
    pub current_intent: Option<Answer<Option<String>>>,
    /// Whose the VM to adopt is.
    pub owner: Option<Answer<VmOwner>>,
    /// The other Providers in this one's namespace that could have the VM.
    pub other_providers: Option<Vec<Provider>>,
    /// The VMs with this machine's name on another Provider, by that Provider's name. Each comes
    /// with the intent that fits it, which identifies its host.
    pub vms_on: BTreeMap<String, Answer<Vec<VmAndIntent>>>,
    /// All of the VM's, whoever took them.
    pub snapshots: Option<Answer<Vec<ObservedSnapshot>>>,
    pub snapshot_obstacle: Option<Answer<Option<SnapshotObstacle>>>,
    pub readable_disks: Option<Answer<crate::ReadableDisks>>,
    /// Those of the namespaces that the Provider serves, read afresh.
    pub marked_volumes: Option<Answer<Vec<MarkedVolume>>>,
    /// By volume name, as the backend last listed the marks.
    pub volume_custody: BTreeMap<String, Answer<Custody>>,
    /// Where a new volume will be, by its name.
    pub new_volume_refs: BTreeMap<String, Answer<String>>,
    pub machines_exist: BTreeMap<String, bool>,
    /// The files that deleting the machine would leave.
    pub leftovers: Option<Answer<Vec<Leftover>>>,
    /// An error if the VM could not be destroyed even without its volumes.
    pub can_destroy: Option<Answer>,
    /// These four come from the API server itself, and not from a cache.
    pub has_finalizer: Option<bool>,
    pub machines_uninstalling: Option<bool>,
    pub snapshots_uninstalling: Option<bool>,
    pub namespace_deleting: Option<bool>,
    /// What [`Action::TakeSnapshot`] gave.
    pub consistency: Option<Consistency>,
    /// What [`Action::Migrate`] gave, and after an arrival on another Provider the intent there.
    pub migration: Option<MigrationProgress>,
    pub intent_on_target: Option<String>,
}

pub type VmAndIntent = (ObservedVm, Option<String>);

/// What the rules have worked out, for later rules and for the status.
#[derive(Default)]
pub(super) struct Findings {
    pub observations: usize,
    /// Whether this reconcile began the VM's creation or adoption.
    pub is_new: bool,
    /// Whether this reconcile has destroyed the VM or removed its mark.
    pub has_removed_vm: bool,
    pub is_foreign: bool,
    /// `None` until an adopted VM has been compared with its spec.
    pub baseline: Option<Labels>,
    pub last_migration: Option<MoveReport>,
    pub copy: Option<MigrationReport>,
    pub earlier_id: Option<String>,
    pub found_on: Option<FoundOn>,
    pub unclaimed_snapshots: Vec<String>,
    /// Whether the VM may have snapshots that this cluster has no object for.
    pub may_have_unclaimed_snapshots: bool,
    /// The name of a snapshot that can be taken now.
    pub due_snapshot: Option<String>,
    /// The name of one that needs the VM off.
    pub snapshot_needing_stop: Option<String>,
    pub user_data_obstacle: Option<String>,
    /// The drift that has had its Event.
    pub announced_drift: Vec<PendingChange>,
    /// The edits to make now, each with the note for its Event.
    pub due_edits: Vec<(Edit, String)>,
    /// The edits that the backend has accepted, and that have not been checked yet.
    pub accepted_edits: Vec<Edit>,
    /// When to reconcile again, even if the VM is as it should be.
    pub recheck: Option<Duration>,
}

/// How far the reconcile has come.
pub(super) struct Cursor {
    /// The rule that is running, and those after it.
    pub rules: &'static [Rule],
    /// The actions that the running rule has asked for, with their results.
    pub results: Vec<(Action, Answer)>,
    /// The names of the objects that it has finished with.
    pub handled: BTreeSet<String>,
}

impl Cursor {
    pub fn at(rules: &'static [Rule]) -> Self {
        Self { rules, results: Vec::new(), handled: BTreeSet::new() }
    }
}

impl Environment {
    pub(super) fn has_disk_of(&self, record: &VolumeRecord) -> bool {
        record.provider_key() == (&self.provider_namespace, &self.provider_name)
    }
}

impl Memory {
    pub fn is_empty(&self) -> bool {
        self.power.is_empty()
            && self.edits.is_empty()
            && self.searched_at.is_none()
            && self.consolidation.is_none()
    }
}

impl State {
    pub fn new(
        machine: &impl Machine,
        identity: Identity,
        environment: Environment,
        memory: Memory,
    ) -> Self {
        let spec = Spec::of(machine, identity);
        let status = machine.report().0;
        let findings = Findings {
            baseline: Some(status.baseline.clone()).filter(|baseline| !baseline.is_empty()),
            last_migration: status.last_move.clone(),
            unclaimed_snapshots: status.unclaimed_snapshots.clone(),
            may_have_unclaimed_snapshots: status.initialization.is_none()
                || !status.unclaimed_snapshots.is_empty(),
            announced_drift: status.pending_changes.clone(),
            ..Findings::default()
        };
        Self {
            record: Record::of(machine, &spec.identity),
            snapshots: snapshot::own_tasks(&spec, &environment.snapshots),
            restores: snapshot::own_tasks(&spec, &environment.restores),
            cursor: Cursor::at(if spec.is_deleting { phase::START_DELETION } else { phase::START }),
            spec,
            status,
            environment,
            memory,
            findings,
            facts: Facts::default(),
            volumes: Volumes::default(),
            lookup: Lookup::Unknown,
            clock: Clock::default(),
        }
    }

    /// Makes this the reconcile that hands the VM over to the cluster that its machine was moved to.
    pub fn start_handover(&mut self) {
        self.cursor = Cursor::at(phase::HAND_OVER);
    }

    /// Takes the machine as the API server has it after a write.
    pub fn stored(&mut self, machine: &impl Machine) {
        self.record = Record::of(machine, &self.spec.identity);
        self.status = machine.report().0;
        self.spec.generation = machine.meta().generation;
        self.forget_outdated_edit_failures();
    }

    pub fn acted(&mut self, action: Action, result: Answer) {
        self.cursor.results.push((action, result));
    }

    /// When to reconcile a machine again that is ready, or that waits for a change.
    pub fn recheck(&self) -> Option<Duration> {
        self.findings.recheck
    }

    pub(super) fn recheck_within(&mut self, delay: Duration) {
        self.findings.recheck = Some(self.findings.recheck.map_or(delay, |old| old.min(delay)));
    }

    pub(super) fn vm(&self) -> Option<&ObservedVm> {
        match &self.lookup {
            Lookup::Found(vm) => Some(vm),
            _ => None,
        }
    }

    pub(super) fn run_state(&self) -> Option<&RunState> {
        self.vm().map(|vm| &vm.state)
    }

    pub(super) fn is_off(&self) -> bool {
        self.run_state() == Some(&RunState::Off)
    }

    /// Whether the VM is in the middle of someone else's operation.
    pub(super) fn is_busy(&self) -> bool {
        matches!(self.run_state(), Some(RunState::Busy(_)))
    }

    /// The time in whole seconds, which is all that the API server keeps.
    pub(super) fn time(&self) -> Time {
        Time(Timestamp::from_second(self.clock.now.as_second()).unwrap_or(self.clock.now))
    }

    /// An id for a snapshot, a restore or a volume. It is the same however often a rule is run.
    pub(super) fn new_identity<K: ResourceExt<DynamicType = ()>>(&self, object: &K) -> Identity {
        let name = object.name_any();
        let seed = format!("{}/{}/{name}", self.environment.random, K::kind(&()));
        Identity::from_seed(&self.spec.identity.namespace, &name, &seed)
    }

    pub(super) fn record_with(&self, change: impl FnOnce(&mut Record)) -> Write {
        let mut record = self.record.clone();
        change(&mut record);
        Write::Record(record)
    }

    /// The result of `action`. The first time, this breaks off to have `writes` made and then the action.
    pub(super) fn attempt(&self, writes: Vec<Write>, action: Action) -> Flow<Answer> {
        match self.cursor.results.iter().find(|(attempted, _)| *attempted == action) {
            Some((_, result)) => Continue(result.clone()),
            None => stop(writes, Step::Act(action)),
        }
    }

    /// As [`State::attempt`], for an action whose failure ends the reconcile.
    pub(super) fn act(&self, writes: Vec<Write>, action: Action) -> Flow<()> {
        or_fail(self.attempt(writes, action)?)
    }

    /// Runs `rule` once for each of these objects, with its writes made before the next one's turn.
    pub(super) fn for_each<K: ResourceExt + Clone>(
        &mut self,
        objects: fn(&Self) -> &Vec<K>,
        rule: fn(&mut Self, &K) -> Flow,
    ) -> Flow {
        let is_unhandled = |object: &&K| !self.cursor.handled.contains(&object.name_any());
        let Some(object) = objects(self).iter().find(is_unhandled).cloned() else { return DONE };
        let writes = rule(self, &object)?;
        self.cursor.handled.insert(object.name_any());
        self.cursor.results.clear();
        stop(writes, Step::Decide)
    }

    /// Drops the remaining rules, and starts over with a new observation. An action that returned
    /// `Ok` was only accepted, so nothing but an observation says what it did.
    pub(super) fn observe_again(&mut self, writes: Vec<Write>) -> Flow {
        self.facts = Facts::default();
        self.cursor = Cursor::at(phase::OBSERVE);
        stop(writes, Step::Decide)
    }
}

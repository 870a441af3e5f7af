//! What a decision can ask of the executor, and the helpers with which rules ask.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Duration;

use banlieue_api::condition::{Conditions, Problem, Reason};
use banlieue_api::identity::Identity;
use banlieue_api::moving::MoveTarget;
use banlieue_api::provider::Leftover;
use banlieue_api::snapshot::{RestoreRecord, SnapshotRecord};
use banlieue_api::volume::VolumeRecord;

use super::Record;
use crate::{BackendError, Edit, MarkState, PowerAction, Volume};

#[derive(Debug, PartialEq)]
pub struct Decision {
    /// These come first, in order. If one fails, the reconcile ends and `step` is not taken.
    pub writes: Vec<Write>,
    pub step: Step,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Decide,
    Read(Read),
    Act(Action),
    Finish(Outcome),
}

/// Something that is read only when a rule needs it. [`super::Facts`] describes each answer.
#[derive(Debug, PartialEq)]
pub enum Read {
    Vm,
    Slot { limit: usize, urgency: Urgency },
    GuestData,
    NewIntent,
    CurrentIntent,
    Owner { id: String },
    OtherProviders,
    VmOn { provider: String },
    Snapshots,
    SnapshotObstacle,
    ReadableDisks,
    MarkedVolumes,
    VolumeCustody(Identity),
    NewVolumeRef(Volume),
    MachineExists { name: String },
    Leftovers,
    CanDestroy,
    HasFinalizer,
    MachinesUninstalling,
    SnapshotsUninstalling,
    NamespaceDeleting,
}

/// A change on the backend.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Create,
    Adopt {
        id: String,
    },
    Power(PowerAction),
    Edit(Edit),
    Migrate(MoveTarget),
    FailOver(MoveTarget, crate::FailoverOrder),
    SaveDefinition,
    WriteMark(MarkState),
    SetAutostart(bool),
    RemoveUserData,
    MarkVolume(Identity, VolumeRecord),
    TakeSnapshot {
        name: String,
        description: String,
    },
    Thaw,
    Revert {
        snapshot: String,
    },
    RemoveSnapshot {
        name: String,
    },
    Consolidate,
    RemoveMark,
    /// Only `delete::destroy` returns this.
    Destroy,
}

/// A write to Kubernetes. Each write to an object fails if that object has changed since it was read.
#[derive(Debug, PartialEq)]
pub enum Write {
    /// It is sent even if nothing differs, which proves that the machine was read at its latest version.
    Record(Record),
    AddFinalizer,
    RemoveFinalizer,
    /// Shows this in the machine's status before a long action begins.
    Status(Problem),
    /// Each of these three has its object's name.
    Snapshot(String, ObjectWrite<SnapshotRecord>),
    Restore(String, ObjectWrite<RestoreRecord>),
    Volume(String, ObjectWrite<VolumeRecord>),
    /// Adds the machine to its Provider's `abandonedVMs`.
    Abandon,
    /// Adds these to the Provider's status, and warns of each.
    Leftovers(Vec<Leftover>),
    Event(&'static str, String),
    Warning(Problem),
    /// A warning that also goes on the machine's owners, which are what users look at.
    Drift(String),
}

/// A write to a snapshot, a restore or a volume.
#[derive(Debug, PartialEq)]
pub enum ObjectWrite<R> {
    /// Writes the record and adds the finalizer. It is sent even if nothing differs.
    Record(R),
    /// The same, but only if something differs.
    Update(R),
    /// Writes the record and removes the finalizer, if something differs.
    Complete(R),
    /// Sets `Ready`, which is true if there is no problem.
    Ready(Option<Problem>),
    Conditions(Conditions),
    RemoveFinalizer,
}

/// How a reconcile ends.
#[derive(Debug, PartialEq)]
pub enum Outcome {
    Ready,
    /// Not ready until something changes, which a watch will announce.
    Waiting(Problem),
    /// Not ready, and to be reconciled again after this long.
    Polling(Problem, Duration),
    /// Not ready, and to be retried with back-off.
    Failed(Problem),
    /// The status is left as it is.
    Silent,
}

/// Where a machine joins the queue for a slot.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Urgency {
    /// For a short action that a VM in use waits for, such as a change of power.
    First,
    InTurn,
}

/// A rule either continues, with the writes that come before the next rule, or breaks off with a decision.
pub(super) type Flow<T = Vec<Write>> = ControlFlow<Decision, T>;
/// What the backend answered.
pub(super) type Answer<T = ()> = Result<T, BackendError>;

/// The rule has nothing more to do.
pub(super) const DONE: Flow = Continue(Vec::new());

pub(super) fn stop<T>(writes: Vec<Write>, step: Step) -> Flow<T> {
    Break(Decision { writes, step })
}

pub(super) fn finish<T>(outcome: Outcome) -> Flow<T> {
    stop(Vec::new(), Step::Finish(outcome))
}

pub(super) fn wait<T>(reason: Reason, message: impl Into<String>) -> Flow<T> {
    finish(Outcome::Waiting(Problem::new(reason, message)))
}

pub(super) fn poll<T>(reason: Reason, message: impl Into<String>, delay: Duration) -> Flow<T> {
    finish(Outcome::Polling(Problem::new(reason, message), delay))
}

pub(super) fn fail<T>(reason: Reason, message: impl Into<String>) -> Flow<T> {
    finish(Outcome::Failed(Problem::new(reason, message)))
}

/// Ends the reconcile if the backend answered with an error.
pub(super) fn or_fail<T>(answer: Answer<T>) -> Flow<T> {
    answer.map_or_else(|error| finish(Outcome::Failed(error.into())), Continue)
}

/// Ends the reconcile on an outage. After any other error it goes on, with `None`.
pub(super) fn unless_outage<T>(answer: Answer<T>) -> Flow<Option<T>> {
    or_fail(crate::best_effort(answer))
}

/// The fact if it has been read, and otherwise the decision to read it.
pub(super) fn need<T: Clone>(fact: Option<&T>, read: Read) -> Flow<T> {
    fact.cloned().map_or_else(|| stop(Vec::new(), Step::Read(read)), Continue)
}

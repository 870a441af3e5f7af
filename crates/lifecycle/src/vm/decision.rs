//! What a decision consists of.

use std::sync::Arc;
use std::time::Duration;

use banlieue_api::availability::Failover;
use banlieue_api::binding::Binding;
use banlieue_api::blueprint::Blueprint;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::names::annotation;
use banlieue_api::volume::{VMVolume, VolumeRecord};
use banlieue_scheduler::Wait;
use kube::api::ObjectMeta;

use super::authorize::Authorization;
use super::cold_migration::report::MigrationWrite;
use super::record::Record;

#[derive(Debug, Default)]
pub struct Decision {
    /// They run in order, and each only if all before it succeeded. Every write to the
    /// VirtualMachine or the machine is version-checked, so a decision that rests on an outdated
    /// copy of the object that it writes ends there.
    pub actions: Vec<Action>,
    /// How things stand if all actions succeed.
    pub outcome: Outcome,
    pub findings: Findings,
    /// Which changes in the scheduler's state should wake the VM.
    pub waits: Vec<Wait>,
    /// When time alone could change the decision.
    pub requeue: Option<Duration>,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Writes the record on the VirtualMachine, unless it is there already.
    WriteRecord(Box<Record>),
    RemoveFinalizer,
    /// Emits the Event `Rescheduling` with this note.
    AnnounceRescheduling(String),
    /// Emits a warning about something that no condition goes on showing.
    Warn(Problem),
    /// Sets one annotation of the VirtualMachine.
    Annotate(&'static str, String),
    /// One that exists already is as good.
    CreateJob(serde_json::Value),

    /// Creates a VirtualMachineSnapshot of `vm`, which this VirtualMachine owns.
    TakeSnapshot {
        name: String,
        vm: String,
    },
    DeleteSnapshot(String),

    WriteMigration(Box<MigrationWrite>),
    /// Creates the VirtualMachineMigration again that the record names.
    CreateMigration {
        name: String,
        target: String,
    },
    /// Writes the record on this version of a VMVolume.
    WriteVolumeRecord(Arc<VMVolume>, Box<VolumeRecord>),
    /// Deletes the machine, and leaves its VM and its mark as they are.
    DropMachine,

    /// Claims an address for each interface that names a pool, and adds them to the record.
    ClaimAddresses(Box<Blueprint>),
    /// Checks that the pools still hold the recorded addresses for the VM.
    CheckAddresses,
    /// Fails until the claims are gone. If the VM `lives_on`, they stay and only lose their owner.
    /// Unless `is_expected`, there is no need to look beyond the cache for them.
    ReleaseAddresses {
        lives_on: bool,
        is_expected: bool,
    },

    /// Writes what [`super::desired_machine`] returns, where it differs.
    ApplyMachine(Option<Failover>),
    /// Creates a machine that is needed only to delete its VM.
    RecreateMachine {
        backend: &'static str,
        meta: Box<ObjectMeta>,
        blueprint: Box<Blueprint>,
    },
    /// Warns that the VM may stay on its Provider with no object, and lists it there.
    ReportLeftBehind,
    /// Removes the machine's owner references, so that it outlives the VirtualMachine.
    DisownMachine,
    /// Sets or removes one annotation of the machine.
    AnnotateMachine(&'static str, Option<String>),
    /// Writes the authorization on the machine, for the VM with this id.
    AuthorizeDeletion(Authorization, String),
    /// Without an authorization, this leaves the VM on its backend.
    DeleteMachine,
}

#[derive(Debug, Default, PartialEq)]
pub enum Outcome {
    /// The machine is as it should be, so its own status tells the rest.
    #[default]
    Converged,
    Blocked(Problem),
    /// The provider has to finish with the machine first. The machine's status may say why it cannot.
    AwaitingProvider(Problem),
    Paused,
    /// The observation is out of date, so there is nothing to report. The VM is tried again soon.
    Outdated,
    /// The VirtualMachine no longer has our finalizer.
    Released,
}

/// What the status should say, beyond what the record and the machine show.
#[derive(Debug, Default)]
pub struct Findings {
    /// Why the VM's failure domain no longer suits it.
    pub misplacement: Option<Problem>,
    /// The parts of the spec that have not taken effect.
    pub not_applied: Vec<Problem>,
    pub migration_blocked: Option<MigrationBlocked>,
    pub addresses: AddressCheck,
    /// Why the machine must not be given the addresses that the spec or a pool names.
    pub address_conflict: Option<Problem>,
    /// The machine of this name is another VM's, so its status must not be shown as this one's.
    pub is_machine_foreign: bool,
}

#[derive(Debug, Default)]
pub enum AddressCheck {
    #[default]
    Skipped,
    Held,
    Lost(Problem),
}

/// Why a VM that should migrate does not.
#[derive(Clone, Debug, PartialEq)]
pub enum MigrationBlocked {
    /// This ends by itself.
    Waiting(&'static str),
    NeedsApproval,
    Impossible(String),
    /// The last attempt failed, and the next is not due yet.
    Failed(String),
}

impl MigrationBlocked {
    pub fn problem(&self) -> Problem {
        match self {
            Self::Waiting(message) => Problem::new(Reason::Pending, *message),
            Self::NeedsApproval => Problem::new(
                Reason::MoveNeedsApproval,
                format!("to let it migrate once, annotate it with {}=true", annotation::MIGRATE),
            ),
            Self::Impossible(message) => Problem::new(Reason::MoveImpossible, message),
            Self::Failed(message) => Problem::new(Reason::MoveFailed, message),
        }
    }
}

impl Findings {
    /// The misplacement, followed by why no migration ends it.
    pub(super) fn explained_misplacement(&self) -> Option<Problem> {
        let mut problem = self.misplacement.clone()?;
        if let Some(blocked) = &self.migration_blocked {
            problem.message = format!("{problem}; {}", blocked.problem());
        }
        Some(problem)
    }
}

impl Decision {
    pub fn new(actions: Vec<Action>, outcome: Outcome) -> Self {
        Self { actions, outcome, ..Self::default() }
    }

    pub(super) fn blocked(problem: Problem) -> Self {
        Self::new(Vec::new(), Outcome::Blocked(problem))
    }

    pub(super) fn and(mut self, action: Option<Action>) -> Self {
        self.actions.extend(action);
        self
    }

    pub(super) fn with_foreign_machine(mut self) -> Self {
        self.findings.is_machine_foreign = true;
        self
    }

    /// The record that the actions write.
    pub fn record(&self) -> Option<&Record> {
        self.actions.iter().find_map(|action| match action {
            Action::WriteRecord(record) => Some(&**record),
            _ => None,
        })
    }

    pub fn binding(&self) -> Option<&Binding> {
        self.record()?.binding.as_ref()
    }
}

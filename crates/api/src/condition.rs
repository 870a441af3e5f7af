//! Conditions, with every type and reason that banlieue reports.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The longest message that a status may hold.
pub const MESSAGE_LIMIT: usize = 4096;

macro_rules! names {
    ($(#[$doc:meta])* $set:ident { $($name:ident),+ $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $set { $($name),+ }

        impl $set {
            pub const ALL: &[$set] = &[$($set::$name),+];

            pub fn as_str(self) -> &'static str {
                match self { $($set::$name => stringify!($name)),+ }
            }
        }
    };
}

names!(
    /// What a condition is about.
    ConditionType {
        Ready, Scheduled, PlacementValid, InfrastructureReady, GuestReady, Synced, RestartRequired, Migrating, Paused,
        ProviderReachable, WorkloadReady, BootstrapDataReady, AddressesHeld, Warm, Capacity, Bound,
        Attached,
        HighlyAvailable,
        Firewalled,
        UserDataRemoved,
        HostsUnique,
    }
);

names!(
    /// Why a condition has its status. `docs/troubleshooting.md` explains each.
    Reason {
        // Any kind.
        Reconciled, Paused, NotPaused, Deleting, KubernetesRefused, RecordInvalid,
        // Resolving a VirtualMachine.
        ClassNotFound, ImageNotFound, ImageClassMismatch, InvalidOverride, AddressMissing,
        UserDataNotFound, UserDataInvalid, SshKeysNotFound, SshKeysInvalid, Unsupported,
        // Placing it.
        Scheduled, Scheduling, NoProviderMatched, NoFailureDomainMatched, ImageNotReady,
        FirmwareUnsupported, TpmUnsupported, AntiAffinityUnsatisfied, ProviderUnschedulable,
        ProviderNotAlive, InsufficientCapacity, TopologySpreadUnsatisfied, PlacementInvalid,
        QuotaExceeded,
        // Running it.
        Pending, Provisioning, PowerChanging, NotApplied, GuestAnnounced, InRescue,
        GuestNotAnnounced, ProviderNotFound, BackendMissing, BackendBusy, BackendRefMissing,
        VMNameConflict, IdentityConflict, DuplicateMark, OutOfCapacity, ProvisionFailed,
        DuplicateAddress, GuestShutDown, Stopped, UserDataNotRead, HeldByAnotherCluster,
        LeftBehind, AlreadyClaimed, CustomizationFailed, OutOfService, HookRunning, HookFailed,
        // Changing, moving and adopting it.
        ChangesPending, Moving, MoveNeedsApproval, MoveNeedsRestart, MoveImpossible, MoveFailed,
        Migrating, MigrationFailed, RolledBack, OnStandby,
        AdoptionRefused,
        // Services.
        ServiceInvalid, AddressNotPublished,
        // Snapshots and restores.
        VirtualMachineNotFound,
        SnapshotNeedsRestart,
        SnapshotUnsupported,
        SnapshotFailed,
        SnapshotMissing,
        WaitingForSnapshot,
        Restoring,
        RestoreFailed,
        // Backups.
        Copying,
        LocationNotFound,
        StoreUnavailable,
        BackupFailed,
        BackupMissing,
        WaitingForBackup,
        // Clones and schedules.
        SourceMismatch, ScheduleInvalid, RunMissed, Suspended,
        // Volumes.
        WaitingForVolume,
        WaitingForVirtualMachine,
        VolumeInUse,
        VolumeOutOfReach,
        Detached,
        // High availability and the firewall.
        LocalStorage,
        AntiAffinityNotEnforced,
        HighAvailabilityOff,
        FirewallOff,
        // Addresses from a pool.
        WaitingForAddress, PoolExhausted, AddressLost, AddressAllocationFailed, IpamNotInstalled,
        // Cluster API.
        NoFailureDomains, WaitingForEndpoint, WaitingForMachine, MachineReferenceMismatch, WaitingForCluster,
        WaitingForBootstrapData, BootstrapDataDelivered, BootstrapSecretInvalid, BootstrapSecretForbidden,
        UnsupportedBootstrapDataFormat,
        // Providers.
        ProviderClassNotFound, ProviderClassInvalid, SecretMissing, SecretInvalid, ConnectFailed, Unauthorized,
        CapabilitiesIncomplete, DuplicateHost,
        // Images.
        NoProviders, NotReady, VolumeNotFound, TemplateNotFound, Importing, ImportFailed, BuildPending,
        // Builds.
        Building, BuildFailed, KairosNotInstalled, CloudConfigInvalid, TrustedBootKeysMissing,
        // Pools and claims.
        Warm, Filling, MembersFailing, MaxReplicasReached, AddressRangeExhausted, AddressRangeInvalid,
        Bound, NoMemberAvailable, PoolNotFound, NoPoolMatches, Expired, Released, MemberLost,
    }
);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Status {
    True,
    False,
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// What the condition is about.
    #[serde(rename = "type")]
    pub kind: String,
    /// Whether it holds.
    pub status: Status,
    /// The cause, as one word for programs.
    pub reason: String,
    /// The cause and the remedy, for people.
    #[schemars(length(max = MESSAGE_LIMIT))]
    pub message: String,
    /// When `status` last changed.
    pub last_transition_time: Time,
    /// The `metadata.generation` that was judged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
}

/// Why something is not so: what a false condition says.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub reason: Reason,
    pub message: String,
}

impl Problem {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = crate::schema::keyed_by(&["type"]))]
pub struct Conditions(Vec<Condition>);

impl Conditions {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Condition> {
        self.0.iter()
    }

    pub fn get(&self, kind: ConditionType) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.kind == kind.as_str())
    }

    pub fn is(&self, kind: ConditionType, status: Status) -> bool {
        self.get(kind).is_some_and(|condition| condition.status == status)
    }

    pub fn remove(&mut self, kind: ConditionType) {
        self.0.retain(|condition| condition.kind != kind.as_str());
    }

    /// Sets a condition. Its transition time moves only when its status does.
    pub fn set(&mut self, kind: ConditionType, status: Status, reason: &str, message: &str) {
        let kept = self.get(kind).filter(|old| old.status == status);
        let condition = Condition {
            kind: kind.as_str().into(),
            status,
            reason: reason.into(),
            message: clip(message, MESSAGE_LIMIT).into(),
            last_transition_time: kept.map_or_else(now, |old| old.last_transition_time.clone()),
            observed_generation: None,
        };
        match self.0.iter_mut().find(|old| old.kind == condition.kind) {
            Some(old) => *old = condition,
            None => self.0.push(condition),
        }
    }

    pub fn set_true(&mut self, kind: ConditionType, reason: Reason, message: &str) {
        self.set(kind, Status::True, reason.as_str(), message);
    }

    pub fn set_false(&mut self, kind: ConditionType, problem: &Problem) {
        self.set(kind, Status::False, problem.reason.as_str(), &problem.message);
    }

    /// True with `Reconciled` unless there is a problem.
    pub fn set_from(&mut self, kind: ConditionType, problem: Option<&Problem>) {
        match problem {
            Some(problem) => self.set_false(kind, problem),
            None => self.set_true(kind, Reason::Reconciled, ""),
        }
    }

    /// Copies another object's condition under the type `kind`, or drops ours if it has none.
    pub fn mirror(&mut self, kind: ConditionType, source: Option<&Condition>) {
        match source {
            Some(source) => self.set(kind, source.status, &source.reason, &source.message),
            None => self.remove(kind),
        }
    }

    /// `Paused` is true with this message, or absent.
    pub fn set_paused(&mut self, message: Option<&str>) {
        match message {
            Some(message) => self.set_true(ConditionType::Paused, Reason::Paused, message),
            None => self.remove(ConditionType::Paused),
        }
    }

    /// Cluster API wants `Paused` to be there either way.
    pub fn state_paused(&mut self, message: Option<&str>) {
        match message {
            Some(_) => self.set_paused(message),
            None => self.set_false(ConditionType::Paused, &Problem::new(Reason::NotPaused, "")),
        }
    }

    /// For a writer that shares the list, and applies only its own part.
    pub fn only(&self, kind: ConditionType) -> Self {
        Self(self.get(kind).cloned().into_iter().collect())
    }

    pub fn stamp(&mut self, generation: Option<i64>) {
        self.0.iter_mut().for_each(|condition| condition.observed_generation = generation);
    }
}

/// The time in whole seconds, which is all that the API server keeps.
pub fn now() -> Time {
    let now = crate::env::now();
    Time(Timestamp::from_second(now.as_second()).unwrap_or(now))
}

/// At most the first `limit` bytes of `text`.
pub fn clip(text: &str, limit: usize) -> &str {
    &text[..text.floor_char_boundary(limit)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let long_ago = Time(Timestamp::UNIX_EPOCH);
        let mut conditions = Conditions::default();
        conditions.set_false(ConditionType::Ready, &Problem::new(Reason::Pending, "a"));
        conditions.0[0].last_transition_time = long_ago.clone();

        conditions.set_false(ConditionType::Ready, &Problem::new(Reason::Provisioning, "b"));
        assert_eq!(conditions.0[0].last_transition_time, long_ago);
        conditions.set_from(ConditionType::Ready, None);
        assert_ne!(conditions.0[0].last_transition_time, long_ago);
        assert_eq!(conditions.0.len(), 1);
    }

    #[test]
    fn the_manual_explains_every_condition_and_reason() {
        let manual = include_str!("../../../docs/troubleshooting.md");
        let names = Reason::ALL
            .iter()
            .map(|reason| reason.as_str())
            .chain(ConditionType::ALL.iter().map(|kind| kind.as_str()));
        assert_eq!(
            names.filter(|name| !manual.contains(&format!("`{name}`"))).collect::<Vec<_>>(),
            [""; 0]
        );
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        let mut conditions = Conditions::default();
        conditions.set_true(ConditionType::Ready, Reason::Reconciled, &"€".repeat(2000));
        assert_eq!(conditions.0[0].message, "€".repeat(MESSAGE_LIMIT / 3));
    }
}

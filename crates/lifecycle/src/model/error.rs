//! Backend errors, typed by the reaction that they need.

use std::fmt::Display;

use banlieue_api::condition::{Problem, Reason};
use banlieue_api::names::annotation;
use banlieue_api::provider::Provider;

/// A guest that starts with less room than this stalls at its first writes.
const HEADROOM: u64 = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The thing acted on is not there any more. Observe again.
    Gone,
    /// Something else is at work on it. Try later.
    Busy,
    /// Nothing was sent.
    Unreachable,
    /// The request may or may not have been carried out. Observe before anything else.
    OutcomeUnknown,
    /// The credentials are wrong or lack a right.
    Denied,
    OutOfCapacity,
    /// A pool, network or image that the spec names does not exist.
    MissingReference,
    /// A stranger has a name that the VM needs.
    NameTaken,
    /// Another VM has a static address that this one asks for.
    AddressTaken,
    /// A stranger is proven to hold what the recorded intent names. Choose again.
    IntentLost,
    /// The backend has no way to deliver this user data.
    UserDataInvalid,
    /// The backend lacks the capability.
    Unsupported,
    /// The backend refuses the request as it stands.
    Invalid,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct BackendError {
    pub kind: ErrorKind,
    /// The cause and, where it is known, the remedy. Never anything secret.
    pub message: String,
}

impl BackendError {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// For a deletion that would take along, or break, something of someone else's.
    pub fn held(cause: impl Display, remedy: impl Display) -> Self {
        let message = format!(
            "{cause}, so nothing is removed; {remedy}, or remove the machine's finalizer to keep everything"
        );
        Self::new(ErrorKind::Busy, message)
    }

    /// For a VM that has lost its mark since it was observed.
    pub fn disowned(vm: impl Display) -> Self {
        Self::new(ErrorKind::Gone, format!("{vm} is no longer this machine's"))
    }

    /// For a stranger that has the name which the machine's VM needs.
    pub fn name_taken(stranger: impl Display) -> Self {
        let message = format!(
            "{stranger} exists and is not this machine's, so it is left alone; rename one of the two"
        );
        Self::new(ErrorKind::NameTaken, message)
    }

    /// For an endpoint that has come to lead to another backend, whose lack of the VM proves nothing.
    pub fn elsewhere(home: impl Display, present: impl Display) -> Self {
        let message = format!(
            "the VM was made on {home}, but the endpoint now leads to {present}; point it back, or if the \
             first is gone for good, remove the machine's annotation {}",
            annotation::INTENT
        );
        Self::new(ErrorKind::Unreachable, message)
    }

    /// Says what was being done.
    pub fn during(self, step: impl Display) -> Self {
        Self::new(self.kind, format!("cannot {step}: {}", self.message))
    }

    /// Whether the backend gave no answer about the thing that was asked.
    pub fn is_outage(&self) -> bool {
        matches!(self.kind, ErrorKind::Unreachable | ErrorKind::OutcomeUnknown | ErrorKind::Denied)
    }

    /// Whether the backend refused, so that neither waiting nor another look would help.
    pub fn is_definite(&self) -> bool {
        !self.is_outage() && !matches!(self.kind, ErrorKind::Busy | ErrorKind::Gone)
    }
}

/// Fails unless `storage` has room for `bytes`, and a little more.
pub fn check_room(storage: impl Display, free: u64, bytes: u64) -> Result<(), BackendError> {
    let needed = HEADROOM + bytes;
    if free >= needed {
        return Ok(());
    }
    let message =
        format!("{storage} is too full: the VM needs {} MiB free there; make room", needed >> 20);
    Err(BackendError::new(ErrorKind::OutOfCapacity, message))
}

/// Fails if writing `bytes` more would leave `storage` with less than the Provider keeps in reserve.
/// A full storage pauses every guest on it, whoever filled it.
pub fn check_reserve(
    provider: &Provider,
    storage: impl Display,
    [total, free]: [u64; 2],
    bytes: u64,
) -> Result<(), BackendError> {
    let percent = provider.spec.scheduling.storage_reserve_percent.unwrap_or(10);
    let reserve = total / 100 * u64::from(percent);
    if free >= reserve.saturating_add(bytes) {
        return Ok(());
    }
    let message = format!(
        "{storage} has {} MiB free, of which the Provider's storageReservePercent keeps {} MiB, and this needs {} MiB; make room there",
        free >> 20,
        reserve >> 20,
        bytes.div_ceil(1 << 20)
    );
    Err(BackendError::new(ErrorKind::OutOfCapacity, message))
}

/// Turns "it is not there" into `None`.
pub fn unless_gone<T>(result: Result<T, BackendError>) -> Result<Option<T>, BackendError> {
    match result {
        Err(error) if error.kind == ErrorKind::Gone => Ok(None),
        other => other.map(Some),
    }
}

/// For a detail whose absence must not hide the VM itself.
pub fn best_effort<T>(result: Result<T, BackendError>) -> Result<Option<T>, BackendError> {
    match result {
        Err(error) if error.is_outage() => Err(error),
        other => Ok(other.ok()),
    }
}

/// For a spec that a backend finds it cannot use.
impl From<Problem> for BackendError {
    fn from(problem: Problem) -> Self {
        Self::new(ErrorKind::Invalid, problem.message)
    }
}

impl From<BackendError> for Problem {
    fn from(error: BackendError) -> Self {
        let reason = match error.kind {
            ErrorKind::Gone | ErrorKind::Busy | ErrorKind::IntentLost => Reason::BackendBusy,
            ErrorKind::Unreachable | ErrorKind::OutcomeUnknown => Reason::ConnectFailed,
            ErrorKind::Denied => Reason::Unauthorized,
            ErrorKind::OutOfCapacity => Reason::OutOfCapacity,
            ErrorKind::MissingReference => Reason::BackendRefMissing,
            ErrorKind::NameTaken => Reason::VMNameConflict,
            ErrorKind::AddressTaken => Reason::DuplicateAddress,
            ErrorKind::UserDataInvalid => Reason::UserDataInvalid,
            ErrorKind::Unsupported => Reason::Unsupported,
            ErrorKind::Invalid => Reason::ProvisionFailed,
        };
        Problem::new(reason, error.message)
    }
}

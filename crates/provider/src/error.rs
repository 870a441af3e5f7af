//! Backend errors, typed by the reaction that they need.

use banlieue_api::condition::{Problem, Reason};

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
    /// A stranger is proven to hold what the recorded intent names. Choose again.
    IntentLost,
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

    /// Says what was being done.
    pub fn during(self, step: impl std::fmt::Display) -> Self {
        Self::new(self.kind, format!("cannot {step}: {}", self.message))
    }

    /// Whether the backend gave no answer about the thing that was asked.
    pub fn is_outage(&self) -> bool {
        matches!(self.kind, ErrorKind::Unreachable | ErrorKind::OutcomeUnknown | ErrorKind::Denied)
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
            ErrorKind::Invalid => Reason::ProvisionFailed,
        };
        Problem::new(reason, error.message)
    }
}

impl From<BackendError> for banlieue_runtime::Error {
    fn from(error: BackendError) -> Self {
        Self::Problem(error.into())
    }
}

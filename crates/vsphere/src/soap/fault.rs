//! Classifies vCenter's faults.

use banlieue_api::condition::clip;
use banlieue_provider::{BackendError, ErrorKind};

use super::xml::Xml;

const TEXT_LIMIT: usize = 1024;

pub enum Failure {
    /// The login is no longer good, and nothing was done.
    Expired,
    Error(BackendError),
}

impl From<BackendError> for Failure {
    fn from(error: BackendError) -> Self {
        Self::Error(error)
    }
}

impl From<Failure> for BackendError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Expired => Self::new(ErrorKind::Unreachable, "vCenter has ended the session"),
            Failure::Error(error) => error,
        }
    }
}

/// The `Fault` of a SOAP reply.
pub fn from_reply(fault: &Xml) -> Failure {
    typed(
        fault.at("detail").and_then(|detail| detail.children.first()),
        fault.text_at("faultstring"),
    )
}

/// A task's error, or why a property is missing.
pub fn from_localized(error: &Xml) -> Failure {
    typed(error.at("fault"), error.text_at("localizedMessage"))
}

/// Nothing, if the file or directory is not there.
pub fn unless_missing<T>(result: Result<T, BackendError>) -> Result<Option<T>, BackendError> {
    match result {
        Err(error)
            if error.kind == ErrorKind::MissingReference
                && error.message.contains("FileNotFound") =>
        {
            Ok(None)
        }
        other => other.map(Some),
    }
}

pub fn is_cancellation(error: &BackendError) -> bool {
    error.kind == ErrorKind::OutcomeUnknown && error.message.contains("RequestCanceled")
}

/// What an `AlreadyExists` fault names, which is the last of its details.
pub fn existing_name(error: &BackendError) -> Option<&str> {
    let (_, details) = error.message.rsplit_once("AlreadyExists, ")?;
    details.strip_suffix(')')?.rsplit(", ").next()
}

fn typed(fault: Option<&Xml>, message: &str) -> Failure {
    let name = fault.map_or("", |fault| {
        if fault.kind.is_empty() { fault.name().trim_end_matches("Fault") } else { &fault.kind }
    });
    let kind = match name {
        "NotAuthenticated" => return Failure::Expired,
        "InvalidLogin" | "NoPermission" | "PasswordExpired" | "RestrictedVersion" => {
            ErrorKind::Denied
        }
        "ManagedObjectNotFound" => ErrorKind::Gone,
        "DuplicateName" | "AlreadyExists" | "FileAlreadyExists" => ErrorKind::NameTaken,
        "FileNotFound"
        | "NotFound"
        | "InvalidDatastore"
        | "InaccessibleDatastore"
        | "DatastoreNotWritableOnHost" => ErrorKind::MissingReference,
        "TaskInProgress" | "ConcurrentAccess" | "InvalidPowerState" | "InvalidState"
        | "ToolsUnavailable" | "ResourceInUse" | "FileLocked" | "QuestionPending"
        | "MethodDisabled" => ErrorKind::Busy,
        "HostNotConnected"
        | "HostNotReachable"
        | "InvalidHostState"
        | "InvalidHostConnectionState" => ErrorKind::Unreachable,
        // These come when vCenter has lost track of the work itself.
        "" | "HostCommunication" | "Timedout" | "RequestCanceled" | "SystemError" => {
            ErrorKind::OutcomeUnknown
        }
        "NoDiskSpace" => ErrorKind::OutOfCapacity,
        _ if name.starts_with("Insufficient") => ErrorKind::OutOfCapacity,
        _ => ErrorKind::Invalid,
    };
    let details = fault.into_iter().flat_map(|fault| {
        let messages = fault.all("faultMessage").map(|it| it.text_at("message"));
        messages
            .chain(["property", "invalidProperty", "privilegeId"].map(|field| fault.text_at(field)))
            .chain((name == "AlreadyExists").then(|| fault.text_at("name")))
    });
    let parts: Vec<_> =
        [message.trim(), name].into_iter().chain(details).filter(|part| !part.is_empty()).collect();
    let text = match &parts[..] {
        [first, rest @ ..] if !rest.is_empty() => format!("{first} ({})", rest.join(", ")),
        _ => parts.concat(),
    };
    Failure::Error(BackendError::new(kind, clip(&text, TEXT_LIMIT)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_privilege_is_named_and_an_untyped_fault_proves_nothing() {
        let read = |detail: &str| {
            let text =
                format!("<Fault><faultstring>No.</faultstring><detail>{detail}</detail></Fault>");
            BackendError::from(from_reply(&Xml::parse(&text).unwrap()))
        };
        let denied = read(
            "<NoPermissionFault><privilegeId>Network.Assign</privilegeId></NoPermissionFault>",
        );
        assert_eq!(
            denied,
            BackendError::new(ErrorKind::Denied, "No. (NoPermission, Network.Assign)")
        );
        assert_eq!(read("").kind, ErrorKind::OutcomeUnknown);
    }
}

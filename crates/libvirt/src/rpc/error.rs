//! Classifies libvirt's errors by the reaction that they need. Only this file looks at their text.

use banlieue_provider::{BackendError, ErrorKind, failure};

use super::xdr::Decode;

const OPERATION_DENIED: i32 = 29;
const NO_DOMAIN: i32 = 42;
const NO_NETWORK: i32 = 43;
const AUTH_FAILED: i32 = 45;
const NO_STORAGE_POOL: i32 = 49;
const NO_STORAGE_VOLUME: i32 = 50;
const OPERATION_INVALID: i32 = 55;
const NO_INTERFACE: i32 = 57;
const OPERATION_TIMEOUT: i32 = 68;
const AGENT_UNRESPONSIVE: i32 = 86;
const RESOURCE_BUSY: i32 = 87;
const ACCESS_DENIED: i32 = 88;
const STORAGE_VOLUME_EXISTS: i32 = 90;
const AUTH_UNAVAILABLE: i32 = 94;
const AGENT_UNSYNCED: i32 = 97;
/// From libvirt 11.2.
const AGENT_TIMEOUT: i32 = 112;

const FULL: [&str; 3] =
    ["No space left on device", "Disk quota exceeded", "Cannot allocate memory"];
const MISSING: [&str; 3] =
    ["is not active", "Cannot access storage file", "Cannot access backing file"];

pub fn from_payload(mut payload: &[u8]) -> BackendError {
    let Ok((code, _domain, message)) = <(i32, i32, Option<String>)>::decode(&mut payload) else {
        return failure!(OutcomeUnknown, "libvirt sent an error that cannot be read");
    };
    let message = without_timestamps(&message.unwrap_or_else(|| format!("libvirt error {code}")));
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
    let kind = match code {
        NO_DOMAIN | NO_STORAGE_VOLUME => ErrorKind::Gone,
        NO_NETWORK | NO_STORAGE_POOL | NO_INTERFACE => ErrorKind::MissingReference,
        OPERATION_DENIED | AUTH_FAILED | ACCESS_DENIED | AUTH_UNAVAILABLE => ErrorKind::Denied,
        STORAGE_VOLUME_EXISTS => ErrorKind::NameTaken,
        _ if says(&FULL) => ErrorKind::OutOfCapacity,
        _ if says(&["already exists with uuid"]) => ErrorKind::NameTaken,
        _ if says(&MISSING) => ErrorKind::MissingReference,
        OPERATION_INVALID | OPERATION_TIMEOUT | RESOURCE_BUSY | AGENT_UNRESPONSIVE
        | AGENT_UNSYNCED | AGENT_TIMEOUT => ErrorKind::Busy,
        _ if says(&["asynchronous jobs running", "Is another process using the image"]) => {
            ErrorKind::Busy
        }
        _ => ErrorKind::Invalid,
    };
    BackendError::new(kind, message)
}

/// Drops QEMU's timestamps, so that the same fault gives the same condition each time.
fn without_timestamps(message: &str) -> String {
    let is_timestamp = |word: &str| {
        word.len() > 19
            && word.ends_with('Z')
            && word.starts_with(|first: char| first.is_ascii_digit())
    };
    message.split_whitespace().filter(|word| !is_timestamp(word)).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rpc::xdr::Encode;

    #[test]
    fn a_failed_start_reads_the_same_each_time() {
        let text = "exited: 2026-01-02T03:04:05.678901Z qemu: cannot set up memory:\nCannot allocate memory";
        let expected = "exited: qemu: cannot set up memory: Cannot allocate memory";
        assert_eq!(
            from_payload(&(1, 10, Some(text)).to_xdr()),
            BackendError::new(ErrorKind::OutOfCapacity, expected)
        );
    }

    #[test]
    fn a_refusal_or_garbage_never_reads_as_gone() {
        assert_eq!(
            from_payload(&(ACCESS_DENIED, 0, Some("Domain not found")).to_xdr()).kind,
            ErrorKind::Denied
        );
        assert_eq!(from_payload(b"\0").kind, ErrorKind::OutcomeUnknown);
    }
}

//! Classifies Proxmox's errors, nearly all of which are a 500 and a sentence.

use banlieue_api::condition::clip;
use banlieue_provider::{BackendError, ErrorKind};
use serde_json::Value;

const TEXT_LIMIT: usize = 1024;
const FILE_LOCK: [&str; 2] = ["can't lock file", "got lock request timeout"];

/// The first kind with a matching phrase wins.
const PHRASES: [(ErrorKind, &[&str]); 9] = [
    (ErrorKind::Unreachable, &["no quorum"]),
    (ErrorKind::Gone, &[".conf' does not exist", "unable to find configuration file"]),
    (ErrorKind::NameTaken, &["config file already exists", ".conf' failed: file exists"]),
    // A volume that an earlier VM left under the same VMID.
    (ErrorKind::IntentLost, &["already exists"]),
    (ErrorKind::Busy, &FILE_LOCK),
    (
        ErrorKind::Busy,
        &[
            "is locked",
            "checksum mismatch",
            "detected modified configuration",
            "already defined",
            "' already used",
            "start worker failed",
            "already running",
            "not running",
        ],
    ),
    (
        ErrorKind::OutOfCapacity,
        &[
            "no space left",
            "insufficient free space",
            "out of space",
            "free space in thin pool",
            "quota exceeded",
            "cannot allocate memory",
            "vcpus allowed per vm on this node",
        ],
    ),
    (ErrorKind::Denied, &["permission check failed"]),
    (
        ErrorKind::MissingReference,
        &["does not exist", "is not available", "is not online", "is disabled"],
    ),
];

pub fn from_text(text: &str) -> BackendError {
    let lower = text.to_lowercase();
    let found = PHRASES.iter().find(|(_, phrases)| phrases.iter().any(|it| lower.contains(it)));
    BackendError::new(
        found.map_or(ErrorKind::Invalid, |(kind, _)| *kind),
        clip(text.trim(), TEXT_LIMIT),
    )
}

/// Such a lock is held for moments, and nothing was done without it.
pub fn is_file_lock(error: &BackendError) -> bool {
    error.kind == ErrorKind::Busy && FILE_LOCK.iter().any(|phrase| error.message.contains(phrase))
}

/// Older servers give the text only as the reason phrase, which a reverse proxy may replace.
pub fn from_reply(status: u16, reason: Option<&str>, body: &[u8], is_change: bool) -> BackendError {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let reason = reason.filter(|reason| !reason.eq_ignore_ascii_case("Internal Server Error"));
    let stated = json["message"].as_str().or(reason).map(str::trim).filter(|text| !text.is_empty());
    let mut text = stated.map_or_else(|| format!("HTTP status {status}"), String::from);
    for (parameter, fault) in json["errors"].as_object().into_iter().flatten() {
        text += &format!(" {parameter}: {}", fault.as_str().unwrap_or_default().trim());
    }
    let sentence = clip(&text, TEXT_LIMIT).trim_end_matches(['!', '.']);
    let typed = |kind, advice: &str| BackendError::new(kind, format!("{sentence}{advice}"));

    match status {
        401 => typed(ErrorKind::Denied, "; Proxmox refuses the credentials, so check them"),
        403 => typed(ErrorKind::Denied, "; grant that to the user, and to its token too"),
        400 | 501 => from_text(&text),
        500 if stated.is_some() => from_text(&text),
        595 => typed(
            ErrorKind::Unreachable,
            "; the node cannot be reached from the one that was asked",
        ),
        500.. => BackendError::unanswered(is_change, sentence),
        _ => typed(ErrorKind::Unreachable, "; check that the endpoint is https://HOST:8006"),
    }
}

#[cfg(test)]
mod tests {
    use ErrorKind::*;

    use super::*;

    #[test]
    fn the_same_error_is_read_from_the_body_or_the_reason_phrase() {
        let text = "Configuration file 'nodes/pve1/qemu-server/100.conf' does not exist";
        let body = serde_json::json!({"data": null, "message": format!("{text}\n")}).to_string();
        let expected = BackendError::new(Gone, text);
        assert_eq!(from_reply(500, None, body.as_bytes(), false), expected);
        assert_eq!(from_reply(500, Some(text), br#"{"data":null}"#, false), expected);
    }

    #[test]
    fn an_error_with_no_text_says_nothing_about_the_vm() {
        let kinds =
            [(500, false), (500, true), (595, true), (596, true), (502, true), (404, false)]
                .map(|(status, is_change)| from_reply(status, None, b"<html>", is_change).kind);
        assert_eq!(
            kinds,
            [Unreachable, OutcomeUnknown, Unreachable, OutcomeUnknown, OutcomeUnknown, Unreachable]
        );
    }

    #[test]
    fn locks_outages_and_refusals_are_told_apart() {
        let cases = [
            ("cfs-lock 'storage-ceph' error: got lock request timeout", Busy, true),
            ("cfs-lock 'storage-ceph' error: no quorum!", Unreachable, false),
            ("VM is locked (backup)", Busy, false),
            ("storage 'gold' does not exist", MissingReference, false),
            ("shrinking disks is not supported", Invalid, false),
        ];
        for (text, kind, is_retried) in cases {
            assert_eq!(
                (from_text(text).kind, is_file_lock(&from_text(text))),
                (kind, is_retried),
                "{text}"
            );
        }
    }
}

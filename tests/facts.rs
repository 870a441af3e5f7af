//! Checks on what a message says, whatever its wording.
//!
//! A fact is a name, a number, a path, a field, a reason or a command to run. Where a cause has none
//! of these, it is the one term that any wording would need, such as "quorum".

use serde_json::Value;

/// Whether each fact is in `text`, in any case, and not as part of a longer word or number.
pub fn mentions(text: impl AsRef<str>, facts: &[&str]) -> bool {
    let text = text.as_ref().to_lowercase();
    let is_joined = |left: &str, right: &str| {
        left.ends_with(char::is_alphanumeric) && right.starts_with(char::is_alphanumeric)
    };
    facts.iter().map(|fact| fact.to_lowercase()).all(|fact| {
        text.match_indices(&fact).any(|(start, _)| {
            !is_joined(&text[..start], &fact) && !is_joined(&fact, &text[start + fact.len()..])
        })
    })
}

#[track_caller]
pub fn assert_mentions(text: impl AsRef<str>, facts: &[&str]) {
    assert!(mentions(&text, facts), "expected {facts:?} in: {}", text.as_ref());
}

/// For text that is no message of ours, such as a VM's XML or a guest's output.
#[track_caller]
pub fn assert_contains(text: impl AsRef<str>, expected: &str) {
    assert!(text.as_ref().contains(expected), "expected {expected:?} in: {}", text.as_ref());
}

/// Whether one message in the object's status, with its reason, mentions all the facts.
pub fn reports(object: &Value, facts: &[&str]) -> bool {
    fn search(value: &Value, facts: &[&str]) -> bool {
        match value {
            Value::Array(items) => items.iter().any(|item| search(item, facts)),
            Value::Object(fields) => {
                let [reason, message] = ["reason", "message"].map(|key| value[key].as_str());
                let both = format!("{} {}", reason.unwrap_or(""), message.unwrap_or(""));
                mentions(both, facts) || fields.values().any(|field| search(field, facts))
            }
            _ => false,
        }
    }
    search(&object["status"], facts)
}

/// The whole numbers that stand alone in `text`, in order.
pub fn numbers(text: impl AsRef<str>) -> Vec<u64> {
    let words = text.as_ref().split(|it: char| !it.is_alphanumeric());
    words.filter_map(|word| word.parse().ok()).collect()
}

#[test]
fn a_fact_counts_only_as_a_whole_word_and_within_one_message() {
    assert!(mentions("Node pve2 is offline (0/3).", &["node", "pve2", "0/3"]));
    assert!(!mentions("no VM dbb has 512 MiB", &["db"]) && !mentions("512 MiB", &["12"]));
    assert_eq!(numbers("0/20 fit: pve1 has 3"), [0, 20, 3]);
    let conditions = [["Offline", "node pve2"], ["Busy", "node pve3"]]
        .map(|[reason, message]| serde_json::json!({"reason": reason, "message": message}));
    let object = serde_json::json!({"status": {"conditions": conditions}});
    assert!(reports(&object, &["Offline", "pve2"]) && !reports(&object, &["Offline", "pve3"]));
}

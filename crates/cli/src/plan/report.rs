//! What a plan says, and how that is shown.

use banlieue_api::change::{ChangeClass, PendingChange};
use serde::Serialize;

use crate::output::{Page, Tone};

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Create,
    Update,
    /// It is not edited, and an edit of something else reaches it.
    Reached,
    Refused,
    #[default]
    Unchanged,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub action: Action,
    pub kind: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    pub name: String,
    /// The object's own fields that are edited.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub fields: Vec<String>,
    /// Where a new VM lands.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure_domain: Option<String>,
    /// What happens on the hypervisor.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<PendingChange>,
    /// What does not happen, and why.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub obstacles: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

pub fn show(page: &mut Page, entries: &[Entry], skipped: usize) {
    for entry in entries {
        let (tone, mark) = match entry.action {
            Action::Create => (Tone::Good, "+"),
            Action::Update | Action::Reached => (Tone::Notable, "~"),
            Action::Refused => (Tone::Bad, "✗"),
            Action::Unchanged => continue,
        };
        let namespace = entry.namespace.as_ref().map(|name| format!("{name}/")).unwrap_or_default();
        let fields = if entry.fields.is_empty() {
            String::new()
        } else {
            format!("({})", entry.fields.join(", "))
        };
        page.hanging(
            ["", "    "],
            tone,
            &format!("{mark} {} {namespace}{}", entry.kind, entry.name),
            &fields,
        );
        let mut detail = |tone, label: &str, text: &str| {
            page.hanging(["    ", &" ".repeat(13)], tone, &format!("{label:8}"), text)
        };
        entry
            .failure_domain
            .iter()
            .for_each(|name| detail(Tone::Good, "lands", &format!("in {name}")));
        for PendingChange { field, current, desired, class, message } in &entry.changes {
            let (tone, label) = match class {
                ChangeClass::InPlace => (Tone::Good, "live"),
                ChangeClass::Restart => (Tone::Notable, "restart"),
                ChangeClass::Migrate => (Tone::Notable, "move"),
                ChangeClass::Manual => (Tone::Bad, "manual"),
                ChangeClass::Recreate => (Tone::Bad, "recreate"),
            };
            let remark = if message.is_empty() { String::new() } else { format!("; {message}") };
            detail(tone, label, &format!("{field}: {current} → {desired}{remark}"));
        }
        let label = if entry.action == Action::Create { "waits" } else { "refused" };
        entry.obstacles.iter().for_each(|text| detail(Tone::Bad, label, text));
        entry.notes.iter().for_each(|text| detail(Tone::Plain, "note", text));
    }
    let count =
        |actions: &[Action]| entries.iter().filter(|entry| actions.contains(&entry.action)).count();
    let counts = [
        (count(&[Action::Create]), "to create"),
        (count(&[Action::Update, Action::Reached]), "to change"),
        (count(&[Action::Refused]), "refused"),
        (count(&[Action::Unchanged]), "unchanged"),
        (skipped, "of other kinds not looked at"),
    ];
    let parts: Vec<_> = counts
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, what)| format!("{count} {what}"))
        .collect();
    page.gap();
    page.line("", Tone::Plain, "Plan:", &parts.join(", "));
}

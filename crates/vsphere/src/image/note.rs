//! An import's annotation, which names the cluster that holds it. vCenter lets nothing else of a
//! template be changed, but for its name. Pure.

use banlieue_provider::ImportRequest;

pub const ANNOTATION: &str = "config.annotation";
/// Begins the line. It is a stored format.
const PREFIX: &str = "banlieue.io/installation=";

pub fn new(import_request: &ImportRequest) -> String {
    let image = import_request.image.metadata.name.as_deref().unwrap_or_default();
    held_by(&format!("Imported by banlieue for the VMImage {image}."), &import_request.installation)
}

pub fn installation_in(note: &str) -> Option<String> {
    note.lines().find_map(|line| line.strip_prefix(PREFIX)).map(|id| id.trim().into())
}

/// Other people's lines stay.
pub fn held_by(note: &str, installation: &str) -> String {
    let others = note.lines().filter(|line| !line.starts_with(PREFIX));
    let own = format!("{PREFIX}{installation}");
    others.chain([own.as_str()]).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_holder_changes_only_its_own_line() {
        let first = held_by("Imported.", "a") + "\nAsk Kim.";
        assert_eq!(
            [installation_in("Imported."), installation_in(&first)],
            [None, Some("a".into())]
        );
        assert_eq!(held_by(&first, "b"), "Imported.\nAsk Kim.\nbanlieue.io/installation=b");
    }
}

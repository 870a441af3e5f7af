//! Finds the mistakes for which cloud-init ignores user data, and says so only in the guest's log.

use banlieue_api::condition::{Problem, Reason};
use serde_saphyr::granit_parser::Parser;

/// How user data may begin, in lower case: for cloud-init, Cloudbase-Init, Kairos and Talos, which
/// all read the same CD.
const HEADERS: [&str; 16] = [
    "#cloud-",
    "#!",
    "#include",
    "#part-handler",
    "#upstart-job",
    "## template",
    "content-type:",
    "mime-version:",
    "#ps1",
    "rem cmd",
    "<",
    "#kairos-config",
    "#node-config",
    "version: v1alpha1",
    "apiversion:",
    "{",
];

/// It never quotes the text, which may be secret.
pub fn mistake(text: &str) -> Option<Problem> {
    let start = String::from_iter(text.trim_start().chars().take(32)).to_lowercase();
    let is_for_talos = || text.lines().any(|line| line.starts_with("machine:"));
    let message = if start.starts_with("#cloud-config") {
        let line = Parser::new_from_str(text).find_map(Result::err)?.marker().line();
        format!(
            "the cloud-config is not valid YAML at line {line}, and cloud-init ignores one that it cannot read; look for a tab or an open quote"
        )
    } else if start.is_empty()
        || HEADERS.iter().any(|header| start.starts_with(header))
        || is_for_talos()
    {
        return None;
    } else {
        "the user data has no header, so cloud-init ignores it; make its first line #cloud-config or #!/bin/sh".into()
    };
    Some(Problem::new(Reason::NotApplied, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tab_and_a_missing_header_are_named_and_other_formats_pass() {
        let tab = mistake("#cloud-config\nusers:\n\t- name: hunter2\n").unwrap().message;
        assert!(tab.contains("line 3") && !tab.contains("hunter2"), "{tab}");
        for headless in ["packages: [vim]", "# cloud-config\npackages: [vim]"] {
            assert!(mistake(headless).unwrap().message.contains("#cloud-config"));
        }
        for sound in [
            "\n#cloud-config\na: 1\na: !!binary aGk=\nb: |\n  x\n  \ty\nc: 0644\n1: .inf\n",
            "#cloud-config",
            "#!/bin/sh\n\t: [",
            "## template: jinja\n#cloud-config\na: {{ b }}",
            "# Talos\nversion: v1alpha1\nmachine:\n  type: worker",
        ] {
            assert_eq!(mistake(sound), None, "{sound}");
        }
    }
}

//! The seven placeholders in user data.
//!
//! They look like a shell's variables, and user data is often a shell script. So a placeholder is
//! replaced only where that cannot change what the script's author meant.

use crate::common::StaticAddress;
use crate::condition::Problem;
use crate::user_data::{LIMIT, fqdn, invalid, within_limit};

/// Each name with its value, which is empty if it has none.
pub struct Placeholders([(&'static str, String); 7]);

impl Placeholders {
    pub fn new(name: &str, address: Option<&StaticAddress>) -> Self {
        let subnet = address.map(|address| address.subnet.clone()).unwrap_or_default();
        let domain = subnet.domain.unwrap_or_default();
        Self([
            ("VM_NAME", name.into()),
            ("FQDN", fqdn(name, &domain)),
            ("IP", address.map(|address| address.address.clone()).unwrap_or_default()),
            ("PREFIX", address.map(|address| address.prefix.to_string()).unwrap_or_default()),
            ("GATEWAY", subnet.gateway.unwrap_or_default()),
            ("DNS", subnet.nameservers.join(",")),
            ("DOMAIN", domain),
        ])
    }

    /// Replaces each placeholder that has a value, and turns `$${NAME}` into `${NAME}`. All else
    /// stays as written.
    pub fn substitute(&self, text: &str) -> Result<String, Problem> {
        let mut result = String::new();
        let mut checked = Vec::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once("${").filter(|_| result.len() <= LIMIT) {
            result.push_str(before);
            let known = self.0.iter().find_map(|(name, value)| {
                Some((name, value, after.strip_prefix(name)?.strip_prefix('}')?))
            });
            rest = after;
            match known {
                Some(_) if before.ends_with('$') => result.push('{'),
                Some((name, value, tail)) if !value.is_empty() => {
                    if !checked.contains(name) {
                        refuse_assignments(text, name, value)?;
                        checked.push(*name);
                    }
                    result.push_str(value);
                    rest = tail;
                }
                _ => result.push_str("${"),
            }
        }
        within_limit(result + rest)
    }

    /// What a VM of format 1 was given: it had no escape, and nothing in place of a missing value.
    pub fn substitute_as_first_format(&self, text: &str) -> Result<String, Problem> {
        self.0.iter().try_fold(text.to_owned(), |text, (name, value)| {
            within_limit(text.replace(&format!("${{{name}}}"), value))
        })
    }
}

/// Fails if the text has a variable of its own called `name`, with a value other than ours.
fn refuse_assignments(text: &str, name: &str, value: &str) -> Result<(), Problem> {
    let placeholder = format!("${{{name}}}");
    let is_ours = |assigned: &str| {
        let assigned = assigned.trim_start_matches(['"', '\'', '\\']);
        let mut tails =
            [&*placeholder, value].into_iter().filter_map(|own| assigned.strip_prefix(own));
        tails.any(|tail| tail.chars().next().is_none_or(|next| " \t\n\"'\\;&)<".contains(next)))
    };
    let is_word = |letter: char| letter.is_alphanumeric() || "_-".contains(letter);
    let assigns = |at: &usize| {
        let (before, after) = (&text[..*at], &text[at + name.len()..]);
        // Inside a JSON or YAML string, a line ends with a backslash and an n.
        if (before.ends_with(is_word) && !before.ends_with("\\n")) || after.starts_with(is_word) {
            return false;
        }
        let is_powershell = before.ends_with('$') && after.starts_with(" = ");
        match after.strip_prefix(if is_powershell { " = " } else { "=" }) {
            Some(assigned) => !is_ours(assigned),
            None if before.ends_with("${") => after.starts_with(":="),
            None => ["for ", "read ", "read -r "].iter().any(|command| before.ends_with(command)),
        }
    };
    let Some(at) = text.match_indices(name).map(|(at, _)| at).find(assigns) else { return Ok(()) };
    let line = 1 + text[..at].matches('\n').count();
    Err(invalid(format!(
        "sets {name} at line {line}, but {placeholder} is also a placeholder with another value. Write \
         ${placeholder} where the guest's variable is meant, or set userData.substitute to false"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::common::Subnet;
    use crate::condition::Reason;

    const ALL: &str = "${VM_NAME} ${FQDN} ${IP}/${PREFIX} ${GATEWAY} ${DNS} ${DOMAIN} ${HOME} $IP";

    fn on_dhcp() -> Placeholders {
        Placeholders::new("db", None)
    }

    fn with_address() -> Placeholders {
        let subnet = Subnet {
            gateway: Some("10.0.0.1".into()),
            nameservers: vec!["10.0.0.2".into(), "10.0.0.3".into()],
            domain: Some("lab.test".into()),
        };
        Placeholders::new(
            "db",
            Some(&StaticAddress { address: "10.0.0.9".into(), prefix: 24, subnet }),
        )
    }

    #[test]
    fn only_placeholders_with_a_value_are_replaced() {
        assert_eq!(
            with_address().substitute(ALL).unwrap(),
            "db db.lab.test 10.0.0.9/24 10.0.0.1 10.0.0.2,10.0.0.3 lab.test ${HOME} $IP"
        );
        assert_eq!(
            on_dhcp().substitute(ALL).unwrap(),
            "db db. ${IP}/${PREFIX} ${GATEWAY} ${DNS} ${DOMAIN} ${HOME} $IP"
        );
        assert_eq!(on_dhcp().substitute_as_first_format(ALL).unwrap(), "db db. /    ${HOME} $IP");
        assert_eq!(fqdn("db.lab.test", "LAB.test"), "db.lab.test");
    }

    #[test]
    fn only_the_seven_names_are_escaped() {
        for placeholders in [on_dhcp(), with_address()] {
            let text = "IP=1 $${IP} $${VM_NAME} $${HOME} $$ ${ ${IP";
            assert_eq!(
                placeholders.substitute(text).unwrap(),
                "IP=1 ${IP} ${VM_NAME} $${HOME} $$ ${ ${IP"
            );
        }
    }

    #[test]
    fn a_variable_of_the_same_name_is_refused_by_name_and_line() {
        let own = [
            "DOMAIN=hush",
            "  export DOMAIN='hush'",
            "[sh, -c, \"DOMAIN=hush\"]",
            "a\\nDOMAIN=hush",
            "DOMAIN=",
            "DOMAIN=hush.${DOMAIN}",
            "DOMAIN=lab.test.hush",
            "for DOMAIN in hush",
            "read -r DOMAIN",
            "$DOMAIN = 'hush'",
            ": ${DOMAIN:=hush}",
        ];
        for line in own {
            let text = format!("#!/bin/sh\n{line}\necho ${{DOMAIN}}\n");
            let Problem { reason, message } = with_address().substitute(&text).unwrap_err();
            assert_eq!(reason, Reason::UserDataInvalid);
            assert!(message.contains("DOMAIN at line 2") && !message.contains("hush"), "{message}");
            assert_eq!(on_dhcp().substitute(&text).unwrap(), text);
        }
    }

    #[test]
    fn passing_a_placeholder_on_is_no_conflict() {
        let harmless = [
            "DOMAIN=${DOMAIN}",
            "DOMAIN=\"${DOMAIN}\";",
            "DOMAIN=lab.test",
            "MY_DOMAIN=x",
            "--DOMAIN=x",
            "DOMAIN_NAME=x",
            "DOMAIN=${DOMAIN}\\nA=b",
            "IP=unused",
        ];
        for line in harmless {
            assert!(with_address().substitute(&format!("{line}\n${{DOMAIN}}")).is_ok(), "{line}");
        }
    }

    #[test]
    fn the_limit_applies_after_substitution() {
        let long = Placeholders::new(&"n".repeat(253), None);
        assert!(long.substitute(&"${VM_NAME}".repeat(2000)).is_ok());
        assert!(long.substitute(&"${VM_NAME}".repeat(3000)).is_err());
    }

    #[test]
    fn text_with_no_placeholder_is_never_changed() {
        let pieces = ["$", "${", "}", "{", "HOME", "IP", "=", "é", "\n", "DOMAIN"];
        for number in 0..100_000_usize {
            let text: String =
                (0..5).map(|place| pieces[number / 10_usize.pow(place) % 10]).collect();
            if !text.contains("$${") {
                assert_eq!(on_dhcp().substitute(&text).unwrap(), text);
            }
        }
    }
}

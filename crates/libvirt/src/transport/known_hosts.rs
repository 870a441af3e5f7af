//! OpenSSH's `known_hosts` format.

use ring::hmac;
use russh::keys::ssh_key::known_hosts::{Entry, HostPatterns, Marker};
use russh::keys::{Algorithm, PublicKey};
use wildmatch::WildMatch;

use super::endpoint::Peer;

/// What a `known_hosts` file says about one host.
#[derive(Clone, Default)]
pub struct HostKeys {
    trusted: Vec<PublicKey>,
    revoked: Vec<PublicKey>,
}

impl HostKeys {
    /// Like OpenSSH, passes over lines that it cannot read.
    pub fn find(known_hosts: &str, peer: &Peer) -> Self {
        let name = entry_name(peer);
        let lines =
            known_hosts.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "));
        let entries = lines
            .filter(|line| !line.starts_with('#'))
            .filter_map(|line| line.parse::<Entry>().ok());
        let mut keys = Self::default();
        for entry in entries.filter(|entry| names(entry.host_patterns(), &name)) {
            match entry.marker() {
                None => keys.trusted.push(entry.public_key().clone()),
                Some(Marker::Revoked) => keys.revoked.push(entry.public_key().clone()),
                Some(Marker::CertAuthority) => {}
            }
        }
        keys
    }

    pub fn trusts(&self, key: &PublicKey) -> bool {
        let is_it = |known: &PublicKey| known.key_data() == key.key_data();
        self.trusted.iter().any(is_it) && !self.revoked.iter().any(is_it)
    }

    pub fn has_any(&self) -> bool {
        !self.trusted.is_empty()
    }

    pub fn has_key_for(&self, algorithm: &Algorithm) -> bool {
        self.trusted
            .iter()
            .map(PublicKey::algorithm)
            .any(|known| known == *algorithm || (known.is_rsa() && algorithm.clone().is_rsa()))
    }
}

/// What `ssh-keyscan` calls the host.
fn entry_name(Peer { host, port }: &Peer) -> String {
    let host = host.to_lowercase();
    if *port == 22 { host } else { format!("[{host}]:{port}") }
}

fn names(patterns: &HostPatterns, name: &str) -> bool {
    match patterns {
        HostPatterns::HashedName { salt, hash } => hmac::verify(
            &hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, salt),
            name.as_bytes(),
            hash,
        )
        .is_ok(),
        HostPatterns::Patterns(patterns) => {
            let fits = |pattern: &str| WildMatch::new(&pattern.to_lowercase()).matches(name);
            patterns.iter().any(|pattern| fits(pattern))
                && !patterns.iter().filter_map(|pattern| pattern.strip_prefix('!')).any(fits)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &str =
        "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIC+kgtZ6zocPFx4XiviK5iZh1uBsEWnG3An2otRf0Dws";

    fn trusts(lines: &str, port: u16) -> bool {
        let keys =
            HostKeys::find(&lines.replace("KEY", KEY), &Peer { host: "kvm.lab.test".into(), port });
        keys.trusts(&KEY.parse().unwrap())
    }

    #[test]
    fn entries_match_as_in_openssh() {
        assert!(trusts("# note\nnonsense\nother,KVM.lab.test\tKEY root@kvm", 22));
        assert!(trusts("*.lab.test KEY", 22));
        assert!(trusts("|1|YEnh59edqO4d3F8yzbhfw8XPtLw=|CDGi0fCFZoeeEvGGGKh9pbfg5h0= KEY", 22));
        assert!(trusts("[kvm.lab.test]:2222 KEY", 2222));
        assert!(!trusts("kvm.lab.test KEY", 2222));
        assert!(!trusts("*.lab.test,!kvm.* KEY", 22));
        assert!(!trusts("kvm.lab.test KEY\n@revoked * KEY", 22));
        assert!(!trusts("@cert-authority * KEY", 22));
    }
}

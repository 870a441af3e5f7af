//! Decides whether a host that has stopped answering may be powered off.

use banlieue_api::provider::Provider;

/// Why it may not. `providers` are all in its Provider's namespace, that one included.
pub fn objection(providers: &[Provider], own: &Provider, domain: &str) -> Option<String> {
    if own.cordons(domain) {
        return Some(
            "it is in maintenance, so it may only be rebooting; if it is dead, run banlieue fence"
                .into(),
        );
    }
    let (mut answering, mut silent) = (0, 0);
    for provider in providers.iter().filter(|provider| !provider.is_paused()) {
        for host in provider.failure_domains() {
            match provider.reaches(host) {
                true => answering += 1,
                // A host that is known to be down says nothing about our own connection.
                false => silent += usize::from(!provider.cordons(&host.name)),
            }
        }
    }
    let all = answering + silent;
    (answering == 0 || silent > (all / 3).max(1)).then(|| {
        format!(
            "{silent} of {all} hosts do not answer, so it may be the cluster that is cut off; if this one is off, run banlieue fence"
        )
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// `a` answers, `s` is silent, and `f` is fenced. The first host is the one in question.
    fn may_fence(hosts: &str) -> bool {
        let provider = |(index, state): (usize, char)| {
            let name = format!("kvm{index}");
            let reachable = json!({
                "type": "ProviderReachable", "status": if state == 'a' { "True" } else { "False" },
                "reason": "Reconciled", "message": "", "lastTransitionTime": "2030-01-01T00:00:00Z",
            });
            let fence =
                (state == 'f').then(|| json!({"failureDomain": name, "mode": "OutOfService"}));
            serde_json::from_value(json!({
                "metadata": {"name": name},
                "spec": {"providerClassRef": {"name": "libvirt"}, "connection": {"endpoint": ""}, "maintenance": Vec::from_iter(fence)},
                "status": {"conditions": [reachable], "failureDomains": [{"name": name}]},
            }))
            .unwrap()
        };
        let all: Vec<Provider> = hosts.chars().enumerate().map(provider).collect();
        objection(&all, &all[0], "kvm0").is_none()
    }

    #[test]
    fn at_most_a_third_of_the_hosts_may_be_silent_and_another_must_answer() {
        for hosts in ["sa", "saa", "sfa", "ssaaaa"] {
            assert!(may_fence(hosts), "{hosts}");
        }
        for hosts in ["s", "sf", "ssa", "ssaaa", "sssaaaaa"] {
            assert!(!may_fence(hosts), "{hosts}");
        }
    }
}

//! Withholds from the control plane the failure domains in which its machines cannot run. Cluster API
//! would send each replacement there, since such a domain has the fewest.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use banlieue_api::blueprint::Machine;
use banlieue_api::condition::{ConditionType, Status};
use banlieue_api::infrastructure::cluster::ClusterFailureDomain;
use banlieue_api::provider::{FailureDomain, Provider};
use k8s_openapi::jiff::Timestamp;

/// Cluster API prefers to remove machines from a domain that is not offered, so a reboot must not count.
const GRACE_PERIOD: Duration = Duration::from_secs(300);
/// Among a failure domain's attributes, where it outlasts a restart of the controller.
const SINCE: &str = "unusableSince";

/// The classes that the control plane's machines name.
#[derive(Default)]
pub struct Needs {
    storage: BTreeSet<String>,
    networks: BTreeSet<String>,
}

impl Needs {
    /// Those of the newest machine, which is made from the template in force.
    pub fn of<M: Machine>(machines: impl Iterator<Item = Arc<M>>) -> Self {
        let newest = machines
            .max_by_key(|it| (it.meta().creation_timestamp.clone(), it.meta().name.clone()));
        newest.map(|machine| machine.classes()).map_or_else(Self::default, |classes| Self {
            storage: classes.storage.into_iter().flatten().collect(),
            networks: classes.networks.into_iter().flatten().collect(),
        })
    }

    fn obstacle(&self, provider: &Provider, domain: &FailureDomain) -> Option<String> {
        let status = provider.status.as_ref();
        let reachable = status.and_then(|it| it.conditions.get(ConditionType::ProviderReachable));
        if reachable.is_some_and(|it| it.status != Status::True) || domain.unavailable.is_some() {
            return Some("is unavailable".into());
        }
        let offered = &domain.attributes;
        let storage =
            self.storage.iter().filter(|it| !offered.available_storage_classes.contains(it));
        let networks =
            self.networks.iter().filter(|it| !offered.available_network_classes.contains(it));
        storage.chain(networks).next().map(|class| format!("lacks the class {class}"))
    }
}

/// Returns a note on each domain that is withheld, and when the next grace period ends.
pub fn withhold(
    offers: &mut [ClusterFailureDomain],
    earlier: &[ClusterFailureDomain],
    providers: &[Arc<Provider>],
    needs: &Needs,
    now: Timestamp,
) -> (Vec<String>, Option<Duration>) {
    let mut overdue = Vec::new();
    let mut rests = Vec::new();
    let mut eligible = 0;
    for offer in offers.iter_mut().filter(|offer| offer.control_plane == Some(true)) {
        eligible += 1;
        let found = providers.iter().find_map(|provider| {
            Some((provider, provider.failure_domains().iter().find(|it| it.name == offer.name)?))
        });
        let Some(obstacle) = found.and_then(|(provider, domain)| needs.obstacle(provider, domain))
        else {
            continue;
        };
        let noted = earlier.iter().find(|it| it.name == offer.name);
        let since = noted.and_then(|it| it.attributes.get(SINCE)?.parse().ok()).unwrap_or(now);
        offer.attributes.insert(SINCE.into(), since.to_string());
        match GRACE_PERIOD
            .checked_sub(now.duration_since(since).unsigned_abs())
            .filter(|it| !it.is_zero())
        {
            Some(rest) => rests.push(rest),
            None => overdue.push((offer, obstacle)),
        }
    }
    // If none works, withholding them would only make Cluster API forget where its machines belong.
    if overdue.len() == eligible {
        overdue.clear();
    }
    let notes = overdue.into_iter().map(|(offer, obstacle)| {
        offer.control_plane = Some(false);
        format!("{} is withheld from the control plane, as it {obstacle}", offer.name)
    });
    (notes.collect(), rests.into_iter().min())
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_domain_that_stays_unusable_is_withheld_unless_all_are() {
        let has_class = json!({"availableStorageClasses": ["fast"]});
        let domains = json!([
            {"name": "dead", "attributes": has_class, "unavailable": "Offline"},
            {"name": "bare"},
            {"name": "sound", "attributes": has_class},
        ]);
        let spec =
            json!({"providerClassRef": {"name": "c"}, "connection": {"endpoint": "https://a"}});
        let provider = json!({"metadata": {}, "spec": spec, "status": {"failureDomains": domains}});
        let providers = [Arc::new(from_value(provider).unwrap())];
        let needs = Needs { storage: ["fast".into()].into(), ..Needs::default() };
        let at = |seconds, names: &[&str], earlier: &[ClusterFailureDomain]| {
            let offer = |name| from_value(json!({"name": name, "controlPlane": true})).unwrap();
            let mut offers: Vec<ClusterFailureDomain> = names.iter().map(offer).collect();
            let now = Timestamp::from_second(seconds).unwrap();
            let (notes, rest) = withhold(&mut offers, earlier, &providers, &needs, now);
            (offers, notes, rest)
        };
        let all = ["dead", "bare", "sound"];
        let (first, notes, rest) = at(0, &all, &[]);
        assert_eq!((notes.len(), rest), (0, Some(GRACE_PERIOD)));
        let (later, notes, rest) = at(300, &all, &first);
        let offered = Vec::from_iter(later.iter().filter_map(|it| it.control_plane));
        assert_eq!((offered, rest), (vec![false, false, true], None));
        assert!(notes[0].contains("dead") && notes[1].contains("fast"));
        assert!(at(300, &all[..2], &first).1.is_empty());
    }
}

//! Keeping VMs apart.

use std::collections::BTreeSet;

use banlieue_api::condition::Reason;
use banlieue_api::provider::FailureDomain;
use banlieue_api::vm::{AffinityMode, AntiAffinity};

use super::{Verdict, require};
use crate::{Estate, Request};

/// The topology keys and values that one VM should stay out of, by its rules or by others'.
pub struct Neighbours<'a> {
    own_rules: &'a [AntiAffinity],
    forbidden: BTreeSet<(&'a str, &'a str)>,
    disliked: Vec<(&'a str, &'a str)>,
}

impl<'a> Neighbours<'a> {
    pub fn of(request: &'a Request<'_>, estate: &'a Estate<'_>) -> Self {
        let own_rules = &request.rules.anti_affinity;
        let mut neighbours = Self { own_rules, forbidden: BTreeSet::new(), disliked: Vec::new() };
        for other in estate.ledger.occupants().filter(|other| other.name != request.name) {
            let ours = own_rules.iter().filter(|rule| rule.label_selector.matches(&other.labels));
            let theirs = other
                .anti_affinity
                .iter()
                .filter(|rule| rule.label_selector.matches(request.labels));
            for rule in ours.chain(theirs) {
                let place = estate.candidate(&other.provider, &other.domain);
                let Some(value) =
                    place.and_then(|place| place.domain.labels.get(&rule.topology_key))
                else {
                    continue;
                };
                match rule.mode {
                    AffinityMode::Required => {
                        neighbours.forbidden.insert((&rule.topology_key, value));
                    }
                    AffinityMode::Preferred => {
                        neighbours.disliked.push((&rule.topology_key, value))
                    }
                }
            }
        }
        neighbours
    }

    pub(super) fn check(&self, domain: &FailureDomain) -> Verdict {
        let reason = Reason::AntiAffinityUnsatisfied;
        for rule in self.own_rules.iter().filter(|rule| rule.mode == AffinityMode::Required) {
            let key = &rule.topology_key;
            require(domain.labels.contains_key(key), reason, || {
                format!("lack the topology label {key}")
            })?;
        }
        domain.labels.iter().try_for_each(|(key, value)| {
            let free = !self.forbidden.contains(&(key, value));
            require(free, reason, || format!("break anti-affinity on {key}"))
        })
    }

    pub fn broken_preferences(&self, domain: &FailureDomain) -> usize {
        let is_here = |(key, value): &&(&str, &str)| {
            domain.labels.get(*key).is_some_and(|label| label == value)
        };
        self.disliked.iter().filter(is_here).count()
    }
}

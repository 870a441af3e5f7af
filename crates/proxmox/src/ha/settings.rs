//! What the HA manager is told about one VM, in a form that can be compared.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

#[derive(Default, PartialEq)]
pub struct HaSettings {
    pub is_managed: bool,
    /// Whether the load balancer of version 9.2 leaves the VM where it is.
    pub is_pinned: bool,
    /// None listed means any.
    pub nodes: BTreeSet<String>,
    /// The nodes that have the guest's CD, if that is on a local storage.
    pub cd_copies: BTreeSet<String>,
    /// Each rule's name, and its members.
    pub apart: BTreeMap<String, BTreeSet<String>>,
    /// The rule that the upgrade to version 9 has made of our group. A VM can have only one such.
    pub converted_group: Option<String>,
}

impl Display for HaSettings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs = self.apart.values().map(|members| format!("{} apart", joined(members)));
        let nodes = (!self.nodes.is_empty()).then(|| format!("on {}", joined(&self.nodes)));
        let parts: Vec<_> = self
            .is_managed
            .then(|| "managed".into())
            .into_iter()
            .chain(self.is_pinned.then(|| "not rebalanced".into()))
            .chain(nodes)
            .chain(
                (!self.cd_copies.is_empty()).then(|| format!("CD on {}", joined(&self.cd_copies))),
            )
            .chain(pairs)
            .chain(self.converted_group.clone())
            .collect();
        formatter.write_str(&parts.join("; "))
    }
}

pub fn joined(members: &BTreeSet<String>) -> String {
    Vec::from_iter(members.iter().map(String::as_str)).join(",")
}

pub fn members(list: &str) -> BTreeSet<String> {
    list.split(',').filter(|member| !member.is_empty()).map(Into::into).collect()
}

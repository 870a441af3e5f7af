//! How far a host's networks reach, and which port groups they have.

use banlieue_api::infrastructure::libvirt::{NetworkKind, NetworkSource};
use banlieue_provider::{bail, best_effort};

use crate::domain::{Definition, DomainMark};
use crate::rpc::Connection;
use crate::xml::{self, Query};
use crate::{MachineScope, Result};

/// A network that libvirt defines.
pub struct Network {
    pub name: String,
    /// Whether its subnet ends at the host, as with NAT, routed and isolated networks. One of the
    /// same name on another host is then another network.
    pub is_host_only: bool,
    bridge: Option<String>,
    port_groups: Vec<String>,
}

impl Network {
    fn parse(text: &str) -> Result<Self> {
        let document = xml::parse(text)?;
        let root = document.root_element();
        let groups = root.all("portgroup").into_iter().filter_map(|group| group.get("@name"));
        Ok(Self {
            name: root.get("name").unwrap_or_default().into(),
            is_host_only: matches!(root.get("forward@mode"), None | Some("nat" | "route" | "open")),
            bridge: root.get("bridge@name").map(Into::into),
            port_groups: groups.map(Into::into).collect(),
        })
    }

    async fn named(rpc: &Connection, name: &str) -> Result<Option<Self>> {
        rpc.network_xml(name).await?.as_deref().map(Self::parse).transpose()
    }

    /// The active ones.
    pub async fn all(rpc: &Connection) -> Result<Vec<Self>> {
        let mut networks = Vec::new();
        // A host that uses only its own bridges may have no network driver to ask.
        for name in best_effort(rpc.active_networks().await)?.unwrap_or_default() {
            networks.extend(Self::named(rpc, &name).await?);
        }
        Ok(networks)
    }
}

pub async fn is_host_only(rpc: &Connection, source: &NetworkSource) -> Result<bool> {
    Ok(match source.kind {
        NetworkKind::Network => {
            Network::named(rpc, &source.name).await?.is_some_and(|network| network.is_host_only)
        }
        // The bridge may be one that libvirt created for such a network, as virbr0 is.
        NetworkKind::Bridge => Network::all(rpc)
            .await?
            .iter()
            .any(|network| network.is_host_only && network.bridge.as_ref() == Some(&source.name)),
    })
}

/// The network that keeps a VM from migrating while it runs. The host is asked only when a
/// migration is waiting to begin.
pub async fn host_bound_network(
    rpc: &Connection,
    scope: &MachineScope<'_>,
    mark: &DomainMark,
    present: &Definition,
) -> Result<Option<String>> {
    // A stopped domain is paused once its migration has begun. If it passed for one that awaits a
    // restart, it would be resumed.
    if scope.blueprint.settings.move_to.is_none() || mark.migration.is_some() {
        return Ok(None);
    }
    for nic in &present.nics {
        // An interface of another type, such as `direct`, is on no network of libvirt's.
        if let Ok(source) = NetworkSource::from_target(&nic.network)
            && is_host_only(rpc, &source).await?
        {
            return Ok(Some(format!("the network {}, which exists only on its host", source.name)));
        }
    }
    Ok(None)
}

/// libvirt ignores a port group that a network lacks, and puts the interface on the default VLAN.
pub async fn check_port_group(rpc: &Connection, source: &NetworkSource, group: &str) -> Result<()> {
    let network = match source.kind {
        NetworkKind::Network => Network::named(rpc, &source.name).await?,
        NetworkKind::Bridge => None,
    };
    if network.is_some_and(|network| network.port_groups.iter().any(|name| name == group)) {
        return Ok(());
    }
    bail!(
        MissingReference,
        "the {} {} has no portgroup {group}, so the interface would lose its VLAN; use a network that has \
         it, or remove the interface's portgroup with virsh edit",
        source.kind.as_str(),
        source.name
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_network_that_joins_the_hosts_own_link_reaches_other_hosts() {
        let is_host_only = |forward: &str| {
            Network::parse(&format!("<network><name>n</name>{forward}</network>"))
                .unwrap()
                .is_host_only
        };
        let with_mode = |mode| is_host_only(&format!("<forward mode='{mode}'/>"));
        assert!(is_host_only(""));
        assert_eq!(["nat", "route", "open"].map(with_mode), [true; 3]);
        assert_eq!(["bridge", "vepa", "passthrough", "hostdev"].map(with_mode), [false; 4]);
    }
}

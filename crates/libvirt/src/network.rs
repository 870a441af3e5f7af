//! What a host's networks are, how far they reach, and whether they can tag frames.

use crate::domain::interface::{Managed, Port};
use banlieue_api::infrastructure::libvirt::{NetworkKind, NetworkSource};
use banlieue_provider::{ErrorKind, bail, best_effort};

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
    pub port_groups: Vec<String>,
    is_open_vswitch: bool,
    /// Whether it hands out the functions of a network card, which tags frames itself.
    is_sr_iov: bool,
}

/// The first libvirt that sets VLANs on a Linux bridge.
const TAGS_ON_LINUX_BRIDGES: u64 = 11_000_000;
pub const CANNOT_TAG: &str =
    "it needs Open vSwitch, or a bridge with vlan_filtering and libvirt 11";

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
            is_open_vswitch: root.get("virtualport@type") == Some("openvswitch"),
            is_sr_iov: matches!(root.get("forward@mode"), Some("hostdev" | "passthrough")),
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

/// Fails with `MissingReference` if interfaces cannot be plugged into `source`.
pub async fn port(rpc: &Connection, source: &NetworkSource, trunks: &[u32]) -> Result<Port> {
    let NetworkSource { kind, name, vlan, portgroup } = source;
    let (is_open_vswitch, is_sr_iov, is_linux_bridge) = match kind {
        NetworkKind::Network => {
            let is_active = rpc.active_networks().await?.contains(name);
            let Some(network) = Network::named(rpc, name).await?.filter(|_| is_active) else {
                bail!(
                    MissingReference,
                    "the host has no active network {name}; define it and run virsh net-start"
                );
            };
            (
                network.is_open_vswitch,
                network.is_sr_iov,
                !network.is_host_only && network.bridge.is_some(),
            )
        }
        NetworkKind::Bridge | NetworkKind::Direct => {
            let is_bridge = *kind == NetworkKind::Bridge;
            let shown = match rpc.interface_xml(name).await {
                Err(error) if error.kind == ErrorKind::MissingReference => {
                    bail!(
                        MissingReference,
                        "the host has no {} {name}; create it",
                        if is_bridge { "bridge" } else { "interface" }
                    );
                }
                Err(error) if error.is_unanswered() => return Err(error),
                // A host with no interface driver cannot tell. The first start will.
                Err(_) => None,
                Ok(text) => xml::parse(&text)?.root_element().get("@type").map(String::from),
            };
            // libvirt shows a bridge of Open vSwitch as an ordinary interface.
            (is_bridge && shown.as_deref() == Some("ethernet"), false, is_bridge)
        }
    };
    let wants_tags = vlan.is_some() || !trunks.is_empty();
    let can_trunk = is_open_vswitch
        || wants_tags && is_linux_bridge && rpc.version().await? >= TAGS_ON_LINUX_BRIDGES;
    if vlan.is_some() && !(can_trunk || is_sr_iov) {
        bail!(MissingReference, "{name} cannot put an interface in a VLAN: {CANNOT_TAG}");
    }
    if let Some(group) = portgroup {
        check_port_group(rpc, source, group).await?;
    }
    Ok(Port {
        source: source.clone(),
        is_open_vswitch,
        trunks: if can_trunk { trunks.into() } else { Vec::new() },
    })
}

/// What earlier specs have set on an interface, as far as the machine's status remembers.
pub fn managed(scope: &MachineScope<'_>, interface: &str) -> Managed {
    let baseline = scope.machine.status.as_ref().map(|status| &status.machine.baseline);
    let agreed = |field| baseline?.get(&format!("interfaces[{interface}].{field}"));
    let has = |key| agreed("network").is_some_and(|target| target.contains(&format!(",{key}=")));
    Managed { vlan: has("vlan"), portgroup: has("portgroup"), trunks: agreed("trunks").is_some() }
}

pub async fn is_host_only(rpc: &Connection, source: &NetworkSource) -> Result<bool> {
    Ok(match source.kind {
        NetworkKind::Network => {
            Network::named(rpc, &source.name).await?.is_some_and(|network| network.is_host_only)
        }
        NetworkKind::Direct => false,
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
        // An interface of another type, such as `hostdev`, is on no network of libvirt's.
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
        NetworkKind::Bridge | NetworkKind::Direct => None,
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

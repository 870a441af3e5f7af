//! An interface's XML: what it is plugged into, and its VLANs. Pure.

use banlieue_api::blueprint::Nic;
use banlieue_api::infrastructure::libvirt::{LibvirtNic, NetworkKind, NetworkSource};
use roxmltree::Node;

use super::DEFAULT_NIC_MODEL;
use crate::splice::Splice;
use crate::xml::{Element, Query, element};

const OPEN_VSWITCH: &str = "openvswitch";

/// A network class's target, as one host has it.
#[derive(Clone, Default)]
pub struct Port {
    pub source: NetworkSource,
    pub is_open_vswitch: bool,
    /// Empty where the network cannot tag frames.
    pub trunks: Vec<u32>,
}

/// What an earlier spec has set. Anything else on an interface is an administrator's, and stays.
#[derive(Clone, Copy, Default)]
pub struct Managed {
    pub vlan: bool,
    pub portgroup: bool,
    pub trunks: bool,
}

impl Port {
    fn source(&self, portgroup: Option<&str>) -> Element {
        let source = match self.source.kind {
            NetworkKind::Direct => {
                element("source").with("dev", &self.source.name).with("mode", "bridge")
            }
            kind => element("source").with(kind.as_str(), &self.source.name),
        };
        source.with_any("portgroup", portgroup)
    }

    /// A libvirt network says this itself.
    fn virtual_port(&self) -> Option<Element> {
        let is_needed = self.is_open_vswitch && self.source.kind == NetworkKind::Bridge;
        is_needed.then(|| element("virtualport").with("type", OPEN_VSWITCH))
    }

    fn vlans(&self, untagged: Option<u32>, trunks: &[u32]) -> Option<Element> {
        let tag = |id: &u32| element("tag").with("id", id);
        if trunks.is_empty() {
            return untagged.map(|id| element("vlan").child(tag(&id)));
        }
        // Untagged frames must still pass. They are VLAN 0 on Open vSwitch, and VLAN 1 on a Linux bridge.
        let untagged = untagged.unwrap_or(u32::from(!self.is_open_vswitch));
        let native = tag(&untagged).with_any("nativeMode", (untagged > 0).then_some("untagged"));
        let tagged = trunks.iter().filter(|id| **id != untagged).map(tag);
        Some(element("vlan").with("trunk", "yes").child(native).children(tagged))
    }
}

pub fn new(nic: &LibvirtNic, resolved: &Nic, port: &Port) -> Element {
    element("interface")
        .with("type", port.source.kind.as_str())
        .child(port.source(port.source.portgroup.as_deref()))
        .children(port.virtual_port())
        .children(port.vlans(port.source.vlan, &port.trunks))
        .children(resolved.mac_address.as_ref().map(|mac| element("mac").with("address", mac)))
        .child(element("model").with("type", nic.model.as_deref().unwrap_or(DEFAULT_NIC_MODEL)))
        .children(nic.mtu.map(|mtu| element("mtu").with("size", mtu)))
        .child(element("rom").with("enabled", "no"))
}

/// The VLAN of its untagged frames, and the VLANs that pass with their tags.
pub fn vlans_of(interface: Node<'_, '_>) -> (Option<u32>, Vec<u32>) {
    let tags = interface.all("vlan/tag");
    let is_trunk = tags.len() > 1 || interface.get("vlan@trunk") == Some("yes");
    let ids = |is_untagged: bool| {
        let own =
            tags.iter().filter(|it| (!is_trunk || it.get("@nativeMode").is_some()) == is_untagged);
        Vec::from_iter(own.filter_map(|it| it.get("@id")?.parse().ok()).filter(|id| *id > 0))
    };
    (ids(true).pop(), ids(false))
}

/// `None` for an interface of another type, such as `hostdev`.
pub fn source_of(interface: Node<'_, '_>) -> Option<NetworkSource> {
    // A running domain shows a network that is a host's bridge as that bridge.
    let (kind, path) =
        match interface.get("source@network").map_or(interface.get("@type")?, |_| "network") {
            "network" => (NetworkKind::Network, "source@network"),
            "bridge" => (NetworkKind::Bridge, "source@bridge"),
            "direct" => (NetworkKind::Direct, "source@dev"),
            _ => return None,
        };
    let portgroup = interface.get("source@portgroup").map(Into::into);
    Some(NetworkSource {
        kind,
        name: interface.get(path)?.into(),
        vlan: vlans_of(interface).0,
        portgroup,
    })
}

/// The port group that the interface will have at `port`. The caller checks that the network has it.
pub fn port_group_at<'a>(
    interface: Node<'a, '_>,
    port: &'a Port,
    managed: Managed,
) -> Option<&'a str> {
    port.source
        .portgroup
        .as_deref()
        .or(interface.get("source@portgroup").filter(|_| !managed.portgroup))
}

pub fn plug_into(splice: &mut Splice<'_>, interface: Node<'_, '_>, port: &Port, managed: Managed) {
    let is_replugged = source_of(interface).is_none_or(|old| !old.has_same_device(&port.source));
    let group = port_group_at(interface, port, managed);
    if is_replugged || group != interface.get("source@portgroup") {
        splice.set_attribute(interface, "type", port.source.kind.as_str());
        splice.set_child(interface, "source", Some(port.source(group)));
    }
    if is_replugged
        && port.is_open_vswitch != (interface.get("virtualport@type") == Some(OPEN_VSWITCH))
    {
        splice.set_child(interface, "virtualport", port.virtual_port());
    }
    let untagged = port.source.vlan.or(vlans_of(interface).0.filter(|_| !managed.vlan));
    set_vlans(splice, interface, port, untagged, managed);
}

/// Changes only the trunks, which a running domain allows.
pub fn set_trunks(splice: &mut Splice<'_>, interface: Node<'_, '_>, port: &Port, managed: Managed) {
    set_vlans(splice, interface, port, vlans_of(interface).0, managed);
}

fn set_vlans(
    splice: &mut Splice<'_>,
    interface: Node<'_, '_>,
    port: &Port,
    untagged: Option<u32>,
    managed: Managed,
) {
    let (old_untagged, old_trunks) = vlans_of(interface);
    let trunks = if managed.trunks || !port.trunks.is_empty() { &port.trunks } else { &old_trunks };
    if (untagged, trunks) != (old_untagged, &old_trunks) {
        splice.set_child(interface, "vlan", port.vlans(untagged, trunks));
    }
}

//! What a domain's XML says.

use banlieue_api::common::{Firmware, Target};
use banlieue_provider::{BackendError, Mark, ObservedNic};
use roxmltree::Node;

use super::{AGENT_CHANNEL, file_name, mark};
use crate::xml::{self, Query};

pub struct Definition {
    pub mark: Option<Mark>,
    pub machine_type: String,
    pub cpus: u32,
    pub memory_mib: u64,
    pub firmware: Firmware,
    pub tpm: bool,
    /// Each disk's path and bus.
    pub disks: Vec<(String, String)>,
    /// Each interface and its model.
    pub nics: Vec<(ObservedNic, String)>,
    /// The name of every file that the domain reads, backing files included.
    pub file_names: Vec<String>,
    /// Only the XML of a running domain tells.
    pub agent_connected: bool,
}

impl Definition {
    pub fn parse(text: &str) -> Result<Self, BackendError> {
        let document = xml::parse(text)?;
        let domain = document.root_element();
        let owned = |node: Node<'_, '_>, path| node.get(path).unwrap_or_default().to_owned();
        let sources = domain.descendants().filter(|node| node.has_tag_name("source"));
        let paths =
            sources.filter_map(|source| source.attribute("file").or(source.attribute("volume")));
        let is_agent = |channel: &Node<'_, '_>| channel.get("target@name") == Some(AGENT_CHANNEL);
        Ok(Self {
            mark: mark::read(domain),
            machine_type: owned(domain, "os/type@machine"),
            cpus: domain
                .get("vcpu@current")
                .or(domain.get("vcpu"))
                .and_then(|count| count.parse().ok())
                .unwrap_or(0),
            // libvirt always answers in KiB.
            memory_mib: domain.get("memory").and_then(|kib| kib.parse::<u64>().ok()).unwrap_or(0)
                >> 10,
            firmware: firmware(domain),
            tpm: !domain.all("devices/tpm").is_empty(),
            disks: domain
                .all("devices/disk")
                .into_iter()
                .map(|disk| (owned(disk, "source@file"), owned(disk, "target@bus")))
                .collect(),
            nics: domain
                .all("devices/interface")
                .into_iter()
                .map(|node| (nic(node), owned(node, "model@type")))
                .collect(),
            file_names: paths.map(|path| file_name(path).into()).collect(),
            agent_connected: domain
                .all("devices/channel")
                .into_iter()
                .filter(is_agent)
                .any(|channel| channel.get("target@state") == Some("connected")),
        })
    }
}

fn firmware(domain: Node<'_, '_>) -> Firmware {
    let features = domain.all("os/firmware/feature");
    let keys = features.iter().find(|feature| feature.get("@name") == Some("enrolled-keys"));
    // Some releases drop the features once they have chosen a loader.
    let is_secure =
        keys.map_or(domain.get("os/loader@secure"), |keys| keys.get("@enabled")) == Some("yes");
    match domain.get("os@firmware") == Some("efi") || domain.get("os/loader@type") == Some("pflash")
    {
        true if is_secure => Firmware::EfiSecure,
        true => Firmware::Efi,
        false => Firmware::Bios,
    }
}

fn nic(interface: Node<'_, '_>) -> ObservedNic {
    let kind = interface.get("@type").unwrap_or_default();
    let source = interface.all("source").first().and_then(|source| source.attribute(kind));
    ObservedNic {
        mac_address: interface.get("mac@address").unwrap_or_default().to_lowercase(),
        network: Target::from([(kind.into(), source.unwrap_or_default().into())]),
        mtu: interface.get("mtu@size").and_then(|size| size.parse().ok()),
    }
}

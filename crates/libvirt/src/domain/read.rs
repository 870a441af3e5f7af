//! What a domain's XML says.

use banlieue_api::common::{Firmware, Target};
use banlieue_provider::{ObservedNic, failure, trunk_list};
use roxmltree::Node;

use super::interface::{source_of, vlans_of};
use super::layers::Layers;
use super::{AGENT_CHANNEL, DomainMark, Drive, Source, cpu, mark};
use crate::Result;
use crate::xml::{self, Query};

#[derive(Clone)]
pub struct Definition {
    name: String,
    /// Also `None` for a mark that cannot be read, which [`Definition::checked_mark`] tells apart.
    pub mark: Option<DomainMark>,
    has_mark_element: bool,
    pub tags: Vec<String>,
    pub machine_type: String,
    /// `kvm` or `qemu`.
    pub domain_type: String,
    pub cpu_model: String,
    pub cpus: u32,
    pub most_cpus: u32,
    pub sockets: u32,
    pub memory_mib: u64,
    pub most_memory_mib: Option<u64>,
    pub firmware: Firmware,
    /// The file of the EFI variables, if the XML names it.
    pub nvram: Option<String>,
    pub tpm: bool,
    /// The kinds of those that it has, such as `pci hostdev`.
    pub host_devices: Vec<String>,
    pub drives: Vec<Drive>,
    pub has_virtio_scsi: bool,
    /// The paths of files that the firmware hands to the guest.
    pub firmware_files: Vec<String>,
    pub nics: Vec<ObservedNic>,
    /// Of every device, with backing files and the targets of running copies.
    pub sources: Vec<Source>,
    /// The file that the first serial port is logged to.
    pub serial_log: Option<String>,
    /// As it is stored. It fails only those who need it.
    pub layers: Result<Layers>,
    /// Only the XML of a running domain tells.
    pub agent_connected: bool,
}

impl Definition {
    /// Fails for a mark that cannot be read, since the domain is then neither ours nor nobody's.
    pub fn checked_mark(&self) -> Result<Option<&DomainMark>> {
        if self.mark.is_some() || !self.has_mark_element {
            return Ok(self.mark.as_ref());
        }
        Err(failure!(
            Invalid,
            "the mark of the domain {0} cannot be read, so nothing is changed; upgrade banlieue, or fix it with virsh metadata {0} {1} --edit --key {2} --config",
            self.name,
            mark::NAMESPACE,
            mark::PREFIX
        ))
    }

    /// Its disks other than VMVolumes, in the order in which adoption names them: as it boots.
    pub fn disks_to_adopt(&self) -> Vec<&Drive> {
        let is_disk = |drive: &&Drive| {
            !drive.is_cd
                && drive.bus != "fdc"
                && drive.source != Source::Empty
                && drive.volume_tag().is_none()
        };
        let mut disks: Vec<_> = self.drives.iter().filter(is_disk).collect();
        disks.sort_by_key(|drive| (drive.boot_order.unwrap_or(u32::MAX), drive.is_read_only));
        disks
    }

    /// A model may be spelt in several ways.
    pub fn has_cpu_model(&self, model: &str) -> bool {
        cpu::canonical(model, self.domain_type == "kvm") == self.cpu_model
    }

    pub fn read_only_files(&self) -> impl Iterator<Item = &str> {
        let cds = self
            .drives
            .iter()
            .filter(|drive| drive.is_cd && !drive.path.is_empty())
            .map(|drive| &drive.path);
        cds.chain(&self.firmware_files).map(String::as_str)
    }

    pub fn parse(text: &str) -> Result<Self> {
        let document = xml::parse(text)?;
        let domain = document.root_element();
        let owned = |node: Node<'_, '_>, path| node.get(path).unwrap_or_default().to_owned();
        let holders = domain.descendants().filter(|node| !node.all("source").is_empty());
        let is_agent = |channel: &Node<'_, '_>| channel.get("target@name") == Some(AGENT_CHANNEL);
        let count = |path| domain.get(path).and_then(|count| count.parse::<u32>().ok());
        // libvirt always answers in KiB.
        let mib =
            |path| domain.get(path).and_then(|kib| kib.parse::<u64>().ok()).map(|kib| kib >> 10);
        let most_cpus = count("vcpu").unwrap_or(0);
        Ok(Self {
            name: owned(domain, "name"),
            mark: DomainMark::read(domain),
            has_mark_element: DomainMark::node(domain).is_some(),
            tags: mark::read_tags(domain),
            machine_type: owned(domain, "os/type@machine"),
            domain_type: owned(domain, "@type"),
            cpu_model: cpu::model_of(domain),
            cpus: count("vcpu@current").unwrap_or(most_cpus),
            most_cpus,
            sockets: count("cpu/topology@sockets").unwrap_or(most_cpus),
            memory_mib: mib("memory").unwrap_or(0),
            most_memory_mib: mib("maxMemory"),
            firmware: firmware(domain),
            nvram: domain
                .get("os/nvram/source@file")
                .or(domain.get("os/nvram"))
                .filter(|it| it.starts_with('/'))
                .map(Into::into),
            tpm: !domain.all("devices/tpm").is_empty(),
            host_devices: ["devices/hostdev", "devices/filesystem"]
                .into_iter()
                .flat_map(|path| domain.all(path))
                .map(|it| format!("{} {}", owned(it, "@type"), it.tag_name().name()))
                .collect(),
            drives: domain.all("devices/disk").into_iter().map(Drive::of).collect(),
            has_virtio_scsi: domain.all("devices/controller").into_iter().any(|controller| {
                controller.get("@model") == Some("virtio-scsi")
                    && controller.get("@index") == Some("0")
            }),
            firmware_files: domain
                .all("sysinfo/entry")
                .into_iter()
                .filter_map(|entry| entry.get("@file").map(Into::into))
                .collect(),
            nics: domain.all("devices/interface").into_iter().map(nic).collect(),
            sources: holders.map(Source::of).collect(),
            layers: Layers::read(domain),
            serial_log: domain.get("devices/serial/log@file").map(Into::into),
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
    let other =
        || Target::from([(interface.get("@type").unwrap_or_default().into(), String::new())]);
    ObservedNic {
        mac_address: interface.get("mac@address").unwrap_or_default().to_lowercase(),
        network: source_of(interface).map_or_else(other, |source| source.target()),
        mtu: interface.get("mtu@size").and_then(|size| size.parse().ok()),
        model: Some(interface.get("model@type").unwrap_or_default().into()),
        trunks: Some(trunk_list(&vlans_of(interface).1)),
    }
}

//! What the host can run.

use banlieue_api::common::{Architecture, Firmware};
use banlieue_api::infrastructure::libvirt::is_hosts_cpu;
use banlieue_api::provider::{Capacity, DomainType, Provider};
use banlieue_provider::bail;
use roxmltree::Node;

use crate::Result;
use crate::domain::cpu;
use crate::rpc::Connection;
use crate::xml::{self, Query, element};

/// How guests run on this host. They have the host's own architecture.
pub struct Platform {
    pub architecture: Architecture,
    pub accelerated: bool,
    pub firmware: Vec<Firmware>,
    /// Whether there is an EFI build with no Secure Boot in it.
    pub has_plain_efi: bool,
    pub has_tpm: bool,
    pub has_vnc: bool,
    pub can_nest: bool,
    /// These three are for new VMs: the Provider's settings, or else the defaults.
    pub machine_type: String,
    pub cpu_model: String,
    pub cpu_features: Vec<String>,
    /// With their aliases.
    pub machine_types: Vec<String>,
    /// The element `cpu` of a guest that has all of the host's features. Empty if libvirt cannot tell.
    pub own_cpu: String,
    /// Hyper-V's, as far as libvirt lists them.
    pub enlightenments: Vec<String>,
    /// The CPUs and the memory.
    pub capacity: Capacity,
}

impl Platform {
    pub async fn probe(rpc: &Connection, provider: &Provider) -> Result<Self> {
        let mut platform =
            Self::from_capabilities(&rpc.capabilities().await?, provider.spec.libvirt.domain_type)?;
        let details = rpc
            .domain_capabilities(
                platform.architecture_name(),
                platform.machine_family(),
                platform.domain_type(),
            )
            .await?;
        platform.read_details(xml::parse(&details)?.root_element());
        let settings = &provider.spec.libvirt;
        let usual = match (platform.accelerated, platform.architecture) {
            (true, Architecture::Amd64) => "host-model",
            _ => "host",
        };
        platform.machine_type =
            settings.machine_type.as_deref().unwrap_or(platform.machine_family()).into();
        platform.cpu_model = settings.cpu_model.as_deref().unwrap_or(usual).into();
        platform.cpu_features.clone_from(&settings.cpu_features);
        platform.can_nest &= is_hosts_cpu(&platform.cpu_model)
            || settings.cpu_features.iter().any(|it| it == "+vmx" || it == "+svm");
        Ok(platform)
    }

    pub fn check_machine_type(&self, name: &str) -> Result<()> {
        if self.machine_types.iter().any(|own| own == name) {
            return Ok(());
        }
        bail!(
            Invalid,
            "the host's QEMU has no machine type {name}; upgrade it, or set spec.libvirt.machineType to a type that all hosts have"
        )
    }

    /// A model that every host of the architecture can run, where there is one.
    pub fn portable_cpu_model(&self) -> &'static str {
        if self.architecture == Architecture::Amd64 { cpu::PORTABLE } else { "host" }
    }

    pub fn domain_type(&self) -> &'static str {
        if self.accelerated { "kvm" } else { "qemu" }
    }

    pub fn architecture_name(&self) -> &'static str {
        match self.architecture {
            Architecture::Amd64 => "x86_64",
            Architecture::Arm64 => "aarch64",
        }
    }

    /// The alias of the newest machine type.
    pub fn machine_family(&self) -> &'static str {
        match self.architecture {
            Architecture::Amd64 => "q35",
            Architecture::Arm64 => "virt",
        }
    }

    fn from_capabilities(text: &str, wanted: Option<DomainType>) -> Result<Self> {
        let document = xml::parse(text)?;
        let root = document.root_element();
        let name = root.get("host/cpu/arch").unwrap_or_default();
        let architecture = match name {
            "x86_64" => Architecture::Amd64,
            "aarch64" => Architecture::Arm64,
            _ => {
                bail!(Invalid, "the host is {name}, and only x86_64 and aarch64 are supported");
            }
        };
        let guests =
            root.all("guest/arch").into_iter().filter(|guest| guest.get("@name") == Some(name));
        let machines = guests
            .clone()
            .flat_map(|guest| guest.descendants())
            .filter(|it| it.has_tag_name("machine"));
        let types: Vec<_> = guests
            .flat_map(|guest| guest.all("domain"))
            .filter_map(|domain| domain.get("@type"))
            .collect();
        let accelerated = match (wanted, types.contains(&"kvm")) {
            _ if types.is_empty() => {
                bail!(Invalid, "the host has no QEMU for {name}; install it");
            }
            (Some(DomainType::Kvm), false) => {
                bail!(
                    Invalid,
                    "the host has no KVM; enable it, or set spec.libvirt.domainType to qemu"
                );
            }
            (Some(DomainType::Qemu), _) => false,
            (_, has_kvm) => has_kvm,
        };
        let cells = root.all("host/topology/cells/cell");
        let sum = |path| {
            let figures = cells.iter().filter_map(|cell| cell.get(path)?.parse().ok());
            figures.fold(0, u64::saturating_add)
        };
        Ok(Self {
            capacity: Capacity::of(sum("cpus@num"), sum("memory").saturating_mul(1024)),
            architecture,
            accelerated,
            firmware: Vec::new(),
            has_plain_efi: false,
            has_tpm: false,
            has_vnc: false,
            can_nest: false,
            machine_type: String::new(),
            cpu_model: String::new(),
            cpu_features: Vec::new(),
            machine_types: machines.filter_map(|it| it.text().map(Into::into)).collect(),
            own_cpu: String::new(),
            enlightenments: Vec::new(),
        })
    }

    fn read_details(&mut self, root: Node<'_, '_>) {
        let offers = |path: &str, name: &str, value: &str| {
            let lists = root
                .all(&format!("{path}/enum"))
                .into_iter()
                .filter(|list| list.get("@name") == Some(name));
            lists.flat_map(|list| list.all("value")).any(|offered| offered.text() == Some(value))
        };
        let has_efi = offers("os", "firmware", "efi");
        let firmware = [
            (Firmware::Bios, self.architecture == Architecture::Amd64),
            (Firmware::Efi, has_efi),
            (Firmware::EfiSecure, has_efi && offers("os/loader", "secure", "yes")),
        ];
        self.firmware = firmware
            .into_iter()
            .filter_map(|(firmware, present)| present.then_some(firmware))
            .collect();
        // `secure` always offers "no", so the file names have to tell.
        let loaders = root.all("os/loader/value");
        self.has_plain_efi = loaders.iter().filter_map(Node::text).any(|path| {
            ![".secboot", ".ms.", "-ms", "smm", "sev", "tdx", ".cc."]
                .iter()
                .any(|special| path.contains(special))
        });
        self.has_tpm = offers("devices/tpm", "backendModel", "emulator");
        self.has_vnc = offers("devices/graphics", "type", "vnc");
        let is_nesting = |feature: &Node<'_, '_>| {
            matches!(feature.get("@name"), Some("vmx" | "svm"))
                && feature.get("@policy") == Some("require")
        };
        self.can_nest = self.accelerated && root.all("cpu/mode/feature").iter().any(is_nesting);
        self.enlightenments = root
            .all("features/hyperv/enum/value")
            .iter()
            .filter_map(|it| it.text().map(Into::into))
            .collect();
        let modes = root.all("cpu/mode");
        let host_model = modes
            .iter()
            .find(|mode| mode.get("@name") == Some("host-model") && mode.has_children());
        if let Some(mode) = host_model {
            let parts = ["model", "vendor", "feature"].map(|name| mode.all(name)).concat();
            let text = root.document().input_text();
            let cpu = element("cpu").with("mode", "custom").with("match", "exact");
            self.own_cpu =
                parts.iter().fold(cpu, |cpu, part| cpu.markup(&text[part.range()])).to_string();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accelerated(types: &str, wanted: Option<DomainType>) -> Result<bool> {
        let host = "<host><cpu><arch>x86_64</arch></cpu></host>";
        let text = format!(
            "<capabilities>{host}<guest><arch name='x86_64'>{types}</arch></guest></capabilities>"
        );
        Platform::from_capabilities(&text, wanted).map(|platform| platform.accelerated)
    }

    #[test]
    fn kvm_is_used_where_it_is_offered_and_not_turned_down() {
        let both = "<domain type='qemu'/><domain type='kvm'/>";
        let emulation = "<domain type='qemu'/>";
        assert_eq!(accelerated(both, None), Ok(true));
        assert_eq!(accelerated(both, Some(DomainType::Qemu)), Ok(false));
        assert_eq!(accelerated(emulation, None), Ok(false));
        assert!(
            accelerated(emulation, Some(DomainType::Kvm)).unwrap_err().message.contains("no KVM")
        );
    }
}

//! The capability behind `banlieue discover` and `banlieue import`. It only reads.

use async_trait::async_trait;
use banlieue_api::common::{Firmware, OsFamily, Target};
use banlieue_api::image::SourceKind;
use banlieue_api::provider::Provider;

use crate::{Access, ObservedNic, Result, RunState};

/// Says whether a VM of this name is wanted.
pub type NameFilter<'a> = &'a (dyn Fn(&str) -> bool + Sync);

#[async_trait]
pub trait Survey: Sync {
    /// It is called after [`crate::Backend::discover`], as is `unmarked_vms`.
    async fn offer(&self) -> Result<Offer>;

    /// Gives `provider` the settings with which its VMs can migrate to each of these other endpoints,
    /// and tries the way there. Returns what stands in the way, one sentence each.
    async fn fit_to_peers(
        &self,
        _provider: &mut Provider,
        _peers: &[Access],
    ) -> Result<Vec<String>> {
        crate::bail!(
            Unsupported,
            "on this backend, VMs migrate only within one endpoint; leave out --peer"
        )
    }

    /// The VMs that could be adopted, of those whose names `is_wanted` takes.
    async fn unmarked_vms(
        &self,
        provider: &Provider,
        is_wanted: NameFilter<'_>,
    ) -> Result<Vec<FoundVm>>;
}

#[derive(Default)]
pub struct Offer {
    /// Each with its name and its free bytes. One may be listed once for each failure domain.
    pub storage: Vec<(String, Target, u64)>,
    /// Each with its name, the usual one first.
    pub networks: Vec<(String, Target)>,
    /// Those that discovery does not confirm are dropped.
    pub features: Vec<&'static str>,
    pub templates: Vec<Template>,
    /// Files that may be images or someone's data, each with the reason for the doubt.
    pub doubtful_templates: Vec<(Template, String)>,
    pub warnings: Vec<String>,
}

impl Offer {
    /// For a storage whose target is `{key: name}`.
    pub fn add_storage(&mut self, key: &str, name: &str, free_bytes: u64) {
        self.storage.push((name.into(), Target::from([(key.into(), name.into())]), free_bytes));
    }

    /// For a target with several keys, which is named after their values. One that is there is left out.
    pub fn add_network(&mut self, target: Target) {
        if self.networks.iter().all(|(_, known)| *known != target) {
            let parts = target.iter().map(|(key, value)| if value == "true" { key } else { value });
            self.networks.push((Vec::from_iter(parts.map(String::as_str)).join("-"), target));
        }
    }

    /// For networks whose targets are `{key: name}`. The `usual` one comes first.
    pub fn add_networks(&mut self, key: &str, mut names: Vec<String>, usual: &str) {
        names.sort_by_key(|name| (name != usual, name.clone()));
        self.networks.extend(names.into_iter().map(|it| (it.clone(), [(key.into(), it)].into())));
    }
}

pub struct Template {
    pub name: String,
    pub kind: SourceKind,
    pub reference: String,
    /// Where the backend knows.
    pub os_family: Option<OsFamily>,
    pub firmware: Option<Firmware>,
}

pub struct FoundVm {
    /// As `adopt.id` takes it.
    pub id: String,
    pub name: String,
    pub failure_domain: String,
    pub state: RunState,
    pub cpus: u32,
    pub sockets: Option<u32>,
    pub memory_mib: u64,
    pub firmware: Firmware,
    pub tpm: bool,
    /// Those that `spec.tags` stands for, and the others.
    pub tags: Vec<String>,
    pub other_tags: Vec<String>,
    /// In the order that adoption names them.
    pub disks: Vec<FoundDisk>,
    pub nics: Vec<FoundNic>,
}

pub struct FoundDisk {
    pub bytes: u64,
    pub storage: Target,
    /// As a VMClass spells it. Empty where a class has no say.
    pub bus: String,
}

impl FoundDisk {
    const UNMANAGED: &str = "unmanaged";

    /// A disk that is on no storage that we manage, such as a block device.
    pub fn not_managed(description: String, bus: String) -> Self {
        Self { bytes: 0, storage: Target::from([(Self::UNMANAGED.into(), description)]), bus }
    }

    /// What the disk is, if adoption leaves it alone. It needs a place in the class only if it is
    /// the first, since the boot disk always gets the first name.
    pub fn unmanaged(&self) -> Option<&str> {
        self.storage.get(Self::UNMANAGED).map(String::as_str)
    }
}

impl From<ObservedNic> for FoundNic {
    fn from(nic: ObservedNic) -> Self {
        Self { networks: vec![nic.network], model: nic.model.unwrap_or_default(), mtu: nic.mtu }
    }
}

pub struct FoundNic {
    /// Each way to name its network.
    pub networks: Vec<Target>,
    /// As a VMClass spells it.
    pub model: String,
    pub mtu: Option<u32>,
}

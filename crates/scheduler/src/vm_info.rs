//! A VM as the scheduler sees it.

use std::net::IpAddr;
use std::sync::Arc;

use banlieue_api::availability::RestartPriority;
use banlieue_api::binding::Placement;
use banlieue_api::binding::{Claimed, claimed_by};
use banlieue_api::blueprint::Blueprint;
use banlieue_api::blueprint::Machine;
use banlieue_api::class::ClassInterface;
use banlieue_api::class::VMClassSpec;
use banlieue_api::common::Labels;
use banlieue_api::common::StaticAddress;
use banlieue_api::identity::Identity;
use banlieue_api::names::{annotation, label};
use banlieue_api::provider::ProviderKey;
use banlieue_api::selector::{Operator, Requirement, Selector};
use banlieue_api::vm::{AffinityMode, MigrationPolicy, PlacementRules, VirtualMachine};
use banlieue_api::volume::DISK_PREFIX;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct VmInfo {
    pub namespace: String,
    pub name: String,
    pub labels: Labels,
    pub rules: PlacementRules,
    pub size: Size,
    pub addresses: Addresses,
    pub volumes: Vec<String>,
    /// The volumes that exist and are not attached to the VM yet. The VM must go where it can reach
    /// them.
    pub volume_locations: Vec<VolumeLocation>,
    pub is_highly_available: bool,
    pub restart_priority: RestartPriority,
}

/// IP and MAC addresses in their canonical spelling, each after its network class.
pub type Addresses = Vec<(String, String)>;

#[derive(Clone, Debug, PartialEq)]
pub struct VolumeLocation {
    pub volume: String,
    pub storage_class: String,
    pub home: Place,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Size {
    pub cpus: u32,
    pub max_cpus: Option<u32>,
    pub memory_mib: u32,
    /// The storage class and the GiB of each disk.
    pub disks: Vec<(String, u32)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub provider_namespace: String,
    pub provider: String,
    pub domain: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PlacedVm {
    pub place: Place,
    pub vm_info: Arc<VmInfo>,
    /// Whether the VM is migrating from here to another place, where it also counts.
    pub is_leaving: bool,
}

impl Size {
    /// `class` has the VM's overrides in it.
    pub fn of(class: &VMClassSpec) -> Self {
        let hardware = &class.hardware;
        let disks = hardware.disks.iter().map(|disk| (disk.storage_class.clone(), disk.size_gib));
        Self {
            cpus: hardware.cpus,
            max_cpus: hardware.processor.max_cpus,
            memory_mib: hardware.memory_mib,
            disks: disks.collect(),
        }
    }

    pub(crate) fn most_cpus(&self) -> u32 {
        self.max_cpus.unwrap_or(0).max(self.cpus)
    }

    pub(crate) fn gib_of(&self, class: &str) -> u64 {
        self.disks.iter().filter(|(own, _)| own == class).map(|(_, gib)| u64::from(*gib)).sum()
    }
}

impl Place {
    pub fn new((namespace, name): ProviderKey<'_>, domain: &str) -> Self {
        Self { provider_namespace: namespace.into(), provider: name.into(), domain: domain.into() }
    }

    pub fn of(placement: &Placement) -> Self {
        Self::new(placement.provider_key(), &placement.failure_domain)
    }

    pub fn provider_key(&self) -> ProviderKey<'_> {
        (&self.provider_namespace, &self.provider)
    }
}

fn on_interface<'a>(
    interface: &ClassInterface,
    fixed: impl Iterator<Item = &'a StaticAddress>,
    mac: Option<&String>,
) -> Addresses {
    let fixed = fixed.filter_map(|it| Some(it.address.parse::<IpAddr>().ok()?.to_string()));
    let all = fixed.chain(mac.map(|mac| mac.to_ascii_lowercase()));
    all.map(|address| (interface.network_class.clone(), address)).collect()
}

/// The addresses that a machine names, which was built from `class`.
pub fn addresses_of(machine: &Blueprint, class: &VMClassSpec) -> Addresses {
    let all = class.network.interfaces.iter().filter_map(|interface| {
        let nic = machine.nics.iter().find(|nic| nic.name == interface.name)?;
        Some(on_interface(interface, nic.ipam.addresses(), nic.mac_address.as_ref()))
    });
    all.flatten().collect()
}

pub(crate) fn volumes(class: &VMClassSpec) -> Vec<String> {
    let names = class.hardware.disks.iter().filter_map(|disk| disk.name.strip_prefix(DISK_PREFIX));
    names.map(String::from).collect()
}

/// While a VM is asked to migrate to one failure domain, no other fits it. Its own rules hold too,
/// or it would leave again once it had arrived.
fn rules_of(vm: &VirtualMachine) -> PlacementRules {
    let mut rules = vm.spec.placement.clone();
    let target = vm.metadata.annotations.as_ref().and_then(|all| all.get(annotation::MIGRATE_TO));
    if let Some(target) = target.filter(|_| vm.spec.migration_policy != MigrationPolicy::Never) {
        rules.failure_domain_selector.match_expressions.push(Requirement {
            key: label::NAME.into(),
            operator: Operator::In,
            values: vec![target.clone()],
        });
    }
    rules
}

impl VmInfo {
    pub fn of(vm: &VirtualMachine, class: &VMClassSpec) -> Self {
        let spec = &vm.spec;
        let addresses = class.network.interfaces.iter().filter_map(|interface| {
            let given = spec.override_of(&interface.name)?;
            let fixed = given.fixed.iter().chain(&given.additional_addresses);
            Some(on_interface(interface, fixed, given.mac_address.as_ref()))
        });
        let addresses = addresses.flatten();
        Self {
            namespace: vm.metadata.namespace.clone().unwrap_or_default(),
            name: vm.metadata.name.clone().unwrap_or_default(),
            labels: vm.metadata.labels.clone().unwrap_or_default(),
            rules: rules_of(vm),
            size: Size::of(class),
            addresses: addresses.collect(),
            volumes: volumes(class),
            volume_locations: Vec::new(),
            is_highly_available: class.high_availability.enabled,
            restart_priority: class.high_availability.restart_priority.unwrap_or_default(),
        }
    }

    /// For a machine that was built from `class`. It has no rules of its own.
    pub fn of_machine(machine: &impl Machine, class: &VMClassSpec) -> Self {
        let meta = machine.meta();
        let mut built = machine.blueprint();
        built.take_addresses(&claimed_by(machine));
        let addresses = addresses_of(&built, class).into_iter();
        // A disk that names a storage of the backend's has no class, and counts only towards quotas.
        let mut size = Size::of(class);
        let unclassed = built
            .disks
            .iter()
            .filter(|disk| class.hardware.disks.iter().all(|it| it.name != disk.name));
        size.disks.extend(unclassed.map(|disk| (String::new(), disk.size_gib)));
        Self {
            namespace: meta.namespace.clone().unwrap_or_default(),
            name: meta.name.clone().unwrap_or_default(),
            labels: meta.labels.clone().unwrap_or_default(),
            rules: PlacementRules::default(),
            size: Size {
                cpus: built.cpus,
                max_cpus: built.processor.max_cpus,
                memory_mib: built.settings.memory_mib,
                ..size
            },
            addresses: addresses.collect(),
            volumes: volumes(class),
            volume_locations: Vec::new(),
            is_highly_available: built.settings.high_availability.is_some(),
            restart_priority: RestartPriority::default(),
        }
    }

    /// Adds the addresses that pools have given, for a VM that has `class`.
    pub fn add_claimed(&mut self, class: &VMClassSpec, claimed: &Claimed) {
        for interface in &class.network.interfaces {
            let address = claimed.get(&interface.name).into_iter();
            self.addresses.extend(on_interface(interface, address, None));
        }
    }

    /// Adds the MAC addresses that follow from the VM's id, which no other VM may ask for.
    pub fn add_derived(&mut self, class: &VMClassSpec, identity: &Identity) {
        let derived = class.network.interfaces.iter();
        self.addresses
            .extend(derived.map(|it| (it.network_class.clone(), identity.mac_address(&it.name))));
    }

    /// Whether a required rule of either keeps the two apart.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        self.avoids(other, AffinityMode::Required)
    }

    /// The mode of the anti-affinity that the hypervisor must enforce between the two, if both are
    /// highly available.
    pub fn separation(&self, other: &Self) -> Option<AffinityMode> {
        let are_highly_available = self.is_highly_available && other.is_highly_available;
        let mut modes = [AffinityMode::Required, AffinityMode::Preferred].into_iter();
        modes.find(|mode| are_highly_available && self.avoids(other, *mode))
    }

    fn avoids(&self, other: &Self, mode: AffinityMode) -> bool {
        let names = |one: &Self, other: &Self| {
            one.rules
                .anti_affinity
                .iter()
                .any(|rule| rule.mode == mode && rule.label_selector.matches(&other.labels))
        };
        self.namespace == other.namespace && (names(self, other) || names(other, self))
    }

    /// The selectors that pick other VMs.
    pub(crate) fn selectors(&self) -> impl Iterator<Item = &Selector> {
        let apart = self.rules.anti_affinity.iter().map(|rule| &rule.label_selector);
        apart.chain(self.rules.topology_spread.iter().map(|rule| &rule.label_selector))
    }
}

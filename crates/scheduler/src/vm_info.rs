//! A VM as the scheduler sees it.

use std::net::IpAddr;
use std::sync::Arc;

use banlieue_api::binding::Placement;
use banlieue_api::blueprint::Machine;
use banlieue_api::class::VMClassSpec;
use banlieue_api::common::Labels;
use banlieue_api::names::{annotation, label};
use banlieue_api::selector::{Operator, Requirement, Selector};
use banlieue_api::vm::{AffinityMode, MigrationPolicy, PlacementRules, VirtualMachine};
use banlieue_api::volume::DISK_PREFIX;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct VmInfo {
    pub name: String,
    pub labels: Labels,
    pub rules: PlacementRules,
    pub size: Size,
    /// Each with its network class.
    pub addresses: Vec<(String, IpAddr)>,
    pub volumes: Vec<String>,
    /// The volumes that exist and are not attached to the VM yet. The VM must go where it can reach
    /// them.
    pub volume_locations: Vec<VolumeLocation>,
    pub is_highly_available: bool,
}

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
    pub fn of(placement: &Placement) -> Self {
        Self { provider: placement.provider.clone(), domain: placement.failure_domain.clone() }
    }
}

fn volumes(class: &VMClassSpec) -> Vec<String> {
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
        let addresses = class.network.interfaces.iter().flat_map(|interface| {
            let given = spec.override_of(&interface.name).into_iter();
            let all = given.flat_map(|it| it.fixed.iter().chain(&it.additional_addresses));
            all.filter_map(|it| Some((interface.network_class.clone(), it.address.parse().ok()?)))
        });
        Self {
            name: vm.metadata.name.clone().unwrap_or_default(),
            labels: vm.metadata.labels.clone().unwrap_or_default(),
            rules: rules_of(vm),
            size: Size::of(class),
            addresses: addresses.collect(),
            volumes: volumes(class),
            volume_locations: Vec::new(),
            is_highly_available: class.high_availability.enabled,
        }
    }

    /// For a machine that was built from `class`. It has no rules of its own.
    pub fn of_machine(machine: &impl Machine, class: &VMClassSpec) -> Self {
        let meta = machine.meta();
        let built = machine.blueprint();
        let addresses = class.network.interfaces.iter().flat_map(|interface| {
            let nics = built.nics.iter().filter(|nic| nic.name == interface.name);
            let all = nics.flat_map(|nic| nic.ipam.addresses());
            all.filter_map(|it| Some((interface.network_class.clone(), it.address.parse().ok()?)))
        });
        Self {
            name: meta.name.clone().unwrap_or_default(),
            labels: meta.labels.clone().unwrap_or_default(),
            rules: PlacementRules::default(),
            size: Size {
                cpus: built.cpus,
                max_cpus: built.processor.max_cpus,
                memory_mib: built.settings.memory_mib,
                ..Size::of(class)
            },
            addresses: addresses.collect(),
            volumes: volumes(class),
            volume_locations: Vec::new(),
            is_highly_available: built.settings.high_availability.is_some(),
        }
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
        names(self, other) || names(other, self)
    }

    /// The selectors that pick other VMs.
    pub(crate) fn selectors(&self) -> impl Iterator<Item = &Selector> {
        let apart = self.rules.anti_affinity.iter().map(|rule| &rule.label_selector);
        apart.chain(self.rules.topology_spread.iter().map(|rule| &rule.label_selector))
    }
}

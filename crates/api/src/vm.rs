//! VirtualMachine.

use crate::infrastructure::machine::MachineState;
use crate::source::Source;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::change::{DeletionPolicy, HardwareStatus, PendingChange, UpdatePolicy};
use crate::common::{
    Address, Initialization, KeyRef, NameRef, OnGuestShutdown, PowerState, StaticAddress, TypedRef,
    is_default,
};
use crate::condition::Conditions;
use crate::hooks::Hooks;
use crate::schema;
use crate::selector::Selector;
use crate::ssh_keys::SshKeySource;

/// The VM that is wanted.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "banlieue.io",
    version = "v1alpha1",
    kind = "VirtualMachine",
    namespaced,
    shortname = "vm",
    status = "VirtualMachineStatus",
    doc = "A virtual machine, run by one of the Providers that serve its namespace.",
    printcolumn(name = "Class", type_ = "string", json_path = ".spec.classRef.name"),
    printcolumn(name = "Image", type_ = "string", json_path = ".spec.imageRef.name"),
    printcolumn(name = "Provider", type_ = "string", json_path = ".status.scheduled.providerName"),
    printcolumn(
        name = "FailureDomain",
        type_ = "string",
        json_path = ".status.scheduled.failureDomain",
        priority = "1"
    ),
    printcolumn(name = "Power", type_ = "string", json_path = ".status.observedPowerState"),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].status"
    ),
    printcolumn(name = "Address", type_ = "string", json_path = ".status.addresses[0].address"),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].reason",
        priority = "1"
    )
)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = schema::rule("has(self.imageRef) || has(self.adopt) || has(self.source)", "imageRef is needed, unless adopt or source is set"))]
#[schemars(transform = schema::rule("!has(self.source) || !has(self.imageRef) && !has(self.adopt)", "source takes the place of imageRef and adopt; remove those"))]
pub struct VirtualMachineSpec {
    /// The VMClass that gives the VM its size.
    pub class_ref: NameRef,
    /// The VMImage to boot. It cannot be changed, and is needed unless `adopt` or `source` is set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image_ref: Option<NameRef>,
    /// Makes the VM a clone, with a copy of another VM's disks. It cannot be changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<Source>,
    /// Takes over a VM that exists, in place of making one. It cannot be changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adopt: Option<Adopt>,
    /// How edits and drift reach the VM.
    #[serde(default, skip_serializing_if = "is_default")]
    pub update_policy: UpdatePolicy,
    /// `Retain` has deletion take our mark off the VM and leave it as it is. Unset means `Delete`, but `Retain` for an adopted VM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deletion_policy: Option<DeletionPolicy>,
    /// While true, deletion is refused. If one gets through, the VM is retained.
    #[serde(default, skip_serializing_if = "is_default")]
    pub deletion_protection: bool,
    /// The power state to keep the VM in.
    #[serde(default)]
    pub desired_power_state: PowerState,
    /// Whether a VM that stops by itself is started again. Unset means `Restart`. A pool's members always `Stay`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_guest_shutdown: OnGuestShutdown,
    /// The vSphere folder that the VM is made in. By default, that of its template if that was imported, else the top.
    /// On a shared Provider it is below a folder of the namespace's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder: Option<String>,
    /// Sizes that replace the class's for this VM.
    #[serde(default, skip_serializing_if = "is_default")]
    pub hardware_override: HardwareOverride,
    /// Addresses and networks for interfaces of the class. The first static address fills the placeholders in user data.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), transform = schema::unique_names)]
    pub network_overrides: Vec<NetworkOverride>,
    /// Whether the VM may move when its place no longer fits. No policy destroys a disk.
    #[serde(default)]
    pub migration_policy: MigrationPolicy,
    /// While true, nothing is done to the VM, and its deletion waits.
    #[serde(default, skip_serializing_if = "is_default")]
    pub paused: bool,
    /// Where the VM may run. By default, on any Provider that serves its namespace.
    #[serde(default, skip_serializing_if = "is_default")]
    pub placement: PlacementRules,
    /// Tags for the VM on its backend.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), transform = schema::each(schema::tag))]
    pub tags: Vec<String>,
    /// Security groups of Proxmox's firewall, which apply after the class's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = schema::security_groups)]
    pub security_groups: Vec<String>,
    /// The VMVolumes of this namespace to attach.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), transform = schema::keyed_by(&["name"]))]
    pub volumes: Vec<NameRef>,
    /// What the guest is given at its first boot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user_data: Option<UserDataSource>,
    /// The public keys that may log in to the guest.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub ssh_keys: Vec<SshKeySource>,
    /// While it is set, the VM boots from an ISO, with its disks attached. Setting it or removing it restarts the VM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rescue: Option<Rescue>,
    /// Jobs that run after the VM is created, and before it is destroyed. Setting one takes the right to create Jobs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub hooks: Hooks,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Rescue {
    /// A VMImage that is an ISO, and has the `template.installMode` `manual` or `deferred`.
    pub image_ref: NameRef,
}

impl VirtualMachineSpec {
    pub fn image_name(&self) -> Option<&str> {
        self.image_ref.as_ref().map(|image| image.name.as_str())
    }

    pub fn rescue_image_name(&self) -> Option<&str> {
        self.rescue.as_ref().map(|rescue| rescue.image_ref.name.as_str())
    }

    pub fn image_names(&self) -> impl Iterator<Item = &str> {
        self.image_name().into_iter().chain(self.rescue_image_name())
    }

    pub fn override_of(&self, interface: &str) -> Option<&NetworkOverride> {
        self.network_overrides.iter().find(|wanted| wanted.name == interface)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Adopt {
    /// The Provider that has the VM. You need the verb `adopt` on it.
    #[schemars(transform = schema::object_name)]
    pub provider_name: String,
    /// That Provider's namespace, if it is a shared one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::object_name)]
    pub provider_namespace: Option<String>,
    /// On libvirt, the domain's name or UUID. On Proxmox, the VMID. On vSphere, the instance UUID or an id such as `vm-42`.
    #[schemars(length(min = 1, max = 253))]
    pub id: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum MigrationPolicy {
    #[default]
    Automatic,
    Manual,
    Never,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HardwareOverride {
    /// The number of virtual CPUs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 256))]
    pub cpus: Option<u32>,
    /// Memory in MiB.
    #[serde(default, rename = "memoryMiB", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 128, max = 4_194_304))]
    pub memory_mib: Option<u32>,
    /// Larger sizes for disks of the class.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), transform = schema::unique_names)]
    pub disk_overrides: Vec<DiskOverride>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DiskOverride {
    /// The disk's name in the class.
    #[schemars(transform = schema::device_name)]
    pub name: String,
    /// The size in GiB: no less than the class's.
    #[serde(rename = "sizeGiB")]
    #[schemars(range(min = 1, max = 65_536))]
    pub size_gib: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NetworkOverride {
    /// The interface's name in the class.
    #[schemars(transform = schema::device_name)]
    pub name: String,
    /// The address. What it leaves out comes from the class, then from the Provider's subnet.
    #[serde(default, rename = "static", skip_serializing_if = "Option::is_none")]
    pub fixed: Option<StaticAddress>,
    /// More fixed addresses, such as one of the other family.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 4))]
    pub additional_addresses: Vec<StaticAddress>,
    /// A network class in place of the one that the VMClass names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub network_class: Option<String>,
    /// The MAC address. By default, one derived from the VM's id, or the one that it had when it was adopted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::mac_address)]
    pub mac_address: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlacementRules {
    /// Picks Providers by their labels.
    #[serde(default, skip_serializing_if = "is_default")]
    pub provider_selector: Selector,
    /// Picks failure domains by their labels.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failure_domain_selector: Selector,
    /// Keeps the VM apart from others in its namespace.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub anti_affinity: Vec<AntiAffinity>,
    /// Spreads VMs of its namespace evenly. It is looked at only when the VM is placed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub topology_spread: Vec<TopologySpread>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TopologySpread {
    /// The VMs to count.
    pub label_selector: Selector,
    /// The failure domain label to spread over, such as `rack`.
    #[schemars(length(min = 1, max = 317))]
    pub topology_key: String,
    /// How many more of those VMs one value of the label may have than the value with the fewest.
    #[schemars(range(min = 1))]
    pub max_skew: u32,
    /// Whether the VM waits if the rule cannot be kept.
    #[serde(default)]
    pub when_unsatisfiable: WhenUnsatisfiable,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum WhenUnsatisfiable {
    #[default]
    DoNotSchedule,
    ScheduleAnyway,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AntiAffinity {
    /// The VMs to stay away from.
    pub label_selector: Selector,
    /// The failure domain label whose value must differ, such as `host`.
    #[schemars(length(min = 1, max = 317))]
    pub topology_key: String,
    /// Whether the rule must hold, or is only tried.
    #[serde(default)]
    pub mode: AffinityMode,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AffinityMode {
    #[default]
    Required,
    Preferred,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = schema::rule(
    "has(self.secretRef) != has(self.configMapRef)",
    "set exactly one of secretRef and configMapRef",
))]
pub struct UserDataSource {
    /// A Secret in the VM's namespace. The default key is `user-data`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<KeyRef>,
    /// A ConfigMap in the VM's namespace. The default key is `user-data`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config_map_ref: Option<KeyRef>,
    /// Leaves data from a Secret on the backend, for a guest that reads it at each boot. By default it is removed once the guest has read it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retain: bool,
    /// `false` leaves the placeholders in the data as they are written. Unset means `true`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub substitute: Option<bool>,
}

/// Where the VM runs, and how it is doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VirtualMachineStatus {
    /// The guest's addresses, in the order of its interfaces.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<Address>,
    /// `Ready`, `Scheduled`, `PlacementValid`, `InfrastructureReady`, `GuestReady`, `Synced`, `RestartRequired`, `Migrating`, `HighlyAvailable`, `Firewalled`, `UserDataRemoved` and `Paused`.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// The size that the hypervisor has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hardware: Option<HardwareStatus>,
    /// Where the VM differs from its spec.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pending_changes: Vec<PendingChange>,
    /// The machine that stands for the VM on its backend.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub infrastructure_ref: Option<TypedRef>,
    /// Whether the VM has been made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub initialization: Option<Initialization>,
    /// The `banlieue.io/claim-id` of the claim that the VM's mark on the backend names.
    #[serde(default, rename = "claimID", skip_serializing_if = "Option::is_none")]
    pub claim_id: Option<String>,
    /// The machine's `status.state`, while `Ready` is the machine's. Pools and claims act on it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine_state: Option<MachineState>,
    /// Whether a migration that the VM needs is held up by something that waiting does not end. `Migrating` says what.
    #[serde(default, skip_serializing_if = "is_default")]
    pub migration_stuck: bool,
    /// The `metadata.generation` that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The power state last seen on the backend.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_power_state: Option<PowerState>,
    /// The last value of the annotation `banlieue.io/restart` after which the VM has run again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restarted: Option<String>,
    /// The placement, once there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scheduled: Option<Scheduled>,
    /// The snapshots that banlieue took of the VM and that have no VirtualMachineSnapshot, by their names on the backend.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unclaimed_snapshots: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Scheduled {
    /// The Provider.
    pub provider_name: String,
    /// The Provider's namespace.
    #[serde(default)]
    pub provider_namespace: String,
    /// The Provider's class.
    pub provider_class: String,
    /// The failure domain.
    pub failure_domain: String,
    /// What each storage class stands for there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resolved_storage: Vec<ResolvedClass>,
    /// What each network class stands for there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resolved_networks: Vec<ResolvedClass>,
    /// When the VM was placed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scheduled_at: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResolvedClass {
    /// The name that the VMClass uses.
    pub class_name: String,
    /// The name that the backend uses.
    pub backend_id: String,
}

//! VSphereMachine and its template.

mod convert;
mod target;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::target::{DatastoreChoice, PortGroup, Tag};
use super::machine::{MachineSettings, MachineStatus};
use super::template::{MachineTemplate, Template, TemplateStatus, machine_template};
use crate::common::{Ipam, Provisioning, is_default};
use crate::schema;

/// The clone that is wanted.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "infrastructure.banlieue.io",
    version = "v1alpha1",
    kind = "VSphereMachine",
    namespaced,
    shortname = "vsm",
    status = "VSphereMachineStatus",
    selectable = ".spec.providerRef.name",
    doc = "One VM in a vCenter. The controller makes one for each VirtualMachine that it places there, and Cluster API one for each Machine.",
    printcolumn(name = "Provider", type_ = "string", json_path = ".spec.providerRef.name"),
    printcolumn(
        name = "Provisioned",
        type_ = "boolean",
        json_path = ".status.initialization.provisioned"
    ),
    printcolumn(name = "Power", type_ = "string", json_path = ".status.observedPowerState"),
    printcolumn(
        name = "ProviderID",
        type_ = "string",
        json_path = ".spec.providerID",
        priority = "1"
    ),
    printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.cluster", priority = "1")
)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = schema::rule(
    "(has(self.datastore) ? 1 : 0) + (has(self.datastoreTag) ? 1 : 0) + (has(self.datastoreSelector) ? 1 : 0) in [1, has(self.storageClass) || has(self.storagePolicy) ? 0 : 1]",
    "set exactly one of datastore, datastoreTag and datastoreSelector, or storagePolicy or storageClass",
))]
#[schemars(transform = schema::rule("has(self.template) || has(self.imageRef)", "set template or imageRef"))]
#[schemars(transform = schema::rule(
    "!has(self.sockets) || self.numCpus % self.sockets == 0",
    "sockets must divide numCpus",
))]
pub struct VSphereMachineSpec {
    #[serde(flatten)]
    pub settings: MachineSettings,
    /// The name that the VM is given. Unset means `NAME.NAMESPACE`. It is found by its mark, so it may be renamed later.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 80), regex(pattern = r"^[^\x00-\x1f]+$"))]
    pub vm_name: Option<String>,
    /// The datacenter. For Cluster API's machines, the controller sets this and the cluster.
    #[serde(default, skip_serializing_if = "is_default")]
    pub datacenter: String,
    /// The compute cluster.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cluster: String,
    /// The storage of disks that name none.
    #[serde(flatten)]
    pub storage: DatastoreChoice,
    /// The VM's folder, below the datacenter's. It is created if need be. By default, `templateFolder` or the top.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder: Option<String>,
    /// The resource pool's path. By default, the cluster's root pool.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resource_pool: Option<String>,
    /// The name of the template to clone, which may follow its folder's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub template: String,
    /// The folder that holds the template. By default, the whole datacenter is searched, and then the others.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub template_folder: Option<String>,
    /// The number of virtual CPUs.
    #[schemars(range(min = 1, max = 256))]
    pub num_cpus: u32,
    /// How many sockets they are spread over. Unset means 1, or with `cpuHotAdd` one for each.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 64))]
    pub sockets: Option<u32>,
    /// Lets CPUs be added while the VM runs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cpu_hot_add: bool,
    /// Lets memory be added while the VM runs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub memory_hot_add: bool,
    /// Lets the guest run VMs of its own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub nested_virtualization: bool,
    /// Tags in the category `banlieue`. What is missing of them in vCenter is made.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), transform = schema::each(schema::tag))]
    pub tags: Vec<String>,
    /// The disks, in order. The first is the template's and the rest start empty.
    #[schemars(length(min = 1, max = 32), transform = schema::unique_names)]
    pub disks: Vec<VSphereDisk>,
    /// The interfaces, in order.
    #[schemars(length(max = 16), transform = schema::unique_names)]
    pub network: Vec<VSphereNic>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = schema::rule(
    "(has(self.datastore) ? 1 : 0) + (has(self.datastoreTag) ? 1 : 0) + (has(self.datastoreSelector) ? 1 : 0) <= 1",
    "set at most one of datastore, datastoreTag and datastoreSelector",
))]
pub struct VSphereDisk {
    /// The disk's name within the VM.
    #[schemars(transform = schema::device_name)]
    pub name: String,
    /// The size in GiB. The OS disk is never smaller than the template's.
    #[serde(rename = "sizeGiB")]
    #[schemars(range(min = 1, max = 65_536))]
    pub size_gib: u32,
    /// Whether space is taken up front.
    #[serde(default)]
    pub provisioning: Provisioning,
    #[serde(flatten)]
    pub storage: DatastoreChoice,
    /// A storage class of the Provider's, in place of a name.
    #[serde(default, rename = "storageClass", skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub storage_class: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = schema::rule("has(self.portGroup) || has(self.networkClass)", "set portGroup or networkClass"))]
pub struct VSphereNic {
    /// The interface's name within the VM.
    #[schemars(transform = schema::device_name)]
    pub name: String,
    #[serde(flatten)]
    pub network: PortGroup,
    /// How the interface gets its address. `{}` means DHCP.
    pub ipam: Ipam,
    /// The MAC address. By default, one derived from the machine's id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::mac_address)]
    pub mac_address: Option<String>,
    /// The device model.
    #[serde(default)]
    pub model: Adapter,
    /// The MTU that cloud-init sets in the guest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 68, max = 65_535))]
    pub mtu: Option<u32>,
    /// A network class of the Provider's, in place of a name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub network_class: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Adapter {
    #[default]
    Vmxnet3,
    E1000,
    E1000e,
}

/// The VM as it was last seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct VSphereMachineStatus {
    #[serde(flatten)]
    pub machine: MachineStatus,
    #[serde(flatten)]
    pub details: VSphereDetails,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VSphereDetails {
    /// The VM's instance UUID.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance_uuid: Option<String>,
    /// The VM's managed object reference, such as `vm-42`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vm_ref: Option<String>,
}

machine_template!(
    VSphereMachineTemplate(VSphereMachineTemplateSpec) of VSphereMachine(VSphereMachineSpec), "VSphereMachineTemplate", "vsmt"
);

//! VSphereMachine and its template.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::machine::{MachineSettings, MachineStatus, Template};
use crate::common::{Ipam, Provisioning};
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
    doc = "One VM in a vCenter.",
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
pub struct VSphereMachineSpec {
    #[serde(flatten)]
    pub settings: MachineSettings,
    /// The datacenter.
    pub datacenter: String,
    /// The compute cluster.
    pub cluster: String,
    /// The datastore or datastore cluster.
    pub datastore: String,
    /// The folder for the VM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder: Option<String>,
    /// The resource pool's path. By default, the cluster's root pool.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resource_pool: Option<String>,
    /// The name of the template to clone.
    pub template: String,
    /// The folder that holds the template. By default, the whole datacenter is searched.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub template_folder: Option<String>,
    /// The number of virtual CPUs.
    #[schemars(range(min = 1, max = 256))]
    pub num_cpus: u32,
    /// The disks, in order. The first is the template's and the rest start empty.
    #[schemars(length(min = 1, max = 32), transform = schema::unique_names)]
    pub disks: Vec<VSphereDisk>,
    /// The interfaces, in order.
    #[schemars(length(max = 16), transform = schema::unique_names)]
    pub network: Vec<VSphereNic>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VSphereNic {
    /// The interface's name within the VM.
    #[schemars(transform = schema::device_name)]
    pub name: String,
    /// The standard or distributed port group.
    pub port_group: String,
    /// How the interface gets its address. `{}` means DHCP.
    pub ipam: Ipam,
    /// The MAC address, if not a generated one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::mac_address)]
    pub mac_address: Option<String>,
}

/// The VM as it was last seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VSphereMachineStatus {
    #[serde(flatten)]
    pub machine: MachineStatus,
    /// The VM's instance UUID.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance_uuid: Option<String>,
    /// The VM's managed object reference, such as `vm-42`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vm_ref: Option<String>,
}

/// What is stamped out.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "infrastructure.banlieue.io",
    version = "v1alpha1",
    kind = "VSphereMachineTemplate",
    namespaced,
    shortname = "vsmt",
    doc = "A VSphereMachine spec for Cluster API to make machines from."
)]
pub struct VSphereMachineTemplateSpec {
    /// The machine.
    pub template: Template<VSphereMachineSpec>,
}

//! VMClass.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::availability::HighAvailability;
use crate::common::{AddressPool, Autoconfiguration, Firmware, Provisioning, Subnet, is_default};
use crate::device::{Bus, DiskPerformance, NicModel, Processor};
use crate::schema;

/// A size of machine, and what a backend must offer to run it.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "banlieue.io",
    version = "v1alpha1",
    kind = "VMClass",
    shortname = "vmc",
    doc = "A size of machine that VirtualMachines share. A VM keeps the class as it was when the VM was placed, unless its updatePolicy says to follow it.",
    printcolumn(name = "CPUs", type_ = "integer", json_path = ".spec.hardware.cpus"),
    printcolumn(name = "MemoryMiB", type_ = "integer", json_path = ".spec.hardware.memoryMiB"),
    printcolumn(name = "Firmware", type_ = "string", json_path = ".spec.firmware")
)]
#[serde(rename_all = "camelCase")]
pub struct VMClassSpec {
    /// CPUs, memory and disks.
    pub hardware: Hardware,
    /// The network interfaces.
    pub network: Interfaces,
    /// How the VM boots. `efi-secure` needs a failure domain with the feature `efiSecureBoot`.
    #[serde(default)]
    pub firmware: Firmware,
    /// Features that the failure domain must have.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(min = 1, max = 253)))]
    pub features: Vec<String>,
    /// Gives each VM its own TPM 2.0. Needs the feature `vtpm`. A Kairos image must be one that is installed for each VM.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tpm_enabled: bool,
    /// Has the hypervisor restart a VM after its host fails.
    #[serde(default, skip_serializing_if = "is_default")]
    pub high_availability: HighAvailability,
    /// Security groups of Proxmox's firewall, in the order that they apply. No other backend takes such a VM.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = schema::security_groups)]
    pub security_groups: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = schema::rule(
    "!has(self.maxCPUs) || self.maxCPUs >= self.cpus",
    "maxCPUs must not be below cpus",
))]
#[schemars(transform = schema::rule(
    "!has(self.sockets) || (has(self.maxCPUs) ? self.maxCPUs : self.cpus) % self.sockets == 0",
    "sockets must divide cpus, or maxCPUs if that is set",
))]
#[schemars(transform = schema::rule(
    "!has(self.maxMemoryMiB) || self.maxMemoryMiB > self.memoryMiB",
    "maxMemoryMiB must be above memoryMiB",
))]
pub struct Hardware {
    /// The number of virtual CPUs, over all sockets.
    #[schemars(range(min = 1, max = 256))]
    pub cpus: u32,
    #[serde(flatten)]
    pub processor: Processor,
    /// Memory in MiB.
    #[serde(rename = "memoryMiB")]
    #[schemars(range(min = 128, max = 4_194_304))]
    pub memory_mib: u32,
    /// How much memory the VM can grow to while it runs.
    #[serde(default, rename = "maxMemoryMiB", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 128, max = 4_194_304))]
    pub max_memory_mib: Option<u32>,
    /// The disks, in order. The first holds the image and the rest start empty.
    #[schemars(length(min = 1, max = 32), transform = schema::unique_names)]
    pub disks: Vec<ClassDisk>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClassDisk {
    /// The disk's name within the VM.
    #[schemars(transform = schema::device_name)]
    pub name: String,
    /// The size in GiB. The OS disk is never smaller than its image.
    #[serde(rename = "sizeGiB")]
    #[schemars(range(min = 1, max = 65_536))]
    pub size_gib: u32,
    /// One of the Provider's storage classes.
    #[schemars(length(min = 1, max = 253))]
    pub storage_class: String,
    /// Whether space is taken up front. A hint, followed where the storage allows.
    #[serde(default)]
    pub provisioning: Provisioning,
    /// The bus. By default, one that the guest's family has drivers for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bus: Option<Bus>,
    /// Caching, discard and limits.
    #[serde(default, skip_serializing_if = "is_default")]
    pub performance: DiskPerformance,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Interfaces {
    /// The interfaces, in order.
    #[schemars(length(min = 1, max = 16), transform = schema::unique_names)]
    pub interfaces: Vec<ClassInterface>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClassInterface {
    /// The interface's name within the VM.
    #[schemars(transform = schema::device_name)]
    pub name: String,
    /// One of the Provider's network classes.
    #[schemars(length(min = 1, max = 253))]
    pub network_class: String,
    /// How the interface gets its address. `{}` means DHCP.
    pub ipam: ClassIpam,
    /// The MTU, if not the network's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 68, max = 65_535))]
    pub mtu: Option<u32>,
    /// The device model. By default, one that the guest's family has drivers for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<NicModel>,
    /// The VLANs that pass to the guest with their tags.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(inner(range(min = 1, max = 4094)))]
    pub trunks: Vec<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = schema::rule("!has(self.static) || !has(self.pool)", "set static or pool, not both"))]
pub struct ClassIpam {
    /// Settings that the class's VMs share. Each VM gives its own address in `networkOverrides`.
    #[serde(default, rename = "static", skip_serializing_if = "Option::is_none")]
    pub fixed: Option<SharedSubnet>,
    /// Addresses claimed from a pool.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<AddressPool>,
    #[serde(flatten)]
    pub automatic: Autoconfiguration,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SharedSubnet {
    /// The length of the subnet's prefix. A VM whose address has another says so in `Synced`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 128))]
    pub prefix: Option<u8>,
    #[serde(flatten)]
    pub subnet: Subnet,
}

//! LibvirtMachine and its template.

mod convert;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::convert::{is_hosts_cpu, pool_of};
use super::machine::{MachineSettings, MachineStatus};
use super::template::{MachineTemplate, Template, TemplateStatus, machine_template};
use crate::common::{Ipam, Provisioning, is_default};
use crate::device::{Bus, DiskPerformance};
use crate::schema;

/// The domain that is wanted.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "infrastructure.banlieue.io",
    version = "v1alpha1",
    kind = "LibvirtMachine",
    namespaced,
    shortname = "lvm",
    status = "LibvirtMachineStatus",
    selectable = ".spec.providerRef.name",
    doc = "One domain on a libvirt host. The controller makes one for each VirtualMachine that it places there, and Cluster API one for each Machine.",
    printcolumn(name = "Provider", type_ = "string", json_path = ".spec.providerRef.name"),
    printcolumn(
        name = "Provisioned",
        type_ = "boolean",
        json_path = ".status.initialization.provisioned"
    ),
    printcolumn(name = "Power", type_ = "string", json_path = ".status.observedPowerState"),
    printcolumn(name = "Domain", type_ = "string", json_path = ".spec.domainName", priority = "1"),
    printcolumn(
        name = "ProviderID",
        type_ = "string",
        json_path = ".spec.providerID",
        priority = "1"
    )
)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = schema::rule("has(self.pool) || has(self.storageClass)", "set pool or storageClass"))]
#[schemars(transform = schema::rule("has(self.bootSource) || has(self.imageRef)", "set bootSource or imageRef"))]
pub struct LibvirtMachineSpec {
    #[serde(flatten)]
    pub settings: MachineSettings,
    /// The name that the domain is given. Unset means `NAMESPACE_NAME`. It is found by its mark, so it may be renamed later.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(min = 1, max = 200), regex(pattern = r"^[^/\x00-\x1f]+$"))]
    pub domain_name: String,
    /// The number of virtual CPUs.
    #[schemars(range(min = 1, max = 256))]
    pub vcpus: u32,
    /// How many CPUs the VM can grow to while it runs.
    #[serde(default, rename = "maxVcpus", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 256))]
    pub max_vcpus: Option<u32>,
    /// How many sockets the CPUs are spread over. Unset means 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 64))]
    pub sockets: Option<u32>,
    /// How much memory the VM can grow to while it runs.
    #[serde(default, rename = "maxMemoryMiB", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 128, max = 4_194_304))]
    pub max_memory_mib: Option<u32>,
    /// Tags, which are kept in the domain's metadata.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), transform = schema::each(schema::tag))]
    pub tags: Vec<String>,
    /// The CPU model, as in a VMClass. By default, the Provider's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::cpu_model)]
    pub cpu_model: Option<String>,
    /// QEMU's machine type. By default, the Provider's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine_type: Option<String>,
    /// The storage pool for the seed, and for disks that name none.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(min = 1))]
    pub pool: String,
    /// What the VM boots from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub boot_source: BootSource,
    /// The disks, in order. The first is the OS disk and the rest start empty.
    #[schemars(length(min = 1, max = 32), transform = schema::unique_names)]
    pub disks: Vec<LibvirtDisk>,
    /// The interfaces, in order.
    #[schemars(length(max = 16), transform = schema::unique_names)]
    pub network: Vec<LibvirtNic>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BootSource {
    /// `backingVolume`: the OS disk is an overlay on the volume. `installMedia`: the volume is a CD, and the OS disk starts empty.
    pub kind: BootKind,
    /// The volume's name in `pool`, or its path in any pool.
    #[schemars(length(min = 1))]
    pub volume: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum BootKind {
    #[default]
    BackingVolume,
    InstallMedia,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LibvirtDisk {
    /// The disk's name, which is also part of its volume's.
    #[schemars(transform = schema::device_name)]
    pub name: String,
    /// The size in GiB. An overlay is never smaller than its backing volume.
    #[serde(rename = "sizeGiB")]
    #[schemars(range(min = 1, max = 65_536))]
    pub size_gib: u32,
    /// The bus that the disk is on.
    #[serde(default)]
    pub bus: Bus,
    /// The storage pool, if not the machine's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1))]
    pub pool: Option<String>,
    /// Anything but `thin` reserves the space at once. An overlay is always thin.
    #[serde(default)]
    pub provisioning: Provisioning,
    /// Caching, discard and limits.
    #[serde(default, skip_serializing_if = "is_default")]
    pub performance: DiskPerformance,
    /// A storage class of the Provider's, in place of a name.
    #[serde(default, rename = "storageClass", skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub storage_class: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = schema::rule("has(self.source) || has(self.networkClass)", "set source or networkClass"))]
pub struct LibvirtNic {
    /// The interface's name within the VM.
    #[schemars(transform = schema::device_name)]
    pub name: String,
    /// What the interface is plugged into.
    #[serde(default, skip_serializing_if = "is_default")]
    pub source: NetworkSource,
    /// How it gets its address. `{}` means DHCP.
    pub ipam: Ipam,
    /// The MAC address. By default, one derived from the machine's id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::mac_address)]
    pub mac_address: Option<String>,
    /// The device model. Unset means `virtio`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The MTU, if not the network's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 68, max = 65_535))]
    pub mtu: Option<u32>,
    /// The VLANs that pass to the guest with their tags.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(inner(range(min = 1, max = 4094)))]
    pub trunks: Vec<u32>,
    /// A network class of the Provider's, in place of a name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub network_class: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NetworkSource {
    /// Whether `name` is a libvirt network, a bridge of the host, or an interface of the host to share by macvtap.
    pub kind: NetworkKind,
    /// Its name.
    #[schemars(length(min = 1))]
    pub name: String,
    /// The VLAN that the guest's untagged frames are in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 4094))]
    pub vlan: Option<u32>,
    /// A port group of the libvirt network.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub portgroup: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum NetworkKind {
    #[default]
    Network,
    Bridge,
    Direct,
}

/// The domain as it was last seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LibvirtMachineStatus {
    #[serde(flatten)]
    pub machine: MachineStatus,
    #[serde(flatten)]
    pub details: LibvirtDetails,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LibvirtDetails {
    /// The domain's UUID.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub domain_uuid: Option<String>,
    /// Who reported the addresses. Unset when they are only the static ones of the spec.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address_source: Option<AddressSource>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum AddressSource {
    GuestAgent,
    DhcpLease,
    ArpTable,
}

machine_template!(
    LibvirtMachineTemplate(LibvirtMachineTemplateSpec) of LibvirtMachine(LibvirtMachineSpec), "LibvirtMachineTemplate", "lvmt"
);

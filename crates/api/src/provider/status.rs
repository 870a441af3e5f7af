//! What a provider found on its backend.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Capacity;
use crate::common::{Architecture, Firmware, Labels};
use crate::condition::Conditions;
use crate::moving::DrainReport;
use crate::names::location;
use crate::schema;

/// The most VMs that `unclaimedVMs` lists.
pub const UNCLAIMED_LIMIT: usize = 2048;
pub const SECURITY_GROUP_LIMIT: usize = 1024;
pub const ABANDONED_LIMIT: usize = 256;
/// In bytes.
pub const PACKED_MACHINE_LIMIT: usize = 32 << 10;

/// What was found on the backend.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ProviderStatus {
    /// `Ready`, `ProviderReachable` and `Paused` from the provider, `WorkloadReady` from the operator, and `HostsUnique` from the controller while it is false.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// The places where VMs can run. They stay listed while the backend is unreachable.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1024), transform = schema::keyed_by(&["name"]))]
    pub failure_domains: Vec<FailureDomain>,
    /// How far each `Drain` in `spec.maintenance` is. Written by the controller.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1024))]
    pub drains: Vec<DrainReport>,
    /// The names of VMs that are on the backend and have no machine, as `NAMESPACE/NAME` for a tenant's. A new VirtualMachine of such a name is placed nowhere else.
    #[serde(default, rename = "unclaimedVMs", skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = UNCLAIMED_LIMIT))]
    pub unclaimed_vms: Vec<String>,
    /// The disks of volumes that are on the backend and have no VMVolume. A new VMVolume of the same name gets no blank disk.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = UNCLAIMED_LIMIT))]
    pub unclaimed_volumes: Vec<UnclaimedVolume>,
    /// Files that were kept when their VM was deleted. An entry goes when its file does.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = UNCLAIMED_LIMIT))]
    pub leftovers: Vec<Leftover>,
    /// VMs that were deleted while their failure domain was fenced. Each is destroyed as soon as it can be reached, unless you remove its entry.
    #[serde(default, rename = "abandonedVMs", skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = ABANDONED_LIMIT))]
    pub abandoned_vms: Vec<AbandonedVM>,
    /// How each entry of `spec.fencing` stands.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = super::FENCING_LIMIT))]
    pub fencing: Vec<super::FencingReport>,
    /// The id of this cluster, which marks on the backend carry. It follows from the UID of the namespace `kube-system`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub installation: Option<String>,
    /// The Lease that shows the provider to be running, as `NAMESPACE/NAME`. Unset with `--no-leader-elect`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease: Option<String>,
    /// The `metadata.generation` that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The Deployment that the operator runs for this Provider.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workload: Option<Workload>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FailureDomain {
    /// The failure domain's name.
    pub name: String,
    /// What selectors and topology keys match. `name` is always among them.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// What can be used there.
    #[serde(default, skip_serializing_if = "crate::common::is_default")]
    pub attributes: Attributes,
    /// Why it takes no new VMs for now.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unavailable: Option<Unavailable>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Unavailable {
    Offline,
    NotReporting,
    Maintenance,
    PrivilegesMissing,
}

impl FailureDomain {
    pub fn location(&self) -> Labels {
        let mut location = self.attributes.raw.clone();
        location.retain(|key, _| location::ALL.contains(&key.as_str()));
        location
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Attributes {
    /// The Provider's storage classes that work there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub available_storage_classes: Vec<String>,
    /// The Provider's network classes that work there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub available_network_classes: Vec<String>,
    /// The Provider's features that work there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub features: Vec<String>,
    /// The security groups that its firewall has.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = SECURITY_GROUP_LIMIT))]
    pub security_groups: Vec<String>,
    /// The guest architectures that run there. None listed means any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub architectures: Vec<Architecture>,
    /// The firmware that is installed there. None listed means any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub firmware: Vec<Firmware>,
    /// How much it holds, where the backend says. Use is republished when it has changed by 2% of the whole.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capacity: Option<Capacity>,
    /// The storage classes whose storage the hosts of other Providers have too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub shared_storage: Vec<super::SharedStorage>,
    /// The same for two failure domains that are one host, or one vSphere cluster, whichever Providers have them.
    #[serde(default, rename = "hostID", skip_serializing_if = "Option::is_none")]
    pub host_id: Option<String>,
    /// Facts in the backend's own terms.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub raw: Labels,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Workload {
    /// The Deployment's name.
    pub deployment_name: String,
    /// The Deployment's namespace.
    pub namespace: String,
    /// How many of its pods are ready. With none, the rest of this status may be out of date.
    pub ready_replicas: u32,
    /// The Provider's `metadata.generation` that the Deployment was made from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UnclaimedVolume {
    /// The id that its VMVolume had.
    pub id: String,
    /// A failure domain that reaches the disk.
    pub failure_domain: String,
    /// What the backend calls the disk.
    pub backend_ref: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Leftover {
    /// The name of the machine that the file belonged to, as `NAMESPACE/NAME` for a tenant's.
    pub machine: String,
    /// A failure domain that reaches the file.
    pub failure_domain: String,
    /// What the backend calls the file.
    pub path: String,
    /// The command that removes it. Make sure first that no VM uses it.
    pub command: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AbandonedVM {
    /// Its machine's name, as `NAMESPACE/NAME` for a tenant's.
    #[schemars(length(max = 317))]
    pub name: String,
    /// The id in its mark.
    #[schemars(length(max = 64))]
    pub id: String,
    /// Why it is not destroyed yet.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 512))]
    pub message: String,
    /// Its machine, without user data, as JSON in zstd and base64.
    #[schemars(length(max = PACKED_MACHINE_LIMIT))]
    pub machine: String,
}

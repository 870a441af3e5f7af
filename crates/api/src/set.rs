//! VirtualMachineSet.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::common::is_default;
use crate::condition::Conditions;
use crate::pool::{Addressing, MEMBER_LIMIT, MemberTemplate, PoolReadiness};
use crate::schema;

/// How many VMs to run, and what they look like.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "banlieue.io",
    version = "v1alpha1",
    kind = "VirtualMachineSet",
    namespaced,
    shortname = "vmset",
    status = "VirtualMachineSetStatus",
    scale(spec_replicas_path = ".spec.replicas", status_replicas_path = ".status.replicas"),
    doc = "VMs with stable names, addresses and volumes.",
    printcolumn(name = "Replicas", type_ = "integer", json_path = ".spec.replicas"),
    printcolumn(name = "Available", type_ = "integer", json_path = ".status.availableReplicas"),
    printcolumn(name = "Updated", type_ = "integer", json_path = ".status.updatedReplicas"),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].status"
    )
)]
#[serde(rename_all = "camelCase")]
pub struct VirtualMachineSetSpec {
    /// How many VMs there are, from `NAME-0` up. Lowering it destroys the last ones, and keeps their volumes.
    #[serde(default = "one")]
    #[schemars(range(max = MEMBER_LIMIT))]
    pub replicas: u32,
    /// What each VM is made from. A new `imageRef` or `userData` takes a new VM, and other edits reach those that exist.
    pub template: MemberTemplate,
    /// Each VM gets a VMVolume `VM-NAME` for each of these. The set never deletes one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), transform = schema::unique_names)]
    pub volume_templates: Vec<VolumeTemplate>,
    /// Static addresses. The first VM gets the first of them, and so on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub addressing: Option<Addressing>,
    /// How outdated VMs are replaced, which destroys their OS disks.
    #[serde(default, skip_serializing_if = "is_default")]
    pub update_strategy: UpdateStrategy,
    /// The condition that makes a running VM available. Unset means `GuestReady`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub readiness: Option<PoolReadiness>,
    /// A VM that has been unavailable for this long is reported as failing. It is never deleted for that.
    #[serde(default = "half_an_hour")]
    #[schemars(range(min = 1))]
    pub progress_deadline_seconds: u32,
}

fn one() -> u32 {
    1
}

fn half_an_hour() -> u32 {
    1800
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VolumeTemplate {
    /// The end of each VMVolume's name.
    #[schemars(length(max = 63), transform = schema::object_name)]
    pub name: String,
    /// The size in GiB. Raising it grows the volumes that exist.
    #[serde(rename = "sizeGiB")]
    #[schemars(range(min = 1, max = 65_536))]
    pub size_gib: u32,
    /// One of the Provider's storage classes. Volumes that exist keep theirs.
    #[schemars(length(min = 1, max = 253))]
    pub storage_class: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UpdateStrategy {
    /// With `OnDelete`, a VM is replaced only when you delete it. With `RollingUpdate`, the set deletes it.
    #[serde(default, rename = "type")]
    pub kind: UpdateStrategyType,
    /// How many VMs a `RollingUpdate` replaces at a time. Unset means 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MEMBER_LIMIT))]
    pub max_unavailable: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum UpdateStrategyType {
    #[default]
    OnDelete,
    RollingUpdate,
}

/// The set's VMs, counted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VirtualMachineSetStatus {
    /// All that are not being deleted.
    #[serde(default)]
    pub replicas: u32,
    /// Those that are Ready, and meet `readiness` if they are to run.
    #[serde(default)]
    pub available_replicas: u32,
    /// Those that have the template's image, user data and address.
    #[serde(default)]
    pub updated_replicas: u32,
    /// `Ready` and `Synced`.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// The `metadata.generation` that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
}

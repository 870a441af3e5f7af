//! VirtualMachinePool.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::common::{Labels, Subnet};
use crate::condition::Conditions;
use crate::names::annotation;
use crate::schema;
use crate::vm::VirtualMachineSpec;

/// The most members that a pool may have.
pub const MEMBER_LIMIT: u32 = 1000;

/// How many VMs to keep ready, and what they look like.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "banlieue.io",
    version = "v1alpha1",
    kind = "VirtualMachinePool",
    namespaced,
    shortname = "vmpool",
    status = "VirtualMachinePoolStatus",
    scale(spec_replicas_path = ".spec.warmReplicas", status_replicas_path = ".status.available"),
    doc = "A stock of booted VMs, each to be used once.",
    printcolumn(name = "Warm", type_ = "integer", json_path = ".spec.warmReplicas"),
    printcolumn(name = "Available", type_ = "integer", json_path = ".status.available"),
    printcolumn(name = "Provisioning", type_ = "integer", json_path = ".status.provisioning"),
    printcolumn(name = "Claimed", type_ = "integer", json_path = ".status.claimed"),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].status"
    )
)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = schema::rule(
    "self.warmReplicas <= self.maxReplicas",
    "warmReplicas must not exceed maxReplicas",
))]
pub struct VirtualMachinePoolSpec {
    /// What each member is made from.
    pub template: MemberTemplate,
    /// How many ready, unclaimed members to keep.
    #[schemars(range(max = MEMBER_LIMIT))]
    pub warm_replicas: u32,
    /// The most members there may be, claimed ones included.
    #[schemars(range(max = MEMBER_LIMIT))]
    pub max_replicas: u32,
    /// The most members that may be starting at once.
    #[serde(default = "default_max_surge")]
    #[schemars(range(min = 1))]
    pub max_surge: u32,
    /// The condition that makes a member ready to claim.
    pub readiness: PoolReadiness,
    /// A member that is not ready after this long is deleted.
    #[serde(default = "default_provisioning_timeout")]
    #[schemars(range(min = 1))]
    pub provisioning_timeout_seconds: u32,
    /// A member that stays unclaimed this long is replaced. By default, never.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub max_idle_seconds: Option<u32>,
    /// Whether unclaimed members are replaced when their image changes.
    #[serde(default = "default_recycle")]
    pub recycle_on_image_change: bool,
    /// Static addresses to hand to members.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub addressing: Option<Addressing>,
}

fn default_max_surge() -> u32 {
    2
}

fn default_provisioning_timeout() -> u32 {
    1800
}

fn default_recycle() -> bool {
    true
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PoolReadiness {
    GuestReady,
    InfrastructureReady,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MemberTemplate {
    /// Labels for each member. Keys under `banlieue.io/` are refused.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    #[schemars(transform = schema::no_reserved_keys)]
    pub labels: Labels,
    /// Annotations for each member. Keys under `banlieue.io/` are refused, except `restart` and `migrate`.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    #[schemars(extend("additionalProperties" = {"type": "string", "maxLength": 262_144}))]
    #[schemars(transform = schema::no_reserved_keys)]
    #[schemars(transform = schema::no_lifecycle_keys)]
    pub annotations: Labels,
    /// Each member's spec.
    pub spec: VirtualMachineSpec,
}

impl MemberTemplate {
    /// Removes the labels and annotations that the schema refuses, and returns their keys. A pool
    /// that was stored before the schema had that rule may still have them.
    pub fn remove_reserved_keys(&mut self) -> Vec<String> {
        let labels = self.labels.extract_if(.., |key, _| is_reserved(key));
        let annotations = self
            .annotations
            .extract_if(.., |key, _| is_reserved(key) || LIFECYCLE_KEYS.contains(&key.as_str()));
        labels.chain(annotations).map(|(key, _)| key).collect()
    }
}

/// The roles trust what is recorded under this prefix, so no template may pass it on.
pub(crate) const RESERVED_PREFIX: &str = "banlieue.io/";
/// These are not records but requests, which anyone who can edit a VM may make.
pub(crate) const REQUEST_KEYS: [&str; 2] = [annotation::RESTART, annotation::MIGRATE];
/// These would keep a member's VM from being destroyed after use.
pub(crate) const LIFECYCLE_KEYS: [&str; 2] =
    [annotation::CLUSTER_API_PAUSED, annotation::DELETE_FOR_MOVE];

fn is_reserved(key: &str) -> bool {
    key.starts_with(RESERVED_PREFIX) && !REQUEST_KEYS.contains(&key)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = schema::rule(
    "has(self.pool) ? !has(self.rangeStart) && !has(self.rangeEnd) : has(self.rangeStart) && has(self.rangeEnd)",
    "set pool, or both rangeStart and rangeEnd",
))]
pub struct Addressing {
    /// The interface of the class that gets the address.
    #[schemars(transform = schema::device_name)]
    pub interface: String,
    /// IPv4 addresses, `LOW-HIGH` ranges and CIDRs, which are used in order. The gateway and the subnet's first and last address are passed over.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 256))]
    pub pool: Vec<String>,
    /// The first address of a single range.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::ip_address)]
    pub range_start: Option<String>,
    /// The last address. An address is free again only once its VM is gone, so leave spares.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::ip_address)]
    pub range_end: Option<String>,
    /// The length of the subnet's prefix.
    #[schemars(range(max = 32))]
    pub prefix: u8,
    #[serde(flatten)]
    pub subnet: Subnet,
}

/// The pool's members, counted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VirtualMachinePoolStatus {
    /// All members that are not being deleted.
    #[serde(default)]
    pub replicas: u32,
    /// Members that can be claimed now.
    #[serde(default)]
    pub available: u32,
    /// Members that are starting.
    #[serde(default)]
    pub provisioning: u32,
    /// Members that are claimed.
    #[serde(default)]
    pub claimed: u32,
    /// The revision of the image that new members get.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image_revision: Option<String>,
    /// `Ready`, `Warm` and `Capacity`, and `Synced` if a part of the spec is ignored.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// The `metadata.generation` that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
}

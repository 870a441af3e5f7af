//! VirtualMachineClaim.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::common::{Address, NameRef, is_default};
use crate::condition::Conditions;
use crate::schema;
use crate::selector::Selector;

/// Which pool to take a VM from, and for how long. It cannot be changed.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "banlieue.io", version = "v1alpha1", kind = "VirtualMachineClaim", namespaced)]
#[kube(
    shortname = "vmclaim",
    status = "VirtualMachineClaimStatus",
    doc = "The use of one VM from a pool. The VM is destroyed when the claim ends.",
    printcolumn(name = "Pool", type_ = "string", json_path = ".status.poolRef.name"),
    printcolumn(name = "VM", type_ = "string", json_path = ".status.virtualMachineRef.name"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].status"
    ),
    printcolumn(name = "Address", type_ = "string", json_path = ".status.addresses[0].address"),
    printcolumn(name = "Expires", type_ = "string", json_path = ".status.expiresAt")
)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = schema::rule("has(self.poolRef) != has(self.poolSelector)", "set exactly one of poolRef and poolSelector"))]
#[schemars(transform = schema::rule("self == oldSelf", "cannot be changed; make another claim"))]
pub struct VirtualMachineClaimSpec {
    /// The pool, in this namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool_ref: Option<NameRef>,
    /// Pools in this namespace, by label. `{}` means any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool_selector: Option<Selector>,
    /// How to choose among several pools.
    #[serde(default, skip_serializing_if = "is_default")]
    pub selection: Selection,
    /// Whom the VM is for. It is copied to the VM's annotations, and not verified.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub subject: Option<ClaimSubject>,
    /// The claim deletes itself this long after it is bound. By default, never.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub ttl_seconds: Option<u32>,
    /// The claim deletes itself, which destroys the VM, when the guest shuts down. A crash never does that. By default, a VM that stops stays off with its disks.
    #[serde(default, skip_serializing_if = "is_default")]
    pub release_on_shutdown: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Selection {
    /// `LongestReady` takes the member that has waited longest, `MostAvailable` one of the pool with the most, and `Spread` one of the pool with the fewest claimed.
    #[serde(default)]
    pub strategy: Strategy,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Strategy {
    #[default]
    LongestReady,
    MostAvailable,
    Spread,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClaimSubject {
    /// Who vouches for `id`.
    pub issuer: String,
    /// The person or job.
    pub id: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ClaimPhase {
    #[default]
    Pending,
    Bound,
    Releasing,
    Failed,
}

/// The VM that the claim has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VirtualMachineClaimStatus {
    /// How far the claim is. A `Failed` claim has lost its VM, and gets no other.
    #[serde(default)]
    pub phase: ClaimPhase,
    /// The VirtualMachine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub virtual_machine_ref: Option<NameRef>,
    /// The pool that it came from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool_ref: Option<NameRef>,
    /// The guest's addresses.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<Address>,
    /// When it was bound.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bound_at: Option<Time>,
    /// When its time to live ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Time>,
    /// Whether the claim is ending because its time to live is over or its guest has shut down.
    #[serde(default, skip_serializing_if = "crate::common::is_default")]
    pub ended_automatically: bool,
    /// `Bound` and `Ready`, and `Synced` if `releaseOnShutdown` cannot take effect.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// The `metadata.generation` that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
}

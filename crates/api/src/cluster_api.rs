//! Cluster API's own kinds, as far as we read them, and its well-known names.

use kube::{CustomResource, ResourceExt};
use serde::{Deserialize, Serialize};

use crate::common::{NameRef, TypedRef};
use crate::infrastructure::cluster::ApiEndpoint;

pub const GROUP: &str = "cluster.x-k8s.io";

pub mod label {
    pub const CLUSTER_NAME: &str = "cluster.x-k8s.io/cluster-name";
    pub const CONTROL_PLANE: &str = "cluster.x-k8s.io/control-plane";
    pub const DEPLOYMENT_NAME: &str = "cluster.x-k8s.io/deployment-name";
    pub const SET_NAME: &str = "cluster.x-k8s.io/set-name";
    pub const WATCH_FILTER: &str = "cluster.x-k8s.io/watch-filter";
}

pub mod annotation {
    pub const CLONED_FROM: &str = "cluster.x-k8s.io/cloned-from-name";
    pub const MANAGED_BY: &str = "cluster.x-k8s.io/managed-by";
    /// `clusterctl move` waits until no object has it.
    pub const BLOCK_MOVE: &str = "clusterctl.cluster.x-k8s.io/block-move";
    /// On a machine of ours: the Machine that was seen to own it.
    pub const SEEN_OWNER: &str = "banlieue.io/seen-owner";
}

/// The Secret that holds a Machine's bootstrap data.
pub mod bootstrap {
    /// Ends the name of a cluster's kubeconfig, which has the same label and key.
    pub const KUBECONFIG_SUFFIX: &str = "-kubeconfig";
    pub const VALUE: &str = "value";
    pub const FORMAT: &str = "format";
}

#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize)]
#[kube(group = "cluster.x-k8s.io", version = "v1beta2", kind = "Cluster", namespaced)]
#[kube(status = "ClusterStatus", schema = "disabled")]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterSpec {
    pub paused: bool,
    pub control_plane_endpoint: PartialEndpoint,
    pub infrastructure_ref: ContractRef,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PartialEndpoint {
    host: String,
    port: u16,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContractRef {
    pub api_group: String,
    pub kind: String,
    pub name: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterStatus {
    initialization: ClusterInitialization,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClusterInitialization {
    infrastructure_provisioned: bool,
}

#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize)]
#[kube(group = "cluster.x-k8s.io", version = "v1beta2", kind = "Machine", namespaced)]
#[kube(root = "CoreMachine", schema = "disabled")]
#[serde(default, rename_all = "camelCase")]
pub struct CoreMachineSpec {
    pub cluster_name: String,
    pub failure_domain: Option<String>,
    pub bootstrap: Bootstrap,
    pub infrastructure_ref: ContractRef,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Bootstrap {
    pub config_ref: ContractRef,
    pub data_secret_name: Option<String>,
}

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize)]
#[kube(group = "ipam.cluster.x-k8s.io", version = "v1beta2", kind = "IPAddressClaim", namespaced)]
#[kube(status = "ClaimStatus", schema = "disabled")]
#[serde(rename_all = "camelCase")]
pub struct ClaimSpec {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster_name: Option<String>,
    pub pool_ref: TypedRef,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimStatus {
    pub address_ref: Option<NameRef>,
    pub conditions: Vec<ForeignCondition>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ForeignCondition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
}

#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize)]
#[kube(group = "ipam.cluster.x-k8s.io", version = "v1beta2", kind = "IPAddress", namespaced)]
#[kube(plural = "ipaddresses", schema = "disabled")]
#[serde(default, rename_all = "camelCase")]
pub struct AddressSpec {
    pub address: String,
    pub prefix: i64,
    pub gateway: String,
    pub claim_ref: NameRef,
}

impl Cluster {
    pub fn is_provisioned(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.initialization.infrastructure_provisioned)
    }

    pub fn endpoint(&self) -> Option<ApiEndpoint> {
        let PartialEndpoint { host, port } = self.spec.control_plane_endpoint.clone();
        (!host.is_empty() && port > 0).then_some(ApiEndpoint { host, port })
    }
}

impl ContractRef {
    pub fn names<K: kube::Resource<DynamicType = ()>>(&self) -> Option<&str> {
        (self.api_group == K::group(&()) && self.kind == K::kind(&())).then_some(&self.name)
    }
}

/// Whether the VM of this machine may be destroyed only once a Cluster API Machine was deleted.
/// Either sign is enough, since a restore may drop the owner reference.
pub fn belongs_to_machine(machine: &impl ResourceExt) -> bool {
    machine.annotations().contains_key(crate::names::annotation::CLUSTER)
        || owner_of(machine, "Machine").is_some()
}

/// The name of the object's owner of this kind of Cluster API's.
pub fn owner_of<'a>(object: &'a impl ResourceExt, kind: &str) -> Option<&'a str> {
    let mut owners = object.owner_references().iter();
    let owner = owners.find(|owner| {
        owner.kind == kind && owner.api_version.split_once('/').is_some_and(|api| api.0 == GROUP)
    });
    owner.map(|owner| owner.name.as_str())
}

//! VSphereCluster.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::common::{Initialization, Labels, NameRef, is_default};
use crate::condition::Conditions;
use crate::schema;
use crate::selector::Selector;

/// Which Providers the cluster may use.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "infrastructure.banlieue.io",
    version = "v1alpha1",
    kind = "VSphereCluster",
    namespaced,
    shortname = "vsc",
    status = "ClusterStatus",
    doc = "Offers the failure domains of vSphere Providers to a Cluster API cluster.",
    printcolumn(
        name = "Provisioned",
        type_ = "boolean",
        json_path = ".status.initialization.provisioned"
    ),
    printcolumn(
        name = "Endpoint",
        type_ = "string",
        json_path = ".status.controlPlaneEndpoint.host",
        priority = "1"
    ),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].status"
    )
)]
#[serde(rename_all = "camelCase")]
pub struct VSphereClusterSpec {
    /// Where the cluster's API server answers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub control_plane_endpoint: Option<ApiEndpoint>,
    /// Picks the failure domains that may hold the control plane. By default, all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub control_plane_failure_domain_selector: Option<Selector>,
    /// Providers in this namespace, by name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub provider_refs: Vec<NameRef>,
    /// Providers in this namespace, by label. Used when `providerRefs` is empty.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provider_selector: Option<Selector>,
    /// While true, the object is left as it is.
    #[serde(default, skip_serializing_if = "is_default")]
    pub paused: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ApiEndpoint {
    /// A host name or an IP address.
    #[schemars(length(min = 1, max = 512))]
    pub host: String,
    /// The TCP port.
    #[schemars(range(min = 1))]
    pub port: u16,
}

/// What Cluster API reads.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterStatus {
    /// `Ready` and `Paused`.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// The endpoint in force.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub control_plane_endpoint: Option<ApiEndpoint>,
    /// The failure domains of the chosen Providers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100), transform = schema::keyed_by(&["name"]))]
    pub failure_domains: Vec<ClusterFailureDomain>,
    /// Whether machines can be made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub initialization: Option<Initialization>,
    /// The `metadata.generation` that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterFailureDomain {
    /// The failure domain's name.
    #[schemars(length(min = 1, max = 256))]
    pub name: String,
    /// Whether it may hold the control plane.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub control_plane: Option<bool>,
    /// Facts in the backend's own terms.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub attributes: Labels,
}

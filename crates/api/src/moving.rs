//! A VM's move to another failure domain. The controller names the target, and the provider reports.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::common::{Labels, NameRef, Target, is_default};
use crate::condition::MESSAGE_LIMIT;

pub const REFUSAL_LIMIT: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MoveTarget {
    /// Tells this move from any other.
    #[schemars(regex(pattern = r"^[0-9a-f]{10}$"))]
    pub id: String,
    /// The Provider to go to, which is in the namespace of the present one.
    pub provider_ref: NameRef,
    /// The failure domain to go to.
    pub failure_domain: String,
    /// Where that is on the backend.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub location: Labels,
    /// The storage there, by disk. A volume is listed as `volume/NAME`.
    #[serde(default)]
    pub storage: BTreeMap<String, Target>,
    /// The network there, by interface.
    #[serde(default)]
    pub networks: BTreeMap<String, Target>,
    /// Ends the move as soon as that is safe. It may still arrive.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cancelled: bool,
    /// If true, the move fails where it would have to wait for a restart.
    #[serde(default, skip_serializing_if = "is_default")]
    pub live_only: bool,
    /// The VM's host is fenced, so the target starts it anew from the storage that the two share.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failover: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MoveReport {
    /// The move's `id`.
    pub id: String,
    /// Its target.
    pub failure_domain: String,
    /// `Arrived`: the target holds the VM and the source is clean. `Failed`: the other way round.
    pub phase: MovePhase,
    /// How far it is, or why it failed.
    #[schemars(length(max = MESSAGE_LIMIT))]
    pub message: String,
    /// The backend's task.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
    /// After arriving on another Provider, the new value of the annotation `banlieue.io/intent`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub intent: Option<String>,
    /// How many moves in a row have failed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failures: u32,
    /// The failure domains that the VM has failed to reach since it last arrived, the latest last.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = REFUSAL_LIMIT))]
    pub refused_by: Vec<String>,
    /// The `id` of a move that was ended while its source was fenced, and that the source has yet to forget.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub given_up: Option<String>,
    /// When the phase began.
    pub since: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum MovePhase {
    AwaitingRestart,
    Moving,
    Arrived,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DrainReport {
    /// The failure domain.
    pub failure_domain: String,
    /// How many VirtualMachines and Cluster API machines are still there, of all namespaces. The drain is done at 0.
    pub remaining: u32,
    /// How many of them are on their way.
    pub moving: u32,
    /// Those that cannot go, up to 64.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub stuck: Vec<StuckVM>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StuckVM {
    /// The VirtualMachine's name, as `NAMESPACE/NAME` for a tenant's.
    pub name: String,
    /// Why it cannot go.
    pub message: String,
}

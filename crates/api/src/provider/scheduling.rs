//! What a Provider's administrator tells the scheduler.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::common::{Labels, is_default};
use crate::schema;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Scheduling {
    /// How many virtual CPUs may share a logical one. Unset means 4.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 64))]
    pub cpu_overcommit_ratio: Option<u32>,
    /// How much memory may be given out, in percent of what there is after the reserve. Unset means 100.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 100, max = 1000))]
    pub memory_overcommit_percent: Option<u32>,
    /// The memory in MiB that each failure domain keeps for itself. Unset means a sixteenth of its memory, but at least 1024 and at most a quarter.
    #[serde(default, rename = "memoryReserveMiB", skip_serializing_if = "Option::is_none")]
    pub memory_reserve_mib: Option<u32>,
    /// How many GiB of disks may share one GiB of storage. Raise it only for thin disks. Unset means 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 64))]
    pub storage_overcommit_ratio: Option<u32>,
    /// The part of each storage that is kept free, in percent. No VM, growth or volume is accepted that would take it above the rest. Unset means 10.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 50))]
    pub storage_reserve_percent: Option<u32>,
    /// What counts in the choice among failure domains that fit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub weights: Weights,
    /// If set, running VMs migrate by themselves to even out the failure domains, and to restore their preferred spread. Both ends' Providers must set it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rebalance: Option<Rebalance>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Weights {
    /// The share of memory that is given to no VM. Unset means 100.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 10_000))]
    pub memory: Option<u32>,
    /// The share of virtual CPUs that is left. Unset means 50.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 10_000))]
    pub cpu: Option<u32>,
    /// The share of storage that is left. Unset means 50.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 10_000))]
    pub storage: Option<u32>,
    /// Having few guests. Unset means 30.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 10_000))]
    pub guest_count: Option<u32>,
    /// What each broken preference of anti-affinity or spread costs. Unset means as much as the other weights together, so that preferences come first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 10_000))]
    pub preferences: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Rebalance {
    /// A VM migrates if its target would then have this much more of its memory left than its present place has, in percent of each one's memory. Unset means 20.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 5, max = 100))]
    pub threshold_percent: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FailureDomainLabels {
    /// The failure domain's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
    /// The labels to add, such as `rack` or `zone`.
    #[schemars(transform = schema::rule("!('name' in self)", "the label name is always the failure domain's own; use another key"))]
    pub labels: Labels,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Maintenance {
    /// The failure domain's name.
    #[schemars(length(min = 1, max = 253))]
    pub failure_domain: String,
    /// `Cordon` keeps new VMs away, and leaves those that are there. `Drain` also moves those away, as their `migrationPolicy` allows. `OutOfService` is your word that its hosts are off: it cordons, deletions there finish without them, and highly available VMs fail over.
    #[serde(default)]
    pub mode: MaintenanceMode,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum MaintenanceMode {
    #[default]
    Cordon,
    Drain,
    OutOfService,
}

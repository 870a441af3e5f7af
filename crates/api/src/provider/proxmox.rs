//! A Provider's settings for Proxmox VE.

use std::ops::RangeInclusive;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::common::is_default;
use crate::schema;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ProxmoxSettings {
    /// Other nodes' URLs, for when the endpoint fails. By default, the addresses that the cluster reports, on the endpoint's port.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), transform = schema::each(schema::https_endpoint))]
    pub fallback_endpoints: Vec<String>,
    /// The VMIDs that new VMs may take. Unset means 1000 to 99999.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vmid_range: Option<VmidRange>,
    /// The resource pool for new VMs whose machine names none. It must exist.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::proxmox_pool)]
    pub pool: Option<String>,
    /// `auto`, the default, links a clone to its template where both are on one storage that allows it and from which the clone can migrate, and otherwise copies it in full.
    #[serde(default, skip_serializing_if = "is_default")]
    pub clone_mode: CloneMode,
    /// Makes a node start new VMs when it boots, without waiting for the provider.
    #[serde(default, skip_serializing_if = "is_default")]
    pub start_on_boot: bool,
    /// Gives new VMs a balloon, which may shrink them to this share of their memory. Unset means no balloon.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 10, max = 100))]
    pub balloon_floor_percent: Option<u32>,
    /// Leaves a VM that failed to build as it is, for diagnosis, in place of trying the failed step again.
    #[serde(default, rename = "keepFailedVMs", skip_serializing_if = "is_default")]
    pub keep_failed_vms: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = schema::rule("self.start <= self.end", "start must not be above end"))]
pub struct VmidRange {
    /// The lowest VMID.
    #[schemars(range(min = 100, max = 999_999_999))]
    pub start: u32,
    /// The highest VMID.
    #[schemars(range(min = 100, max = 999_999_999))]
    pub end: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum CloneMode {
    #[default]
    Auto,
    Linked,
    Full,
}

impl ProxmoxSettings {
    pub fn vmids(&self) -> RangeInclusive<u32> {
        self.vmid_range.map_or(1000..=99_999, |range| range.start..=range.end)
    }
}

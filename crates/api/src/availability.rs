//! Having the hypervisor restart a VM whose host has failed.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::vm::AffinityMode;

/// The most VMs that one machine names to stay apart from.
pub const NEIGHBOUR_LIMIT: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HighAvailability {
    /// Switches it on: an HA resource on Proxmox, vSphere HA and DRS settings, or on libvirt a failover among hosts that share the VM's storage, and otherwise autostart.
    pub enabled: bool,
    /// Which VMs are restarted first, on vSphere and libvirt. Unset means `Medium`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart_priority: Option<RestartPriority>,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum RestartPriority {
    Lowest,
    Low,
    #[default]
    Medium,
    High,
    Highest,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Failover {
    /// Which VMs are restarted first, on vSphere and libvirt. Unset means `Medium`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart_priority: Option<RestartPriority>,
    /// The failure domains that the VM may be restarted in, on Proxmox and libvirt. None listed means any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1024), inner(length(max = 253)))]
    pub failure_domains: Vec<String>,
    /// Highly available machines of the same Provider to keep off this one's host. Only one of a pair names the other.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = NEIGHBOUR_LIMIT))]
    pub apart_from: Vec<Neighbour>,
    /// Keeps Proxmox's load balancer from migrating the VM.
    #[serde(default, skip_serializing_if = "crate::common::is_default")]
    pub pinned: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Neighbour {
    /// The machine's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
    /// Proxmox keeps only `required` rules, since each of its own is strict.
    #[serde(default)]
    pub mode: AffinityMode,
}

//! Choices of virtual hardware that classes and machines share.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::schema;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Bus {
    #[default]
    Virtio,
    Scsi,
    Sata,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum NicModel {
    #[default]
    Virtio,
    E1000,
    E1000e,
    Rtl8139,
    Vmxnet3,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = schema::rule(
    "!has(self.aio) || self.aio != 'native' || !has(self.cache) || self.cache in ['none', 'directsync']",
    "aio native needs cache none or directsync",
))]
pub struct DiskPerformance {
    /// How the host caches the disk. By default, as the backend chooses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache: Option<Cache>,
    /// How the host does the disk's I/O. By default, as the backend chooses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub aio: Option<Aio>,
    /// Whether space that the guest frees goes back to the storage. By default, where the storage is thin.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub discard: Option<bool>,
    /// Whether the disk has an I/O thread of its own. By default, where its bus allows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub iothread: Option<bool>,
    /// Whether the guest sees an SSD. By default, where the storage is thin and the bus allows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ssd: Option<bool>,
    /// The most reads a second.
    #[serde(default, rename = "readIOPS", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub read_iops: Option<u32>,
    /// The most writes a second.
    #[serde(default, rename = "writeIOPS", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub write_iops: Option<u32>,
    /// The most MiB read a second.
    #[serde(default, rename = "readMiBps", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub read_mibps: Option<u32>,
    /// The most MiB written a second.
    #[serde(default, rename = "writeMiBps", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub write_mibps: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Cache {
    None,
    Writethrough,
    Writeback,
    Directsync,
    Unsafe,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Aio {
    Native,
    Threads,
    IoUring,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Processor {
    /// How many sockets the CPUs are spread over. Unset means 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 64))]
    pub sockets: Option<u32>,
    /// The CPU model in the backend's terms, such as `host` or `x86-64-v3`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::cpu_model)]
    pub cpu_model: Option<String>,
    /// How many CPUs the VM can grow to while it runs.
    #[serde(default, rename = "maxCPUs", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 256))]
    pub max_cpus: Option<u32>,
}

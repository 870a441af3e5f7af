//! VMImage.

mod build;
mod status;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::build::*;
pub use self::status::*;
use crate::common::{Architecture, GuestAgent, OsFamily};
use crate::schema;

/// The operating system, and where each backend finds it.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "banlieue.io",
    version = "v1alpha1",
    kind = "VMImage",
    shortname = "vmi",
    status = "VMImageStatus",
    doc = "One name for a guest operating system on every backend.",
    printcolumn(name = "OS", type_ = "string", json_path = ".spec.osDistribution"),
    printcolumn(name = "Version", type_ = "string", json_path = ".spec.osVersion"),
    printcolumn(name = "Arch", type_ = "string", json_path = ".spec.architecture"),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].status"
    )
)]
#[serde(rename_all = "camelCase")]
pub struct VMImageSpec {
    /// The family, which chooses the clock and the default devices.
    pub os_family: OsFamily,
    /// The distribution, such as `debian`.
    pub os_distribution: String,
    /// The version, such as `"12"`.
    pub os_version: String,
    /// The CPU architecture that the guest needs.
    pub architecture: Architecture,
    /// What reads user data in the guest, which decides how it is delivered.
    #[serde(default)]
    pub guest_agent: GuestAgent,
    /// Where the image is: one entry for each class of Provider.
    #[schemars(length(min = 1, max = 32), transform = schema::keyed_by(&["providerClass"]))]
    pub sources: Vec<ImageSource>,
    /// How the image is installed, and how a template is made from a `Url` source.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub template: Option<ImageTemplate>,
    /// Cloud-configs to merge, in order, into a built image.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub cloud_configs: Vec<CloudConfig>,
    /// Files to add to a built ISO.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub iso_overlay: Option<IsoOverlay>,
    /// Builds a signed unified kernel image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trusted_boot: Option<TrustedBoot>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = schema::rule(
    "self.kind == 'Url' ? has(self.importFrom) : self.ref != ''",
    "a Url source needs importFrom, and any other kind needs ref",
))]
pub struct ImageSource {
    /// The name of a ProviderClass, or of a backend to cover all its classes.
    #[schemars(transform = schema::object_name)]
    pub provider_class: String,
    /// What `ref` names.
    pub kind: SourceKind,
    /// A vSphere template's name, a Proxmox template's VMID, or a libvirt volume's path or name.
    #[serde(rename = "ref")]
    pub reference: String,
    /// A URL to import the image from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 4096))]
    pub import_from: Option<String>,
    /// What an import must hash to: `sha256:HEX` or `sha512:HEX`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::checksum)]
    pub checksum: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SourceKind {
    Template,
    BackingFile,
    Url,
}

impl VMImageSpec {
    /// The source for a Provider: its class's own, else its backend's.
    pub fn source_for(&self, provider_class: &str, backend: &str) -> Option<&ImageSource> {
        let named = |name| self.sources.iter().find(|source| source.provider_class == name);
        named(provider_class).or_else(|| named(backend))
    }

    /// Whether each VM runs the installer itself.
    pub fn installs(&self) -> bool {
        self.template
            .as_ref()
            .is_some_and(|template| template.install_mode != InstallMode::Immediate)
    }
}

//! Provider.

mod capabilities;
mod capacity;
mod fencing;
mod proxmox;
mod scheduling;
mod shared_storage;
mod sharing;
mod status;

use std::time::Duration;

use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::capabilities::*;
pub use self::capacity::*;
pub use self::fencing::*;
pub use self::proxmox::*;
pub use self::scheduling::*;
pub use self::shared_storage::*;
pub use self::sharing::*;
pub use self::status::*;
use crate::backends::BackendKinds;
use crate::common::{KeyRef, Labels, NameRef, is_default};
use crate::names::annotation;
use crate::provider_class::ProviderClass;
use crate::schema;
use crate::selector::Selector;

/// How to reach the backend, and what it offers.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "banlieue.io",
    version = "v1alpha1",
    kind = "Provider",
    namespaced,
    shortname = "prov",
    status = "ProviderStatus",
    doc = "A libvirt host, Proxmox cluster or vCenter that runs the VMs of its namespace, and of those that it selects.",
    printcolumn(name = "Class", type_ = "string", json_path = ".spec.providerClassRef.name"),
    printcolumn(
        name = "Endpoint",
        type_ = "string",
        json_path = ".spec.connection.endpoint",
        priority = "1"
    ),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].status"
    )
)]
#[serde(rename_all = "camelCase")]
pub struct ProviderSpec {
    /// The ProviderClass. The names `libvirt`, `proxmox` and `vsphere` work without one. It cannot be changed.
    #[schemars(transform = schema::rule("self == oldSelf", "cannot be changed; make another Provider"))]
    pub provider_class_ref: NameRef,
    /// Where the backend is, and how to log in.
    pub connection: Connection,
    /// The other namespaces that it serves. Unset or `{}` serves none. A namespace with a Provider of its own uses only its own. You need the verb `share` on Providers, in the whole cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace_selector: Option<Selector>,
    /// Tenants' own Providers for the same hosts, whose VMs and volumes this one takes over without a restart. You need the verb `share`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1024))]
    pub replaces: Vec<ReplacedProvider>,
    /// The storage classes, network classes and features on offer.
    #[serde(default, skip_serializing_if = "is_default")]
    pub capabilities: Capabilities,
    /// Names for vSphere failure domains, in place of the generated ones.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = schema::keyed_by(&["datacenter", "cluster"]))]
    pub failure_domain_name_overrides: Vec<NameOverride>,
    /// More labels for single failure domains.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1024), transform = schema::keyed_by(&["name"]))]
    pub failure_domain_labels: Vec<FailureDomainLabels>,
    /// Overcommit, reserves and weights.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scheduling: Scheduling,
    /// Failure domains that take no new VMs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1024), transform = schema::keyed_by(&["failureDomain"]))]
    pub maintenance: Vec<Maintenance>,
    /// Hosts to power off through their BMC when they stop answering. Each then counts as fenced. You need the right to get the namespace's Secrets.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = FENCING_LIMIT), transform = schema::keyed_by(&["failureDomain"]))]
    pub fencing: Vec<Fencing>,
    /// While true, nothing is done on the backend and no VM is placed there.
    #[serde(default, skip_serializing_if = "is_default")]
    pub paused: bool,
    /// Imports images through a vSphere Content Library.
    #[serde(default, skip_serializing_if = "is_default")]
    pub use_content_library: bool,
    /// How long a guest may take to shut down before its power is cut. Unset means 120.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 86_400))]
    pub shutdown_timeout_seconds: Option<u32>,
    /// How many VMs are made, destroyed or switched at once in each failure domain. Unset means 4 on Proxmox, and 8 elsewhere.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 32))]
    pub max_in_flight: Option<u32>,
    /// How many VMs may be on their way out of each failure domain at once. Unset means 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 8))]
    pub max_moves: Option<u32>,
    /// Settings for a Proxmox VE cluster.
    #[serde(default, skip_serializing_if = "is_default")]
    pub proxmox: ProxmoxSettings,
    /// Settings for a libvirt host.
    #[serde(default, skip_serializing_if = "is_default")]
    pub libvirt: LibvirtSettings,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Connection {
    /// The backend's URL, such as `qemu+ssh://USER@HOST/system`.
    #[schemars(transform = schema::endpoint)]
    pub endpoint: String,
    /// The Secret in the Provider's namespace to log in with, where the endpoint needs one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub credentials_ref: Option<NameRef>,
    /// The CAs that sign the endpoint's certificate. By default, the system's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_bundle: Option<CaBundle>,
    /// Accepts any certificate from Proxmox or vSphere. libvirt's is always checked.
    #[serde(default, rename = "insecureSkipTLSVerify", skip_serializing_if = "is_default")]
    pub insecure_skip_tls_verify: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = schema::rule(
    "[has(self.inline), has(self.configMapRef), has(self.secretRef)].exists_one(given, given)",
    "set exactly one of inline, configMapRef and secretRef",
))]
pub struct CaBundle {
    /// The certificates, as PEM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 524_288))]
    pub inline: Option<String>,
    /// A ConfigMap in the Provider's namespace. The default key is `ca.crt`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config_map_ref: Option<KeyRef>,
    /// A Secret in the Provider's namespace. The default key is `ca.crt`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<KeyRef>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NameOverride {
    #[serde(flatten)]
    pub zone: Zone,
    /// The failure domain's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LibvirtSettings {
    /// How new VMs run. Unset means `kvm` if the host offers it. `qemu` forces emulation, for nested hosts whose KVM does not work.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub domain_type: Option<DomainType>,
    /// QEMU's machine type for new VMs, such as `pc-q35-7.2`. A VM migrates only to hosts that have its type. Unset means the host's newest `q35`, or `virt` on arm64.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 63))]
    pub machine_type: Option<String>,
    /// The CPU model for new VMs whose class names none. A running VM migrates only to hosts that have all its CPU's features. Unset means `host-model`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::cpu_model)]
    pub cpu_model: Option<String>,
    /// Features to add to that model or to take from it, such as `+aes` and `-hle`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), inner(length(max = 63), regex(pattern = r"^[-+][-a-z0-9_.]+$")))]
    pub cpu_features: Vec<String>,
    /// The pool for images and seeds where a storage class is on Ceph, LVM or ZFS. It must hold files. Unset means `default`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub file_pool: Option<String>,
    /// An ISO that each new Windows VM gets as a further CD, such as `virtio-win.iso`: a volume's path, or its name in `filePool` or in the VM's pool.
    #[serde(default, rename = "windowsDriversISO", skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 1024))]
    pub windows_drivers_iso: Option<String>,
    /// The URI by which other hosts' libvirtd reaches this one, to move a VM here. By default, the endpoint.
    #[serde(default, rename = "migrationURI", skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::peer_uri)]
    pub migration_uri: Option<String>,
    /// The most MiB a second for each VM that leaves this host. By default, no limit.
    #[serde(default, rename = "migrationMiBps", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub migration_mibps: Option<u32>,
    /// How QEMU sends a migrating VM's memory and disks. `Plain` is unencrypted, and both hosts must allow it. Unset means `TLS`, but `Plain` for a `qemu+tcp` endpoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub migration_transport: Option<MigrationTransport>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum MigrationTransport {
    #[serde(rename = "TLS")]
    Tls,
    Plain,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DomainType {
    Kvm,
    Qemu,
}

impl Provider {
    /// The backend, given the ProviderClass that this Provider names, if there is one.
    pub fn backend<'a>(&'a self, class: Option<&'a ProviderClass>) -> Option<&'a str> {
        let name = self.spec.provider_class_ref.name.as_str();
        class.map(|class| class.spec.backend.as_str()).or(BackendKinds::named(name).and(Some(name)))
    }

    /// The Secrets and the ConfigMaps that it logs in with.
    pub fn access_objects(&self) -> (Vec<String>, Vec<String>) {
        let connection = &self.spec.connection;
        let bundle = connection.ca_bundle.clone().unwrap_or_default();
        let secrets = connection.credentials_ref.iter().map(|secret| secret.name.clone());
        let secrets = secrets.chain(bundle.secret_ref.map(|source| source.name));
        (secrets.collect(), bundle.config_map_ref.map(|source| source.name).into_iter().collect())
    }

    pub fn is_paused(&self) -> bool {
        self.spec.paused || self.annotations().contains_key(annotation::CLUSTER_API_PAUSED)
    }

    pub fn shutdown_timeout(&self) -> Duration {
        Duration::from_secs(self.spec.shutdown_timeout_seconds.unwrap_or(120).into())
    }

    pub fn logs_in_with(&self, secret: &str) -> bool {
        self.logins().any(|name| name == secret)
    }

    /// The Secrets with the credentials of its backend and of its BMCs.
    pub fn logins(&self) -> impl Iterator<Item = &str> {
        let all = self.spec.fencing.iter().map(|it| &it.redfish).chain([&self.spec.connection]);
        all.filter_map(|connection| Some(&*connection.credentials_ref.as_ref()?.name))
    }

    pub fn cordons(&self, domain: &str) -> bool {
        let labels = self.metadata.labels.as_ref();
        labels
            .and_then(|labels| labels.get(crate::names::label::UNSCHEDULABLE))
            .is_some_and(|value| value == "true")
            || self.spec.maintenance.iter().any(|entry| entry.failure_domain == domain)
            || self.has_fenced(domain)
    }

    pub fn abandoned_vms(&self) -> &[AbandonedVM] {
        self.status.as_ref().map_or(&[], |status| &status.abandoned_vms)
    }

    pub fn has_abandoned(&self, id: &str) -> bool {
        self.abandoned_vms().iter().any(|entry| entry.id == id)
    }

    /// The names of the failure domains that are being drained.
    pub fn draining(&self) -> impl Iterator<Item = &str> {
        let drains =
            self.spec.maintenance.iter().filter(|entry| entry.mode == MaintenanceMode::Drain);
        drains.map(|entry| entry.failure_domain.as_str())
    }

    /// A failure domain's labels, with those that the spec adds.
    pub fn labels_of(&self, domain: &FailureDomain) -> Labels {
        let added = self.spec.failure_domain_labels.iter().find(|added| added.name == domain.name);
        let mut labels = domain.labels.clone();
        labels.extend(added.into_iter().flat_map(|added| added.labels.clone()));
        labels
    }

    pub fn has_unclaimed_vm(&self, namespace: &str, name: &str) -> bool {
        let listed = self.status.as_ref().map_or(&[][..], |status| &status.unclaimed_vms);
        !listed.is_empty() && listed.contains(&self.vm_name(namespace, name))
    }

    pub fn unclaimed_volumes(&self) -> &[UnclaimedVolume] {
        self.status.as_ref().map_or(&[], |status| &status.unclaimed_volumes)
    }

    pub fn failure_domains(&self) -> &[FailureDomain] {
        self.status.as_ref().map_or(&[], |status| &status.failure_domains)
    }
}

//! What the reconcilers share.

use banlieue_api::backup::VirtualMachineBackup;
use banlieue_api::backup_location::VMBackupLocation;
use banlieue_api::class::VMClass;
use banlieue_api::cluster_api::label::WATCH_FILTER;
use banlieue_api::image::VMImage;
use banlieue_api::migration::VirtualMachineMigration;
use banlieue_api::provider::Provider;
use banlieue_api::provider_class::ProviderClass;
use banlieue_api::quota::VMQuota;
use banlieue_api::snapshot::VirtualMachineSnapshot;
use banlieue_api::vm::VirtualMachine;
use banlieue_api::volume::VMVolume;
use banlieue_runtime::{Cache, Manager, Waker};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use std::sync::Arc;

use crate::cache_check::CacheCheck;
use crate::cascade::CascadingDeletions;
use crate::claims::Claims;
use crate::cluster_api::Core;
use crate::finalizer_race::FinalizerRaces;
use crate::machines::Machines;
use crate::placements::Placements;
use crate::quotas::Admitted;
use crate::sources::Sources;
use crate::tenant_secrets::TenantSecrets;
use crate::tenants::Tenants;

pub struct Context {
    pub manager: Manager,
    pub vms: Cache<VirtualMachine>,
    pub classes: Cache<VMClass>,
    pub images: Cache<VMImage>,
    pub providers: Cache<Provider>,
    pub volumes: Cache<VMVolume>,
    pub snapshots: Cache<VirtualMachineSnapshot>,
    pub backups: Cache<VirtualMachineBackup>,
    pub migrations: Cache<VirtualMachineMigration>,
    pub locations: Cache<VMBackupLocation>,
    pub quotas: Cache<VMQuota>,
    pub namespaces: Cache<Namespace>,
    /// Those of hooks.
    pub jobs: Cache<Job>,
    pub tenants: Tenants,
    pub admitted: Admitted,
    pub tenant_secrets: TenantSecrets,
    pub vm_waker: Waker<VirtualMachine>,
    pub finalizer_races: FinalizerRaces,
    pub cascading_deletions: CascadingDeletions,
    pub machines: Machines,
    pub placements: Arc<Placements>,
    pub sources: Sources,
    pub cache_check: CacheCheck,
    pub provider_classes: Cache<ProviderClass>,
    pub claims: Claims,
    pub core: Core,
    pub watch_filter: Option<String>,
    pub started_at: Timestamp,
    /// Held while a Provider's `unclaimedVMs` is added to.
    pub unclaimed_lists: tokio::sync::Mutex<()>,
}

impl Context {
    /// Whether `--watch-filter` lets this controller reconcile the object.
    pub fn serves(&self, object: &impl ResourceExt) -> bool {
        self.watch_filter
            .as_ref()
            .is_none_or(|value| object.labels().get(WATCH_FILTER) == Some(value))
    }

    /// Whether a Provider logs in with this Secret. If so, it must never be read, or given to a guest.
    pub fn is_provider_login(&self, namespace: &str, secret: &str) -> bool {
        self.providers.in_namespace(namespace).iter().any(|provider| provider.logs_in_with(secret))
    }
}

//! The backends of this release. The CRDs and the operator follow this list, and the chart's roles
//! and admission policies follow the CRDs.

use kube::CustomResourceExt;
use serde_json::Value;

use crate::blueprint::Machine;
use crate::crd::of_backend;
use crate::infrastructure::cluster::{
    LibvirtClusterTemplate, ProxmoxClusterTemplate, VSphereClusterTemplate,
};
use crate::infrastructure::libvirt::LibvirtMachine;
use crate::infrastructure::proxmox::ProxmoxMachine;
use crate::infrastructure::vsphere::VSphereMachine;

pub const BACKENDS: [BackendKinds; 3] = [
    BackendKinds::of::<LibvirtMachine, LibvirtClusterTemplate>(),
    BackendKinds::of::<ProxmoxMachine, ProxmoxClusterTemplate>(),
    BackendKinds::of::<VSphereMachine, VSphereClusterTemplate>(),
];

/// One backend's four kinds. Their resources must be called `NAMEmachines`, `NAMEmachinetemplates`,
/// `NAMEclusters` and `NAMEclustertemplates`.
#[derive(Clone, Copy)]
pub struct BackendKinds {
    /// A Provider whose class has this name needs no ProviderClass object.
    pub name: &'static str,
    /// See [`Machine::CHANGES_PROVIDER`].
    pub changes_provider: bool,
    pub(crate) crds: fn() -> [Value; 4],
}

impl BackendKinds {
    const fn of<M, ClusterTemplate: CustomResourceExt>() -> Self
    where
        M: Machine<Template: CustomResourceExt, Cluster: CustomResourceExt> + CustomResourceExt,
    {
        let crds = of_backend::<M::Cluster, ClusterTemplate, M, M::Template>;
        Self { name: M::BACKEND, changes_provider: M::CHANGES_PROVIDER, crds }
    }

    pub fn named(name: &str) -> Option<Self> {
        BACKENDS.into_iter().find(|backend| backend.name == name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A kind with another name would be missing from the chart's roles and policies.
    #[test]
    fn every_kind_is_named_after_its_backend() {
        for BackendKinds { name, crds, .. } in BACKENDS {
            let plurals = crds().map(|crd| crd["spec"]["names"]["plural"].clone());
            let kinds = ["clusters", "clustertemplates", "machines", "machinetemplates"];
            assert_eq!(plurals, kinds.map(|kind| Value::from(format!("{name}{kind}"))));
        }
    }
}

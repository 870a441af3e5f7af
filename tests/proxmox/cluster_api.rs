//! Cluster API's machines on two Proxmox clusters.

use anyhow::Result;
use banlieue_lab::pve::{Options, Simulator};
use serde_json::{Value, json};

use super::{Proxmox, SharedStorage, simulated};
use crate::cluster_api::ClusterBackend;
use crate::conformance::{Hypervisor, SeenVm};

cluster_api_suite!(Proxmox<SharedStorage>);
// This case does not depend on the backend, so it runs only here.
cases!(
    Proxmox<SharedStorage>,
    cfg(test),
    cluster_api::lifecycle { a_machine_goes_when_its_owners_have_gone }
);

impl ClusterBackend for Proxmox<SharedStorage> {
    const KIND: &str = "Proxmox";
    const NICS: &str = "nics";

    /// The class `standard` means another storage in each.
    fn sites(namespace: &str) -> Result<Vec<(Self, Value)>> {
        let site = |(nodes, storage)| {
            let options =
                Options { nodes, shared_storage: storage == "ceph", ..Options::default() };
            let proxmox = Self::at(simulated(options, Simulator::token(), storage)?, namespace)?;
            Ok((proxmox.clone(), proxmox.provider_spec()))
        };
        [(2, "ceph"), (1, "local-lvm")].into_iter().map(site).collect()
    }

    fn vms_by_domain(&self, _: &str, provider: &str) -> Result<Vec<(String, SeenVm)>> {
        self.vms()?
            .into_iter()
            .map(|vm| Ok((format!("{provider}-{}", self.scope.guest(&vm)?.node), vm)))
            .collect()
    }

    fn provider_id(&self, provider: &str, vm: &SeenVm) -> Result<String> {
        Ok(format!("proxmox://{provider}/{}", vm.id))
    }

    fn size() -> Value {
        json!({"vmName": "same", "cores": 1, "osDiskSizeGiB": 1})
    }

    fn own_names() -> Value {
        json!({
            "imageRef": null, "templateVmid": 9000, "storageClass": null, "storage": "local-lvm",
            "nics": [{"name": "lan", "bridge": "vmbr0", "ipam": {}}],
        })
    }
}

//! Cluster API's machines in two vCenters.

use anyhow::Result;
use banlieue_lab::kubectl::text;
use serde_json::{Value, json};

use super::VSphere;
use crate::cluster_api::ClusterBackend;
use crate::conformance::{Hypervisor, SeenVm};
use crate::rig::merged;

cluster_api_suite!(VSphere);

impl ClusterBackend for VSphere {
    const KIND: &str = "VSphere";

    fn sites(namespace: &str) -> Result<Vec<(Self, Value)>> {
        let site = |clusters| {
            let vsphere = Self::simulated(
                &format!("{namespace}-{clusters}"),
                &format!("-cluster {clusters}"),
            )?;
            let capabilities = json!({
                "storageClasses": [{"name": "standard", "target": {"datastore": format!("LocalDS_{clusters}")}}],
                "networkClasses": [{"name": "lan", "target": {"portGroup": "VM Network"}}],
            });
            Ok((
                vsphere.clone(),
                merged(vsphere.provider_spec(), json!({"capabilities": capabilities})),
            ))
        };
        [2, 1].into_iter().map(site).collect()
    }

    fn vms_by_domain(&self, _: &str, provider: &str) -> Result<Vec<(String, SeenVm)>> {
        let first = self.govc("object.collect -s /DC0/host/DC0_C0 resourcePool")?;
        let locate = |vm| {
            let pool =
                format!("ResourcePool:{}", text(&self.property(&vm, "resourcePool")?["Value"]));
            Ok((format!("{provider}-dc0-dc0-c{}", u8::from(pool != first)), vm))
        };
        self.vms()?.into_iter().map(locate).collect()
    }

    fn provider_id(&self, _: &str, vm: &SeenVm) -> Result<String> {
        Ok(format!("vsphere://{}", text(&self.property(vm, "config.uuid")?)))
    }

    fn size() -> Value {
        json!({"vmName": "same", "numCpus": 1, "disks": [{"name": "os", "sizeGiB": 1}]})
    }

    fn own_names() -> Value {
        json!({
            "imageRef": null, "template": "tiny", "storageClass": null, "datastore": "LocalDS_0",
            "network": [{"name": "lan", "portGroup": "VM Network", "ipam": {}}],
        })
    }
}

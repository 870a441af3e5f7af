//! The Machine and the Cluster of one of our machines.

use std::sync::Arc;

use banlieue_api::blueprint::Machine;
use banlieue_api::cluster_api::{Cluster, CoreMachine, label, owner_of};
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::names::annotation;
use banlieue_runtime::key;
use banlieue_runtime::objects::is_deleting;
use kube::ResourceExt;

use super::Core;

pub struct Owners {
    pub machine: Option<Arc<CoreMachine>>,
    /// Known even when the Machine has gone.
    pub cluster_name: Option<String>,
    pub cluster: Option<Arc<Cluster>>,
}

impl Owners {
    pub fn of(ours: &impl Machine, core: &Core) -> Self {
        let namespace = ours.namespace().unwrap_or_default();
        let machine =
            owner_of(ours, "Machine").and_then(|name| core.machines.get(&key(&namespace, name)));
        let cluster_name = machine
            .as_ref()
            .map(|machine| &machine.spec.cluster_name)
            .or(ours.annotations().get(annotation::CLUSTER))
            .or(ours.labels().get(label::CLUSTER_NAME))
            .cloned();
        let cluster =
            cluster_name.as_ref().and_then(|name| core.clusters.get(&key(&namespace, name)));
        Self { machine, cluster_name, cluster }
    }

    /// Both, once they are ready for the VM to be created.
    pub fn ready<M: Machine>(&self, ours: &M) -> Result<(Arc<CoreMachine>, Arc<Cluster>), Problem> {
        let Some(machine) = self.machine.clone().filter(|machine| !is_deleting(&**machine)) else {
            let message = "waiting for a Cluster API Machine to own this. A machine that stands alone must name its Provider \
                           and place, and no class, imageRef or cluster";
            return Err(Problem::new(Reason::WaitingForMachine, message));
        };
        if machine.spec.infrastructure_ref.names::<M>() != Some(&ours.name_any()) {
            let message = format!(
                "Machine {} owns this, but its infrastructureRef names another",
                machine.name_any()
            );
            return Err(Problem::new(Reason::MachineReferenceMismatch, message));
        }
        match self.cluster.clone().filter(|cluster| cluster.is_provisioned()) {
            Some(cluster) => Ok((machine, cluster)),
            None => {
                let message = format!(
                    "waiting for the infrastructure of Cluster {} to be provisioned",
                    machine.spec.cluster_name
                );
                Err(Problem::new(Reason::WaitingForCluster, message))
            }
        }
    }
}

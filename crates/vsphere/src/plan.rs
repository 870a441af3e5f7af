//! Picks the host, datastores and networks that a VM goes on.

use std::collections::HashMap;

use banlieue_api::infrastructure::vsphere::DatastoreChoice;
use banlieue_provider::failure;

use crate::inventory::{Inventory, THREADS};
use crate::memberships::Memberships;
use crate::site::{Datastore, HostCluster, backing};
use crate::soap::{Ref, Xml};
use crate::watch::VCenter;
use crate::{MachineScope, Result};

/// Where everything goes.
pub struct Placement {
    pub host: Ref,
    pub pool: Ref,
    pub vm_folder: Ref,
    /// Holds the VM's own files.
    pub home: Datastore,
    /// For each disk.
    pub datastores: Vec<Datastore>,
    /// For each interface.
    pub backings: Vec<Xml>,
}

pub async fn memberships(vcenter: &VCenter, scope: &MachineScope<'_>) -> Result<Memberships> {
    memberships_with(vcenter, scope, &[]).await
}

pub async fn memberships_with(
    vcenter: &VCenter,
    scope: &MachineScope<'_>,
    more: &[DatastoreChoice],
) -> Result<Memberships> {
    let spec = &scope.machine.spec;
    let choices = spec.disks.iter().map(|disk| spec.storage_for(disk)).chain(more);
    Memberships::read(vcenter, &Vec::from_iter(choices.cloned())).await
}

pub async fn plan_on(
    vcenter: &VCenter,
    scope: &MachineScope<'_>,
    existing: Option<&Ref>,
) -> Result<Placement> {
    let memberships = memberships(vcenter, scope).await?;
    let mut load = HashMap::<Ref, u64>::new();
    for clone in vcenter.clones.lock().values() {
        *load.entry(clone.host.clone()).or_default() += u64::from(clone.memory_mib);
    }
    plan(&vcenter.inventory(), scope, &memberships, existing, load)
}

/// Picks the least loaded host that reaches everything. Without DRS vCenter picks none, and with it
/// the VM is migrated when it starts. An `existing` VM keeps its host. `load` starts as the MiB
/// of the clones that are under way to each host.
fn plan(
    inventory: &Inventory,
    scope: &MachineScope<'_>,
    memberships: &Memberships,
    existing: Option<&Ref>,
    mut load: HashMap<Ref, u64>,
) -> Result<Placement> {
    let spec = &scope.machine.spec;
    let site = HostCluster::named(inventory, &spec.datacenter, &spec.cluster)?;
    let on = |site: &HostCluster<'_>| -> Result<Placement> {
        let datastores = spec
            .disks
            .iter()
            .map(|disk| site.datastore(spec.storage_for(disk), memberships))
            .collect::<Result<Vec<_>>>()?;
        let backings =
            spec.network.iter().map(|nic| Ok(backing(inventory, site.network(&nic.network)?)));
        Ok(Placement {
            host: site.hosts.first().map(|host| host.this.clone()).unwrap_or_default(),
            pool: site.resource_pool(spec.resource_pool.as_deref())?,
            vm_folder: site.datacenter.reference("vmFolder").unwrap_or_default(),
            home: datastores
                .first()
                .cloned()
                .map_or_else(|| site.datastore(&spec.storage, memberships), Ok)?,
            backings: backings.collect::<Result<_>>()?,
            datastores,
        })
    };
    on(&site)?;
    for vm in inventory.vms.values().map(|vm| &vm.object).filter(|vm| !vm.is("config.template")) {
        *load.entry(vm.reference("runtime.host").unwrap_or_default()).or_default() +=
            u64::from(vm.number::<u32>("config.hardware.memoryMB"));
    }
    let mut hosts = site.hosts.clone();
    hosts.sort_by_key(|host| {
        load.get(&host.this).map_or(0, |used| {
            used.saturating_mul(1 << 30) / host.number::<u64>("summary.hardware.memorySize").max(1)
        })
    });
    // A VM does not start on a host that has fewer threads than it has CPUs.
    hosts.sort_by_key(|host| host.number::<u32>(THREADS) < spec.num_cpus);
    let current = existing.and_then(|vm| inventory.vms.get(vm)?.object.reference("runtime.host"));
    hosts.sort_by_key(|host| Some(&host.this) != current.as_ref());
    let found = hosts.into_iter().find_map(|host| on(&site.only(host)).ok());
    found.ok_or_else(|| {
        failure!(
            MissingReference,
            "no one host of cluster {} has all of the VM's datastores and networks",
            spec.cluster
        )
    })
}

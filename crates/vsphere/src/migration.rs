//! Migrates a VM to another cluster. vCenter does that in one task, whole or not at all.

use std::ops::ControlFlow::{Break, Continue};

use async_trait::async_trait;
use banlieue_api::infrastructure::vsphere::DatastoreChoice;
use banlieue_provider::{ErrorKind, Migration, MigrationProgress, Migrations, Vm, bail};

use crate::backend::VSphere;
use crate::create::folder;
use crate::devices::{Devices, HOME, datastore_in};
use crate::edit::rewiring;
use crate::mark::MachineMark;
use crate::own_vm::OwnVm;
use crate::plan::{memberships_with, plan_on};
use crate::site::HostCluster;
use crate::soap::{Object, Ref, TaskState, Xml, el};
use crate::watch::VCenter;
use crate::{MachineScope, Result, ha, volume};

#[async_trait]
impl Migrations<Self> for VSphere {
    async fn migrate(
        &self,
        scope: &MachineScope<'_>,
        vm: Option<&Vm<Self>>,
        migration: &Migration<'_, Self>,
    ) -> Result<MigrationProgress> {
        let vcenter = &*self.vcenter;
        let Some(Vm { handle: this, .. }) = vm else {
            return Ok(MigrationProgress::Failed("the VM is not in this vCenter".into()));
        };
        let under_way = |message, task| Ok(MigrationProgress::Running { message, task });

        // The task comes first. If it has ended by now, the VM shows its result.
        let task = migration.task.map(String::from);
        let ended = match migration.task {
            Some(id) => match vcenter.soap.task_state(&Ref::new("Task", id)).await? {
                TaskState::Running { percent } => {
                    return under_way(format!("vCenter is at {}%", percent / 10 * 10), task);
                }
                TaskState::Ended(result) => Some(result),
            },
            None => None,
        };
        let own = OwnVm { vcenter, scope, this };
        let (vm, mark) = own.read().await?;
        if let Some(other) = vcenter.soap.untracked_tasks(&vm).await?.pop() {
            return under_way(format!("waiting for the task {}", other.what), task);
        }
        let there = match migration.next_step(ended, |there| is_there(vcenter, there, &vm)) {
            Break(progress) => return Ok(progress),
            Continue(there) => there,
        };
        let begin = async {
            let lost = ha::foreign_settings(own, &vm).await?;
            if !lost.is_empty() {
                bail!(
                    Invalid,
                    "leaving its cluster would cost the VM {}; remove that in vCenter, or migrate the VM there",
                    lost.join(" and ")
                );
            }
            let request = relocation(vcenter, there, &vm, &mark).await?;
            // Rules belong to a cluster. They are created again wherever the VM ends up.
            if scope.manages_failover() {
                ha::remove(own, &vm).await?;
            }
            vcenter.soap.begin_relocation(this, request).await
        };
        match begin.await {
            Ok(task) => under_way("vCenter has begun".into(), Some(task.id)),
            Err(error) if error.kind == ErrorKind::OutcomeUnknown => Err(error),
            Err(error) => Ok(MigrationProgress::Failed(error.message)),
        }
    }
}

fn is_there(vcenter: &VCenter, there: &MachineScope<'_>, vm: &Object) -> bool {
    let inventory = vcenter.inventory();
    let spec = &there.machine.spec;
    let site = HostCluster::named(&inventory, &spec.datacenter, &spec.cluster);
    site.is_ok_and(|site| {
        inventory.compute_of(vm).is_some_and(|compute| compute.this == site.cluster.this)
    })
}

/// A disk stays on its datastore if its class allows that there, and so does one that is not ours alone.
async fn relocation(
    vcenter: &VCenter,
    there: &MachineScope<'_>,
    vm: &Object,
    mark: &MachineMark,
) -> Result<Xml> {
    let of_volumes =
        there.volumes.iter().map(|volume| Ok(DatastoreChoice::from_target(&volume.storage)?));
    let of_volumes = of_volumes.collect::<Result<Vec<_>>>()?;
    let spec = &there.machine.spec;
    let plan = plan_on(vcenter, there, None).await?;
    let memberships = memberships_with(vcenter, there, &of_volumes).await?;
    // Folders belong to a datacenter.
    let top = {
        let inventory = vcenter.inventory();
        let datacenter = inventory.compute_of(vm).and_then(|it| inventory.datacenter_of(it));
        datacenter.and_then(|datacenter| datacenter.reference("vmFolder"))
    };
    let mut request = el("spec");
    if top.as_ref() != Some(&plan.vm_folder) {
        let path = spec.folder.as_deref().unwrap_or_default();
        request = request.to("folder", &folder(vcenter, path, &plan.vm_folder).await?);
    }
    let inventory = vcenter.inventory();
    let mut site = HostCluster::named(&inventory, &spec.datacenter, &spec.cluster)?;
    site.hosts.retain(|host| host.this == plan.host);

    let devices = Devices::of(vm);
    let mut home = (plan.home.this.clone(), plan.home.profile.clone());
    let mut locators = Vec::new();
    let disks = devices.disks();
    for disk in &disks {
        let tag = volume::tag_of(mark, disk);
        let of_volume =
            there.volumes.iter().zip(&of_volumes).find(|(volume, _)| Some(&*volume.tag) == tag);
        let classed = match (
            mark.name_of(disk).filter(|_| disk.is_private()).and_then(|name| there.disk(name).ok()),
            of_volume,
        ) {
            (_, Some((_, choice))) => {
                let kept = site
                    .datastores(choice, &memberships)?
                    .into_iter()
                    .find(|datastore| datastore.path_name == disk.datastore());
                Some(kept.map_or_else(|| site.datastore(choice, &memberships), Ok)?)
            }
            (Some((index, _)), None) => {
                let allowed =
                    site.datastores(spec.storage_for(&spec.disks[index]), &memberships)?;
                let kept = allowed.iter().find(|datastore| datastore.path_name == disk.datastore());
                let datastore = kept.unwrap_or(&plan.datastores[index]).clone();
                if index == 0 {
                    // The VM's own files go along with its first disk, and stay if that stays.
                    let mut reached = site.reached("datastore").into_iter();
                    let own = reached.find(|it| it.text("name") == datastore_in(vm.text(HOME)));
                    home = match own.filter(|_| kept.is_some()) {
                        Some(own) => (own.this.clone(), None),
                        None => (datastore.this.clone(), datastore.profile.clone()),
                    };
                }
                Some(datastore)
            }
            (None, None) => None,
        };
        let current = disk.device.at("backing.datastore").map(Xml::reference);
        let datastore = classed.as_ref().map(|it| it.this.clone()).or(current.clone());
        // A disk that stays keeps its policy, which an administrator may have changed.
        let profile = classed.and_then(|it| it.profile).filter(|_| datastore != current);
        // Encryption and other filters come from the disk's present policy, which may not be its class's.
        let has_policy = disk.device.at("backing.keyId").or(disk.device.at("iofilter")).is_some();
        if has_policy && datastore != current {
            bail!(
                Invalid,
                "the disk {} is encrypted or has an I/O filter, and could lose that on another datastore; migrate the VM in vCenter, with its storage policy",
                disk.slot
            );
        }
        locators.extend(datastore.map(|datastore| {
            el("disk")
                .with("diskId", disk.device.text_at("key"))
                .to("datastore", &datastore)
                .and(profile)
        }));
    }
    let neutral = mark.neutral();
    let nics = there.blueprint.nics.iter().zip(&plan.backings);
    let rewired = nics.filter_map(|(nic, backing)| {
        rewiring(&inventory, devices.nic_with(&neutral.mac_of(nic))?, backing)
    });
    Ok(request
        .to("datastore", &home.0)
        .to("pool", &plan.pool)
        .to("host", &plan.host)
        .and(locators)
        .and(rewired)
        .and(home.1))
}

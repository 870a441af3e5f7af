//! The vCenter's datastores, networks, templates and unmarked VMs.

use std::collections::BTreeMap;

use async_trait::async_trait;
use banlieue_api::common::{OsFamily, Target};
use banlieue_api::image::SourceKind;
use banlieue_api::infrastructure::vsphere::DatastoreChoice;
use banlieue_api::names::feature;
use banlieue_api::provider::Provider;
use banlieue_provider::{
    During, FoundDisk, FoundNic, FoundVm, NameFilter, Offer, RunState, Survey, Template,
    best_effort, unless_gone,
};

use crate::backend::VSphere;
use crate::devices::{Devices, Disk, TPM};
use crate::discover::failure_domain_name;
use crate::inventory::Inventory;
use crate::site::{DISTRIBUTED, HostCluster, network_of};
use crate::soap::{Object, Ref};
use crate::tags::Tags;
use crate::{Result, adopt, hardware, observe};

/// What creating, starting and deleting a VM takes, whatever else is used.
const BASIC_PRIVILEGES: [&str; 9] = [
    "Datastore.AllocateSpace",
    "Network.Assign",
    "Resource.AssignVMToPool",
    "VirtualMachine.Config.AdvancedConfig",
    "VirtualMachine.Interact.PowerOff",
    "VirtualMachine.Interact.PowerOn",
    "VirtualMachine.Inventory.CreateFromExisting",
    "VirtualMachine.Inventory.Delete",
    "VirtualMachine.Provisioning.DeployTemplate",
];

impl VSphere {
    /// The VMs or the templates that banlieue has not created, each with its path.
    fn unmarked(&self, are_templates: bool) -> BTreeMap<String, (Ref, String)> {
        let inventory = self.vcenter.inventory();
        let unmarked = inventory.vms.iter().filter(|(_, vm)| {
            vm.owner.is_none()
                && vm.object.is("config.template") == are_templates
                && !(are_templates && vm.object.name().starts_with("banlieue-"))
        });
        let path = |vm: &Object| inventory.vm_path(vm).1;
        unmarked.map(|(this, vm)| (path(&vm.object), (this.clone(), vm.object.name()))).collect()
    }

    async fn lacking_privileges(&self) -> Result<Vec<String>> {
        let soap = &self.vcenter.soap;
        let Some(manager) =
            soap.session().await?.content.at("authorizationManager").map(|it| it.reference())
        else {
            return Ok(Vec::new());
        };
        let datacenters: Vec<_> =
            self.vcenter.inventory().all("Datacenter").map(|it| it.this.clone()).collect();
        let roles = soap.read(&manager, &["roleList"]).await?;
        let describe_missing = |datacenter: &Object| {
            let own = datacenter.list("effectiveRole");
            let held = roles
                .list("roleList")
                .iter()
                .filter(|role| own.iter().any(|id| id.text == role.text_at("roleId")));
            let held: Vec<_> = held
                .flat_map(|role| role.all("privilege"))
                .map(|name| name.text.as_str())
                .collect();
            let lacking: Vec<_> =
                BASIC_PRIVILEGES.into_iter().filter(|name| !held.contains(name)).collect();
            let name = datacenter.name();
            let list = lacking.join(", ");
            (!lacking.is_empty()).then(|| format!("on datacenter {name} the user lacks {list}; grant that there, or on all that it uses inside"))
        };
        Ok(soap
            .read_all(&datacenters, &["name", "effectiveRole"])
            .await?
            .iter()
            .filter_map(describe_missing)
            .collect())
    }
}

/// The more exact first.
fn targets_of(network: &Object) -> Vec<Target> {
    let distributed = (network.this.kind == DISTRIBUTED).then_some("distributedPortGroup");
    distributed
        .into_iter()
        .chain(["portGroup"])
        .map(|key| [(key.into(), network.name())].into())
        .collect()
}

#[async_trait]
impl Survey for VSphere {
    async fn offer(&self) -> Result<Offer> {
        let features = vec![feature::SECURE_BOOT, feature::HOT_ADD_CPU, feature::HOT_ADD_MEMORY];
        let warnings = best_effort(self.lacking_privileges().await)?.unwrap_or_default();
        let mut offer = Offer { features, warnings, ..Offer::default() };
        for site in HostCluster::used(&self.vcenter.inventory(), None) {
            for datastore in site.datastores(&DatastoreChoice::default(), &Default::default())? {
                offer.add_storage("datastore", &datastore.facts.name, datastore.facts.free_bytes);
            }
            for network in site
                .reached("network")
                .into_iter()
                .filter(|network| !network.name().contains("DVUplinks"))
            {
                offer.networks.extend(
                    targets_of(network).into_iter().take(1).map(|target| (network.name(), target)),
                );
            }
        }
        offer.networks.sort_by_key(|(name, _)| (name != "VM Network", name.clone()));
        for (path, (this, name)) in self.unmarked(true) {
            let paths = ["config.bootOptions", "config.firmware", "config.guestId"];
            let Some(template) = best_effort(self.vcenter.soap.read(&this, &paths).await)? else {
                continue;
            };
            offer.templates.push(Template {
                name,
                kind: SourceKind::Template,
                reference: path,
                os_family: template
                    .text("config.guestId")
                    .starts_with("win")
                    .then_some(OsFamily::Windows),
                firmware: Some(hardware::firmware(&template)),
            });
        }
        Ok(offer)
    }

    async fn unmarked_vms(
        &self,
        provider: &Provider,
        is_wanted: NameFilter<'_>,
    ) -> Result<Vec<FoundVm>> {
        let vcenter = &self.vcenter;
        let mut found = Vec::new();
        for (this, name) in self.unmarked(false).values().filter(|(_, name)| is_wanted(name)) {
            let vm = match unless_gone(observe::read(vcenter, this).await) {
                Ok(Some(vm)) => vm,
                Ok(None) => continue,
                // If vCenter still answers, the fault is this VM's, as when it is orphaned.
                Err(error) => {
                    vcenter
                        .soap
                        .read(this, &["name"])
                        .await
                        .during(format!("read the VM {name}"))?;
                    let inventory = vcenter.inventory();
                    found.extend(inventory.vms.get(this).map(|vm| FoundVm {
                        state: RunState::Stalled(error.message),
                        ..describe(&inventory, provider, &vm.object)
                    }));
                    continue;
                }
            };
            let other_tags = Tags::all_on(&vcenter.soap, this).await?;
            let tags = match other_tags.is_empty() {
                true => Vec::new(),
                false => vcenter.tags.on(&vcenter.soap, this).await?,
            };
            found.push(FoundVm {
                tags,
                other_tags,
                ..describe(&vcenter.inventory(), provider, &vm)
            });
        }
        Ok(found)
    }
}

/// Those that adoption manages, and then the others. A VM with none of the first kind shows no
/// disk, since a class would otherwise ask for one that the VM does not seem to have.
fn disks_of(vm: &Object) -> Vec<FoundDisk> {
    let (own, others): (Vec<_>, Vec<_>) =
        adopt::disks_without_volumes(vm).into_iter().partition(Disk::is_adoptable);
    let managed = own.iter().map(|disk| FoundDisk {
        bytes: disk.bytes(),
        storage: [("datastore".into(), disk.datastore().into())].into(),
        bus: String::new(),
    });
    let unmanaged = others.iter().filter(|_| !own.is_empty()).map(|disk| {
        let kind = match (disk.device.at("backing.lunUuid"), disk.device.at("vDiskId")) {
            (Some(_), _) => "raw device",
            (None, Some(_)) => "First Class Disk",
            (None, None) => "multi-writer",
        };
        FoundDisk::not_managed(format!("{} ({kind})", disk.base_file()), String::new())
    });
    managed.chain(unmanaged).collect()
}

fn describe(inventory: &Inventory, provider: &Provider, vm: &Object) -> FoundVm {
    let compute = inventory.compute_of(vm);
    let [datacenter, cluster] =
        [compute.and_then(|compute| inventory.datacenter_of(compute)), compute]
            .map(|it| it.map(Object::name).unwrap_or_default());
    let nics = Devices::of(vm).nics().map(|nic| FoundNic {
        networks: network_of(inventory, nic).map(targets_of).unwrap_or_default(),
        model: hardware::model_of(nic),
        mtu: None,
    });
    FoundVm {
        id: vm.text("config.instanceUuid").into(),
        name: vm.name(),
        failure_domain: failure_domain_name(provider, &datacenter, &cluster),
        state: observe::run_state(vm),
        cpus: vm.number("config.hardware.numCPU"),
        sockets: None,
        memory_mib: vm.number("config.hardware.memoryMB"),
        firmware: hardware::firmware(vm),
        tpm: Devices::of(vm).has(TPM),
        tags: Vec::new(),
        other_tags: Vec::new(),
        disks: disks_of(vm),
        nics: nics.collect(),
    }
}

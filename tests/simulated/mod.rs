//! The generic cases in the simulator, which needs no lab. That they pass both here and in the lab
//! is what shows that the simulator behaves as Kubernetes and a hypervisor do.

mod backups;
mod clones;
mod cluster;
mod cold_migrations;
mod core_only;
mod deletion;
mod failover;
mod fencing;
mod hooks;
mod late_watches;
mod migrations;
mod rebalancing;
mod schedules;
mod sets;
mod tenants;

use anyhow::{Context, Result, ensure};
use banlieue_api::common::PowerState;
use banlieue_lab::proxy::{Counts, Loss};
use banlieue_lab::wait_timeout;
use banlieue_sim::Site;
use banlieue_sim::hypervisor::Domain;
use serde_json::{Value, json};

use self::cluster::{SimulatedCluster, World};
use crate::conformance::{Hypervisor, SeenHardware, SeenVm};
use crate::environment::Link;
use crate::rig::Rig;

backend_suite!(Simulated);
neutral_suite!(Simulated);
placement_suite!(Simulated);
controller_suite!(Simulated);
sharing_suite!(Simulated);
neutral_sharing_suite!(Simulated);
cases!(Simulated, cfg(test), sharing::ledger {
    tenants_cannot_overfill_a_host_and_room_that_one_frees_goes_to_another
    two_providers_of_one_host_are_reported_and_cannot_overfill_it
});
cases!(
    Simulated,
    cfg(test),
    sharing::handover { a_backup_from_before_a_handover_finds_the_shared_provider }
);

#[derive(Clone)]
pub struct Simulated {
    site: Site,
    namespace: String,
    world: World,
}

impl Simulated {
    fn with_nodes(namespace: &str, nodes: &[&str]) -> Result<Self> {
        let world = World::current()?;
        Ok(Self { site: world.add_site(nodes), namespace: namespace.into(), world })
    }

    fn domain(&self, vm: &SeenVm) -> Result<Domain> {
        self.site.state().vms.remove(&vm.id).context("no such VM")
    }

    fn edit(&self, vm: &SeenVm, edit: impl FnOnce(&mut Domain)) -> Result<()> {
        self.site
            .administer("edit", |site| site.vms.get_mut(&vm.id).map(edit))
            .context("no such VM")
    }

    fn with_id(&self, id: &str) -> Result<SeenVm> {
        self.vms()?.into_iter().find(|vm| vm.id == id).context("no such VM")
    }

    fn run_until(&self, holds: impl FnMut() -> bool) -> Result<()> {
        let has_happened = self.world.simulation().run_until(wait_timeout(), holds);
        ensure!(has_happened, "the provider never made the expected call");
        Ok(())
    }
}

impl Hypervisor for Simulated {
    type Cluster = SimulatedCluster;
    type Link = Self;

    const BACKEND: &str = "sim";
    const MACHINE: &str = "simmachines";
    const FEWEST_CHANGES: (usize, usize) = (4, 3);

    fn prepare(namespace: &str) -> Result<Self> {
        Self::with_nodes(namespace, &["a"])
    }

    fn provider_spec(&self) -> Value {
        self.site.provider_spec()
    }

    fn image_source(&self) -> Value {
        Site::image_source()
    }

    fn proxy(&self) -> &Self {
        self
    }

    fn starts(rig: &Rig<Self>) -> usize {
        rig.hypervisor.site.state().starts
    }

    fn vms(&self) -> Result<Vec<SeenVm>> {
        let describe = |(id, vm): (String, Domain)| {
            let power = match vm.power {
                PowerState::PoweredOn => "PoweredOn",
                PowerState::PoweredOff => "PoweredOff",
                PowerState::Suspended => "Suspended",
            };
            SeenVm { name: vm.name, id, power }
        };
        let mut vms = Vec::from_iter(self.site.state().vms.into_iter().map(describe));
        vms.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(vms)
    }

    fn files(&self) -> Result<Vec<String>> {
        let disks = self.site.state().disks;
        Ok(disks.iter().map(|(file, disk)| format!("/{file} {}", disk.serial)).collect())
    }

    fn snapshots(&self, vm: &SeenVm) -> Result<Vec<String>> {
        Ok(self.domain(vm)?.snapshots.into_keys().collect())
    }

    fn current_snapshot(&self, vm: &SeenVm) -> Result<String> {
        self.domain(vm)?.current_snapshot.context("no snapshot")
    }

    fn remove_snapshot(&self, vm: &SeenVm, name: &str) -> Result<()> {
        self.edit(vm, |domain| drop(domain.snapshots.remove(name)))
    }

    fn hardware(&self, vm: &SeenVm) -> Result<SeenHardware> {
        let Domain { hardware, drives, .. } = self.domain(vm)?;
        let disks = self.site.state().disks;
        let nics = hardware.nics.iter();
        let mut tags = Vec::from_iter(hardware.tags.iter().map(|tag| tag.to_lowercase()));
        tags.sort();
        Ok(SeenHardware {
            cpus: hardware.cpus.into(),
            memory_mib: hardware.memory_mib,
            disks_gib: drives.iter().map(|drive| disks[&drive.file].gib.into()).collect(),
            nics: nics.map(|nic| (nic.mac_address.clone(), format!("{:?}", nic.network))).collect(),
            tags,
        })
    }

    fn second_network(&self) -> Result<Value> {
        Ok(json!({"network": "dmz"}))
    }

    fn set_memory(&self, vm: &SeenVm, mib: u64) -> Result<()> {
        self.edit(vm, |domain| domain.hardware.memory_mib = mib)
    }

    fn cut_power(&self, vm: &SeenVm) -> Result<()> {
        self.edit(vm, |domain| domain.stop(false))
    }

    fn await_running(&self, vm: &SeenVm) -> Result<()> {
        self.run_until(|| self.domain(vm).is_ok_and(|it| it.power == PowerState::PoweredOn))
    }

    fn rename(&self, vm: &SeenVm) -> Result<()> {
        self.edit(vm, |domain| domain.name += "-renamed")
    }

    fn unregister(&self, vm: &SeenVm) -> Result<()> {
        let removed = self.site.administer("unregister", |site| site.vms.remove(&vm.id));
        removed.map(drop).context("no such VM")
    }

    fn clone_vm(&self, vm: &SeenVm) -> Result<SeenVm> {
        self.with_id(&self.site.clone_vm(&vm.id).context("no such VM")?)
    }

    fn create_foreign_vm(&self, vm_name: &str) -> Result<SeenVm> {
        self.with_id(&self.site.add_foreign_vm(&format!("{}_{vm_name}", self.namespace)))
    }
}

impl Link for Simulated {
    fn counts(&self) -> Counts {
        let counts = self.site.counts();
        Counts { changes: counts.changes, polls: counts.looks, ..Counts::default() }
    }

    fn cut_after(&self, spared: usize, loss: Loss) {
        let loss = match loss {
            Loss::Request => banlieue_sim::Loss::Request,
            Loss::Reply => banlieue_sim::Loss::Reply,
        };
        self.site.set_trap(spared, loss);
    }

    fn cut(&self) {
        self.site.cut();
    }

    fn reconnect(&self) {
        self.site.mend();
    }

    fn await_cut(&self) -> Result<()> {
        self.run_until(|| self.site.is_cut())
    }

    fn await_polls(&self, more: usize) -> Result<()> {
        let goal = self.site.counts().looks + more;
        self.run_until(|| self.site.counts().looks >= goal)
    }
}

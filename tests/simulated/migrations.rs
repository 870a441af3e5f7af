//! Migrations in the simulator, in both of the forms that real backends have.

use crate::conformance::recovery::TwoHosts;
use anyhow::Result;
use banlieue_sim::Process;
use serde_json::json;

use super::Simulated;
use super::cluster::SimulatedCluster;
use crate::conformance::migrations::TwoDomains;
use crate::conformance::{Hypervisor, SeenVm};
use crate::environment::TestCluster;
use crate::rig::{PROVIDER, Rig, merged};

mod between_nodes {
    migration_suite!(super::Nodes);
    neutral_migration_suite!(super::Nodes);
}

mod between_providers {
    migration_suite!(super::Providers);
    neutral_migration_suite!(super::Providers);
    two_hosts_suite!(super::Providers);
}

/// Two nodes of one Provider that share their storage, as on Proxmox.
struct Nodes(Rig<Simulated>);

impl TwoDomains for Nodes {
    type Hypervisor = Simulated;
    const SHARES_STORAGE: bool = true;

    fn prepare_in(cluster: SimulatedCluster, name: &str) -> Result<Self> {
        Rig::on(cluster, Simulated::with_nodes(name, &["a", "b"])?, name)?.with_provider().map(Self)
    }

    fn rig(&self) -> &Rig<Simulated> {
        &self.0
    }

    fn domains(&self) -> [(&str, &str); 2] {
        [(PROVIDER, "host-a"), (PROVIDER, "host-b")]
    }

    fn vms_by_domain(&self) -> Result<[Vec<&'static str>; 2]> {
        let mut vms_by_domain = [Vec::new(), Vec::new()];
        for vm in self.0.hypervisor.vms()? {
            vms_by_domain[usize::from(self.0.hypervisor.domain(&vm)?.node == "b")].push(vm.power);
        }
        Ok(vms_by_domain)
    }

    fn files(&self) -> Result<usize> {
        Ok(self.0.hypervisor.files()?.len())
    }
}

/// Two hosts with a Provider each, as on libvirt.
struct Providers {
    rig: Rig<Simulated>,
    second: Simulated,
    _second_process: Process,
}

impl TwoDomains for Providers {
    type Hypervisor = Simulated;

    fn prepare_in(cluster: SimulatedCluster, name: &str) -> Result<Self> {
        let rig = Rig::on(cluster, Simulated::prepare(name)?, name)?.with_provider()?;
        let second = Simulated::prepare(name)?;
        let provider = rig.provider(second.provider_spec());
        rig.kubectl.apply(&merged(provider, json!({"metadata": {"name": "second"}})))?;
        let process = rig.installation.start_provider(name, "second")?;
        rig.kubectl.await_condition("provider/second", "Ready", "True")?;
        Ok(Self { rig, second, _second_process: process })
    }

    fn rig(&self) -> &Rig<Simulated> {
        &self.rig
    }

    fn domains(&self) -> [(&str, &str); 2] {
        [(PROVIDER, "host-a"), ("second", "second-a")]
    }

    fn vms_by_domain(&self) -> Result<[Vec<&'static str>; 2]> {
        let on = |host: &Simulated| anyhow::Ok(host.vms()?.iter().map(|vm| vm.power).collect());
        Ok([on(&self.rig.hypervisor)?, on(&self.second)?])
    }

    fn files(&self) -> Result<usize> {
        Ok(self.rig.hypervisor.files()?.len() + self.second.files()?.len())
    }
}

impl TwoHosts for Providers {
    fn migrate_by_hand(&self, vm: &SeenVm) -> Result<()> {
        self.rig.hypervisor.site.migrate(&vm.id, &self.second.site, "a");
        Ok(())
    }
}

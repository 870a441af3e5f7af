//! A site as its administrator sees it.

use banlieue_api::common::PowerState;
use banlieue_provider::BackendEvent;
use serde_json::{Value, json};

use super::state::relocate;
use super::{Counts, Domain, Drive, Link, SiteState};
use crate::{Loss, Simulation};

#[derive(Clone)]
pub struct Site {
    pub simulation: Simulation,
    pub name: String,
}

impl Simulation {
    /// Each node is a failure domain, called `PROVIDER-NODE`.
    pub fn add_site(&self, name: &str, nodes: &[&str]) -> Site {
        let nodes = nodes.iter().map(|node| node.to_string()).collect();
        self.with(|world| {
            world.sites.insert(name.into(), SiteState { nodes, ..SiteState::default() });
            world.links.insert(name.into(), Link::default());
        });
        Site { simulation: self.clone(), name: name.into() }
    }
}

impl Site {
    /// With the storage class `standard` and the network class `lan`.
    pub fn provider_spec(&self) -> Value {
        let capabilities = json!({
            "storageClasses": [{"name": "standard", "target": {"pool": "pool"}}],
            "networkClasses": [{"name": "lan", "target": {"network": "lan"}}],
        });
        json!({"connection": {"endpoint": format!("https://{}", self.name)}, "capabilities": capabilities})
    }

    pub fn image_source() -> Value {
        json!({"kind": "Template", "ref": "tiny"})
    }

    pub fn state(&self) -> SiteState {
        self.simulation.with(|world| world.sites.get(&self.name).cloned().unwrap_or_default())
    }

    /// Changes anything by hand. Providers hear of the VMs that have changed.
    pub fn administer<T>(&self, what: &str, work: impl FnOnce(&mut SiteState) -> T) -> T {
        let work = |sites: &mut super::Sites| work(sites.entry(self.name.clone()).or_default());
        self.simulation.with(|world| world.change(None, what, work))
    }

    /// Makes a VM with one disk and no mark, and gives its UUID.
    pub fn add_foreign_vm(&self, name: &str) -> String {
        let uuid = self.simulation.with(|_| banlieue_api::env::random().to_string());
        self.administer("add foreign VM", |site| {
            let drive =
                Drive { name: "os".into(), is_volume: false, file: format!("foreign-{uuid}") };
            site.make_disk(&drive.file, 1);
            let node = site.nodes.first().cloned().unwrap_or_default();
            let mut vm =
                Domain { name: name.into(), node, drives: vec![drive], ..Domain::default() };
            (vm.hardware.cpus, vm.hardware.memory_mib) = (1, 256);
            site.vms.insert(uuid.clone(), vm);
        });
        uuid
    }

    /// Copies a VM with its mark, but not its disks, and gives the copy's UUID.
    pub fn clone_vm(&self, uuid: &str) -> Option<String> {
        let copy = self.simulation.with(|_| banlieue_api::env::random().to_string());
        self.administer("clone", |site| {
            let Domain { node, mark, hardware, .. } = site.vms.get(uuid)?.clone();
            let name = format!("clone-{}", &copy[..4]);
            let vm = Domain {
                name,
                node,
                mark,
                hardware,
                power: PowerState::PoweredOff,
                ..Domain::default()
            };
            site.vms.insert(copy.clone(), vm);
            Some(copy)
        })
    }

    pub fn take_snapshot(&self, uuid: &str, name: &str) -> bool {
        self.administer("snapshot by hand", |site| site.take_snapshot(uuid, name).is_ok())
    }

    pub fn migrate(&self, uuid: &str, target: &Self, node: &str) {
        let work =
            |sites: &mut super::Sites| relocate(sites, uuid, [&self.name, &target.name], node);
        self.simulation.with(|world| world.change(None, "migrate by hand", work));
    }

    /// For a site that has no disks yet.
    pub fn join_pool(&self, name: &str) {
        let pool = super::failover::SharedPool { name: name.into(), ..Default::default() };
        self.simulation
            .with(|world| world.sites.get_mut(&self.name).map(|site| site.pool = Some(pool)));
    }

    /// [`Site::mend`] powers it on again.
    pub fn power_off(&self) {
        self.cut();
        self.administer("power off", |site| {
            site.vms.values_mut().for_each(|vm| (vm.stop(false), vm.migration = None).1)
        });
    }

    pub fn cut(&self) {
        self.with_link(|link| {
            link.tell(|| BackendEvent::Infrastructure);
            link.is_cut = true;
        });
    }

    pub fn mend(&self) {
        self.with_link(|link| {
            if std::mem::take(&mut link.is_cut) {
                link.tell(|| BackendEvent::Connected);
            }
        });
    }

    /// Lets `spared` changes through, loses the next, and cuts the link.
    pub fn set_trap(&self, spared: usize, loss: Loss) {
        self.with_link(|link| link.trap = Some((spared, loss)));
    }

    pub fn is_cut(&self) -> bool {
        self.with_link(|link| link.is_cut)
    }

    pub fn counts(&self) -> Counts {
        self.with_link(|link| link.counts)
    }

    fn with_link<T>(&self, work: impl FnOnce(&mut Link) -> T) -> T {
        self.simulation.with(|world| work(world.links.entry(self.name.clone()).or_default()))
    }
}

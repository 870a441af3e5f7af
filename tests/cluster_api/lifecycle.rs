//! A cluster's life on each backend.

use anyhow::{Context, Result};
use banlieue_lab::kubectl::{has_condition, text};
use banlieue_lab::process::Daemon;
use serde_json::{Value, json};

use super::ClusterBackend;
use super::core::{Core, THE_CLUSTER, core_machine};
use crate::conformance::SeenVm;
use crate::environment::shared_installation;
use crate::rig::{PROVIDER, Rig, merged};

/// Three failure domains under several Providers.
struct Fleet<H: ClusterBackend> {
    rig: Rig<H>,
    sites: Vec<(&'static str, H)>,
    _processes: Vec<Daemon>,
}

impl<H: ClusterBackend> Fleet<H> {
    fn new() -> Result<Self> {
        let name = format!("{}-cluster", H::SETTING);
        let sites = H::sites(&name)?;
        sites.iter().try_for_each(|(backend, _)| backend.skip_boots())?;
        let rig = Rig::on(shared_installation()?, sites[0].0.clone(), &name)?;
        rig.kubectl.apply(&rig.image(json!({})))?;
        let mut named = Vec::new();
        let mut processes = Vec::new();
        for (provider, (backend, spec)) in [PROVIDER, "second", "third"].into_iter().zip(sites) {
            rig.kubectl
                .apply(&merged(rig.provider(spec), json!({"metadata": {"name": provider}})))?;
            processes.push(rig.installation.provider(&name, provider, "--no-leader-elect")?);
            rig.kubectl.await_condition(&format!("provider/{provider}"), "Ready", "True")?;
            named.push((provider, backend));
        }
        // Or the first workers would have fewer domains to spread over.
        rig.kubectl.await_that(&format!("vmi/{name}"), |image| {
            let rows = image["status"]["perProvider"].as_array().into_iter().flatten();
            rows.filter(|row| row["ready"] == true).count() == named.len()
        })?;
        Ok(Self { rig, sites: named, _processes: processes })
    }

    /// The failure domain of every running VM, in order.
    fn domains_in_use(&self) -> Result<Vec<String>> {
        let mut domains = Vec::new();
        for (provider, backend) in &self.sites {
            for (domain, vm) in backend.vms_by_domain(&self.rig.name, provider)? {
                assert_eq!(vm.power, "PoweredOn");
                domains.push(domain);
            }
        }
        domains.sort();
        Ok(domains)
    }

    /// The machine's VM and failure domain, after holding what it reports against the backend.
    fn locate(&self, machine: &Value) -> Result<(&H, SeenVm, String)> {
        let spec = &machine["spec"];
        let name = text(&machine["metadata"]["name"]);
        let (provider, backend) = self
            .sites
            .iter()
            .find(|site| spec["providerRef"]["name"] == site.0)
            .context("no such Provider")?;
        let is_its = |vm: &SeenVm| vm.name.split(['.', '_']).any(|part| part == name);
        let (domain, vm) = backend
            .vms_by_domain(&self.rig.name, provider)?
            .into_iter()
            .find(|found| is_its(&found.1))
            .context("no such VM")?;
        assert_eq!(spec["providerID"], backend.provider_id(provider, &vm)?);
        assert_eq!(machine["status"]["failureDomain"], domain);
        assert!(
            has_condition(machine, "Paused", "NotPaused")
                && has_condition(machine, "BootstrapDataReady", "True"),
            "{machine:#}"
        );
        Ok((backend, vm, domain))
    }
}

pub fn a_cluster_is_built_scaled_rolled_and_deleted<H: ClusterBackend>() -> Result<()> {
    let fleet = Fleet::<H>::new()?;
    let rig = &fleet.rig;
    let core = Core::new(&fleet.rig)?.with_cluster()?;
    let offered = core.finish_cluster()?["failureDomains"].take();
    let for_control_plane =
        offered.as_array().into_iter().flatten().filter(|domain| domain["controlPlane"] == true);
    let domains: Vec<_> = for_control_plane.map(|domain| text(&domain["name"])).collect();
    assert_eq!(domains.len(), 3, "{offered:#}");
    let default_place = json!({"providerRef": {"name": PROVIDER}, "failureDomain": domains[0]});
    core.kubectl.apply(&json!([
        rig.template("control", default_place.clone()),
        rig.template("control-2", merged(default_place, json!({"memoryMiB": 320}))),
        rig.template("worker", H::own_names()),
    ]))?;

    let control_plane = json!({"cluster.x-k8s.io/control-plane": ""});
    for (number, domain) in domains.iter().enumerate() {
        core.add_machine(&format!("cp-{number}"), "control", control_plane.clone(), Some(domain))?;
    }
    for (number, domain) in domains.iter().enumerate() {
        assert_eq!(&fleet.locate(&core.await_machine(&format!("cp-{number}"))?)?.2, domain);
    }
    assert_eq!(fleet.domains_in_use()?, domains);

    let workers = ["worker-a", "worker-b", "worker-c"];
    for name in workers {
        core.add_machine(
            name,
            "worker",
            json!({"cluster.x-k8s.io/deployment-name": "workers"}),
            None,
        )?;
    }
    for name in workers {
        fleet.locate(&core.await_machine(name)?)?;
    }
    let two_in_each: Vec<_> =
        domains.iter().flat_map(|domain| [domain.clone(), domain.clone()]).collect();
    assert_eq!(fleet.domains_in_use()?, two_in_each);

    for (number, domain) in domains.iter().enumerate() {
        let name = format!("rolled-{number}");
        core.add_machine(&name, "control-2", control_plane.clone(), Some(domain))?;
        let (backend, vm, _) = fleet.locate(&core.await_machine(&name)?)?;
        assert_eq!(backend.hardware(&vm)?.memory_mib, 320);
        core.remove_machine(&format!("cp-{number}"))?;
    }
    assert_eq!(fleet.domains_in_use()?, two_in_each);

    let ids = || core.kubectl.run(&format!("get {} -o jsonpath={{..providerID}}", H::MACHINE));
    let (ids_before, drained) = (ids()?, &domains[0]);
    rig.banlieue(&format!("drain {drained} --wait"), 0)?;
    let in_use = fleet.domains_in_use()?;
    assert!(in_use.len() == 6 && !in_use.contains(drained), "{in_use:?}");
    rig.kubectl.await_that(&rig.machine("rolled-0"), |machine| {
        machine["status"]["failureDomain"] != *drained && has_condition(machine, "Ready", "True")
    })?;
    assert_eq!(ids()?, ids_before);

    for name in workers.into_iter().chain(["rolled-0", "rolled-1", "rolled-2"]) {
        core.remove_machine(name)?;
    }
    core.kubectl.delete(&format!("{} {THE_CLUSTER}", core.infra_cluster()))?;
    assert_eq!(fleet.domains_in_use()?, [""; 0]);
    for (_, backend) in &fleet.sites {
        assert_eq!(backend.files()?, [""; 0]);
    }
    Ok(())
}

pub fn a_machine_goes_when_its_owners_have_gone<H: ClusterBackend>() -> Result<()> {
    let rig = Rig::<H>::new("bereft")?;
    let core = Core::new(&rig)?.with_cluster()?;
    core.kubectl.apply(&rig.template("worker", json!({"desiredPowerState": "PoweredOff"})))?;
    let names = ["a", "b", "c"];
    names.iter().try_for_each(|name| core.add_machine(name, "worker", json!({}), None))?;
    names.iter().try_for_each(|name| core.await_machine(name).map(drop))?;

    core.kubectl.delete("secret/a")?;
    core.kubectl.run(&format!("delete {} --wait=false", rig.machine("a")))?;
    core.await_reason("a", "Deleting")?;
    rig.hypervisor.proxy().await_polls(2)?;
    assert_eq!(rig.hypervisor.vms()?.len(), 3, "its Machine has not been deleted");
    core.kubectl.delete(&core_machine("a"))?;
    core.kubectl.await_gone(&rig.machine("a"))?;
    assert_eq!(rig.hypervisor.vms()?.len(), 2);

    // The garbage collector may or may not be there first.
    core.kubectl.delete(&core_machine("b"))?;
    core.kubectl.delete(&format!("{} --ignore-not-found", rig.machine("b")))?;
    assert_eq!(rig.hypervisor.vms()?.len(), 1);

    // A Cluster that goes while it is paused must not hold its machines for ever.
    core.set_paused(true)?;
    core.kubectl.await_condition(&rig.machine("c"), "Paused", "True")?;
    core.kubectl.delete(&format!(
        "{} {THE_CLUSTER} {} secret/c",
        core.infra_cluster(),
        core_machine("c")
    ))?;
    core.kubectl.delete(&format!("{} --ignore-not-found", rig.machine("c")))?;
    rig.assert_nothing_left()
}

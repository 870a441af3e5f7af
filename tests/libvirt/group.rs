//! Three real hosts on one directory, with a Provider each that connects over the lab's network.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use banlieue_lab::guest::Guest;
use banlieue_lab::host::Host;
use banlieue_lab::kubectl::{has_condition, text};
use banlieue_lab::process::{Daemon, poll};
use serde_json::{Value, json};

use super::Libvirt;
use crate::conformance::Hypervisor;
use crate::environment::shared_installation;
use crate::rig::{PROVIDER, Rig, merged};

pub const NAMES: [&str; 3] = [PROVIDER, "second", "third"];

pub struct Group {
    pub rig: Rig<Libvirt>,
    pub hosts: Vec<Libvirt>,
    _processes: Vec<Daemon>,
}

impl Group {
    pub fn start(name: &str) -> Result<Self> {
        let name = format!("libvirt-{name}");
        let first = Libvirt::prepare_alone(&name)?;
        let rig = Rig::on(shared_installation()?, first.clone(), &name)?;
        rig.kubectl.apply(&json!([rig.class(json!({})), rig.image(json!({}))]))?;
        let (mut hosts, folder) = (vec![first.clone()], first.folder(&name)?);
        for _ in 1..NAMES.len() {
            let host = Arc::new(Host::start()?);
            host.virsh.run(&format!("pool-define-as {name} dir --target {}", folder.display()))?;
            for step in ["pool-autostart", "pool-start"] {
                host.virsh.run(&format!("{step} {name}"))?;
            }
            hosts.push(Libvirt { host, ..first.clone() });
        }
        for (provider, libvirt) in NAMES.iter().zip(&hosts) {
            let endpoint = format!("qemu+tcp://{}/system", libvirt.host.address());
            let spec =
                merged(libvirt.spec_in_group(), json!({"connection": {"endpoint": endpoint}}));
            rig.kubectl
                .apply(&merged(rig.provider(spec), json!({"metadata": {"name": provider}})))?;
        }
        let start = |provider| rig.installation.provider(&name, provider, "--no-leader-elect");
        let processes = NAMES.into_iter().map(start).collect::<Result<_>>()?;
        let group = Self { rig, hosts, _processes: processes };
        group.await_sharing().map(|()| group)
    }

    /// A provider looks again every 30 s, or when its Provider changes.
    fn await_sharing(&self) -> Result<()> {
        let kubectl = &self.rig.kubectl;
        for name in NAMES {
            kubectl.await_condition(&format!("provider/{name}"), "Ready", "True")?;
        }
        for (index, name) in NAMES.iter().enumerate() {
            self.configure(index, json!({"maxMoves": 3}))?;
            kubectl.await_that(&format!("provider/{name}"), |it| {
                let shared = &it["status"]["failureDomains"][0]["attributes"]["sharedStorage"][0];
                shared["providers"].as_array().is_some_and(|others| others.len() == 2)
            })?;
        }
        Ok(())
    }

    pub fn configure(&self, index: usize, spec: Value) -> Result<()> {
        self.rig.kubectl.patch(&format!("provider/{}", NAMES[index]), &json!({"spec": spec}))
    }

    pub fn set_maintenance(&self, index: usize, mode: Option<&str>) -> Result<()> {
        let entries = mode.map(|mode| json!([{"failureDomain": NAMES[index], "mode": mode}]));
        self.configure(index, json!({"maintenance": entries}))
    }

    /// The VM is free to leave afterwards.
    pub fn create_on(&self, index: usize, name: &str, spec: Value) -> Result<()> {
        let there = json!({"placement": {"failureDomainSelector": {"matchLabels": {"name": NAMES[index]}}}});
        self.rig.kubectl.apply(&self.rig.vm(name, merged(spec, there)))?;
        self.await_on(name, |it| it == index)?;
        self.rig.kubectl.patch(&format!("vm/{name}"), &json!({"spec": {"placement": null}}))
    }

    /// Waits until the VM is Ready on such a host, and gives that.
    pub fn await_on(&self, vm: &str, is_wanted: impl Fn(usize) -> bool) -> Result<usize> {
        let host = |vm: &Value| {
            NAMES.iter().position(|it| vm["status"]["scheduled"]["providerName"] == *it)
        };
        let found = self.rig.kubectl.await_that(&format!("vm/{vm}"), |vm| {
            host(vm).is_some_and(&is_wanted) && has_condition(vm, "Ready", "True")
        })?;
        host(&found).context("not placed")
    }

    pub fn await_protected(&self, vm: &str) -> Result<()> {
        self.rig.kubectl.await_condition(&format!("vm/{vm}"), "HighlyAvailable", "True").map(drop)
    }

    pub fn domain(&self, vm: &str) -> String {
        format!("{}_{vm}", self.rig.name)
    }

    pub fn guest(&self, index: usize, vm: &str) -> Guest {
        Guest { virsh: self.hosts[index].host.virsh.clone(), domain: self.domain(vm) }
    }

    pub fn await_no_domain(&self, index: usize) -> Result<()> {
        poll(|| {
            let domains = self.hosts[index].host.virsh.domains()?;
            ensure!(domains.is_empty(), "{domains:?}");
            Ok(())
        })
    }

    pub fn await_fencing(&self, index: usize, state: &str, words: &str) -> Result<()> {
        let has_it = |it: &Value| {
            let report = &it["status"]["fencing"][0];
            report["state"] == state && text(&report["message"]).contains(words)
        };
        self.rig.kubectl.await_that(&format!("provider/{}", NAMES[index]), has_it).map(drop)
    }
}

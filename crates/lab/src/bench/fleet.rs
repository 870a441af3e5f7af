//! One Provider, and many VMs on it.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use banlieue_lab::kubectl::{Kubectl, has_condition, text};
use banlieue_lab::process::Daemon;
use banlieue_lab::roles::Installation;
use serde_json::{Value, json};

pub struct Fleet {
    provider: Option<Daemon>,
    installation: Installation,
}

pub fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "banlieue.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

impl Fleet {
    /// `targets` are those of the one storage class and the one network class.
    pub fn start(
        binary: PathBuf,
        mut provider: Value,
        login: Value,
        targets: [Value; 2],
        template: &str,
    ) -> Result<Self> {
        let [storage, network] =
            targets.map(|target| json!([{"name": "standard", "target": target}]));
        // The simulated hosts are far smaller than what is put on them.
        provider["scheduling"] = json!({"cpuOvercommitRatio": 64, "memoryOvercommitPercent": 1000, "storageOvercommitRatio": 64});
        provider["capabilities"] = json!({"storageClasses": storage, "networkClasses": network});
        let source = json!({"providerClass": provider["providerClassRef"]["name"], "kind": "Template", "ref": template});
        let disk = json!({"name": "os", "sizeGiB": 20, "storageClass": "standard"});
        let mut fleet = Self { provider: None, installation: Installation::start(binary)? };
        fleet.kubectl().apply(&json!([
            {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "login"}, "stringData": login},
            object("Provider", "bench", provider),
            object("VMImage", "bench", json!({
                "osFamily": "linux", "osDistribution": "any", "osVersion": "1", "architecture": "amd64", "sources": [source],
            })),
            object("VMClass", "bench", json!({
                "hardware": {"cpus": 1, "memoryMiB": 256, "disks": [disk]},
                "network": {"interfaces": [{"name": "lan", "networkClass": "standard", "ipam": {}}]},
            })),
        ]))?;
        fleet.restart_provider()?;
        fleet.kubectl().await_condition("vmi/bench", "Ready", "True")?;
        fleet.kubectl().await_condition("provider/bench", "Ready", "True")?;
        Ok(fleet)
    }

    pub fn kubectl(&self) -> &Kubectl {
        &self.installation.cluster.kubectl
    }

    pub fn restart_provider(&mut self) -> Result<()> {
        self.provider = None;
        self.provider =
            Some(self.installation.provider("default", "bench", "--no-leader-elect")?);
        Ok(())
    }

    /// The time from `kubectl create` until all are Ready.
    pub fn create(&self, count: usize) -> Result<Duration> {
        let spec = json!({"classRef": {"name": "bench"}, "imageRef": {"name": "bench"}});
        let vms =
            (0..count).map(|number| object("VirtualMachine", &format!("vm{number}"), spec.clone()));
        let started = Instant::now();
        self.kubectl().send("create", &vms.collect())?;
        self.await_all(count, "Ready")?;
        Ok(started.elapsed())
    }

    pub fn await_all(&self, count: usize, condition: &str) -> Result<()> {
        let watch = self.kubectl().watch("vm")?;
        let mut done = HashSet::new();
        while done.len() < count {
            done.insert(text(
                &watch.until(|vm| has_condition(vm, condition, "True"))?["metadata"]["name"],
            ));
        }
        Ok(())
    }
}

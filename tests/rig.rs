//! One test's share of the lab: a namespace, a Provider with its process, a class and an image.

use std::collections::BTreeSet;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use banlieue_lab::kubectl::{Kubectl, condition, text};
use serde_json::{Value, json};

use crate::conformance::{Hypervisor, SeenVm};
use crate::environment::TestCluster;
use crate::facts::reports;

pub const PROVIDER: &str = "host";

pub fn object(kind: &str, name: &str, spec: Value) -> Value {
    let group = match kind {
        _ if ["Libvirt", "Proxmox", "VSphere", "Sim"]
            .iter()
            .any(|backend| kind.starts_with(backend)) =>
        {
            "infrastructure.banlieue.io"
        }
        _ => "banlieue.io",
    };
    json!({"apiVersion": format!("{group}/v1alpha1"), "kind": kind, "metadata": {"name": name}, "spec": spec})
}

pub fn secret(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})
}

pub fn config_map(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data})
}

pub fn class_spec() -> Value {
    json!({
        "firmware": "bios",
        "hardware": {"cpus": 1, "memoryMiB": 256, "disks": [{"name": "os", "sizeGiB": 1, "storageClass": "standard"}]},
        "network": {"interfaces": [{"name": "lan", "networkClass": "lan", "ipam": {}}]},
    })
}

pub fn image_spec(hypervisor: &impl Hypervisor, provider_class: &str) -> Value {
    let source = merged(hypervisor.image_source(), json!({"providerClass": provider_class}));
    json!({"osFamily": "linux", "osDistribution": "tiny", "osVersion": "1", "architecture": "amd64", "sources": [source]})
}

/// `base` with `patch` merged in, as `kubectl patch --type=merge` would.
pub fn merged(base: Value, patch: Value) -> Value {
    let (Value::Object(mut base), Value::Object(fields)) = (base, &patch) else { return patch };
    for (key, value) in fields {
        let old = base.remove(key).unwrap_or_default();
        base.extend((!value.is_null()).then(|| (key.clone(), merged(old, value.clone()))));
    }
    base.into()
}

/// An object as a backup tool would bring it back.
pub fn as_restored(object: Value) -> Value {
    let lost = json!({"uid": null, "resourceVersion": null, "creationTimestamp": null, "generation": null, "ownerReferences": null});
    merged(object, json!({"status": null, "metadata": lost}))
}

pub struct Rig<H: Hypervisor> {
    /// The name of the namespace, and of the cluster-scoped objects.
    pub name: String,
    pub kubectl: Kubectl<<H::Cluster as TestCluster>::Server>,
    pub hypervisor: H,
    pub provider_process: Option<<H::Cluster as TestCluster>::Process>,
    pub installation: H::Cluster,
}

impl<H: Hypervisor> Rig<H> {
    /// A rig that is ready for VMs.
    pub fn new(name: &str) -> Result<Self> {
        Self::bare(name)?.with_provider()
    }

    /// A rig whose guests do not boot. See [`Hypervisor::skip_boots`].
    pub fn without_boots(name: &str) -> Result<Self> {
        let rig = Self::bare(name)?;
        rig.hypervisor.skip_boots()?;
        rig.with_provider()
    }

    /// A rig with only its namespace and its ProviderClass.
    pub fn bare(name: &str) -> Result<Self> {
        static TAKEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        let name = format!("{}-{name}", H::SETTING);
        let is_new = TAKEN.lock().is_ok_and(|mut taken| taken.insert(name.clone()));
        ensure!(is_new, "another test has a rig called {name}");
        Self::on(H::Cluster::shared()?, H::prepare(&name)?, &name)
    }

    pub fn on(installation: H::Cluster, hypervisor: H, name: &str) -> Result<Self> {
        let kubectl = installation.kubectl().within(name);
        // A class of its own keeps the other tests' providers off this one's images.
        let class = json!({"backend": H::BACKEND, "image": {"repository": "localhost/banlieue", "tag": "test"}});
        let namespace =
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
        kubectl.apply(
            &[namespace, object("ProviderClass", name, class)]
                .into_iter()
                .chain(hypervisor.secrets())
                .collect(),
        )?;
        Ok(Self { name: name.into(), kubectl, hypervisor, provider_process: None, installation })
    }

    pub fn with_provider(mut self) -> Result<Self> {
        self.kubectl.apply(&json!([
            self.class(json!({})),
            self.image(json!({})),
            self.provider(json!({}))
        ]))?;
        self.start_provider()?;
        // A test that breaks the connection at once still finds the failure domains published.
        self.kubectl.await_that(&format!("provider/{PROVIDER}"), |provider| {
            condition(provider, "ProviderReachable").is_object()
        })?;
        Ok(self)
    }

    /// Starts the provider, after killing it if it runs.
    pub fn start_provider(&mut self) -> Result<()> {
        self.provider_process = None;
        self.provider_process = Some(self.installation.start_provider(&self.name, PROVIDER)?);
        Ok(())
    }

    pub fn provider(&self, patch: Value) -> Value {
        let spec = merged(
            self.hypervisor.provider_spec(),
            // Tests share small hosts.
            json!({"providerClassRef": {"name": self.name}, "scheduling": {"cpuOvercommitRatio": 64, "memoryReserveMiB": 0}}),
        );
        object("Provider", PROVIDER, merged(spec, patch))
    }

    pub fn class(&self, patch: Value) -> Value {
        object("VMClass", &self.name, merged(class_spec(), patch))
    }

    pub fn image(&self, patch: Value) -> Value {
        object("VMImage", &self.name, merged(image_spec(&self.hypervisor, &self.name), patch))
    }

    pub fn vm(&self, name: &str, patch: Value) -> Value {
        let spec = json!({"classRef": {"name": self.name}, "imageRef": {"name": self.name}});
        object("VirtualMachine", name, merged(spec, patch))
    }

    /// Applies another VMImage with the same source, and gives its name.
    pub fn add_image(&self, suffix: &str) -> Result<String> {
        let name = format!("{}-{suffix}", self.name);
        self.kubectl.apply(&merged(self.image(json!({})), json!({"metadata": {"name": name}})))?;
        Ok(name)
    }

    /// The set `db`: three VMs with a volume each.
    pub fn set(&self, patch: Value) -> Value {
        let spec = json!({
            "replicas": 3,
            "template": {"spec": self.vm("db", json!({}))["spec"]},
            "volumeTemplates": [{"name": "data", "sizeGiB": 1, "storageClass": "standard"}],
        });
        object("VirtualMachineSet", "db", merged(spec, patch))
    }

    /// A VM that is created but not booted, which spares the CPU where no guest is needed.
    pub fn stopped_vm(&self, name: &str) -> Value {
        self.vm(name, json!({"desiredPowerState": "PoweredOff"}))
    }

    /// Applies a VM, and waits until it is Ready.
    pub fn create(&self, vm: &Value) -> Result<SeenVm> {
        let name = vm["metadata"]["name"].as_str().context("no name")?;
        self.kubectl.apply(vm)?;
        self.await_ready(name, "True")?;
        self.seen(name)
    }

    /// Waits until the VM's Ready condition has this status or reason, and gives its message.
    pub fn await_ready(&self, vm: &str, status_or_reason: &str) -> Result<String> {
        self.kubectl.await_condition(&format!("vm/{vm}"), "Ready", status_or_reason)
    }

    /// Waits until one message in the object's status mentions all the facts.
    pub fn await_report(&self, what: &str, facts: &[&str]) -> Result<Value> {
        self.kubectl.await_that(what, |object| reports(object, facts))
    }

    /// Waits for an Event with this reason, and returns its message.
    pub fn await_event(&self, reason: &str) -> Result<String> {
        Ok(text(&self.kubectl.await_that("events", |event| event["reason"] == reason)?["message"]))
    }

    pub fn set_power(&self, vm: &str, state: &str) -> Result<()> {
        self.kubectl.patch(&format!("vm/{vm}"), &json!({"spec": {"desiredPowerState": state}}))?;
        self.await_ready(vm, "True").map(drop)
    }

    pub fn machine(&self, name: &str) -> String {
        format!("{}/{name}", H::MACHINE)
    }

    /// The backend VM with the id that the machine's providerID ends in.
    pub fn seen(&self, name: &str) -> Result<SeenVm> {
        let id = text(&self.kubectl.get(&self.machine(name))?["spec"]["providerID"]);
        self.hypervisor
            .vms()?
            .into_iter()
            .find(|vm| id.ends_with(&format!("/{}", vm.id)))
            .with_context(|| format!("no VM has the id {id}"))
    }

    pub fn assert_nothing_left(&self) -> Result<()> {
        assert_eq!(self.hypervisor.vms()?, []);
        assert_eq!(self.hypervisor.files()?, [""; 0]);
        Ok(())
    }

    /// Deletes a VM, and checks that it took everything along.
    pub fn delete_last(&self, vm: &str) -> Result<()> {
        self.kubectl.delete(&format!("vm/{vm}"))?;
        self.assert_nothing_left()
    }
}

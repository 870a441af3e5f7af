//! Two hosts on one pool: a migration and a failover, each beside `virsh` doing the same.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use banlieue_lab::guest::Guest;
use banlieue_lab::host::{Host, uses_kvm};
use banlieue_lab::kubectl::{Kubectl, has_condition, text};
use banlieue_lab::process::{poll, shell};
use banlieue_lab::roles::Installation;
use serde_json::{Value, json};

use super::copies::Folder;
use super::fleet::object;
use super::libvirt::summarise;

const ROUNDS: usize = 3;
const VMS: usize = 20;
const NAMES: [&str; 2] = ["a", "b"];
/// How many MiB of its memory the migrating guest has filled.
const FILLED: [u32; 2] = [0, 1024];

struct Pair {
    hosts: [Host; 2],
    kubectl: Kubectl,
}

pub fn run(binary: PathBuf) -> Result<()> {
    let folder = Folder(shell("mktemp -d /var/tmp/banlieue-bench.XXXXXX")?.trim().into());
    let pool = &folder.0;
    shell(&format!(
        "chmod 755 {pool}; cp /run/lab/images/tiny.qcow2 {pool}; qemu-img create -qf qcow2 {pool}/blank.qcow2 64M"
    ))?;
    let installation = Installation::start(binary)?;
    let pair = Pair {
        hosts: [Host::start()?, Host::start()?],
        kubectl: installation.cluster.kubectl.clone(),
    };
    for (name, host) in NAMES.iter().zip(&pair.hosts) {
        for step in [
            &*format!("pool-define-as shared dir --target {pool}"),
            "pool-autostart shared",
            "pool-start shared",
        ] {
            host.virsh.run(step)?;
        }
        let spec = json!({
            "providerClassRef": {"name": "libvirt"},
            "connection": {"endpoint": format!("qemu+tcp://{}/system", host.address())},
            "libvirt": {"domainType": if uses_kvm() { "kvm" } else { "qemu" }, "migrationTransport": "TLS"},
            "scheduling": {"cpuOvercommitRatio": 64, "storageOvercommitRatio": 64},
            "capabilities": {
                "storageClasses": [{"name": "standard", "target": {"pool": "shared"}}],
                "networkClasses": [{"name": "lan", "target": {"bridge": "br0"}}],
            },
        });
        pair.kubectl.apply(&object("Provider", name, spec))?;
    }
    let _providers = NAMES.map(|name| installation.provider("default", name, "--no-leader-elect"));
    for (name, memory) in [("tiny", 2560), ("blank", 128)] {
        let hardware = json!({"cpus": 1, "memoryMiB": memory, "disks": [{"name": "os", "sizeGiB": 1, "storageClass": "standard"}]});
        let network = json!({"interfaces": [{"name": "lan", "networkClass": "lan", "ipam": {}}]});
        let class = json!({"firmware": "bios", "hardware": hardware, "network": network, "highAvailability": {"enabled": true}});
        let sources = json!([{"providerClass": "libvirt", "kind": "BackingFile", "ref": format!("{name}.qcow2")}]);
        let image = json!({"osFamily": "linux", "osDistribution": name, "osVersion": "1", "architecture": "amd64", "sources": sources});
        pair.kubectl
            .apply(&json!([object("VMClass", name, class), object("VMImage", name, image)]))?;
    }
    pair.migrations()?;
    pair.failovers()
}

fn compare(ours: Vec<Duration>, baseline: Vec<Duration>, tool: &str) {
    let (ours, baseline) = (summarise("banlieue", ours), summarise(tool, baseline));
    println!(
        "ratio of medians        {:.2} (target: at most 1.2)",
        ours.div_duration_f64(baseline)
    );
}

impl Pair {
    fn set_mode(&self, index: usize, mode: Option<&str>) -> Result<()> {
        let entries = mode.map(|mode| json!([{"failureDomain": NAMES[index], "mode": mode}]));
        self.kubectl.patch(
            &format!("provider/{}", NAMES[index]),
            &json!({"spec": {"maintenance": entries}}),
        )
    }

    fn create_on_first(&self, names: &[String], kind: &str) -> Result<()> {
        self.set_mode(1, Some("Cordon"))?;
        self.kubectl.await_condition("provider/b", "Ready", "True")?;
        let vm = |name: &String| {
            object(
                "VirtualMachine",
                name,
                json!({"classRef": {"name": kind}, "imageRef": {"name": kind}}),
            )
        };
        self.kubectl.apply(&names.iter().map(vm).collect())?;
        names.iter().try_for_each(|name| {
            self.kubectl.await_condition(&format!("vm/{name}"), "Ready", "True").map(drop)
        })?;
        self.set_mode(1, None)?;
        self.await_protected(names)
    }

    fn await_protected(&self, names: &[String]) -> Result<()> {
        names.iter().try_for_each(|name| {
            self.kubectl
                .await_that(&format!("vm/{name}"), |vm| {
                    vm["status"].to_string().contains("it fails over once")
                })
                .map(drop)
        })
    }

    /// From `begin` until all of them are Ready on that host.
    fn time(
        &self,
        count: usize,
        to: usize,
        begin: impl FnOnce() -> Result<()>,
    ) -> Result<Duration> {
        let watch = self.kubectl.watch("vm")?;
        watch.until(|_| true)?;
        let (started, mut arrived) = (Instant::now(), BTreeSet::new());
        begin()?;
        let is_there = |vm: &Value| {
            vm["status"]["scheduled"]["providerName"] == NAMES[to]
                && has_condition(vm, "Ready", "True")
        };
        while arrived.len() < count {
            arrived.insert(text(&watch.until(is_there)?["metadata"]["name"]));
        }
        Ok(started.elapsed())
    }

    fn migrations(&self) -> Result<()> {
        let names = ["db".to_owned()];
        self.create_on_first(&names, "tiny")?;
        let mut at = 0;
        for mib in FILLED {
            println!("-- a migration, with {mib} MiB of random bytes in the guest's memory");
            let guest = Guest { virsh: self.hosts[at].virsh.clone(), domain: "default_db".into() };
            guest.run(&format!("head -c 1048576 /dev/urandom >/dev/seed; for n in $(seq {mib}); do cat /dev/seed; done >/dev/filled"))?;
            let (mut ours, mut baseline) = (Vec::new(), Vec::new());
            for _ in 0..ROUNDS {
                // The provider must not see the domain come and go.
                self.kubectl.patch("vm/db", &json!({"spec": {"paused": true}}))?;
                self.kubectl.await_condition("lvm/db", "Ready", "Paused")?;
                for from in [at, 1 - at] {
                    let (started, address) = (Instant::now(), self.hosts[1 - from].address());
                    self.hosts[from].virsh.run(&format!(
                        "migrate --live --p2p --tls --unsafe --persistent --undefinesource --auto-converge default_db qemu+tcp://{address}/system tcp://{address}"
                    ))?;
                    baseline.push(started.elapsed());
                }
                self.kubectl.patch("vm/db", &json!({"spec": {"paused": false}}))?;
                self.kubectl.await_condition("vm/db", "Ready", "True")?;
                ours.push(self.time(1, 1 - at, || self.set_mode(at, Some("Drain")))?);
                self.set_mode(at, None)?;
                self.await_protected(&names)?;
                at = 1 - at;
            }
            compare(ours, baseline, "virsh migrate --tls");
        }
        self.kubectl.delete("vm/db")
    }

    /// The guests have nothing to boot, or they would take the processors from what is measured.
    fn failovers(&self) -> Result<()> {
        println!("-- {VMS} VMs, from the fence until all are Ready elsewhere");
        let names = Vec::from_iter((0..VMS).map(|number| format!("vm-{number}")));
        self.create_on_first(&names, "blank")?;
        let (mut ours, mut baseline) = (Vec::new(), Vec::new());
        for round in 0..ROUNDS {
            let (from, to) = (round % 2, 1 - round % 2);
            let [source, target] = [from, to].map(|index| &self.hosts[index]);
            let each = |commands: &str, host: &Host| {
                shell(&format!(
                    "export LIBVIRT_DEFAULT_URI='{}'; for n in $(seq 0 {}); do {commands}; done",
                    host.virsh.uri(),
                    VMS - 1
                ))
            };
            each(
                "virsh dumpxml --inactive default_vm-$n | sed '/<metadata>/,/<.metadata>/d' >/run/lab/vm-$n.xml",
                source,
            )?;
            source.power_off()?;
            self.kubectl.await_condition(
                &format!("provider/{}", NAMES[from]),
                "ProviderReachable",
                "False",
            )?;
            let started = Instant::now();
            each("virsh define /run/lab/vm-$n.xml; virsh start default_vm-$n", target)?;
            baseline.push(started.elapsed());
            each("virsh destroy default_vm-$n; virsh undefine default_vm-$n", target)?;

            ours.push(self.time(VMS, to, || self.set_mode(from, Some("OutOfService")))?);
            source.power_on()?;
            self.set_mode(from, None)?;
            poll(|| {
                ensure!(source.virsh.domains()?.is_empty());
                Ok(())
            })?;
            self.kubectl.await_condition(&format!("provider/{}", NAMES[from]), "Ready", "True")?;
            self.await_protected(&names)?;
        }
        compare(ours, baseline, "virsh define and start");
        Ok(())
    }
}

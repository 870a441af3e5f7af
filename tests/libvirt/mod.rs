//! libvirt: the conformance suite, and what only this backend does.

mod adoption;
mod backups;
mod capacity;
mod chaos;
mod class;
mod clones;
mod cluster_api;
mod connections;
mod consoles;
mod data;
mod debian;
mod disks;
mod downloads;
mod failover;
mod group;
mod guests;
pub mod hosts;
mod images;
mod import;
mod migration_requirements;
mod migrations;
mod mixed;
mod networks;
mod pools;
mod rescue;
mod sets;
mod shared_storage;
mod snapshots;
mod storage;
mod unmodelled;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use banlieue_lab::guest::Guest;
use banlieue_lab::host::{Host, Virsh, uses_kvm};
use banlieue_lab::process::{Daemon, poll, shell};
use banlieue_lab::proxy::Proxy;
use banlieue_lab::roles::Installation;
use banlieue_lab::state;
use banlieue_provider::Tolerance;
use serde_json::{Value, json};

use crate::conformance::images::idle_disk;
use crate::conformance::{Hypervisor, SeenHardware, SeenVm};
use crate::environment::shared;
use crate::rig::{Rig, config_map, secret};

mod conformance {
    backend_suite!(super::Libvirt);
    cli_suite!(super::Libvirt);
    sharing_suite!(super::Libvirt);
}

mod placement {
    placement_suite!(super::Libvirt);
}

/// A pool of its own and the domains of one namespace, on a host that tests may share.
#[derive(Clone)]
pub struct Libvirt {
    pub host: Arc<Host>,
    /// Also the pool's name, and how the names of further pools begin.
    namespace: String,
    proxy: Proxy,
}

impl Libvirt {
    pub fn on(host: Arc<Host>, namespace: &str) -> Result<Self> {
        let proxy =
            Proxy::libvirt(&state(format!("{namespace}.sock"))?, host.virsh.socket.clone())?;
        let libvirt = Self { host, namespace: namespace.into(), proxy };
        libvirt.add_pool(namespace, "1t")?;
        libvirt.add_image("tiny.qcow2")?;
        Ok(libvirt)
    }

    fn virsh(&self, words: &str) -> Result<String> {
        self.host.virsh.run(words)
    }

    fn folder(&self, pool: &str) -> Result<PathBuf> {
        state(format!("pools/{}/{pool}", self.namespace))
    }

    /// A pool on a file system of its own.
    fn add_pool(&self, name: &str, size: &str) -> Result<()> {
        let folder = self.folder(name)?.display().to_string();
        shell(&format!("mkdir -p {folder}; mount -t tmpfs -o size={size},mode=755 pool {folder}"))?;
        for step in [
            format!("pool-define-as {name} dir --target {folder}"),
            format!("pool-autostart {name}"),
            format!("pool-start {name}"),
        ] {
            self.virsh(&step)?;
        }
        Ok(())
    }

    /// Copies an image into the pool's folder, without telling libvirt.
    fn add_image(&self, file: &str) -> Result<()> {
        let staged = self.folder(&self.namespace)?.join("staging");
        fs::create_dir_all(&staged)?;
        fs::copy(state("images")?.join(file), staged.join(file))?;
        fs::rename(staged.join(file), self.folder(&self.namespace)?.join(file))?;
        Ok(fs::remove_dir(staged)?)
    }

    fn xml(&self, vm: &SeenVm) -> Result<String> {
        self.virsh(&format!("dumpxml {}", vm.id))
    }

    fn named(&self, name: &str) -> Result<SeenVm> {
        self.vms()?
            .into_iter()
            .find(|vm| vm.name == name)
            .with_context(|| format!("no domain {name}"))
    }

    fn define_bare(&self, name: &str, extra: &str) -> Result<SeenVm> {
        let os = "<memory unit='MiB'>64</memory><os><type arch='x86_64'>hvm</type></os>";
        self.host
            .virsh
            .define(&format!("<domain type='qemu'><name>{name}</name>{os}{extra}</domain>"))?;
        self.named(name)
    }
}

impl Rig<Libvirt> {
    /// Waits until the VM's guest agent is up, and returns the way in.
    pub fn guest(&self, name: &str) -> Result<Guest> {
        self.kubectl.await_condition(&format!("vm/{name}"), "GuestReady", "True")?;
        Ok(Guest { virsh: self.hypervisor.host.virsh.clone(), domain: self.seen(name)?.id })
    }

    /// The Secret `login`, the ConfigMap `ca` and a Provider that uses both.
    pub fn over_tls(&self) -> Result<Value> {
        let host = &self.hypervisor.host;
        let connection = json!({
            "endpoint": format!("qemu+tls://{}/system", host.address()),
            "credentialsRef": {"name": "login"},
            "caBundle": {"configMapRef": {"name": "ca"}},
        });
        Ok(json!([
            secret(
                "login",
                json!({"tls.crt": host.read("client.crt")?, "tls.key": host.read("client.key")?})
            ),
            config_map("ca", json!({"ca.crt": host.read("ca.crt")?})),
            self.provider(json!({"connection": connection})),
        ]))
    }

    fn image_of(&self, file: &str, patch: Value) -> Value {
        let sources =
            json!({"sources": [{"providerClass": self.name, "kind": "BackingFile", "ref": file}]});
        self.image(crate::rig::merged(sources, patch))
    }
}

impl Hypervisor for Libvirt {
    type Cluster = Arc<Installation>;
    type Link = Proxy;

    const BACKEND: &str = "libvirt";
    const MACHINE: &str = "libvirtmachines";
    const FEWEST_CHANGES: (usize, usize) = (6, 4);
    const HAS_REAL_GUESTS: bool = true;
    const SNAPSHOT_TOLERANCE: Tolerance = Tolerance::NewDisks;

    fn prepare(namespace: &str) -> Result<Self> {
        static HOST: OnceLock<Result<Arc<Host>>> = OnceLock::new();
        Self::on(shared(&HOST, Host::start)?, namespace)
    }

    fn prepare_alone(namespace: &str) -> Result<Self> {
        Self::on(Arc::new(Host::start()?), namespace)
    }

    fn skip_boots(&self) -> Result<()> {
        let folder = self.folder(&self.namespace)?;
        let disk = idle_disk(&folder)?.display().to_string();
        let image = folder.join("tiny.qcow2").display().to_string();
        shell(&format!(
            "truncate -s 65M {disk}; qemu-img convert -O qcow2 {disk} {image}; rm {disk}"
        ))
        .map(drop)
    }

    fn provider_spec(&self) -> Value {
        json!({
            "connection": {"endpoint": Virsh::at(format!("/run/lab/{}.sock", self.namespace).into()).uri()},
            "libvirt": {"domainType": if uses_kvm() { "kvm" } else { "qemu" }},
            "capabilities": {
                "storageClasses": [{"name": "standard", "target": {"pool": self.namespace}}],
                "networkClasses": [{"name": "lan", "target": {"network": "default"}}],
            },
        })
    }

    fn image_source(&self) -> Value {
        json!({"kind": "BackingFile", "ref": "tiny.qcow2"})
    }

    fn proxy(&self) -> &Proxy {
        &self.proxy
    }

    fn starts(rig: &Rig<Self>) -> usize {
        rig.logged_starts()
    }

    fn of_tenant(&self, namespace: &str) -> Result<Self> {
        Ok(Self { namespace: namespace.into(), ..self.clone() })
    }

    fn vms(&self) -> Result<Vec<SeenVm>> {
        let mut names = self.host.virsh.domains()?;
        names.retain(|name| name.starts_with(&format!("{}_", self.namespace)));
        names.sort();
        let describe = |name: String| {
            let power = match &*self.virsh(&format!("domstate {name}"))? {
                "running" => "PoweredOn",
                "paused" => "Suspended",
                "shut off" => "PoweredOff",
                _ => "other",
            };
            Ok(SeenVm { id: self.virsh(&format!("domuuid {name}"))?, name, power })
        };
        names.into_iter().map(describe).collect()
    }

    fn files(&self) -> Result<Vec<String>> {
        let mut files = Vec::new();
        for pool in fs::read_dir(self.folder("")?)? {
            for file in fs::read_dir(pool?.path())? {
                let file = file?;
                if !["tiny.qcow2", "tiny.iso", "debian.qcow2"]
                    .iter()
                    .any(|image| file.file_name() == *image)
                    && !file.file_name().to_string_lossy().starts_with("banlieue-_host_")
                {
                    files.push(format!(
                        "{} inode {}",
                        file.path().display(),
                        file.metadata()?.ino()
                    ));
                }
            }
        }
        files.sort();
        Ok(files)
    }

    fn hardware(&self, vm: &SeenVm) -> Result<SeenHardware> {
        let id = &vm.id;
        let number = |text: &str| {
            let found = text.split_whitespace().find_map(|word| word.parse::<u64>().ok());
            found.with_context(|| format!("no number in {text}"))
        };
        let columns = |command: &str| -> Result<Vec<Vec<String>>> {
            Ok(self
                .virsh(command)?
                .lines()
                .map(|line| line.split_whitespace().map(String::from).collect())
                .collect())
        };
        let info = self.virsh(&format!("dominfo {id}"))?;
        let figure = |label| number(info.split_once(label).context(label)?.1);
        let disks = columns(&format!("domblklist {id} --details"))?
            .into_iter()
            .filter(|row| row[1] == "disk");
        let disks = disks
            .map(|row| Ok(number(&self.virsh(&format!("domblkinfo {id} {}", row[2]))?)? >> 30));
        let tags = self
            .virsh(&format!("metadata {id} https://banlieue.io/xmlns/tags/1"))
            .unwrap_or_default();
        let mut tags: Vec<_> = tags
            .split(['<', '>'])
            .nth(2)
            .unwrap_or_default()
            .split_whitespace()
            .map(str::to_lowercase)
            .collect();
        tags.sort();
        Ok(SeenHardware {
            cpus: figure("CPU(s):")?,
            memory_mib: figure("Max memory:")? >> 10,
            disks_gib: disks.collect::<Result<_>>()?,
            nics: columns(&format!("domiflist {id}"))?
                .into_iter()
                .map(|row| (row[4].clone(), row[2].clone()))
                .collect(),
            tags,
        })
    }

    fn snapshots(&self, vm: &SeenVm) -> Result<Vec<String>> {
        let internal = self.virsh(&format!("snapshot-list --name {}", vm.id))?;
        let mut names = Vec::from_iter(internal.lines().map(String::from));
        names.extend(self.external_snapshots(vm)?.into_iter().map(|(name, _)| name));
        names.sort();
        Ok(names)
    }

    fn current_snapshot(&self, vm: &SeenVm) -> Result<String> {
        let below = self.chains(vm)?.remove(0).into_iter().nth(1).unwrap_or_default();
        match self.external_snapshots(vm)?.into_iter().find(|(_, files)| files.contains(&below)) {
            Some((name, _)) => Ok(name),
            None => self.virsh(&format!("snapshot-current --name {}", vm.id)),
        }
    }

    fn remove_snapshot(&self, vm: &SeenVm, name: &str) -> Result<()> {
        self.remove_from_record(vm, name)?;
        self.await_consolidation()
    }

    fn await_consolidation(&self) -> Result<()> {
        poll(|| self.vms()?.iter().try_for_each(|vm| self.check_consolidated(vm)))
    }

    /// A snapshot's overlays come and go, and the file below them stays.
    fn volumes(&self) -> Result<Vec<String>> {
        let mut files = self.files()?;
        files.retain(|file| file.contains("/banlieue-vol") && !file.contains("-layer"));
        Ok(files)
    }

    fn second_network(&self) -> Result<Value> {
        let name = &self.namespace;
        let file = state(format!("{}-network.xml", self.namespace))?;
        fs::write(&file, format!("<network><name>{name}</name><bridge stp='off'/></network>"))?;
        self.virsh(&format!("net-create {}", file.display()))?;
        Ok(json!({"network": name}))
    }

    fn await_guest(&self, rig: &Rig<Self>, vm_name: &str) -> Result<()> {
        Guest { virsh: self.host.virsh.clone(), domain: rig.seen(vm_name)?.id }.boot_id().map(drop)
    }

    fn set_memory(&self, vm: &SeenVm, mib: u64) -> Result<()> {
        self.virsh(&format!("setmaxmem {} {mib}M --config", vm.id)).map(drop)
    }

    fn cut_power(&self, vm: &SeenVm) -> Result<()> {
        self.virsh(&format!("destroy {}", vm.id)).map(drop)
    }

    fn await_running(&self, vm: &SeenVm) -> Result<()> {
        // virsh cannot say when it has subscribed, so the state is asked for between short waits.
        let script = format!(
            "until virsh domstate {0} | grep -q running; do virsh event {0} --event lifecycle --timeout 1; done; echo ok",
            vm.id
        );
        let mut command = std::process::Command::new("bash");
        command.env("LIBVIRT_DEFAULT_URI", self.host.virsh.uri()).args(["-c", &script]);
        Daemon::start(&format!("await-{}", vm.id), &mut command)?
            .await_line(0, |line| line == "ok")
            .map(drop)
    }

    fn rename(&self, vm: &SeenVm) -> Result<()> {
        self.virsh(&format!("domrename {} {}-renamed", vm.id, vm.name)).map(drop)
    }

    fn unregister(&self, vm: &SeenVm) -> Result<()> {
        self.virsh(&format!("undefine {}", vm.id)).map(drop)
    }

    fn clone_vm(&self, vm: &SeenVm) -> Result<SeenVm> {
        let xml = self.xml(vm)?;
        let mark =
            xml.lines().find(|line| line.contains("<banlieue:machine")).context("no mark")?;
        self.define_bare(&format!("{}-clone", vm.name), &format!("<metadata>{mark}</metadata>"))
    }

    fn create_foreign_vm(&self, vm_name: &str) -> Result<SeenVm> {
        let name = format!("{}_{vm_name}", self.namespace);
        self.virsh(&format!("vol-create-as {} {name}-os.qcow2 1M", self.namespace))?;
        self.define_bare(&name, "")
    }
}

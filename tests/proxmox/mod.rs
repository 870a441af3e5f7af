//! Proxmox VE: the conformance suite, and what only this backend does. No server here is a real one,
//! unless `make test-live` names it.

mod api;
mod capacity;
mod chaos;
mod cluster_api;
mod connections;
mod deletion;
mod discovery;
mod disks;
mod fakepve;
mod hardware;
mod identity;
mod images;
pub mod migrations;
mod races;
mod restarts;
mod safeguards;
mod scope;
mod snapshots;
mod unmodelled;
mod user_data;

use std::marker::PhantomData;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use banlieue_lab::http::{Request, Upstream, certificates};
use banlieue_lab::kubectl::text;
use banlieue_lab::live::Live;
use banlieue_lab::process::poll;
use banlieue_lab::proxy::{Call, Proxy};
use banlieue_lab::pve::{self, Options, Simulator, Version};
use banlieue_lab::roles::Installation;
use serde_json::{Value, json};

use self::api::{Api, number};
use self::scope::{Guest, TestScope};
use crate::conformance::{Hypervisor, SeenHardware, SeenVm};
use crate::rig::{Rig, secret};

mod shared_storage {
    backend_suite!(super::Proxmox<super::SharedStorage>);
    cli_suite!(super::Proxmox<super::SharedStorage>);
}

/// The one run in the lab of what does not depend on the backend.
mod neutral {
    use super::migrations::Nodes;
    use super::{Proxmox, SharedStorage};

    neutral_suite!(Proxmox<SharedStorage>);
    controller_suite!(Proxmox<SharedStorage>);
    neutral_migration_suite!(Nodes<SharedStorage>);
    cases!(Nodes<SharedStorage>, cfg(test), cli::plan { a_planned_migration_runs_on_command });
    cases!(
        Proxmox<SharedStorage>,
        cfg(test),
        conformance::images { a_bad_download_leaves_nothing_and_is_tried_again }
    );
}

mod local_storage {
    storage_suite!(super::Proxmox<super::LocalStorage>);
    cli_suite!(super::Proxmox<super::LocalStorage>);
}

mod live {
    backend_suite!(super::Proxmox<super::UsersCluster>, ignore = "make test-live runs this");
    cli_suite!(super::Proxmox<super::UsersCluster>, ignore = "make test-live runs this");
    neutral_suite!(super::Proxmox<super::UsersCluster>, ignore = "make test-live runs this");
}

/// A server, and what a test uses on it.
pub struct Server {
    upstream: Upstream,
    /// As in the file for `make test-live`.
    settings: Value,
    administrator: Value,
    simulator: Option<Simulator>,
}

pub trait Setting: Clone {
    const NAME: &str;
    const IS_SHARED: bool = false;

    fn start() -> Result<Server>;
}

/// Version 9, by token.
#[derive(Clone)]
pub struct SharedStorage;

/// Version 8 with its older errors, by password, and only `local` and `local-lvm`.
#[derive(Clone)]
pub struct LocalStorage;

#[derive(Clone)]
pub struct UsersCluster;

fn simulated(options: Options, credentials: Value, storage: &str) -> Result<Server> {
    let simulator = Simulator::with_least_role(options)?;
    let settings = json!({
        "credentials": credentials, "template": "9000", "storage": {"storage": storage}, "network": {"bridge": "vmbr0"},
        "vmidRange": {"start": 1000, "end": 8999},
    });
    let administrator = json!({"username": "root@pam", "password": pve::ROOT_PASSWORD});
    Ok(Server {
        upstream: Upstream::in_lab(simulator.address("pve1"))?,
        settings,
        administrator,
        simulator: Some(simulator),
    })
}

impl Setting for SharedStorage {
    const NAME: &str = "pve-shared";
    const IS_SHARED: bool = true;

    fn start() -> Result<Server> {
        simulated(
            Options { shared_storage: true, ..Options::default() },
            Simulator::token(),
            "ceph",
        )
    }
}

impl Setting for LocalStorage {
    const NAME: &str = "pve-local";

    fn start() -> Result<Server> {
        let options = Options { version: Version::V8, bare_errors: true, ..Options::default() };
        simulated(options, json!({"username": pve::USER, "password": pve::PASSWORD}), "local-lvm")
    }
}

impl Setting for UsersCluster {
    const NAME: &str = "banlieue-test";

    fn start() -> Result<Server> {
        let Live { settings, upstream } = Live::open()?;
        Ok(Server {
            upstream,
            administrator: settings["credentials"].clone(),
            settings,
            simulator: None,
        })
    }
}

#[derive(Clone)]
pub struct Proxmox<S> {
    scope: Arc<TestScope>,
    server: Arc<Server>,
    proxy: Proxy,
    address: SocketAddr,
    setting: PhantomData<S>,
}

fn classify(request: &Request) -> Call {
    match (request.method.as_str(), request.target.trim_start_matches("/api2/json")) {
        (_, "/cluster/resources") => Call::Poll,
        ("GET", _) | (_, "/access/ticket") => Call::Other,
        _ => Call::Change,
    }
}

impl<S: Setting> Proxmox<S> {
    fn at(server: Server, namespace: &str) -> Result<Self> {
        let range = &server.settings["vmidRange"];
        ensure!(number(&range["start"]) >= 100, "set vmidRange");
        let api = Api::log_in(server.upstream.clone(), &server.administrator)?;
        let mut scope =
            TestScope::new(api, namespace, number(&range["start"])..=number(&range["end"]))?;
        scope.cleans_up = S::NAME == UsersCluster::NAME;
        let upstream = server.upstream.clone();
        let (proxy, address) = Proxy::https(classify, move |request| upstream.send(request))?;
        Ok(Self {
            scope: Arc::new(scope),
            server: Arc::new(server),
            proxy,
            address,
            setting: PhantomData,
        })
    }

    /// Whatever their names and VMIDs.
    pub fn count_running(&self) -> Result<usize> {
        let guests = self.scope.api.list("/cluster/resources?type=vm")?;
        Ok(guests.iter().filter(|guest| guest["status"] == "running").count())
    }

    fn call(
        &self,
        method: &str,
        vm: &SeenVm,
        rest: &str,
        params: &[(&str, &str)],
    ) -> Result<Value> {
        self.scope.api.call(method, &format!("{}{rest}", self.scope.guest(vm)?.path()), params)
    }
}

impl<S: Setting> Rig<Proxmox<S>> {
    fn simulator(&self) -> Result<&Simulator> {
        self.hypervisor.server.simulator.as_ref().context("this test needs the simulator")
    }

    fn guest(&self, name: &str) -> Result<Guest> {
        self.hypervisor.scope.guest(&self.seen(name)?)
    }

    fn vm_on(&self, name: &str, node: &str) -> Value {
        self.vm(
            name,
            json!({"placement": {"failureDomainSelector": {"matchLabels": {"host": node}}}}),
        )
    }

    /// The VMID that the machine has recorded.
    fn intent(&self, name: &str) -> Result<String> {
        let machine = self.kubectl.get(&self.machine(name))?;
        Ok(text(&machine["metadata"]["annotations"]["banlieue.io/intent"])
            .split('/')
            .take(1)
            .collect())
    }

    /// Waits until the object's status has this text.
    fn await_status(&self, what: &str, part: &str) -> Result<Value> {
        self.kubectl.await_that(what, |object| object["status"].to_string().contains(part))
    }

    /// Changes a VM's config as root, which may set what a token may not.
    fn set_by_hand(&self, guest: &Guest, changes: &[(&str, &str)]) -> Result<()> {
        self.simulator()?.as_root("PUT", &format!("{}/config", guest.path()), changes).map(drop)
    }

    fn count_tasks(&self, kind: &str) -> Result<usize> {
        Ok(self.simulator()?.tasks().iter().filter(|task| task.kind == kind).count())
    }
}

impl<S: Setting> Hypervisor for Proxmox<S> {
    type Cluster = Arc<Installation>;
    type Link = Proxy;

    const BACKEND: &str = "proxmox";
    const SETTING: &str = S::NAME;
    const MACHINE: &str = "proxmoxmachines";
    const FEWEST_CHANGES: (usize, usize) = (5, 4);

    fn prepare(namespace: &str) -> Result<Self> {
        Self::at(S::start()?, namespace)
    }

    fn secrets(&self) -> Vec<Value> {
        vec![secret("login", self.server.settings["credentials"].clone())]
    }

    fn provider_spec(&self) -> Value {
        let settings = &self.server.settings;
        json!({
            "connection": {
                "endpoint": format!("https://{}", self.address),
                "credentialsRef": {"name": "login"},
                "caBundle": {"inline": certificates().map(|lab| lab.ca.clone()).unwrap_or_default()},
            },
            "proxmox": {"vmidRange": settings["vmidRange"]},
            "capabilities": {
                "storageClasses": [{"name": "standard", "target": settings["storage"]}],
                "networkClasses": [{"name": "lan", "target": settings["network"]}],
            },
        })
    }

    fn image_source(&self) -> Value {
        json!({"kind": "Template", "ref": self.server.settings["template"]})
    }

    fn proxy(&self) -> &Proxy {
        &self.proxy
    }

    fn starts(rig: &Rig<Self>) -> usize {
        rig.logged_starts()
    }

    fn vms(&self) -> Result<Vec<SeenVm>> {
        assert_eq!(
            self.server.simulator.iter().flat_map(Simulator::violations).collect::<Vec<_>>(),
            [""; 0]
        );
        self.scope.vms()
    }

    fn files(&self) -> Result<Vec<String>> {
        self.scope.files()
    }

    fn hardware(&self, vm: &SeenVm) -> Result<SeenHardware> {
        let config =
            self.scope.api.get(&format!("{}/config?current=1", self.scope.guest(vm)?.path()))?;
        let values = |family: &'static str| {
            let is_member = move |key: &str| {
                key.strip_prefix(family).is_some_and(|number| number.parse::<u8>().is_ok())
            };
            config
                .as_object()
                .into_iter()
                .flatten()
                .filter(move |(key, _)| is_member(key))
                .map(|(_, value)| text(value))
        };
        let part = |value: &str, key| {
            value.split(',').find_map(|part| part.strip_prefix(key)).unwrap_or_default().to_owned()
        };
        let disks = values("scsi").filter(|drive| !drive.contains("media=cdrom"));
        Ok(SeenHardware {
            cpus: config.get("vcpus").map_or(number(&config["cores"]), number),
            memory_mib: number(&config["memory"]),
            disks_gib: disks
                .map(|drive| part(&drive, "size=").trim_end_matches('G').parse().unwrap_or(0))
                .collect(),
            nics: values("net")
                .map(|nic| (part(&nic, "virtio="), part(&nic, "bridge=") + &part(&nic, "tag=")))
                .collect(),
            tags: text(&config["tags"]).split_terminator(';').map(String::from).collect(),
        })
    }

    /// A volume is renamed as it changes hands, and keeps its time. Each parking VM must have one, and be protected.
    fn volumes(&self) -> Result<Vec<String>> {
        let mut times = Vec::new();
        for guest in self.scope.guests()? {
            let is_parking = text(&guest.config["name"]).starts_with("banlieue-vol");
            ensure!(
                !is_parking
                    || (number(&guest.config["protection"]) == 1
                        && guest.config["unused0"].is_string()),
                "{}",
                guest.config
            );
            let storage = text(&self.server.settings["storage"]["storage"]);
            let disks = self.scope.api.list(&format!(
                "/nodes/{}/storage/{storage}/content?vmid={}",
                guest.node, guest.vmid
            ))?;
            let is_volume = |disk: &&Value| {
                is_parking
                    || guest
                        .config
                        .as_object()
                        .into_iter()
                        .flatten()
                        .map(|(_, drive)| text(drive))
                        .any(|drive| {
                            drive.starts_with(&text(&disk["volid"])) && drive.contains("serial=vol")
                        })
            };
            times.extend(
                disks.iter().filter(is_volume).map(|disk| number(&disk["ctime"]).to_string()),
            );
        }
        Ok(times)
    }

    fn snapshots(&self, vm: &SeenVm) -> Result<Vec<String>> {
        let rows = self.scope.api.list(&format!("{}/snapshot", self.scope.guest(vm)?.path()))?;
        let mut names: Vec<_> =
            rows.iter().map(|row| text(&row["name"])).filter(|name| name != "current").collect();
        names.sort();
        Ok(names)
    }

    fn current_snapshot(&self, vm: &SeenVm) -> Result<String> {
        Ok(text(&self.scope.guest(vm)?.config["parent"]))
    }

    fn remove_snapshot(&self, vm: &SeenVm, name: &str) -> Result<()> {
        self.call("DELETE", vm, &format!("/snapshot/{name}"), &[]).map(drop)
    }

    fn second_network(&self) -> Result<Value> {
        Ok(json!({"bridge": self.server.settings["network"]["bridge"], "vlan": "4000"}))
    }

    fn set_memory(&self, vm: &SeenVm, mib: u64) -> Result<()> {
        self.call("PUT", vm, "/config", &[("memory", &mib.to_string())]).map(drop)
    }

    fn cut_power(&self, vm: &SeenVm) -> Result<()> {
        self.call("POST", vm, "/status/stop", &[]).map(drop)
    }

    fn await_running(&self, vm: &SeenVm) -> Result<()> {
        poll(|| {
            ensure!(self.call("GET", vm, "/status/current", &[])?["status"] == "running");
            Ok(())
        })
    }

    fn rename(&self, vm: &SeenVm) -> Result<()> {
        self.call("PUT", vm, "/config", &[("name", &format!("renamed-{}", vm.name))]).map(drop)
    }

    fn unregister(&self, vm: &SeenVm) -> Result<()> {
        self.call("PUT", vm, "/config", &[("protection", "0")])?;
        self.call("DELETE", vm, "", &[]).map(drop)
    }

    fn clone_vm(&self, vm: &SeenVm) -> Result<SeenVm> {
        let description = text(&self.scope.guest(vm)?.config["description"]);
        self.scope.make(&format!("clone-{}", vm.name), &[("description", &description)])
    }

    fn create_foreign_vm(&self, vm_name: &str) -> Result<SeenVm> {
        let disk = format!("{}:1", text(&self.server.settings["storage"]["storage"]));
        self.scope.make(&format!("{vm_name}.{}", self.scope.namespace), &[("scsi0", &disk)])
    }
}

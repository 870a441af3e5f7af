//! A second opinion: the life cycle against `fakepve`, which someone else wrote.

use std::fs;
use std::process::Command;

use anyhow::Result;
use banlieue_lab::http::{Upstream, certificates};
use banlieue_lab::process::Daemon;
use banlieue_lab::state;
use serde_json::json;

use super::{Proxmox, Server, Setting};
use crate::conformance::Hypervisor;
use crate::rig::Rig;

const ADDRESS: &str = "127.0.0.2:8006";

#[derive(Clone)]
struct Fakepve;

impl Setting for Fakepve {
    const NAME: &str = "fakepve";

    fn start() -> Result<Server> {
        let administrator = json!({"username": "root@pam", "password": "secret"});
        let settings = json!({
            "credentials": administrator, "template": "tiny", "storage": {"storage": "local-lvm"}, "network": {"bridge": "vmbr0"},
            "vmidRange": {"start": 1000, "end": 8999},
        });
        Ok(Server {
            upstream: Upstream::in_lab(ADDRESS.parse()?)?,
            settings,
            administrator,
            simulator: None,
        })
    }
}

#[test]
fn a_vm_is_created_switched_and_destroyed_on_someone_elses_fake() -> Result<()> {
    let folder = state("fakepve")?;
    fs::create_dir_all(&folder)?;
    let config = json!({"template": 1, "scsi0": "local-lvm:base-9000-disk-0,size=1G", "scsihw": "virtio-scsi-pci", "net0": "virtio=BC:24:11:00:00:01,bridge=vmbr0"});
    fs::write(
        folder.join("guests.json"),
        json!({"guests": [{"vmid": 9000, "name": "tiny", "template": true, "config": config}]})
            .to_string(),
    )?;
    fs::write(folder.join("crt"), &certificates()?.certificate)?;
    fs::write(folder.join("key"), &certificates()?.key)?;
    let arguments =
        "guests.json --host 127.0.0.2 --port 8006 --time-scale 0.05 --cert crt --key key";
    let server = Daemon::start(
        "fakepve",
        Command::new("fakepve").args(arguments.split(' ')).current_dir(folder),
    )?;
    server.await_line(0, |line| line.contains("listening"))?;

    let rig = Rig::<Proxmox<Fakepve>>::new("life")?;
    assert_eq!(rig.create(&rig.vm("db", json!({"tags": ["db"]})))?.power, "PoweredOn");
    let config = rig.guest("db")?.config;
    assert_eq!((super::number(&config["memory"]), &config["tags"]), (256, &json!("db")));
    assert!(rig.hypervisor.files()?.iter().any(|file| file.contains("seed.iso")));
    rig.kubectl.await_condition("vm/db", "Synced", "True")?;
    for state in ["Suspended", "PoweredOn", "PoweredOff", "PoweredOn"] {
        rig.set_power("db", state)?;
        assert_eq!(rig.seen("db")?.power, state);
    }
    rig.delete_last("db")
}

//! The fixture for libvirt: its domains and snapshots as it describes them, and its pool's files.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use banlieue_lab::process::shell;
use banlieue_lab::state;
use serde_json::{Value, json};

use super::recording::Calls;
use super::{Facts, Renames, Upgradable, namespace};
use crate::conformance::{Hypervisor, SeenVm};
use crate::libvirt::Libvirt;

fn pool_folder() -> Result<String> {
    Ok(state(format!("pools/{0}/{0}", namespace::<Libvirt>()))?.display().to_string())
}

/// The host's name and UUID, which a machine records.
fn host_identity(libvirt: &Libvirt) -> Result<String> {
    let virsh = &libvirt.host.virsh;
    let capabilities = virsh.run("capabilities")?;
    let uuid = capabilities.split_once("<uuid>").and_then(|(_, rest)| rest.split('<').next());
    Ok(format!("{}\n{}\n", virsh.run("hostname")?, uuid.context("no UUID")?))
}

impl Upgradable for Libvirt {
    fn record(&self, _: &Calls) -> Result<Value> {
        Ok(json!({}))
    }

    fn save(&self, _: &Calls, folder: &Path) -> Result<()> {
        let virsh = &self.host.virsh;
        for (number, vm) in self.vms()?.iter().enumerate() {
            let save = |kind: &str, words: String| -> Result<()> {
                Ok(fs::write(
                    folder.join(format!("{kind}-{number}.xml")),
                    virsh.run(&words)? + "\n",
                )?)
            };
            save("domain", format!("dumpxml --inactive {}", vm.id))?;
            if let [snapshot] = &self.snapshots(vm)?[..] {
                save("snapshot", format!("snapshot-dumpxml {} {snapshot}", vm.id))?;
            }
            self.cut_power(vm)?;
        }
        fs::write(folder.join("host.txt"), host_identity(self)?)?;
        let archive = folder.join("pool.tar.xz");
        shell(&format!("cd {}; tar --sparse -cJf {} banlieue-*", pool_folder()?, archive.display()))
            .map(drop)
    }

    fn load(&self, folder: &Path) -> Result<Renames> {
        let virsh = &self.host.virsh;
        let archive = folder.join("pool.tar.xz");
        shell(&format!("tar -xf {} -C {}", archive.display(), pool_folder()?))?;
        virsh.run(&format!("pool-refresh {}", namespace::<Self>()))?;
        let file = |kind: &str, number: usize| {
            Some(folder.join(format!("{kind}-{number}.xml"))).filter(|file| file.exists())
        };
        for domain in (0..).map_while(|number| file("domain", number)) {
            virsh.define(&fs::read_to_string(domain)?)?;
        }
        for (number, SeenVm { id, .. }) in self.vms()?.iter().enumerate() {
            if let Some(snapshot) = file("snapshot", number) {
                virsh.run(&format!(
                    "snapshot-create {id} {} --redefine --current",
                    snapshot.display()
                ))?;
            }
            virsh.run(&format!("start {id}"))?;
        }
        let then = fs::read_to_string(folder.join("host.txt"))?;
        let now = host_identity(self)?;
        Ok(Renames(then.lines().map(String::from).zip(now.lines().map(String::from)).collect()))
    }

    fn inspect(&self, vm: &SeenVm) -> Result<Facts> {
        let ask = |command: &str| self.host.virsh.run(&format!("{command} {}", vm.id));
        let drives = ask("domblklist")?;
        let seed = drives.split_whitespace().find(|file| file.ends_with(".iso"));
        Ok(Facts {
            boot: ask("domid")?,
            user_data: shell(&format!("sha256sum {}", seed.context("no seed")?))?,
            mark: ask("dumpxml --inactive")?,
        })
    }

    fn other_marks(&self, _: &SeenVm, _: &Value) -> Result<[String; 2]> {
        let files = shell(&format!("ls {}", pool_folder()?))?;
        let named = |start: &str| files.lines().filter(|file| file.starts_with(start)).collect();
        Ok([named("banlieue-mark-"), named("banlieue-libvirt-")])
    }
}

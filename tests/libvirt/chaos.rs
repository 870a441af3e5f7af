use std::path::PathBuf;

use anyhow::{Context, Result};
use banlieue_lab::process::shell;
use banlieue_lab::proxy::Proxy;

use super::hosts::Hosts;
use crate::chaos::ChaosTarget;
use crate::conformance::migrations::TwoDomains;
use crate::conformance::{Hypervisor, SeenVm};

chaos_suite!(Hosts);

impl Hosts {
    fn on_disk_of_db(&self, flags: &str) -> Result<()> {
        let find = |index| self.host(index).virsh(&format!("domblklist {}_db", self.rig.name));
        let drives = find(0).or_else(|_| find(1))?;
        let disk = PathBuf::from(drives.split_whitespace().nth(1).context("no disk")?);
        shell(&format!("qemu-io {flags} {}", disk.display())).map(drop)
    }
}

impl ChaosTarget for Hosts {
    fn stop_providers(&mut self) -> Vec<(&'static str, Proxy)> {
        (self.rig.provider_process, self.second_process) = (None, None);
        vec![("host", self.host(0).proxy().clone()), ("second", self.host(1).proxy().clone())]
    }

    fn inventory(&self) -> Result<Vec<SeenVm>> {
        Ok([self.vms_on(0)?, self.vms_on(1)?].concat())
    }

    fn restart_backend(&self) -> Result<()> {
        let host = &self.rig().hypervisor.host;
        host.stop_libvirtd().and_then(|()| host.start_libvirtd())
    }

    fn destroy_foreign_vm(&self, vm: &SeenVm) -> Result<()> {
        self.host(0).unregister(vm)?;
        // A clone has no disk.
        let _ = self
            .host(0)
            .virsh(&format!("vol-delete --pool {} {}-os.qcow2", self.rig.name, vm.name));
        Ok(())
    }

    fn stamp_disk(&self) -> Result<()> {
        self.on_disk_of_db("-c 'write -P 0xb5 500M 64k'")
    }

    fn check_stamp(&self) -> Result<()> {
        self.on_disk_of_db("-r -U -c 'read -P 0xb5 500M 64k'")
    }
}

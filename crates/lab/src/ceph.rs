//! A real Ceph cluster. A lab has room for one.

use std::fs;
use std::process::Command;

use anyhow::Result;

use crate::host::Host;
use crate::process::{Daemon, shell};
use crate::{ADDRESS, checkout};

const SECRET: &str = "2a5b08e4-3dca-4ff9-9d1d-40389758d081";

pub struct Ceph {
    key: String,
    _process: Daemon,
}

impl Ceph {
    pub fn start() -> Result<Self> {
        let process =
            Daemon::start("ceph", &mut Command::new(checkout("crates/lab/scripts/ceph.sh")))?;
        let key = process.await_line(0, |line| line.starts_with("ok "))?.split_off(3);
        Ok(Self { key, _process: process })
    }

    /// Gives the host the storage pool `ceph`, and the secret that it logs in with.
    pub fn attach(&self, host: &Host) -> Result<()> {
        let secret = format!(
            "<secret><uuid>{SECRET}</uuid><usage type='ceph'><name>vms</name></usage></secret>"
        );
        let pool = format!(
            "<pool type='rbd'><name>ceph</name><source><name>vms</name><host name='{ADDRESS}' port='6789'/>\
             <auth type='ceph' username='libvirt'><secret uuid='{SECRET}'/></auth></source></pool>"
        );
        for (name, text) in [("secret", &secret), ("key", &self.key), ("pool", &pool)] {
            fs::write(host.folder.join(format!("ceph-{name}")), text)?;
        }
        let files = host.folder.join("ceph").display().to_string();
        host.virsh.run(&format!("secret-define {files}-secret"))?;
        host.virsh.run(&format!("secret-set-value {SECRET} --file {files}-key"))?;
        host.virsh.run(&format!("pool-create {files}-pool")).map(drop)
    }

    /// Runs Ceph's own `rbd` on the pool.
    pub fn rbd(&self, words: &str) -> Result<String> {
        shell(&format!("rbd -c /run/lab/ceph/ceph.conf -p vms {words}"))
    }
}

//! Runs banlieue's roles as local processes.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::checkout;
use crate::cluster::Cluster;
use crate::process::{Daemon, run};

/// A cluster with the CRDs installed and the controller running.
pub struct Installation {
    pub cluster: Cluster,
    binary: PathBuf,
    pub controller: Option<Daemon>,
}

impl Installation {
    pub fn start(binary: PathBuf) -> Result<Self> {
        let mut installation = Self { cluster: Cluster::start()?, binary, controller: None };
        installation.install_crds()?;
        installation.controller = Some(installation.role("controller", "controller")?);
        Ok(installation)
    }

    pub fn install_crds(&self) -> Result<()> {
        let kubectl = &self.cluster.kubectl;
        run(kubectl.command("apply --server-side -f").arg(checkout("crds")))?;
        kubectl.run("wait crd --all --for=condition=Established").map(drop)
    }

    pub fn provider(&self, backend: &str, namespace: &str, name: &str) -> Result<Daemon> {
        let words = format!(
            "provider {backend} --namespace={namespace} --provider-name={name} --no-leader-elect"
        );
        self.role(&format!("provider-{namespace}-{name}"), &words)
    }

    pub fn serve_examples(&self) -> Result<Daemon> {
        self.provider("libvirt", "default", "kvm")
    }

    fn role(&self, name: &str, words: &str) -> Result<Daemon> {
        let mut command = Command::new(&self.binary);
        command.args(words.split_whitespace()).args([
            "--health-port=0",
            "--metrics-port=0",
            "--log-level=info,banlieue=debug",
        ]);
        command.arg("--kubeconfig").arg(&self.cluster.kubectl.kubeconfig);
        Daemon::start(&format!("{}-{name}", self.cluster.name), &mut command)
    }
}

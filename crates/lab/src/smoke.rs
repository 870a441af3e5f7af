//! Boots a guest the way that the manual's "From a shell" does, with nothing but one binary.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use banlieue_lab::checkout;
use banlieue_lab::cluster::Cluster;
use banlieue_lab::guest::Guest;
use banlieue_lab::host::Host;
use banlieue_lab::process::{Daemon, run as run_command};
use banlieue_lab::state;

pub fn run(binary: &Path) -> Result<()> {
    let host = Host::start()?;
    host.make_local()?;
    // The tiny guest stands in for the example's Debian.
    std::fs::copy(
        state("images/tiny.qcow2")?,
        host.folder.join("lib/libvirt/images/debian.qcow2"),
    )?;
    let cluster = Cluster::start()?;
    let kubectl = &cluster.kubectl;
    let banlieue = |words: &str| {
        let mut command = Command::new(binary);
        command.env("KUBECONFIG", kubectl.kubeconfig()).args(words.split_whitespace());
        command
    };
    run_command(&mut banlieue("install-crds"))?;
    let _controller = Daemon::start("controller", &mut banlieue("controller"))?;
    let _provider = Daemon::start(
        "provider",
        &mut banlieue("provider libvirt --provider-name kvm --health-port 0 --metrics-port 0"),
    )?;
    run_command(kubectl.command("apply -f").arg(checkout("examples")))?;
    kubectl.await_condition("vm/hello", "GuestReady", "True")?;
    let guest = Guest { virsh: host.virsh.clone(), domain: "default_hello".into() };
    println!("{}\nthe guest calls itself {}", kubectl.run("get vm")?, guest.run("hostname")?);
    Ok(())
}

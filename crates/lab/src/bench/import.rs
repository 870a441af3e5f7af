//! A 2 GiB image from a web server into libvirt, beside `curl` and `virsh vol-upload`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use banlieue_lab::host::Host;
use banlieue_lab::http::{FileServer, Page};
use banlieue_lab::process::shell;
use banlieue_lab::roles::Installation;
use banlieue_lab::state;
use serde_json::json;

use super::fleet::object;
use super::libvirt::summarise;

const ROUNDS: usize = 5;

pub fn run(binary: PathBuf) -> Result<()> {
    let host = Host::start()?;
    host.make_local()?;
    let installation = Installation::start(binary)?;
    let provider = installation.serve_examples()?;
    let kubectl = &installation.cluster.kubectl;
    kubectl.delete("vm/hello")?;
    kubectl.await_condition("provider/kvm", "Ready", "True")?;

    // It has no zeros, so nothing is gained by sending holes.
    let file = state("disk.raw")?;
    let server = FileServer::start()?;
    let digest = shell(&format!(
        r"{{ head -c 510 /dev/zero; printf '\125\252'; head -c $(((2 << 30) - 512)) /dev/urandom; }} | tee {} | sha256sum | cut -c-64",
        file.display()
    ))?;
    let url = server.put("/disk.raw", Page::File(file));
    let source = json!({"providerClass": "libvirt", "kind": "Url", "ref": "", "importFrom": url, "checksum": format!("sha256:{}", digest.trim())});
    let spec = json!({"osFamily": "linux", "osDistribution": "any", "osVersion": "1", "architecture": "amd64", "sources": [source]});

    let mut ours = Vec::new();
    let mut baseline = Vec::new();
    for _ in 0..ROUNDS {
        let started = Instant::now();
        kubectl.send("create", &object("VMImage", "large", spec.clone()))?;
        kubectl.await_condition("vmi/large", "Ready", "True")?;
        ours.push(started.elapsed());
        kubectl.delete("vmi/large")?;

        let started = Instant::now();
        shell(&format!(
            "export LIBVIRT_DEFAULT_URI=qemu:///system
             curl -sS --noproxy '*' -o /tmp/baseline.raw {url}
             virsh vol-create-as default baseline.raw 2G --allocation 0
             virsh vol-upload --pool default baseline.raw /tmp/baseline.raw"
        ))?;
        baseline.push(started.elapsed());
        std::fs::remove_file("/tmp/baseline.raw")?;
        host.virsh.run("vol-delete baseline.raw default")?;
    }
    let ours = summarise("VMImage to Ready", ours);
    let baseline = summarise("curl and vol-upload", baseline);
    println!(
        "ratio of medians        {:.2} (target: at most 1.5)",
        ours.div_duration_f64(baseline)
    );
    println!(
        "provider's peak memory  {:.1} MiB (target: under 64)",
        provider.memory("VmHWM")? as f64 / 1024.0
    );
    Ok(())
}

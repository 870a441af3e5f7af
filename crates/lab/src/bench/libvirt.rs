//! From `kubectl apply` to Ready, beside `virsh` taking the same steps.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use banlieue_lab::host::Host;
use banlieue_lab::kubectl::{Kubectl, has_condition};
use banlieue_lab::process::shell;
use banlieue_lab::roles::Installation;
use banlieue_lab::state;
use serde_json::json;

const ROUNDS: usize = 11;
const POOL: &str = "/var/lib/libvirt/images";

pub fn run(binary: PathBuf) -> Result<()> {
    let host = Host::start()?;
    host.make_local()?;
    host.add_image("debian.qcow2")?;
    let installation = Installation::start(binary)?;
    let provider = installation.serve_examples()?;
    let kubectl = &installation.cluster.kubectl;

    // The example's VM warms everything up, and gives virsh the very same domain to define.

    kubectl.await_condition("vm/hello", "Ready", "True")?;
    write_baseline_files(&host, kubectl)?;
    let spec = kubectl.get("vm/hello")?["spec"].take();
    kubectl.delete("vm/hello")?;

    let watch = kubectl.watch("vm")?;
    let mut ours = Vec::new();
    let mut baseline = Vec::new();
    for round in 0..ROUNDS {
        let name = format!("bench-{round}");
        let vm = json!({"apiVersion": "banlieue.io/v1alpha1", "kind": "VirtualMachine", "metadata": {"name": name}, "spec": spec});
        let started = Instant::now();
        kubectl.send("apply", &vm)?;
        watch.until(|vm| vm["metadata"]["name"] == *name && has_condition(vm, "Ready", "True"))?;
        ours.push(started.elapsed());
        kubectl.delete(&format!("vm/{name}"))?;
        baseline.push(by_virsh(&host)?);
    }
    let ours = summarise("kubectl apply to Ready", ours);
    let baseline = summarise("virsh, same steps", baseline);
    println!(
        "ratio of medians        {:.2} (target: at most 1.5)",
        ours.div_duration_f64(baseline)
    );

    kubectl.apply(&json!({"apiVersion": "banlieue.io/v1alpha1", "kind": "VirtualMachine", "metadata": {"name": "idle"}, "spec": spec}))?;
    kubectl.await_condition("vm/idle", "Ready", "True")?;
    let roles = [
        ("controller", installation.controller.as_ref()),
        ("operator", installation.operator.as_ref()),
        ("provider", Some(&provider)),
    ];
    for (name, process) in roles.into_iter().filter_map(|(name, process)| Some((name, process?))) {
        let mib = |field| process.memory(field).map(|kib| kib as f64 / 1024.0);
        println!(
            "{name:<23} {:.1} MiB resident with one VM, {:.1} of it heap and stacks",
            mib("VmRSS")?,
            mib("RssAnon")?
        );
    }
    Ok(())
}

fn write_baseline_files(host: &Host, kubectl: &Kubectl) -> Result<()> {
    let folder = state("baseline")?;
    fs::create_dir_all(folder.join("seed"))?;
    let xml = host.virsh.run("dumpxml --inactive default_hello")?;
    let lines = xml
        .lines()
        .filter(|line| !line.contains("<uuid>") && !line.contains("<banlieue:"))
        .map(|line| match line {
            _ if line.contains("disk-os.qcow2") => {
                format!("<source file='{POOL}/baseline.qcow2'/>")
            }
            _ if line.contains("seed.iso") => format!("<source file='{POOL}/baseline.iso'/>"),
            _ => line.replace("default_hello", "baseline"),
        });
    fs::write(folder.join("domain.xml"), lines.collect::<Vec<_>>().join("\n"))?;
    fs::write(folder.join("seed/meta-data"), "instance-id: baseline\n")?;
    Ok(fs::write(
        folder.join("seed/user-data"),
        kubectl.run("get lvm hello -o jsonpath={.spec.userData}")?,
    )?)
}

fn by_virsh(host: &Host) -> Result<Duration> {
    let started = Instant::now();
    shell(
        "cd /run/lab/baseline; export LIBVIRT_DEFAULT_URI=qemu:///system
         xorriso -as mkisofs -quiet -V CIDATA -J -o seed.iso seed
         virsh vol-create-as default baseline.qcow2 4G --format qcow2 --backing-vol debian.qcow2 --backing-vol-format qcow2
         virsh vol-create-as default baseline.iso $(stat -c %s seed.iso)
         virsh vol-upload --pool default baseline.iso seed.iso
         virsh define domain.xml
         virsh start baseline",
    )?;
    let elapsed = started.elapsed();
    for step in [
        "destroy baseline",
        "undefine --nvram baseline",
        "vol-delete baseline.qcow2 default",
        "vol-delete baseline.iso default",
    ] {
        host.virsh.run(step)?;
    }
    Ok(elapsed)
}

/// Prints the spread, and returns the median.
pub fn summarise(name: &str, mut times: Vec<Duration>) -> Duration {
    times.sort();
    let rounds = times.len();
    let [least, median, most] = [0, rounds / 2, rounds - 1].map(|index| times[index]);
    println!(
        "{name:<23} median {} ms ({} to {}, {rounds} rounds)",
        median.as_millis(),
        least.as_millis(),
        most.as_millis()
    );
    median
}

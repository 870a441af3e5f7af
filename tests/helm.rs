//! The chart and the image, on a real node.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use banlieue_lab::cluster::Cluster;
use banlieue_lab::guest::Guest;
use banlieue_lab::host::Host;
use banlieue_lab::http::{FileServer, Page};
use banlieue_lab::kubectl::{has_condition, text};
use banlieue_lab::process::{Daemon, feed, poll, run, shell};
use banlieue_lab::roles::SYSTEM;
use banlieue_lab::{ADDRESS, checkout, state};
use serde_json::{Value, json};

use crate::cli::BINARY;
use crate::cli::guest::User;
use crate::conformance::Hypervisor;
use crate::conformance::volumes::volume;
use crate::environment::artifact;
use crate::facts::{assert_contains, assert_mentions};
use crate::libvirt::Libvirt;
use crate::proxmox::{Proxmox, SharedStorage};
use crate::rig::{Rig, class_spec, image_spec, merged, object, secret};
use crate::services::await_endpoints;

/// The Secret and the Provider with which a pod reaches a host.
fn over_ssh(name: &str, libvirt: &Libvirt) -> Result<[Value; 2]> {
    let (host, address) = (&libvirt.host, libvirt.host.address());
    let login = json!({"sshPrivateKey": host.read("id_ed25519")?, "knownHosts": format!("{address} {}", host.read("host_ed25519.pub")?)});
    let connection = json!({"endpoint": format!("qemu+ssh://ops@{address}/system"), "credentialsRef": {"name": name}});
    let spec = json!({"providerClassRef": {"name": "libvirt"}, "connection": connection});
    Ok([secret(name, login), object("Provider", name, merged(libvirt.provider_spec(), spec))])
}

/// This is part of the next test, because the lab has room for one node.
fn a_pod_reaches_a_vm_before_and_after_a_migration(cluster: &Cluster) -> Result<()> {
    let kubectl = cluster.kubectl.within("reach");
    kubectl.run("create namespace reach")?;
    let mut hosts = Vec::new();
    for name in ["first", "second"] {
        let libvirt = Libvirt::on(Host::start()?.into(), &format!("reach-{name}"))?;
        let [login, provider] = over_ssh(name, &libvirt)?;
        let lan = json!({"name": "lan", "target": {"bridge": "br0"}, "cidrs": ["10.215.0.0/24"]});
        let peer = format!("qemu+tcp://{}/system", libvirt.host.address());
        let joined =
            json!({"libvirt": {"migrationURI": peer}, "capabilities": {"networkClasses": [lan]}});
        kubectl.apply(&json!([login, merged(provider, json!({"spec": joined}))]))?;
        hosts.push(libvirt);
    }
    let on =
        |host| json!({"placement": {"failureDomainSelector": {"matchLabels": {"name": host}}}});
    let spec = json!({"classRef": {"name": "small"}, "imageRef": {"name": "tiny"}});
    kubectl.apply(&object("VirtualMachine", "web", merged(spec, on("first"))))?;
    poll(|| kubectl.run("run client --image=localhost/pause:1"))?;
    let vm = kubectl.await_that("vm/web", |vm| has_condition(vm, "GuestReady", "True"))?;
    let guest = Guest { virsh: hosts[0].host.virsh.clone(), domain: "reach_web".into() };
    guest.run("route add default gw 10.215.0.1; mkdir /www; echo hello >/www/index.html; httpd -p 8080 -h /www </dev/null >/dev/null 2>&1")?;

    let mut expose = Command::new(BINARY);
    run(expose
        .args("expose web --port 80:8080 -n reach --kubeconfig".split(' '))
        .arg(kubectl.kubeconfig()))?;
    let address = text(&kubectl.get("service/web")?["spec"]["clusterIP"]);
    let fetch = || {
        kubectl
            .run(&format!("exec client -- /busybox timeout 20 /busybox wget -qO- http://{address}"))
    };
    await_endpoints(
        &kubectl,
        "web",
        &[format!("web {} true", text(&vm["status"]["addresses"][0]["address"]))],
    )?;
    assert_eq!(poll(fetch)?.trim(), "hello");

    kubectl.patch("vm/web", &json!({"spec": on("second")}))?;
    kubectl.await_that("vm/web", |vm| {
        vm["status"]["scheduled"]["failureDomain"] == "second"
            && ["Ready", "GuestReady", "PlacementValid"]
                .iter()
                .all(|it| has_condition(vm, it, "True"))
    })?;
    assert_eq!(hosts[1].host.virsh.domains()?, ["reach_web"]);
    assert_eq!(poll(fetch)?.trim(), "hello");
    kubectl.run("delete pod/client --force")?;
    kubectl.delete("namespace/reach")
}

/// This too needs the node. `libvirt` is the host of the namespace's Provider.
fn the_example_hooks_keep_haproxy_up_to_date(cluster: &Cluster, libvirt: &Libvirt) -> Result<()> {
    let (kubectl, config) = (cluster.kubectl.within("helm"), state("haproxy.cfg")?);
    let settings = format!("global\n maxconn 64\n stats socket ipv4@{ADDRESS}:9999 level admin\n");
    fs::write(&config, settings + "listen web\n bind 127.0.0.1:9998\n balance roundrobin\n")?;
    let _haproxy = Daemon::start("haproxy", Command::new("haproxy").arg("-f").arg(config))?;
    let servers = || {
        let mut socket = TcpStream::connect((ADDRESS, 9999))?;
        socket.write_all(b"show servers state web\n")?;
        std::io::read_to_string(socket)
    };
    let example = fs::read_to_string(checkout("examples/hooks/haproxy.yaml"))?
        .replace("busybox:1.37", "localhost/pause:1")
        .replace("haproxy.example", ADDRESS)
        .replace("debian-12", "tiny")
        .replace("replicas: 2", "replicas: 1");
    feed(&mut kubectl.command("apply -f -"), example.as_bytes())?;
    kubectl.await_condition("vmset/web", "Ready", "True")?;
    let address = text(&kubectl.get("vm/web-0")?["status"]["addresses"][0]["address"]);
    assert_contains(servers()?, &format!(" web-0 {address} "));

    kubectl.run("delete vmset/web --wait=false")?;
    poll(|| {
        let is_gone = !libvirt.vms()?.iter().any(|vm| vm.name.ends_with("web-0"));
        assert!(!(is_gone && servers()?.contains("web-0")), "the VM went first");
        ensure!(is_gone);
        Ok(())
    })?;
    kubectl.await_gone("vmset/web")
}

#[test]
fn helm_install_and_one_apply_boot_a_guest_that_outlives_upgrade_and_uninstall() -> Result<()> {
    let chart = artifact("BANLIEUE_CHART", checkout("deploy/helm/banlieue"));
    let image = artifact(
        "BANLIEUE_IMAGE",
        Path::new(env!("CARGO_BIN_EXE_banlieue")).with_file_name("image.tar"),
    );
    let mut cluster = Cluster::start()?;
    cluster.add_node(&image)?;
    let system = cluster.kubectl.within(SYSTEM);
    let kubectl = cluster.kubectl.within("helm");
    run(cluster.kubectl.command("apply -f").arg(checkout("deploy/namespace.yaml")))?;
    run(cluster.helm("install --wait").arg(&chart))?;

    let libvirt = Libvirt::prepare("helm")?;
    let host = &libvirt.host;
    let [login, provider] = over_ssh("kvm", &libvirt)?;
    let manifest = json!([
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "helm"}},
        login,
        provider,
        object("VMClass", "small", class_spec()),
        object("VMImage", "tiny", image_spec(&libvirt, "libvirt")),
        object("VirtualMachine", "db", json!({"classRef": {"name": "small"}, "imageRef": {"name": "tiny"}})),
    ]);
    kubectl.apply(&manifest)?;
    kubectl.await_condition("vm/db", "GuestReady", "True")?;
    let guest = Guest { virsh: host.virsh.clone(), domain: "helm_db".into() };
    let boot_id = guest.boot_id()?;

    let provider = kubectl
        .await_that("provider/kvm", |provider| has_condition(provider, "WorkloadReady", "True"))?;
    let workload = text(&provider["status"]["workload"]["deploymentName"]);
    assert_mentions(system.run(&format!("logs deployment/{workload}"))?, &["audit", "create"]);
    let shell_in_pod = system.run(&format!("exec deployment/{workload} -- /bin/sh"));
    assert_contains(shell_in_pod.unwrap_err().to_string(), "no such file");

    // The API server reaches the pod itself.
    let user = User(kubectl.clone());
    assert_contains(user.run("logs db -n helm", 0)?.stdout, "tiny guest is up");
    user.console("db -n helm")?;

    // The pod's own file system is read-only.
    let url = FileServer::start()?.put("/tiny.img", Page::File(state("images/tiny.qcow2")?));
    let sources =
        json!([{"providerClass": "libvirt", "kind": "Url", "ref": "", "importFrom": url}]);
    kubectl.apply(&object(
        "VMImage",
        "imported",
        merged(image_spec(&libvirt, "libvirt"), json!({"sources": sources})),
    ))?;
    kubectl.await_condition("vmi/imported", "Ready", "True")?;
    kubectl.delete("vmi/imported")?;

    the_example_hooks_keep_haproxy_up_to_date(&cluster, &libvirt)?;
    a_pod_reaches_a_vm_before_and_after_a_migration(&cluster)?;

    // An outdated CRD is brought up to date, every pod rolls, and the guest never notices.
    let columns = |crd: Value| crd["spec"]["versions"][0]["additionalPrinterColumns"].clone();
    let crd = "crd/virtualmachines.banlieue.io";
    let current = columns(kubectl.get("crd/virtualmachines.banlieue.io")?);
    kubectl.run(&format!(r#"patch {crd} --type=json -p [{{"op":"remove","path":"/spec/versions/0/additionalPrinterColumns/0"}}]"#))?;
    run(cluster.helm("upgrade --wait --set=logging.format=json").arg(&chart))?;
    assert_eq!(columns(kubectl.get(crd)?), current);
    system.await_that(&format!("deployment/{workload}"), |deployment| {
        deployment["spec"].to_string().contains("--log-format=json")
    })?;
    system.run(&format!("rollout status deployment/{workload} --timeout=300s"))?;
    kubectl.apply(&merged(
        manifest[5].clone(),
        json!({"metadata": {"name": "second"}, "spec": {"desiredPowerState": "PoweredOff"}}),
    ))?;
    kubectl.await_condition("vm/second", "Ready", "True")?;
    assert_eq!(guest.boot_id()?, boot_id);

    run(&mut cluster.helm("uninstall --wait"))?;
    assert_eq!((kubectl.list("vm")?.len(), guest.boot_id()?), (2, boot_id));

    // The plain manifests take over, and a deleted namespace then takes everything along.
    run(cluster
        .kubectl
        .command("apply --server-side --force-conflicts -f")
        .arg(checkout("crds"))
        .arg("-f")
        .arg(checkout("deploy/banlieue.yaml")))?;
    kubectl.delete("namespace/helm")?;
    assert_eq!((libvirt.vms()?, libvirt.files()?), (vec![], vec![]));
    assert!(!system.exists(&format!("deployment/{workload}"))?);
    Ok(())
}

#[test]
fn the_chart_checks_its_values_and_grants_no_wildcard() -> Result<()> {
    let render = |flags: &str| {
        shell(&format!(
            "helm template banlieue {} {flags}",
            checkout("deploy/helm/banlieue").display()
        ))
    };
    assert_contains(render("--set=controller.replica=3").unwrap_err().to_string(), "replica");

    let all = render(
        "--set=monitoring.serviceMonitor=true,monitoring.alerts=true,monitoring.dashboard=true,providerClasses.libvirt=null,providerClasses.edge.backend=libvirt",
    )?;
    for expected in [
        "kind: ServiceMonitor",
        "alert: BanlieueNoLeader",
        "grafana_dashboard",
        "kind: PodDisruptionBudget",
        "name: \"edge\"",
    ] {
        assert_contains(&all, expected);
    }
    assert!(
        !all.contains("name: \"libvirt\"")
            && !all.contains("runAsUser")
            && !all.contains("inventory")
    );
    let fitted = render(
        "--set=env[0].name=HTTPS_PROXY,env[0].value=a,controller.podLabels.team=infra,operator.podAnnotations.note=b \
         --set-json='controller.affinity={\"nodeAffinity\":{}}' --api-versions=clusterctl.cluster.x-k8s.io/v1alpha3/Provider",
    )?;
    assert_eq!(fitted.matches("HTTPS_PROXY").count(), 7, "three roles, the hook and three classes");
    for expected in [r#""team":"infra""#, r#"{"note":"b"}"#, "nodeAffinity", "core: inventory"] {
        assert_contains(&fitted, expected);
    }
    let roles: Vec<_> =
        all.split("\n---\n").filter(|document| document.contains("\nrules:")).collect();
    assert_eq!(roles.len(), 16);
    assert!(roles.iter().all(|role| !role.contains('*')));
    Ok(())
}

#[test]
fn helm_waits_for_a_users_objects_until_they_are_ready() -> Result<()> {
    let rig = Rig::<Proxmox<SharedStorage>>::new("helm-wait")?;
    let install = |release: &str, objects: &[Value], timeout: &str| {
        let chart = state(format!("chart-{release}"))?;
        fs::create_dir_all(chart.join("templates"))?;
        fs::write(chart.join("Chart.yaml"), "apiVersion: v2\nname: apps\nversion: 1.0.0\n")?;
        for (index, object) in objects.iter().enumerate() {
            fs::write(chart.join(format!("templates/{index}.yaml")), format!("{object:#}"))?;
        }
        let mut helm = Command::new("helm");
        helm.env("KUBECONFIG", rig.kubectl.kubeconfig()).args(["install", release]).arg(chart);
        run(helm.args(["--namespace", &rig.name, "--wait", "--timeout", timeout]))
    };
    let claim =
        |name, pool| object("VirtualMachineClaim", name, json!({"poolRef": {"name": pool}}));
    let no_class = json!({"classRef": {"name": "none"}});
    let stuck = [
        rig.vm("classless", no_class.clone()),
        rig.pool("empty", json!({"template": {"spec": no_class}})),
        claim("unserved", "none"),
        // No controller reports on this one at all.
        merged(
            rig.vm("unseen", json!({})),
            json!({"metadata": {"annotations": {"clusterctl.cluster.x-k8s.io/delete-for-move": ""}}}),
        ),
    ];
    let failure = install("stuck", &stuck, "10s").unwrap_err().to_string();
    for object in &stuck {
        assert_contains(&failure, &text(&object["metadata"]["name"]));
    }
    rig.kubectl.send("delete", &json!(stuck))?;

    let pool = rig.pool("ci", json!({"warmReplicas": 1}));
    install(
        "sound",
        &[rig.vm("db", json!({})), pool, claim("job", "ci"), volume("spare", 1)],
        "5m",
    )?;
    assert!(rig.hypervisor.count_running()? >= 2);
    assert_eq!(rig.kubectl.get("vmclaim/job")?["status"]["phase"], "Bound");
    rig.kubectl.delete(&format!("namespace/{}", rig.name))
}

//! Real guests' consoles, logs and screens, as a tenant has them.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use banlieue_lab::guest::Guest;
use banlieue_lab::kubectl::Kubectl;
use banlieue_lab::process::{Daemon, poll, shell};
use banlieue_lab::terminal::Terminal;
use serde_json::{Value, json};

use super::Libvirt;
use super::hosts::{Hosts, SECOND};
use crate::cli::guest::User;
use crate::conformance::Hypervisor;
use crate::conformance::migrations::TwoDomains;
use crate::environment::shared_installation;
use crate::facts::{assert_contains, assert_mentions};
use crate::rig::{Rig, merged, object, secret};

/// The tiny guest has no login. A shell that was started with `&` would ignore Ctrl-C.
pub fn start_shell(guest: &Guest) -> Result<()> {
    let shell = "exec setsid sh -c \"exec sh -i </dev/ttyS0 >/dev/ttyS0 2>&1\"";
    guest.run(&format!("start-stop-daemon -S -b -p /none -x /bin/sh -- -c '{shell}'")).map(drop)
}

/// The answer is not in what is typed, so an echo does not pass for it.
fn calculate(typist: &Terminal, readers: &[&Terminal], number: u32) -> Result<()> {
    typist.press(&format!("echo =$(({number} * 2))=\r"))?;
    [&typist]
        .into_iter()
        .chain(readers)
        .try_for_each(|it| it.expect(&format!("={}=", number * 2)).map(drop))
}

fn serial_logs(libvirt: &Libvirt) -> Result<String> {
    libvirt.host.run("find /var/log/libvirt/qemu -name 'banlieue-*'")
}

#[test]
fn a_tenants_console_outlasts_a_migration_and_the_provider_but_not_its_right_or_its_vm()
-> Result<()> {
    let mut hosts = Hosts::prepare("console")?;
    for index in [0, 1] {
        hosts.configure(index, json!({"namespaceSelector": hosts.rig.tenants()}))?;
    }
    let expose_second = |hosts: &Hosts| {
        hosts.rig.installation.expose_provider(
            &hosts.rig.name,
            SECOND,
            hosts.second_process.as_ref().unwrap(),
        )
    };
    hosts.rig.expose_provider().and(expose_second(&hosts))?;
    let (tenant, other) = (hosts.rig.tenant("a")?, hosts.rig.tenant("b")?);
    let (user, stranger) = (User(tenant.editor()?), User(other.editor()?));
    hosts.set_maintenance(1, Some("Cordon"))?;
    tenant.create(&tenant.vm("db", json!({})))?;
    hosts.set_maintenance(1, None)?;
    start_shell(&tenant.guest("db")?)?;

    // Nobody was attached while it booted.
    assert_contains(user.run("logs db", 0)?.stdout, "tiny guest is up");
    let (mut first, mut second, stalled) =
        (user.console("db")?, user.console("db")?, user.console("db")?);
    shell(&format!("kill -STOP {}", stalled.pid()))?;
    calculate(&first, &[&second], 1)?;
    first.resize(132, 50)?;
    second.press("sh -c 'echo =$((1 + 2))=; exec sleep 1000'\r")?;
    first.expect("=3=")?;
    second.press("\x03")?;
    calculate(&second, &[&first], 2)?;

    // virtlogd rotates the lab's logs at 64 KiB.
    let follower = Daemon::start("logs", &mut user.command("logs db -f --tail 2"))?;
    follower.await_line(0, |line| line.contains("=4="))?;
    first.press("seq 100001 110000\r")?;
    let counted = |lines: Vec<String>| {
        Vec::from_iter(lines.iter().filter_map(|line| line.trim().parse::<u32>().ok()))
    };
    follower.await_line(0, |line| line.trim() == "110000")?;
    let all = Vec::from_iter(100_001..=110_000);
    assert!(counted(follower.lines()) == all && !follower.lines().concat().contains("=2="));
    assert!(counted(user.run("logs db", 0)?.stdout.lines().map(Into::into).collect()) == all);
    assert_contains(second.expect("\n110000\r\n")?, "100001\r\n100002\r\n");

    refuses_whoever_lacks_the_right(&tenant, &user, &stranger)?;
    let editor = format!("system:serviceaccount:{}:editor", tenant.name);
    assert_contains(tenant.await_event("Session")?, &editor);
    let audit = |line: &str| {
        ["audit", "session_start", "Console", &editor].iter().all(|it| line.contains(it))
    };
    hosts.rig.provider_process.as_ref().unwrap().await_line(0, audit)?;
    // A command that no longer renews its session loses it, whether or not it agrees.
    let consoles = || {
        anyhow::Ok(
            tenant
                .kubectl
                .list("virtualmachinesessions")?
                .iter()
                .filter(|it| it["spec"]["purpose"] == "Console")
                .count(),
        )
    };
    poll(|| (consoles()? == 2).then_some(()).context("the stalled viewer still has its session"))?;

    hosts.rig.banlieue("drain host --wait", 0)?;
    for (number, is_restarted) in [(3, false), (4, true)] {
        if is_restarted {
            hosts.start_second().and_then(|()| expose_second(&hosts))?;
        }
        [&first, &second].iter().try_for_each(|it| it.expect("connected to db").map(drop))?;
        calculate(&first, &[&second], number)?;
        follower.await_line(0, |line| line.contains(&format!("={}=", number * 2)))?;
    }
    assert_eq!(follower.lines().iter().filter(|line| line.contains("=6=")).count(), 1);
    assert_eq!(serial_logs(hosts.host(0))?, "");

    first.press("\x1d")?;
    shell(&format!("kill -TERM {}", second.pid()))?;
    assert_eq!([first.await_exit()?, second.await_exit()?], [Some(0), Some(1)]);
    let mut piped = user
        .command("console db")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    piped.stdin.as_ref().unwrap().write_all(b"echo =$((5 * 2))=\n")?;
    let mut answer = BufReader::new(piped.stdout.take().unwrap()).lines();
    assert!(answer.any(|line| line.is_ok_and(|it| it.contains("=10="))));
    assert!(piped.wait()?.success());

    let admin = User(tenant.kubectl.clone());
    let (mut revoked, mut last) =
        (user.console("db")?, admin.console(&format!("db -n {}", tenant.name))?);
    tenant.kubectl.run("delete rolebinding editor")?;
    revoked.expect("forbidden")?;
    tenant.kubectl.delete("vm/db")?;
    last.expect("db has been deleted")?;
    assert_eq!([revoked.await_exit()?, last.await_exit()?], [Some(1); 2]);
    assert_eq!(serial_logs(hosts.host(1))?, "");
    Ok(())
}

fn refuses_whoever_lacks_the_right(
    tenant: &Rig<Libvirt>,
    user: &User,
    stranger: &User,
) -> Result<()> {
    let (kubectl, name) = (&tenant.kubectl, &tenant.name);
    kubectl.run("create serviceaccount viewer")?;
    kubectl.run(&format!(
        "create rolebinding viewer --clusterrole=view --serviceaccount={name}:viewer"
    ))?;
    let viewer = User(Kubectl::new(tenant.installation.kubeconfig_of(name, "viewer")?));
    let sessions = poll(|| viewer.0.list("virtualmachinesessions"))?;
    for command in ["console db", "logs db", "screenshot db", "vnc db", "top"] {
        assert_mentions(viewer.run(command, 1)?.stderr, &["forbidden", "virtualmachinesessions"]);
        assert_mentions(stranger.run(&format!("{command} -n {name}"), 1)?.stderr, &["forbidden"]);
    }
    let spec = json!({"virtualMachineRef": {"name": "db"}, "purpose": "Console", "user": "admin", "tokenHash": "0".repeat(64), "renewals": 0});
    let forged = user.0.apply(&object("VirtualMachineSession", "forged", spec));
    assert_mentions(
        forged.err().context("a forged session was admitted")?.to_string(),
        &["sessions.banlieue.io"],
    );

    // What a session shows of itself does not open it.
    let text = |value: &Value, pointer: &str| {
        value.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned()
    };
    let [session, home, service, hash] =
        ["/metadata/name", "/status/serviceNamespace", "/status/serviceName", "/spec/tokenHash"]
            .map(|it| text(&sessions[0], it));
    let config: Value = serde_json::from_slice(&std::fs::read(viewer.0.kubeconfig())?)?;
    let [server, token] =
        ["/clusters/0/cluster/server", "/users/0/user/token"].map(|it| text(&config, it));
    let answer = |port: &str| {
        shell(&format!(
            "curl -sk --http1.1 -m 60 -o /dev/null -w '%{{http_code}}' -H 'Authorization: Bearer {token}' -H 'Connection: Upgrade' -H 'Upgrade: websocket' \
             -H 'Sec-WebSocket-Version: 13' -H 'Sec-WebSocket-Key: MTIzNDU2Nzg5MDEyMzQ1Ng==' -H 'Banlieue-Token: {hash}' \
             {server}/api/v1/namespaces/{home}/services/https:{service}:{port}/proxy/{name}/{session}"
        ))
    };
    assert_eq!([answer("console")?, answer("8080")?], ["410", "403"]);
    Ok(())
}

#[test]
fn a_screen_is_shown_over_ssh_and_a_guests_use_is_measured() -> Result<()> {
    let name = "libvirt-screen";
    let libvirt = Libvirt::prepare_alone(name)?;
    let rig = Rig::on(shared_installation()?, libvirt, name)?.with_provider()?;
    rig.expose_provider()?;
    let (host, user) = (&rig.hypervisor.host, User(rig.editor()?));
    rig.create(&rig.vm("db", json!({})))?;
    let guest = rig.guest("db")?;

    rig.kubectl.apply(&rig.over_tls()?)?;
    rig.kubectl.await_condition("provider/host", "Ready", "True")?;
    assert_mentions(user.run("vnc db", 1)?.stderr, &["qemu+ssh", "banlieue screenshot"]);
    user.run("screenshot db -f /dev/null", 0)?;
    let address = host.address();
    let login = json!({"sshPrivateKey": host.read("id_ed25519")?, "knownHosts": format!("{address} {}", host.read("host_ed25519.pub")?)});
    rig.kubectl.apply(&secret("ssh", login))?;
    let endpoint = format!("qemu+ssh://ops@{address}/system");
    rig.configure(json!({"connection": {"endpoint": endpoint, "credentialsRef": {"name": "ssh"}, "caBundle": null}}))?;
    assert_mentions(user.run("vnc db", 1)?.stderr, &["vnc.sock", "group"]);
    host.run("sed -i '/^libvirt-qemu:/s/$/ops/' /etc/group")?;
    assert_eq!(user.compare_screens("db")?, [720, 400]);

    guest.run("(while :; do dd if=/dev/zero of=/dev/vda bs=64k seek=8000 count=1 conv=fsync; ping -c1 $(ip route | awk '/default/ {print $3}'); sleep 0.2; done) </dev/null >/dev/null 2>&1 &")?;
    poll(|| {
        let figures = &user.run("top db -o json", 0)?.json()?["db"];
        let within = |name: &str, least: f64, most: f64| {
            figures[name].as_f64().is_some_and(|it| least < it && it < most)
        };
        let is_plausible = within("cpuCores", 0.0, 2.0)
            && within("memoryBytes", 8e6, 6e8)
            && within("diskWriteBytesPerSecond", 1e3, 1e6)
            && figures["diskReadBytesPerSecond"].as_f64()
                < figures["diskWriteBytesPerSecond"].as_f64()
            && within("networkTransmitBytesPerSecond", 0.0, 1e5);
        ensure!(is_plausible, "{figures}");
        Ok(())
    })?;

    rig.banlieue("stop db --force --wait", 0)?;
    assert_contains(user.run("logs db", 0)?.stdout, "tiny guest is up");
    let log = serial_logs(&rig.hypervisor)?;
    // A log that looks like an overlay is only text, and nothing opens the file that it names.
    host.run(&format!(
        "mkfifo /run/trap; rm {log}; qemu-img create -q -u -f qcow -b /run/trap -F raw {log} 1M"
    ))?;
    assert_mentions(user.run("logs db", 0)?.stdout, &["QFI", "/run/trap"]);
    poll(|| (host.virsh.domains()?.len() == 1).then_some(()).context("the reader is left"))?;
    // A start goes on without the log if the host cannot write it.
    host.run(&format!("rm {log}; mkdir {log}"))?;
    rig.set_power("db", "PoweredOn")?;
    assert_mentions(user.run("logs db", 1)?.stderr, &["no log", &log, "virsh edit"]);
    rig.delete_last("db")?;
    // The provider defines the reader for a moment, each time it checks whether the leftover is still there.
    poll(|| host.virsh.domains()?.is_empty().then_some(()).context("a domain is left"))?;
    assert_eq!(rig.kubectl.get("provider/host")?["status"]["leftovers"][0]["path"], log);
    Ok(())
}

#[test]
fn a_log_goes_with_its_vm_or_is_named_and_no_reader_stays() -> Result<()> {
    let name = "libvirt-logs";
    let libvirt = Libvirt::prepare_alone(name)?;
    libvirt.skip_boots()?;
    let mut rig = Rig::on(shared_installation()?, libvirt, name)?.with_provider()?;
    let vm = rig.create(&rig.vm("first", json!({"deletionPolicy": "Retain"})))?;
    let log = serial_logs(&rig.hypervisor)?;
    rig.kubectl.delete("vm/first")?;

    // This is what a provider leaves that dies while it reads the log.
    let reader = log.rsplit('/').next().context("no log")?;
    rig.hypervisor.host.virsh.define(&format!("<domain type='qemu'><name>{reader}</name><memory>1024</memory><os><type>hvm</type></os></domain>"))?;
    rig.start_provider()?;
    let virsh = &rig.hypervisor.host.virsh;
    poll(|| (virsh.domains()?.len() == 1).then_some(()).context("the reader is left"))?;

    rig.create(&merged(rig.adopting("db", &vm.id), json!({"spec": {"deletionPolicy": "Delete"}})))?;
    rig.delete_last("db")?;
    assert_eq!(serial_logs(&rig.hypervisor)?, "");

    let vm = rig.create(&rig.vm("lost", json!({})))?;
    let log = serial_logs(&rig.hypervisor)?;
    rig.banlieue("stop lost --force --wait", 0)?;
    rig.hypervisor.unregister(&vm)?;
    rig.kubectl.delete("vm/lost")?;
    let entry = |provider: &Value| {
        let mut listed = provider["status"]["leftovers"].as_array().into_iter().flatten();
        listed.find(|it| it["path"] == log).cloned()
    };
    let listed = entry(&rig.kubectl.get("provider/host")?).context("the log is not named")?;
    rig.hypervisor.host.run(listed["command"].as_str().context("no command")?)?;
    assert_eq!(serial_logs(&rig.hypervisor)?, "");
    rig.start_provider()?;
    rig.kubectl.await_that("provider/host", |it| entry(it).is_none()).map(drop)
}

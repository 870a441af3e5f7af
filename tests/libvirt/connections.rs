//! The transports, wrong credentials, and a libvirtd that restarts.

use std::sync::Arc;

use anyhow::Result;
use banlieue_lab::host::Host;
use banlieue_lab::kubectl::{condition, has_condition, text};
use banlieue_lab::process::shell;
use serde_json::{Value, json};

use super::Libvirt;
use crate::conformance::Hypervisor;
use crate::environment::shared_installation;
use crate::facts::{assert_contains, assert_mentions, reports};
use crate::rig::{PROVIDER, Rig, config_map, merged, secret};

const THE_PROVIDER: &str = "provider/host";

fn connect(rig: &Rig<Libvirt>, endpoint: &str, more: Value) -> Result<()> {
    let connection =
        merged(json!({"endpoint": endpoint, "credentialsRef": {"name": "login"}}), more);
    rig.kubectl.apply(&rig.provider(json!({"connection": connection})))
}

fn await_refusal(rig: &Rig<Libvirt>, reason: &str, facts: &[&str]) -> Result<String> {
    let names_it =
        |provider: &Value| has_condition(provider, "Ready", reason) && reports(provider, facts);
    Ok(text(&condition(&rig.kubectl.await_that(THE_PROVIDER, names_it)?, "Ready")["message"]))
}

/// Creates and destroys a VM, which also streams its seed.
fn assert_works(rig: &Rig<Libvirt>) -> Result<()> {
    rig.kubectl.await_condition(THE_PROVIDER, "Ready", "True")?;
    rig.create(&rig.stopped_vm("db"))?;
    rig.delete_last("db")
}

#[test]
fn tcp_connects_and_a_wrong_port_is_named() -> Result<()> {
    let rig = Rig::<Libvirt>::new("tcp")?;
    let address = rig.hypervisor.host.address();
    connect(&rig, &format!("qemu+tcp://{address}:22/system"), json!({}))?;
    await_refusal(&rig, "ConnectFailed", &["libvirt"])?;
    connect(&rig, &format!("qemu+tcp://{address}/system"), json!({}))?;
    assert_works(&rig)
}

#[test]
fn tls_checks_both_certificates_and_takes_new_ones() -> Result<()> {
    let rig = Rig::<Libvirt>::new("tls")?;
    let host = &rig.hypervisor.host;
    let other = |file: &str| std::fs::read_to_string(rig.installation.cluster.folder.join(file));
    connect(
        &rig,
        &format!("qemu+tls://{}/system", host.address()),
        json!({"caBundle": {"configMapRef": {"name": "ca"}}}),
    )?;
    await_refusal(&rig, "SecretMissing", &["Secret", "login"])?;

    rig.kubectl.apply(&json!([
        secret("login", json!({"tls.crt": other("server.crt")?})),
        config_map("ca", json!({"ca.crt": other("ca.crt")?}))
    ]))?;
    await_refusal(&rig, "SecretInvalid", &["tls.key", "login"])?;
    rig.kubectl.apply(&secret(
        "login",
        json!({"tls.crt": other("server.crt")?, "tls.key": other("server.key")?}),
    ))?;
    await_refusal(&rig, "Unauthorized", &["spec.connection.caBundle"])?;
    rig.kubectl.apply(&config_map("ca", json!({"ca.crt": host.read("ca.crt")?})))?;
    await_refusal(&rig, "Unauthorized", &["tls_allowed_dn_list"])?;

    let from_windows =
        |file| host.read(file).map(|text| format!("\u{feff}{}", text.replace('\n', "\r\n")));
    rig.kubectl.apply(&secret(
        "login",
        json!({"tls.crt": from_windows("client.crt")?, "tls.key": from_windows("client.key")?}),
    ))?;
    assert_works(&rig)
}

#[test]
fn ssh_checks_the_host_key_and_a_vm_waits_out_wrong_credentials() -> Result<()> {
    let rig = Rig::<Libvirt>::new("ssh")?;
    let host = &rig.hypervisor.host;
    let address = rig.hypervisor.host.address();
    let log_in = |key: &str, known_hosts: &str| {
        rig.kubectl.apply(&secret(
            "login",
            json!({"sshPrivateKey": host.read(key)?, "knownHosts": known_hosts}),
        ))
    };
    log_in("id_ed25519", "")?;
    connect(&rig, &format!("qemu+ssh://ops@{address}/system"), json!({}))?;
    let fingerprint = shell(&format!(
        "ssh-keygen -lf {}/host_ed25519.pub | cut -d' ' -f2",
        host.folder.display()
    ))?;
    let unknown_key = await_refusal(&rig, "Unauthorized", &[&fingerprint, "knownHosts"])?;
    log_in("id_ed25519", &format!("{address} {}", host.read("id_ed25519.pub")?))?;
    // A key that has changed is not described as one that is unknown.
    rig.kubectl.await_that(THE_PROVIDER, |provider| {
        has_condition(provider, "Ready", "Unauthorized")
            && reports(provider, &[&fingerprint, "knownHosts"])
            && condition(provider, "Ready")["message"] != unknown_key
    })?;

    // Hashed, and not the kind of key that the client would ask for first.
    let known_hosts =
        shell(&format!("ssh-keyscan -H -t ecdsa {address}; ssh-keyscan -p 2222 {address}"))?;
    log_in("host_ed25519", &known_hosts)?;
    await_refusal(&rig, "Unauthorized", &["ops", "authorized_keys"])?;
    rig.kubectl.apply(&json!([rig.stopped_vm("db"), rig.stopped_vm("dropped")]))?;
    assert_contains(rig.await_ready("db", "ProviderNotAlive")?, "authorized_keys");
    rig.kubectl.delete("vm/dropped")?;
    rig.assert_nothing_left()?;
    log_in("id_ed25519", &known_hosts)?;
    assert_works(&rig)?;

    log_in("id_rsa", &known_hosts)?;
    connect(&rig, &format!("qemu+ssh://ops@{address}:2222/system"), json!({}))?;
    assert_works(&rig)
}

#[test]
fn libvirtd_restarts_under_a_running_provider_and_guest() -> Result<()> {
    let name = "libvirt-restart";
    let rig = Rig::on(shared_installation()?, Libvirt::on(Arc::new(Host::start()?), name)?, name)?
        .with_provider()?;
    let vm = rig.create(&rig.vm("db", json!({})))?;
    let boot_id = rig.guest("db")?.boot_id()?;
    assert_eq!(rig.hypervisor.proxy().counts().connections, 1);

    rig.hypervisor.host.stop_libvirtd()?;
    rig.kubectl.await_condition(&format!("provider/{PROVIDER}"), "ProviderReachable", "False")?;
    rig.await_ready("db", "Unknown")?;
    rig.hypervisor.host.start_libvirtd()?;
    rig.await_ready("db", "True")?;
    assert_eq!(rig.guest("db")?.boot_id()?, boot_id);

    rig.hypervisor.cut_power(&vm)?;
    rig.hypervisor.await_running(&vm)?;
    assert_eq!(rig.hypervisor.proxy().counts().connections, 2);

    // That another host lacks the domain does not mean that it is gone.
    let elsewhere = Libvirt::prepare("libvirt-elsewhere")?;
    rig.kubectl.apply(&rig.provider(elsewhere.provider_spec()))?;
    assert_mentions(rig.await_ready("db", "ConnectFailed")?, &["endpoint", "banlieue.io/intent"]);
    rig.kubectl.apply(&rig.provider(json!({})))?;
    rig.delete_last("db")
}

#[test]
fn a_restart_of_a_daemon_behind_virtproxyd_is_survived() -> Result<()> {
    let rig = Rig::<Libvirt>::without_boots("modular")?;
    let vm = rig.create(&rig.stopped_vm("db"))?;
    rig.hypervisor.proxy().restart_modular_daemon();
    rig.set_power("db", "PoweredOn")?;
    rig.hypervisor.await_running(&vm)?;
    rig.delete_last("db")
}

//! The way to the API server, and inputs that kubectl takes.

use std::io::{BufRead, BufReader, Write, copy};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::mpsc;
use std::{fs, thread};

use anyhow::{Context, Result};
use banlieue_lab::process::shell;
use banlieue_lab::state;
use serde_json::{Value, json};

use super::{BINARY, Outcome};
use crate::environment::shared_installation;
use crate::facts::assert_contains;

/// A proxy that leads to `server`, whatever it is asked for. It reports each request's first line.
fn start_proxy(server: String) -> Result<(String, mpsc::Receiver<String>)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?.to_string();
    let (sender, requests) = mpsc::channel();
    let tunnel = move |mut client: TcpStream| -> Result<()> {
        let mut head =
            BufReader::new(&client).lines().map_while(Result::ok).take_while(|it| !it.is_empty());
        sender.send(head.next().context("no request")?)?;
        head.for_each(drop);
        let mut server = TcpStream::connect(&server)?;
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        let (mut from, mut to) = (server.try_clone()?, client.try_clone()?);
        thread::spawn(move || copy(&mut from, &mut to));
        thread::spawn(move || copy(&mut client, &mut server));
        Ok(())
    };
    thread::spawn(move || listener.incoming().flatten().for_each(|client| drop(tunnel(client))));
    Ok((address, requests))
}

#[test]
fn proxies_are_used_as_kubectl_does_and_a_wrong_name_is_the_cause_given() -> Result<()> {
    let installation = shared_installation()?;
    let original: Value =
        serde_json::from_slice(&fs::read(installation.cluster.kubectl.kubeconfig())?)?;
    let server = original["clusters"][0]["cluster"]["server"].as_str().context("no server")?;
    let (proxy, requests) = start_proxy(server.replace("https://", ""))?;
    let run = |cluster: Value, variables: &[(&str, &str)]| {
        let mut config = original.clone();
        let own = &mut config["clusters"][0]["cluster"];
        *own = crate::rig::merged(own.take(), cluster);
        fs::write(state("proxied.json")?, config.to_string())?;
        let mut command = Command::new(BINARY);
        command.args(["stop", "absent", "-n", "default"]).env("KUBECONFIG", state("proxied.json")?);
        command.env_remove("no_proxy").env_remove("NO_PROXY").envs(variables.iter().copied());
        anyhow::Ok((
            Outcome::of(&mut command, &Value::Null)?.stderr,
            requests.try_iter().count() > 0,
        ))
    };
    let (answer, _) = run(json!({}), &[])?;
    assert_contains(&answer, "absent");
    let host = server.replace("https://", "").split(':').next().map(String::from);
    let far = json!({"server": "https://cluster.test:6443", "tls-server-name": host});
    assert_eq!(run(far, &[("HTTPS_PROXY", &proxy)])?, (answer.clone(), true));
    assert_eq!(
        run(json!({}), &[("HTTPS_PROXY", &proxy), ("NO_PROXY", "*")])?,
        (answer.clone(), false)
    );
    assert_eq!(
        run(json!({"proxy-url": format!("http://{proxy}")}), &[("NO_PROXY", "*")])?,
        (answer, true)
    );
    assert_contains(run(json!({"tls-server-name": "other.test"}), &[])?.0, "other.test");
    Ok(())
}

#[test]
fn validate_needs_little_memory_for_a_long_key_over_many_values() -> Result<()> {
    let file = state("long-key.yaml")?;
    let (key, values) = ("k".repeat(80_000), "0,".repeat(35_000));
    fs::write(&file, format!("apiVersion: a.test/v1\nkind: A\n? {key}\n: [{values}]\n"))?;
    let peak = shell(&format!(
        "lab-python -c 'import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); \
         print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)' {BINARY} validate -f {}",
        file.display()
    ))?;
    assert!(peak.parse::<u32>()? < 300 << 10, "{peak} KiB");
    Ok(())
}

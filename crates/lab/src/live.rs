//! `make test-live`: the one opening in the lab's isolation, to a backend that the user names.

use std::net::{Shutdown, TcpStream};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io, thread};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use url::Url;

use crate::http::Upstream;
use crate::kubectl::text;
use crate::process::shell;

/// Names the folder that holds the settings and the tunnel.
const FOLDER: &str = "BANLIEUE_LIVE";

/// The user's settings, as `docs/development.md` describes them.
pub struct Live {
    pub settings: Value,
    pub upstream: Upstream,
}

impl Live {
    /// Inside the lab.
    pub fn open() -> Result<Self> {
        let folder = PathBuf::from(
            env::var(FOLDER).ok().filter(|it| !it.is_empty()).context("run make test-live")?,
        );
        let settings: Value = serde_json::from_slice(&fs::read(folder.join("settings.json"))?)?;
        let ca = fs::read_to_string(folder.join("ca.crt"))?;
        Ok(Self {
            upstream: Upstream::new(authority(&settings)?, Some(folder.join("tunnel")), &ca)?,
            settings,
        })
    }
}

/// Outside the lab: runs `command`, with the backend's tests as its last argument, and keeps the tunnel open.
pub fn run(file: &Path, command: &[&str]) -> Result<()> {
    let read =
        |file: &Path| fs::read(file).with_context(|| format!("cannot read {}", file.display()));
    let settings: Value =
        serde_json::from_slice(&read(file)?).context("the settings are not JSON")?;
    let backend = text(&settings["backend"]);
    let authority = authority(&settings)?;
    ensure!(
        ["proxmox", "vsphere"].contains(&backend.as_str()),
        "set backend to proxmox or vsphere"
    );
    let ca = read(&file.with_file_name(settings["caFile"].as_str().context("set caFile")?))?;
    TcpStream::connect(&authority).with_context(|| format!("cannot reach {authority}"))?;

    let folder = PathBuf::from(shell("mktemp -d")?);
    fs::write(folder.join("settings.json"), settings.to_string())?;
    fs::write(folder.join("ca.crt"), ca)?;
    let listener = UnixListener::bind(folder.join("tunnel"))?;
    thread::spawn(move || {
        listener.incoming().flatten().for_each(|inner| drop(join(inner, &authority)))
    });
    let (program, arguments) = command.split_first().context("no command")?;
    let status = Command::new(program)
        .args(arguments)
        .arg(format!("{backend}::live::"))
        .env(FOLDER, &folder)
        .status();
    fs::remove_dir_all(folder)?;
    ensure!(status?.success(), "the tests failed");
    Ok(())
}

fn authority(settings: &Value) -> Result<String> {
    let url =
        Url::parse(&text(&settings["endpoint"])).context("set endpoint to the backend's URL")?;
    Ok(format!("{}:{}", url.host_str().unwrap_or_default(), url.port().unwrap_or(443)))
}

fn join(inner: UnixStream, authority: &str) -> io::Result<()> {
    let outer = TcpStream::connect(authority)?;
    outer.set_nodelay(true)?;
    let from_inner = inner.try_clone()?;
    let to_outer = outer.try_clone()?;
    thread::spawn(move || {
        (io::copy(&mut &from_inner, &mut &to_outer), to_outer.shutdown(Shutdown::Both))
    });
    thread::spawn(move || (io::copy(&mut &outer, &mut &inner), inner.shutdown(Shutdown::Both)));
    Ok(())
}

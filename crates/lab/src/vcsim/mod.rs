//! VMware's simulator of vCenter, its client `govc`, and a front that supplies what it lacks.

mod checker;
mod front;
mod missing;
mod text;
mod vms;

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use serde_json::{Deserializer, Value, json};

pub use self::checker::check_request;
pub use self::front::{Front, Hold};
pub use self::text::method;
use crate::http::certificates;
use crate::kubectl::text;
use crate::process::{Daemon, SHORT_GO_RUN, run, shell};
use crate::state;

pub const USER: &str = "banlieue@vsphere.local";
pub const PASSWORD: &str = "p<a>ss&word";

/// Has the datacenter `DC0` with the datastores `LocalDS_0` to `LocalDS_2`, an empty datastore cluster,
/// `VM Network`, `DC0_DVPG0`, clusters `DC0_C0` and up of two hosts each, and the template `tiny`.
pub struct Vcsim {
    pub address: SocketAddr,
    pub govc: Govc,
    _process: Daemon,
}

fn new_folder() -> Result<PathBuf> {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let folder = state(format!("vcsim/{}", NEXT.fetch_add(1, Ordering::Relaxed)))?;
    // A datastore is as large as its file system.
    shell(&format!("mkdir -p {0}; mount -t tmpfs -o size=100t vcsim {0}", folder.display()))?;
    let lab = certificates()?;
    [("ca", &lab.ca), ("crt", &lab.certificate), ("key", &lab.key)]
        .iter()
        .try_for_each(|(name, pem)| fs::write(folder.join(name), pem))?;
    Ok(folder)
}

impl Vcsim {
    /// `flags` are added to vcsim's, and take their place.
    pub fn start(name: &str, flags: &str) -> Result<Self> {
        let folder = new_folder()?;
        let usual = "-l 127.0.0.1:0 -tlscert crt -tlskey key -api-version 7.0.3.0 -host 2 -standalone-host 0 -vm 0 -ds 3 -pod 1";
        let mut command = Command::new("vcsim");
        command.args(format!("{usual} {flags}").split_whitespace()).args([
            "-username",
            USER,
            "-password",
            PASSWORD,
        ]);
        let process = Daemon::start(
            &format!("vcsim-{name}"),
            command.env("TMPDIR", &folder).current_dir(&folder),
        )?;
        let line = process.await_line(0, |line| line.contains("GOVC_URL"))?;
        let address = line
            .rsplit('@')
            .next()
            .and_then(|rest| rest.split('/').next())
            .context("no address")?
            .parse()?;
        let mut govc = Govc::new(address, &Self::credentials())?;
        govc.environment.push(("GOVC_DATACENTER", "DC0".into()));
        govc.make_template("tiny", "-net.adapter vmxnet3")?;
        Ok(Self { address, govc, _process: process })
    }

    pub fn credentials() -> Value {
        json!({"username": USER, "password": PASSWORD})
    }
}

#[derive(Clone)]
pub struct Govc {
    pub environment: Vec<(&'static str, String)>,
}

impl Govc {
    /// For a server that has the lab's certificate.
    pub fn new(address: SocketAddr, credentials: &Value) -> Result<Self> {
        let folder = new_folder()?;
        let environment = vec![
            ("GOVC_URL", format!("https://{address}/sdk")),
            ("GOVC_USERNAME", text(&credentials["username"])),
            ("GOVC_PASSWORD", text(&credentials["password"])),
            ("GOVC_TLS_CA_CERTS", folder.join("ca").display().to_string()),
            ("GOVMOMI_HOME", folder.display().to_string()),
        ];
        Ok(Self { environment })
    }

    /// `words` are split at white space, and `whole` follow as they are.
    pub fn run(&self, words: &str, whole: &[&str]) -> Result<String> {
        run(Command::new("govc")
            .envs(SHORT_GO_RUN)
            .envs(self.environment.clone())
            .args(words.split_whitespace())
            .args(whole))
    }

    /// The properties of each object that `words` pick, and its reference as `self`.
    pub fn collect(&self, words: &str) -> Result<Vec<Value>> {
        let output = self.run(&format!("object.collect -json {words}"), &[])?;
        let describe = |update: Value| {
            let changes =
                update.get("ChangeSet").unwrap_or(&update).as_array().into_iter().flatten();
            let mut object: Value =
                changes.map(|change| (text(&change["Name"]), change["Val"].clone())).collect();
            object["self"] = json!(format!(
                "{}:{}",
                text(&update["Obj"]["Type"]),
                text(&update["Obj"]["Value"])
            ));
            object
        };
        Ok(Deserializer::from_str(&output)
            .into_iter()
            .map(|update| update.map(describe))
            .collect::<Result<_, _>>()?)
    }

    /// On vcsim: a template with a disk of 1 GiB and one interface.
    pub fn make_template(&self, name: &str, flags: &str) -> Result<()> {
        let create = format!(
            "vm.create -on=false -pool /DC0/host/DC0_C0/Resources -ds LocalDS_0 -disk 1G -m 128 -net DC0_DVPG0 {flags}"
        );
        self.run(&create, &[name])?;
        let made = self.collect("-type m / name config.template")?.into_iter();
        let mut made = made.filter(|vm| vm["name"] == name && vm["config.template"] != true);
        let path = self.path_of(&made.next().context("no such VM")?)?;
        self.run("vm.markastemplate", &[&path]).map(drop)
    }

    /// Most of govc's commands take a path, and no reference.
    pub fn path_of(&self, object: &Value) -> Result<String> {
        Ok(self.run("ls -L", &[&text(&object["self"])])?.trim().into())
    }
}

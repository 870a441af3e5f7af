//! A libvirt host, looked at through `virsh` and its file system.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::Result;
use parking_lot::Mutex;

use crate::process::{Daemon, feed, run};
use crate::{checkout, state};

static NEXT_NUMBER: AtomicU8 = AtomicU8::new(10);

/// Nested machines can advertise a KVM that does not work, so the lab uses it only when asked to.
pub fn uses_kvm() -> bool {
    std::env::var_os("BANLIEUE_LAB_KVM").is_some_and(|value| value == "1")
}

pub struct Host {
    pub number: u8,
    /// Holds the host's keys, its `/run` as `run` and its `/var/lib` as `lib`.
    pub folder: PathBuf,
    pub virsh: Virsh,
    init: Mutex<Daemon>,
}

impl Host {
    /// With this machine's libvirt, or the system that `BANLIEUE_LAB_HOSTS` names.
    pub fn start() -> Result<Self> {
        let named = std::env::var("BANLIEUE_LAB_HOSTS").ok().filter(|name| !name.is_empty());
        Self::start_as(named.as_deref().unwrap_or("own"))
    }

    /// `system` is `own` or `debian13`.
    pub fn start_as(system: &str) -> Result<Self> {
        let number = NEXT_NUMBER.fetch_add(1, Ordering::Relaxed);
        let name = format!("host{number}");
        let kvm = if uses_kvm() { "keep-kvm" } else { "hide-kvm" };
        let init = Daemon::start(
            &name,
            Command::new(checkout("crates/lab/scripts/host.sh")).args([
                &number.to_string(),
                kvm,
                system,
            ]),
        )?;
        init.await_line(0, |line| line == "ok")?;
        let folder = state(name)?;
        Ok(Self {
            number,
            virsh: Virsh::at(folder.join("run/libvirt/libvirt-sock")),
            folder,
            init: init.into(),
        })
    }

    pub fn address(&self) -> String {
        format!("10.213.0.{}", self.number)
    }

    /// An address on the host's own network `default`. DHCP hands out 100 and up.
    pub fn guest_address(&self, last: u8) -> String {
        format!("10.214.{}.{last}", self.number)
    }

    pub fn read(&self, file: &str) -> Result<String> {
        Ok(fs::read_to_string(self.folder.join(file))?)
    }

    /// Runs `ip` in the host's network.
    pub fn ip(&self, words: &str) -> Result<String> {
        run(Command::new("ip")
            .args(["-n", &format!("host{}", self.number)])
            .args(words.split_whitespace()))
    }

    /// Copies one of the lab's images into the default pool, without telling libvirt.
    pub fn add_image(&self, file: &str) -> Result<()> {
        fs::copy(state("images")?.join(file), self.folder.join("lib/libvirt/images").join(file))?;
        Ok(())
    }

    /// Makes `qemu:///system` mean this host, everywhere in the lab.
    pub fn make_local(&self) -> Result<()> {
        Ok(std::os::unix::fs::symlink(self.folder.join("run/libvirt"), "/run/libvirt")?)
    }

    /// Takes QEMU's certificates away, which leaves the host as a new one is.
    pub fn remove_qemu_certificates(&self) -> Result<()> {
        Ok(fs::remove_dir_all(self.folder.join("qemu-tls"))?)
    }

    /// Runs one line of the shell on the host, which may call the functions of `host.sh`.
    pub fn run(&self, line: &str) -> Result<String> {
        let mut init = self.init.lock();
        init.command(&format!("{line} >output"))?;
        Ok(self.read("output")?.trim().into())
    }

    /// Kills every process of the host at once, guests included. Its disks stay.
    pub fn power_off(&self) -> Result<()> {
        self.run("power_off").map(drop)
    }

    pub fn power_on(&self) -> Result<()> {
        self.init.lock().command("power_on")
    }

    /// Cuts or mends the link over which the host is managed. Its guests run on.
    pub fn set_link(&self, is_up: bool) -> Result<()> {
        let state = if is_up { "up" } else { "down" };
        run(Command::new("ip").args(["link", "set", &format!("host{}", self.number), state]))
            .map(drop)
    }

    /// Stops libvirtd. Guests keep running.
    pub fn stop_libvirtd(&self) -> Result<()> {
        self.init.lock().command("stop")
    }

    pub fn start_libvirtd(&self) -> Result<()> {
        self.init.lock().command("start")
    }
}

#[derive(Clone)]
pub struct Virsh {
    pub socket: PathBuf,
}

impl Virsh {
    pub fn at(socket: PathBuf) -> Self {
        Self { socket }
    }

    pub fn uri(&self) -> String {
        format!("qemu+unix:///system?socket={}", self.socket.display())
    }

    /// `words` are split at white space.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new("virsh");
        command.env("LC_ALL", "C").args(["-q", "-c", &self.uri()]).args(words.split_whitespace());
        command
    }

    pub fn run(&self, words: &str) -> Result<String> {
        run(&mut self.command(words))
    }

    pub fn define(&self, xml: &str) -> Result<()> {
        feed(&mut self.command("define /dev/stdin"), xml.as_bytes()).map(drop)
    }

    pub fn domains(&self) -> Result<Vec<String>> {
        Ok(self.run("list --all --name")?.lines().map(Into::into).collect())
    }
}

//! Two real hosts with a Provider each.

use std::sync::Arc;

use crate::conformance::recovery::TwoHosts;
use anyhow::{Context, Result};
use banlieue_lab::guest::Guest;
use banlieue_lab::host::Host;
use banlieue_lab::kubectl::{condition, has_condition, text};
use banlieue_lab::process::Daemon;
use banlieue_lab::roles::Installation;
use serde_json::{Value, json};

use super::Libvirt;
use crate::conformance::migrations::TwoDomains;
use crate::conformance::{Hypervisor, SeenVm};
use crate::rig::{PROVIDER, Rig, merged};

pub const SECOND: &str = "second";
pub const APPROVAL: &str = "banlieue.io/migrate";

pub struct Hosts {
    pub rig: Rig<Libvirt>,
    pub second: Libvirt,
    pub second_process: Option<Daemon>,
}

impl TwoDomains for Hosts {
    type Hypervisor = Libvirt;

    const COPIES_SNAPSHOTS: bool = true;

    fn prepare_in(installation: Arc<Installation>, name: &str) -> Result<Self> {
        Self::of(installation, name, [Host::start()?, Host::start()?])
    }

    fn rig(&self) -> &Rig<Libvirt> {
        &self.rig
    }

    fn domains(&self) -> [(&str, &str); 2] {
        [(PROVIDER, PROVIDER), (SECOND, SECOND)]
    }

    fn vms_by_domain(&self) -> Result<[Vec<&'static str>; 2]> {
        let on = |index| anyhow::Ok(self.vms_on(index)?.iter().map(|vm| vm.power).collect());
        Ok([on(0)?, on(1)?])
    }

    fn write_to_volume(&self) -> Result<()> {
        self.rig.guest("db")?.run("echo precious | dd of=/dev/sda conv=fsync").map(drop)
    }

    fn read_from_volume(&self) -> Result<()> {
        assert_eq!(self.guest(1).run("head -n 1 /dev/sda")?, "precious");
        Ok(())
    }

    fn files(&self) -> Result<usize> {
        Ok(self.host(0).files()?.len() + self.host(1).files()?.len())
    }
}

impl TwoHosts for Hosts {
    /// The disks stay where they are, as on storage that both hosts have.
    fn migrate_by_hand(&self, vm: &SeenVm) -> Result<()> {
        self.second.host.virsh.define(&self.host(0).xml(vm)?)?;
        self.host(0).virsh(&format!("undefine {}", vm.id)).map(drop)
    }
}

impl Libvirt {
    /// A Provider's spec with the network that spans the hosts, and a way for other hosts to reach this one.
    pub fn spec_in_group(&self) -> Value {
        let joined = json!({
            "libvirt": {"migrationURI": format!("qemu+tcp://{}/system", self.host.address())},
            "capabilities": {"networkClasses": [{"name": "lan", "target": {"bridge": "br0"}}]},
        });
        merged(self.provider_spec(), joined)
    }
}

impl Hosts {
    pub fn of(
        installation: Arc<Installation>,
        name: &str,
        [first, second]: [Host; 2],
    ) -> Result<Self> {
        let name = format!("libvirt-{name}");
        let second = Libvirt::on(Arc::new(second), &format!("{name}-2"))?;
        let rig =
            Rig::on(installation, Libvirt::on(Arc::new(first), &name)?, &name)?.with_provider()?;
        let mut hosts = Self { rig, second, second_process: None };
        hosts.join(PROVIDER, hosts.host(0))?;
        hosts.join(SECOND, hosts.host(1))?;
        hosts.start_second()?;
        hosts.rig.kubectl.await_condition(&format!("provider/{SECOND}"), "Ready", "True")?;
        Ok(hosts)
    }

    pub fn join(&self, provider: &str, libvirt: &Libvirt) -> Result<()> {
        let spec = self.rig.provider(libvirt.spec_in_group());
        self.rig.kubectl.apply(&merged(spec, json!({"metadata": {"name": provider}})))
    }

    pub fn host(&self, index: usize) -> &Libvirt {
        [&self.rig.hypervisor, &self.second][index]
    }

    pub fn vms_on(&self, index: usize) -> Result<Vec<SeenVm>> {
        Libvirt { namespace: self.rig.name.clone(), ..self.host(index).clone() }.vms()
    }

    pub fn start_second(&mut self) -> Result<()> {
        self.second_process = None;
        self.second_process =
            Some(self.rig.installation.provider(&self.rig.name, SECOND, "--no-leader-elect")?);
        Ok(())
    }

    pub fn guest(&self, index: usize) -> Guest {
        Guest {
            virsh: self.host(index).host.virsh.clone(),
            domain: format!("{}_db", self.rig.name),
        }
    }

    /// A booted VM on the first host, with a word on its disk. Returns its boot id.
    pub fn boot(&self, spec: Value) -> Result<String> {
        self.set_maintenance(1, Some("Cordon"))?;
        self.rig.create(&self.rig.vm("db", spec))?;
        self.set_maintenance(1, None)?;
        self.rig.guest("db")?.run("echo precious | dd of=/dev/vda bs=1M seek=500 conv=fsync")?;
        self.guest(0).boot_id()
    }

    pub fn assert_runs_only_on(&self, index: usize, boot_id: &str) -> Result<()> {
        let vms_by_domain = self.vms_by_domain()?;
        assert_eq!(
            (
                &vms_by_domain[index][..],
                vms_by_domain[1 - index].len(),
                self.host(1 - index).files()?
            ),
            (&["PoweredOn"][..], 0, vec![])
        );
        let read = "dd if=/dev/vda bs=1M skip=500 count=1 iflag=direct 2>/dev/null | head -n 1";
        assert_eq!(
            [self.guest(index).boot_id()?, self.guest(index).run(read)?],
            [boot_id, "precious"]
        );
        Ok(())
    }

    /// Patches a Provider's spec, and waits until its provider has seen that.
    pub fn configure(&self, index: usize, spec: Value) -> Result<()> {
        let provider = format!("provider/{}", self.domains()[index].0);
        self.rig.kubectl.patch(&provider, &json!({"spec": spec}))?;
        self.rig.kubectl.await_condition(&provider, "Ready", "True").map(drop)
    }

    pub fn set_network(&self, index: usize, target: Value) -> Result<()> {
        let classes = json!([{"name": "lan", "target": target}]);
        self.configure(index, json!({"capabilities": {"networkClasses": classes}}))
    }

    pub fn is_placed_on(&self, vm: &Value, index: usize) -> bool {
        vm["status"]["scheduled"]["failureDomain"] == self.domains()[index].1
    }

    pub fn approve(&self, to: usize) -> Result<()> {
        let approval = json!({"annotations": {APPROVAL: "true"}});
        self.rig.kubectl.patch("vm/db", &json!({"metadata": approval, "spec": self.only_in(to)}))
    }

    /// Approves one migration, and returns the cause if it fails.
    pub fn try_migration(&self, to: usize) -> Result<Option<String>> {
        // The VM still shows the last failure for a moment, but the machine gives each attempt an id.
        let kubectl = &self.rig.kubectl;
        let machine = self.rig.machine("db");
        let earlier = kubectl.get(&machine)?["status"]["move"]["id"].take();
        let has_arrived = |it: &Value| it["spec"]["providerRef"]["name"] == self.domains()[to].0;
        self.approve(to)?;
        let ended = kubectl.await_that(&machine, |it| {
            let last = &it["status"]["move"];
            let has_failed = last["id"] != earlier && last["phase"] == "Failed";
            it["spec"]["moveTo"].is_null() && (has_failed || has_arrived(it))
        })?;
        let cause = text(&ended["status"]["move"]["message"]);
        kubectl.await_that("vm/db", |vm| match has_arrived(&ended) {
            true => self.is_placed_on(vm, to) && has_condition(vm, "Ready", "True"),
            false => {
                has_condition(vm, "Migrating", "MoveFailed")
                    && text(&condition(vm, "Migrating")["message"]).contains(&cause)
            }
        })?;
        Ok((!has_arrived(&ended)).then_some(cause))
    }

    pub fn migrate(&self, to: usize) -> Result<()> {
        assert_eq!(self.try_migration(to)?, None);
        Ok(())
    }

    pub fn refusal(&self, to: usize) -> Result<String> {
        self.try_migration(to)?.context("the VM has migrated")
    }

    /// Begins a migration so slow that it does not end by itself, and waits until it copies.
    pub fn begin_slow_migration(&self, from: usize) -> Result<()> {
        self.configure(from, json!({"libvirt": {"migrationMiBps": 1}}))?;
        self.approve(1 - from)?;
        let is_copying = |vm: &Value| {
            has_condition(vm, "Migrating", "True")
                && text(&condition(vm, "Migrating")["message"]).contains("%")
        };
        self.rig.kubectl.await_that("vm/db", is_copying).map(drop)
    }

    /// Kills the first host's provider, and lets the slow migration from there run to its end.
    pub fn finish_unattended(&mut self) -> Result<()> {
        self.rig.provider_process = None;
        let domain = self.guest(0).domain;
        // The disk's copy has a limit of its own, which libvirt cannot change during a migration.
        let lift = json!({"execute": "block-job-set-speed", "arguments": {"device": "drive-virtio-disk0", "speed": 0}});
        banlieue_lab::process::poll(|| {
            let reply = self.host(0).virsh(&format!("qemu-monitor-command {domain} {lift}"))?;
            anyhow::ensure!(!reply.contains("error"), "{reply}");
            Ok(())
        })?;
        self.host(0).virsh(&format!("migrate-setspeed {domain} 10000"))?;
        banlieue_lab::process::poll(|| {
            anyhow::ensure!(self.vms_by_domain()? == [["PoweredOff"], ["PoweredOn"]]);
            Ok(())
        })
    }
}

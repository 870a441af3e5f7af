//! Rounds of random edits and random faults. After each, the system settles and is checked.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use banlieue_lab::kubectl::{has_condition, text};
use banlieue_lab::replica::Replica;
use serde_json::{Value, json};

use super::operations::{db, perform};
use super::{Campaign, ChaosTarget, RoleUnderTest};
use crate::conformance::{Hypervisor, SeenVm};
use crate::rig::merged;

const STEPS_PER_ROUND: usize = 10;
const NAMES: [&str; 3] = ["a", "b", "c"];
/// They must stay apart, and there are only two failure domains.
const TRIPLETS: [&str; 3] = ["t1", "t2", "t3"];

struct Storm<'a, A: ChaosTarget> {
    campaign: &'a mut Campaign<A>,
    /// What has been applied and not deleted.
    wanted: BTreeSet<&'static str>,
    /// Those of this round, whose names are not free yet.
    deleted: BTreeSet<&'static str>,
    /// The backend's id of each VM, when it was last checked.
    ids: BTreeMap<&'static str, String>,
    /// By the name of the VM that each is in the way of.
    foreign_vms: BTreeMap<&'static str, SeenVm>,
    /// Old leaders, stopped where they stood.
    paused_leaders: Vec<Replica>,
}

pub fn run<A: ChaosTarget>(campaign: &mut Campaign<A>, rounds: usize) -> Result<()> {
    perform(&campaign.target, "create")?;
    campaign.target.stamp_disk()?;
    let hypervisor = campaign.rig().hypervisor.clone();
    let seed = campaign.seed;
    let files = hypervisor.files()?;
    // It has all of our mark, and only its hardware UUID tells it apart.
    let foreign_vms = [("", hypervisor.clone_vm(&campaign.rig().seen("db")?)?)].into();
    let wanted = ["db"].into();
    let deleted = BTreeSet::new();
    let mut storm = Storm {
        campaign,
        wanted,
        deleted,
        ids: BTreeMap::new(),
        foreign_vms,
        paused_leaders: Vec::new(),
    };
    for round in 0..rounds {
        let mut run_round = || {
            if round == 0 {
                storm.toggle_triplets()?;
            }
            (0..STEPS_PER_ROUND).try_for_each(|_| storm.step())?;
            storm.end_faults()?;
            storm.check()?;
            let now = hypervisor.files()?;
            ensure!(files.iter().all(|file| now.contains(file)), "{now:?} are left of {files:?}");
            storm.campaign.target.check_stamp()
        };
        run_round().with_context(|| format!("bout {round}, with SEED={seed}"))?;
    }
    storm.campaign.rig().kubectl.delete("vm --all")?;
    storm.wanted.clear();
    storm.check()?;
    let Storm { campaign, foreign_vms, .. } = storm;
    foreign_vms.values().try_for_each(|vm| campaign.target.destroy_foreign_vm(vm))?;
    ensure!(campaign.target.files()? == 0, "left behind: {:?}", hypervisor.files()?);
    campaign.check_quiet()?;
    campaign.rig().kubectl.delete(&format!("namespace/{}", campaign.rig().name))
}

impl<A: ChaosTarget> Storm<'_, A> {
    fn step(&mut self) -> Result<()> {
        let roles = self.campaign.roles.len();
        let rng = &mut self.campaign.rng;
        let roll = rng.usize(..40);
        let name = NAMES[rng.usize(..NAMES.len())];
        let index = rng.usize(..roles);
        let is_on = rng.bool();
        let mib = 128 * rng.u32(2..5);
        let role = self.campaign.roles[index].name;
        let rig = self.campaign.rig();
        let is_long = self.campaign.is_long;
        match roll {
            0..12 if !self.deleted.contains(name) => {
                self.campaign.note(format_args!("edit apply {name}"))?;
                // A foreign VM's name is taken only in its own failure domain.
                let place = if name == "a" { self.campaign.target.only_in(0) } else { json!({}) };
                rig.kubectl.apply(&rig.vm(name, merged(place, Self::size(is_on, mib))))?;
                self.wanted.insert(name);
            }
            12..16 => {
                self.campaign.note("edit apply db")?;
                rig.kubectl.apply(&merged(
                    db(&self.campaign.target),
                    json!({"spec": Self::size(is_on, mib)}),
                ))?;
            }
            16..21 => self.delete(&[name])?,
            21..24 => self.toggle_triplets()?,
            24..27 => self.toggle_foreign_vm()?,
            27..30 => {
                self.campaign.note(format_args!("fault stale caches of {role}"))?;
                self.campaign.roles[index].kubernetes.stall_watches(true);
            }
            30..32 => {
                self.campaign.note("fault backend restart")?;
                self.campaign.target.restart_backend()?;
            }
            32 if is_long => {
                self.campaign.note("fault API server restart")?;
                rig.installation.cluster.start_api_server()?;
            }
            33 if is_long => self.pause_leader(index)?,
            34 if is_long => {
                self.campaign.note("fault kill of operator")?;
                self.campaign.operator.killer()();
            }
            _ => {
                self.campaign.note(format_args!("fault kill of {role}"))?;
                self.campaign.roles[index].replica.killer()();
            }
        }
        Ok(())
    }

    /// Real guests stay off, as each boot would take both cores for a while.
    fn size(is_on: bool, mib: u32) -> Value {
        let is_on = is_on && !<A::Hypervisor as Hypervisor>::HAS_REAL_GUESTS;
        json!({
            "desiredPowerState": if is_on { "PoweredOn" } else { "PoweredOff" },
            "hardwareOverride": {"memoryMiB": mib},
            "updatePolicy": {"restart": "Automatic"},
        })
    }

    fn delete(&mut self, names: &[&'static str]) -> Result<()> {
        for name in names.iter().filter(|name| self.wanted.remove(**name)) {
            self.campaign.note(format_args!("edit delete {name}"))?;
            self.campaign.rig().kubectl.run(&format!("delete vm/{name} --wait=false"))?;
            self.deleted.insert(name);
        }
        Ok(())
    }

    /// They come while the controller cannot see its own writes.
    fn toggle_triplets(&mut self) -> Result<()> {
        if self.wanted.contains("t1") || self.deleted.contains("t1") {
            return self.delete(&TRIPLETS);
        }
        self.campaign.note("edit apply triplets")?;
        let rig = self.campaign.rig();
        let controller = &self.campaign.roles[0].kubernetes;
        let rule = json!({"antiAffinity": [{"labelSelector": {"matchLabels": {"set": "t"}}, "topologyKey": "name"}]});
        let patch = json!({"metadata": {"labels": {"set": "t"}}, "spec": {"placement": rule, "migrationPolicy": "never"}});
        controller.stall_watches(true);
        rig.kubectl
            .apply(&json!(TRIPLETS.map(|name| merged(rig.stopped_vm(name), patch.clone()))))?;
        controller.stall_watches(false);
        self.wanted.extend(TRIPLETS);
        Ok(())
    }

    /// On Proxmox it takes the lowest free VMID, which may be one that a provider has just chosen.
    fn toggle_foreign_vm(&mut self) -> Result<()> {
        self.campaign.note("fault stranger")?;
        match self.foreign_vms.remove("a") {
            Some(foreign_vm) => self.campaign.target.destroy_foreign_vm(&foreign_vm)?,
            None if self.wanted.contains("a") || self.deleted.contains("a") => {}
            None => drop(
                self.foreign_vms
                    .insert("a", self.campaign.rig().hypervisor.create_foreign_vm("a")?),
            ),
        }
        Ok(())
    }

    fn pause_leader(&mut self, index: usize) -> Result<()> {
        let identity = self.campaign.rng.u64(1..);
        let role = &mut self.campaign.roles[index];
        let name = role.name;
        let old = role.replica.process()?;
        role.kubernetes.stall_watches(false);
        // It may be ending, after a restart of the API server.
        let _ = old.signal("STOP");
        self.paused_leaders.push(std::mem::replace(
            &mut role.replica,
            RoleUnderTest::replica(&role.launch, identity)?,
        ));
        if old.has_ended() {
            self.paused_leaders.pop();
        }
        role.replica.process()?.await_line(0, |line| line.contains("leading"))?;
        self.campaign.note(format_args!("fault paused leader of {name}"))
    }

    /// Old leaders wake up with all that has happened since still to be read.
    fn end_faults(&mut self) -> Result<()> {
        self.campaign.roles.iter().for_each(|role| role.kubernetes.stall_watches(false));
        for leader in self.paused_leaders.drain(..) {
            let process = leader.process()?;
            let has_led = process.lines().iter().any(|line| line.contains("leading"));
            process.signal("CONT")?;
            if has_led {
                process.await_line(0, |line| line.contains("lost the Lease"))?;
            }
        }
        let kubectl = &self.campaign.rig().kubectl;
        for name in std::mem::take(&mut self.deleted) {
            kubectl.await_gone(&format!("vm/{name}"))?;
            self.ids.remove(name);
        }
        Ok(())
    }

    fn check(&mut self) -> Result<()> {
        let rig = self.campaign.rig();
        let mut expected = Vec::new();
        let mut racks = Vec::new();
        for &name in &self.wanted {
            let is_blocked = self.foreign_vms.contains_key(name);
            let is_triplet = TRIPLETS.contains(&name);
            let vm = rig.kubectl.await_that(&format!("vm/{name}"), |vm| {
                (has_condition(vm, "Ready", "True") && has_condition(vm, "Synced", "True"))
                    || (is_blocked && has_condition(vm, "Ready", "VMNameConflict"))
                    || (is_triplet && has_condition(vm, "Ready", "AntiAffinityUnsatisfied"))
                    || has_condition(vm, "Ready", "DuplicateMark")
            })?;
            ensure!(
                !has_condition(&vm, "Ready", "DuplicateMark"),
                "{name} is on the backend twice"
            );
            if has_condition(&vm, "Ready", "True") {
                let provider_id = text(&rig.kubectl.get(&rig.machine(name))?["spec"]["providerID"]);
                let id = provider_id.rsplit('/').next().unwrap_or_default().to_owned();
                ensure!(
                    *self.ids.entry(name).or_insert(id.clone()) == id,
                    "{name} has been made anew"
                );
                expected.push((id, text(&vm["spec"]["desiredPowerState"])));
                racks.extend(is_triplet.then(|| text(&vm["status"]["scheduled"]["failureDomain"])));
            }
        }
        ensure!(
            racks.is_empty() || (racks.len() == 2 && racks[0] != racks[1]),
            "the triplets are in {racks:?}"
        );

        let inventory = self.campaign.target.inventory()?;
        let (foreign_vms, ours): (Vec<_>, Vec<_>) = inventory
            .iter()
            .partition(|vm| self.foreign_vms.values().any(|foreign_vm| foreign_vm == *vm));
        ensure!(
            foreign_vms.len() == self.foreign_vms.len(),
            "{:?} are not all in {inventory:?}",
            self.foreign_vms
        );
        let mut found: Vec<_> =
            ours.iter().map(|vm| (vm.id.clone(), vm.power.to_owned())).collect();
        found.sort();
        expected.sort();
        ensure!(found == expected, "the backend has {ours:?}, not {expected:?}");
        self.campaign.note("judged")
    }
}

//! Spoils each call of each operation in turn. The backend must end up as it does with no fault.

use std::fmt;

use anyhow::{Context, Result, ensure};
use banlieue_lab::proxy::{Call, Effect, Loss, Proxy, Trap};

use super::operations::perform;
use super::{Arena, Campaign};
use crate::conformance::images::Importer;
use crate::conformance::{Hypervisor, SeenVm};

pub const SCENARIOS: [&str; 6] = ["life", "import", "change", "snapshot", "attach", "migrate"];

/// Each leads back to where it began.
fn operations(scenario: &str) -> &'static [&'static str] {
    match scenario {
        "life" => &["create", "delete"],
        "import" => &["import", "remove image"],
        "change" => &["grow", "shrink"],
        "snapshot" => &["snapshot", "restore", "forget"],
        "attach" => &["add volume", "detach", "attach", "detach again", "remove volume"],
        _ => &["move", "move back"],
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mishap {
    CrashBefore,
    CrashAfter,
    LostReply,
    Failure,
}

/// The calls of one sort that one role makes, and what befalls one of them.
#[derive(Clone, Copy)]
struct Lane {
    victim: usize,
    is_to_backend: bool,
    call: Call,
    mishap: Mishap,
}

impl Lane {
    fn is_refusal(&self) -> bool {
        self.is_to_backend && self.mishap == Mishap::Failure
    }
}

impl fmt::Display for Lane {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let server = if self.is_to_backend { "backend" } else { "Kubernetes" };
        write!(
            formatter,
            "{:?} at {server} {}",
            self.mishap,
            if self.call == Call::Change { "write" } else { "read" }
        )
    }
}

/// What the backend's own tools show, without the names that differ from round to round.
#[derive(Debug, PartialEq)]
struct Shape {
    census: [Vec<&'static str>; 2],
    /// How many files, volumes and imported images there are.
    counts: [usize; 3],
    /// Of `db`, while it is in the first domain: its memory, disks, tags and snapshots.
    db: Option<(u64, Vec<u64>, Vec<String>, usize)>,
}

impl<A: Arena> Campaign<A> {
    fn lanes(&self) -> Vec<Lane> {
        use Mishap::*;
        let mut lanes = Vec::new();
        for (victim, role) in self.victims.iter().enumerate() {
            let mut add = |is_to_backend, call, mishaps: &[Mishap]| {
                lanes.extend(mishaps.iter().map(|&mishap| Lane {
                    victim,
                    is_to_backend,
                    call,
                    mishap,
                }));
            };
            add(false, Call::Change, &[CrashBefore, CrashAfter, LostReply, Failure]);
            if role.backend.is_some() {
                add(true, Call::Change, &[CrashBefore, CrashAfter, LostReply, Failure]);
                // A crash at a read is a crash between two writes.
                add(true, Call::Other, &[LostReply, Failure]);
            }
        }
        lanes
    }

    fn arm(&self, lane: Lane, spared: usize) -> &Proxy {
        let victim = &self.victims[lane.victim];
        let (loss, effect) = match lane.mishap {
            Mishap::CrashBefore => (Loss::Request, Effect::Crash(victim.replica.killer())),
            Mishap::CrashAfter => (Loss::Reply, Effect::Crash(victim.replica.killer())),
            Mishap::LostReply => (Loss::Reply, Effect::HangUp),
            Mishap::Failure => (Loss::Request, Effect::Error),
        };
        let proxy =
            victim.backend.as_ref().filter(|_| lane.is_to_backend).unwrap_or(&victim.kubernetes);
        proxy.arm(Trap { call: lane.call, spared, loss, effect });
        proxy
    }

    fn shape(&self, db: Option<&SeenVm>) -> Result<Shape> {
        let (census, hypervisor) = (self.arena.census()?, &self.rig().hypervisor);
        let counts =
            [self.arena.files()?, hypervisor.volumes()?.len(), hypervisor.imported()?.len()];
        let describe = |vm| {
            let hardware = hypervisor.hardware(vm)?;
            anyhow::Ok((
                hardware.memory_mib,
                hardware.disks_gib,
                hardware.tags,
                hypervisor.snapshots(vm)?.len(),
            ))
        };
        Ok(Shape {
            db: db.filter(|_| census[1].is_empty()).map(describe).transpose()?,
            census,
            counts,
        })
    }
}

pub fn run<A: Arena>(campaign: &mut Campaign<A>, scenarios: &[&str]) -> Result<()> {
    // The first VM in a failure domain may leave a copy of the template there.
    for operation in ["create", "delete"] {
        perform(&campaign.arena, operation)?;
    }
    let stranger = campaign.rig().hypervisor.plant_stranger("stranger")?;
    let (mut db, files) = (None, campaign.rig().hypervisor.files()?);
    for scenario in scenarios {
        if db.is_none() && !["life", "import"].contains(scenario) {
            perform(&campaign.arena, "create")?;
            campaign.arena.stamp_disk()?;
            db = Some(campaign.rig().seen("db")?);
        }
        sweep(campaign, operations(scenario), db.as_ref())
            .with_context(|| format!("{scenario}, with SEED={}", campaign.seed))?;
    }
    campaign.check_quiet()?;
    campaign.rig().kubectl.delete("vm --all")?;
    ensure!(
        (campaign.arena.inventory()?, campaign.rig().hypervisor.files()?)
            == (vec![stranger.clone()], files)
    );
    campaign.arena.destroy_stranger(&stranger)
}

fn sweep<A: Arena>(
    campaign: &mut Campaign<A>,
    operations: &[&str],
    db: Option<&SeenVm>,
) -> Result<()> {
    let undisturbed =
        |operation: &&str| perform(&campaign.arena, operation).and_then(|_| campaign.shape(db));
    let shapes: Vec<_> = operations.iter().map(undisturbed).collect::<Result<_>>()?;
    let (lanes, vms) = (campaign.lanes(), campaign.arena.inventory()?);
    // A move makes the files anew, so there only the stamp shows that they are the same.
    let kept =
        if operations[0] == "move" { Vec::new() } else { campaign.rig().hypervisor.files()? };
    // For each operation, the lanes that are left and how many calls to spare in each.
    let mut turns = |_| match campaign.is_long {
        true => lanes.iter().rev().map(|lane| (*lane, 0)).collect(),
        false => Vec::from_iter(
            campaign.dice.choice(&lanes).map(|lane| (*lane, campaign.dice.usize(..2))),
        ),
    };
    let mut queues: Vec<Vec<(Lane, usize)>> = operations.iter().map(&mut turns).collect();
    let mut given_up = Vec::new();
    while queues.iter().any(|queue| !queue.is_empty()) {
        for ((operation, queue), expected) in operations.iter().zip(&mut queues).zip(&shapes) {
            let turn = queue.pop();
            let title = turn.map_or(operation.to_string(), |(lane, spared)| {
                format!(
                    "{operation}: {lane} {} of {}",
                    spared + 1,
                    campaign.victims[lane.victim].name
                )
            });
            let (proxy, start) =
                (turn.map(|(lane, spared)| campaign.arm(lane, spared)), std::time::Instant::now());
            let has_given_up = perform(&campaign.arena, operation).context(title.clone())?;
            let has_sprung = proxy.is_some_and(Proxy::disarm);
            if has_given_up && !(has_sprung && turn.is_some_and(|(lane, _)| lane.is_refusal())) {
                given_up.push(title.clone());
            }
            campaign.note(format_args!(
                "{} {title}{} ({:.1?})",
                if has_sprung { "fault" } else { "plain" },
                if has_given_up { ", asked again" } else { "" },
                start.elapsed()
            ))?;
            queue.extend(
                turn.filter(|_| has_sprung && campaign.is_long)
                    .map(|(lane, spared)| (lane, spared + 1)),
            );

            let (shape, files) = (campaign.shape(db)?, campaign.rig().hypervisor.files()?);
            ensure!(
                shape == *expected,
                "{title} has left {shape:?}, not {expected:?}; the files are {files:?}"
            );
            ensure!(
                kept.iter().all(|file| files.contains(file)),
                "{title} has left {files:?} of {kept:?}"
            );
            db.iter().try_for_each(|_| campaign.arena.check_stamp().context(title.clone()))?;
        }
        let now = campaign.arena.inventory()?;
        ensure!(now == vms, "the VMs are {now:?}, not {vms:?}");
    }
    ensure!(
        given_up.is_empty(),
        "the backend refused nothing, yet these were given up: {given_up:?}"
    );
    Ok(())
}

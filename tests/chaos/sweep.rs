//! Fails each call of each operation in turn. The backend must end up as it does with no fault.

use std::fmt;

use anyhow::{Context, Result, ensure};
use banlieue_lab::proxy::{Call, Effect, Fault, Loss, Proxy};

use super::operations::perform;
use super::{Campaign, ChaosTarget};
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
enum FaultKind {
    CrashBefore,
    CrashAfter,
    LostReply,
    Failure,
}

/// The calls of one kind that one role makes, and what happens to one of them.
#[derive(Clone, Copy)]
struct FaultPoint {
    role: usize,
    is_to_backend: bool,
    call: Call,
    kind: FaultKind,
}

impl FaultPoint {
    fn is_refusal(&self) -> bool {
        self.is_to_backend && self.kind == FaultKind::Failure
    }
}

impl fmt::Display for FaultPoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let server = if self.is_to_backend { "backend" } else { "Kubernetes" };
        write!(
            formatter,
            "{:?} at {server} {}",
            self.kind,
            if self.call == Call::Change { "write" } else { "read" }
        )
    }
}

/// What the backend's own tools show, without the names that differ from round to round.
#[derive(Debug, PartialEq)]
struct BackendState {
    vms_by_domain: [Vec<&'static str>; 2],
    /// How many files, volumes and imported images there are.
    counts: [usize; 3],
    /// Of `db`, while it is in the first domain: its memory, disks, tags and snapshots.
    db: Option<(u64, Vec<u64>, Vec<String>, usize)>,
}

impl<A: ChaosTarget> Campaign<A> {
    fn points(&self) -> Vec<FaultPoint> {
        use FaultKind::*;
        let mut points = Vec::new();
        for (index, role) in self.roles.iter().enumerate() {
            let mut add = |is_to_backend, call, kinds: &[FaultKind]| {
                points.extend(kinds.iter().map(|&kind| FaultPoint {
                    role: index,
                    is_to_backend,
                    call,
                    kind,
                }));
            };
            add(false, Call::Change, &[CrashBefore, CrashAfter, LostReply, Failure]);
            if role.backend.is_some() {
                add(true, Call::Change, &[CrashBefore, CrashAfter, LostReply, Failure]);
                // A crash at a read is a crash between two writes.
                add(true, Call::Other, &[LostReply, Failure]);
            }
        }
        points
    }

    fn arm(&self, point: FaultPoint, spared: usize) -> &Proxy {
        let role = &self.roles[point.role];
        let (loss, effect) = match point.kind {
            FaultKind::CrashBefore => (Loss::Request, Effect::Crash(role.replica.killer())),
            FaultKind::CrashAfter => (Loss::Reply, Effect::Crash(role.replica.killer())),
            FaultKind::LostReply => (Loss::Reply, Effect::HangUp),
            FaultKind::Failure => (Loss::Request, Effect::Error),
        };
        let proxy =
            role.backend.as_ref().filter(|_| point.is_to_backend).unwrap_or(&role.kubernetes);
        proxy.arm(Fault { call: point.call, spared, loss, effect });
        proxy
    }

    fn shape(&self, db: Option<&SeenVm>) -> Result<BackendState> {
        let vms_by_domain = self.target.vms_by_domain()?;
        let hypervisor = &self.rig().hypervisor;
        let counts =
            [self.target.files()?, hypervisor.volumes()?.len(), hypervisor.imported()?.len()];
        let describe = |vm| {
            let hardware = hypervisor.hardware(vm)?;
            anyhow::Ok((
                hardware.memory_mib,
                hardware.disks_gib,
                hardware.tags,
                hypervisor.snapshots(vm)?.len(),
            ))
        };
        Ok(BackendState {
            db: db.filter(|_| vms_by_domain[1].is_empty()).map(describe).transpose()?,
            vms_by_domain,
            counts,
        })
    }
}

pub fn run<A: ChaosTarget>(campaign: &mut Campaign<A>, scenarios: &[&str]) -> Result<()> {
    // The first VM in a failure domain may leave a copy of the template there.
    for operation in ["create", "delete"] {
        perform(&campaign.target, operation)?;
    }
    let foreign_vm = campaign.rig().hypervisor.create_foreign_vm("stranger")?;
    let mut db = None;
    let files = campaign.rig().hypervisor.files()?;
    for scenario in scenarios {
        if db.is_none() && !["life", "import"].contains(scenario) {
            perform(&campaign.target, "create")?;
            campaign.target.stamp_disk()?;
            db = Some(campaign.rig().seen("db")?);
        }
        sweep(campaign, operations(scenario), db.as_ref())
            .with_context(|| format!("{scenario}, with SEED={}", campaign.seed))?;
    }
    campaign.check_quiet()?;
    campaign.rig().kubectl.delete("vm --all")?;
    ensure!(
        (campaign.target.inventory()?, campaign.rig().hypervisor.files()?)
            == (vec![foreign_vm.clone()], files)
    );
    campaign.target.destroy_foreign_vm(&foreign_vm)
}

fn sweep<A: ChaosTarget>(
    campaign: &mut Campaign<A>,
    operations: &[&str],
    db: Option<&SeenVm>,
) -> Result<()> {
    let undisturbed =
        |operation: &&str| perform(&campaign.target, operation).and_then(|_| campaign.shape(db));
    let shapes: Vec<_> = operations.iter().map(undisturbed).collect::<Result<_>>()?;
    let points = campaign.points();
    let vms = campaign.target.inventory()?;
    // A migration recreates the files, so there only the stamp shows that they are the same.
    let kept =
        if operations[0] == "move" { Vec::new() } else { campaign.rig().hypervisor.files()? };
    // For each operation, the lanes that are left and how many calls to spare in each.
    let mut turns = |_| match campaign.is_long {
        true => points.iter().rev().map(|point| (*point, 0)).collect(),
        false => Vec::from_iter(
            campaign.rng.choice(&points).map(|point| (*point, campaign.rng.usize(..2))),
        ),
    };
    let mut queues: Vec<Vec<(FaultPoint, usize)>> = operations.iter().map(&mut turns).collect();
    let mut given_up = Vec::new();
    while queues.iter().any(|queue| !queue.is_empty()) {
        for ((operation, queue), expected) in operations.iter().zip(&mut queues).zip(&shapes) {
            let turn = queue.pop();
            let title = turn.map_or(operation.to_string(), |(point, spared)| {
                format!(
                    "{operation}: {point} {} of {}",
                    spared + 1,
                    campaign.roles[point.role].name
                )
            });
            let proxy = turn.map(|(point, spared)| campaign.arm(point, spared));
            let start = std::time::Instant::now();
            let has_given_up = perform(&campaign.target, operation).context(title.clone())?;
            let was_injected = proxy.is_some_and(Proxy::disarm);
            if has_given_up && !(was_injected && turn.is_some_and(|(point, _)| point.is_refusal()))
            {
                given_up.push(title.clone());
            }
            campaign.note(format_args!(
                "{} {title}{} ({:.1?})",
                if was_injected { "fault" } else { "plain" },
                if has_given_up { ", asked again" } else { "" },
                start.elapsed()
            ))?;
            queue.extend(
                turn.filter(|_| was_injected && campaign.is_long)
                    .map(|(point, spared)| (point, spared + 1)),
            );

            let shape = campaign.shape(db)?;
            let files = campaign.rig().hypervisor.files()?;
            ensure!(
                shape == *expected,
                "{title} has left {shape:?}, not {expected:?}; the files are {files:?}"
            );
            ensure!(
                kept.iter().all(|file| files.contains(file)),
                "{title} has left {files:?} of {kept:?}"
            );
            db.iter().try_for_each(|_| campaign.target.check_stamp().context(title.clone()))?;
        }
        let now = campaign.target.inventory()?;
        ensure!(now == vms, "the VMs are {now:?}, not {vms:?}");
    }
    ensure!(
        given_up.is_empty(),
        "the backend refused nothing, yet these were given up: {given_up:?}"
    );
    Ok(())
}

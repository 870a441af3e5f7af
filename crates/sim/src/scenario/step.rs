//! The steps of a history, and how a seed chooses them.

use std::fmt::{self, Display};

use fastrand::Rng;

type Name = &'static str;

const VMS: [Name; 3] = ["v0", "v1", "v2"];
const VOLUMES: [Name; 2] = ["d0", "d1"];
const DOMAINS: [Name; 3] = ["a-1", "a-2", "b-1"];
const PROVIDERS: [Name; 2] = ["a", "b"];
/// What VMs refer to, as a kind and a name.
pub(super) const REFERENCES: [(Name, Name); 6] = [
    ("ProviderClass", "sim"),
    ("Provider", "a"),
    ("Provider", "b"),
    ("VMClass", "small"),
    ("VMClass", "large"),
    ("VMImage", "tiny"),
];

#[derive(Clone, Debug)]
pub struct Step {
    pub action: Action,
    /// Whether it happens in the second cluster, if there is one by then.
    pub is_in_second_cluster: bool,
    /// How many of a hundred writes meet a fault, until the next step.
    pub fault_percent: u8,
    pub pause_ms: u64,
    /// Each step has its own, so that leaving one out changes the others as little as possible.
    pub seed: u64,
}

/// The first name is a VM's, unless the action says otherwise. One that makes no sense just then does nothing.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    Create(Name, Option<Name>),
    Edit(Name, Change),
    Restart(Name),
    MigrateTo(Name, Name),
    /// With a propagation policy.
    Delete(Name, Name),
    /// As `kubectl replace` with a manifest from Git, which has no annotations and no finalizer.
    Replace(Name),
    DeleteMachine(Name),
    /// Adopts a VM of that name, or else any with no mark.
    Adopt(Name),
    /// Does what the messages about an earlier VM or volume say.
    TakeBack(Name),
    /// A volume's name, its GiB, and whether it is retained.
    ApplyVolume(Name, u32, bool),
    DeleteVolume(Name),
    Snapshot(Name, u8),
    DeleteSnapshot(Name, u8),
    /// With the numbers of the restore and of its snapshot.
    Restore(Name, u8, u8),
    DeleteRestore(Name, u8),
    ScalePool(u32),
    DeletePool,
    /// The claim's number, its time to live, and whether it ends when its guest shuts down.
    Claim(u8, Option<u32>, bool),
    DeleteClaim(u8),
    /// Plays Cluster API, which creates a Machine and then ours.
    CreateNode,
    DeleteNode,
    Drain(Name, bool),
    PauseProvider(Name, bool),
    DeleteReference((Name, Name)),
    ApplyReferences,
    DeleteNamespace,

    Backup,
    /// Loses every object, and restores the backup that many before the last.
    LoseAndRestore(usize),
    RestoreElsewhere(usize),
    /// Loses every object, and applies the manifests again.
    RebuildFromGit,
    /// The second cluster takes over from the first.
    TakeOver,

    /// An administrator acts on one of the VMs that there are, counted round.
    ByHand(usize, AdminAction),
    AddForeignVm(Name, Name),
    RebootHosts(Name),
    Outage(Name, bool),
    FillMemory(Name, bool),
    /// Stops or starts a Provider's process or, with no name, the controller.
    SetRunning(Option<Name>, bool),
    StallWatches,
    ExpireWatches,
}

#[derive(Clone, Copy, Debug)]
pub enum Change {
    Power(Name),
    Cpus(u32),
    DiskGib(u32),
    Class(Name),
    Volume(Name, bool),
    Pause(bool),
    Protect(bool),
    Retain(bool),
    StayOff(bool),
    RestartAutomatically,
    PinTo(Option<Name>),
}

#[derive(Clone, Copy, Debug)]
pub enum AdminAction {
    Migrate(Name),
    Clone,
    Snapshot,
    RemoveSnapshot,
    SetMemory,
    /// The VM goes to a host that no Provider names, and keeps its disks.
    Unregister,
    CutPower,
    ShutDownInGuest,
}

impl Display for Step {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cluster = if self.is_in_second_cluster { " in the second cluster" } else { "" };
        let Self { action, pause_ms, fault_percent, .. } = self;
        write!(formatter, "{action:?}{cluster}, then {pause_ms} ms with {fault_percent}% faults")
    }
}

/// Each history leaves out some groups of actions, so that the rest meet more often.
pub fn history(seed: u64) -> Vec<Step> {
    let mut rng = Rng::with_seed(seed);
    let groups: Vec<_> = GROUPS.iter().filter(|_| rng.u8(..5) < 3).chain([&GROUPS[0]; 2]).collect();
    let vms = &VMS[..rng.usize(1..=VMS.len())];
    let usual_percent = pick(&mut rng, &[0, 10, 25, 40, 40]);
    let opening =
        [Action::ApplyVolume("d0", 1, false), Action::Create("v0", rng.bool().then_some("d0"))];
    let step = |index: usize| {
        let vm = pick(&mut rng, vms);
        Step {
            action: opening
                .get(index)
                .copied()
                .unwrap_or_else(|| pick(&mut rng, &groups)(&mut rng, vm)),
            is_in_second_cluster: rng.bool(),
            fault_percent: if rng.u8(..4) == 0 { 0 } else { usual_percent },
            pause_ms: {
                let longest = pick(&mut rng, &[20, 200, 2000, 2000, 15_000, 40_000]);
                rng.u64(..longest)
            },
            seed: rng.u64(..),
        }
    };
    (0..50).map(step).collect()
}

fn pick<T: Copy>(rng: &mut Rng, all: &[T]) -> T {
    all[rng.usize(..all.len())]
}

/// True one time in three, for states that would otherwise last for half of a history.
fn seldom(rng: &mut Rng) -> bool {
    rng.u8(..3) == 0
}

const GROUPS: [fn(&mut Rng, Name) -> Action; 11] = [
    life,
    edits,
    volumes,
    snapshots,
    pools,
    migrations,
    objects,
    backups,
    admin_actions,
    outages,
    nodes,
];

fn life(rng: &mut Rng, vm: Name) -> Action {
    match rng.u8(..10) {
        0..3 => Action::Create(vm, seldom(rng).then(|| pick(rng, &VOLUMES))),
        3 | 4 => Action::Delete(vm, pick(rng, &["Background", "Background", "Foreground"])),
        5 => Action::Restart(vm),
        6 => Action::TakeBack(vm),
        _ => Action::Edit(
            vm,
            Change::Power(pick(rng, &["PoweredOn", "PoweredOn", "PoweredOff", "Suspended"])),
        ),
    }
}

fn edits(rng: &mut Rng, vm: Name) -> Action {
    let changes = [
        Change::Cpus(rng.u32(1..4)),
        Change::DiskGib(rng.u32(1..4)),
        Change::Class(pick(rng, &["small", "large"])),
        Change::Pause(seldom(rng)),
        Change::Protect(seldom(rng)),
        Change::Retain(rng.bool()),
        Change::StayOff(rng.bool()),
        Change::RestartAutomatically,
    ];
    Action::Edit(vm, pick(rng, &changes))
}

fn volumes(rng: &mut Rng, vm: Name) -> Action {
    let volume = pick(rng, &VOLUMES);
    match rng.u8(..6) {
        0 | 1 => Action::ApplyVolume(volume, rng.u32(1..4), seldom(rng)),
        2 => Action::DeleteVolume(volume),
        _ => Action::Edit(vm, Change::Volume(volume, !seldom(rng))),
    }
}

fn snapshots(rng: &mut Rng, vm: Name) -> Action {
    let number = rng.u8(..2);
    match rng.u8(..6) {
        0 | 1 => Action::Snapshot(vm, number),
        2 => Action::DeleteSnapshot(vm, number),
        3 => Action::DeleteRestore(vm, number),
        _ => Action::Restore(vm, number, rng.u8(..2)),
    }
}

fn pools(rng: &mut Rng, _: Name) -> Action {
    match rng.u8(..8) {
        0..3 => Action::ScalePool(rng.u32(..3)),
        3 => Action::DeletePool,
        4 => Action::DeleteClaim(rng.u8(..2)),
        _ => Action::Claim(rng.u8(..2), seldom(rng).then_some(60), seldom(rng)),
    }
}

fn migrations(rng: &mut Rng, vm: Name) -> Action {
    let domain = pick(rng, &DOMAINS);
    match rng.u8(..4) {
        0 => Action::Drain(domain, rng.bool()),
        1 => Action::Edit(vm, Change::PinTo(rng.bool().then_some(domain))),
        _ => Action::MigrateTo(vm, domain),
    }
}

fn objects(rng: &mut Rng, vm: Name) -> Action {
    match rng.u8(..15) {
        0 | 1 => Action::Replace(vm),
        2 | 3 => Action::DeleteMachine(vm),
        4 => Action::Delete(vm, "Orphan"),
        5 | 6 => Action::Adopt(vm),
        7 | 8 => Action::DeleteReference(pick(rng, &REFERENCES)),
        9 => Action::PauseProvider(pick(rng, &PROVIDERS), seldom(rng)),
        10 => Action::DeleteNamespace,
        _ => Action::ApplyReferences,
    }
}

fn backups(rng: &mut Rng, vm: Name) -> Action {
    match rng.u8(..12) {
        0..5 => Action::Backup,
        5 | 6 => Action::LoseAndRestore(rng.usize(..3)),
        7 => Action::RestoreElsewhere(rng.usize(..3)),
        8 => Action::RebuildFromGit,
        9 => Action::TakeOver,
        _ => Action::TakeBack(vm),
    }
}

fn admin_actions(rng: &mut Rng, vm: Name) -> Action {
    use AdminAction::*;
    let migrate = Migrate(pick(rng, &DOMAINS));
    let all = [
        migrate,
        migrate,
        Clone,
        Snapshot,
        RemoveSnapshot,
        SetMemory,
        Unregister,
        CutPower,
        ShutDownInGuest,
    ];
    match rng.u8(..10) {
        0 => Action::AddForeignVm(vm, pick(rng, &PROVIDERS)),
        _ => Action::ByHand(rng.usize(..6), pick(rng, &all)),
    }
}

fn outages(rng: &mut Rng, _: Name) -> Action {
    let site = pick(rng, &PROVIDERS);
    match rng.u8(..9) {
        0 => Action::RebootHosts(site),
        1 | 2 => Action::Outage(site, seldom(rng)),
        3 => Action::FillMemory(site, rng.bool()),
        4 | 5 => Action::SetRunning((!seldom(rng)).then_some(site), !seldom(rng)),
        6 => Action::ExpireWatches,
        _ => Action::StallWatches,
    }
}

fn nodes(rng: &mut Rng, _: Name) -> Action {
    match rng.u8(..5) {
        0 => Action::DeleteNode,
        1 => Action::DeleteMachine(super::manifests::NODE),
        _ => Action::CreateNode,
    }
}

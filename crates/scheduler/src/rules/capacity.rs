//! Whether there is room. A figure that a Provider does not report sets no limit.

use banlieue_api::provider::{Capacity, Scheduling, StorageCapacity};
use std::collections::BTreeSet;
use std::sync::Arc;

use super::{FilterResult, require};
use crate::ledger::Load;
use crate::map::SpaceId;
use crate::rejection::Rejection;
use crate::view::View;
use crate::{Candidate, Size};

/// How much of one resource is left, and how much an empty place would have.
#[derive(Clone, Copy)]
pub struct Room {
    pub left: i64,
    pub whole: i64,
}

/// What a failure domain has left to give out.
pub struct Usage {
    pub guests: i64,
    pub cpus: Option<Room>,
    pub memory_mib: Option<Room>,
    /// By storage class.
    pub storage_gib: Vec<(String, Room)>,
}

impl Usage {
    pub fn of(place: Candidate<'_>) -> Self {
        let limits = &place.layout.limits;
        let nothing = Size::default();
        let classes =
            place.domain().attributes.capacity.iter().flat_map(|capacity| &capacity.storage);
        let spaces = classes.filter_map(|class| {
            let space = place.layout.space(&class.storage_class)?;
            Some((class.storage_class.clone(), room(space, place)))
        });
        Self {
            guests: place.load().vms + limits.other_vms,
            cpus: cpus(&nothing, place),
            memory_mib: memory(&nothing, place).map(|room| room.after(-limits.overhead_mib)),
            storage_gib: spaces.collect(),
        }
    }
}

impl Room {
    fn after(self, taken: i64) -> Self {
        Self { left: self.left - taken, ..self }
    }

    pub fn share(self) -> f64 {
        self.left as f64 / self.whole.max(1) as f64
    }
}

/// What a failure domain has for placed VMs, after overcommit, reserves and other guests.
#[derive(Default)]
pub struct Limits {
    cpus: Option<Room>,
    memory_mib: Option<Room>,
    overhead_mib: i64,
    pub other_vms: i64,
    /// The part of the other guests that carries a mark of ours.
    marked_cpus: i64,
    marked_memory_mib: i64,
}

impl Limits {
    pub fn new(capacity: &Capacity, settings: &Scheduling) -> Self {
        let or = |figure: Option<u32>, default| i64::from(figure.unwrap_or(default));
        let room = |whole, others| Room { left: whole - others, whole };
        let cpus = capacity.cpus.map(|cpus| {
            room(i64::from(cpus) * or(settings.cpu_overcommit_ratio, 4), or(capacity.other_cpus, 0))
        });
        let memory_mib = capacity.memory_mib.or(capacity.memory_available_mib).map(|total| {
            let usable =
                i64::from(total) - or(settings.memory_reserve_mib, default_reserve_mib(total));
            let whole = usable * or(settings.memory_overcommit_percent, 100) / 100;
            room(whole, capacity.other_memory_mib().into())
        });
        let overhead_mib = or(capacity.memory_overhead_mib_per_vm, 0);
        Self {
            cpus,
            memory_mib,
            overhead_mib,
            other_vms: or(capacity.other_vms, 0),
            marked_cpus: or(capacity.marked_cpus, 0),
            marked_memory_mib: or(capacity.marked_memory_mib, 0),
        }
    }
}

/// A host needs memory for its own system, and more with many guests. A small host keeps less, so
/// that it can still run some.
fn default_reserve_mib(total_mib: u32) -> u32 {
    (total_mib / 16).max(1024).min(total_mib / 4)
}

/// One storage, which several classes and failure domains may share.
pub struct Space {
    /// What may be given out of all of it, and of what was free.
    whole_gib: i64,
    free_gib: i64,
    /// The disks that the free figure already reflects.
    created_gib: i64,
    pub placed_gib: i64,
    /// The disks of a VM that is left out while it is being checked. Unlike deleted disks, they
    /// still use their space.
    pub excluded_gib: i64,
    /// This storage as each Provider that reaches it has it, if there are several.
    twins: Option<Arc<BTreeSet<SpaceId>>>,
}

impl Space {
    pub fn new(storage: &StorageCapacity, settings: &Scheduling) -> Self {
        let reserve = i64::from(storage.total_gib)
            * i64::from(settings.storage_reserve_percent.unwrap_or(10));
        let ratio = i64::from(settings.storage_overcommit_ratio.unwrap_or(1));
        let usable = |gib: u32| ((i64::from(gib) * 100 - reserve) * ratio).div_euclid(100);
        let (whole_gib, free_gib) = (usable(storage.total_gib), usable(storage.free_gib));
        Self { whole_gib, free_gib, created_gib: 0, placed_gib: 0, excluded_gib: 0, twins: None }
    }

    pub fn measure(&mut self, storage: &StorageCapacity, settings: &Scheduling) {
        let Self { whole_gib, free_gib, .. } = Self::new(storage, settings);
        (self.whole_gib, self.free_gib) = (whole_gib, free_gib);
    }

    /// Adds the disks of one class in one failure domain.
    pub fn join(&mut self, storage: &StorageCapacity, placed_gib: i64) {
        self.created_gib += i64::from(storage.made_gib);
        self.placed_gib += placed_gib;
    }

    /// `same` includes this space.
    pub fn join_twins(&mut self, same: &Arc<BTreeSet<SpaceId>>) {
        match &mut self.twins {
            Some(known) => Arc::make_mut(known).extend(same.iter()),
            None => self.twins = Some(same.clone()),
        }
    }

    pub fn twins(&self) -> impl Iterator<Item = SpaceId> {
        self.twins.iter().flat_map(|all| all.iter().copied())
    }

    fn uncreated_gib(&self) -> i64 {
        (self.placed_gib - self.created_gib).max(-self.excluded_gib)
    }
}

/// All our disks must fit the whole, since thin ones grow. Those not yet created must fit what is free.
fn room(space: SpaceId, place: Candidate<'_>) -> Room {
    let spaces = &place.view.map.spaces;
    let own = &spaces[space];
    let others = || own.twins().filter(|twin| *twin != space);
    let all = || others().map(|twin| &spaces[twin]).chain([own]);
    let placed: i64 = all().map(|it| it.placed_gib).sum();
    let uncreated: i64 = all().map(Space::uncreated_gib).sum();
    Room { left: (own.whole_gib - placed).min(own.free_gib - uncreated), whole: own.whole_gib }
}

/// What other Providers have placed on the same host, beyond the `reported` part that this one has seen.
fn unreported(place: Candidate<'_>, reported: i64, part: impl Fn(&Load) -> i64) -> i64 {
    let View { map, ledger, .. } = place.view;
    let twins = place.layout.twins().map(|twin| part(&ledger.loads[map.domains[twin].id]));
    (twins.sum::<i64>() - reported).max(0)
}

/// The memory that would be left with the VM there.
pub fn memory(size: &Size, place: Candidate<'_>) -> Option<Room> {
    let limits = &place.layout.limits;
    let load = place.load();
    let overhead = (load.vms + 1) * limits.overhead_mib;
    let of_twins = unreported(place, limits.marked_memory_mib, |load| load.memory_mib);
    Some(
        limits
            .memory_mib?
            .after(load.memory_mib + of_twins + i64::from(size.memory_mib) + overhead),
    )
}

pub fn cpus(size: &Size, place: Candidate<'_>) -> Option<Room> {
    let limits = &place.layout.limits;
    let of_twins = unreported(place, limits.marked_cpus, |load| load.cpus);
    Some(limits.cpus?.after(place.load().cpus + of_twins + i64::from(size.cpus)))
}

/// What would be left behind each disk's storage class.
pub fn storage<'a>(size: &'a Size, place: Candidate<'_>) -> impl Iterator<Item = (&'a str, Room)> {
    size.disks.iter().enumerate().filter_map(move |(index, (class, gib))| {
        let space = place.layout.space(class)?;
        let earlier = size.disks[..index]
            .iter()
            .filter(|(class, _)| place.layout.space(class) == Some(space));
        let taken = earlier.fold(i64::from(*gib), |sum, (_, gib)| sum + i64::from(*gib));
        Some((class.as_str(), room(space, place).after(taken)))
    })
}

fn is_enough(room: Room) -> bool {
    room.left >= 0
}

fn check_width<'a>(size: &Size, place: Candidate<'_>) -> FilterResult<'a> {
    let Some(capacity) = &place.domain().attributes.capacity else { return Ok(()) };
    let within = |count, limit: Option<u32>| {
        require(limit.is_none_or(|limit| count <= limit), Rejection::CpusPerVm(count))
    };
    within(size.most_cpus(), capacity.max_cpus_per_vm)?;
    within(size.cpus, capacity.max_active_cpus_per_vm)
}

/// A disk needs no room on a storage that its VM's `home` shares.
pub fn check<'a>(
    size: &'a Size,
    place: Candidate<'_>,
    home: Option<Candidate<'_>>,
) -> FilterResult<'a> {
    let stays = |class| home.is_some_and(|home| home.shares_storage(place, class));
    check_width(size, place)?;
    require(memory(size, place).is_none_or(is_enough), Rejection::Memory)?;
    require(cpus(size, place).is_none_or(is_enough), Rejection::Cpus)?;
    storage(size, place).try_for_each(|(class, room)| {
        require(is_enough(room) || stays(class), Rejection::Storage(class))
    })
}

/// On a host that is over its limit, a VM may still keep or reduce what it has.
pub fn check_growth<'a>(size: &'a Size, held: &Size, place: Candidate<'_>) -> FilterResult<'a> {
    if size.most_cpus() > held.most_cpus() {
        check_width(size, place)?;
    }
    require(
        size.memory_mib <= held.memory_mib || memory(size, place).is_none_or(is_enough),
        Rejection::Memory,
    )?;
    require(size.cpus <= held.cpus || cpus(size, place).is_none_or(is_enough), Rejection::Cpus)?;
    storage(size, place).try_for_each(|(class, room)| {
        require(
            size.gib_of(class) <= held.gib_of(class) || is_enough(room),
            Rejection::Storage(class),
        )
    })
}

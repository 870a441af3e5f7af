//! What a site holds.

use std::collections::BTreeMap;

use banlieue_api::common::PowerState;
use banlieue_api::identity::Identity;
pub(super) use banlieue_provider::Result;
use banlieue_provider::{BackendError, ErrorKind, Hardware, Mark, VolumeMark};

/// By name.
pub type Sites = BTreeMap<String, SiteState>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SiteState {
    pub nodes: Vec<String>,
    /// Whether starts are refused for lack of memory.
    pub is_full: bool,
    /// The nodes that are too old to take any VM from another.
    pub outdated_nodes: Vec<String>,
    /// Whether its backend lacks every optional capability.
    pub has_only_core: bool,
    /// How often a provider has asked for a VM to run.
    pub starts: usize,
    /// By UUID.
    pub vms: BTreeMap<String, Domain>,
    /// By file name, which a migration keeps.
    pub disks: BTreeMap<String, Disk>,
    /// Set if other sites have the same disks.
    pub pool: Option<super::failover::SharedPool>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Domain {
    pub name: String,
    pub node: String,
    pub mark: Option<Mark>,
    pub power: PowerState,
    pub was_shut_down_by_guest: bool,
    /// All but the disks and the volumes.
    pub hardware: Hardware,
    pub drives: Vec<Drive>,
    pub snapshots: BTreeMap<String, Snapshot>,
    pub current_snapshot: Option<String>,
    /// The id of the migration that is running.
    pub migration: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Drive {
    /// The disk's name in the spec, or the volume's tag.
    pub name: String,
    pub is_volume: bool,
    pub file: String,
}

/// The content of each file.
pub type Snapshot = BTreeMap<String, Vec<u64>>;

#[derive(Clone, Debug, PartialEq)]
pub struct Disk {
    /// Tells it from a disk that was made again under the same name.
    pub serial: u64,
    pub gib: u32,
    /// Every write that a guest has made, in order.
    pub data: Vec<u64>,
    pub mark: Option<VolumeMark>,
}

pub(super) fn fail<T>(kind: ErrorKind, message: impl Into<String>) -> Result<T> {
    Err(BackendError::new(kind, message))
}

impl Domain {
    /// A clone has its original's mark, and no owner.
    pub fn owner(&self, uuid: &str) -> Option<&Identity> {
        self.mark.as_ref().filter(|mark| mark.is_on(uuid)).map(|mark| &mark.identity)
    }

    pub fn stop(&mut self, by_guest: bool) {
        if self.power != PowerState::PoweredOff {
            self.power = PowerState::PoweredOff;
            self.was_shut_down_by_guest = by_guest;
        }
    }
}

impl SiteState {
    /// A VM that no migration has locked. Whose it is, the reconciler has to know.
    pub(super) fn idle_vm(&mut self, uuid: &str) -> Result<&mut Domain> {
        match self.vms.get_mut(uuid) {
            None => fail(ErrorKind::Gone, format!("there is no VM {uuid}")),
            Some(vm) if vm.migration.is_some() => fail(ErrorKind::Busy, "the VM is migrating"),
            Some(vm) => Ok(vm),
        }
    }

    pub fn user_of(&self, file: &str) -> Option<&Domain> {
        self.vms.values().find(|vm| vm.drives.iter().any(|drive| drive.file == file))
    }

    /// Makes a blank disk unless the file exists.
    pub(super) fn make_disk(&mut self, file: &str, gib: u32) {
        let blank = || Disk { serial: fastrand::u64(..), gib, data: Vec::new(), mark: None };
        self.disks.entry(file.into()).or_insert_with(blank);
    }

    /// Gives the VM `clone` what a snapshot has in the disks of the same names.
    pub(super) fn copy_disks(
        &mut self,
        (original, name): (&String, &str),
        clone: &str,
    ) -> Result<()> {
        let original = self.idle_vm(original)?.clone();
        let Some(snapshot) = original.snapshots.get(name) else {
            return fail(ErrorKind::MissingReference, "the snapshot has gone");
        };
        for drive in self.idle_vm(clone)?.drives.clone() {
            let theirs = original.drives.iter().find(|it| it.name == drive.name);
            if let Some(data) = theirs.and_then(|it| snapshot.get(&it.file)) {
                self.disks.entry(drive.file).and_modify(|disk| disk.data.clone_from(data));
            }
        }
        Ok(())
    }

    pub(super) fn take_snapshot(&mut self, uuid: &str, name: &str) -> Result<()> {
        let drives = self.idle_vm(uuid)?.drives.clone();
        let content =
            |drive: Drive| Some((drive.file.clone(), self.disks.get(&drive.file)?.data.clone()));
        let snapshot = drives.into_iter().filter_map(content).collect();
        let vm = self.idle_vm(uuid)?;
        vm.snapshots.insert(name.into(), snapshot);
        vm.current_snapshot = Some(name.into());
        Ok(())
    }
}

/// Puts a VM and its disks on a node of any site, in one step.
pub(super) fn relocate(
    sites: &mut Sites,
    uuid: &str,
    [from, to]: [&str; 2],
    node: &str,
) -> Option<()> {
    let is_shared = sites.get(from)?.shares_pool_with(sites.get(to)?);
    let source = sites.get_mut(from)?;
    let vm = source.vms.remove(uuid)?;
    source.withdraw(uuid, from);
    let disks = Vec::from_iter(
        vm.drives
            .iter()
            .filter(|_| !is_shared)
            .filter_map(|it| source.disks.remove_entry(&it.file)),
    );
    let target = sites.get_mut(to)?;
    target.disks.extend(disks);
    target.vms.insert(uuid.into(), Domain { node: node.into(), migration: None, ..vm });
    Some(())
}

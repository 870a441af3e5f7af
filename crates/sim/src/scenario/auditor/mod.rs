//! Holds each change that a provider makes to a hypervisor against the promises.
//!
//! It compares the sites before and after, and takes what was asked for from the API server's record of
//! who deleted what. It calls none of the product's decisions, so it does not share their mistakes.

mod deletions;

use std::collections::{BTreeMap, BTreeSet};

use banlieue_api::common::PowerState;
use banlieue_api::identity::Identity;
use banlieue_api::names::annotation;
use serde_json::Value;

use super::tenancy::{self, FileOwners, Layout};
use super::users::{CLAIM, MACHINE, RESTORE, SNAPSHOT, VM, VOLUME};
use crate::hypervisor::{Disk, Domain, Sites};
use crate::kubernetes::{ApiServer, items, text};
use crate::world::World;

type Verdict = Result<(), String>;

#[derive(Default)]
pub struct Auditor {
    pub layout: Layout,
    /// Whether a VM has been adopted, which may be larger than its class says.
    pub has_adopted: bool,
    file_owners: FileOwners,
    /// Whether a cluster has been restored or rebuilt, and so may know less than has happened.
    pub has_lost_objects: bool,
    /// Whether the second cluster has been told to take over.
    pub has_handed_over: bool,
    /// Whether a Provider may have been missing for a while, so that nobody could look on its site.
    pub has_deleted_provider: bool,
    /// The UUIDs of the VMs that an administrator has migrated.
    pub migrated_by_hand: BTreeSet<String>,
    /// The cluster that made or adopted each VM and file, by UUID or name.
    holders: BTreeMap<String, usize>,
    /// Each cluster, with the ids of the VMs that it was asked to destroy.
    deletions: BTreeSet<(usize, String)>,
    /// The ids of those that must be destroyed, because their objects had our finalizer by then.
    pub due_deletions: BTreeSet<(usize, String)>,
    /// Each VM's UUID, with the names of the restores that have discarded its data.
    restores: BTreeSet<(String, String)>,
    /// The ids of the VMs that have run.
    have_run: BTreeSet<String>,
    /// The names of the VMs whose guests have shut themselves down.
    have_shut_down: BTreeSet<String>,
    /// The ids of the VMs that were deleted while they had no machine, which may be left and named.
    pub lacked_machine: BTreeSet<String>,
    /// The ids of the claims that have ended, or that a user has ended.
    ended_claims: BTreeSet<String>,
    /// The VMVolume that each file was made for.
    volumes: BTreeMap<String, String>,
    /// The disks of VMs that were unregistered when their destruction may have begun.
    half_destroyed: BTreeSet<String>,
}

pub(super) fn vms(sites: &Sites) -> impl Iterator<Item = (&String, &String, &Domain)> + Clone {
    sites.iter().flat_map(|(name, site)| site.vms.iter().map(move |(uuid, vm)| (name, uuid, vm)))
}

fn vm<'a>(sites: &'a Sites, uuid: &str) -> Option<&'a Domain> {
    sites.values().find_map(|site| site.vms.get(uuid))
}

fn disks(sites: &Sites) -> BTreeMap<&String, &Disk> {
    sites.values().flat_map(|site| &site.disks).collect()
}

pub(super) fn id_of(object: &Value) -> &str {
    text(&object["metadata"]["annotations"][annotation::MACHINE_ID])
}

fn claim_of(object: &Value) -> &str {
    text(&object["metadata"]["annotations"][annotation::CLAIM_ID])
}

fn deleted_by<'a>(api: &'a ApiServer, object: &Value) -> &'a str {
    api.deleted_by.get(text(&object["metadata"]["uid"])).map_or("", String::as_str)
}

fn is_deleted_on_purpose(api: &ApiServer, object: &Value) -> bool {
    matches!(deleted_by(api, object), "user" | "Namespace")
}

/// The object of this kind whose record names a file or a snapshot.
fn recording<'a>(api: &'a ApiServer, kind: &'static str, what: &str) -> Option<&'a Value> {
    api.of_kind(kind)
        .map(|(_, object)| &**object)
        .find(|object| text(&object["metadata"]["annotations"][annotation::RECORD]).contains(what))
}

impl World {
    /// Each running guest writes to each of its disks.
    pub(crate) fn let_guests_write(&mut self) {
        let Some(auditor) = &mut self.auditor else { return };
        for site in self.sites.values_mut() {
            for (uuid, vm) in &site.vms {
                let owner = vm.owner(uuid);
                auditor
                    .have_shut_down
                    .extend(owner.filter(|_| vm.was_shut_down_by_guest).map(|it| it.name.clone()));
                if vm.power == PowerState::PoweredOn {
                    auditor.have_run.extend(owner.map(|owner| owner.id.clone()));
                    for drive in &vm.drives {
                        site.disks
                            .entry(drive.file.clone())
                            .and_modify(|disk| disk.data.push(fastrand::u64(..)));
                    }
                }
            }
        }
    }
}

impl Auditor {
    pub fn new(layout: Layout) -> Self {
        Self { layout, ..Self::default() }
    }

    pub(crate) fn check_change(
        &mut self,
        cluster: usize,
        api: &ApiServer,
        before: &Sites,
        after: &Sites,
    ) -> Verdict {
        self.note_deletions(cluster, api);
        self.file_owners.check(before, after)?;
        // A quota that is restored or created again may reach the controller after the VMs do.
        if self.layout == Layout::Shared
            && !(self.has_lost_objects || self.has_deleted_provider || self.has_adopted)
        {
            self.layout.tenants().iter().try_for_each(|it| tenancy::check_quota(api, it, after))?;
        }
        for (_, uuid, new) in vms(after) {
            let old = vm(before, uuid);
            if let Some(owner) =
                new.owner(uuid).filter(|_| old.is_none_or(|old| old.owner(uuid).is_none()))
            {
                let files = new.drives.iter().map(|drive| drive.file.clone());
                self.holders.extend(files.chain([uuid.clone()]).map(|it| (it, cluster)));
                if old.is_none() {
                    self.check_new_vm(cluster, api, owner, before)?;
                }
            }
            if let Some(drive) = new
                .drives
                .iter()
                .find(|it| vms(after).filter(|(.., vm)| vm.drives.contains(it)).count() > 1)
            {
                return Err(format!("only ours: two VMs have the disk {}", drive.file));
            }
        }
        for (_, uuid, old) in vms(before).filter(|(_, uuid, old)| vm(after, uuid) != Some(old)) {
            self.check_changed_vm(cluster, api, uuid, old, vm(after, uuid))?;
        }
        let (old_disks, new_disks) = (disks(before), disks(after));
        for file in new_disks.keys().filter(|file| !old_disks.contains_key(*file)) {
            self.check_new_disk(cluster, api, file, &old_disks)?;
        }
        let mut reverted = BTreeSet::new();
        for (file, old) in old_disks.iter().filter(|(file, old)| new_disks.get(*file) != Some(old))
        {
            let user =
                vms(before).find(|(.., vm)| vm.drives.iter().any(|drive| drive.file == **file));
            self.check_holder(cluster, user.map_or(file, |(_, uuid, _)| uuid))?;
            match (new_disks.get(file), user) {
                (None, _) if !old.data.is_empty() => self.check_removal(
                    cluster,
                    api,
                    file,
                    user.and_then(|(_, uuid, vm)| vm.owner(uuid)),
                )?,
                (Some(new), Some((_, uuid, vm))) if !new.data.starts_with(&old.data) => {
                    reverted.insert((uuid, vm.owner(uuid).map(|it| (&it.namespace, &it.name))));
                }
                _ => {}
            }
        }
        reverted.into_iter().try_for_each(|(uuid, name)| self.check_revert(api, uuid, name))
    }

    fn check_holder(&self, cluster: usize, what: &str) -> Verdict {
        match self.holders.get(what) {
            Some(holder) if *holder == cluster || self.has_handed_over => Ok(()),
            holder => Err(format!(
                "only ours: cluster {cluster} has changed {what}, which cluster {holder:?} holds"
            )),
        }
    }

    fn is_asked(&self, cluster: usize, owner: Option<&Identity>) -> bool {
        owner.is_some_and(|owner| self.deletions.contains(&(cluster, owner.id.clone())))
    }

    fn check_new_vm(
        &self,
        cluster: usize,
        api: &ApiServer,
        owner: &Identity,
        before: &Sites,
    ) -> Verdict {
        if self.have_run.contains(&owner.id) && !self.has_lost_objects {
            return Err(format!("never blank: {} has run, and was made again", owner.name));
        }
        // A cluster cannot know of a VM on a site that it has no Provider for, or that has only just come there.
        let could_know = |site: &str, uuid: &str| {
            api.get("Provider", self.layout.home(), site).is_some()
                && !self.migrated_by_hand.contains(uuid)
        };
        let earlier = vms(before).find(|(site, uuid, vm)| {
            vm.owner(uuid)
                .is_some_and(|it| it.has_same_name(owner) && self.have_run.contains(&it.id))
                && could_know(site, uuid)
                && self.holders.get(*uuid) == Some(&cluster)
        });
        earlier.map_or(Ok(()), |(site, ..)| {
            Err(format!("exactly one: {} is on {site}, and was made again", owner.name))
        })
    }

    fn check_changed_vm(
        &self,
        cluster: usize,
        api: &ApiServer,
        uuid: &str,
        old: &Domain,
        new: Option<&Domain>,
    ) -> Verdict {
        let Some(owner) = old.owner(uuid) else {
            let is_adoption = new
                .is_some_and(|new| Domain { mark: old.mark.clone(), ..new.clone() } == *old)
                && api.of_kind(MACHINE).any(|(_, machine)| machine["spec"]["adoptID"] == uuid);
            return if is_adoption {
                Ok(())
            } else {
                Err(format!("only ours: {} has no mark, and was changed", old.name))
            };
        };
        self.check_holder(cluster, uuid)?;
        let claim = |vm: &Domain| vm.mark.as_ref()?.state.claim.clone();
        if let Some(id) = claim(old).filter(|id| !self.ended_claims.contains(id))
            && new.is_none_or(|new| new.mark.is_some() && claim(new).as_ref() != Some(&id))
        {
            return Err(format!("only deletion destroys: {} was taken from its claim", old.name));
        }
        if self.is_asked(cluster, Some(owner)) {
            return Ok(());
        }
        let Some(new) = new else {
            return match self.have_run.contains(&owner.id) {
                true => Err(format!("only deletion destroys: {} was removed", old.name)),
                false => Ok(()),
            };
        };
        let is_meant = |name: &str| {
            recording(api, SNAPSHOT, name).is_some_and(|it| deleted_by(api, it) == "user")
        };
        match old
            .snapshots
            .iter()
            .find(|(name, content)| new.snapshots.get(*name) != Some(content) && !is_meant(name))
        {
            Some((name, _)) => {
                Err(format!("only deletion destroys: {} has lost its snapshot {name}", old.name))
            }
            None => Ok(()),
        }
    }

    fn check_new_disk(
        &mut self,
        cluster: usize,
        api: &ApiServer,
        file: &str,
        others: &BTreeMap<&String, &Disk>,
    ) -> Verdict {
        self.holders.insert(file.into(), cluster);
        let Some(volume) = recording(api, VOLUME, file) else { return Ok(()) };
        let name = &["namespace", "name"].map(|part| text(&volume["metadata"][part])).join("/");
        let has_data = |other: &String| {
            others.get(other).is_some_and(|disk| !disk.data.is_empty() && disk.mark.is_some())
        };
        let mut earlier = self
            .volumes
            .iter()
            .filter(|(other, of)| *of == name && self.holders.get(*other) == Some(&cluster));
        if let Some((earlier, _)) = earlier.find(|(other, _)| has_data(other)) {
            return Err(format!(
                "never blank: {name} has data in {earlier}, and was given a new disk"
            ));
        }
        self.volumes.insert(file.into(), name.into());
        Ok(())
    }

    fn check_removal(
        &self,
        cluster: usize,
        api: &ApiServer,
        file: &str,
        user: Option<&Identity>,
    ) -> Verdict {
        let is_meant = match self.volumes.contains_key(file) {
            true => recording(api, VOLUME, file).is_some_and(|volume| {
                is_deleted_on_purpose(api, volume)
                    && volume["spec"]["deletionPolicy"] != "Retain"
                    && user.is_none()
            }),
            // A disk with no VM may be in use on a host that no Provider names.
            false => self.is_asked(cluster, user) || self.half_destroyed.contains(file),
        };
        if is_meant {
            Ok(())
        } else {
            Err(format!("only deletion destroys: the data in {file} was removed"))
        }
    }

    fn check_revert(
        &mut self,
        api: &ApiServer,
        uuid: &str,
        name: Option<(&String, &String)>,
    ) -> Verdict {
        let mut begun = api.of_kind(RESTORE).filter(|(key, restore)| {
            name.is_some_and(|(namespace, name)| {
                key.namespace == *namespace && restore["spec"]["virtualMachineRef"]["name"] == *name
            }) && items(&restore["metadata"]["finalizers"])
                .contains(&banlieue_api::names::finalizer::RESTORE.into())
        });
        match begun.any(|(key, _)| self.restores.insert((uuid.into(), key.name.clone()))) {
            true => Ok(()),
            false => Err(format!(
                "only a restore discards: {name:?} went back, though no restore of a new name asks for it"
            )),
        }
    }
}

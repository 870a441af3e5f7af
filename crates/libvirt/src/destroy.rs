//! Removes a machine's volumes, and then its domain.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::new_disk::STAGING;
use banlieue_api::identity::{is_volume_tag, volume_tag_in};
use banlieue_provider::{BackendError, During, bail, unless_gone};

use crate::dependants::{check_unlocked, dependant, domain_using};
use crate::domain::{DomainMark, Drive, directory, is_machine_file, rescue};
use crate::listing::Listing;
use crate::observe::state;
use crate::own_vm::OwnVm;
use crate::rpc::{Connection, Domain, Keep, Volume};
use crate::session::Session;
use crate::storage::delete_files;
use crate::{MachineScope, Result, serial_log, volume};

/// What is to be removed.
#[derive(Default)]
struct Removal<'a> {
    own: Option<&'a OwnVm<'a>>,
    paths: Vec<String>,
    /// Files whose names begin so go too. With a domain, only those in its own pools do.
    prefix: Option<&'a str>,
    /// The VMVolumes whose marks go if no file of theirs stays.
    tags: Vec<&'a str>,
    keep: Keep,
}

/// Everything is checked before anything is removed.
pub async fn machine(
    session: &Arc<Session>,
    scope: &MachineScope<'_>,
    domain: Option<&Domain>,
) -> Result<()> {
    let prefix = scope.identity.file_prefix();
    let Some(domain) = domain else { return volumes_named(session, scope, &prefix).await };
    let own = read_unless_migrated(session, scope, domain).await?;
    Removal::of_machine(&own, &prefix).run(session, scope).await
}

/// Fails if [`machine`] would.
pub async fn check(
    session: &Arc<Session>,
    scope: &MachineScope<'_>,
    domain: &Domain,
) -> Result<()> {
    let own = read_unless_migrated(session, scope, domain).await?;
    let prefix = scope.identity.file_prefix();
    Removal::of_machine(&own, &prefix).check(session, scope).await.map(drop)
}

pub async fn volumes_named(
    session: &Session,
    scope: &MachineScope<'_>,
    prefix: &str,
) -> Result<()> {
    let tags = Vec::from_iter(volume_tag_in(prefix));
    Removal { prefix: Some(prefix), tags, ..Removal::default() }.run(session, scope).await
}

/// Removes a domain that another host has taken over, with only those files that were copied.
/// `shared` has the disks, CDs and nvram that the other host uses where they are.
pub async fn migrated(own: &OwnVm<'_>, shared: &BTreeSet<String>, shares_tpm: bool) -> Result<()> {
    let shares_nvram = own.stored.nvram.as_ref().is_some_and(|path| shared.contains(path));
    let keep = Keep { nvram: shares_nvram, tpm: shares_tpm };
    Removal { keep, ..Removal::of_copied(own, shared) }.run(&own.session, own.scope).await
}

/// Fails if [`migrated`] would.
pub async fn check_migrated(own: &OwnVm<'_>, shared: &BTreeSet<String>) -> Result<()> {
    let removal = Removal::of_copied(own, shared);
    if removal.paths.is_empty() {
        Ok(())
    } else {
        removal.check(&own.session, own.scope).await.map(drop)
    }
}

async fn read_unless_migrated<'a>(
    session: &Arc<Session>,
    scope: &'a MachineScope<'a>,
    domain: &Domain,
) -> Result<OwnVm<'a>> {
    if session.rpc.domain_state(domain).await? == (state::SHUT_OFF, state::MIGRATED) {
        let cause = "the domain was migrated, and another host may use its disks";
        return Err(BackendError::deletion_blocked(cause, "migrate it back, or undefine it here"));
    }
    OwnVm::read(session.clone(), scope, domain).await
}

/// The machine's files that the domain uses, with the overlays on them, which are of no use alone.
pub fn files_of(own: &OwnVm<'_>) -> Vec<String> {
    let mut paths = Vec::new();
    for drive in own.drives() {
        let layers: Vec<_> = drive.files().collect();
        let lowest = layers.iter().rposition(|file| own.mark.owns(file));
        // An overlay that is none of the machine's disks is someone else's.
        let is_own = drive.disk.is_some() || own.mark.owns(&drive.path);
        let count = lowest.filter(|_| is_own).map_or(0, |index| index + 1);
        paths.extend(layers.into_iter().take(count));
    }
    let hidden = rescue::hidden_files(&own.stored_xml);
    let others = own.stored.firmware_files.iter().chain(&hidden).map(String::as_str);
    // The layers of an adopted domain may have an earlier machine's names.
    let layers = own.stored.layers.iter().flat_map(|layers| &layers.files);
    let layers = layers.filter(|(path, it)| {
        !is_volume_tag(&it.disk) && (own.mark.owns(path) || is_machine_file(path))
    });
    paths.extend(
        layers
            .map(|(path, _)| path.as_str())
            .filter(|path| !paths.contains(path))
            .collect::<Vec<_>>(),
    );
    paths.into_iter().chain(others.filter(|it| own.mark.owns(it))).map(Into::into).collect()
}

impl<'a> Removal<'a> {
    fn of_machine(own: &'a OwnVm<'a>, prefix: &'a str) -> Self {
        Self { own: Some(own), paths: files_of(own), prefix: Some(prefix), ..Self::default() }
    }

    fn of_copied(own: &'a OwnVm<'a>, shared: &BTreeSet<String>) -> Self {
        let mut paths = files_of(own);
        let drives = &own.stored.drives;
        for drive in drives.iter().filter(|drive| drive.is_private_disk()) {
            if drive.volume_tag().is_some() {
                paths.extend(drive.files().map(String::from));
            } else if drive.disk.is_some() {
                paths.push(drive.path.clone());
            }
        }
        let layers = own.stored.layers.iter().flat_map(|layers| layers.files.keys());
        paths.extend(layers.filter(|path| volume_tag_in(path).is_some()).cloned());
        let staying = Vec::from_iter(own.drives().filter(|drive| shared.contains(&drive.path)));
        let stays = |path: &String| {
            let layer = own.stored.layers.iter().find_map(|layers| layers.files.get(path));
            // The disks of a VM that has layers are all shared, or all copied.
            let is_layer = layer.is_some() && staying.iter().any(|drive| drive.is_private_disk());
            is_layer
                || shared.contains(path)
                || staying.iter().any(|it| it.files().any(|file| file == path))
        };
        paths.retain(|path| !stays(path));
        let copied = drives.iter().filter(|drive| !shared.contains(&drive.path));
        let tags = copied.filter_map(Drive::volume_tag).collect();
        Self { own: Some(own), paths, tags, ..Self::default() }
    }

    /// The files to remove, if all of them can go, and the listing that they were found in.
    async fn check(
        &self,
        session: &Session,
        scope: &MachineScope<'_>,
    ) -> Result<(Vec<Volume>, Listing)> {
        let rpc = &session.rpc;
        let domain = self.own.map(|own| &own.domain);
        // Domains are read before the pools as well as after, or one that gives way to an overlay
        // meanwhile would be missed along with the overlay.
        let paths = Vec::from_iter(self.paths.iter().map(String::as_str));
        let earlier = domain_using(rpc, &paths, None, domain).await?;
        let listing = list_storage(rpc, scope, &self.paths).await?;
        let (mut files, others): (Vec<_>, Vec<_>) =
            listing.volumes().cloned().partition(|volume| {
                let has_prefix = self.prefix.is_some_and(|prefix| volume.name.starts_with(prefix));
                self.paths.contains(&volume.key)
                    || has_prefix
                        && (domain.is_none()
                            || volume.name.ends_with(STAGING)
                            || is_in_own_pool(scope, &self.paths, volume))
            });
        let found: Vec<_> = files.iter().map(|volume| volume.key.as_str()).collect();
        if let Some((other, path)) = earlier.filter(|(_, path)| found.contains(&path.as_str())) {
            return Err(in_use(&format!("the domain {other} also uses {path}")));
        }
        if !files.is_empty()
            && let Some(cause) = dependant(rpc, &found, others, domain).await?
        {
            return Err(in_use(&cause));
        }
        if let Some(cause) =
            session.user_elsewhere(scope.provider, &listing, &found, domain).await?
        {
            return Err(in_use(&cause));
        }
        for path in &self.paths {
            let pool = &listing.pool_holding(path)?.pool.name;
            let is_mounted = listing.is_populated(path, &files)
                || listing.beside(path).any(|volume| found.contains(&&*volume.key));
            if let Some(own) = self.own.filter(|own| !is_mounted && expects_files(&own.mark)) {
                bail!(
                    MissingReference,
                    "storage pool {pool} shows neither {path} nor any other file of the VM, as if its file system were not mounted; mount it, or if the files are gone for good, run virsh undefine {}",
                    own.domain.name
                );
            }
        }
        for tag in &self.tags {
            let marks = volume::marks_without_file(&listing, tag, &files);
            files.extend(marks);
        }
        Ok((files, listing))
    }

    async fn run(&self, session: &Session, scope: &MachineScope<'_>) -> Result<()> {
        let rpc = &session.rpc;
        let (files, listing) = self.check(session, scope).await?;
        if let Some(OwnVm { domain, mark, .. }) = self.own {
            let present = unless_gone(rpc.domain_state(domain).await)?;
            // libvirtd forgets that it migrated a domain away when it restarts, or fails to start it.
            let may_have_left =
                matches!(present, Some((state::SHUT_OFF, state::FORGOTTEN | state::FAILED)));
            if may_have_left && mark.common.finished && mark.migration.is_none() {
                check_unlocked(rpc, &files).await?;
            }
            // If we are interrupted, the next try must not take a pool that we emptied for one
            // that is not mounted.
            if expects_files(mark)
                && !self.paths.iter().all(|path| listing.is_populated(path, &files))
            {
                let mark = DomainMark { is_being_deleted: true, ..mark.clone() };
                session.write_mark(&rpc.domain_with(domain.uuid).await?, Some(&mark)).await?;
            }
            if present.is_some_and(|(code, _)| code != state::SHUT_OFF) {
                unless_gone(rpc.force_off(domain).await).during("stop the domain")?;
            }
        }
        delete_files(rpc, &files).await?;
        if let Some(own) = self.own {
            // One that we created may have had a log in the past.
            let may_have_log =
                own.stored.serial_log.is_some() || scope.blueprint.settings.adopt_id.is_none();
            if may_have_log
                && !own.mark.has_stuck_log
                && !serial_log::delete(session, own.domain.uuid, &own.stored).await?
                && self.prefix.is_some()
            {
                let mark =
                    DomainMark { is_being_deleted: true, has_stuck_log: true, ..own.mark.clone() };
                session.write_mark(&rpc.domain_with(own.domain.uuid).await?, Some(&mark)).await?;
                bail!(Busy, "the serial log cannot be deleted, and is first listed as a leftover");
            }
            unless_gone(rpc.undefine_keeping(&own.domain, self.keep).await)
                .during("undefine the domain")?;
        }
        Ok(())
    }
}

fn expects_files(mark: &DomainMark) -> bool {
    mark.common.finished && !mark.is_being_deleted
}

pub fn is_pool_of(scope: &MachineScope<'_>, name: &str) -> bool {
    let spec = &scope.machine.spec;
    spec.pool == name || spec.disks.iter().any(|disk| spec.pool_for(disk) == name)
}

/// Whether the spec names the volume's pool, or one of the domain's `files` is in it. Any other pool
/// may hold someone's backup under the name of the original.
pub fn is_in_own_pool(scope: &MachineScope<'_>, files: &[String], volume: &Volume) -> bool {
    is_pool_of(scope, &volume.pool)
        || files.iter().any(|file| directory(file) == directory(&volume.key))
}

/// Every pool is listed, since the spec may have named others when the volumes were created.
pub async fn list_storage(
    rpc: &Connection,
    scope: &MachineScope<'_>,
    paths: &[String],
) -> Result<Listing> {
    if let Some(pool) = rpc.pools(false).await?.iter().find(|it| is_pool_of(scope, &it.name)) {
        bail!(
            MissingReference,
            "storage pool {} is not active, so its volumes cannot be removed; run virsh pool-start",
            pool.name
        );
    }
    Listing::read(rpc, |pool| {
        is_pool_of(scope, &pool.pool.name) || paths.iter().any(|path| pool.holds(path))
    })
    .await
}

fn in_use(cause: &str) -> BackendError {
    BackendError::deletion_blocked(cause, "detach or delete that")
}

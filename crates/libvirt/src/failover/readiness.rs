//! Whether a highly available VM can fail over, and what it needs for that. One that cannot gets
//! autostart instead. It never has both, or its host could start it again after it has left.

use std::collections::BTreeSet;

use banlieue_api::common::{Firmware, PowerState};
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::random_tag;
use banlieue_provider::{ApplyMode, Edit, Hardware, Result, Setting, bail, best_effort};

use super::{saved, was_given_up};
use crate::MachineScope;
use crate::domain::{Definition, DomainMark, FailoverRecord, directory};
use crate::folder::Folder;
use crate::listing::Listing;
use crate::migration::nvram;
use crate::own_vm::OwnVm;
use crate::rpc::Domain;
use crate::session::Session;
use crate::shared::TPM_DIRECTORY;

enum Readiness {
    /// It is not highly available, or its first disk is on this host alone.
    Local,
    Hindered(String),
    Ready {
        directory: String,
        must_move_nvram: bool,
    },
    /// It was ready, and its pool does not show its disk now. So nothing is changed.
    Unmounted,
}

async fn assess(
    session: &Session,
    scope: &MachineScope<'_>,
    mark: &DomainMark,
    [stored, present]: [&Definition; 2],
) -> Result<Readiness> {
    // Only the controller names failure domains, and only its VMs fail over.
    let is_wanted = scope.failover().is_some_and(|it| !it.failure_domains.is_empty());
    let first = stored.drives.iter().find(|drive| drive.own_name().is_some());
    let Some(first) = first.filter(|_| is_wanted) else { return Ok(Readiness::Local) };
    let home = directory(&first.path);
    let mut shared = BTreeSet::from_iter(scope.provider.shared_storage().map(|it| it.path.clone()));
    // A Provider that was restored has no status yet.
    if mark.failover.is_some() && !shared.contains(home) {
        let listing = Listing::read(&session.rpc, |pool| pool.holds(&first.path)).await?;
        if listing.file(&first.path).is_none() {
            return Ok(Readiness::Unmounted);
        }
        for pool in listing.pools() {
            let notes = Vec::from_iter(listing.notes_in(&pool.directory));
            let is_shared = !session.sharers(scope.provider, notes).await?.is_empty();
            shared.extend(is_shared.then(|| pool.directory.clone()));
        }
    }
    if !shared.contains(home) {
        return Ok(Readiness::Local);
    }
    let is_shared = |path: &str| shared.contains(directory(path));
    if let Some(device) = stored.host_devices.first() {
        return Ok(Readiness::Hindered(format!("it has a {device} of this host")));
    }
    let disks = |of: &Definition| {
        BTreeSet::from_iter(of.drives.iter().filter(|it| !it.is_cd).map(|it| it.path.clone()))
    };
    if disks(stored) != disks(present) {
        return Ok(Readiness::Hindered("its next start would have other disks; restart it".into()));
    }
    for drive in present.drives.iter().filter(|drive| !drive.is_cd) {
        let mut drive = drive.clone();
        drive.read_chain(&session.rpc).await?;
        let mut layers = std::iter::once(&drive.source).chain(&drive.backing);
        if let Some(layer) = layers.find(|layer| !layer.file().is_some_and(is_shared)) {
            return Ok(Readiness::Hindered(format!(
                "the {layer} is not in a pool that other hosts share"
            )));
        }
    }
    if let Some(path) = stored.read_only_files().find(|path| mark.owns(path) && !is_shared(path)) {
        return Ok(Readiness::Hindered(format!("{path} is not in a pool that other hosts share")));
    }
    let has_shared_nvram =
        stored.nvram.as_ref().is_some_and(|it| mark.has_made(it) && is_shared(it));
    let must_move_nvram = stored.firmware != Firmware::Bios && !has_shared_nvram;
    Ok(Readiness::Ready { directory: home.into(), must_move_nvram })
}

fn should_autostart(scope: &MachineScope<'_>) -> bool {
    let settings = &scope.blueprint.settings;
    settings.high_availability.is_some() && settings.desired_power_state != PowerState::PoweredOff
}

/// Whether the pool should have a copy of the definition now.
fn is_to_be_saved(readiness: &Readiness, mark: &DomainMark, autostarts: bool) -> bool {
    let Readiness::Ready { directory, must_move_nvram: false } = readiness else { return false };
    !autostarts && mark.failover.as_ref().is_some_and(|record| record.directory == *directory)
}

pub async fn observe(
    session: &Session,
    scope: &MachineScope<'_>,
    (domain, mark): (&Domain, &DomainMark),
    definitions: [&Definition; 2],
    hardware: &mut Hardware,
) -> Result<()> {
    hardware.needs_saving = mark.migration.as_ref().is_some_and(|it| was_given_up(scope, it));
    if !scope.manages_failover() && mark.failover.is_none() {
        return Ok(());
    }
    let rpc = &session.rpc;
    let readiness = assess(session, scope, mark, definitions).await?;
    let autostarts = rpc.autostart(domain).await?;
    let describe = |autostarts: bool, directory: Option<&String>| {
        let parts = [
            autostarts.then(|| "autostart".into()),
            directory.map(|it| format!("failover from {it}")),
        ];
        Vec::from_iter(parts.into_iter().flatten()).join(", ")
    };
    let current = describe(autostarts, mark.failover.as_ref().map(|record| &record.directory));
    hardware.settings.push(match &readiness {
        Readiness::Ready { directory, must_move_nvram: true } => Setting {
            remedy: ApplyMode::Stopped(Edit::HighAvailability),
            ..Setting::high_availability(
                current + " with local EFI variables",
                describe(false, Some(directory)),
            )
        },
        Readiness::Ready { directory, .. } => {
            Setting::high_availability(current, describe(false, Some(directory)))
        }
        Readiness::Unmounted => Setting::high_availability(&current, &current),
        _ => Setting::high_availability(current, describe(should_autostart(scope), None)),
    });
    hardware.high_availability =
        scope.failover().map(|_| verdict(scope, &readiness, definitions[0]));
    hardware.can_fail_over = mark.failover.is_some();
    if let Some(record) =
        mark.failover.as_ref().filter(|_| !matches!(readiness, Readiness::Unmounted))
    {
        let name = saved::file_name(scope.identity, scope.provider.key().1);
        let copy = best_effort(saved::read(rpc, &format!("{}/{name}", record.directory)).await)?;
        let wanted = match is_to_be_saved(&readiness, mark, autostarts) {
            true => Some(saved::wanted(rpc, domain).await?),
            false => None,
        };
        hardware.needs_saving |= copy != Some(wanted) && mark.migration.is_none();
    }
    Ok(())
}

fn verdict(
    scope: &MachineScope<'_>,
    readiness: &Readiness,
    stored: &Definition,
) -> Result<String, Problem> {
    let places = scope.failover().map_or(0, |failover| failover.failure_domains.len());
    match readiness {
        Readiness::Local => Ok(scope.unranked_remark()),
        Readiness::Hindered(cause) => Err(Problem::new(
            Reason::LocalStorage,
            format!("the VM comes back only with its host, because {cause}"),
        )),
        Readiness::Unmounted => Err(Problem::new(
            Reason::LocalStorage,
            "the VM's pool does not show its disk; start or mount it",
        )),
        Readiness::Ready { .. } if places < 2 => Err(Problem::new(
            Reason::HighAvailabilityOff,
            "no other host both shares all the VM's storage classes and suits its placement; see sharedStorage in the Providers' status",
        )),
        Readiness::Ready { .. } if stored.tpm => {
            Ok(format!("it has a TPM, so it fails over only to a host that shares {TPM_DIRECTORY}"))
        }
        Readiness::Ready { .. } => Ok("it fails over once its host is fenced".into()),
    }
}

/// Carries out [`Edit::HighAvailability`].
pub async fn apply(own: &OwnVm<'_>) -> Result<()> {
    let OwnVm { session, scope, domain, mark, .. } = own;
    let directory = match assess(session, scope, mark, [&own.stored, &own.present]).await? {
        Readiness::Unmounted => return Ok(()),
        Readiness::Local | Readiness::Hindered(_) => None,
        Readiness::Ready { must_move_nvram: true, .. } if domain.is_active() => {
            bail!(Busy, "the VM has just been started")
        }
        Readiness::Ready { directory, must_move_nvram } => {
            session.rpc.set_autostart(domain, false).await?;
            if must_move_nvram {
                own.withdraw_definition().await?;
                nvram::move_to_pool(own, &own.pool_at(&directory).await?).await?;
            }
            Some(directory)
        }
    };
    if mark.failover.as_ref().map(|record| &record.directory) != directory.as_ref() {
        own.withdraw_definition().await?;
        let failover =
            directory.clone().map(|directory| FailoverRecord { directory, id: random_tag() });
        session.write_mark(domain, Some(&DomainMark { failover, ..mark.clone() })).await?;
    }
    match directory {
        Some(_) => Ok(()),
        None => session.rpc.set_autostart(domain, should_autostart(scope)).await,
    }
}

pub async fn save(own: &OwnVm<'_>) -> Result<()> {
    let OwnVm { session, scope, domain, mark, .. } = own;
    let rpc = &session.rpc;
    own.withdraw_definition().await?;
    if let Some(migration) = mark.migration.as_ref().filter(|it| was_given_up(scope, it)) {
        if migration.autostarts {
            rpc.set_autostart(domain, true).await?;
        }
        session.write_mark(domain, Some(&DomainMark { migration: None, ..mark.clone() })).await?;
    }
    let readiness = assess(session, scope, mark, [&own.stored, &own.present]).await?;
    let autostarts = rpc.autostart(domain).await?;
    let Some(record) =
        mark.failover.as_ref().filter(|_| is_to_be_saved(&readiness, mark, autostarts))
    else {
        return Ok(());
    };
    if own.stored.tpm {
        mark_tpm_directory(session, scope).await?;
    }
    let name = saved::file_name(scope.identity, scope.provider.key().1);
    saved::write(
        rpc,
        &own.pool_at(&record.directory).await?,
        &name,
        &saved::wanted(rpc, domain).await?,
    )
    .await
}

/// Another host that sees this mark has the TPM's state too.
pub(super) async fn mark_tpm_directory(session: &Session, scope: &MachineScope<'_>) -> Result<()> {
    // libvirt creates the directory at a TPM's first start, so one that is missing is no shared mount.
    let opened = Folder::around(&session.rpc, &format!("{TPM_DIRECTORY}/")).await;
    let Some(folder) = best_effort(opened)? else { return Ok(()) };
    let marked = async {
        let files = session.rpc.volumes(&folder.pool).await?;
        session.leave_mark(scope.provider, &folder.read().await?, &files).await.map(drop)
    };
    let marked = marked.await;
    folder.close().await.and(marked)
}

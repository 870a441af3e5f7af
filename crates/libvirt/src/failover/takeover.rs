//! What is done on the target of a failover. The source's provider does it, through its own login there.

use banlieue_api::identity::{random_tag, volume_tag_in};
use banlieue_provider::{
    Custody, During, ErrorKind, FailoverOrder, FailoverStep, MigrationProgress, Peer, Result, bail,
    best_effort, failure, unless, unless_gone,
};

use super::{readiness, saved, stale};
use crate::dependants::{check_unlocked, overlay_on};
use crate::domain::{
    Definition, DomainMark, FailoverRecord, amend, directory, has_our_name, migration_prefix,
};
use crate::folder::Folder;
use crate::listing::Listing;
use crate::migration::{Target, lacks_named_cpu, rewirings};
use crate::observe::state;
use crate::rpc::{Domain, Keep, Volume};
use crate::shared::{TPM_DIRECTORY, read_mark};
use crate::storage::{VolumeInfo, delete_files};
use crate::{Libvirt, MachineScope, destroy, volume};

struct Takeover<'a> {
    /// On the source.
    scope: &'a MachineScope<'a>,
    target: &'a Target<'a>,
    /// Of the target's pools.
    listing: &'a Listing,
}

pub async fn step(
    backend: &Libvirt,
    scope: &MachineScope<'_>,
    target: &Target<'_>,
    migration_id: &str,
    order: FailoverOrder,
) -> Result<MigrationProgress> {
    let (there, provider) = (&target.session.rpc, target.scope.provider);
    let listing = &Listing::read(there, |pool| {
        destroy::is_pool_of(target.scope, &pool.pool.name)
            || provider.shared_storage().any(|shared| shared.path == pool.directory)
    })
    .await?;
    // The VM may have left this very host in an earlier failover.
    stale::remove_all(&target.session, provider, listing).await?;
    let this = Takeover { scope, target, listing };
    let domain = this.domain().await?;
    let copies = saved::all(scope.identity, listing);
    let holders = Vec::from_iter(copies.iter().map(|(holder, _)| *holder));
    let ends = [scope.provider.key().1, provider.key().1];
    let domain = match order.next_step(domain.as_ref().map(Domain::is_active), &holders, ends) {
        FailoverStep::Refuse(cause) if order == FailoverOrder::EndMigration => {
            return this
                .remove_copies(migration_id)
                .await
                .map(|()| MigrationProgress::Failed(cause));
        }
        FailoverStep::Refuse(cause) => return Ok(MigrationProgress::Unsuitable(cause)),
        FailoverStep::Discard => {
            let own = copies.iter().filter(|(holder, _)| *holder == ends[1]).map(|it| it.1.clone());
            delete_files(there, &Vec::from_iter(own)).await?;
            if let Some(domain) = domain {
                let tpm = scope.blueprint.settings.tpm_enabled;
                there.undefine_keeping(&domain, Keep { nvram: true, tpm }).await?;
            }
            return Ok(MigrationProgress::cancelled());
        }
        FailoverStep::Define { holder } => {
            if !ends.contains(&holder) && !is_fenced(backend, holder).await? {
                bail!(Invalid, "the VM was last on Provider {holder}, which is not fenced");
            }
            let copy = copies.iter().find(|it| it.0 == holder).map(|it| it.1);
            this.define(holder, copy.ok_or_else(|| failure!(Busy, "the definition has gone"))?)
                .await?
        }
        FailoverStep::Commit => domain.ok_or_else(|| failure!(Busy, "the domain has gone"))?,
    };
    let source_keeps_files =
        order == FailoverOrder::EndMigration && !this.note_migration(&domain, migration_id).await?;
    for (holder, copy) in copies.iter().filter(|(holder, _)| *holder != ends[1]) {
        if source_keeps_files && *holder == ends[0] {
            delete_files(there, std::slice::from_ref(copy)).await?;
        } else {
            stale::revoke(there, listing.pool_holding(&copy.key)?, provider, holder, copy).await?;
        }
    }
    Ok(MigrationProgress::Arrived)
}

async fn is_fenced(backend: &Libvirt, provider: &str) -> Result<bool> {
    let Some(peers) = backend.sessions.peers.get() else { return Ok(false) };
    Ok(matches!(peers.open(provider).await?, Peer::Fenced))
}

impl Takeover<'_> {
    /// The VM on the target. What an interrupted migration has begun there is no VM, and is stopped.
    async fn domain(&self) -> Result<Option<Domain>> {
        let there = &self.target.session.rpc;
        let id = self.scope.blueprint.settings.provider_id.as_deref();
        let uuid = id.and_then(|id| id.rsplit('/').next()?.parse().ok());
        let Some(domain) = self.target.domain(uuid).await? else { return Ok(None) };
        if there.is_persistent(&domain).await? {
            return Ok(Some(domain));
        }
        if there.domain_state(&domain).await?.0 != state::PAUSED {
            bail!(
                Busy,
                "the target host runs a copy that is not whole; if it stays, destroy it there"
            );
        }
        unless_gone(there.force_off(&domain).await).map(|_| None)
    }

    async fn define(&self, holder: &str, copy: &Volume) -> Result<Domain> {
        let Self { scope, target, listing } = self;
        let there = &target.session.rpc;
        let xml = saved::read(there, &copy.key).await?.unwrap_or_default();
        let mut definition = Definition::parse(&xml).during(format!("read {}", copy.key))?;
        let mark = definition.checked_mark()?.filter(|it| it.common.identity == *scope.identity);
        let Some(mark) = mark.cloned() else {
            bail!(Invalid, "{} is not this VM's definition", copy.key)
        };
        let marked = mark.common.state.installation.as_deref();
        if let Custody::Foreign(problem) =
            Custody::of(scope.provider, scope.installation, marked, "the VM")
        {
            bail!(Invalid, "{problem}");
        }
        for drive in &mut definition.drives {
            drive.find_files(there).await?;
        }
        self.check_files(&definition, &mark).await?;
        if definition.tpm {
            self.check_tpm(holder).await?;
        }
        if lacks_named_cpu(target, &definition.domain_type, &xml).await? {
            bail!(Invalid, "the target's CPU lacks features that the VM's model has");
        }
        let xml = amend::rewired(&xml, &rewirings(scope, &mark, target).await?)?;
        let failover =
            Some(FailoverRecord { directory: directory(&copy.key).into(), id: random_tag() });
        let xml = amend::with_mark(&xml, &DomainMark { failover, migration: None, ..mark })?;
        // Defining over a UUID would replace that domain.
        let uuid = definition.mark.iter().find_map(|it| it.common.hardware_uuid.parse().ok());
        if let Some(uuid) = uuid
            && let Some(other) = unless_gone(there.domain_with(uuid).await)?
            && (other.is_active() || target.domain(Some(uuid)).await?.is_none())
        {
            bail!(Invalid, "the target host has a domain {} already", other.name);
        }
        // The copy comes first, since only that lets others clear away a definition that is never committed.
        let name = saved::file_name(scope.identity, target.scope.provider.key().1);
        let pool = listing.pool_holding(&copy.key)?;
        saved::write(there, pool, &name, &xml).await?;
        let domain = there.define(&xml).await.during("define the domain")?;
        saved::write(there, pool, &name, &saved::wanted(there, &domain).await?).await?;
        Ok(domain)
    }

    async fn check_files(&self, definition: &Definition, mark: &DomainMark) -> Result<()> {
        let there = &self.target.session.rpc;
        let disks = Vec::from_iter(definition.drives.iter().filter(|drive| !drive.is_cd));
        let tops = Vec::from_iter(disks.iter().map(|drive| drive.path.as_str()));
        for path in tops.iter().copied().chain(definition.read_only_files()) {
            if self.listing.file(path).is_none()
                && VolumeInfo::discovered_at(there, path).await?.is_none()
            {
                bail!(MissingReference, "no pool of the target host has {path}");
            }
        }
        // libvirt sends no event for an external snapshot, so the definition may not know of one.
        let tags = Vec::from_iter(disks.iter().filter_map(|drive| drive.volume_tag()));
        let may_be_overlay = |file: &&Volume| {
            let is_own = mark.has_made(&file.key)
                || volume_tag_in(&file.key).is_some_and(|it| tags.contains(&it));
            let is_obsolete =
                definition.layers.as_ref().is_ok_and(|it| it.is_superseded(&file.key));
            !tops.contains(&&*file.key) && !is_obsolete && (is_own || !has_our_name(&file.key))
        };
        let others = self.listing.volumes().filter(may_be_overlay).cloned().collect();
        if let Some(cause) = overlay_on(there, &tops, others).await? {
            bail!(
                Invalid,
                "{cause}. If the guest was writing to it, merge it with qemu-img commit. If it was merged earlier, \
                 that would corrupt the disk. In both cases, then move it out of the pool"
            );
        }
        // A start that a lock refuses would take the files from the QEMU that has them.
        let files = Vec::from_iter(tops.iter().filter_map(|path| self.listing.file(path)).cloned());
        match check_unlocked(there, &files).await {
            Err(error) if !error.is_outage() => bail!(
                Busy,
                "a disk is still locked, so the VM may be running; waiting until it is not"
            ),
            checked => checked,
        }
    }

    async fn check_tpm(&self, holder: &str) -> Result<()> {
        let session = &self.target.session;
        let mut files = Vec::new();
        if let Some(folder) =
            best_effort(Folder::around(&session.rpc, &format!("{TPM_DIRECTORY}/")).await)?
        {
            let listed = session.rpc.volumes(&folder.pool).await;
            files = folder.close().await.and(listed)?;
        }
        if !files
            .iter()
            .any(|file| read_mark(self.scope.provider, file).is_some_and(|it| it.1 == holder))
        {
            bail!(
                Invalid,
                "the state of its TPM is in {TPM_DIRECTORY} of {holder}, which the target host does not share"
            );
        }
        readiness::mark_tpm_directory(session, self.target.scope).await
    }

    /// Tells the source to drop its definition, and returns whether it did. One whose disks were copied
    /// keeps it, since that is all that leads to those.
    async fn note_migration(&self, domain: &Domain, id: &str) -> Result<bool> {
        let Some(arrived) = self.target.session.definition(domain).await? else { return Ok(false) };
        let is_uncopied = arrived.drives.iter().all(|drive| !drive.path.contains(id));
        let Some(drive) = arrived.drives.first().filter(|_| is_uncopied) else { return Ok(false) };
        let (source, pool) = (self.scope.provider, self.listing.pool_holding(&drive.path)?);
        let name = stale::note_name(source, source.key().1, domain.uuid, id);
        unless(ErrorKind::NameTaken, pool.create_empty(&self.target.session.rpc, &name).await)
            .map(|_| true)
    }

    async fn remove_copies(&self, id: &str) -> Result<()> {
        let of_volumes = self.listing.volumes().filter_map(|file| {
            Some(volume::migration_prefix(volume_tag_in(&file.key)?, id))
                .filter(|it| file.name.starts_with(it))
        });
        let prefixes =
            Vec::from_iter(of_volumes.chain([migration_prefix(self.scope.identity, id)]));
        for prefix in prefixes {
            destroy::volumes_named(&self.target.session, self.target.scope, &prefix).await?;
        }
        Ok(())
    }
}

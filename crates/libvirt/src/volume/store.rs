//! Volumes, apart from any machine.

use std::collections::BTreeMap;

use crate::new_disk::STAGING;
use async_trait::async_trait;
use banlieue_api::identity::volume_tag_in;
use banlieue_api::infrastructure::libvirt::pool_of;
use banlieue_api::provider::Provider;
use banlieue_provider::{MarkedVolume, RecordedVolume, Vm, Volume, VolumeMark, Volumes, bail};

use super::locate;
use super::marks::{DiskFile, Marks};
use crate::backend::Libvirt;
use crate::dependants::{check_unlocked, dependant, domain_using};
use crate::discover::failure_domain_name;
use crate::follow::backing_files;
use crate::listing::Listing;
use crate::pool::{StoragePool, pools_of};
use crate::rpc::{self, Connection};
use crate::storage::delete_files;
use crate::{MachineScope, Result};

#[async_trait]
impl Volumes<Self> for Libvirt {
    async fn choose_volume(
        &self,
        _: &MachineScope<'_>,
        _: &Vm<Self>,
        volume: &Volume,
    ) -> Result<String> {
        let pool =
            StoragePool::named(&self.session().await?.rpc, pool_of(&volume.storage)?).await?;
        Ok(pool.path_of(&format!("banlieue-{}.{}", volume.tag, pool.disk_format())))
    }

    async fn check_destroy(&self, scope: &MachineScope<'_>, vm: &Vm<Self>) -> Result<()> {
        self.merge_helpers.stop(vm.handle.domain.uuid).await?;
        let _storage = self.storage.lock().await;
        crate::destroy::check(&self.session().await?, scope, &vm.handle.domain).await
    }

    async fn marked_volumes(&self, provider: &Provider) -> Result<Vec<MarkedVolume>> {
        let session = self.session().await?;
        let listing = Listing::read(&session.rpc, |_| false).await?;
        let own = provider.status.as_ref().and_then(|status| status.installation.as_ref());
        let mut marks = BTreeMap::new();
        for volume in listing.volumes() {
            let Some(mark) = VolumeMark::parse(&volume.name) else { continue };
            // An interrupted handover leaves two marks. Reporting the other cluster's completes it.
            if Some(&mark.installation) != own || !marks.contains_key(&mark.tag) {
                marks.insert(mark.tag.clone(), (mark, &volume.key));
            }
        }
        let mut found = Vec::new();
        let mut host = None;
        for (tag, (mark, mark_path)) in marks {
            let all = Marks::of(&listing, &tag);
            let made = listing.beside(mark_path).filter_map(|it| DiskFile::made_for(&tag, &it.key));
            let mut paths = all.pointed_at().chain(made).map(|file| file.path);
            let mut path = paths.find(|path| listing.file(path).is_some());
            if path.is_none() {
                let host = match &mut host {
                    Some(read) => read,
                    unread => unread.insert(session.host_disks().await?),
                };
                path = host.file_of_volume(&tag).map(String::from);
            }
            let failure_domain = failure_domain_name(provider);
            found.extend(path.map(|backend_ref| MarkedVolume {
                mark,
                failure_domain,
                backend_ref,
            }));
        }
        Ok(found)
    }

    async fn mark_volume(&self, volume: RecordedVolume<'_>, mark: &VolumeMark) -> Result<()> {
        let _storage = self.storage.lock().await;
        let rpc = &self.session().await?.rpc;
        let path = &volume.record.backend_ref;
        let listing = Listing::read(rpc, |pool| pool.holds(path)).await?;
        let pool = listing.pool_holding(path)?;
        // A mark in a directory that is not mounted would later prove that the disk is gone.
        if listing.file(path).is_none() {
            bail!(Gone, "{path} is not in its pool");
        }
        pool.replace_mark(rpc, &mark.to_string(), &Marks::checked(&listing, &mark.tag)?.marks).await
    }

    async fn volume_user(&self, volume: RecordedVolume<'_>) -> Result<Option<String>> {
        let rpc = &self.session().await?.rpc;
        let user = domain_using(rpc, &[&volume.record.backend_ref], Some(volume.tag), None).await?;
        Ok(user.map(|(domain, _)| domain))
    }

    /// A record names no host, and an unmounted pool looks empty. So a missing disk counts as gone
    /// only beside its mark or pointer, and those stay until [`Volumes::unmark_volume`].
    async fn remove_volume(&self, volume: RecordedVolume<'_>) -> Result<()> {
        let RecordedVolume { provider, tag, record } = volume;
        let _storage = self.storage.lock().await;
        let session = self.session().await?;
        let (rpc, recorded) = (&session.rpc, &record.backend_ref);
        let own_pools = pools_of(provider);
        let matters =
            |pool: &StoragePool| pool.holds(recorded) || own_pools.contains(&&*pool.pool.name);
        let listing = Listing::read(rpc, matters).await?;
        let marks = Marks::checked(&listing, tag)?;
        let disk = locate(rpc, &listing, tag, recorded).await?;
        let pool = listing.pool_holding(&disk.path)?;
        let has_proof = marks.all().any(|mark| pool.holds(&mark.key));
        match listing.file(&disk.path) {
            Some(_) if !has_proof => pool.create_empty(rpc, &disk.pointer_name(tag)).await?,
            None if !has_proof && record.size_gib.is_some() => {
                bail!(
                    MissingReference,
                    "storage pool {} has neither {} nor its mark, so the endpoint may lead to another host, or the pool may not be mounted; fix that, or if the disk is gone for good, set deletionPolicy to Retain",
                    pool.pool.name,
                    disk.path
                );
            }
            _ => {}
        }
        // Another pool may hold someone's backup under the same name.
        let is_near = |path: &str| {
            listing
                .pool_holding(path)
                .is_ok_and(|pool| matters(pool) || marks.all().any(|mark| pool.holds(&mark.key)))
        };
        let files = files_of(rpc, &listing, tag, &disk.path, is_near).await?;
        let paths: Vec<_> = files.iter().map(|file| file.key.as_str()).collect();
        let others = listing.volumes().filter(|it| is_near(&it.key) && !paths.contains(&&*it.key));
        let others = others.cloned().collect();
        if !files.is_empty()
            && let Some(cause) = dependant(rpc, &paths, others, None).await?
        {
            bail!(Busy, "{cause}, so it is not removed");
        }
        if let Some(cause) = session.user_elsewhere(provider, &listing, &paths, None).await? {
            bail!(Busy, "{cause}, so it is not removed");
        }
        check_unlocked(rpc, &files).await?;
        delete_files(rpc, &files).await
    }

    async fn unmark_volume(&self, _: &Provider, tag: &str) -> Result<()> {
        let _storage = self.storage.lock().await;
        let rpc = &self.session().await?.rpc;
        let Marks { marks, pointers, .. } = Marks::of(&Listing::read(rpc, |_| false).await?, tag);
        delete_files(rpc, &[pointers, marks].concat()).await
    }
}

/// The disk's whole chain, and what copies and snapshots of it have left under its name. The top
/// comes last, so that it still leads to the rest if the deletion is interrupted.
async fn files_of(
    rpc: &Connection,
    listing: &Listing,
    tag: &str,
    top: &str,
    is_near: impl Fn(&str) -> bool,
) -> Result<Vec<rpc::Volume>> {
    let chain = [vec![top.to_owned()], backing_files(rpc, top).await?].concat();
    let is_other = |path: &String| volume_tag_in(path) == Some(tag) && !chain.contains(path);
    let mut files = Vec::new();
    for file in listing.volumes().filter(|file| is_other(&file.key) && is_near(&file.key)) {
        let is_made = DiskFile::made_for(tag, &file.key).is_some();
        if is_made || !backing_files(rpc, &file.key).await?.is_empty() {
            files.push(file.clone());
        }
    }
    for path in chain.iter().rev() {
        listing.pool_holding(path)?;
        files.extend(listing.file(path).cloned());
    }
    let is_staging = |file: &&rpc::Volume| is_other(&file.key) && file.name.ends_with(STAGING);
    files.extend(listing.volumes().filter(is_staging).cloned());
    Ok(files)
}

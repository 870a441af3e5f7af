//! The host's pools, networks, images and unmarked domains.

use async_trait::async_trait;
use banlieue_api::common::Target;
use banlieue_api::image::SourceKind;
use banlieue_api::infrastructure::libvirt::NetworkSource;
use banlieue_api::names::feature;
use banlieue_api::provider::Provider;
use banlieue_provider::{
    Access, FoundDisk, FoundVm, NameFilter, Offer, RunState, Survey, Template, best_effort,
    unless_gone,
};

use crate::Result;
use crate::backend::Libvirt;
use crate::base_image::{Suitability, suitability};
use crate::discover::failure_domain_name;
use crate::domain::{Definition, Drive};
use crate::listing::unless_stopped;
use crate::network::{Network, port};
use crate::observe::{run_state, state};
use crate::pool::StoragePool;
use crate::rpc::{Connection, Domain};
use crate::storage::VolumeInfo;

const DOUBT: &str = "no VM uses this file, so it may be someone's detached disk; if it is an image, say so with chmod a-w";

#[async_trait]
impl Survey for Libvirt {
    async fn offer(&self) -> Result<Offer> {
        let session = self.session().await?;
        let rpc = &session.rpc;
        let features = vec![feature::SECURE_BOOT, feature::TPM, feature::NESTED_VIRTUALIZATION];
        let mut offer = Offer { features, ..Offer::default() };
        let mut files = Vec::new();
        for pool in rpc.pools(true).await? {
            // libvirt does not list an image that was just copied into the directory.
            let Some(pool) = unless_stopped(StoragePool::refreshed(rpc, &pool.name).await)? else {
                continue;
            };
            offer.add_storage("pool", &pool.pool.name, pool.available);
            if pool.holds_files() {
                files.extend(rpc.volumes(&pool.pool).await?);
            }
        }
        // The chains are read after the refreshes, or new overlays would hide what lies under them.
        let host = session.host_disks().await?;
        for volume in files.into_iter().filter(|volume| !volume.name.starts_with("banlieue-")) {
            let stem =
                [".qcow2", ".img", ".raw"].iter().find_map(|end| volume.name.strip_suffix(end));
            let Some(name) = stem.map(String::from) else { continue };
            let Some(file) = unless_stopped(VolumeInfo::read(rpc, volume).await)?.flatten() else {
                continue;
            };
            let kind = SourceKind::BackingFile;
            let reference = file.path.clone();
            let template = Template { name, kind, reference, os_family: None, firmware: None };
            match suitability(&file, &host) {
                Suitability::Image => offer.templates.push(template),
                Suitability::Unknown => offer.doubtful_templates.push((template, DOUBT.into())),
                Suitability::Refused(_) => {}
            }
        }
        offer.add_networks("network", rpc.active_networks().await?, "default");
        for network in Network::all(rpc).await? {
            for portgroup in network.port_groups {
                let source = NetworkSource {
                    name: network.name.clone(),
                    portgroup: Some(portgroup),
                    ..NetworkSource::default()
                };
                offer.add_network(source.target());
            }
        }
        // A host has many bridges that are not for guests, so only those that guests use are offered.
        for domain in rpc.domains().await? {
            let Some(text) = unless_gone(rpc.domain_xml(&domain).await)? else { continue };
            for nic in Definition::parse(&text)?.nics {
                let Ok(source) = NetworkSource::from_target(&nic.network) else { continue };
                if best_effort(port(rpc, &source, &[]).await)?.is_some() {
                    offer.add_network(nic.network);
                }
            }
        }
        offer.warnings = self.migration_warnings().await?;
        Ok(offer)
    }

    async fn fit_to_peers(&self, provider: &mut Provider, peers: &[Access]) -> Result<Vec<String>> {
        crate::group::fit(self, provider, peers).await
    }

    async fn unmarked_vms(
        &self,
        provider: &Provider,
        is_wanted: NameFilter<'_>,
    ) -> Result<Vec<FoundVm>> {
        let session = self.session().await?;
        let mut found = Vec::new();
        for (domain, mark) in session.survey().await? {
            if is_wanted(&domain.name)
                && !mark.is_some_and(|mark| mark.is_on(&domain.uuid.to_string()))
            {
                found.extend(
                    unless_gone(describe(&session.rpc, provider, &domain).await)?.flatten(),
                );
            }
        }
        Ok(found)
    }
}

async fn describe(
    rpc: &Connection,
    provider: &Provider,
    domain: &Domain,
) -> Result<Option<FoundVm>> {
    if !rpc.is_persistent(domain).await? {
        return Ok(None);
    }
    let mut stored = Definition::parse(&rpc.domain_xml(domain).await?)?;
    // A mark that cannot be read is still someone's.
    if stored.checked_mark().is_err() {
        return Ok(None);
    }
    for drive in &mut stored.drives {
        drive.find_files(rpc).await?;
    }
    let present = Definition::parse(&rpc.live_domain_xml(domain).await?)?;
    let state = match rpc.domain_state(domain).await? {
        (state::SHUT_OFF, _) if rpc.has_managed_save(domain).await? => RunState::Suspended,
        (code, reason) => run_state(code, reason),
    };
    let mut disks = Vec::new();
    for drive in stored.disks_to_adopt() {
        disks.push(describe_disk(rpc, drive).await?);
    }

    Ok(Some(FoundVm {
        id: domain.uuid.to_string(),
        name: domain.name.clone(),
        failure_domain: failure_domain_name(provider),
        state,
        cpus: present.cpus,
        sockets: None,
        memory_mib: present.memory_mib,
        firmware: stored.firmware,
        tpm: present.tpm,
        tags: stored.tags,
        other_tags: Vec::new(),
        disks,
        nics: stored.nics.into_iter().map(Into::into).collect(),
    }))
}

async fn describe_disk(rpc: &Connection, drive: &Drive) -> Result<FoundDisk> {
    let bus = drive.bus.clone();
    if !drive.is_private_disk() {
        return Ok(FoundDisk::not_managed(drive.describe(), bus));
    }
    let (bytes, storage) = match VolumeInfo::discovered_at(rpc, &drive.path).await? {
        Some(info) => (info.capacity, ("pool".into(), info.volume.pool)),
        None => (0, ("path".into(), drive.path.clone())),
    };
    Ok(FoundDisk { bytes, storage: Target::from([storage]), bus })
}

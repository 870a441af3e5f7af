//! The cluster's storages, bridges, templates and unmarked VMs.

use async_trait::async_trait;
use banlieue_api::common::{OsFamily, PowerState, Target};
use banlieue_api::image::SourceKind;
use banlieue_api::infrastructure::proxmox::StorageChoice;
use banlieue_api::names::feature;
use banlieue_api::provider::Provider;
use banlieue_provider::{
    FoundDisk, FoundVm, Hardware, NameFilter, Offer, Survey, Template, unless_gone,
};

use crate::api::Place;
use crate::backend::Proxmox;
use crate::discover::failure_domain_name;
use crate::hardware::{self};
use crate::inventory::Guest;
use crate::storage::{Content, Storages};
use crate::{Result, adopt};

impl Proxmox {
    /// The VMs that could be read, and that banlieue has not created.
    fn unmarked(&self, is_wanted: impl Fn(&Guest) -> bool) -> Vec<Place> {
        self.cluster.places(|guest @ Guest { summary, .. }| {
            let is_ours = summary.owner.is_some() || summary.image.is_some() || summary.is_helper();
            let is_readable_vm = guest.read_at.is_some() && !guest.is_container();
            is_readable_vm && !is_ours && !summary.has_damaged_mark() && is_wanted(guest)
        })
    }
}

#[async_trait]
impl Survey for Proxmox {
    async fn offer(&self) -> Result<Offer> {
        let features =
            vec![feature::SECURE_BOOT, feature::TPM, feature::HOT_ADD_CPU, feature::HOT_ADD_MEMORY];
        let cluster = &self.cluster;
        let mut offer = Offer { features, ..Offer::default() };
        let nodes = cluster.inventory.lock().nodes.clone();
        for node in &nodes {
            for storage in Storages::on(cluster, &node.node).taking(Content::Disks) {
                offer.add_storage("storage", &storage.facts.name, storage.facts.free_bytes);
            }
        }
        let bridges = cluster.bridges.lock().values().flat_map(|it| it.0.clone()).collect();
        offer.add_networks("bridge", bridges, "vmbr0");
        // A VM can be imported only if a class has its VLAN and its firewall setting.
        for guest in cluster.inventory.lock().guests.values().filter(|guest| !guest.is_container())
        {
            let is_there = |it: &&Target| {
                it.get("bridge")
                    .is_some_and(|name| offer.networks.iter().any(|known| known.0 == *name))
            };
            let used = Vec::from_iter(guest.summary.networks.iter().filter(is_there).cloned());
            used.into_iter().for_each(|network| offer.add_network(network));
        }

        for place in self.unmarked(|guest| guest.summary.is_template) {
            let Some(config) = unless_gone(cluster.config(&place).await)? else { continue };
            offer.templates.push(Template {
                name: config
                    .get("name")
                    .map_or_else(|| format!("template-{}", place.vmid), Into::into),
                kind: SourceKind::Template,
                reference: place.vmid.to_string(),
                os_family: config.text("ostype").starts_with('w').then_some(OsFamily::Windows),
                firmware: Some(hardware::firmware(&config)),
            });
        }
        Ok(offer)
    }

    async fn unmarked_vms(
        &self,
        provider: &Provider,
        is_wanted: NameFilter<'_>,
    ) -> Result<Vec<FoundVm>> {
        let mut found = Vec::new();
        for place in self.unmarked(|guest| !guest.summary.is_template && is_wanted(guest.name())) {
            found.extend(unless_gone(self.describe(provider, &place).await)?);
        }
        Ok(found)
    }
}

impl Proxmox {
    async fn describe(&self, provider: &Provider, place: &Place) -> Result<FoundVm> {
        let api = &self.cluster.api;
        let config = api.live_config(place).await?;
        let status = api.status(place).await?;
        let Hardware { cpus, sockets, memory_mib, firmware, tpm, tags, nics, .. } =
            hardware::basics(&config);
        let disks = adopt::own_disks(&config, place.vmid).into_iter().map(|drive| FoundDisk {
            bytes: drive.bytes().unwrap_or(0),
            storage: StorageChoice::named(drive.storage().unwrap_or_default()).target(),
            bus: String::new(),
        });

        Ok(FoundVm {
            id: place.vmid.to_string(),
            name: config.get("name").map_or_else(|| format!("vm-{}", place.vmid), Into::into),
            failure_domain: failure_domain_name(provider, &place.node),
            state: crate::observe::run_state(&status, config.text("lock"), PowerState::PoweredOn),
            cpus,
            sockets: sockets.filter(|sockets| *sockets > 1 && cpus.is_multiple_of(*sockets)),
            memory_mib,
            firmware,
            tpm,
            tags,
            other_tags: Vec::new(),
            disks: disks.collect(),
            nics: nics.into_iter().map(Into::into).collect(),
        })
    }
}

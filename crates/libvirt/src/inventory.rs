//! Which domain carries which mark. A domain's definition is read once, and again after an event.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use banlieue_provider::{Mark, unless_gone};
use parking_lot::Mutex;
use uuid::Uuid;

use crate::Result;
use crate::domain::{Definition, DomainMark, mark};
use crate::host_disks::DomainDisks;
use crate::rpc::Domain;
use crate::session::Session;

#[derive(Default)]
pub struct Inventory(Mutex<HashMap<Uuid, Entry>>);

#[derive(Default)]
struct Entry {
    mark: Option<Mark>,
    /// The CPUs, and the memory in MiB.
    size: (u32, u64),
    /// How many events have touched the definition.
    changes: u64,
    /// What `changes` was when `mark` was asked for.
    read_at: Option<u64>,
    disks: Option<(Version, Arc<DomainDisks>)>,
    /// Whether the last shutdown came from a signal to QEMU.
    was_stopped_by_host: bool,
}

/// An entry's `changes`, and whether the domain ran, when its disks were asked for.
pub type Version = (u64, bool);

impl Inventory {
    pub fn invalidate(&self, uuid: Uuid) {
        self.0.lock().entry(uuid).or_default().changes += 1;
    }

    pub fn last_mark(&self, uuid: Uuid) -> Option<Mark> {
        self.0.lock().get(&uuid)?.mark.clone()
    }

    pub fn last_size(&self, uuid: Uuid) -> (u32, u64) {
        self.0.lock().get(&uuid).map(|entry| entry.size).unwrap_or_default()
    }

    pub fn note_shutdown(&self, uuid: Uuid, is_by_host: bool) {
        self.0.lock().entry(uuid).or_default().was_stopped_by_host = is_by_host;
    }

    pub fn was_stopped_by_host(&self, uuid: Uuid) -> bool {
        self.0.lock().get(&uuid).is_some_and(|entry| entry.was_stopped_by_host)
    }

    /// The domain's disks if they are current, or else the version to keep them under once read.
    pub fn disks(&self, domain: &Domain) -> Result<Arc<DomainDisks>, Version> {
        let mut entries = self.0.lock();
        let entry = entries.entry(domain.uuid).or_default();
        let current = (entry.changes, domain.is_active());
        let known = entry.disks.as_ref().filter(|(version, _)| *version == current);
        known.map(|(_, disks)| disks.clone()).ok_or(current)
    }

    pub fn keep_disks(
        &self,
        domain: &Domain,
        version: Version,
        disks: DomainDisks,
    ) -> Arc<DomainDisks> {
        let disks = Arc::new(disks);
        self.0.lock().entry(domain.uuid).or_default().disks = Some((version, disks.clone()));
        disks
    }

    fn is_current(&self, uuid: Uuid) -> bool {
        self.0.lock().get(&uuid).is_some_and(|entry| entry.read_at == Some(entry.changes))
    }
}

impl Session {
    /// Every domain on the host, with its mark.
    pub async fn survey(&self) -> Result<Vec<(Domain, Option<Mark>)>> {
        let known: HashSet<_> = self.inventory.0.lock().keys().copied().collect();
        let domains = self.rpc.domains().await?;
        let listed: HashSet<_> = domains.iter().map(|domain| domain.uuid).collect();
        // An entry that appeared after the list was asked for may be of a newer domain.
        self.inventory.0.lock().retain(|uuid, _| listed.contains(uuid) || !known.contains(uuid));

        let mut found = Vec::new();
        for domain in domains {
            let mark = match self.inventory.last_mark(domain.uuid) {
                mark if self.inventory.is_current(domain.uuid) => mark,
                _ => self
                    .definition(&domain)
                    .await?
                    .and_then(|definition| Some(definition.mark?.common)),
            };
            found.push((domain, mark));
        }
        Ok(found)
    }

    /// Replaces or removes the mark. Its event may come after the next observation.
    pub async fn write_mark(&self, domain: &Domain, mark: Option<&DomainMark>) -> Result<()> {
        let xml = mark.map(|mark| mark.bare().to_string());
        let written =
            self.rpc.set_metadata(domain, mark::PREFIX, mark::NAMESPACE, xml.as_deref()).await;
        self.inventory.invalidate(domain.uuid);
        written
    }

    /// Reads a domain's definition from the host, or `None` if it has just gone.
    pub async fn definition(&self, domain: &Domain) -> Result<Option<Definition>> {
        let asked_at = self.inventory.0.lock().entry(domain.uuid).or_default().changes;
        let Some(xml) = unless_gone(self.rpc.domain_xml(domain).await)? else { return Ok(None) };
        let definition = Definition::parse(&xml)?;
        let mut entries = self.inventory.0.lock();
        let entry = entries.entry(domain.uuid).or_default();
        (entry.mark, entry.read_at) =
            (definition.mark.clone().map(|mark| mark.common), Some(asked_at));
        entry.size = (definition.cpus, definition.memory_mib);
        Ok(Some(definition))
    }
}

//! The procedures for snapshots. On the wire, a snapshot is its name and its domain.

use std::time::Duration;

use super::calls::{NO_FLAGS, SLOW};
use super::{Connection, Domain};
use crate::Result;

/// A running domain's memory is written out too.
const SAVING: Duration = Duration::from_secs(540);
const ALL_FILE_SYSTEMS: u32 = 0;

impl Connection {
    pub async fn snapshot_names(&self, domain: &Domain) -> Result<Vec<String>> {
        const WITH_RESULTS: i32 = 1;
        let all: Vec<(String, Domain)> = self.call(274, (domain, WITH_RESULTS, NO_FLAGS)).await?;
        Ok(all.into_iter().map(|(name, _)| name).collect())
    }

    pub async fn snapshot_xml(&self, domain: &Domain, name: &str) -> Result<String> {
        self.call(186, (name, domain, NO_FLAGS)).await
    }

    pub async fn create_snapshot(&self, domain: &Domain, xml: &str) -> Result<()> {
        const ATOMIC: u32 = 128;
        self.call_within(SAVING, 185, (domain, xml, ATOMIC)).await
    }

    /// Tells libvirt of a snapshot that the disks already hold.
    pub async fn describe_snapshot(&self, domain: &Domain, xml: &str) -> Result<()> {
        const REDEFINE: u32 = 1;
        self.call_within(SLOW, 185, (domain, xml, REDEFINE)).await
    }

    /// The disks keep it.
    pub async fn forget_snapshot(&self, domain: &Domain, name: &str) -> Result<()> {
        const METADATA_ONLY: u32 = 2;
        self.call(193, (name, domain, METADATA_ONLY)).await
    }

    pub async fn delete_snapshot(&self, domain: &Domain, name: &str) -> Result<()> {
        self.call_within(SAVING, 193, (name, domain, NO_FLAGS)).await
    }

    pub async fn revert_to_snapshot(&self, domain: &Domain, name: &str) -> Result<()> {
        self.call_within(SAVING, 192, (name, domain, NO_FLAGS)).await
    }

    pub async fn remove_managed_save(&self, domain: &Domain) -> Result<()> {
        self.call(184, (domain, NO_FLAGS)).await
    }

    pub async fn freeze(&self, domain: &Domain) -> Result<()> {
        self.call_within(SLOW, 335, (domain, ALL_FILE_SYSTEMS, NO_FLAGS)).await
    }

    /// It does no harm to a guest that is not frozen.
    pub async fn thaw(&self, domain: &Domain) -> Result<()> {
        self.call_within(SLOW, 336, (domain, ALL_FILE_SYSTEMS, NO_FLAGS)).await
    }
}

//! The files that a domain's snapshots refer to, whoever took them.

use crate::Result;
use crate::domain::Drive;
use crate::rpc::{Connection, Domain};
use crate::xml::{self, Query};

pub struct SnapshotFiles {
    pub name: String,
    /// The writable drives as they were just before the snapshot.
    pub disks: Vec<Drive>,
    pub is_external: bool,
    /// The memory file and the overlays that an external snapshot made, but for those of VMVolumes.
    pub external: Vec<String>,
}

impl SnapshotFiles {
    pub async fn of(rpc: &Connection, domain: &Domain) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for name in rpc.snapshot_names(domain).await? {
            all.push(Self::named(rpc, domain, name).await?);
        }
        Ok(all)
    }

    pub async fn named(rpc: &Connection, domain: &Domain, name: String) -> Result<Self> {
        let mut snapshot = Self::parse(&rpc.snapshot_xml(domain, &name).await?, name)?;
        for drive in &mut snapshot.disks {
            drive.find_files(rpc).await?;
        }
        Ok(snapshot)
    }

    fn parse(text: &str, name: String) -> Result<Self> {
        let document = xml::parse(text)?;
        let root = document.root_element();
        let drives = root.all("domain/devices/disk").into_iter().map(Drive::of);
        let disks: Vec<_> = drives.filter(|drive| !drive.is_read_only).collect();
        let mut overlays = root.all("disks/disk");
        overlays.retain(|overlay| overlay.get("@snapshot") == Some("external"));
        let is_external = !overlays.is_empty();
        overlays.retain(|overlay| {
            let is_under = |drive: &&Drive| overlay.get("@name") == Some(&drive.device);
            disks.iter().find(is_under).is_none_or(|drive| drive.volume_tag().is_none())
        });
        let files = overlays.into_iter().filter_map(|overlay| overlay.get("source@file"));
        let external = files.chain(root.get("memory@file")).map(String::from).collect();
        Ok(Self { name, disks, is_external, external })
    }
}

//! A volume's mark, which Proxmox cannot keep on the disk. It is in the notes of whichever VM has
//! the disk, and is written into the next one's before the disk changes owner.

use std::collections::BTreeMap;

use banlieue_api::provider::Provider;
use banlieue_api::volume::VolumeRecord;
use banlieue_provider::{MarkedVolume, VolumeMark, failure};
use serde::{Deserialize, Serialize};

use crate::api::{Params, Place, params};
use crate::cluster::Cluster;
use crate::config::{Config, Drive};
use crate::discover::failure_domain_name;
use crate::inventory::Guest;
use crate::mark::{MachineMark, ParkingMark};
use crate::notes::{self, Line};
use crate::{Result, parking, volume};

const INTRODUCTION: &str =
    "Has VMVolumes of banlieue's, and destroying this VM destroys their data.";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct StoredMark(pub VolumeMark);

impl TryFrom<String> for StoredMark {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        VolumeMark::parse(&text).map(Self).ok_or("not a volume's mark")
    }
}

impl From<StoredMark> for String {
    fn from(mark: StoredMark) -> Self {
        mark.0.to_string()
    }
}

/// On a VM that has volumes. It is a stored format, and a line of its own because it stays when a
/// retained VM loses the machine's mark.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct VolumeNotes {
    /// A clone has the line, and another UUID.
    uuid: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    marks: Vec<StoredMark>,
    /// Whether the VM's protection was switched on by us, and so is ours to switch off.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub protects: bool,
}

impl Line for VolumeNotes {
    const KIND: &str = "banlieue-attached-volumes-v";
}

impl VolumeNotes {
    pub fn on(config: &Config) -> Self {
        let uuid = config.uuid();
        let own = Self::read(config).filter(|notes| notes.uuid.eq_ignore_ascii_case(&uuid));
        own.unwrap_or(Self { uuid, ..Self::default() })
    }

    pub fn mark(&self, tag: &str) -> Option<&StoredMark> {
        self.marks.iter().find(|mark| mark.0.tag == tag)
    }

    pub fn set_mark(&mut self, tag: &str, mark: Option<StoredMark>) {
        self.marks.retain(|old| old.0.tag != tag);
        self.marks.extend(mark);
    }

    /// The change that writes these notes and the machine's mark. Proxmox frees a disk with the VM
    /// that has it, so the change also protects the VM for as long as it has volumes.
    pub fn written_into(mut self, config: &Config, machine: Option<&MachineMark>) -> Params {
        let has_volumes =
            !self.marks.is_empty() || machine.is_some_and(|mark| !mark.volumes.is_empty());
        let is_protected = config.is_on("protection");
        let should_be = has_volumes || (is_protected && !self.protects);
        self.protects = has_volumes && (self.protects || !is_protected);

        let mut text = notes::without(config.text("description"), &[INTRODUCTION, Self::KIND]);
        if let Some(mark) = machine {
            text = mark.below(&text);
        }
        if self.protects || !self.marks.is_empty() {
            text = notes::joined(&text, &self.paragraph(INTRODUCTION));
        }
        let mut changes = params([("description", text)]);
        if should_be != is_protected {
            changes.extend(params([("protection", u8::from(should_be))]));
        }
        changes
    }
}

/// The marks of the volumes whose disks the VM has, each with the disk's name.
pub fn on(vmid: u32, config: &Config) -> Vec<(VolumeMark, String)> {
    if let Some(parking) = ParkingMark::on(vmid, config) {
        // An unused drive in another slot is the old copy of a disk that was moved to another storage.
        let is_it = |drive: &Drive| drive.slot == parking::SLOT || drive.is_disk();
        let parked = parking.mark.zip(config.drives().into_iter().find(is_it));
        return Vec::from_iter(parked.map(|(mark, drive)| (mark.0, drive.volume().into())));
    }
    let machine = MachineMark::on(vmid, config).unwrap_or_default();
    let found = VolumeNotes::on(config).marks.into_iter().filter_map(|StoredMark(mark)| {
        let drive = volume::locate(config, &machine, &mark.tag)?;
        Some((mark, drive.volume().into()))
    });
    found.collect()
}

pub async fn list(cluster: &Cluster, provider: &Provider) -> Result<Vec<MarkedVolume>> {
    cluster.list().await?;
    let inventory = cluster.inventory.lock();
    // A disk that has just changed owner shows in both VMs, and the one that was read last has it.
    let mut guests: Vec<_> = inventory.guests.values().collect();
    guests.sort_by_key(|guest| guest.read_at);
    let mut by_tag = BTreeMap::new();
    for guest in guests {
        for (mark, backend_ref) in guest.summary.marked_volumes.clone() {
            let failure_domain = failure_domain_name(provider, &guest.row.node);
            by_tag.insert(mark.tag.clone(), MarkedVolume { mark, failure_domain, backend_ref });
        }
    }
    Ok(by_tag.into_values().collect())
}

pub async fn write(cluster: &Cluster, record: &VolumeRecord, mark: &VolumeMark) -> Result<()> {
    let tag = &mark.tag;
    let stored = Some(StoredMark(mark.clone()));
    if let Some(parked) = parking::with_disk(cluster, tag).await? {
        return parked.write_mark(cluster, stored).await;
    }
    let missing = || Err(failure!(Gone, "no VM has the disk {}", record.backend_ref));
    let Some(place) = holder(cluster, record, tag) else { return missing() };
    let config = cluster.config(&place).await?;
    notes::check_undamaged(&place, &config)?;
    let machine = MachineMark::on(place.vmid, &config);
    if volume::locate(&config, &machine.clone().unwrap_or_default(), tag).is_none() {
        return missing();
    }
    let mut notes = VolumeNotes::on(&config);
    notes.set_mark(tag, stored);
    cluster.api.annotate(&place, &config, notes.written_into(&config, machine.as_ref())).await
}

/// The VM that has the disk. A clone has one with the same serial number, so that is not enough.
fn holder(cluster: &Cluster, record: &VolumeRecord, tag: &str) -> Option<Place> {
    let machine_id = record.holder.as_ref().map(|holder| &holder.machine_id);
    let is_it = |Guest { summary, .. }: &Guest| {
        let is_named = summary.owner.as_ref().is_some_and(|owner| Some(&owner.id) == machine_id)
            || summary.marked_volumes.iter().any(|(mark, _)| mark.tag == tag)
            || summary.volumes.contains(&record.backend_ref);
        is_named && summary.holds.iter().any(|held| held == tag)
    };
    cluster.first_place(is_it)
}

#[cfg(test)]
mod tests {
    use banlieue_api::identity::Identity;
    use serde_json::{Value, from_value, json};

    use super::*;

    /// Gives the VM a volume's mark, or takes it away.
    fn with_mark(values: &mut Value, mark: &VolumeMark, is_there: bool) {
        let config = Config::new(from_value(values.clone()).unwrap());
        let mut notes = VolumeNotes::on(&config);
        notes.set_mark(&mark.tag, is_there.then(|| StoredMark(mark.clone())));
        for (key, value) in notes.written_into(&config, None) {
            values[key] = value.into();
        }
    }

    #[test]
    fn only_the_protection_that_came_with_a_volume_goes_with_it() {
        let mark = VolumeMark::new(&Identity::issue("team", "data"), "0123456789");
        for protection in ["0", "1"] {
            let before = json!({"description": "mine", "protection": protection});
            let mut values = before.clone();
            with_mark(&mut values, &mark, true);
            with_mark(&mut values, &mark, true);
            assert_eq!(values["protection"], "1");
            with_mark(&mut values, &mark, false);
            assert_eq!(values, before);
        }
    }

    #[test]
    fn a_clones_disk_does_not_have_the_mark() {
        let mark = VolumeMark::new(&Identity::issue("team", "data"), "0123456789");
        let disk = format!("a:vm-7-disk-1,serial={}", mark.tag);
        let mut values = json!({"smbios1": "uuid=one", "scsi1": disk});
        with_mark(&mut values, &mark, true);
        let marks = |values: &Value| on(7, &Config::new(from_value(values.clone()).unwrap()));
        assert_eq!(marks(&values), [(mark, "a:vm-7-disk-1".to_owned())]);
        values["smbios1"] = "uuid=two".into();
        assert_eq!(marks(&values), []);
    }
}

//! Our lines in a guest's description, the one thing that a clone can be given from its start.
//! They are a stored format.

use banlieue_provider::MarkState;
use std::collections::BTreeMap;
use std::net::IpAddr;

use banlieue_api::common::Labels;
use banlieue_api::identity::{Identity, shorten};
use banlieue_provider::{Mark, SEED_FILE};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Subject;
use crate::api::{Params, params};
use crate::config::{Config, Drive};

const MACHINE: &str = "banlieue-machine-v1: ";
const MANAGED: &str = "Managed by banlieue as ";
const COPY: &str = "banlieue-template-copy-v1: ";
const IMAGE: &str = "banlieue-image-v1: ";
const PARKING: &str = "banlieue-volume-v1: ";
/// The longest serial number that a disk shows.
const SERIAL_LIMIT: usize = 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MachineMark {
    pub namespace: String,
    pub name: String,
    pub id: String,
    pub uuid: String,
    pub origin: String,
    /// Until the VM is finished. A clone gets a random UUID, so till then this tells it from a copy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub building: Option<u32>,
    /// Why the VM was not finished, if it is kept for diagnosis.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
    /// The static addresses on its CD.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<IpAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seed: Option<SeedPlace>,
    /// While a move has the CD out of its drive.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seed_transit: Option<SeedTransit>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub disks: Vec<MarkedDisk>,
    /// By tag. A detached drive loses its serial number, so this is how it is known.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub volumes: BTreeMap<String, VolumePlace>,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub mac_addresses: Labels,
    #[serde(flatten)]
    pub state: MarkState,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SeedPlace {
    pub node: String,
    pub storage: String,
    /// Its name, if it was made for an earlier machine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adopted_file: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SeedTransit {
    pub slot: String,
    pub to: SeedPlace,
}

impl SeedPlace {
    pub fn file(&self, subject: &Subject<'_>) -> String {
        self.adopted_file
            .clone()
            .unwrap_or_else(|| format!("{}{SEED_FILE}", subject.identity.file_prefix()))
    }

    pub fn volume(&self, subject: &Subject<'_>) -> String {
        format!("{}:iso/{}", self.storage, self.file(subject))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MarkedDisk {
    /// None for a further disk that came with the template.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub slot: String,
    pub volume: String,
    /// For an adopted disk, which cannot be given a serial number while it is in use.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub by_slot: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum VolumePlace {
    /// The slot that it is on its way to, under a name that Proxmox has yet to give.
    Slot(String),
    Volume(String),
}

pub fn serial(disk: &str) -> String {
    shorten(disk, SERIAL_LIMIT)
}

impl MachineMark {
    pub fn building(subject: &Subject<'_>, vmid: u32, seed: Option<SeedPlace>) -> Self {
        let addresses =
            subject.blueprint.static_addresses().filter_map(|fixed| fixed.address.parse().ok());
        Self {
            building: Some(vmid),
            addresses: addresses.collect(),
            seed,
            ..Self::of(subject.mark(false))
        }
    }

    pub fn of(common: Mark) -> Self {
        let Mark {
            identity: Identity { namespace, name, id },
            hardware_uuid: uuid,
            origin,
            mac_addresses,
            state,
            ..
        } = common;
        Self { namespace, name, id, uuid, origin, mac_addresses, state, ..Self::default() }
    }

    /// The mark, unless it only came along with a clone.
    pub fn on(vmid: u32, config: &Config) -> Option<Self> {
        Self::within(config).filter(|mark| match mark.building {
            Some(building) => building == vmid,
            None => mark.uuid.eq_ignore_ascii_case(&config.uuid()),
        })
    }

    pub fn within(config: &Config) -> Option<Self> {
        read(config, MACHINE)
    }

    pub fn identity(&self) -> Identity {
        Identity { namespace: self.namespace.clone(), name: self.name.clone(), id: self.id.clone() }
    }

    pub fn neutral(&self) -> Mark {
        let (hardware_uuid, origin) = (self.uuid.clone(), self.origin.clone());
        Mark {
            identity: self.identity(),
            hardware_uuid,
            finished: self.building.is_none(),
            origin,
            mac_addresses: self.mac_addresses.clone(),
            state: self.state.clone(),
        }
    }

    pub fn description(&self) -> String {
        let (namespace, name) = (&self.namespace, &self.name);
        write(&format!("{MANAGED}{namespace}/{name}."), MACHINE, self)
    }

    /// The change that puts the mark below whatever else the description says.
    pub fn written_into(&self, config: &Config) -> Params {
        params([(
            "description",
            format!("{}\n\n{}", other_notes(config), self.description()).trim_start(),
        )])
    }

    /// With the names that its disks' volumes have now.
    pub fn with_volumes_of(&self, config: &Config) -> Self {
        let mut mark = self.clone();
        let drives: Vec<_> = config.drives().into_iter().filter(Drive::is_disk).collect();
        for drive in &drives {
            let entry = self.entry_for(drive);
            mark.disks
                .iter_mut()
                .filter(|own| Some(&**own) == entry)
                .for_each(|own| own.volume = drive.volume().into());
        }
        for drive in &drives {
            if let Some(tag) = drive.volume_tag().filter(|tag| self.volumes.contains_key(*tag)) {
                mark.note(tag, VolumePlace::Volume(drive.volume().into()));
            }
        }
        mark
    }

    /// Proxmox gives a removed disk's name out again. If the disk's entry kept it, the volume would
    /// pass for that disk once it is unused, and be freed with the VM.
    pub fn note(&mut self, tag: &str, place: VolumePlace) {
        if let VolumePlace::Volume(name) = &place {
            let outdated = self.disks.iter_mut().filter(|disk| disk.volume == *name);
            outdated.for_each(|disk| disk.volume.clear());
        }
        self.volumes.insert(tag.into(), place);
    }

    /// The entry for a drive. A move to another storage or node renames a volume and keeps its
    /// serial number, and leaves the old volume behind as unused.
    pub fn entry_for(&self, drive: &Drive) -> Option<&MarkedDisk> {
        self.disks.iter().find(|disk| match &disk.name {
            _ if drive.volume_tag().is_some() => false,
            _ if drive.bus() == "unused" => disk.volume == drive.volume(),
            Some(name) if !disk.by_slot => drive.properties.get("serial") == Some(&serial(name)),
            _ => disk.slot == drive.slot,
        })
    }
}

fn other_notes(config: &Config) -> String {
    let is_ours =
        |line: &&str| [MANAGED, MACHINE].iter().any(|start| line.trim().starts_with(start));
    config
        .text("description")
        .lines()
        .filter(|line| !is_ours(line))
        .collect::<Vec<_>>()
        .join("\n")
        .trim()
        .into()
}

/// The change that takes the mark off.
pub fn without_mark(config: &Config) -> Params {
    match other_notes(config) {
        notes if notes.is_empty() => params([("delete", "description")]),
        notes => params([("description", notes)]),
    }
}

/// On a node's own copy of a template.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CopyMark {
    pub source: u32,
    /// Of the source's config.
    pub fingerprint: String,
    /// The node that it is for.
    pub node: String,
    pub vmid: u32,
    pub finished: bool,
}

impl CopyMark {
    pub fn on(vmid: u32, config: &Config) -> Option<Self> {
        read(config, COPY).filter(|mark: &Self| mark.vmid == vmid)
    }

    pub fn description(&self) -> String {
        write(
            &format!("banlieue's copy of template {} for node {}.", self.source, self.node),
            COPY,
            self,
        )
    }
}

/// On the VM that keeps a detached volume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ParkingMark {
    /// The volume's tag.
    pub volume: String,
    pub vmid: u32,
}

impl ParkingMark {
    pub fn on(vmid: u32, config: &Config) -> Option<Self> {
        read(config, PARKING).filter(|mark: &Self| mark.vmid == vmid)
    }

    pub fn description(&self) -> String {
        write(
            "Keeps a detached VMVolume of banlieue's. Destroying this VM destroys that data.",
            PARKING,
            self,
        )
    }
}

/// On a template that was imported.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageMark {
    /// The edition's.
    pub name: String,
    pub vmid: u32,
    /// The volume that is uploaded: its CD, or a disk that goes once it is copied.
    pub upload: String,
    pub finished: bool,
}

impl ImageMark {
    pub fn on(vmid: u32, config: &Config) -> Option<Self> {
        read(config, IMAGE).filter(|mark: &Self| mark.vmid == vmid)
    }

    pub fn description(&self) -> Params {
        params([("description", write("Imported by banlieue for a VMImage.", IMAGE, self))])
    }
}

fn write(introduction: &str, prefix: &str, mark: &impl Serialize) -> String {
    let json = serde_json::json!(mark);
    format!("{introduction} Leave the next line as it is.\n\n    {prefix}{json}")
}

fn read<T: DeserializeOwned>(config: &Config, prefix: &str) -> Option<T> {
    let mut lines = config.text("description").lines();
    lines.find_map(|line| serde_json::from_str(line.trim().strip_prefix(prefix)?).ok())
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    /// VMs in the field carry this line.
    const STORED: &str = r#"banlieue-machine-v1: {"namespace":"team","name":"db","id":"i","uuid":"abc","origin":"o","disks":[{"name":"os","slot":"scsi0","volume":"a:vm-7-disk-0"}]}"#;

    fn config(uuid: &str) -> Config {
        let values = json!({
            "description": format!("my notes\r\n  {STORED}\r\nmore"), "smbios1": format!("uuid={uuid}"),
            "scsi0": "b:vm-7-disk-0,serial=os", "scsi1": "a:vm-7-disk-1", "unused0": "a:vm-7-disk-0", "unused1": "a:vm-7-disk-2",
        });
        Config::new(from_value(values).unwrap())
    }

    #[test]
    fn the_mark_survives_other_notes_and_does_not_hold_on_a_clone() {
        assert_eq!(MachineMark::on(7, &config("ABC")).unwrap().name, "db");
        assert_eq!(MachineMark::on(8, &config("other")), None);
    }

    #[test]
    fn a_moved_disk_is_still_ours_and_an_added_one_is_not() {
        let (config, mark) = (config("abc"), MachineMark::on(7, &config("abc")).unwrap());
        let ours = config.drives().into_iter().filter(|drive| mark.entry_for(drive).is_some());
        assert_eq!(ours.map(|drive| drive.slot).collect::<Vec<_>>(), ["scsi0", "unused0"]);
    }

    #[test]
    fn a_volume_in_the_slot_of_a_removed_disk_and_with_its_name_is_not_that_disk() {
        let tag = Identity::issue("team", "data").volume_tag();
        let mut mark = MachineMark::on(7, &config("abc")).unwrap();
        mark.disks[0].by_slot = true;
        mark.note(&tag, VolumePlace::Slot("scsi0".into()));
        let attached = json!({"scsi0": format!("a:vm-7-disk-0,serial={tag}")});
        let attached = Config::new(from_value(attached).unwrap());
        assert_eq!(mark.entry_for(&attached.drives()[0]), None);

        let unused = Config::new(from_value(json!({"unused0": "a:vm-7-disk-0"})).unwrap());
        assert_eq!(mark.with_volumes_of(&attached).entry_for(&unused.drives()[0]), None);
    }
}

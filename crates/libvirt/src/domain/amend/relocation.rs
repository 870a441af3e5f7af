//! A domain's XML as another host needs it. Pure.

use std::collections::BTreeMap;

use banlieue_api::infrastructure::libvirt::NetworkSource;
use roxmltree::Node;

use super::{amend, interfaces_with};
use crate::Result;
use crate::domain::interface::{Managed, Port, plug_into, source_of};
use crate::domain::{DomainMark, Medium, MediumKind, file_name, layers};
use crate::splice::Splice;
use crate::xml::Query;

/// The files that differ on another host, and the mark.
pub struct Relocation {
    pub mark: DomainMark,
    /// The element for the record of snapshots, if any come along.
    pub layers: Option<String>,
    /// By the device's name, such as `vda`.
    pub disks: BTreeMap<String, DiskCopy>,
    /// The new path of each CD and firmware file, by its path here.
    pub read_only_files: BTreeMap<String, String>,
    pub nvram: Option<String>,
}

pub struct DiskCopy {
    pub pool: String,
    pub medium: Medium,
    pub is_thin: bool,
}

/// What an interface's network class means on each of the two hosts.
pub struct Rewiring {
    pub mac: String,
    pub here: NetworkSource,
    pub there: Port,
}

/// An interface that is not on its class's network stays on the one that it has.
pub fn rewired(text: &str, rewirings: &[Rewiring]) -> Result<String> {
    amend(text, |domain, splice| {
        for Rewiring { mac, here, there } in rewirings {
            for interface in interfaces_with(domain, mac) {
                if source_of(interface).is_some_and(|source| source.has_same_device(here)) {
                    let managed = Managed {
                        vlan: here.vlan.is_some(),
                        portgroup: here.portgroup.is_some(),
                        trunks: false,
                    };
                    plug_into(splice, interface, there, managed);
                }
            }
        }
        Ok(())
    })
}

/// `receives_copy` is for the XML of the process that the disks are copied into, as opposed to the
/// stored definition.
pub fn relocated(text: &str, to: &Relocation, receives_copy: bool) -> Result<String> {
    amend(text, |domain, splice| {
        if let Some(mark) = DomainMark::node(domain) {
            splice.replace(mark, to.mark.qualified());
        }
        if let Some(record) = layers::node(domain) {
            splice.replace(record, to.layers.as_deref().unwrap_or_default());
        }
        for drive in domain.all("devices/disk") {
            if let Some(copy) = drive.get("target@dev").and_then(|device| to.disks.get(device)) {
                point_at_copy(splice, drive, copy);
                if receives_copy && copy.is_thin {
                    keep_thin(splice, drive);
                }
            }
        }
        to.nvram.as_ref().inspect(|path| set_nvram(splice, domain, path));
        for file in [domain.all("devices/disk/source"), domain.all("sysinfo/entry")].concat() {
            if let Some(path) = file.get("@file").and_then(|path| to.read_only_files.get(path)) {
                splice.set_attribute(file, "file", path);
            }
        }
        Ok(())
    })
}

pub fn with_nvram(text: &str, path: &str) -> Result<String> {
    amend(text, |domain, splice| {
        set_nvram(splice, domain, path);
        Ok(())
    })
}

fn set_nvram(splice: &mut Splice<'_>, domain: Node<'_, '_>, path: &str) {
    match (domain.all("os/nvram/source").first(), domain.all("os/nvram").first()) {
        (Some(source), _) => splice.set_attribute(*source, "file", path),
        (None, Some(nvram)) if nvram.has_children() => splice.set_text(*nvram, path),
        (None, Some(nvram)) => splice.append(*nvram, crate::xml::escape(path)),
        (None, None) => {
            let nvram = crate::xml::element("nvram").text(path);
            domain.all("os").into_iter().for_each(|os| splice.append(os, &nvram));
        }
    }
}

pub fn with_mark(text: &str, mark: &DomainMark) -> Result<String> {
    amend(text, |domain, splice| {
        DomainMark::node(domain).inspect(|old| splice.replace(*old, mark.qualified()));
        Ok(())
    })
}

/// libvirt then reads each disk's chain from its files.
pub fn without_chains(text: &str) -> Result<String> {
    amend(text, |domain, splice| {
        splice.remove(domain.all("devices/disk/backingStore"));
        Ok(())
    })
}

/// The source's encryption and security labels stay.
fn point_at_copy(splice: &mut Splice<'_>, drive: Node<'_, '_>, copy: &DiskCopy) {
    let medium = &copy.medium;
    for source in drive.all("source") {
        match drive.get("@type").filter(|_| medium.kind == MediumKind::File) {
            Some("volume") => {
                splice.set_attribute(source, "pool", &copy.pool);
                splice.set_attribute(source, "volume", file_name(&medium.path));
            }
            Some("file") => splice.set_attribute(source, "file", &medium.path),
            _ => {
                splice.set_attribute(drive, "type", medium.disk_type());
                splice.replace(source, medium.source());
            }
        }
    }
    // These say where the data lay in the old files. The copy is one file that has all of it.
    for layout in ["backingStore", "source/slices", "source/dataStore"] {
        splice.remove(drive.all(layout));
    }
    splice.set_child_attribute(drive, ["driver", "type"], &medium.format);
}

/// The copy writes zeroes for all that is unused, and these keep them from taking room.
fn keep_thin(splice: &mut Splice<'_>, drive: Node<'_, '_>) {
    for driver in drive.all("driver") {
        for setting in ["discard", "detect_zeroes"] {
            if !driver.has_attribute(setting) {
                splice.set_attribute(driver, setting, "unmap");
            }
        }
    }
}

//! A VM's devices, as vCenter lists them. Pure.

use banlieue_api::infrastructure::vsphere::Adapter;

use crate::soap::{Object, Xml};

pub const DEVICES: &str = "config.hardware.device";
/// The path of the VM's definition.
pub const HOME: &str = "config.files.vmPathName";
pub const TPM: &str = "VirtualTPM";
/// How the path of an imported ISO ends.
pub const INSTALLER: &str = "/installer.iso";

pub struct Devices<'a>(pub &'a [Xml]);

pub struct Disk<'a> {
    pub device: &'a Xml,
    pub slot: String,
    pub is_on_shared_bus: bool,
    /// Whether no other disk of the VM has its UUID.
    pub has_unique_uuid: bool,
}

impl Disk<'_> {
    pub fn uuid(&self) -> &str {
        self.device.text_at("backing.uuid")
    }

    pub fn datastore(&self) -> &str {
        datastore_in(self.device.text_at("backing.fileName"))
    }

    /// The file that is written to, and then each that it builds on.
    pub fn backings(&self) -> impl Iterator<Item = &Xml> {
        std::iter::successors(self.device.at("backing"), |backing| backing.at("parent"))
    }

    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.backings().map(|backing| backing.text_at("fileName"))
    }

    /// The file below those of its snapshots.
    pub fn base_file(&self) -> &str {
        self.files().last().unwrap_or_default()
    }

    /// Without the files of a VM that it is a linked clone of, which are in another directory.
    pub fn own_files(&self) -> impl Iterator<Item = &str> {
        let (home, _) = split_path(self.device.text_at("backing.fileName"));
        self.files().filter(move |file| split_path(file).0 == home)
    }

    /// Whether it is a raw device, or a First Class Disk such as a Kubernetes volume.
    pub fn is_managed_elsewhere(&self) -> bool {
        self.device.at("vDiskId").is_some() || self.device.at("backing.lunUuid").is_some()
    }

    /// Whether adoption gives it a name in the spec.
    pub fn is_adoptable(&self) -> bool {
        !self.is_managed_elsewhere()
            && self.device.text_at("backing.sharing") != "sharingMultiWriter"
    }

    /// Whether it is this VM's alone, and may be deleted or migrated with it.
    pub fn is_private(&self) -> bool {
        self.is_adoptable() && !self.is_on_shared_bus
    }

    pub fn bytes(&self) -> u64 {
        self.device.parsed::<u64>("capacityInKB").unwrap_or(0).saturating_mul(1024)
    }
}

/// As it is written between brackets in a path.
pub fn datastore_in(path: &str) -> &str {
    path.strip_prefix('[').and_then(|rest| rest.split_once(']')).map_or("", |(name, _)| name)
}

/// A path without its datastore.
pub fn relative(path: &str) -> &str {
    path.split_once(']').map_or(path, |(_, rest)| rest.trim_start())
}

/// The directory with its datastore, and the file's name.
pub fn split_path(path: &str) -> (&str, &str) {
    let name = relative(path).rsplit('/').next().unwrap_or_default();
    (path.strip_suffix(name).unwrap_or(path).trim_end_matches(['/', ' ']), name)
}

pub fn join_path(directory: &str, name: &str) -> String {
    format!("{directory}{}{name}", if relative(directory).is_empty() { ' ' } else { '/' })
}

/// Whether other VMs may have the controller's disks too, as the nodes of a failover cluster do.
pub fn is_shared(controller: &Xml) -> bool {
    !["", "noSharing"].contains(&controller.text_at("sharedBus"))
}

pub fn adapter_kind(adapter: Adapter) -> &'static str {
    match adapter {
        Adapter::Vmxnet3 => "VirtualVmxnet3",
        Adapter::E1000 => "VirtualE1000",
        Adapter::E1000e => "VirtualE1000e",
    }
}

pub fn is_scsi(controller: &Xml) -> bool {
    controller.at("sharedBus").is_some() && controller.kind != "VirtualNVMEController"
}

impl<'a> Devices<'a> {
    pub fn of(vm: &'a Object) -> Self {
        Self(vm.list(DEVICES))
    }

    pub fn has(&self, kind: &str) -> bool {
        self.0.iter().any(|device| device.kind == kind)
    }

    pub fn nics(&self) -> impl Iterator<Item = &'a Xml> + use<'a> {
        self.0.iter().filter(|device| {
            device.at("macAddress").is_some() || device.at("addressType").is_some()
        })
    }

    /// The drive that holds an imported ISO.
    pub fn installer(&self) -> Option<&'a Xml> {
        let is_imported = |path: &str| path.ends_with(INSTALLER) && path.contains("banlieue-");
        self.0.iter().find(|device| is_imported(device.text_at("backing.fileName")))
    }

    pub fn nic_with(&self, mac: &str) -> Option<&'a Xml> {
        self.nics().find(|nic| nic.text_at("macAddress").eq_ignore_ascii_case(mac))
    }

    /// In the order of their keys, which puts the usual boot disk first.
    pub fn disks(&self) -> Vec<Disk<'a>> {
        let mut disks: Vec<_> =
            self.0.iter().filter(|device| device.kind == "VirtualDisk").collect();
        disks.sort_by_key(|disk| disk.parsed::<i64>("key"));
        let uuid = |device: &'a Xml| device.text_at("backing.uuid");
        let describe = |device| Disk {
            has_unique_uuid: disks.iter().filter(|it| uuid(it) == uuid(device)).count() == 1,
            device,
            slot: self.slot_of(device),
            is_on_shared_bus: self.controller_of(device).is_some_and(is_shared),
        };
        disks.iter().copied().map(describe).collect()
    }

    pub fn controller_of(&self, device: &Xml) -> Option<&'a Xml> {
        self.0.iter().find(|other| other.text_at("key") == device.text_at("controllerKey"))
    }

    pub fn slot_of(&self, device: &Xml) -> String {
        let bus = self.controller_of(device).map_or_else(String::new, |controller| {
            let family = if is_scsi(controller) { "scsi" } else { &controller.kind };
            format!("{family}{}", controller.text_at("busNumber"))
        });
        format!("{bus}:{}", device.text_at("unitNumber"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_splits_and_joins_also_at_the_top_of_its_datastore() {
        for (path, parts) in [("[a b] c/d/e", ("[a b] c/d", "e")), ("[a] e", ("[a]", "e"))] {
            assert_eq!((split_path(path), &*join_path(parts.0, parts.1)), (parts, path));
        }
    }
}

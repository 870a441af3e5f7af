//! Keeps a BIOS VM booting from the disks that it has. Pure.
//!
//! The BIOS tries only the first disk that it finds, and it finds SCSI first. New disks go on SCSI, so
//! a blank one can come before the OS.

use crate::devices::{Devices, is_scsi};
use crate::soap::{Object, Xml, el};

const DISK: &str = "VirtualMachineBootOptionsBootableDiskDevice";
const CD: &str = "VirtualMachineBootOptionsBootableCdromDevice";

/// The VM's boot options with its present disks in the order, if a new disk at this SCSI bus and unit
/// would otherwise come first.
pub fn with_present_disks(vm: &Object, new: (u32, u32)) -> Option<Xml> {
    let devices = Devices::of(vm);
    let disks = devices.disks();
    let options = vm.get("config.bootOptions");
    let mut options = el("bootOptions").and(options.into_iter().flat_map(|it| it.children.clone()));
    let mut places = disks.iter().filter_map(|disk| {
        let controller = devices.controller_of(disk.device).filter(|it| is_scsi(it))?;
        controller.parsed("busNumber").zip(disk.device.parsed("unitNumber"))
    });
    let has = |kind: &str| options.all("bootOrder").any(|entry| entry.kind == kind);
    if disks.is_empty() || has(DISK) || places.any(|place| place < new) {
        return None;
    }
    // An installer must still boot while the disks are empty.
    let cd = (devices.has("VirtualCdrom") && !has(CD)).then(|| el("bootOrder").typed(CD));
    let entries = disks
        .iter()
        .map(|disk| el("bootOrder").typed(DISK).with("deviceKey", disk.device.text_at("key")));
    let end = options.children.iter().position(|field| field.name() == "networkBootProtocol");
    let later = options.children.split_off(end.unwrap_or(options.children.len()));
    Some(options.and(entries).and(cd).and(later))
}

//! Growing a disk, and moving one to another storage or VM.

use serde_json::Value;

use super::{drives, update};
use crate::pve::call::Call;
use crate::pve::config::{Config, print_boot_order};
use crate::pve::failure::{Failure, Outcome, error, refuse_if};
use crate::pve::property::{Properties, family, parse_size, print_size};
use crate::pve::storage::Volume;
use crate::pve::volid::{format_of, leaf};

/// Every check is in the task.
pub fn resize(call: &mut Call) -> Outcome<Value> {
    call.check_root_only("skiplock")?;
    let (vmid, key, size): (u32, String, String) =
        (call.required("vmid")?, call.required("disk")?, call.required("size")?);
    call.fork("resize", vmid, move |call| call.locking(vmid, |call| grow(call, vmid, &key, &size)))
}

fn grow(call: &mut Call, vmid: u32, key: &str, asked: &str) -> Outcome {
    call.take_time(1)?;
    call.vm(vmid)?.config.check_digest(call.param("digest"))?;
    let mut config = call.load_unlocked(vmid)?;
    let mut drive = drive(&config, key)?;
    refuse_if!(drive.is_optical(), "you can't resize a cdrom");
    call.demand_space(drive.storage().unwrap_or_default())?;
    let volume = call.state.storages.find(&call.node, &drive.head)?.clone();
    let bytes =
        parse_size(asked.trim_start_matches('+')).ok_or_else(|| error!("internal error"))?;
    let size = if asked.starts_with('+') { volume.size.saturating_add(bytes) } else { bytes };
    refuse_if!(size < volume.size, "shrinking disks is not supported");
    if size == volume.size {
        return Ok(());
    }
    let storage = call.state.storages.get(&drive.head)?;
    storage.check_room(&call.node, leaf(&drive.head), size - volume.size)?;
    call.state.storages.put(&call.node, Volume { size, ..volume })?;
    drive.set("size", print_size(size));
    config.set(key, drive.print());
    call.save(vmid, &config)
}

fn drive(config: &Config, key: &str) -> Outcome<Properties> {
    config.get(key).map(Properties::drive).ok_or_else(|| error!("disk '{key}' does not exist"))
}

fn load_unchanged(call: &Call, vmid: u32, digest: &str) -> Outcome<Config> {
    let config = call.load_unlocked(vmid)?;
    let changed = config.check_digest(call.param(digest)).is_err();
    refuse_if!(changed, "detected modified configuration - file changed by other user? Try again.");
    Ok(config)
}

pub fn move_disk(call: &mut Call) -> Outcome<Value> {
    let (vmid, key): (u32, String) = (call.required("vmid")?, call.required("disk")?);
    let complaint = match (call.optional::<String>("storage"), call.optional("target-vmid")) {
        (Some(storage), None) => return to_storage(call, vmid, key, &storage),
        (None, Some(target)) => return to_vm(call, vmid, key, target),
        (None, None) => "both 'storage' and 'target-vmid' missing, either needs to be set",
        _ => "either set 'storage' or 'target-vmid', but not both",
    };
    Err(Failure::parameters(
        ["storage", "target-vmid"].map(|it| (it.into(), complaint.into())).into(),
    ))
}

fn to_storage(call: &mut Call, vmid: u32, key: String, storage: &str) -> Outcome<Value> {
    let load = move |call: &Call, key: &str| {
        let config = load_unchanged(call, vmid, "digest")?;
        let drive = drive(&config, key)?;
        refuse_if!(drive.is_cd(), "you can't move a cdrom");
        let same_format = call.param("format").is_none_or(|it| it == format_of(&drive.head));
        let same = same_format && drive.storage() == call.param("storage");
        refuse_if!(same, "you can't move to the same storage with same format");
        Ok((config, drive))
    };
    call.demand_space(storage)?;
    load(call, &key)?;
    call.state.storages.for_images(storage)?;
    call.fork("qmmove", vmid, move |call| {
        call.locking(vmid, |call| {
            let failed = |failure: Failure| failure.prefixed("storage migration failed: ");
            call.take_time(1).map_err(failed)?;
            let (mut config, old) = load(call, &key)?;
            let mut new = drives::copy(call, &old, vmid).map_err(failed)?;
            if config.is_on("template") && !new.is_optical() {
                new.head = call.state.storages.make_base(&call.node, &new.head)?;
            }
            config.set(&key, if family(&key) == "unused" { new.head } else { new.print() });
            match call.flag("delete") {
                true => drives::discard(call, &[old.head]),
                false => config.add_unused(&old.head),
            }
            call.save(vmid, &config)
        })
    })
}

fn to_vm(call: &mut Call, vmid: u32, key: String, target: u32) -> Outcome<Value> {
    let slot = call.optional("target-disk").unwrap_or(key.clone());
    call.demand_on_vm(target, "VM.Config.Disk")?;
    let same = vmid == target;
    refuse_if!(same, "target-vmid" => "must be different than source VMID to reassign disk");
    let (_, drive) = check_reassignment(call, vmid, &key, target, &slot)?;
    call.demand_space(drive.storage().unwrap_or_default())?;
    let id = format!("{vmid}-{key}>{target}-{slot}");
    let reassign = move |call: &mut Call| {
        call.take_time(1)?;
        let (mut source, mut drive) = check_reassignment(call, vmid, &key, target, &slot)?;
        drive.head = call.state.storages.give(&call.node, &drive.head, target)?;
        let mut boot = source.boot_order();
        if boot.contains(&key) {
            boot.retain(|device| *device != key);
            source.set("boot", print_boot_order(&boot));
        }
        source.values.remove(&key);
        call.save(vmid, &source)?;
        if family(&slot) != "unused" {
            return update::set(call, target, &slot, drive.print());
        }
        let mut config = call.load(target)?;
        config.set(&slot, drive.head);
        call.save(target, &config)
    };
    call.fork("qmmove", id, move |call| call.locking(vmid, |call| call.locking(target, reassign)))
}

fn check_reassignment(
    call: &Call,
    vmid: u32,
    key: &str,
    target: u32,
    slot: &str,
) -> Outcome<(Config, Properties)> {
    let node = |vmid| call.state.vms.get(&vmid).map(|vm| &vm.node);
    let from = node(vmid).ok_or_else(|| error!("could not find VM {vmid}"))?;
    let to = node(target).ok_or_else(|| error!("could not find target VM {target}"))?;
    refuse_if!(from != to, "Both VMs need to be on the same node ({from} != {to})");
    let source = load_unchanged(call, vmid, "digest")?;
    let receiver = load_unchanged(call, target, "target-digest")?;
    let template = source.is_on("template") || receiver.is_on("template");
    refuse_if!(template, "Can't move disks from or to template VMs");
    let drive =
        drive(&source, key).map_err(|_| error!("Disk '{key}' for VM '{vmid}' does not exist"))?;
    let taken = receiver.get(slot).is_some();
    refuse_if!(taken, "Target disk key '{slot}' is already in use for VM '{target}'");
    refuse_if!(drive.is_cd(), "CD drive contents can't be moved to another VM");
    refuse_if!(
        source.is_in_snapshot(&drive.head),
        "Can't move disk used by a snapshot to another VM"
    );
    refuse_if!(
        call.is_running(vmid) && family(key) != "unused",
        "Cannot move disk to another VM while the source VM is running - detach first"
    );
    Ok((source, drive))
}

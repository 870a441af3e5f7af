//! Moving a VM to another node, with its local volumes.

use std::collections::BTreeMap;

use serde_json::Value;

use super::ha;
use crate::pve::call::Call;
use crate::pve::config::Config;
use crate::pve::failure::{Outcome, error, refuse_if};
use crate::pve::property::{Properties, family, is_drive, list};
use crate::pve::storage::Wanted;
use crate::pve::volid::{base_of, format_of, leaf, owner_of};

pub fn migrate(call: &mut Call) -> Outcome<Value> {
    let (vmid, target): (u32, String) = (call.required("vmid")?, call.required("target")?);
    refuse_if!(target == call.node, "target" => "target is local node.");
    call.state.check_quorum()?;
    call.state.check_node(&target)?;
    call.check_root_only("force migration_network migration_type")?;
    call.load_unlocked(vmid)?;
    let offline = !call.flag("online");
    refuse_if!(call.is_running(vmid) && offline, "can't migrate running VM without --online");
    for entry in list(call.param("targetstorage").unwrap_or_default()).filter(|&it| it != "1") {
        let id = entry.rsplit(':').next().unwrap_or_default();
        call.demand_on_vm(vmid, "VM.Config.Disk")?;
        let storage = call.state.storages.get(id)?;
        call.demand_space(id)?;
        refuse_if!(!storage.takes("images"), "storage '{id}' does not support vm images");
    }
    match ha::manages(call, vmid) {
        true => ha::request_migration(call, vmid, target),
        false => fork(call, vmid, target),
    }
}

pub fn fork(call: &mut Call, vmid: u32, target: String) -> Outcome<Value> {
    call.fork("qmigrate", vmid, move |call| {
        call.locking(vmid, |call| {
            let mut config = call.load_unlocked(vmid)?;
            config.set("lock", "migrate");
            call.save(vmid, &config)
        })?;
        // The exit status does not say why: only the log does.
        let moved = call.take_time(8).and_then(|()| {
            transfer(call, vmid, &target).map_err(|failure| {
                call.log(format!("ERROR: migration aborted (duration 00:00:01): {failure}"));
                error!("migration aborted")
            })
        });
        let mut config = call.load(vmid)?;
        config.values.remove("lock");
        call.save(vmid, &config)?;
        moved?;
        call.state.vms.entry(vmid).and_modify(|vm| vm.node = target);
        if let Some(cause) = call.state.faults.take("migration-cleanup").failure {
            call.log(format!("ERROR: {cause}"));
            call.log("ERROR: migration finished with problems (duration 00:00:01)");
            return Err(error!("migration problems"));
        }
        Ok(())
    })
}

fn mapped_storage(call: &Call, source: &str) -> String {
    let entries = || list(call.param("targetstorage").unwrap_or_default());
    let paired = entries().find_map(|entry| entry.strip_prefix(source)?.strip_prefix(':'));
    let default = entries().find(|&entry| entry != "1" && !entry.contains(':'));
    paired.or(default).unwrap_or(source).into()
}

fn local_drives(call: &mut Call, vmid: u32, config: &Config) -> Outcome<Vec<(String, Properties)>> {
    let mut drives = config.all_drives();
    drives.retain(|(_, drive)| call.state.storages.get(&drive.head).is_ok_and(|it| !it.shared));
    let mut blocked = false;
    for (key, drive) in &drives {
        let live = is_copied_live(call, vmid, key, drive);
        let reason = if drive.is_cd() {
            "local cdrom image"
        } else if owner_of(&drive.head) != Some(vmid) {
            "owned by other VM"
        } else if call.state.storages.has_linked_clones(&call.node, &drive.head) {
            "referenced by linked clone(s)"
        } else if config.is_in_snapshot(&drive.head) {
            "non-migratable snapshot exists"
        } else if live && !call.flag("with-local-disks") {
            "can't live migrate attached local disks without with-local-disks option"
        } else {
            continue;
        };
        call.log(format!("can't migrate local disk '{}': {reason}", drive.head));
        blocked = true;
    }
    refuse_if!(blocked, "Problem found while scanning volumes - can't migrate VM - check log");
    for (_, Properties { head: volid, .. }) in &drives {
        let base = base_of(volid).unwrap_or_default();
        refuse_if!(
            !base.is_empty(),
            "Problem found while scanning volumes - can't migrate '{volid}' as it's a clone of \
             '{base}'"
        );
    }
    Ok(drives)
}

fn is_copied_live(call: &Call, vmid: u32, key: &str, drive: &Properties) -> bool {
    call.is_running(vmid) && is_drive(key) && key != "tpmstate0" && !drive.is_optical()
}

fn transfer(call: &mut Call, vmid: u32, target: &str) -> Outcome {
    refuse_if!(
        !call.state.is_online(target),
        "Can't connect to destination address using public key"
    );
    let mut config = call.load(vmid)?;
    let mut copies = BTreeMap::new();
    for (key, drive) in local_drives(call, vmid, &config)? {
        if copies.contains_key(&drive.head) {
            continue;
        }
        match send(call, vmid, target, &key, &drive) {
            Ok(copy) => drop(copies.insert(drive.head, copy)),
            Err(failure) => {
                copies.values().for_each(|copy| drop(call.state.storages.free(target, copy)));
                return Err(failure);
            }
        }
    }
    let entries = config.values.iter_mut().chain(&mut config.pending);
    for (_, value) in entries.filter(|(key, _)| is_drive(key) || family(key) == "unused") {
        let drive = Properties::drive(value);
        if let Some(copy) = copies.get(&drive.head) {
            *value = Properties { head: copy.clone(), ..drive }.print();
        }
    }
    copies.keys().for_each(|original| drop(call.state.storages.free(&call.node, original)));
    call.save(vmid, &config)
}

/// A volume keeps its name if it is copied offline and the name is free.
fn send(
    call: &mut Call,
    vmid: u32,
    target: &str,
    key: &str,
    drive: &Properties,
) -> Outcome<String> {
    let storages = &call.state.storages;
    let volid = &drive.head;
    let id = mapped_storage(call, drive.storage().unwrap_or_default());
    let from = storages.get(volid)?;
    let to = storages.get(&id)?;
    let keeps_name = !is_copied_live(call, vmid, key, drive)
        && from.holds_files() == to.holds_files()
        && !to.has_image(target, leaf(volid));
    let wanted = Wanted {
        name: keeps_name.then(|| leaf(volid)),
        format: Some(format_of(volid)),
        cloud_init: drive.is_cloud_init(),
        ..Wanted::disk(vmid, storages.find(&call.node, volid)?.size)
    };
    call.state.storages.allocate(target, &id, wanted)
}

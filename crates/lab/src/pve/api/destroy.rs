//! Destroying a VM.

use std::collections::BTreeSet;

use serde_json::Value;

use super::drives;
use crate::pve::call::Call;
use crate::pve::config::Config;
use crate::pve::failure::{Outcome, refuse_if};
use crate::pve::volid::owner_of;

pub fn destroy(call: &mut Call) -> Outcome<Value> {
    let vmid = call.required("vmid")?;
    call.check_root_only("skiplock")?;
    check(call, vmid)?;
    call.fork("qmdestroy", vmid, move |call| call.locking(vmid, |call| run(call, vmid)))
}

fn check(call: &Call, vmid: u32) -> Outcome {
    call.vm(vmid)?.config.check_unprotected(&format!("can't remove VM {vmid}"))?;
    refuse_if!(
        call.state.ha.contains_key(&vmid) && !call.flag("purge"),
        "unable to remove VM {vmid} - used in HA resources and purge parameter not set."
    );
    refuse_if!(call.is_running(vmid), "VM {vmid} is running - destroy failed");
    Ok(())
}

fn run(call: &mut Call, vmid: u32) -> Outcome {
    call.take_time(2)?;
    check(call, vmid)?;
    let drives = call.load_unlocked(vmid)?.all_drives().into_iter().map(|(_, drive)| drive);
    let mut volids: BTreeSet<_> =
        drives.filter(|drive| drives::is_owned(drive, vmid)).map(|drive| drive.head).collect();
    for volid in &volids {
        let used = call.state.storages.has_linked_clones(&call.node, volid);
        refuse_if!(used, "base volume '{volid}' is still in use by linked cloned");
    }
    call.save(vmid, &Config::of(&[("lock", "destroyed")]))?;
    if call.flag("destroy-unreferenced-disks") {
        let all = call.state.storages.all.values().flat_map(|it| it.volumes(&call.node));
        let owned = all.filter(|volume| owner_of(&volume.volid) == Some(vmid));
        volids.extend(owned.map(|volume| volume.volid.clone()));
    }
    for volid in volids {
        if let Err(failure) = call.state.storages.free(&call.node, &volid) {
            let line = format!("Could not remove disk '{volid}', check manually: {failure}");
            if call.is_v9() { call.warn(&line) } else { call.log(line) }
        }
    }
    call.state.acl.remove(&format!("/vms/{vmid}"));
    call.state.purge_from_ha(vmid);
    call.remove_config(vmid);
    Ok(())
}

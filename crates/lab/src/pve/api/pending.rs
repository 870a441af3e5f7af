//! Applying pending changes: all of them to a stopped VM, some to a running one.

use std::collections::BTreeSet;

use super::drives;
use super::rights::CLOUD_INIT_KEYS;
use crate::pve::call::Call;
use crate::pve::config::{Config, Values, memory_mib};
use crate::pve::failure::{Failure, Outcome, refuse_if};
use crate::pve::property::{Properties, among, family, is_drive};
use crate::pve::state::BRIDGES;

const IMMEDIATE: &str = "description hookscript lock migrate_downtime migrate_speed name onboot \
    protection shares startup tags vmstatestorage";
const COLD_DISK_OPTIONS: &str = "aio cache discard iothread product queues ro ssd vendor";

pub fn apply(call: &mut Call, vmid: u32, config: &mut Config) -> Outcome {
    let mut errors = Values::new();
    for key in config.deletions.clone().into_keys() {
        if let Err(failure) = remove(call, vmid, config, &key) {
            errors.insert(key.clone(), format!("unable to apply pending change {key} : {failure}"));
        }
    }
    for (key, value) in std::mem::take(&mut config.pending) {
        replace(call, vmid, config, &key, value);
    }
    conclude(errors)
}

/// Tries only the keys that were just written. What fails stays pending.
pub fn hot_plug(
    call: &mut Call,
    vmid: u32,
    config: &mut Config,
    touched: &BTreeSet<String>,
) -> Outcome {
    let before = config.clone();
    let mut errors = Values::new();
    let deletions = before.deletions.keys().map(|key| (key, None));
    let changes = before.pending.iter().map(|(key, value)| (key, Some(value.as_str())));
    for (key, value) in deletions.chain(changes) {
        let immediate = among(IMMEDIATE, key) || among(CLOUD_INIT_KEYS, family(key));
        if !immediate && !touched.contains(key) {
            continue;
        }
        let live = if immediate { Ok(true) } else { is_live(&before, key, value) };
        let outcome = live.and_then(|live| match value {
            _ if !live => Ok(()),
            None => remove(call, vmid, config, key),
            Some(value) => {
                config.pending.remove(key);
                let medium = Properties::drive(value);
                // Swapping a cloud-init image for another medium forgets its volume.
                if is_drive(key) && medium.is_optical() && medium.head != "none" {
                    config.values.remove(key);
                }
                replace(call, vmid, config, key, value.into());
                Ok(())
            }
        });
        if let Err(failure) = outcome {
            errors.insert(key.clone(), format!("hotplug problem - {failure}"));
        }
    }
    conclude(errors)
}

fn conclude(errors: Values) -> Outcome {
    if errors.is_empty() { Ok(()) } else { Err(Failure::parameters(errors)) }
}

fn remove(call: &mut Call, vmid: u32, config: &mut Config, key: &str) -> Outcome {
    if let Some(drive) = config.get(key).filter(|_| is_drive(key)).map(Properties::drive) {
        if config.deletions.get(key) == Some(&true) {
            call.demand_on_vm(vmid, "VM.Config.Disk")?;
            drives::deallocate(call, vmid, &drive)?;
        } else {
            drives::detach(call, vmid, config, &drive);
        }
    }
    config.deletions.remove(key);
    config.values.remove(key);
    Ok(())
}

fn replace(call: &mut Call, vmid: u32, config: &mut Config, key: &str, value: String) {
    let old = config.get(key).filter(|_| is_drive(key)).map(Properties::drive);
    if let Some(old) = old.filter(|old| old.head != Properties::drive(&value).head) {
        drives::detach(call, vmid, config, &old);
    }
    config.set(key, value);
}

/// Whether a running VM takes a new value, or a deletion, without a restart.
fn is_live(config: &Config, key: &str, value: Option<&str>) -> Outcome<bool> {
    let old = config.get(key);
    Ok(match family(key) {
        "cpulimit" | "cpuunits" => true,
        "balloon" => (old == Some("0")) == (value == Some("0")),
        "tablet" | "usb" => config.hot_plugs("usb"),
        "hotplug" => {
            ![old, value].iter().flatten().any(|it| it.contains("cpu") || it.contains("memory"))
        }
        "vcpus" if config.hot_plugs("cpu") => {
            let wanted = value.and_then(|it| it.parse().ok()).unwrap_or(0);
            refuse_if!(config.most_cpus() < wanted, "you can't add more vcpus than maxcpus");
            true
        }
        "memory" if config.hot_plugs("memory") => {
            refuse_if!(memory_mib(value) < 1024, "memory cannot be lower than 1024 MB");
            check_dimms(memory_mib(value))?;
            true
        }
        "net" => {
            let old = old.map(Properties::nic);
            let new = value.map(Properties::nic);
            let in_place = old.zip(new.as_ref()).is_some_and(|(old, new)| {
                old.head == new.head && !old.differs(new, "macaddr mtu queues")
            });
            let live = in_place || config.hot_plugs("network");
            new.filter(|_| live).as_ref().map_or(Ok(()), check_bridge_exists)?;
            live
        }
        "ide" | "sata" | "scsi" | "virtio" => {
            let plugs = config.hot_plugs("disk") && among("scsi virtio", family(key));
            let Some((old, new)) = old.map(Properties::drive).zip(value.map(Properties::drive))
            else {
                return Ok(plugs);
            };
            refuse_if!(old.is_optical() != new.is_optical(), "unable to change media type");
            let same = old.head == new.head;
            old.is_optical() || if same { !old.differs(&new, COLD_DISK_OPTIONS) } else { plugs }
        }
        _ => false,
    })
}

pub fn check_bridge_exists(nic: &Properties) -> Outcome {
    let Some(bridge) = nic.get("bridge") else { return Ok(()) };
    refuse_if!(!BRIDGES.iter().any(|it| it.0 == bridge), "bridge '{bridge}' does not exist");
    Ok(())
}

/// Above a fixed 1024 MiB come 32 modules of 512 MiB, then 32 of twice that, and so on.
pub fn check_dimms(mib: u64) -> Outcome {
    refuse_if!(mib > 4 << 20, "you cannot add more memory than max mem 4194304 MB!");
    let mut start = 1024;
    let mut module = 512;
    while mib > start + 32 * module {
        (start, module) = (start + 32 * module, module * 2);
    }
    let aligned = mib.saturating_sub(start).is_multiple_of(module);
    refuse_if!(!aligned, "memory size ({mib}) must be aligned to {module} for hotplugging");
    Ok(())
}

//! Changing a configuration. Each key is written to the pending section on its own, and applied
//! only at the end, so a failure leaves the earlier keys pending even on a stopped VM.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{drives, pending, rights};
use crate::pve::call::Call;
use crate::pve::config::{Config, Values, boot_order, memory_mib, print_boot_order};
use crate::pve::failure::{Outcome, refuse_if};
use crate::pve::property::{Properties, family, is_drive, list, normal_tags};

struct Update {
    vmid: u32,
    settings: Values,
    deletions: Vec<String>,
    reverts: Vec<String>,
    /// As it was before the update, plus the update's own side effects.
    boot: Vec<String>,
}

pub fn put(call: &mut Call) -> Outcome<Value> {
    let update = Update::of(call)?;
    call.locking(update.vmid, |call| update.run(call))?;
    Ok(Value::Null)
}

pub fn post(call: &mut Call) -> Outcome<Value> {
    let update = Update::of(call)?;
    let vmid = update.vmid;
    if !call.is_v9() {
        call.locking(vmid, |call| update.load(call))?;
    }
    let upid = call.fork("qmconfig", vmid, move |call| call.locking(vmid, |it| update.run(it)))?;
    call.linger(upid, "background_delay", &format!("failed to update VM {vmid}: "))
}

/// As a request that sets one key would, for a caller that holds the lock.
pub fn set(call: &mut Call, vmid: u32, key: &str, value: String) -> Outcome {
    let settings = [(key.into(), value)].into();
    let update = Update { vmid, settings, deletions: vec![], reverts: vec![], boot: vec![] };
    update.write(call, call.load(vmid)?)
}

impl Update {
    fn of(call: &Call) -> Outcome<Self> {
        call.check_root_only("skiplock")?;
        let keys = |name| -> Vec<String> {
            let keys = list(call.param(name).unwrap_or_default());
            keys.map(|key| if key == "cdrom" { "ide2" } else { key }.into()).collect()
        };
        let vmid = call.required("vmid")?;
        let deletions = keys("delete");
        let reverts = keys("revert");
        let settings =
            drives::settings(call, "background_delay delete digest force revert skiplock")?;
        let is_empty = settings.is_empty() && deletions.is_empty() && reverts.is_empty();
        refuse_if!(is_empty, "no options specified");
        for (verb, keys) in [("revert", &reverts), ("delete", &deletions)] {
            for key in keys {
                refuse_if!(!rights::is_option(key), verb => "unknown option '{key}'");
                refuse_if!(
                    settings.contains_key(key),
                    "delete" => "you can't use '-{key}' and -{verb} {key}' at the same time"
                );
            }
        }
        for key in &deletions {
            refuse_if!(
                reverts.contains(key),
                "revert" => "you can't use '-delete {key}' and -revert {key}' at the same time"
            );
            rights::check_key(call, vmid, key)?;
        }
        rights::check_settings(call, vmid, &settings)?;
        let update = Self { vmid, settings, deletions, reverts, boot: Vec::new() };
        // 8.4 looks at the file only once it has the lock.
        if call.is_v9() {
            update.load(call)?;
        }
        Ok(update)
    }

    fn load(&self, call: &Call) -> Outcome<Config> {
        call.vm(self.vmid)?.config.check_digest(call.param("digest"))?;
        let config = call.load_unlocked(self.vmid)?;
        let newest = |key| {
            let sources = [&self.settings, &config.pending, &config.values];
            sources.into_iter().find_map(|values| values.get(key)).map(String::as_str)
        };
        let balloon = newest("balloon").and_then(|it| it.parse().ok()).unwrap_or(0);
        let touched = ["memory", "balloon"].iter().any(|key| self.settings.contains_key(*key));
        refuse_if!(
            touched && memory_mib(newest("memory")) < balloon,
            "balloon value too large (must be smaller than assigned memory)"
        );
        Ok(config)
    }

    fn run(self, call: &mut Call) -> Outcome {
        call.take_time(2)?;
        let config = self.load(call)?;
        self.write(call, config)
    }

    fn write(mut self, call: &mut Call, mut config: Config) -> Outcome {
        let vmid = self.vmid;
        call.save(vmid, &config)?;
        for key in std::mem::take(&mut self.reverts) {
            match config.get(&key) {
                Some(value) => drop(self.settings.insert(key, value.into())),
                None => self.deletions.push(key),
            }
        }
        self.boot = config.boot_order();
        let mut touched = BTreeSet::new();
        for key in self.deletions.clone() {
            self.delete(call, &mut config, &key)?;
            call.save(vmid, &config)?;
            touched.insert(key);
        }
        // The real order is random. This one is the worst: a new CD drive overwrites a new `boot`.
        for (key, value) in self.settings.clone() {
            if config.pending.get(&key) != Some(&value) {
                self.change(call, &mut config, &key, value)?;
                call.save(vmid, &config)?;
            }
            touched.insert(key);
        }
        let Config { values, pending, deletions, .. } = &mut config;
        pending.retain(|key, value| values.get(key) != Some(value));
        deletions.retain(|key, _| values.contains_key(key));
        let applied = match call.is_running(vmid) {
            true => pending::hot_plug(call, vmid, &mut config, &touched),
            false => pending::apply(call, vmid, &mut config),
        };
        call.save(vmid, &config).and(applied)
    }

    fn delete(&mut self, call: &mut Call, config: &mut Config, key: &str) -> Outcome {
        let Some(value) = config.values.get(key).or(config.pending.get(key)).cloned() else {
            call.log(format!("cannot delete '{key}' - not set in current configuration!"));
            return Ok(());
        };
        let drive = Properties::drive(&value);
        let is_unused = family(key) == "unused";
        if is_unused {
            config.check_unprotected(&format!("can't remove unused disk '{value}'"))?;
        } else if is_drive(key) {
            config.check_unprotected(&format!("can't remove drive '{key}'"))?;
        }
        rights::check_value(call, self.vmid, key, &value)?;
        if config.pending.remove(key).is_some() && is_drive(key) {
            drives::detach(call, self.vmid, config, &drive);
        }
        if self.boot.iter().any(|device| device == key) {
            self.boot.retain(|device| device != key);
            config.pending.insert("boot".into(), print_boot_order(&self.boot));
        }
        if is_unused {
            drives::deallocate(call, self.vmid, &drive)?;
            config.values.remove(key);
        } else {
            config.deletions.insert(key.into(), call.flag("force"));
        }
        Ok(())
    }

    fn change(
        &mut self,
        call: &mut Call,
        config: &mut Config,
        key: &str,
        mut value: String,
    ) -> Outcome {
        for value in config.get(key).into_iter().chain([&*value]) {
            rights::check_value(call, self.vmid, key, value)?;
        }
        if is_drive(key) {
            if let Some(replaced) = config.pending.get(key).map(|it| Properties::drive(it)) {
                drives::detach(call, self.vmid, config, &replaced);
            }
            let drive = drives::provide(call, self.vmid, config, key, &value)?;
            if drive.is_cd() && !self.boot.is_empty() && !self.boot.iter().any(|it| it == key) {
                self.boot.push(key.into());
                config.pending.insert("boot".into(), print_boot_order(&self.boot));
            }
            value = drive.print();
        } else if key == "tags" {
            value = normal_tags(&value);
        } else if key == "boot" && !boot_order(&value).is_empty() {
            let devices = boot_order(&value);
            for device in &devices {
                let sources = [&config.values, &config.pending, &self.settings];
                let exists = sources.iter().any(|values| values.contains_key(device));
                refuse_if!(
                    !exists || self.deletions.contains(device),
                    "invalid bootorder: device '{device}' does not exist'"
                );
            }
            value = print_boot_order(&devices);
            config.deletions.insert("bootdisk".into(), false);
        }
        config.pending.insert(key.into(), value);
        config.deletions.remove(key);
        Ok(())
    }
}

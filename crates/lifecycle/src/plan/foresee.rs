//! The plan for a spec that has yet to be applied, from a machine's status alone.

use banlieue_api::blueprint::{Blueprint, Disk};
use banlieue_api::change::{ChangeClass, PendingChange, RestartPolicy};
use banlieue_api::common::{Labels, PowerState};
use banlieue_api::identity::Identity;
use banlieue_api::infrastructure::machine::MachineStatus;
use banlieue_api::names::feature;
use serde_json::{Value, json};

use super::{
    Circumstances, Edit, HELD, HIGH_AVAILABILITY, Plan, Remedy, SECURITY_GROUPS, Setting, compare,
};
use crate::{Hardware, ObservedDisk, ObservedNic, ObservedVolume, Volume};

/// What a machine would have to change beyond what is pending already, were `wanted` its spec.
pub fn foresee(
    identity: &Identity,
    [present, wanted]: [&Blueprint; 2],
    status: &MachineStatus,
) -> Vec<PendingChange> {
    let [present, wanted] = &[present, wanted].map(|blueprint| {
        let mut blueprint = blueprint.clone();
        blueprint.give_mac_addresses(identity);
        blueprint
    });
    let (settings, off) = (&wanted.settings, PowerState::PoweredOff);
    let volumes = settings.volumes.iter().map(|volume| Volume {
        name: volume.name.clone(),
        tag: volume.name.clone(),
        size_gib: volume.size_gib,
        storage: volume.storage.clone(),
        backend_ref: String::new(),
        serial: None,
        has_existed: false,
    });
    let dropped = present
        .settings
        .volumes
        .iter()
        .filter(|old| settings.volumes.iter().all(|new| new.name != old.name));
    let circumstances = Circumstances {
        baseline: Some(&status.baseline),
        corrects_drift: settings.update_policy.corrects_drift(settings.adopt_id.is_some()),
        is_off: status.observed_power_state == Some(off) || settings.desired_power_state == off,
        volumes: &Vec::from_iter(volumes),
        unwanted_volumes: &Vec::from_iter(dropped.map(|old| (old.name.clone(), old.name.clone()))),
        refused_live: &[],
    };
    let actual = Hardware {
        settings: options(present, wanted, &status.baseline),
        ..hardware(present, status)
    };
    let mut settings = compare::all(wanted, &actual, &circumstances);
    let pending = |field: &str| status.pending_changes.iter().find(|known| known.field == field);
    for setting in &mut settings {
        pending(&setting.field).inspect(|known| setting.current.clone_from(&known.current));
    }
    let agreed = settings.iter().filter(|setting| setting.current == setting.desired);
    let agreed: Vec<_> = agreed.map(|setting| setting.field.clone()).collect();
    let changes = Plan::of(settings, &circumstances).changes;
    let is_news = |change: &PendingChange| {
        pending(&change.field).is_none_or(|known| known.desired != change.desired)
    };
    let news = changes.iter().map(|change| change.pending(None)).filter(is_news);
    let mut all: Vec<_> = news.collect();
    let released = released(present, wanted, status)
        .filter(|old| !agreed.contains(&old.field) && all.iter().all(|new| new.field != old.field));
    all.extend(released.collect::<Vec<_>>());
    all
}

/// What is pending, and is set going by a new policy. Any edit also earns a new automatic restart.
fn released(
    present: &Blueprint,
    wanted: &Blueprint,
    status: &MachineStatus,
) -> impl Iterator<Item = PendingChange> {
    let [(corrected, restarted), (corrects, restarts)] =
        [present, wanted].map(|Blueprint { settings, .. }| {
            let policy = &settings.update_policy;
            (
                policy.corrects_drift(settings.adopt_id.is_some()),
                policy.restart == RestartPolicy::Automatic,
            )
        });
    let is_edited = present != wanted;
    let is_released = move |change: &&PendingChange| match change.message.ends_with(HELD) {
        true => corrects && !corrected,
        false => change.class == ChangeClass::Restart && restarts && (!restarted || is_edited),
    };
    let released = status.pending_changes.iter().filter(is_released);
    released.map(|change| PendingChange { message: String::new(), ..change.clone() })
}

/// A VM is as its spec says, wherever its status lists no difference.
fn hardware(present: &Blueprint, status: &MachineStatus) -> Hardware {
    let sizes = status.hardware.clone().unwrap_or_default();
    let bytes = |gib: u32| Some(u64::from(gib) << 30);
    let disks = sizes.disks.into_iter().map(|seen| ObservedDisk {
        storage: present
            .disks
            .iter()
            .find(|disk| disk.name == seen.name)
            .map(|disk| disk.storage.clone()),
        bytes: bytes(seen.size_gib),
        name: seen.name,
    });
    let volumes = present.settings.volumes.iter().map(|volume| ObservedVolume {
        tag: volume.name.clone(),
        is_attached: true,
        bytes: bytes(volume.size_gib),
        ..ObservedVolume::default()
    });
    let nics = present.nics.iter().map(|nic| ObservedNic {
        mac_address: nic.mac_address.clone().unwrap_or_default(),
        network: nic.network.clone(),
        mtu: nic.mtu,
    });
    Hardware {
        cpus: sizes.cpus,
        memory_mib: sizes.memory_mib.into(),
        firmware: present.settings.firmware,
        tpm: present.settings.tpm_enabled,
        tags: present.tags.clone(),
        disks: disks.collect(),
        volumes: volumes.collect(),
        nics: nics.collect(),
        hot_plug: status.hot_plug.clone(),
        ..Hardware::default()
    }
}

/// The fields that each backend compares in its own terms. A blueprint has only those that its
/// backend applies, and most are left as they are once they are no longer asked for.
fn options(present: &Blueprint, wanted: &Blueprint, baseline: &Labels) -> Vec<Setting> {
    let stopped = |field: &str, read: &dyn Fn(&Blueprint) -> Value, edit| {
        Some(setting(field, read(present), read(wanted), Remedy::Stopped(edit)))
            .filter(|_| !read(wanted).is_null())
    };
    // A backend that has a switch for a feature compares it, which puts it in the baseline, and also
    // turns it off again. CPU hot-add that only follows from maxCPUs stays, as maxCPUs does.
    let switch = |name: &str, edit| {
        let follows_max_cpus = name == feature::HOT_ADD_CPU && present.processor.max_cpus.is_some();
        let is_turned_off = baseline.contains_key(name) && !follows_max_cpus;
        let read = |spec: &Blueprint| {
            json!(Some(spec.has_feature(name)).filter(|on| *on || is_turned_off))
        };
        stopped(name, &read, edit)
    };
    let live = |field, read: fn(&Blueprint) -> Value, edit| {
        Some(setting(field, read(present), read(wanted), Remedy::Live(edit)))
    };
    let mut all = vec![
        stopped("sockets", &|spec| json!(spec.processor.sockets), Edit::Processor),
        stopped("maxCPUs", &|spec| json!(spec.processor.max_cpus), Edit::Processor),
        stopped("cpuModel", &|spec| json!(spec.processor.cpu_model), Edit::Processor),
        stopped("maxMemoryMiB", &|spec| json!(spec.max_memory_mib), Edit::Memory),
        switch(feature::HOT_ADD_CPU, Edit::Processor),
        switch(feature::NESTED_VIRTUALIZATION, Edit::Processor),
        switch(feature::HOT_ADD_MEMORY, Edit::Memory),
        live(
            HIGH_AVAILABILITY,
            |spec| {
                json!(
                    spec.settings
                        .high_availability
                        .as_ref()
                        .map(|on| on.restart_priority.map_or(json!(true), |rank| json!(rank)))
                )
            },
            Edit::HighAvailability,
        ),
        live(SECURITY_GROUPS, |spec| json!(spec.security_groups.join(",")), Edit::Firewall),
    ];
    for new in &wanted.disks {
        let old = present.disks.iter().find(|old| old.name == new.name);
        all.extend(old.into_iter().flat_map(|old| of_disk(old, new)).map(Some));
    }
    for new in &wanted.nics {
        let Some(old) = present.nics.iter().find(|old| old.name == new.name) else { continue };
        let edit = Edit::SetNic {
            name: new.name.clone(),
            mac: old.mac_address.clone().unwrap_or_default(),
        };
        let field = |part| format!("interfaces[{}].{part}", new.name);
        all.push(Some(setting(
            &field("model"),
            json!(old.model),
            json!(new.model),
            Remedy::Stopped(edit.clone()),
        )));
        all.push(Some(setting(
            &field("trunks"),
            json!(old.trunks),
            json!(new.trunks),
            Remedy::Live(edit),
        )));
    }
    all.into_iter().flatten().collect()
}

fn of_disk(old: &Disk, new: &Disk) -> Vec<Setting> {
    const CAPS: [&str; 4] = ["readIOPS", "writeIOPS", "readMiBps", "writeMiBps"];
    let (name, before, after) = (&new.name, json!(old.performance), json!(new.performance));
    let asked = after.as_object().into_iter().flatten().map(|(key, _)| key.as_str());
    let tuning = asked.filter(|key| !CAPS.contains(key)).chain(CAPS).map(|key| {
        let remedy = Remedy::live_if(CAPS.contains(&key), Edit::TuneDisk(name.clone()));
        setting(&format!("disks[{name}].{key}"), before[key].clone(), after[key].clone(), remedy)
    });
    let remedy =
        Remedy::Manual("the guest may not boot from another bus; change it on the hypervisor");
    let bus = new
        .bus
        .map(|bus| setting(&format!("disks[{name}].bus"), json!(old.bus), json!(bus), remedy));
    tuning.chain(bus).collect()
}

fn setting(field: &str, current: Value, desired: Value, remedy: Remedy) -> Setting {
    let text = |value| match value {
        Value::Null => String::new(),
        Value::String(text) => text,
        other => other.to_string(),
    };
    Setting::new(field, text(current), text(desired), remedy)
}

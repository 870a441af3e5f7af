//! A domain's hardware, beside its spec.

use banlieue_api::change::{Headroom, HotPlug};
use banlieue_api::common::Target;
use banlieue_api::device::Bus;
use banlieue_api::infrastructure::libvirt::LibvirtNic;
use banlieue_api::provider::figure;
use banlieue_provider::{
    ApplyMode, DISK_LIMITS, Edit, Hardware, ObservedDisk, ObservedNic, Setting, best_effort,
    trunk_list,
};

use crate::domain::{Definition, DomainMark, Drive, file_name, tuning};
use crate::rpc::{Connection, Domain};
use crate::storage::VolumeInfo;
use crate::{MachineScope, Result, disk_edit, network, volume};

/// Linux takes memory in blocks of this size.
const MODULE_MIB: u32 = 128;

/// `stored` is the definition for the next start, and `present` that of the running domain, if it runs.
pub async fn read(
    rpc: &Connection,
    scope: &MachineScope<'_>,
    domain: &Domain,
    mark: &DomainMark,
    [stored, present]: [&Definition; 2],
) -> Result<Hardware> {
    let mut disks = Vec::new();
    for drive in &present.drives {
        let source = drive.source.to_string();
        if let Some((_, name)) = mark.unmanaged.iter().find(|(known, _)| *known == source) {
            disks.push(ObservedDisk { name: name.clone(), ..ObservedDisk::default() });
            continue;
        }
        let Some(name) = &drive.disk else { continue };
        let info = best_effort(VolumeInfo::at(rpc, &drive.path).await)?.flatten();
        let bytes = match info.as_ref().filter(|_| !drive.is_outside_files()) {
            Some(info) => Some(info.capacity),
            None => best_effort(disk_edit::capacity(rpc, domain, drive).await)?,
        };
        let wanted = scope.blueprint.disks.iter().find(|disk| disk.name == *name);
        let mut options = drive.options.clone();
        options.retain(|key, _| {
            !DISK_LIMITS.contains(&&**key)
                || wanted.is_some_and(|it| disk_edit::manages_limit(scope, it, key))
        });
        disks.push(ObservedDisk {
            name: name.into(),
            bytes,
            storage: info.map(|info| Target::from([("pool".into(), info.volume.pool)])),
            bus: Some(drive.bus.clone()),
            options: Some(options),
            unsupported_options: tuning::unsupported_options(&drive.bus),
        });
    }
    let mut nics = present.nics.clone();
    for nic in &mut nics {
        // A running domain also shows the MTU that it has from its network.
        let own = stored.nics.iter().find(|own| own.mac_address == nic.mac_address);
        nic.mtu.take_if(|_| own.is_some_and(|own| own.mtu.is_none()));
    }
    let spec = &scope.machine.spec;
    let mut settings = Vec::new();
    if let Some(wanted) = &spec.machine_type {
        // libvirt spells out an alias such as q35 as pc-q35-9.2.
        let actual =
            if present.machine_type.contains(wanted) { wanted } else { &present.machine_type };
        settings.push(Setting::new("machineType", actual, wanted, ApplyMode::Recreate));
    }
    for (nic, resolved) in spec.network.iter().zip(&scope.blueprint.nics) {
        let mac = mark.common.mac_of(resolved);
        let Some(seen) = nics.iter_mut().find(|seen| seen.mac_address == mac) else { continue };
        settings.extend(compare_vlans(rpc, scope, nic, seen).await?);
        // A LibvirtMachine may name a model that no class can, and that the planner does not know.
        if let (Some(wanted), None) = (&nic.model, resolved.model) {
            let field = format!("interfaces[{}].model", nic.name);
            let remedy = ApplyMode::Stopped(Edit::SetNic { name: nic.name.clone(), mac });
            settings.push(Setting::new(
                field,
                seen.model.take().unwrap_or_default(),
                wanted,
                remedy,
            ));
        }
    }
    // A running domain shows the features that its model came to, and not the model.
    let spelt = spec.cpu_model.clone().filter(|model| stored.has_cpu_model(model));
    Ok(Hardware {
        volumes: volume::observe(rpc, domain, [stored, present]).await?,

        cpus: present.cpus,
        cpu_model: Some(spelt.unwrap_or_else(|| stored.cpu_model.clone())),
        sockets: Some(present.sockets),
        max_cpus: Some(present.most_cpus),
        memory_mib: present.memory_mib,
        max_memory_mib: present.most_memory_mib.or(Some(present.memory_mib)),
        firmware: stored.firmware,
        tpm: present.tpm,
        tags: stored.tags.clone(),
        has_spent_installer: scope.is_installed() && installer(scope, present).is_some(),
        rescue: rescue_image(scope, [stored, present]),
        nics,
        disks,
        settings,
        hot_plug: HotPlug {
            cpus: Some(Headroom::up_to(present.most_cpus)),
            memory_mib: present
                .most_memory_mib
                .map(|most| Headroom { max: Some(figure(most)), step: MODULE_MIB }),
            interfaces: true,
            volumes: volume::bus(present) != Bus::Sata,
            disks: true,
        },
        host_devices: stored.host_devices.clone(),
        autostarts: spec.settings.migration.is_some() && rpc.autostart(domain).await?,
        bound_to_host: network::host_bound_network(rpc, scope, mark, present).await?,
        ..Hardware::default()
    })
}

/// Takes out of `seen` the VLANs that only an administrator has set, so that they are no drift.
/// Returns a setting for trunks that the network cannot carry.
async fn compare_vlans(
    rpc: &Connection,
    scope: &MachineScope<'_>,
    nic: &LibvirtNic,
    seen: &mut ObservedNic,
) -> Result<Option<Setting>> {
    let managed = network::managed(scope, &nic.name);
    let untagged = seen.network.get("vlan").and_then(|id| id.parse().ok());
    seen.network.retain(|key, _| match &**key {
        "vlan" => managed.vlan || nic.source.vlan.is_some(),
        "portgroup" => managed.portgroup || nic.source.portgroup.is_some(),
        _ => true,
    });
    // The untagged VLAN is written only once, also if it is among the trunks.
    let tagged = Vec::from_iter(nic.trunks.iter().copied().filter(|id| Some(*id) != untagged));
    if nic.trunks.is_empty() {
        seen.trunks.take_if(|_| !managed.trunks);
    } else if seen.trunks == Some(trunk_list(&tagged)) {
        seen.trunks = Some(trunk_list(&nic.trunks));
    } else if best_effort(network::port(rpc, &nic.source, &nic.trunks).await)?
        .is_some_and(|it| it.trunks.is_empty())
    {
        let field = format!("interfaces[{}].trunks", nic.name);
        let present = seen.trunks.take().unwrap_or_default();
        return Ok(Some(Setting::new(
            field,
            present,
            trunk_list(&nic.trunks),
            ApplyMode::Manual(network::CANNOT_TAG),
        )));
    }
    Ok(None)
}

pub fn installer<'a>(scope: &MachineScope<'_>, present: &'a Definition) -> Option<&'a Drive> {
    let image = file_name(&scope.machine.spec.boot_source.volume);
    present.drives.iter().find(|drive| drive.is_cd && file_name(&drive.path) == image)
}

/// A rescue system may eject its CD, which is back at the next start.
fn rescue_image(scope: &MachineScope<'_>, [stored, present]: [&Definition; 2]) -> Option<String> {
    let is_it = |drive: &&Drive| drive.is_rescue_cd;
    let cd = present.drives.iter().find(is_it)?;
    let path = &stored.drives.iter().find(is_it).unwrap_or(cd).path;
    let wanted = scope.blueprint.settings.rescue.as_ref().map(|rescue| &rescue.image);
    let spelt = wanted.filter(|name| *name == file_name(path)).unwrap_or(path);
    Some(if spelt.is_empty() { "an empty drive" } else { spelt }.into())
}

//! A domain's hardware, beside its spec.

use banlieue_api::change::{Headroom, HotPlug};
use banlieue_api::common::{PowerState, Target};
use banlieue_api::device::Bus;
use banlieue_api::provider::figure;
use banlieue_provider::{
    Edit, HIGH_AVAILABILITY, Hardware, ObservedDisk, ObservedNic, Remedy, Setting, best_effort,
};

use crate::domain::{DEFAULT_NIC_MODEL, Definition, DomainMark, Drive, bus_name, file_name};
use crate::rpc::{Connection, Domain};
use crate::storage::VolumeInfo;
use crate::{Result, Subject, volume};

/// Linux takes memory in blocks of this size.
const MODULE_MIB: u32 = 128;

/// `stored` is the definition for the next start, and `present` that of the running domain, if it runs.
pub async fn read(
    rpc: &Connection,
    subject: &Subject<'_>,
    domain: &Domain,
    mark: &DomainMark,
    [stored, present]: [&Definition; 2],
) -> Result<Hardware> {
    let mut disks = Vec::new();
    for drive in &present.drives {
        let source = drive.source.to_string();
        if let Some((_, name)) = mark.unmanaged.iter().find(|(known, _)| *known == source) {
            disks.push(ObservedDisk { name: name.clone(), bytes: None, storage: None });
            continue;
        }
        let Some(name) = &drive.disk else { continue };
        let info = best_effort(VolumeInfo::at(rpc, &drive.path).await)?.flatten();
        let bytes = match &info {
            Some(info) => Some(info.capacity),
            None => best_effort(rpc.disk_capacity(domain, &drive.device).await)?,
        };
        let storage = info.map(|info| Target::from([("pool".into(), info.volume.pool)]));
        disks.push(ObservedDisk { name: name.into(), bytes, storage });
    }
    // A running domain also shows the MTU that it has from its network.
    let own_mtu = |nic: &ObservedNic| {
        let is_inherited = stored
            .nics
            .iter()
            .any(|(own, _)| own.mac_address == nic.mac_address && own.mtu.is_none());
        ObservedNic { mtu: nic.mtu.filter(|_| !is_inherited), ..nic.clone() }
    };
    let mut settings = settings(subject, mark, present);
    if subject.manages_failover() {
        let [current, desired] = [rpc.autostart(domain).await?, should_autostart(subject)]
            .map(|is_on| if is_on { "autostart" } else { "" });
        settings.push(Setting::new(
            HIGH_AVAILABILITY,
            current,
            desired,
            Remedy::Live(Edit::HighAvailability),
        ));
    }
    Ok(Hardware {
        volumes: volume::observe(rpc, domain, [stored, present]).await?,
        high_availability: subject.failover().map(|_| Ok(subject.unranked_remark())),
        firewall: None,
        cpus: present.cpus,
        memory_mib: present.memory_mib,
        firmware: stored.firmware,
        tpm: present.tpm,
        tags: stored.tags.clone(),
        nics: present.nics.iter().map(|(nic, _)| own_mtu(nic)).collect(),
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
        bound_to_host: crate::network::bond(rpc, subject, mark, present).await?,
    })
}

pub fn should_autostart(subject: &Subject<'_>) -> bool {
    let settings = &subject.blueprint.settings;
    settings.high_availability.is_some() && settings.desired_power_state != PowerState::PoweredOff
}

pub fn installer<'a>(subject: &Subject<'_>, present: &'a Definition) -> Option<&'a Drive> {
    let image = file_name(&subject.machine.spec.boot_source.volume);
    present.drives.iter().find(|drive| drive.is_cd && file_name(&drive.path) == image)
}

fn settings(subject: &Subject<'_>, mark: &DomainMark, present: &Definition) -> Vec<Setting> {
    let spec = &subject.machine.spec;
    let processor = || Remedy::Stopped(Edit::Processor);
    let mut all = Vec::new();
    all.extend(
        spec.sockets.map(|wanted| Setting::new("sockets", present.sockets, wanted, processor())),
    );
    all.extend(
        spec.max_vcpus
            .map(|_| Setting::new("maxCPUs", present.most_cpus, spec.most_vcpus(), processor())),
    );
    all.extend(spec.memory_ceiling().map(|wanted| {
        let most = present.most_memory_mib.unwrap_or(present.memory_mib);
        Setting::new("maxMemoryMiB", most, wanted, Remedy::Stopped(Edit::Memory))
    }));
    all.extend(
        installer(subject, present)
            .filter(|_| subject.is_installed())
            .map(|_| Setting::spent_installer()),
    );
    // libvirt spells out an alias such as q35 as pc-q35-9.2.
    all.extend(spec.machine_type.as_ref().map(|wanted| {
        let actual =
            if present.machine_type.contains(wanted) { wanted } else { &present.machine_type };
        Setting::new("machineType", actual, wanted, Remedy::Recreate)
    }));
    for disk in &spec.disks {
        let seen = present.drives.iter().find(|drive| drive.disk.as_ref() == Some(&disk.name));
        let remedy =
            Remedy::Manual("the guest may not boot from another bus; change it with virsh edit");
        all.extend(seen.map(|seen| {
            Setting::new(format!("disks[{}].bus", disk.name), &seen.bus, bus_name(disk.bus), remedy)
        }));
    }
    for (nic, resolved) in spec.network.iter().zip(&subject.blueprint.nics) {
        let (name, mac) = (nic.name.clone(), mark.common.mac_of(resolved));
        let seen = present.nics.iter().find(|(seen, _)| seen.mac_address == mac);
        let (field, wanted) = (
            format!("interfaces[{name}].model"),
            nic.model.as_deref().unwrap_or(DEFAULT_NIC_MODEL),
        );
        all.extend(seen.map(|(_, model)| {
            Setting::new(field, model, wanted, Remedy::Stopped(Edit::SetNic { name, mac }))
        }));
    }
    all
}

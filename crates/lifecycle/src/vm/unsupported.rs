//! What a VM asks for and its backend's machine kind cannot carry.

use banlieue_api::blueprint::Blueprint;
use banlieue_api::class::VMClassSpec;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::device::DiskPerformance;
use banlieue_api::names::feature;

/// `kept` is `wanted` as it reads back from a machine.
pub fn fields(wanted: &Blueprint, kept: &Blueprint, backend: &str) -> Option<Problem> {
    fn lost<T: PartialEq>(wanted: &Option<T>, kept: &Option<T>) -> bool {
        wanted.is_some() && wanted != kept
    }
    let mut names = Vec::new();
    let mut note = |is_lost: bool, field: &str| names.extend(is_lost.then(|| field.to_owned()));
    let (asked, given) = (&wanted.processor, &kept.processor);
    note(lost(&wanted.folder, &kept.folder), "spec.folder");
    note(wanted.security_groups != kept.security_groups, "securityGroups");
    note(lost(&asked.sockets, &given.sockets), "sockets");
    note(lost(&asked.cpu_model, &given.cpu_model), "cpuModel");

    for name in wanted.features.iter().filter(|name| feature::SWITCHED_ON.contains(&name.as_str()))
    {
        let remark = match name.as_str() {
            feature::HOT_ADD_CPU => " with no maxCPUs",
            feature::HOT_ADD_MEMORY => " with no maxMemoryMiB",
            _ => "",
        };
        note(!kept.has_feature(name), &format!("feature {name}{remark}"));
    }
    for (disk, kept) in wanted.disks.iter().zip(&kept.disks) {
        let is_tuned = disk.performance != DiskPerformance::default();
        note(lost(&disk.bus, &kept.bus), &format!("bus of disk {}", disk.name));
        note(
            disk.provisioning != kept.provisioning,
            &format!("provisioning of disk {}", disk.name),
        );
        note(
            is_tuned && disk.performance != kept.performance,
            &format!("performance of disk {}", disk.name),
        );
    }
    for (nic, kept) in wanted.nics.iter().zip(&kept.nics) {
        note(lost(&nic.model, &kept.model), &format!("model of interface {}", nic.name));
        note(lost(&nic.mtu, &kept.mtu), &format!("mtu of interface {}", nic.name));
        note(nic.trunks != kept.trunks, &format!("trunks of interface {}", nic.name));
    }
    let message = format!("these have no effect on {backend}: {}", names.join(", "));
    (!names.is_empty()).then(|| Problem::new(Reason::NotApplied, message))
}

/// Names each interface whose address has another prefix than the one that its class gives.
pub fn prefixes(class: &VMClassSpec, machine: &Blueprint) -> Vec<Problem> {
    let differing = class.network.interfaces.iter().filter_map(|interface| {
        let of_class = interface.ipam.fixed.as_ref()?.prefix?;
        let nic = machine.nics.iter().find(|nic| nic.name == interface.name)?;
        let own = Some(nic.ipam.fixed.as_ref()?.prefix).filter(|own| *own != of_class)?;
        let message = format!(
            "the class's prefix {of_class} has no effect on interface {}, whose address has {own}",
            nic.name
        );
        Some(Problem::new(Reason::NotApplied, message))
    });
    differing.collect()
}

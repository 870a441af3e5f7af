//! The XML of a domain that exists, with one thing changed. Pure.
//!
//! An administrator may have set anything on any element. So a change sets single attributes and
//! keeps the elements around them, and what cannot be kept is refused by name.

mod relocation;
#[cfg(test)]
mod tests;

use banlieue_api::blueprint::Nic;
use banlieue_api::infrastructure::libvirt::{LibvirtMachineSpec, LibvirtNic};
use banlieue_provider::{bail, failure};
use roxmltree::Node;

pub use self::relocation::{
    DiskCopy, Relocation, Rewiring, relocated, rewired, with_mark, with_nvram, without_chains,
};
use super::interface::{Managed, Port, plug_into, port_group_at, set_trunks};
use super::write::{max_memory, numa, topology};
use super::{DEFAULT_NIC_MODEL, Medium};
use crate::Result;
use crate::splice::Splice;
use crate::xml::{self, Query, element};

pub(super) fn amend(
    text: &str,
    change: impl FnOnce(Node<'_, '_>, &mut Splice<'_>) -> Result<()>,
) -> Result<String> {
    let document = xml::parse(text)?;
    let mut splice = Splice::new(text);
    change(document.root_element(), &mut splice)?;
    Ok(splice.finish())
}

fn number<T: std::str::FromStr>(node: Node<'_, '_>, path: &str) -> Option<T> {
    node.get(path)?.parse().ok()
}

fn only_cell<'a, 'x>(domain: Node<'a, 'x>) -> Result<Option<Node<'a, 'x>>> {
    match domain.all("cpu/numa/cell")[..] {
        [] => Ok(None),
        [cell] => Ok(Some(cell)),
        _ => Err(failure!(Invalid, "the domain has several NUMA cells; resize it with virsh edit")),
    }
}

pub fn processor(text: &str, spec: &LibvirtMachineSpec) -> Result<String> {
    amend(text, |domain, splice| {
        let old_most: u32 = number(domain, "vcpu").unwrap_or(1);
        let old_count = number(domain, "vcpu@current").unwrap_or(old_most);
        // Room for more CPUs stays unless the spec says how much there should be.
        let most = match spec.max_vcpus {
            None if old_count < old_most => old_most.max(spec.vcpus),
            _ => spec.most_vcpus(),
        };
        for vcpu in domain.all("vcpu") {
            splice.set_attribute(vcpu, "current", spec.vcpus);
            splice.set_text(vcpu, most);
        }
        if (spec.vcpus, most) != (old_count, old_most) {
            // This lists which CPUs are plugged in, and libvirt rebuilds it from the count.
            splice.remove(domain.all("vcpus"));
        }
        if most != old_most
            && let Some(cell) = only_cell(domain)?
        {
            splice.set_attribute(cell, "cpus", format!("0-{}", most - 1));
        }
        if let Some(layout) = domain.all("cpu/topology").first() {
            return fit_topology(splice, *layout, most, spec.sockets);
        }
        let layout = spec.sockets.map(|sockets| topology(most, sockets));
        match domain.all("cpu").first() {
            Some(cpu) => splice.set_child(*cpu, "topology", layout),
            None => {
                splice.set_child(domain, "cpu", layout.map(|layout| element("cpu").child(layout)))
            }
        }
        Ok(())
    })
}

/// Changes the sockets and the cores. The threads, dies and clusters stay.
fn fit_topology(
    splice: &mut Splice<'_>,
    layout: Node<'_, '_>,
    cpus: u32,
    sockets: Option<u32>,
) -> Result<()> {
    let count = |path| number::<u32>(layout, path).unwrap_or(1);
    let group =
        ["@threads", "@dies", "@clusters"].map(count).into_iter().fold(1, u32::saturating_mul);
    let cores = |sockets: u32| {
        let step = sockets.saturating_mul(group);
        cpus.checked_div(step).filter(|_| cpus.is_multiple_of(step))
    };
    let old_sockets = count("@sockets");
    let sockets = sockets.unwrap_or(if cores(old_sockets).is_some() { old_sockets } else { 1 });
    let Some(cores) = cores(sockets) else {
        bail!(
            Invalid,
            "{cpus} CPUs do not fill the domain's topology, whose sockets, dies and threads need a \
             multiple of {}; choose another number, or change the topology with virsh edit",
            sockets.saturating_mul(group)
        );
    };
    splice.set_attribute(layout, "sockets", sockets);
    splice.set_attribute(layout, "cores", cores);
    Ok(())
}

/// Plain modules, such as we plug in, become part of the base memory. Other memory devices stay,
/// and count towards the total.
pub fn memory(text: &str, spec: &LibvirtMachineSpec) -> Result<String> {
    amend(text, |domain, splice| {
        // libvirt always answers in KiB.
        let kib = u64::from(spec.settings.memory_mib) << 10;
        let (plain, kept): (Vec<_>, Vec<_>) =
            domain.all("devices/memory").into_iter().partition(is_plain_module);
        let sizes = kept.iter().filter_map(|device| number(*device, "target/size"));
        let kept_kib = sizes.fold(0, u64::saturating_add);
        if kept_kib >= kib {
            bail!(
                Invalid,
                "the domain's memory devices alone have {} MiB; ask for more, or remove them with virsh edit",
                kept_kib >> 10
            );
        }
        splice.remove(plain);
        for total in [domain.all("memory"), domain.all("currentMemory")].concat() {
            splice.set_text(total, kib);
        }
        match (domain.all("maxMemory").first(), spec.memory_ceiling()) {
            (Some(ceiling), Some(mib)) => splice.set_text(*ceiling, u64::from(mib) << 10),
            (Some(ceiling), None) if number(*ceiling, "") > Some(kib) => {}
            _ => splice.set_child(domain, "maxMemory", max_memory(spec)),
        }
        let cpus = number(domain, "vcpu").unwrap_or(1);
        match (only_cell(domain)?, domain.all("cpu").first(), numa(spec, cpus)) {
            (Some(cell), ..) => splice.set_attribute(cell, "memory", kib - kept_kib),
            (None, Some(cpu), numa) => splice.set_child(*cpu, "numa", numa),
            (None, None, numa) => {
                splice.set_child(domain, "cpu", numa.map(|numa| element("cpu").child(numa)))
            }
        }
        Ok(())
    })
}

fn is_plain_module(device: &Node<'_, '_>) -> bool {
    device.get("@model") == Some("dimm")
        && device.attributes().len() == 1
        && device.all("source").is_empty()
}

fn interfaces_with<'a, 'x>(domain: Node<'a, 'x>, mac: &str) -> Vec<Node<'a, 'x>> {
    let mut all = domain.all("devices/interface");
    all.retain(|interface| {
        interface.get("mac@address").is_some_and(|own| own.eq_ignore_ascii_case(mac))
    });
    all
}

pub fn without_interface(text: &str, mac: &str) -> Result<String> {
    amend(text, |domain, splice| {
        splice.remove(interfaces_with(domain, mac));
        Ok(())
    })
}

/// libvirt repeats the first serial port as a console.
pub fn without_log(text: &str, path: &str) -> Result<String> {
    amend(text, |domain, splice| {
        let mut logs =
            [domain.all("devices/serial/log"), domain.all("devices/console/log")].concat();
        logs.retain(|log| log.get("@file") == Some(path));
        splice.remove(logs);
        Ok(())
    })
}

/// The port group that the interface will have at `port`.
pub fn port_group(text: &str, mac: &str, port: &Port, managed: Managed) -> Result<Option<String>> {
    let document = xml::parse(text)?;
    let interfaces = interfaces_with(document.root_element(), mac);
    Ok(interfaces.first().and_then(|it| port_group_at(*it, port, managed)).map(Into::into))
}

/// The interface's element, with the trunks of `port`.
pub fn with_trunks(text: &str, mac: &str, port: &Port, managed: Managed) -> Result<Option<String>> {
    let document = xml::parse(text)?;
    let Some(old) = interfaces_with(document.root_element(), mac).pop() else { return Ok(None) };
    amend(&text[old.range()], |interface, splice| {
        set_trunks(splice, interface, port, managed);
        Ok(())
    })
    .map(Some)
}

/// All else stays, except that another model gets another PCI address.
pub fn interface(
    text: &str,
    mac: &str,
    (nic, resolved): (&LibvirtNic, &Nic),
    port: &Port,
    managed: Managed,
) -> Result<String> {
    amend(text, |domain, splice| {
        for interface in interfaces_with(domain, mac) {
            let model = nic.model.as_deref().unwrap_or(DEFAULT_NIC_MODEL);
            plug_into(splice, interface, port, managed);
            if let Some(mac) = &resolved.mac_address {
                splice.set_child_attribute(interface, ["mac", "address"], mac);
            }
            splice.set_child_attribute(interface, ["model", "type"], model);
            match nic.mtu {
                Some(mtu) => splice.set_child_attribute(interface, ["mtu", "size"], mtu),
                None => splice.remove(interface.all("mtu")),
            }
            if interface.get("model@type") != Some(model) {
                splice.remove(interface.all("address"));
            }
        }
        Ok(())
    })
}

/// Gives each drive, by its device, another file. libvirt then reads what lies below that from the files.
pub fn with_files(text: &str, files: &[(&str, Medium)]) -> Result<String> {
    amend(text, |domain, splice| {
        for drive in domain.all("devices/disk") {
            let Some((_, medium)) = files.iter().find(|it| drive.get("target@dev") == Some(it.0))
            else {
                continue;
            };
            drive
                .all("source")
                .into_iter()
                .for_each(|it| splice.set_attribute(it, "file", &medium.path));
            splice.set_child_attribute(drive, ["driver", "type"], &medium.format);
            splice.remove(drive.all("backingStore"));
        }
        Ok(())
    })
}

/// The element of the drive `device`, such as `vda`.
pub fn drive<'a>(text: &'a str, device: &str) -> Result<Option<&'a str>> {
    let document = xml::parse(text)?;
    let mut drives = document.root_element().all("devices/disk").into_iter();
    Ok(drives.find(|it| it.get("target@dev") == Some(device)).map(|drive| &text[drive.range()]))
}

/// The element of the CD drive `device`, with the file `medium` in it or with nothing. libvirt
/// replaces the whole drive with it, so it keeps the boot order, the address and all else.
pub fn with_medium(text: &str, device: &str, medium: Option<&str>) -> Result<Option<String>> {
    let Some(drive) = drive(text, device)? else { return Ok(None) };
    amend(drive, |drive, splice| {
        splice.set_attribute(drive, "type", "file");
        splice.set_child(drive, "source", medium.map(|path| element("source").with("file", path)));
        splice.remove(drive.all("backingStore"));
        Ok(())
    })
    .map(Some)
}

//! Finds a template by its name, or by the end of its path. Pure.

use banlieue_provider::ImageLookup;

use crate::inventory::Inventory;
use crate::mark::{KEY, MachineMark};
use crate::soap::{Object, Ref};

struct Found<'a> {
    vm: &'a Object,
    datacenter: String,
    /// `DATACENTER/FOLDER/NAME`.
    path: String,
}

fn matching<'a>(inventory: &'a Inventory, reference: &str) -> Vec<Found<'a>> {
    let suffix = format!("/{}", reference.trim_start_matches('/'));
    let vms =
        inventory.vms.values().map(|vm| &vm.object).filter(|vm| reference.ends_with(&vm.name()));
    let found = vms.map(|vm| {
        let (datacenter, path) = inventory.vm_path(vm);
        Found { vm, datacenter, path }
    });
    let mut found: Vec<_> =
        found.filter(|found| format!("/{}", found.path).ends_with(&suffix)).collect();
    found.sort_by(|a, b| a.path.cmp(&b.path));
    found
}

fn templates<'a>(inventory: &'a Inventory, reference: &str) -> Result<Vec<Found<'a>>, String> {
    let (templates, others): (Vec<_>, Vec<_>) = matching(inventory, reference)
        .into_iter()
        .partition(|found| found.vm.is("config.template"));
    // Someone has converted a machine's VM, whose disks and user data are one tenant's.
    let (machines, templates): (Vec<_>, Vec<_>) =
        templates.into_iter().partition(|found| MachineMark::on(found.vm).is_some());
    let message = match machines.first().or(others.first()) {
        _ if !templates.is_empty() => return Ok(templates),
        Some(machine) if !machines.is_empty() => format!(
            "{} is a machine's own VM; clone it to a template, or remove {KEY} from its advanced configuration",
            machine.path
        ),
        Some(other) => format!("{} is not a template; convert it to one", other.path),
        None => format!("there is no template {reference}; give its name, or its folder and name"),
    };
    Err(message)
}

fn ambiguous(reference: &str, found: &[Found<'_>]) -> String {
    let paths: Vec<_> = found.iter().map(|found| found.path.as_str()).collect();
    format!("the template {reference} is ambiguous; give one of {}", paths.join(", "))
}

/// Each datacenter may have its own template of one name.
pub fn look_up(inventory: &Inventory, reference: &str) -> ImageLookup {
    let found = match templates(inventory, reference) {
        Ok(found) => found,
        Err(message) => return ImageLookup::Missing(message),
    };
    match found.chunk_by(|a, b| a.datacenter == b.datacenter).find(|group| group.len() > 1) {
        Some(twins) => ImageLookup::Missing(ambiguous(reference, twins)),
        None => ImageLookup::Found(reference.into()),
    }
}

/// The one in the datacenter, or else the one in vCenter.
pub fn find(inventory: &Inventory, reference: &str, datacenter: &str) -> Result<Ref, String> {
    let (near, far): (Vec<_>, Vec<_>) = templates(inventory, reference)?
        .into_iter()
        .partition(|found| found.datacenter == datacenter);
    match if near.is_empty() { &far[..] } else { &near[..] } {
        [one] => Ok(one.vm.this.clone()),
        several => Err(ambiguous(reference, several)),
    }
}

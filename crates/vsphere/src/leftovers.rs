//! The files that outlive a VM. They are named, or removed if the VM never ran.

use std::collections::BTreeSet;

use banlieue_api::provider::{Leftover, Provider};
use banlieue_provider::{BackendError, During, quoted};

use crate::devices::{Devices, HOME, datastore_in, join_path, relative, split_path};
use crate::location::{Location, check_accessible, domain_of};
use crate::mark::{Intent, MachineMark, working_name};
use crate::own_vm::OwnVm;
use crate::site::HostCluster;
use crate::soap::{Object, Ref};
use crate::watch::VCenter;
use crate::{MachineScope, Result, plan, sharing, volume};

/// Ends each command, before the UUID of the vCenter that has the file.
const VCENTER_REMARK: &str = " # in vCenter ";
/// How the files end that belong to a disk's descriptor, and are removed with it.
const EXTENTS: [&str; 4] = ["-flat.vmdk", "-delta.vmdk", "-sesparse.vmdk", "-ctk.vmdk"];

struct Directory {
    location: Location,
    path: String,
    /// Those that are the VM's.
    files: Vec<String>,
    has_other_files: bool,
}

/// What [`Intent::files`] should be for this VM.
pub fn files_of(vm: &Object, mark: &MachineMark) -> Vec<String> {
    let disks = Devices::of(vm).disks();
    let own = disks.iter().filter(|disk| mark.owns(disk));
    let paths = own.filter_map(|disk| disk.own_files().last()).chain([vm.text(HOME)]);
    paths.filter(|path| !path.is_empty()).map(String::from).collect()
}

pub async fn list(
    vcenter: &VCenter,
    scope: &MachineScope<'_>,
    vm: Option<&Ref>,
) -> Result<Vec<Leftover>> {
    let paths = match vm {
        Some(vm) => detached_disks(OwnVm { vcenter, scope, this: vm }).await?,
        None => all_files(vcenter, scope).await?,
    };
    let uuid = vcenter.uuid().await?;
    let domain = domain_of(scope);
    let describe = |path: String| {
        let location = Location::of(&vcenter.inventory(), scope.provider, &domain, &path);
        let datacenter = match location {
            Ok(Some(location)) => location.datacenter_path,
            _ => scope.machine.spec.datacenter.clone(),
        };
        let [datacenter, datastore, file] =
            [&datacenter, datastore_in(&path), relative(&path)].map(quoted);
        let command = format!(
            "govc datastore.rm -dc {datacenter} -ds {datastore} -- {file}{VCENTER_REMARK}{uuid}"
        );
        scope.leftover(domain.clone(), &path, command)
    };
    Ok(paths.into_iter().map(describe).collect())
}

pub async fn is_still_there(
    vcenter: &VCenter,
    provider: &Provider,
    leftover: &Leftover,
) -> Result<bool> {
    vcenter.synced().await?;
    let is_this_vcenter = leftover.command.ends_with(&vcenter.uuid().await?);
    let Leftover { failure_domain, path, .. } = leftover;
    let location = Location::of(&vcenter.inventory(), provider, failure_domain, path)?;
    match location.filter(|_| is_this_vcenter) {
        Some(location) => location.has(vcenter, path).await,
        None => Ok(true),
    }
}

/// The disks that destroying the VM detaches, and that nothing else would then account for.
async fn detached_disks(own: OwnVm<'_>) -> Result<Vec<String>> {
    let (vm, mark) = own.read().await?;
    let disks = Devices::of(&vm).disks();
    let mut paths = Vec::new();
    for disk in &disks {
        let is_accounted_for = mark.owns(disk)
            || disk.is_managed_elsewhere()
            || volume::tag_of(&mark, disk).is_some()
            || sharing::other_user(own.vcenter, own.this, &[disk]).await?.is_some();
        paths.extend(disk.own_files().last().filter(|_| !is_accounted_for).map(String::from));
    }
    Ok(paths)
}

/// The files that were last seen in the VM, and those that are named after the machine.
async fn all_files(vcenter: &VCenter, scope: &MachineScope<'_>) -> Result<Vec<String>> {
    let mut paths = BTreeSet::new();
    for Directory { path, files, .. } in named_directories(vcenter, scope).await? {
        paths.extend(files.iter().map(|file| join_path(&path, file)));
    }
    let seen = Intent::of(scope).map(|intent| intent.files).unwrap_or_default();
    let directories: BTreeSet<_> = seen.iter().map(|path| split_path(path).0).collect();
    for directory in directories {
        let names = seen.iter().map(|path| split_path(path)).filter(|(own, _)| *own == directory);
        let names: Vec<_> = names.map(|(_, name)| name).collect();
        let location =
            Location::of(&vcenter.inventory(), scope.provider, &domain_of(scope), directory)?;
        let files = match location {
            Some(it) => vcenter.soap.list_directory(&it.datastore, directory).await?,
            // The datastore has left this vCenter, perhaps together with the VM.
            None => Some(names.iter().map(|name| (*name).into()).collect()),
        };
        let own = files.iter().flatten().filter(|file| names.iter().any(|it| goes_with(file, it)));
        paths.extend(own.map(|file| join_path(directory, file)));
    }
    paths.retain(|path| !is_volume(scope, path) && !EXTENTS.iter().any(|it| path.ends_with(it)));
    let mut paths = Vec::from_iter(paths);
    // The list may be truncated, and the disks matter most.
    paths.sort_by_key(|path| !path.ends_with(".vmdk"));
    Ok(paths)
}

/// Whether `file` is the disk `known` or a snapshot's delta of it. For a definition, whether it is
/// any file of that VM but a disk.
fn goes_with(file: &str, known: &str) -> bool {
    let (stem, extension) = known.rsplit_once('.').unwrap_or((known, ""));
    let rest = file.strip_prefix(stem).filter(|rest| rest.starts_with(['.', '-']));
    match (extension, file.ends_with(".vmdk")) {
        ("vmdk", true) => rest
            .and_then(|rest| rest.strip_suffix(".vmdk"))
            .is_some_and(|number| number.bytes().skip(1).all(|digit| digit.is_ascii_digit())),
        ("vmdk", false) | (_, true) => false,
        _ => rest.is_some() || is_log(file),
    }
}

fn is_log(file: &str) -> bool {
    file.starts_with("vmware") && file.ends_with(".log")
}

fn is_volume(scope: &MachineScope<'_>, path: &str) -> bool {
    scope.volume_files.iter().any(|disk| is_part_of(path, disk))
}

/// A Storage vMotion can give a volume the VM's name. Its extents add `-flat` or the like to that.
fn is_part_of(path: &str, disk: &str) -> bool {
    let rest = disk.strip_suffix(".vmdk").and_then(|stem| path.strip_prefix(stem));
    rest.is_some_and(|rest| rest.starts_with(['.', '-']))
}

/// For a machine that never ran.
pub async fn remove(vcenter: &VCenter, scope: &MachineScope<'_>) -> Result<()> {
    let directories = named_directories(vcenter, scope).await?;
    for directory in &directories {
        check_unused(vcenter, directory).await?;
    }
    for Directory { location, path, files, has_other_files } in &directories {
        for path in files.iter().map(|file| join_path(path, file)) {
            location.delete_file(vcenter, &path).await.during(format!("remove {path}"))?;
        }
        if !has_other_files {
            location.delete_directory(vcenter, path).await.during(format!("remove {path}"))?;
        }
    }
    Ok(())
}

/// The directories that vCenter named after the machine when it made the VM.
///
/// Destroying a VM takes its definition along and leaves only other people's disks. So without the
/// definition there are none, and it comes last, to be removed last.
async fn named_directories(vcenter: &VCenter, scope: &MachineScope<'_>) -> Result<Vec<Directory>> {
    let name = working_name(scope.identity);
    let definition = format!("{name}.vmx");
    let mut directories = Vec::new();
    for location in possible_datastores(vcenter, scope).await? {
        let path = location.path(&name);
        let Some(all) = vcenter.soap.list_directory(&location.datastore, &path).await? else {
            continue;
        };
        let (mut files, others): (Vec<_>, Vec<_>) = all.into_iter().partition(|file| {
            (file.starts_with(&name) || is_log(file)) && !is_volume(scope, &join_path(&path, file))
        });
        files.sort_by_key(|file| *file == definition);
        // vSAN keeps its own metadata and locks in each directory.
        let is_vsans = |file: &String| {
            file.starts_with('.') && (file.ends_with(".sf") || file.ends_with(".lck"))
        };
        directories.push(Directory {
            location,
            path,
            files,
            has_other_files: !others.iter().all(is_vsans),
        });
    }
    directories.sort_by_key(|directory| directory.files.contains(&definition));
    let is_defined = directories.last().is_some_and(|last| last.files.contains(&definition));
    Ok(if is_defined { directories } else { Vec::new() })
}

/// Those that the machine's disks can have been created on. If its cluster was renamed or removed, any
/// other may have them.
async fn possible_datastores(vcenter: &VCenter, scope: &MachineScope<'_>) -> Result<Vec<Location>> {
    let spec = &scope.machine.spec;
    let memberships = plan::memberships(vcenter, scope).await?;
    let inventory = vcenter.inventory();
    let mut found = Vec::<Location>::new();
    let sites = match HostCluster::named(&inventory, &spec.datacenter, &spec.cluster) {
        Ok(site) => vec![site],
        Err(_) => HostCluster::used(&inventory, Some(scope.provider)).collect(),
    };
    let choices: Vec<_> = spec.disks.iter().map(|disk| spec.storage_for(disk)).collect();
    for site in &sites {
        for datastore in site.ever_chosen(&choices, &memberships) {
            check_accessible(datastore)?;
            if found.iter().all(|known| known.datastore != datastore.this) {
                found.push(Location::new(site, datastore));
            }
        }
    }
    Ok(found)
}

async fn check_unused(vcenter: &VCenter, directory: &Directory) -> Result<()> {
    let Directory { location, path, .. } = directory;
    let user = sharing::search(vcenter, |inventory, vm| {
        sharing::file_in(inventory, vm, &location.datastore, |file| may_be_in(relative(path), file))
    });
    match user.await? {
        Some((user, _)) => Err(BackendError::deletion_blocked(
            format_args!("the VM {user} uses files in {path} and lacks this machine's mark"),
            "free them",
        )),
        None => Ok(()),
    }
}

/// vSAN gives a directory's UUID in place of its name, so a file that is named after it counts too.
fn may_be_in(directory: &str, file: &str) -> bool {
    file.starts_with(&format!("{directory}/")) || file.contains(&format!("/{directory}"))
}

#[cfg(test)]
mod tests {
    use super::{goes_with, is_part_of, may_be_in};

    #[test]
    fn a_file_is_known_under_its_directorys_uuid_too() {
        let files = ["vm/other.vmdk", "5f3c-09/vm_1.vmdk", "b/c.vmdk"];
        assert_eq!(files.map(|file| may_be_in("vm", file)), [true, true, false]);
    }

    #[test]
    fn a_volume_is_its_descriptor_and_its_extents() {
        let files = ["vm_1.vmdk", "vm_1-flat.vmdk", "vm_1-ctk.vmdk", "vm_10.vmdk", "vm.vmdk"];
        let parts = files.map(|file| is_part_of(&format!("[a] vm/{file}"), "[a] vm/vm_1.vmdk"));
        assert_eq!(parts, [true, true, true, false, false]);
    }

    #[test]
    fn a_disk_has_its_deltas_and_a_definition_has_no_disks() {
        let files = ["a.b.vmdk", "a.b-000002.vmdk", "a.b-old.vmdk", "a.b_1.vmdk", "a.b.nvram"];
        let of = |known| files.map(|file| goes_with(file, known));
        assert_eq!(of("a.b.vmdk"), [true, true, false, false, false]);
        assert_eq!(of("a.b.vmx"), [false, false, false, false, true]);
    }
}

//! What the watch has shown of vCenter. Pure.

use std::collections::{BTreeMap, HashMap};

use banlieue_api::identity::Identity;

use crate::devices::{DEVICES, HOME};
use crate::ha;
use crate::mark::{EXTRA_CONFIG, KEY, MachineMark};
use crate::soap::{Change, Object, Ref, Xml};

const VM: &str = "VirtualMachine";
pub const THREADS: &str = "summary.hardware.numCpuThreads";
/// These only wake a machine, which then reads its VM, so their values are not kept.
const SIGNALS: [&str; 4] =
    ["config.changeVersion", "guest.net", "guest.toolsRunningStatus", "runtime.question"];

pub const WATCHED: &[(&str, &[&str])] = &[
    ("ManagedEntity", &["name", "parent"]),
    ("Datacenter", &["vmFolder"]),
    ("ComputeResource", &["resourcePool", ha::CONFIGURATION]),
    (
        "HostSystem",
        &[
            "datastore",
            "network",
            "runtime.connectionState",
            "runtime.inMaintenanceMode",
            THREADS,
            "summary.hardware.memorySize",
        ],
    ),
    ("Datastore", &["summary"]),
    ("DistributedVirtualPortgroup", &["key", "config.distributedVirtualSwitch"]),
    ("DistributedVirtualSwitch", &["uuid"]),
    ("OpaqueNetwork", &["summary"]),
    (
        VM,
        &[
            SIGNALS[0],
            SIGNALS[1],
            SIGNALS[2],
            SIGNALS[3],
            EXTRA_CONFIG,
            DEVICES,
            HOME,
            "config.hardware.memoryMB",
            "config.hardware.numCPU",
            "config.instanceUuid",
            "config.template",
            "resourcePool",
            "runtime.connectionState",
            "runtime.host",
            "runtime.powerState",
        ],
    ),
];

#[derive(Default)]
pub struct Inventory {
    /// Everything but VMs.
    infrastructure: BTreeMap<Ref, Object>,
    pub vms: HashMap<Ref, Vm>,
}

#[derive(Default)]
pub struct Vm {
    pub object: Object,
    pub owner: Option<Identity>,
}

/// Whom a change concerns.
pub enum Concern {
    Machines(Vec<Identity>),
    Infrastructure,
    Nobody,
}

impl Inventory {
    pub fn apply(&mut self, Change { object: this, is_gone, properties }: Change) -> Concern {
        if this.kind != VM {
            let guarded = match &properties[..] {
                [(path, Some(new))] if path == ha::CONFIGURATION => {
                    Some(self.guarded_by(&this, new))
                }
                _ => None,
            };
            // Free space changes all the time, and waits for the next discovery.
            let is_minor =
                !is_gone && properties.iter().all(|(path, _)| path == "summary" || path == "view");
            if is_gone {
                self.infrastructure.remove(&this);
            } else {
                let object = self
                    .infrastructure
                    .entry(this.clone())
                    .or_insert_with(|| Object { this, ..Object::default() });
                properties.into_iter().for_each(|(path, value)| assign(object, path, value));
            }
            return match guarded {
                Some(owners) => Concern::Machines(owners),
                None if is_minor => Concern::Nobody,
                None => Concern::Infrastructure,
            };
        }
        let mut vm = self.vms.remove(&this).unwrap_or_default();
        let mut owners = Vec::from_iter(vm.owner.clone());
        if !is_gone {
            vm.object.this = this.clone();
            for (path, mut value) in
                properties.into_iter().filter(|(path, _)| !SIGNALS.contains(&path.as_str()))
            {
                match (path.as_str(), &mut value) {
                    (EXTRA_CONFIG, Some(options)) => {
                        options.children.retain(|option| option.text_at("key") == KEY)
                    }
                    (DEVICES, Some(devices)) => keep_disks(&mut devices.children),
                    // A VM that has become inaccessible still uses the disks that it had.
                    (DEVICES | HOME, None) => continue,
                    _ => {}
                }
                assign(&mut vm.object, path, value);
            }
            // A VM whose files cannot be reached has no config, and is no less ours.
            if vm.object.get("config.instanceUuid").is_some() {
                vm.owner = MachineMark::on(&vm.object).map(|mark| mark.common.identity());
            }
            owners.extend(vm.owner.clone());
            self.vms.insert(this, vm);
        }
        Concern::Machines(owners)
    }

    /// The machines whose high availability may differ under a cluster's new configuration.
    fn guarded_by(&self, cluster: &Ref, new: &Xml) -> Vec<Identity> {
        let old = self.get(cluster).and_then(|cluster| cluster.get(ha::CONFIGURATION));
        let some = old.and_then(|old| ha::affected_vms(old, new));
        let is_affected = |vm: &&Vm| match &some {
            Some(ids) => ids.contains(&vm.object.this.id),
            None => self.compute_of(&vm.object).is_some_and(|compute| compute.this == *cluster),
        };
        self.vms.values().filter(is_affected).filter_map(|vm| vm.owner.clone()).collect()
    }

    pub fn get(&self, this: &Ref) -> Option<&Object> {
        self.infrastructure.get(this)
    }

    pub fn all<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Object> {
        self.infrastructure
            .range(Ref::new(kind, "")..)
            .map(|(_, object)| object)
            .take_while(move |object| object.this.kind == kind)
    }

    pub fn children<'a>(
        &'a self,
        kind: &'a str,
        parent: &'a Ref,
    ) -> impl Iterator<Item = &'a Object> {
        self.all(kind).filter(move |object| object.reference("parent").as_ref() == Some(parent))
    }

    /// The parent, its parent, and so on.
    pub fn ancestors<'a>(&'a self, object: &Object) -> impl Iterator<Item = &'a Object> + use<'a> {
        let parent = |object: &Object| self.get(&object.reference("parent")?);
        // The bound guards against a loop, which a move could show for a moment.
        std::iter::successors(parent(object), move |object| parent(object)).take(64)
    }

    pub fn datacenter_of(&self, object: &Object) -> Option<&Object> {
        self.ancestors(object).find(|ancestor| ancestor.this.kind == "Datacenter")
    }

    /// A datacenter's name, behind those of the folders above it.
    pub fn path_of(&self, datacenter: &Object) -> String {
        let folders = self.ancestors(datacenter).filter(|above| above.get("parent").is_some());
        let mut names: Vec<_> = [datacenter].into_iter().chain(folders).map(Object::name).collect();
        names.reverse();
        names.join("/")
    }

    /// The cluster that a VM runs in, or its host if that stands alone.
    pub fn compute_of(&self, vm: &Object) -> Option<&Object> {
        let start =
            self.get(&vm.reference("resourcePool").or_else(|| vm.reference("runtime.host"))?)?;
        self.ancestors(start).find(|ancestor| ancestor.this.kind.ends_with("ComputeResource"))
    }

    /// The datacenter of a VM, and its path as `DATACENTER/FOLDER/NAME`.
    pub fn vm_path(&self, vm: &Object) -> (String, String) {
        let datacenter = self.datacenter_of(vm).map(Object::name).unwrap_or_default();
        let path = [vec![datacenter.clone()], self.folders_of(vm), vec![vm.name()]];
        (datacenter, path.concat().join("/"))
    }

    /// The folders from the datacenter's VM folder down to a VM.
    pub fn folders_of(&self, vm: &Object) -> Vec<String> {
        let mut names: Vec<_> = self
            .ancestors(vm)
            .take_while(|folder| folder.this.kind != "Datacenter")
            .map(Object::name)
            .collect();
        names.pop();
        names.reverse();
        names
    }
}

/// Keeps only what tells whose each disk is, since this is held for every VM in vCenter.
fn keep_disks(devices: &mut Vec<Xml>) {
    const FIELDS: [&str; 7] =
        ["key", "backing", "controllerKey", "unitNumber", "busNumber", "sharedBus", "vDiskId"];
    let is_disk = |device: &Xml| device.kind == "VirtualDisk";
    let disks = devices.iter().filter(|device| is_disk(device));
    let controllers: Vec<_> = disks.map(|disk| disk.text_at("controllerKey").to_owned()).collect();
    devices.retain(|it| is_disk(it) || controllers.iter().any(|key| key == it.text_at("key")));
    devices.shrink_to_fit();
    for device in devices {
        device.children.retain(|field| FIELDS.contains(&field.name()));
    }
}

fn assign(object: &mut Object, path: String, value: Option<Xml>) {
    match value {
        Some(value) => object.properties.insert(path, value),
        None => object.properties.remove(&path),
    };
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::soap::el;

    #[test]
    fn a_changed_rule_wakes_its_vms_and_a_changed_switch_the_whole_cluster() {
        let mut inventory = Inventory::default();
        let cluster = Ref::new("ClusterComputeResource", "c");
        let host = Ref::new("HostSystem", "h");
        let change = |object: &Ref, path: &str, value| Change {
            object: object.clone(),
            is_gone: false,
            properties: vec![(path.into(), Some(value))],
        };
        inventory.apply(change(&host, "parent", el("val").pointing_to(&cluster)));
        for name in ["a", "b", "c"] {
            let this = Ref::new(VM, name);
            inventory.apply(change(&this, "runtime.host", el("val").pointing_to(&host)));
            inventory.vms.get_mut(&this).unwrap().owner = Some(Identity::issue("team", name));
        }
        let mut woken = |is_on: bool, members: &[&str]| {
            let rule = el("rule").with_each("vm", members);
            let new = el("val").child(el("dasConfig").with("enabled", is_on)).child(rule);
            let Concern::Machines(owners) =
                inventory.apply(change(&cluster, ha::CONFIGURATION, new))
            else {
                panic!("not news for machines")
            };
            let mut names: Vec<_> = owners.into_iter().map(|owner| owner.name).collect();
            names.sort();
            names.concat()
        };
        woken(true, &["a", "b"]);
        assert_eq!(
            [woken(true, &["a", "b"]), woken(true, &[]), woken(false, &[])],
            ["", "ab", "abc"]
        );
    }
}

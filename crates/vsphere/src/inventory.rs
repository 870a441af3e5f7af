//! What the watch has shown of vCenter. Pure.

use std::collections::{BTreeMap, HashMap};

use banlieue_api::identity::Identity;

use crate::mark::{EXTRA_CONFIG, KEY, MachineMark};
use crate::soap::{Change, Object, Ref, Xml};

const VM: &str = "VirtualMachine";
/// These only wake a machine, which then reads its VM, so their values are not kept.
const SIGNALS: [&str; 4] =
    ["config.changeVersion", "guest.net", "guest.toolsRunningStatus", "runtime.question"];

pub const WATCHED: &[(&str, &[&str])] = &[
    ("ManagedEntity", &["name", "parent"]),
    ("Datacenter", &["vmFolder"]),
    ("ComputeResource", &["resourcePool"]),
    (
        "HostSystem",
        &[
            "datastore",
            "network",
            "runtime.connectionState",
            "runtime.inMaintenanceMode",
            "summary.hardware.numCpuThreads",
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
    estate: BTreeMap<Ref, Object>,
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
    Estate,
    Nobody,
}

impl Inventory {
    pub fn apply(&mut self, Change { object: this, is_gone, properties }: Change) -> Concern {
        if this.kind != VM {
            // Free space changes all the time, and waits for the next discovery.
            let is_minor =
                !is_gone && properties.iter().all(|(path, _)| path == "summary" || path == "view");
            if is_gone {
                self.estate.remove(&this);
            } else {
                let object = self
                    .estate
                    .entry(this.clone())
                    .or_insert_with(|| Object { this, ..Object::default() });
                properties.into_iter().for_each(|(path, value)| assign(object, path, value));
            }
            return if is_minor { Concern::Nobody } else { Concern::Estate };
        }
        let mut vm = self.vms.remove(&this).unwrap_or_default();
        let mut owners = Vec::from_iter(vm.owner.clone());
        if !is_gone {
            vm.object.this = this.clone();
            for (path, mut value) in
                properties.into_iter().filter(|(path, _)| !SIGNALS.contains(&path.as_str()))
            {
                if let Some(options) = value.as_mut().filter(|_| path == EXTRA_CONFIG) {
                    options.children.retain(|option| option.text_at("key") == KEY);
                }
                assign(&mut vm.object, path, value);
            }
            // A VM whose files cannot be reached has no config, and is no less ours.
            if vm.object.get("config.instanceUuid").is_some() {
                vm.owner = MachineMark::on(&vm.object).map(|mark| mark.identity());
            }
            owners.extend(vm.owner.clone());
            self.vms.insert(this, vm);
        }
        Concern::Machines(owners)
    }

    pub fn get(&self, this: &Ref) -> Option<&Object> {
        self.estate.get(this)
    }

    pub fn all<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Object> {
        self.estate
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

    /// The cluster that a VM runs in, or its host if that stands alone.
    pub fn compute_of(&self, vm: &Object) -> Option<&Object> {
        let start =
            self.get(&vm.reference("resourcePool").or_else(|| vm.reference("runtime.host"))?)?;
        self.ancestors(start).find(|ancestor| ancestor.this.kind.ends_with("ComputeResource"))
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

fn assign(object: &mut Object, path: String, value: Option<Xml>) {
    match value {
        Some(value) => object.properties.insert(path, value),
        None => object.properties.remove(&path),
    };
}

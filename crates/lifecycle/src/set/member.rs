//! What one VM of a set should look like, and how an edit of the template reaches it.

use std::net::Ipv4Addr;

use banlieue_api::change::ClassPolicy;
use banlieue_api::cluster_api::label::WATCH_FILTER;
use banlieue_api::common::{KeyRef, NameRef, StaticAddress};
use banlieue_api::identity::Identity;
use banlieue_api::names::key::USER_DATA;
use banlieue_api::names::{annotation, label};
use banlieue_api::set::{VirtualMachineSet, VolumeTemplate};
use banlieue_api::vm::{NetworkOverride, VirtualMachine, VirtualMachineSpec};
use banlieue_api::volume::{VMVolume, VMVolumeSpec};
use kube::ResourceExt;
use serde_json::{Map, Value, json};

/// The fields of a spec that are not valid without their keys.
const NEVER_EMPTY: [&str; 4] = ["rescue", "postCreate", "preDelete", "secretRef"];

pub fn name_of(set: &VirtualMachineSet, ordinal: u32) -> String {
    format!("{}-{ordinal}", set.name_any())
}

/// `None` for a VM that the set has not created, whatever its name.
pub fn ordinal_of(set: &VirtualMachineSet, vm: &VirtualMachine) -> Option<u32> {
    vm.annotations().get(annotation::SET).filter(|it| Some(*it) == set.metadata.name.as_ref())?;
    let name = vm.metadata.name.as_deref()?;
    name.rsplit('-').next()?.parse().ok().filter(|ordinal| name_of(set, *ordinal) == name)
}

fn own_labels(set: &VirtualMachineSet) -> impl Iterator<Item = (String, String)> {
    let filter = set.labels().get(WATCH_FILTER).map(|value| (WATCH_FILTER.into(), value.clone()));
    filter.into_iter().chain([(label::SET.into(), set.name_any())])
}

pub fn volume(set: &VirtualMachineSet, vm: &str, template: &VolumeTemplate) -> VMVolume {
    let spec = VMVolumeSpec {
        size_gib: template.size_gib,
        storage_class: template.storage_class.clone(),
        deletion_policy: None,
        source: None,
    };
    let mut volume = VMVolume::new(&format!("{vm}-{}", template.name), spec);
    volume.metadata.namespace = set.namespace();
    volume.labels_mut().extend(own_labels(set));
    volume
}

fn override_of<'a>(spec: &'a mut VirtualMachineSpec, name: &str) -> &'a mut NetworkOverride {
    let overrides = &mut spec.network_overrides;
    let index = overrides.iter().position(|it| it.name == name).unwrap_or_else(|| {
        overrides.push(NetworkOverride {
            name: name.into(),
            fixed: None,
            additional_addresses: Vec::new(),
            network_class: None,
            mac_address: None,
        });
        overrides.len() - 1
    });
    &mut overrides[index]
}

/// The VM that the set would create now. `interfaces` are those of its class.
pub fn desired(
    set: &VirtualMachineSet,
    name: &str,
    interfaces: &[String],
    address: Option<Ipv4Addr>,
) -> VirtualMachine {
    let template = &set.spec.template;
    let mut vm = VirtualMachine::new(name, template.spec.clone());
    vm.metadata.namespace = set.namespace();
    *vm.labels_mut() = template.labels.clone().into_iter().chain(own_labels(set)).collect();
    vm.annotations_mut().clone_from(&template.annotations);
    vm.annotations_mut().insert(annotation::SET.into(), set.name_any());
    let volumes = set.spec.volume_templates.iter().map(|it| volume(set, name, it).name_any());
    vm.spec.volumes = volumes.map(|name| NameRef { name }).collect();
    // The UID keeps two clusters that apply the same manifests to one network from clashing.
    let (namespace, seed) = (set.namespace().unwrap_or_default(), set.uid().unwrap_or_default());
    let identity = Identity::from_seed(&namespace, name, &seed);
    for interface in interfaces {
        override_of(&mut vm.spec, interface).mac_address = Some(identity.mac_address(interface));
    }
    if let Some((addressing, address)) = set.spec.addressing.as_ref().zip(address) {
        override_of(&mut vm.spec, &addressing.interface).fixed = Some(StaticAddress {
            address: address.to_string(),
            prefix: addressing.prefix,
            subnet: addressing.subnet.clone(),
        });
    }
    vm
}

fn snapshot(vm: &VirtualMachine) -> Value {
    json!({"metadata": {"labels": vm.labels(), "annotations": vm.annotations()}, "spec": vm.spec})
}

/// Has the VM remember what the set gave it, so that later edits can be told from its users' own.
pub fn with_record(mut vm: VirtualMachine) -> VirtualMachine {
    let record = snapshot(&vm).to_string();
    vm.annotations_mut().insert(annotation::SET_TEMPLATE.into(), record);
    vm
}

/// What the set last gave the VM. Without a record, all that it has is taken for that.
fn applied(vm: &VirtualMachine) -> (Value, VirtualMachineSpec) {
    let text = vm.annotations().get(annotation::SET_TEMPLATE);
    let read = |record: Value| {
        Some((record.clone(), serde_json::from_value(record["spec"].clone()).ok()?))
    };
    let record = text.and_then(|text| read(text.parse().ok()?));
    record.unwrap_or_else(|| (json!({"spec": vm.spec}), vm.spec.clone()))
}

pub struct Comparison {
    /// Whether the VM has another image, user data or address, which a guest is given only when it is created.
    pub is_outdated: bool,
    /// The merge patch for the rest, if the template has changed there.
    pub patch: Option<Value>,
    /// Whether such a patch is withheld, since the set's author may have no right to the VM's user data.
    pub is_withheld: bool,
}

/// The Secret's and the ConfigMap's name and key.
fn user_data_of(spec: &VirtualMachineSpec) -> Option<[Option<(String, String)>; 2]> {
    let data = spec.user_data.as_ref()?;
    let named = |it: &KeyRef| (it.name.clone(), it.key.as_deref().unwrap_or(USER_DATA).to_owned());
    Some([&data.secret_ref, &data.config_map_ref].map(|source| source.as_ref().map(named)))
}

fn addresses_of(spec: &VirtualMachineSpec) -> Vec<(&String, &String)> {
    let overrides = spec.network_overrides.iter();
    overrides.filter_map(|it| Some((&it.name, &it.fixed.as_ref()?.address))).collect()
}

/// A VM keeps the addresses that it has. Its class may have changed since it was pinned, and a set that
/// was restored from a backup has another UID, so neither says what they are.
fn keep_addresses(spec: &mut VirtualMachineSpec, old: &VirtualMachineSpec) {
    if spec.class_ref == old.class_ref && spec.update_policy.class != ClassPolicy::Follow {
        old.network_overrides.iter().for_each(|had| _ = override_of(spec, &had.name));
    }
    for interface in &mut spec.network_overrides {
        let had = old.override_of(&interface.name);
        interface.fixed = had.and_then(|it| it.fixed.clone());
        interface.mac_address = had.and_then(|it| it.mac_address.clone());
    }
    let overrides = &mut spec.network_overrides;
    overrides
        .retain(|it| it.mac_address.is_some() || it.fixed.is_some() || it.network_class.is_some());
    overrides.sort_by_key(|it| old.network_overrides.iter().position(|had| had.name == it.name));
}

pub fn compare(vm: &VirtualMachine, mut desired: VirtualMachine) -> Comparison {
    let (record, old) = applied(vm);
    let spec = &mut desired.spec;
    let is_outdated = (&old.image_ref, user_data_of(&old), addresses_of(&old))
        != (&spec.image_ref, user_data_of(spec), addresses_of(spec));
    let is_foreign = user_data_of(&vm.spec).is_some_and(|own| Some(own) != user_data_of(spec));
    (spec.image_ref, spec.user_data) = (old.image_ref.clone(), old.user_data.clone());
    keep_addresses(spec, &old);
    let wanted = snapshot(&desired);
    let patch = difference(&record, &wanted).map(|mut patch| {
        patch["metadata"]["annotations"][annotation::SET_TEMPLATE] = wanted.to_string().into();
        patch
    });
    let is_withheld = is_foreign && patch.is_some();
    Comparison { is_outdated, is_withheld, patch: patch.filter(|_| !is_foreign) }
}

/// The merge patch that turns `old` into `new`. It removes single keys and never a whole object, which
/// may have keys that someone else has added.
fn difference(old: &Value, new: &Value) -> Option<Value> {
    let is_map = |value: &Value| value.is_object() || value.is_null();
    if old == new {
        return None;
    } else if !is_map(old) || !is_map(new) {
        return Some(new.clone());
    }
    let keys = [old, new].into_iter().filter_map(Value::as_object).flat_map(Map::keys);
    let change = |key: &String| match (&old[key], &new[key]) {
        (Value::Object(_), Value::Null) if NEVER_EMPTY.contains(&key.as_str()) => {
            Some((key.clone(), Value::Null))
        }
        (old, new) => Some((key.clone(), difference(old, new)?)),
    };
    Some(Map::from_iter(keys.filter_map(change))).filter(|it| !it.is_empty()).map(Value::Object)
}

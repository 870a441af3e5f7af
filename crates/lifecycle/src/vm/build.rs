//! Builds a machine's spec and metadata from the VM's spec and its binding.

use banlieue_api::blueprint::{Blueprint, Disk, Nic};
use banlieue_api::class::{ClassInterface, VMClassSpec};
use banlieue_api::cold_migration::{ColdMigration, MigrationOrder, Stage, Step};
use banlieue_api::common::{Ipam, NameRef, StaticAddress};
use banlieue_api::device::Bus;
use banlieue_api::migration::Loss;
use banlieue_api::moving::MoveTarget;
use banlieue_api::provider::ProviderRef;

use banlieue_api::binding::{Binding, CreationRecord, Move};
use banlieue_api::identity::shorten;
use banlieue_api::infrastructure::machine::MachineSettings;
use banlieue_api::names::{annotation, label};
use banlieue_api::vm::{VirtualMachine, VirtualMachineSpec};
use banlieue_api::volume::{DISK_PREFIX, MachineVolume};
use kube::api::ObjectMeta;
use kube::{Resource, ResourceExt};

use super::machine_view::PAUSED_BY_VM;
use super::observation::Observation;
use super::record::Record;

/// The machine, without user data, SSH keys or a rescue image. Overrides that match nothing in the
/// class are ignored; `resolve` reports them.
pub fn blueprint(
    spec: &VirtualMachineSpec,
    binding: &Binding,
    creation: &CreationRecord,
    backend_name: String,
) -> Blueprint {
    let class = &binding.class.effective();
    let placement = &binding.placement;
    let kept = placement.image.source.as_ref().and_then(|source| source.migrated.as_ref());
    let devices = &placement.image.devices;
    let volumes = binding.class.volumes.iter().map(|volume| MachineVolume {
        name: volume.name.clone(),
        size_gib: volume.size_gib,
        storage: placement.storage.get(&volume.storage_class).cloned().unwrap_or_default(),
    });
    let disks = class.hardware.disks.iter().filter(|disk| !disk.name.starts_with(DISK_PREFIX));
    let disks = disks.map(|disk| Disk {
        name: disk.name.clone(),
        size_gib: disk.size_gib,
        provisioning: disk.provisioning,
        storage: placement.storage.get(&disk.storage_class).cloned().unwrap_or_default(),
        // On vSphere a class's scsi stood for another controller than it does here.
        bus: disk.bus.filter(|bus| *bus == Bus::Virtio).or(devices.bus).or(disk.bus),
        performance: disk.performance.clone(),
    });
    let nics = class.network.interfaces.iter().map(|interface| {
        let fixed = static_address(spec, binding, interface);
        Nic {
            name: interface.name.clone(),
            network: placement
                .networks
                .get(&interface.network_class)
                .map(|network| network.target.clone())
                .unwrap_or_default(),
            mac_address: spec
                .override_of(&interface.name)
                .and_then(|wanted| wanted.mac_address.clone()),
            mtu: interface.mtu,
            model: interface.model.or_else(|| devices.nic_models.get(&interface.name).copied()),
            trunks: interface.trunks.clone(),
            ipam: Ipam {
                pool: interface.ipam.pool.clone().filter(|_| fixed.is_none() && kept.is_none()),
                fixed,
                additional_addresses: spec
                    .override_of(&interface.name)
                    .map(|wanted| wanted.additional_addresses.clone())
                    .unwrap_or_default(),
                automatic: interface.ipam.automatic,
            },
        }
    });
    let settings = MachineSettings {
        image_ref: None,
        storage_class: None,
        provider_ref: ProviderRef::new(placement.provider_key(), &binding.identity.namespace),
        provider_id: creation.provider_id.clone(),
        failure_domain: Some(placement.failure_domain.clone()),
        memory_mib: class.hardware.memory_mib,
        firmware: class.firmware,
        tpm_enabled: class.tpm_enabled,
        desired_power_state: spec.desired_power_state,
        on_guest_shutdown: spec.on_guest_shutdown,
        ready_signal: placement.image.ready_signal,
        architecture: Some(placement.image.architecture),
        os_family: placement.image.os_family,
        guest_agent: placement.image.guest_agent,
        user_data: None,
        user_data_secret_ref: None,
        retain_user_data: spec.user_data.as_ref().is_some_and(|source| source.retain),
        update_policy: spec.update_policy.machine.clone(),
        deletion_policy: None,
        volumes: volumes.collect(),
        high_availability: class.high_availability.enabled.then(Default::default),
        adopt_id: spec.adopt.as_ref().filter(|_| kept.is_none()).map(|adopt| adopt.id.clone()),
        source: placement.image.source.clone(),
        ssh_keys: None,
        rescue: None,
        move_to: binding.moving.as_ref().map(|moving| migration_target(class, moving)),
        migration: None,
    };
    Blueprint {
        settings,
        backend_name,
        location: placement.location.clone(),
        folder: spec.folder.as_ref().map(|path| folder(path, binding)),
        cpus: class.hardware.cpus,
        max_memory_mib: class.hardware.max_memory_mib,
        processor: class.hardware.processor.clone(),
        features: class.features.clone(),
        tags: spec.tags.clone(),
        security_groups: class.security_groups.clone(),
        image: placement.image.reference.clone(),
        installs: placement.image.installs,
        disks: disks.collect(),
        nics: nics.collect(),
    }
}

pub fn migration_order(seen: &Observation<'_>, migration: &ColdMigration) -> MigrationOrder {
    let request = super::cold_migration::request_of(seen, migration);
    MigrationOrder {
        name: migration.name.clone(),
        id: migration.id.clone(),
        step: match migration.stage {
            Stage::Leaving => Step::Leave,
            Stage::Switching | Stage::Copying => Step::Arrive,
            Stage::Returning | Stage::SwitchingBack => Step::Return,
            Stage::Arrived | Stage::CleaningUp | Stage::Deleting => Step::Run,
        },
        other_failure_domain: migration.other.failure_domain.clone(),
        drops_snapshots: request.is_some_and(|it| it.spec.accept_loss.contains(&Loss::Snapshots)),
    }
}

/// Each tenant has a folder of its own, where none of its folders can take the name of another's VM.
fn folder(path: &str, Binding { identity, placement, .. }: &Binding) -> String {
    match placement.provider_namespace == identity.namespace {
        true => path.into(),
        false => format!("{}/{}", identity.namespace, path.trim_start_matches('/')),
    }
}

pub fn migration_target(class: &VMClassSpec, moving: &Move) -> MoveTarget {
    let Move { id, to, cancelled, rebalances, fails_over } = moving;
    let storage =
        class.hardware.disks.iter().filter_map(|disk| {
            Some((disk.name.clone(), to.storage.get(&disk.storage_class)?.clone()))
        });
    let networks = class.network.interfaces.iter().filter_map(|nic| {
        Some((nic.name.clone(), to.networks.get(&nic.network_class)?.target.clone()))
    });
    MoveTarget {
        id: id.clone(),
        provider_ref: NameRef { name: to.provider.clone() },
        failure_domain: to.failure_domain.clone(),
        location: to.location.clone(),
        storage: storage.collect(),
        networks: networks.collect(),
        cancelled: *cancelled,
        live_only: *rebalances,
        failover: *fails_over,
    }
}

fn static_address(
    spec: &VirtualMachineSpec,
    binding: &Binding,
    interface: &ClassInterface,
) -> Option<StaticAddress> {
    let given = spec.override_of(&interface.name).and_then(|wanted| wanted.fixed.as_ref());
    let address = given.or(binding.addresses.get(&interface.name))?.clone();
    let of_class = interface.ipam.fixed.as_ref().map(|shared| &shared.subnet);
    let of_provider =
        binding.placement.networks.get(&interface.network_class).map(|network| &network.subnet);
    Some(of_class.into_iter().chain(of_provider).fold(address, StaticAddress::or))
}

/// The address that fills the placeholders in user data.
pub fn first_address<'a>(
    spec: &VirtualMachineSpec,
    blueprint: &'a Blueprint,
) -> Option<&'a StaticAddress> {
    let Some(first) = spec.network_overrides.iter().find(|wanted| wanted.fixed.is_some()) else {
        return blueprint.static_addresses().next();
    };
    blueprint.nics.iter().find(|nic| nic.name == first.name)?.ipam.fixed.as_ref()
}

/// The machine's metadata: `existing`, if there is one, with our parts corrected.
pub fn metadata(
    vm: &VirtualMachine,
    record: &Record,
    binding: &Binding,
    finalizer: &str,
    existing: Option<&ObjectMeta>,
) -> ObjectMeta {
    let mut meta = existing.cloned().unwrap_or_default();
    meta.namespace = vm.namespace();
    meta.name = Some(vm.name_any());

    let labels = meta.labels.get_or_insert_default();
    let earlier = meta.annotations.as_ref().and_then(|all| all.get(annotation::COPIED_LABELS));
    labels.retain(|key, _| earlier.is_none_or(|keys| keys.split(',').all(|it| it != key)));
    labels.extend(vm.labels().clone());
    let label_keys = Vec::from_iter(vm.labels().keys().map(String::as_str)).join(",");
    labels.insert(label::OWNED_BY.into(), shorten(&vm.name_any(), 63));

    let annotations = meta.annotations.get_or_insert_default();
    let restart = vm.annotations().get(annotation::RESTART);
    // A machine that is new, or created again, has no restart to catch up on.
    let restarted = existing.is_none().then(|| (annotation::RESTARTED, restart.cloned()));
    let copied = [
        (annotation::INTENT, record.creation.intent.clone()),
        (annotation::COPIED_LABELS, Some(label_keys).filter(|keys| !keys.is_empty())),
        (annotation::RESTART, restart.cloned()),
        (annotation::FORCE_STOP, record.force_stop.clone()),
        (annotation::CLAIM_ID, vm.annotations().get(annotation::CLAIM_ID).cloned()),
        (annotation::USER_DATA_FORMAT, record.user_data_format()),
    ];
    for (key, value) in
        Binding::annotations(Some(binding)).into_iter().chain(copied).chain(restarted)
    {
        match value {
            Some(value) => annotations.insert(key.into(), value),
            None => annotations.remove(key),
        };
    }
    // The VM is wanted and not paused, whatever an earlier reconcile has told the machine.
    annotations.retain(|key, value| {
        key != annotation::DESTROY
            && key != annotation::RETAIN
            && (key != annotation::CLUSTER_API_PAUSED || value != PAUSED_BY_VM)
    });

    let finalizers = meta.finalizers.get_or_insert_default();
    if !finalizers.iter().any(|held| held == finalizer) {
        finalizers.push(finalizer.into());
    }
    let owners = meta.owner_references.get_or_insert_default();
    if !owners.iter().any(|owner| Some(&owner.uid) == vm.metadata.uid.as_ref()) {
        owners.retain(|owner| owner.kind != VirtualMachine::kind(&()));
        owners.extend(vm.controller_owner_ref(&()).map(|mut owner| {
            owner.block_owner_deletion = None;
            owner
        }));
    }
    meta
}

#[cfg(test)]
mod tests {
    use banlieue_api::identity::Identity;
    use banlieue_api::sizing::PinnedClass;
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::vm::resolve::check_overrides;

    fn binding() -> Binding {
        let shared = json!({"static": {"nameservers": ["10.0.0.53"]}});
        let class = json!({"name": "small", "spec": {
            "hardware": {"cpus": 1, "memoryMiB": 128, "disks": [{"name": "os", "sizeGiB": 5, "storageClass": "s"}]},
            "network": {"interfaces": [
                {"name": "front", "networkClass": "n", "ipam": {}},
                {"name": "back", "networkClass": "n", "ipam": shared},
            ]},
        }});
        let subnet =
            json!({"gateway": "10.0.0.1", "nameservers": ["10.0.0.2"], "domain": "provider.test"});
        let placement = json!({
            "provider": "p", "providerClass": "libvirt", "backend": "libvirt", "failureDomain": "p",
            "scheduledAt": "2026-01-01T00:00:00Z", "storage": {"s": {"pool": "p"}},
            "networks": {"n": {"target": {"network": "n"}, "subnet": subnet}},
            "image": {"reference": "i", "installs": false, "architecture": "amd64", "osFamily": "linux", "guestAgent": "none"},
        });
        Binding {
            identity: Identity::issue("a", "b"),
            class: from_value(class).unwrap(),
            placement: from_value(placement).unwrap(),
            moving: None,
            cold_migration: None,
            addresses: Default::default(),
        }
    }

    fn spec(mut fields: Value) -> VirtualMachineSpec {
        (fields["classRef"], fields["imageRef"]) = (json!({"name": "small"}), json!({"name": "i"}));
        from_value(fields).unwrap()
    }

    fn address_of_back(address: Value) -> Value {
        let spec = spec(json!({"networkOverrides": [{"name": "back", "static": address}]}));
        json!(first_address(
            &spec,
            &blueprint(&spec, &binding(), &CreationRecord::default(), "b".into())
        ))
    }

    #[test]
    fn an_address_is_completed_from_the_class_and_then_the_provider() {
        assert_eq!(
            address_of_back(json!({"address": "10.0.0.9", "prefix": 24, "domain": "vm.test"})),
            json!({"address": "10.0.0.9", "prefix": 24, "gateway": "10.0.0.1", "nameservers": ["10.0.0.53"], "domain": "vm.test"})
        );
    }

    #[test]
    fn a_gateway_of_the_other_family_is_not_inherited() {
        let address = address_of_back(json!({"address": "fd00::9", "prefix": 64}));
        assert_eq!(
            (&address["gateway"], &address["domain"]),
            (&Value::Null, &json!("provider.test"))
        );
    }

    #[test]
    fn overrides_replace_only_what_they_name() {
        let spec = spec(
            json!({"hardwareOverride": {"cpus": 4, "diskOverrides": [{"name": "os", "sizeGiB": 9}]}}),
        );
        let class = PinnedClass::new("small", &binding().class.spec, &spec);
        let built = blueprint(
            &spec,
            &Binding { class, ..binding() },
            &CreationRecord::default(),
            "b".into(),
        );
        assert_eq!((built.cpus, built.settings.memory_mib, built.disks[0].size_gib), (4, 128, 9));
    }

    #[test]
    fn an_override_that_cannot_work_is_reported_with_both_sides() {
        let disk = |name, size| json!({"hardwareOverride": {"diskOverrides": [{"name": name, "sizeGiB": size}]}});
        let nic = json!({"networkOverrides": [{"name": "side", "static": {"address": "10.0.0.9", "prefix": 24}}]});
        let cases = [
            (disk("data", 9), "names data, but the disks of VMClass small are: os"),
            (disk("os", 4), "gives os 4 GiB, below the 5 GiB of VMClass small"),
            (nic, "names side, but the interfaces of VMClass small are: front, back"),
            (json!({}), "interface back of VMClass small is static"),
        ];
        for (fields, expected) in cases {
            let message =
                check_overrides(&spec(fields), &binding().class.spec).unwrap_err().message;
            assert!(message.contains(expected), "{message}");
        }
    }
}

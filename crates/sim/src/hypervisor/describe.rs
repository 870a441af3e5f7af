//! A site's nodes and VMs, in the terms that every backend reports in.

use banlieue_api::common::{Labels, PowerState};
use banlieue_api::names::{label, location};
use banlieue_api::provider::{Attributes, Capacity, FailureDomain, Provider, StorageCapacity};
use banlieue_provider::{
    Guest, MachineScope, ObservedDisk, ObservedNic, ObservedVm, ObservedVolume, RunState, Vm,
};
use kube::ResourceExt;

use super::backend::failure_domain;
use super::{Domain, Sim, SiteState};

pub(super) fn describe_node(
    provider: &Provider,
    site_name: &str,
    site: &SiteState,
    node: &str,
) -> FailureDomain {
    let name = failure_domain(provider, node);
    let offered = &provider.spec.capabilities;
    let storage = offered.storage_classes.iter().map(|class| StorageCapacity {
        storage_class: class.name.clone(),
        name: Some("pool".into()),
        total_gib: 1000,
        free_gib: 1000_u32.saturating_sub(site.disks.values().map(|disk| disk.gib).sum()),
        shared: site.nodes.len() > 1,
        made_gib: 0,
    });
    let shared = site.pool.iter().flat_map(|pool| {
        let others = pool.providers.iter().filter(|(other, _)| *other != site_name);
        offered.storage_classes.iter().map(move |class| banlieue_api::provider::SharedStorage {
            storage_class: class.name.clone(),
            path: pool.name.clone(),
            providers: others.clone().map(|(_, provider)| provider.clone()).collect(),
        })
    });
    let attributes = Attributes {
        available_storage_classes: offered
            .storage_classes
            .iter()
            .map(|it| it.name.clone())
            .collect(),
        available_network_classes: offered
            .network_classes
            .iter()
            .map(|it| it.mapping.name.clone())
            .collect(),
        features: offered.features.clone(),
        shared_storage: shared.collect(),
        host_id: Some(format!("{site_name}/{node}")),
        capacity: Some(Capacity { storage: storage.collect(), ..Capacity::of(64, 64 << 30) }),
        raw: Labels::from([(location::NODE.into(), node.into())]),
        ..Attributes::default()
    };
    let mut labels = provider.labels().clone();
    labels.extend([label::NAME, label::HOST].map(|key| (key.into(), name.clone())));
    FailureDomain { name, labels, attributes, unavailable: None }
}

pub(super) fn describe_vm(
    scope: &MachineScope<'_, Sim>,
    (site_name, site): (&str, &SiteState),
    uuid: &str,
    vm: &Domain,
) -> Option<Vm<Sim>> {
    let mark = vm.mark.clone().filter(|mark| mark.identity.has_same_name(scope.identity))?;
    if site.has_left(site_name, uuid) {
        return None;
    }
    let (to_save, is_saved) = site.saving(site_name, uuid, scope.failover().is_some());
    let mut hardware = vm.hardware.clone();
    (hardware.can_fail_over, hardware.needs_saving) = (to_save.is_some(), !is_saved);
    for drive in &vm.drives {
        let name = drive.name.clone();
        let bytes = site.disks.get(&drive.file).map(|disk| u64::from(disk.gib) << 30);
        match drive.is_volume {
            false => hardware.disks.push(ObservedDisk { name, bytes, ..ObservedDisk::default() }),
            true => hardware.volumes.push(ObservedVolume {
                serial: Some(name.clone()),
                tag: name,
                is_attached: true,
                bytes,
                backend_ref: Some(drive.file.clone()),
            }),
        }
    }
    let state = match vm.power {
        _ if vm.migration.is_some() => RunState::Busy("a migration".into()),
        PowerState::PoweredOn => RunState::Running,
        PowerState::PoweredOff => RunState::Off,
        PowerState::Suspended => RunState::Suspended,
    };
    let runs = state == RunState::Running;
    let lease = |nic: &ObservedNic| {
        let last = u8::from_str_radix(nic.mac_address.rsplit(':').next()?, 16).ok()?;
        Some((nic.mac_address.clone(), [192, 0, 2, last].into())).filter(|_| runs)
    };
    let observed = ObservedVm {
        name: vm.name.clone(),
        hardware_uuid: uuid.into(),
        provider_id: scope.provider_id(uuid),
        failure_domain: failure_domain(scope.provider, &vm.node),
        mark,
        was_shut_down_by_guest: state == RunState::Off && vm.was_shut_down_by_guest,
        may_have_left: false,
        guest: Guest {
            agent_answers: runs,
            has_marker: runs,
            aliases: Vec::new(),
            marker_refusal: None,
            customization: None,
            has_read_user_data: runs,
            addresses: hardware.nics.iter().filter_map(lease).collect(),
        },
        state,
        hardware,
        needs_consolidation: false,
        is_unannounced: false,
    };
    Some(Vm { observed, handle: (), details: () })
}

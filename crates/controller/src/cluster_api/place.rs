//! Turns a machine that was cloned from a template into one for a single failure domain.

use std::sync::Arc;
use std::time::Duration;

use banlieue_api::binding::{Binding, claimed_by};
use banlieue_api::blueprint::{Image, Machine};
use banlieue_api::class::{ClassDisk, ClassInterface, Hardware, Interfaces, VMClassSpec};
use banlieue_api::cluster_api::label as core_label;
use banlieue_api::common::{Architecture, Labels};
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::Identity;
use banlieue_api::image::VMImage;
use banlieue_api::names::{annotation, label};
use banlieue_api::provider::{Provider, ProviderRef};
use banlieue_api::selector::Selector;
use banlieue_api::sizing::PinnedClass;
use banlieue_api::vm::{PlacementRules, TopologySpread, WhenUnsatisfiable};
use banlieue_lifecycle::vm::{targets, unreported_provider};
use banlieue_runtime::objects::finalizers;
use banlieue_scheduler::quota;
use banlieue_scheduler::{
    Candidate, Origin, ProviderInfo, Request, Unschedulable, View, VmInfo, Wait,
};
use kube::ResourceExt;

use super::bootstrap::BootstrapData;
use super::sharing;

/// What Cluster API's objects ask for one machine.
pub struct MachineRequest {
    pub cluster: String,
    pub providers: Vec<Arc<Provider>>,
    pub failure_domains: Selector,
    pub image: Option<Arc<VMImage>>,
    pub bootstrap: BootstrapData,
}

impl MachineRequest {
    /// Sets `recheck` if the machine waits only for a while.
    pub fn decide<M: Machine>(
        &self,
        machine: &M,
        view: &View,
        recheck: &mut Option<Duration>,
    ) -> Result<Binding, Unschedulable> {
        let class = class_of(machine);
        let vm_info = VmInfo::of_machine(machine, &class);
        let vm_info = Arc::new(VmInfo {
            labels: self.labels(machine),
            rules: rules(self.labels(machine), self.failure_domains.clone()),
            ..vm_info
        });
        let is_usable =
            |it: &ProviderInfo| self.providers.iter().any(|own| own.key() == it.provider.key());
        let now = banlieue_api::env::now();
        if let Some((problem, rest)) = unreported_provider(view, now, is_usable) {
            *recheck = Some(rest);
            return Err(Unschedulable { problem, wait: Wait::new(&vm_info) });
        }
        quota::check_size(view, &vm_info.size)?;
        let origin = Origin::Machine {
            backend_reference: sharing::obstacle_to_placement(machine),
            backend: M::BACKEND,
            providers: &self.providers,
            image: self.image.as_deref(),
            architecture: machine.settings().architecture,
        };
        let request = Request { vm_info: &vm_info, class: &class, origin, refused_by: &[] };
        let place = banlieue_scheduler::place(&request, view)?;
        self.binding(machine, class, place)
            .map_err(|problem| Unschedulable { problem, wait: Wait::new(&vm_info) })
    }

    fn labels(&self, machine: &impl Machine) -> Labels {
        let mut labels = machine.labels().clone();
        labels.insert(core_label::CLUSTER_NAME.into(), self.cluster.clone());
        labels
    }

    fn binding<M: Machine>(
        &self,
        machine: &M,
        class: VMClassSpec,
        place: Candidate<'_>,
    ) -> Result<Binding, Problem> {
        let namespace = machine.namespace().unwrap_or_default();
        let blueprint = machine.blueprint();
        let settings = &blueprint.settings;
        let image = match &self.image {
            Some(image) => targets::image(image, place).ok_or_else(|| {
                Problem::new(Reason::ImageNotReady, "the image has no source there")
            })?,
            None => Image {
                source: None,
                devices: Default::default(),
                reference: blueprint.image.clone(),
                installs: blueprint.installs,
                architecture: settings
                    .architecture
                    .or(place.domain().attributes.architectures.first().copied())
                    .unwrap_or(Architecture::Amd64),
                os_family: settings.os_family,
                guest_agent: settings.guest_agent,
                ready_signal: settings.ready_signal,
            },
        };
        // An IPAddress has no DNS servers. The network's class has, even where it is not named.
        let mut addresses = claimed_by(machine);
        let offered = &place.provider_info().provider.spec.capabilities;
        for (nic, named) in blueprint.nics.iter().zip(machine.classes().networks) {
            let class = offered.network_classes.iter().find(|class| match &named {
                Some(name) => class.mapping.name == *name,
                None => class.mapping.target_in(place.domain()) == Some(&nic.network),
            });
            if let Some((address, subnet)) = addresses
                .get_mut(&nic.name)
                .zip(class.and_then(|class| class.subnet_in(place.domain())))
            {
                *address = address.clone().or(subnet);
            }
        }
        let binding = Binding {
            identity: Identity::of(machine)
                .unwrap_or_else(|| Identity::issue(&namespace, &machine.name_any())),
            placement: targets::resolve(&class, image, place, banlieue_api::env::now()),
            class: PinnedClass::new("", &class, &Default::default()),
            moving: None,
            cold_migration: None,
            addresses,
        };
        self.placed(machine, &binding).map(|_| binding)
    }

    /// The machine as its provider can create it.
    pub fn placed<M: Machine>(&self, machine: &M, binding: &Binding) -> Result<M, Problem> {
        let mut blueprint = machine.blueprint();
        let classes = machine.classes();
        let placement = &binding.placement;
        for (disk, class) in blueprint.disks.iter_mut().zip(classes.storage) {
            class
                .and_then(|class| placement.storage.get(&class))
                .inspect(|target| disk.storage.clone_from(target));
        }
        for (nic, class) in blueprint.nics.iter_mut().zip(classes.networks) {
            class
                .and_then(|class| placement.networks.get(&class))
                .inspect(|network| nic.network.clone_from(&network.target));
        }
        let image = &placement.image;
        let settings = &mut blueprint.settings;
        settings.provider_ref =
            ProviderRef::new(placement.provider_key(), &binding.identity.namespace);
        settings.failure_domain = Some(placement.failure_domain.clone());
        settings.architecture =
            self.image.as_ref().map(|_| image.architecture).or(settings.architecture);
        (settings.os_family, settings.guest_agent) =
            (image.os_family, self.bootstrap.guest_agent.unwrap_or(image.guest_agent));
        settings.ready_signal = image.ready_signal;
        settings.user_data_secret_ref = Some(self.bootstrap.secret.clone());
        (blueprint.image, blueprint.installs) = (image.reference.clone(), image.installs);
        blueprint.location.clone_from(&placement.location);
        blueprint.backend_name =
            M::backend_name(&binding.identity.namespace, &binding.identity.name);

        let mut placed = machine.clone();
        placed.take_placement(M::from_blueprint(&blueprint)?);
        let pinned = Binding::annotations(Some(binding))
            .into_iter()
            .filter_map(|(key, value)| Some((key.into(), value?)));
        placed
            .annotations_mut()
            .extend(pinned.chain([(annotation::CLUSTER.into(), self.cluster.clone())]));
        *placed.labels_mut() = self.labels(machine);
        *placed.finalizers_mut() = finalizers(machine, M::FINALIZER, true);
        Ok(placed)
    }
}

/// A MachineSet's machines, or the control plane's, are spread evenly where there is room. Those of
/// a deployment's earlier set are about to go, and so do not count.
pub fn rules(mut match_labels: Labels, failure_domains: Selector) -> PlacementRules {
    match_labels.retain(|key, _| {
        [
            core_label::CLUSTER_NAME,
            core_label::DEPLOYMENT_NAME,
            core_label::SET_NAME,
            core_label::CONTROL_PLANE,
        ]
        .contains(&key.as_str())
    });
    let spread = TopologySpread {
        label_selector: Selector { match_labels, ..Selector::default() },
        topology_key: label::NAME.into(),
        max_skew: 1,
        when_unsatisfiable: WhenUnsatisfiable::ScheduleAnyway,
    };
    PlacementRules {
        failure_domain_selector: failure_domains,
        topology_spread: vec![spread],
        ..PlacementRules::default()
    }
}

/// The machine as a class for the scheduler. Storage and networks that it names in the backend's
/// own terms are left out.
fn class_of(machine: &impl Machine) -> VMClassSpec {
    let blueprint = machine.blueprint();
    let classes = machine.classes();
    let disks = blueprint.disks.into_iter().zip(classes.storage).filter_map(|(disk, class)| {
        Some(ClassDisk {
            name: disk.name,
            size_gib: disk.size_gib,
            storage_class: class?,
            provisioning: disk.provisioning,
            bus: None,
            performance: Default::default(),
        })
    });
    let interfaces = blueprint.nics.into_iter().zip(classes.networks).filter_map(|(nic, class)| {
        Some(ClassInterface {
            name: nic.name,
            network_class: class?,
            ipam: Default::default(),
            mtu: None,
            model: None,
            trunks: Vec::new(),
        })
    });
    let settings = blueprint.settings;
    VMClassSpec {
        hardware: Hardware {
            cpus: blueprint.cpus,
            processor: Default::default(),
            memory_mib: settings.memory_mib,
            max_memory_mib: None,
            disks: disks.collect(),
        },
        network: Interfaces { interfaces: interfaces.collect() },
        firmware: settings.firmware,
        features: Vec::new(),
        tpm_enabled: settings.tpm_enabled,
        high_availability: Default::default(),
        security_groups: blueprint.security_groups,
    }
}

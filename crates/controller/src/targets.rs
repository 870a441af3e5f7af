//! What a VM's classes and image stand for in one failure domain. Pure.

use banlieue_api::blueprint::Image;
use banlieue_api::class::VMClassSpec;
use banlieue_api::common::{Architecture, GuestAgent};
use banlieue_api::condition::{Problem, Reason, now};
use banlieue_api::image::VMImage;
use banlieue_api::pin::{Network, Placement};
use banlieue_scheduler::Candidate;

/// A class that has no target there is left out.
pub fn resolve(class: &VMClassSpec, image: Image, place: Candidate<'_>) -> Placement {
    let (site, domain) = (place.site(), place.domain());
    let offered = &site.provider.spec.capabilities;
    let storage = class.hardware.disks.iter().filter_map(|disk| {
        let target = offered.storage_class(&disk.storage_class)?.target_in(domain)?;
        Some((disk.storage_class.clone(), target.clone()))
    });
    let networks = class.network.interfaces.iter().filter_map(|interface| {
        let class = offered.network_class(&interface.network_class)?;
        let (target, subnet) = (class.mapping.target_in(domain)?.clone(), class.subnet_in(domain));
        Some((
            interface.network_class.clone(),
            Network { target, subnet: subnet.cloned().unwrap_or_default() },
        ))
    });
    Placement {
        provider_namespace: site.provider.metadata.namespace.clone().unwrap_or_default(),
        provider: site.name().into(),
        provider_class: site.provider.spec.provider_class_ref.name.clone(),
        backend: site.backend.clone(),
        failure_domain: domain.name.clone(),
        location: domain.location(),
        scheduled_at: now(),
        image,
        storage: storage.collect(),
        networks: networks.collect(),
    }
}

/// `None` if the image has no source for that Provider, or has yet to be imported there.
pub fn image(image: &VMImage, namespace: &str, place: Candidate<'_>) -> Option<Image> {
    let site = place.site();
    let resolved = image.row(namespace, site.name()).and_then(|row| {
        let zone = row.zones.iter().find(|zone| zone.name == place.domain().name);
        zone.and_then(|zone| zone.resolved_ref.as_ref())
            .or(row.resolved_ref.as_ref().filter(|_| zone.is_none_or(|zone| zone.ready)))
    });
    let source = image.spec.source_for(&site.provider.spec.provider_class_ref.name, &site.backend);
    let named =
        source.filter(|source| source.import_from.is_none()).map(|source| &source.reference);
    Some(Image {
        reference: resolved.or(named)?.clone(),
        installs: image.spec.installs(),
        architecture: image.spec.architecture,
        os_family: image.spec.os_family,
        guest_agent: image.spec.guest_agent,
        ready_signal: image.spec.ready_signal(),
    })
}

/// Every machine kind says what its VM came from. An adopted VM with no image came from itself.
pub fn adopted_image(id: &str, place: Candidate<'_>) -> Image {
    let architecture = place.domain().attributes.architectures.first();
    Image {
        reference: id.into(),
        installs: false,
        architecture: architecture.copied().unwrap_or(Architecture::Amd64),
        os_family: Default::default(),
        guest_agent: GuestAgent::None,
        ready_signal: Default::default(),
    }
}

/// Takes over `current`: all of it while the VM is `unmade`, else only classes that are new.
/// Reports a class that has come to stand for something else.
pub fn take_over(pinned: &mut Placement, current: Placement, unmade: bool) -> Option<Problem> {
    if unmade {
        (pinned.storage, pinned.networks, pinned.image) =
            (current.storage, current.networks, current.image);
        return None;
    }
    let mut remapped = Vec::new();
    for (name, target) in current.storage {
        if *pinned.storage.entry(name.clone()).or_insert_with(|| target.clone()) != target {
            remapped.push(format!("storage class {name}"));
        }
    }
    for (name, network) in current.networks {
        if pinned.networks.entry(name.clone()).or_insert_with(|| network.clone()).target
            != network.target
        {
            remapped.push(format!("network class {name}"));
        }
    }
    let message = format!(
        "the Provider has a new target for {}; the VM keeps the old one",
        remapped.join(" and ")
    );
    (!remapped.is_empty()).then(|| Problem::new(Reason::PlacementInvalid, message))
}

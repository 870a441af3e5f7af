//! Whether a failure domain offers what the class asks for.

use banlieue_api::common::Firmware;
use banlieue_api::condition::Reason;
use banlieue_api::names::feature;

use super::{Verdict, require};
use crate::{Candidate, Request};

/// Whether the Provider's spec gives each storage and network class a target there.
pub fn classes_are_mapped(request: &Request<'_>, place: Candidate<'_>) -> Verdict {
    let offered = &place.site.provider.spec.capabilities;
    classes(
        request,
        |name| {
            offered.storage_class(name).is_some_and(|class| class.target_in(place.domain).is_some())
        },
        |name| {
            offered
                .network_class(name)
                .is_some_and(|class| class.mapping.target_in(place.domain).is_some())
        },
    )
}

/// Whether the provider has found those targets.
pub fn classes_work(request: &Request<'_>, place: Candidate<'_>) -> Verdict {
    let found = &place.domain.attributes;
    classes(
        request,
        |name| found.available_storage_classes.contains(name),
        |name| found.available_network_classes.contains(name),
    )
}

fn classes(
    request: &Request<'_>,
    storage: impl Fn(&String) -> bool,
    network: impl Fn(&String) -> bool,
) -> Verdict {
    for name in request.class.hardware.disks.iter().map(|disk| &disk.storage_class) {
        require(storage(name), Reason::NoFailureDomainMatched, || {
            format!("lack storage class {name}")
        })?;
    }
    for name in request.class.network.interfaces.iter().map(|interface| &interface.network_class) {
        require(network(name), Reason::NoFailureDomainMatched, || {
            format!("lack network class {name}")
        })?;
    }
    Ok(())
}

pub fn hardware(request: &Request<'_>, place: Candidate<'_>) -> Verdict {
    let (class, found) = (request.class, &place.domain.attributes);
    let has = |name: &str, reason| {
        require(found.features.iter().any(|feature| feature == name), reason, || {
            format!("lack feature {name}")
        })
    };
    let architecture = request.image.spec.architecture;
    let runs = found.architectures.is_empty() || found.architectures.contains(&architecture);
    require(runs, Reason::NoFailureDomainMatched, || format!("cannot run {architecture} guests"))?;
    class.features.iter().try_for_each(|name| has(name, Reason::NoFailureDomainMatched))?;

    let boots = found.firmware.is_empty() || found.firmware.contains(&class.firmware);
    require(boots, Reason::FirmwareUnsupported, || format!("lack firmware {}", class.firmware))?;
    if class.firmware == Firmware::EfiSecure {
        has(feature::SECURE_BOOT, Reason::FirmwareUnsupported)?;
    }
    if class.tpm_enabled {
        has(feature::TPM, Reason::TpmUnsupported)?;
    }
    Ok(())
}

//! Whether a failure domain offers what the class asks for.

use banlieue_api::common::Firmware;
use banlieue_api::names::feature;

use super::{FilterResult, require};
use crate::rejection::Rejection;
use crate::{Candidate, Request};

/// Whether the Provider's spec gives each storage and network class a target there.
pub fn classes_are_mapped<'a>(request: &Request<'a>, place: Candidate<'_>) -> FilterResult<'a> {
    let offered = &place.provider_info().provider.spec.capabilities;
    let domain = place.domain();
    classes(
        request,
        |name| offered.storage_class(name).is_some_and(|class| class.target_in(domain).is_some()),
        |name| {
            offered
                .network_class(name)
                .is_some_and(|class| class.mapping.target_in(domain).is_some())
        },
    )
}

/// Whether the provider has found those targets.
pub fn classes_work<'a>(request: &Request<'a>, place: Candidate<'_>) -> FilterResult<'a> {
    let found = &place.domain().attributes;
    classes(
        request,
        |name| found.available_storage_classes.contains(name),
        |name| found.available_network_classes.contains(name),
    )
}

fn classes<'a>(
    request: &Request<'a>,
    storage: impl Fn(&String) -> bool,
    network: impl Fn(&String) -> bool,
) -> FilterResult<'a> {
    for name in request.class.hardware.disks.iter().map(|disk| &disk.storage_class) {
        require(storage(name), Rejection::StorageClassMissing(name))?;
    }
    for name in request.class.network.interfaces.iter().map(|interface| &interface.network_class) {
        require(network(name), Rejection::NetworkClassMissing(name))?;
    }
    Ok(())
}

pub fn hardware<'a>(request: &Request<'a>, place: Candidate<'_>) -> FilterResult<'a> {
    let class = request.class;
    let found = &place.domain().attributes;
    let has = |name: &str| found.features.iter().any(|feature| feature == name);
    if let Some(architecture) = request.origin.architecture() {
        let runs = found.architectures.is_empty() || found.architectures.contains(&architecture);
        require(runs, Rejection::Architecture(architecture))?;
    }
    class
        .features
        .iter()
        .try_for_each(|name| require(has(name), Rejection::FeatureMissing(name)))?;

    for name in &class.security_groups {
        require(
            found.security_groups.iter().any(|it| it.eq_ignore_ascii_case(name)),
            Rejection::SecurityGroupMissing(name),
        )?;
    }
    let boots = found.firmware.is_empty() || found.firmware.contains(&class.firmware);
    require(boots, Rejection::FirmwareMissing(class.firmware))?;
    let needs_secure_boot = class.firmware == Firmware::EfiSecure;
    require(!needs_secure_boot || has(feature::SECURE_BOOT), Rejection::SecureBootMissing)?;
    require(!class.tpm_enabled || has(feature::TPM), Rejection::TpmMissing)
}

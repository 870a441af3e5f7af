//! Which of a Provider's settings mean nothing to its backend. Pure.

use banlieue_api::names::location;
use banlieue_api::provider::{FailureDomain, LibvirtSettings, Provider, ProxmoxSettings};

/// One sentence for each setting that is unused or unsafe.
pub fn warnings(provider: &Provider, backend: &str) -> Vec<String> {
    let spec = &provider.spec;
    let declared = &provider.spec.capabilities;
    let has_zones = declared.storage_classes.iter().any(|class| !class.per_zone.is_empty())
        || declared
            .network_classes
            .iter()
            .any(|class| !class.mapping.per_zone.is_empty() || !class.per_zone_subnet.is_empty());
    let skips_checks = spec.connection.insecure_skip_tls_verify;
    let owned = [
        ("spec.libvirt", "libvirt", spec.libvirt != LibvirtSettings::default()),
        ("spec.proxmox", "proxmox", spec.proxmox != ProxmoxSettings::default()),
        ("useContentLibrary", "vsphere", spec.use_content_library),
        ("failureDomainNameOverrides", "vsphere", !spec.failure_domain_name_overrides.is_empty()),
        ("perZone", "vsphere", has_zones),
    ];
    let unused = owned.into_iter().filter(|(_, owner, is_set)| *is_set && *owner != backend);
    let unused = unused.map(|(field, ..)| format!("{field} has no effect on {backend}"));
    let insecure = skips_checks.then(|| match spec.connection.endpoint.starts_with("https:") {
        true => "insecureSkipTLSVerify is set, so anyone on the path can take the credentials; use caBundle".into(),
        false => "insecureSkipTLSVerify has no effect on this endpoint".into(),
    });
    insecure.into_iter().chain(unused).collect()
}

pub fn unusable_fencing(provider: &Provider) -> impl Iterator<Item = String> {
    let reports = provider.fencing_reports().iter();
    let unusable = reports.filter(|it| it.state == banlieue_api::provider::FencingState::Unusable);
    unusable.map(|it| format!("{} cannot be fenced: {}", it.failure_domain, it.message))
}

pub fn own_balancer(provider: &Provider, found: &[FailureDomain]) -> Option<String> {
    provider.spec.scheduling.rebalance.as_ref()?;
    let balancer = found.iter().find_map(|domain| domain.attributes.raw.get(location::BALANCER))?;
    Some(format!("scheduling.rebalance has no effect where {balancer} is on"))
}

/// One sentence for each failure domain that the spec names and the backend lacks.
pub fn unknown_domains(provider: &Provider, found: &[FailureDomain]) -> Vec<String> {
    let spec = &provider.spec;
    let labelled =
        spec.failure_domain_labels.iter().map(|entry| ("failureDomainLabels", &entry.name));
    let cordoned = spec.maintenance.iter().map(|entry| ("maintenance", &entry.failure_domain));
    let unknown = labelled
        .chain(cordoned)
        .chain(spec.fencing.iter().map(|entry| ("fencing", &entry.failure_domain)))
        .filter(|(_, name)| !found.iter().any(|domain| domain.name == **name));
    unknown
        .map(|(field, name)| format!("{field} names {name}, which is not in status.failureDomains"))
        .collect()
}

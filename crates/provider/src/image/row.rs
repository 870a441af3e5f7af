//! A Provider's row in a VMImage's status. Pure.

use banlieue_api::condition::{MESSAGE_LIMIT, Problem, Reason, clip};
use banlieue_api::image::{ImageTemplate, ProviderRow, ZoneRow};
use kube::ResourceExt;

use super::{ImageRevision, ImportRequest};

fn explain(problem: Option<&Problem>) -> (Option<String>, Option<String>) {
    problem
        .map(|problem| {
            (problem.reason.as_str().into(), clip(&problem.message, MESSAGE_LIMIT).into())
        })
        .unzip()
}

/// Names, in a ready row, the fields of `template` that are set and that its backend `ignores`.
pub fn with_remark(
    mut row: ProviderRow,
    template: &ImageTemplate,
    ignores: impl Fn(&str) -> bool,
) -> ProviderRow {
    let disk = template.disk.clone().unwrap_or_default();
    let fields = [
        ("installTimeoutSeconds", template.install_timeout_seconds.is_some()),
        ("cpus", template.cpus.is_some()),
        ("memoryMib", template.memory_mib.is_some()),
        ("firmware", template.firmware.is_some()),
        ("disk.size", disk.size.is_some()),
        ("disk.type", disk.provisioning != Default::default()),
        ("disk.controller", disk.controller != Default::default()),
        ("network", !template.network.is_empty()),
        ("guestId", template.guest_id.is_some()),
        ("rootFolder", template.root_folder.is_some()),
    ];
    let unused: Vec<_> = fields
        .iter()
        .filter(|(name, is_set)| *is_set && ignores(name))
        .map(|(name, _)| *name)
        .collect();
    if row.ready && !unused.is_empty() {
        row.message =
            Some(format!("these fields of template have no effect here: {}", unused.join(", ")));
    }
    row
}

/// One answer for all zones.
pub fn whole(import_request: &ImportRequest, found: Result<String, Problem>) -> ProviderRow {
    let (reason, message) = explain(found.as_ref().err());
    ProviderRow {
        provider_name: import_request.provider.name_any(),
        provider_namespace: import_request.provider.namespace().unwrap_or_default(),
        ready: found.is_ok(),
        reason,
        message,
        resolved_ref: found.ok(),
        observed_generation: import_request.image.metadata.generation,
        ..ProviderRow::default()
    }
}

/// It is ready when each zone that can take VMs is. `delay` says why one of those is not.
pub fn by_zone<S>(
    import_request: &ImportRequest,
    revisions: &[ImageRevision<S>],
    delay: impl Fn(&str) -> Problem,
) -> ProviderRow {
    let mut zones = Vec::new();
    let mut problems = Vec::new();
    for zone in import_request.provider.failure_domains() {
        let revision = import_request.serving(zone, revisions);
        let is_wanted = import_request.zones().any(|wanted| wanted.name == zone.name);
        let problem = revision.is_none().then(|| {
            if is_wanted {
                delay(&zone.name)
            } else {
                Problem::new(Reason::NotReady, "it takes no VMs now")
            }
        });
        let (reason, message) = explain(problem.as_ref());
        problems.extend(
            problem
                .filter(|_| is_wanted)
                .map(|problem| Problem::new(problem.reason, format!("{}: {problem}", zone.name))),
        );
        zones.push(ZoneRow {
            name: zone.name.clone(),
            ready: revision.is_some(),
            reason,
            message,
            resolved_ref: revision.map(|revision| revision.reference.clone()),
            template_folder: revision.and_then(|revision| revision.folder.clone()),
        });
    }
    let found = match problems.into_iter().min_by_key(|problem| problem.reason == Reason::Importing)
    {
        Some(problem) => Err(problem),
        None => zones.iter().find_map(|zone| zone.resolved_ref.clone()).ok_or_else(|| {
            Problem::new(
                Reason::NotReady,
                "no failure domain can take the image; see the Provider's conditions",
            )
        }),
    };
    ProviderRow {
        zones,
        revision: Some(import_request.image.revision()),
        imported: true,
        ..whole(import_request, found)
    }
}

//! What a VM says while its failure domain is fenced.

use banlieue_api::binding::Binding;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::record::Recorded;
use banlieue_api::restore_point::RestorePoint;
use kube::ResourceExt;

use super::observation::Observation;

pub fn problem(
    seen: &Observation<'_>,
    Binding { placement, identity, moving, .. }: &Binding,
    blocked: Option<&super::MigrationBlocked>,
) -> Option<Problem> {
    let (domain, Observation { namespace, name, .. }) = (&placement.failure_domain, seen);
    seen.catalog.provider(placement.provider_key()).filter(|it| it.has_fenced(domain))?;
    if let Some(to) = moving.as_ref().filter(|it| it.fails_over).map(|it| &it.to.failure_domain) {
        let message = format!("failure domain {domain} is fenced, so the VM fails over to {to}");
        return Some(Problem::new(Reason::OutOfService, message));
    }
    let outlook = blocked.map_or(
        "the VM waits for it unless its hypervisor restarts it elsewhere".into(),
        |blocked| blocked.problem().message,
    );
    let backups = seen.catalog.backups(namespace, name).into_iter().filter(|backup| {
        backup.is_usable() && backup.record().is_some_and(|it| it.task.machine_id == identity.id)
    });
    let newest = backups.filter_map(|backup| Some((backup.taken_at()?.0, backup.name_any()))).max();
    let remedy = newest.map_or("It has no backup".into(), |(time, backup)| {
        format!(
            "To restore its newest backup, of {time}, run banlieue restore {backup} --to {name}-restored -n {namespace}"
        )
    });
    let message = format!("failure domain {domain} is fenced, and {outlook}. {remedy}");
    Some(Problem::new(Reason::OutOfService, message))
}

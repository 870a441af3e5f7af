//! Lets Storage DRS choose among the datastores of a datastore cluster. It knows their load and the
//! administrator's thresholds, where we know only their free space.

use banlieue_provider::best_effort;

use crate::plan::{Placement, memberships};
use crate::site::{Datastore, HostCluster};
use crate::soap::{Ref, el};
use crate::watch::VCenter;
use crate::{MachineScope, Result};

/// The datastore for a clone of `template`. Where Storage DRS is off or has no answer, it is the plan's.
pub async fn home(
    vcenter: &VCenter,
    scope: &MachineScope<'_>,
    plan: &Placement,
    template: &Ref,
) -> Result<Datastore> {
    let spec = &scope.machine.spec;
    let memberships = memberships(vcenter, scope).await?;
    let allowed = {
        let inventory = vcenter.inventory();
        let mut site = HostCluster::named(&inventory, &spec.datacenter, &spec.cluster)?;
        site.hosts.retain(|host| host.this == plan.host);
        site.datastores(
            spec.disks.first().map_or(&spec.storage, |disk| spec.storage_for(disk)),
            &memberships,
        )?
    };
    let Some(pod) = plan.home.pod.as_ref().filter(|_| allowed.len() > 1) else {
        return Ok(plan.home.clone());
    };
    let location = el("location").to("pool", &plan.pool).to("host", &plan.host);
    let question = el("spec")
        .with("type", "clone")
        .to("vm", template)
        .child(el("podSelectionSpec").to("storagePod", pod))
        .child(el("cloneSpec").child(location).with("template", false).with("powerOn", false))
        .with("cloneName", crate::mark::working_name(scope.identity))
        .to("folder", &plan.vm_folder);
    let advice =
        best_effort(vcenter.soap.recommend_datastores(question).await)?.unwrap_or_default();
    let best = advice.iter().find_map(|advised| allowed.iter().find(|it| it.this == *advised));
    Ok(best.unwrap_or(&plan.home).clone())
}

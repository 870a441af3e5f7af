//! A VM's placement rules, as far as a hypervisor can keep them when it restarts the VM elsewhere.

use banlieue_api::availability::{Failover, NEIGHBOUR_LIMIT, Neighbour};
use banlieue_api::pin::Pin;

use crate::{Estate, Request, rules};

/// The VM's present place and its migration target are always allowed, or the hypervisor would
/// migrate it to satisfy our rules.
pub fn failover(request: &Request<'_>, pin: &Pin, estate: &Estate) -> Failover {
    let provider = &pin.placement.provider;
    let tenant = request.tenant;
    let allowed = estate
        .candidates()
        .filter(|place| {
            place.site().name() == provider && rules::may_receive(request, *place).is_ok()
        })
        .map(|place| place.domain().name.clone());
    let own = pin.placements().filter(|placement| placement.provider == *provider);
    let mut failure_domains: Vec<_> =
        allowed.chain(own.map(|placement| placement.failure_domain.clone())).collect();
    failure_domains.sort();
    failure_domains.dedup();

    // A rule needs only one owner, so of each pair the VM with the later name has it.
    let earlier = estate
        .occupants()
        .filter(|other| other.place.provider == *provider && other.tenant.name < tenant.name);
    let mut apart_from: Vec<_> = earlier
        .filter_map(|other| {
            Some(Neighbour {
                name: other.tenant.name.clone(),
                mode: tenant.separation(&other.tenant)?,
            })
        })
        .collect();
    apart_from.sort_by(|a, b| a.name.cmp(&b.name));
    apart_from.dedup();
    apart_from.truncate(NEIGHBOUR_LIMIT);
    Failover {
        restart_priority: request.class.high_availability.restart_priority,
        failure_domains,
        apart_from,
    }
}

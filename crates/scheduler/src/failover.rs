//! A VM's placement rules, as far as a hypervisor can keep them when it restarts the VM elsewhere.

use banlieue_api::availability::{Failover, NEIGHBOUR_LIMIT, Neighbour};
use banlieue_api::binding::Binding;

use crate::{Request, View, rules};

/// The VM's present place and its migration target are always allowed, or the hypervisor would
/// migrate it to satisfy our rules.
pub fn failover(request: &Request<'_>, binding: &Binding, view: &View) -> Failover {
    let provider = binding.placement.provider_key();
    let vm_info = request.vm_info;
    let home = view.candidate(&crate::Place::of(&binding.placement));
    let allowed = view
        .candidates()
        .filter(|place| {
            let is_in_reach = place.provider_key() == provider
                || home.is_some_and(|home| home.shares_disks(*place, &vm_info.size));
            is_in_reach && rules::may_receive(request, *place).is_ok()
        })
        .map(|place| place.domain().name.clone());
    let own = binding.placements().filter(|placement| placement.provider_key() == provider);
    let mut failure_domains: Vec<_> =
        allowed.chain(own.map(|placement| placement.failure_domain.clone())).collect();
    failure_domains.sort();
    failure_domains.dedup();

    // A rule needs only one owner, so of each pair the VM with the later name has it.
    let earlier = view.placed_vms().filter(|other| {
        other.place.provider_key() == provider && other.vm_info.name < vm_info.name
    });
    let mut apart_from: Vec<_> = earlier
        .filter_map(|other| {
            Some(Neighbour {
                name: other.vm_info.name.clone(),
                mode: vm_info.separation(&other.vm_info)?,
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
        pinned: false,
    }
}

//! The parts of a spec that a guest receives only at its first boot.

use banlieue_api::blueprint::Blueprint;
use banlieue_api::common::GuestAgent;
use banlieue_api::identity::Identity;
use serde_json::json;

/// A fingerprint of the parts of a machine that only its creation takes in. It is a stored format.
pub fn origin(identity: &Identity, blueprint: &Blueprint) -> String {
    let settings = &blueprint.settings;
    let addresses = blueprint.static_addresses().map(|fixed| {
        json!([
            fixed.address,
            fixed.prefix,
            fixed.subnet.gateway,
            fixed.subnet.nameservers,
            fixed.subnet.domain
        ])
    });
    let secret = settings.user_data_secret_ref.as_ref().map(|secret| (&secret.name, &secret.key));
    let addresses: Vec<_> = addresses.collect();
    let parts = json!([
        blueprint.image,
        settings.guest_agent,
        settings.os_family,
        settings.user_data,
        secret,
        addresses
    ]);
    identity.fingerprint(&parts.to_string())
}

/// What the spec asks for and this guest has no way to be told.
pub fn undeliverable(blueprint: &Blueprint, is_seen: impl Fn(&str) -> bool) -> Vec<String> {
    let settings = &blueprint.settings;
    let agent = settings.guest_agent;
    let has_user_data = settings.user_data.is_some() || settings.user_data_secret_ref.is_some();
    let cause = settings.adopt_id.as_ref().map(|_| "the VM is adopted");
    let cause = cause.or((agent == GuestAgent::None).then_some("the image's guestAgent is none"));
    let user_data = cause
        .filter(|_| has_user_data)
        .map(|cause| format!("the user data is not delivered, because {cause}"));
    let addresses = blueprint
        .static_addresses()
        .filter(|fixed| agent != GuestAgent::CloudInit && !is_seen(&fixed.address));
    let addresses = addresses.map(|fixed| {
        format!("the guest is not seen to have {}; with guestAgent {agent}, its user data may have to set that", fixed.address)
    });
    let unclaimed = blueprint.nics.iter().filter(|nic| nic.ipam.pool.is_some()).map(|nic| {
        format!("interface {} has no address from its pool, since one is claimed only for a VM that is being created", nic.name)
    });
    user_data.into_iter().chain(addresses).chain(unclaimed).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::blueprint;

    #[test]
    fn what_cannot_reach_the_guest_is_named() {
        let mut blueprint = blueprint();
        blueprint.settings.user_data = Some("x".into());
        assert!(undeliverable(&blueprint, |_| false).is_empty());
        blueprint.settings.guest_agent = GuestAgent::None;
        assert_eq!(undeliverable(&blueprint, |_| false).len(), 2);
        assert_eq!(undeliverable(&blueprint, |_| true).len(), 1);
    }
}

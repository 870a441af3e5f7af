//! Which of a guest's addresses to report.

use std::collections::BTreeSet;
use std::net::IpAddr;

use banlieue_api::blueprint::{Blueprint, Nic};

use crate::Guest;

/// Keeps a guest from growing its status without bound.
const MOST_PER_INTERFACE: usize = 8;

/// The addresses of each of our interfaces, in the spec's order. Bridges and containers inside the
/// guest have other MAC addresses, and are left out.
pub fn by_interface(blueprint: &Blueprint, guest: &Guest) -> Vec<Vec<IpAddr>> {
    blueprint.nics.iter().map(|nic| of_interface(nic, guest)).collect()
}

fn of_interface(nic: &Nic, guest: &Guest) -> Vec<IpAddr> {
    let fixed =
        Vec::from_iter(nic.ipam.addresses().filter_map(|it| it.address.parse::<IpAddr>().ok()));
    let seen = guest.addresses.iter().filter(|(mac, _)| nic.mac_address.as_ref() == Some(mac));
    let mut addresses: Vec<_> = seen.map(|(_, address)| *address).filter(is_reachable).collect();
    // With no agent to say otherwise, the static addresses are taken on trust.
    addresses.extend(fixed.iter().filter(|_| !guest.agent_answers));
    // A guest lists its own IPv4 address before any that it has added, and IPv6 ones in no lasting order.
    addresses.sort_by_key(|address| {
        let rank = fixed.iter().position(|it| it == address).unwrap_or(usize::MAX);
        (rank, Some(*address).filter(IpAddr::is_ipv6), guest.aliases.contains(address))
    });
    let mut known = BTreeSet::new();
    addresses.retain(|address| known.insert(*address));
    addresses.truncate(MOST_PER_INTERFACE);
    addresses
}

fn is_reachable(address: &IpAddr) -> bool {
    let is_link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    !is_link_local && !address.is_loopback() && !address.is_unspecified()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::blueprint;

    fn reported(agent_answers: bool, seen: &[(&str, &str)]) -> Vec<String> {
        let addresses =
            seen.iter().map(|(mac, address)| ((*mac).into(), address.parse().unwrap())).collect();
        by_interface(&blueprint(), &Guest { agent_answers, addresses, ..Guest::default() })
            .concat()
            .iter()
            .map(IpAddr::to_string)
            .collect()
    }

    #[test]
    fn only_usable_addresses_of_our_interfaces_count_and_in_the_specs_order() {
        let seen = [
            ("docker", "172.17.0.1"),
            ("back", "10.0.0.2"),
            ("back", "10.0.0.9"),
            ("front", "fe80::1"),
            ("front", "fd00::5"),
            ("front", "192.0.2.5"),
        ];
        assert_eq!(reported(true, &seen), ["192.0.2.5", "fd00::5", "10.0.0.9", "10.0.0.2"]);
    }

    #[test]
    fn a_static_address_is_reported_unless_the_agent_denies_it() {
        assert_eq!(reported(false, &[]), ["10.0.0.9"]);
        assert!(reported(true, &[]).is_empty());
    }

    #[test]
    fn a_virtual_address_comes_after_the_interfaces_own() {
        let mut guest = Guest { agent_answers: true, ..Guest::default() };
        for (address, prefix) in [("192.0.2.1", 32), ("192.0.2.9", 24), ("192.0.2.2", 24)] {
            guest.add_address("FRONT", address, Some(prefix));
        }
        let order = by_interface(&blueprint(), &guest).concat();
        assert_eq!(format!("{order:?}"), "[192.0.2.9, 192.0.2.2, 192.0.2.1]");
    }
}

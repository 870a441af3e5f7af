//! cloud-init's metadata and network configuration. They are written as JSON, which is also YAML
//! and leaves no doubt about what is a string.

use banlieue_api::blueprint::Blueprint;
use banlieue_api::identity::{Identity, shorten};
use banlieue_api::user_data::fqdn;
use serde_json::{Value, json};

/// Linux takes no longer host name.
const HOST_NAME_LIMIT: usize = 63;

pub fn meta_data(identity: &Identity, blueprint: &Blueprint) -> Value {
    let domain = blueprint.static_addresses().find_map(|fixed| fixed.subnet.domain.as_deref());
    let full = domain.map_or_else(|| identity.name.clone(), |domain| fqdn(&identity.name, domain));
    let host_name =
        if full.len() <= HOST_NAME_LIMIT { full } else { shorten(&identity.name, HOST_NAME_LIMIT) };
    json!({"instance-id": identity.uuid().to_string(), "local-hostname": host_name})
}

/// Version 1, which every release of cloud-init renders for every network manager.
pub fn network_config(blueprint: &Blueprint) -> Value {
    let mut routed_families = Vec::new();
    let interfaces = blueprint.nics.iter().enumerate().map(|(index, nic)| {
        let mut subnet = json!({"type": "dhcp4"});
        if let Some(fixed) = &nic.ipam.fixed {
            let (kind, everywhere) = if fixed.is_ipv6() { ("static6", "::/0") } else { ("static", "0.0.0.0/0") };
            subnet = json!({"type": kind, "address": format!("{}/{}", fixed.address, fixed.prefix)});
            if !fixed.subnet.nameservers.is_empty() {
                subnet["dns_nameservers"] = json!(fixed.subnet.nameservers);
            }
            if let Some(domain) = &fixed.subnet.domain {
                subnet["dns_search"] = json!([domain]);
            }
            match &fixed.subnet.gateway {
                // A second default route needs a worse metric, or the interface fails to come up.
                Some(gateway) if routed_families.contains(&kind) => {
                    subnet["routes"] = json!([{"destination": everywhere, "gateway": gateway, "metric": 2000 + index}]);
                }
                Some(gateway) => {
                    subnet["gateway"] = json!(gateway);
                    routed_families.push(kind);
                }
                None => {}
            }
        }
        let mut interface =
            json!({"type": "physical", "name": format!("eth{index}"), "mac_address": nic.mac_address, "subnets": [subnet]});
        if let Some(mtu) = nic.mtu {
            interface["mtu"] = json!(mtu);
        }
        interface
    });
    json!({"version": 1, "config": interfaces.collect::<Vec<_>>()})
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::fixtures::{blueprint, identity};

    #[test]
    fn the_host_name_is_qualified_where_it_fits() {
        assert_eq!(meta_data(&identity(), &blueprint())["local-hostname"], "db.lab.test");
        let long = Identity { name: "n".repeat(253), ..identity() };
        assert_eq!(meta_data(&long, &blueprint())["local-hostname"].as_str().unwrap().len(), 63);
    }

    #[test]
    fn only_the_first_gateway_is_the_default_one() {
        let mut blueprint = blueprint();
        blueprint.nics[0].ipam = blueprint.nics[1].ipam.clone();
        let config = &network_config(&blueprint)["config"];
        assert_eq!(config[0]["subnets"][0]["gateway"], "10.0.0.1");
        assert_eq!(config[1]["subnets"][0]["gateway"], Value::Null);
        assert_eq!(config[1]["subnets"][0]["routes"][0]["metric"], 2001);
    }
}

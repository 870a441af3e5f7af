//! cloud-init's metadata and network configuration. They are written as JSON, which is also YAML
//! and leaves no doubt about what is a string.

use banlieue_api::blueprint::Blueprint;
use banlieue_api::common::{Ipam, Ipv6Mode};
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
    let mut routes = DefaultRoutes::default();
    let mut config = Vec::new();
    for (index, nic) in blueprint.nics.iter().enumerate() {
        let subnets = subnets(&nic.ipam, index, &mut routes);
        let mut interface = json!({"type": "physical", "name": format!("eth{index}"), "mac_address": nic.mac_address, "subnets": subnets});
        if let Some(mtu) = nic.mtu {
            interface["mtu"] = json!(mtu);
        }
        config.push(interface);
    }
    // Talos reads name servers only from an entry of their own.
    let (mut servers, mut domains) = (Vec::new(), Vec::new());
    for subnet in blueprint.static_addresses().map(|fixed| &fixed.subnet) {
        let new = Vec::from_iter(subnet.nameservers.iter().filter(|it| !servers.contains(it)));
        servers.extend(new);
        domains.extend(subnet.domain.as_ref().filter(|it| !domains.contains(it)));
    }
    if !servers.is_empty() {
        config.push(json!({"type": "nameserver", "address": servers, "search": domains}));
    }
    json!({"version": 1, "config": config})
}

/// The destinations of the default routes that earlier interfaces have, or may get.
#[derive(Default)]
struct DefaultRoutes {
    learned: Vec<&'static str>,
    fixed: Vec<&'static str>,
}

fn subnets(ipam: &Ipam, index: usize, routes: &mut DefaultRoutes) -> Vec<Value> {
    const ALL_IPV4: &str = "0.0.0.0/0";
    const ALL_IPV6: &str = "::/0";
    let mut subnets = Vec::new();
    let ipv6 = ipam.automatic.ipv6.map(|mode| match mode {
        Ipv6Mode::Slaac => ("ipv6_slaac", ALL_IPV6),
        Ipv6Mode::Dhcp => ("dhcp6", ALL_IPV6),
    });
    for (kind, everywhere) in
        ipam.uses_dhcp4().then_some(("dhcp4", ALL_IPV4)).into_iter().chain(ipv6)
    {
        subnets.push(json!({"type": kind}));
        routes.learned.push(everywhere);
    }
    for fixed in ipam.addresses() {
        let (kind, everywhere) =
            if fixed.is_ipv6() { ("static6", ALL_IPV6) } else { ("static", ALL_IPV4) };
        let mut subnet =
            json!({"type": kind, "address": format!("{}/{}", fixed.address, fixed.prefix)});
        if !fixed.subnet.nameservers.is_empty() {
            subnet["dns_nameservers"] = json!(fixed.subnet.nameservers);
        }
        if let Some(domain) = &fixed.subnet.domain {
            subnet["dns_search"] = json!([domain]);
        }
        // A second default route needs a metric of its own, or the interface fails to come up.
        let metric = 2000 + index + 100 * subnets.len();
        match &fixed.subnet.gateway {
            Some(gateway) if routes.fixed.contains(&everywhere) => {
                subnet["routes"] =
                    json!([{"destination": everywhere, "gateway": gateway, "metric": metric}]);
            }
            // DHCP may give no router, so this is a gateway all the same. Debian skips `routes` without net-tools.
            Some(gateway) => {
                subnet["gateway"] = json!(gateway);
                if routes.learned.contains(&everywhere) {
                    subnet["metric"] = json!(metric);
                }
                routes.fixed.push(everywhere);
            }
            None => {}
        }
        subnets.push(subnet);
    }
    if subnets.is_empty() { vec![json!({"type": "manual"})] } else { subnets }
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

    #[test]
    fn each_way_to_get_an_address_becomes_a_subnet_and_name_servers_stand_apart_too() {
        let config = |ipam: Value| {
            let mut blueprint = blueprint();
            blueprint.nics.truncate(1);
            blueprint.nics[0].ipam = serde_json::from_value(ipam).unwrap();
            network_config(&blueprint)["config"].take()
        };
        let kinds = |ipam| {
            let subnets = config(ipam)[0]["subnets"].take();
            Vec::from_iter(
                subnets.as_array().unwrap().iter().map(|it| it["type"].as_str().unwrap()),
            )
            .join(" ")
        };
        let four = json!({"address": "10.0.0.9", "prefix": 24, "nameservers": ["10.0.0.53"]});
        let six = json!({"address": "fd00::9", "prefix": 64});
        assert_eq!(kinds(json!({"ipv6": "SLAAC"})), "dhcp4 ipv6_slaac");
        assert_eq!(kinds(json!({"dhcp4": false, "ipv6": "DHCPv6"})), "dhcp6");
        assert_eq!(kinds(json!({"dhcp4": false})), "manual");
        assert_eq!(kinds(json!({"dhcp4": true, "static": six})), "dhcp4 static6");
        assert_eq!(kinds(json!({"static": four, "additionalAddresses": [six]})), "static static6");
        assert_eq!(
            config(json!({"static": four}))[1],
            json!({"type": "nameserver", "address": ["10.0.0.53"], "search": []})
        );
    }
}

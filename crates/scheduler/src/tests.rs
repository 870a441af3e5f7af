use banlieue_api::condition::Reason;
use serde_json::{Value, json};

use super::*;

/// Providers `a` and `b` in rack 1 and `c` in rack 2, each of which fits the VM.
struct World {
    objects: Value,
    ledger: Ledger,
}

impl World {
    fn new() -> Self {
        let provider = |name: &str, rack: &str| {
            json!({
                "metadata": {"name": name, "labels": {"site": name}},
                "spec": {
                    "providerClassRef": {"name": "libvirt"},
                    "connection": {"endpoint": "qemu:///system"},
                    "capabilities": {
                        "storageClasses": [{"name": "gold", "target": {"pool": "p"}}],
                        "networkClasses": [{"name": "lan", "target": {"network": "n"}}],
                    },
                },
                "status": {
                    "conditions": [condition("Ready", "True")],
                    "failureDomains": [{
                        "name": name,
                        "labels": {"name": name, "rack": rack},
                        "attributes": {"availableStorageClasses": ["gold"], "availableNetworkClasses": ["lan"]},
                    }],
                },
            })
        };
        let row = |name| json!({"providerName": name, "providerNamespace": "team", "ready": true});
        let objects = json!({
            "providers": [provider("a", "1"), provider("b", "1"), provider("c", "2")],
            "labels": {"app": "db"},
            "rules": {},
            "class": {
                "hardware": {"cpus": 1, "memoryMiB": 128, "disks": [{"name": "os", "sizeGiB": 1, "storageClass": "gold"}]},
                "network": {"interfaces": [{"name": "eth0", "networkClass": "lan", "ipam": {}}]},
            },
            "image": {
                "metadata": {"name": "debian", "generation": 2},
                "spec": {
                    "osFamily": "linux", "osDistribution": "debian", "osVersion": "12", "architecture": "amd64",
                    "sources": [{"providerClass": "libvirt", "kind": "BackingFile", "ref": "d"}],
                },
                "status": {"perProvider": [row("a"), row("b"), row("c")]},
            },
        });
        Self { objects, ledger: Ledger::default() }
    }

    fn set(&mut self, path: &str, value: Value) -> &mut Self {
        let (parent, key) = path.rsplit_once('/').unwrap();
        self.objects.pointer_mut(parent).unwrap()[key] = value;
        self
    }

    fn set_everywhere(&mut self, path: &str, value: Value) -> &mut Self {
        for index in 0..3 {
            self.set(&format!("/providers/{index}{path}"), value.clone());
        }
        self
    }

    fn with<T>(&self, name: &str, act: impl FnOnce(&Request<'_>, &Estate<'_>) -> T) -> T {
        let part = |key: &str| self.objects[key].clone();
        let providers: Vec<Provider> = serde_json::from_value(part("providers")).unwrap();
        let sites = providers.iter().map(|provider| Site {
            name: provider.metadata.name.as_deref().unwrap(),
            provider,
            backend: "libvirt",
        });
        let request = Request {
            namespace: "team",
            name,
            labels: &serde_json::from_value(part("labels")).unwrap(),
            rules: &serde_json::from_value(part("rules")).unwrap(),
            class: &serde_json::from_value(part("class")).unwrap(),
            image: &serde_json::from_value(part("image")).unwrap(),
        };
        act(&request, &Estate { sites: sites.collect(), ledger: &self.ledger })
    }

    fn place(&mut self, name: &str) -> Result<String, Problem> {
        let occupant = self.with(name, |request, estate| {
            place(request, estate).map(|place| Occupant {
                name: name.into(),
                provider: place.site.name.into(),
                domain: place.domain.name.clone(),
                labels: request.labels.clone(),
                anti_affinity: request.rules.anti_affinity.clone(),
            })
        })?;
        self.ledger.insert(name, occupant.clone());
        Ok(occupant.domain)
    }

    fn stays_in_a(&self, name: &str) -> bool {
        self.with(name, |request, estate| {
            still_fits(request, estate, estate.candidate("a", "a").unwrap()).is_ok()
        })
    }
}

fn condition(kind: &str, status: &str) -> Value {
    json!({"type": kind, "status": status, "reason": "R", "message": "no route", "lastTransitionTime": "2026-01-01T00:00:00Z"})
}

fn apart(key: &str, mode: &str) -> Value {
    json!([{"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": key, "mode": mode}])
}

#[test]
fn equal_domains_fill_evenly() {
    let mut world = World::new();
    assert_eq!(["1", "2", "3", "4"].map(|name| world.place(name).unwrap()), ["a", "b", "c", "a"]);
}

#[test]
fn each_demand_of_the_vm_can_rule_everything_out() {
    let nowhere = json!({"matchLabels": {"site": "moon"}});
    let cases = [
        (
            "/rules/providerSelector",
            nowhere.clone(),
            Reason::NoProviderMatched,
            "do not match providerSelector",
        ),
        (
            "/rules/failureDomainSelector",
            nowhere,
            Reason::NoFailureDomainMatched,
            "do not match failureDomainSelector",
        ),
        (
            "/rules/antiAffinity",
            apart("zone", "required"),
            Reason::AntiAffinityUnsatisfied,
            "lack the topology label zone",
        ),
        (
            "/class/hardware/disks/0/storageClass",
            json!("tin"),
            Reason::NoFailureDomainMatched,
            "lack storage class tin",
        ),
        (
            "/class/network/interfaces/0/networkClass",
            json!("dmz"),
            Reason::NoFailureDomainMatched,
            "lack network class dmz",
        ),
        ("/class/features", json!(["gpu"]), Reason::NoFailureDomainMatched, "lack feature gpu"),
        (
            "/class/firmware",
            json!("efi-secure"),
            Reason::FirmwareUnsupported,
            "lack feature efiSecureBoot",
        ),
        ("/class/tpmEnabled", json!(true), Reason::TpmUnsupported, "lack feature vtpm"),
        (
            "/image/status/perProvider",
            json!([]),
            Reason::ImageNotReady,
            "do not have image debian ready",
        ),
        (
            "/image/spec/sources/0/providerClass",
            json!("x"),
            Reason::ImageNotReady,
            "have no source for class libvirt in image debian",
        ),
    ];
    for (path, value, reason, cause) in cases {
        let expected = Problem::new(reason, format!("0/3 failure domains fit: 3 {cause}"));
        assert_eq!(World::new().set(path, value).place("vm"), Err(expected));
    }
}

#[test]
fn a_provider_with_trouble_is_passed_over() {
    let attributes = "/providers/0/status/failureDomains/0/attributes";
    let cases = [
        ("/providers/0/metadata/labels".into(), json!({"banlieue.io/unschedulable": "true"})),
        ("/providers/0/spec/paused".into(), json!(true)),
        ("/providers/0/status/conditions".into(), json!([condition("ProviderReachable", "False")])),
        (format!("{attributes}/availableStorageClasses"), json!([])),
        (format!("{attributes}/architectures"), json!(["arm64"])),
        (format!("{attributes}/firmware"), json!(["bios"])),
        ("/image/status/perProvider/0/observedGeneration".into(), json!(1)),
        ("/image/status/perProvider/0/zones".into(), json!([{"name": "a", "ready": false}])),
    ];
    for (path, value) in cases {
        assert_eq!(World::new().set(&path, value).place("vm").unwrap(), "b", "{path}");
    }
}

#[test]
fn causes_are_counted_and_the_providers_own_trouble_is_quoted() {
    let mut world = World::new();
    let down = json!([condition("Ready", "False"), condition("ProviderReachable", "False")]);
    world.set("/providers/0/status/conditions", down).set("/class/tpmEnabled", json!(true));
    let message =
        "0/3 failure domains fit: 1 are unreachable, 2 lack feature vtpm. Provider a: no route";
    assert_eq!(world.place("vm"), Err(Problem::new(Reason::TpmUnsupported, message)));
}

#[test]
fn required_anti_affinity_works_on_label_values_and_in_both_directions() {
    let mut world = World::new();
    world.set("/rules/antiAffinity", apart("rack", "required"));
    assert_eq!(["1", "2"].map(|name| world.place(name).unwrap()), ["a", "c"]);
    assert!(world.stays_in_a("1"));
    assert_eq!(world.place("3").unwrap_err().reason, Reason::AntiAffinityUnsatisfied);
    assert_eq!(
        world.set("/rules", json!({})).place("3").unwrap_err().reason,
        Reason::AntiAffinityUnsatisfied
    );
    world.ledger.remove("2");
    assert_eq!(world.place("3").unwrap(), "c");
}

#[test]
fn preferred_anti_affinity_steers_and_never_blocks() {
    let mut world = World::new();
    world.set("/rules/antiAffinity", apart("rack", "preferred"));
    assert_eq!(["1", "2", "3"].map(|name| world.place(name).unwrap()), ["a", "c", "b"]);
}

#[test]
fn a_vm_goes_only_where_its_namesake_is() {
    let mut world = World::new();
    world.set("/providers/2/status/unclaimedVMs", json!(["vm"]));
    assert_eq!(world.place("vm").unwrap(), "c");
    assert!(world.set("/providers/2/spec/paused", json!(true)).place("vm").is_err());
}

#[test]
fn an_outage_does_not_invalidate_a_placement_but_a_selector_does() {
    let mut world = World::new();
    world.set_everywhere("/status/conditions", json!([condition("ProviderReachable", "False")]));
    world.set("/image/status/perProvider", json!([]));
    assert!(world.stays_in_a("vm"));
    assert!(
        !world
            .set("/rules/providerSelector", json!({"matchLabels": {"site": "b"}}))
            .stays_in_a("vm")
    );
}

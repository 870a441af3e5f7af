//! What the Provider and the image say about vCenter.

use anyhow::Result;
use banlieue_lab::kubectl::{has_condition, text};
use serde_json::{Value, json};

use super::VSphere;
use crate::conformance::Hypervisor;
use crate::facts::{assert_contains, assert_mentions, reports};
use crate::rig::Rig;

const PROVIDER: &str = "provider/host";

fn class(name: &str, target: Value) -> Value {
    json!({"name": name, "target": target})
}

#[test]
fn each_cluster_is_a_failure_domain_with_what_it_reaches() -> Result<()> {
    let rig = Rig::<VSphere>::with_vcsim("domains", "-cluster 3 -dc 2 -folder 1")?;
    let vsphere = rig.hypervisor.clone();
    for step in [
        "object.mv /DC0/datastore/LocalDS_2 /DC0/datastore/DC0_POD0",
        "tags.category.create tier",
        "tags.create -c tier gold",
        "tags.attach -c tier gold /DC0/datastore/LocalDS_1",
        "host.maintenance.enter /DC0/host/DC0_C2/DC0_C2_H0 /DC0/host/DC0_C2/DC0_C2_H1",
        "vm.create -m 512 -c 2 -host /DC0/host/DC0_C0/DC0_C0_H0 busy",
    ] {
        vsphere.govc(step)?;
    }
    let rig = rig.with_provider()?;
    let zone = |cluster| json!({"datacenter": "DC0", "cluster": cluster});
    let in_zone =
        |cluster, key: &str, value| crate::rig::merged(zone(cluster), json!({key: value}));
    let mut standard = class("standard", json!({"datastoreCluster": "DC0_POD0"}));
    standard["perZone"] =
        json!([in_zone("DC0_C1", "target", json!({"tagCategory": "tier", "tag": "gold"}))]);
    let mut lan = class("lan", json!({"distributedPortGroup": "DC0_DVPG0"}));
    lan["perZoneSubnet"] = json!([in_zone("DC0_C1", "subnet", json!({"gateway": "192.0.2.254"}))]);
    let storage = [
        standard,
        class("picked", json!({"selector": "name.endsWith('_0')"})),
        class("silver", json!({"tagCategory": "tier", "tag": "silver"})),
        json!({"name": "bare"}),
    ];
    let overrides =
        [in_zone("DC0_C1", "name", json!("Rack 01")), in_zone("typo", "name", json!("x"))];
    rig.kubectl.apply(&rig.provider(json!({"failureDomainNameOverrides": overrides, "capabilities": {"storageClasses": storage, "networkClasses": [lan]}})))?;
    let message = rig.kubectl.await_condition(PROVIDER, "Ready", "CapabilitiesIncomplete")?;
    assert_mentions(&message, &["class silver", "tag silver"]);
    assert_mentions(&message, &["bare", "target"]);
    assert_mentions(&message, &["typo", "DC0"]);

    let domains = rig.kubectl.get(PROVIDER)?["status"]["failureDomains"].take();
    let describe = |domain: &Value| {
        let found = &domain["attributes"];
        json!([
            domain["name"],
            domain["labels"]["cluster"],
            domain["unavailable"],
            found["availableStorageClasses"],
            found["availableNetworkClasses"]
        ])
    };
    let described: Vec<_> = domains.as_array().unwrap().iter().map(describe).collect();
    assert_eq!(described.len(), 6);
    assert_eq!(
        [&described[0], &described[1], &described[2], &described[5]],
        [
            &json!(["host-dc0-dc0-c0", "DC0_C0", null, ["standard", "picked"], ["lan"]]),
            &json!(["host-dc0-dc0-c2", "DC0_C2", "Maintenance", null, null]),
            &json!(["host-dc1-dc1-c0", "DC1_C0", null, ["picked"], null]),
            &json!(["rack-01", "DC0_C1", null, ["standard", "picked"], ["lan"]]),
        ]
    );
    let capacity = &domains[0]["attributes"]["capacity"];
    let taken =
        capacity["memoryMiB"].as_u64().unwrap() - capacity["memoryAvailableMiB"].as_u64().unwrap();
    assert_eq!(json!([capacity["cpus"], capacity["otherCPUs"], taken]), json!([32, 2, 512]));

    for (name, domain, datastore, address, gateway) in [
        ("pod", "host-dc0-dc0-c0", "[LocalDS_2]", "192.0.2.8", ""),
        ("tag", "rack-01", "[LocalDS_1]", "192.0.2.9", "192.0.2.254"),
    ] {
        let address = json!([{"name": "lan", "static": {"address": address, "prefix": 24}}]);
        let vm = rig.create(&rig.vm(name, json!({"networkOverrides": address, "placement": {"failureDomainSelector": {"matchLabels": {"name": domain}}}})))?;
        assert_contains(text(&vsphere.property(&vm, "config.files.vmPathName")?), datastore);
        assert_eq!(vsphere.extra_config(&vm, "guestinfo.network.gateway")?, gateway);
    }
    rig.provider_process.as_ref().unwrap().signal("TERM")?;
    vsphere.front.await_count("DELETE /rest/com/vmware/cis/session", 1)?;
    assert_eq!(vsphere.front.count("POST /rest/com/vmware/cis/session"), 1);
    Ok(())
}

#[test]
fn awkward_and_repeated_names_work_or_are_named_as_ambiguous() -> Result<()> {
    let rig = Rig::<VSphere>::with_vcsim("names", "-nsx 1")?;
    let vsphere = rig.hypervisor.clone();
    // vcsim does not escape names, so they are given as vCenter would show them.
    for step in [
        "dvs.portgroup.add -dvs DVS0 10.0.0.0%2f24",
        "dvs.portgroup.add -dvs DVS0 50%25",
        "folder.create /DC0/network/more /DC0/vm/old",
        "dvs.create -folder /DC0/network/more DVS1",
        "dvs.add -dvs DVS1 -pnic vmnic1 DC0_C0_H0 DC0_C0_H1",
        "dvs.portgroup.add -dvs DVS1 twin",
        "dvs.portgroup.add -dvs DVS0 twin",
    ] {
        vsphere.govc(step)?;
    }
    vsphere.scope.govc.make_template("tiny", "-folder /DC0/vm/old -force")?;
    let rig = rig.with_provider()?;
    let image = format!("vmi/{}", rig.name);
    assert_mentions(
        rig.kubectl.await_condition(&image, "Ready", "TemplateNotFound")?,
        &["DC0/old/tiny", "DC0/tiny"],
    );

    let networks = [
        class("cidr", json!({"portGroup": "10.0.0.0/24"})),
        class("percent", json!({"distributedPortGroup": "50%"})),
        class("second", json!({"distributedPortGroup": "twin", "switch": "DVS1"})),
        class("either", json!({"portGroup": "twin"})),
    ];
    let interfaces = ["cidr", "percent", "second"]
        .map(|name| json!({"name": name, "networkClass": name, "ipam": {}}));
    rig.kubectl.apply(&json!([
        rig.provider(json!({"capabilities": {"networkClasses": networks}})),
        rig.class(json!({"network": {"interfaces": interfaces}})),
        rig.image(
            json!({"sources": [{"providerClass": rig.name, "kind": "Template", "ref": "old/tiny"}]})
        ),
    ]))?;
    rig.kubectl.await_that(PROVIDER, |provider| {
        has_condition(provider, "Ready", "CapabilitiesIncomplete")
            && reports(provider, &["either", "twin", "distributedPortGroup"])
    })?;
    let vm = rig.create(&rig.vm("db", json!({})))?;
    let devices = vsphere.property(&vm, "config.hardware.device")?.to_string();
    for path in ["10.0.0.0%2f24", "50%25", "more/twin"] {
        assert_contains(
            &devices,
            &format!(
                r#""PortgroupKey":"{}""#,
                vsphere.govc(&format!("object.collect -s /DC0/network/{path} key"))?
            ),
        );
    }
    rig.kubectl.await_condition("vm/db", "Synced", "True")?;
    rig.kubectl.delete("vm/db")?;
    assert_eq!(vsphere.vms()?, []);
    Ok(())
}

#[test]
fn import_names_a_disk_that_adoption_leaves_alone() -> Result<()> {
    let rig = Rig::<VSphere>::new("import-shared")?;
    let vsphere = &rig.hypervisor;
    let vm = vsphere.scope.make("clustered", "-disk 1G -m 128")?;
    vsphere
        .govc_on(&vm, "vm.disk.create -vm @ -name quorum -size 1M -sharing sharingMultiWriter")?;
    let outcome = rig.banlieue("import host --name clustered -o json", 0)?;
    assert_contains(&outcome.stderr, "quorum.vmdk");
    let disks = outcome.json()?["items"][0]["spec"]["hardware"]["disks"].take();
    assert_eq!(disks.as_array().map(Vec::len), Some(1));
    Ok(())
}

#[test]
fn a_lone_host_is_used_once_it_is_named() -> Result<()> {
    let rig = Rig::<VSphere>::with_vcsim("lone-host", "-standalone-host 1")?.with_provider()?;
    rig.offer_in_all_clusters(json!({}))?;
    assert_eq!(rig.kubectl.get(PROVIDER)?["status"]["failureDomains"][1], Value::Null);
    let named = json!([{"datacenter": "DC0", "cluster": "DC0_H0", "name": "edge"}]);
    rig.offer_in_all_clusters(json!({"failureDomainNameOverrides": named}))?;
    let placement = json!({"failureDomainSelector": {"matchLabels": {"name": "edge"}}});
    let vm = rig.create(&rig.vm("db", json!({"placement": placement})))?;
    let pool = text(&rig.hypervisor.property(&vm, "resourcePool")?["Value"]);
    assert_contains(rig.hypervisor.govc(&format!("ls -L ResourcePool:{pool}"))?, "DC0_H0");
    rig.delete_last("db")
}

#[test]
fn storage_drs_picks_the_datastore_within_its_cluster() -> Result<()> {
    let rig = Rig::<VSphere>::with_vcsim("storage-drs", "")?;
    let vsphere = rig.hypervisor.clone();
    let members = ["LocalDS_1", "LocalDS_2"];
    for name in members {
        vsphere.govc(&format!("object.mv /DC0/datastore/{name} /DC0/datastore/DC0_POD0"))?;
    }
    let rig = rig.with_provider()?;
    let storage = [class("standard", json!({"datastoreCluster": "DC0_POD0"}))];
    rig.kubectl.apply(&rig.provider(json!({"capabilities": {"storageClasses": storage}})))?;
    rig.kubectl.await_condition(PROVIDER, "Ready", "True")?;
    for name in members {
        let id = vsphere.govc(&format!("ls -i /DC0/datastore/DC0_POD0/{name}"))?;
        vsphere.front.recommend(id.trim().trim_start_matches("Datastore:"));
        let vm = rig.create(&rig.stopped_vm("db"))?;
        assert_contains(text(&vsphere.property(&vm, "config.files.vmPathName")?), name);
        rig.delete_last("db")?;
    }
    Ok(())
}

//! The chart's admission policies and the roles for people.

use anyhow::Result;
use banlieue_lab::process::poll;
use serde_json::{Value, json};

use crate::environment::shared_installation;
use crate::facts::{assert_contains, assert_mentions};
use crate::libvirt::Libvirt;
use crate::rig::{Rig, merged, object};

pub fn machine_spec(kind: &str, secret: &str) -> Value {
    let common = json!({
        "providerRef": {"name": "none"}, "memoryMiB": 128, "firmware": "bios", "network": [],
        "disks": [{"name": "os", "sizeGiB": 1}], "userDataSecretRef": {"name": secret},
    });
    let own = match kind {
        "Proxmox" => json!({
            "node": "n", "templateVmid": 9000, "storage": "s", "cores": 1, "osDiskSizeGiB": 1, "nics": [], "network": null, "disks": null,
        }),
        "Libvirt" => {
            json!({"domainName": "d", "vcpus": 1, "pool": "p", "bootSource": {"kind": "backingVolume", "volume": "v"}})
        }
        _ => {
            json!({"datacenter": "d", "cluster": "c", "datastore": "s", "template": "t", "numCpus": 1})
        }
    };
    merged(common, own)
}

#[test]
fn naming_a_secret_or_config_map_takes_the_right_to_read_it() -> Result<()> {
    let rig = Rig::<Libvirt>::bare("naming")?;
    let rules = json!([
        {"apiGroups": ["banlieue.io", "infrastructure.banlieue.io"], "resources": ["*"], "verbs": ["*"]},
        {"apiGroups": [""], "resources": ["secrets", "configmaps"], "resourceNames": ["mine"], "verbs": ["get"]},
    ]);
    rig.kubectl.apply(&json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": {"name": "writer"}, "rules": rules}))?;
    rig.kubectl.run("create rolebinding writer --role=writer --user=writer")?;

    let naming = |name: &str| {
        let named = json!({"name": name});
        let mut objects = vec![rig.provider(json!({"connection": {"credentialsRef": named}}))];
        let mut keys = vec![json!({"secretRef": {"name": "mine"}}); 15];
        keys.push(json!({"secretRef": named}));
        objects.push(
            rig.vm("db", json!({"sshKeys": keys, "userData": {"secretRef": {"name": "mine"}}})),
        );
        for source in [json!({"secretRef": named}), json!({"configMapRef": named})] {
            let vm = rig.vm("db", json!({"userData": source}));
            let pool = json!({"template": {"spec": vm["spec"]}, "warmReplicas": 0, "maxReplicas": 0, "readiness": "GuestReady"});
            let provider = rig.provider(
                json!({"connection": {"credentialsRef": {"name": "mine"}, "caBundle": source}}),
            );
            objects.push(object("VirtualMachineSet", "db", json!({"template": pool["template"]})));
            objects.extend([vm, object("VirtualMachinePool", "db", pool), provider]);
        }
        let s3 = |login| json!({"endpoint": "https://s3.test", "bucket": "b", "credentialsRef": {"name": login}});
        for spec in [json!({"s3": s3(name)}), json!({"s3": s3("mine"), "encryptionKeyRef": named})]
        {
            objects.push(object("VMBackupLocation", "default", spec));
        }
        for backend in ["Libvirt", "Proxmox", "VSphere"] {
            let spec = machine_spec(backend, name);
            objects.push(object(
                &format!("{backend}MachineTemplate"),
                "db",
                json!({"template": {"spec": spec}}),
            ));
            objects.push(object(&format!("{backend}Machine"), "db", spec));
        }
        objects
    };
    let create = |object: &Value| rig.kubectl.send("create --dry-run=server --as=writer", object);
    for (allowed, refused) in naming("mine").iter().zip(naming("theirs")) {
        create(allowed)?;
        assert_mentions(
            create(&refused).unwrap_err().to_string(),
            &["named-data.banlieue.io", "theirs"],
        );
    }

    let hooks = |image| json!({"hooks": {"preDelete": {"image": image}}});
    let in_set = rig.set(json!({"template": {"spec": hooks("a")}}));
    for object in [rig.vm("hooked", hooks("a")), in_set] {
        assert_mentions(create(&object).unwrap_err().to_string(), &["hooks.banlieue.io", "Jobs"]);
    }
    rig.kubectl.apply(&rig.vm("hooked", hooks("a")))?;
    let edit = |spec| rig.kubectl.send("apply --as=writer", &rig.vm("hooked", spec));
    edit(merged(hooks("a"), json!({"paused": true})))?;
    assert_contains(edit(hooks("b")).unwrap_err().to_string(), "hooks.banlieue.io");
    edit(json!({}))?;

    let clone = rig.clone_of("copy", "virtualMachineRef", "db");
    assert_mentions(create(&clone).unwrap_err().to_string(), &["named-data.banlieue.io", "clone"]);

    let mine = json!({"endpoint": "https://bmc.test", "credentialsRef": {"name": "mine"}});
    let mut fencing = naming("mine").remove(0);
    fencing["spec"]["fencing"] = json!([{"failureDomain": "host", "redfish": mine}]);
    assert_mentions(create(&fencing).unwrap_err().to_string(), &["named-data.banlieue.io", "BMCs"]);

    let source =
        json!({"sizeGiB": 1, "storageClass": "s", "source": {"backupRef": {"name": "nightly"}}});
    assert_contains(
        create(&object("VMVolume", "copy", source)).unwrap_err().to_string(),
        "named-data.banlieue.io",
    );
    let export = json!({"virtualMachineRef": {"name": "db"}, "purpose": "Export", "user": "writer", "tokenHash": "0".repeat(64)});
    assert_contains(
        create(&object("VirtualMachineSession", "db", export)).unwrap_err().to_string(),
        "Secrets",
    );

    // A new endpoint would be handed the credentials just the same.
    rig.kubectl.apply(&naming("theirs")[0])?;
    rig.kubectl.run("label provider/host a=b --as=writer")?;
    let redirect =
        json!({"spec": {"connection": {"endpoint": "qemu+tls://elsewhere.test/system"}}});
    assert_mentions(
        rig.kubectl.patch("provider/host --as=writer", &redirect).unwrap_err().to_string(),
        &["named-data.banlieue.io", "theirs"],
    );
    Ok(())
}

#[test]
fn edit_covers_vms_and_never_providers_machines_or_placements() -> Result<()> {
    let rig = Rig::<Libvirt>::bare("editors")?;
    for role in ["edit", "view"] {
        rig.kubectl
            .run(&format!("create rolebinding {role} --clusterrole={role} --user={role}"))?;
    }
    let can = |words: &str| rig.kubectl.run(&format!("auth can-i {words}"));
    poll(|| can("create virtualmachines --as=edit"))?;
    let asked = [
        "create vmpool --as=edit",
        "patch vmset --subresource=scale --as=edit",
        "list vm --as=view",
        "create vm --as=view",
        "get providers --as=edit",
        "create lvm --as=edit",
        "create lvmt --as=edit",
    ];
    assert_eq!(
        asked.map(|words| can(words).is_ok()),
        [true, true, true, false, false, false, false]
    );

    rig.kubectl.send("create --as=edit", &rig.stopped_vm("db"))?;
    let forged = rig.kubectl.run("annotate vm/db banlieue.io/placement={} --as=edit").unwrap_err();
    assert_mentions(forged.to_string(), &["pins.banlieue.io"]);
    rig.kubectl.send("create --as=edit", &crate::conformance::volumes::volume("data", 1))?;
    let forged =
        rig.kubectl.run("annotate vmvolume/data banlieue.io/record={} --as=edit").unwrap_err();
    assert_mentions(forged.to_string(), &["records.banlieue.io"]);
    rig.kubectl.delete("vm/db vmvolume/data --as=edit")
}

#[test]
fn only_the_roles_write_records_on_vms_claims_and_machines() -> Result<()> {
    let rig = Rig::<Libvirt>::bare("records")?;
    rig.kubectl.run("create rolebinding edit --clusterrole=banlieue-edit --user=edit")?;
    rig.kubectl.run("create rolebinding core --clusterrole=banlieue-cluster-api --user=core")?;
    let create = |user: &str, objects: &Value| {
        rig.kubectl.send(&format!("create --dry-run=server --as={user}"), objects)
    };
    let with = |base: &Value, part: &str, name: &str| {
        merged(base.clone(), json!({"metadata": {part: {format!("banlieue.io/{name}"): "x"}}}))
    };
    let vm = rig.stopped_vm("db");
    let claim = object("VirtualMachineClaim", "job", json!({"poolRef": {"name": "ci"}}));
    let spec = merged(machine_spec("Libvirt", ""), json!({"userDataSecretRef": null}));
    let machine = object("LibvirtMachine", "node", spec);
    let requests = ["restart", "migrate", "migrate-to", "machine-id"];
    poll(|| create("edit", &json!(requests.map(|name| with(&vm, "annotations", name)))))?;
    poll(|| create("core", &with(&machine, "annotations", "restart")))?;

    let on_vm = "placement pinned-class move intent provider-id addresses refusals destroy claim-id bound-at member-of pool-user-data set set-template";
    for (user, base, part, names) in [
        ("edit", &vm, "annotations", on_vm),
        ("edit", &vm, "labels", "claim pool-template"),
        ("edit", &claim, "annotations", "claim-id member bound-at"),
        ("core", &machine, "annotations", "placement intent destroy handover"),
    ] {
        let forged: Vec<_> = names.split(' ').map(|name| with(base, part, name)).collect();
        let refusals = create(user, &json!(forged)).unwrap_err().to_string();
        assert_eq!(
            refusals.matches("ValidatingAdmissionPolicy 'pins.banlieue.io'").count(),
            forged.len(),
            "{refusals}"
        );
    }

    // A record that is there keeps nobody from editing the rest, or from replacing the object.
    rig.kubectl.apply(&with(&vm, "annotations", "refusals"))?;
    rig.kubectl.run("label vm/db team=a --as=edit")?;
    assert!(
        rig.kubectl.run("annotate vm/db banlieue.io/refusals=y --overwrite --as=edit").is_err()
    );
    rig.kubectl.run("annotate vm/db banlieue.io/refusals- --as=edit")?;
    rig.kubectl.delete("vm/db")
}

#[test]
fn a_class_cannot_grant_what_would_break_the_isolation() -> Result<()> {
    let kubectl = &shared_installation()?.cluster.kubectl;
    let create = |group, resource, verb| {
        let rules = json!([{"apiGroups": [group], "resources": [resource], "verbs": [verb]}]);
        let spec = json!({"backend": "libvirt", "image": {"repository": "a", "tag": "b"}, "additionalRules": rules});
        kubectl.send("create --dry-run=server", &object("ProviderClass", "granting", spec))
    };
    create("", "configmaps", "get")?;
    let cases = [
        ("*", "pods", "get", "wildcard"),
        ("", "*", "get", "wildcard"),
        ("", "pods", "*", "wildcard"),
        ("", "secrets", "list", "secrets"),
        ("rbac.authorization.k8s.io", "roles", "escalate", "escalate"),
        ("rbac.authorization.k8s.io", "roles", "bind", "bind"),
        ("", "users", "impersonate", "impersonate"),
    ];
    for (group, resource, verb, expected) in cases {
        assert_contains(create(group, resource, verb).unwrap_err().to_string(), expected);
    }
    Ok(())
}

#[test]
fn adopting_takes_the_verb_adopt_on_that_provider() -> Result<()> {
    let rig = Rig::<Libvirt>::bare("adopting")?;
    let rules = json!([
        {"apiGroups": ["banlieue.io", "infrastructure.banlieue.io"], "resources": ["*"], "verbs": ["create"]},
        {"apiGroups": ["banlieue.io"], "resources": ["providers"], "resourceNames": ["mine"], "verbs": ["adopt"]},
    ]);
    rig.kubectl.apply(&json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": {"name": "writer"}, "rules": rules}))?;
    rig.kubectl.run("create rolebinding writer --role=writer --user=writer")?;
    let adopting = |provider: &str| {
        let machine =
            json!({"providerRef": {"name": provider}, "adoptID": "db", "userDataSecretRef": null});
        [
            rig.vm("db", json!({"adopt": {"providerName": provider, "id": "db"}})),
            object(
                "LibvirtMachineTemplate",
                "db",
                json!({"template": {"spec": merged(machine_spec("Libvirt", ""), machine.clone())}}),
            ),
            object("LibvirtMachine", "db", merged(machine_spec("Libvirt", ""), machine)),
        ]
    };
    let create = |object: &Value| rig.kubectl.send("create --dry-run=server --as=writer", object);
    for (allowed, refused) in adopting("mine").iter().zip(adopting("theirs")) {
        create(allowed)?;
        assert_mentions(
            create(&refused).unwrap_err().to_string(),
            &["adoption.banlieue.io", "theirs"],
        );
    }
    rig.kubectl.apply(&rig.vm("db", json!({})))?;
    assert_contains(
        rig.kubectl.apply(&adopting("mine")[0]).unwrap_err().to_string(),
        "spec.adopt: Invalid value",
    );
    rig.kubectl.delete("vm/db")
}

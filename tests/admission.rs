//! What the API server refuses on the strength of the CRDs, and `banlieue validate` with it.

use std::process::Command;

use anyhow::Result;
use banlieue_api::identity::Identity;
use serde_json::{Value, json};

use crate::cli::{BINARY, Outcome};
use crate::conformance::volumes::volume;
use crate::environment::shared_installation;
use crate::facts::{assert_contains, assert_mentions};
use crate::policies::machine_spec;
use crate::rig::{class_spec, merged, object};

fn sound(kind: &str) -> Value {
    let spec = match kind {
        "VMClass" => merged(class_spec(), json!({"firmware": null})),
        "VMImage" => json!({
            "osFamily": "linux", "osDistribution": "d", "osVersion": "1", "architecture": "amd64",
            "sources": [{"providerClass": "none", "kind": "BackingFile", "ref": "f"}],
        }),
        "Provider" => {
            json!({"providerClassRef": {"name": "none"}, "connection": {"endpoint": "qemu+ssh://ops@[fd00::1]:22/system"}})
        }
        "VirtualMachinePool" => {
            json!({"template": {"spec": sound("VirtualMachine")["spec"]}, "warmReplicas": 0, "maxReplicas": 0, "readiness": "GuestReady"})
        }
        "VirtualMachineSet" => json!({"template": {"spec": sound("VirtualMachine")["spec"]}}),
        "LibvirtMachineTemplate" => json!({"template": {"spec": machine_spec("Libvirt", "none")}}),
        _ => json!({"classRef": {"name": "none"}, "imageRef": {"name": "none"}}),
    };
    object(kind, "admission", spec)
}

#[test]
fn what_is_wrong_in_itself_is_refused_by_name() -> Result<()> {
    let kubectl = &shared_installation()?.cluster.kubectl;
    let disk = json!({"name": "os", "sizeGiB": 1, "storageClass": "s"});
    let nic = json!({"name": "lan", "networkClass": "n", "ipam": {}});
    let address = |fields| json!({"networkOverrides": [{"name": "lan", "static": merged(json!({"address": "10.0.0.2", "prefix": 24}), fields)}]});
    let source = |fields| json!({"sources": [merged(json!({"providerClass": "none", "kind": "Url", "ref": ""}), fields)]});
    let endpoint = |url| json!({"connection": {"endpoint": url}});
    let cases = [
        (
            "VMClass",
            json!({"hardware": {"cpus": 0}}),
            "spec.hardware.cpus",
            "greater than or equal to 1",
        ),
        ("VMClass", json!({"hardware": {"disks": [disk, disk]}}), "spec.hardware.disks", "name"),
        (
            "VMClass",
            json!({"hardware": {"disks": [merged(disk.clone(), json!({"name": "../x"}))]}}),
            "disks[0].name",
            "letters",
        ),
        (
            "VMClass",
            json!({"network": {"interfaces": [nic, nic]}}),
            "spec.network.interfaces",
            "name",
        ),
        (
            "VirtualMachine",
            json!({"userData": {"secretRef": {"name": "a"}, "configMapRef": {"name": "b"}}}),
            "spec.userData",
            "secretRef",
        ),
        ("VirtualMachine", address(json!({"address": "10.0.0.300"})), "static.address", "IP"),
        ("VirtualMachine", address(json!({"address": "10.0.0.2/24"})), "static.address", "prefix"),
        ("VirtualMachine", address(json!({"prefix": 33})), "static", "32"),
        ("VirtualMachine", address(json!({"gateway": "fd00::1"})), "static", "IPv4"),
        ("VirtualMachine", address(json!({"nameservers": ["dns"]})), "nameservers[0]", "IP"),
        ("VirtualMachine", address(json!({"domain": "a\nb: c"})), "static.domain", "DNS"),
        (
            "VMImage",
            source(json!({"importFrom": "https://a.test/i", "checksum": "sha256:ab"})),
            "sources[0].checksum",
            "64",
        ),
        ("VMImage", source(json!({})), "sources[0]", "importFrom"),
        ("Provider", endpoint("kvm.example.test"), "spec.connection.endpoint", "URL"),
        (
            "Provider",
            endpoint("qemu+ssh://ops:word@kvm/system"),
            "spec.connection.endpoint",
            "password",
        ),
        (
            "Provider",
            json!({"connection": {"caBundle": {}}}),
            "spec.connection.caBundle",
            "secretRef",
        ),
        (
            "VirtualMachinePool",
            json!({"template": {"annotations": {"banlieue.io/placement": "{}"}}}),
            "spec.template.annotations",
            "banlieue.io/",
        ),
        (
            "VirtualMachinePool",
            json!({"template": {"labels": {"banlieue.io/claim": "job"}}}),
            "spec.template.labels",
            "banlieue.io/",
        ),
        (
            "VirtualMachinePool",
            json!({"template": {"annotations": {"cluster.x-k8s.io/paused": ""}}}),
            "spec.template.annotations",
            "cluster.x-k8s.io/paused",
        ),
        (
            "VirtualMachineSet",
            json!({"template": {"spec": address(json!({}))}}),
            "template",
            "addressing",
        ),
        (
            "VirtualMachineSet",
            json!({"template": {"spec": {"volumes": [{"name": "data"}]}}}),
            "volume",
            "volumeTemplates",
        ),
        (
            "VirtualMachinePool",
            json!({"maxReplicas": 1001}),
            "spec.maxReplicas",
            "less than or equal to 1000",
        ),
        (
            "LibvirtMachineTemplate",
            json!({"template": {"metadata": {"annotations": {"banlieue.io/intent": "x"}}}}),
            "spec.template.metadata.annotations",
            "banlieue.io/",
        ),
        (
            "LibvirtMachineTemplate",
            json!({"template": {"spec": {"providerID": "x"}}}),
            "spec.template.spec",
            "providerID",
        ),
    ];
    for (kind, patch, field, cause) in cases {
        let wrong = merged(sound(kind), json!({"spec": patch}));
        let offline = Outcome::of(Command::new(BINARY).args(["validate", "-f-"]), &wrong)?;
        assert_contains(offline.exits(1)?.stdout, field);
        let error = kubectl.send("create --dry-run=server", &wrong).unwrap_err().to_string();
        assert_contains(&error, field);
        assert_mentions(&error, &[cause]);
    }
    Ok(())
}

#[test]
fn defaults_are_filled_in_and_the_image_cannot_change() -> Result<()> {
    let kubectl = &shared_installation()?.cluster.kubectl;
    let objects = json!(["VMClass", "VMImage", "Provider", "VirtualMachine"].map(sound));
    Outcome::of(Command::new(BINARY).args(["validate", "-f-"]), &objects)?.exits(0)?;
    kubectl.apply(&objects)?;
    let default = |what: &str, field: &str| {
        kubectl.get(&format!("{what}/admission")).map(|mut object| object["spec"][field].take())
    };
    assert_eq!(
        [default("vm", "desiredPowerState")?, default("vm", "migrationPolicy")?],
        ["PoweredOn", "automatic"]
    );
    assert_eq!([default("vmc", "firmware")?, default("vmi", "guestAgent")?], ["efi", "cloud-init"]);

    let error = kubectl
        .patch("vm/admission", &json!({"spec": {"imageRef": {"name": "other"}}}))
        .unwrap_err();
    assert_contains(error.to_string(), "spec.imageRef");
    kubectl.send("delete", &objects).map(drop)
}

#[test]
fn a_volume_may_be_lowered_as_far_as_its_real_size() -> Result<()> {
    let kubectl = &shared_installation()?.cluster.kubectl;
    let resize = |gib: u32| {
        kubectl.patch("vmvolume/admission --dry-run=server", &json!({"spec": {"sizeGiB": gib}}))
    };
    kubectl.apply(&volume("admission", 1000))?;
    kubectl.await_that("vmvolume/admission", |volume| volume["status"]["conditions"].is_array())?;
    resize(1)?;
    // This stands for a provider, which has made the disk and could not grow it.
    let id = Identity::issue("default", "admission").id;
    kubectl.patch(
        "vmvolume/admission --subresource=status",
        &json!({"status": {"id": id, "sizeGiB": 2}}),
    )?;
    resize(2)?;
    assert_mentions(resize(1).unwrap_err().to_string(), &["status.sizeGiB"]);
    kubectl.delete("vmvolume/admission")
}

//! Builds. The tests play Kairos, and run each import Job's command with that Job's own rights.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result};
use banlieue_lab::kubectl::{Kubectl, text};
use banlieue_lab::process::{run, shell};
use serde_json::{Value, json};

use crate::conformance::Hypervisor;
use crate::conformance::images::{Importer, checksum, make_disk, make_iso};
use crate::environment::new_installation;
use crate::facts::{assert_contains, assert_mentions};
use crate::libvirt::Libvirt;
use crate::proxmox::{LocalStorage, Proxmox};
use crate::rig::{Rig, secret};
use crate::vsphere::VSphere;

const BUILDS: &str = "banlieue-imagebuild";
const OCI_IMAGE: &str = "registry.example/os:1";

fn install_kairos(kubectl: &Kubectl) -> Result<()> {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    kubectl.apply(&json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": "osartifacts.build.kairos.io"},
        "spec": {
            "group": "build.kairos.io", "scope": "Namespaced", "names": {"kind": "OSArtifact", "plural": "osartifacts"},
            "versions": [{"name": "v1alpha2", "served": true, "storage": true, "subresources": {"status": {}}, "schema": schema}],
        },
    }))
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, cause: &str) {
    assert_contains(outcome.err().map(|error| error.to_string()).unwrap_or_default(), cause);
}

impl<H: Importer> Rig<H> {
    fn builds(&self) -> Kubectl {
        self.kubectl.within(BUILDS)
    }

    fn artifact(&self) -> String {
        format!("osartifact/{}-build", self.name)
    }

    fn await_build(&self, reason: &str) -> Result<Value> {
        let mut image = self.kubectl.await_that(&self.image_name(), |image| {
            let build = &image["status"]["buildArtifact"];
            build["observedGeneration"] == image["metadata"]["generation"]
                && build["reason"] == reason
        })?;
        Ok(image["status"]["buildArtifact"].take())
    }

    fn await_artifact(&self, holds: impl FnMut(&Value) -> bool) -> Result<Value> {
        self.await_build("Pending")?;
        self.builds().await_that(&self.artifact(), holds)
    }

    fn set_phase(&self, phase: &str) -> Result<()> {
        self.builds().patch(
            &format!("{} --subresource=status", self.artifact()),
            &json!({"status": {"phase": phase}}),
        )
    }

    fn await_job(&self) -> Result<Value> {
        let image = self.kubectl.await_that(&self.image_name(), |image| {
            image["status"]["buildArtifact"]["imports"][0]["phase"] == "Running"
        })?;
        self.builds().get(
            &text(&image["status"]["buildArtifact"]["imports"][0]["job"]).replace(BUILDS, "job"),
        )
    }

    fn run_job(&self, job: &Value, result: &Path) -> Result<String> {
        let pod = &job["spec"]["template"]["spec"];
        let kubeconfig =
            self.installation.kubeconfig_of(BUILDS, &text(&pod["serviceAccountName"]))?;
        let mounted = format!("/artifacts/{}", text(&self.await_build("Reconciled")?["file"]));
        let arguments = pod["containers"][0]["args"].as_array().context("no arguments")?;
        let arguments = arguments
            .iter()
            .map(|word| text(word).replace(&mounted, &result.display().to_string()));
        run(Command::new(env!("CARGO_BIN_EXE_banlieue"))
            .env("KUBECONFIG", kubeconfig)
            .args(arguments))
    }

    /// The Job and its rights go once the Provider has seen the result.
    fn carry(&self, result: &Path) -> Result<()> {
        let job = self.await_job()?;
        self.run_job(&job, result)?;
        self.await_image("True")?;
        let name = text(&job["metadata"]["name"]);
        self.builds().await_gone(&format!("serviceaccount/{name}"))?;
        assert!(
            !self.kubectl.exists(&format!("role/{name} rolebinding/{name}"))?
                && !self.builds().exists(&format!("job/{name}"))?
        );
        self.create(&self.stopped_vm("db"))?;
        self.kubectl.delete("vm/db")
    }
}

#[test]
fn a_build_follows_its_inputs_and_a_job_carries_it_to_each_backend() -> Result<()> {
    let installation = Arc::new(new_installation()?);
    let _builder = installation.role(
        "imagebuilder",
        "--build-node-selector=pool=build --build-toleration=build:NoSchedule",
    )?;
    on_libvirt(
        &Rig::on(installation.clone(), Libvirt::prepare("libvirt-built")?, "libvirt-built")?
            .with_provider()?,
    )?;
    on_proxmox(
        &Rig::on(installation.clone(), Proxmox::prepare("pve-built")?, "pve-built")?
            .with_provider()?,
    )?;
    on_vsphere(
        &Rig::on(installation, VSphere::prepare("vsphere-built")?, "vsphere-built")?
            .with_provider()?,
    )
}

fn on_libvirt(rig: &Rig<Libvirt>) -> Result<()> {
    let builds = rig.builds();
    let disk = make_disk(&rig.scratch()?)?;
    let layers = json!({"cloudConfigs": [{"secretRef": {"name": "base"}}, {"secretRef": {"name": "site", "key": "more"}}]});
    assert_refused(
        rig.import("https://files.example/a.img", json!({}), layers.clone()),
        "cloudConfigs",
    );
    rig.import(OCI_IMAGE, json!({"checksum": checksum(256, &disk)?}), layers)?;
    rig.await_build("KairosNotInstalled")?;
    assert_mentions(rig.await_image("BuildFailed")?, &["Kairos"]);

    install_kairos(&builds)?;
    assert_mentions(text(&rig.await_build("SecretMissing")?["message"]), &["Secret", "base"]);
    let site = |text: &str| builds.apply(&secret("site", json!({"more": text})));
    site("users: none")?;
    builds.apply(&secret(
        "base",
        json!({"cloud-config.yaml": "users: [a]\ninstall: {auto: true}"}),
    ))?;
    assert_mentions(
        text(&rig.await_build("CloudConfigInvalid")?["message"]),
        &["more", "site", ".users"],
    );
    site("users: [b]")?;
    let first = rig.await_artifact(|_| true)?;
    let merged = format!("{}-cloud-config-merged", rig.name);
    let expected = json!({
        "image": {"ref": OCI_IMAGE},
        "artifacts": {"arch": "amd64", "cloudImage": true, "cloudConfigRef": {"name": merged, "key": "cloud-config.yaml"}},
        "nodeSelector": {"pool": "build"}, "tolerations": [{"key": "build", "operator": "Exists", "effect": "NoSchedule"}],
    });
    assert_eq!(first["spec"], expected);
    let encoded = text(&builds.get(&format!("secret/{merged}"))?["data"]["cloud-config.yaml"]);
    assert_eq!(
        shell(&format!("echo {encoded} | base64 -d"))?.trim(),
        "#cloud-config\nusers:\n  - a\n  - b\ninstall:\n  auto: true"
    );

    let volume = format!("{}-build-artifacts", rig.name);
    let size =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    builds.apply(&json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": volume}, "spec": size}))?;
    for (phase, reason) in
        [("Exporting", "Building"), ("Error", "BuildFailed"), ("Ready", "Reconciled")]
    {
        rig.set_phase(phase)?;
        rig.await_build(reason)?;
    }
    let job = rig.await_job()?;
    assert_eq!(
        job["spec"]["template"]["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"],
        volume
    );
    std::fs::write(disk.with_extension("other"), [std::fs::read(&disk)?, vec![1]].concat())?;
    assert_refused(rig.run_job(&job, &disk.with_extension("other")), "checksum");
    assert_eq!(rig.hypervisor.imported()?, [""; 0]);
    let name = format!("job/{}", text(&job["metadata"]["name"]));
    builds.patch(&name, &json!({"spec": {"activeDeadlineSeconds": 1}}))?;
    assert_mentions(rig.await_image("ImportFailed")?, &["Job", &text(&job["metadata"]["name"])]);
    builds.delete(&name)?;
    rig.carry(&disk)?;
    let old = rig.hypervisor.imported()?;

    site("users: [c]")?;
    builds.await_gone(&rig.artifact())?;
    rig.await_report(&rig.image_name(), &[&volume])?;
    assert!(!builds.exists(&rig.artifact())?);
    builds.delete(&format!("pvc/{volume}"))?;
    rig.await_artifact(|artifact| artifact["metadata"]["uid"] != first["metadata"]["uid"])?;
    rig.set_phase("Ready")?;
    rig.carry(&disk)?;
    assert!(rig.await_imported(2)?.iter().all(|new| !old.contains(new)));
    rig.delete_image()
}

fn on_proxmox(rig: &Rig<Proxmox<LocalStorage>>) -> Result<()> {
    rig.kubectl.apply(&secret("unrelated", json!({})))?;
    rig.import(&format!("oci://{OCI_IMAGE}"), json!({}), json!({}))?;
    assert_eq!(rig.await_artifact(|_| true)?["spec"]["image"]["ref"], OCI_IMAGE);
    rig.set_phase("Ready")?;
    let account = format!(
        "--as=system:serviceaccount:{BUILDS}:{}",
        text(&rig.await_job()?["metadata"]["name"])
    );
    let may = |what: &str| rig.kubectl.run(&format!("get {what} {account}")).is_ok();
    assert_eq!(
        ["secret/login", "secret/unrelated", "secrets", "providers"].map(may),
        [true, false, false, false]
    );
    rig.carry(&make_disk(&rig.scratch()?)?)?;
    assert_eq!(rig.hypervisor.imported()?.len(), 3);
    rig.delete_image()
}

fn on_vsphere(rig: &Rig<VSphere>) -> Result<()> {
    let builds = rig.builds();
    let folder = rig.scratch()?;
    builds.apply(&json!([
        secret("menu", json!({"grub": "menu"})),
        secret("keys", json!({"PK.auth": "1"}))
    ]))?;
    rig.import(OCI_IMAGE, json!({}), json!({
        "template": {"installMode": "deferred", "disk": {"size": 1}},
        "cloudConfigs": [{"secretRef": {"name": "base"}}],
        "isoOverlay": {"secretRef": {"name": "menu"}, "files": [{"key": "grub", "path": "/boot/my grub/grub.cfg"}]},
        "trustedBoot": {"secretRef": {"name": "keys"}},
    }))?;
    assert_contains(text(&rig.await_build("TrustedBootKeysMissing")?["message"]), "KEK.auth");
    let keys = ["PK.auth", "KEK.auth", "db.auth", "db.key", "db.pem", "tpm2-pcr-private.pem"];
    builds.apply(&secret("keys", keys.iter().map(|key| (*key, "1")).collect()))?;
    let spec = rig.await_artifact(|_| true)?["spec"].take();
    assert_eq!(
        spec["artifacts"],
        json!({"arch": "amd64", "uki": {"iso": true, "keysVolume": "trusted-boot-keys"}, "overlayISOVolume": "overlay"})
    );

    // The importer's own command, with the scratch folder as its root.
    shell(&format!(
        "cd {}; mkdir overlay-source cloud-config; echo menu >overlay-source/grub; echo config >cloud-config/cloud-config.yaml",
        folder.display()
    ))?;
    let words = |field: &str| {
        spec["importers"][0][field].as_array().into_iter().flatten().map(text).collect::<Vec<_>>()
    };
    run(Command::new("env")
        .current_dir(&folder)
        .args(words("command"))
        .args(words("args").iter().map(|path| format!(".{path}"))))?;
    let read = |path: &str| std::fs::read_to_string(folder.join("overlay").join(path));
    assert_eq!([read("boot/my grub/grub.cfg")?, read("config.yaml")?], ["menu\n", "config\n"]);

    rig.set_phase("Ready")?;
    assert_eq!(rig.await_build("Reconciled")?["file"], "vsphere-built-build-uki.iso");
    rig.carry(&make_iso(&folder)?)?;
    rig.kubectl.apply(&rig.image(json!({})))?;
    builds.await_gone(&rig.artifact())?;
    rig.await_imported(0).map(drop)
}

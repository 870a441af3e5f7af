//! A VMImage and its Secrets in, what Kairos is asked for out. Pure.

use std::collections::BTreeMap;

use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::{shorten, tag};
use banlieue_api::image::{ArtifactKind, VMImage};
use banlieue_api::names::annotation::FORCE_REIMPORT;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::{Settings, cloud_config};

pub const CLOUD_CONFIG_KEY: &str = "cloud-config.yaml";
const TRUSTED_BOOT_KEYS: [&str; 6] =
    ["PK.auth", "KEK.auth", "db.auth", "db.key", "db.pem", "tpm2-pcr-private.pem"];

type Data = BTreeMap<String, Vec<u8>>;

pub struct BuildSpec {
    pub spec: Value,
    pub cloud_config: Option<String>,
    /// A hash of all that decides the result. Where the build runs does not.
    pub inputs: String,
}

/// Kairos makes labels of it.
pub fn artifact_name(image: &VMImage) -> String {
    format!("{}-build", shorten(&image.name_any(), 45))
}

pub fn merged_secret_name(image: &VMImage) -> String {
    format!("{}-cloud-config-merged", shorten(&image.name_any(), 200))
}

/// The Secrets that the image names.
pub fn secrets_of(image: &VMImage) -> impl Iterator<Item = &String> {
    let spec = &image.spec;
    let configs = spec
        .cloud_configs
        .iter()
        .filter_map(|config| config.secret_ref.as_ref())
        .map(|source| &source.name);
    configs
        .chain(spec.iso_overlay.iter().map(|overlay| &overlay.secret_ref.name))
        .chain(spec.trusted_boot.iter().map(|boot| &boot.secret_ref.name))
}

pub struct BuildInputs<'a> {
    pub image: &'a VMImage,
    pub settings: &'a Settings,
    /// Those of [`secrets_of`] that exist.
    pub secrets: BTreeMap<&'a String, Data>,
}

impl BuildInputs<'_> {
    pub fn recipe(&self, oci_image: &str, kind: ArtifactKind) -> Result<BuildSpec, Problem> {
        let image = self.image;
        let spec = &self.image.spec;
        if kind != ArtifactKind::Iso && (spec.iso_overlay.is_some() || spec.trusted_boot.is_some())
        {
            return Err(Problem::new(
                Reason::Unsupported,
                "isoOverlay and trustedBoot need an ISO, and this builds a disk; set template.installMode to deferred",
            ));
        }
        let cloud_config = self.cloud_config()?;
        let merged = merged_secret_name(image);
        let mut artifacts = json!({"arch": spec.architecture});
        let mut volumes = Vec::new();
        let mut overlay = Vec::new();
        let mut used = Vec::new();
        let secret_volume =
            |name: &str, secret: &str| json!({"name": name, "secret": {"secretName": secret}});
        if let Some(given) = spec.iso_overlay.as_ref().filter(|given| !given.files.is_empty()) {
            volumes.push(secret_volume("overlay-source", &given.secret_ref.name));
            for file in &given.files {
                used.push(self.value(&given.secret_ref.name, &file.key, Reason::SecretInvalid)?);
                overlay.push(("overlay-source", file.key.as_str(), checked_path(&file.path)?));
            }
        }
        match &spec.trusted_boot {
            Some(boot) => {
                for key in TRUSTED_BOOT_KEYS {
                    used.push(self.value(
                        &boot.secret_ref.name,
                        key,
                        Reason::TrustedBootKeysMissing,
                    )?);
                }
                volumes.push(secret_volume("trusted-boot-keys", &boot.secret_ref.name));
                artifacts["uki"] = json!({"iso": true, "keysVolume": "trusted-boot-keys"});
                // Such a build takes no cloudConfigRef, and reads this file instead.
                if cloud_config.is_some() {
                    volumes.push(secret_volume("cloud-config", &merged));
                    overlay.push(("cloud-config", CLOUD_CONFIG_KEY, "config.yaml"));
                }
            }
            None => {
                artifacts[if kind == ArtifactKind::Iso { "iso" } else { "cloudImage" }] =
                    true.into();
                if cloud_config.is_some() {
                    artifacts["cloudConfigRef"] = json!({"name": merged, "key": CLOUD_CONFIG_KEY});
                }
            }
        }
        if !overlay.is_empty() {
            volumes.push(json!({"name": "overlay", "emptyDir": {}}));
            artifacts["overlayISOVolume"] = "overlay".into();
        }
        let inputs = tag(&json!([
            image.uid(),
            oci_image,
            artifacts,
            overlay,
            cloud_config,
            used,
            image.annotations().get(FORCE_REIMPORT)
        ])
        .to_string());
        let pull_secrets: Vec<_> = self
            .settings
            .build_importer_image_pull_secret
            .iter()
            .map(|name| json!({"name": name}))
            .collect();
        let mut spec = json!({
            "image": {"ref": oci_image},
            "artifacts": artifacts,
            "volumes": volumes,
            "importers": Vec::from_iter((!overlay.is_empty()).then(|| self.importer(&overlay))),
            "nodeSelector": BTreeMap::from_iter(self.settings.build_node_selector.clone()),
            "tolerations": self.settings.build_toleration,
            "imagePullSecrets": pull_secrets,
        });
        if let Some(fields) = spec.as_object_mut() {
            fields.retain(|_, value| *value != json!([]) && *value != json!({}));
        }
        Ok(BuildSpec { spec, cloud_config, inputs })
    }

    fn value(&self, secret: &String, key: &str, reason: Reason) -> Result<&[u8], Problem> {
        let namespace = &self.settings.build_namespace;
        let data = self.secrets.get(secret).ok_or_else(|| {
            Problem::new(
                if reason == Reason::TrustedBootKeysMissing {
                    reason
                } else {
                    Reason::SecretMissing
                },
                format!("there is no Secret {secret} in the namespace {namespace}; create it"),
            )
        })?;
        data.get(key).map(Vec::as_slice).ok_or_else(|| {
            Problem::new(reason, format!("Secret {namespace}/{secret} has no key {key}; add it"))
        })
    }

    fn cloud_config(&self) -> Result<Option<String>, Problem> {
        let invalid = |message| Problem::new(Reason::CloudConfigInvalid, message);
        let mut layers = Vec::new();
        for config in &self.image.spec.cloud_configs {
            let source = config.secret_ref.as_ref().ok_or_else(|| {
                invalid("an entry of cloudConfigs has no secretRef; give one".into())
            })?;
            let key = source.key.as_deref().unwrap_or(CLOUD_CONFIG_KEY);
            let name = format!("key {key} of Secret {}", source.name);
            let text = str::from_utf8(self.value(&source.name, key, Reason::CloudConfigInvalid)?)
                .map_err(|_| invalid(format!("{name} is not UTF-8; save it so")))?;
            layers.push((name, text.to_owned()));
        }
        (!layers.is_empty()).then(|| cloud_config::merge(&layers).map_err(invalid)).transpose()
    }

    /// A Secret's own volume is made of symbolic links, which would end up in the ISO.
    fn importer(&self, overlay: &[(&str, &str, &str)]) -> Value {
        let script =
            r#"set -e; while [ $# -gt 0 ]; do mkdir -p "${2%/*}"; cat "$1" >"$2"; shift 2; done"#;
        let files = overlay.iter().flat_map(|(volume, key, path)| {
            [format!("/{volume}/{key}"), format!("/overlay/{path}")]
        });
        let mut volumes: Vec<_> = overlay.iter().map(|file| file.0).chain(["overlay"]).collect();
        volumes.dedup();
        json!({
            "name": "overlay",
            "image": self.settings.build_importer_image,
            "command": ["sh", "-c", script, "sh"],
            "args": files.collect::<Vec<_>>(),
            "volumeMounts": volumes.iter().map(|name| json!({"name": name, "mountPath": format!("/{name}")})).collect::<Vec<_>>(),
        })
    }
}

fn checked_path(path: &str) -> Result<&str, Problem> {
    let relative = path.trim_start_matches('/');
    if relative.split('/').any(|part| ["", ".."].contains(&part)) {
        return Err(Problem::new(
            Reason::Unsupported,
            format!(
                "the overlay's path {path:?} names no file within the ISO; write one such as boot/grub2/grub.cfg"
            ),
        ));
    }
    Ok(relative)
}

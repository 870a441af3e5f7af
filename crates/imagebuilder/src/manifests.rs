//! An import Job, and the permissions that it has while it runs. Pure.

use std::collections::BTreeMap;

use banlieue_api::identity::shorten;
use banlieue_api::image::{BuildArtifact, VMImage};
use banlieue_api::names::{annotation, label};
use banlieue_api::provider::Provider;
use banlieue_api::provider_class::ContainerImage;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use crate::Settings;

/// A Job that has failed is created again when it has gone.
const KEPT_SECONDS: u32 = 900;

/// For anything that is created for an image.
pub fn metadata(image: &VMImage, name: &str) -> Value {
    json!({"name": name, "labels": {label::VM_IMAGE: shorten(&image.name_any(), 63)}, "ownerReferences": [image.controller_owner_ref(&()).map(|mut owner| {
        owner.block_owner_deletion = None;
        owner
    })]})
}

pub struct Import<'a> {
    pub name: &'a str,
    pub image: &'a VMImage,
    pub build: &'a BuildArtifact,
    pub provider: &'a Provider,
    pub backend: &'a str,
    pub job_image: &'a str,
    /// The ProviderClass's, if there is one.
    pub class_image: Option<&'a ContainerImage>,
    pub settings: &'a Settings,
}

impl Import<'_> {
    pub fn account(&self) -> Value {
        let mut metadata = metadata(self.image, self.name);
        metadata["annotations"] = json!({annotation::PROVIDER: format!("{}/{}", self.provider.namespace().unwrap_or_default(), self.provider.name_any())});
        json!({"metadata": metadata})
    }

    pub fn role(&self) -> Value {
        let (secrets, config_maps) = self.provider.access_objects();
        let named = [
            ("banlieue.io", "providers", vec![self.provider.name_any()]),
            ("", "secrets", secrets),
            ("", "configmaps", config_maps),
        ];
        // A rule with no names would cover them all.
        let rules = named.iter().filter(|(.., names)| !names.is_empty());
        let rules = rules.map(|(group, resource, names)| json!({"apiGroups": [group], "resources": [resource], "verbs": ["get"], "resourceNames": names}));
        json!({"metadata": metadata(self.image, self.name), "rules": rules.collect::<Vec<_>>()})
    }

    pub fn binding(&self) -> Value {
        json!({
            "metadata": metadata(self.image, self.name),
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": self.name},
            "subjects": [{"kind": "ServiceAccount", "name": self.name, "namespace": self.settings.build_namespace}],
        })
    }

    pub fn job(&self) -> Value {
        let arguments = [
            "provider".into(),
            self.backend.into(),
            format!("--namespace={}", self.provider.namespace().unwrap_or_default()),
            format!("--provider-name={}", self.provider.name_any()),
            "import".into(),
            format!("--vmimage={}", self.image.name_any()),
            format!("--build={}", self.build.os_artifact_uid.as_deref().unwrap_or_default()),
            format!("--source=/artifacts/{}", self.build.file.as_deref().unwrap_or_default()),
        ];
        let own_secrets = self.settings.build_importer_image_pull_secret.iter();
        let pull_secrets = own_secrets.chain(
            self.class_image
                .iter()
                .flat_map(|image| &image.pull_secrets)
                .map(|secret| &secret.name),
        );
        let pod = json!({
            "serviceAccountName": self.name,
            "restartPolicy": "Never",
            "enableServiceLinks": false,
            "nodeSelector": BTreeMap::from_iter(self.settings.build_node_selector.clone()),
            "tolerations": self.settings.build_toleration,
            "imagePullSecrets": pull_secrets.map(|name| json!({"name": name})).collect::<Vec<_>>(),
            "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
            "volumes": [{"name": "artifacts", "persistentVolumeClaim": {"claimName": self.build.pvc_ref.as_ref().map(|claim| &claim.name), "readOnly": true}}],
            "containers": [{
                "name": "import",
                "image": self.job_image,
                "imagePullPolicy": self.class_image.and_then(|image| image.pull_policy),
                "args": arguments,
                "resources": {"requests": {"cpu": "100m", "memory": "64Mi"}, "limits": {"memory": "256Mi"}},
                "volumeMounts": [{"name": "artifacts", "mountPath": "/artifacts", "readOnly": true}],
                "terminationMessagePolicy": "FallbackToLogsOnError",
                "securityContext": {"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
            }],
        });
        // Two pods at once would each take the other's upload for a leftover.
        let spec = json!({"backoffLimit": 2, "podReplacementPolicy": "Failed", "ttlSecondsAfterFinished": KEPT_SECONDS, "template": {"spec": pod}});
        json!({"metadata": metadata(self.image, self.name), "spec": spec})
    }
}

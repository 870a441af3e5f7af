//! When an image counts as a new one.

use kube::ResourceExt;
use serde_json::json;

use super::{BuildArtifact, BuildPhase, ImageSource, ImageTemplate, VMImage};
use crate::identity::tag;
use crate::names::annotation::FORCE_REIMPORT;

impl VMImage {
    /// What pools follow. It fits a label.
    pub fn revision(&self) -> String {
        let built = self
            .status
            .as_ref()
            .and_then(|status| status.build_artifact.as_ref()?.os_artifact_uid.clone());
        let start = built
            .unwrap_or_else(|| format!("gen-{}", self.metadata.generation.unwrap_or_default()));
        // A build's UID does not show what happens after the build.
        let spec = self.spec.built_source().map(|_| (&self.spec.sources, &self.spec.template));
        match (self.annotations().get(FORCE_REIMPORT), spec) {
            (None, None) => start,
            more => format!("{start}-{}", tag(&json!(more).to_string())),
        }
    }

    /// The build of the spec as it is now.
    pub fn build(&self) -> Option<&BuildArtifact> {
        let build = self.status.as_ref()?.build_artifact.as_ref();
        build.filter(|build| build.observed_generation == self.metadata.generation)
    }

    /// A digest of all that goes into what a backend stores. Volumes and templates are named by it, so
    /// it must not change between releases. `None` until there is something to import.
    pub fn revision_for(&self, source: &ImageSource) -> Option<String> {
        let origin = match source.url() {
            Some(url) => url,
            None => self
                .build()
                .filter(|build| build.phase == BuildPhase::Ready)?
                .os_artifact_uid
                .as_deref()?,
        };
        Some(self.revision_from(origin, source))
    }

    /// The same, for content that `origin` identifies.
    pub fn revision_from(&self, origin: &str, source: &ImageSource) -> String {
        let template = ImageTemplate {
            retain_on_delete: false,
            ..self.spec.template.clone().unwrap_or_default()
        };
        let forced =
            self.metadata.generation.filter(|_| template.force_create || template.force_upload);
        let checksum = source.checksum.as_deref().map(str::to_lowercase);
        tag(&json!([origin, checksum, template, forced, self.annotations().get(FORCE_REIMPORT)])
            .to_string())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value};

    use super::*;

    fn edition(generation: i64, template: Value, forced: Value) -> String {
        let source = json!({"providerClass": "c", "kind": "Url", "ref": "", "importFrom": "https://files.example/a.img"});
        let spec = json!({"osFamily": "linux", "osDistribution": "d", "osVersion": "1", "architecture": "amd64", "sources": [source], "template": template});
        let image: VMImage = from_value(
            json!({"metadata": {"generation": generation, "annotations": forced}, "spec": spec}),
        )
        .unwrap();
        image.revision_for(&image.spec.sources[0]).unwrap()
    }

    #[test]
    fn only_what_changes_the_stored_image_makes_a_new_edition() {
        let plain = edition(1, Value::Null, Value::Null);
        assert_eq!(plain, "e7913c731d", "volumes in the field have such names");
        assert_eq!(edition(2, json!({"retainOnDelete": true}), Value::Null), plain);
        assert_ne!(edition(1, json!({"cpus": 4}), Value::Null), plain);
        assert_ne!(edition(1, Value::Null, json!({FORCE_REIMPORT: "1"})), plain);
        for knob in ["forceCreate", "forceUpload"] {
            assert_ne!(
                edition(1, json!({knob: true}), Value::Null),
                edition(2, json!({knob: true}), Value::Null)
            );
        }
    }
}

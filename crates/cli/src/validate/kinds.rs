//! Our kinds, and whether one manifest is a valid object of its kind.

use std::cell::OnceCell;

use kube::api::{ApiResource, GroupVersionKind};
use kube_cel::CompiledSchema;
use serde_json::{Value, json};

use super::schema::{Fault, walk};
use crate::manifest::{Finding, Manifest, Severity, without_nulls};
use crate::names::suggestion;

pub struct Kind {
    pub resource: ApiResource,
    pub is_namespaced: bool,
    pub schema: Value,
    rules: OnceCell<CompiledSchema>,
}

pub struct Kinds(pub Vec<Kind>);

impl Kinds {
    pub fn new() -> Self {
        let kind = |mut crd: Value| {
            let text = |pointer| crd.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
            let names = GroupVersionKind::gvk(
                text("/spec/group"),
                text("/spec/versions/0/name"),
                text("/spec/names/kind"),
            );
            let resource = ApiResource::from_gvk_with_plural(&names, text("/spec/names/plural"));
            let is_namespaced = text("/spec/scope") == "Namespaced";
            let mut schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"].take();
            let properties = &mut schema["properties"];
            (properties["apiVersion"], properties["kind"], properties["metadata"]) =
                (json!({}), json!({}), metadata());
            // The API server drops a status that is applied.
            properties["status"] = json!({});
            Kind { resource, is_namespaced, schema, rules: OnceCell::new() }
        };
        Self(banlieue_api::crd::all().into_iter().map(kind).collect())
    }

    pub fn of(&self, manifest: &Manifest) -> Option<&Kind> {
        let names = (manifest.text("/apiVersion"), manifest.kind());
        self.0.iter().find(|kind| (&*kind.resource.api_version, &*kind.resource.kind) == names)
    }

    pub fn check(&self, manifest: &Manifest) -> Vec<Finding> {
        let faults = match self.of(manifest) {
            Some(kind) => kind.faults(&manifest.object),
            None => self.misspelt_type(manifest).into_iter().collect(),
        };
        faults
            .into_iter()
            .map(|(field, message)| manifest.finding(Severity::Error, &field, message))
            .collect()
    }

    /// Tells a typo in one of our kinds from another project's kind.
    fn misspelt_type(&self, manifest: &Manifest) -> Option<Fault> {
        let version = manifest.text("/apiVersion");
        let name = manifest.kind();
        if !manifest.object.is_object() {
            return Some((
                String::new(),
                "this is not a Kubernetes object; it needs apiVersion and kind".into(),
            ));
        }
        if let Some((field, _)) =
            [("apiVersion", version), ("kind", name)].into_iter().find(|(_, text)| text.is_empty())
        {
            return Some((field.into(), "is missing, or is not text".into()));
        }
        let is_meant = |kind: &Kind| {
            version.contains("banlieue")
                || strsim::damerau_levenshtein(version, &kind.resource.api_version) <= 2
        };
        self.0.iter().find(|kind| is_meant(kind))?;
        Some(match self.0.iter().find(|kind| kind.resource.kind == name) {
            Some(kind) => ("apiVersion".into(), format!("must be {}", kind.resource.api_version)),
            None => (
                "kind".into(),
                format!(
                    "banlieue has no such kind{}",
                    suggestion(name, self.0.iter().map(|kind| &*kind.resource.kind))
                ),
            ),
        })
    }
}

impl Kind {
    pub fn rules(&self) -> &CompiledSchema {
        self.rules.get_or_init(|| kube_cel::compile_schema(&self.schema))
    }

    /// The object as it would be stored.
    pub fn with_defaults(&self, object: &Value) -> Value {
        kube_cel::apply_defaults(&self.schema, &without_nulls(object))
    }

    fn faults(&self, object: &Value) -> Vec<Fault> {
        let object = self.with_defaults(object);
        let mut faults = Vec::new();
        walk(&self.schema, &object, "", &mut faults);
        if ["name", "generateName"].iter().all(|key| object["metadata"].get(key).is_none()) {
            faults.push(("metadata.name".into(), "is missing".into()));
        }
        faults.extend(metadata_faults(&object["metadata"]));
        // As on the API server, the CEL rules run only once the types are right.
        if !faults.is_empty() {
            return faults;
        }
        let broken = kube_cel::validate_compiled(self.rules(), &object, None).err();
        broken
            .into_iter()
            .flat_map(|errors| errors.into_vec())
            .map(|error| (error.field_path, error.message))
            .collect()
    }
}

/// What the API server checks in metadata, and a schema cannot say.
fn metadata_faults(metadata: &Value) -> Vec<Fault> {
    const ANNOTATION_BYTES: usize = 256 << 10;
    let entries = |field: &str| metadata[field].as_object().into_iter().flatten();
    let finalizers =
        metadata["finalizers"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let labels = entries("labels").map(|(key, _)| (format!("labels.{key}"), key.clone()));
    // Only an annotation's prefix may be in upper case.
    let annotations = entries("annotations")
        .map(|(key, _)| (format!("annotations.{key}"), key.to_ascii_lowercase()));
    let names =
        labels.chain(annotations).chain(finalizers.map(|it| ("finalizers".into(), it.into())));
    let shape = "must be NAME or DOMAIN/NAME, where NAME is up to 63 letters and digits, with '-', '_' and '.' only between them";
    let mut faults = Vec::from_iter(
        names
            .filter(|(_, name)| !is_qualified_name(name))
            .map(|(field, _)| (format!("metadata.{field}"), shape.into())),
    );
    let bytes =
        entries("annotations").map(|(key, value)| key.len() + value.as_str().map_or(0, str::len));
    if bytes.sum::<usize>() > ANNOTATION_BYTES {
        faults.push(("metadata.annotations".into(), "must have at most 256 KiB in all".into()));
    }
    faults
}

fn is_qualified_name(key: &str) -> bool {
    let is_word = |word: &str, inner: &[char]| {
        word.chars().all(|it| it.is_ascii_alphanumeric() || inner.contains(&it))
            && !word.is_empty()
            && word.trim_matches(inner) == word
    };
    let (domain, name) = key.split_once('/').unwrap_or(("a", key));
    domain.len() <= 253
        && domain == domain.to_lowercase()
        && domain.split('.').all(|label| is_word(label, &['-']))
        && name.len() <= 63
        && is_word(name, &['-', '_', '.'])
}

/// A CRD says nothing about its objects' metadata.
fn metadata() -> Value {
    let text = |limit, pattern, shape| json!({"type": "string", "maxLength": limit, "pattern": pattern, "x-shape": shape});
    let word = "[a-z0-9]([-a-z0-9]*[a-z0-9])?";
    let mut properties = json!({
        "name": text(253, format!(r"^{word}(\.{word})*$"), "lower-case letters, digits, '-' and '.'"),
        "namespace": text(63, format!("^({word})?$"), "lower-case letters, digits and '-'"),
        "labels": {
            "type": "object",
            "additionalProperties": text(63, "^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$".into(), "letters and digits, with '-', '_' and '.' only between them"),
        },
        "annotations": {"type": "object", "additionalProperties": {"type": "string"}},
    });
    let others = "generateName finalizers ownerReferences uid resourceVersion generation selfLink managedFields \
        creationTimestamp deletionTimestamp deletionGracePeriodSeconds";
    others.split_whitespace().for_each(|name| properties[name] = json!({}));
    json!({"type": "object", "properties": properties})
}

//! The kinds that the API server serves.

use std::sync::{LazyLock, OnceLock};

use kube::CustomResourceExt;
use kube_cel::CompiledSchema;
use serde_json::{Value, json};

use super::{items, text};
use crate::hypervisor::{SimCluster, SimMachine, SimMachineTemplate};

pub struct Kind {
    pub group: String,
    pub api_version: String,
    pub kind: String,
    pub plural: String,
    pub short_names: Vec<String>,
    pub is_namespaced: bool,
    pub(super) is_custom: bool,
    pub(super) has_status: bool,
    /// Null for a kind whose objects are stored as they come.
    pub(super) schema: Value,
    rules: OnceLock<CompiledSchema>,
}

pub fn kinds() -> &'static [Kind] {
    static ALL: LazyLock<Vec<Kind>> = LazyLock::new(|| {
        let built_in = [
            ("", "Namespace", false),
            ("", "Secret", true),
            ("", "ConfigMap", true),
            ("", "Event", true),
            ("", "Service", true),
            ("discovery.k8s.io", "EndpointSlice", true),
            ("batch", "Job", true),
            ("coordination.k8s.io", "Lease", true),
            ("apiextensions.k8s.io", "CustomResourceDefinition", false),
        ];
        let others = [
            SimMachine::crd(),
            SimMachineTemplate::crd(),
            SimCluster::crd(),
            banlieue_api::cluster_api::Cluster::crd(),
            banlieue_api::cluster_api::CoreMachine::crd(),
        ];
        let crds = banlieue_api::crd::all().into_iter().chain(others.map(|crd| json!(crd)));
        built_in.map(Kind::built_in).into_iter().chain(crds.map(Kind::custom)).collect()
    });
    &ALL
}

/// The kind with this name or this plural.
pub fn kind(name: &str) -> Option<&'static Kind> {
    kinds().iter().find(|kind| kind.kind == name || kind.plural == name)
}

impl Kind {
    fn built_in((group, kind, is_namespaced): (&str, &str, bool)) -> Self {
        Self {
            group: group.into(),
            api_version: format!("{group}/v1").trim_start_matches('/').into(),
            kind: kind.into(),
            plural: kind.to_lowercase() + "s",
            short_names: Vec::from_iter((kind == "CustomResourceDefinition").then(|| "crd".into())),
            is_namespaced,
            is_custom: false,
            has_status: false,
            schema: Value::Null,
            rules: OnceLock::new(),
        }
    }

    fn custom(crd: Value) -> Self {
        let spec = &crd["spec"];
        let version = &spec["versions"][0];
        let short_names = items(&spec["names"]["shortNames"]).iter();
        Self {
            group: text(&spec["group"]).into(),
            api_version: format!("{}/{}", text(&spec["group"]), text(&version["name"])),
            kind: text(&spec["names"]["kind"]).into(),
            plural: text(&spec["names"]["plural"]).into(),
            short_names: short_names.map(|name| text(name).into()).collect(),
            is_namespaced: spec["scope"] == "Namespaced",
            is_custom: true,
            has_status: version["subresources"]["status"].is_object(),
            schema: version["schema"]["openAPIV3Schema"].clone(),
            rules: OnceLock::new(),
        }
    }

    /// The path of its objects in one namespace.
    pub fn collection(&self, namespace: &str) -> String {
        let root = if self.group.is_empty() { "api" } else { "apis" };
        match self.is_namespaced {
            true => format!("/{root}/{}/namespaces/{namespace}/{}", self.api_version, self.plural),
            false => format!("/{root}/{}/{}", self.api_version, self.plural),
        }
    }

    pub(super) fn crd_name(&self) -> String {
        format!("{}.{}", self.plural, self.group)
    }

    /// Checks the CRD's CEL rules.
    pub(super) fn validate(&self, object: &Value, old: Option<&Value>) -> Result<(), String> {
        let rules = self.rules.get_or_init(|| kube_cel::compile_schema(&self.schema));
        kube_cel::validate_compiled(rules, object, old).map_err(|errors| errors.to_string())
    }
}

/// Drops nulls, and fills in the schema's defaults.
pub(super) fn apply_defaults(value: &mut Value, schema: &Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            for (name, property) in schema["properties"].as_object().into_iter().flatten() {
                if let Some(default) = property.get("default").filter(|it| !it.is_null()) {
                    fields.entry(name).or_insert_with(|| default.clone());
                }
            }
            for (name, field) in fields {
                apply_defaults(field, &schema["properties"][name]);
            }
        }
        Value::Array(all) => all.iter_mut().for_each(|item| apply_defaults(item, &schema["items"])),
        _ => {}
    }
}

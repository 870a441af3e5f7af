//! A kind, with every name that kubectl accepts for it.

use anyhow::Result;
use serde_json::Value;

use super::text;
use crate::api_server::ApiServer;

const AGGREGATED_DISCOVERY: &str =
    "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";

#[derive(Clone)]
pub struct Kind {
    pub api_version: String,
    pub kind: String,
    pub plural: String,
    pub short_names: Vec<String>,
    pub is_namespaced: bool,
}

impl Kind {
    /// `name` may end in a dot and the group.
    pub(super) fn is_called(&self, name: &str) -> bool {
        let group = self.api_version.rsplit_once('/').map_or("", |(group, _)| group);
        let (name, named_group) = name.split_once('.').unwrap_or((name, group));
        let mut names = [&self.kind, &self.plural].into_iter().chain(&self.short_names);
        named_group == group && names.any(|own| own.eq_ignore_ascii_case(name))
    }

    pub(super) fn collection(&self, namespace: &str) -> String {
        let root = if self.api_version.contains('/') { "apis" } else { "api" };
        let Self { api_version, plural, .. } = self;
        if self.is_namespaced {
            format!("/{root}/{api_version}/namespaces/{namespace}/{plural}")
        } else {
            format!("/{root}/{api_version}/{plural}")
        }
    }
}

pub(super) fn discover(server: &ApiServer) -> Result<Vec<Kind>> {
    let mut kinds = Vec::new();
    for root in ["/api", "/apis"] {
        let mut request = server.request("GET", root, &Value::Null);
        request.headers.set("Accept", AGGREGATED_DISCOVERY);
        for group in each(&server.send(request)?["items"]) {
            for version in each(&group["versions"]) {
                let names = [&group["metadata"]["name"], &version["version"]].map(text);
                kinds.extend(each(&version["resources"]).map(|resource| Kind {
                    api_version: names.join("/").trim_start_matches('/').into(),
                    kind: text(&resource["responseKind"]["kind"]),
                    plural: text(&resource["resource"]),
                    short_names: each(&resource["shortNames"]).map(text).collect(),
                    is_namespaced: resource["scope"] == "Namespaced",
                }));
            }
        }
    }
    Ok(kinds)
}

fn each(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

//! The parts of the REST API that vcsim lacks: storage policies, and the template behind a library item.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::http::Response;

#[derive(Default)]
pub struct Services {
    /// By name, the ids of the datastores that suit each. A policy's id is `id-of-` and its name.
    pub policies: BTreeMap<String, Vec<String>>,
    /// The id of the VM template that each library item of that type holds.
    pub library_template: String,
}

impl Services {
    pub fn answer(&self, target: &str, body: &str) -> Option<Response> {
        let value = if target == "/rest/vcenter/storage/policies" {
            let summary = |name| json!({"policy": format!("id-of-{name}"), "name": name});
            self.policies.keys().map(summary).collect()
        } else if let Some(rest) = target.strip_prefix("/rest/vcenter/storage/policies/id-of-") {
            let suited = self.policies.get(rest.strip_suffix("?action=check-compatibility")?)?;
            let asked: Value = serde_json::from_str(body).ok()?;
            let asked = asked["datastores"].as_array()?;
            let compatible = asked.iter().filter(|id| suited.iter().any(|it| *id == it));
            json!({"compatible_datastores": Vec::from_iter(compatible.map(|id| json!({"datastore": id})))})
        } else {
            target.strip_prefix("/rest/vcenter/vm-template/library-items/")?;
            json!({"vm_template": self.library_template})
        };
        let body = json!({"value": value}).to_string().into();
        Some(Response { status: 200, reason: "OK".into(), body, ..Response::default() })
    }
}

//! Which datastores suit a VM storage policy. Only the REST API is asked, and it has no watch.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use banlieue_provider::{BackendError, ErrorKind, failure};
use serde_json::json;
use tokio::sync::Mutex;

use crate::Result;
use crate::rest::{self, FRESH};
use crate::soap::{Client, Xml, el};

const POLICIES: &str = "/vcenter/storage/policies";
/// The most datastores that vCenter checks in one request.
const BATCH: usize = 1024;

pub struct Policy {
    pub id: String,
    /// The ids of those that suit it.
    pub datastores: Vec<String>,
}

/// By name.
#[derive(Default)]
pub struct Policies(Mutex<HashMap<String, (Arc<Policy>, Instant)>>);

impl Policies {
    /// `datastores` are the ids of those to check.
    pub async fn get(
        &self,
        client: &Client,
        name: &str,
        datastores: &[String],
    ) -> Result<Arc<Policy>> {
        let mut known = self.0.lock().await;
        if let Some((policy, _)) = known.get(name).filter(|(_, at)| at.elapsed() < FRESH) {
            return Ok(policy.clone());
        }
        let policy = Arc::new(read(client, name, datastores).await.map_err(name_the_privilege)?);
        known.insert(name.into(), (policy.clone(), Instant::now()));
        Ok(policy)
    }
}

async fn read(client: &Client, name: &str, datastores: &[String]) -> Result<Policy> {
    let all = client.rest_get(POLICIES).await?;
    let found = rest::items(&all).find(|policy| policy["name"] == name);
    let Some(id) = found.and_then(|policy| policy["policy"].as_str()) else {
        return Err(failure!(
            MissingReference,
            "there is no VM storage policy {name}; create it in vCenter"
        ));
    };
    let mut policy = Policy { id: id.into(), datastores: Vec::new() };
    for batch in datastores.chunks(BATCH) {
        let path = format!("{POLICIES}/{id}?action=check-compatibility");
        let reply = client.rest_post(&path, json!({"datastores": batch})).await?;
        let suited = rest::items(&reply["compatible_datastores"]);
        policy.datastores.extend(suited.filter_map(|it| Some(it["datastore"].as_str()?.into())));
    }
    Ok(policy)
}

/// Without the privilege only the classes that have a policy fail, and not the whole Provider.
fn name_the_privilege(error: BackendError) -> BackendError {
    match error.kind == ErrorKind::Denied && error.message.contains("403") {
        true => failure!(MissingReference, "{error}; grant StorageProfile.View on the vCenter"),
        false => error,
    }
}

/// The field that gives a disk, or a VM's own files, the policy with this id.
pub fn profile(id: &str) -> Xml {
    el("profile").typed("VirtualMachineDefinedProfileSpec").with("profileId", id)
}

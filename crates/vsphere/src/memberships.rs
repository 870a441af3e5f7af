//! Which datastores have the tags, and suit the storage policies, that some choices name.

use std::collections::HashMap;
use std::sync::Arc;

use banlieue_api::infrastructure::vsphere::{DatastoreChoice, Tag};
use banlieue_provider::During;

use crate::Result;
use crate::soap::Ref;
use crate::storage_policy::Policy;
use crate::watch::VCenter;

/// A tag or a policy that does not exist has its own error.
#[derive(Default)]
pub struct Memberships {
    tags: HashMap<Tag, Result<Arc<Vec<Ref>>>>,
    policies: HashMap<String, Result<Arc<Policy>>>,
}

impl Memberships {
    /// Fails for an outage.
    pub async fn read(vcenter: &VCenter, choices: &[DatastoreChoice]) -> Result<Self> {
        let mut found = Self::default();
        for choice in choices {
            if let Some(tag) = &choice.datastore_tag {
                let holders = vcenter.tags.0.lock().await.holders(&vcenter.soap, tag).await;
                found
                    .tags
                    .insert(tag.clone(), unless_outage(holders).during("read vCenter's tags")?);
            }
            if let Some(name) = &choice.storage_policy {
                let all = Vec::from_iter(
                    vcenter.inventory().all("Datastore").map(|it| it.this.id.clone()),
                );
                let policy = vcenter.policies.get(&vcenter.soap, name, &all).await;
                found.policies.insert(
                    name.clone(),
                    unless_outage(policy).during("read the storage policies")?,
                );
            }
        }
        Ok(found)
    }

    /// The objects that have the choice's tag, if it names one.
    pub fn holders(&self, choice: &DatastoreChoice) -> Result<Option<Arc<Vec<Ref>>>> {
        choice.datastore_tag.as_ref().and_then(|tag| self.tags.get(tag).cloned()).transpose()
    }

    pub fn policy(&self, choice: &DatastoreChoice) -> Result<Option<Arc<Policy>>> {
        choice.storage_policy.as_ref().and_then(|name| self.policies.get(name).cloned()).transpose()
    }
}

fn unless_outage<T>(result: Result<T>) -> Result<Result<T>> {
    match result {
        Err(error) if error.is_outage() => Err(error),
        other => Ok(other),
    }
}

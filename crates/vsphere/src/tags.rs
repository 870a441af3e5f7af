//! Which objects have a tag. Only the REST API knows, and it has no watch.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use banlieue_api::infrastructure::vsphere::Tag;
use banlieue_provider::failure;
use serde_json::Value;
use tokio::sync::Mutex;

use crate::Result;
use crate::rest::{self, FRESH};
use crate::soap::{Client, Ref};

#[derive(Default)]
pub struct Tags(pub Mutex<State>);

#[derive(Default)]
pub struct State {
    /// By id: the name of a tag in our own category, and `None` for any other.
    pub own_names: HashMap<String, Option<String>>,
    ids: HashMap<Tag, String>,
    holders: HashMap<Tag, (Arc<Vec<Ref>>, Instant)>,
}

impl State {
    pub async fn holders(&mut self, client: &Client, tag: &Tag) -> Result<Arc<Vec<Ref>>> {
        if let Some((holders, _)) = self
            .holders
            .get(tag)
            .filter(|(holders, at)| at.elapsed() < FRESH && !holders.is_empty())
        {
            return Ok(holders.clone());
        }
        let id = match self.ids.remove(tag) {
            Some(id) => id,
            None => {
                let category =
                    find(client, "category", categories(client).await?, &tag.category).await?;
                find(client, "tag", tags_in(client, &category).await?, &tag.name).await?
            }
        };
        let path = format!("cis/tagging/tag-association/id:{id}");
        let attached = client.rest_action(&path, "list-attached-objects").await?;
        let references = rest::items(&attached)
            .filter_map(|it| Some(Ref::new(it["type"].as_str()?, it["id"].as_str()?)));
        let holders = Arc::new(references.collect::<Vec<_>>());
        self.ids.insert(tag.clone(), id);
        self.holders.insert(tag.clone(), (holders.clone(), Instant::now()));
        Ok(holders)
    }
}

/// The one of `ids` that has this name. `kind` is `category` or `tag`.
pub async fn find(client: &Client, kind: &str, ids: Value, name: &str) -> Result<String> {
    for id in rest::ids(&ids) {
        if read(client, kind, id).await?["name"] == name {
            return Ok(id.into());
        }
    }
    Err(failure!(MissingReference, "there is no {kind} {name}; create it in vCenter's tags"))
}

pub async fn read(client: &Client, kind: &str, id: &str) -> Result<Value> {
    client.rest_get(&format!("cis/tagging/{kind}/id:{id}")).await
}

pub async fn categories(client: &Client) -> Result<Value> {
    client.rest_get("cis/tagging/category").await
}

pub async fn tags_in(client: &Client, category: &str) -> Result<Value> {
    client.rest_action(&format!("cis/tagging/tag/id:{category}"), "list-tags-for-category").await
}

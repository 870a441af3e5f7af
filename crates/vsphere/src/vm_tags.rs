//! A VM's tags in our category. Those in any other are not ours to read or change.

use banlieue_provider::ErrorKind;
use serde_json::{Value, json};

use crate::soap::{Client, Ref};
use crate::tags::{State, Tags, categories, find, read, tags_in};
use crate::{Result, rest};

const CATEGORY: &str = "banlieue";
const LIST_ATTACHED: &str = "cis/tagging/tag-association?~action=list-attached-tags";

fn object(vm: &Ref) -> Value {
    json!({"object_id": {"type": vm.kind, "id": vm.id}})
}

impl Tags {
    pub async fn on(&self, client: &Client, vm: &Ref) -> Result<Vec<String>> {
        let attached = self.0.lock().await.attached(client, vm).await?;
        Ok(attached.into_iter().map(|(_, name)| name).collect())
    }

    /// The names of its tags in every category, for choosing VMs to import.
    pub async fn all_on(client: &Client, vm: &Ref) -> Result<Vec<String>> {
        let ids = client.rest_post(LIST_ATTACHED, object(vm)).await?;
        let mut names = Vec::new();
        for id in rest::ids(&ids) {
            let tag = read(client, "tag", id).await?;
            names.extend(tag["name"].as_str().map(String::from));
        }
        Ok(names)
    }

    /// Creates the category and the tags, if they are missing. They are never deleted.
    pub async fn set_on(&self, client: &Client, vm: &Ref, wanted: &[String]) -> Result<()> {
        let mut state = self.0.lock().await;
        let attached = state.attached(client, vm).await?;
        let action =
            |id: &str, action| format!("cis/tagging/tag-association/id:{id}?~action={action}");
        for (id, _) in attached
            .iter()
            .filter(|(_, name)| !wanted.iter().any(|own| own.eq_ignore_ascii_case(name)))
        {
            client.rest_post(&action(id, "detach"), object(vm)).await?;
        }
        for name in wanted
            .iter()
            .filter(|name| !attached.iter().any(|(_, own)| own.eq_ignore_ascii_case(name)))
        {
            let id = ensure_tag(client, &name.to_lowercase()).await?;
            client.rest_post(&action(&id, "attach"), object(vm)).await?;
        }
        Ok(())
    }
}

impl State {
    /// Each with its id.
    async fn attached(&mut self, client: &Client, vm: &Ref) -> Result<Vec<(String, String)>> {
        let ids = client.rest_post(LIST_ATTACHED, object(vm)).await?;
        let mut ours = Vec::new();
        for id in rest::ids(&ids) {
            if !self.own_names.contains_key(id) {
                let tag = read(client, "tag", id).await?;
                let category = tag["category_id"].as_str().unwrap_or_default();
                let is_ours = read(client, "category", category).await?["name"] == CATEGORY;
                self.own_names
                    .insert(id.into(), tag["name"].as_str().filter(|_| is_ours).map(Into::into));
            }
            ours.extend(self.own_names.get(id).cloned().flatten().map(|name| (id.into(), name)));
        }
        Ok(ours)
    }
}

async fn ensure_tag(client: &Client, name: &str) -> Result<String> {
    let all = categories(client).await?;
    let kinds = json!({"cardinality": "MULTIPLE", "associable_types": ["VirtualMachine"]});
    let category = find_or_create(client, "category", all, CATEGORY, kinds).await?;
    let tags = tags_in(client, &category).await?;
    find_or_create(client, "tag", tags, name, json!({"category_id": category})).await
}

async fn find_or_create(
    client: &Client,
    kind: &str,
    ids: Value,
    name: &str,
    mut spec: Value,
) -> Result<String> {
    match find(client, kind, ids, name).await {
        Err(error) if error.kind == ErrorKind::MissingReference => {
            (spec["name"], spec["description"]) = (json!(name), json!("Set by banlieue"));
            let id = client
                .rest_post(&format!("cis/tagging/{kind}"), json!({"create_spec": spec}))
                .await?;
            Ok(id.as_str().unwrap_or_default().into())
        }
        found => found,
    }
}

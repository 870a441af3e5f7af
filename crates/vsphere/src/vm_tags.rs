//! A VM's tags in our category. Those in any other are not ours to read or change.

use banlieue_provider::ErrorKind;
use serde_json::{Value, json};

use crate::soap::{Client, Ref};
use crate::tags::{State, Tags, tags_in};
use crate::{Result, rest};

const CATEGORY: &str = "banlieue";
const LIST_ATTACHED: &str = "cis/tagging/tag-association?~action=list-attached-tags";

fn object(vm: &Ref) -> Value {
    json!({"object_id": {"type": vm.kind, "id": vm.id}})
}

impl Tags {
    pub async fn on(&self, client: &Client, vm: &Ref) -> Result<Vec<String>> {
        Ok(self
            .0
            .lock()
            .await
            .attached(client, vm)
            .await?
            .into_iter()
            .map(|(_, name)| name)
            .collect())
    }

    /// The names of its tags in every category, for choosing VMs to import.
    pub async fn all_on(client: &Client, vm: &Ref) -> Result<Vec<String>> {
        let ids = client.rest_post(LIST_ATTACHED, object(vm)).await?;
        let mut names = Vec::new();
        for id in rest::ids(&ids) {
            let tag = client.rest_get(&format!("cis/tagging/tag/id:{id}")).await?;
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
            let id = state.ensure_tag(client, &name.to_lowercase()).await?;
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
                let tag = client.rest_get(&format!("cis/tagging/tag/id:{id}")).await?;
                let path = format!(
                    "cis/tagging/category/id:{}",
                    tag["category_id"].as_str().unwrap_or_default()
                );
                let is_ours = client.rest_get(&path).await?["name"] == CATEGORY;
                self.own_names
                    .insert(id.into(), tag["name"].as_str().filter(|_| is_ours).map(Into::into));
            }
            ours.extend(self.own_names.get(id).cloned().flatten().map(|name| (id.into(), name)));
        }
        Ok(ours)
    }

    async fn ensure_tag(&mut self, client: &Client, name: &str) -> Result<String> {
        let categories = client.rest_get("cis/tagging/category").await?;
        let kinds = json!({"cardinality": "MULTIPLE", "associable_types": ["VirtualMachine"]});
        let category = self.find_or_create(client, "category", categories, CATEGORY, kinds).await?;
        let tags = tags_in(client, &category).await?;
        self.find_or_create(client, "tag", tags, name, json!({"category_id": category})).await
    }

    async fn find_or_create(
        &mut self,
        client: &Client,
        kind: &str,
        ids: Value,
        name: &str,
        mut spec: Value,
    ) -> Result<String> {
        match self.pick(client, kind, ids, name).await {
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
}

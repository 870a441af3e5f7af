//! What a storage or network class stands for on vSphere.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::common::{Target, is_default};
use crate::condition::Problem;
use crate::infrastructure::{bad_target, only_entry};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DatastoreChoice {
    /// A datastore, or a datastore cluster, whose emptiest member is taken.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1))]
    pub datastore: Option<String>,
    /// Takes the emptiest datastore that has this tag, or whose datastore cluster has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub datastore_tag: Option<Tag>,
    /// Takes the emptiest datastore that matches this CEL expression over `name`, `type`, `shared`, `freeGiB` and `totalGiB`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1))]
    pub datastore_selector: Option<String>,
    /// The VM storage policy for new disks. Only datastores that suit it are taken.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1))]
    pub storage_policy: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Tag {
    /// The name of the tag's category.
    pub category: String,
    /// The tag's name.
    pub name: String,
}

impl DatastoreChoice {
    pub fn from_target(target: &Target) -> Result<Self, Problem> {
        let mut rest = target.clone();
        let storage_policy = rest.remove("storagePolicy");
        let mut choice = Self { storage_policy, ..Self::default() };
        match (only_entry(&rest), rest.get("tagCategory"), rest.get("tag")) {
            _ if rest.is_empty() && choice.storage_policy.is_some() => {}
            (Some(("datastore" | "datastoreCluster", name)), ..) => {
                choice.datastore = Some(name.into())
            }
            (Some(("selector", text)), ..) => choice.datastore_selector = Some(text.into()),
            (_, Some(category), Some(name)) if rest.len() == 2 => {
                choice.datastore_tag = Some(Tag { category: category.clone(), name: name.clone() });
            }
            _ => {
                let expected = "{datastore: NAME}, {datastoreCluster: NAME}, {tagCategory: NAME, tag: NAME} or {selector: EXPRESSION}, or {storagePolicy: NAME} alone or with one of those";
                return Err(bad_target(target, expected));
            }
        }
        Ok(choice)
    }

    pub fn target(&self) -> Target {
        let tag = self.datastore_tag.as_ref();
        let entries = [
            ("datastore", self.datastore.as_ref()),
            ("selector", self.datastore_selector.as_ref()),
            ("storagePolicy", self.storage_policy.as_ref()),
            ("tagCategory", tag.map(|tag| &tag.category)),
            ("tag", tag.map(|tag| &tag.name)),
        ];
        entries.into_iter().filter_map(|(key, value)| Some((key.into(), value?.clone()))).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PortGroup {
    /// The standard or distributed port group, or the NSX segment.
    #[serde(default, skip_serializing_if = "is_default")]
    pub port_group: String,
    /// Passes over standard port groups of that name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub distributed: bool,
    /// The distributed switch, where several have a port group of that name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub switch: Option<String>,
}

impl PortGroup {
    pub fn from_target(target: &Target) -> Result<Self, Problem> {
        let mut rest = target.clone();
        let switch = rest.remove("switch");
        match only_entry(&rest) {
            Some((key @ ("portGroup" | "distributedPortGroup"), name)) => {
                Ok(Self { port_group: name.into(), distributed: key != "portGroup", switch })
            }
            _ => Err(bad_target(
                target,
                "{portGroup: NAME} or {distributedPortGroup: NAME}, with an optional switch",
            )),
        }
    }

    pub fn target(&self) -> Target {
        let key = if self.distributed { "distributedPortGroup" } else { "portGroup" };
        let switch = self.switch.clone().map(|name| ("switch".into(), name));
        [(key.into(), self.port_group.clone())].into_iter().chain(switch).collect()
    }
}

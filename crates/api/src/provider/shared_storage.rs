//! Storage that several failure domains have in common.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Provider;

pub const SHARER_LIMIT: usize = 1024;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SharedStorage {
    /// The storage class.
    #[schemars(length(max = 253))]
    pub storage_class: String,
    /// Where the host has it.
    #[schemars(length(max = 4096))]
    pub path: String,
    /// The other Providers of this namespace whose marks the host sees there. Two share it only if each lists the other.
    #[schemars(length(max = SHARER_LIMIT), inner(length(max = 253)))]
    pub providers: Vec<String>,
}

impl Provider {
    /// Whether a disk that was made for a storage class in one failure domain can be used in another.
    pub fn shares_storage(&self, class: &str, [home, other]: [&str; 2]) -> bool {
        let space = |name: &str| {
            let domain = self.failure_domains().iter().find(|domain| domain.name == name)?;
            let mut spaces = domain.attributes.capacity.as_ref()?.storage.iter();
            spaces.find(|space| space.storage_class == class && space.shared)?.name.as_ref()
        };
        home == other || space(home).is_some_and(|name| space(other) == Some(name))
    }

    pub fn shared_storage(&self) -> impl Iterator<Item = &SharedStorage> {
        self.failure_domains().iter().flat_map(|domain| &domain.attributes.shared_storage)
    }

    /// The storage of a class, if this Provider sees the mark of the Provider `other` in it.
    pub fn storage_marked_by(&self, class: &str, other: (&str, &str)) -> Option<&SharedStorage> {
        let mut all = self.shared_storage().filter(|_| self.key().0 == other.0);
        all.find(|it| it.storage_class == class && it.providers.iter().any(|name| name == other.1))
    }

    /// A copy of a storage has the marks of the original's hosts too, so each must see the other's.
    pub fn shares_storage_with(&self, other: &Self, class: &str) -> bool {
        let own = self.storage_marked_by(class, other.key());
        let theirs = || other.storage_marked_by(class, self.key());
        own.is_some_and(|own| theirs().is_some_and(|theirs| own.path == theirs.path))
    }
}

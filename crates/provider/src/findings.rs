//! Collects what discovery finds out about a Provider's classes and features, over all its failure
//! domains.

use std::collections::BTreeSet;

use banlieue_api::common::Target;
use banlieue_api::provider::{Attributes, ClassMapping};

use crate::{BackendError, Result, StorageFacts, failure};

/// The target that a class has in every failure domain.
pub fn target_of(class: &ClassMapping) -> Result<&Target> {
    class.target.as_ref().ok_or_else(|| failure!(Invalid, "it has no target"))
}

#[derive(Default)]
pub struct Findings {
    faults: Vec<(String, BackendError)>,
    working: BTreeSet<String>,
}

impl Findings {
    /// Notes whether `what` works in one failure domain. An outage fails the whole discovery, since
    /// it must not read as a storage or a network that is missing.
    pub fn note<T>(&mut self, what: String, check: Result<T>) -> Result<Option<T>> {
        match &check {
            Ok(_) => drop(self.working.insert(what)),
            Err(error) if error.is_outage() => return Err(error.clone()),
            Err(error) => self.faults.push((what, error.clone())),
        }
        Ok(check.ok())
    }

    /// Offers a storage class in one failure domain, with the space of the storages that were `found`.
    pub fn storage_class(
        &mut self,
        domain: &mut Attributes,
        class: &str,
        found: Result<Vec<StorageFacts>>,
    ) -> Result<()> {
        if let Some(storages) = self.note(format!("storage class {class}"), found)? {
            domain.available_storage_classes.push(class.into());
            let capacity = domain.capacity.get_or_insert_default();
            capacity.storage.extend(StorageFacts::capacity(class, &storages));
        }
        Ok(())
    }

    /// Offers a network class in one failure domain, if it passes the `check`.
    pub fn network_class(
        &mut self,
        domain: &mut Attributes,
        class: &str,
        check: Result<()>,
    ) -> Result<()> {
        let works = self.note(format!("network class {class}"), check)?;
        domain.available_network_classes.extend(works.map(|()| class.into()));
        Ok(())
    }

    /// What works in no failure domain, each with its first cause. What works only in some is no
    /// shortfall, and shows in their attributes.
    pub fn shortfalls(mut self) -> impl Iterator<Item = String> {
        let nowhere =
            self.faults.into_iter().filter(move |(what, _)| self.working.insert(what.clone()));
        nowhere.map(|(what, error)| format!("{what}: {error}"))
    }
}

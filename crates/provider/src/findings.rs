//! Sums up what discovery found over several failure domains. Pure.

use std::collections::BTreeSet;

use banlieue_api::common::Target;
use banlieue_api::provider::ClassMapping;

use crate::{BackendError, failure};

/// The target that a class has in every failure domain.
pub fn target_of(class: &ClassMapping) -> Result<&Target, BackendError> {
    class.target.as_ref().ok_or_else(|| failure!(Invalid, "it has no target"))
}

#[derive(Default)]
pub struct Findings {
    faults: Vec<(String, BackendError)>,
    working: BTreeSet<String>,
}

impl Findings {
    /// Notes whether `what` works in one failure domain.
    pub fn judge<T>(&mut self, what: String, check: Result<T, BackendError>) -> Option<T> {
        if check.is_ok() {
            self.working.insert(what.clone());
        }
        check.map_err(|error| self.faults.push((what, error))).ok()
    }

    /// What works nowhere, each with its first cause. The failure domains show what only some have.
    pub fn shortfalls(mut self) -> impl Iterator<Item = String> {
        let nowhere =
            self.faults.into_iter().filter(move |(what, _)| self.working.insert(what.clone()));
        nowhere.map(|(what, error)| format!("{what}: {error}"))
    }
}

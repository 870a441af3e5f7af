//! What `/livez` and `/readyz` answer.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// Says what is wrong, if anything is.
pub(crate) trait Check: Send + Sync {
    fn fault(&self) -> Option<String>;
}

/// A check counts for as long as its owner keeps it.
#[derive(Default)]
pub(crate) struct Checks(Mutex<Vec<Weak<dyn Check>>>);

impl Checks {
    pub fn add(&self, check: &Arc<impl Check + 'static>) {
        let mut checks = self.0.lock();
        checks.retain(|check| check.strong_count() > 0);
        checks.push(Arc::downgrade(check) as Weak<dyn Check>);
    }

    pub fn faults(&self) -> Vec<String> {
        self.0.lock().iter().filter_map(|check| check.upgrade()?.fault()).collect()
    }
}

#[derive(Default)]
pub(crate) struct Health {
    /// Faults that a restart would mend.
    pub live: Checks,
    /// Faults that keep the role from seeing the cluster.
    pub ready: Checks,
}

impl Check for &'static str {
    fn fault(&self) -> Option<String> {
        Some((*self).into())
    }
}

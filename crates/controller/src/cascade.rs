//! Remembers which objects were deleted without `--cascade=orphan`.
//!
//! That flag shows as a finalizer, which the garbage collector removes within moments. So only a
//! watch that shows the deletion begin can rule it out.

use std::collections::HashSet;
use std::sync::Arc;

use banlieue_runtime::Change;
use banlieue_runtime::objects::{Object, has_finalizer, is_deleting};
use kube::ResourceExt;
use parking_lot::Mutex;

/// By the object's UID.
#[derive(Clone, Default)]
pub struct CascadingDeletions(Arc<Mutex<HashSet<String>>>);

impl CascadingDeletions {
    pub fn listener<K: Object>(&self) -> impl Fn(&Change<'_, K>) + Send + Sync + use<K> {
        let uids = self.0.clone();
        move |change| {
            let Some(old) = change.old else { return };
            let uid = old.uid().unwrap_or_default();
            let is_cascading = |new: &&K| new.uid() == old.uid() && !has_finalizer(*new, "orphan");
            match change.new.filter(is_cascading) {
                None => drop(uids.lock().remove(&uid)),
                Some(new) if is_deleting(new) && !is_deleting(old) && !change.is_from_list => {
                    uids.lock().insert(uid);
                }
                Some(_) => {}
            }
        }
    }

    pub fn contains(&self, object: &impl ResourceExt) -> bool {
        object.uid().is_some_and(|uid| self.0.lock().contains(&uid))
    }
}

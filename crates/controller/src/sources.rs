//! The Secrets and ConfigMaps that VMs name.
//!
//! Only metadata is watched, and none of it is kept. Content is read when a VM first needs it and
//! again after it changes, so objects that no VM names cost nothing. Large content is read at each
//! use, so that memory does not grow with user data.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use banlieue_api::vm::VirtualMachine;
use banlieue_runtime::objects::{Object, data_of_config_map, data_of_secret};
use banlieue_runtime::{Change, Error, Role, Task, Waker, Watch};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::ResourceExt;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::Event;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

/// The most bytes of one object that are kept.
const KEPT_LIMIT: usize = 8 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum SourceKind {
    Secret,
    ConfigMap,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct SourceKey {
    kind: SourceKind,
    namespace: String,
    name: String,
}

pub struct Content {
    pub data: BTreeMap<String, Vec<u8>>,
    pub owner_uids: Vec<String>,
}

#[derive(Default)]
struct Entry {
    readers: BTreeSet<String>,
    /// A change drops the whole entry, so a read that it overtook is never kept.
    content: Arc<OnceCell<Option<Arc<Content>>>>,
}

type Entries = Arc<Mutex<BTreeMap<SourceKey, Entry>>>;

pub struct Sources {
    role: Role,
    entries: Entries,
    _watches: Vec<Task>,
}

impl Sources {
    pub fn start(role: &Role, waker: Waker<VirtualMachine>) -> Self {
        let entries = Entries::default();
        let watches = vec![
            watch::<Secret>(role, SourceKind::Secret, entries.clone(), waker.clone()),
            watch::<ConfigMap>(role, SourceKind::ConfigMap, entries.clone(), waker),
        ];
        Self { role: role.clone(), entries, _watches: watches }
    }

    /// Reads each object once, and hears of no change.
    pub fn unwatched(role: &Role) -> Self {
        Self { role: role.clone(), entries: Entries::default(), _watches: Vec::new() }
    }

    /// The content of an object in the VM's namespace. The VM is woken when it changes or appears.
    pub async fn read(
        &self,
        vm: &VirtualMachine,
        kind: SourceKind,
        name: &str,
    ) -> Result<Option<Arc<Content>>, Error> {
        let namespace = vm.namespace().unwrap_or_default();
        let content = {
            let mut entries = self.entries.lock();
            let entry = entries
                .entry(SourceKey { kind, namespace: namespace.clone(), name: name.into() })
                .or_default();
            entry.readers.insert(vm.name_any());
            entry.content.clone()
        };
        let fetch = async {
            match kind {
                SourceKind::Secret => self.fetch(&namespace, name, data_of_secret).await,
                SourceKind::ConfigMap => self.fetch(&namespace, name, data_of_config_map).await,
            }
        };
        if let Some(kept) = content.get() {
            return Ok(kept.clone());
        }
        let fetched = fetch.await?;
        let size: usize =
            fetched.iter().flat_map(|content| content.data.values()).map(Vec::len).sum();
        if size <= KEPT_LIMIT {
            // Another VM may have read it meanwhile.
            let _ = content.set(fetched.clone());
        }
        Ok(fetched)
    }

    /// Forgets what only a VM that is gone, or that names other data now, was reading.
    pub fn listener(&self) -> impl Fn(&Change<'_, VirtualMachine>) + use<> {
        let entries = self.entries.clone();
        move |change| {
            let Some(before) = change.old.and_then(|vm| vm.spec.user_data.as_ref()) else { return };
            if change.new.and_then(|vm| vm.spec.user_data.as_ref()) != Some(before) {
                let vm = change.object;
                entries.lock().retain(|source, entry| {
                    if vm.metadata.namespace.as_ref() == Some(&source.namespace) {
                        entry.readers.remove(&vm.name_any());
                    }
                    !entry.readers.is_empty()
                });
            }
        }
    }

    async fn fetch<K: Object<Scope = NamespaceResourceScope>>(
        &self,
        namespace: &str,
        name: &str,
        data: fn(&K) -> BTreeMap<String, Vec<u8>>,
    ) -> Result<Option<Arc<Content>>, Error> {
        let object = self.role.api::<K>(namespace).get_opt(name).await?;
        Ok(object.map(|object| {
            let owner_uids =
                object.owner_references().iter().map(|owner| owner.uid.clone()).collect();
            Arc::new(Content { data: data(&object), owner_uids })
        }))
    }
}

fn watch<K: Object<Scope = NamespaceResourceScope>>(
    role: &Role,
    kind: SourceKind,
    entries: Entries,
    waker: Waker<VirtualMachine>,
) -> Task {
    Watch::<PartialObjectMeta<K>>::uncached(role, role.served(), move |event| {
        let outdated: Vec<_> = match event {
            Event::Apply(object) | Event::Delete(object) => {
                let key = SourceKey {
                    kind,
                    namespace: object.namespace().unwrap_or_default(),
                    name: object.name_any(),
                };
                entries.lock().remove_entry(&key).into_iter().collect()
            }
            // Anything may have changed while the watch was down.
            Event::InitDone => entries.lock().extract_if(.., |key, _| key.kind == kind).collect(),
            Event::Init | Event::InitApply(_) => Vec::new(),
        };
        for (source, entry) in outdated {
            entry
                .readers
                .iter()
                .for_each(|vm| waker.wake(banlieue_runtime::key(&source.namespace, vm)));
        }
    })
}

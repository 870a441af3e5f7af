//! Keeps one object that cannot be read from ending the watch of all the others.

use std::borrow::Cow;

use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use kube::api::ObjectMeta;
use kube::core::DynamicResourceScope;
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::Store;
use crate::objects::Object;

/// kube's `DeserializeGuard` makes two copies of each object, as trees.
#[derive(Clone, Debug)]
enum Guarded<K> {
    Sound(K),
    Unreadable(Box<ObjectMeta>),
}

impl<'de, K: Object> Deserialize<'de> for Guarded<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Head {
            metadata: ObjectMeta,
        }
        let text = Box::<RawValue>::deserialize(deserializer)?;
        serde_json::from_str(text.get()).map(Self::Sound).or_else(|_| {
            let Head { metadata } = serde_json::from_str(text.get()).map_err(D::Error::custom)?;
            // The cause would quote the value, which may be a Secret's.
            tracing::error!(
                kind = %K::kind(&()),
                namespace = metadata.namespace,
                name = metadata.name,
                "an object does not fit this release's schema, and is left alone; check it with banlieue validate"
            );
            Ok(Self::Unreadable(metadata.into()))
        })
    }
}

impl<K: Object> Resource for Guarded<K> {
    type DynamicType = ();
    type Scope = DynamicResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        K::kind(&())
    }

    fn group((): &()) -> Cow<'_, str> {
        K::group(&())
    }

    fn version((): &()) -> Cow<'_, str> {
        K::version(&())
    }

    fn plural((): &()) -> Cow<'_, str> {
        K::plural(&())
    }

    fn metadata_api() -> bool {
        K::metadata_api()
    }

    fn meta(&self) -> &ObjectMeta {
        match self {
            Self::Sound(object) => object.meta(),
            Self::Unreadable(meta) => meta,
        }
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        match self {
            Self::Sound(object) => object.meta_mut(),
            Self::Unreadable(meta) => meta,
        }
    }
}

/// A cache keeps the last version that could be read, on which no version-checked write succeeds.
pub fn watcher<K: Object>(
    api: &Api<K>,
    config: &watcher::Config,
    known: Store<K>,
) -> BoxStream<'static, watcher::Result<Event<K>>> {
    let client = api.clone().into_client();
    let api: Api<Guarded<K>> = match api.namespace() {
        Some(namespace) => Api::namespaced_with(client, namespace, &()),
        None => Api::all(client),
    };
    let sound = move |event| {
        let last_readable = |object| match object {
            Guarded::Sound(object) => Some(object),
            Guarded::Unreadable(meta) => {
                let mut key = ObjectRef::new(meta.name.as_deref()?);
                key.namespace = meta.namespace;
                known.get(&key).filter(|old| old.meta().uid == meta.uid).map(|old| (*old).clone())
            }
        };
        std::future::ready(Ok(match event {
            Event::Apply(Guarded::Sound(object)) => Some(Event::Apply(object)),
            Event::Apply(Guarded::Unreadable(_)) => None,
            // What a list leaves out counts as deleted.
            Event::InitApply(object) => last_readable(object).map(Event::InitApply),
            Event::Delete(object) => last_readable(object).map(Event::Delete),
            Event::Init => Some(Event::Init),
            Event::InitDone => Some(Event::InitDone),
        }))
    };
    watcher::watcher(api, config.clone()).try_filter_map(sound).boxed()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use k8s_openapi::api::core::v1::ConfigMap;
    use serde_json::json;

    use super::*;

    #[tokio::test]
    async fn a_list_keeps_the_last_version_that_could_be_read() {
        let meta = json!({"name": "a", "namespace": "team", "uid": "1"});
        let old: ConfigMap = serde_json::from_value(json!({"metadata": meta})).unwrap();
        let known = Store::default();
        known.insert(Arc::new(old.clone()));
        let list =
            json!({"metadata": {"resourceVersion": "2"}, "items": [{"metadata": meta, "data": 7}]});
        let server = tower::service_fn(move |_| {
            let body = kube::client::Body::from(list.to_string().into_bytes());
            std::future::ready(Ok::<_, std::io::Error>(hyper::Response::new(body)))
        });
        let api = Api::<ConfigMap>::all(kube::Client::new(server, "team"));
        let second = watcher(&api, &Default::default(), known).skip(1).next().await;
        assert!(matches!(second, Some(Ok(Event::InitApply(listed))) if listed == old));
    }
}

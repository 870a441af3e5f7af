//! The stored objects, and the verbs.

use std::collections::BTreeMap;
use std::sync::Arc;

use banlieue_api::condition::now;
use banlieue_api::names::annotation;
use k8s_openapi::ByteString;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::kinds::apply_defaults;
use super::request::{Refusal, refuse};
use super::watch::Watches;
use super::{Kind, Request, Stream, is_deleting, items, kinds, merge, patch, text};

pub(super) const CRD: &str = "CustomResourceDefinition";
/// Holds a namespace or a CRD until the collector has emptied it.
pub(super) const CONTENTS: &str = "kubernetes";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub kind: &'static str,
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(kind: &'static str, namespace: &str, name: &str) -> Self {
        Self { kind, namespace: namespace.into(), name: name.into() }
    }
}

pub enum Reply {
    One(Arc<Value>),
    List(u64, Vec<Arc<Value>>),
}

impl Reply {
    pub fn value(&self) -> Value {
        match self {
            Self::One(object) => (**object).clone(),
            Self::List(version, all) => json!({
                "apiVersion": "v1", "kind": "List", "metadata": {"resourceVersion": version.to_string()},
                "items": Vec::from_iter(all.iter().map(Arc::as_ref)),
            }),
        }
    }
}

#[derive(Default)]
pub struct ApiServer {
    pub objects: BTreeMap<Key, Arc<Value>>,
    pub(super) version: u64,
    /// What each manager last applied to each object.
    applied: BTreeMap<Key, BTreeMap<String, Value>>,
    pub watches: Watches,
    /// Who asked for each deletion, by the object's UID. It is `Orphan` for one that keeps the dependants.
    pub deleted_by: BTreeMap<String, String>,
    /// The roles' requests, but for watches and Leases.
    pub requests: Vec<String>,
    /// The last of those that has changed an object.
    pub last_change: Option<String>,
    /// Rules cost more than all else, so random histories, whose manifests are sound, do without.
    pub skips_rules: bool,
    pub(super) has_garbage: Arc<Notify>,
}

impl ApiServer {
    pub fn new() -> Self {
        let mut server = Self::default();
        for name in ["default", "kube-system"] {
            server.seed(Key::new("Namespace", "", name), json!({"apiVersion": "v1"}));
        }
        server.install_crds();
        server
    }

    pub fn install_crds(&mut self) {
        for kind in kinds().iter().filter(|kind| kind.is_custom) {
            let version = json!({"name": kind.api_version.rsplit('/').next(), "served": true, "storage": true});
            let names = json!({"kind": kind.kind, "plural": kind.plural});
            let crd = json!({
                "apiVersion": "apiextensions.k8s.io/v1",
                "spec": {"group": kind.group, "names": names, "scope": "Namespaced", "versions": [version]},
                "status": {"conditions": [{"type": "Established", "status": "True"}]},
            });
            self.seed(Key::new(CRD, "", &kind.crd_name()), crd);
        }
    }

    fn seed(&mut self, key: Key, mut object: Value) {
        if !self.objects.contains_key(&key) {
            object["kind"] = key.kind.into();
            object["metadata"] =
                json!({"name": key.name, "uid": banlieue_api::env::random().to_string()});
            self.commit(&key, object);
        }
    }

    pub fn of_kind(&self, kind: &'static str) -> impl Iterator<Item = (&Key, &Arc<Value>)> {
        self.objects.range(Key::new(kind, "", "")..).take_while(move |(key, _)| key.kind == kind)
    }

    pub fn get(&self, kind: &'static str, namespace: &str, name: &str) -> Option<&Value> {
        self.objects.get(&Key::new(kind, namespace, name)).map(Arc::as_ref)
    }

    pub fn watch(&mut self, request: &Request) -> Result<Stream, Refusal> {
        self.check_is_served(request.kind)?;
        Ok(self.watches.start(request))
    }

    pub fn handle(&mut self, request: &Request) -> Result<Reply, Refusal> {
        self.check_is_served(request.kind)?;
        let key = &request.key;
        let object = match (request.method.as_str(), self.objects.get(key).cloned()) {
            ("GET", _) if key.name.is_empty() => {
                let selector = request.selector();
                let found = self.of_kind(key.kind).filter(|(key, it)| selector.matches(key, it));
                return Ok(Reply::List(self.version, found.map(|(_, it)| it.clone()).collect()));
            }
            ("POST", Some(_)) => {
                return refuse(409, "AlreadyExists", format!("{} already exists", key.name));
            }
            ("POST", None) => self.create(request, request.body.clone())?,
            ("PATCH", old) if request.is_apply && (old.is_some() || !request.is_for_status) => {
                self.apply(request, old)?
            }
            (_, None) => {
                return refuse(404, "NotFound", format!("{} {:?} not found", key.kind, key.name));
            }
            ("PUT", Some(old)) => self.update(request, old, request.body.clone())?,
            ("PATCH", Some(old)) => {
                let mut new = (*old).clone();
                merge(&mut new, &request.body);
                self.update(request, old, new)?
            }
            ("DELETE", Some(old)) => self.delete(&request.actor, key, old, &request.body)?,
            (_, Some(old)) => old,
        };
        Ok(Reply::One(object))
    }

    fn check_is_served(&self, kind: &Kind) -> Result<(), Refusal> {
        match kind.is_custom && self.get(CRD, "", &kind.crd_name()).is_none() {
            true => refuse(404, "NotFound", "the server could not find the requested resource"),
            false => Ok(()),
        }
    }

    fn create(&mut self, request: &Request, mut object: Value) -> Result<Arc<Value>, Refusal> {
        let Request { kind, key, .. } = request;
        match self.get("Namespace", "", &key.namespace) {
            None if kind.is_namespaced => {
                return refuse(404, "NotFound", "there is no such namespace");
            }
            Some(namespace) if is_deleting(namespace) => {
                return refuse(403, "NamespaceTerminating", "the namespace is being deleted");
            }
            _ if self.get(CRD, "", &kind.crd_name()).is_some_and(is_deleting) => {
                return refuse(405, "MethodNotAllowed", "the CRD is being deleted");
            }
            _ => {}
        }
        let metadata = json!({
            "uid": banlieue_api::env::random().to_string(), "creationTimestamp": now(), "generation": 1,
            "namespace": kind.is_namespaced.then_some(&key.namespace), "deletionTimestamp": null,
        });
        merge(&mut object["metadata"], &metadata);
        if kind.has_status {
            object["status"] = Value::Null;
        }
        self.admit(request, &mut object, None)?;
        Ok(self.commit(key, object))
    }

    fn apply(&mut self, request: &Request, old: Option<Arc<Value>>) -> Result<Arc<Value>, Refusal> {
        let manager = request.parameter("fieldManager");
        let mut new = old.as_deref().cloned().unwrap_or_default();
        let applied = self.applied.entry(request.key.clone()).or_default();
        let others = applied.iter().filter(|(other, _)| *other != manager).map(|(_, it)| it);
        let earlier = applied.get(manager).unwrap_or(&Value::Null);
        patch::apply(
            &mut new,
            &request.body,
            earlier,
            &Vec::from_iter(others),
            &request.kind.schema,
        );
        let written = match old {
            Some(old) => self.update(request, old, new)?,
            None => self.create(request, new)?,
        };
        let applied = self.applied.entry(request.key.clone()).or_default();
        applied.insert(manager.into(), request.body.clone());
        Ok(written)
    }

    fn update(
        &mut self,
        request: &Request,
        old: Arc<Value>,
        mut new: Value,
    ) -> Result<Arc<Value>, Refusal> {
        check_preconditions(&new["metadata"], &old)?;
        if request.is_for_status {
            let status = new["status"].take();
            new = (*old).clone();
            new["status"] = status;
        } else if request.kind.has_status {
            new["status"] = old["status"].clone();
        }
        for field in [
            "uid",
            "namespace",
            "creationTimestamp",
            "deletionTimestamp",
            "generation",
            "resourceVersion",
        ] {
            new["metadata"][field] = old["metadata"][field].clone();
        }
        self.admit(request, &mut new, Some(&old))?;
        let held = items(&old["metadata"]["finalizers"]);
        if is_deleting(&old)
            && items(&new["metadata"]["finalizers"]).iter().any(|it| !held.contains(it))
        {
            return refuse(
                422,
                "Invalid",
                "no new finalizers can be added if the object is being deleted",
            );
        }
        if new["spec"] != old["spec"] {
            next_generation(&mut new);
        }
        Ok(if new == *old { old } else { self.commit(&request.key, new) })
    }

    fn admit(
        &self,
        request: &Request,
        object: &mut Value,
        old: Option<&Value>,
    ) -> Result<(), Refusal> {
        match request.key.kind {
            "Secret" => {
                for (name, value) in object["stringData"].take().as_object().into_iter().flatten() {
                    object["data"][name] = json!(ByteString(text(value).into()));
                }
            }
            // One store serves both of the Event APIs.
            "Event" => {
                object["message"] = object["note"].clone();
                object["involvedObject"] = object["regarding"].clone();
            }
            _ => {}
        }
        for field in ["finalizers", "ownerReferences", "labels", "annotations"] {
            let value = &mut object["metadata"][field];
            if *value == json!([]) || *value == json!({}) {
                value.take();
            }
        }
        apply_defaults(object, &request.kind.schema);
        if request.actor == "user" && !self.skips_rules {
            request.kind.validate(object, old).or_else(|cause| refuse(422, "Invalid", cause))?;
        }
        Ok(())
    }

    pub(super) fn delete(
        &mut self,
        actor: &str,
        key: &Key,
        old: Arc<Value>,
        options: &Value,
    ) -> Result<Arc<Value>, Refusal> {
        check_preconditions(&options["preconditions"], &old)?;
        let has_protector = old["metadata"]["annotations"][annotation::PROTECTED_BY].is_string();
        let is_emptying = self.get("Namespace", "", &key.namespace).is_some_and(is_deleting);
        // A CRD's objects are removed without admission.
        if actor != CRD
            && (old["spec"]["deletionProtection"] == true || has_protector && is_emptying)
        {
            return refuse(
                403,
                "Forbidden",
                format!("{} is protected; see deletionProtection", key.name),
            );
        }
        if is_deleting(&old) {
            return Ok(old);
        }
        let actor = if options["propagationPolicy"] == "Orphan" { "Orphan" } else { actor };
        self.deleted_by.insert(text(&old["metadata"]["uid"]).into(), actor.into());
        let finalizer = match (key.kind, text(&options["propagationPolicy"])) {
            ("Namespace" | CRD, _) => Some(CONTENTS),
            (_, "Orphan") => Some("orphan"),
            (_, "Foreground") => Some("foregroundDeletion"),
            _ => None,
        };
        let mut new = (*old).clone();
        let held = items(&old["metadata"]["finalizers"]).iter().cloned();
        new["metadata"]["finalizers"] = held.chain(finalizer.map(Value::from)).collect();
        new["metadata"]["deletionTimestamp"] = json!(now());
        next_generation(&mut new);
        Ok(self.commit(key, new))
    }

    /// Stores a new version, or removes the object if nothing holds up its deletion.
    pub(super) fn commit(&mut self, key: &Key, mut object: Value) -> Arc<Value> {
        if is_deleting(&object) && items(&object["metadata"]["finalizers"]).is_empty() {
            self.remove(key);
            return Arc::new(object);
        }
        self.version += 1;
        object["metadata"]["resourceVersion"] = self.version.to_string().into();
        let object = Arc::new(object);
        let old = self.objects.insert(key.clone(), object.clone());
        let owners = |object: &Value| object["metadata"].get("ownerReferences").cloned();
        if is_deleting(&object) || owners(&object) != old.as_deref().and_then(owners) {
            self.has_garbage.notify_one();
        }
        self.watches.publish(self.version, key, old, Some(object.clone()));
        object
    }

    /// Removes an object whatever holds it.
    pub fn remove(&mut self, key: &Key) {
        self.version += 1;
        self.applied.remove(key);
        self.has_garbage.notify_one();
        let old = self.objects.remove(key);
        self.watches.publish(self.version, key, old, None);
    }
}

fn next_generation(object: &mut Value) {
    let generation = &mut object["metadata"]["generation"];
    *generation = json!(generation.as_i64().unwrap_or(0) + 1);
}

fn check_preconditions(given: &Value, stored: &Value) -> Result<(), Refusal> {
    let differs =
        |field: &&str| given[field].is_string() && given[field] != stored["metadata"][field];
    match ["uid", "resourceVersion"].iter().any(differs) {
        true => refuse(409, "Conflict", "the object has been modified"),
        false => Ok(()),
    }
}

//! The garbage collector, and the controllers that empty a namespace or a CRD that is being deleted.
//! They take their steps one at a time and in any order, as the real ones may.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use super::server::{CONTENTS, CRD};
use super::{ApiServer, Key, is_deleting, items, kind, text};
use crate::faults::latency;
use crate::world::Shared;

/// After a deletion that admission has refused.
const RETRY: Duration = Duration::from_secs(5);

enum Task {
    /// With the actor that the deletion is put down to.
    Delete(&'static str),
    RemoveFinalizer(&'static str),
    RemoveOwner(String),
}

pub async fn collect(world: Shared, cluster: usize) {
    let has_garbage = world.lock().clusters[cluster].has_garbage.clone();
    loop {
        tokio::time::sleep(latency()).await;
        let (has_acted, has_work) = {
            let mut world = world.lock();
            let mut tasks = tasks(&world.clusters[cluster]);
            fastrand::shuffle(&mut tasks);
            let done =
                tasks.iter().find(|(key, task)| perform(&mut world.clusters[cluster], key, task));
            if let Some((key, _)) = done.filter(|(key, _)| key.kind != "Event") {
                world.log(format_args!("{cluster} collector {} {}", key.kind, key.name));
            }
            (done.is_some(), !tasks.is_empty())
        };
        match (has_acted, has_work) {
            (true, _) => {}
            (false, true) => drop(tokio::time::timeout(RETRY, has_garbage.notified()).await),
            (false, false) => has_garbage.notified().await,
        }
    }
}

fn owners(object: &Value) -> &[Value] {
    items(&object["metadata"]["ownerReferences"])
}

fn has_finalizer(object: &Value, finalizer: &str) -> bool {
    items(&object["metadata"]["finalizers"]).iter().any(|held| held == finalizer)
}

fn tasks(server: &ApiServer) -> Vec<(Key, Task)> {
    // Events are many, own nothing, and go with their namespace at once.
    let all: Vec<_> = server.objects.iter().filter(|(key, _)| key.kind != "Event").collect();
    let by_uid: BTreeMap<_, _> =
        all.iter().map(|(_, it)| (text(&it["metadata"]["uid"]), *it)).collect();
    let mut tasks = Vec::new();
    for &(key, object) in &all {
        let is_unwanted = |owner: &Value| {
            by_uid.get(text(&owner["uid"])).is_none_or(|it| has_finalizer(it, "foregroundDeletion"))
        };
        if !is_deleting(object) {
            if !owners(object).is_empty() && owners(object).iter().all(is_unwanted) {
                tasks.push((key.clone(), Task::Delete("collector")));
            }
            continue;
        }
        let uid = &object["metadata"]["uid"];
        let dependants = all.iter().filter_map(|&(key, it)| {
            Some((key, it, owners(it).iter().find(|owner| owner["uid"] == *uid)?))
        });
        let mut finish = |finalizer, is_done: bool| {
            let is_due = is_done && has_finalizer(object, finalizer);
            tasks.extend(is_due.then(|| (key.clone(), Task::RemoveFinalizer(finalizer))));
        };
        let contents = all.iter().filter(|(inner, _)| match key.kind {
            "Namespace" => inner.namespace == key.name,
            CRD => kind(inner.kind).is_some_and(|kind| kind.crd_name() == key.name),
            _ => false,
        });
        finish(CONTENTS, contents.clone().next().is_none());
        finish("orphan", dependants.clone().next().is_none());
        let is_clear = |(_, it, owner): (_, &std::sync::Arc<Value>, &Value)| {
            is_deleting(it) && owner["blockOwnerDeletion"] != true
        };
        finish("foregroundDeletion", dependants.clone().all(is_clear));
        let remaining = contents.filter(|(_, it)| !is_deleting(it));
        tasks.extend(remaining.map(|&(inner, _)| (inner.clone(), Task::Delete(key.kind))));
        if has_finalizer(object, "orphan") {
            tasks.extend(
                dependants.map(|(key, ..)| (key.clone(), Task::RemoveOwner(text(uid).into()))),
            );
        }
    }
    tasks
}

/// Gives whether anything has changed.
fn perform(server: &mut ApiServer, key: &Key, task: &Task) -> bool {
    let Some(old) = server.objects.get(key).cloned() else { return false };
    let mut new = (*old).clone();
    let mut retain = |field: &str, keeps: &dyn Fn(&Value) -> bool| {
        new["metadata"][field] =
            items(&old["metadata"][field]).iter().filter(|it| keeps(it)).cloned().collect();
    };
    match task {
        Task::Delete(actor) => {
            let outcome = server.delete(actor, key, old.clone(), &Value::Null);
            return outcome
                .map_or_else(|refusal| report(server, &key.namespace, &refusal.message), |_| true);
        }
        Task::RemoveFinalizer(finalizer) => retain("finalizers", &|held| held != finalizer),
        Task::RemoveOwner(uid) => retain("ownerReferences", &|owner| owner["uid"] != *uid),
    }
    if key.kind == "Namespace" {
        server.objects.retain(|inner, _| inner.namespace != key.name);
    }
    server.commit(key, new);
    true
}

/// Says on a namespace what holds up its deletion, and gives whether that is news.
fn report(server: &mut ApiServer, namespace: &str, message: &str) -> bool {
    let old = server.get("Namespace", "", namespace);
    let Some(mut new) = old.filter(|old| !old["status"].to_string().contains(message)).cloned()
    else {
        return false;
    };
    let failure =
        json!({"type": "NamespaceDeletionContentFailure", "status": "True", "message": message});
    new["status"]["conditions"] =
        items(&new["status"]["conditions"]).iter().cloned().chain([failure]).collect();
    server.commit(&Key::new("Namespace", "", namespace), new);
    true
}

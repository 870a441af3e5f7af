//! Decides whether the deletion of a machine is meant for its VM.
//!
//! The garbage collector deletes whatever has an owner reference to a UID that does not exist, and a
//! restore that keeps the references makes every object such a one. So a machine being deleted proves
//! nothing, and neither does its Machine being absent. The controller therefore records on each machine
//! the Machine that it has seen owning it, and only that Machine's deletion destroys the VM.

use banlieue_api::cluster_api::annotation::SEEN_OWNER;
use banlieue_api::cluster_api::{CoreMachine, owner_of};
use banlieue_api::names::annotation::INTENT;
use banlieue_api::stored::{self, Stored};
use banlieue_runtime::objects::is_deleting;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

/// By this time the garbage collector has dealt with a restored Machine, even in a large restore.
pub const COLLECTION_WINDOW: SignedDuration = SignedDuration::from_mins(10);

/// The value of the annotation [`SEEN_OWNER`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SeenOwner {
    /// The UID of the machine that this was written on. A restored machine has another.
    written_on: String,
    pub name: String,
    uid: String,
    /// The UIDs of the Machine's own owners.
    owners: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Destroy,
    /// The Machine lives on, and its deletion will decide.
    Wait,
    /// The machine goes, and the VM stays.
    Keep,
}

impl Stored for SeenOwner {
    const KEY: &str = SEEN_OWNER;
}

impl SeenOwner {
    /// The reconciler reports a record that cannot be read before it gets here.
    pub fn of(ours: &impl ResourceExt) -> Option<Self> {
        stored::read(ours.annotations(), "").ok()?
    }

    /// What to record of `owner`, if it truly owns `ours` and is not itself about to be collected.
    pub fn observe(ours: &impl ResourceExt, owner: &CoreMachine, now: Timestamp) -> Option<Self> {
        let uid = owner.uid()?;
        let is_named = ours.owner_references().iter().any(|reference| reference.uid == uid);
        let owners = owner.owner_references().iter().map(|owner| owner.uid.clone()).collect();
        let seen = Self { written_on: ours.uid()?, name: owner.name_any(), uid, owners };
        (is_named && !may_be_collected(ours, owner, now)).then_some(seen)
    }
}

/// Whether `owner` was just restored with its old owner references. They may lead nowhere, and then
/// the garbage collector deletes it, even after Cluster API has made it the owner of `ours` again.
pub fn may_be_collected(ours: &impl ResourceExt, owner: &CoreMachine, now: Timestamp) -> bool {
    let Some(created) = owner.creation_timestamp() else { return false };
    let end = owner.metadata.deletion_timestamp.as_ref().map_or(now, |deleted| deleted.0);
    let owners = owner.owner_references();
    let may_be_stale = match SeenOwner::of(ours) {
        Some(seen) => {
            owner.metadata.uid.as_ref() != Some(&seen.uid)
                && owners.iter().any(|reference| seen.owners.contains(&reference.uid))
        }
        // The record comes before the VM, so this machine or its backup is from version 0.1.0.
        None => ours.annotations().contains_key(INTENT) && !owners.is_empty(),
    };
    may_be_stale && end.duration_since(created.0) < COLLECTION_WINDOW
}

/// The name of the Machine to pass to [`decide`].
pub fn owner_name(ours: &impl ResourceExt) -> Option<String> {
    owner_of(ours, "Machine").map(String::from).or_else(|| Some(SeenOwner::of(ours)?.name))
}

/// `found` is the Machine that has the owner's name now, read from the API server.
pub fn decide(ours: &impl ResourceExt, found: Option<&CoreMachine>, now: Timestamp) -> Verdict {
    let noted =
        SeenOwner::of(ours).filter(|seen| Some(&seen.written_on) == ours.meta().uid.as_ref());
    let seen = found.and_then(|found| SeenOwner::observe(ours, found, now)).or(noted);
    match (seen, found) {
        (None, _) => Verdict::Keep,
        (Some(seen), Some(found)) if found.metadata.uid.as_ref() != Some(&seen.uid) => {
            // The Machine was created again, so someone still wants it.
            Verdict::Keep
        }
        (Some(_), Some(found)) if !is_deleting(found) => Verdict::Wait,
        (Some(_), _) => Verdict::Destroy,
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;
    use serde_json::{Value, from_value, json};

    use super::*;

    fn at(minute: i64) -> Timestamp {
        Timestamp::UNIX_EPOCH + SignedDuration::from_mins(minute)
    }

    fn metadata(uid: &str, owner: &str) -> Value {
        let reference = json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Machine", "name": "a", "uid": owner});
        json!({"name": "a", "uid": uid, "ownerReferences": [reference], "creationTimestamp": at(0).to_string()})
    }

    fn machine(uid: &str, set: &str, deleted_at: Option<i64>) -> Option<CoreMachine> {
        let mut metadata = metadata(uid, set);
        metadata["deletionTimestamp"] = json!(deleted_at.map(|minute| at(minute).to_string()));
        Some(from_value(json!({"metadata": metadata, "spec": {}})).unwrap())
    }

    /// It carries the note that the machine `first` got, when the Machine `old` of `set` owned it.
    fn ours(uid: &str, owner: &str) -> ConfigMap {
        let mut metadata = metadata(uid, owner);
        let note = json!({"writtenOn": "first", "name": "a", "uid": "old", "owners": ["set"]});
        metadata["annotations"] = json!({SEEN_OWNER: note.to_string()});
        from_value(json!({"metadata": metadata})).unwrap()
    }

    #[test]
    fn only_the_deletion_of_a_machine_that_truly_owned_it_destroys_the_vm() {
        use Verdict::*;
        let first = ours("first", "old");
        let stale = ours("copy", "old");
        let reowned = ours("copy", "new");
        let unnoted = from_value(json!({"metadata": metadata("first", "old")})).unwrap();
        let mut earlier: ConfigMap =
            from_value(json!({"metadata": metadata("copy", "new")})).unwrap();
        earlier.annotations_mut().insert(INTENT.into(), "host".into());
        let cases = [
            ("an earlier release's, collected", &earlier, machine("new", "set", Some(1)), Keep),
            ("an earlier release's, deleted", &earlier, machine("new", "set", Some(11)), Destroy),
            ("the Machine is being deleted", &first, machine("old", "set", Some(1)), Destroy),
            ("the Machine has gone", &first, None, Destroy),
            ("the Machine lives", &first, machine("old", "set", None), Wait),
            ("the Machine was replaced", &first, machine("new", "set", None), Keep),
            ("no note yet", &unnoted, machine("old", "set", Some(1)), Destroy),
            ("no note and no Machine", &unnoted, None, Keep),
            ("restored before its Machine", &stale, None, Keep),
            ("restored after its Machine", &stale, machine("new", "new-set", None), Keep),
            ("both are collected", &stale, machine("new", "set", Some(0)), Keep),
            ("owned again, then collected", &reowned, machine("new", "set", Some(1)), Keep),
            ("deleted long after a restore", &reowned, machine("new", "set", Some(11)), Destroy),
            ("restored soundly", &reowned, machine("new", "new-set", Some(1)), Destroy),
        ];
        for (case, ours, found, expected) in cases {
            assert_eq!(decide(ours, found.as_ref(), at(12)), expected, "{case}");
        }
    }
}

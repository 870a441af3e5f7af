//! What a machine remembers in its annotations and `spec.providerID`, where backups carry it along.

use banlieue_api::blueprint::Machine;
use banlieue_api::identity::Identity;
use banlieue_api::names::annotation;
use banlieue_api::ownership::retains;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use serde_json::{Value, json};

/// [`annotation`] describes each of these.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    pub intent: Option<String>,
    pub task: Option<String>,
    /// Once this is set the VM may hold data, so it is never created again.
    pub provider_id: Option<String>,
    /// When the first start was refused for lack of room.
    pub never_ran: Option<Timestamp>,
    pub has_run: bool,
    pub saw_earlier_vm: bool,
    pub restarted: Option<String>,
    pub restarted_for: Option<i64>,
    pub handover: Option<String>,
    /// Only the controller and users decide these two, so they are never written from here.
    pub is_deletion_authorized: bool,
    pub retains_vm: bool,
}

impl Record {
    pub fn of(machine: &impl Machine, identity: &Identity) -> Self {
        let read = |key| machine.annotations().get(key).cloned();
        Self {
            intent: read(annotation::INTENT),
            task: read(annotation::TASK),
            provider_id: machine.settings().provider_id.clone(),
            // A time that cannot be read counts as long ago, which keeps the VM.
            never_ran: read(annotation::NEVER_RAN).map(|time| time.parse().unwrap_or_default()),
            has_run: read(annotation::HAS_RUN).is_some(),
            saw_earlier_vm: read(annotation::SAW_EARLIER_VM).is_some(),
            restarted: read(annotation::RESTARTED),
            restarted_for: read(annotation::RESTARTED_FOR).map(|it| it.parse().unwrap_or_default()),
            handover: read(annotation::HANDOVER),
            is_deletion_authorized: identity.is_deletion_authorized(machine),
            retains_vm: retains(machine),
        }
    }

    /// The merge patch that turns `old` into this record.
    pub fn patch_from(&self, old: &Self) -> Value {
        let mut patch = json!({"metadata": {}});
        for ((key, new), (_, old)) in self.annotations().into_iter().zip(old.annotations()) {
            if new != old {
                patch["metadata"]["annotations"][key] = json!(new);
            }
        }
        if self.provider_id != old.provider_id {
            patch["spec"] = json!({"providerID": self.provider_id});
        }
        patch
    }

    fn annotations(&self) -> [(&'static str, Option<String>); 8] {
        [
            (annotation::INTENT, self.intent.clone()),
            (annotation::TASK, self.task.clone()),
            (annotation::NEVER_RAN, self.never_ran.map(|time| time.to_string())),
            (annotation::HAS_RUN, self.has_run.then(|| "true".into())),
            (annotation::SAW_EARLIER_VM, self.saw_earlier_vm.then(|| "true".into())),
            (annotation::RESTARTED, self.restarted.clone()),
            (annotation::RESTARTED_FOR, self.restarted_for.map(|it| it.to_string())),
            (annotation::HANDOVER, self.handover.clone()),
        ]
    }
}

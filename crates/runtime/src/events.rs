//! Kubernetes Events.

use banlieue_api::condition::{ConditionType, Conditions, Problem, Reason, Status, clip};
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use kube::{Client, Resource};

const NOTE_LIMIT: usize = 1024;

/// Reasons that are steps on the way, not faults.
const PROGRESS: [Reason; 7] = [
    Reason::Pending,
    Reason::Provisioning,
    Reason::PowerChanging,
    Reason::Deleting,
    Reason::Paused,
    Reason::BackendBusy,
    Reason::GuestNotAnnounced,
];

/// Publishes Events. A failure to do so is logged and holds up nothing.
#[derive(Clone)]
pub struct Events(Recorder);

impl Events {
    pub(crate) fn new(client: Client, controller: &str, instance: &str) -> Self {
        let instance = Some(clip(instance, 128).into());
        Self(Recorder::new(client, Reporter { controller: controller.into(), instance }))
    }

    pub async fn normal(&self, object: &impl Resource<DynamicType = ()>, reason: &str, note: &str) {
        self.publish(object, EventType::Normal, reason, note).await;
    }

    pub async fn warning(&self, object: &impl Resource<DynamicType = ()>, problem: &Problem) {
        self.publish(object, EventType::Warning, problem.reason.as_str(), &problem.message).await;
    }

    /// Publishes an Event for each of `kinds` that has a new status or reason. That a condition
    /// starts out true is news only if it has something to say.
    pub async fn transitions(
        &self,
        object: &impl Resource<DynamicType = ()>,
        old: &Conditions,
        new: &Conditions,
        kinds: &[ConditionType],
    ) {
        for kind in kinds {
            let Some(now) = new.get(*kind) else { continue };
            let before = old.get(*kind);
            if before
                .is_some_and(|before| (before.status, &before.reason) == (now.status, &now.reason))
            {
                continue;
            }
            if now.status == Status::True {
                if before.is_some() || !now.message.is_empty() {
                    self.normal(object, kind.as_str(), &now.message).await;
                }
            } else if !PROGRESS.iter().any(|reason| reason.as_str() == now.reason) {
                self.publish(object, EventType::Warning, &now.reason, &now.message).await;
            }
        }
    }

    async fn publish(
        &self,
        object: &impl Resource<DynamicType = ()>,
        type_: EventType,
        reason: &str,
        note: &str,
    ) {
        let note = Some(clip(note, NOTE_LIMIT).into());
        let event = Event {
            type_,
            reason: reason.into(),
            note,
            action: "Reconcile".into(),
            secondary: None,
        };
        let mut reference = object.object_ref(&());
        reference.resource_version = None;
        if let Err(error) = self.0.publish(&event, &reference).await {
            tracing::debug!(%error, reason, "an Event was not published");
        }
    }
}

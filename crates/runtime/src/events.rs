//! Kubernetes Events.

use std::sync::Arc;
use std::time::Duration;

use banlieue_api::condition::{ConditionType, Conditions, Problem, Reason, Status, clip};
use banlieue_api::identity::tag;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use kube::{Client, Resource};
use parking_lot::Mutex;
use tokio::sync::mpsc;

const NOTE_LIMIT: usize = 1024;
/// A recorder keeps each Event for minutes, to count repeats, and goes through them all each time.
const RECORDER_LIFE: usize = 256;
/// Deferred Events beyond this many are dropped.
const BACKLOG: usize = 16_384;
/// More Events than this in one glance are a burst.
const BURST: usize = 8;
const GLANCE: Duration = Duration::from_millis(500);

/// Reasons that are steps on the way, not faults.
const PROGRESS: [Reason; 23] = [
    Reason::Restoring,
    Reason::HookRunning,
    Reason::Detached,
    Reason::WaitingForSnapshot,
    Reason::WaitingForVirtualMachine,
    Reason::Filling,
    Reason::NoMemberAvailable,
    Reason::Expired,
    Reason::Released,
    Reason::WaitingForAddress,
    Reason::WaitingForBootstrapData,
    Reason::WaitingForCluster,
    Reason::WaitingForEndpoint,
    Reason::WaitingForMachine,
    Reason::Reconciled,
    Reason::Scheduling,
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
pub struct Events {
    publisher: Arc<Publisher>,
    backlog: Option<mpsc::Sender<(Event, ObjectReference)>>,
}

struct Publisher {
    client: Client,
    reporter: Reporter,
    /// With the number of Events that it has left.
    recorder: Mutex<Option<(Recorder, usize)>>,
}

/// In a burst the API server is what limits the work, so Events wait for as long as there is room.
/// `known` is the fewest that have waited since the last burst, and so is what it gives.
async fn await_lull(waiting: impl Fn() -> usize, mut known: usize) -> usize {
    while (known + BURST..BACKLOG * 3 / 4).contains(&waiting()) {
        known = waiting();
        tokio::time::sleep(GLANCE).await;
    }
    waiting().min(known)
}

fn owners_of(object: &impl Resource) -> impl Iterator<Item = ObjectReference> {
    object.meta().owner_references.iter().flatten().map(|owner| ObjectReference {
        api_version: Some(owner.api_version.clone()),
        kind: Some(owner.kind.clone()),
        name: Some(owner.name.clone()),
        namespace: object.meta().namespace.clone(),
        uid: Some(owner.uid.clone()),
        ..ObjectReference::default()
    })
}

impl Publisher {
    async fn send(&self, event: &Event, reference: &ObjectReference) {
        let recorder = {
            let mut current = self.recorder.lock();
            let fresh =
                || (Recorder::new(self.client.clone(), self.reporter.clone()), RECORDER_LIFE);
            let (recorder, left) =
                current.take().filter(|(_, left)| *left > 0).unwrap_or_else(fresh);
            *current = Some((recorder.clone(), left - 1));
            recorder
        };
        if let Err(error) = recorder.publish(event, reference).await {
            tracing::debug!(%error, reason = event.reason, "an Event was not published");
        }
    }
}

impl Events {
    pub(crate) fn new(client: Client, controller: &str, instance: &str) -> Self {
        let instance = Some(clip(instance, 128).into());
        let reporter = Reporter { controller: controller.into(), instance };
        Self {
            publisher: Arc::new(Publisher { client, reporter, recorder: Mutex::default() }),
            backlog: None,
        }
    }

    /// Events that are sent one at a time in the background, so that in a burst the work comes first.
    pub fn deferred(self) -> Self {
        let (publisher, (sender, mut backlog)) = (self.publisher.clone(), mpsc::channel(BACKLOG));
        tokio::spawn(async move {
            let mut known = 0;
            while let Some((event, reference)) = backlog.recv().await {
                known = await_lull(|| backlog.len(), known).await;
                publisher.send(&event, &reference).await;
            }
        });
        Self { backlog: Some(sender), ..self }
    }

    pub async fn normal(&self, object: &impl Resource<DynamicType = ()>, reason: &str, note: &str) {
        self.publish(object.object_ref(&()), EventType::Normal, reason, note).await;
    }

    pub async fn warning(&self, object: &impl Resource<DynamicType = ()>, problem: &Problem) {
        self.publish(
            object.object_ref(&()),
            EventType::Warning,
            problem.reason.as_str(),
            &problem.message,
        )
        .await;
    }

    /// Puts a warning on the object and on its owners, which are what users look at.
    pub async fn warn_owners(
        &self,
        object: &impl Resource<DynamicType = ()>,
        reason: &str,
        note: &str,
    ) {
        for reference in owners_of(object).chain([object.object_ref(&())]) {
            self.publish(reference, EventType::Warning, reason, note).await;
        }
    }

    pub async fn tell_owners(
        &self,
        object: &impl Resource<DynamicType = ()>,
        reason: &str,
        note: &str,
    ) {
        for reference in owners_of(object) {
            self.publish(reference, EventType::Normal, reason, note).await;
        }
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
                let was_in_doubt =
                    before.is_some_and(|before| before.reason != Reason::Pending.as_str());
                if was_in_doubt || !now.message.is_empty() {
                    self.normal(object, kind.as_str(), &now.message).await;
                }
            } else if !PROGRESS.iter().any(|reason| reason.as_str() == now.reason) {
                self.publish(object.object_ref(&()), EventType::Warning, &now.reason, &now.message)
                    .await;
            }
        }
    }

    async fn publish(
        &self,
        mut reference: ObjectReference,
        type_: EventType,
        reason: &str,
        note: &str,
    ) {
        // A recorder takes Events that differ only in their note for repeats, and keeps the first note.
        let action = format!("Reconcile-{}", tag(note));
        let note = Some(clip(note, NOTE_LIMIT).into());
        let event = Event { type_, reason: reason.into(), note, action, secondary: None };
        reference.resource_version = None;
        match &self.backlog {
            Some(backlog) => drop(backlog.try_send((event, reference))),
            None => self.publisher.send(&event, &reference).await,
        }
    }
}

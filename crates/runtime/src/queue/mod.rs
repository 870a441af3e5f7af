//! Reconcile loops with bounded concurrency, a deadline and back-off.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};
use tracing::Instrument;

use crate::health::Check;
use crate::objects::Object;
use crate::queue_metrics::QueueMetrics;
use crate::round_robin::RoundRobin;
use crate::{Change, Error, Manager, Store};

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
const DEFAULT_DEADLINE: Duration = Duration::from_secs(60);

/// When to look at an object again, if nothing wakes it sooner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    OnChange,
    After(Duration),
}

/// Between half and all of a delay that doubles with each failure.
pub(crate) fn back_off(failures: u32, longest: Duration) -> Duration {
    let delay = FIRST_RETRY.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1)));
    delay.min(longest).mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// A time, and a number that keeps the order among objects that are due at the same time.
type Turn = (Instant, u64);

#[derive(Default)]
struct Entry {
    /// Whether the object has been woken since its last reconcile began.
    is_woken: bool,
    /// Whether something changed that may have fixed the last failure.
    is_urgent: bool,
    failures: u32,
    retry_at: Option<Instant>,
    turn: Option<Turn>,
    /// Whether its turn has come, and it waits only for a worker.
    is_due: bool,
    /// Set while a reconcile runs: when that should long have been stopped.
    overdue_at: Option<Instant>,
    /// Versions that our own writes have replaced, which the cache may still show.
    superseded: Vec<String>,
}

struct State<K: Object> {
    entries: HashMap<ObjectRef<K>, Entry>,
    /// An object is in at most one of these two, and in neither while it is being reconciled.
    schedule: BTreeMap<Turn, ObjectRef<K>>,
    due: RoundRobin<ObjectRef<K>>,
    turns: u64,
}

struct Shared<K: Object> {
    name: &'static str,
    state: Mutex<State<K>>,
    rescheduled: Notify,
    depth: Gauge,
}

/// Asks for reconciles.
#[derive(Clone)]
pub struct Waker<K: Object>(Arc<Shared<K>>);

impl<K: Object> Waker<K> {
    /// Reconciles soon, cutting any back-off short.
    pub fn wake(&self, key: ObjectRef<K>) {
        self.push(key, true);
    }

    /// Reconciles soon, or when the back-off ends. For news that a failed attempt itself may cause.
    pub fn enqueue(&self, key: ObjectRef<K>) {
        self.push(key, false);
    }

    pub fn wake_where(&self, store: &Store<K>, concerned: impl Fn(&K) -> bool) {
        let objects = store.state();
        objects
            .iter()
            .filter(|object| concerned(object))
            .for_each(|object| self.wake(ObjectRef::from_obj(object)));
    }

    /// As [`Waker::wake_where`], in the namespace of `other`.
    pub fn wake_beside(
        &self,
        store: &Store<K>,
        other: &impl kube::Resource,
        concerned: impl Fn(&K) -> bool,
    ) {
        let objects = store.in_namespace(other.meta().namespace.as_deref().unwrap_or_default());
        objects
            .iter()
            .filter(|object| concerned(object))
            .for_each(|object| self.wake(ObjectRef::from_obj(object)));
    }

    /// Spares the queue a reconcile of `old`, which could only repeat a write and be refused. For use
    /// within a reconcile, on a queue that has its [`Waker::listener`].
    pub fn wrote(&self, old: &K, new: &K) {
        let version =
            old.resource_version().filter(|old| Some(old) != new.meta().resource_version.as_ref());
        if let Some(entry) = self.0.state.lock().entries.get_mut(&ObjectRef::from_obj(old)) {
            entry.superseded.extend(version);
        }
    }

    /// A listener for the queue's own kind.
    pub fn listener(&self) -> impl Fn(&Change<'_, K>) + Send + Sync + use<K> {
        let waker = self.clone();
        move |change| waker.push(ObjectRef::from_obj(change.object), !change.is_status_only())
    }

    fn push(&self, key: ObjectRef<K>, is_urgent: bool) {
        let mut state = self.0.state.lock();
        let entry = state.entries.entry(key.clone()).or_default();
        if !std::mem::replace(&mut entry.is_woken, true) {
            self.0.depth.inc();
        }
        entry.is_urgent |= is_urgent;
        if entry.overdue_at.is_none() {
            state.schedule(key, None);
            self.0.rescheduled.notify_one();
        }
    }
}

pub struct Queue<K: Object> {
    waker: Waker<K>,
    metrics: QueueMetrics,
    concurrency: u16,
    deadline: Duration,
}

impl<K: Object> Queue<K> {
    pub fn new(manager: &Manager, name: &'static str, concurrency: u16) -> Self {
        let metrics = manager.queue_metrics.clone();
        let depth = metrics.depth.get_or_create(&[("controller", name)]).clone();
        let shared = Shared::new(name, depth);
        manager.health.live.add(&shared);
        Self { waker: Waker(shared), metrics, concurrency, deadline: DEFAULT_DEADLINE }
    }

    pub fn with_deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    pub fn waker(&self) -> Waker<K> {
        self.waker.clone()
    }

    /// Reconciles woken objects for ever, never the same one twice at once.
    pub async fn run<C, Work>(
        self,
        store: &Store<K>,
        context: Arc<C>,
        reconcile: fn(Arc<K>, Arc<C>) -> Work,
    ) where
        C: Send + Sync + 'static,
        Work: Future<Output = Result<Next, Error>> + Send + 'static,
    {
        let Self { waker: Waker(shared), metrics, concurrency, deadline } = self;
        let mut running = JoinSet::new();
        loop {
            let has_room = |running: &JoinSet<_>| running.len() < usize::from(concurrency);
            while has_room(&running)
                && let Some((key, object)) = shared.begin(store, deadline)
            {
                let span = tracing::info_span!(
                    "reconcile",
                    controller = shared.name,
                    namespace = key.namespace,
                    name = key.name
                );
                let work = timeout(deadline, reconcile(object, context.clone()));
                let started = Instant::now();
                let attempt = async move {
                    let outcome = work.await.ok();
                    (key, classify(outcome.as_ref()), outcome.and_then(Result::ok), started)
                };
                running.spawn(attempt.instrument(span));
            }
            let first = shared.state.lock().schedule.first_key_value().map(|((at, _), _)| *at);
            let due = first.filter(|_| has_room(&running));
            tokio::select! {
                biased;
                Some(ended) = running.join_next() => {
                    // Nothing cancels these tasks, so an error is a panic.
                    let (key, result, next, started) =
                        ended.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
                    metrics.record(shared.name, result, started.elapsed());
                    shared.end(key, next);
                }
                () = shared.rescheduled.notified() => {}
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
            }
        }
    }
}

fn classify(outcome: Option<&Result<Next, Error>>) -> &'static str {
    match outcome {
        Some(Ok(_)) => return "done",
        Some(Err(error)) if error.is_stale() => return "stale",
        Some(Err(error)) => tracing::warn!(%error, "will try again"),
        None => tracing::warn!("ran out of time; will try again"),
    }
    "failed"
}

impl<K: Object> State<K> {
    /// Gives the object its next turn: as soon as it may run if it has been woken, else at `otherwise`.
    /// It keeps an earlier turn that it has already.
    fn schedule(&mut self, key: ObjectRef<K>, otherwise: Option<Instant>) {
        let Some(entry) = self.entries.get_mut(&key).filter(|entry| !entry.is_due) else { return };
        let soonest = || entry.retry_at.filter(|_| !entry.is_urgent).unwrap_or_else(Instant::now);
        match entry.is_woken.then(soonest).or(otherwise) {
            Some(at) if entry.turn.is_none_or(|(earlier, _)| at < earlier) => {
                self.turns += 1;
                if let Some(later) = entry.turn.replace((at, self.turns)) {
                    self.schedule.remove(&later);
                }
                self.schedule.insert((at, self.turns), key);
            }
            None if entry.superseded.is_empty() => drop(self.entries.remove(&key)),
            _ => {}
        }
    }

    fn next_due(&mut self, now: Instant) -> Option<ObjectRef<K>> {
        while let Some(first) = self.schedule.first_entry().filter(|first| first.key().0 <= now) {
            let key = first.remove();
            if let Some(entry) = self.entries.get_mut(&key) {
                (entry.turn, entry.is_due) = (None, true);
                self.due.push(key.namespace.clone().unwrap_or_default(), key);
            }
        }
        self.due.pop()
    }
}

impl<K: Object> Shared<K> {
    fn new(name: &'static str, depth: Gauge) -> Arc<Self> {
        let state = State {
            entries: HashMap::new(),
            schedule: BTreeMap::new(),
            due: RoundRobin::new(),
            turns: 0,
        };
        Arc::new(Self { name, state: Mutex::new(state), rescheduled: Notify::new(), depth })
    }

    /// Takes an object whose turn has come, from each namespace in turn, and notes that its reconcile begins.
    fn begin(&self, store: &Store<K>, deadline: Duration) -> Option<(ObjectRef<K>, Arc<K>)> {
        let state = &mut *self.state.lock();
        let now = Instant::now();
        loop {
            let key = state.next_due(now)?;
            let entry = state.entries.get_mut(&key)?;
            entry.is_due = false;
            if std::mem::take(&mut entry.is_woken) {
                self.depth.dec();
            }
            match store.get(&key) {
                None => drop(state.entries.remove(&key)),
                // The cache is behind our own writes, so a newer version will wake the object.
                Some(old)
                    if old.resource_version().is_some_and(|it| entry.superseded.contains(&it)) => {}
                Some(object) => {
                    entry.superseded = Vec::new();
                    entry.is_urgent = false;
                    entry.overdue_at = Some(now + deadline + DEFAULT_DEADLINE);
                    return Some((key, object));
                }
            }
        }
    }

    /// `next` is `None` after a failure.
    fn end(&self, key: ObjectRef<K>, next: Option<Next>) {
        let mut state = self.state.lock();
        let entry = state.entries.entry(key.clone()).or_default();
        let now = Instant::now();
        entry.overdue_at = None;
        entry.failures = if next.is_some() { 0 } else { entry.failures.saturating_add(1) };
        entry.retry_at = next.is_none().then(|| now + back_off(entry.failures, LONGEST_RETRY));
        let again = match next {
            // A reconcile that waits for a moment which has just come must let the clock pass it.
            Some(Next::After(delay)) => now.checked_add(delay.max(Duration::from_millis(1))),
            _ => entry.retry_at,
        };
        state.schedule(key, again);
    }
}

impl<K: Object> Check for Shared<K> {
    fn fault(&self) -> Option<String> {
        let now = Instant::now();
        let stuck = self
            .state
            .lock()
            .entries
            .values()
            .any(|entry| entry.overdue_at.is_some_and(|at| at < now));
        stuck.then(|| format!("a {} reconcile is stuck past its deadline", self.name))
    }
}

#[cfg(test)]
mod tests;

//! Notices a role that reconciles without end. The clock moves only when every task waits, so such a
//! role would stop the simulation.

use std::cell::Cell;
use std::time::Duration;

use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::world;

const MOST_AT_ONE_INSTANT: u32 = 500;

thread_local! {
    /// An instant, and how many reconciles have begun in it.
    static BEGUN: Cell<(Duration, u32)> = Cell::default();
}

/// It counts the spans that the work queues open.
pub struct Watchdog;

impl Subscriber for Watchdog {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_span() && metadata.name() == "reconcile"
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        let now = world::elapsed();
        let (instant, count) = BEGUN.get();
        BEGUN.set((now, if instant == now { count + 1 } else { 0 }));
        if instant == now && count >= MOST_AT_ONE_INSTANT {
            let world = world::current();
            let mut world = world.lock();
            world.fail(format!("quiet at rest: a busy loop in {}", span.values()));
            world.lives.values().for_each(|life| life.crash());
        }
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn event(&self, _: &Event<'_>) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}

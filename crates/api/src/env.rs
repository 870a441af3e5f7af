//! The time of day and random numbers. The roles take both from here alone, so that the simulator
//! can replace them and replay a run exactly.

use std::cell::Cell;

use k8s_openapi::jiff::Timestamp;
use uuid::Uuid;

#[derive(Clone, Copy)]
pub struct Sources {
    pub now: fn() -> Timestamp,
    pub random: fn() -> Uuid,
}

thread_local! {
    static SOURCES: Cell<Sources> = const { Cell::new(Sources { now: Timestamp::now, random: Uuid::new_v4 }) };
}

pub fn now() -> Timestamp {
    (SOURCES.get().now)()
}

pub fn random() -> Uuid {
    (SOURCES.get().random)()
}

/// Only the calling thread is affected.
pub fn replace(sources: Sources) {
    SOURCES.set(sources);
}

//! The versions of watched objects, as they come.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::mpsc::RecvTimeoutError;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::server::WatchStream;
use crate::wait_timeout;

pub struct Watch {
    what: String,
    /// An event for each object that existed when the watch began.
    initial: RefCell<VecDeque<Value>>,
    stream: RefCell<Box<dyn WatchStream>>,
    /// Whether it yields whole events, or only their objects.
    shows_events: bool,
}

impl Watch {
    pub(super) fn new(
        what: String,
        objects: Vec<Value>,
        stream: Box<dyn WatchStream>,
        shows_events: bool,
    ) -> Self {
        let initial = objects.into_iter().map(|object| json!({"type": "ADDED", "object": object}));
        Self { what, initial: RefCell::new(initial.collect()), stream: stream.into(), shows_events }
    }

    /// The next version for which `holds` is true.
    pub fn until(&self, mut holds: impl FnMut(&Value) -> bool) -> Result<Value> {
        let mut stream = self.stream.borrow_mut();
        let deadline = stream.clock() + wait_timeout();
        let mut status = Value::Null;
        loop {
            let time_left = deadline.saturating_sub(stream.clock());
            let initial = self.initial.borrow_mut().pop_front();
            let next = match initial.map_or_else(|| stream.next(time_left), Ok) {
                Ok(event) if event["type"] == "ERROR" => Err(RecvTimeoutError::Disconnected),
                next => next,
            };
            let mut event = next.with_context(|| {
                let what = &self.what;
                format!("{what} never reached the expected state; its last status was {status:#}")
            })?;
            event["object"]["metadata"].as_object_mut().map(|all| all.remove("managedFields"));
            let version = if self.shows_events { &mut event } else { &mut event["object"] };
            if holds(version) {
                return Ok(version.take());
            }
            status = event["object"]["status"].take();
        }
    }
}

/// Whether [`Watch::until`] failed because its watch ended, as when the API server restarts.
pub(super) fn has_ended(error: &anyhow::Error) -> bool {
    error.downcast_ref() == Some(&RecvTimeoutError::Disconnected)
}

//! Stands between a role and a server, to count calls and to fail a chosen one.

mod https;
mod kubernetes;
mod libvirt;

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Result, ensure};
use parking_lot::{Condvar, Mutex};

use crate::wait_timeout;

const INJECTED: &str = "a fault was injected";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    /// The backend never receives the change.
    Request,
    /// The backend makes the change, and the provider never gets the reply.
    Reply,
}

/// What the caller gets in place of its reply.
#[derive(Clone)]
pub enum Effect {
    /// The link is down until [`Proxy::reconnect`].
    Cut,
    /// Only this connection ends.
    HangUp,
    /// A server's internal error.
    Error,
    /// The connection ends once this has killed the caller.
    Crash(Arc<dyn Fn() + Send + Sync>),
}

#[derive(Clone)]
pub struct Fault {
    pub call: Call,
    /// How many such calls go through first.
    pub spared: usize,
    pub loss: Loss,
    pub effect: Effect,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    /// One that a provider at rest makes every few seconds.
    Poll,
    Change,
    Other,
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub changes: usize,
    pub polls: usize,
    pub connections: usize,
}

#[derive(Default)]
struct State {
    counts: Counts,
    fault: Option<Fault>,
    /// Watches whose URL holds this text are held back.
    stalled: Option<String>,
    silences: usize,
    swallows_renewal: bool,
    is_cut: bool,
    /// How many of the connections so far have lost the daemon behind a `virtproxyd`.
    orphaned: usize,
    open: Vec<UnixStream>,
}

#[derive(Clone, Default)]
pub struct Proxy(Arc<(Mutex<State>, Condvar)>);

impl Proxy {
    pub fn counts(&self) -> Counts {
        self.0.0.lock().counts
    }

    /// Cuts the link after `spared` more changes have gone through.
    pub fn cut_after(&self, spared: usize, loss: Loss) {
        self.arm(Fault { call: Call::Change, spared, loss, effect: Effect::Cut });
    }

    pub fn arm(&self, fault: Fault) {
        self.0.0.lock().fault = Some(fault);
    }

    /// Says whether the fault was injected.
    pub fn disarm(&self) -> bool {
        self.0.0.lock().fault.take().is_none()
    }

    /// Ends every connection, and refuses new ones until [`Proxy::reconnect`].
    pub fn cut(&self) {
        let mut state = self.0.0.lock();
        (state.is_cut, state.fault) = (true, None);
        state.open.drain(..).for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
        self.0.1.notify_all();
    }

    pub fn reconnect(&self) {
        self.0.0.lock().is_cut = false;
    }

    pub fn await_cut(&self) -> Result<()> {
        self.await_that(|state| state.is_cut)
    }

    pub fn await_polls(&self, more: usize) -> Result<()> {
        let goal = self.counts().polls + more;
        self.await_that(|state| state.counts.polls >= goal)
    }

    fn await_that(&self, holds: impl Fn(&State) -> bool) -> Result<()> {
        let waited =
            self.0.1.wait_while_for(&mut self.0.0.lock(), |state| !holds(state), wait_timeout());
        ensure!(!waited.timed_out(), "the provider never made the expected call");
        Ok(())
    }

    fn is_cut(&self) -> bool {
        self.0.0.lock().is_cut
    }

    fn apply_effect(&self, effect: &Effect) {
        match effect {
            Effect::Cut => self.cut(),
            Effect::Crash(kill) => kill(),
            Effect::HangUp | Effect::Error => {}
        }
    }

    /// Counts a call, and returns the fault that it triggers.
    fn count(&self, call: Call) -> Option<Fault> {
        let mut state = self.0.0.lock();
        state.counts.polls += usize::from(call == Call::Poll);
        state.counts.changes += usize::from(call == Call::Change);
        self.0.1.notify_all();
        state.fault.take_if(|fault| {
            fault.call == call
                && fault.spared.checked_sub(1).map(|fewer| fault.spared = fewer).is_none()
        })
    }
}

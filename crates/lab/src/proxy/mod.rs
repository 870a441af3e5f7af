//! Stands between a role and a server, to count calls and to spoil a chosen one.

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
    /// The backend never hears of the change.
    Request,
    /// The backend makes the change, and the provider never hears of that.
    Reply,
}

/// What the caller gets in place of its reply.
#[derive(Clone)]
pub enum Effect {
    /// The line is down until [`Proxy::mend`].
    Cut,
    /// Only this connection ends.
    HangUp,
    /// A server's internal error.
    Error,
    /// The connection ends once this has killed the caller.
    Crash(Arc<dyn Fn() + Send + Sync>),
}

#[derive(Clone)]
pub struct Trap {
    pub call: Call,
    /// How many such calls go through first.
    pub spared: usize,
    pub loss: Loss,
    pub effect: Effect,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    /// One that a provider at rest makes every few seconds.
    Look,
    Change,
    Other,
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub changes: usize,
    pub looks: usize,
    pub connections: usize,
}

#[derive(Default)]
struct State {
    counts: Counts,
    trap: Option<Trap>,
    /// Watches whose URL holds this text are held back.
    stalled: Option<String>,
    is_cut: bool,
    open: Vec<UnixStream>,
}

#[derive(Clone, Default)]
pub struct Proxy(Arc<(Mutex<State>, Condvar)>);

impl Proxy {
    pub fn counts(&self) -> Counts {
        self.0.0.lock().counts
    }

    /// Cuts the line after `spared` more changes have gone through.
    pub fn set_trap(&self, spared: usize, loss: Loss) {
        self.arm(Trap { call: Call::Change, spared, loss, effect: Effect::Cut });
    }

    pub fn arm(&self, trap: Trap) {
        self.0.0.lock().trap = Some(trap);
    }

    /// Says whether the trap had sprung.
    pub fn disarm(&self) -> bool {
        self.0.0.lock().trap.take().is_none()
    }

    /// Ends every connection, and refuses new ones until [`Proxy::mend`].
    pub fn cut(&self) {
        let mut state = self.0.0.lock();
        (state.is_cut, state.trap) = (true, None);
        state.open.drain(..).for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
        self.0.1.notify_all();
    }

    pub fn mend(&self) {
        self.0.0.lock().is_cut = false;
    }

    pub fn await_cut(&self) -> Result<()> {
        self.await_that(|state| state.is_cut)
    }

    pub fn await_looks(&self, more: usize) -> Result<()> {
        let goal = self.counts().looks + more;
        self.await_that(|state| state.counts.looks >= goal)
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

    fn strike(&self, effect: &Effect) {
        match effect {
            Effect::Cut => self.cut(),
            Effect::Crash(kill) => kill(),
            Effect::HangUp | Effect::Error => {}
        }
    }

    /// Counts a call, and gives the trap that it springs.
    fn count(&self, call: Call) -> Option<Trap> {
        let mut state = self.0.0.lock();
        state.counts.looks += usize::from(call == Call::Look);
        state.counts.changes += usize::from(call == Call::Change);
        self.0.1.notify_all();
        state.trap.take_if(|trap| {
            trap.call == call
                && trap.spared.checked_sub(1).map(|fewer| trap.spared = fewer).is_none()
        })
    }
}

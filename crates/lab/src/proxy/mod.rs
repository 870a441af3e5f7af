//! Stands between a provider and its backend, to count calls and to cut the line at a chosen one.

mod https;
mod libvirt;

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Result, ensure};
use parking_lot::{Condvar, Mutex};

use crate::PATIENCE;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    /// The backend never hears of the change.
    Request,
    /// The backend makes the change, and the provider never hears of that.
    Reply,
}

#[derive(Clone, Copy, PartialEq)]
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
    /// The number of the change to cut at.
    trap: Option<(usize, Loss)>,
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
        let mut state = self.0.0.lock();
        state.trap = Some((state.counts.changes + spared + 1, loss));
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
        let waited = self.0.1.wait_while_for(&mut self.0.0.lock(), |state| !holds(state), PATIENCE);
        ensure!(!waited.timed_out(), "the provider never made the expected call");
        Ok(())
    }

    fn is_cut(&self) -> bool {
        self.0.0.lock().is_cut
    }

    /// Counts a call, and says what is to be lost of it.
    fn count(&self, call: Call) -> Option<Loss> {
        let mut state = self.0.0.lock();
        state.counts.looks += usize::from(call == Call::Look);
        state.counts.changes += usize::from(call == Call::Change);
        self.0.1.notify_all();
        let (at, loss) = state.trap?;
        (call == Call::Change && at == state.counts.changes).then_some(loss)
    }
}

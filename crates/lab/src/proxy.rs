//! Stands between a provider and libvirtd, to count calls and to cut the line at a chosen one.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use anyhow::{Result, ensure};
use parking_lot::{Condvar, Mutex};

use crate::PATIENCE;

const REMOTE_PROGRAM: u32 = 0x2000_8086;
const CALL: u32 = 0;
const REPLY: u32 = 1;
const LIST_DOMAINS: u32 = 273;
/// Start, destroy, create volume, delete volume, upload, undefine, set metadata and define.
const CHANGING: [u32; 8] = [9, 12, 93, 94, 208, 231, 264, 350];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    /// The backend never hears of the change.
    Request,
    /// The backend makes the change, and the provider never hears of that.
    Reply,
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub changes: usize,
    /// How often the provider has listed the VMs.
    pub looks: usize,
    pub connections: usize,
}

#[derive(Default)]
struct State {
    counts: Counts,
    /// The number of the change to cut at.
    trap: Option<(usize, Loss)>,
    doomed_serial: Option<u32>,
    is_cut: bool,
    open: Vec<UnixStream>,
}

#[derive(Clone, Default)]
pub struct Proxy(Arc<(Mutex<State>, Condvar)>);

impl Proxy {
    pub fn start(socket: &Path, target: PathBuf) -> Result<Self> {
        let (listener, proxy) = (UnixListener::bind(socket)?, Self::default());
        let shared = proxy.clone();
        thread::spawn(move || {
            listener.incoming().flatten().for_each(|client| drop(shared.connect(client, &target)))
        });
        Ok(proxy)
    }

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
        (state.is_cut, state.trap, state.doomed_serial) = (true, None, None);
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

    fn connect(&self, client: UnixStream, target: &Path) -> io::Result<()> {
        let mut state = self.0.0.lock();
        if state.is_cut {
            return Ok(());
        }
        let server = UnixStream::connect(target)?;
        state.counts.connections += 1;
        state.open.extend([client.try_clone()?, server.try_clone()?]);
        for (from, to) in [(client.try_clone()?, server.try_clone()?), (server, client)] {
            let proxy = self.clone();
            thread::spawn(move || {
                let _ = proxy.relay(&from, &to);
                to.shutdown(Shutdown::Both)
            });
        }
        Ok(())
    }

    fn relay(&self, mut from: &UnixStream, mut to: &UnixStream) -> io::Result<()> {
        loop {
            let mut header = [0; 28];
            from.read_exact(&mut header)?;
            let word = |index: usize| u32::from_be_bytes(header.as_chunks().0[index]);
            let mut payload = vec![0; (word(0) as usize).saturating_sub(header.len())];
            from.read_exact(&mut payload)?;
            if word(1) == REMOTE_PROGRAM && self.springs_trap(word(3), word(4), word(5)) {
                self.cut();
                return Ok(());
            }
            to.write_all(&[&header[..], &payload].concat())?;
        }
    }

    fn springs_trap(&self, procedure: u32, kind: u32, serial: u32) -> bool {
        let mut state = self.0.0.lock();
        if kind != CALL {
            return kind == REPLY && state.doomed_serial == Some(serial);
        }
        state.counts.looks += usize::from(procedure == LIST_DOMAINS);
        self.0.1.notify_all();
        if !CHANGING.contains(&procedure) {
            return false;
        }
        state.counts.changes += 1;
        let loss = state.trap.filter(|(at, _)| *at == state.counts.changes).map(|(_, loss)| loss);
        if loss == Some(Loss::Reply) {
            state.doomed_serial = Some(serial);
        }
        loss == Some(Loss::Request)
    }
}

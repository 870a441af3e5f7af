//! The versions of watched objects, as they come.

use std::net::{Shutdown, TcpStream};
use std::process::Child;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::patience;

pub struct Watch {
    pub(super) what: String,
    pub(super) source: Source,
    pub(super) versions: Receiver<Value>,
}

pub(super) enum Source {
    Kubectl(Child),
    Connection(TcpStream),
}

impl Watch {
    /// The next version for which `holds` is true.
    pub fn until(&self, mut holds: impl FnMut(&Value) -> bool) -> Result<Value> {
        let (deadline, mut last) = (Instant::now() + patience(), Value::Null);
        loop {
            let next =
                self.versions.recv_timeout(deadline.saturating_duration_since(Instant::now()));
            last = next.with_context(|| {
                let (what, status) = (&self.what, &last["status"]);
                format!("{what} never came to the expected state; its last status was {status:#}")
            })?;
            if holds(&last) {
                return Ok(last);
            }
        }
    }
}

/// Whether [`Watch::until`] failed because its watch ended, as when the API server restarts.
pub(super) fn was_cut(error: &anyhow::Error) -> bool {
    error.downcast_ref() == Some(&RecvTimeoutError::Disconnected)
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = match &mut self.source {
            Source::Kubectl(child) => child.kill().and_then(|()| child.wait().map(drop)),
            Source::Connection(connection) => connection.shutdown(Shutdown::Both),
        };
    }
}

//! How often a backend is asked.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{BackendError, Result};

/// A creation follows its task for this long, and then has the machine store its id.
pub const TASK_PATIENCE: Duration = Duration::from_secs(10);

/// How long to wait before asking about a running task again. Its end is noticed at most a twelfth
/// of its duration late.
pub fn task_poll(elapsed: Duration) -> Duration {
    (elapsed / 12).clamp(Duration::from_millis(80), Duration::from_secs(2))
}

/// Repeats a failure to connect or log in for a while, without asking the backend again. However
/// many machines are waiting, the backend then sees one attempt for each pause.
#[derive(Default)]
pub struct RetryPause(Mutex<Option<(BackendError, Instant)>>);

impl RetryPause {
    /// The pause after an outage. Each backend has a longer one for refused credentials.
    pub const OUTAGE: Duration = Duration::from_secs(1);

    /// Fails with the last error while its pause lasts.
    pub fn check(&self) -> Result<()> {
        match &*self.0.lock() {
            Some((error, until)) if Instant::now() < *until => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// Starts a pause, and hands the error back.
    pub fn start(&self, error: BackendError, pause: Duration) -> BackendError {
        *self.0.lock() = Some((error.clone(), Instant::now() + pause));
        error
    }
}

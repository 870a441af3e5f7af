//! How far an import is, in steps so coarse that a status is seldom written.

use std::fmt;

use parking_lot::Mutex;

pub const UPLOADING: &str = "uploading";
pub const COPYING: &str = "copying";

#[derive(Default)]
pub struct Progress(Mutex<Step>);

#[derive(Clone, Copy, Default)]
struct Step {
    name: &'static str,
    done: u64,
    total: Option<u64>,
}

impl Progress {
    pub fn begin(&self, name: &'static str, total: Option<u64>) {
        *self.0.lock() = Step { name, done: 0, total };
    }

    pub fn advance(&self, bytes: usize) {
        self.0.lock().done += bytes as u64;
    }

    /// Whether the content is at hand, and the backend has not yet been sent any of it.
    pub fn is_before_upload(&self) -> bool {
        let step = *self.0.lock();
        [UPLOADING, COPYING].contains(&step.name) && step.done == 0
    }

    pub fn percent(&self) -> Option<u64> {
        let step = *self.0.lock();
        Some((step.done * 100).checked_div(step.total?)?.min(100))
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Step { name, done, .. } = *self.0.lock();
        match (self.percent(), done >> 28 << 8) {
            (Some(percent), _) => write!(formatter, "{name}: {}%", percent / 10 * 10),
            (None, 0) => formatter.write_str(name),
            (None, mib) => write!(formatter, "{name}: {mib} MiB"),
        }
    }
}

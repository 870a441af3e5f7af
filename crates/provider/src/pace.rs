//! How often a running task is asked about.

use std::time::Duration;

/// The end is noticed a twelfth of the task's time late, at worst.
pub fn task_poll(elapsed: Duration) -> Duration {
    (elapsed / 12).clamp(Duration::from_millis(80), Duration::from_secs(2))
}

//! What can befall one call to an API server or a hypervisor.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    /// The call has no effect.
    Request,
    /// The call has its effect, and the caller never hears.
    Reply,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Fault {
    pub loss: Loss,
    /// Whether the caller dies at that moment. Otherwise it gets an error.
    pub is_crash: bool,
}

#[derive(Default)]
pub(crate) struct Faults {
    /// How many of a hundred calls that change something meet a fault.
    pub percent: u8,
    pub injected: u64,
}

impl Faults {
    pub fn draw(&mut self, is_change: bool) -> Option<Fault> {
        // Reads are far more common, and at the same rate no role would ever finish starting.
        let out_of = if is_change { 100 } else { 400 };
        if fastrand::u32(..out_of) >= self.percent.into() {
            return None;
        }
        self.injected += 1;
        let loss = if fastrand::bool() { Loss::Request } else { Loss::Reply };
        Some(Fault { loss, is_crash: fastrand::u8(..if is_change { 6 } else { 24 }) == 0 })
    }
}

/// How long a message is on its way. The rare slow one is what reorders the roles' work.
pub(crate) fn latency() -> Duration {
    Duration::from_millis(fastrand::u64(1..if fastrand::u8(..40) == 0 { 300 } else { 6 }))
}

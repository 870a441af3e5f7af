//! The life cycle of a machine, as a state machine that does no I/O.
//!
//! A reconcile starts from a [`State`] and calls [`decide`] in a loop. Each [`Decision`] names some
//! writes to Kubernetes and then one [`Step`]: a read, an action on the backend, or the end. The
//! executor carries it out, puts the result into the state, and calls [`decide`] again.
//!
//! Each observation of the VM gives a [`Phase`], and each phase has a list of rules, which run in
//! order. `phase.rs` has all of these lists, and is the place to start reading.
//!
//! A rule that needs the result of a read or an action breaks off, and is run again from its start
//! once that result is in the state. So until its last `?`, a rule may change the state only in
//! ways that are safe to repeat.

mod addresses;
mod adopt;
mod claim;
mod consolidate;
mod create;
mod custody;
mod decision;
mod delete;
mod dry_run;
mod edit;
mod failover;
mod first_start;
mod lookup;
mod migrate;
mod phase;
mod power;
mod record;
mod restart;
mod restore;
mod search;
mod snapshot;
mod spec;
mod standby;
mod start;
mod state;
mod status;
#[cfg(test)]
mod tests;
mod user_data;
mod volumes;

use std::ops::ControlFlow::{Break, Continue};

pub use self::custody::{HANDOVER_RETRY, HANDOVER_TIMEOUT};
pub use self::decision::{Action, Decision, ObjectWrite, Outcome, Read, Step, Urgency, Write};
pub use self::dry_run::{PowerReport, power_on_adoption, power_on_edit};
pub use self::phase::Phase;
pub use self::record::Record;
pub use self::spec::Spec;
pub use self::start::{Admission, admit};
pub use self::state::{Clock, Connection, Environment, Facts, Memory, State, VmAndIntent};
pub use self::status::{Report, Shown, report};
pub use self::volumes::report_volumes;

/// What to do next. The result of the last decision must be in `state`.
pub fn decide(state: &mut State, clock: Clock) -> Decision {
    state.clock = clock;
    while let Some((rule, rest)) = state.cursor.rules.split_first() {
        match rule(state) {
            Break(decision) => return decision,
            Continue(writes) => {
                state.cursor = state::Cursor::at(rest);
                if !writes.is_empty() {
                    return Decision { writes, step: Step::Decide };
                }
            }
        }
    }
    Decision { writes: Vec::new(), step: Step::Finish(Outcome::Silent) }
}

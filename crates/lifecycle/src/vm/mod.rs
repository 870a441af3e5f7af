//! The life cycle of a VirtualMachine.
//!
//! One reconcile calls three functions, and the controller does the I/O between them:
//!
//! 1. [`decide`] works out the [`Phase`] from an [`Observation`], and lists the actions for it.
//! 2. [`desired_machine`] builds the machine, once the record is written and the addresses are known.
//! 3. [`status`] describes the result.
//!
//! Only [`authorize_deletion`] can let a provider destroy a VM.

mod addresses;
mod authorize;
mod build;
mod cloud_config;
pub mod cold_migration;
mod converge;
mod decision;
mod delete;
mod dry_run;
mod failover;
mod fence;
#[cfg(test)]
mod fields;
pub mod finalizer_race;
pub mod handover;
mod hooks;
mod machine;
mod machine_view;
mod migrate;
mod observation;
mod phase;
mod place;
mod rebalance;
mod record;
pub mod release;
mod request;
mod reschedule;
mod rescue;
pub mod resolve;
pub mod source;
mod ssh_keys;
mod status;
pub mod targets;
#[cfg(test)]
mod tests;
mod unsupported;
mod update;
pub mod user_data;
mod volumes;

pub use self::authorize::{Authorization, Grounds, authorize_deletion};
pub use self::build::migration_target;
pub use self::decision::{Action, AddressCheck, Decision, Findings, MigrationBlocked, Outcome};
pub use self::dry_run::{DryRun, Foresight, dry_run, dry_run_without_providers, rejections};
pub use self::hooks::vm_of_job;
pub use self::machine::{DesiredMachine, desired_machine};
pub use self::machine_view::{MachineKind, MachineView};
pub use self::migrate::{DEFAULT_CONCURRENCY, retry_delay};
pub use self::observation::{
    Catalog, FreshIds, Observation, Query, Scheduler, SchedulerState, SshKeys, UserData,
};
use self::phase::Phase;
pub use self::phase::is_paused;
pub use self::place::unreported_provider;
pub use self::record::Record;
pub use self::request::best_place;
pub use self::status::status;
pub use self::volumes::earlier_record;

/// Decides what to do next for a VirtualMachine.
///
/// It fails with a [`Query`] if it needs something that only the API server can tell. The caller
/// adds that to the observation and asks again. `scheduler` is consulted at most once, and never
/// before a query.
pub fn decide(seen: &Observation<'_>, scheduler: &impl Scheduler) -> Result<Decision, Query> {
    let decision = match Phase::of(seen)? {
        Phase::Invalid(problem) => Decision::blocked(problem.clone()),
        Phase::Paused => converge::pause(seen),
        Phase::NameConflict => converge::name_conflict(),

        Phase::Unplaced => place::decide(seen, scheduler),
        Phase::Placed(binding, creation) => {
            let decision = update::decide(seen, scheduler, *binding, creation);
            hooks::after_creation(seen, decision.and(source::delete_snapshot(seen)))
        }
        Phase::ColdMigration(binding, creation) => hooks::before_deletion(seen, || {
            cold_migration::proceed(seen, scheduler, *binding, creation)
        }),
        Phase::Rescheduling(machine, binding) => reschedule::proceed(seen, machine, binding),
        Phase::Rescheduled => reschedule::finish(seen),
        Phase::TakingEarlierId(identity) => converge::take_earlier_id(seen, identity),
        Phase::ReplacingMachine(machine, binding, authorization) => {
            converge::replace_machine(machine, binding, authorization)
        }

        Phase::Deleting(machine, binding) => {
            hooks::before_deletion(seen, || delete::delete_machine(seen, machine, binding))
        }
        Phase::DeletingWithoutMachine(binding) => {
            hooks::before_deletion(seen, || delete::recreate_machine(seen, binding))
        }
        Phase::LeavingBehind => delete::leave_behind(),
        Phase::Deleted => delete::finish(seen),
        Phase::Retaining => delete::retain(),
        Phase::Orphaning => delete::orphan(),
    };
    Ok(delete::explain_delay(seen, decision))
}

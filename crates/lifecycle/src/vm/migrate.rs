//! Decides when a VM migrates, and where to. The provider carries the migration out, and
//! [`super::Record::merge`] takes note of how it ended.

use std::sync::Arc;
use std::time::Duration;

use banlieue_api::binding::{Binding, Move};
use banlieue_api::condition::ConditionType::{Migrating, Ready};
use banlieue_api::condition::Status;
use banlieue_api::moving::{MovePhase, MoveReport};
use banlieue_api::sizing::PinnedClass;
use banlieue_api::vm::{MigrationPolicy, VirtualMachineSpec};
use banlieue_scheduler::{Candidate, PlacedVm, Unschedulable, VmInfo, Wait};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::decision::{Decision, MigrationBlocked};
use super::failover;
use super::observation::Observation;
use super::request::{Demand, best_place};
use super::{rebalance, targets};

/// How long a VM must be misplaced before it migrates unasked, so that a label that is missing for
/// a moment migrates nothing.
const GRACE_PERIOD: Duration = Duration::from_secs(10);
/// The delay after a failed migration. It doubles with each failure, up to 32 times.
const FIRST_RETRY: Duration = Duration::from_secs(60);
/// How many VMs may leave one failure domain at once, unless the Provider sets `maxMoves`.
pub const DEFAULT_CONCURRENCY: u32 = 2;

/// Begins a migration unless the VM `may_stay`, and cancels one that is no longer needed.
pub fn reconcile(
    seen: &Observation<'_>,
    binding: &mut Binding,
    wanted: &PinnedClass,
    here: Candidate<'_>,
    may_stay: bool,
    decision: &mut Decision,
) {
    let is_failover_due = failover::is_due(seen, binding, here);
    match &mut binding.moving {
        Some(migration) if migration.fails_over => migration.cancelled |= !is_failover_due,
        None if is_failover_due => match failover::begin(seen, binding, here, decision) {
            Ok(migration) => binding.moving = Some(migration),
            Err(blocked) => decision.findings.migration_blocked = Some(blocked),
        },
        Some(migration) if migration.rebalances => {
            migration.cancelled |= !rebalance::is_wanted(seen, here)
        }
        Some(migration) => migration.cancelled |= may_stay,
        None if is_forbidden(seen) => {}
        None if may_stay => binding.moving = rebalance::begin(seen, binding, here, decision),
        None => match begin(seen, binding, wanted, here, decision) {
            Ok(migration) => binding.moving = Some(migration),
            Err(blocked) => decision.findings.migration_blocked = Some(blocked),
        },
    }
}

pub fn cancel_if_forbidden(seen: &Observation<'_>, binding: &mut Binding) {
    if let Some(migration) = &mut binding.moving {
        migration.cancelled |=
            if migration.fails_over { seen.is_deleting() } else { is_forbidden(seen) };
    }
}

fn is_forbidden(seen: &Observation<'_>) -> bool {
    seen.vm.spec.migration_policy == MigrationPolicy::Never || seen.is_deleting()
}

/// An adopted VM whose drift is only reported migrates automatically only during a drain.
pub fn needs_approval(spec: &VirtualMachineSpec, is_draining: bool) -> bool {
    let is_only_watched = spec.adopt.is_some() && !spec.update_policy.machine.corrects_drift(true);
    spec.migration_policy == MigrationPolicy::Manual || (is_only_watched && !is_draining)
}

fn begin(
    seen: &Observation<'_>,
    binding: &Binding,
    wanted: &PinnedClass,
    here: Candidate<'_>,
    decision: &mut Decision,
) -> Result<Move, MigrationBlocked> {
    let machine = seen.machine.as_ref().filter(|machine| machine.is_at_rest());
    let machine = machine.ok_or(MigrationBlocked::Waiting("waiting for the provider"))?;
    let last = machine.status.last_move.as_ref().filter(|last| last.phase == MovePhase::Failed);
    let refused_by = last.map_or(&[][..], |last| &last.refused_by);
    let held = Demand::held(seen, &binding.class);
    let target =
        choose_target(seen, binding, wanted, &held, here, refused_by).map_err(|unschedulable| {
            decision.waits.push(unschedulable.wait);
            MigrationBlocked::Impossible(format!("it cannot migrate: {}", unschedulable.problem))
        })?;

    let is_draining = seen.is_draining(&binding.placement);
    if !seen.record.is_migration_approved() {
        // A target that was only unsuitable has cost nothing, so one that is untried need not wait.
        let failure =
            last.filter(|it| it.failures > 0 || refused_by.contains(&target.domain().name));
        check_automatic(seen, failure, is_draining, &mut decision.requeue)?;
    }
    if let Some(ready) = machine.status.conditions.get(Ready).filter(|it| it.status != Status::True)
    {
        let message = format!("it cannot migrate while it is not Ready: {}", ready.message);
        return Err(MigrationBlocked::Impossible(message));
    }
    if must_queue(seen, &held.vm_info, here, is_draining) {
        decision.waits.push(Wait::behind(&held.vm_info, here));
        // Nothing wakes this VM when one of the others begins to wait for a restart.
        decision.requeue = Some(FIRST_RETRY);
        return Err(MigrationBlocked::Waiting("waiting for other VMs' migrations to end"));
    }
    let to = targets::resolve(&held.class, binding.placement.image.clone(), target, seen.now);
    Ok(Move::new(seen.fresh.migration.clone(), to))
}

/// The target must fit both classes: the VM arrives as it is, and takes on `wanted` only there.
fn choose_target<'a>(
    seen: &Observation<'_>,
    binding: &Binding,
    wanted: &PinnedClass,
    held: &Demand,
    here: Candidate<'a>,
    refused_by: &[String],
) -> Result<Candidate<'a>, Unschedulable> {
    let mut wanted = Demand::wanted(seen, wanted, &binding.class.volumes);
    Arc::make_mut(&mut wanted.vm_info).add_claimed(&wanted.class, &binding.addresses);
    let failed_at = here.view().places_named(refused_by);
    let target = best_place(wanted.at(seen, &binding.placement), &failed_at, here.view())?;
    banlieue_scheduler::can_change(
        &held.at(seen, &binding.placement),
        &wanted.vm_info.size,
        target,
    )?;
    // The VM keeps the classes that it has only with its own Provider.
    let (needed, kept) = match target.provider_key() == here.provider_key() {
        true => (&wanted, Some(&held.class)),
        false => (held, None),
    };
    banlieue_scheduler::may_use_classes(&needed.at(seen, &binding.placement), kept, target)?;
    Ok(target)
}

pub fn retry_delay(failure: &MoveReport) -> Duration {
    FIRST_RETRY * (1 << failure.failures.saturating_sub(1).min(5))
}

/// Whether the VM may migrate now, though nobody has approved it.
fn check_automatic(
    seen: &Observation<'_>,
    failure: Option<&MoveReport>,
    is_draining: bool,
    requeue: &mut Option<Duration>,
) -> Result<(), MigrationBlocked> {
    let rest_of = |span: Duration, since: &Time| {
        span.checked_sub(seen.now.duration_since(since.0).unsigned_abs())
    };
    if let Some(last) = failure
        && let Some(rest) = rest_of(retry_delay(last), &last.since)
    {
        *requeue = Some(rest);
        return Err(MigrationBlocked::Failed(format!(
            "the migration to {} failed, and the VM is where it was: {}",
            last.failure_domain, last.message
        )));
    }
    if needs_approval(&seen.vm.spec, is_draining) {
        return Err(MigrationBlocked::NeedsApproval);
    }
    // The condition appears when the VM is first found misplaced. If a restore loses it, the wait only begins again.
    let noticed = seen.vm.status.as_ref().and_then(|status| status.conditions.get(Migrating));
    let rest =
        noticed.map_or(Some(GRACE_PERIOD), |it| rest_of(GRACE_PERIOD, &it.last_transition_time));
    *requeue = rest.filter(|_| !is_draining);
    match requeue {
        Some(_) => Err(MigrationBlocked::Waiting("waiting a moment, in case the place fits again")),
        None => Ok(()),
    }
}

/// The VMs that are migrating, but for those whose cold migration may wait for weeks to be confirmed.
fn leaving<'a>(seen: &Observation<'_>, here: Candidate<'a>) -> impl Iterator<Item = &'a PlacedVm> {
    here.view().leaving_vms().filter(|PlacedVm { vm_info, .. }| {
        let machine = seen.catalog.machine(&vm_info.namespace, &vm_info.name);
        machine.is_none_or(|machine| machine.blueprint.settings.migration.is_none())
    })
}

/// How many VMs are on their way out of `here`. One that waits for its restart is not.
pub(super) fn count_running(seen: &Observation<'_>, here: Candidate<'_>) -> usize {
    let is_running = |other: &VmInfo| {
        let report =
            seen.catalog.machine(&other.namespace, &other.name).and_then(|it| it.status.last_move);
        report.is_none_or(|report| report.phase != MovePhase::AwaitingRestart)
    };
    let place = here.place();
    leaving(seen, here).filter(|other| other.place == place && is_running(&other.vm_info)).count()
}

/// Whether other migrations have to end first.
fn must_queue(
    seen: &Observation<'_>,
    vm_info: &VmInfo,
    here: Candidate<'_>,
    is_draining: bool,
) -> bool {
    // Of two VMs that break an anti-affinity rule together, only one has to leave.
    if !is_draining && leaving(seen, here).any(|other| other.vm_info.conflicts_with(vm_info)) {
        return true;
    }
    count_running(seen, here)
        >= here.provider_info().provider.spec.max_moves.unwrap_or(DEFAULT_CONCURRENCY) as usize
}

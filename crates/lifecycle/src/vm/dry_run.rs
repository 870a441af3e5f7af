//! Answers `banlieue plan` and `banlieue explain` with the controller's own decisions.

use banlieue_api::binding::Binding;
use banlieue_api::blueprint::Blueprint;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::sizing::PinnedClass;
use banlieue_scheduler::{ClusterState, Origin, Place};

use super::decision::{Action, Findings};
use super::observation::{Observation, Scheduler, UserData};
use super::request::Demand;
use super::{decide, desired_machine, migrate, place, update};

pub struct DryRun {
    /// With a migration in it if the VM would migrate, once that is approved and its turn has come.
    pub binding: Binding,
    pub needs_approval: bool,
    /// The machine as it would be where the VM is now.
    pub blueprint: Blueprint,
    pub not_applied: Vec<Problem>,
    /// Why the VM would stay in a failure domain that does not suit it.
    pub stranded: Option<Problem>,
}

/// Decides as the controller would, and describes the result instead of acting on it. It fails
/// with the reason if the controller would not get as far as writing the machine.
pub fn dry_run(mut seen: Observation<'_>, scheduler: &impl Scheduler) -> Result<DryRun, Problem> {
    seen.is_machine_live = true;
    seen.is_uninstalling = Some(false);
    seen.user_data = UserData::AssumedUnchanged;
    seen.record.migration_approval = Some("true".into());
    let mut decision = decide(&seen, scheduler).unwrap_or_default();

    let (Some(record), Some(binding), Some(Action::ApplyMachine(failover))) =
        (decision.record().cloned(), decision.binding().cloned(), decision.actions.pop())
    else {
        let unsettled = || Problem::new(Reason::Pending, "it is changing just now; try again");
        return Err(decision.outcome.problem().unwrap_or_else(unsettled));
    };
    seen.record = record;

    let mut findings = decision.findings;
    let mut at_rest = Binding { moving: None, ..binding.clone() };
    // A class that the VM migrates for applies once it has arrived.
    if binding.moving.is_some()
        && let Ok(class) = update::wanted_class(&seen, &binding.class)
    {
        at_rest.class = PinnedClass { volumes: binding.class.volumes.clone(), ..class };
        findings = Findings::default();
    }
    let blueprint = desired_machine(&seen, &at_rest, failover, &mut findings)?.blueprint;
    let blocked = findings.migration_blocked.as_ref().map(|blocked| blocked.problem());
    Ok(DryRun {
        needs_approval: migrate::needs_approval(
            &seen.vm.spec,
            seen.is_draining(&binding.placement),
        ),
        stranded: findings
            .explained_misplacement()
            .or(blocked)
            .filter(|_| binding.moving.is_none()),
        not_applied: findings.not_applied,
        blueprint,
        binding,
    })
}

/// Why each failure domain would reject the VM: as its first place, or else as a migration's target.
pub fn rejections(
    seen: &Observation<'_>,
    cluster_state: &ClusterState,
) -> Result<Vec<(Place, Option<String>)>, Problem> {
    if let Some((binding, _)) = seen.record.merge(seen.machine.as_ref()) {
        let class = update::wanted_class(seen, &binding.class).unwrap_or(binding.class);
        let demand = Demand::held(seen, &class);
        return Ok(banlieue_scheduler::rejections(
            &demand.at(seen, &binding.placement),
            cluster_state,
        ));
    }
    let (class, Some(image)) = place::class_and_image(seen)? else { return Ok(Vec::new()) };
    let demand = Demand::wanted(seen, &class, &[]);
    Ok(banlieue_scheduler::rejections(&demand.request(seen, Origin::Image(&image)), cluster_state))
}

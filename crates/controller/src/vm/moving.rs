//! Decides that a VM moves, and takes note of how the move ended. The provider does the moving.

use std::time::Duration;

use banlieue_api::condition::ConditionType::{Migrating, Ready};
use banlieue_api::condition::{Problem, Reason, Status};
use banlieue_api::identity::random_tag;
use banlieue_api::moving::{MovePhase, MoveReport};
use banlieue_api::names::annotation;
use banlieue_api::pin::{Move, Pin, Traces};
use banlieue_api::sizing::PinnedClass;
use banlieue_api::vm::{MigrationPolicy, VirtualMachine};
use banlieue_runtime::objects::is_deleting;
use banlieue_scheduler::{Candidate, Place, Request, Wait};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use super::place::best_place;
use super::revise::Review;
use super::{Pass, targets};
use crate::machines::MachineView;

/// A label that is lost for a moment moves nothing.
const SETTLING: Duration = Duration::from_secs(10);
/// After a failed move. It doubles with each, up to 32 times.
const FIRST_RETRY: Duration = Duration::from_secs(60);
const MOST_MOVES: u32 = 2;

pub type Standstill = Problem;

pub fn is_approved(vm: &VirtualMachine) -> bool {
    vm.annotations().get(annotation::MIGRATE).is_some_and(|value| value == "true")
}

/// Where a VM is, and whether it is moving, once it exists. Only its machine can tell: a
/// VirtualMachine that was restored or applied again may remember an earlier place.
pub fn settle(own: Pin, machine: &MachineView, of_machine: Pin, traces: &mut Traces) -> Pin {
    let Pin { placement, moving: under_way, .. } = of_machine;
    let Some(mut under_way) = under_way else {
        let is_news = |moving: &Move| {
            Place::of(&own.placement) == Place::of(&placement)
                && machine.status.move_of(&moving.id).is_none()
        };
        return Pin { moving: own.moving.clone().filter(is_news), placement, ..own };
    };
    match machine.status.move_of(&under_way.id) {
        Some(MoveReport { phase: MovePhase::Arrived, intent, .. }) => {
            traces.intent = intent.clone().or(traces.intent.take());
            Pin { placement: under_way.to, moving: None, ..own }
        }
        Some(MoveReport { phase: MovePhase::Failed, .. }) => Pin { placement, moving: None, ..own },
        _ => {
            under_way.cancelled |=
                own.moving.as_ref().is_some_and(|own| own.id == under_way.id && own.cancelled);
            Pin { placement, moving: Some(under_way), ..own }
        }
    }
}

fn rest_of(span: Duration, since: &Time) -> Option<Duration> {
    span.checked_sub(banlieue_api::env::now().duration_since(since.0).unsigned_abs())
}

impl Pass<'_> {
    /// Begins a move if there is a `misfit`, and calls one off if there is none any more.
    pub(super) fn steer(
        &self,
        pin: &mut Pin,
        wanted: &PinnedClass,
        misfit: Option<Problem>,
        here: Candidate<'_>,
        review: &mut Review,
        waits: &mut Vec<Wait>,
    ) {
        match (&mut pin.moving, misfit) {
            (Some(moving), None) => moving.cancelled = true,
            (None, Some(_))
                if self.vm.spec.migration_policy != MigrationPolicy::Never
                    && !is_deleting(&self.vm) =>
            {
                match self.plan_move(pin, wanted, here, review, waits) {
                    Ok(moving) => pin.moving = Some(moving),
                    Err(standstill) => review.standstill = Some(standstill),
                }
            }
            _ => {}
        }
    }

    /// Whether the annotation that names a migration's target has had its effect. One that cannot be
    /// met gives way to a drain, which it would otherwise hold up.
    pub(super) fn is_request_over(&self, pin: &Pin) -> bool {
        let (annotations, here) = (self.vm.annotations(), &pin.placement.failure_domain);
        let Some(target) = annotations.get(annotation::MIGRATE_TO).filter(|_| pin.moving.is_none())
        else {
            return false;
        };
        let standstill = self.findings.review.standstill.as_ref();
        let provider = self
            .context
            .providers
            .get(&banlieue_runtime::key(&self.namespace, &pin.placement.provider));
        let blocks_drain = standstill
            .is_some_and(|standstill| standstill.reason == Reason::MoveImpossible)
            && provider.is_some_and(|provider| provider.draining().any(|domain| domain == here));
        target == here || annotations.contains_key(annotation::MOVE) || blocks_drain
    }

    pub(super) fn call_off_if_unwanted(&self, pin: &mut Pin) {
        if let Some(moving) = &mut pin.moving {
            moving.cancelled |=
                self.vm.spec.migration_policy == MigrationPolicy::Never || is_deleting(&self.vm);
        }
    }

    fn plan_move(
        &self,
        pin: &Pin,
        wanted: &PinnedClass,
        here: Candidate<'_>,
        review: &mut Review,
        waits: &mut Vec<Wait>,
    ) -> Result<Move, Standstill> {
        let waiting = |message: &str| Problem::new(Reason::Pending, message);
        let machine = self.findings.machine.as_ref().filter(|machine| machine.is_at_rest());
        let machine = machine.ok_or_else(|| waiting("waiting for the provider"))?;
        let failure =
            machine.status.last_move.as_ref().filter(|last| last.phase == MovePhase::Failed);
        let estate = here.estate();

        let (shape, held) = (self.asking_shape(wanted, &pin.class.volumes), self.shape(&pin.class));
        let failed_at = estate
            .candidates()
            .filter(|place| failure.is_some_and(|last| last.failure_domain == place.domain().name));
        let refused_by: Vec<_> = failed_at.map(Candidate::place).collect();
        let request = Request { refused_by: &refused_by, ..self.request(&shape, &pin.placement) };
        // It arrives as it is, and takes on a new class only there.
        let target = best_place(&request, estate).and_then(|target| {
            banlieue_scheduler::can_change(
                &self.request(&held, &pin.placement),
                &shape.tenant.size,
                target,
            )
            .map(|()| target)
        });
        let target = target.map_err(|unfit| {
            waits.push(unfit.wait);
            Problem::new(Reason::MoveImpossible, format!("it cannot move: {}", unfit.problem))
        })?;

        let provider = &here.site().provider;
        let is_draining = provider.draining().any(|name| name == here.domain().name);
        if let Some((last, rest)) = failure.filter(|_| !is_approved(&self.vm)).and_then(|last| {
            Some((
                last,
                rest_of(FIRST_RETRY * (1 << last.failures.saturating_sub(1).min(5)), &last.since)?,
            ))
        }) {
            review.recheck = Some(rest);
            let message = format!(
                "the move to {} failed, and the VM is where it was: {}",
                last.failure_domain, last.message
            );
            return Err(Problem::new(Reason::MoveFailed, message));
        }
        if !is_approved(&self.vm) {
            self.check_unasked(is_draining, review)?;
        }
        if let Some(ready) =
            machine.status.conditions.get(Ready).filter(|ready| ready.status != Status::True)
        {
            return Err(Problem::new(
                Reason::MoveImpossible,
                format!("it cannot move while it is not Ready: {}", ready.message),
            ));
        }

        // Of two VMs that must part, one moves.
        let place = here.place();
        let leaving: Vec<_> = estate.occupants().filter(|other| other.is_leaving).collect();
        let is_under_way = |name: &str| {
            let report = self
                .context
                .machines
                .cached(&self.namespace, name)
                .and_then(|other| other.status.last_move);
            report.is_none_or(|report| report.phase != MovePhase::AwaitingRestart)
        };
        let from_here = leaving
            .iter()
            .filter(|other| other.place == place && is_under_way(&other.tenant.name))
            .count();
        let is_parting =
            !is_draining && leaving.iter().any(|other| other.tenant.shuns(&held.tenant));
        if is_parting || from_here >= provider.spec.max_moves.unwrap_or(MOST_MOVES) as usize {
            waits.push(Wait::behind(&held.tenant, here));
            // Nothing announces that one of them has come to wait for a restart.
            review.recheck = Some(FIRST_RETRY);
            return Err(waiting("waiting for other VMs' moves to end"));
        }
        let to = targets::resolve(&held.class, pin.placement.image.clone(), target);
        Ok(Move { id: random_tag(), to, cancelled: false })
    }

    pub(super) fn needs_approval(&self, is_draining: bool) -> bool {
        let spec = &self.vm.spec;
        let is_only_watched =
            spec.adopt.is_some() && !spec.update_policy.machine.corrects_drift(true);
        spec.migration_policy == MigrationPolicy::Manual || (is_only_watched && !is_draining)
    }

    /// Whether the VM may move with nobody's approval.
    fn check_unasked(&self, is_draining: bool, review: &mut Review) -> Result<(), Standstill> {
        if self.needs_approval(is_draining) {
            let message =
                format!("to let it move once, annotate it with {}=true", annotation::MIGRATE);
            return Err(Problem::new(Reason::MoveNeedsApproval, message));
        }
        let noticed = self.vm.status.as_ref().and_then(|status| status.conditions.get(Migrating));
        let rest = noticed
            .map_or(Some(SETTLING), |noticed| rest_of(SETTLING, &noticed.last_transition_time));
        review.recheck = rest.filter(|_| !is_draining);
        match review.recheck {
            Some(_) => {
                Err(Problem::new(Reason::Pending, "waiting a moment, in case the place fits again"))
            }
            None => Ok(()),
        }
    }
}

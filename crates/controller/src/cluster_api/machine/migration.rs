//! Migrates Cluster API's machines off a failure domain that is being drained.

use std::sync::Arc;
use std::time::Duration;

use banlieue_api::binding::{Binding, Move};
use banlieue_api::blueprint::Machine;
use banlieue_api::cluster_api::label::CONTROL_PLANE;
use banlieue_api::condition::ConditionType::Migrating;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::random_tag;
use banlieue_api::infrastructure::machine::MachineState;
use banlieue_api::moving::{MovePhase, MoveTarget};
use banlieue_api::names::{annotation, label};
use banlieue_api::selector::{Operator, Requirement, Selector};
use banlieue_lifecycle::vm::{
    DEFAULT_CONCURRENCY, MachineView, best_place, migration_target, retry_delay, targets,
};
use banlieue_runtime::{Error, Next, key};
use banlieue_scheduler::{Origin, Place, Request, Unschedulable, View, VmInfo, Wait};
use kube::ResourceExt;

use super::MachineReconciler;
use crate::cluster_api::place::rules;

impl<M: Machine> MachineReconciler<'_, M> {
    fn is_draining(&self, Binding { placement, .. }: &Binding) -> bool {
        let provider = self
            .shared
            .context
            .providers
            .get(&key(&placement.provider_namespace, &placement.provider));
        provider.is_some_and(|it| it.draining().any(|name| name == placement.failure_domain))
    }

    /// Takes note of how a migration has ended, and cancels one whose drain has.
    pub(super) async fn follow_migration(&mut self) -> Result<(), Error> {
        let MachineView { binding, status, blueprint, .. } = MachineView::of(&self.machine);
        let Some((mut binding, target)) = binding.zip(blueprint.settings.move_to.as_ref()) else {
            return Ok(());
        };
        let Some(moving) = binding.moving.take() else { return Ok(()) };
        let mut machine = self.machine.clone();
        match status.move_of(&moving.id) {
            Some(report) if report.phase == MovePhase::Arrived => {
                machine.take_placement(M::from_blueprint(&blueprint.moved(target))?);
                let intent =
                    report.intent.clone().map(|intent| (annotation::INTENT.into(), intent));
                machine.annotations_mut().extend(intent);
                binding.placement = moving.to;
            }
            Some(report) if report.phase == MovePhase::Failed => {}
            _ if moving.cancelled || self.is_draining(&binding) => return Ok(()),
            _ => binding.moving = Some(Move { cancelled: true, ..moving }),
        }
        self.write_binding(machine, &binding).await
    }

    pub(super) async fn leave_drained_host(&mut self) -> Result<(), Error> {
        let machine = MachineView::of(&self.machine);
        let binding = machine.binding.as_ref().filter(|_| machine.creation.provider_id.is_some());
        let progress = match binding {
            Some(Binding { moving: Some(moving), .. }) => {
                Some(Ok(moving.to.failure_domain.clone()))
            }
            Some(binding) if self.is_draining(binding) => {
                match self.choose_target(&machine, binding) {
                    Ok(Some(binding)) => {
                        return self.write_binding(self.machine.clone(), &binding).await;
                    }
                    Ok(None) => return Ok(()),
                    Err(problem) => Some(Err(problem)),
                }
            }
            _ => None,
        };
        self.edit_status(|status| match progress {
            Some(Ok(to)) => {
                status.conditions.set_true(Migrating, Reason::Moving, &format!("migrating to {to}"))
            }
            Some(Err(problem)) => status.conditions.set_false(Migrating, &problem),
            None => status.conditions.remove(Migrating),
        })
        .await
    }

    /// The binding with a migration in it, or `None` until the machine's status is current.
    fn choose_target(
        &mut self,
        machine: &MachineView,
        binding: &Binding,
    ) -> Result<Option<Binding>, Problem> {
        if !machine.is_at_rest() {
            return Ok(None);
        }
        if !machine.is(MachineState::Ready) {
            return Err(Problem::new(
                Reason::MoveImpossible,
                "it cannot migrate while it is not Ready",
            ));
        }
        let last = machine.status.last_move.as_ref().filter(|last| last.phase == MovePhase::Failed);
        if let Some(last) = last
            && let Some(rest) = retry_delay(last)
                .checked_sub(banlieue_api::env::now().duration_since(last.since.0).unsigned_abs())
        {
            self.next = Next::After(rest);
            let message =
                format!("the migration to {} failed: {}", last.failure_domain, last.message);
            return Err(Problem::new(Reason::MoveFailed, message));
        }
        let rules = rules(self.machine.labels().clone(), self.allowed_domains()?);
        let vm_info =
            Arc::new(VmInfo { rules, ..VmInfo::of_machine(&self.machine, &binding.class.spec) });
        let refusals = last.map_or(&[][..], |last| &last.refused_by);
        let choose = |view: &View| begin(view, binding, &vm_info, M::CHANGES_PROVIDER, refusals);
        let reserved = self.shared.context.placements.reserve_machine(&self.machine, choose)?;
        if reserved.is_none() {
            self.next = Next::After(Duration::from_secs(1));
        }
        Ok(reserved)
    }

    /// A Machine's own `failureDomain` is left out, since that is the one to leave.
    fn allowed_domains(&self) -> Result<Selector, Problem> {
        let (owner, cluster) = self.owners.ready(&self.machine)?;
        let offer = self.offer(&cluster)?;
        let providers =
            self.shared.providers(&self.machine.namespace().unwrap_or_default(), &offer);
        let names = providers.iter().flat_map(|it| it.failure_domains()).map(|it| it.name.clone());
        let of_role = offer
            .control_plane_failure_domain_selector
            .filter(|_| owner.labels().contains_key(CONTROL_PLANE));
        let mut selector = of_role.unwrap_or_default();
        let in_cluster = Requirement {
            key: label::NAME.into(),
            operator: Operator::In,
            values: names.collect(),
        };
        selector.match_expressions.push(in_cluster);
        Ok(selector)
    }

    async fn write_binding(&mut self, mut machine: M, binding: &Binding) -> Result<(), Error> {
        let mut blueprint = machine.blueprint();
        // Nothing restarts a node, so a migration must not wait for that.
        let target = |moving| MoveTarget {
            live_only: true,
            ..migration_target(&binding.class.spec, moving)
        };
        blueprint.settings.move_to = binding.moving.as_ref().map(target);
        machine.take_placement(M::from_blueprint(&blueprint)?);
        for (key, value) in Binding::annotations(Some(binding)) {
            match value {
                Some(value) => machine.annotations_mut().insert(key.into(), value),
                None => machine.annotations_mut().remove(key),
            };
        }
        let params = self.shared.context.manager.post_params();
        let written = self.api().replace(&machine.name_any(), &params, &machine).await?;
        self.take_written(written);
        Ok(())
    }
}

fn begin(
    view: &View,
    binding: &Binding,
    vm_info: &Arc<VmInfo>,
    changes_provider: bool,
    refusals: &[String],
) -> Result<Binding, Unschedulable> {
    let (placement, class) = (&binding.placement, &binding.class.spec);
    let place = Place::of(placement);
    if let Some(here) = view.candidate(&place) {
        let limit = here.provider_info().provider.spec.max_moves.unwrap_or(DEFAULT_CONCURRENCY);
        if view.leaving_vms().filter(|other| other.place == place).count() >= limit as usize {
            let problem = Problem::new(Reason::Pending, "waiting for other VMs' migrations to end");
            return Err(Unschedulable { problem, wait: Wait::behind(vm_info, here) });
        }
    }
    let origin = Origin::Placed { placement, changes_provider, fails_over: false };
    let target = best_place(
        Request { vm_info, class, origin, refused_by: &[] },
        &view.places_named(refusals),
        view,
    )?;
    let to = targets::resolve(class, placement.image.clone(), target, banlieue_api::env::now());
    Ok(Binding { moving: Some(Move::new(random_tag(), to)), ..binding.clone() })
}

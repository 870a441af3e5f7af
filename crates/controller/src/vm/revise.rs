//! Brings a placed VM's pin in line with its spec, as far as its place allows.

use banlieue_runtime::key;
use std::sync::Arc;
use std::time::Duration;

use banlieue_api::availability::Failover;
use banlieue_api::change::ClassPolicy;
use banlieue_api::class::VMClassSpec;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::pin::{Pin, Placement, Traces};
use banlieue_api::sizing::PinnedClass;
use banlieue_api::vm::MigrationPolicy;
use banlieue_scheduler::{Candidate, Estate, Origin, Place, Request, Size, Tenant, Unfit, Wait};
use kube::runtime::reflector::ObjectRef;

use super::moving::Standstill;
use super::{Pass, Stop, resolve, targets};

/// What looking at a pin again has shown.
#[derive(Default)]
pub struct Review {
    pub misplacement: Option<Problem>,
    pub not_applied: Vec<Problem>,
    /// Why a VM that should move does not.
    pub standstill: Option<Standstill>,
    pub recheck: Option<Duration>,
}

/// A VM as it is with one class.
pub struct Shape {
    pub class: VMClassSpec,
    pub tenant: Arc<Tenant>,
}

fn has_unclaimed(place: &Candidate<'_>, vm: &String) -> bool {
    place.site().provider.status.as_ref().is_some_and(|status| status.unclaimed_vms.contains(vm))
}

impl Pass<'_> {
    pub(super) fn revise(&mut self, pin: Pin, traces: &Traces) -> Result<Pin, Stop> {
        let mut review = Review::default();
        let mut wanted = self.wanted_class(&pin.class).unwrap_or_else(|problem| {
            review.not_applied.push(problem);
            pin.class.clone()
        });
        let is_made = traces.provider_id.is_some();
        let revised = self.context.placements.amend(&self.vm, |estate, waits| {
            let mut pin = pin;
            review.not_applied.extend(self.add_volumes(&mut wanted, &pin.class, estate, waits));
            self.follow(&mut pin, estate);
            if let Some(here) = estate.candidate(&Place::of(&pin.placement)) {
                let misfit = self.fit(&mut pin, &wanted, here, is_made, &mut review, waits);
                if is_made {
                    self.steer(&mut pin, &wanted, misfit, here, &mut review, waits);
                }
            } else {
                waits.push(Wait::new(&self.shape(&pin.class).tenant));
                review.not_applied.push(self.unknown_place(&pin.placement));
            }
            self.call_off_if_unwanted(&mut pin);
            pin
        });
        if self.vm.spec.migration_policy == MigrationPolicy::Never {
            review.misplacement = None;
        }
        self.findings.review = review;
        revised.ok_or(Stop::Outdated)
    }

    /// Without its place, no edit of a VM's size, volumes or placement can be checked.
    fn unknown_place(&self, placement: &Placement) -> Problem {
        let (name, class) = (&placement.provider, &placement.provider_class);
        let (reason, missing) = match self.context.providers.get(&key(&self.namespace, name)) {
            None => (Reason::ProviderNotFound, format!("Provider {name}")),
            Some(provider)
                if provider
                    .backend(self.context.provider_classes.get(&ObjectRef::new(class)).as_deref())
                    .is_none() =>
            {
                (Reason::ProviderClassNotFound, format!("ProviderClass {class}"))
            }
            Some(_) => (
                Reason::PlacementInvalid,
                format!("failure domain {} of Provider {name}", placement.failure_domain),
            ),
        };
        Problem::new(
            reason,
            format!(
                "edits to the class, overrides, volumes and placement wait until {missing} is there"
            ),
        )
    }

    pub(super) fn wanted_class(&self, pinned: &PinnedClass) -> Result<PinnedClass, Problem> {
        let spec = &self.vm.spec;
        let name = &spec.class_ref.name;
        let class = match self.context.classes.get(&ObjectRef::new(name)) {
            _ if *name != pinned.name => resolve::class(self.context, name)?.spec.clone(),
            Some(class) if spec.update_policy.class == ClassPolicy::Follow => class.spec.clone(),
            _ => pinned.spec.clone(),
        };
        resolve::check_overrides(spec, &class)?;
        Ok(PinnedClass::new(name, &class, spec))
    }

    /// A VM that the backend or a person has moved counts where it is.
    fn follow(&self, pin: &mut Pin, estate: &Estate) {
        let seen = self.seen_place(&pin.placement, estate).filter(|_| pin.moving.is_none());
        let seen = seen.filter(|seen| *seen != Place::of(&pin.placement));
        let Some(place) = seen.and_then(|seen| estate.candidate(&seen)) else { return };
        let mut there =
            targets::resolve(&pin.class.effective(), pin.placement.image.clone(), place);
        // A class that has no target there keeps the one that it had.
        let Placement { mut storage, mut networks, scheduled_at, .. } = pin.placement.clone();
        storage.append(&mut there.storage);
        networks.append(&mut there.networks);
        pin.placement = Placement { storage, networks, scheduled_at, ..there };
    }

    fn seen_place(&self, named: &Placement, estate: &Estate) -> Option<Place> {
        // No provider searches for the VM if a backup names a host that has since been retired, or
        // is from before the VM was made.
        let is_retired =
            self.context.providers.get(&key(&self.namespace, &named.provider)).is_none();
        if is_retired || self.is_unmade_with_no_machine() {
            let has_it = |place: &Candidate<'_>| {
                place.site().backend == named.backend && has_unclaimed(place, &self.name)
            };
            let changes_provider =
                self.context.machines.kind(&named.backend).ok()?.changes_provider();
            let place = estate
                .candidates()
                .filter(has_it)
                .map(Candidate::place)
                .min_by_key(|place| place.provider != named.provider);
            return place.filter(|_| changes_provider);
        }
        let machine = self.findings.machine.as_ref()?;
        let (provider, domain) = match machine.found_elsewhere() {
            Some(found) => (&found.provider_name, &found.failure_domain),
            None => (&named.provider, machine.status.failure_domain.as_ref()?),
        };
        machine.is_at_rest().then(|| Place { provider: provider.clone(), domain: domain.clone() })
    }

    /// Takes on `wanted` if it fits. Gives why the VM would be better off elsewhere.
    fn fit(
        &self,
        pin: &mut Pin,
        wanted: &PinnedClass,
        here: Candidate<'_>,
        is_made: bool,
        review: &mut Review,
        waits: &mut Vec<Wait>,
    ) -> Option<Problem> {
        let mut note = |Unfit { problem, wait }| {
            waits.push(wait);
            problem
        };
        let mut outgrown = None;
        if *wanted != pin.class {
            let (shape, held) =
                (self.asking_shape(wanted, &pin.class.volumes), Size::of(&pin.class.effective()));
            outgrown =
                banlieue_scheduler::can_change(&self.request(&shape, &pin.placement), &held, here)
                    .err()
                    .map(&mut note);
            match &outgrown {
                Some(problem) => review.not_applied.push(problem.clone()),
                None if pin.moving.is_some() => review.not_applied.push(Problem::new(
                    Reason::Pending,
                    "the class and overrides apply after the move",
                )),
                None => pin.class = wanted.clone(),
            }
        }

        // What does not fit must not keep a volume from being detached.
        if pin.moving.is_none() {
            pin.class
                .volumes
                .retain(|held| wanted.volumes.iter().any(|volume| volume.name == held.name));
        }
        let shape = self.shape(&pin.class);
        let misfit = banlieue_scheduler::still_fits(&self.request(&shape, &pin.placement), here)
            .err()
            .map(note);
        let image = self
            .vm
            .spec
            .image_name()
            .and_then(|name| self.context.images.get(&ObjectRef::new(name)));
        let image = image.and_then(|image| targets::image(&image, &self.namespace, here));
        let current = targets::resolve(
            &shape.class,
            image.unwrap_or_else(|| pin.placement.image.clone()),
            here,
        );
        // A VM that the backend has, though no record says so, was made from what the pin names.
        let exists = is_made || has_unclaimed(&here, &self.name);
        let remapped = targets::take_over(&mut pin.placement, current, !exists && misfit.is_none());
        review.misplacement = misfit.clone().or(remapped);
        misfit.or(outgrown)
    }

    /// What the hypervisor must know to restart a highly available VM.
    pub(super) fn failover(&self, pin: &Pin) -> Option<Failover> {
        let shape = pin.class.spec.high_availability.enabled.then(|| self.shape(&pin.class))?;
        let request = self.request(&shape, &pin.placement);
        self.context
            .placements
            .consider(&self.vm, |estate| Ok(banlieue_scheduler::failover(&request, pin, estate)))
            .ok()
    }

    pub(super) fn shape(&self, class: &PinnedClass) -> Shape {
        let class = class.effective();
        Shape { tenant: Arc::new(Tenant::of(&self.vm, &class)), class }
    }

    pub(super) fn request<'a>(&'a self, shape: &'a Shape, placement: &'a Placement) -> Request<'a> {
        let changes_provider = self
            .context
            .machines
            .kind(&placement.backend)
            .is_ok_and(|kind| kind.changes_provider());
        let origin = Origin::Placed { placement, changes_provider };
        Request {
            namespace: &self.namespace,
            tenant: &shape.tenant,
            class: &shape.class,
            origin,
            refused_by: &[],
        }
    }
}

//! Finds a new VM its place, and turns that into a pin.

use banlieue_api::pin::Traces;
use std::sync::Arc;
use std::time::Duration;

use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::Identity;
use banlieue_api::image::VMImage;
use banlieue_api::pin::{Pin, Placement};
use banlieue_api::selector::Selector;
use banlieue_api::sizing::PinnedClass;
use banlieue_api::vm::Adopt;
use banlieue_scheduler::{Candidate, Estate, Origin, Request, Site, Tenant, Unfit, Wait};
use kube::ResourceExt;

use super::revise::Shape;
use super::{Pass, Stop, resolve, targets};

/// How long a Provider that is added to a working namespace may take to say which VMs it already holds.
const FIRST_REPORT: Duration = Duration::from_secs(30);

/// Providers that were created within this time count as applied together.
const TOGETHER: Duration = Duration::from_secs(600);

/// A Provider that has yet to say which VMs it holds, and how long to wait for it.
///
/// One that came together with the first Provider is waited for without end. The cluster may have
/// been rebuilt, and a VM that runs there would be made a second time, blank.
fn unreported<'a>(sites: &'a [Site], selector: &Selector) -> Option<(&'a str, Duration)> {
    let created = |site: &Site| Some(site.provider.creation_timestamp()?.0);
    let first = sites.iter().filter_map(created).min()?;
    // With one Provider there is no wrong place, and the scheduler can say what it waits for.
    let silent =
        sites.iter().filter(|site| sites.len() > 1 && site.provider.failure_domains().is_empty());
    silent.filter(|site| selector.matches(site.provider.labels())).find_map(|site| {
        let created = created(site)?;
        let age = match created.duration_since(first).unsigned_abs() < TOGETHER {
            true => Duration::ZERO,
            false => banlieue_api::env::now().duration_since(created).unsigned_abs(),
        };
        Some((site.name(), FIRST_REPORT.checked_sub(age)?))
    })
}

fn waiting_for_report(provider: &str) -> String {
    format!(
        "waiting for Provider {provider} to report which VMs it has; if it cannot, fix or delete it"
    )
}

impl Pass<'_> {
    pub(super) fn is_unmade_with_no_machine(&self) -> bool {
        self.findings.machine.is_none()
            && self.vm.spec.adopt.is_none()
            && Traces::of_vm(&self.vm).provider_id.is_none()
    }

    /// A backup may show a VM as placed and not yet made, though it has been made and migrated since.
    pub(super) fn await_first_reports(&self) -> Result<(), Stop> {
        if !self.is_unmade_with_no_machine() {
            return Ok(());
        }
        let silent = self.context.placements.look_at(&self.namespace, |estate| {
            unreported(estate.sites(), &self.vm.spec.placement.provider_selector)
                .map(|(name, _)| waiting_for_report(name))
        });
        silent.map_or(Ok(()), |message| {
            Err(Stop::Delayed(Problem::new(Reason::Scheduling, message), FIRST_REPORT / 10))
        })
    }

    /// The class, with its volumes, and the image of a VM that has no place yet.
    pub(super) fn first_class(&self) -> Result<(PinnedClass, Option<Arc<VMImage>>), Problem> {
        let (mut class, image) = resolve::references(self.context, &self.vm)?;
        let volumes = self.vm.spec.volumes.iter().map(|volume| self.new_volume(&volume.name));
        class.volumes = volumes.collect::<Result<_, _>>()?;
        Ok((class, image))
    }

    pub(super) fn place(&self, class: &PinnedClass, image: Option<&VMImage>) -> Result<Pin, Stop> {
        let (refused_by, mut delay) = (self.refused_by(), None);
        let Shape { class: effective, tenant } = self.asking_shape(class, &[]);
        let unfit = |reason, message| Unfit {
            problem: Problem::new(reason, message),
            wait: Wait::new(&tenant),
        };
        let reserved = self.context.placements.reserve(&self.vm, |estate| {
            let placement = match (&self.vm.spec.adopt, image) {
                (Some(adopt), _) => self.place_adopted(adopt, class, &tenant, image, estate)?,
                (None, None) => {
                    return Err(unfit(Reason::ImageNotFound, "imageRef is not set".into()));
                }
                (None, Some(image)) => {
                    if let Some((name, rest)) =
                        unreported(estate.sites(), &tenant.rules.provider_selector)
                    {
                        delay = Some(rest);
                        return Err(unfit(Reason::Scheduling, waiting_for_report(name)));
                    }
                    let (namespace, origin) = (&*self.namespace, Origin::Image(image));
                    let request = Request {
                        namespace,
                        tenant: &tenant,
                        class: &effective,
                        origin,
                        refused_by: &refused_by,
                    };
                    let place = best_place(&request, estate)?;
                    let no_source =
                        || unfit(Reason::ImageNotReady, "the image has no source there".into());
                    targets::resolve(
                        &effective,
                        targets::image(image, namespace, place).ok_or_else(no_source)?,
                        place,
                    )
                }
            };
            let identity = Identity::of(&self.vm)
                .unwrap_or_else(|| Identity::issue(&self.namespace, &self.name));
            Ok(Pin {
                identity,
                class: class.clone(),
                placement,
                moving: None,
                addresses: Default::default(),
            })
        });
        match (reserved, delay) {
            (Err(problem), Some(delay)) => Err(Stop::Delayed(problem, delay)),
            (reserved, _) => reserved?.ok_or(Stop::Outdated),
        }
    }

    /// The VM is somewhere already, and needs no room. Any failure domain that has its classes will
    /// do until the provider says which one it is in.
    fn place_adopted(
        &self,
        adopt: &Adopt,
        class: &PinnedClass,
        tenant: &Arc<Tenant>,
        image: Option<&VMImage>,
        estate: &Estate,
    ) -> Result<Placement, Unfit> {
        let (class, namespace) = (&class.effective(), &*self.namespace);
        let message = format!("waiting for Provider {} to report", adopt.provider_name);
        let mut verdict = Err(Unfit {
            problem: Problem::new(Reason::ProviderNotFound, message),
            wait: Wait::new(tenant),
        });
        for place in estate.candidates().filter(|place| place.site().name() == adopt.provider_name)
        {
            let image = image.and_then(|image| targets::image(image, namespace, place));
            let placement = targets::resolve(
                class,
                image.unwrap_or_else(|| targets::adopted_image(&adopt.id, place)),
                place,
            );
            let origin = Origin::Placed { placement: &placement, changes_provider: false };
            let request = Request { namespace, tenant, class, origin, refused_by: &[] };
            verdict =
                banlieue_scheduler::can_change(&request, &tenant.size, place).map(|()| placement);
            if verdict.is_ok() {
                break;
            }
        }
        verdict
    }
}

/// A place that has refused the VM may do better by now, and is better than none.
pub fn best_place<'a>(request: &Request<'_>, estate: &'a Estate) -> Result<Candidate<'a>, Unfit> {
    match banlieue_scheduler::place(request, estate) {
        Err(_) if !request.refused_by.is_empty() => {
            banlieue_scheduler::place(&Request { refused_by: &[], ..*request }, estate)
        }
        first_choice => first_choice,
    }
}

#[cfg(test)]
mod tests {
    use banlieue_api::provider::{Provider, ProviderStatus};
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

    use super::*;

    fn site(name: &str, age: u64, has_reported: bool) -> Site {
        let mut provider = Provider::new(name, Default::default());
        provider.metadata.creation_timestamp =
            Some(Time(banlieue_api::env::now() - Duration::from_secs(age)));
        let failure_domains = Vec::from_iter(has_reported.then(Default::default));
        provider.status = Some(ProviderStatus { failure_domains, ..Default::default() });
        Site { provider: Arc::new(provider), backend: "libvirt".into() }
    }

    #[test]
    fn a_silent_provider_of_a_rebuilt_cluster_is_waited_for_and_a_later_one_only_briefly() {
        let waits = |age| {
            unreported(&[site("up", 9000, true), site("down", age, false)], &Selector::default())
                .is_some()
        };
        assert_eq!([8990, 3000, 5].map(waits), [true, false, true]);
    }
}

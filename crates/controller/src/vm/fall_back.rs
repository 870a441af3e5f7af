//! Takes a VM that never ran away from a backend that has no room for it, or whose provider has stopped.
//!
//! The machine is doomed, the refusal is written on the VirtualMachine, the machine is deleted, and
//! once it has gone the pin is dropped. Each step shows that the one before it was done.

use banlieue_api::condition::{ConditionType, Problem, Reason};
use banlieue_api::identity::Identity;
use banlieue_api::names::annotation;
use banlieue_api::pin::{Pin, Refusal, Traces};
use banlieue_api::stored;
use banlieue_api::vm::VirtualMachine;
use banlieue_scheduler::{Origin, Place, Request};
use k8s_openapi::jiff::SignedDuration;
use serde_json::{Value, json};

use super::{Pass, Stop, resolve};
use crate::machines::MachineView;

/// After this many moves, a VM waits for room where it is.
const MOST_MOVES: usize = 3;
/// A provider withdraws its offer sooner, unless it has died.
const FRESH_OFFER: SignedDuration = SignedDuration::from_secs(60);

impl Pass<'_> {
    /// Returns `Ok` if no move is under way.
    pub(super) async fn fall_back(&mut self) -> Result<(), Stop> {
        let Some(identity) = Identity::of(&self.vm) else { return Ok(()) };
        let mut refusals = Refusal::all_of(&self.vm);
        let is_recorded = refusals.iter().any(|refusal| refusal.id == identity.id);
        let Some(machine) = self.findings.machine.clone() else {
            return if is_recorded { self.drop_pin().await } else { Ok(()) };
        };
        let Some(pin) = machine.pin.as_ref().filter(|pin| pin.identity == identity) else {
            return Ok(());
        };
        let place = Place::of(&pin.placement);

        if !(is_recorded && machine.doomed) {
            let Some(cause) = refusal_of(&self.vm, &machine) else { return Ok(()) };
            if !machine.doomed {
                if refusals.len() >= MOST_MOVES || machine.deleting || !self.fits_elsewhere(pin) {
                    return Ok(());
                }
                // The version check proves that the provider has not got any further since.
                let kind = self.context.machines.kind(machine.backend)?;
                kind.annotate(&machine.meta, json!({annotation::DESTROY: identity.id})).await?;
            }
            let Place { provider, domain } = place.clone();
            refusals.push(Refusal {
                id: identity.id,
                provider_namespace: self.namespace.clone(),
                provider,
                failure_domain: domain,
            });
            let refusals = stored::write(&refusals);
            self.patch_vm(json!({"annotations": {annotation::REFUSALS: refusals}})).await?;
            let note =
                format!("{} cannot take the VM, so it goes elsewhere: {cause}", place.domain);
            self.context.role.events.normal(&self.vm, "Rescheduling", &note).await;
        }
        if machine.doomed {
            self.dismiss(&machine, pin, false).await?;
        }
        let message = format!(
            "waiting for Provider {} to clear up in {}, which could not take the VM",
            place.provider, place.domain
        );
        Err(Problem::new(Reason::Scheduling, message).into())
    }

    /// The places that have refused this VM.
    pub(super) fn refused_by(&self) -> Vec<Place> {
        let place =
            |refusal: Refusal| Place { provider: refusal.provider, domain: refusal.failure_domain };
        Refusal::all_of(&self.vm).into_iter().map(place).collect()
    }

    fn fits_elsewhere(&self, pin: &Pin) -> bool {
        let Ok((class, Some(image))) = resolve::references(self.context, &self.vm) else {
            return false;
        };
        let mut refused_by = self.refused_by();
        refused_by.push(Place::of(&pin.placement));
        let shape = self.shape(&class);
        let request = Request {
            origin: Origin::Image(&image),
            refused_by: &refused_by,
            ..self.request(&shape, &pin.placement)
        };
        self.context
            .placements
            .consider(&self.vm, |estate| banlieue_scheduler::place(&request, estate).map(drop))
            .is_ok()
    }

    /// The next place gets a new id, so nothing that was left behind can pass for the VM.
    async fn drop_pin(&mut self) -> Result<(), Stop> {
        if self.context.machines.fetch(&self.namespace, &self.name).await?.is_none() {
            self.release_addresses(false).await?;
            let keys = [
                annotation::ADDRESSES,
                annotation::MACHINE_ID,
                annotation::PLACEMENT,
                annotation::PINNED_CLASS,
                annotation::INTENT,
                annotation::PROVIDER_ID,
            ];
            let annotations: Value = keys.into_iter().map(|key| (key, Value::Null)).collect();
            self.patch_vm(json!({"annotations": annotations})).await?;
        }
        Err(Stop::Outdated)
    }
}

/// Why its place cannot take a VM that holds no data yet.
fn refusal_of<'a>(vm: &VirtualMachine, machine: &'a MachineView) -> Option<&'a str> {
    let offered_at = machine.annotation(annotation::NEVER_RAN).and_then(|time| time.parse().ok());
    let is_offered = offered_at
        .is_some_and(|time| banlieue_api::env::now().duration_since(time).abs() < FRESH_OFFER);
    // An edit may have taken the providerID off the machine.
    let is_unmade = machine.traces.provider_id.is_none()
        && Traces::of_vm(vm).provider_id.is_none()
        && machine.status.initialization.is_none();
    let ready = machine.status.conditions.get(ConditionType::Ready)?;
    // The provider records an intent before it makes anything.
    let is_untouched = is_unmade && machine.traces.is_empty() && Traces::of_vm(vm).is_empty();
    if ready.reason == Reason::ProviderNotAlive.as_str() {
        return (is_untouched && vm.spec.adopt.is_none()).then_some(&ready.message);
    }
    // A volume that was made for it there would not come along.
    let is_free_to_go = vm.spec.adopt.is_none() && vm.spec.volumes.is_empty();
    let never_ran = is_free_to_go && (is_unmade || is_offered);
    (never_ran && ready.reason == Reason::OutOfCapacity.as_str()).then_some(&ready.message)
}

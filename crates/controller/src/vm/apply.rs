//! Writes the pin and the machine, where they differ from what is wanted.

use banlieue_api::blueprint::Blueprint;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::names::{annotation, finalizer};
use banlieue_api::pin::{Pin, Traces};
use banlieue_api::vm::VirtualMachine;
use banlieue_runtime::objects::{finalizers, has_finalizer, is_deleting};
use kube::ResourceExt;
use serde_json::{Map, Value, json};

use super::user_data::{self, Text, deliver};
use super::{Pass, Stop, build, left_out, resolve};

impl Pass<'_> {
    /// Writes the finalizer, the id and the placement in one version-checked patch. Returns whether
    /// there was a write, which proves that `self.vm` is current.
    pub(super) async fn write_pin(&mut self, pin: &Pin, traces: &Traces) -> Result<bool, Stop> {
        let pinned = pin.annotations();
        let begins_move =
            pin.moving.is_some() && !self.vm.annotations().contains_key(annotation::MOVE);
        let spent_approval = begins_move.then_some((annotation::MIGRATE, None));
        let spent_request = self.is_request_over(pin).then_some((annotation::MIGRATE_TO, None));
        let format = self.has_first_format_user_data(traces).then(|| "1".to_owned());
        let wanted = pinned
            .iter()
            .map(|(key, value)| (*key, value.as_ref()))
            .chain(spent_approval)
            .chain(spent_request)
            .chain([
                (annotation::INTENT, traces.intent.as_ref()),
                (annotation::PROVIDER_ID, traces.provider_id.as_ref()),
                (annotation::DESTROY, None),
                (annotation::USER_DATA_FORMAT, format.as_ref()),
            ]);
        let changes: Map<String, Value> = wanted
            .filter(|(key, value)| self.vm.annotations().get(*key) != *value)
            .map(|(key, value)| (key.into(), json!(value)))
            .collect();
        if changes.is_empty() && has_finalizer(&self.vm, finalizer::VIRTUAL_MACHINE) {
            return Ok(false);
        }
        let finalizers = finalizers(&self.vm, finalizer::VIRTUAL_MACHINE, true);
        self.patch_vm(json!({"annotations": changes, "finalizers": finalizers})).await?;
        Ok(true)
    }

    pub(super) async fn patch_vm(&mut self, metadata: Value) -> Result<(), Stop> {
        let role = &self.context.role;
        let written = role
            .patch(&role.api(&self.namespace), &self.vm.metadata, json!({"metadata": metadata}))
            .await?;
        self.context.vm_waker.wrote(&self.vm, &written);
        self.vm = written;
        Ok(())
    }

    pub(super) async fn apply_machine(
        &mut self,
        pin: &Pin,
        traces: &Traces,
        user_data: Result<Option<Text>, Problem>,
        verified: bool,
    ) -> Result<(), Stop> {
        let kind = self.context.machines.kind(&pin.placement.backend)?;
        let existing = self.findings.machine.clone();
        match &existing {
            // One that is migrating must still hear how that ends, and where its VM was found.
            Some(machine) if machine.deleting && !machine.is_between_places() => {
                let message = "the machine was deleted, and will be made again for the same VM";
                return Err(Problem::new(Reason::Pending, message).into());
            }
            None if kind.is_arriving(&self.namespace, &self.name) => return Err(Stop::Outdated),
            _ => {}
        }

        let spec = &self.vm.spec;
        let mut wanted =
            build::blueprint(spec, pin, traces, kind.backend_name(&self.namespace, &self.name));
        wanted.settings.high_availability = self.failover(pin);
        let secret = resolve::check_overrides(spec, &pin.class.spec)
            .and(user_data)
            .and_then(|text| deliver(text, spec, pin, &mut wanted));
        let secret = match (secret, &existing) {
            (Ok(secret), _) => secret,
            (Err(problem), None) if traces.provider_id.is_none() => return Err(problem.into()),
            // A bad edit or a deleted Secret must not take power control from a VM that exists.
            (Err(problem), existing) => {
                let told = &mut self.findings.review.not_applied;
                told.extend(Some(problem).filter(|problem| !told.contains(problem)));
                existing
                    .as_ref()
                    .inspect(|machine| keep_guest_data(&mut wanted, &machine.blueprint));
                None
            }
        };
        // Once the VM exists, the machine is the record of what it was given.
        if let Some(given) = existing
            .as_ref()
            .filter(|_| traces.provider_id.is_some())
            .map(|machine| &machine.blueprint.settings)
            && given.user_data.is_some()
            && given.user_data != wanted.settings.user_data
        {
            self.findings.review.not_applied.push(user_data::changed());
            (wanted.settings.user_data, wanted.settings.user_data_secret_ref) =
                (given.user_data.clone(), None);
        }
        let (asked, wanted) = (&wanted, kind.normalise(&wanted)?);
        self.findings.review.not_applied.extend(left_out::between(asked, &wanted, kind.backend()));
        self.findings.review.not_applied.extend(left_out::prefixes(&pin.class.spec, &wanted));
        let meta = build::metadata(
            &self.vm,
            pin,
            traces,
            kind.finalizer(),
            existing.as_ref().map(|machine| &machine.meta),
        );
        let machine = match existing {
            Some(machine) if machine.meta == meta && machine.blueprint == wanted => machine,
            existing => {
                let takes_ownership = existing
                    .is_none_or(|machine| machine.meta.owner_references != meta.owner_references);
                if takes_ownership && !verified {
                    self.verify_alive().await?;
                }
                kind.write(meta, &wanted).await?
            }
        };
        self.findings.machine = Some(machine.clone());
        match secret {
            Some(text) => self.write_secret(pin, &machine, text).await,
            None => Ok(()),
        }
    }

    /// An outdated cache could otherwise undo an orphaning, or leave a machine with no owner.
    async fn verify_alive(&self) -> Result<(), Stop> {
        let live = self
            .context
            .role
            .api::<VirtualMachine>(&self.namespace)
            .get_metadata_opt(&self.name)
            .await?;
        let is_current = live.is_some_and(|live| {
            !is_deleting(&live) && live.resource_version() == self.vm.resource_version()
        });
        if is_current { Ok(()) } else { Err(Stop::Outdated) }
    }
}

fn keep_guest_data(wanted: &mut Blueprint, given: &Blueprint) {
    wanted.settings.user_data.clone_from(&given.settings.user_data);
    wanted.settings.retain_user_data |= given.settings.retain_user_data;
    wanted.settings.user_data_secret_ref.clone_from(&given.settings.user_data_secret_ref);
    for nic in &mut wanted.nics {
        given
            .nics
            .iter()
            .find(|given| given.name == nic.name)
            .inspect(|given| nic.ipam.clone_from(&given.ipam));
    }
}

//! Performs the actions of a decision.

use std::sync::Arc;

use banlieue_api::availability::Failover;
use banlieue_api::binding::Binding;
use banlieue_api::blueprint::Blueprint;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::migration::VirtualMachineMigration;
use banlieue_api::names::{annotation, finalizer};
use banlieue_api::snapshot::VirtualMachineSnapshot;
use banlieue_api::vm::VirtualMachine;
use banlieue_lifecycle::vm::{
    Action, AddressCheck, DesiredMachine, Observation, Record, desired_machine,
};
use banlieue_runtime::objects::{finalizers, has_finalizer, is_deleting};
use banlieue_runtime::{Error, key};
use k8s_openapi::api::batch::v1::Job;
use kube::{Api, Resource, ResourceExt};
use serde_json::json;

use super::{Executor, Progress};
use crate::claimant::Claimant;
use crate::migrations;
use crate::release::list_as_unclaimed;
use crate::schedules::{create_point, delete_point};

impl Executor<'_> {
    pub(super) async fn perform(&mut self, action: Action) -> Result<Progress, Error> {
        let context = self.context;
        let manager = &context.manager;
        let machines = &context.machines;
        let claims = &context.claims;
        let vm = self.seen.vm.clone();
        match (action, &self.seen.record.binding, &self.seen.machine) {
            (Action::WriteRecord(record), ..) => self.write_record(*record).await?,
            (Action::RemoveFinalizer, ..) => {
                manager.set_finalizer(&self.api(), &*vm, finalizer::VIRTUAL_MACHINE, false).await?;
            }
            (Action::ReportLeftBehind, Some(Binding { placement, .. }), _) => {
                let Observation { namespace, name, .. } = &self.seen;
                list_as_unclaimed(context, placement.provider_key(), namespace, name).await?;
                let provider = &placement.provider;
                let note = format!(
                    "the machine is gone, and the deletion may have been with --cascade=orphan, so nothing is destroyed on Provider {provider}; \
                     apply the VirtualMachine again to take its VM back"
                );
                tracing::warn!(namespace, name, "{note}");
                manager.events.warning(&*vm, &Problem::new(Reason::LeftBehind, note)).await;
            }
            (Action::Warn(problem), ..) => manager.events.warning(&*vm, &problem).await,
            (Action::Annotate(key, value), ..) => {
                let patch = json!({"metadata": {"annotations": {key: value}}});
                let written = manager.patch(&self.api(), &vm.metadata, patch).await?;
                context.vm_waker.wrote(&vm, &written);
                self.seen.vm = Arc::new(written);
            }
            (Action::CreateJob(job), ..) => return self.create_job(job).await,
            (Action::AnnounceRescheduling(note), ..) => {
                manager.events.normal(&*vm, "Rescheduling", &note).await;
            }

            (Action::TakeSnapshot { name, vm: original }, ..) => {
                let mut snapshot = VirtualMachineSnapshot::of(&original, &name);
                snapshot.metadata.owner_references = vm.owner_ref(&()).map(|owner| vec![owner]);
                create_point(manager, &self.seen.namespace, &snapshot).await?;
            }
            (Action::DeleteSnapshot(name), ..) => {
                if let Some(snapshot) = context.snapshots.get(&key(&self.seen.namespace, &name)) {
                    delete_point(manager, &*snapshot).await?;
                }
            }

            (Action::WriteMigration(write), ..) => migrations::write(manager, *write).await?,
            (Action::CreateMigration { name, target }, ..) => {
                let migration = VirtualMachineMigration::of(&name, &self.seen.name, &target);
                // The cache may only be behind, and the VirtualMachine too.
                let api = manager.api::<VirtualMachineMigration>(&self.seen.namespace);
                if api.get_opt(&name).await?.is_none() && self.is_vm_unchanged().await? {
                    api.create(&manager.post_params(), &migration).await?;
                }
            }
            (Action::WriteVolumeRecord(volume, record), ..) => {
                manager.write_record(&mut (*volume).clone(), &record, true).await?;
            }
            (Action::DropMachine, _, Some(machine)) => {
                // With this annotation, every role takes a deletion to be meant only for the object.
                if machine.annotation(annotation::DELETE_FOR_MOVE).is_none() {
                    machines.annotate(machine, json!({annotation::DELETE_FOR_MOVE: ""})).await?;
                } else if !machine.is_deleting {
                    machines.client(machine.backend)?.delete(&machine.meta).await?;
                }
            }

            (Action::ClaimAddresses(blueprint), Some(binding), _) => {
                return self.claim_addresses(binding.clone(), &blueprint).await;
            }
            (Action::CheckAddresses, Some(binding), _) => {
                let claimant = Claimant::of(&*vm, None);
                let loss =
                    claims.find_loss(&claimant, &binding.identity, &binding.addresses).await?;
                self.findings.addresses = loss.map_or(AddressCheck::Held, AddressCheck::Lost);
            }
            (Action::ReleaseAddresses { lives_on, is_expected }, ..) => {
                let claimant = Claimant::of(&*vm, None);
                if is_expected || claims.has_any(&claimant) {
                    claims.release(&claimant, lives_on).await?;
                }
            }

            (Action::ApplyMachine(failover), ..) => return self.apply_machine(failover).await,
            (Action::RecreateMachine { backend, meta, blueprint }, ..) => {
                // An outdated VM may have been orphaned since, and this machine would destroy its disks.
                if !self.is_vm_unchanged().await? {
                    return Ok(Progress::Outdated);
                }
                match machines.client(backend)?.write(*meta, &blueprint).await {
                    Err(error) if is_namespace_terminating(&error) => {
                        tracing::warn!(
                            provider_id = blueprint.settings.provider_id,
                            "the machine is gone and cannot be created again, so its VM is left on the backend"
                        );
                        self.seen.is_namespace_terminating = true;
                        return Ok(Progress::DecideAgain);
                    }
                    written => self.seen.machine = Some(written?),
                }
            }
            (Action::AnnotateMachine(key, value), _, Some(machine)) => {
                machines.annotate(machine, json!({key: value})).await?;
            }
            (Action::AuthorizeDeletion(authorization, id), _, Some(machine)) => {
                machines.authorize_deletion(machine, authorization, &id).await?;
            }
            (Action::DisownMachine, _, Some(machine)) => {
                let client = machines.client(machine.backend)?;
                client.patch_metadata(&machine.meta, json!({"ownerReferences": null})).await?;
                let note = format!(
                    "the VM stays on the shared Provider, and still counts against quotas; apply VirtualMachine {} again to take it back",
                    self.seen.name
                );
                manager.events.normal(&*vm, "Retained", &note).await;
            }
            (Action::DeleteMachine, _, Some(machine)) => {
                if !machine.is_deleting {
                    machines.client(machine.backend)?.delete(&machine.meta).await?;
                }
            }

            // No decision lists these without the binding or the machine that they act on.
            (
                Action::ClaimAddresses(_) | Action::CheckAddresses | Action::ReportLeftBehind,
                None,
                _,
            )
            | (
                Action::AnnotateMachine(..)
                | Action::AuthorizeDeletion(..)
                | Action::DeleteMachine
                | Action::DropMachine
                | Action::DisownMachine,
                _,
                None,
            ) => return Ok(Progress::Outdated),
        }
        Ok(Progress::Done)
    }

    fn api(&self) -> Api<VirtualMachine> {
        self.context.manager.api(&self.seen.namespace)
    }

    /// A binding and our finalizer are written together, so that no placed VM can vanish unnoticed.
    async fn write_record(&mut self, record: Record) -> Result<(), Error> {
        let vm = &*self.seen.vm;
        let annotations = record.patch(vm);
        let adds_finalizer =
            record.binding.is_some() && !has_finalizer(vm, finalizer::VIRTUAL_MACHINE);
        if !annotations.is_empty() || adds_finalizer {
            let mut patch = json!({"metadata": {"annotations": annotations}});
            if adds_finalizer {
                patch["metadata"]["finalizers"] =
                    json!(finalizers(vm, finalizer::VIRTUAL_MACHINE, true));
            }
            let written = self.context.manager.patch(&self.api(), &vm.metadata, patch).await?;
            self.context.vm_waker.wrote(vm, &written);
            self.seen.vm = Arc::new(written);
            self.is_vm_current = true;
        }
        self.seen.record = record;
        Ok(())
    }

    /// The binding must have been written, because a claim is named after its id.
    async fn claim_addresses(
        &mut self,
        mut binding: Binding,
        blueprint: &Blueprint,
    ) -> Result<Progress, Error> {
        let claimant = Claimant::of(&*self.seen.vm, None);
        let known = binding.addresses.clone();
        binding.addresses = self
            .context
            .claims
            .complete(&claimant, &binding.identity, blueprint, known.clone())
            .await?;
        if binding.addresses == known {
            return Ok(Progress::Done);
        }
        // The next decision checks that no VM of another pool has one of them.
        self.write_record(Record { binding: Some(binding), ..self.seen.record.clone() }).await?;
        Ok(Progress::Outdated)
    }

    async fn apply_machine(&mut self, failover: Option<Failover>) -> Result<Progress, Error> {
        let seen = &self.seen;
        let Some(binding) = &seen.record.binding else { return Ok(Progress::Outdated) };
        let client = self.context.machines.client(&binding.placement.backend)?;
        let existing = seen.machine.as_ref();
        if existing.is_none() && client.was_just_created(&seen.namespace, &seen.name) {
            return Ok(Progress::Outdated);
        }
        let DesiredMachine { meta, blueprint, secret, ssh_keys } =
            desired_machine(seen, binding, failover, &mut self.findings)?;
        let binding = binding.clone();
        // The provider looks for new keys as soon as the machine names them.
        let is_new = existing.is_none();
        if let Some(keys) = ssh_keys.as_ref().filter(|_| !is_new) {
            self.write_ssh_keys(&binding, keys).await?;
        }

        if existing.is_none_or(|machine| machine.meta != meta || machine.blueprint != blueprint) {
            // With an outdated VM, this write could undo an orphaning, or leave a machine with no owner.
            let takes_ownership = existing
                .is_none_or(|machine| machine.meta.owner_references != meta.owner_references);
            if takes_ownership
                && !self.is_vm_current
                && (is_deleting(&*self.seen.vm) || !self.is_vm_unchanged().await?)
            {
                return Ok(Progress::Outdated);
            }
            self.seen.machine = Some(client.write(meta, &blueprint).await?);
        }
        if let Some(keys) = ssh_keys.filter(|_| is_new) {
            self.write_ssh_keys(&binding, &keys).await?;
        }
        if let Some(text) = secret {
            self.write_user_data(&binding, &text).await?;
        }
        Ok(Progress::Done)
    }

    async fn create_job(&mut self, job: serde_json::Value) -> Result<Progress, Error> {
        // An outdated VM may lack the note that the hook has run, or an edit that removes it.
        if !self.is_vm_unchanged().await? {
            return Ok(Progress::Outdated);
        }
        let job: Job = serde_json::from_value(job).map_err(kube::Error::SerdeError)?;
        let manager = &self.context.manager;
        let created = manager.api(&self.seen.namespace).create(&manager.post_params(), &job).await;
        match created.map_err(Error::from) {
            Err(error) if is_namespace_terminating(&error) => {
                self.seen.is_namespace_terminating = true;
                Ok(Progress::DecideAgain)
            }
            Err(Error::Kubernetes(kube::Error::Api(status))) if status.code == 409 => {
                Ok(Progress::Done)
            }
            Err(Error::Kubernetes(kube::Error::Api(status)))
                if [403, 422].contains(&status.code) =>
            {
                self.seen.job_refusal = Some(status.message);
                Ok(Progress::DecideAgain)
            }
            created => created.map(|_| Progress::Done),
        }
    }

    async fn is_vm_unchanged(&self) -> Result<bool, Error> {
        let live = self.api().get_metadata_opt(&self.seen.name).await?;
        let version = self.seen.vm.resource_version();
        Ok(live.is_some_and(|live| live.resource_version() == version))
    }
}

pub(super) fn is_namespace_terminating(error: &Error) -> bool {
    let Error::Kubernetes(kube::Error::Api(status)) = error else { return false };
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    causes.any(|cause| cause.reason == "NamespaceTerminating")
}

//! Runs a VM's hooks as Jobs. That one has ended is noted on the VirtualMachine, since a Job does not last.

use std::net::IpAddr;
use std::time::Duration;

use banlieue_api::common::PowerState;
use banlieue_api::condition::ConditionType::{GuestReady, InfrastructureReady};
use banlieue_api::condition::{Problem, Reason, Status};
use banlieue_api::hooks::{FailurePolicy, Hook};
use banlieue_api::identity::{Identity, shorten};
use banlieue_api::infrastructure::machine::MachineState;
use banlieue_api::names::{annotation, label};
use k8s_openapi::api::batch::v1::Job;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::authorize::retains;
use super::decision::{Action, Decision, Outcome};
use super::observation::Observation;

/// How long a Job and its log stay.
const KEEP_SECONDS: u32 = 24 * 3600;

struct Run<'a> {
    seen: &'a Observation<'a>,
    identity: &'a Identity,
    hook: &'a Hook,
    field: &'static str,
    /// The annotation that says how the hook has ended.
    record: &'static str,
}

impl<'a> Run<'a> {
    fn post_create(seen: &'a Observation<'a>) -> Option<Self> {
        Self::unless_over(
            seen,
            &seen.vm.spec.hooks.post_create,
            "postCreate",
            annotation::POST_CREATE,
        )
    }

    fn unless_over(
        seen: &'a Observation<'a>,
        hook: &'a Option<Hook>,
        field: &'static str,
        record: &'static str,
    ) -> Option<Self> {
        let is_due = !seen.is_dry_run && !seen.vm.annotations().contains_key(record);
        let (hook, identity) =
            hook.as_ref().filter(|_| is_due).zip(seen.record.identity.as_ref())?;
        Some(Self { seen, identity, hook, field, record })
    }

    fn short_name(&self) -> &str {
        self.record.rsplit('/').next().unwrap_or_default()
    }

    /// An edit of the hook gives another name, and so another try.
    fn job_name(&self) -> String {
        let version = self.identity.fingerprint(&json!(self.hook).to_string());
        shorten(
            &format!("{}-{}-{version}", self.seen.name.replace('.', "-"), self.short_name()),
            57,
        )
    }

    /// `None` without a Job. Otherwise nothing while it runs, and then how it has ended.
    fn state(&self) -> Option<Option<Result<(), String>>> {
        let job = self.seen.catalog.job(&self.seen.namespace, &self.job_name())?;
        let conditions = job.status.iter().flat_map(|status| status.conditions.iter().flatten());
        Some(conditions.filter(|it| it.status == "True").find_map(|it| match &*it.type_ {
            "Complete" => Some(Ok(())),
            "Failed" => Some(Err(it.message.clone().unwrap_or_default())),
            _ => None,
        }))
    }

    /// The actions, and what the VM has to wait for after them.
    fn advance(&self) -> (Vec<Action>, Option<Problem>) {
        let (field, job) = (self.field, self.job_name());
        let end = |outcome: &str, warning: Option<String>| {
            let warning = warning.map(|it| Action::Warn(Problem::new(Reason::HookFailed, it)));
            let record = Action::Annotate(self.record, outcome.into());
            ([record].into_iter().chain(warning).collect(), None)
        };
        let running = || {
            Some(Problem::new(
                Reason::HookRunning,
                format!("waiting for the {field} hook, Job {job}"),
            ))
        };
        let fail = |cause: String, remedy: &str| {
            let failure = format!("the {field} hook has failed: {cause}");
            if self.hook.failure_policy == FailurePolicy::Ignore {
                return end("Failed", Some(failure));
            }
            let message = format!("{failure}. {remedy}, or edit or remove this VM's hook");
            (Vec::new(), Some(Problem::new(Reason::HookFailed, message)))
        };
        match self.state() {
            None if self.seen.is_namespace_terminating => end(
                "Skipped",
                Some(format!("the {field} hook cannot run, since the namespace is being deleted")),
            ),
            None => match &self.seen.job_refusal {
                Some(cause) => fail(format!("its Job was refused: {cause}"), "Correct that"),
                None => (vec![Action::CreateJob(self.job())], running()),
            },
            Some(None) => (Vec::new(), running()),
            Some(Some(Ok(()))) => end("Succeeded", None),
            Some(Some(Err(cause))) => {
                fail(format!("{cause}. See kubectl logs job/{job}"), "Delete that Job to try again")
            }
        }
    }

    /// It has no owner, since a foreground deletion of the VirtualMachine would take it along.
    fn job(&self) -> Value {
        let Self { seen, hook, .. } = self;
        let addresses = addresses(seen);
        let own = [
            ("VM_NAME", seen.name.clone()),
            ("VM_NAMESPACE", seen.namespace.clone()),
            ("VM_ADDRESS", addresses.first().cloned().unwrap_or_default()),
            ("VM_ADDRESSES", addresses.join(" ")),
        ];
        let given = hook.env.iter().map(|(name, value)| (name.as_str(), value.clone()));
        let env =
            own.into_iter().chain(given).map(|(name, value)| json!({"name": name, "value": value}));
        let labels =
            json!({label::HOOK: self.short_name(), label::OWNED_BY: shorten(&seen.name, 63)});
        let container = json!({
            "name": "hook",
            "image": hook.image,
            "command": hook.command,
            "env": Vec::from_iter(env),
            "envFrom": Vec::from_iter(hook.secret_ref.iter().map(|it| json!({"secretRef": it}))),
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        });
        let pod = json!({
            "restartPolicy": "Never",
            "serviceAccountName": hook.service_account_name,
            "automountServiceAccountToken": hook.service_account_name.is_some(),
            "securityContext": {"runAsNonRoot": true, "runAsUser": hook.run_as_user, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [container],
        });
        json!({
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": self.job_name(), "labels": labels, "annotations": {annotation::MACHINE: seen.name}},
            "spec": {
                "activeDeadlineSeconds": hook.deadline_seconds.unwrap_or(600),
                "backoffLimit": 2,
                "ttlSecondsAfterFinished": KEEP_SECONDS,
                "template": {"metadata": {"labels": labels}, "spec": pod},
            },
        })
    }
}

/// The name of the VM whose hook a Job runs.
pub fn vm_of_job(job: &Job) -> Option<&String> {
    job.annotations().get(annotation::MACHINE)
}

/// Those that the VM was given, if any. Otherwise its guest reports them, so only what is an IP address may reach a shell.
fn addresses(seen: &Observation<'_>) -> Vec<String> {
    let given = seen.machine.iter().flat_map(|it| it.blueprint.static_addresses());
    let given = Vec::from_iter(given.map(|it| it.address.clone()));
    if !given.is_empty() {
        return given;
    }
    let of_machine =
        seen.machine.as_ref().map(|it| &it.status.addresses).filter(|it| !it.is_empty());
    let all = of_machine.or(seen.vm.status.as_ref().map(|it| &it.addresses)).into_iter().flatten();
    all.filter_map(|it| it.address.parse::<IpAddr>().ok()).map(|it| it.to_string()).collect()
}

/// No event says when the API server would take a Job that it has refused.
fn retry(seen: &Observation<'_>) -> Option<Duration> {
    seen.job_refusal.as_ref().map(|_| Duration::from_secs(30))
}

pub fn after_creation(seen: &Observation<'_>, mut decision: Decision) -> Decision {
    let is_running = |machine: &&super::MachineView| {
        machine.is(MachineState::Ready)
            && machine.status.observed_power_state == Some(PowerState::PoweredOn)
    };
    let machine = seen.machine.as_ref().filter(is_running);
    let is_due = decision.outcome == Outcome::Converged && !seen.is_deleting();
    let Some((run, machine)) = Run::post_create(seen).filter(|_| is_due).zip(machine) else {
        return decision;
    };
    let can_run = run.state().is_some()
        || !addresses(seen).is_empty()
        || machine.status.conditions.is(GuestReady, Status::True);
    let (actions, problem) = match can_run {
        true => run.advance(),
        false => {
            let message = "the postCreate hook waits until the guest has an address";
            (Vec::new(), Some(Problem::new(Reason::HookRunning, message)))
        }
    };
    decision.actions.extend(actions);
    decision.requeue = decision.requeue.into_iter().chain(retry(seen)).min();
    decision.outcome = problem.map_or(Outcome::Converged, Outcome::Blocked);
    decision
}

/// Holds `delete` back until the hook has ended. It runs only for a VM that this cluster is about to destroy.
pub fn before_deletion(seen: &Observation<'_>, delete: impl FnOnce() -> Decision) -> Decision {
    let (machine, status) = (seen.machine.as_ref(), seen.vm.status.as_ref());
    let is_created = seen.record.creation.provider_id.is_some()
        || seen.record.binding.as_ref().is_some_and(|it| it.cold_migration.is_some())
        || machine.is_some_and(|it| it.creation.provider_id.is_some());
    let is_held_elsewhere = match machine {
        Some(machine) => machine.is(MachineState::HeldByAnotherCluster),
        None => status
            .and_then(|it| it.conditions.get(InfrastructureReady))
            .is_some_and(|it| it.reason == Reason::HeldByAnotherCluster.as_str()),
    };
    let has_begun = machine.map_or(seen.record.deletion_passed_to.is_some(), |machine| {
        machine.annotation(annotation::DESTROY).is_some()
    });
    let is_due =
        seen.is_deleting() && is_created && !is_held_elsewhere && !has_begun && !retains(&seen.vm);
    let run =
        Run::unless_over(seen, &seen.vm.spec.hooks.pre_delete, "preDelete", annotation::PRE_DELETE);
    let Some(run) = run.filter(|_| is_due) else { return delete() };

    let wait = |message| Decision::blocked(Problem::new(Reason::HookRunning, message));
    // A restored cluster may only be rehearsing, which shows once its provider has seen the VM.
    let is_seen = status.is_some_and(|it| it.initialization.is_some())
        || machine.is_some_and(|it| {
            it.status.initialization.is_some() || it.is(MachineState::BackendMissing)
        });
    if !is_seen {
        return wait(
            "the preDelete hook waits until the provider has seen the VM; to go on without it, remove it",
        );
    }
    // It could otherwise register the VM after this hook has removed it.
    if Run::post_create(seen).is_some_and(|earlier| earlier.state() == Some(None)) {
        return wait("the preDelete hook waits until the postCreate hook has ended");
    }
    match run.advance() {
        (actions, Some(problem)) => {
            Decision { requeue: retry(seen), ..Decision::new(actions, Outcome::Blocked(problem)) }
        }
        (actions, None) => {
            let mut deletion = delete();
            deletion.actions.splice(..0, actions);
            deletion
        }
    }
}

//! The reconciler of machines that have no VirtualMachine. It claims their addresses. For Cluster
//! API's machines it also chooses a place, passes on the Cluster's pause, and authorizes deletion.

use banlieue_api::infrastructure::machine::MachineStatus;
use banlieue_lifecycle::vm::resolve::require;
use banlieue_lifecycle::vm::{Catalog, Grounds, MachineView, authorize_deletion};
use std::sync::Arc;
use std::time::Duration;

use banlieue_api::binding::{Binding, CreationRecord, claimed_by};
use banlieue_api::blueprint::Machine;
use banlieue_api::cluster_api::annotation::{BLOCK_MOVE, SEEN_OWNER};
use banlieue_api::cluster_api::label::CONTROL_PLANE;
use banlieue_api::cluster_api::{CoreMachine, belongs_to_machine};
use banlieue_api::common::Labels;
use banlieue_api::condition::ConditionType::{AddressesHeld, BootstrapDataReady, Ready};
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::Identity;
use banlieue_api::infrastructure::cluster::{ClusterSettings, InfraCluster};
use banlieue_api::names::{annotation, finalizer, label};
use banlieue_api::ownership::{
    awaits_controller, is_made_by_controller, is_moving_out, is_of_cluster_api, retains,
};
use banlieue_api::selector::Selector;
use banlieue_api::stored;
use banlieue_runtime::objects::{finalizers, has_finalizer, is_deleting};
use banlieue_runtime::{Error, Next, key};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::deletion::{self, SeenOwner, Verdict};
use super::owners::Owners;
use super::place::MachineRequest;
use super::{BackendContext, bootstrap, pause};
use crate::claims::{Claimant, note_loss};

/// A bootstrap Secret is usually valid by the time it is named, so it is polled and not watched.
const SECRET_RECHECK: Duration = Duration::from_secs(5);

struct MachineReconciler<'a, M: Machine> {
    shared: &'a BackendContext<M>,
    machine: M,
    owners: Owners,
    next: Next,
}

pub(super) async fn reconcile<M: Machine>(
    machine: Arc<M>,
    shared: Arc<BackendContext<M>>,
) -> Result<Next, Error> {
    let context = &shared.context;
    if is_made_by_controller(&*machine) || !context.serves(&*machine) || is_moving_out(&*machine) {
        return Ok(Next::OnChange);
    }
    context.placements.stop_waiting(&machine.namespace().unwrap_or_default(), &machine.name_any());
    let owners = Owners::of(&*machine, &context.core);
    let mut reconciler = MachineReconciler {
        shared: &shared,
        machine: (*machine).clone(),
        owners,
        next: Next::OnChange,
    };
    match reconciler.run().await {
        Ok(()) => Ok(reconciler.next),
        Err(error) if error.is_stale() => Err(error),
        Err(error) => {
            reconciler.report(&error.problem()).await?;
            if matches!(error, Error::Problem(_)) { Ok(reconciler.next) } else { Err(error) }
        }
    }
}

impl<M: Machine> MachineReconciler<'_, M> {
    async fn run(&mut self) -> Result<(), Error> {
        stored::check(self.machine.annotations())?;
        stored::read::<SeenOwner>(self.machine.annotations(), "")?;
        self.pass_on_pause().await?;
        if is_deleting(&self.machine) {
            // Only the Provider that has the VM can delete it.
            self.follow_backend().await?;
            self.decide_deletion().await?;
            return self.release_addresses().await;
        }
        self.record_owner().await?;
        if self.annotation(annotation::CLUSTER_API_PAUSED).is_some() {
            return Err(Problem::new(Reason::Paused, "the machine or its Cluster is paused").into());
        }
        if !awaits_controller(&self.machine) {
            self.follow_backend().await?;
            return self.check_addresses().await;
        }
        let is_unplaced = is_of_cluster_api(&self.machine) && Binding::of(&self.machine).is_none();
        let request = if is_unplaced { Some(self.read_request().await?) } else { None };
        self.claim_addresses().await?;
        match request {
            Some(request) => self.place(&request).await,
            None => Ok(()),
        }
    }

    async fn pass_on_pause(&mut self) -> Result<(), Error> {
        let changes = pause::changes(&self.machine, self.owners.cluster.as_deref());
        if changes.is_empty() { Ok(()) } else { self.annotate(changes.into()).await }
    }

    /// Keeps the record that [`deletion::decide`] will need, from before there is a VM.
    async fn record_owner(&mut self) -> Result<(), Error> {
        let Some(owner) = self.owners.machine.clone() else { return Ok(()) };
        let now = banlieue_api::env::now();
        if deletion::may_be_collected(&self.machine, &owner, now) {
            self.next = Next::After(deletion::COLLECTION_WINDOW.unsigned_abs());
        }
        match SeenOwner::observe(&self.machine, &owner, now) {
            Some(seen) if SeenOwner::of(&self.machine).as_ref() != Some(&seen) => {
                self.annotate(json!({SEEN_OWNER: stored::write(&seen)})).await
            }
            _ => Ok(()),
        }
    }

    /// The provider destroys the VM of a Machine only once we have authorized that.
    async fn decide_deletion(&mut self) -> Result<(), Error> {
        let manager = &self.shared.context.manager;
        let machine = &self.machine;
        let creation = CreationRecord::of_machine(machine);
        let Some(identity) = Identity::of(machine).filter(|_| self.lacks_authorization()) else {
            return Ok(());
        };
        if creation.is_empty()
            || !has_finalizer(machine, M::FINALIZER)
            || self.annotation(annotation::DELETE_FOR_MOVE).is_some()
        {
            return Ok(());
        }
        // The cache may not yet show a Machine that has just been restored.
        let found = match deletion::owner_name(machine) {
            Some(name) => manager.api::<CoreMachine>(&identity.namespace).get_opt(&name).await?,
            None => None,
        };
        match deletion::decide(machine, found.as_ref(), banlieue_api::env::now()) {
            Verdict::Wait => Ok(()),
            Verdict::Destroy if !manager.is_uninstalling::<CoreMachine>().await? => {
                let patch = authorize_deletion(Grounds::ClusterApiMachineDeleted).and_then(
                    |authorization| authorization.patch(&MachineView::of(machine), &identity.id),
                );
                match patch {
                    Some(annotations) => self.annotate(annotations).await,
                    None => Ok(()),
                }
            }
            Verdict::Destroy | Verdict::Keep => {
                let message = format!(
                    "VM {} is left on its backend, because its Machine was not seen to be deleted. To get it \
                     back, restore this machine without its old owner references; otherwise delete the VM there",
                    machine.blueprint().backend_name
                );
                manager.events.warning(machine, &Problem::new(Reason::LeftBehind, message)).await;
                let rest = finalizers(machine, M::FINALIZER, false);
                self.patch(json!({"metadata": {"finalizers": rest}})).await
            }
        }
    }

    fn lacks_authorization(&self) -> bool {
        belongs_to_machine(&self.machine)
            && !Identity::of(&self.machine)
                .is_some_and(|id| id.is_deletion_authorized(&self.machine))
    }

    async fn read_request(&mut self) -> Result<MachineRequest, Error> {
        let context = &self.shared.context;
        let settings = self.machine.settings();
        let (owner, cluster) = self.owners.ready(&self.machine)?;
        if settings.user_data.is_some() || settings.user_data_secret_ref.is_some() {
            let message = "the bootstrap data takes the place of user data; use a template without userData and userDataSecretRef";
            return Err(Problem::new(Reason::UserDataInvalid, message).into());
        }
        // Permission to adopt was checked for one Provider, and the scheduler could choose another.
        if settings.adopt_id.is_some() {
            return Err(Problem::new(
                Reason::AdoptionRefused,
                "a machine of Cluster API's cannot adopt a VM; remove adoptID",
            )
            .into());
        }
        let namespace = self.machine.namespace().unwrap_or_default();
        let offer = match cluster.spec.infrastructure_ref.names::<M::Cluster>() {
            Some(name) => {
                let missing = || {
                    Problem::new(
                        Reason::WaitingForCluster,
                        format!("waiting for the Cluster's infrastructure object {name}"),
                    )
                };
                self.shared
                    .infra_clusters
                    .get(&key(&namespace, name))
                    .ok_or_else(missing)?
                    .settings()
                    .clone()
            }
            // The cluster is another backend's or another provider's.
            None => {
                let named = Some(settings.provider_ref.clone())
                    .filter(|provider| !provider.name.is_empty());
                ClusterSettings {
                    provider_refs: named.into_iter().collect(),
                    ..ClusterSettings::default()
                }
            }
        };
        let is_control_plane = owner.labels().contains_key(CONTROL_PLANE);
        let failure_domains = match owner
            .spec
            .failure_domain
            .as_ref()
            .filter(|name| !name.is_empty())
            .or(settings.failure_domain.as_ref())
        {
            Some(name) => Selector {
                match_labels: Labels::from([(label::NAME.into(), name.clone())]),
                ..Selector::default()
            },
            None => offer
                .control_plane_failure_domain_selector
                .clone()
                .filter(|_| is_control_plane)
                .unwrap_or_default(),
        };
        let image = settings
            .image_ref
            .as_ref()
            .map(|image| require(context.image(&image.name), &image.name, Reason::ImageNotFound))
            .transpose()?;
        let bootstrap = bootstrap::read(context, &owner, bootstrap::secret_name(&owner)?).await;
        Ok(MachineRequest {
            bootstrap: bootstrap.inspect_err(|_| self.next = Next::After(SECRET_RECHECK))?,
            cluster: cluster.name_any(),
            providers: self
                .shared
                .providers(&namespace, &offer)
                .iter()
                .map(|provider| provider.name_any())
                .collect(),
            failure_domains,
            image,
        })
    }

    async fn place(&mut self, request: &MachineRequest) -> Result<(), Error> {
        if self.annotation(annotation::MACHINE_ID).is_some() {
            self.identity().await?;
        }
        let context = &self.shared.context;
        let mut recheck = None;
        let reserved = context.placements.reserve_machine(&self.machine, |cluster_state| {
            request.decide(&self.machine, cluster_state, &mut recheck)
        });
        if let Some(delay) = recheck {
            self.next = Next::After(delay);
        }
        let Some(binding) = reserved? else {
            self.next = Next::After(Duration::from_secs(1));
            return Ok(());
        };
        let mut placed = request.placed(&self.machine, &binding)?;
        placed.annotations_mut().entry(BLOCK_MOVE.into()).or_insert(pause::NOT_PAUSED.into());
        let written =
            self.api().replace(&placed.name_any(), &context.manager.post_params(), &placed).await?;
        self.take_written(written);
        let note = format!(
            "placed in failure domain {} of Provider {}",
            binding.placement.failure_domain, binding.placement.provider
        );
        self.shared.context.manager.events.normal(&self.machine, "Scheduled", &note).await;
        Ok(())
    }

    /// A VM that the backend or an administrator has migrated counts where it is now.
    async fn follow_backend(&mut self) -> Result<(), Error> {
        let machine = MachineView::of(&self.machine);
        // An outdated status could undo the change that was last made here.
        if !machine.is_current() {
            return Ok(());
        }
        let Some(mut placement) = machine.binding.clone().map(|binding| binding.placement) else {
            return Ok(());
        };
        if let Some(found) = machine.found_elsewhere() {
            placement.provider.clone_from(&found.provider_name);
            placement.failure_domain.clone_from(&found.failure_domain);
            // The intent names the old Provider's host, and would make the new provider refuse to go on.
            let annotations =
                json!({annotation::PLACEMENT: stored::write(&placement), annotation::INTENT: null});
            let spec = json!({"providerRef": {"name": placement.provider}, "failureDomain": placement.failure_domain});
            return self
                .patch(json!({"metadata": {"annotations": annotations}, "spec": spec}))
                .await;
        }
        let reported = machine.status.failure_domain;
        let Some(domain) = reported.filter(|domain| *domain != placement.failure_domain) else {
            return Ok(());
        };
        placement.failure_domain = domain;
        self.annotate(json!({annotation::PLACEMENT: stored::write(&placement)})).await
    }

    async fn identity(&mut self) -> Result<Identity, Error> {
        if let Some(identity) = Identity::of(&self.machine) {
            return Ok(identity);
        }
        let identity = Identity::issue(
            &self.machine.namespace().unwrap_or_default(),
            &self.machine.name_any(),
        );
        self.patch(identity.patch_for(&self.machine)).await.map(|()| identity)
    }

    async fn claim_addresses(&mut self) -> Result<(), Error> {
        let blueprint = self.machine.blueprint();
        if blueprint.pools().next().is_none() {
            return Ok(());
        }
        let identity = self.identity().await?;
        if !has_finalizer(&self.machine, finalizer::ADDRESSES) {
            self.patch(json!({"metadata": {"finalizers": finalizers(&self.machine, finalizer::ADDRESSES, true)}})).await?;
        }
        let known = claimed_by(&self.machine);
        let claimed = self
            .shared
            .context
            .claims
            .complete(&self.claimant(), &identity, &blueprint, known.clone())
            .await?;
        if claimed == known {
            return Ok(());
        }
        self.annotate(json!({annotation::ADDRESSES: stored::write(&claimed)})).await
    }

    async fn check_addresses(&mut self) -> Result<(), Error> {
        let Some(identity) = Identity::of(&self.machine) else { return Ok(()) };
        let claims = &self.shared.context.claims;
        let claimant = self.claimant();
        claims.own(&claimant).await?;
        let loss = claims.find_loss(&claimant, &identity, &claimed_by(&self.machine)).await?;
        self.edit_status(|status| note_loss(&mut status.conditions, loss.as_ref())).await
    }

    /// The provider's finalizer goes only when the VM has.
    async fn release_addresses(&self) -> Result<(), Error> {
        let context = &self.shared.context;
        let machine = &self.machine;
        if !has_finalizer(machine, finalizer::ADDRESSES) || has_finalizer(machine, M::FINALIZER) {
            return Ok(());
        }
        if self.annotation(annotation::DELETE_FOR_MOVE).is_none() {
            let is_kept = retains(machine)
                || self.lacks_authorization()
                || context.manager.is_uninstalling::<M>().await?;
            context
                .claims
                .release(
                    &self.claimant(),
                    is_kept && !CreationRecord::of_machine(machine).is_empty(),
                )
                .await?;
        }
        Ok(context.manager.set_finalizer(&self.api(), machine, finalizer::ADDRESSES, false).await?)
    }

    async fn report(&mut self, problem: &Problem) -> Result<(), Error> {
        let is_ours_to_report = match is_deleting(&self.machine) {
            true => !has_finalizer(&self.machine, M::FINALIZER),
            false => awaits_controller(&self.machine),
        };
        if !is_ours_to_report {
            return Ok(());
        }
        let generation = self.machine.meta().generation;
        self.edit_status(|status| {
            status.observed_generation = generation;
            status.state = Some(problem.reason.into());
            let conditions = &mut status.conditions;
            conditions.set_false(Ready, problem);
            conditions
                .state_paused(Some(&*problem.message).filter(|_| problem.reason == Reason::Paused));
            match bootstrap::REASONS.contains(&problem.reason) {
                true => conditions.set_false(BootstrapDataReady, problem),
                false => conditions.remove(BootstrapDataReady),
            }
            conditions.stamp(generation);
        })
        .await
    }

    async fn edit_status(&mut self, edit: impl FnOnce(&mut MachineStatus)) -> Result<(), Error> {
        let (old, details) = self.machine.report();
        let mut status = old.clone();
        edit(&mut status);
        if status == old {
            return Ok(());
        }
        let manager = &self.shared.context.manager;
        let conditions = status.conditions.clone();
        self.machine.set_report(status, details);
        manager.replace_status(&self.api(), &self.machine).await?;
        manager
            .events
            .transitions(&self.machine, &old.conditions, &conditions, &[Ready, AddressesHeld])
            .await;
        Ok(())
    }

    fn claimant(&self) -> Claimant {
        Claimant::of(&self.machine, self.owners.cluster_name.as_deref())
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.machine.annotations().get(key).map(String::as_str)
    }

    fn api(&self) -> Api<M> {
        self.shared.context.manager.api(&self.machine.namespace().unwrap_or_default())
    }

    async fn annotate(&mut self, annotations: Value) -> Result<(), Error> {
        self.patch(json!({"metadata": {"annotations": annotations}})).await
    }

    async fn patch(&mut self, patch: Value) -> Result<(), Error> {
        let written =
            self.shared.context.manager.patch(&self.api(), self.machine.meta(), patch).await?;
        self.take_written(written);
        Ok(())
    }

    fn take_written(&mut self, written: M) {
        self.shared.machine_waker.wrote(&self.machine, &written);
        self.machine = written;
    }
}

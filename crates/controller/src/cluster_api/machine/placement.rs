//! Places a machine as Cluster API's objects ask, and follows its VM afterwards.

use std::time::Duration;

use banlieue_api::blueprint::Machine;
use banlieue_api::cluster_api::Cluster;
use banlieue_api::cluster_api::annotation::BLOCK_MOVE;
use banlieue_api::cluster_api::label::CONTROL_PLANE;
use banlieue_api::common::Labels;
use banlieue_api::common::NameRef;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::Identity;
use banlieue_api::infrastructure::cluster::{ClusterSettings, InfraCluster};
use banlieue_api::names::key::USER_DATA;
use banlieue_api::names::{annotation, label};
use banlieue_api::provider::ProviderRef;
use banlieue_api::selector::Selector;
use banlieue_api::stored;
use banlieue_lifecycle::vm::handover;
use banlieue_lifecycle::vm::resolve::require;
use banlieue_lifecycle::vm::{Catalog, MachineView};
use banlieue_runtime::{Error, Next, key};
use banlieue_scheduler::View;
use kube::ResourceExt;
use serde_json::json;

use super::MachineReconciler;
use crate::cluster_api::place::MachineRequest;
use crate::cluster_api::{bootstrap, pause, sharing};
use crate::sources::{SourceKey, SourceKind};
use crate::tenant_secrets;

/// A bootstrap Secret is usually valid by the time it is named, so it is polled and not watched.
const SECRET_RECHECK: Duration = Duration::from_secs(5);

impl<M: Machine> MachineReconciler<'_, M> {
    pub(super) async fn read_request(&mut self) -> Result<MachineRequest, Error> {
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
        let offer = self.offer(&cluster)?;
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
            providers: self.shared.providers(&namespace, &offer),
            failure_domains,
            image,
        })
    }

    /// Where the Cluster lets its machines go.
    pub(super) fn offer(&self, cluster: &Cluster) -> Result<ClusterSettings, Problem> {
        let (namespace, settings) =
            (self.machine.namespace().unwrap_or_default(), self.machine.settings());
        Ok(match cluster.spec.infrastructure_ref.names::<M::Cluster>() {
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
                let named = Some(NameRef { name: settings.provider_ref.name.clone() })
                    .filter(|provider| !provider.name.is_empty());
                ClusterSettings {
                    provider_refs: named.into_iter().collect(),
                    ..ClusterSettings::default()
                }
            }
        })
    }

    pub(super) async fn place(&mut self, request: &MachineRequest) -> Result<(), Error> {
        if self.annotation(annotation::MACHINE_ID).is_some() {
            self.identity().await?;
        }
        let context = &self.shared.context;
        let mut recheck = None;
        let reserved = context.placements.reserve_machine(&self.machine, |view| {
            request.decide(&self.machine, view, &mut recheck)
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

    /// A shared provider may not read the bootstrap Secret, so it is given a copy.
    pub(super) async fn copy_bootstrap_data(&self) -> Result<(), Error> {
        let context = &self.shared.context;
        let source = self.machine.settings().user_data_secret_ref.as_ref();
        let copy = tenant_secrets::key_of(&self.machine)
            .filter(|copy| context.tenant_secrets.get(copy).is_none());
        let (Some(source), Some(copy), Some(identity)) =
            (source, copy, Identity::of(&self.machine))
        else {
            return Ok(());
        };
        let original = SourceKey::new(SourceKind::Secret, &self.machine, &source.name);
        let key = source.key.as_deref().unwrap_or(USER_DATA);
        // The provider reports data that is missing, if it still needs any.
        let Some(data) =
            original.fetch(&context.manager).await?.and_then(|mut it| it.data.remove(key))
        else {
            return Ok(());
        };
        let place = (copy.namespace.as_deref().unwrap_or_default(), &*copy.name);
        tenant_secrets::apply(
            &context.manager,
            place,
            tenant_secrets::metadata(&identity),
            (key, &data),
        )
        .await
    }

    /// A VM that the backend or an administrator has migrated counts where it is now.
    pub(super) async fn follow_backend(&mut self) -> Result<(), Error> {
        let machine = MachineView::of(&self.machine);
        // An outdated status could undo the change that was last made here.
        if !machine.is_at_rest() {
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
        if machine.creation.provider_id.is_some()
            && !machine.is_deleting
            && let Some(binding) = &machine.binding
        {
            let Identity { namespace, .. } = &binding.identity;
            let successor = |view: &View| {
                let new =
                    handover::successor(&binding.identity, &placement, &binding.class.spec, view)?;
                new.map(|new| sharing::check_handover(&self.machine, &new).map(|()| new))
                    .transpose()
            };
            match self.shared.context.placements.look_at(namespace, successor) {
                Ok(None) => {}
                Ok(Some(new)) => {
                    let spec = json!({"providerRef": ProviderRef::new(new.provider_key(), namespace), "failureDomain": new.failure_domain});
                    let annotations = json!({annotation::PLACEMENT: stored::write(&new)});
                    return self
                        .patch(json!({"metadata": {"annotations": annotations}, "spec": spec}))
                        .await;
                }
                Err(problem) => {
                    self.shared.context.manager.events.warning(&self.machine, &problem).await
                }
            }
        }
        let reported = machine.status.failure_domain;
        let Some(domain) = reported.filter(|domain| *domain != placement.failure_domain) else {
            return Ok(());
        };
        placement.failure_domain = domain;
        self.annotate(json!({annotation::PLACEMENT: stored::write(&placement)})).await
    }
}

//! Keeps one Provider's workload, until the Provider and its last machine are gone.

use std::collections::HashSet;
use std::sync::Arc;

use banlieue_api::backends::BackendKinds;
use banlieue_api::condition::{ConditionType, Conditions, Problem, Reason};
use banlieue_api::names::{annotation, finalizer};
use banlieue_api::provider::{self, Provider};
use banlieue_api::provider_class::{ContainerImage, ProviderClass, ProviderClassSpec};
use banlieue_runtime::objects::{has_finalizer, is_deleting};
use banlieue_runtime::{Error, Next, key};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;
use serde_json::json;

use crate::context::Context;
use crate::managed::Protection;
use crate::manifests::{Workload, owner, workload_name};
use crate::{class, credentials};

pub async fn reconcile(provider: Arc<Provider>, context: Arc<Context>) -> Result<Next, Error> {
    let manager = &context.manager;
    let provider = &*provider;
    let api = manager.api::<Provider>(&provider.namespace().unwrap_or_default());
    let class = context.classes.get(&ObjectRef::new(&provider.spec.provider_class_ref.name));
    let is_paused = class.as_ref().is_some_and(|class| class.spec.paused);
    // The controller holds a Provider for exactly as long as it has machines or volumes.
    let in_use = has_finalizer(provider, finalizer::IN_USE);
    context.credentials.update(provider, in_use).await?;

    if is_deleting(provider) && !in_use {
        context.managed.prune(&|of| of == owner(provider), &[]).await?;
        manager.set_finalizer(&api, provider, finalizer::PROVIDER_WORKLOAD, false).await?;
        return Ok(Next::OnChange);
    }
    if !is_paused
        && !is_deleting(provider)
        && !has_finalizer(provider, finalizer::PROVIDER_WORKLOAD)
    {
        manager.set_finalizer(&api, provider, finalizer::PROVIDER_WORKLOAD, true).await?;
        return Ok(Next::OnChange);
    }

    let outcome = match is_paused {
        true => Err(Problem::new(Reason::Paused, "the ProviderClass is paused").into()),
        false => deploy(&context, provider, class.as_deref(), in_use).await,
    };
    match outcome {
        Err(error) if error.is_stale() => Err(error),
        Err(error @ Error::Kubernetes(_)) => {
            report(&context, provider, Err(error.problem())).await.and(Err(error))
        }
        outcome => report(&context, provider, outcome.map_err(|error| error.problem()))
            .await
            .map(|()| Next::OnChange),
    }
}

/// Returns the namespace that the pods run in.
async fn deploy(
    context: &Context,
    provider: &Provider,
    class: Option<&ProviderClass>,
    in_use: bool,
) -> Result<String, Error> {
    let has_class = class.is_some();
    let (class, image) = match class {
        Some(class) => (class.spec.clone(), class.spec.image.reference()),
        None => default_class(context, provider)?,
    };
    let backend = class::check(&class)?;
    let own_namespace = context.manager.client.default_namespace();
    let served = provider.namespace().unwrap_or_default();
    let mut namespace = class.workload_namespace.as_deref().unwrap_or(own_namespace);
    // No pod can start in a namespace that is being deleted, and its VMs still have to be destroyed.
    if namespace == served && is_deleting(provider) && is_terminating(context, &served).await? {
        namespace = own_namespace;
    }

    let otlp_endpoint = context.settings.otlp_endpoint.as_deref();
    let objects =
        Workload { provider, class: &class, has_class, backend, image, namespace, otlp_endpoint }
            .objects();
    let name = workload_name(provider);
    for object in &objects {
        let meta = &object["metadata"];
        let is_rbac = object["kind"] == "Role" || object["kind"] == "RoleBinding";
        // Deleting the Provider's namespace would take its permissions before its machines.
        let protection = match is_rbac && meta["name"] == *name {
            true if in_use => Protection::Blocked,
            true => Protection::Finalizer,
            false => Protection::None,
        };
        // Pods in an earlier namespace have a Lease of their own, so they go before new ones come.
        if object["kind"] == "Deployment" {
            context.managed.prune(&|of| of == owner(provider), &objects).await?;
        }
        context.managed.apply(object, protection).await?;
    }
    Ok(namespace.into())
}

/// Stands in for a missing class, unless that would replace what a class has set up.
fn default_class(
    context: &Context,
    provider: &Provider,
) -> Result<(ProviderClassSpec, String), Problem> {
    let backend = &provider.spec.provider_class_ref.name;
    let image =
        context.settings.default_image.clone().filter(|_| BackendKinds::named(backend).is_some());
    let had_class = deployment_of(context, provider).is_some_and(|deployment| {
        deployment.annotations().contains_key(annotation::PROVIDER_CLASS)
    });
    let image = image.filter(|_| !had_class);
    let image = image.ok_or_else(|| {
        Problem::new(Reason::ProviderClassNotFound, format!("waiting for ProviderClass {backend}"))
    })?;
    let unused = ContainerImage { repository: "banlieue".into(), ..ContainerImage::default() };
    Ok((
        ProviderClassSpec {
            backend: backend.clone(),
            image: unused,
            ..ProviderClassSpec::default()
        },
        image,
    ))
}

fn deployment_of(context: &Context, provider: &Provider) -> Option<Arc<Deployment>> {
    let name = workload_name(provider);
    context.deployments.find(|deployment| deployment.metadata.name.as_ref() == Some(&name))
}

async fn is_terminating(context: &Context, namespace: &str) -> Result<bool, Error> {
    Ok(is_deleting(&context.manager.cluster_api::<Namespace>().get_metadata(namespace).await?))
}

async fn report(
    context: &Context,
    provider: &Provider,
    deployed: Result<String, Problem>,
) -> Result<(), Error> {
    let status = provider.status.clone().unwrap_or_default();
    let deployment = match &deployed {
        Ok(namespace) => context.deployments.get(&key(namespace, &workload_name(provider))),
        Err(_) => deployment_of(context, provider),
    };
    let applied_generation =
        status.workload.as_ref().and_then(|workload| workload.observed_generation);
    let workload = deployment.as_ref().map(|deployment| provider::Workload {
        deployment_name: deployment.name_any(),
        namespace: deployment.namespace().unwrap_or_default(),
        ready_replicas: deployment
            .status
            .as_ref()
            .and_then(|status| status.ready_replicas)
            .unwrap_or(0)
            .unsigned_abs(),
        observed_generation: if deployed.is_ok() {
            provider.metadata.generation
        } else {
            applied_generation
        },
    });
    let problem = deployed.err().or_else(|| match &workload {
        Some(workload) if workload.ready_replicas > 0 => None,
        _ => Some(Problem::new(
            Reason::Pending,
            format!("no pod of Deployment {} is ready", workload_name(provider)),
        )),
    });

    let kind = ConditionType::WorkloadReady;
    let old: Conditions = status.conditions.only(kind);
    let mut conditions = old.clone();
    conditions.set_from(kind, problem.as_ref());
    conditions.stamp(provider.metadata.generation);
    if (&conditions, &workload) != (&old, &status.workload) {
        let manager = &context.manager;
        let mut status = json!({"conditions": conditions});
        if let Some(workload) = workload {
            status["workload"] = json!(workload);
        }
        manager
            .apply_status(
                &manager.api(&provider.namespace().unwrap_or_default()),
                provider,
                &manager.field_manager,
                status,
            )
            .await?;
        manager.events.transitions(provider, &old, &conditions, &[kind]).await;
    }
    Ok(())
}

/// Removes what belongs to Providers that went without their finalizer.
pub async fn sweep(context: &Context) -> Result<(), Error> {
    let is_gone = |of: &str| {
        of.split_once('/').is_some_and(|(namespace, name)| {
            let is_served = context.manager.namespace.as_ref().is_none_or(|it| it == namespace);
            is_served && context.providers.get(&key(namespace, name)).is_none()
        })
    };
    context.managed.prune(&is_gone, &[]).await?;
    let living: HashSet<_> = context
        .providers
        .state()
        .iter()
        .map(|provider| credentials::finalizer_of(provider))
        .collect();
    context.credentials.release(|finalizer| !living.contains(finalizer)).await
}

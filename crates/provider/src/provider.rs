//! The Provider reconciler: opens the backend, and publishes what is found there.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use banlieue_api::binding::CreationRecord;
use banlieue_api::blueprint::Machine;
use banlieue_api::condition::ConditionType::HostsUnique;
use banlieue_api::condition::ConditionType::{ProviderReachable, Ready, WorkloadReady};
use banlieue_api::condition::{Problem, Reason, Status};
use banlieue_api::identity::Identity;
use banlieue_api::provider::{Provider, ProviderStatus, UNCLAIMED_LIMIT, Unavailable};
use banlieue_runtime::objects::is_deleting;
use banlieue_runtime::{Error, Next, key};
use kube::api::{Patch, PatchParams};
use kube::runtime::reflector::ObjectRef;
use serde_json::json;

use crate::context::{Context, Link};
use crate::usage::Placed;
use crate::volume::marks::Marks;
use crate::{Access, Backend, Discovery, MarkedVolume, leftovers, settings};

/// For what no event announces, such as a new bridge.
const REDISCOVER: Duration = Duration::from_secs(30);

pub async fn reconcile<B: Backend>(
    provider: Arc<Provider>,
    context: Arc<Context<B>>,
) -> Result<Next, Error> {
    let class_name = &provider.spec.provider_class_ref.name;
    let class = context.provider_classes.get(&ObjectRef::new(class_name));
    // The parts that others write are left out.
    let mut old = ProviderStatus {
        workload: None,
        drains: Vec::new(),
        leftovers: Vec::new(),
        abandoned_vms: Vec::new(),
        fencing: Vec::new(),
        ..provider.status.clone().unwrap_or_default()
    };
    old.conditions.remove(WorkloadReady);
    old.conditions.remove(HostsUnique);
    let mut new = old.clone();
    new.conditions.set_paused(provider.is_paused().then_some("nothing is done on the backend"));
    let mut next = Ok(Next::After(REDISCOVER));

    match provider.backend(class.as_deref()) {
        Some(backend) if backend != B::Machine::BACKEND => {
            tracing::error!(
                backend,
                "this Provider belongs to another backend; run that one's provider"
            );
            *context.link.lock() = None;
            return Ok(Next::OnChange);
        }
        // A class that is deleted does not take a working backend from its VMs.
        None if !matches!(context.backend(), Some(Ok(_))) => {
            let message = format!("waiting for ProviderClass {class_name}");
            let problem = Problem::new(Reason::ProviderClassNotFound, message);
            new.conditions.set_false(Ready, &problem);
            *context.link.lock() = Some(Err(problem));
        }
        _ if provider.is_paused() => {
            // This takes back what the controller wrote while no provider ran.
            for kind in [Ready, ProviderReachable] {
                if new.conditions.is(kind, Status::Unknown) {
                    new.conditions.set(kind, Status::Unknown, Reason::Paused.as_str(), "");
                }
            }
        }
        _ => match (placed(&context), discover(&context, &provider).await) {
            (before, Ok((backend, discovery, volumes))) => {
                context.outage.send_modify(|outage| outage.is_unreachable = false);
                let placed = before.and_later(placed(&context));
                publish(&context, &provider, &mut new, discovery, &placed);
                if let Some(volumes) = volumes {
                    list_unclaimed_volumes(&context, volumes, &mut new);
                }
                leftovers::prune(&context, &backend, &provider).await?;
            }
            // The failure domains stay as they were last seen.
            (_, Err(problem)) => {
                context.outage.send_modify(|outage| outage.is_unreachable = true);
                new.conditions.set_false(Ready, &problem);
                new.conditions.set_false(ProviderReachable, &problem);
                next = Err(problem.into());
            }
        },
    }

    new.installation = Some(context.installation.clone());
    new.lease.clone_from(&context.manager.lease);
    new.observed_generation = provider.metadata.generation;
    new.conditions.stamp(provider.metadata.generation);
    if new != old {
        let manager = &context.manager;
        let mut status = json!(new);
        // Left out, these would stay if another manager, such as a restore, had written them.
        status["unclaimedVMs"] = json!(new.unclaimed_vms);
        status["unclaimedVolumes"] = json!(new.unclaimed_volumes);
        manager.apply_status(&manager.served(), &*provider, &manager.field_manager, status).await?;
        manager.events.transitions(&*provider, &old.conditions, &new.conditions, &[Ready]).await;
    }
    next
}

/// Changes a list in the status. Others write there too, so it is read afresh and the write is version-checked.
pub async fn edit_list<B: Backend, T: Clone + serde::Serialize>(
    context: &Context<B>,
    field: &str,
    listed: fn(&Provider) -> &[T],
    change: impl FnOnce(&Provider, &mut Vec<T>) -> Result<(), Problem>,
) -> Result<(), Error> {
    let _turn = context.status_lists.lock().await;
    let (api, name) = (context.manager.served::<Provider>(), &context.wakers.provider_name);
    let provider = api.get(name).await?;
    let mut list = listed(&provider).to_vec();
    change(&provider, &mut list)?;
    let patch = json!({
        "metadata": {"resourceVersion": provider.metadata.resource_version},
        "status": {field: list},
    });
    api.patch_status(name, &PatchParams::default(), &Patch::Merge(patch)).await?;
    Ok(())
}

fn placed<B: Backend>(context: &Context<B>) -> Placed {
    Placed::among(context.machines.state().iter().map(Arc::as_ref))
}

/// The volumes are `None` if they cannot be listed. The Provider's list then stays as it was.
async fn discover<B: Backend>(
    context: &Context<B>,
    provider: &Provider,
) -> Result<(Arc<B>, Discovery, Option<Vec<MarkedVolume>>), Problem> {
    let needs_credentials = B::needs_credentials(&provider.spec.connection.endpoint);
    let Context { manager, wakers, .. } = context;
    let access = context
        .access
        .lock()
        .await
        .read(manager, &wakers.provider, provider, needs_credentials)
        .await;
    let backend = reconnect(context, provider, access)?;
    let mut discovery = context.read("discover", backend.discover(provider)).await?;
    if let Ok(failovers) = backend.failovers() {
        let has_peers = context.has_peers(provider).await.unwrap_or_default();
        match context.read("tend", failovers.tend_shared_storage(provider, has_peers)).await {
            Ok(true) => discovery = context.read("discover", backend.discover(provider)).await?,
            Ok(false) => {}
            Err(error) if error.is_outage() => return Err(error.into()),
            Err(error) => discovery.warnings.push(error.message),
        }
    }
    let listed = Marks { context, backend: &*backend, provider }.list().await;
    let volumes = match listed {
        // New VMs wait for a Provider's first report, which must not pass over volumes that could not be listed.
        Err(error) if provider.failure_domains().is_empty() => return Err(error.into()),
        listed => listed
            .inspect_err(|error| tracing::warn!(%error, "cannot list the volumes on the backend"))
            .ok(),
    };
    Ok((backend, discovery, volumes))
}

fn list_unclaimed_volumes<B: Backend>(
    context: &Context<B>,
    mut found: Vec<MarkedVolume>,
    status: &mut ProviderStatus,
) {
    let recorded: BTreeSet<_> =
        context.volumes.state().iter().filter_map(|volume| volume.tag()).collect();
    found.retain(|found| !recorded.contains(&found.mark.tag));
    found.sort_by(|one, other| one.mark.id.cmp(&other.mark.id));
    status.unclaimed_volumes = found.iter().take(UNCLAIMED_LIMIT).map(Into::into).collect();
}

/// Opens the backend again if its endpoint or credentials have changed.
fn reconnect<B: Backend>(
    context: &Context<B>,
    provider: &Provider,
    access: Result<Access, Problem>,
) -> Result<Arc<B>, Problem> {
    let mut link = context.link.lock();
    match (&*link, &access) {
        (Some(Ok(link)), Ok(access)) if link.access == *access => return Ok(link.backend.clone()),
        // Credentials that were deleted along with the VMs must still serve to destroy them.
        (Some(Ok(link)), Err(problem))
            if problem.reason == Reason::SecretMissing
                && link.access.connection == provider.spec.connection =>
        {
            return Err(problem.clone());
        }
        _ => {}
    }
    let opened = access.and_then(|access| {
        let wakers = context.wakers.clone();
        let backend = Arc::new(B::open(&access, Arc::new(move |event| wakers.handle(event)))?);
        if let Ok(failovers) = backend.failovers() {
            failovers.set_peers(Arc::new(crate::peers::OpenPeers::<B>::new(&context.manager)));
        }
        Ok(Link { access, backend })
    });
    let result = opened.as_ref().map(|link| link.backend.clone()).map_err(Clone::clone);
    let is_same_failure = matches!((&*link, &opened), (Some(Err(old)), Err(new)) if old == new);
    *link = Some(opened);
    if !is_same_failure {
        context.wakers.wake_machines_and_images();
    }
    result
}

fn publish<B: Backend>(
    context: &Context<B>,
    provider: &Provider,
    status: &mut ProviderStatus,
    discovery: Discovery,
    placed: &Placed,
) {
    let Discovery { mut failure_domains, shortfalls, mut warnings, residents } = discovery;
    warnings.extend(settings::unknown_domains(provider, &failure_domains));
    warnings.extend(settings::warnings(provider, B::Machine::BACKEND));
    warnings.extend(settings::own_balancer(provider, &failure_domains));
    warnings.extend(settings::unusable_fencing(provider));
    for domain in &mut failure_domains {
        domain.labels = provider.labels_of(domain);
        // One that is offline keeps the figures that it last had.
        if domain.unavailable != Some(Unavailable::Offline) {
            placed.account(domain, &residents);
        }
        let old = status.failure_domains.iter().find(|old| old.name == domain.name);
        let old = old.and_then(|old| old.attributes.capacity.as_ref());
        if let (Some(old), Some(new)) = (old, &mut domain.attributes.capacity)
            && old.is_close_to(new)
        {
            new.clone_from(old);
        }
    }
    status.failure_domains = failure_domains;

    let namespace = &context.wakers.namespace;
    // A machine that has created nothing, such as one that waits to take the VM back, does not claim it yet.
    // The controller may have listed a VM while the backend was being read, because its machine was going.
    let latest = context.providers.get(&context.wakers.provider_key());
    let is_unclaimed = |owner: &Identity| {
        let is_listed =
            latest.as_ref().is_some_and(|it| it.has_unclaimed_vm(&owner.namespace, &owner.name));
        match context.machines.get(&key(&owner.namespace, &owner.name)) {
            Some(machine) if is_deleting(&*machine) && is_listed => true,
            Some(machine) => CreationRecord::of_machine(&*machine).is_empty(),
            None => is_listed || !placed.has(owner),
        }
    };
    let owners = residents.into_iter().filter_map(|resident| resident.owner);
    let is_served = |owner: &Identity| context.is_shared || owner.namespace == *namespace;
    let owners = owners.filter(|owner| {
        is_served(owner)
            && owner.name.len() <= 253
            && owner.namespace.len() <= 63
            && is_unclaimed(owner)
            && !provider.has_abandoned(&owner.id)
    });
    let mut names = Vec::from_iter(owners.map(|it| provider.vm_name(&it.namespace, &it.name)));
    names.sort();
    names.dedup();
    names.truncate(UNCLAIMED_LIMIT);
    status.unclaimed_vms = names;

    status.conditions.set_from(ProviderReachable, None);
    if shortfalls.is_empty() {
        status.conditions.set_true(Ready, Reason::Reconciled, &warnings.join(". "));
    } else {
        let message = [shortfalls, warnings].concat().join(". ");
        status.conditions.set_false(Ready, &Problem::new(Reason::CapabilitiesIncomplete, message));
    }
}

//! Notices a provider that has stopped, by its Lease.
//!
//! What a provider last wrote would otherwise stand for ever. So its Provider and its machines are
//! set to `Unknown`, as Kubernetes does with a silent node. A provider that returns overwrites that.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use banlieue_api::condition::ConditionType::{ProviderReachable, Ready};
use banlieue_api::condition::{Conditions, Problem, Reason, Status};
use banlieue_api::names::label;
use banlieue_api::provider::Provider;
use banlieue_runtime::{Cache, Error, Next, Queue, Role, Watch, key};
use futures::FutureExt;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::ResourceExt;
use kube::runtime::watcher;
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use crate::context::Context;
use crate::wiring::{Loop, OTHER_CONCURRENCY};

/// A leader renews every 5 s, and a standby takes over after 15.
const SILENCE: Duration = Duration::from_secs(20);
const FIELD_MANAGER: &str = "banlieue.io/liveness";

struct Liveness {
    context: Arc<Context>,
    leases: Cache<Lease>,
    renewals: Renewals,
}

/// When each Lease was last seen to be renewed, by `NAMESPACE/NAME`. No two clocks are compared.
type Renewals = Arc<Mutex<HashMap<String, Instant>>>;

fn renewed_at(lease: &Lease) -> Option<MicroTime> {
    lease.spec.as_ref()?.renew_time.clone()
}

pub fn wire(role: &Role, providers: &mut Watch<Provider>) -> Loop {
    let queue = Queue::new(role, "provider-liveness", OTHER_CONCURRENCY);
    providers.on_change(queue.waker().listener());
    let ours = watcher::Config::default().labels(label::LEASE);
    let mut leases = Watch::<Lease>::filtered(role.cluster_api(), ours);
    let renewals = Renewals::default();
    leases.on_change({
        let renewals = renewals.clone();
        move |change| {
            let name = format!(
                "{}/{}",
                change.object.namespace().unwrap_or_default(),
                change.object.name_any()
            );
            if change.new.is_none() {
                renewals.lock().remove(&name);
            } else if change.old.map(renewed_at) != change.new.map(renewed_at) {
                renewals.lock().insert(name, Instant::now());
            }
        }
    });
    let leases = leases.start(role);
    Box::new(|context| {
        let liveness = Arc::new(Liveness { context: context.clone(), leases, renewals });
        async move { queue.run(&context.providers, liveness, reconcile).await }.boxed()
    })
}

async fn reconcile(provider: Arc<Provider>, liveness: Arc<Liveness>) -> Result<Next, Error> {
    let Liveness { context, leases, renewals } = &*liveness;
    let Some(status) = &provider.status else { return Ok(Next::OnChange) };
    let Some(lease) = &status.lease else { return Ok(Next::OnChange) };
    let silence = renewals.lock().entry(lease.clone()).or_insert_with(Instant::now).elapsed();
    if let Some(rest) = SILENCE.checked_sub(silence) {
        return Ok(Next::After(rest));
    }
    let (role, namespace, name) =
        (&context.role, provider.namespace().unwrap_or_default(), provider.name_any());
    let message = format!(
        "the provider of Provider {name} has stopped renewing the Lease {lease}; check its pod"
    );
    let problem = Problem::new(Reason::ProviderNotAlive, message);
    if status.conditions.get(Ready).is_none_or(|ready| ready.reason != problem.reason.as_str()) {
        // The silence could be that of our own watch.
        let (home, lease) = lease.split_once('/').unwrap_or_default();
        let live = role.api::<Lease>(home).get_opt(lease).await?;
        let cached = leases.get(&key(home, lease));
        if live.as_ref().and_then(renewed_at) != cached.as_deref().and_then(renewed_at) {
            return Ok(Next::After(SILENCE / 4));
        }
        let mut conditions = Conditions::default();
        for kind in [Ready, ProviderReachable] {
            conditions.set(kind, Status::Unknown, problem.reason.as_str(), &problem.message);
        }
        conditions.stamp(provider.metadata.generation);
        let status = json!({"conditions": conditions});
        role.apply_status(&role.api(&namespace), &*provider, FIELD_MANAGER, status).await?;
        role.events.warning(&*provider, &problem).await;
    }
    for kind in context.machines.kinds() {
        kind.report_unattended(&namespace, &name, &problem).await?;
    }
    // A machine may still be made for it.
    Ok(Next::After(SILENCE / 4))
}

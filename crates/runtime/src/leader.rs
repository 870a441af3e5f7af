//! Leader election on a Lease. Every write is version-checked, and no two clocks are compared.

use banlieue_api::names::label;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::Api;
use kube::api::ObjectMeta;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::{Cache, Error, Manager, StartError, Watch};

const LEASE_SECONDS: i32 = 15;
const RENEW_INTERVAL: Duration = Duration::from_secs(5);
/// A leader stops this long after it began its last good renewal, before another may start.
const RENEW_DEADLINE: Duration = Duration::from_secs(12);
const RETRY: Duration = Duration::from_secs(1);
const NEXT_RENEWAL_TRY: Duration = Duration::from_millis(1500);

pub struct Election {
    manager: Manager,
    api: Api<Lease>,
    name: String,
    seen: watch::Receiver<Option<Lease>>,
    cache: Cache<Lease>,
}

impl Election {
    pub fn join(manager: &Manager, namespace: &str, name: &str) -> Self {
        let (api, (sender, seen)) = (manager.api::<Lease>(namespace), watch::channel(None));
        let mut watch = Watch::named(api.clone(), name);
        watch.on_change(move |change| drop(sender.send_replace(change.new.cloned())));
        Self { manager: manager.clone(), api, name: name.into(), seen, cache: watch.start(manager) }
    }

    /// As `NAMESPACE/NAME`.
    pub(crate) fn lease(&self) -> String {
        format!("{}/{}", self.api.namespace().unwrap_or_default(), self.name)
    }

    /// Returns once this replica leads, with the Lease and when it was asked for.
    pub async fn win(&self) -> (Lease, Instant) {
        self.cache.synced().await;
        tracing::info!(lease = self.name, "waiting to lead");
        let mut seen = self.seen.clone();
        loop {
            let lease = seen.borrow_and_update().clone();
            if lease.as_ref().is_some_and(|lease| holder(lease).is_some() && !self.is_ours(lease)) {
                let seconds =
                    lease.as_ref().and_then(|lease| lease.spec.as_ref()?.lease_duration_seconds);
                let term =
                    Duration::from_secs(seconds.unwrap_or(LEASE_SECONDS).unsigned_abs().into());
                if let Ok(Ok(())) = timeout(term, seen.changed()).await {
                    continue;
                }
            }
            let asked_at = Instant::now();
            match timeout(RENEW_INTERVAL, self.take(lease)).await {
                Ok(Ok(lease)) => {
                    tracing::info!(lease = self.name, "leading");
                    return (lease, asked_at);
                }
                Ok(Err(error)) if !error.is_stale() => {
                    tracing::warn!(lease = self.name, %error, "cannot take the Lease")
                }
                _ => {}
            }
            sleep(RETRY).await;
        }
    }

    /// Keeps the Lease renewed, and returns once it is lost or may be.
    pub async fn hold(&self, (mut lease, mut renewed_at): (Lease, Instant)) -> StartError {
        let taken_away = async {
            let (mut seen, is_ours) = (self.seen.clone(), |lease: &Option<Lease>| {
                lease.as_ref().is_some_and(|lease| self.is_ours(lease))
            });
            // The watch may not show our own write yet.
            drop(seen.wait_for(is_ours).await);
            drop(seen.wait_for(|lease| !is_ours(lease)).await);
        };
        let unrenewed = async {
            while let Ok(Some(renewed)) =
                timeout_at(renewed_at + RENEW_DEADLINE, self.renew(&lease)).await
            {
                (lease, renewed_at) = renewed;
            }
        };
        tokio::select! {
            biased;
            () = taken_away => {}
            () = unrenewed => {}
        }
        StartError::LeadershipLost(self.name.clone())
    }

    /// Lets a standby take over at once.
    pub async fn resign(&self) {
        let release = async {
            let lease = self.api.get(&self.name).await?;
            if self.is_ours(&lease) {
                self.write(&lease, json!({"holderIdentity": null})).await?;
            }
            Ok::<_, Error>(())
        };
        if !matches!(timeout(RENEW_INTERVAL, release).await, Ok(Ok(()))) {
            tracing::warn!(lease = self.name, "could not release the Lease; it will expire");
        }
    }

    async fn take(&self, lease: Option<Lease>) -> Result<Lease, Error> {
        let lease = match lease {
            Some(lease) => lease,
            None => {
                let metadata =
                    ObjectMeta { name: Some(self.name.clone()), ..ObjectMeta::default() };
                self.api
                    .create(&self.manager.post_params(), &Lease { metadata, spec: None })
                    .await?
            }
        };
        let now = MicroTime(banlieue_api::env::now());
        let term = json!({"holderIdentity": self.manager.identity, "leaseDurationSeconds": LEASE_SECONDS, "acquireTime": now, "renewTime": now});
        self.write(&lease, term).await
    }

    /// Waits until a renewal is due, and tries until it is done. `None` if the Lease is another's.
    async fn renew(&self, lease: &Lease) -> Option<(Lease, Instant)> {
        sleep(RENEW_INTERVAL).await;
        // A request may hang on a dead connection or only be slow, so the next goes out beside it.
        let mut tries = FuturesUnordered::from_iter([self.try_renewal(Some(lease.clone()))]);
        loop {
            tokio::select! {
                biased;
                Some(outcome) = tries.next() => match outcome {
                    Ok(renewed) => return renewed,
                    Err(error) if error.is_stale() => tries.push(self.try_renewal(None)),
                    Err(error) => tracing::warn!(lease = self.name, %error, "cannot renew the Lease"),
                },
                () = sleep(NEXT_RENEWAL_TRY) => tries.push(self.try_renewal(None)),
            }
        }
    }

    async fn try_renewal(&self, known: Option<Lease>) -> Result<Option<(Lease, Instant)>, Error> {
        let lease = match known {
            Some(lease) => lease,
            None => self.api.get(&self.name).await?,
        };
        if !self.is_ours(&lease) {
            return Ok(None);
        }
        let asked_at = Instant::now();
        let renewal = json!({"renewTime": MicroTime(banlieue_api::env::now())});
        Ok(Some((self.write(&lease, renewal).await?, asked_at)))
    }

    async fn write(&self, lease: &Lease, spec: Value) -> Result<Lease, Error> {
        let patch = json!({"metadata": {"labels": {label::LEASE: "true"}}, "spec": spec});
        Ok(self.manager.patch(&self.api, &lease.metadata, patch).await?)
    }

    fn is_ours(&self, lease: &Lease) -> bool {
        holder(lease) == Some(&self.manager.identity)
    }
}

fn holder(lease: &Lease) -> Option<&String> {
    lease.spec.as_ref()?.holder_identity.as_ref().filter(|identity| !identity.is_empty())
}

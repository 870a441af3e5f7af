//! Leader election.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use kube_lease_manager::{LeaseManager, LeaseManagerBuilder};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::{Cache, Role, StartError, Watch};

const LEASE_SECONDS: u64 = 15;
/// How long before it would expire the Lease is renewed.
const GRACE_SECONDS: u64 = 10;
/// A leader that has seen no renewal for this long stops, before another may start.
const RENEW_DEADLINE: Duration = Duration::from_secs(12);
const RETRY: Duration = Duration::from_secs(1);

pub(crate) struct Election {
    lease: String,
    manager: LeaseManager,
    identity: String,
    /// Who holds the Lease. It is marked changed at every write.
    holder: watch::Receiver<Option<String>>,
    _watch: Cache<Lease>,
}

impl Election {
    pub async fn join(role: &Role, namespace: &str, name: &str) -> Result<Self, StartError> {
        let lease = format!("{namespace}/{name}");
        let identity = role.identity.clone();
        let builder = LeaseManagerBuilder::new(role.client.clone(), name)
            .with_namespace(namespace)
            .with_identity(&identity)
            .with_duration(LEASE_SECONDS)
            .with_grace(GRACE_SECONDS);
        let failed = |cause: &dyn ToString| StartError::Lease {
            lease: lease.clone(),
            cause: cause.to_string(),
        };
        let manager = builder.build().await.map_err(|error| failed(&error))?;

        let (sender, holder) = watch::channel(None);
        let mut watch =
            Watch::named(Api::<Lease>::namespaced(role.client.clone(), namespace), name);
        watch.on_change(move |change| {
            sender.send_replace(
                change.new.and_then(|lease| lease.spec.as_ref()?.holder_identity.clone()),
            );
        });
        Ok(Self { lease, manager, identity, holder, _watch: watch.start(role) })
    }

    /// Returns once this replica leads.
    pub async fn win(&self) {
        tracing::info!(lease = self.lease, "waiting to lead");
        let mut holder = self.holder.clone();
        loop {
            // The manager sleeps until the Lease would expire. A release must cut that short.
            let released = async {
                while holder.changed().await.is_ok() && holder.borrow_and_update().is_some() {}
            };
            tokio::select! {
                leads = self.next_change() => if leads { break },
                () = released => {}
            }
        }
        tracing::info!(lease = self.lease, "leading");
    }

    /// Keeps the Lease renewed, and returns once it is lost or may be.
    pub async fn hold(&self) -> StartError {
        let mut holder = self.holder.clone();
        holder.mark_unchanged();
        // The manager reports nothing while the API server is away, so renewals are counted here.
        let unrenewed = async {
            let ours = |name: &Option<String>| name.as_ref() == Some(&self.identity);
            while let Ok(true) = timeout(RENEW_DEADLINE, async {
                holder.changed().await.is_ok() && holder.wait_for(ours).await.is_ok()
            })
            .await
            {}
        };
        tokio::select! {
            () = async { while self.next_change().await {} } => {}
            () = unrenewed => {}
        }
        StartError::LeadershipLost(self.lease.clone())
    }

    pub async fn resign(&self) {
        if !matches!(timeout(RETRY * 3, self.manager.release()).await, Ok(Ok(()))) {
            tracing::warn!(lease = self.lease, "could not release the Lease; it will expire");
        }
    }

    async fn next_change(&self) -> bool {
        loop {
            match self.manager.changed().await {
                Ok(leads) => return leads,
                Err(error) => tracing::warn!(lease = self.lease, %error, "cannot use the Lease"),
            }
            tokio::time::sleep(RETRY).await;
        }
    }
}

//! The id of this cluster, which every mark names. See [`banlieue_lifecycle::custody`].

use std::time::Duration;

use banlieue_api::identity::tag;
use banlieue_runtime::Manager;
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;

const RETRY: Duration = Duration::from_secs(1);

/// This cluster's id. Nothing may be done without it, so this waits until it can be read.
pub async fn read(manager: &Manager) -> String {
    loop {
        match manager.cluster_api::<Namespace>().get_metadata("kube-system").await {
            Ok(namespace) => return tag(&namespace.uid().unwrap_or_default()),
            Err(error) => {
                tracing::warn!(%error, "cannot get the namespace kube-system, whose UID identifies this cluster")
            }
        }
        tokio::time::sleep(RETRY).await;
    }
}

//! Which cluster holds a VM, a volume or an imported image.
//!
//! A backup restored into a second cluster brings every name and id along, so those cannot say who
//! may change things on the backend. Each mark therefore also names an installation, whose id no
//! backup carries.

use std::time::Duration;

use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::tag;
use banlieue_api::names::annotation;
use banlieue_api::provider::Provider;
use banlieue_runtime::Role;
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;

const RETRY: Duration = Duration::from_secs(1);

/// This cluster's id. Nothing may be done without it, so this waits until it can be read.
pub async fn read(role: &Role) -> String {
    loop {
        match role.cluster_api::<Namespace>().get_metadata("kube-system").await {
            Ok(namespace) => return tag(&namespace.uid().unwrap_or_default()),
            Err(error) => {
                tracing::warn!(%error, "cannot get the namespace kube-system, whose UID identifies this cluster")
            }
        }
        tokio::time::sleep(RETRY).await;
    }
}

#[derive(Debug, PartialEq)]
pub enum Custody {
    Ours,
    /// It becomes ours once our id is written into its mark.
    ToTake,
    /// Nothing may be changed.
    Foreign(Problem),
}

/// Whose `what` is, given the installation that its mark names.
pub fn custody(provider: &Provider, own: &str, marked: Option<&str>, what: &str) -> Custody {
    let Some(marked) = marked else { return Custody::ToTake };
    if marked == own {
        return Custody::Ours;
    }
    // Naming both sides makes the annotation harmless in a backup that reaches a third cluster.
    let handover = format!("{marked}/{own}");
    if provider.annotations().get(annotation::TAKE_OVER) == Some(&handover) {
        return Custody::ToTake;
    }
    let message = format!(
        "{what} is held by another cluster, so this one changes nothing. To take over from that cluster, run \
         kubectl annotate providers --all --all-namespaces --overwrite {}={handover}",
        annotation::TAKE_OVER
    );
    Custody::Foreign(Problem::new(Reason::HeldByAnotherCluster, message))
}

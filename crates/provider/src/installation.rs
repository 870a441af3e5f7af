//! Which cluster holds a VM, a volume or an imported image.
//!
//! A backup restored into a second cluster brings every name and id along, so those cannot say who
//! may change things on the backend. Each mark therefore also names an installation, whose id no
//! backup carries.

use k8s_openapi::jiff::Timestamp;
use std::time::Duration;

use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::{random_tag, tag};
use banlieue_api::names::annotation;
use banlieue_api::provider::Provider;
use banlieue_runtime::Role;
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;

const RETRY: Duration = Duration::from_secs(1);
/// How long another cluster can use a handover token.
const HANDOVER: Duration = Duration::from_secs(30 * 60);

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

/// What a mark names in place of an installation while its VM is offered to whichever cluster shows this token.
pub fn handover_token(own: &str) -> String {
    format!("{own}.{}.{}", random_tag(), Timestamp::now().as_second())
}

/// A move copies a machine soon after it has paused it. A backup of a Cluster that stays paused
/// has the token too, and must not be able to take the VM later.
pub fn is_fresh(token: &str) -> bool {
    let issued = token.rsplit('.').next().and_then(|seconds| seconds.parse::<i64>().ok());
    issued.is_some_and(|issued| Timestamp::now().as_second().abs_diff(issued) < HANDOVER.as_secs())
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
    // A VM that is on offer stays with the cluster that offered it until another shows the token.
    let marked = marked.split_once('.').map_or(marked, |(offering, _)| offering);
    // Naming both sides makes the annotation harmless in a backup that reaches a third cluster.
    let handover = format!("{marked}/{own}");
    if marked == own || provider.annotations().get(annotation::TAKE_OVER) == Some(&handover) {
        return Custody::ToTake;
    }
    let message = format!(
        "{what} is held by another cluster, so this one changes nothing. To take over from that cluster, run \
         kubectl annotate providers --all --all-namespaces --overwrite {}={handover}",
        annotation::TAKE_OVER
    );
    Custody::Foreign(Problem::new(Reason::HeldByAnotherCluster, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judged(take_over: Option<&str>, marked: Option<&str>) -> Custody {
        let mut provider = Provider::new("kvm", Default::default());
        provider
            .annotations_mut()
            .extend(take_over.map(|value| (annotation::TAKE_OVER.into(), value.into())));
        custody(&provider, "here", marked, "the VM")
    }

    #[test]
    fn a_handover_token_expires() {
        assert!(is_fresh(&handover_token("here")));
        let an_hour_ago = Timestamp::now().as_second() - 3600;
        assert!(!is_fresh(&format!("here.0123456789.{an_hour_ago}")) && !is_fresh("here"));
    }

    #[test]
    fn only_an_annotation_that_names_both_clusters_takes_over() {
        assert_eq!(judged(None, Some("here")), Custody::Ours);
        assert_eq!(judged(None, None), Custody::ToTake);
        assert_eq!(judged(None, Some(&handover_token("here"))), Custody::ToTake);
        for marked in ["there".into(), handover_token("there")] {
            assert_eq!(judged(Some("there/here"), Some(&marked)), Custody::ToTake);
            for other in [None, Some("there/third"), Some("third/here"), Some("here/there")] {
                assert!(matches!(judged(other, Some(&marked)), Custody::Foreign(_)));
            }
        }
    }
}

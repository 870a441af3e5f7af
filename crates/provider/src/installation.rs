//! Which cluster holds a VM, a volume or an imported image.
//!
//! A backup restored into a second cluster brings every name and id along, so those cannot say who
//! may change things on the backend. Each mark therefore also names an installation, whose id no
//! backup carries.

use std::time::Duration;

use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::{random_tag, tag};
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

/// What a mark names in place of an installation while its machine is paused, and may be copied to
/// another cluster. The machine has the token too.
pub fn handover_token(own: &str) -> String {
    format!("{own}.{}", random_tag())
}

/// What the mark names once the machine has left this cluster. Whoever has the token may then take the VM.
pub fn released(token: &str) -> String {
    format!("{token}.released")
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
    fn only_an_annotation_that_names_both_clusters_takes_over() {
        assert_eq!(judged(None, Some("here")), Custody::Ours);
        assert_eq!(judged(None, None), Custody::ToTake);
        assert_eq!(judged(None, Some(&handover_token("here"))), Custody::ToTake);
        for marked in ["there".into(), handover_token("there"), released(&handover_token("there"))]
        {
            assert_eq!(judged(Some("there/here"), Some(&marked)), Custody::ToTake);
            for other in [None, Some("there/third"), Some("third/here"), Some("here/there")] {
                assert!(matches!(judged(other, Some(&marked)), Custody::Foreign(_)));
            }
        }
    }
}

//! Which cluster holds a VM, a volume or an imported image.
//!
//! A backup restored into a second cluster brings every name and id along, so those cannot say who
//! may change things on the backend. Each mark therefore also names an installation, whose id no
//! backup carries.

use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::tag;
use banlieue_api::names::annotation;
use banlieue_api::provider::Provider;
use kube::ResourceExt;

/// What a mark names in place of an installation while its machine is paused, and may be copied to
/// another cluster. The machine has the token too.
pub fn handover_token(own: &str, random: &str) -> String {
    format!("{own}.{}", tag(random))
}

/// What the mark names once the machine has left this cluster. Whoever has the token may then take the VM.
pub fn released(token: &str) -> String {
    format!("{token}.released")
}

#[derive(Clone, Debug, PartialEq)]
pub enum Custody {
    Ours,
    /// It becomes ours once our id is written into its mark.
    ToTake,
    /// Nothing may be changed.
    Foreign(Problem),
}

impl Custody {
    /// Whose `what` is, given the installation that its mark names.
    pub fn of(provider: &Provider, own: &str, marked: Option<&str>, what: &str) -> Self {
        let Some(marked) = marked else { return Self::ToTake };
        if marked == own {
            return Self::Ours;
        }
        // A VM that is on offer stays with the cluster that offered it until another shows the token.
        let marked = marked.split_once('.').map_or(marked, |(offering, _)| offering);
        // Naming both sides makes the annotation harmless in a backup that reaches a third cluster.
        let handover = format!("{marked}/{own}");
        if marked == own || provider.annotations().get(annotation::TAKE_OVER) == Some(&handover) {
            return Self::ToTake;
        }
        let message = format!(
            "{what} is held by another cluster, so this one changes nothing. To take over from that cluster, run \
         kubectl annotate providers --all --all-namespaces --overwrite {}={handover}",
            annotation::TAKE_OVER
        );
        Self::Foreign(Problem::new(Reason::HeldByAnotherCluster, message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn custody(take_over: Option<&str>, marked: Option<&str>) -> Custody {
        let mut provider = Provider::new("kvm", Default::default());
        provider
            .annotations_mut()
            .extend(take_over.map(|value| (annotation::TAKE_OVER.into(), value.into())));
        Custody::of(&provider, "here", marked, "the VM")
    }

    #[test]
    fn only_an_annotation_that_names_both_clusters_takes_over() {
        assert_eq!(custody(None, Some("here")), Custody::Ours);
        assert_eq!(custody(None, None), Custody::ToTake);
        assert_eq!(custody(None, Some(&handover_token("here", "1"))), Custody::ToTake);
        for marked in
            ["there".into(), handover_token("there", "1"), released(&handover_token("there", "1"))]
        {
            assert_eq!(custody(Some("there/here"), Some(&marked)), Custody::ToTake);
            for other in [None, Some("there/third"), Some("third/here"), Some("here/there")] {
                assert!(matches!(custody(other, Some(&marked)), Custody::Foreign(_)));
            }
        }
    }
}

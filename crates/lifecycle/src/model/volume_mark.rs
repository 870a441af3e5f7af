//! What a backend keeps beside a volume's disk, so that a cluster with no record of it can tell whose it is.

use banlieue_api::provider::UnclaimedVolume;
use std::fmt::{self, Display};

use banlieue_api::identity::{Identity, is_volume_tag, tag};

const PREFIX: &str = "banlieue-mark-";

/// Its text is a stored format. That has only lower-case letters, digits and hyphens, so it can be
/// the name of a file.
#[derive(Clone, Debug, PartialEq)]
pub struct VolumeMark {
    /// The volume's tag, which the disk itself carries.
    pub tag: String,
    /// A hash of the VMVolume's namespace.
    namespace: String,
    /// The cluster that holds the volume.
    pub installation: String,
    /// The VMVolume's id. The check within it tells which name it was issued to.
    pub id: String,
}

impl VolumeMark {
    pub fn new(identity: &Identity, installation: &str) -> Self {
        Self {
            tag: identity.volume_tag(),
            namespace: tag(&identity.namespace),
            installation: installation.into(),
            id: identity.id.clone(),
        }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.strip_prefix(PREFIX)?.splitn(4, '-').map(String::from);
        Some(Self {
            tag: parts.next().filter(|tag| is_volume_tag(tag))?,
            namespace: parts.next()?,
            installation: parts.next()?,
            id: parts.next()?,
        })
    }

    pub fn is_in(&self, namespace: &str) -> bool {
        self.namespace == tag(namespace)
    }
}

impl Display for VolumeMark {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tag, namespace, installation, id } = self;
        write!(formatter, "{PREFIX}{tag}-{namespace}-{installation}-{id}")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct MarkedVolume {
    pub mark: VolumeMark,
    /// With these two in a record, the backend can attach or remove the disk.
    pub failure_domain: String,
    pub backend_ref: String,
}

impl From<&MarkedVolume> for UnclaimedVolume {
    fn from(found: &MarkedVolume) -> Self {
        Self {
            id: found.mark.id.clone(),
            failure_domain: found.failure_domain.clone(),
            backend_ref: found.backend_ref.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_reads_back_and_knows_its_namespace() {
        let mark = VolumeMark::new(&Identity::issue("team", "data"), "0123456789");
        assert_eq!(VolumeMark::parse(&mark.to_string()), Some(mark.clone()));
        assert!(mark.is_in("team") && !mark.is_in("other"));
        assert_eq!(VolumeMark::parse("banlieue-mark-of-an-image.qcow2"), None);
    }
}

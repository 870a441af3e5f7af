//! The VMID that a machine means to take, and where.

use std::fmt::{self, Display};

use banlieue_provider::BackendError;

use crate::api::Member;
use crate::cluster::Cluster;
use crate::{MachineScope, Result};

/// Which cluster it is.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClusterIdentity {
    /// Empty for a node that stands alone.
    pub name: String,
    /// An intent of format 1 has none.
    pub id: Option<String>,
}

/// Stored as `VMID/NODE/CLUSTER/ID`.
#[derive(Debug, PartialEq)]
pub struct Intent {
    pub vmid: u32,
    pub node: String,
    pub cluster: ClusterIdentity,
}

impl Display for Intent {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}/{}", self.vmid, self.node, self.cluster.name)?;
        self.cluster.id.iter().try_for_each(|id| write!(formatter, "/{id}"))
    }
}

pub fn cluster_name(members: &[Member]) -> &str {
    members.iter().find(|member| member.kind == "cluster").map_or("", |cluster| &cluster.name)
}

impl Intent {
    pub fn of(scope: &MachineScope<'_>) -> Option<Self> {
        Self::parse(scope.intent?)
    }

    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.splitn(4, '/').map(String::from);
        let vmid = parts.next()?.parse().ok()?;
        let node = parts.next()?;
        let name = parts.next()?;
        Some(Self { vmid, node, cluster: ClusterIdentity { name, id: parts.next() } })
    }

    /// Whether it was recorded for the cluster that answers now.
    pub async fn is_of(&self, cluster: &Cluster, members: &[Member]) -> Result<bool> {
        let ClusterIdentity { name, id } = &self.cluster;
        Ok(match id {
            Some(_) => cluster.api.cluster_id().await? == *id,
            None if name.is_empty() => members.iter().any(|member| member.name == self.node),
            None => name == cluster_name(members),
        })
    }

    /// Another cluster's lack of the VM proves nothing.
    pub async fn check_same_cluster(&self, cluster: &Cluster, members: &[Member]) -> Result<()> {
        if self.is_of(cluster, members).await? {
            return Ok(());
        }
        let name = &self.cluster.name;
        let made_on = if name.is_empty() { &self.node } else { name };
        Err(BackendError::wrong_endpoint(made_on, "another cluster"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_stored_forms_read_back() {
        for (text, id) in [("7/a/lab", None), ("7/a/", None), ("7/a//0f3c", Some("0f3c"))] {
            let intent = Intent::parse(text).unwrap();
            assert_eq!((&*intent.to_string(), intent.cluster.id.as_deref()), (text, id));
        }
    }
}

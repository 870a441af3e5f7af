//! Tells one cluster from another. Names cannot, since clusters that were set up alike share them.

use banlieue_api::identity::tag;
use banlieue_provider::best_effort;
use reqwest::Method;

use super::client::{Client, Request};
use super::types::Scalars;
use crate::Result;

/// Any user may ask this, and the node that is asked answers itself.
pub(super) fn request() -> Request {
    Request::new(Method::GET, &["nodes", "localhost", "certificates", "info"], Vec::new())
}

/// Every cluster makes a certificate authority of its own, which all its nodes share. It stays when
/// the nodes' certificates are renewed or replaced.
pub(super) fn cluster_id(certificates: Vec<Scalars>) -> Option<String> {
    certificates.into_iter().find_map(|Scalars(row)| {
        row.get("filename").filter(|name| *name == "pve-root-ca.pem")?;
        row.get("fingerprint").map(|fingerprint| tag(fingerprint))
    })
}

impl Client {
    /// `None` if the server refuses to say, which never passes for a known cluster.
    pub async fn cluster_id(&self) -> Result<Option<String>> {
        let id = best_effort(self.call(&request()).await)?.and_then(cluster_id);
        Ok(id.inspect(|id| self.endpoints.learn_cluster(id)))
    }

    /// Lets fallback addresses be checked even if the endpoint has been down since this process started.
    pub fn recall_cluster(&self, id: &str) {
        self.endpoints.recall_cluster(id);
    }
}

//! Which node is asked. Any of them answers for the whole cluster.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use banlieue_api::condition::{Problem, Reason};
use banlieue_provider::Access;
use parking_lot::Mutex;
use url::Url;

use super::types::Member;

/// Nodes ban clients that keep failing to log in, so an address that has failed its check rests.
const REST: Duration = Duration::from_secs(20);

/// Whether an address may answer for the cluster.
pub enum Trust {
    Trusted,
    /// It must first show that it belongs to the cluster with this id.
    Unproven(String),
    Skipped,
}

enum Check {
    Passed,
    Failed(Instant),
}

pub struct Endpoints {
    /// The Provider's endpoint, and then its fallbacks.
    given: Vec<Url>,
    learned: Mutex<Vec<Url>>,
    nodes: Mutex<Vec<Member>>,
    preferred: Mutex<Option<Url>>,
    /// The id of the cluster that the Provider's own endpoint leads to.
    cluster_id: Mutex<Option<String>>,
    checks: Mutex<HashMap<Url, Check>>,
}

impl Endpoints {
    pub fn new(access: &Access) -> Result<Self, Problem> {
        let texts = [&access.connection.endpoint].into_iter().chain(&access.fallback_endpoints);
        let given = texts.map(|text| api_root(text)).collect::<Result<_, _>>()?;
        Ok(Self {
            given,
            learned: Mutex::default(),
            nodes: Mutex::default(),
            preferred: Mutex::default(),
            cluster_id: Mutex::default(),
            checks: Mutex::default(),
        })
    }

    /// All of them, from the one that last worked.
    pub fn in_order(&self) -> Vec<Url> {
        let mut all = [&self.given[..], &self.learned.lock()].concat();
        let preferred = self.preferred.lock();
        let first = all.iter().position(|url| Some(url) == preferred.as_ref());
        all.rotate_left(first.unwrap_or(0));
        all
    }

    pub fn is_primary(&self, url: &Url) -> bool {
        self.given.first() == Some(url)
    }

    /// Another cluster can have the same name, node names and login. An address that the cluster
    /// reports may also lead to such a one from our network, so each fallback is checked.
    pub fn trust(&self, url: &Url) -> Trust {
        let cluster_id = self.cluster_id.lock().clone();
        match (self.checks.lock().get(url), cluster_id) {
            _ if self.is_primary(url) => Trust::Trusted,
            (Some(Check::Passed), _) => Trust::Trusted,
            (Some(Check::Failed(at)), _) if at.elapsed() < REST => Trust::Skipped,
            (_, Some(id)) => Trust::Unproven(id),
            // With nothing to compare, the administrator's word is all there is.
            (_, None) if self.given.contains(url) => Trust::Trusted,
            (_, None) => Trust::Skipped,
        }
    }

    pub fn record_check(&self, url: &Url, has_passed: bool) {
        let check = if has_passed { Check::Passed } else { Check::Failed(Instant::now()) };
        self.checks.lock().insert(url.clone(), check);
    }

    /// Whatever answers next at an address that has been silent may be another server.
    pub fn forget_check(&self, url: &Url) {
        self.checks
            .lock()
            .retain(|checked, check| checked != url || !matches!(check, Check::Passed));
    }

    /// Takes the id that was just read, if the Provider's own endpoint gave it.
    pub fn learn_cluster(&self, id: &str) {
        let is_from_primary = self.in_order().first().is_some_and(|url| self.is_primary(url));
        if is_from_primary && self.cluster_id.lock().replace(id.into()).as_deref() != Some(id) {
            self.checks.lock().clear();
        }
    }

    /// Takes the id that an earlier process saw, for as long as the endpoint has given none.
    pub fn recall_cluster(&self, id: &str) {
        self.cluster_id.lock().get_or_insert_with(|| id.into());
    }

    pub fn prefer(&self, url: &Url) {
        if self.preferred.lock().replace(url.clone()).is_some_and(|old| old != *url) {
            tracing::info!(node = url.host_str(), "now asking another node");
        }
    }

    /// Passes over the node that is in use.
    pub fn rotate(&self) {
        self.in_order().get(1).inspect(|next| self.prefer(next));
    }

    /// Takes the cluster's own addresses, unless the Provider names its fallbacks.
    pub fn learn(&self, nodes: &[&Member]) {
        *self.nodes.lock() = nodes.iter().copied().cloned().collect();
        let [primary] = &self.given[..] else { return };
        let urls = nodes.iter().filter_map(|node| {
            let mut url = primary.clone();
            url.set_ip_host(node.ip.parse().ok()?).ok().map(|()| url).filter(|url| url != primary)
        });
        *self.learned.lock() = urls.collect();
    }

    pub fn asked_node(&self) -> Option<String> {
        self.nodes.lock().iter().find(|node| node.local).map(|node| node.name.clone())
    }

    /// The address of a node other than the one that is asked, if we have it.
    pub fn of_other_node(&self, name: &str) -> Option<Url> {
        let address = self.nodes.lock().iter().find(|it| it.name == name && !it.local)?.ip.clone();
        self.in_order().into_iter().find(|url| {
            let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
            host == address || host.split('.').next() == Some(name)
        })
    }
}

/// Takes the address of the web interface, or of the API.
fn api_root(text: &str) -> Result<Url, Problem> {
    let mut url = Url::parse(text).ok().filter(|url| url.scheme() == "https").ok_or_else(|| {
        let message = format!("the endpoint {text} is not Proxmox's; write https://HOST:8006");
        Problem::new(Reason::ConnectFailed, message)
    })?;
    let prefix = url.path().trim_end_matches('/').trim_end_matches("/api2/json").to_owned();
    url.set_path(&format!("{prefix}/api2/json"));
    url.set_query(None);
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_spelling_leads_to_the_api() {
        for path in ["", "/", "/api2/json", "/api2/json/", "/?console=kvm"] {
            let url = api_root(&format!("https://pve:8006{path}")).unwrap();
            assert_eq!(url.as_str(), "https://pve:8006/api2/json");
        }
        assert!(api_root("qemu+tls://pve/system").is_err());
    }
}

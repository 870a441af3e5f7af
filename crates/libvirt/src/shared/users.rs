//! Asks the other hosts of a shared pool whether they need a file. libvirt deletes one whatever locks it.

use banlieue_api::provider::Provider;
use banlieue_provider::{Peer, Peers, Result, failure, unless_gone};
use futures::future::try_join_all;

use crate::Libvirt;
use crate::dependants::dependant;
use crate::domain::directory;
use crate::listing::Listing;
use crate::rpc::Domain;
use crate::session::Session;

impl Session {
    /// Names a domain or an overlay on another host that uses one of these files. It fails with `Busy`
    /// while such a host neither answers nor is fenced. `own` is the VM whose files they are.
    pub async fn user_elsewhere(
        &self,
        provider: &Provider,
        listing: &Listing,
        paths: &[&str],
        own: Option<&Domain>,
    ) -> Result<Option<String>> {
        let Some(peers) = self.peers.get() else { return Ok(None) };
        let notes = Vec::from_iter(paths.iter().flat_map(|path| listing.notes_in(directory(path))));
        let sharers = self.sharers(provider, notes).await?;
        let ask = async |name: String| match user_on(&**peers, &name, paths, own).await {
            Ok(user) => Ok(user.map(|user| format!("on Provider {name}, {user}"))),
            Err(error) => Err(failure!(
                Busy,
                "Provider {name} shares the pool, and cannot be asked whether it uses the files ({error}); fix it, or fence it if its host is off"
            )),
        };
        let answers = try_join_all(Vec::from_iter(sharers.into_iter().map(ask))).await?;
        Ok(answers.into_iter().flatten().next())
    }
}

async fn user_on(
    peers: &dyn Peers<Libvirt>,
    provider: &str,
    paths: &[&str],
    own: Option<&Domain>,
) -> Result<Option<String>> {
    let Peer::Open(peer) = peers.open(provider).await? else { return Ok(None) };
    let rpc = &peer.session().await?.rpc;
    // A failover may have left the VM's own definition there, which counts only if it runs.
    let stale = match own {
        Some(own) => unless_gone(rpc.domain_with(own.uuid).await)?.filter(|it| !it.is_active()),
        None => None,
    };
    let listing = Listing::read(rpc, |_| false).await?;
    let others = listing
        .volumes()
        .filter(|it| paths.iter().all(|path| directory(path) != directory(&it.key)));
    let others = others.cloned().collect();
    dependant(rpc, paths, others, stale.as_ref()).await
}

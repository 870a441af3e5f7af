//! After a cluster is rebuilt, a VM of the same name may still run on one Provider. The new one
//! must go there, where it is noticed, and not be made a second time elsewhere.

use banlieue_api::condition::Reason;

use super::{Verdict, require};
use crate::{Candidate, Estate, Request, Site};

pub fn check(request: &Request<'_>, estate: &Estate<'_>, place: Candidate<'_>) -> Verdict {
    let holds = |site: &Site<'_>| {
        let status = site.provider.status.as_ref();
        status.is_some_and(|status| status.unclaimed_vms.iter().any(|name| name == request.name))
    };
    let Some(holder) = estate.sites.iter().find(|site| holds(site)) else { return Ok(()) };
    require(holds(place.site), Reason::IdentityConflict, || {
        format!("are not on Provider {}, which holds an earlier VM of this name", holder.name)
    })
}

//! After a cluster is rebuilt, a VM of the same name may still run on one Provider. The new one
//! must go there, where it is noticed, and not be created a second time elsewhere.

use super::{FilterResult, require};
use crate::rejection::Rejection;
use crate::{Candidate, Estate, Request, Site};

pub fn home<'a>(request: &Request<'_>, estate: &'a Estate) -> Option<&'a Site> {
    estate.sites().iter().find(|site| site.has_unclaimed_vm(&request.tenant.name))
}

pub fn check<'a>(
    request: &Request<'_>,
    home: Option<&'a Site>,
    place: Candidate<'_>,
) -> FilterResult<'a> {
    home.map_or(Ok(()), |home| {
        require(
            place.site().has_unclaimed_vm(&request.tenant.name),
            Rejection::EarlierVmOn(home.name()),
        )
    })
}

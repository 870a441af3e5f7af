//! The filters, in the order that they are tried.

mod anti_affinity;
mod availability;
mod capabilities;
mod earlier_vm;
mod image;
mod selectors;

use banlieue_api::condition::Reason;

pub use self::anti_affinity::Neighbours;
pub use self::selectors::selects_provider;
use crate::{Candidate, Estate, Request};

pub struct Rejection {
    /// How many filters the failure domain passed.
    pub step: usize,
    pub reason: Reason,
    /// Completes "3 failure domains ...".
    pub cause: String,
}

type Verdict = Result<(), (Reason, String)>;

fn require(holds: bool, reason: Reason, cause: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err((reason, cause())) }
}

/// Whether a new VM may go to `place`.
pub fn admit(
    request: &Request<'_>,
    estate: &Estate<'_>,
    neighbours: &Neighbours<'_>,
    place: Candidate<'_>,
) -> Result<(), Rejection> {
    first_rejection(&[
        &|| selectors::provider(request, place),
        &|| earlier_vm::check(request, estate, place),
        &|| availability::check(place),
        &|| selectors::failure_domain(request, place),
        &|| capabilities::classes_are_mapped(request, place),
        &|| capabilities::classes_work(request, place),
        &|| image::check(request, place),
        &|| capabilities::hardware(request, place),
        &|| neighbours.check(place.domain),
    ])
}

/// Whether a placed VM may stay at `place`.
pub fn keep(
    request: &Request<'_>,
    neighbours: &Neighbours<'_>,
    place: Candidate<'_>,
) -> Result<(), Rejection> {
    first_rejection(&[
        &|| selectors::provider(request, place),
        &|| selectors::failure_domain(request, place),
        &|| capabilities::classes_are_mapped(request, place),
        &|| capabilities::hardware(request, place),
        &|| neighbours.check(place.domain),
    ])
}

fn first_rejection(filters: &[&dyn Fn() -> Verdict]) -> Result<(), Rejection> {
    let mut filters = filters.iter().enumerate();
    filters.try_for_each(|(step, filter)| {
        filter().map_err(|(reason, cause)| Rejection { step, reason, cause })
    })
}

//! Whether the image can be booted there.

use banlieue_api::condition::Reason;

use super::{Verdict, require};
use crate::{Candidate, Request};

pub fn check(request: &Request<'_>, place: Candidate<'_>) -> Verdict {
    let image = request.image;
    let name = image.metadata.name.as_deref().unwrap_or_default();
    let class = &place.site.provider.spec.provider_class_ref.name;
    let source = image.spec.source_for(class, place.site.backend);
    require(source.is_some(), Reason::ImageNotReady, || {
        format!("have no source for class {class} in image {name}")
    })?;

    let ready = image.row(request.namespace, place.site.name).is_some_and(|row| {
        let zone = row.zones.iter().find(|zone| zone.name == place.domain.name);
        image.is_current(row) && zone.map_or(row.ready, |zone| zone.ready)
    });
    require(ready, Reason::ImageNotReady, || format!("do not have image {name} ready"))
}

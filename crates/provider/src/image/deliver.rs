//! Puts a verified image into every zone that lacks it.

use std::collections::BTreeMap;

use banlieue_api::condition::{Problem, Reason};
use banlieue_api::image::VMImage;
use banlieue_api::provider::FailureDomain;
use banlieue_runtime::logging::AUDIT;
use kube::ResourceExt;

use super::progress::{Progress, UPLOADING};
use super::{Edition, Format, ImageFile, ImageStore, Order};
use crate::{Backend, BackendError, During, ErrorKind, Result};
use banlieue_lifecycle::custody::Custody;

pub const NO_INSTALLER: &str =
    "only an ISO can be installed by each VM; set template.installMode to immediate";

/// By zone.
pub type Failures = BTreeMap<String, Problem>;

pub fn import_failed(cause: impl ToString) -> Problem {
    Problem::new(Reason::ImportFailed, cause.to_string())
}

pub fn check_format<B: Backend>(
    store: &dyn ImageStore<B>,
    image: &VMImage,
    format: Format,
) -> Result<(), Problem> {
    let no_installer = (image.spec.installs() && format != Format::Iso).then_some(NO_INSTALLER);
    match store.refusal(image, format).or(no_installer) {
        Some(refusal) => Err(Problem::new(
            Reason::Unsupported,
            format!("the image is of the format {}: {refusal}", format.extension()),
        )),
        None => Ok(()),
    }
}

/// One zone's failure does not hold up the others. `on_zone` hears of each zone as its turn comes.
pub async fn deliver<B: Backend>(
    store: &dyn ImageStore<B>,
    order: &Order,
    file: &ImageFile,
    progress: &Progress,
    on_zone: impl Fn(&str),
) -> Failures {
    let mut failures = Failures::new();
    for zone in order.zones() {
        progress.begin(UPLOADING, Some(file.length));
        on_zone(&zone.name);
        if let Err(error) = deliver_to(store, order, zone, file).await {
            // What this cannot remove, the next try does.
            let _ = remove_unfinished(store, order).await;
            // Storage that fills up half-way is a failure, since each try costs a whole upload.
            let is_waiting = error.kind == ErrorKind::OutOfCapacity && progress.is_before_upload();
            let problem = if is_waiting { error.into() } else { import_failed(error) };
            failures.insert(zone.name.clone(), problem);
        }
    }
    failures
}

async fn deliver_to<B: Backend>(
    store: &dyn ImageStore<B>,
    order: &Order,
    zone: &FailureDomain,
    file: &ImageFile,
) -> Result<()> {
    let editions = remove_unfinished(store, order).await?;
    if order.serving(zone, &editions).is_some() {
        return Ok(());
    }
    if let Some(problem) = order.foreign_import(&editions) {
        return Err(problem.into());
    }
    let result = store.store(order, zone, file).await;
    audit("import", order, &order.edition, result.as_ref().map(|()| "accepted"));
    result
}

/// Removes what this cluster has left of the wanted edition, and returns the other editions.
async fn remove_unfinished<B: Backend>(
    store: &dyn ImageStore<B>,
    order: &Order,
) -> Result<Vec<Edition<B::ImageHandle>>> {
    let (unfinished, others): (Vec<_>, Vec<_>) =
        store.editions(order).await?.into_iter().partition(|edition| {
            !edition.finished && edition.id == order.edition && !order.is_foreign(edition)
        });
    for edition in &unfinished {
        discard(store, order, edition).await?;
    }
    Ok(others)
}

/// Marks the finished editions that no cluster holds yet, or that are handed over to this one.
/// A failure leaves the image usable, and the next reconcile tries again.
pub async fn take_over<B: Backend>(
    store: &dyn ImageStore<B>,
    order: &Order,
    editions: &[Edition<B::ImageHandle>],
) {
    for edition in editions {
        if edition.finished && order.custody(edition) == Custody::ToTake {
            let result = store.mark_edition(order, &edition.stored).await;
            audit("mark", order, &edition.id, result.as_ref().map(|()| "accepted"));
        }
    }
}

/// The caller has made sure that no other cluster holds the edition.
pub async fn discard<B: Backend>(
    store: &dyn ImageStore<B>,
    order: &Order,
    edition: &Edition<B::ImageHandle>,
) -> Result<bool> {
    let result = store.discard(order, &edition.stored).await;
    if result != Ok(false) {
        audit("discard", order, &edition.id, result.as_ref().map(|_| "accepted"));
    }
    result.during(format!("remove {}", edition.reference))
}

fn audit(action: &str, order: &Order, edition: &str, outcome: Result<&str, &BackendError>) {
    let provider = order.provider.name_any();
    let image = order.image.name_any();
    tracing::info!(target: AUDIT, action, provider, image, edition, outcome = outcome.unwrap_or_else(|error| &error.message), "backend change");
}

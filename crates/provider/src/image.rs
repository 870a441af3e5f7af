//! Keeps this Provider's row in each VMImage's status.

use std::sync::Arc;
use std::time::Duration;

use banlieue_api::blueprint::Machine;
use banlieue_api::condition::{MESSAGE_LIMIT, Problem, Reason, clip};
use banlieue_api::image::{ImageSource, ProviderRow, SourceKind, VMImage};
use banlieue_api::names::image_row_manager;
use banlieue_runtime::{Error, Next};
use serde_json::json;

use crate::Backend;
use crate::context::{Context, Wakers};

/// No backend announces that an image has come or gone.
const RECHECK_MISSING: Duration = Duration::from_secs(10);
const RECHECK_PRESENT: Duration = Duration::from_secs(120);

pub async fn reconcile<B: Backend>(
    image: Arc<VMImage>,
    context: Arc<Context<B>>,
) -> Result<Next, Error> {
    let provider = context.provider().filter(|provider| !provider.is_paused());
    let (Some(provider), Some(backend)) = (provider, context.backend()) else {
        return Ok(Next::OnChange);
    };
    let Wakers { namespace, provider_name, .. } = &*context.wakers;
    let old = image.row(namespace, provider_name);
    let write = async |rows: &[ProviderRow]| {
        let status = if rows.is_empty() { json!({}) } else { json!({"perProvider": rows}) };
        let role = &context.role;
        role.apply_status(
            &role.cluster_api(),
            &*image,
            &image_row_manager(namespace, provider_name),
            status,
        )
        .await
    };

    let Some(source) =
        image.spec.source_for(&provider.spec.provider_class_ref.name, B::Machine::BACKEND)
    else {
        if old.is_some() {
            write(&[]).await?;
        }
        return Ok(Next::OnChange);
    };
    let answer = match backend {
        _ if source.kind == SourceKind::Url => {
            Ok(Err(Problem::new(Reason::Unsupported, NO_IMPORT)))
        }
        Ok(backend) => context
            .read("find_image", backend.find_image(&provider, source))
            .await
            .map_err(Problem::from),
        Err(problem) => Err(problem),
    };
    let found = match answer {
        Ok(found) => found.map_err(|problem| with_import_note(problem, source)),
        // An outage says nothing about the image.
        Err(_) if old.is_some_and(|row| row.ready && image.is_current(row)) => {
            return Ok(Next::After(RECHECK_PRESENT));
        }
        Err(outage) => Err(outage),
    };
    let row = ProviderRow {
        provider_name: provider_name.clone(),
        provider_namespace: namespace.clone(),
        ready: found.is_ok(),
        reason: found.as_ref().err().map(|problem| problem.reason.as_str().into()),
        message: found.as_ref().err().map(|problem| clip(&problem.message, MESSAGE_LIMIT).into()),
        resolved_ref: found.ok(),
        zones: Vec::new(),
        observed_generation: image.metadata.generation,
    };
    let next = Next::After(if row.ready { RECHECK_PRESENT } else { RECHECK_MISSING });
    if old != Some(&row) {
        write(&[row]).await?;
    }
    Ok(next)
}

const NO_IMPORT: &str =
    "this release does not import images; put the image on the backend and name it in ref";

fn with_import_note(problem: Problem, source: &ImageSource) -> Problem {
    match source.import_from {
        Some(_) if source.kind != SourceKind::Url => {
            Problem::new(problem.reason, format!("{problem}; {NO_IMPORT}"))
        }
        _ => problem,
    }
}

//! Summarises the rows that providers write on a VMImage, and keeps a finalizer on it while they
//! have imports.

use std::collections::BTreeSet;
use std::sync::Arc;

use banlieue_api::condition::{ConditionType, Conditions, Problem, Reason, Status};
use banlieue_api::image::{ProviderRow, VMImage};
use banlieue_api::names::{finalizer, image_row_manager};
use banlieue_runtime::objects::is_deleting;
use banlieue_runtime::{Error, Next, key};
use serde_json::json;

use crate::context::Context;

pub async fn reconcile(image: Arc<VMImage>, context: Arc<Context>) -> Result<Next, Error> {
    let manager = &context.manager;
    let api = manager.cluster_api::<VMImage>();
    let is_abandoned = |row: &&ProviderRow| {
        let served =
            manager.namespace.as_ref().is_none_or(|namespace| *namespace == row.provider_namespace);
        served && context.providers.get(&key(&row.provider_namespace, &row.provider_name)).is_none()
    };
    let (abandoned, rows): (Vec<_>, Vec<_>) = image.rows().iter().partition(is_abandoned);
    for row in abandoned {
        if let Some(problem) = left_behind(row) {
            manager.events.warning(&*image, &problem).await;
        }
        let field_manager = image_row_manager(&row.provider_namespace, &row.provider_name);
        manager.apply_status(&api, &image, &field_manager, json!({})).await?;
    }

    let held = rows.iter().any(|row| row.imported)
        && !(is_deleting(&*image) && manager.is_uninstalling::<VMImage>().await?);
    manager.set_finalizer(&api, &*image, finalizer::IMPORTED, held).await?;

    let old = image.status.as_ref().map(|status| status.conditions.clone()).unwrap_or_default();
    let mut conditions = old.clone();
    summarise(&mut conditions, &image, &rows);
    conditions.stamp(image.metadata.generation);
    if conditions != old {
        let status =
            json!({"conditions": conditions, "observedGeneration": image.metadata.generation});
        manager.apply_status(&api, &image, &manager.field_manager, status).await?;
    }
    Ok(Next::OnChange)
}

/// What the deleted Provider of `row` had imported. Nothing can reach its backend any more.
fn left_behind(row: &ProviderRow) -> Option<Problem> {
    let references = row.zones.iter().filter_map(|zone| zone.resolved_ref.as_deref());
    let references = Vec::from_iter(BTreeSet::from_iter(references)).join(", ");
    let message = format!(
        "Provider {}/{} was deleted, so its import {references} is left on the backend; delete it there, or \
         create the Provider again",
        row.provider_namespace, row.provider_name
    );
    (row.imported && !references.is_empty()).then(|| Problem::new(Reason::LeftBehind, message))
}

fn summarise(conditions: &mut Conditions, image: &VMImage, rows: &[&ProviderRow]) {
    let ready = ConditionType::Ready;
    let is_usable = |row: &&&ProviderRow| row.ready && image.is_current(row);
    let is_under_way = |row: &&&ProviderRow| {
        let steps = [Reason::Importing, Reason::BuildPending].map(|it| Some(it.as_str()));
        !image.is_current(row) || steps.contains(&row.reason.as_deref())
    };
    // The image is shared by the whole cluster, so one Provider that lacks it does not count against it.
    let unusable = rows.iter().find(|row| !is_usable(row));
    let obstacle = match rows.iter().any(|row| is_usable(&row)) {
        true => rows.iter().find(|row| !is_usable(row) && is_under_way(row)),
        false => unusable,
    };
    match obstacle {
        None if rows.is_empty() => {
            let message = "no Provider of a class in spec.sources has reported on this image";
            conditions.set(ready, Status::Unknown, Reason::NoProviders.as_str(), message);
        }
        None => {
            let remark = |row: &&ProviderRow| {
                let lack = if row.ready { "" } else { " cannot use it" };
                let detail =
                    row.message.as_deref().or(row.reason.as_deref().filter(|_| !row.ready))?;
                Some(format!(
                    "Provider {}/{}{lack}: {detail}",
                    row.provider_namespace, row.provider_name
                ))
            };
            let remarks = Vec::from_iter(rows.iter().filter_map(remark)).join(". ");
            conditions.set_true(ready, Reason::Reconciled, &remarks);
        }
        Some(row) => {
            // A row that describes an earlier spec says nothing about this one.
            let current = Some(row).filter(|row| image.is_current(row));
            let reason = current.and_then(|row| row.reason.as_deref());
            let reason = reason.unwrap_or(Reason::NotReady.as_str());
            let detail = current.and_then(|row| row.message.as_deref());
            let detail = detail.unwrap_or("has yet to check the image");
            let message =
                format!("Provider {}/{}: {detail}", row.provider_namespace, row.provider_name);
            conditions.set(ready, Status::False, reason, &message);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_of_an_earlier_spec_is_not_reported_for_this_one() {
        let summary = |generation: i64| {
            let row = json!({
                "providerName": "kvm", "providerNamespace": "default", "observedGeneration": 1,
                "ready": false, "reason": "ImportFailed", "message": "404",
            });
            let image: VMImage = serde_json::from_value(json!({
                "metadata": {"name": "os", "generation": generation},
                "spec": {"osFamily": "linux", "osDistribution": "d", "osVersion": "1", "architecture": "amd64", "sources": []},
                "status": {"perProvider": [row]},
            }))
            .unwrap();
            let mut conditions = Conditions::default();
            summarise(&mut conditions, &image, &Vec::from_iter(image.rows()));
            json!(conditions)[0]["reason"].clone()
        };
        assert_eq!([summary(1), summary(2)], ["ImportFailed", "NotReady"]);
    }

    #[test]
    fn an_image_is_ready_once_some_provider_has_it_and_none_is_still_importing() {
        let summary = |reason: &str| {
            let row = |name, ready: bool, reason| json!({"providerName": name, "providerNamespace": "a", "observedGeneration": 1, "ready": ready, "reason": reason});
            let image: VMImage = serde_json::from_value(json!({
                "metadata": {"name": "os", "generation": 1},
                "spec": {"osFamily": "linux", "osDistribution": "d", "osVersion": "1", "architecture": "amd64", "sources": []},
                "status": {"perProvider": [row("full", true, "Reconciled"), row("bare", false, reason)]},
            }))
            .unwrap();
            let mut conditions = Conditions::default();
            summarise(&mut conditions, &image, &Vec::from_iter(image.rows()));
            let ready = conditions.get(ConditionType::Ready).unwrap();
            (ready.status, ready.message.contains("a/bare"))
        };
        assert_eq!(summary("VolumeNotFound"), (Status::True, true));
        assert_eq!(summary("Importing"), (Status::False, true));
    }
}

//! Runs a Job for each Provider that asks for the result, and takes its permissions away afterwards.

use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::{shorten, tag};
use banlieue_api::image::{BuildArtifact, BuildPhase, ImportJob, JobPhase, ProviderRow, VMImage};
use banlieue_api::names::annotation;
use banlieue_api::provider::Provider;
use banlieue_runtime::objects::is_deleting;
use banlieue_runtime::{Error, key};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;

use crate::manifests::Import;
use crate::wiring::{Context, is_made_for};

/// Returns the Jobs that there are. With no `build`, that is none.
pub async fn reconcile_jobs(
    context: &Context,
    image: &VMImage,
    build: Option<&BuildArtifact>,
) -> Result<Vec<ImportJob>, Error> {
    let namespace = &context.settings.build_namespace;
    let build = build.filter(|build| build.phase == BuildPhase::Ready);
    let asks = |row: &&ProviderRow| {
        [Reason::Importing, Reason::ImportFailed]
            .iter()
            .any(|reason| row.reason.as_deref() == Some(reason.as_str()))
    };
    let has_source = |row: &&ProviderRow| row.built;
    let wanted: Vec<_> = build
        .iter()
        .flat_map(|build| {
            image
                .rows()
                .iter()
                .filter(asks)
                .filter(has_source)
                .map(|row| (job_name(image, build, row), row, *build))
        })
        .collect();
    // An outage hides for a while what a Provider lacks, and must not end its Job.
    let is_still_needed = |account: &ServiceAccount| {
        let mut rows = build.iter().flat_map(|build| {
            image.rows().iter().map(move |row| (row, job_name(image, build, row)))
        });
        let name = account.name_any();
        wanted.iter().any(|(wanted, ..)| *wanted == name)
            || (context.jobs.get(&key(namespace, &name)).is_some()
                && rows.any(|(row, own)| own == name && !row.ready))
    };
    let mut is_clear = true;
    for account in context
        .accounts
        .state()
        .iter()
        .filter(|account| is_made_for(&***account, image) && !is_still_needed(account))
    {
        is_clear &= delete_import(context, account).await?;
    }
    let mut jobs = Vec::new();
    for (name, row, build) in wanted {
        let job = context.jobs.get(&key(namespace, &name));
        if job.is_none() && is_clear && image.is_current(row) {
            start(context, image, build, row, &name).await?;
        }
        let Some(job) = job else { continue };
        let has = |kind: &str| {
            job.status
                .iter()
                .flat_map(|status| status.conditions.iter().flatten())
                .any(|condition| condition.type_ == kind && condition.status == "True")
        };
        jobs.push(ImportJob {
            provider: format!("{}/{}", row.provider_namespace, row.provider_name),
            job: format!("{namespace}/{name}"),
            phase: [("Failed", JobPhase::Failed), ("Complete", JobPhase::Complete)]
                .into_iter()
                .find(|(kind, _)| has(kind))
                .map_or(JobPhase::Running, |(_, phase)| phase),
        });
    }
    Ok(jobs)
}

fn job_name(image: &VMImage, build: &BuildArtifact, row: &ProviderRow) -> String {
    let name = image.name_any();
    let work = format!(
        "{name}/{:?}/{:?}/{}/{}",
        build.os_artifact_uid, image.metadata.generation, row.provider_namespace, row.provider_name
    );
    format!("banlieue-import-{}-{}", shorten(&name.replace('.', "-"), 28), tag(&work))
}

/// The account is created first and removed last, so that it leads to all the rest.
async fn start(
    context: &Context,
    image: &VMImage,
    build: &BuildArtifact,
    row: &ProviderRow,
    name: &str,
) -> Result<(), Error> {
    let settings = &context.settings;
    let home = &row.provider_namespace;
    let Some(provider) = context.manager.api::<Provider>(home).get_opt(&row.provider_name).await?
    else {
        return Ok(());
    };
    if provider.is_paused() {
        let account = context.accounts.get(&key(&settings.build_namespace, name));
        return match account {
            Some(account) => delete_import(context, &account).await.map(drop),
            None => Ok(()),
        };
    }
    let class = context.classes.get(&ObjectRef::new(&provider.spec.provider_class_ref.name));
    let class_image = class.as_ref().map(|class| &class.spec.image);
    let job_image = class_image.map(|image| image.reference()).or(settings.provider_image.clone());
    let (Some(backend), Some(job_image)) = (provider.backend(class.as_deref()), job_image) else {
        let message = format!(
            "Provider {home}/{} has no ProviderClass to name the Job's image; create one, or pass --provider-image",
            row.provider_name
        );
        return Err(Problem::new(Reason::ProviderClassNotFound, message).into());
    };
    let import = Import {
        name,
        image,
        build,
        provider: &provider,
        backend,
        job_image: &job_image,
        class_image,
        settings,
    };
    context.apply::<ServiceAccount>(&settings.build_namespace, import.account()).await?;
    context.apply::<Role>(home, import.role()).await?;
    context.apply::<RoleBinding>(home, import.binding()).await?;
    context.apply::<Job>(&settings.build_namespace, import.job()).await
}

/// False while its pod may still be running.
async fn delete_import(context: &Context, account: &ServiceAccount) -> Result<bool, Error> {
    let namespace = &context.settings.build_namespace;
    let name = account.name_any();
    if let Some(job) = context.manager.api::<Job>(namespace).get_metadata_opt(&name).await? {
        if !is_deleting(&job) {
            context.delete::<Job>(namespace, &name, true).await?;
        }
        return Ok(false);
    }
    if let Some((home, _)) = account
        .annotations()
        .get(annotation::PROVIDER)
        .and_then(|provider| provider.split_once('/'))
    {
        context.delete::<RoleBinding>(home, &name, false).await?;
        context.delete::<Role>(home, &name, false).await?;
    }
    context.delete::<ServiceAccount>(namespace, &name, false).await.map(|()| true)
}

//! Images that the imagebuilder builds. A Job imports those, since only a Job can mount the result.

use std::collections::BTreeSet;
use std::error::Error;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use banlieue_api::blueprint::Machine;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::image::{ArtifactKind, BuildPhase, ImageSource, JobPhase, VMImage};
use banlieue_api::provider::Provider;
use banlieue_runtime::{Manager, RoleOptions, Scope};
use futures::StreamExt;
use kube::ResourceExt;

use super::checksum::Checksum;
use super::deliver::Content;
use super::deliver::{check_format, deliver, import_failed};
use super::progress::Progress;
use super::{Format, ImageFile, ImageStore, ImportRequest};
use crate::{Access, Backend};

/// Fails until there is a result that this backend can take.
pub fn check<B: Backend>(
    store: &dyn ImageStore<B>,
    image: &VMImage,
    source: &ImageSource,
) -> Result<(), Problem> {
    if image.spec.built_source().is_some_and(|built| built.oci_image() != source.oci_image()) {
        return Err(Problem::new(
            Reason::Unsupported,
            "an earlier source names another OCI image, and a VMImage has one build; make a second VMImage",
        ));
    }
    let Some(build) = image.build() else {
        return Err(Problem::new(
            Reason::BuildPending,
            "waiting for the imagebuilder; check that it runs",
        ));
    };
    check_format(
        store,
        image,
        if build.kind == ArtifactKind::Iso { Format::Iso } else { Format::Raw },
    )?;
    let message = build
        .message
        .clone()
        .unwrap_or_else(|| format!("waiting for OSArtifact {}", build.os_artifact_ref));
    match build.phase {
        BuildPhase::Ready => Ok(()),
        BuildPhase::Failed => Err(Problem::new(Reason::BuildFailed, message)),
        BuildPhase::Pending | BuildPhase::Building => {
            Err(Problem::new(Reason::BuildPending, message))
        }
    }
}

/// Why a zone does not have the result yet.
pub fn delay(import_request: &ImportRequest) -> Problem {
    let provider = format!(
        "{}/{}",
        import_request.provider.namespace().unwrap_or_default(),
        import_request.provider.name_any()
    );
    let mut imports = import_request.image.build().into_iter().flat_map(|build| &build.imports);
    match imports.find(|import| import.provider == provider) {
        Some(import) if import.phase == JobPhase::Failed => import_failed(format!(
            "the Job {} has failed; see its log, and delete it to try again",
            import.job
        )),
        Some(import) => {
            Problem::new(Reason::Importing, format!("waiting for the Job {}", import.job))
        }
        None => Problem::new(Reason::Importing, "waiting for the imagebuilder to start a Job"),
    }
}

/// What the Job runs. `build` is the UID of the OSArtifact that created the file at `path`.
pub async fn import_built<B: Backend>(
    provider_name: &str,
    image: &str,
    build: &str,
    path: &Path,
    options: &RoleOptions,
) -> Result<(), Box<dyn Error>> {
    let work = async |manager: Manager| -> Result<(), Box<dyn Error>> {
        let provider = manager
            .served::<Provider>()
            .get(provider_name)
            .await
            .map_err(banlieue_runtime::Error::from)?;
        let image = manager
            .cluster_api::<VMImage>()
            .get(image)
            .await
            .map_err(banlieue_runtime::Error::from)?;
        let source =
            image.spec.source_for(&provider.spec.provider_class_ref.name, B::Machine::BACKEND);
        let current =
            image.build().filter(|current| current.os_artifact_uid.as_deref() == Some(build));
        let (Some(revision), Some(current)) =
            (source.and_then(|source| image.revision_for(source)), current)
        else {
            return Err(
                "this is not the image's present build; the imagebuilder starts a Job for that"
                    .into(),
            );
        };
        if provider.is_paused() {
            return Err("the Provider is paused; resume it".into());
        }
        let progress = Arc::new(Progress::default());
        let file =
            File::open(path).map_err(|error| format!("cannot open {}: {error}", path.display()))?;
        let file = ImageFile::inspect(file, progress.clone())?;

        let own = source.and_then(|source| source.checksum.as_ref());
        for expected in BTreeSet::from_iter(current.checksum.iter().chain(own)) {
            verify(&file, expected).await?;
        }

        let access = Access::fetch(
            &manager,
            &provider,
            B::needs_credentials(&provider.spec.connection.endpoint),
        )
        .await?;
        let backend = B::open(&access, Arc::new(|_| ()))?;
        check_format(backend.images()?, &image, file.format)?;
        let installation = provider.status.as_ref().and_then(|status| status.installation.clone());
        let installation =
            installation.ok_or("the Provider has not reported its installation yet")?;
        let import_request = ImportRequest {
            provider: Arc::new(provider),
            image: Arc::new(image),
            installation,
            revision,
        };
        let failures =
            deliver(backend.images()?, &import_request, Content::File(&file), &progress, |zone| {
                tracing::info!(zone, "importing")
            })
            .await;
        backend.close().await;
        let failures: Vec<_> =
            failures.iter().map(|(zone, problem)| format!("{zone}: {problem}")).collect();
        if failures.is_empty() { Ok(()) } else { Err(failures.join("; ").into()) }
    };
    Manager::run_once("import", Scope::Provider(provider_name), options, work).await?
}

async fn verify(file: &ImageFile, expected: &str) -> Result<(), Box<dyn Error>> {
    let mut checksum = Checksum::new(Some(expected));
    let mut chunks = file.chunks(1 << 20);
    while let Some(chunk) = chunks.next().await {
        checksum.update(&chunk?);
    }
    Ok(checksum.verify()?)
}

//! The reconciler: keeps one OSArtifact for an image, and reports on it.

use std::sync::Arc;
use std::time::Duration;

use banlieue_api::common::NameRef;
use banlieue_api::condition::{MESSAGE_LIMIT, Problem, Reason, clip};
use banlieue_api::image::{ArtifactKind, BuildArtifact, BuildPhase, ImageSource, VMImage};
use banlieue_api::names::annotation::BUILD_INPUTS;
use banlieue_runtime::objects::{data_of_secret, is_deleting};
use banlieue_runtime::{Error, Next, key};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;
use serde_json::json;

use crate::artifact::OSArtifact;
use crate::import;
use crate::manifests::metadata;
use crate::recipe::{
    BuildInputs, BuildSpec, CLOUD_CONFIG_KEY, artifact_name, merged_secret_name, secrets_of,
};
use crate::wiring::{Context, is_made_for};

const RECHECK: Duration = Duration::from_secs(60);

pub async fn reconcile(image: Arc<VMImage>, context: Arc<Context>) -> Result<Next, Error> {
    let old = image.status.as_ref().and_then(|status| status.build_artifact.as_ref());
    if is_deleting(&*image) {
        return import::reconcile_jobs(&context, &image, None).await.map(|_| Next::OnChange);
    }
    let (mut new, built) = match image.spec.built_source() {
        Some(source) => {
            let mut report = blank_report(&context, &image, source);
            let built = build(&context, &image, source, &mut report).await;
            (Some(report), built)
        }
        None => (None, clear(&context, &image).await),
    };
    if let (Some(report), Err(error)) = (&mut new, &built) {
        if error.is_stale() {
            return built.map(|()| Next::OnChange);
        }
        let problem = error.problem();
        set_phase(report, BuildPhase::Failed, problem.reason, Some(problem.message));
    }
    let jobs = import::reconcile_jobs(&context, &image, new.as_ref()).await;
    if let Some(report) = &mut new {
        report.imports =
            jobs.as_ref().ok().or(old.map(|old| &old.imports)).cloned().unwrap_or_default();
    }
    let manager = &context.manager;
    if new.as_ref() != old {
        let status = new.as_ref().map_or(json!({}), |report| json!({"buildArtifact": report}));
        manager
            .apply_status(&manager.cluster_api(), &*image, &manager.field_manager, status)
            .await?;
    }
    if let Err(error) = &jobs {
        manager.events.warning(&*image, &error.problem()).await;
    }
    // Providers are not watched, and one that is paused gets no Job.
    let is_awaited = image.rows().iter().any(|row| row.built && !row.ready);
    match built {
        // Only a change to something that is watched can fix it.
        Ok(()) | Err(Error::Problem(_)) => {
            jobs.map(|_| if is_awaited { Next::After(RECHECK) } else { Next::OnChange })
        }
        Err(error) => Err(error),
    }
}

fn blank_report(context: &Context, image: &VMImage, source: &ImageSource) -> BuildArtifact {
    let is_for_vsphere = |source: &ImageSource| {
        let class = context.classes.get(&ObjectRef::new(&source.provider_class));
        class.as_ref().map_or(&source.provider_class, |class| &class.spec.backend) == "vsphere"
    };
    BuildArtifact {
        kind: if image.spec.installs() || is_for_vsphere(source) {
            ArtifactKind::Iso
        } else {
            ArtifactKind::CloudImage
        },
        phase: BuildPhase::Pending,
        os_artifact_ref: artifact_name(image),
        // Pools follow it, so it changes only when there is another build.
        os_artifact_uid: image
            .status
            .as_ref()
            .and_then(|status| status.build_artifact.as_ref()?.os_artifact_uid.clone()),
        pvc_ref: None,
        file: None,
        checksum: source.checksum.clone(),
        reason: Some(Reason::Pending.as_str().into()),
        message: None,
        imports: Vec::new(),
        observed_generation: image.metadata.generation,
    }
}

fn set_phase(
    report: &mut BuildArtifact,
    phase: BuildPhase,
    reason: Reason,
    message: Option<String>,
) {
    (report.phase, report.reason) = (phase, Some(reason.as_str().into()));
    report.message = message.map(|message| clip(&message, MESSAGE_LIMIT).into());
}

async fn build(
    context: &Context,
    image: &VMImage,
    source: &ImageSource,
    report: &mut BuildArtifact,
) -> Result<(), Error> {
    let namespace = &context.settings.build_namespace;
    let name = artifact_name(image);
    if !context.artifacts.is_installed() {
        let message = "an OCI image is built by the Kairos operator, which is not installed; install it, or give an http(s) URL";
        return Err(Problem::new(Reason::KairosNotInstalled, message).into());
    }
    let secrets = secrets_of(image).filter_map(|name| {
        Some((name, data_of_secret(&*context.secrets.get(&key(namespace, name))?)))
    });
    let inputs = BuildInputs { image, settings: &context.settings, secrets: secrets.collect() };
    let recipe = inputs.recipe(source.oci_image().unwrap_or_default(), report.kind)?;
    let claim = format!("{name}-artifacts");
    match context.artifacts.get(&key(namespace, &name)) {
        Some(artifact) if !artifact.annotations().contains_key(BUILD_INPUTS) => {
            return Err(Problem::new(
                Reason::BuildFailed,
                format!("OSArtifact {namespace}/{name} is not banlieue's; rename it or the image"),
            )
            .into());
        }
        Some(artifact)
            if artifact.annotations().get(BUILD_INPUTS) == Some(&recipe.inputs)
                && !is_deleting(&*artifact) =>
        {
            let (phase, reason, message) = artifact.progress();
            set_phase(report, phase, reason, message);
            report.os_artifact_uid = artifact.uid();
            report.pvc_ref = matches!(phase, BuildPhase::Building | BuildPhase::Ready)
                .then_some(NameRef { name: claim });
            report.file = (phase == BuildPhase::Ready).then(|| {
                format!(
                    "{name}{}",
                    match report.kind {
                        ArtifactKind::Iso if image.spec.trusted_boot.is_some() => "-uki.iso",
                        ArtifactKind::Iso => ".iso",
                        ArtifactKind::CloudImage => ".raw",
                    }
                )
            });
            return keep_cloud_config(context, image, recipe.cloud_config.as_deref()).await;
        }
        Some(artifact) if !is_deleting(&*artifact) => {
            context
                .manager
                .delete(&context.manager.api::<OSArtifact>(namespace), &artifact.metadata)
                .await?
        }
        // Kairos would build onto the old volume.
        None if context.claims.get(&key(namespace, &claim)).is_none() => {
            return begin(context, image, recipe).await;
        }
        _ => {}
    }
    report.message = Some(format!("waiting for the last build and its volume {claim} to go"));
    Ok(())
}

async fn begin(context: &Context, image: &VMImage, recipe: BuildSpec) -> Result<(), Error> {
    keep_cloud_config(context, image, recipe.cloud_config.as_deref()).await?;
    let mut metadata = metadata(image, &artifact_name(image));
    metadata["annotations"] = json!({BUILD_INPUTS: recipe.inputs});
    let artifact = serde_json::from_value(json!({"metadata": metadata, "spec": recipe.spec}));
    let artifact: OSArtifact =
        artifact.map_err(|error| Problem::new(Reason::BuildFailed, error.to_string()))?;
    context
        .manager
        .api(&context.settings.build_namespace)
        .create(&context.manager.post_params(), &artifact)
        .await?;
    Ok(())
}

async fn keep_cloud_config(
    context: &Context,
    image: &VMImage,
    text: Option<&str>,
) -> Result<(), Error> {
    let namespace = &context.settings.build_namespace;
    let name = merged_secret_name(image);
    let held = context.secrets.get(&key(namespace, &name));
    match (text, held.as_deref()) {
        (Some(_), Some(held)) if !is_made_for(held, image) => Err(Problem::new(Reason::BuildFailed, format!("Secret {namespace}/{name} is not banlieue's; rename it")).into()),
        (Some(text), held) if held.and_then(|held| data_of_secret(held).remove(CLOUD_CONFIG_KEY)).as_deref() != Some(text.as_bytes()) => {
            context.apply::<Secret>(namespace, json!({"metadata": metadata(image, &name), "data": {CLOUD_CONFIG_KEY: ByteString(text.into())}})).await
        }
        (None, Some(held)) if is_made_for(held, image) => context.delete::<Secret>(namespace, &name, false).await,
        _ => Ok(()),
    }
}

/// For an image that needs no build any more.
async fn clear(context: &Context, image: &VMImage) -> Result<(), Error> {
    let namespace = &context.settings.build_namespace;
    let artifact = context.artifacts.get(&key(namespace, &artifact_name(image)));
    if let Some(artifact) =
        artifact.filter(|artifact| is_made_for(&**artifact, image) && !is_deleting(&**artifact))
    {
        context
            .manager
            .delete(&context.manager.api::<OSArtifact>(namespace), &artifact.metadata)
            .await?;
    }
    keep_cloud_config(context, image, None).await
}

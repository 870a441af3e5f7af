//! What the reconciler reads, and which change wakes it.

use std::sync::Arc;

use banlieue_api::identity::shorten;
use banlieue_api::image::VMImage;
use banlieue_api::names::label;
use banlieue_api::provider_class::ProviderClass;
use banlieue_runtime::objects::{Object, if_found};
use banlieue_runtime::{Cache, Error, Manager, Queue, Watch};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Secret, ServiceAccount};
use kube::ResourceExt;
use kube::api::{DeleteParams, Patch, PatchParams};
use serde_json::Value;

use crate::artifact::OSArtifact;
use crate::{Settings, image};

const CONCURRENCY: u16 = 2;

/// The namespaced caches are of the build namespace.
pub struct Context {
    pub manager: Manager,
    pub settings: Settings,
    pub classes: Cache<ProviderClass>,
    pub artifacts: Cache<OSArtifact>,
    pub claims: Cache<PersistentVolumeClaim>,
    pub secrets: Cache<Secret>,
    pub jobs: Cache<Job>,
    pub accounts: Cache<ServiceAccount>,
}

pub fn is_made_for(object: &impl ResourceExt, image: &VMImage) -> bool {
    object.labels().get(label::VM_IMAGE) == Some(&shorten(&image.name_any(), 63))
}

impl Context {
    pub async fn apply<K: Object<Scope = NamespaceResourceScope>>(
        &self,
        namespace: &str,
        mut object: Value,
    ) -> Result<(), Error> {
        (object["apiVersion"], object["kind"]) = (K::api_version(&()).into(), K::kind(&()).into());
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let params = PatchParams::apply(&self.manager.field_manager).force();
        self.manager
            .api::<K>(namespace)
            .patch_metadata(name, &params, &Patch::Apply(&object))
            .await?;
        Ok(())
    }

    pub async fn delete<K: Object<Scope = NamespaceResourceScope>>(
        &self,
        namespace: &str,
        name: &str,
        after_dependants: bool,
    ) -> Result<(), Error> {
        let params =
            if after_dependants { DeleteParams::foreground() } else { DeleteParams::background() };
        if_found(self.manager.api::<K>(namespace).delete(name, &params).await)?;
        Ok(())
    }
}

/// Builds are few and slow, so any change in their namespace wakes them all.
fn follow<K: Object>(
    manager: &Manager,
    mut watch: Watch<K>,
    wake: &(impl Fn() + Clone + Send + Sync + 'static),
) -> Cache<K> {
    let wake = wake.clone();
    watch.on_change(move |_| wake());
    watch.start(manager)
}

pub async fn run(manager: Manager, settings: Settings) {
    let mut images = Watch::<VMImage>::new(manager.cluster_api());
    let queue = Queue::new(&manager, "vmimage-build", CONCURRENCY);
    images.on_change(queue.waker().listener());
    let waker = queue.waker();
    let store = images.store();
    let namespace = &settings.build_namespace;
    let wake = move || waker.wake_where(&store, |_| true);
    let mut artifacts = Watch::new(manager.api(namespace)).optional();
    artifacts.on_install(wake.clone());
    let context = Arc::new(Context {
        classes: follow(&manager, Watch::new(manager.cluster_api()), &wake),
        artifacts: follow(&manager, artifacts, &wake),
        claims: follow(&manager, Watch::new(manager.api(namespace)), &wake),
        secrets: follow(&manager, Watch::new(manager.api(namespace)), &wake),
        jobs: follow(&manager, Watch::new(manager.api(namespace)), &wake),
        accounts: follow(&manager, Watch::new(manager.api(namespace)), &wake),
        settings,
        manager,
    });
    let images = images.start(&context.manager);
    let Context { classes, artifacts, claims, secrets, jobs, accounts, .. } = &*context;
    tokio::join!(
        images.synced(),
        classes.synced(),
        artifacts.synced(),
        claims.synced(),
        secrets.synced(),
        jobs.synced(),
        accounts.synced()
    );
    tracing::info!("watching");
    queue.run(&images, context.clone(), image::reconcile).await;
}

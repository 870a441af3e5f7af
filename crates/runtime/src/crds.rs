//! Installs and upgrades our CRDs, and waits for other people's.

use std::path::Path;
use std::time::Duration;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::Api;
use kube::api::{Patch, PatchParams};
use kube::runtime::wait::conditions::is_crd_established;
use kube::runtime::wait::{Condition, await_condition};
use tokio::time::timeout;

use crate::Error;

/// Applies every CRD of this release, and deletes none.
pub async fn install(kubeconfig: Option<&Path>) -> Result<(), Box<dyn std::error::Error>> {
    let api = Api::<CustomResourceDefinition>::all(crate::client::connect(kubeconfig, None).await?);
    let params = PatchParams::apply("banlieue.io/install-crds").force();
    for crd in banlieue_api::crd::all() {
        let name = crd["metadata"]["name"].as_str().unwrap_or_default();
        api.patch_metadata(name, &params, &Patch::Apply(&crd)).await.map_err(Error::from)?;
        println!("{name} applied");
    }
    // Until a CRD is established, applying an object of its kind fails.
    for name in banlieue_api::crd::all().iter().filter_map(|crd| crd["metadata"]["name"].as_str()) {
        let established = await_condition(api.clone(), name, is_crd_established());
        timeout(Duration::from_secs(60), established)
            .await
            .map_err(|_| format!("{name} is not served; see its conditions"))??;
    }
    Ok(())
}

/// Returns when the kind may be worth asking for again. It costs one idle watch meanwhile.
pub(crate) async fn await_served<K: kube::Resource<DynamicType = ()>>(client: &kube::Client) {
    let name = format!("{}.{}", K::plural(&()), K::group(&()));
    let is_served = |crd: Option<&CustomResourceDefinition>| {
        let mut versions = crd.iter().flat_map(|crd| &crd.spec.versions);
        is_crd_established().matches_object(crd)
            && versions.any(|version| version.served && version.name == K::version(&()))
    };
    if let Err(error) = await_condition(Api::all(client.clone()), &name, is_served).await {
        tracing::debug!(%error, name, "cannot watch for a CRD");
    }
}

//! Installs and upgrades the CRDs.

use std::path::Path;
use std::time::Duration;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::Api;
use kube::api::{Patch, PatchParams};
use kube::runtime::wait::await_condition;
use kube::runtime::wait::conditions::is_crd_established;
use tokio::time::timeout;

use crate::Error;

/// Applies every CRD of this release, and deletes none.
pub async fn install(kubeconfig: Option<&Path>) -> Result<(), Box<dyn std::error::Error>> {
    let api = Api::<CustomResourceDefinition>::all(crate::role::connect(kubeconfig).await?);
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

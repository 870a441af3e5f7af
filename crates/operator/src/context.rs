//! What the reconcilers share.

use banlieue_api::provider::Provider;
use banlieue_api::provider_class::ProviderClass;
use banlieue_runtime::{Cache, Manager};
use k8s_openapi::api::apps::v1::Deployment;

use crate::credentials::CredentialFinalizers;
use crate::managed::Managed;

pub struct Settings {
    /// The image for a Provider that names a backend and has no ProviderClass.
    pub default_image: Option<String>,
    /// Passed on to the providers.
    pub otlp_endpoint: Option<String>,
}

pub struct Context {
    pub manager: Manager,
    pub settings: Settings,
    pub providers: Cache<Provider>,
    pub classes: Cache<ProviderClass>,
    pub deployments: Cache<Deployment>,
    pub managed: Managed,
    pub credentials: CredentialFinalizers,
}

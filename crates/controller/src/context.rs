//! What the reconcilers share.

use banlieue_api::class::VMClass;
use banlieue_api::image::VMImage;
use banlieue_api::provider::Provider;
use banlieue_api::provider_class::ProviderClass;
use banlieue_api::vm::VirtualMachine;
use banlieue_runtime::{Cache, Role};
use kube::runtime::reflector::ObjectRef;
use std::sync::Arc;

use crate::machines::Machines;
use crate::placements::Placements;
use crate::sources::Sources;

pub struct Context {
    pub role: Role,
    pub vms: Cache<VirtualMachine>,
    pub classes: Cache<VMClass>,
    pub images: Cache<VMImage>,
    pub providers: Cache<Provider>,
    pub provider_classes: Cache<ProviderClass>,
    pub machines: Machines,
    pub placements: Arc<Placements>,
    pub sources: Sources,
}

impl Context {
    pub fn providers_in(&self, namespace: &str) -> Vec<Arc<Provider>> {
        let mut providers = self.providers.state();
        providers.retain(|provider| provider.metadata.namespace.as_deref() == Some(namespace));
        providers.sort_by(|a, b| a.metadata.name.cmp(&b.metadata.name));
        providers
    }

    pub fn backend_of(&self, provider: &Provider) -> Option<String> {
        let class =
            self.provider_classes.get(&ObjectRef::new(&provider.spec.provider_class_ref.name));
        provider.backend(class.as_deref()).map(Into::into)
    }
}

//! Takes a VM off its Provider's `abandonedVMs` when someone asks for it back.
//!
//! The provider spares a VM that has a machine again. A VirtualMachine that is paused, or that waits to
//! adopt the VM, has no machine yet.

use std::sync::Arc;

use banlieue_api::identity::Identity;
use banlieue_api::objects::is_deleting;
use banlieue_api::provider::{AbandonedVM, Provider};
use banlieue_lifecycle::vm::is_paused;
use banlieue_runtime::{Error, Next, key};
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use crate::context::Context;
use crate::wiring::{Loops, Watches};

pub fn wire(loops: &mut Loops, watches: &mut Watches) {
    let providers = loops.add("provider-abandoned", &mut watches.providers, reconcile);
    providers.on(&mut watches.vms, |providers, change| {
        let vm = change.object;
        if !change.is_status_only() && (is_paused(vm) || vm.spec.adopt.is_some()) {
            providers.wake_where(|provider| !provider.abandoned_vms().is_empty());
        }
    });
}

async fn reconcile(provider: Arc<Provider>, context: Arc<Context>) -> Result<Next, Error> {
    let home = provider.key().0;
    let is_wanted = |entry: &AbandonedVM| {
        let (namespace, name) = entry.name.split_once('/').unwrap_or((home, &entry.name));
        let vm = context.vms.get(&key(namespace, name)).filter(|vm| !is_deleting(&**vm));
        vm.is_some_and(|vm| {
            let has_its_id = Identity::of(&*vm).is_some_and(|own| own.id == entry.id);
            vm.spec.adopt.is_some() || has_its_id && is_paused(&vm)
        })
    };
    let kept = Vec::from_iter(provider.abandoned_vms().iter().filter(|entry| !is_wanted(entry)));
    if kept.len() < provider.abandoned_vms().len() {
        let patch = Patch::Merge(json!({
            "metadata": {"resourceVersion": provider.metadata.resource_version},
            "status": {"abandonedVMs": kept},
        }));
        let api = context.manager.api::<Provider>(home);
        api.patch_status(&provider.name_any(), &PatchParams::default(), &patch).await?;
    }
    Ok(Next::OnChange)
}

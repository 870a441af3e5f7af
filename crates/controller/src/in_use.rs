//! Keeps a finalizer on a class, an image or a Provider for as long as a placed VM or a volume uses
//! it.

use kube::runtime::reflector::ObjectRef;
use std::sync::Arc;

use banlieue_api::binding::Binding;
use banlieue_api::class::VMClass;
use banlieue_api::image::VMImage;
use banlieue_api::names::{annotation, finalizer};
use banlieue_api::provider::Provider;
use banlieue_api::record::Recorded;
use banlieue_api::vm::VirtualMachine;
use banlieue_api::volume::VMVolume;
use banlieue_runtime::objects::{Object, has_finalizer, is_deleting};
use banlieue_runtime::{Error, Next};
use kube::{Api, ResourceExt};

use crate::context::Context;
use crate::wiring::{Loops, Trigger, Watches, differs, versions};

/// Returns the trigger for Providers, which each machine kind has to wake too.
pub fn wire(loops: &mut Loops, watches: &mut Watches) -> Trigger<Provider> {
    let classes = loops.add("vmclass-in-use", &mut watches.classes, class);
    let images = loops.add("vmimage-in-use", &mut watches.images, image);
    let providers = loops.add("provider-in-use", &mut watches.providers, provider);
    providers.on(&mut watches.vms, move |providers, change| {
        let is_relevant = differs(change, |vm| {
            let places =
                [annotation::PLACEMENT, annotation::MOVE].map(|key| vm.annotations().get(key));
            (&vm.metadata.uid, &vm.spec.class_ref, vm.finalizers(), places)
        });
        for vm in versions(change).filter(|_| is_relevant) {
            let Some(binding) = Binding::of(vm) else { continue };
            classes.waker.wake(ObjectRef::new(&vm.spec.class_ref.name));
            vm.spec.image_name().inspect(|name| images.waker.wake(ObjectRef::new(name)));
            binding.placements().for_each(|placement| providers.wake(vm, &placement.provider));
        }
    });
    providers.on(&mut watches.volumes, |providers, change| {
        for record in versions(change).filter_map(Recorded::record) {
            providers.wake(change.object, &record.provider_name);
        }
    });
    providers
}

async fn class(class: Arc<VMClass>, context: Arc<Context>) -> Result<Next, Error> {
    let name = class.name_any();
    let used = any_placed(&context, |vm| vm.spec.class_ref.name == name);
    set_in_use(&context, context.manager.cluster_api(), &*class, used).await
}

async fn image(image: Arc<VMImage>, context: Arc<Context>) -> Result<Next, Error> {
    let name = image.name_any();
    let used = any_placed(&context, |vm| vm.spec.image_name() == Some(&name));
    set_in_use(&context, context.manager.cluster_api(), &*image, used).await
}

async fn provider(provider: Arc<Provider>, context: Arc<Context>) -> Result<Next, Error> {
    let (namespace, name) = (provider.namespace().unwrap_or_default(), provider.name_any());
    let is_kept_there = |volume: &VMVolume| {
        volume.metadata.namespace == provider.metadata.namespace
            && volume.record().is_some_and(|record| record.provider_name == name)
    };
    let used = context.machines.clients().any(|client| client.any_uses(&namespace, &name))
        || context.volumes.find(is_kept_there).is_some()
        || any_placed(&context, |vm| {
            vm.metadata.namespace == provider.metadata.namespace
                && Binding::of(vm).is_some_and(|binding| {
                    binding.placements().any(|placement| placement.provider == name)
                })
        });
    set_in_use(&context, context.manager.api(&namespace), &*provider, used).await
}

fn any_placed(context: &Context, uses: impl Fn(&VirtualMachine) -> bool) -> bool {
    context.vms.find(|vm| has_finalizer(vm, finalizer::VIRTUAL_MACHINE) && uses(vm)).is_some()
}

async fn set_in_use<K: Object>(
    context: &Context,
    api: Api<K>,
    object: &K,
    used: bool,
) -> Result<Next, Error> {
    let held = used && !(is_deleting(object) && context.manager.is_uninstalling::<K>().await?);
    context.manager.set_finalizer(&api, object, finalizer::IN_USE, held).await?;
    Ok(Next::OnChange)
}

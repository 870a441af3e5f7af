//! Which change wakes which reconciler.

use std::sync::Arc;
use std::time::Duration;

use banlieue_api::provider::Provider;
use banlieue_api::provider_class::ProviderClass;
use banlieue_runtime::{Manager, Queue, Watch};
use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;
use tokio::sync::Notify;

use crate::context::{Context, Settings};
use crate::credentials::CredentialFinalizers;
use crate::managed::Managed;
use crate::{class, provider};

const CONCURRENCY: u16 = 4;
const SWEEP_RETRY: Duration = Duration::from_secs(10);

pub async fn run(manager: Manager, settings: Settings) {
    let mut providers = Watch::<Provider>::new(manager.served());
    let mut classes = Watch::<ProviderClass>::new(manager.cluster_api());
    let provider_queue = Queue::new(&manager, "provider-workload", CONCURRENCY);
    let class_queue = Queue::new(&manager, "providerclass", CONCURRENCY);
    let provider_gone = Arc::new(Notify::new());

    providers.on_change(provider_queue.waker().listener());
    providers.on_change({
        let waker = class_queue.waker();
        let gone = provider_gone.clone();
        move |change| {
            waker.enqueue(ObjectRef::new(&change.object.spec.provider_class_ref.name));
            if change.new.is_none() {
                gone.notify_one();
            }
        }
    });
    classes.on_change(class_queue.waker().listener());
    classes.on_change({
        let waker = provider_queue.waker();
        let store = providers.store();
        move |change| {
            let name = change.object.name_any();
            waker.wake_where(&store, |provider| {
                !change.is_status_only() && provider.spec.provider_class_ref.name == name
            });
        }
    });

    let (managed, deployments) = Managed::start(&manager, provider_queue.waker());
    let context = Arc::new(Context {
        credentials: CredentialFinalizers::start(
            &manager,
            provider_queue.waker(),
            providers.store(),
        ),
        providers: providers.start(&manager),
        classes: classes.start(&manager),
        deployments,
        managed,
        settings,
        manager,
    });
    tokio::join!(
        context.providers.synced(),
        context.classes.synced(),
        context.managed.synced(),
        context.credentials.synced()
    );
    tracing::info!("watching");
    tokio::join!(
        provider_queue.run(&context.providers, context.clone(), provider::reconcile),
        class_queue.run(&context.classes, context.clone(), class::reconcile),
        async {
            loop {
                match provider::sweep(&context).await {
                    Ok(()) => provider_gone.notified().await,
                    Err(error) => {
                        tracing::warn!(%error, "cannot remove what a deleted Provider left");
                        tokio::time::sleep(SWEEP_RETRY).await;
                    }
                }
            }
        },
    );
}

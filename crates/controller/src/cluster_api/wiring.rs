//! Which change wakes the reconcilers of one backend's machine, cluster and template kinds.

use std::sync::Arc;

use banlieue_api::blueprint::Machine;
use banlieue_api::cluster_api::{Cluster, CoreMachine, IPAddressClaim};
use banlieue_api::image::VMImage;
use banlieue_api::infrastructure::template::MachineTemplate;
use banlieue_api::ownership::is_made_by_controller;
use banlieue_api::provider::Provider;
use banlieue_api::provider_class::ProviderClass;
use banlieue_runtime::Store;
use banlieue_runtime::{Queue, Role, Waker, Watch, key};
use futures::FutureExt;
use kube::{Resource, ResourceExt};

use super::{Family, cluster, deletion, machine, template};
use crate::claims::claimant_of;
use crate::wiring::{Loop, OTHER_CONCURRENCY};

/// The watches that every backend's kinds listen to.
pub struct Wiring<'a> {
    pub clusters: &'a mut Watch<Cluster>,
    pub core_machines: &'a mut Watch<CoreMachine>,
    pub claims: &'a mut Watch<IPAddressClaim>,
    pub providers: &'a mut Watch<Provider>,
    pub provider_classes: &'a mut Watch<ProviderClass>,
    pub images: &'a mut Watch<VMImage>,
}

/// Wakes the machines that have no VirtualMachine and that `concerned` picks.
fn machine_alarm<M: Machine>(
    waker: &Waker<M>,
    store: &Store<M>,
) -> impl Fn(&dyn Fn(&M) -> bool) + Clone + use<M> {
    let (waker, store) = (waker.clone(), store.clone());
    move |concerned| {
        waker.wake_where(&store, |machine| concerned(machine) && !is_made_by_controller(machine))
    }
}

/// Gives what runs the three queues, and the machines' waker.
pub fn wire<M: Machine>(
    role: &Role,
    machines: &mut Watch<M>,
    shared: Wiring<'_>,
) -> (Loop, Waker<M>) {
    let (mut infra_clusters, mut templates) =
        (Watch::<M::Cluster>::new(role.served()), Watch::<M::Template>::new(role.served()));
    let machine_queue = Queue::<M>::new(role, "machine", OTHER_CONCURRENCY);
    let cluster_queue = Queue::new(role, "cluster", OTHER_CONCURRENCY);
    let template_queue = Queue::new(role, "machine-template", OTHER_CONCURRENCY);
    let (store, waker) = (machines.store(), machine_queue.waker());
    let wake_machines = machine_alarm(&waker, &store);
    let wake_clusters = {
        let (waker, store) = (cluster_queue.waker(), infra_clusters.store());
        move |namespace: &Option<String>| {
            waker.wake_where(&store, |infra| {
                namespace.is_none() || infra.meta().namespace == *namespace
            })
        }
    };

    let listener = waker.listener();
    machines.on_change(move |change| {
        if !is_made_by_controller(change.object) {
            listener(change);
        }
    });
    templates.on_change(template_queue.waker().listener());
    infra_clusters.on_change(cluster_queue.waker().listener());
    let wake = wake_machines.clone();
    infra_clusters.on_change(move |change| {
        if !change.is_status_only() {
            wake(&|machine| machine.meta().namespace == change.object.meta().namespace);
        }
    });

    let (wake, wake_infra) = (wake_machines.clone(), wake_clusters.clone());
    shared.clusters.on_change(move |change| {
        let terms = |cluster: &Cluster| {
            (
                cluster.spec.paused,
                cluster.is_provisioned(),
                cluster.endpoint(),
                cluster.spec.infrastructure_ref.clone(),
            )
        };
        if change.old.map(terms) != change.new.map(terms) {
            wake(&|machine| machine.meta().namespace == change.object.metadata.namespace);
            wake_infra(&change.object.metadata.namespace);
        }
    });
    let wake = wake_machines.clone();
    shared.core_machines.on_change(move |change| {
        if !change.is_status_only() {
            let owner = &change.object.metadata;
            wake(&|machine| {
                machine.meta().namespace == owner.namespace
                    && deletion::owner_name(machine) == owner.name
            });
        }
    });
    let (by_claim, wake) = (waker.clone(), wake_machines.clone());
    shared.claims.on_change(move |change| {
        claimant_of::<M>(change).inspect(|name| {
            by_claim.wake(key(&change.object.namespace().unwrap_or_default(), name))
        });
    });
    shared.claims.on_install(move || wake(&|_| true));

    let wake = wake_clusters.clone();
    shared.providers.on_change(move |change| wake(&change.object.metadata.namespace));
    shared.provider_classes.on_change(move |_| wake_clusters(&None));
    let (by_image, template_store) = (template_queue.waker(), templates.store());
    shared.images.on_change(move |change| {
        let names_it = |machine: &M| {
            machine.settings().image_ref.as_ref().map(|image| &image.name)
                == change.object.metadata.name.as_ref()
        };
        wake_machines(&|machine| names_it(machine) && machine.settings().provider_id.is_none());
        by_image.wake_where(&template_store, |template| names_it(&template.machine()));
    });

    let (infra_clusters, templates, machine_waker) =
        (infra_clusters.start(role), templates.start(role), waker.clone());
    let run: Loop = Box::new(|context| {
        async move {
            let core = &context.core;
            tokio::join!(
                core.clusters.synced(),
                core.machines.synced(),
                infra_clusters.synced(),
                templates.synced()
            );
            let family = Arc::new(Family::<M> { context, infra_clusters, machine_waker });
            tokio::join!(
                machine_queue.run(&store, family.clone(), machine::reconcile),
                cluster_queue.run(&family.infra_clusters, family.clone(), cluster::reconcile),
                template_queue.run(&templates, family.clone(), template::reconcile),
            );
        }
        .boxed()
    });
    (run, waker)
}

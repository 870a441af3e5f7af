//! Warm pools, and the claims on their members.

mod addresses;
mod allot;
mod choice;
mod claim;
mod claim_status;
mod member;
mod plan;
mod pool;
mod user_data;

use std::collections::HashSet;
use std::sync::Arc;

use banlieue_api::identity::Identity;
use banlieue_api::image::VMImage;
use banlieue_api::names::annotation;
use banlieue_api::pool::VirtualMachinePool;
use banlieue_api::vm::VirtualMachine;
use banlieue_api::vm_claim::{ClaimPhase, VirtualMachineClaim};
use banlieue_runtime::{Cache, Queue, Role, Waker, Watch, key};
use futures::FutureExt;
use kube::ResourceExt;
use tokio::sync::Mutex;

use self::user_data::UserDataCache;
use crate::context::Context;
use crate::wiring::{Loop, OTHER_CONCURRENCY};

const CLAIM_CONCURRENCY: u16 = 16;

/// What the two reconcilers share.
struct Pools {
    context: Arc<Context>,
    pools: Cache<VirtualMachinePool>,
    claims: Cache<VirtualMachineClaim>,
    claim_waker: Waker<VirtualMachineClaim>,
    user_data: UserDataCache,
    /// Pools may share addresses, so they take turns, and each waits to see what the others have made.
    memory: Mutex<pool::Memory>,
}

impl Pools {
    /// The VMs that claims have been bound to. The cache of VMs may not show that yet, and an edit of
    /// a VM may have removed the signs of it.
    fn bound_vms(&self, namespace: Option<&str>) -> HashSet<String> {
        let claims = self.claims.state();
        let here = claims.iter().filter(|claim| claim.metadata.namespace.as_deref() == namespace);
        here.filter_map(|claim| bound_to(claim)).cloned().collect()
    }
}

/// `None` for one that came along with copied YAML.
fn id_of(claim: &VirtualMachineClaim) -> Option<&String> {
    claim
        .annotations()
        .get(annotation::CLAIM_ID)
        .filter(|id| Identity::if_issued_to(claim, id).is_some())
}

fn chosen_by(claim: &VirtualMachineClaim) -> Option<&String> {
    id_of(claim).and(claim.annotations().get(annotation::MEMBER))
}

fn reported_vm(claim: &VirtualMachineClaim) -> Option<&String> {
    Some(&claim.status.as_ref()?.virtual_machine_ref.as_ref()?.name)
}

/// A restore drops the status and `kubectl replace` drops the annotations, so either is enough.
fn bound_to(claim: &VirtualMachineClaim) -> Option<&String> {
    let is_noted = claim.annotations().contains_key(annotation::BOUND_AT);
    reported_vm(claim).or(chosen_by(claim).filter(|_| is_noted))
}

fn phase_of(claim: &VirtualMachineClaim) -> ClaimPhase {
    claim.status.as_ref().map(|status| status.phase).unwrap_or_default()
}

pub fn wire(role: &Role, vms: &mut Watch<VirtualMachine>, images: &mut Watch<VMImage>) -> Loop {
    let (mut pools, mut claims) = (
        Watch::<VirtualMachinePool>::new(role.served()),
        Watch::<VirtualMachineClaim>::new(role.served()),
    );
    let (pool_queue, claim_queue) =
        (Queue::new(role, "pool", OTHER_CONCURRENCY), Queue::new(role, "claim", CLAIM_CONCURRENCY));
    let wake_pending = {
        let (waker, store) = (claim_queue.waker(), claims.store());
        move |namespace: &Option<String>| {
            waker.wake_where(&store, |claim| {
                claim.metadata.namespace == *namespace && phase_of(claim) == ClaimPhase::Pending
            })
        }
    };

    pools.on_change(pool_queue.waker().listener());
    let user_data = UserDataCache::default();
    let source_watches = user_data.watch(role, &pools.store(), &pool_queue.waker());
    let (wake, cache) = (wake_pending.clone(), user_data.clone());
    pools.on_change(move |change| {
        if !change.is_status_only() {
            change.old.inspect(|old| cache.forget(old));
            wake(&change.object.metadata.namespace);
        }
    });
    claims.on_change(claim_queue.waker().listener());
    let wake = wake_pending.clone();
    claims.on_change(move |change| {
        // What was allotted to it is now another's.
        let has_failed = phase_of(change.object) == ClaimPhase::Failed;
        if change.old.is_some() && (has_failed || !change.is_status_only()) {
            wake(&change.object.metadata.namespace);
        }
    });

    let (pool_waker, claim_waker, claim_store) =
        (pool_queue.waker(), claim_queue.waker(), claims.store());
    vms.on_change(move |change| {
        let (vm, versions) = (change.object, || change.new.into_iter().chain(change.old));
        if let Some(id) = versions().find_map(|vm| vm.annotations().get(annotation::CLAIM_ID)) {
            claim_waker.wake_where(&claim_store, |claim| {
                claim.annotations().get(annotation::CLAIM_ID) == Some(id)
            });
        }
        let Some(pool) = versions().find_map(member::pool_of) else { return };
        pool_waker.nudge(key(&vm.namespace().unwrap_or_default(), pool));
        if versions().any(|vm| !member::is_claimed(vm)) {
            wake_pending(&vm.metadata.namespace);
        }
    });
    let (waker, store) = (pool_queue.waker(), pools.store());
    images.on_change(move |change| {
        if change.old.map(VMImage::revision) != change.new.map(VMImage::revision) {
            waker.wake_where(&store, |pool| {
                pool.spec.template.spec.image_name() == change.object.metadata.name.as_deref()
            });
        }
    });

    let (pools, claims) = (pools.start(role), claims.start(role));
    Box::new(|context| {
        async move {
            tokio::join!(pools.synced(), claims.synced());
            let shared = Arc::new(Pools {
                context,
                pools,
                claims,
                claim_waker: claim_queue.waker(),
                user_data,
                memory: Mutex::default(),
            });
            tokio::join!(
                pool_queue.run(&shared.pools, shared.clone(), pool::reconcile),
                claim_queue.run(&shared.claims, shared.clone(), claim::reconcile),
            );
            drop(source_watches);
        }
        .boxed()
    })
}

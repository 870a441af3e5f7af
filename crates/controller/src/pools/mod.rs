//! Warm pools, and the claims on their members.

pub mod addresses;
mod assign;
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
use banlieue_api::vm_claim::{ClaimPhase, VirtualMachineClaim};
use banlieue_runtime::{Cache, Waker, Watch, key};
use kube::ResourceExt;
use tokio::sync::Mutex;

use self::user_data::UserDataCache;
use crate::context::Context;
use crate::sources::Listener;
use crate::wiring::{DEFAULT_CONCURRENCY, Loops, Watches, differs, versions};

const CLAIM_CONCURRENCY: u16 = 16;

/// What the two reconcilers share.
struct Pools {
    context: Arc<Context>,
    pools: Cache<VirtualMachinePool>,
    claims: Cache<VirtualMachineClaim>,
    claim_waker: Waker<VirtualMachineClaim>,
    user_data: UserDataCache,
    /// Pools may share addresses, so they take turns, and each waits to see what the others have created.
    memory: Mutex<pool::Memory>,
}

impl Pools {
    /// The VMs that claims have been bound to. The cache of VMs may not show that yet, and an edit of
    /// a VM may have removed the signs of it.
    fn bound_vms(&self, namespace: &str) -> HashSet<String> {
        self.claims
            .in_namespace(namespace)
            .iter()
            .filter_map(|claim| bound_to(claim))
            .cloned()
            .collect()
    }
}

/// `None` for an id that came along with copied YAML.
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

/// Returns what must be told when a Secret or a ConfigMap changes.
pub fn wire(loops: &mut Loops, watches: &mut Watches) -> Listener {
    let mut pool_watch = Watch::<VirtualMachinePool>::new(loops.manager.served());
    let mut claim_watch = Watch::<VirtualMachineClaim>::new(loops.manager.served());
    let (pool_queue, pools) = loops.queue("pool", DEFAULT_CONCURRENCY, &mut pool_watch);
    let (claim_queue, claims) = loops.queue("claim", CLAIM_CONCURRENCY, &mut claim_watch);
    let user_data = UserDataCache::default();
    let listener = user_data.listener(pools.clone());

    let cache = user_data.clone();
    claims.on(&mut pool_watch, move |claims, change| {
        if !change.is_status_only() {
            change.old.inspect(|old| cache.forget(old));
            claims.wake_beside(change.object, is_pending);
        }
    });
    claims.on(&mut claim_watch, |claims, change| {
        // The member that was meant for this claim is now free for another.
        let has_failed = phase_of(change.object) == ClaimPhase::Failed;
        if change.old.is_some() && (has_failed || !change.is_status_only()) {
            claims.wake_beside(change.object, is_pending);
        }
    });
    let pool_waker = pools.waker.clone();
    claims.on(&mut watches.vms, move |claims, change| {
        let vm = change.object;
        if let Some(id) = versions(change).find_map(|vm| vm.annotations().get(annotation::CLAIM_ID))
        {
            claims
                .wake_beside(vm, |claim| claim.annotations().get(annotation::CLAIM_ID) == Some(id));
        }
        let Some(pool) = versions(change).find_map(member::pool_of) else { return };
        pool_waker.enqueue(key(&vm.namespace().unwrap_or_default(), pool));
        if versions(change).any(|vm| !member::is_claimed(vm)) {
            claims.wake_beside(vm, is_pending);
        }
    });
    pools.on(&mut watches.images, |pools, change| {
        let name = change.object.metadata.name.as_deref();
        if differs(change, VMImage::revision) {
            pools.wake_where(|pool| pool.spec.template.spec.image_name() == name);
        }
    });

    let claim_waker = claims.waker;
    let pools = pool_watch.start(&loops.manager);
    let claims = claim_watch.start(&loops.manager);
    loops.push(|context| async move {
        tokio::join!(pools.synced(), claims.synced());
        let memory = Mutex::default();
        let shared = Arc::new(Pools { context, pools, claims, claim_waker, user_data, memory });
        tokio::join!(
            pool_queue.run(&shared.pools, shared.clone(), pool::reconcile),
            claim_queue.run(&shared.claims, shared.clone(), claim::reconcile),
        );
    });
    listener
}

fn is_pending(claim: &VirtualMachineClaim) -> bool {
    phase_of(claim) == ClaimPhase::Pending
}

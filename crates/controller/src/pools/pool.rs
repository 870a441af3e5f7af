//! The reconciler of pools.

use banlieue_api::condition::Status;
use std::collections::{HashMap, HashSet};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use banlieue_api::condition::ConditionType::{Capacity, Ready, Synced, Warm};
use banlieue_api::condition::{Problem, Reason, now};
use banlieue_api::names::finalizer;
use banlieue_api::pool::{MEMBER_LIMIT, VirtualMachinePool, VirtualMachinePoolStatus};
use banlieue_api::provider::figure;
use banlieue_api::vm::VirtualMachine;
use banlieue_runtime::objects::{has_finalizer, is_deleting};
use banlieue_runtime::{Error, Next, key};
use kube::{Api, ResourceExt};

use super::member::{Member, MemberSource, State, is_claimed, readiness};
use super::plan::{Plan, plan};
use super::user_data::UserData;
use super::{Pools, addresses};

const FIRST_BACKOFF: i64 = 5;
const LONGEST_BACKOFF: i64 = 600;
/// How long to wait for a cache that is behind.
const CACHE_LAG: Duration = Duration::from_millis(250);

/// State that is kept only in memory. Losing it is safe: a new leader has a current cache, and only
/// retries a failing pool sooner.
#[derive(Default)]
pub struct Memory {
    /// Members that may have been created, and that the cache has not shown, by namespace and name.
    unseen: Vec<(String, String)>,
    /// By the pool's UID.
    backoffs: HashMap<String, Backoff>,
}

struct Backoff {
    failures: u32,
    at: i64,
    generation: Option<i64>,
    cause: String,
}

impl Backoff {
    fn ends(&self) -> i64 {
        self.at + (FIRST_BACKOFF << (self.failures - 1).min(16)).min(LONGEST_BACKOFF)
    }
}

struct PoolReconciler<'a> {
    shared: &'a Pools,
    source: MemberSource<'a>,
    vms: Api<VirtualMachine>,
    unseen: &'a mut Vec<(String, String)>,
    backoff: Option<Backoff>,
    members: Vec<(Member, Arc<VirtualMachine>)>,
}

pub(super) async fn reconcile(
    pool: Arc<VirtualMachinePool>,
    shared: Arc<Pools>,
) -> Result<Next, Error> {
    let context = &shared.context;
    let uid = pool.uid().unwrap_or_default();
    if !context.serves(&*pool) {
        return Ok(Next::OnChange);
    }
    let user_data = shared.user_data.read(&pool, context).await?;
    let mut memory = shared.memory.lock().await;
    let Memory { unseen, backoffs } = &mut *memory;
    let vms = context.manager.api(&pool.namespace().unwrap_or_default());
    let mut reconciler = PoolReconciler {
        shared: &shared,
        source: MemberSource::of(&pool, user_data, context),
        vms,
        unseen,
        backoff: backoffs.remove(&uid),
        members: Vec::new(),
    };
    let next = reconciler.run().await;
    backoffs
        .extend(reconciler.backoff.filter(|_| !is_deleting(&*pool)).map(|backoff| (uid, backoff)));
    next
}

impl PoolReconciler<'_> {
    async fn run(&mut self) -> Result<Next, Error> {
        let context = &self.shared.context;
        let pool = self.source.pool;
        let namespace = pool.namespace().unwrap_or_default();
        while let Some((home, name)) = self.unseen.last() {
            if context.vms.get(&key(home, name)).is_none()
                && context
                    .manager
                    .api::<VirtualMachine>(home)
                    .get_metadata_opt(name)
                    .await?
                    .is_some()
            {
                return Ok(Next::After(CACHE_LAG));
            }
            self.unseen.pop();
        }
        let all = context.vms.in_namespace(&namespace);
        self.members = self.source.members(&all, &self.shared.bound_vms(&namespace));
        if is_deleting(pool) {
            return self.delete_members().await.map(|()| Next::OnChange);
        }
        if !has_finalizer(pool, finalizer::POOL) {
            context
                .manager
                .set_finalizer(
                    &context.manager.api::<VirtualMachinePool>(&namespace),
                    pool,
                    finalizer::POOL,
                    true,
                )
                .await?;
            return Ok(Next::OnChange);
        }

        let found = pool.spec.addressing.as_ref().map(|addressing| {
            let count = pool.spec.warm_replicas.min(MEMBER_LIMIT) as usize;
            addresses::free(addressing, addresses_in_use(&all), count)
        });
        let free = found.clone().map(Result::unwrap_or_default);
        let (members, now): (Vec<_>, _) =
            (self.members.iter().map(|member| member.0.clone()).collect(), now().0.as_second());
        let decide =
            |backs_off| plan(&pool.spec, &members, free.as_ref().map(Vec::len), backs_off, now);
        self.backoff.take_if(|backoff| {
            backoff.generation != pool.metadata.generation
                || members
                    .iter()
                    .any(|member| member.state == State::Available && member.since > backoff.at)
        });
        for name in &decide(true).failed {
            let cause = self.delete(name).await?;
            self.record_failure(format!("{name} was deleted: {cause}"), now);
        }
        let pause = self.backoff.as_ref().map(Backoff::ends).filter(|end| *end > now);
        let plan = decide(pause.is_some() || self.missing_input().is_some());
        for name in &plan.retire {
            self.delete(name).await?;
        }
        let made = self.create(plan.create, free.unwrap_or_default(), now).await;
        self.report(&plan, found.and_then(Result::err)).await?;
        if !made? {
            return Ok(Next::After(CACHE_LAG));
        }
        let deadline = plan.deadline.into_iter().chain(pause).min();
        Ok(deadline.map_or(Next::OnChange, |deadline| {
            Next::After(Duration::from_secs((deadline - now).unsigned_abs()))
        }))
    }

    fn record_failure(&mut self, cause: String, at: i64) {
        let failures =
            self.backoff.as_ref().map_or(1, |last| last.failures + u32::from(at >= last.ends()));
        self.backoff =
            Some(Backoff { failures, at, generation: self.source.pool.metadata.generation, cause });
    }

    /// Fails if the member has changed, since it may have been claimed. Returns why it was not
    /// ready.
    async fn delete(&self, name: &str) -> Result<String, Error> {
        let Some((_, vm)) = self.members.iter().find(|member| member.0.name == name) else {
            return Ok(String::new());
        };
        self.shared.context.manager.delete_unchanged(&self.vms, &vm.metadata).await?;
        Ok(unready_message(vm))
    }

    /// Returns false if it has to be tried again, because a member would get outdated user data.
    async fn create(
        &mut self,
        count: usize,
        addresses: Vec<Ipv4Addr>,
        now: i64,
    ) -> Result<bool, Error> {
        for number in 0..count {
            let vm = self.source.new_member(addresses.get(number).copied());
            if !self.source.user_data.would_reach(&vm, &self.shared.context).await? {
                return Ok(false);
            }
            self.unseen.push((self.source.pool.namespace().unwrap_or_default(), vm.name_any()));
            if let Err(error) = self
                .vms
                .create(&self.shared.context.manager.post_params(), &vm)
                .await
                .map_err(Error::from)
            {
                self.record_failure(error.to_string().replace(&vm.name_any(), "a member"), now);
                return Err(error);
            }
        }
        Ok(true)
    }

    /// Claimed members stay, and so do all when banlieue is being uninstalled.
    async fn delete_members(&self) -> Result<(), Error> {
        let manager = &self.shared.context.manager;
        let pool = self.source.pool;
        let unclaimed: Vec<_> = self
            .members
            .iter()
            .filter(|(member, vm)| member.state != State::Claimed && !is_claimed(vm))
            .map(|member| &member.0)
            .collect();
        if unclaimed.is_empty() || manager.is_uninstalling::<VirtualMachinePool>().await? {
            let api = manager.api::<VirtualMachinePool>(&pool.namespace().unwrap_or_default());
            return Ok(manager.set_finalizer(&api, pool, finalizer::POOL, false).await?);
        }
        for member in unclaimed.iter().filter(|member| member.state != State::Leaving) {
            self.delete(&member.name).await?;
        }
        Ok(())
    }

    async fn report(&self, plan: &Plan, bad_range: Option<Problem>) -> Result<(), Error> {
        let manager = &self.shared.context.manager;
        let mut pool = self.source.pool.clone();
        let count = |states: &[State]| {
            figure(self.members.iter().filter(|member| states.contains(&member.0.state)).count()
                as u64)
        };
        let old = pool.status.take().unwrap_or_default();
        let mut status = VirtualMachinePoolStatus {
            replicas: figure(self.members.len() as u64) - count(&[State::Leaving]),
            available: count(&[State::Available]),
            provisioning: count(&[State::Provisioning]),
            claimed: count(&[State::Claimed]),
            image_revision: self.source.image_revision.clone(),
            conditions: old.conditions.clone(),
            observed_generation: pool.metadata.generation,
        };
        // An edit is done, for those who wait on Ready, only when its members have replaced the old.
        let is_current = |member: &Member| member.state == State::Available && !member.is_outdated;
        let current = self.members.iter().filter(|member| is_current(&member.0)).count();
        for (kind, members) in [(Warm, status.available), (Ready, figure(current as u64))] {
            match members < pool.spec.warm_replicas {
                true => status.conditions.set_false(kind, &self.shortfall()),
                false => status.conditions.set_true(kind, Reason::Warm, ""),
            }
        }
        match &self.source.ignored_keys[..] {
            [] => status.conditions.remove(Synced),
            keys => {
                let message = format!(
                    "members are not given {}; remove that from the template",
                    keys.join(", ")
                );
                status.conditions.set_false(Synced, &Problem::new(Reason::NotApplied, message));
            }
        }
        let limit = plan.limit.map(|reason| match reason {
            Reason::MaxReplicasReached if pool.spec.max_replicas >= MEMBER_LIMIT => Problem::new(
                reason,
                format!("a pool has at most {MEMBER_LIMIT} members; add another pool"),
            ),
            Reason::MaxReplicasReached => {
                Problem::new(reason, "claimed members take up the room; raise maxReplicas")
            }
            _ => Problem::new(
                reason,
                "an address is held until its VM is gone; add more to addressing",
            ),
        });
        status.conditions.set_from(Capacity, bad_range.or(limit).as_ref());
        status.conditions.stamp(pool.metadata.generation);
        if status != old {
            let conditions = status.conditions.clone();
            pool.status = Some(status);
            manager
                .replace_status(&manager.api(&pool.namespace().unwrap_or_default()), &pool)
                .await?;
            manager
                .events
                .transitions(&pool, &old.conditions, &conditions, &[Warm, Capacity, Synced])
                .await;
        }
        Ok(())
    }

    /// What must exist before a member can be created.
    fn missing_input(&self) -> Option<Problem> {
        let image = self.source.pool.spec.template.spec.image_name().unwrap_or_default();
        match (&self.source.image_revision, &self.source.user_data) {
            (None, _) => Some(Problem::new(
                Reason::ImageNotFound,
                format!("there is no VMImage {image}; create it"),
            )),
            (_, UserData::Unusable(problem)) => Some(problem.clone()),
            _ => None,
        }
    }

    fn shortfall(&self) -> Problem {
        let slowest = self
            .members
            .iter()
            .filter(|member| matches!(member.0.state, State::Provisioning | State::Unreachable));
        let slowest = slowest.min_by_key(|(member, _)| (member.since, &member.name));
        self.missing_input().unwrap_or_else(|| match &self.backoff {
            Some(backoff) => Problem::new(
                Reason::MembersFailing,
                format!("new members are made more slowly, since {}", backoff.cause),
            ),
            None => Problem::new(
                Reason::Filling,
                slowest
                    .map(|(member, vm)| format!("{}: {}", member.name, unready_message(vm)))
                    .unwrap_or_default(),
            ),
        })
    }
}

fn unready_message(vm: &VirtualMachine) -> String {
    match readiness(vm).filter(|ready| ready.status != Status::True) {
        Some(ready) => ready.message.clone(),
        None => "its guest is not ready".into(),
    }
}

/// By any VM, so that pools can share a range. One that is being deleted still has its address.
fn addresses_in_use(vms: &[Arc<VirtualMachine>]) -> HashSet<Ipv4Addr> {
    vms.iter()
        .flat_map(|vm| &vm.spec.network_overrides)
        .filter_map(|given| given.fixed.as_ref()?.address.parse().ok())
        .collect()
}

//! The reconciler of claims. A claim first notes the member that it will take, and then takes it in
//! one version-checked write. So no member gets two claims and no claim two members, whoever dies.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use banlieue_api::common::NameRef;
use banlieue_api::condition::ConditionType::Bound;
use banlieue_api::condition::{Problem, Reason, now};
use banlieue_api::identity::{Identity, shorten};
use banlieue_api::names::{annotation, finalizer, label};
use banlieue_api::pool::VirtualMachinePool;
use banlieue_api::vm::VirtualMachine;
use banlieue_api::vm_claim::{ClaimPhase, VirtualMachineClaim, VirtualMachineClaimStatus};
use banlieue_runtime::objects::{finalizers, has_finalizer, is_deleting};
use banlieue_runtime::{Error, Next, key};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::allot::{Demand, Stock, allot};
use super::member::{Mould, State, is_unready_for, pool_of};
use super::{Pools, phase_of};

struct Pass<'a> {
    shared: &'a Pools,
    claim: VirtualMachineClaim,
    claims: Api<VirtualMachineClaim>,
    vms: Api<VirtualMachine>,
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

fn held_by(claim: &VirtualMachineClaim) -> Option<&String> {
    chosen_by(claim)
        .filter(|_| matches!(phase_of(claim), ClaimPhase::Bound | ClaimPhase::Releasing))
}

fn draws_on(claim: &VirtualMachineClaim, pool: &VirtualMachinePool) -> bool {
    claim.spec.pool_ref.as_ref().is_some_and(|named| named.name == pool.name_any())
        || claim.spec.pool_selector.as_ref().is_some_and(|selector| selector.matches(pool.labels()))
}

pub(super) async fn reconcile(
    claim: Arc<VirtualMachineClaim>,
    shared: Arc<Pools>,
) -> Result<Next, Error> {
    let (role, namespace) = (&shared.context.role, claim.namespace().unwrap_or_default());
    if !shared.context.serves(&*claim) {
        return Ok(Next::OnChange);
    }
    let mut pass = Pass {
        shared: &shared,
        claim: (*claim).clone(),
        claims: role.api(&namespace),
        vms: role.api(&namespace),
    };
    pass.recover().await?;
    match (pass.bound_vm().await?, phase_of(&claim)) {
        (vm, _) if is_deleting(&*claim) => pass.release(vm).await,
        (Some(vm), _) => pass.hold(&vm).await,
        (None, ClaimPhase::Pending) => pass.bind().await,
        (None, _) => pass.fail().await,
    }
}

impl Pass<'_> {
    /// `kubectl replace` takes the annotations and the finalizer, and leaves the status.
    async fn recover(&mut self) -> Result<(), Error> {
        let (context, claim) = (&self.shared.context, &self.claim);
        let named = claim.status.as_ref().and_then(|status| status.virtual_machine_ref.as_ref());
        let vm = named
            .and_then(|vm| context.vms.get(&key(&claim.namespace().unwrap_or_default(), &vm.name)));
        let Some(vm) = vm.filter(|_| {
            !is_deleting(claim)
                && (chosen_by(claim).is_none() || !has_finalizer(claim, finalizer::CLAIM))
        }) else {
            return Ok(());
        };
        if let Some(id) = vm
            .annotations()
            .get(annotation::CLAIM_ID)
            .filter(|id| Identity::if_issued_to(claim, id).is_some())
        {
            self.note_choice(id, &vm).await?;
        }
        Ok(())
    }

    async fn note_choice(&mut self, id: &str, member: &VirtualMachine) -> Result<(), Error> {
        let annotations = json!({annotation::CLAIM_ID: id, annotation::MEMBER: member.name_any()});
        let patch = json!({"metadata": {"finalizers": finalizers(&self.claim, finalizer::CLAIM, true), "annotations": annotations}});
        let written =
            self.shared.context.role.patch(&self.claims, &self.claim.metadata, patch).await?;
        self.take_written(written);
        Ok(())
    }

    async fn bound_vm(&self) -> Result<Option<VirtualMachine>, Error> {
        let Some(name) = chosen_by(&self.claim) else { return Ok(None) };
        let is_ours =
            |vm: &VirtualMachine| vm.annotations().get(annotation::CLAIM_ID) == id_of(&self.claim);
        match self
            .shared
            .context
            .vms
            .get(&key(&self.claim.namespace().unwrap_or_default(), name))
            .filter(|vm| is_ours(vm))
        {
            Some(vm) => Ok(Some((*vm).clone())),
            // The cache may not show the binding yet.
            None => Ok(self.vms.get_opt(name).await?.filter(is_ours)),
        }
    }

    fn choose(&self) -> Result<Arc<VirtualMachine>, Problem> {
        let (context, namespace) = (&self.shared.context, &self.claim.metadata.namespace);
        let mut pools = self.shared.pools.state();
        pools.retain(|pool| pool.metadata.namespace == *namespace && !is_deleting(&**pool));
        if !pools.iter().any(|pool| draws_on(&self.claim, pool)) {
            return Err(match &self.claim.spec.pool_ref {
                Some(pool) => Problem::new(
                    Reason::PoolNotFound,
                    format!("there is no VirtualMachinePool {}; create it", pool.name),
                ),
                None => Problem::new(
                    Reason::NoPoolMatches,
                    "no VirtualMachinePool in this namespace matches poolSelector",
                ),
            });
        }
        let mut vms = context.vms.state();
        vms.retain(|vm| vm.metadata.namespace == *namespace && pool_of(vm).is_some());
        let mut all = self.shared.claims.state();
        all.retain(|claim| claim.metadata.namespace == *namespace);
        // The cache of VMs may still show these as free, which would let a claim jump the queue.
        let held: HashSet<_> = all.iter().filter_map(|claim| held_by(claim)).collect();
        let stock = |pool: &Arc<VirtualMachinePool>| {
            let members = Mould::of(pool, context).members(&vms).into_iter().map(|member| member.0);
            let (mut available, others): (Vec<_>, Vec<_>) =
                members.partition(|member| member.state == State::Available);
            let claimed = others.iter().filter(|member| member.state == State::Claimed).count()
                + available.extract_if(.., |member| held.contains(&member.name)).count();
            Stock { pool: pool.name_any(), available, claimed }
        };
        let served: HashSet<_> =
            vms.iter().filter_map(|vm| vm.annotations().get(annotation::CLAIM_ID)).collect();
        let rivals = all.iter().map(|claim| &**claim).filter(|claim| {
            claim.metadata.name != self.claim.metadata.name
                && phase_of(claim) == ClaimPhase::Pending
                && !is_deleting(*claim)
                && context.serves(*claim)
                && id_of(claim).is_none_or(|id| !served.contains(id))
        });
        let demand = |claim: &VirtualMachineClaim| Demand {
            claim: claim.name_any(),
            created: claim.creation_timestamp().map_or(0, |time| time.0.as_second()),
            pools: pools
                .iter()
                .filter(|pool| draws_on(claim, pool))
                .map(|pool| pool.name_any())
                .collect(),
            strategy: claim.spec.selection.strategy,
            chosen: chosen_by(claim).cloned(),
        };
        let name = allot(
            pools.iter().map(stock).collect(),
            rivals.chain([&self.claim]).map(demand).collect(),
            &self.claim.name_any(),
        );
        let none = || {
            Problem::new(
                Reason::NoMemberAvailable,
                "waiting for a member; the pool's conditions say what it waits for",
            )
        };
        vms.iter().find(|vm| name.is_some() && vm.metadata.name == name).cloned().ok_or_else(none)
    }

    async fn bind(&mut self) -> Result<Next, Error> {
        let (role, name) = (&self.shared.context.role, self.claim.name_any());
        let member = match self.choose() {
            Ok(member) => member,
            Err(problem) => {
                return self
                    .report(ClaimPhase::Pending, None, Some(problem))
                    .await
                    .map(|()| Next::OnChange);
            }
        };
        let id = id_of(&self.claim).cloned().unwrap_or_else(|| {
            Identity::issue(&self.claim.namespace().unwrap_or_default(), &name).id
        });
        // This is written even if it says so already, which proves that the claim has no other member by now.
        self.note_choice(&id, &member).await?;

        let subject = self.claim.spec.subject.as_ref();
        let annotations = json!({
            annotation::CLAIM_ID: id,
            annotation::BOUND_AT: now(),
            annotation::CLAIM_SUBJECT_ISSUER: subject.map(|subject| &subject.issuer),
            annotation::CLAIM_SUBJECT_ID: subject.map(|subject| &subject.id),
        });
        let patch = json!({"metadata": {"labels": {label::CLAIM: shorten(&name, 63)}, "annotations": annotations}});
        let vm = role.patch(&self.vms, &member.metadata, patch).await?;
        self.hold(&vm).await
    }

    fn term(&self, vm: &VirtualMachine) -> (Option<Timestamp>, Option<Timestamp>) {
        let start = vm
            .annotations()
            .get(annotation::BOUND_AT)
            .and_then(|time| time.parse::<Timestamp>().ok());
        let end = start
            .zip(self.claim.spec.ttl_seconds)
            .and_then(|(start, ttl)| start.checked_add(SignedDuration::from_secs(ttl.into())).ok());
        (start, end)
    }

    async fn hold(&mut self, vm: &VirtualMachine) -> Result<Next, Error> {
        let (role, left) = (
            &self.shared.context.role,
            self.term(vm).1.map(|end| end.duration_since(Timestamp::now())),
        );
        let ending = match left {
            Some(left) if !left.is_positive() => {
                Some(Problem::new(Reason::Expired, "its time to live is over"))
            }
            _ => is_unready_for(vm, Reason::GuestShutDown)
                .then(|| Problem::new(Reason::GuestShutDown, "its VM has stopped")),
        };
        if ending.is_some() {
            self.report(ClaimPhase::Releasing, Some(vm), ending).await?;
            role.delete(&self.claims, &self.claim.metadata).await?;
        } else if is_deleting(vm)
            || is_unready_for(vm, Reason::BackendMissing)
            || phase_of(&self.claim) == ClaimPhase::Failed
        {
            self.fail().await?;
        } else {
            self.report(ClaimPhase::Bound, Some(vm), None).await?;
        }
        Ok(left.filter(SignedDuration::is_positive).map_or(Next::OnChange, |left| {
            Next::After(left.unsigned_abs() + Duration::from_millis(1))
        }))
    }

    async fn fail(&mut self) -> Result<Next, Error> {
        let problem =
            Problem::new(Reason::MemberLost, "its VM is gone; delete the claim, and make another");
        self.report(ClaimPhase::Failed, None, Some(problem)).await.map(|()| Next::OnChange)
    }

    async fn release(&mut self, vm: Option<VirtualMachine>) -> Result<Next, Error> {
        let role = &self.shared.context.role;
        if !has_finalizer(&self.claim, finalizer::CLAIM) {
            return Ok(Next::OnChange);
        }
        // A claim that was restored before its VM has taken a second one.
        let has_our_id = |vm: &VirtualMachine| {
            id_of(&self.claim)
                .is_some_and(|id| vm.annotations().get(annotation::CLAIM_ID) == Some(id))
                && vm.metadata.namespace == self.claim.metadata.namespace
        };
        match vm.or_else(|| self.shared.context.vms.find(has_our_id).map(|vm| (*vm).clone())) {
            Some(vm) if !role.is_uninstalling::<VirtualMachineClaim>().await? => {
                if !is_deleting(&vm) {
                    role.delete(&self.vms, &vm.metadata).await?;
                }
                if phase_of(&self.claim) != ClaimPhase::Releasing {
                    let problem = Problem::new(
                        Reason::Released,
                        format!("waiting for VirtualMachine {} to be destroyed", vm.name_any()),
                    );
                    self.report(ClaimPhase::Releasing, Some(&vm), Some(problem)).await?;
                }
            }
            _ => role.set_finalizer(&self.claims, &self.claim, finalizer::CLAIM, false).await?,
        }
        Ok(Next::OnChange)
    }

    async fn report(
        &mut self,
        phase: ClaimPhase,
        vm: Option<&VirtualMachine>,
        problem: Option<Problem>,
    ) -> Result<(), Error> {
        let old = self.claim.status.clone().unwrap_or_default();
        let mut status = VirtualMachineClaimStatus {
            phase,
            addresses: Vec::new(),
            observed_generation: self.claim.metadata.generation,
            ..old.clone()
        };
        if let Some(vm) = vm {
            let (start, end) = self.term(vm);
            (status.bound_at, status.expires_at) = (start.map(Time), end.map(Time));
            status.virtual_machine_ref = Some(NameRef { name: vm.name_any() });
            status.pool_ref = pool_of(vm).map(|name| NameRef { name: name.into() });
            status.addresses =
                vm.status.as_ref().map(|status| status.addresses.clone()).unwrap_or_default();
        }
        match &problem {
            Some(problem) => status.conditions.deny(Bound, problem),
            None => status.conditions.affirm(Bound, Reason::Bound, ""),
        }
        status.conditions.stamp(status.observed_generation);
        if status == old {
            return Ok(());
        }
        let (role, conditions) = (&self.shared.context.role, status.conditions.clone());
        self.claim.status = Some(status);
        if let Some(written) = role.replace_status(&self.claims, &self.claim).await? {
            self.take_written(written);
            role.events.transitions(&self.claim, &old.conditions, &conditions, &[Bound]).await;
        }
        Ok(())
    }

    fn take_written(&mut self, written: VirtualMachineClaim) {
        self.shared.claim_waker.wrote(&self.claim, &written);
        self.claim = written;
    }
}

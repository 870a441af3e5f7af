//! A VM as its pool sees it.

use banlieue_api::infrastructure::machine::MachineState;
use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::sync::Arc;

use banlieue_api::cluster_api::label::WATCH_FILTER;
use banlieue_api::common::{OnGuestShutdown, StaticAddress};
use banlieue_api::condition::ConditionType::{GuestReady, InfrastructureReady, Ready};
use banlieue_api::condition::{Condition, Status};
use banlieue_api::identity::{random_tag, shorten, tag};
use banlieue_api::names::{annotation, label};
use banlieue_api::pool::{MemberTemplate, PoolReadiness, VirtualMachinePool};
use banlieue_api::vm::{NetworkOverride, VirtualMachine};
use banlieue_runtime::objects::is_deleting;
use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;
use serde_json::json;

use super::user_data::UserData;
use crate::context::Context;

/// Times are seconds since the epoch.
#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub name: String,
    pub state: State,
    /// When it came into that state.
    pub since: i64,
    /// Its image or its template is not the pool's present one.
    pub is_outdated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Provisioning,
    Available,
    /// Its backend cannot be seen, its provider is down, or another cluster holds its VM.
    Unreachable,
    /// Its user data is no longer the pool's, so it must not be handed out.
    Superseded,
    /// It has stopped or vanished, or its backend was lost before it was created.
    Failed,
    Claimed,
    Leaving,
}

pub fn pool_of(vm: &VirtualMachine) -> Option<&str> {
    let (pool, name) = vm.annotations().get(annotation::MEMBER_OF)?.split_once('/')?;
    (vm.metadata.name.as_deref() == Some(name)).then_some(pool)
}

/// Any one sign is enough, so that a careless edit does not hand a used VM to another claim.
pub fn is_claimed(vm: &VirtualMachine) -> bool {
    vm.labels().contains_key(label::CLAIM)
        || machine_state(vm) == Some(MachineState::AlreadyClaimed)
        || [annotation::CLAIM_ID, annotation::BOUND_AT]
            .iter()
            .any(|key| vm.annotations().contains_key(*key))
}

pub fn readiness(vm: &VirtualMachine) -> Option<&Condition> {
    vm.status.as_ref()?.conditions.get(Ready)
}

pub fn machine_state(vm: &VirtualMachine) -> Option<MachineState> {
    vm.status.as_ref()?.machine_state
}

/// Whether the VM is off without having been asked to be.
pub fn has_stopped(vm: &VirtualMachine) -> bool {
    matches!(machine_state(vm), Some(MachineState::GuestShutDown | MachineState::Stopped))
}

/// What a pool creates its members from now.
pub struct MemberSource<'a> {
    pub pool: &'a VirtualMachinePool,
    /// `None` while there is no such image.
    pub image_revision: Option<String>,
    pub user_data: UserData,
    /// The keys of the pool's template that are not passed on to members.
    pub ignored_keys: Vec<String>,
    template: MemberTemplate,
    template_hash: String,
}

impl<'a> MemberSource<'a> {
    pub fn of(pool: &'a VirtualMachinePool, user_data: UserData, context: &Context) -> Self {
        let image = pool
            .spec
            .template
            .spec
            .image_name()
            .and_then(|name| context.images.get(&ObjectRef::new(name)));
        let subnet =
            pool.spec.addressing.as_ref().map(|addressing| {
                json!([addressing.interface, addressing.prefix, addressing.subnet])
            });
        let mut template = pool.spec.template.clone();
        let ignored_keys = template.remove_reserved_keys();
        // Members that were given such keys have another hash, and so are replaced.
        let template_hash = tag(&json!([template, subnet]).to_string());
        let image_revision = image.map(|image| image.revision());
        Self { pool, image_revision, user_data, ignored_keys, template, template_hash }
    }

    /// Those of `vms` that the pool has created. `bound` names the VMs that claims have.
    pub fn members(
        &self,
        vms: &[Arc<VirtualMachine>],
        bound: &HashSet<String>,
    ) -> Vec<(Member, Arc<VirtualMachine>)> {
        let pool = &self.pool.metadata;
        let own = vms.iter().filter(|vm| {
            vm.metadata.namespace == pool.namespace && pool_of(vm) == pool.name.as_deref()
        });
        own.map(|vm| (self.classify(vm, bound), vm.clone())).collect()
    }

    fn classify(&self, vm: &VirtualMachine, bound: &HashSet<String>) -> Member {
        let kind = match self.pool.spec.readiness {
            PoolReadiness::GuestReady => GuestReady,
            PoolReadiness::InfrastructureReady => InfrastructureReady,
        };
        let signal = vm.status.as_ref().and_then(|status| status.conditions.get(kind));
        let ready = readiness(vm).map(|ready| ready.status);
        let is_signalled = signal.is_some_and(|signal| signal.status == Status::True);
        let state = match (machine_state(vm), ready) {
            _ if is_deleting(vm) => State::Leaving,
            _ if is_claimed(vm) || bound.contains(&vm.name_any()) => State::Claimed,
            _ if has_stopped(vm) => State::Failed,
            (Some(MachineState::BackendMissing), _) => State::Failed,
            (Some(MachineState::HeldByAnotherCluster), _) | (_, Some(Status::Unknown)) => {
                State::Unreachable
            }
            _ if self.user_data.supersedes(vm) => State::Superseded,
            // `Ready` would be `Unknown` if the VM had been created.
            (Some(MachineState::BackendUnreachable), _) => State::Failed,
            (_, Some(Status::True)) if is_signalled => State::Available,
            _ => State::Provisioning,
        };
        let changes = signal
            .into_iter()
            .chain(readiness(vm))
            .map(|condition| &condition.last_transition_time);
        let differs = |key, wanted: &String| vm.labels().get(key) != Some(wanted);
        let revision =
            self.image_revision.as_ref().filter(|_| self.pool.spec.recycle_on_image_change);
        Member {
            name: vm.name_any(),
            state,
            since: changes
                .chain(&vm.metadata.creation_timestamp)
                .map(|time| time.0.as_second())
                .max()
                .unwrap_or_default(),
            is_outdated: differs(label::POOL_TEMPLATE, &self.template_hash)
                || revision.is_some_and(|revision| differs(label::POOL_IMAGE_REVISION, revision)),
        }
    }

    pub fn new_member(&self, address: Option<Ipv4Addr>) -> VirtualMachine {
        let pool = self.pool.name_any();
        let template = &self.template;
        let name = format!("{}-{}", shorten(&pool, 55), &random_tag()[..7]);
        let mut vm = VirtualMachine::new(&name, template.spec.clone());
        vm.metadata.namespace = self.pool.namespace();
        vm.spec.on_guest_shutdown = OnGuestShutdown::Stay;
        if let Some((addressing, address)) = self.pool.spec.addressing.as_ref().zip(address) {
            let name = addressing.interface.clone();
            let overrides = &mut vm.spec.network_overrides;
            let network_class =
                template.spec.override_of(&name).and_then(|given| given.network_class.clone());
            let fixed = StaticAddress {
                address: address.to_string(),
                prefix: addressing.prefix,
                subnet: addressing.subnet.clone(),
            };
            overrides.retain(|given| given.name != name);
            overrides.insert(
                0,
                NetworkOverride {
                    name,
                    fixed: Some(fixed),
                    network_class,
                    mac_address: None,
                    additional_addresses: Vec::new(),
                },
            );
        }
        let labels = [
            (label::POOL, Some(shorten(&pool, 63))),
            (label::POOL_IMAGE_REVISION, self.image_revision.clone()),
            (label::POOL_TEMPLATE, Some(self.template_hash.clone())),
            (WATCH_FILTER, self.pool.labels().get(WATCH_FILTER).cloned()),
        ];
        *vm.labels_mut() = template.labels.clone();
        vm.labels_mut()
            .extend(labels.into_iter().filter_map(|(key, value)| Some((key.into(), value?))));
        *vm.annotations_mut() = template.annotations.clone();
        vm.annotations_mut().insert(annotation::MEMBER_OF.into(), format!("{pool}/{name}"));
        let hash = self.user_data.hash().cloned();
        vm.annotations_mut().extend(hash.map(|hash| (annotation::POOL_USER_DATA.into(), hash)));
        vm
    }
}

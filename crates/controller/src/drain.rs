//! Reports on a Provider how far its drains are.

use std::sync::Arc;

use banlieue_api::binding::Binding;
use banlieue_api::condition::{ConditionType, Status, clip};
use banlieue_api::moving::{DrainReport, StuckVM};
use banlieue_api::provider::{Provider, figure};
use banlieue_api::vm::{MigrationPolicy, VirtualMachine};
use banlieue_runtime::{Error, Next, key};
use kube::ResourceExt;
use serde_json::json;

use crate::context::Context;
use crate::wiring::{Loops, Watches, versions};

const MOST_NAMED: usize = 64;
const MESSAGE_LIMIT: usize = 512;

pub fn wire(loops: &mut Loops, watches: &mut Watches) {
    let drains = loops.add("provider-drain", &mut watches.providers, reconcile);
    drains.on(&mut watches.vms, |drains, change| {
        let namespace = change.object.namespace().unwrap_or_default();
        for scheduled in versions(change).filter_map(|vm| vm.status.as_ref()?.scheduled.as_ref()) {
            let provider = key(&namespace, &scheduled.provider_name);
            if drains.store.get(&provider).is_some_and(|it| it.draining().next().is_some()) {
                drains.waker.wake(provider);
            }
        }
    });
}

async fn reconcile(provider: Arc<Provider>, context: Arc<Context>) -> Result<Next, Error> {
    let (namespace, name) = (provider.namespace().unwrap_or_default(), provider.name_any());
    let report = |domain: &str| {
        let mut vms = context.placements.vms_in(&namespace, &name, domain);
        vms.sort_by_key(|vm| vm.name_any());
        let moving = vms
            .iter()
            .filter(|vm| Binding::of(&***vm).is_some_and(|binding| binding.moving.is_some()));
        let stuck = vms.iter().filter_map(|vm| {
            Some(StuckVM {
                name: vm.name_any(),
                message: clip(obstacle(vm)?, MESSAGE_LIMIT).into(),
            })
        });
        DrainReport {
            failure_domain: domain.into(),
            remaining: figure(vms.len() as u64),
            moving: figure(moving.count() as u64),
            stuck: stuck.take(MOST_NAMED).collect(),
        }
    };
    let drains: Vec<_> = provider.draining().map(report).collect();
    if drains != provider.status.as_ref().map_or(&[][..], |status| &status.drains) {
        let manager = &context.manager;
        manager
            .apply_status(
                &manager.api(&namespace),
                &*provider,
                &manager.field_manager,
                json!({"drains": drains}),
            )
            .await?;
    }
    Ok(Next::OnChange)
}

fn obstacle(vm: &VirtualMachine) -> Option<&str> {
    let status = vm.status.as_ref()?;
    if vm.spec.migration_policy == MigrationPolicy::Never {
        return Some("its migrationPolicy is never");
    }
    if status.conditions.is(ConditionType::Paused, Status::True) {
        return Some("it is paused");
    }
    let migrating = status.conditions.get(ConditionType::Migrating)?;
    status.migration_stuck.then_some(&migrating.message)
}

//! Reports on a Provider how far its drains are, and which of its hosts another Provider names too.

use std::sync::Arc;

use banlieue_api::binding::Binding;
use banlieue_api::blueprint::Machine;
use banlieue_api::condition::{ConditionType, Conditions, Problem, Reason, Status, clip};
use banlieue_api::infrastructure::machine::MachineState;
use banlieue_api::moving::{DrainReport, StuckVM};
use banlieue_api::ownership::is_made_by_controller;
use banlieue_api::provider::{Provider, figure};
use banlieue_api::vm::{MigrationPolicy, VirtualMachine};
use banlieue_lifecycle::vm::MachineView;
use banlieue_runtime::{Error, Next, Watch, key};
use banlieue_scheduler::{Place, VmInfo};
use serde_json::json;

use crate::context::Context;
use crate::wiring::{Loops, Trigger, Watches, differs, versions};

const MOST_NAMED: usize = 64;
const MESSAGE_LIMIT: usize = 512;

pub fn wire(loops: &mut Loops, watches: &mut Watches) -> Trigger<Provider> {
    let drains = loops.add("provider-drain", &mut watches.providers, reconcile);
    let is_draining = |provider: &Provider| provider.draining().next().is_some();
    drains.on(&mut watches.vms, move |drains, change| {
        for scheduled in versions(change).filter_map(|vm| vm.status.as_ref()?.scheduled.as_ref()) {
            let provider = key(&scheduled.provider_namespace, &scheduled.provider_name);
            if drains.store.get(&provider).is_some_and(|it| is_draining(&it)) {
                drains.waker.wake(provider);
            }
        }
        // It may have come to, or left, a host that another Provider drains.
        let [old, new] = [change.old, change.new].map(|vm| vm?.status.as_ref()?.scheduled.as_ref());
        if old != new {
            drains.wake_where(is_draining);
        }
    });
    drains.on(&mut watches.providers, |drains, change| {
        if differs(change, |provider| Vec::from_iter(host_ids(provider))) {
            let changed = Vec::from_iter(versions(change).flat_map(host_ids));
            drains.wake_where(|other| host_ids(other).any(|host| changed.contains(&host)));
        }
    });
    drains
}

/// Cluster API's machines count too.
pub fn follow<M: Machine>(drains: &Trigger<Provider>, machines: &mut Watch<M>) {
    drains.on(machines, |drains, change| {
        if !is_made_by_controller(change.object) {
            drains.wake_where(|provider| provider.draining().next().is_some());
        }
    });
}

fn host_ids(provider: &Provider) -> impl Iterator<Item = &String> {
    provider.failure_domains().iter().filter_map(|domain| domain.attributes.host_id.as_ref())
}

async fn reconcile(provider: Arc<Provider>, context: Arc<Context>) -> Result<Next, Error> {
    let drains =
        Vec::from_iter(provider.draining().map(|domain| report(&context, &provider, domain)));
    let kind = ConditionType::HostsUnique;
    let status = provider.status.as_ref();
    let old: Conditions = status.map(|status| status.conditions.only(kind)).unwrap_or_default();
    let mut conditions = old.clone();
    match duplicate_host(&context, &provider) {
        Some(problem) => conditions.set_false(kind, &problem),
        None => conditions.remove(kind),
    }
    conditions.stamp(provider.metadata.generation);
    if drains != status.map_or(&[][..], |status| &status.drains) || conditions != old {
        let manager = &context.manager;
        let status = json!({"drains": drains, "conditions": conditions});
        manager
            .apply_status(
                &manager.api(provider.key().0),
                &*provider,
                &manager.field_manager,
                status,
            )
            .await?;
        manager.events.transitions(&*provider, &old, &conditions, &[kind]).await;
    }
    Ok(Next::OnChange)
}

/// Whoever can read a tenant's own Provider must not learn the names of other tenants.
fn may_name(provider: &Provider, other: &Place) -> bool {
    provider.is_shared() || other.provider_namespace == provider.key().0
}

fn describe(provider: &Provider, other: &Place) -> String {
    match may_name(provider, other) {
        true => format!("Provider {}/{}", other.provider_namespace, other.provider),
        false => "a Provider in another namespace".into(),
    }
}

fn duplicate_host(context: &Context, provider: &Provider) -> Option<Problem> {
    provider.failure_domains().iter().find_map(|domain| {
        let twins = context.placements.twins_of(&Place::new(provider.key(), &domain.name));
        let message = format!(
            "{} has the host of failure domain {} too. Their VMs share its room, but each must be cordoned and drained; keep one, and share it",
            describe(provider, twins.first()?),
            domain.name
        );
        Some(Problem::new(Reason::DuplicateHost, message))
    })
}

fn report(context: &Context, provider: &Provider, domain: &str) -> DrainReport {
    let place = Place::new(provider.key(), domain);
    let mut report =
        DrainReport { failure_domain: domain.into(), remaining: 0, moving: 0, stuck: Vec::new() };
    let mut remaining = 0;
    for placed in context.placements.placed_on_host(&place) {
        let VmInfo { namespace, name, .. } = &*placed.vm_info;
        let (binding, obstacle) = match context.vms.get(&key(namespace, name)) {
            Some(vm) => (Binding::of(&*vm), obstacle(&vm).map(String::from)),
            None => {
                match context.machines.cached(namespace, name).filter(|it| !it.made_by_controller) {
                    Some(machine) => (machine.binding.clone(), obstacle_of_machine(&machine)),
                    None => continue,
                }
            }
        };
        remaining += 1;
        report.moving += u32::from(binding.is_some_and(|binding| binding.moving.is_some()));
        let own =
            context.providers.get(&key(&placed.place.provider_namespace, &placed.place.provider));
        let is_drained =
            own.is_some_and(|own| own.draining().any(|name| name == placed.place.domain));
        let (name, message) = match (may_name(provider, &placed.place), is_drained) {
            (false, true) => continue,
            (true, true) => (provider.vm_name(namespace, name), obstacle),
            (is_named, false) => (
                if is_named { provider.vm_name(namespace, name) } else { "a VM".into() },
                Some(format!(
                    "{} runs it on this host; drain that too",
                    describe(provider, &placed.place)
                )),
            ),
        };
        report.stuck.extend(
            message.map(|message| StuckVM { name, message: clip(&message, MESSAGE_LIMIT).into() }),
        );
    }
    report.remaining = figure(remaining);
    report.stuck.sort_by(|a, b| a.name.cmp(&b.name));
    report.stuck.truncate(MOST_NAMED);
    report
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

fn obstacle_of_machine(machine: &MachineView) -> Option<String> {
    if machine.is(MachineState::Paused) {
        return Some("it is paused".into());
    }
    let migrating = machine.status.conditions.get(ConditionType::Migrating)?;
    let is_stuck =
        migrating.status == Status::False && migrating.reason != Reason::Pending.as_str();
    is_stuck.then(|| migrating.message.clone())
}

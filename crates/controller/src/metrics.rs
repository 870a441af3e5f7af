//! Metrics about VirtualMachines.

use banlieue_api::condition::{ConditionType, Status};
use banlieue_api::vm::VirtualMachine;
use banlieue_runtime::objects::is_deleting;
use banlieue_runtime::{Change, Manager};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

const STATES: [&str; 6] = ["unplaced", "provisioning", "ready", "not_ready", "paused", "deleting"];

pub fn listener(manager: &Manager) -> impl Fn(&Change<'_, VirtualMachine>) + use<> {
    let counts = manager.metric(
        "vms",
        "VirtualMachines, by state",
        Family::<[(&str, &str); 1], Gauge>::default(),
    );
    let count = move |state| counts.get_or_create(&[("state", state)]).clone();
    for state in STATES {
        count(state).set(0);
    }
    let time_to_ready = manager.metric(
        "vm_time_to_ready_seconds",
        "From the creation of a VirtualMachine until it is first Ready",
        Histogram::new(exponential_buckets(1.0, 2.0, 12)),
    );
    move |change| {
        let (old, new) = (change.old.map(state), change.new.map(state));
        old.map(|state| count(state).dec());
        new.map(|state| count(state).inc());
        if let (Some("unplaced" | "provisioning"), Some("ready"), Some(created)) =
            (old, new, &change.object.metadata.creation_timestamp)
        {
            time_to_ready.observe(banlieue_api::env::now().duration_since(created.0).as_secs_f64());
        }
    }
}

fn state(vm: &VirtualMachine) -> &'static str {
    match &vm.status {
        _ if is_deleting(vm) => "deleting",
        Some(status) if status.conditions.is(ConditionType::Paused, Status::True) => "paused",
        Some(status) if status.conditions.is(ConditionType::Ready, Status::True) => "ready",
        Some(status) if status.initialization.is_some() => "not_ready",
        Some(status) if status.scheduled.is_some() => "provisioning",
        _ => "unplaced",
    }
}

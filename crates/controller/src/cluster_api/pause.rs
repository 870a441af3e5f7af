//! Passes a Cluster's pause on to its machines, and holds up `clusterctl move` until each provider
//! has acted on it.

use banlieue_api::blueprint::Machine;
use banlieue_api::cluster_api::Cluster;
use banlieue_api::cluster_api::annotation::BLOCK_MOVE;
use banlieue_api::condition::ConditionType::Paused;
use banlieue_api::condition::Status;
use banlieue_api::names::annotation::{CLUSTER, CLUSTER_API_PAUSED, HANDOVER};
use banlieue_runtime::objects::is_deleting;
use kube::ResourceExt;
use serde_json::{Map, Value, json};

/// The values of annotations that we have set, and so may take off again.
const PAUSED_BY_CLUSTER: &str = "Cluster";
pub const NOT_PAUSED: &str = "the provider has not paused the VM";
/// What version 0.1.0 wrote in place of [`NOT_PAUSED`].
const BEING_MADE: &str = "the VM is being made";

/// The merge patch of the machine's annotations.
pub fn changes(machine: &impl Machine, cluster: Option<&Cluster>) -> Map<String, Value> {
    let annotation = |key| machine.annotations().get(key).map(String::as_str);
    let pause = annotation(CLUSTER_API_PAUSED);
    let wanted_pause = match (pause, cluster) {
        (None, Some(cluster)) if cluster.spec.paused => Some(PAUSED_BY_CLUSTER),
        (Some(PAUSED_BY_CLUSTER), Some(cluster)) if !cluster.spec.paused => None,
        (Some(PAUSED_BY_CLUSTER), None) if is_deleting(machine) => None,
        _ => pause,
    };
    // The condition may be left from an earlier pause, or come from a paused Provider. The token
    // cannot: it is there only while the VM's mark lets another cluster take the VM with it.
    let can_hand_over = annotation(HANDOVER).is_some() || machine.settings().provider_id.is_none();
    let has_stopped = pause.and(wanted_pause).is_some()
        && machine.report().0.conditions.is(Paused, Status::True)
        && can_hand_over;
    let blocks = annotation(CLUSTER).is_some() && !has_stopped && !is_deleting(machine);
    let block = annotation(BLOCK_MOVE);
    let wanted_block = block
        .filter(|value| ![NOT_PAUSED, BEING_MADE].contains(value))
        .or(blocks.then_some(NOT_PAUSED));
    [(CLUSTER_API_PAUSED, pause, wanted_pause), (BLOCK_MOVE, block, wanted_block)]
        .into_iter()
        .filter(|(_, old, new)| old != new)
        .map(|(key, _, new)| (key.into(), json!(new)))
        .collect()
}

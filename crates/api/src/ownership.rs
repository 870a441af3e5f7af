//! Whose a machine is: a VirtualMachine's, Cluster API's, or nobody's. Any one sign is enough, since
//! a restore drops owner references and a hand edit may drop the rest.

use kube::ResourceExt;

use crate::binding::{Binding, CreationRecord, claimed_by};
use crate::blueprint::Machine;
use crate::change::DeletionPolicy;
use crate::cluster_api;
use crate::identity::{Identity, shorten};
use crate::names::{annotation, label};

/// Whether the controller created this machine for a VirtualMachine.
pub fn is_made_by_controller(machine: &impl ResourceExt) -> bool {
    let (name, has) = (machine.name_any(), |key| machine.annotations().contains_key(key));
    let mut owners = machine.owner_references().iter();
    (has(annotation::PLACEMENT) && !has(annotation::CLUSTER) && Identity::of(machine).is_some())
        || machine.labels().get(label::OWNED_BY) == Some(&shorten(&name, 63))
        || owners.any(|owner| owner.kind == "VirtualMachine" && owner.name == name)
}

/// Cluster API creates a machine before the Machine that will own it. One that only a placement can
/// complete is taken to be waiting for that too.
pub fn is_of_cluster_api(machine: &impl Machine) -> bool {
    if is_made_by_controller(machine) {
        return false;
    }
    let (settings, has) = (machine.settings(), |key| machine.annotations().contains_key(key));
    has(annotation::CLUSTER)
        || has(cluster_api::annotation::CLONED_FROM)
        || machine.labels().contains_key(cluster_api::label::CLUSTER_NAME)
        || cluster_api::owner_of(machine, "Machine").is_some()
        || settings.provider_ref.name.is_empty()
        || settings.image_ref.is_some()
        || !machine.classes().is_empty()
        || machine.blueprint().location.values().any(String::is_empty)
}

/// Whether a machine with no VirtualMachine lacks its place or an address. Until it has both, the
/// controller writes its status, and its provider leaves it alone.
pub fn awaits_controller(machine: &impl Machine) -> bool {
    let has_begun =
        Identity::of(machine).is_some() && !CreationRecord::of_machine(machine).is_empty();
    if has_begun || is_made_by_controller(machine) {
        return false;
    }
    let (claimed, blueprint) = (claimed_by(machine), machine.blueprint());
    (is_of_cluster_api(machine) && Binding::of(machine).is_none())
        || blueprint.pools().any(|(name, _)| !claimed.contains_key(name))
}

/// `clusterctl move` replaces all annotations with one just before it deletes an object, which
/// then looks new and not paused.
pub fn is_moving_out(object: &impl ResourceExt) -> bool {
    object.annotations().contains_key(annotation::DELETE_FOR_MOVE)
        && object.meta().deletion_timestamp.is_none()
}

/// Whether deleting the machine leaves its VM. An adoption that was never completed gives no right
/// to destroy.
pub fn retains(machine: &impl Machine) -> bool {
    let settings = machine.settings();
    let is_adopted = settings.adopt_id.is_some();
    (is_adopted && settings.provider_id.is_none())
        || Identity::of(machine).is_some_and(|identity| identity.is_retained_by(machine))
        || (!is_made_by_controller(machine)
            && DeletionPolicy::retains(settings.deletion_policy, is_adopted))
}

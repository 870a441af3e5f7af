//! What every backend must do. A backend joins by implementing [`Hypervisor`] and calling
//! `conformance_suite!`.

pub mod adoption;
pub mod changes;
pub mod deletion;
pub mod faults;
pub mod identity;
#[macro_use]
pub mod images;
pub mod lifecycle;
#[macro_use]
pub mod moves;
pub mod recovery;
pub mod snapshots;
pub mod volumes;

pub use crate::cli::{import, plan};

use anyhow::Result;
use banlieue_lab::proxy::Proxy;
use serde_json::Value;

use crate::rig::Rig;

#[derive(Clone, Debug, PartialEq)]
pub struct SeenVm {
    pub name: String,
    /// The last part of its providerID.
    pub id: String,
    /// As the API spells power states.
    pub power: &'static str,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SeenHardware {
    pub cpus: u64,
    pub memory_mib: u64,
    pub disks_gib: Vec<u64>,
    /// Each interface's MAC address and network.
    pub nics: Vec<(String, String)>,
    /// Sorted, in lower case.
    pub tags: Vec<String>,
}

/// One test's share of a backend, handled with the backend's own tools.
pub trait Hypervisor: Sized + Clone {
    const BACKEND: &str;
    /// Tells the ways apart in which one backend is set up.
    const SETTING: &str = Self::BACKEND;
    /// The machine kind, as kubectl takes it.
    const MACHINE: &str;
    /// How many changes it takes at least to create and start a VM, and to destroy a running one.
    const FEWEST_CHANGES: (usize, usize);

    /// Whether a VM takes seconds to boot, and has disks with content.
    const HAS_REAL_GUESTS: bool = false;

    fn prepare(namespace: &str) -> Result<Self>;

    /// For a test that other tests' VMs would disturb, by taking up capacity.
    fn prepare_alone(namespace: &str) -> Result<Self> {
        Self::prepare(namespace)
    }

    /// What the Provider logs in with.
    fn secrets(&self) -> Vec<Value> {
        Vec::new()
    }
    /// Has the storage class `standard` and the network class `lan`, and connects through `proxy`.
    fn provider_spec(&self) -> Value;
    fn image_source(&self) -> Value;
    fn proxy(&self) -> &Proxy;

    /// In the order of their names.
    fn vms(&self) -> Result<Vec<SeenVm>>;
    /// Every disk and other file but the image, each with what tells it from a remade one.
    fn files(&self) -> Result<Vec<String>>;

    /// What tells each VMVolume's disk from a remade one.
    fn volumes(&self) -> Result<Vec<String>> {
        Ok(self.files()?.into_iter().filter(|file| file.contains("/banlieue-vol")).collect())
    }
    /// Their names, sorted.
    fn snapshots(&self, vm: &SeenVm) -> Result<Vec<String>>;
    /// The one that the disks were last taken as, or put back to.
    fn current_snapshot(&self, vm: &SeenVm) -> Result<String>;
    fn remove_snapshot(&self, vm: &SeenVm, name: &str) -> Result<()>;
    /// What is in effect, and not what is pending.
    fn hardware(&self, vm: &SeenVm) -> Result<SeenHardware>;
    /// The target of a network other than `lan`'s.
    fn second_network(&self) -> Result<Value>;
    /// Waits until a guest can take new devices and shut down, where that takes time.
    fn await_guest(&self, _rig: &Rig<Self>, _vm_name: &str) -> Result<()> {
        Ok(())
    }

    /// Of a stopped VM.
    fn set_memory(&self, vm: &SeenVm, mib: u64) -> Result<()>;
    fn cut_power(&self, vm: &SeenVm) -> Result<()>;
    /// Waits until the VM runs.
    fn await_running(&self, vm: &SeenVm) -> Result<()>;
    fn rename(&self, vm: &SeenVm) -> Result<()>;
    /// Removes the VM, and leaves as many of its files as the backend allows.
    fn unregister(&self, vm: &SeenVm) -> Result<()>;
    /// Copies the VM with its mark, but not its disks.
    fn clone_vm(&self, vm: &SeenVm) -> Result<SeenVm>;
    /// Makes someone else's VM under the name that we would give this VirtualMachine's.
    fn plant_stranger(&self, vm_name: &str) -> Result<SeenVm>;
}

macro_rules! conformance_suite {
    (@cases $hypervisor:ty, $attribute:meta, $($module:ident::$case:ident)+) => {$(
        #[test]
        #[$attribute]
        fn $case() -> anyhow::Result<()> {
            crate::conformance::$module::$case::<$hypervisor>()
        }
    )+};
    ($hypervisor:ty) => {
        conformance_suite!($hypervisor, cfg(test));
    };
    ($hypervisor:ty, $attribute:meta) => {
        conformance_suite!(@cases $hypervisor, $attribute,
            lifecycle::power_follows_the_spec_and_deletion_leaves_nothing
            lifecycle::a_vm_that_may_stay_off_is_started_only_when_asked
            lifecycle::resources_apply_in_any_order
            lifecycle::an_edit_that_is_not_applied_is_reported
            lifecycle::a_pause_holds_everything
            lifecycle::a_settled_vm_causes_no_requests
            changes::a_running_vm_grows_in_place
            changes::changes_wait_for_one_restart
            changes::what_could_lose_data_is_only_reported
            changes::drift_is_reported_or_corrected
            adoption::a_retained_vm_is_adopted_as_it_is
            import::imported_vms_are_adopted_as_they_are
            plan::each_class_of_change_happens_as_planned
            snapshots::a_restore_runs_once_and_disks_wait_for_snapshots
            snapshots::a_snapshot_that_is_gone_is_neither_retaken_nor_restored
            volumes::a_volume_outlives_its_vm_and_belongs_to_one_at_a_time
            volumes::a_retained_volume_or_vm_keeps_the_disk
            faults::a_kill_at_any_step_costs_no_snapshot_and_no_volume
            identity::strangers_and_clones_are_left_alone
            identity::awkward_names_work_and_do_not_collide
            identity::a_deleted_or_replaced_object_finds_its_vm_again
            identity::a_vanished_vm_is_reported_and_not_rebuilt
            identity::deleted_crds_a_restore_and_a_rebuild_keep_the_one_vm
            recovery::a_second_cluster_only_reports_until_it_takes_over
            recovery::a_cluster_rebuilt_from_git_gets_its_data_back
            deletion::deleting_the_namespace_spares_a_protected_vms_data
            deletion::deleting_the_namespace_destroys_its_vms
            deletion::deleting_everything_at_once_destroys_the_vm
            deletion::an_orphaned_vm_is_kept_and_can_be_taken_back
            faults::an_outage_changes_nothing_and_deletion_waits_for_its_end
            faults::losing_any_request_leaves_exactly_one_vm
            faults::losing_any_reply_and_the_provider_leaves_exactly_one_vm
        );
    };
    }

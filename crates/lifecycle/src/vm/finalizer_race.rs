//! Notices a VirtualMachine whose deletion raced with our finalizer.
//!
//! The API server decides whether to wait for finalizers when it first reads the object. If ours
//! is added after that, the object vanishes with it, while its machine is being created.
//!
//! A VirtualMachine can also vanish because etcd was restored or someone removed the finalizer, and
//! then its VM must stay. So only one that was watched from the moment it got a new id, and that
//! has never been provisioned, counts as deleted. It cannot hold any data.

use banlieue_api::binding::CreationRecord;
use banlieue_api::identity::Identity;
use banlieue_api::names::finalizer;
use banlieue_api::vm::VirtualMachine;
use kube::ResourceExt;

use super::authorize::{Authorization, Grounds, authorize_deletion};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FinalizerRace {
    /// The VirtualMachine is new, and the watch has yet to show whether it vanishes.
    Open,
    /// It has vanished with our finalizer on it.
    Lost(Authorization),
}

impl FinalizerRace {
    /// The state after the watch has shown `old` become `vm`, or `None` if no race is possible any more.
    pub fn after(
        previous: Option<Self>,
        old: &VirtualMachine,
        vm: &VirtualMachine,
        has_vanished: bool,
    ) -> Option<Self> {
        let has_finalizer =
            |vm: &VirtualMachine| vm.finalizers().iter().any(|it| it == finalizer::VIRTUAL_MACHINE);
        let is_new = match Identity::of(old) {
            None => !has_finalizer(old) && CreationRecord::of_vm(vm).is_empty(),
            known => previous.is_some() && known == Identity::of(vm),
        };
        let provisioned = vm.status.as_ref().and_then(|it| it.initialization.as_ref()?.provisioned);
        let is_deleting = vm.metadata.deletion_timestamp.is_some();
        if !is_new || !has_finalizer(vm) || is_deleting || provisioned == Some(true) {
            return None;
        }
        match has_vanished {
            true => authorize_deletion(Grounds::FinalizerRace(vm)).map(Self::Lost),
            false => Some(Self::Open),
        }
    }
}

//! Records a machine's owner, and authorizes the VM's deletion when that owner is deleted.

use banlieue_api::binding::CreationRecord;
use banlieue_api::blueprint::Machine;
use banlieue_api::cluster_api::annotation::SEEN_OWNER;
use banlieue_api::cluster_api::{CoreMachine, belongs_to_machine};
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::Identity;
use banlieue_api::names::annotation;
use banlieue_api::stored;
use banlieue_lifecycle::vm::{Grounds, MachineView, authorize_deletion};
use banlieue_runtime::objects::{finalizers, has_finalizer};
use banlieue_runtime::{Error, Next};
use serde_json::json;

use super::MachineReconciler;
use crate::cluster_api::deletion::{self, SeenOwner, Verdict};

impl<M: Machine> MachineReconciler<'_, M> {
    /// Keeps the record that [`deletion::decide`] will need, from before there is a VM.
    pub(super) async fn record_owner(&mut self) -> Result<(), Error> {
        let Some(owner) = self.owners.machine.clone() else { return Ok(()) };
        let now = banlieue_api::env::now();
        if deletion::may_be_collected(&self.machine, &owner, now) {
            self.next = Next::After(deletion::COLLECTION_WINDOW.unsigned_abs());
        }
        match SeenOwner::observe(&self.machine, &owner, now) {
            Some(seen) if SeenOwner::of(&self.machine).as_ref() != Some(&seen) => {
                self.annotate(json!({SEEN_OWNER: stored::write(&seen)})).await
            }
            _ => Ok(()),
        }
    }

    /// The provider destroys the VM of a Machine only once we have authorized that.
    pub(super) async fn decide_deletion(&mut self) -> Result<(), Error> {
        let manager = &self.shared.context.manager;
        let machine = &self.machine;
        let creation = CreationRecord::of_machine(machine);
        let Some(identity) = Identity::of(machine).filter(|_| self.lacks_authorization()) else {
            return Ok(());
        };
        if creation.is_empty()
            || !has_finalizer(machine, M::FINALIZER)
            || self.annotation(annotation::DELETE_FOR_MOVE).is_some()
        {
            return Ok(());
        }
        // The cache may not yet show a Machine that has just been restored.
        let found = match deletion::owner_name(machine) {
            Some(name) => manager.api::<CoreMachine>(&identity.namespace).get_opt(&name).await?,
            None => None,
        };
        match deletion::decide(machine, found.as_ref(), banlieue_api::env::now()) {
            Verdict::Wait => Ok(()),
            Verdict::Destroy if !manager.is_uninstalling::<CoreMachine>().await? => {
                let patch = authorize_deletion(Grounds::ClusterApiMachineDeleted).and_then(
                    |authorization| authorization.patch(&MachineView::of(machine), &identity.id),
                );
                match patch {
                    Some(annotations) => self.annotate(annotations).await,
                    None => Ok(()),
                }
            }
            Verdict::Destroy | Verdict::Keep => {
                let message = format!(
                    "VM {} is left on its backend, because its Machine was not seen to be deleted. To get it \
                     back, restore this machine without its old owner references; otherwise delete the VM there",
                    machine.blueprint().backend_name
                );
                manager.events.warning(machine, &Problem::new(Reason::LeftBehind, message)).await;
                let rest = finalizers(machine, M::FINALIZER, false);
                self.patch(json!({"metadata": {"finalizers": rest}})).await
            }
        }
    }

    pub(super) fn lacks_authorization(&self) -> bool {
        belongs_to_machine(&self.machine)
            && !Identity::of(&self.machine)
                .is_some_and(|id| id.is_deletion_authorized(&self.machine))
    }
}

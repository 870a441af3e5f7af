//! Keeps the changing part of a mark through a restore.
//!
//! Reverting to a snapshot brings back its extraConfig, and with it an old mark. Writing the present
//! one is a second task, and the provider may die between the two. A revert leaves the tree of
//! snapshots alone, so meanwhile the state is kept in the description of a snapshot made for that.

use banlieue_provider::{MarkState, failure};
use serde_json::json;

use crate::Result;
use crate::mark::MachineMark;
use crate::observe::check_idle;
use crate::own_vm::OwnVm;
use crate::snapshot::{named, tree};
use crate::soap::Object;
use crate::watch::VCenter;

const STATE_SNAPSHOT: &str = "banlieue-restoring";

/// The VM's mark, with its present state even in the middle of a restore.
pub fn read(vm: &Object) -> Result<Option<MachineMark>> {
    let Some(mut mark) = MachineMark::read(vm)? else { return Ok(None) };
    if let Some(saved) = tree(vm).into_iter().find(|node| node.text_at("name") == STATE_SNAPSHOT) {
        mark.common.state = serde_json::from_str(saved.text_at("description")).map_err(|_| {
            let name = vm.name();
            failure!(
                Invalid,
                "the snapshot {STATE_SNAPSHOT} of the VM {name} was edited; delete it"
            )
        })?;
    }
    Ok(Some(mark))
}

/// Puts the state where a revert does not reach it, until the next [`write`].
pub async fn set_aside(vcenter: &VCenter, vm: &Object, state: &MarkState) -> Result<()> {
    if !named(vm, STATE_SNAPSHOT).is_empty() {
        return Ok(());
    }
    let description = json!(state).to_string();
    match vcenter.soap.create_snapshot(&vm.this, STATE_SNAPSHOT, &description, false).await {
        // A VM that can take no further snapshot, as on a full datastore, can still be restored.
        Err(error) if !error.is_outage() => {
            tracing::warn!(%error, "restoring without a copy of the mark");
            Ok(())
        }
        outcome => outcome,
    }
}

pub async fn write(own: OwnVm<'_>, state: &MarkState) -> Result<()> {
    let (vm, mut mark) = own.read().await?;
    mark.common.state = state.clone();
    let state_snapshots = named(&vm, STATE_SNAPSHOT);
    if !state_snapshots.is_empty() {
        // A revert that is still running would undo the write.
        check_idle(own.vcenter, &vm).await?;
    }
    own.write_mark(&vm, &mark).await?;
    for state_snapshot in &state_snapshots {
        own.vcenter.soap.remove_snapshot(state_snapshot).await?;
    }
    Ok(())
}

//! The clones that are under way. The inventory shows none until it is done.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use banlieue_provider::{BackendError, ErrorKind, TASK_PATIENCE, bail};

use crate::plan::Placement;
use crate::soap::{Ref, TaskState};
use crate::watch::VCenter;
use crate::{MachineScope, Result};

/// By machine id.
pub type Clones = HashMap<String, PendingClone>;

pub struct PendingClone {
    pub host: Ref,
    pub memory_mib: u32,
    pool: Ref,
    since: Instant,
}

/// Counts a clone until it is dropped.
pub struct Reservation {
    vcenter: Arc<VCenter>,
    machine: String,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.vcenter.clones.lock().remove(&self.machine);
    }
}

impl Reservation {
    /// A long clone outlasts its machine's slot, so `maxInFlight` is checked again here.
    pub fn take(
        vcenter: &Arc<VCenter>,
        scope: &MachineScope<'_>,
        plan: &Placement,
    ) -> Result<Self> {
        let mut clones = vcenter.clones.lock();
        let beside = Vec::from_iter(clones.values().filter(|other| other.pool == plan.pool));
        let limit = scope.in_flight_limit();
        if beside.len() >= limit
            && beside.iter().any(|other| other.since.elapsed() >= TASK_PATIENCE)
        {
            bail!(Busy, "waiting for other clones; the Provider's maxInFlight is {limit}");
        }
        let memory_mib = scope.blueprint.settings.memory_mib;
        let (host, pool) = (plan.host.clone(), plan.pool.clone());
        let machine = scope.identity.id.clone();
        clones.insert(
            machine.clone(),
            PendingClone { host, memory_mib, pool, since: Instant::now() },
        );
        Ok(Self { vcenter: vcenter.clone(), machine })
    }

    /// Returns the new VM. A task that takes long is left for its machine to read.
    pub async fn follow(self, task: Ref) -> Result<Ref> {
        if let Ok(outcome) =
            tokio::time::timeout(TASK_PATIENCE, self.vcenter.soap.follow(&task)).await
        {
            return Ok(outcome?.reference());
        }
        let still_running = BackendError::still_running(task.id.clone());
        // A clone that nobody follows would hold up every machine of its template.
        tokio::spawn(async move { drop((self.vcenter.soap.follow(&task).await, self)) });
        Err(still_running)
    }
}

/// The state of the clone that the machine has stored.
pub async fn stored_task(vcenter: &VCenter, scope: &MachineScope<'_>) -> Result<Option<TaskState>> {
    let Some(id) = scope.task else { return Ok(None) };
    Ok(Some(match vcenter.soap.task_state(&Ref::new("Task", id)).await? {
        // That the task lost a host says nothing about the connection now.
        TaskState::Ended(Err(error)) if error.is_outage() => {
            TaskState::Ended(Err(BackendError::new(ErrorKind::Invalid, error.message)))
        }
        state => state,
    }))
}

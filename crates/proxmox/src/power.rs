//! Switches a VM, itself or through HA.

use std::sync::Arc;
use std::time::Duration;

use banlieue_provider::{BackendError, BackendEvent, During, ErrorKind, PowerAction, bail};

use crate::api::{Place, VmStatus, params};
use crate::backend::Handle;
use crate::cluster::Cluster;
use crate::own_vm::OwnVm;
use crate::{MachineScope, Result};

/// A waiting shutdown holds the VM's lock, so the guest can be asked again only after this.
const SHUTDOWN_TASK: Duration = Duration::from_secs(30);
/// HA acts through two loops of 10 s each.
const HA_POLLS: u32 = 90;
const HA_POLL: Duration = Duration::from_millis(500);

pub async fn switch(
    cluster: &Arc<Cluster>,
    scope: &MachineScope<'_>,
    vm: &Handle,
    action: PowerAction,
) -> Result<()> {
    let api = &cluster.api;
    let Handle { place, status, .. } = vm;
    let _slot = cluster.acquire_slot(&place.node, scope.in_flight_limit()).await;
    OwnVm { cluster, scope, place }.read().await?;
    let (step, result) = match action {
        PowerAction::Run if status.is_stopped() => ("start", start(cluster, place, status).await),
        PowerAction::Run => ("resume", api.switch(place, "resume", Vec::new()).await),
        PowerAction::Suspend => ("suspend", api.switch(place, "suspend", Vec::new()).await),
        PowerAction::Shutdown | PowerAction::RepeatShutdown => {
            ("shut down", shut_down(cluster, scope, vm).await)
        }
        PowerAction::ForceOff => return force_off(cluster, place, status).await,
    };
    result.during(format!("{step} {place}"))
}

async fn start(cluster: &Cluster, place: &Place, status: &VmStatus) -> Result<()> {
    if status.ha.state == "error" {
        let remedy = format!(
            "HA has given it up; fix the cause, and run ha-manager set vm:{} --state disabled",
            place.vmid
        );
        return Err(BackendError::new(ErrorKind::Busy, remedy));
    }
    cluster.api.switch(place, "start", Vec::new()).await?;
    if status.ha.managed { await_ha(cluster, place, false).await } else { Ok(()) }
}

pub async fn force_off(cluster: &Cluster, place: &Place, status: &VmStatus) -> Result<()> {
    let stop = async {
        if !status.ha.managed {
            return cluster.api.switch(place, "stop", params([("overrule-shutdown", 1)])).await;
        }
        cluster.api.switch(place, "stop", Vec::new()).await?;
        await_ha(cluster, place, true).await
    };
    stop.await.during(format!("stop {place}"))
}

/// HA's task ends as soon as the request is queued.
async fn await_ha(cluster: &Cluster, place: &Place, stopped: bool) -> Result<()> {
    for _ in 0..HA_POLLS {
        if cluster.api.status(place).await?.is_stopped() == stopped {
            return Ok(());
        }
        tokio::time::sleep(HA_POLL).await;
    }
    bail!(Busy, "HA has yet to act; see ha-manager status")
}

async fn shut_down(cluster: &Arc<Cluster>, scope: &MachineScope<'_>, vm: &Handle) -> Result<()> {
    let place = &vm.place;
    if vm.status.ha.state == "request_stop" || !cluster.shutting_down.lock().insert(place.vmid) {
        return Ok(());
    }
    let waiting = ShuttingDown(cluster.clone(), place.vmid);
    // HA cuts the power itself when the time is up.
    let timeout =
        if vm.status.ha.managed { scope.provider.shutdown_timeout() } else { SHUTDOWN_TASK };
    let upid = cluster.api.begin_shutdown(place, timeout.as_secs().max(1)).await?;
    let identity = scope.identity.clone();
    tokio::spawn(async move {
        if waiting.0.api.follow(&upid).await.is_ok() {
            (waiting.0.notify)(BackendEvent::Vm(&identity));
        }
    });
    Ok(())
}

struct ShuttingDown(Arc<Cluster>, u32);

impl Drop for ShuttingDown {
    fn drop(&mut self) {
        self.0.shutting_down.lock().remove(&self.1);
    }
}

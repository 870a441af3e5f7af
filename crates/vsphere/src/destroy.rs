//! Removes a VM with its own disks, and no others.

use banlieue_provider::{BackendError, During, bail};

use crate::configure::guarded;
use crate::device_changes::removal;
use crate::devices::Devices;
use crate::location::check_accessible;
use crate::mark::MachineMark;
use crate::observe::check_idle;
use crate::own_vm::OwnVm;
use crate::sharing::other_user;
use crate::soap::Object;
use crate::watch::VCenter;
use crate::{Result, ha, question, snapshot};

/// Stop, snapshots, other people's disks and the VM, with room for a disk that comes meanwhile.
const STEPS: usize = 6;

/// Destroying deletes every disk that the VM or one of its snapshots has, so it comes only straight
/// after a read that shows none but ours.
pub async fn machine(own: OwnVm<'_>) -> Result<()> {
    let OwnVm { vcenter, scope, this } = own;
    let soap = &vcenter.soap;
    for _ in 0..STEPS {
        let (vm, mark) = own.read().await?;
        if question::answer(own, &vm).await? {
            continue;
        }
        check(vcenter, &vm, &mark).await?;
        let disks = Devices::of(&vm).disks();
        let foreign: Vec<_> = disks.iter().filter(|disk| !mark.owns(disk)).collect();
        let (step, result) = if vm.text("runtime.powerState") != "poweredOff" {
            ("stop", soap.power_off(this).await)
        } else if !snapshot::tree(&vm).is_empty() {
            ("remove the snapshots of", soap.remove_snapshots(this).await)
        } else if !foreign.is_empty() {
            let files: Vec<_> =
                foreign.iter().map(|disk| disk.device.text_at("backing.fileName")).collect();
            tracing::info!(
                ?files,
                "detaching disks that are shared, or that banlieue did not create"
            );
            let spec = guarded(&vm).and(foreign.iter().map(|disk| removal(disk.device)));
            ("detach other people's disks from", own.reconfigure(spec).await)
        } else {
            if scope.manages_failover() {
                ha::remove(own, &vm).await?;
            }
            return soap.destroy(this).await.during(format!("destroy {}", vm.name()));
        };
        result.during(format!("{step} {}", vm.name()))?;
    }
    bail!(Busy, "the VM keeps being changed while it is destroyed")
}

pub async fn check(vcenter: &VCenter, vm: &Object, mark: &MachineMark) -> Result<()> {
    if vm.is("config.template") {
        let cause = format!("someone has made a template of {}", vm.name());
        return Err(BackendError::deletion_blocked(cause, "destroy it by hand"));
    }
    check_disks(vcenter, vm, mark).await?;
    // The task that waits for our answer ends as soon as the deletion gives it.
    if question::about_our_cd(vm).is_some() {
        return Ok(());
    }
    check_idle(vcenter, vm).await
}

async fn check_disks(vcenter: &VCenter, vm: &Object, mark: &MachineMark) -> Result<()> {
    let disks = Devices::of(vm).disks();
    let own =
        Vec::from_iter(disks.iter().filter(|it| it.is_private() && mark.entry_for(it).is_some()));
    // Destroying would leave a disk that it cannot reach, and say nothing.
    for datastore in own.iter().filter_map(|disk| disk.device.at("backing.datastore")) {
        vcenter.inventory().get(&datastore.reference()).map_or(Ok(()), check_accessible)?;
    }
    if let Some((user, file)) = other_user(vcenter, &vm.this, &own).await? {
        let cause = format!("the VM {user} also uses {file}");
        return Err(BackendError::deletion_blocked(cause, "detach it there"));
    }
    Ok(())
}

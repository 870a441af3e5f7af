//! Internal snapshots, which live in the qcow2 files and which every libvirt can go back to.

use async_trait::async_trait;
use banlieue_api::common::Firmware;
use banlieue_api::snapshot::Consistency;
use banlieue_provider::{
    During, ErrorKind, ObservedSnapshot, SnapshotObstacle, Snapshots, Vm, bail, unless,
};

use crate::backend::Libvirt;
use crate::domain::{Definition, Drive};
use crate::observe::state;
use crate::own_vm::OwnVm;
use crate::pool::StoragePool;
use crate::reserve::Claim;
use crate::snapshot_files::SnapshotFiles;
use crate::xml::element;
use crate::{MachineScope, Result};

fn is_ours(drive: &Drive) -> bool {
    drive.is_private_disk() && (drive.disk.is_some() || drive.volume_tag().is_some())
}

/// An internal snapshot stays in the file that it was taken in, so going back to it would fail
/// half-way, with the power already cut, once a disk has another file.
async fn changed_file(own: &OwnVm<'_>) -> Result<Option<String>> {
    for snapshot in SnapshotFiles::of(&own.session.rpc, &own.domain).await? {
        let has_changed = |now: &&Drive| {
            snapshot.disks.iter().any(|then| then.device == now.device && then.path != now.path)
        };
        if let Some(drive) = own.drives().find(has_changed) {
            return Ok(Some(format!(
                "the disk {} has had another file since the snapshot {}, as after an external snapshot or a block copy; merge the files, or delete that snapshot",
                drive.device, snapshot.name
            )));
        }
    }
    Ok(None)
}

impl Libvirt {
    /// A snapshot makes every later write to its disks take new space, and QEMU writes a running
    /// guest's memory into the first disk.
    async fn claim_room(&self, own: &OwnVm<'_>) -> Result<Vec<Claim<'_>>> {
        let rpc = &own.session.rpc;
        let _storage = self.storage.lock().await;
        let mut memory = if own.domain.is_active() { own.present.memory_mib << 20 } else { 0 };
        let mut claims = Vec::new();
        for drive in own.present.drives.iter().filter(|drive| is_ours(drive)) {
            let bytes = std::mem::take(&mut memory);
            // libvirt cannot tell the free space of a directory that is no pool.
            if let Some(pool) = StoragePool::holding(rpc, &drive.path).await? {
                let pool = StoragePool::refreshed(rpc, &pool.pool.name).await?;
                claims.push(self.reserve.claim(own.scope.provider, &pool, bytes)?);
            }
        }
        Ok(claims)
    }
}

#[async_trait]
impl Snapshots<Self> for Libvirt {
    async fn list_snapshots(&self, vm: &Vm<Self>) -> Result<Vec<ObservedSnapshot>> {
        let session = self.session().await?;
        let domain = &vm.handle.domain;
        // A snapshot is listed from its start, so only a list with no job after it is to be believed.
        let names = session.rpc.snapshot_names(domain).await?;
        if !names.is_empty() && domain.is_active() && session.rpc.job(domain).await?.is_some() {
            bail!(Busy, "waiting for the domain's job");
        }
        Ok(names.into_iter().map(ObservedSnapshot::whole).collect())
    }

    async fn snapshot_obstacle(
        &self,
        scope: &MachineScope<'_>,
        vm: &Vm<Self>,
    ) -> Result<Option<SnapshotObstacle>> {
        let own = self.own(scope, vm).await?;
        for drive in own.drives().filter(|drive| !drive.is_read_only) {
            let cause = if !is_ours(drive) {
                "is not this machine's alone, and libvirt leaves no disk out".into()
            } else if drive.format != "qcow2" {
                format!("is {}, and only qcow2 holds snapshots", drive.format)
            } else {
                continue;
            };
            let message = format!("the disk {} {cause}", drive.device);
            return Ok(Some(SnapshotObstacle::Lasting(message)));
        }
        if let Some(cause) = changed_file(&own).await? {
            return Ok(Some(SnapshotObstacle::Lasting(cause)));
        }
        match self.claim_room(&own).await.map(drop) {
            Err(error) if error.kind == ErrorKind::OutOfCapacity => {
                return Ok(Some(SnapshotObstacle::NoRoom(error.message)));
            }
            checked => checked?,
        }
        let cause = "libvirt takes no snapshot of a running EFI guest";
        Ok((own.stored.firmware != Firmware::Bios)
            .then(|| SnapshotObstacle::UntilOff(cause.into())))
    }

    async fn take_snapshot(
        &self,
        scope: &MachineScope<'_>,
        vm: &Vm<Self>,
        name: &str,
        description: &str,
    ) -> Result<Consistency> {
        let own = self.own(scope, vm).await?;
        let rpc = &own.session.rpc;
        let domain = &own.domain;
        // Another VM's snapshot may have taken the room since the check. Any other kind of error
        // would fail this snapshot for good.
        let room = self.claim_room(&own).await;
        let _room =
            room.map_err(|error| error.reclassified(ErrorKind::OutOfCapacity, ErrorKind::Busy))?;
        let consistency = match vm.confirm_consistency(!domain.is_active())? {
            Consistency::Frozen => match rpc.freeze(domain).await {
                Ok(()) => Consistency::Frozen,
                Err(error) if error.is_outage() => return Err(error),
                Err(_) => Consistency::Crash,
            },
            other => other,
        };
        let xml = element("domainsnapshot")
            .child(element("name").text(name))
            .child(element("description").text(description));
        rpc.create_snapshot(domain, &xml.to_string()).await.map(|()| consistency)
    }

    async fn thaw(&self, vm: &Vm<Self>) -> Result<()> {
        let session = self.session().await?;
        let domain = &vm.handle.domain;
        let rpc = &session.rpc;
        let code = session.rpc.domain_state(domain).await?.0;
        // An agent that is connected and silent may be in a guest that is frozen.
        if code != state::RUNNING
            || !Definition::parse(&rpc.live_domain_xml(domain).await?)?.agent_connected
        {
            return Ok(());
        }
        // An agent that is not allowed to thaw has not frozen either.
        unless(ErrorKind::Invalid, rpc.thaw(domain).await).map(drop).during("thaw the guest")
    }

    /// libvirt would also bring back the memory, which is that of a frozen guest and fails to load
    /// after a CPU was added, and the old definition. So it is told that the snapshot is one of the
    /// present definition, and of a domain that was off.
    async fn revert(&self, scope: &MachineScope<'_>, vm: &Vm<Self>, name: &str) -> Result<()> {
        let own = self.own(scope, vm).await?;
        let rpc = &own.session.rpc;
        let domain = &own.domain;
        if domain.is_active() {
            rpc.force_off(domain).await?;
        } else if rpc.has_managed_save(domain).await? {
            rpc.remove_managed_save(domain).await?;
        }
        if rpc.snapshot_names(domain).await?.iter().any(|listed| listed == name) {
            rpc.forget_snapshot(domain, name).await?;
        }
        let disks = own.stored.drives.iter().map(|drive| {
            element("disk")
                .with("name", &drive.device)
                .with("snapshot", if is_ours(drive) { "internal" } else { "no" })
        });
        let xml = element("domainsnapshot")
            .child(element("name").text(name))
            .child(element("state").text("shutoff"))
            .child(element("creationTime").text(banlieue_api::condition::now().0.as_second()))
            .child(element("memory").with("snapshot", "no"))
            .child(element("disks").children(disks))
            .markup(&own.stored_xml);
        rpc.describe_snapshot(domain, &xml.to_string()).await?;
        let reverted = rpc.revert_to_snapshot(domain, name).await;
        own.session.inventory.invalidate(domain.uuid);
        reverted
    }

    async fn remove_snapshot(
        &self,
        scope: &MachineScope<'_>,
        vm: &Vm<Self>,
        name: &str,
    ) -> Result<()> {
        let OwnVm { session, domain, .. } = &self.own(scope, vm).await?;
        let rpc = &session.rpc;
        // We take no external snapshots, so this is someone else's, and the VM is being deleted.
        // libvirt 8 cannot delete one. It goes with the domain, and a volume keeps its overlay.
        if SnapshotFiles::named(rpc, domain, name.into()).await?.is_external {
            return Ok(());
        }
        rpc.delete_snapshot(domain, name).await
    }
}

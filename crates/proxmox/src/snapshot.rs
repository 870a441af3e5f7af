//! Snapshots without memory. Proxmox's own task freezes the guest, and thaws it however it ends.

use async_trait::async_trait;
use banlieue_api::snapshot::Consistency;
use banlieue_provider::{ErrorKind, ObservedSnapshot, SnapshotObstacle, Snapshots, Vm};

use crate::api::{Place, params};
use crate::backend::Proxmox;
use crate::cluster::Cluster;
use crate::config::{Config, Drive};
use crate::observe::read_own;
use crate::storage::Storages;
use crate::{Result, Subject, fail, power};

const TASKS: [&str; 3] = ["qmsnapshot", "qmrollback", "qmdelsnapshot"];

/// A task that fails half-way leaves its lock, which only root can lift.
async fn check_unlocked(cluster: &Cluster, subject: &Subject<'_>, place: &Place) -> Result<()> {
    cluster.check_idle(place, &TASKS).await?;
    match read_own(cluster, subject, place).await?.0.text("lock") {
        lock @ ("rollback" | "snapshot-delete") => fail(
            ErrorKind::Invalid,
            format!("a failed task has left the lock {lock}; run qm unlock {}", place.vmid),
        ),
        _ => Ok(()),
    }
}

#[async_trait]
impl Snapshots<Self> for Proxmox {
    async fn snapshots(&self, vm: &Vm<Self>) -> Result<Vec<ObservedSnapshot>> {
        let (cluster, place) = (&self.cluster, &vm.handle.place);
        cluster.check_idle(place, &TASKS).await?;
        let (rows, storages) =
            (cluster.api.snapshots(place).await?, Storages::on(cluster, &place.node));
        // LVM's snapshots are a chain of volumes.
        let is_linear = |drive: &Drive| {
            drive
                .storage()
                .and_then(|name| storages.named(name))
                .is_some_and(|storage| ["zfs", "zfspool", "lvm"].contains(&&*storage.facts.kind))
        };
        let has_order =
            rows.len() > 1 && cluster.config(place).await?.drives().iter().any(is_linear);
        let describe = |row: &Config| {
            let later =
                rows.iter().find(|other| has_order && other.text("parent") == row.text("name"));
            ObservedSnapshot {
                name: row.text("name").into(),
                is_whole: row.get("snapstate").is_none(),
                obstacle: later.map(|later| {
                    format!(
                        "is followed by {}, and its storage goes back only to the latest",
                        later.text("name")
                    )
                }),
            }
        };
        Ok(rows.iter().map(describe).collect())
    }

    async fn snapshot_obstacle(
        &self,
        subject: &Subject<'_>,
        vm: &Vm<Self>,
    ) -> Result<Option<SnapshotObstacle>> {
        let (cluster, place) = (&self.cluster, &vm.handle.place);
        let (config, mark) = read_own(cluster, subject, place).await?;
        let drives = config.drives();
        let foreign = drives.iter().find(|drive| {
            drive.is_disk() && drive.volume_tag().is_none() && mark.entry_for(drive).is_none()
        });
        let cause = match foreign {
            Some(drive) => format!("the disk {} is not this machine's, and Proxmox leaves no disk out", drive.slot),
            None if cluster.api.can_snapshot(place).await? => return Ok(None),
            None => "the VM has a disk that takes no snapshots, as raw files, thick LVM and iSCSI do not; move it to other storage".into(),
        };
        Ok(Some(SnapshotObstacle::Lasting(cause)))
    }

    async fn take_snapshot(
        &self,
        subject: &Subject<'_>,
        vm: &Vm<Self>,
        name: &str,
        description: &str,
    ) -> Result<Consistency> {
        let (cluster, place) = (&self.cluster, &vm.handle.place);
        let agent = read_own(cluster, subject, place).await?.0.properties("agent");
        let consistency = vm.confirm_consistency(cluster.api.status(place).await?.is_stopped())?;
        cluster
            .api
            .act(place, "snapshot", params([("snapname", name), ("description", description)]))
            .await?;
        Ok(match consistency {
            Consistency::Frozen if agent.get("freeze-fs") == Some("0") => Consistency::Crash,
            other => other,
        })
    }

    async fn revert(&self, subject: &Subject<'_>, vm: &Vm<Self>, name: &str) -> Result<()> {
        let (cluster, place) = (&self.cluster, &vm.handle.place);
        check_unlocked(cluster, subject, place).await?;
        // HA would start the VM again as soon as the rollback has stopped it.
        let status = cluster.api.status(place).await?;
        if !status.is_stopped() || status.ha.state == "started" {
            power::cut(cluster, place, &status).await?;
        }
        cluster.api.roll_back(place, name).await
    }

    async fn remove_snapshot(
        &self,
        subject: &Subject<'_>,
        vm: &Vm<Self>,
        name: &str,
    ) -> Result<()> {
        let (cluster, place) = (&self.cluster, &vm.handle.place);
        check_unlocked(cluster, subject, place).await?;
        let rows = cluster.api.snapshots(place).await?;
        match rows.iter().find(|row| row.text("name") == name) {
            Some(row) => {
                cluster.api.delete_snapshot(place, name, row.get("snapstate").is_some()).await
            }
            None => Ok(()),
        }
    }
}

//! Proxmox frees a disk with the VM whose VMID is in its name. So a detached volume belongs to a
//! protected VM of its own, which is never started, and goes when the volume is attached again.

use std::time::Duration;

use async_trait::async_trait;
use banlieue_api::provider::Provider;
use banlieue_provider::{
    BackendError, During, ErrorKind, MarkedVolume, RecordedVolume, Vm, Volume, VolumeMark, Volumes,
    bail, failure, unless_gone,
};

use crate::api::{Place, params};
use crate::backend::Proxmox;
use crate::backup::restore;
use crate::cluster::Cluster;
use crate::config::{Config, Drive};
use crate::discover::failure_domain_name;
use crate::intent::Intent;
use crate::mark::ParkingMark;
use crate::notes::{self, Line};
use crate::sharing::is_same_volume;
use crate::volume_marks::{self, StoredMark};
use crate::{MachineScope, Result, create, destroy};

pub const SLOT: &str = "unused0";

pub struct Parking {
    pub place: Place,
    pub config: Config,
    pub mark: ParkingMark,
}

impl Parking {
    /// `None` if the VM is not, or no longer, this volume's parking VM.
    async fn read(cluster: &Cluster, place: Place, tag: &str) -> Result<Option<Self>> {
        let Some(config) = unless_gone(cluster.config(&place).await)? else { return Ok(None) };
        notes::check_undamaged(&place, &config)?;
        let mark = ParkingMark::on(place.vmid, &config).filter(|mark| mark.volume == tag);
        Ok(mark.map(|mark| Self { place, config, mark }))
    }

    pub async fn expect(cluster: &Cluster, place: Place, tag: &str) -> Result<Self> {
        let taken = format!("another guest has taken VMID {}", place.vmid);
        Self::read(cluster, place, tag)
            .await?
            .ok_or_else(|| BackendError::new(ErrorKind::Busy, taken))
    }

    pub async fn write_mark(&self, cluster: &Cluster, mark: Option<StoredMark>) -> Result<()> {
        let changes = ParkingMark { mark, ..self.mark.clone() }.replacing_line_in(&self.config);
        cluster.api.annotate(&self.place, &self.config, changes).await
    }
}

pub fn name(tag: &str) -> String {
    format!("banlieue-{tag}")
}

/// A crash can leave an empty one beside the one that has the disk.
async fn all(cluster: &Cluster, tag: &str) -> Result<Vec<Parking>> {
    cluster.list().await?;
    let places = cluster.places(|guest| {
        guest.summary.parks.as_deref() == Some(tag)
            || (guest.summary.has_damaged_mark_of(tag) && guest.name() == name(tag))
    });
    let mut found = Vec::new();
    for place in places {
        // A node that is away must not keep the VM that asks from being looked after.
        cluster
            .check_online(&place.node)
            .map_err(|error| failure!(Busy, "the volume is parked in {place}: {error}"))?;
        found.extend(Parking::read(cluster, place, tag).await?);
    }
    Ok(found)
}

/// That no guest was seen to have a volume proves nothing while some could not be read.
fn check_all_seen(cluster: &Cluster, tag: &str) -> Result<()> {
    cluster.inventory.lock().check_marks_of(tag)?;
    let lacking = cluster.privileges.lock().as_ref().map(|privileges| privileges.lacking_to_see());
    if lacking.is_none_or(|lacking| !lacking.is_empty()) {
        bail!(Busy, "waiting until the Provider can see every VM");
    }
    if let Some(unread) = cluster.first_place(|guest| guest.read_at.is_none()) {
        bail!(Busy, "{unread} cannot be read, and may have the volume");
    }
    Ok(())
}

/// Fails unless finding no disk proves that the volume has none.
async fn check_absence(cluster: &Cluster, volume: RecordedVolume<'_>) -> Result<()> {
    let RecordedVolume { provider, tag, record } = volume;
    let members = cluster.api.members().await?;
    let is_home = match record.intent.as_deref().and_then(Intent::parse) {
        Some(intent) => intent.is_of(cluster, &members).await?,
        // A record of format 1 names only the node.
        None => members
            .iter()
            .any(|member| failure_domain_name(provider, &member.name) == record.failure_domain),
    };
    if !is_home {
        bail!(
            Unreachable,
            "the volume was last in {}, but the endpoint now leads to another cluster; point it back, or if the first is gone for good, remove the VMVolume's finalizer",
            record.failure_domain
        );
    }
    check_all_seen(cluster, tag)
}

/// The parking VM that has the disk, on `node`. Only an unshared disk would be copied for that.
pub async fn bring(cluster: &Cluster, tag: &str, node: &str) -> Result<Option<Parking>> {
    let Some(parked) = with_disk(cluster, tag).await? else {
        let parkings = all(cluster, tag).await?;
        let Some(changed) = parkings.iter().find(|parking| !parking.config.drives().is_empty())
        else {
            return check_all_seen(cluster, tag).map(|()| None);
        };
        bail!(
            Busy,
            "someone has changed the drives of {}; make the volume's disk its {SLOT} again",
            changed.place
        );
    };
    if parked.place.node == node {
        return Ok(Some(parked));
    }
    cluster
        .api
        .act(&parked.place, "migrate", params([("target", node)]))
        .await
        .during(format!("migrate the parked volume to node {node}"))?;
    Parking::expect(cluster, Place { node: node.into(), ..parked.place }, tag).await.map(Some)
}

pub async fn with_disk(cluster: &Cluster, tag: &str) -> Result<Option<Parking>> {
    Ok(all(cluster, tag)
        .await?
        .into_iter()
        .find(|parking| !parking.mark.filling && parking.config.get(SLOT).is_some()))
}

/// An empty parking VM on `node` that has the volume's mark already.
pub async fn empty_parking(
    cluster: &Cluster,
    scope: &MachineScope<'_>,
    tag: &str,
    mark: Option<StoredMark>,
    node: &str,
) -> Result<Parking> {
    let (taken, empty): (Vec<_>, Vec<_>) = all(cluster, tag)
        .await?
        .into_iter()
        .partition(|parking| !parking.config.drives().is_empty());
    if let Some(taken) = taken.first() {
        bail!(Busy, "{} has a disk of this volume too; remove the one that is a copy", taken.place);
    }
    if let Some(here) = empty.into_iter().find(|parking| parking.place.node == node) {
        if here.mark.mark != mark {
            here.write_mark(cluster, mark).await?;
        }
        return Parking::expect(cluster, here.place, tag).await;
    }
    let place = Place {
        node: node.into(),
        vmid: cluster.pick_vmid(scope.provider.spec.proxmox.vmids()).await?,
    };
    let description =
        ParkingMark { volume: tag.into(), vmid: place.vmid, mark, filling: false }.description();
    let settings = params([
        ("name", &*name(tag)),
        ("description", &description),
        ("memory", "16"),
        ("protection", "1"),
    ]);
    let created = cluster.api.create_vm(&place, [settings, create::pool(scope)].concat()).await;
    cluster.unreserve(place.vmid);
    created.during("create a VM to park the volume in")?;
    Parking::expect(cluster, place, tag).await
}

/// Each side is a VM, its slot, and its config as it must still be.
pub async fn hand_over(
    cluster: &Cluster,
    from: (&Place, &str, &Config),
    to: (&Place, &str, &Config),
) -> Result<()> {
    let request = params([
        ("disk", from.1),
        ("digest", from.2.text("digest")),
        ("target-vmid", &to.0.vmid.to_string()),
        ("target-disk", to.1),
        ("target-digest", to.2.text("digest")),
    ]);
    cluster
        .api
        .act(from.0, "move_disk", request)
        .await
        .during(format!("hand the volume to {}", to.0))
}

pub async fn remove_empty(cluster: &Cluster, tag: &str) -> Result<()> {
    for parking in
        all(cluster, tag).await?.iter().filter(|parking| parking.config.drives().is_empty())
    {
        remove(cluster, parking).await?;
    }
    Ok(())
}

/// Removes what an interrupted try at filling the volume has left.
pub async fn remove_unfilled(cluster: &Cluster, tag: &str) -> Result<()> {
    cluster.list().await?;
    let nodes = Vec::from_iter(cluster.inventory.lock().nodes.iter().map(|row| row.node.clone()));
    for node in nodes.iter().filter(|node| cluster.check_online(node).is_ok()) {
        // Its VM gets its mark only at the end, so any such task that nobody follows may be it.
        let tasks = cluster.api.untracked_tasks(node).await?;
        if let Some(task) = tasks
            .iter()
            .find(|it| it.is_ours && ["qmclone", restore::TASK].contains(&&*it.upid.kind))
        {
            bail!(Busy, "waiting for a {} task on node {node}", task.upid.kind);
        }
        if let Some(place) = restore::remove_stubs(cluster, node).await? {
            bail!(
                Busy,
                "a failed restore has left {place} locked; run qm unlock {} there",
                place.vmid
            );
        }
    }
    // The listing shows only seconds later that a stub has become a VM.
    cluster.refresh(|guest| guest.name().is_empty().then_some(Duration::ZERO)).await?;
    for parking in all(cluster, tag).await?.iter().filter(|parking| parking.mark.filling) {
        remove(cluster, parking).await?;
    }
    Ok(())
}

async fn remove(cluster: &Cluster, Parking { place, config, mark }: &Parking) -> Result<()> {
    let mut drives = config.drives();
    if mark.filling {
        drives.retain(|drive| drive.owner() == Some(place.vmid));
    } else if let Some(other) = drives.iter().find(|drive| drive.slot != SLOT) {
        bail!(Busy, "someone has given {place} the drive {}; take it away", other.slot);
    }
    destroy::check_storages(cluster, place, &drives).await?;
    cluster.api.annotate(place, config, params([("protection", 0)])).await?;
    if !drives.is_empty() {
        destroy::free_disks(cluster, place, &cluster.config(place).await?, &drives).await?;
    }
    cluster.api.destroy(place).await
}

#[async_trait]
impl Volumes<Self> for Proxmox {
    /// Proxmox names the disk, and it is found by its tag.
    async fn choose_volume(
        &self,
        _: &MachineScope<'_>,
        _: &Vm<Self>,
        _: &Volume,
    ) -> Result<String> {
        Ok(String::new())
    }

    async fn check_destroy(&self, scope: &MachineScope<'_>, vm: &Vm<Self>) -> Result<()> {
        destroy::check_without_volumes(self.own(scope, vm)).await
    }

    async fn marked_volumes(&self, provider: &Provider) -> Result<Vec<MarkedVolume>> {
        volume_marks::list(&self.cluster, provider).await
    }

    async fn mark_volume(&self, volume: RecordedVolume<'_>, mark: &VolumeMark) -> Result<()> {
        volume_marks::write(&self.cluster, volume.record, mark).await
    }

    async fn volume_user(&self, volume: RecordedVolume<'_>) -> Result<Option<String>> {
        let tag = volume.tag;
        let cluster = &self.cluster;
        cluster.api.members().await?;
        cluster.refresh(|_| Some(Duration::ZERO)).await?;
        let filled = all(cluster, tag).await?.into_iter().filter(|parking| !parking.mark.filling);
        let parked = Vec::from_iter(filled.flat_map(|parking| parking.config.drives()));
        if parked.is_empty() {
            check_absence(cluster, volume).await?;
        }
        let inventory = cluster.inventory.lock();
        let mut others =
            inventory.guests.values().filter(|guest| guest.summary.parks.as_deref() != Some(tag));
        // Beside a parked disk, one with the same serial number is a clone's.
        let user = others.find(|guest| match &parked[..] {
            [] => guest.summary.holds.iter().any(|held| held == tag),
            drives => drives.iter().map(Drive::volume).any(|parked| {
                guest.summary.volumes.iter().any(|other| is_same_volume(parked, other))
            }),
        });
        Ok(user.map(|guest| format!("{} ({})", guest.name(), guest.place().vmid)))
    }

    async fn remove_staging(&self, volume: RecordedVolume<'_>) -> Result<()> {
        remove_unfilled(&self.cluster, volume.tag).await
    }

    async fn remove_volume(&self, volume: RecordedVolume<'_>) -> Result<()> {
        if volume.record.size_gib.is_none() {
            remove_unfilled(&self.cluster, volume.tag).await?;
        }
        let found = all(&self.cluster, volume.tag).await?;
        for parking in &found {
            remove(&self.cluster, parking).await?;
        }
        if found.is_empty() { check_absence(&self.cluster, volume).await } else { Ok(()) }
    }
}

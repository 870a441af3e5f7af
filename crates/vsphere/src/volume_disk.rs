//! A volume's disk, apart from any VM: finding it, protecting it and deleting it.

use banlieue_api::identity::volume_tag_in;
use banlieue_api::provider::Provider;
use banlieue_provider::{ErrorKind, RecordedVolume, VolumeMark, bail, failure};

use crate::devices::{Devices, datastore_in, relative};
use crate::disks::staging;
use crate::location::Location;
use crate::mark::{Intent, listed_volumes};
use crate::volume::{serial_from, tag_among};
use crate::watch::VCenter;
use crate::{Result, sharing, volume_marks};

pub struct VolumeDisk {
    pub location: Location,
    pub path: String,
    pub exists: bool,
}

impl VolumeDisk {
    /// The disk at its recorded path, or else where its mark says. The record can be out of date after
    /// a datastore was renamed, or when it comes from a backup.
    pub async fn find(
        vcenter: &VCenter,
        provider: &Provider,
        domain: &str,
        path: &str,
        tag: &str,
    ) -> Result<Self> {
        vcenter.synced().await?;
        let recorded = Location::of(&vcenter.inventory(), provider, domain, path)?;
        if let Some(location) = recorded.clone()
            && location.has(vcenter, path).await?
        {
            return Ok(Self { location, path: path.into(), exists: true });
        }
        match (volume_marks::find_disk(vcenter, tag).await?, recorded) {
            (Some((location, path)), _) => Ok(Self { location, path, exists: true }),
            (None, Some(location)) => Ok(Self { location, path: path.into(), exists: false }),
            (None, None) => Err(failure!(
                MissingReference,
                "no host of {domain} has the volume's datastore {}; mount it again",
                datastore_in(path)
            )),
        }
    }

    pub async fn of(vcenter: &VCenter, volume: RecordedVolume<'_>) -> Result<Self> {
        let RecordedVolume { provider, tag, record } = volume;
        Self::find(vcenter, provider, &record.failure_domain, &record.backend_ref, tag).await
    }

    /// A VM that has the file, or that had the volume when a Storage vMotion renamed the file.
    pub async fn user(&self, vcenter: &VCenter, tag: &str) -> Result<Option<String>> {
        let datastore = &self.location.datastore;
        let path = relative(&self.path);
        let user = sharing::search(vcenter, |inventory, vm| {
            sharing::file_in(inventory, vm, datastore, |file| file == path).or_else(|| {
                let listed = listed_volumes(vm);
                let disks = Devices::of(vm).disks();
                let disk = disks.iter().find(|disk| tag_among(&listed, disk) == Some(tag));
                disk.map(|disk| disk.base_file().into())
            })
        });
        Ok(user.await?.map(|(user, _)| user))
    }

    /// A file that has lost the tag from its name may have given way to someone else's.
    pub async fn check_serial(&self, vcenter: &VCenter, serial: Option<&str>) -> Result<()> {
        let Self { location, path, .. } = self;
        if volume_tag_in(path).is_some() {
            return Ok(());
        }
        match vcenter.soap.disk_uuid(&location.datacenter, path).await?.as_deref().map(serial_from)
        {
            Some(found) if serial != Some(&found) => Err(failure!(
                NameTaken,
                "{path} is no longer the volume's disk but {found}, so it is left alone; put that back, or delete the VMVolume with deletionPolicy Retain"
            )),
            _ => Ok(()),
        }
    }

    /// Makes the disk outlive a VM that someone destroys by hand, as a Kubernetes volume does.
    pub async fn protect(&self, vcenter: &VCenter) -> Result<()> {
        let soap = &vcenter.soap;
        let Self { location, path, .. } = self;
        let protected = async {
            let id = soap.register_disk(&location.datacenter_path, path).await?;
            soap.keep_disk(&location.datastore, &id).await
        };
        match protected.await {
            // A disk that vCenter will not register is still a working volume.
            Err(error) if error.kind != ErrorKind::Unreachable => {
                tracing::warn!(%error, path, "destroying its VM by hand would delete this volume");
                Ok(())
            }
            outcome => outcome,
        }
    }
}

/// The disk of a volume that is going away, once nothing is left of a try at filling it.
pub async fn without_staging(vcenter: &VCenter, volume: RecordedVolume<'_>) -> Result<VolumeDisk> {
    let disk = VolumeDisk::of(vcenter, volume).await?;
    if volume.record.size_gib.is_some()
        || !staging::remove(vcenter, &disk.location.datacenter, volume.tag).await?
    {
        return Ok(disk);
    }
    VolumeDisk::of(vcenter, volume).await
}

pub async fn mark(vcenter: &VCenter, volume: RecordedVolume<'_>, mark: &VolumeMark) -> Result<()> {
    let disk = VolumeDisk::of(vcenter, volume).await?;
    // A disk that is gone has no mark, and this may not even be its datastore.
    if !disk.exists {
        return Ok(());
    }
    volume_marks::confirm(vcenter, &disk.location, &mark.tag).await?;
    disk.check_serial(vcenter, volume.record.serial.as_deref()).await?;
    disk.protect(vcenter).await?;
    volume_marks::write(vcenter, &disk.location, &disk.path, mark).await
}

pub async fn remove(vcenter: &VCenter, volume: RecordedVolume<'_>) -> Result<()> {
    let soap = &vcenter.soap;
    let disk = without_staging(vcenter, volume).await?;
    let VolumeDisk { location, path, exists } = &disk;
    volume_marks::confirm(vcenter, location, volume.tag).await?;

    if !exists {
        return check_gone(vcenter, &disk, volume).await;
    }
    disk.check_serial(vcenter, volume.record.serial.as_deref()).await?;
    // Registering is the one way from a path to the id of a First Class Disk.
    match soap.register_disk(&location.datacenter_path, path).await {
        Ok(id) => match soap.delete_registered_disk(&location.datastore, &id).await {
            // The datastore's catalog can lose a disk whose file is still there.
            Err(error) if error.kind == ErrorKind::MissingReference => {}
            outcome => return outcome,
        },
        Err(error) if error.kind == ErrorKind::Unreachable => return Err(error),
        Err(_) => {}
    }
    soap.delete_disk(&location.datacenter, path).await
}

/// Another vCenter may have a datastore of the same name, where a missing file proves nothing.
async fn check_gone(
    vcenter: &VCenter,
    disk: &VolumeDisk,
    volume: RecordedVolume<'_>,
) -> Result<()> {
    let RecordedVolume { tag, record, .. } = volume;
    let made_in = record.intent.as_deref().and_then(Intent::parse).map(|intent| intent.vcenter);
    if record.size_gib.is_none()
        || made_in == Some(vcenter.uuid().await?)
        || volume_marks::exists(vcenter, &disk.location, tag).await?
    {
        return Ok(());
    }
    bail!(
        MissingReference,
        "{} is not there, and nothing shows that this is the vCenter that had it; check the Provider's endpoint, or set deletionPolicy to Retain if the disk is gone for good",
        disk.path
    )
}

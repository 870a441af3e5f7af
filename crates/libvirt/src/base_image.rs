//! Which of the host's files may be the image of a new VM.
//!
//! A VM's disk must not be: every tenant could read its data, and its next write would corrupt
//! the overlays.

use banlieue_api::identity::volume_tag_in;
use banlieue_api::image::{ImageSource, SourceKind};
use banlieue_api::provider::Provider;
use banlieue_provider::{ErrorKind, ImageLookup};

use crate::Result;
use crate::domain::{file_name, is_machine_file};
use crate::host_disks::{HostDisks, Use};
use crate::pool::{StoragePool, pools_of};
use crate::session::Session;
use crate::storage::VolumeInfo;

/// Parts of the names under which distributions publish their cloud images.
const PUBLISHED_NAMES: [&str; 10] = [
    "cloudimg",
    "genericcloud",
    "nocloud",
    "cloudinit",
    "cloud-base",
    "-generic-amd64",
    "-generic-arm64",
    "coreos-",
    "flatcar_production",
    "cirros-",
];

#[derive(Debug, PartialEq)]
pub enum Suitability {
    Image,
    /// Nothing uses it, so only a person can tell an image from someone's detached disk.
    Unknown,
    /// With the cause and the remedy.
    Refused(String),
}

pub fn suitability(file: &VolumeInfo, host: &HostDisks) -> Suitability {
    let path = &file.path;
    let name = file_name(&file.path).to_lowercase();
    let refuse = |cause: &str| {
        Suitability::Refused(format!(
            "{path} {cause}, so it is no image; to publish its content, copy it with qemu-img convert and name the copy"
        ))
    };
    if is_machine_file(path) || volume_tag_in(path).is_some() {
        return refuse("belongs to a VirtualMachine or a VMVolume");
    }
    // libvirt sends no event for an external snapshot, so a new overlay is known only by its base.
    if let Some(Use::Disk(domain)) = file.backing_path.as_ref().map(|base| host.use_of(base)) {
        return refuse(&format!("is an overlay on a disk of the domain {domain}"));
    }
    let is_declared = file.mode.is_some_and(|mode| mode & 0o222 == 0);
    // virt-manager names disks after distributions too, but lets nobody else read them.
    let is_downloaded = file.mode.is_some_and(|mode| mode & 0o004 != 0)
        && PUBLISHED_NAMES.iter().any(|part| name.contains(part));
    match host.use_of(path) {
        Use::Disk(domain) => refuse(&format!("is a disk of the domain {domain}")),
        Use::Image => Suitability::Image,
        _ if is_declared || name.starts_with("banlieue-") => Suitability::Image,
        Use::SoleBase(domain) => Suitability::Refused(format!(
            "{path} lies under a disk of the domain {domain} alone, so it may hold that VM's data; if it is an image, say so with chmod a-w"
        )),
        Use::Unused if is_downloaded => Suitability::Image,
        Use::Unused => Suitability::Unknown,
    }
}

/// Why a file that an administrator has named cannot be an image.
pub async fn refusal(session: &Session, file: &VolumeInfo) -> Result<Option<String>> {
    if !file.path.starts_with('/') || file.path.starts_with("/dev/") {
        return Ok(Some(format!(
            "{} is no file; copy it into a pool of files with qemu-img convert",
            file.path
        )));
    }
    Ok(match suitability(file, &session.host_disks().await?) {
        Suitability::Refused(cause) => Some(cause),
        Suitability::Image | Suitability::Unknown => None,
    })
}

/// The path of the image's volume.
pub async fn find(
    session: &Session,
    provider: &Provider,
    source: &ImageSource,
) -> Result<ImageLookup> {
    let unsupported = |cause: String| Ok(ImageLookup::Unsupported(cause));
    if source.kind != SourceKind::BackingFile {
        return unsupported("libvirt has no templates; use a source of kind BackingFile".into());
    }
    let rpc = &session.rpc;
    let names = pools_of(provider);
    let mut troubles = String::new();
    // A file that was only copied into a pool's directory shows after a refresh.
    for refresh in [false, true] {
        let mut pools = Vec::new();
        for name in &names {
            let pool = async {
                let pool = match refresh {
                    true => StoragePool::refreshed(rpc, name).await?,
                    false => StoragePool::named(rpc, name).await?,
                };
                pool.for_files(rpc, provider).await
            };
            match pool.await {
                Ok(pool) => pools.push(pool),
                Err(error) if error.kind != ErrorKind::MissingReference => return Err(error),
                Err(error) if refresh => troubles += &format!(" ({error})"),
                Err(_) => {}
            }
        }
        let found = VolumeInfo::find(rpc, &source.reference, &Vec::from_iter(&pools)).await?;
        if let Some(found) = found {
            return refusal(session, &found)
                .await?
                .map_or(Ok(ImageLookup::Found(found.path)), unsupported);
        }
    }
    let message = format!(
        "there is no volume {} in the pools [{}]{troubles}; put the image in one",
        source.reference,
        names.join(", ")
    );
    Ok(ImageLookup::Missing(message))
}

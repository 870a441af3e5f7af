//! Finds the domains and overlays that need a file. They are read again each time, since a deletion follows.

use banlieue_provider::{BackendError, During, ErrorKind, unless_gone};

use crate::Result;
use crate::domain::{Definition, Source, file_name, is_same_file};
use crate::listing::unless_stopped;
use crate::rpc::{Connection, Domain, Volume};
use crate::storage::VolumeInfo;

/// The name of a domain other than `domain` that uses one of these files, and the file. With a
/// `tag`, a domain also counts if it has that VMVolume in another file.
pub async fn domain_using(
    rpc: &Connection,
    paths: &[&str],
    tag: Option<&str>,
    domain: Option<&Domain>,
) -> Result<Option<(String, String)>> {
    for other in
        rpc.domains().await?.iter().filter(|other| domain.is_none_or(|own| own.uuid != other.uuid))
    {
        let mut texts = vec![unless_gone(rpc.domain_xml(other).await)?];
        if other.is_active() {
            texts.push(unless_gone(rpc.live_domain_xml(other).await)?);
        }
        for text in texts.into_iter().flatten() {
            let Definition { drives, sources, .. } = Definition::parse(&text)?;
            if let Some(drive) = drives.iter().find(|it| tag.is_some() && it.volume_tag() == tag) {
                return Ok(Some((other.name.clone(), drive.source.to_string())));
            }
            for source in sources {
                if let Some(path) = which_of(rpc, paths, source).await? {
                    return Ok(Some((other.name.clone(), path.into())));
                }
            }
        }
    }
    Ok(None)
}

async fn which_of<'a>(
    rpc: &Connection,
    paths: &[&'a str],
    mut source: Source,
) -> Result<Option<&'a str>> {
    // Looking up a volume's directory takes calls, which only a volume of the same name is worth.
    if matches!(&source, Source::Volume { name, .. } if paths.iter().any(|it| file_name(it) == name))
    {
        source.find_file(rpc).await?;
    }
    Ok(source.file().and_then(|file| paths.iter().copied().find(|path| is_same_file(path, file))))
}

/// A clone, an overlay, or our own domain with its mark removed may depend on these files.
pub async fn dependant(
    rpc: &Connection,
    paths: &[&str],
    others: Vec<Volume>,
    domain: Option<&Domain>,
) -> Result<Option<String>> {
    match domain_using(rpc, paths, None, domain).await? {
        Some((other, path)) => Ok(Some(format!("the domain {other} also uses {path}"))),
        None => overlay_on(rpc, paths, others).await,
    }
}

/// Says which of `others` is an overlay on one of `paths`.
pub async fn overlay_on(
    rpc: &Connection,
    paths: &[&str],
    others: Vec<Volume>,
) -> Result<Option<String>> {
    // Ceph's paths have no leading slash. It shows no overlays, and keeps an image that has one.
    for volume in others.into_iter().filter(|volume| volume.key.starts_with('/')) {
        let step = format!("tell whether {} is an overlay", volume.key);
        let read = unless_stopped(VolumeInfo::read(rpc, volume).await);
        if let Some(VolumeInfo { path, backing_path: Some(base), .. }) =
            read.during(step)?.flatten()
            && let Some(base) = paths.iter().find(|path| is_same_file(path, &base))
        {
            return Ok(Some(format!("the overlay {path} also uses {base}")));
        }
    }
    Ok(None)
}

/// Fails if a process has one of these files open, as the QEMU of another host may on shared
/// storage. libvirt shows no locks, but `qemu-img` must take one even to resize a qcow2 file to the
/// size that it has.
pub async fn check_unlocked(rpc: &Connection, files: &[Volume]) -> Result<()> {
    for file in files {
        let Some(info) =
            VolumeInfo::read(rpc, file.clone()).await?.filter(|it| it.format == "qcow2")
        else {
            continue;
        };
        match rpc.resize_volume(file, info.capacity).await {
            Err(error) if error.kind == ErrorKind::Busy => {
                let cause =
                    format!("{} is locked, so a VM on another host may be using it", file.key);
                return Err(BackendError::deletion_blocked(cause, "stop that VM"));
            }
            Err(error) if error.is_outage() => return Err(error),
            // libvirt refuses to resize some files, such as encrypted ones, which says nothing.
            _ => {}
        }
    }
    Ok(())
}

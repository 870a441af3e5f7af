//! Creates a domain and its volumes.
//!
//! The domain comes first, marked unfinished, then the volumes, then the finished mark. So no file
//! of ours ever exists without a mark that leads to it, and whatever a crash leaves can be found.

use std::sync::Arc;

use banlieue_api::common::Provisioning;
use banlieue_api::infrastructure::libvirt::BootKind;
use banlieue_provider::{
    BackendError, During, ErrorKind, GuestData, IGNITION_FILE, SEED_FILE, bail, failure,
    unless_gone,
};

use crate::domain::{DomainMark, Layout, disk_file, domain_xml};
use crate::host::{Platform, check_network};
use crate::rpc::Connection;
use crate::session::Session;
use crate::storage::{Content, FilePool, NewVolume, Pools, VolumeInfo, pools_in};
use crate::{MachineScope, Result, base_image, destroy};

pub async fn machine(
    session: &Arc<Session>,
    scope: &MachineScope<'_>,
    guest: &GuestData,
) -> Result<()> {
    let rpc = &session.rpc;
    let spec = &scope.machine.spec;
    let platform = Platform::probe(rpc, scope.provider).await?;
    check_host(session, scope, &platform).await?;
    let pools = FilePool::all_refreshed(rpc, pools_in(spec)).await?;
    let reference = &spec.boot_source.volume;
    let image =
        VolumeInfo::find(rpc, reference, &[&pools[&*spec.pool]]).await?.ok_or_else(|| {
            failure!(
                MissingReference,
                "there is no volume {reference} to boot from; put it in pool {}",
                spec.pool
            )
        })?;
    // A machine that was written by hand has passed no VMImage's check.
    if let Some(cause) = base_image::refusal(session, &image).await? {
        return Err(BackendError::new(ErrorKind::Invalid, cause));
    }
    let cd = guest.cd_image()?;
    let (volumes, layout) = lay_out(scope, &pools, &image, guest, cd.as_deref());
    check_volumes(rpc, &pools, &volumes).await?;

    let xml =
        domain_xml(spec, scope.blueprint, &platform, &layout, &DomainMark::new(scope.mark(false)));
    let domain = rpc.define(&xml).await.during("define the domain")?;
    for volume in &volumes {
        if let Err(error) = volume.create(rpc).await {
            // If this fails too, the unfinished mark makes the next reconcile try again.
            if !error.is_outage() {
                destroy::machine(session, scope, Some(&domain)).await?;
            }
            return Err(error);
        }
    }
    session.write_mark(&domain, Some(&DomainMark::new(scope.mark(true)))).await
}

async fn check_host(
    session: &Session,
    scope: &MachineScope<'_>,
    platform: &Platform,
) -> Result<()> {
    let spec = &scope.machine.spec;
    if let Some(wanted) =
        spec.settings.architecture.filter(|wanted| *wanted != platform.architecture)
    {
        bail!(Invalid, "the guest is {wanted}, but the host is {}", platform.architecture);
    }
    // Defining over a UUID would replace that domain.
    let uuid = scope.identity.uuid();
    let domains = session.rpc.domains().await?;
    if let Some(other) = domains
        .iter()
        .find(|domain| domain.name == scope.blueprint.backend_name || domain.uuid == uuid)
    {
        return Err(BackendError::name_taken(format_args!("the domain {}", other.name)));
    }
    for nic in &spec.network {
        check_network(&session.rpc, &nic.source).await?;
    }
    Ok(())
}

fn lay_out<'a>(
    scope: &MachineScope<'_>,
    pools: &'a Pools<'_>,
    image: &'a VolumeInfo,
    guest: &'a GuestData,
    cd: Option<&'a [u8]>,
) -> (Vec<NewVolume<'a>>, Layout) {
    let spec = &scope.machine.spec;
    let identity = scope.identity;
    let installs = spec.boot_source.kind == BootKind::InstallMedia;
    let disks = spec.disks.iter().enumerate().map(|(index, disk)| {
        let bytes = u64::from(disk.size_gib) << 30;
        let (capacity, content) = match disk.provisioning {
            _ if index == 0 && !installs => (bytes.max(image.capacity), Content::Overlay(image)),
            Provisioning::Thin => (bytes, Content::Thin),
            Provisioning::Thick | Provisioning::EagerZeroed => (bytes, Content::Thick),
        };
        NewVolume {
            pool: &pools[spec.pool_for(disk)],
            name: disk_file(identity, &disk.name),
            capacity,
            content,
        }
    });
    let mut volumes: Vec<_> = disks.collect();
    let disks = volumes.iter().map(NewVolume::path).collect();

    let mut add_file = |name: &str, bytes: &'a [u8]| {
        let name = format!("{}{name}", identity.file_prefix());
        let volume = NewVolume {
            pool: &pools[&*spec.pool],
            name,
            capacity: bytes.len() as u64,
            content: Content::Bytes(bytes),
        };
        let path = volume.path();
        volumes.push(volume);
        path
    };
    let layout = Layout {
        disks,
        installer: installs.then(|| image.path.clone()),
        seed: cd.map(|bytes| add_file(SEED_FILE, bytes)),
        ignition: match guest {
            GuestData::Ignition(config) => Some(add_file(IGNITION_FILE, config.as_bytes())),
            _ => None,
        },
    };
    (volumes, layout)
}

async fn check_volumes(
    rpc: &Connection,
    pools: &Pools<'_>,
    volumes: &[NewVolume<'_>],
) -> Result<()> {
    for volume in volumes {
        if unless_gone(rpc.volume_named(&volume.pool.pool, &volume.name).await)?.is_some() {
            bail!(
                NameTaken,
                "the volume {} exists and no domain of this machine created it, so it is left alone; move it away",
                volume.path()
            );
        }
    }
    pools.values().try_for_each(|pool| check_room(pool, volumes))
}

pub fn check_room(pool: &FilePool, volumes: &[NewVolume<'_>]) -> Result<()> {
    let name = &pool.pool.name;
    let here = volumes.iter().filter(|volume| volume.pool.pool.name == *name);
    let bytes = here.map(NewVolume::allocation).sum();
    banlieue_provider::check_room(format_args!("storage pool {name}"), pool.available, bytes)
}

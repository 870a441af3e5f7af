//! What comes before libvirt's migration: the checks, and the target's XML.

use banlieue_api::provider::Provider;
use banlieue_provider::{During, ObservedSnapshot, bail, failure, refuse_with_snapshots};
use url::Url;

use super::copies::{self, Shape};
use super::{Target, Transfer, nvram, tls};
use crate::domain::amend::{self, Rewiring};
use crate::domain::{Definition, Drive};
use crate::host::check_network;
use crate::rpc::MigrationRequest;
use crate::xml::{self, Query};
use crate::{Result, destroy, network};

/// What can be known to fail before anything is changed. `is_off` says that the guest has no memory
/// to keep, though its domain may have been started paused.
pub(super) async fn check(this: &Transfer<'_>, target: &Target<'_>, is_off: bool) -> Result<()> {
    let own = &this.own;
    let here = &this.source.rpc;
    let there = &target.session.rpc;
    addresses(target.scope.provider)?;
    let clashes = |other: &&crate::rpc::Domain| {
        other.uuid == own.domain.uuid || other.name == own.domain.name
    };
    if let Some(other) = there.domains().await?.iter().find(clashes) {
        bail!(Invalid, "the target host has a domain {} already, or is the same host", other.name);
    }
    check_interfaces(this, target, &own.stored_xml, is_off).await?;
    if own.domain.is_active() {
        check_interfaces(this, target, &here.migratable_xml(&own.domain).await?, is_off).await?;
    }
    // The copy has neither snapshots nor checkpoints.
    let snapshots = here.snapshot_names(&own.domain).await?;
    refuse_with_snapshots(&Vec::from_iter(snapshots.into_iter().map(ObservedSnapshot::whole)))?;
    let mut checkpoints = here.checkpoint_names(&own.domain).await?;
    if !checkpoints.is_empty() {
        checkpoints.sort();
        bail!(
            Invalid,
            "a migration would drop the domain's checkpoints, which incremental backups build on; delete \
             them with virsh checkpoint-delete, and take a full backup afterwards: {}",
            checkpoints.join(", ")
        );
    }
    check_disks(this, target)?;
    copies::pools(target).await?;
    nvram::check_unshared(there, &own.stored_xml).await?;
    // Or the migration could never end.
    destroy::check_migrated(own).await
}

fn check_disks(this: &Transfer<'_>, target: &Target<'_>) -> Result<()> {
    let own = &this.own;
    let disks = |definition: &Definition| -> Vec<Drive> {
        definition.drives.iter().filter(|drive| !drive.is_cd).cloned().collect()
    };
    let present = disks(&own.present);
    let stored = disks(&own.stored);
    let is_attached = |tag: &str| present.iter().any(|drive| drive.volume_tag() == Some(tag));
    if let Some(volume) = target.scope.volumes.iter().find(|volume| !is_attached(&volume.tag)) {
        bail!(Invalid, "volume {} is not attached, so it would not come along", volume.name);
    }
    for drive in present.iter().chain(&stored) {
        let is_own = drive.disk.is_some()
            || drive.volume_tag().is_some_and(|tag| target.scope.volume(tag).is_ok());
        if !(is_own && drive.is_private_disk()) {
            bail!(
                Invalid,
                "the disk {} is not a file of this machine's alone, so it would not come along; detach it",
                drive.describe()
            );
        }
        let is_in = |drives: &[Drive]| {
            drives.iter().any(|other| other.device == drive.device && other.path == drive.path)
        };
        if !(is_in(&present) && is_in(&stored)) {
            bail!(
                Invalid,
                "the disk {} differs between the running domain and its stored definition; restart the VM, \
                 or make them agree with virsh edit",
                drive.device
            );
        }
        Shape::of(&own.stored_xml, drive)?;
    }
    Ok(())
}

/// Every interface counts, including one that the spec does not name.
async fn check_interfaces(
    this: &Transfer<'_>,
    target: &Target<'_>,
    domain_xml: &str,
    is_off: bool,
) -> Result<()> {
    let there = &target.session.rpc;
    let text = rewired(this, target, domain_xml)?;
    let document = xml::parse(&text)?;
    for interface in document.root_element().all("devices/interface") {
        let Some(source) = amend::source_of(interface) else { continue };
        check_network(there, &source).await?;
        if let Some(group) = interface.get("source@portgroup") {
            network::check_port_group(there, &source, group).await?;
        }
        if !is_off && network::is_host_only(there, &source).await? {
            bail!(
                Invalid,
                "the target's network {} exists only on that host, so the guest would keep an address that \
                 does not work there; power the VM off to migrate it",
                source.name
            );
        }
    }
    Ok(())
}

fn rewired(this: &Transfer<'_>, target: &Target<'_>, xml: &str) -> Result<String> {
    let here = &this.scope.machine.spec.network;
    let there = &target.scope.machine.spec.network;
    let rewirings = target.scope.blueprint.nics.iter().zip(there).filter_map(|(resolved, nic)| {
        Some(Rewiring {
            mac: this.own.mark.common.mac_of(resolved),
            here: here.iter().find(|old| old.name == nic.name)?.source.clone(),
            there: nic.source.clone(),
        })
    });
    amend::rewired(xml, &Vec::from_iter(rewirings))
}

/// For the source's libvirtd to reach the target's, and for its QEMU to reach the target's.
fn addresses(provider: &Provider) -> Result<(String, String)> {
    let spec = &provider.spec;
    let uri = spec
        .libvirt
        .migration_uri
        .as_ref()
        .unwrap_or(&spec.connection.endpoint)
        .split('?')
        .next()
        .unwrap_or_default();
    match Url::parse(uri).ok().as_ref().and_then(Url::host_str) {
        Some(host) => Ok((uri.into(), format!("tcp://{host}"))),
        None => Err(failure!(
            Invalid,
            "the target's endpoint names no host; set its spec.libvirt.migrationURI"
        )),
    }
}

/// Creates the target's files, and describes the domain that will use them.
pub(super) async fn prepare(
    this: &Transfer<'_>,
    target: &Target<'_>,
    is_off: bool,
) -> Result<MigrationRequest> {
    let own = &this.own;
    let here = &this.source.rpc;
    check(this, target, is_off).await?;
    // Only QEMU copies disks. It is started paused, so the guest of a stopped VM never runs.
    if !own.domain.is_active() {
        here.start_paused(&own.domain)
            .await
            .during("start the stopped domain paused, to copy it")?;
    }
    if here.domain_state(&own.domain).await?.0 == crate::observe::state::PAUSED {
        nvram::check_readable(here, &own.domain).await?;
    }
    let relocation = copies::create(this, target).await?;
    let on_target = |xml: &str, receives_copy| {
        amend::relocated(&rewired(this, target, xml)?, &relocation, receives_copy)
    };
    let (daemon_uri, data_uri) = addresses(target.scope.provider)?;
    Ok(MigrationRequest {
        daemon_uri,
        data_uri,
        running_xml: on_target(&here.migratable_xml(&own.domain).await?, true)?,
        stored_xml: on_target(&own.stored_xml, false)?,
        mibps: this.scope.provider.spec.libvirt.migration_mibps,
        uses_tls: [this.scope, target.scope].iter().any(|it| tls::is_required_by(it.provider)),
    })
}

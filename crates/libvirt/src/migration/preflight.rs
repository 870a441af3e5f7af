//! What comes before libvirt's migration: the checks, and the target's XML.

use banlieue_api::provider::Provider;
use banlieue_provider::{
    BackendError, During, ObservedSnapshot, bail, failure, refuse_with_snapshots,
};
use url::Url;

use super::copies::{self, Shape};
use super::snapshots::Copies;
use super::{Target, Transfer, nvram, tls};
use crate::domain::amend::{self, Rewiring};
use crate::domain::interface::source_of;
use crate::domain::{Definition, Drive, cpu};
use crate::host::Platform;
use crate::rpc::{MigrationRequest, cannot_reach_peer};
use crate::shared::{TPM_DIRECTORY, shares_tpm_state};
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
    // The copy has neither the snapshots that libvirt knows of, nor checkpoints.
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
    let pools = copies::pools(target).await?;
    if !own.stored.nvram.as_ref().is_some_and(|path| own.mark.has_made(path)) {
        nvram::check_unshared(there, &own.stored_xml).await?;
    }
    // Or the migration could never end.
    destroy::check_migrated(own, &super::sharing::find(this, target, &pools, false).await?).await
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
    let text = amend::rewired(domain_xml, &rewirings(this.scope, &this.own.mark, target).await?)?;
    let sources = Vec::from_iter(
        xml::parse(&text)?
            .root_element()
            .all("devices/interface")
            .into_iter()
            .filter_map(source_of),
    );
    for source in sources {
        network::port(there, &source, &[]).await?;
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

pub async fn rewirings(
    scope: &crate::MachineScope<'_>,
    mark: &crate::domain::DomainMark,
    target: &Target<'_>,
) -> Result<Vec<Rewiring>> {
    let mut rewirings = Vec::new();
    for (resolved, nic) in
        target.scope.blueprint.nics.iter().zip(&target.scope.machine.spec.network)
    {
        let Some(old) = scope.machine.spec.network.iter().find(|old| old.name == nic.name) else {
            continue;
        };
        rewirings.push(Rewiring {
            mac: mark.common.mac_of(resolved),
            here: old.source.clone(),
            there: network::port(&target.session.rpc, &nic.source, &nic.trunks).await?,
        });
    }
    Ok(rewirings)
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

/// Creates the target's files, and describes the domain that will use them. `None` says that the domain
/// has been defined there, and libvirt has nothing to migrate.
pub(super) async fn prepare(
    this: &Transfer<'_>,
    target: &Target<'_>,
    is_off: bool,
) -> Result<Option<(MigrationRequest, Copies)>> {
    let own = &this.own;
    let here = &this.source.rpc;
    check(this, target, is_off).await?;
    // libvirt deletes the TPM's state on the target when a migration fails, even if the source uses it.
    let there = &target.session.rpc;
    let shares_tpm = own.stored.tpm && shares_tpm_state(here, there, &this.probe_name()).await?;
    if shares_tpm && !is_off {
        bail!(
            Invalid,
            "both hosts share {TPM_DIRECTORY}, where a failed live migration would delete the state of the VM's TPM; \
             power it off to migrate it"
        );
    }
    // Only QEMU copies disks. It is started paused, so the guest of a stopped VM never runs.
    if !own.domain.is_active() {
        start_paused(this, is_off).await.during("start the stopped domain paused, to copy it")?;
    }
    if here.domain_state(&own.domain).await?.0 == crate::observe::state::PAUSED {
        nvram::check_readable(here, &own.domain).await?;
    }
    let (relocation, frozen) = copies::create(this, target).await?;
    let rewirings = rewirings(this.scope, &own.mark, target).await?;
    let on_target = |xml: &str, receives_copy| {
        amend::relocated(&amend::rewired(xml, &rewirings)?, &relocation, receives_copy)
    };
    let running = on_target(&here.migratable_xml(&own.domain).await?, true)?;
    let stored = on_target(&own.stored_xml, false)?;
    if shares_tpm {
        let copies_nvram = relocation.nvram.is_some()
            || own.stored.nvram.as_ref().is_some_and(|path| !own.mark.has_made(path));
        if copies_nvram || !relocation.disks.is_empty() {
            bail!(
                Invalid,
                "both hosts share {TPM_DIRECTORY}, so the VM migrates only if nothing has to be copied; keep its \
                 disks on shared storage, and turn highAvailability on, which puts its EFI variables there"
            );
        }
        return there.define(&stored).await.during("define the domain").map(|_| None);
    }
    let request = request_to(this.scope.provider, target.scope.provider, running, stored)?;
    let disks = own.present.drives.iter().filter(|drive| drive.own_name().is_some());
    let shares_a_disk = disks.count() > relocation.disks.len();
    let copied_disks = shares_a_disk.then(|| relocation.disks.keys().cloned().collect());
    let copies_only_tops = relocation.layers.is_some();
    Ok(Some((MigrationRequest { copies_only_tops, copied_disks, ..request }, frozen)))
}

/// A guest with no memory to keep gets a CPU that any host has. Its definition stays as it is.
async fn start_paused(this: &Transfer<'_>, is_off: bool) -> Result<()> {
    let rpc = &this.source.rpc;
    if !is_off {
        return rpc.start_paused(&this.own.domain).await;
    }
    let model = Platform::probe(rpc, this.scope.provider).await?.portable_cpu_model();
    rpc.start_paused_from(&cpu::with_model(&this.own.stored_xml, model, |_| false)?).await.map(drop)
}

pub fn request_to(
    source: &Provider,
    target: &Provider,
    running_xml: String,
    stored_xml: String,
) -> Result<MigrationRequest> {
    let (daemon_uri, data_uri) = addresses(target)?;
    Ok(MigrationRequest {
        daemon_uri,
        data_uri,
        running_xml,
        stored_xml,
        mibps: source.spec.libvirt.migration_mibps,
        copies_only_tops: false,
        copied_disks: None,
        uses_tls: tls::is_required_by(source) || tls::is_required_by(target),
    })
}

pub fn with_remedy(request: &MigrationRequest, mut error: BackendError) -> BackendError {
    if !cannot_reach_peer(&error) {
        return tls::add_remedy(request, error);
    }
    let uri = &request.daemon_uri;
    let means = match uri.starts_with("qemu+ssh") {
        true => {
            "give root there an ssh key that the target accepts, and the target's host key in known_hosts"
        }
        false => "give it a client certificate and a route",
    };
    error.message += &format!(
        "; the source's libvirtd logs in to the target by itself, so {means}, until virsh -c {uri} version works as root; \
         or set the target's spec.libvirt.migrationURI"
    );
    error
}

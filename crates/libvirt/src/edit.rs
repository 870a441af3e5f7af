//! Changes a domain that exists.

use banlieue_provider::{Edit, bail};

use crate::backend::Libvirt;
use crate::domain::{self, Drive, amend, cpu, interface, mark, rescue};
use crate::own_vm::OwnVm;
use crate::pool::StoragePool;
use crate::snapshot::Tree;
use crate::storage::VolumeInfo;
use crate::xml::element;
use crate::{Result, base_image, disk_edit, network, ssh_keys, volume};

pub async fn apply(backend: &Libvirt, own: &OwnVm<'_>, edit: &Edit) -> Result<()> {
    let OwnVm { session, scope, domain, stored_xml: xml, .. } = own;
    let rpc = &session.rpc;
    let spec = &scope.machine.spec;
    let redefine = async |xml: Result<String>| rpc.define(&xml?).await.map(drop);
    let result = match edit {
        Edit::Processor if domain.is_active() => rpc.set_vcpus(domain, spec.vcpus).await,
        Edit::Processor => redefine(with_processor(own)).await,
        Edit::Memory if domain.is_active() => {
            match u64::from(spec.settings.memory_mib).saturating_sub(own.present.memory_mib) {
                0 => Ok(()),
                more => rpc.attach(domain, &domain::memory_module(more).to_string()).await,
            }
        }
        Edit::Memory => redefine(amend::memory(xml, spec)).await,
        Edit::GrowDisk(name) => {
            let is_it = |drive: &Drive| drive.disk.as_ref() == Some(name);
            disk_edit::grow(own, is_it, scope.disk(name)?.1.size_gib).await
        }
        Edit::GrowVolume(tag) => {
            let is_it = |drive: &Drive| drive.volume_tag() == Some(tag);
            disk_edit::grow(own, is_it, scope.volume(tag)?.size_gib).await
        }
        Edit::AttachVolume(tag) => volume::attach(backend, own, scope.volume(tag)?).await,
        Edit::DetachVolume(tag) => {
            // The record forgets a volume that has left, so a layer that was just merged goes first.
            if !own.stored.layers.clone()?.is_empty() {
                Tree::read(own).await?.collect_garbage().await?;
            }
            volume::detach(own, tag).await
        }
        Edit::HighAvailability => crate::failover::apply(own).await,
        Edit::AddDisk(name) => disk_edit::add(backend, own, scope.disk(name)?.0).await,
        Edit::TuneDisk(name) => disk_edit::tune(own, scope.disk(name)?.1).await,
        Edit::SetBus(name) => {
            let Some(drive) =
                own.stored.drives.iter().find(|drive| drive.disk.as_ref() == Some(name))
            else {
                banlieue_provider::bail!(Gone, "the VM no longer has the disk {name}");
            };
            redefine(crate::domain::tuning::on_virtio(xml, &drive.device)).await
        }
        Edit::Firewall => Ok(()),
        Edit::RemoveNic { mac } => redefine(amend::without_interface(xml, mac)).await,
        Edit::SetNic { name, mac } => set_interface(own, name, mac).await,
        Edit::AddNic(name) => {
            let (index, resolved) = scope.nic(name)?;
            let nic = &spec.network[index];
            let port = network::port(rpc, &nic.source, &nic.trunks).await?;
            let mac = resolved.mac_address.as_ref();
            let is_stored = own.stored.nics.iter().any(|nic| Some(&nic.mac_address) == mac);
            let device = interface::new(nic, resolved, &port).to_string();
            rpc.attach_where_missing(domain, &device, is_stored).await
        }
        Edit::EjectInstaller => {
            let Some(drive) = crate::hardware::installer(scope, &own.present) else {
                return Ok(());
            };
            change_medium(own, drive, None).await
        }
        Edit::Rescue => redefine(with_rescue(own).await).await,
        Edit::SshKeys => match spec.settings.ssh_keys.as_ref().zip(scope.ssh_keys) {
            Some((settings, keys)) => ssh_keys::apply(rpc, domain, settings, keys).await,
            None => Ok(()),
        },
        Edit::Tags => {
            let tags = (!spec.tags.is_empty())
                .then(|| element("tags").text(spec.tags.join(" ")).to_string());
            rpc.set_metadata(domain, mark::TAGS_PREFIX, mark::TAGS_NAMESPACE, tags.as_deref()).await
        }
    };
    session.inventory.invalidate(domain.uuid);
    result
}

/// Puts the file `medium`, or nothing, in place of the CD that `drive` has.
async fn change_medium(own: &OwnVm<'_>, drive: &Drive, medium: Option<&str>) -> Result<()> {
    let rpc = &own.session.rpc;
    // The running domain comes last, since that is where a retry looks for the old CD.
    let is_same = |other: &Drive| other.device == drive.device && other.path == drive.path;
    if own.stored.drives.iter().any(is_same)
        && let Some(changed) = amend::with_medium(&own.stored_xml, &drive.device, medium)?
    {
        rpc.update_device(&own.domain, &changed, false).await?;
    }
    if own.domain.is_active()
        && own.present.drives.iter().any(is_same)
        && let Some(changed) =
            amend::with_medium(&rpc.live_domain_xml(&own.domain).await?, &drive.device, medium)?
    {
        rpc.update_device(&own.domain, &changed, true).await?;
    }
    Ok(())
}

async fn with_rescue(own: &OwnVm<'_>) -> Result<String> {
    let OwnVm { session, scope, .. } = own;
    let (rpc, spec) = (&session.rpc, &scope.machine.spec);
    let xml = rescue::without_cd(&own.stored_xml)?;
    let Some(wanted) = &spec.settings.rescue else { return Ok(xml) };
    let pool = StoragePool::named(rpc, &spec.pool).await?.for_files(rpc, scope.provider).await?;
    let Some(iso) = VolumeInfo::find(rpc, &wanted.image, &[&pool]).await? else {
        bail!(MissingReference, "there is no volume {}; put the ISO there", wanted.image);
    };
    match base_image::refusal(session, &iso).await? {
        Some(cause) => bail!(Invalid, "{cause}"),
        None => rescue::with_cd(&xml, &iso.path),
    }
}

fn with_processor(own: &OwnVm<'_>) -> Result<String> {
    let spec = &own.scope.machine.spec;
    let xml = amend::processor(&own.stored_xml, spec)?;
    let of_provider = &own.scope.provider.spec.libvirt.cpu_features;
    match spec.cpu_model.as_ref().filter(|model| !own.stored.has_cpu_model(model)) {
        Some(model) => cpu::with_model(&xml, model, |feature| !of_provider.contains(feature)),
        None => Ok(xml),
    }
}

async fn set_interface(own: &OwnVm<'_>, name: &str, mac: &str) -> Result<()> {
    let OwnVm { session, scope, domain, stored_xml, .. } = own;
    let rpc = &session.rpc;
    let (index, resolved) = scope.nic(name)?;
    let nic = &scope.machine.spec.network[index];
    let port = network::port(rpc, &nic.source, &nic.trunks).await?;
    let managed = network::managed(scope, name);
    if domain.is_active() {
        // The running domain comes last, since that is what the planner looks at.
        for (xml, is_live) in [(stored_xml, false), (&rpc.live_domain_xml(domain).await?, true)] {
            if let Some(device) = amend::with_trunks(xml, mac, &port, managed)? {
                rpc.update_device(domain, &device, is_live).await?;
            }
        }
        return Ok(());
    }
    if let Some(group) = amend::port_group(stored_xml, mac, &port, managed)? {
        network::check_port_group(rpc, &nic.source, &group).await?;
    }
    rpc.define(&amend::interface(stored_xml, mac, (nic, resolved), &port, managed)?).await.map(drop)
}

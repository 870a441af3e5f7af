//! Reads a machine's domain.

use std::net::IpAddr;

use banlieue_api::blueprint::Machine;
use banlieue_api::common::Target;
use banlieue_api::infrastructure::libvirt::{AddressSource, LibvirtDetails, LibvirtMachine};
use banlieue_api::names::annotation;
use banlieue_provider::{
    BackendError, ErrorKind, Guest, Hardware, Observation, ObservedDisk, RunState, Subject, Vm,
    best_effort, unless_gone,
};

use crate::backend::{Handle, Libvirt};
use crate::discover::failure_domain_name;
use crate::domain::{DEFAULT_NIC_MODEL, Definition, bus_name, disk_of};
use crate::rpc::{Connection, Domain, Informant};
use crate::session::Session;
use crate::storage::VolumeInfo;

pub async fn machine(
    session: &Session,
    subject: &Subject<'_, Libvirt>,
) -> Result<Observation<Libvirt>, BackendError> {
    let identity = subject.identity;
    let mut vms = Vec::new();
    for (domain, mark) in session.survey().await? {
        let is_namesake = mark.is_some_and(|mark| {
            (&mark.identity.namespace, &mark.identity.name) == (&identity.namespace, &identity.name)
        });
        // The event for a change that we have just made may come after its reply.
        if is_namesake || domain.uuid == identity.uuid() {
            vms.extend(unless_gone(read(session, subject, domain).await)?.flatten());
        }
    }
    if let Some(intent) = subject.intent.filter(|_| vms.is_empty()) {
        check_same_host(intent, session.host_identity().await?)?;
    }
    Ok(Observation { vms, in_flight: None })
}

/// Another host's lack of the domain proves nothing. A host may be renamed, and some get a new
/// UUID at each boot, so either half is enough.
fn check_same_host(recorded: &str, current: &str) -> Result<(), BackendError> {
    if recorded.split('/').zip(current.split('/')).any(|(recorded, current)| recorded == current) {
        return Ok(());
    }
    let message = format!(
        "the VM was made on the host {recorded}, but the endpoint now leads to {current}; point it back, or if \
         that host is gone for good, remove the machine's annotation {}",
        annotation::INTENT
    );
    Err(BackendError::new(ErrorKind::Unreachable, message))
}

async fn read(
    session: &Session,
    subject: &Subject<'_, Libvirt>,
    domain: Domain,
) -> Result<Option<Vm<Libvirt>>, BackendError> {
    let rpc = &session.rpc;
    let Some(definition) = session.definition(&domain).await? else { return Ok(None) };
    let Some(mark) = definition.mark.clone() else { return Ok(None) };
    let (code, reason) = rpc.domain_state(&domain).await?;
    let is_saved = code == state::SHUT_OFF && rpc.has_managed_save(&domain).await?;
    let state = if is_saved { RunState::Suspended } else { run_state(code, reason) };
    let (guest, address_source) = match state {
        RunState::Running => guest(rpc, &domain).await?,
        _ => Default::default(),
    };
    let (uuid, provider) = (domain.uuid.to_string(), &subject.blueprint.settings.provider_ref.name);
    Ok(Some(Vm {
        name: domain.name.clone(),
        provider_id: format!("{}://{provider}/{uuid}", LibvirtMachine::BACKEND),
        failure_domain: failure_domain_name(subject.provider),
        hardware: hardware(rpc, subject, &definition).await?,
        details: LibvirtDetails { domain_uuid: Some(uuid.clone()), address_source },
        hardware_uuid: uuid,
        handle: Handle { domain, state: code },
        mark,
        state,
        guest,
    }))
}

/// libvirt's states.
pub mod state {
    pub const PAUSED: i32 = 3;
    pub const SHUT_OFF: i32 = 5;
    pub const CRASHED: i32 = 6;
    pub const ASLEEP: i32 = 7;
    /// Reasons for being shut off.
    pub const MIGRATED: i32 = 4;
    pub const SAVED: i32 = 5;
}

fn run_state(code: i32, reason: i32) -> RunState {
    let busy = |what: &str| RunState::Busy(what.into());
    match (code, reason) {
        // Booting either would put two histories on one disk.
        (state::SHUT_OFF, state::MIGRATED) => {
            busy("the domain to come back from the host that it was migrated to")
        }
        (state::SHUT_OFF, state::SAVED) => {
            busy("virsh restore, or virsh start, since the domain was saved to a file")
        }
        (state::SHUT_OFF, _) => RunState::Off,
        (state::CRASHED, _) | (state::PAUSED, 10) => RunState::Crashed,
        (state::PAUSED, 2 | 12 | 13) => busy("a migration"),
        (state::PAUSED, 3 | 4 | 9) => busy("a save, dump or snapshot"),
        (state::PAUSED, 8 | 11) => busy("the domain to start or stop"),
        (state::PAUSED, 5) => RunState::Stalled(
            "the guest is paused because a disk cannot be written; make room in its pool".into(),
        ),
        (state::PAUSED | state::ASLEEP, _) => RunState::Suspended,
        _ => RunState::Running,
    }
}

async fn guest(
    rpc: &Connection,
    domain: &Domain,
) -> Result<(Guest, Option<AddressSource>), BackendError> {
    let ask = async |source| -> Result<Option<Vec<(String, IpAddr)>>, BackendError> {
        let Some(interfaces) = best_effort(rpc.addresses(domain, source).await)? else {
            return Ok(None);
        };
        let pairs = interfaces.into_iter().flat_map(|(mac, addresses)| {
            let mac = mac.unwrap_or_default().to_lowercase();
            addresses
                .into_iter()
                .filter_map(move |address| Some((mac.clone(), address.parse().ok()?)))
        });
        Ok(Some(pairs.collect()))
    };
    // Asking an agent that is not there fills the host's log.
    if Definition::parse(&rpc.live_domain_xml(domain).await?)?.agent_connected
        && let Some(addresses) = ask(Informant::Agent).await?
    {
        return Ok((Guest { agent_answers: true, addresses }, Some(AddressSource::GuestAgent)));
    }
    let addresses = ask(Informant::Dhcp).await?.unwrap_or_default();
    let source = (!addresses.is_empty()).then_some(AddressSource::DhcpLease);
    Ok((Guest { agent_answers: false, addresses }, source))
}

async fn hardware(
    rpc: &Connection,
    subject: &Subject<'_, Libvirt>,
    definition: &Definition,
) -> Result<Hardware, BackendError> {
    let spec = &subject.machine.spec;
    let (mut disks, mut other_differences) = (Vec::new(), Vec::new());
    for (path, bus) in &definition.disks {
        let Some(name) = disk_of(subject.identity, path) else { continue };
        let info = best_effort(VolumeInfo::at(rpc, path).await)?.flatten();
        let storage =
            info.as_ref().map(|info| Target::from([("pool".into(), info.volume.pool.clone())]));
        disks.push(ObservedDisk {
            name: name.into(),
            bytes: info.map(|info| info.capacity),
            storage,
        });
        let wanted =
            spec.disks.iter().find(|disk| disk.name == name).map(|disk| bus_name(disk.bus));
        other_differences.extend(
            wanted
                .filter(|wanted| wanted != bus)
                .map(|wanted| format!("bus of disk {name} is {bus}, not {wanted}")),
        );
    }
    for (nic, resolved) in spec.network.iter().zip(&subject.blueprint.nics) {
        let wanted = nic.model.as_deref().unwrap_or(DEFAULT_NIC_MODEL);
        let seen = definition
            .nics
            .iter()
            .find(|(seen, _)| Some(&seen.mac_address) == resolved.mac_address.as_ref());
        let model = seen.map(|(_, model)| model).filter(|model| *model != wanted);
        other_differences.extend(
            model.map(|model| format!("model of interface {} is {model}, not {wanted}", nic.name)),
        );
    }
    // libvirt spells out an alias such as q35 as pc-q35-9.2.
    let actual = &definition.machine_type;
    let wanted = spec.machine_type.as_ref().filter(|wanted| !actual.contains(*wanted));
    other_differences.extend(wanted.map(|wanted| format!("machineType is {actual}, not {wanted}")));
    Ok(Hardware {
        cpus: definition.cpus,
        memory_mib: definition.memory_mib,
        firmware: definition.firmware,
        tpm: definition.tpm,
        nics: definition.nics.iter().map(|(nic, _)| nic.clone()).collect(),
        disks,
        other_differences,
    })
}

//! Reads a machine's domain.

use banlieue_api::infrastructure::libvirt::{AddressSource, LibvirtDetails};
use banlieue_api::names::marker;
use banlieue_provider::{
    BackendError, Guest, Hardware, Observation, ObservedVm, RunState, Vm, best_effort, unless_gone,
};

use crate::backend::{Handle, Libvirt};
use crate::discover::failure_domain_name;
use crate::domain::Definition;
use crate::failover;
use crate::rpc::{AddressQuery, Connection, Domain};
use crate::session::Session;
use crate::{MachineScope, Result, hardware, snapshot, ssh_keys};

pub async fn machine(session: &Session, scope: &MachineScope<'_>) -> Result<Observation<Libvirt>> {
    let identity = scope.identity;
    let mut vms = Vec::new();
    for (domain, mark) in session.survey().await? {
        let has_same_name = mark.is_some_and(|mark| mark.identity.has_same_name(identity));
        // The event for a change that we have just made may come after its reply.
        if has_same_name || may_be_of(scope, &domain) {
            vms.extend(unless_gone(read(session, scope, domain).await)?.flatten());
        }
    }
    if let Some(intent) = scope.intent.filter(|_| vms.is_empty()) {
        check_same_host(intent, session.host_identity().await?)?;
    }
    Ok(Observation { vms, in_flight: None })
}

/// Whether the domain concerns the machine even if its mark is new, or cannot be read.
fn may_be_of(scope: &MachineScope<'_>, domain: &Domain) -> bool {
    domain.uuid == scope.smbios_uuid()
        || domain.name == scope.blueprint.backend_name
        || scope.blueprint.settings.provider_id == Some(scope.provider_id(domain.uuid))
}

/// Many hosts are called localhost, and cloned ones share a UUID, so both halves must agree. A host
/// that is renamed, or gets a new UUID at each boot, is recorded again whenever it shows the domain.
fn check_same_host(recorded: &str, current: &str) -> Result<()> {
    if recorded == current {
        return Ok(());
    }
    Err(BackendError::wrong_endpoint(format_args!("the host {recorded}"), current))
}

async fn read(
    session: &Session,
    scope: &MachineScope<'_>,
    domain: Domain,
) -> Result<Option<Vm<Libvirt>>> {
    let rpc = &session.rpc;
    let Some(definition) = session.definition(&domain).await? else { return Ok(None) };
    let Some(mark) = definition.checked_mark()?.cloned() else { return Ok(None) };
    if failover::has_left(session, scope.provider, &domain, &mark).await? {
        return Ok(None);
    }
    let definition = definition.resolve(rpc, scope).await?;
    let (code, reason) = rpc.domain_state(&domain).await?;
    let is_saved = code == state::SHUT_OFF && rpc.has_managed_save(&domain).await?;
    let named = scope.blueprint.settings.move_to.as_ref().map(|target| &target.id);
    let state = match &mark.migration {
        // The other host may have it, and may have run it.
        Some(record)
            if Some(&record.id) != named
                && code != state::RUNNING
                && !failover::was_given_up(scope, record) =>
        {
            RunState::Busy("the end of a migration that the machine does not name; if no other host has the domain, remove the attribute move from its mark".into())
        }
        _ if is_saved => RunState::Suspended,
        _ => run_state(code, reason),
    };
    let live = match code {
        state::SHUT_OFF => None,
        _ => Some(
            Definition::parse(&rpc.live_domain_xml(&domain).await?)?.resolve(rpc, scope).await?,
        ),
    };
    let present = live.as_ref().unwrap_or(&definition);
    let (mut guest, address_source) = match state {
        RunState::Running if scope.asks_guest => {
            guest(rpc, &domain, present.agent_connected && mark.migration.is_none()).await?
        }
        _ => Default::default(),
    };
    if guest.agent_answers && scope.awaits_marker() {
        match rpc.guest_file_start(&domain, marker::FILE).await {
            Err(error) if error.is_outage() => return Err(error),
            read => guest.note_marker(read),
        }
    }
    if let Some(proof) = scope.user_data_proof(&mark.common).filter(|_| guest.agent_answers) {
        // The agent reports a file that is not there yet as an error.
        guest.has_read_user_data =
            best_effort(rpc.guest_file_start(&domain, &proof).await)?.is_some();
    }
    let mut hardware = Hardware {
        ssh_keys: ssh_keys::observe(rpc, scope, &domain, guest.agent_answers).await?,
        ..hardware::read(rpc, scope, &domain, &mark, [&definition, present]).await?
    };
    failover::observe(session, scope, (&domain, &mark), [&definition, present], &mut hardware)
        .await?;
    let uuid = domain.uuid.to_string();
    let details = LibvirtDetails { domain_uuid: Some(uuid.clone()), address_source };
    let observed = ObservedVm {
        // libvirt gives the same reason when QEMU is sent SIGTERM. Only its event tells them apart.
        was_shut_down_by_guest: state == RunState::Off
            && reason == state::SHUT_DOWN
            && !session.inventory.was_stopped_by_host(domain.uuid),
        may_have_left: state == RunState::Off && matches!(reason, state::FORGOTTEN | state::FAILED),
        name: domain.name.clone(),
        provider_id: scope.provider_id(&uuid),
        failure_domain: failure_domain_name(scope.provider),
        hardware,
        is_unannounced: false,
        needs_consolidation: snapshot::needs_consolidation(rpc, &domain, [&definition, present])
            .await?,
        hardware_uuid: uuid,
        mark: mark.common,
        state,
        guest,
    };
    let handle = Handle { domain, state: code, host: session.host_identity().await?.into() };
    Ok(Some(Vm { observed, handle, details }))
}

/// libvirt's states.
pub mod state {
    pub const RUNNING: i32 = 1;
    pub const PAUSED: i32 = 3;
    pub const SHUT_OFF: i32 = 5;
    pub const CRASHED: i32 = 6;
    pub const ASLEEP: i32 = 7;
    /// The reason for running after a start, and for being paused by a migration.
    pub const BOOTED: i32 = 1;
    pub const MIGRATING: i32 = 2;
    /// Reasons for being shut off. libvirtd forgets them when it restarts.
    pub const FORGOTTEN: i32 = 0;
    pub const SHUT_DOWN: i32 = 1;
    pub const MIGRATED: i32 = 4;
    pub const SAVED: i32 = 5;
    pub const FAILED: i32 = 6;
}

pub fn run_state(code: i32, reason: i32) -> RunState {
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
    has_agent: bool,
) -> Result<(Guest, Option<AddressSource>)> {
    let ask = async |source| best_effort(rpc.addresses(domain, source).await);
    // Asking an agent that is not there fills the host's log.
    if has_agent && let Some(guest) = ask(AddressQuery::Agent).await? {
        return Ok((Guest { agent_answers: true, ..guest }, Some(AddressSource::GuestAgent)));
    }
    let guest = ask(AddressQuery::Dhcp).await?.unwrap_or_default();
    let source = (!guest.addresses.is_empty()).then_some(AddressSource::DhcpLease);
    Ok((guest, source))
}

#[cfg(test)]
mod tests {
    use super::check_same_host;

    #[test]
    fn neither_a_name_nor_a_uuid_alone_makes_the_same_host() {
        let is_same = |current| check_same_host("localhost/1", current).is_ok();
        assert_eq!(["localhost/1", "localhost/2", "clone/1"].map(is_same), [true, false, false]);
    }
}

//! The procedures that the backend uses. Numbers and layouts are those of libvirt's remote
//! protocol, which never changes one. A reply's trailing fields are left unread.

use std::time::Duration;

use banlieue_disk::Bytes;
use banlieue_provider::{BackendError, Guest, ImageFile, bail, best_effort, failure};
use futures::{Stream, TryStreamExt};
use uuid::Uuid;

use super::connection::CHUNK;
use super::xdr::{Decode, Encode};
use super::{Connection, Domain, Pool, Volume};
use crate::Result;
use crate::serial_log::is_reader;

pub(super) const QUICK: Duration = Duration::from_secs(45);
/// For calls that start QEMU, wait for a guest or allocate storage.
pub(super) const SLOW: Duration = Duration::from_secs(180);
pub(super) const NO_FLAGS: u32 = 0;
const SPARSE_STREAM: u32 = 1;
pub(super) const WITH_RESULTS: i32 = 1;
const NOTHING: Option<()> = None;

pub enum Event {
    /// The domain started, stopped or paused, or its agent came or went.
    DomainState(Uuid),
    /// QEMU is ending because of a signal, or because its guest has shut down.
    DomainShutdown {
        uuid: Uuid,
        is_by_host: bool,
    },
    /// The domain was defined or undefined, or was given other metadata, devices or files.
    DomainDefinition(Uuid),
    PoolOrNetwork,
    Closed,
}

impl Event {
    pub(super) fn decode(procedure: u32, mut payload: &[u8]) -> Option<Self> {
        const DEFINED: i32 = 0;
        const UNDEFINED: i32 = 1;
        const SHUTDOWN: i32 = 6;
        const BY_HOST: i32 = 2;
        let mut domain = || {
            let (_, domain) = <(i32, Domain)>::decode(&mut payload).ok()?;
            (!is_reader(&domain.name)).then_some(domain.uuid)
        };
        match procedure {
            318 => {
                let uuid = domain()?;
                Some(match <(i32, i32)>::decode(&mut payload).ok()? {
                    (DEFINED | UNDEFINED, _) => Self::DomainDefinition(uuid),
                    (SHUTDOWN, cause) => {
                        Self::DomainShutdown { uuid, is_by_host: cause == BY_HOST }
                    }
                    _ => Self::DomainState(uuid),
                })
            }
            348 => domain().map(Self::DomainState),
            333 | 339 | 354 | 379 => domain().map(Self::DomainDefinition),
            315 | 370 => Some(Self::PoolOrNetwork),
            _ => None,
        }
    }
}

/// What of a domain another host has too, and must outlive its definition here.
#[derive(Clone, Copy, Default)]
pub struct Keep {
    pub nvram: bool,
    pub tpm: bool,
}

/// Who is asked for a guest's addresses.
#[derive(Clone, Copy, PartialEq)]
pub enum AddressQuery {
    Dhcp = 0,
    Agent = 1,
}

const INACTIVE: u32 = 2;
const SECURE_AND_INACTIVE: u32 = 1 | 2;
const SECURE_AND_MIGRATABLE: u32 = 1 | 8;
const ACPI: u32 = 1;

procedures! {
    fn host_name() -> String = QUICK(59, ());
    fn capabilities() -> String = SLOW(7, ());
    fn domain_capabilities(architecture: &str, machine: &str, domain_type: &str) -> String
        = SLOW(342, (NOTHING, Some(architecture), Some(machine), Some(domain_type), NO_FLAGS));
    /// As `major * 1_000_000 + minor * 1_000 + release`.
    fn version() -> u64 = QUICK(157, ());
    fn domains_and_readers() -> Vec<Domain> = QUICK(273, (WITH_RESULTS, NO_FLAGS));
    /// The definition that the next boot will use.
    fn domain_xml(domain: &Domain) -> String = QUICK(14, (domain, INACTIVE));
    fn domain_with(uuid: Uuid) -> Domain = QUICK(24, uuid);
    /// As [`Connection::domain_xml`], with its passwords.
    fn whole_domain_xml(domain: &Domain) -> String = QUICK(14, (domain, SECURE_AND_INACTIVE));
    /// The running domain, as another host must start it.
    fn migratable_xml(domain: &Domain) -> String = QUICK(14, (domain, SECURE_AND_MIGRATABLE));
    fn live_domain_xml(domain: &Domain) -> String = QUICK(14, (domain, NO_FLAGS));
    /// The state, and the reason for it.
    fn domain_state(domain: &Domain) -> (i32, i32) = QUICK(212, (domain, NO_FLAGS));
    fn define(xml: &str) -> Domain = SLOW(350, (xml, NO_FLAGS));
    fn start_domain(domain: &Domain) -> () = SLOW(9, domain);
    fn force_off(domain: &Domain) -> () = SLOW(12, domain);
    fn press_power_button(domain: &Domain) -> () = QUICK(258, (domain, ACPI));
    /// Through the guest agent if there is one, else by the power button.
    fn shut_down(domain: &Domain) -> () = SLOW(33, domain);
    fn suspend(domain: &Domain) -> () = QUICK(34, domain);
    fn resume(domain: &Domain) -> () = QUICK(28, domain);
    fn wake(domain: &Domain) -> () = QUICK(267, (domain, NO_FLAGS));
    fn pools(active: bool) -> Vec<Pool> = QUICK(281, (WITH_RESULTS, if active { 2u32 } else { 1 }));
    fn pool_named(name: &str) -> Pool = QUICK(84, name);
    fn pool_xml(pool: &Pool) -> String = QUICK(88, (pool, NO_FLAGS));
    fn start_pool(pool: &Pool) -> () = SLOW(78, (pool, NO_FLAGS));
    fn refresh_pool(pool: &Pool) -> () = SLOW(83, (pool, NO_FLAGS));
    fn volumes(pool: &Pool) -> Vec<Volume> = QUICK(282, (pool, WITH_RESULTS, NO_FLAGS));
    fn volume_named(pool: &Pool, name: &str) -> Volume = QUICK(95, (pool, name));
    fn volume_at(path: &str) -> Volume = QUICK(97, path);
    fn volume_xml(volume: &Volume) -> String = QUICK(99, (volume, NO_FLAGS));
    fn create_volume(pool: &Pool, xml: &str, preallocate: bool) -> Volume
        = SLOW(93, (pool, xml, u32::from(preallocate)));
    fn delete_volume(volume: &Volume) -> () = SLOW(94, (volume, NO_FLAGS));
}

impl Connection {
    pub(super) async fn call<T: Decode>(
        &self,
        procedure: u32,
        arguments: impl Encode,
    ) -> Result<T> {
        self.call_within(QUICK, procedure, arguments).await
    }

    /// Logs in, opens the driver and subscribes to events.
    pub async fn open(&self, driver_uri: &str) -> Result<()> {
        const AUTH_SASL: i32 = 1;
        const AUTH_POLKIT: i32 = 2;
        const FEATURE_KEEPALIVE: i32 = 10;
        const LIFECYCLE: i32 = 0;
        const DEVICE_REMOVED: i32 = 15;
        const BLOCK_JOB: i32 = 16;
        const AGENT_LIFECYCLE: i32 = 18;
        const DEVICE_ADDED: i32 = 19;
        const METADATA_CHANGE: i32 = 23;

        match self.call::<Vec<i32>>(66, ()).await?.first() {
            Some(&AUTH_SASL) => {
                bail!(
                    Denied,
                    "libvirtd asks for SASL, which is not supported; use qemu+ssh or qemu+tls"
                );
            }
            Some(&AUTH_POLKIT) => self.call::<()>(70, ()).await.map_err(|error| {
                BackendError::new(
                    error.kind,
                    format!("{error}; add the user to the host's libvirt group"),
                )
            })?,
            _ => {}
        }
        // Asking for the feature is what makes libvirtd watch over this connection too.
        self.call::<()>(60, FEATURE_KEEPALIVE).await?;
        self.call::<()>(1, (Some(driver_uri), NO_FLAGS)).await?;
        for event in
            [LIFECYCLE, DEVICE_REMOVED, BLOCK_JOB, AGENT_LIFECYCLE, DEVICE_ADDED, METADATA_CHANGE]
        {
            self.call::<()>(316, (event, NOTHING)).await?;
        }
        // A host may have no network driver. Rediscovery covers for the events.
        for procedure in [313, 368] {
            best_effort(self.call::<()>(procedure, (LIFECYCLE, NOTHING)).await)?;
        }
        // This asks to be told when a daemon behind `virtproxyd` goes.
        best_effort(self.call::<()>(360, ()).await).map(drop)
    }

    pub async fn domains(&self) -> Result<Vec<Domain>> {
        Ok(self
            .domains_and_readers()
            .await?
            .into_iter()
            .filter(|it| !is_reader(&it.name))
            .collect())
    }

    /// Also removes saved memory, snapshot and checkpoint records, nvram and TPM state.
    pub async fn undefine(&self, domain: &Domain) -> Result<()> {
        self.undefine_keeping(domain, Keep::default()).await
    }

    pub async fn undefine_keeping(&self, domain: &Domain, keep: Keep) -> Result<()> {
        const RECORDS: u32 = 1 | 2 | 16;
        const NVRAM: u32 = 4;
        const KEEP_NVRAM: u32 = 8;
        const KEEP_TPM: u32 = 64;
        let flags = RECORDS
            | if keep.nvram { KEEP_NVRAM } else { NVRAM }
            | if keep.tpm { KEEP_TPM } else { 0 };
        self.call(231, (domain, flags)).await
    }

    pub async fn interface_xml(&self, name: &str) -> Result<String> {
        let (name, mac): (String, String) = self.call(128, name).await?;
        self.call(130, (&*name, &*mac, NO_FLAGS)).await
    }

    /// Whether this host can run a guest that has the CPU of the element `cpu`.
    pub async fn can_provide_cpu(&self, domain_type: &str, cpu: &str) -> Result<bool> {
        let arguments = (NOTHING, NOTHING, NOTHING, Some(domain_type), cpu, NO_FLAGS);
        Ok(self.call_within::<i32>(SLOW, 393, arguments).await? > 0)
    }

    /// The CPU that has what all of these have.
    pub async fn cpu_baseline(&self, domain_type: &str, cpus: &[String]) -> Result<String> {
        const MIGRATABLE: u32 = 2;
        let cpus = Vec::from_iter(cpus.iter().map(String::as_str));
        self.call_within(
            SLOW,
            394,
            (NOTHING, NOTHING, NOTHING, Some(domain_type), &cpus[..], MIGRATABLE),
        )
        .await
    }

    pub async fn active_networks(&self) -> Result<Vec<String>> {
        const ACTIVE: u32 = 2;
        let networks: Vec<(String, Uuid)> = self.call(283, (WITH_RESULTS, ACTIVE)).await?;
        Ok(networks.into_iter().map(|(name, _)| name).collect())
    }

    pub async fn has_managed_save(&self, domain: &Domain) -> Result<bool> {
        Ok(self.call::<i32>(183, (domain, NO_FLAGS)).await? == 1)
    }

    pub async fn addresses(&self, domain: &Domain, source: AddressQuery) -> Result<Guest> {
        type Interface = (String, Option<String>, Vec<(i32, String, u32)>);
        let interfaces: Vec<Interface> = self.call(353, (domain, source as u32, NO_FLAGS)).await?;
        let mut guest = Guest::default();
        for (_, mac, addresses) in interfaces {
            for (_, address, prefix) in addresses {
                guest.add_address(
                    mac.as_deref().unwrap_or_default(),
                    &address,
                    Some(prefix.into()),
                );
            }
        }
        Ok(guest)
    }

    pub async fn upload(&self, volume: &Volume, content: &[u8]) -> Result<()> {
        let arguments = (volume, 0u64, content.len() as u64, NO_FLAGS).to_xdr();
        self.exchange(SLOW, 208, arguments, Some(content)).await.map(drop)
    }

    pub async fn upload_image(&self, volume: &Volume, file: &ImageFile) -> Result<()> {
        let unreadable = |error| failure!(Invalid, "cannot read the image: {error}");
        let chunks = file.chunks(CHUNK).map_ok(Bytes::from).map_err(unreadable);
        self.send_stream(
            SLOW,
            208,
            (volume, 0u64, file.length, SPARSE_STREAM).to_xdr(),
            chunks,
            true,
        )
        .await
    }

    /// Overwrites the file from `offset` on, and makes it longer if need be.
    pub async fn upload_from(
        &self,
        volume: &Volume,
        offset: u64,
        content: impl Stream<Item = Result<Bytes>> + Unpin,
    ) -> Result<()> {
        const TO_THE_END: u64 = 0;
        self.send_stream(SLOW, 208, (volume, offset, TO_THE_END, NO_FLAGS).to_xdr(), content, false)
            .await
    }

    /// For a small file of a known length.
    pub async fn download(&self, volume: &Volume, length: u64) -> Result<Vec<u8>> {
        self.download_part(volume, 0, length).await
    }

    pub async fn download_part(
        &self,
        volume: &Volume,
        offset: u64,
        length: u64,
    ) -> Result<Vec<u8>> {
        self.receive_stream(SLOW, 209, (volume, offset, length, NO_FLAGS).to_xdr(), length).await
    }
}
